"""Finding the maps that carry one mode onto its copies: reflections, shifts and permutations.

A map is guessed from two optima, and tested at points from the first out to the prior. Products of
maps then give all the other copies for one simulation each, where a descent would cost hundreds.
"""

from itertools import compress

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.space import Space
from pymc_falsify.inference.evaluator import Evaluator, Unfinished
from pymc_falsify.inference.optimize.modes import precision
from pymc_falsify.inference.optimize.steps import Optima
from pymc_falsify.inference.proposals.symmetry import Group, Symmetry
from pymc_falsify.inference.tuning import TUNING
from pymc_falsify.weights import normalized


def find_symmetry(
    evaluator: Evaluator, first: Optima, others: Array, known: Symmetry, temperature: float
) -> Symmetry:
    """`known`, extended to explain the `others` as copies of the `first` optimum, if they are."""
    space, centre = evaluator.target.space, first.points[0]
    # Noise scatters the optima, and so the maps between them, over the modes' tempered width.
    temperature = temperature if evaluator.target.is_stochastic else 1.0
    variances = np.diag(np.linalg.inv(precision(space, first, temperature)[0]))
    widths = np.full(space.dimension, np.inf)
    widths[~space.is_integer] = np.sqrt(np.abs(variances)) * space.spread[~space.is_integer]
    tests = _test_points(evaluator, centre)
    symmetry, failures = known, 0
    for other in others:
        other = symmetry.fold(other[None])[0][0]
        differs = np.abs(other - centre) > TUNING.mode_separation * widths
        if not differs.any():
            continue
        if failures >= TUNING.symmetry_attempts:
            break
        candidates = _candidate_maps(space, centre, other, differs, widths)
        images = np.stack([tests, *(_apply(each, tests) for each in candidates)], axis=1)
        costs = evaluator.fits(images).cost
        with np.errstate(invalid="ignore"):
            rises = costs[:, :1] - costs[:, 0].min()
            allowed = TUNING.symmetry_tolerance + TUNING.symmetry_share * rises
            agree = np.abs(costs[:, 1:] - costs[:, :1]) < allowed
        # A map need not keep every point within the prior.
        tested = np.isfinite(costs[:, 1:] + costs[:, :1]).sum(axis=0)
        holds = agree.sum(axis=0) >= np.maximum(tested - 1, len(tests) / 4)
        generators = list(compress(candidates, holds))
        # Maps of single columns come first. Where they hold, a joint one would only merge groups.
        single = [each for each in generators if len(_moved_columns(each)) == 1]
        failures += not generators
        for generator in single or generators[:1]:
            symmetry = _extended(evaluator, symmetry, generator, centre, widths)
    return symmetry


def _test_points(evaluator: Evaluator, centre: Array) -> Array:
    """Any two peaks look alike from near by, so only distant points tell a true symmetry."""
    space, n = evaluator.target.space, TUNING.n_symmetry_tests
    offsets = np.nan_to_num(space.draw(n, evaluator.rng) - centre) * ~space.is_integer
    return centre + np.geomspace(TUNING.nearest_test, 1, n)[:, None] * offsets


def _candidate_maps(
    space: Space, centre: Array, other: Array, differs: Array, widths: Array
) -> list[Array]:
    """Affine maps, as matrices on `(point, 1)`, that take `centre` towards `other`."""
    maps = []
    # Equal values have changed places. A simplex's last entry, which has no column, takes part.
    before, after = space.embedding @ centre, space.embedding @ other
    tolerance = np.sqrt(np.square(space.embedding) @ np.where(space.is_integer, 0, widths) ** 2)
    changed = np.flatnonzero(np.abs(before - after) > TUNING.symmetry_tolerance * tolerance)
    for key in (np.positive, np.abs):
        sources, places = (changed[np.argsort(key(values[changed]))] for values in (before, after))
        if (np.abs(key(before[sources]) - key(after[places])) < tolerance[sources]).all():
            rows = space.embedding.copy()
            signs = np.where(before[sources] * after[places] < 0, -1, 1) if key is np.abs else 1
            rows[places] = space.embedding[sources] * np.reshape(signs, (-1, 1))
            maps.append(np.eye(space.dimension + 1))
            maps[-1][:-1, :-1] = rows[: space.dimension]
    columns = np.flatnonzero(differs)
    for group in [*columns[:, None], *[columns] * (len(columns) > 1)]:
        for sign in (-1, 1):
            maps.append(np.eye(space.dimension + 1))
            maps[-1][group, group], maps[-1][group, -1] = sign, other[group] - sign * centre[group]
    return maps


