"""A count of the modes, by more scouts, until another is unlikely to exist.

An importance sample cannot see a mode that it never draws from, and annealing loses modes by
chance: three interchangeable sinusoids already make six. Scouts are independent of the annealing
and of each other, so how often they land in the known modes says how likely an unknown one is.
"""

from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.inference.lab import Lab, Unfinished
from pymc_falsify.inference.mixture import Anchor, Mixture
from pymc_falsify.inference.scouts import Scouts
from pymc_falsify.weights import normalized

MAX_MODES = 300
#: Each wave doubles the number of scouts. Fewer go where only one mode has been seen.
MAX_WAVES, MAX_WAVES_FOR_ONE = 7, 3
#: Waves to send at least while a far better fit may exist, and at most while no scout does as well
#: as the annealing, which leaves nothing to count.
_DOUBTFUL_WAVES = 2
#: The accepted chance of overlooking a mode that is as easy to reach as the others.
_RISK = 0.002
#: Every scout ends at another place on a curved ridge, so optima that the annealing covers count
#: as this many modes at most.
_MOST_COVERED = 4
_AMPLE_HITS = 100
_DRAWS_PER_SCOUT = 10


@dataclass
class Census:
    points: Array  # the annealing's last particles
    #: Fitted to them. None after a stall, where only the best basin matters, and half the scouts
    #: will do, since another search must confirm it.
    mixture: Mixture | None
    #: The scouts' lowest cost as the census began.
    first_best: float
    n_waves: int = 0
    n_modes: int = 0
    modes: list[Anchor] = field(default_factory=list)
    is_done: bool = False

    def step(self, scouts: Scouts, lab: Lab) -> None:
        if not scouts.is_done:
            scouts.step(lab)
            return
        before, hits = self.n_modes, self._count(scouts, lab)
        # So many scouts would not all have missed one of n + 1 modes.
        enough = hits >= np.log((self.n_modes + 1) / _RISK) / np.log1p(1 / self.n_modes)
        if self.n_waves < _DOUBTFUL_WAVES - (self.mixture is None):
            enough = enough and scouts.fit_within_errors(lab)
        else:
            enough = enough or not hits
        # A small mode draws few scouts, so more go for as long as they add little to the run.
        cheap = hits < _AMPLE_HITS and scouts.n_simulations < 0.12 * lab.tally.n_simulations
        most_waves = MAX_WAVES if self.n_modes > 1 else MAX_WAVES_FOR_ONE
        if (enough and not cheap) or self.was_overtaken(scouts):
            self.is_done = True
        elif self.n_waves < most_waves and self.n_modes < MAX_MODES:
            n = len(scouts.points)
            scouts.reinforce(lab.run_prior(_DRAWS_PER_SCOUT * n), n, lab)
            self.n_waves += 1
        elif self.n_modes > max(1.02 * before, _MOST_COVERED) or self.n_modes >= MAX_MODES:
            raise Unfinished(
                f"The fit has at least {self.n_modes} separate modes, and more keep turning up. "
                "Narrow the priors, or order parameters that can change places."
            )
        else:
            self.is_done = True

    def was_overtaken(self, scouts: Scouts) -> bool:
        """Whether a later wave found a far better fit than any that the annealing was shown."""
        margin = max(3 * (scouts.typical_cost - self.first_best), 0.1 * self.first_best)
        return bool(self.n_waves and scouts.costs.min() < self.first_best - margin)

    def _count(self, scouts: Scouts, lab: Lab) -> int:
        """Update the modes, and return how many scouts have reached one that matters."""
        if self.mixture is None:
            self.n_modes = 1
            best = min(scouts.costs.min(), scouts.typical_cost)
            return 2 * int((scouts.costs <= 1.1 * best).sum())
        self.modes, hits = find_modes(scouts, self.points, lab)
        shares = np.array([mode.share for mode in self.modes])
        large = shares >= 0.05 * shares.max(initial=0)
        n_lacked = np.count_nonzero(self.mixture.lacks(self.modes) & large)
        self.n_modes = int(np.clip(large.sum(), 1, n_lacked + _MOST_COVERED))
        # Against a strong prior, the best fit lies beyond the mode and has no mass of its own.
        return int(max(hits[large].sum(), (scouts.costs < scouts.typical_cost).sum()))


def find_modes(scouts: Scouts, points: Array, lab: Lab) -> tuple[list[Anchor], Array]:
    """The optima that may hold mass where `points` are typical, and the scouts that each drew.

    Shares are by Laplace's approximation, at the temperature that `points` show.
    """
    scouts.measure_typical_cost(points, lab)
    excess, room = scouts.costs - scouts.costs.min(), scouts.typical_cost - scouts.costs.min()
    if not 0 < room < np.inf:
        return [], np.zeros(0, dtype=int)
    log_heights = -excess * len(scouts.spread) / (2 * room)
    order = np.argsort(excess)[: np.count_nonzero(log_heights > -20)]
    rooms = np.full(len(excess), room)
    basins = list(islice(scouts.basins(order, rooms, points, lab), 4 * MAX_MODES))
    log_masses = lab.target.space.log_prior(np.array([anchor.mean for anchor, _ in basins]))
    log_masses += [log_heights[held[0]] + anchor.log_volume for anchor, held in basins]
    if not np.isfinite(log_masses).any():
        return [], np.zeros(0, dtype=int)
    shares = normalized(log_masses)
    kept = np.argsort(-shares)[: min(np.count_nonzero(shares > 1e-4), MAX_MODES)]
    modes = [replace(basins[index][0], share=float(shares[index])) for index in kept]
    return modes, np.array([len(basins[index][1]) for index in kept])
