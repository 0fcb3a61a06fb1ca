"""Fitting a proposal to weighted points. The result does not depend on their units."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.inference.proposals.clusters import fit_components
from pymc_falsify.inference.proposals.ellipsoids import Ellipsoids
from pymc_falsify.inference.proposals.mixture import Chart, Mixture
from pymc_falsify.inference.proposals.shear import Shear, fit_shears
from pymc_falsify.inference.proposals.symmetry import Symmetry
from pymc_falsify.inference.proposals.transforms import (
    Chain,
    Linear,
    Logarithm,
    Marginals,
    moments,
)
from pymc_falsify.inference.tuning import TUNING, FitTuning
from pymc_falsify.weights import first_appearances, resample


@dataclass(frozen=True)
class Hints:
    """What is known of a level besides its particles."""

    bounds: tuple[Array, Array]
    #: Laplace's approximation of each mode, and whether each is a peak apart from the others.
    modes: Ellipsoids | None = None
    are_apart: bool = False
    symmetry: Symmetry = field(default_factory=Symmetry)
    #: The gradient of each residual.
    facets: Array | None = None


def fit_mixture(
    points: Array,
    weights: Array,
    hints: Hints,
    tuning: FitTuning,
    thorough: bool,
    rng: np.random.Generator,
) -> Mixture:
    """A chart for each separate mode, then heavy tails, and the modes that are still lacking.

    A `thorough` fit takes longer, and suits harder shapes.
    """
    dimension, modes = points.shape[1], hints.modes
    most = max(tuning.points, tuning.points_per_dimension * dimension) * (1 + thorough)
    points, weights = _thinned(points, weights, most, rng)
    points, owners = hints.symmetry.fold(points)[0], np.zeros(len(points), dtype=int)
    if modes is not None and (separate := hints.are_apart and len(modes) <= TUNING.max_charts):
        owners = modes.log_densities(modes.distances(points)).argmax(axis=0)
    shares, charts = np.bincount(owners, weights), []
    for index in np.argsort(-shares)[: np.count_nonzero(shares)]:
        own = points[owners == index], weights[owners == index] / shares[index]
        if index != shares.argmax() and len(own[0]) < TUNING.points_per_term * dimension:
            continue
        transform = _fit_transform(*own, hints, thorough)
        options = [_fit_chart(*own, transform, hints, tuning, thorough, rng)]
        if thorough and transform.links and dimension < TUNING.few_dimensions:
            # A closed curve is the graph of no function, and many plain components fit it better.
            options.append(_fit_chart(*own, Chain(), hints, tuning, thorough, rng))
        if modes is not None:
            laplace = modes[[index]] if separate else modes
            options.append(
                Chart(Chain(), laplace.scaled(1 / laplace.weights.sum()) + _ellipsoid(*own))
            )
        chart = max(options, key=partial(_merit, *own, None if modes is None else options[-1]))
        charts.append(_widened(chart, shares[index], tuning))
    total = sum(chart.components.weights.sum() for chart in charts)
    # Where the points thin out, a transform strays from the sheet.
    plain = _heavy_tailed(_ellipsoid(points, weights)).scaled(
        total * tuning.broad_share * TUNING.plain_share
    )
    if modes is not None:
        found = Mixture(tuple(charts)).log_density(modes.means)
        due = np.diag(modes.log_densities(modes.distances(modes.means)))
        lacked = np.where(found < due - TUNING.lacking_log_density, modes.weights, 0)
        least = tuning.mode_share * np.sqrt(modes.weights) / np.sqrt(modes.weights).sum()
        plain += replace(modes, weights=total * (least + TUNING.lacking_share * lacked))
    return Mixture((*charts, Chart(Chain(), plain)), hints.symmetry)


def _fit_chart(
    points: Array,
    weights: Array,
    transform: Chain,
    hints: Hints,
    tuning: FitTuning,
    thorough: bool,
    rng: np.random.Generator,
) -> Chart:
    """The fitted components, and last the ellipsoid of all the points."""
    evened = _evened(weights)
    flat, dimension, size = transform.forward(points)[0], points.shape[1], 1 / (evened @ evened)
    whole = _ellipsoid(flat, weights)
    entries = dimension * (dimension + 3) * (1 + dimension / TUNING.costly_dimensions)
    needed = TUNING.points_per_component + TUNING.points_per_entry * entries
    count = min(size / needed, 1 / (weights @ weights) / tuning.effective_per_component)
    count = int(np.clip(count, 1, TUNING.max_components[thorough]))
    if count > 1 and hints.modes is not None and len(hints.modes) > TUNING.max_charts:
        peaks = int((hints.modes.weights > TUNING.own_component_share).sum())
        count = max(count, min(peaks, int(size / (TUNING.points_per_term * dimension))))
    if count == 1:
        return Chart(transform, whole + whole)
    fitted = fit_components((flat - whole.means) @ whole.inverses[0].T, weights, count, tuning, rng)
    means = whole.means + fitted.means @ whole.factors[0].T
    factors, inverses = whole.factors @ fitted.factors, fitted.inverses @ whole.inverses
    fitted = Ellipsoids(
        fitted.weights / fitted.weights.sum(), means, factors, inverses, fitted.freedom
    )
    return Chart(transform, fitted + whole)


def _merit(points: Array, weights: Array, unfitted: Chart | None, chart: Chart) -> float:
    """By Akaike's criterion. Laplace's approximation is `unfitted`, and has no sampling noise."""
    dimension, components = points.shape[1], chart.components[:-1]
    n_parameters = 0 if chart is unfitted else len(components) * dimension * (dimension + 3) / 2
    log_densities = Mixture((Chart(chart.transform, components),)).log_density(points)
    return float(weights @ log_densities - n_parameters * (weights @ weights))


def _widened(chart: Chart, weight: float, tuning: FitTuning) -> Chart:
    """With a halo around each fitted component, and heavy tails on the ellipsoid of the whole."""
    fitted, whole = chart.components[:-1], chart.components[-1:]
    easing = min(1, TUNING.few_dimensions / fitted.means.shape[1])
    broad = tuning.broad_share * np.sqrt(easing)
    parts = fitted.scaled((1 - broad) * (1 - tuning.halo_share))
    if tuning.halo_share:
        parts += fitted.scaled((1 - broad) * tuning.halo_share, TUNING.halo_width**easing)
    # Where the points thin out, a shear strays from the sheet.
    sheared = [link.column for link in chart.transform.links if isinstance(link, Shear)]
    stretch = np.full(whole.means.shape[1], TUNING.broad_stretch**easing if sheared else 1.0)
    stretch[sheared] = TUNING.shear_stretch
    whole = replace(
        whole, factors=stretch[:, None] * whole.factors, inverses=whole.inverses / stretch
    )
    parts += _heavy_tailed(whole).scaled(broad)
    return Chart(chart.transform, parts.scaled(weight))


def _heavy_tailed(whole: Ellipsoids) -> Ellipsoids:
    return replace(whole, freedom=np.array([TUNING.broad_freedom]))


def _fit_transform(points: Array, weights: Array, hints: Hints, thorough: bool) -> Chain:
    """The best of a few changes of basis, each followed by shears and by fitted marginals."""
    dimension, evened = points.shape[1], _evened(weights)
    if len(points) < TUNING.points_per_term * (dimension + 2):
        return Chain()

    def sheared(chain: Chain) -> Chain:
        return Chain((*chain.links, *fit_shears(chain.forward(points)[0], evened, thorough)))

    logarithm = Logarithm.fit(points, evened, hints.bounds, thorough)
    options = [sheared(Chain((logarithm,) if logarithm else ()))]
    if thorough and dimension > 1:
        # A bend in a direction that is no column shows along the principal axes.
        axes = Linear.principal_axes(options[0].forward(points)[0], evened)
        options.append(sheared(Chain((*options[0].links, axes))))
    # In few dimensions a flat top costs little, and several components fit it better.
    many = dimension > TUNING.few_dimensions + 1
    if hints.facets is not None and (many or thorough):
        across = Chain((Linear.across_facets(points, weights, hints.facets),))
        options.append(sheared(across) if thorough else across)
    if many:
        options += [
            Chain((*c.links, Marginals.fit(c.forward(points)[0], weights))) for c in options
        ]
    gains = [c.gain(points, weights) - TUNING.link_cost * len(c.links) for c in options]
    return options[int(np.argmax(gains))]


def _evened(weights: Array) -> Array:
    """Even a point of little weight shows where a sheet lies, and where it ends."""
    return np.sqrt(weights) / np.sqrt(weights).sum()


def _thinned(
    points: Array, weights: Array, max_points: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """At most `max_points` distinct points, with weights that add up to 1."""
    points, weights = points[weights > 0], weights[weights > 0]
    first, place = first_appearances(points)
    points, weights = points[first], np.bincount(place, weights) / weights.sum()
    if len(points) <= max_points:
        return points, weights
    odds = _evened(weights)
    chosen, counts = np.unique(resample(np.log(odds), max_points, rng), return_counts=True)
    weights = counts * odds[chosen]
    return points[chosen], weights / weights.sum()


def _ellipsoid(points: Array, weights: Array) -> Ellipsoids:
    """The mean and covariance, kept invertible even for a collapsed population."""
    mean, scale, correlation = moments(points, weights)
    size = 1 / (weights @ weights)
    values, vectors = np.linalg.eigh(correlation)
    if len(mean) > 2 * TUNING.few_dimensions:
        # Eigenvalues inside the Marchenko-Pastur band differ by noise alone.
        band = min(np.sqrt(TUNING.particles_per_draw * len(mean) / size), TUNING.widest_noise_band)
        noise = np.abs(np.sqrt(np.abs(values)) - 1) < band
        if noise.mean() > TUNING.least_noise_share:
            values = np.where(noise, values[noise].mean(), values)
    ridge = 1e-13 if size > len(mean) + 1 else 0.1
    root = scale[:, None] * vectors * np.sqrt(np.abs(values) + ridge)
    return Ellipsoids.of_roots(np.ones(1), mean[None], root[None])
