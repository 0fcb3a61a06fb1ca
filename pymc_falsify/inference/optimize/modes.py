"""The modes that the optimiser found, and Laplace's approximation of each at any temperature."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.cost import Cost
from pymc_falsify.graph.particles import Particles
from pymc_falsify.graph.space import Space
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.optimize import steps
from pymc_falsify.inference.optimize.steps import Optima
from pymc_falsify.inference.proposals.ellipsoids import Ellipsoids
from pymc_falsify.inference.proposals.fitting import Hints
from pymc_falsify.inference.proposals.symmetry import Symmetry
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import normalized


@dataclass(frozen=True)
class Modes:
    """Distinct optima, none a copy of another under the `symmetry`, the heaviest first."""

    optima: Optima
    #: How many descents reached each.
    hits: Array
    symmetry: Symmetry
    #: How many descents reached any mode that matters.
    n_reaching: int = 0
    #: The standard deviation of a stochastic simulator's cost at the best fit. It widens a mode
    #: about as much as that temperature would.
    noise: float = 0.0
    #: At the best fit: the gradient of each prediction in units of its error, and one over that
    #: error's variance.
    facets: Array | None = None
    precisions: Array | None = None

    @classmethod
    def none(cls, space: Space) -> Self:
        optima = Optima.unstarted(np.zeros((0, space.dimension)), int((~space.is_integer).sum()))
        return cls(optima, np.zeros(0), Symmetry())

    @classmethod
    def cluster(cls, space: Space, optima: Optima, symmetry: Symmetry, temperature: float) -> Self:
        """Merge the optima that lie within another's ellipsoid, or within an image of it."""
        optima = optima[np.isfinite(optima.costs)]
        optima = optima[np.argsort(optima.costs / temperature - space.log_prior(optima.points))]
        folded, cells = symmetry.fold(optima.points)
        indices = np.rint(optima.points[:, space.is_integer])
        precisions = precision(space, optima, temperature)
        left, leaders, hits = np.arange(len(optima)), [], []
        while len(left):
            beside = symmetry.unfold(folded[left], cells[np.full(len(left), left[0])])
            offsets = ((beside - beside[0]) / space.spread)[:, ~space.is_integer]
            near = (offsets @ precisions[left[0]] * offsets).sum(axis=1) < 2 + offsets.shape[1]
            near &= (indices[left] == indices[left[0]]).all(axis=1)
            near[0] = True
            leaders.append(left[0])
            hits.append(near.sum())
            left = left[~near]
        modes = cls(optima[leaders], np.array(hits), symmetry)
        order = np.argsort(-modes.log_masses(space, temperature))
        return replace(modes, optima=modes.optima[order], hits=modes.hits[order])

    def log_masses(self, space: Space, temperature: float) -> Array:
        log_volumes = -np.linalg.slogdet(precision(space, self.optima, temperature))[1] / 2
        return space.log_prior(self.optima.points) - self.optima.costs / temperature + log_volumes

    def narrowest_width(self, space: Space) -> float:
        """Of the heaviest mode along any parameter, as a share of the prior's spread."""
        return float(np.diag(precision(space, self.optima[:1], 1)[0]).max(initial=1) ** -0.5)

    def hints(self, evaluator: Evaluator, sample: Particles, level: Level, most: int) -> Hints:
        """What a proposal for the level of `sample` should know, with at `most` so many modes."""
        space = evaluator.target.space
        if not len(self.optima):
            return Hints(space.bounds)
        temperature = self.temperature(evaluator, sample, level)
        shares = normalized(self.log_masses(space, temperature))
        chosen = np.argsort(-shares)[
            : min(most, np.count_nonzero(shares > TUNING.least_mode_share))
        ]
        optima, free = self.optima[chosen], np.flatnonzero(~space.is_integer)
        values, vectors = np.linalg.eigh(precision(space, optima, temperature))
        root = vectors / np.sqrt(np.maximum(values, 1))[:, None]
        # Half of an ellipsoid around an optimum on a bound would be wasted.
        margin = TUNING.bound_clearance * np.linalg.norm(root, axis=2)
        lower, upper = steps.room(space, optima.points)
        inward = np.clip(0, lower + margin, upper - margin)
        means = steps.moved(space, optima.points, inward[:, None])[:, 0]
        # A discrete value that shapes no prediction is spread as in the sample.
        widths = sample.points.std(axis=0) + TUNING.index_width
        others = np.setdiff1d(np.flatnonzero(space.is_integer), evaluator.target.cost.index_columns)
        widths[evaluator.target.cost.index_columns] = TUNING.index_width
        means[:, space.is_integer] = np.rint(means[:, space.is_integer])
        means[:, others] = sample.points[:, others].mean(axis=0)
        roots = np.tile(np.diag(widths), (len(optima), 1, 1))
        roots[:, free[:, None], free] = space.spread[free, None] * root
        means, roots = self.symmetry.fold_ellipsoids(means, roots)
        modes = Ellipsoids.of_roots(shares[chosen], means, roots)
        nearest = (modes.distances(means) + np.diag(np.full(len(means), np.inf))).min()
        peaks = (self.isolated(evaluator.target.cost) & self.optima.converged)[chosen]
        apart = (
            shares[chosen] @ peaks > 1 - TUNING.unseen_share
            and nearest > TUNING.apart_distance + space.dimension
        )
        return Hints(space.bounds, modes, bool(apart), self.symmetry, self.facets)

    def isolated(self, cost: Cost) -> Array:
        """Which are single points, rather than places on a ridge."""
        curvatures = self.optima.curvatures
        # A direction that is flat along one column alone, such as an unused one, makes no ridge.
        flat = np.einsum("nii->ni", curvatures) < TUNING.ridge_curvature
        curvatures = curvatures + TUNING.ridge_curvature * flat[..., None] * np.eye(flat.shape[1])
        stiff = np.linalg.eigvalsh(curvatures)[:, 0] > TUNING.ridge_curvature / 2
        if not cost.has_predictions:
            # Second differences err by a share of the steepest curvature, which can hide a ridge.
            scale = np.sqrt(np.einsum("nii->ni", curvatures))
            scaled = curvatures / scale[:, None] / scale[..., None]
            stiff &= np.linalg.eigvalsh(scaled)[:, 0] > TUNING.curvature_error
        return stiff & ~flat.all(axis=1)

    def temperature(self, evaluator: Evaluator, sample: Particles, level: Level) -> float:
        """That at which the best mode has the typical cost of `sample`, by equipartition,
        or that of the `level` itself if it is lower."""
        if not evaluator.target.terms:
            return 1 / max(level.beta, 1e-300) + self.noise
        chosen = sample[:: max(1, len(sample) // TUNING.n_checked)][: TUNING.n_checked]
        costs, best = evaluator.fits(chosen.points[:, None]).cost[:, 0], self.optima.costs.argmin()
        if not np.isfinite(costs).all():
            return float(np.finfo(np.float32).max)
        excess = max(np.median(costs) - self.optima.costs[best], costs.std(), 1e-12)
        stiffness = np.linalg.eigvalsh(self.optima.curvatures[best]).clip(0)
        temperature = 2 * excess / len(stiffness)
        constrained = max((stiffness / (stiffness + temperature)).sum(), 1)
        # A population in another basin is far above the mode. The level's own slope then tells.
        penalty = np.ptp(level.log_factor(chosen))
        steepness = penalty / np.ptp(costs) if penalty and costs.std() else 0
        return float(1 / max(constrained / (2 * excess), steepness))


@np.errstate(all="ignore")
def precision(space: Space, optima: Optima, temperature: float) -> Array:
    """Of the posterior at each optimum. No direction is taken to be wider than the prior."""
    prior_gradient, prior_curvature = steps.prior_derivatives(space, optima.points)
    lower, upper = steps.room(space, optima.points)
    gradients = optima.gradients / temperature + prior_gradient
    # Against a bound the density falls exponentially, over a length of one over its gradient.
    pressing = np.where(gradients > 0, -lower, upper) * np.abs(gradients) < 1
    diagonal = np.maximum(prior_curvature, 1) + np.where(pressing, gradients**2, 0)
    return optima.curvatures / temperature + diagonal[..., None] * np.eye(diagonal.shape[1])
