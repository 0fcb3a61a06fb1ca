"""Evaluated points."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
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
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __setitem__(self, rows: Any, other: Self) -> None:
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(other, field.name)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def copy(self) -> Self:
        return self.join([self])

    def distinct(self) -> Self:
        """Each point once, in order of first appearance."""
        return self[np.sort(first_appearances(self.points)[0])]
