"""The proposal for moves and for importance sampling: Student t laws, in fitted coordinates."""

from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import add

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.inference.proposals.ellipsoids import Ellipsoids
from pymc_falsify.inference.proposals.symmetry import Symmetry
from pymc_falsify.inference.proposals.transforms import Chain
from pymc_falsify.threads import thread_map
from pymc_falsify.weights import log_sum

#: Points times components in a block of densities, which then stays in cache. Distances need a
#: number for each dimension too, but blocks that small would not repay their transforms.
BLOCK_ELEMENTS = 2**16


@dataclass(frozen=True)
class Chart:
    """Components that see points through one transform."""

    transform: Chain
    components: Ellipsoids


@dataclass(frozen=True)
class Mixture:
    """The components of all the charts, over points that the `symmetry` has folded."""

    charts: tuple[Chart, ...]
    symmetry: Symmetry = field(default_factory=Symmetry)

    @cached_property
    def _all(self) -> Ellipsoids:
        components = reduce(add, (chart.components for chart in self.charts))
        return components.scaled(1 / components.weights.sum())

    @cached_property
    def _owners(self) -> Array:
        """The chart of each component."""
        return np.repeat(range(len(self.charts)), [len(each.components) for each in self.charts])

    def log_density(self, points: Array) -> Array:
        folded, cells = self.symmetry.fold(points)
        blocks = np.array_split(folded, 1 + len(folded) * len(self._all) // BLOCK_ELEMENTS)
        logs = thread_map(lambda block: log_sum(self._locate(block)[2]), blocks)
        return np.concatenate(logs) + self.symmetry.log_weights(cells)

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        """A draw that fell outside its cell is NaN, and counts as one of zero weight."""
        parts = self._all
        chosen = rng.choice(len(parts), n, p=parts.weights)
        scale = np.sqrt(parts.freedom[chosen] / rng.chisquare(parts.freedom[chosen]))
        noise = parts.noise(chosen, scale, rng)
        return self._place(chosen, noise, self.symmetry.draw_cells(n, rng))

    def perturb(self, points: Array, steps: Array, rng: np.random.Generator) -> Array:
        """Move each point within a component that it belongs to, reversibly under the mixture.

        This is the preconditioned Crank-Nicolson step for a t law: `steps` near 0 stay close, and
        1 forgets the direction.
        """
        parts, (folded, cells), rows = self._all, self.symmetry.fold(points), np.arange(len(points))
        seen, distances, log_densities = self._locate(folded)
        edges = np.exp(log_densities - log_densities.max(axis=0)).cumsum(axis=0)
        chosen = (edges < rng.random(len(points)) * edges[-1]).sum(axis=0)
        freedom, distance = parts.freedom[chosen], distances[chosen, rows]
        scale = np.sqrt((freedom + distance) / rng.chisquare(freedom + points.shape[1]))
        offsets = np.array(seen)[self._owners[chosen], rows] - parts.means[chosen]
        kept = np.sqrt(1 - steps**2)[:, None] * offsets
        return self._place(chosen, kept + parts.noise(chosen, steps * scale, rng), cells)

    @np.errstate(all="ignore")
    def _locate(self, folded: Array) -> tuple[list[Array], Array, Array]:
        """The points as each chart sees them, and each component's distances and log densities."""
        seen, log_jacobians = zip(*(c.transform.forward(folded) for c in self.charts), strict=True)
        pairs = zip(self.charts, seen, strict=True)
        distances = np.vstack([chart.components.distances(points) for chart, points in pairs])
        log_densities = self._all.log_densities(distances)
        if any(jacobian.any() for jacobian in log_jacobians):
            log_densities += np.array(log_jacobians)[self._owners]
        return list(seen), distances, np.fmax(log_densities, -np.inf, out=log_densities)

    @np.errstate(all="ignore")
    def _place(self, chosen: Array, offsets: Array, cells: Array) -> Array:
        points = self._all.means[chosen] + offsets
        for index, chart in enumerate(self.charts):
            if chart.transform.links:
                rows = self._owners[chosen] == index
                points[rows] = chart.transform.backward(points[rows])
        return self.symmetry.place(points, cells)
