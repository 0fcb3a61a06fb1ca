"""Folding the copies of a mode onto one, so that a proposal need fit only that one.

Space is divided into cells, one around each copy. A proposal draws a point in the first cell, and
maps it into a cell chosen at random. Its density is exact whether or not the model is symmetric.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_falsify.graph.contracts import Array


@dataclass(frozen=True)
class Group:
    """Volume-preserving affine maps of some `columns`, the identity first."""

    columns: Array
    matrices: Array
    inverses: Array
    offsets: Array
    weights: Array
    #: The nearest copy is that with the largest `point @ normals - thresholds`.
    normals: Array
    thresholds: Array
    generators: list[Array]

    @classmethod
    def of(
        cls,
        columns: Array,
        matrices: Array,
        offsets: Array,
        weights: Array,
        centre: Array,
        metric: Array,
        generators: list[Array],
    ) -> Self:
        """Cells lie around the images of `centre`, by distance after multiplying by `metric`."""
        images = (matrices @ centre[columns] + offsets) @ metric.T
        planes = (images @ metric).T, np.square(images).sum(axis=1) / 2
        maps = matrices, np.linalg.inv(matrices), offsets
        return cls(columns, *maps, weights / weights.sum(), *planes, generators)


@dataclass(frozen=True)
class Symmetry:
    """Groups that act on separate columns, so that their product need not be listed."""

    groups: tuple[Group, ...] = ()

    def cells(self, points: Array) -> Array:
        cells = np.empty((len(points), len(self.groups)), dtype=int)
        for index, group in enumerate(self.groups):
            for start in range(0, len(points), 1024):
                block = points[start : start + 1024, group.columns]
                cells[start : start + 1024, index] = (
                    block @ group.normals - group.thresholds
                ).argmax(axis=1)
        return cells

    def fold(self, points: Array) -> tuple[Array, Array]:
        """Each point's image in the first cell, and the cell that it came from."""
        folded, cells = points.copy(), self.cells(points)
        for group, cell in zip(self.groups, cells.T, strict=True):
            shifted = points[:, group.columns] - group.offsets[cell]
            folded[:, group.columns] = np.einsum("nij,nj->ni", group.inverses[cell], shifted)
        return folded, cells

    def fold_ellipsoids(self, means: Array, roots: Array) -> tuple[Array, Array]:
        (folded, cells), roots = self.fold(means), roots.copy()
        for group, cell in zip(self.groups, cells.T, strict=True):
            roots[:, group.columns] = group.inverses[cell] @ roots[:, group.columns]
        return folded, roots

    def unfold(self, folded: Array, cells: Array) -> Array:
        points = folded.copy()
        for group, cell in zip(self.groups, cells.T, strict=True):
            mapped = np.einsum("nij,nj->ni", group.matrices[cell], folded[:, group.columns])
            points[:, group.columns] = mapped + group.offsets[cell]
        return points

    def place(self, folded: Array, cells: Array) -> Array:
        """`unfold`, with NaN for a point that lands outside its cell, so that none has two ways."""
        points = self.unfold(folded, cells)
        points[(self.cells(points) != cells).any(axis=1)] = np.nan
        return points

    def draw_cells(self, n: int, rng: np.random.Generator) -> Array:
        cells = [rng.choice(len(group.weights), n, p=group.weights) for group in self.groups]
        return np.array(cells, dtype=int).reshape(len(self.groups), n).T

    def log_weights(self, cells: Array) -> Array | float:
        pairs = zip(self.groups, cells.T, strict=True)
        return sum(np.log(group.weights[cell]) for group, cell in pairs)