def _apply(affine: Array, points: Array) -> Array:
    return points @ affine[:-1, :-1].T + affine[:-1, -1]


def _moved_columns(affine: Array) -> Array:
    change = (affine != np.eye(len(affine)))[:-1]
    return np.flatnonzero(change.any(axis=1) | change[:, :-1].any(axis=0))


def _extended(
    evaluator: Evaluator, symmetry: Symmetry, generator: Array, centre: Array, widths: Array
) -> Symmetry:
    """With one group made of `generator` and the groups that share a column with it."""
    space, columns = evaluator.target.space, _moved_columns(generator)
    joined = [group for group in symmetry.groups if np.isin(group.columns, columns).any()]
    apart = [group for group in symmetry.groups if not np.isin(group.columns, columns).any()]
    generators = [generator, np.linalg.inv(generator)]
    generators += [each for group in joined for each in group.generators]
    columns = np.unique(np.concatenate([_moved_columns(each) for each in generators]))
    # The copies are tested a little inside the bounds, where rounding cannot carry them out.
    inset = np.minimum(widths, space.spread) * TUNING.symmetry_tolerance
    probe = np.clip(centre, space.bounds[0] + inset, space.bounds[1] - inset)
    scale = TUNING.mode_separation * np.minimum(widths, space.spread)[columns] / 2
    maps = frontier = np.eye(len(generator))[None]
    images, seed, best_prior = probe[None], evaluator.new_seed(), space.log_prior(probe[None])[0]
    highest = evaluator.fits(images[None], seed).cost[0, 0] + TUNING.negligible_log_mass
    while len(frontier):
        products = np.array([each @ old for old in frontier for each in generators])
        points, new = products[:, :-1, :-1] @ probe + products[:, :-1, -1], list[int]()
        log_priors = space.log_prior(points)
        least, seen = best_prior - TUNING.negligible_log_mass, images[:, columns]
        for index in np.flatnonzero(log_priors > least):
            if (np.abs(seen - points[index, columns]) > scale).any(axis=1).all():
                new.append(int(index))
                seen = np.vstack([seen, points[index, columns]])
        # Products of inexact maps drift off the modes, so only true copies are multiplied further.
        if new:
            new = list(compress(new, evaluator.fits(points[None, new], seed).cost[0] < highest))
        frontier, images = products[new], np.vstack([images, points[new]])
        maps, best_prior = np.concatenate([maps, frontier]), log_priors[new].max(initial=best_prior)
        if len(maps) > TUNING.max_copies:
            raise Unfinished(
                f"The fit has over {TUNING.max_copies:,} separate modes that are copies of "
                "one another. Narrow the priors, or order parameters that can change places."
            )
    if len(maps) <= max([len(group.weights) for group in joined], default=1):
        return symmetry
    block = maps[:, columns]
    weights = normalized(space.log_prior(images)) + TUNING.even_copy_share / len(maps)
    metric = (space.embedding / (np.abs(space.embedding) * space.spread).max(axis=1)[:, None])[
        :, columns
    ]
    group = Group.of(
        columns, block[..., columns], block[..., -1], weights, centre, metric, generators
    )
    return Symmetry((*apart, group))
