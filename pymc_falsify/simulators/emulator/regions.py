"""Where a simulator fails, learned from the runs that did and did not."""

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.simulators.emulator.gaussian_process import learn

#: A point is surely on one side if the nearest run on the other is this many times farther.
SURE_RATIO = 3.0


class Region:
    """The inputs, scaled to ±1/2, that are nearer to the `inside` runs than to the others.

    A kernel cannot follow the labels' jump, but its lengths do show which inputs the border
    depends on. So they weight the distances.
    """

    def __init__(self, inputs: Array, inside: Array) -> None:
        self._inputs, self._inside = inputs, inside
        if inside.any():
            unwarped = np.repeat([[0.0], [1e-3]], inputs.shape[1], axis=1)
            labels = (inside - inside.mean())[:, None]
            self._metric = np.exp(
                -learn(inputs, labels, np.zeros(len(inputs)), unwarped).log_lengths
            )

    def chance(self, inputs: Array) -> Array:
        """That each input is inside. It is 0 or 1 away from the border."""
        if not self._inside.any():
            return np.zeros(len(inputs))
        from scipy.spatial.distance import cdist

        distances = cdist(inputs * self._metric, self._inputs * self._metric)
        inner, outer = (distances[:, side].min(axis=1) for side in (self._inside, ~self._inside))
        balance = (outer - inner) / (outer + inner + 1e-300)
        return np.clip(0.5 + balance / 2 * (SURE_RATIO + 1) / (SURE_RATIO - 1), 0, 1)
