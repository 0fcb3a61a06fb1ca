"""Evaluated points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.weights import first_appearances


@dataclass
class Particles:
    """A row for each point. One that diverged or was never simulated has `log_weight` -inf."""

    points: Array
    log_prior: Array
    scores: Array  # each term's discrepancy, then the guides
    log_weight: Array  # kernels, likelihoods and potentials together
    unfinished: Array

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(array[rows] for array in vars(self).values()))

    def __setitem__(self, rows: Any, other: Self) -> None:
        for name, array in vars(self).items():
            array[rows] = getattr(other, name)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(p, name) for p in parts]) for name in vars(parts[0])))

    def copy(self) -> Self:
        return self.join([self])

    def distinct(self) -> Self:
        """Each point once, in order of first appearance."""
        return self[np.sort(first_appearances(self.points)[0])]
