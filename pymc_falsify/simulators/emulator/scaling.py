"""A simulator's inputs and outputs on the scales that suit a Gaussian process."""

import numpy as np

from pymc_falsify.graph.contracts import Array

#: An input of one sign whose ends differ by more than this factor may act through its logarithm.
LOG_RATIO = 3.0
#: Beyond this factor, one that is evenly spread is taken to reach down to zero instead.
ZERO_RATIO = 50.0
#: So far outside its range, in units of that range, an input no longer changes the prediction.
FURTHEST = 3.0
#: Outputs beyond so many typical distances are compressed, so that a wild run spoils no other.
LINEAR_RANGE = 4.0
TYPICAL_QUANTILE = 0.8


class InputScaling:
    """Maps the inputs that vary in a `reference` sample to ±1/2."""

    def __init__(self, reference: Array) -> None:
        self.low, self.high = reference.min(axis=0), reference.max(axis=0)
        self.varies = self.high > self.low
        values, low, high = reference[:, self.varies], self.low[self.varies], self.high[self.varies]
        with np.errstate(all="ignore"):
            log_ratios = np.where(low * high > 0, np.log(high / low), 0)
            logs = np.log(np.abs(values))
            self._is_geometric = (log_ratios != 0) & (_skew(logs) < _skew(values))
        spans = np.abs(log_ratios)
        self._is_logged = (spans > np.log(LOG_RATIO)) & (
            self._is_geometric | (spans < np.log(ZERO_RATIO))
        )
        self._signs = np.sign(low)
        self._ends = self._logged(np.array([low, high]))
        # On a logarithm, the kernel's warps are the powers, and `log_ratios` is the power 1.
        linear = np.where(self._is_logged & ~self._is_geometric, log_ratios, 0)
        #: The prior means of the kernel's warps, and their standard deviations.
        self.warp_prior = np.array([linear, np.maximum(np.abs(linear) / 2, 0.7)])

    def __call__(self, rows: Array) -> Array:
        values = self._logged(rows[:, self.varies])
        unit = (values - self._ends[0]) / (self._ends[1] - self._ends[0]) - 0.5
        return np.clip(unit, -FURTHEST, FURTHEST)

    def even(self, rows: Array) -> Array:
        """The inputs from 0 to 1, on the scale on which the reference is the more evenly spread."""
        low, high = self.low[self.varies], self.high[self.varies]
        linear = (rows[:, self.varies] - low) / (high - low)
        return np.where(self._is_logged & self._is_geometric, self(rows) + 0.5, linear)

    def excess(self, rows: Array) -> Array:
        """How far each row lies outside the reference, in units of its ranges."""
        return np.linalg.norm(np.maximum(np.abs(self.even(rows) - 0.5) - 0.5, 0), axis=1)

    def _logged(self, values: Array) -> Array:
        if not self._is_logged.any():
            return values
        return np.where(self._is_logged, np.log(np.maximum(values * self._signs, 1e-300)), values)


def _skew(values: Array) -> Array:
    centred = (values - values.mean(axis=0)) / np.ptp(values, axis=0)
    return np.abs((centred**3).mean(axis=0)) / centred.std(axis=0) ** 3


class OutputScaling:
    """Each output's distance from a `centre`, in units of that of some `typical` runs."""

    def __init__(self, outputs: Array, typical: Array, centre: Array) -> None:
        self.centre = centre
        distances = np.abs(outputs - centre)
        usual, largest = np.quantile(distances[typical], TYPICAL_QUANTILE, 0), distances.max(axis=0)
        # What varies only by rounding would otherwise look like the hardest output to learn.
        self.unit = np.maximum(np.where(usual > 0, usual, largest), 1e-9 * np.abs(centre))

    def __call__(self, outputs: Array) -> Array:
        scores = (outputs - self.centre) / np.where(self.unit > 0, self.unit, 1)
        beyond = np.maximum(np.abs(scores) - LINEAR_RANGE, 0)
        return np.clip(scores, -LINEAR_RANGE, LINEAR_RANGE) + np.sign(scores) * np.log1p(beyond)

    def outputs(self, scores: Array) -> Array:
        if np.abs(scores).max(initial=0) > LINEAR_RANGE:
            clipped = np.clip(scores, -LINEAR_RANGE, LINEAR_RANGE)
            scores = clipped + np.sign(scores) * (_stretch(scores) - 1)
        return self.centre + scores * self.unit

    def slopes(self, scores: Array) -> Array:
        """Of the outputs by the scores."""
        return self.unit * (_stretch(scores) if np.abs(scores).max(initial=0) > LINEAR_RANGE else 1)


def _stretch(scores: Array) -> Array:
    return np.exp(np.clip(np.abs(scores) - LINEAR_RANGE, 0, 200))


def far_apart(points: Array, n: int) -> Array:
    """The indices of `n` points: the first, and then each time the farthest from those taken."""
    chosen, distances = [0], np.full(len(points), np.inf)
    while len(chosen) < min(n, len(points)):
        distances = np.minimum(distances, np.square(points - points[chosen[-1]]).sum(axis=1))
        distances[chosen[-1]] = -1
        chosen.append(int(distances.argmax()))
    return np.array(chosen)
