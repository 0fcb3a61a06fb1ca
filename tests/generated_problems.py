"""A seeded generator of problems in 2 to 50 dimensions whose evidence is known.

Seeds below `FIRST_UNSEEN` are for tuning. The others are for reporting, and nothing is tuned on
them.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from hard_problems import reach
from scipy import special, stats

import pymc_falsify as pf

FIRST_UNSEEN = 2000


def rotation(rng, dimension):
    return stats.ortho_group.rvs(dimension, random_state=rng)


def mixture(rng, dimension):
    """Tilted Gaussians with random weights and widths, as a bare density.

    Each dominates the others on at least 0.5% of the prior. A needle that does not can be found by
    no method, and widths that differ make such needles in many dimensions, so they are drawn again.
    """
    count, contrast, prior = rng.integers(2, 6), 1.2, rng.uniform(-5, 5, (4000, dimension))
    weights = rng.dirichlet(np.ones(count))
    while True:
        means = rng.uniform(-3, 3, (count, dimension))
        widths = 0.1 * np.exp(contrast * rng.uniform(-1, 1, (count, 1)))
        widths = widths * np.exp(rng.uniform(-1, 0, (count, dimension)))
        whiten = np.array([rotation(rng, dimension) / width[:, None] for width in widths])
        peaks = np.log(weights) - np.log(widths * np.sqrt(2 * np.pi)).sum(axis=1)
        logs = peaks[:, None] - np.square((prior - means[:, None]) @ whiten.mT).sum(axis=2) / 2
        if np.bincount(logs.argmax(axis=0), minlength=count).min() >= 20:
            break
        contrast *= 0.9
    with pm.Model() as model:
        x = pm.Uniform("x", -5, 5, shape=dimension)
        parts = [
            p - pt.sqr(w @ (x - m)).sum() / 2 for p, w, m in zip(peaks, whiten, means, strict=True)
        ]
        pm.Potential("y", pt.logsumexp(pt.stack(parts)))
    return model, -dimension * np.log(10)


def warped_ridge(rng, dimension):
    """Some coordinates follow a parabola, cubic or sine of another. Up to ten are also rotated."""
    n_bent = rng.integers(1, min(dimension // 2, 4) + 1)
    widths = np.exp(rng.uniform(np.log(0.03), 0, dimension))
    widths[:n_bent] = 1
    widths[-n_bent:] = np.exp(rng.uniform(np.log(0.003), np.log(0.3), n_bent))
    curves = [lambda a: a**2 / 2, lambda a: a**3 / 10, lambda a: pt.sin(1.5 * a)]
    turn = rotation(rng, dimension) if dimension <= 10 and rng.random() < 0.5 else np.eye(dimension)
    with pm.Model() as model:
        x = turn @ pm.Uniform("x", -25, 25, shape=dimension)
        bends = [rng.uniform(0.3, 1) * curves[rng.integers(3)](x[i]) for i in range(n_bent)]
        straightened = pt.concatenate([x[:-n_bent], x[-n_bent:] - pt.stack(bends)])
        data = np.zeros(dimension)
        if falsify := rng.random() < 0.5:
            pf.Unfalsified("y", straightened, pf.ErrorSidak(widths), observed=data)
        else:
            pm.Normal("y", straightened, widths, observed=data)
    volume = np.log(2 * reach(dimension) * widths).sum() if falsify else 0
    return model, volume - dimension * np.log(50)


def tilted_polytope(rng, dimension):
    """A sheared product of regular polygons, so that facets can outnumber the dimensions."""
    most = rng.choice([2, 4])
    facets, log_volume = [], 0.0
    for first in range(0, dimension - 1, 2):
        count = rng.integers(2, most + 1)
        angles, rows = np.pi * np.arange(count) / count, np.zeros((count, dimension))
        rows[:, first], rows[:, first + 1] = np.cos(angles), np.sin(angles)
        facets.append(rows)
        log_volume += np.log(2 * count * np.tan(np.pi / (2 * count)))
    if dimension % 2:
        facets.append(np.eye(dimension)[-1:])
        log_volume += np.log(2)
    stiffness = np.exp(rng.uniform(np.log(2), np.log(60), dimension))
    shear = rotation(rng, dimension) * stiffness @ rotation(rng, dimension)
    matrix = np.vstack(facets) @ shear
    data = matrix @ rng.uniform(-1, 1, dimension)
    with pm.Model() as model:
        x = pm.Uniform("x", -3, 3, shape=dimension)
        pf.Unfalsified("y", matrix @ x, pf.ErrorSidak(0.1), observed=data)
    scale = dimension * np.log(0.1 * reach(len(data)) / 6)
    return model, log_volume + scale - np.log(stiffness).sum()


def optimum_on_bounds(rng, dimension):
    """The first coordinates' best fits lie beyond a bound. The others are coupled to those."""
    n_bound = rng.integers(1, dimension + 1)
    widths = np.exp(rng.uniform(np.log(1e-3), np.log(0.03), dimension))
    beyond, upper = rng.uniform(-1, 5, n_bound), rng.random(n_bound) < 0.5
    best = np.full(dimension, 0.5)
    best[:n_bound] = np.where(upper, 1 + beyond * widths[:n_bound], -beyond * widths[:n_bound])
    coupling = np.eye(dimension)
    coupling[n_bound:, :n_bound] = rng.normal(0, 0.3 / n_bound**0.5, (dimension - n_bound, n_bound))
    with pm.Model() as model:
        x = pm.Uniform("x", 0, 1, shape=dimension)
        pf.Unfalsified("y", coupling @ x, pf.Likelihood(widths), observed=coupling @ best)
    return model, special.log_ndtr(-beyond).sum()


FAMILIES = [mixture, warped_ridge, tilted_polytope, optimum_on_bounds]


def generated(seed):
    """A name, a model and its log evidence. Dimensions are spread evenly in their logarithm."""
    rng, family = np.random.default_rng(seed), FAMILIES[seed % len(FAMILIES)]
    dimension = int(np.exp(rng.uniform(np.log(2), np.log(51))))
    return f"{family.__name__} {seed} in {dimension} dimensions", *family(rng, dimension)
