"""Whether solver error or chaos could change the answer, by solving a few models again."""

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.level import Level
from pymc_falsify.inference.tuning import TUNING


def moves_the_fit(evaluator: Evaluator, sample: Particles, tolerance: float) -> bool:
    """Whether solver error shifts a `sample` of good fits by over `tolerance` in log evidence.

    A score is judged against the way from its median to its goal, which holds half the mass.
    """
    target = evaluator.target
    if not target.is_approximate or not len(sample):
        return False
    coarse, fine = _solved_twice(evaluator, sample)
    own = slice(len(target.terms))
    margin = np.abs(target.goals[own] - np.median(sample.scores[:, own], axis=0)) + 1e-300
    with np.errstate(invalid="ignore", over="ignore"):
        shift = (np.abs(fine.scores - coarse.scores)[:, own] / margin).sum(axis=1)
        shift += np.abs(fine.log_weight - coarse.log_weight)
    shift = np.where(np.isnan(shift), np.inf, shift)[~fine.unfinished]
    return not len(shift) or np.quantile(shift, TUNING.checked_quantile, method="lower") > tolerance


def rejects_wrongly(evaluator: Evaluator, level: Level, kept: Particles, rest: Particles) -> bool:
    """Whether solver error removed models that belong among the `kept`.

    The kept ones cannot show this: they are the models that the solver got right.
    """
    if not evaluator.target.is_approximate or not len(kept):
        return False
    typical = np.quantile(level.log_factor(kept), TUNING.typical_quantile)
    rejected = rest[
        np.isfinite(rest.log_prior) & (level.log_factor(rest) < typical - TUNING.wrong_rejection)
    ]
    if not len(rejected):
        return False
    coarse, fine = _solved_twice(evaluator, rejected)
    restored = (level.log_factor(fine) >= typical) & (level.log_factor(coarse) < typical)
    # A model on the very edge of a bound changes sides with any error, however small.
    shortfall = evaluator.target.shortfall
    return bool((restored & (shortfall(coarse) - shortfall(fine) > TUNING.edge_width)).any())


def chaotic_share(evaluator: Evaluator, points: Array) -> float:
    """The share of `points` at which a tiny change of the parameters already scrambles the fit.

    A smooth response changes in proportion, however steep it is. A chaotic one has saturated.
    """
    space, chosen = evaluator.target.space, points[: 2 * TUNING.n_checked]
    direction = evaluator.rng.standard_normal((len(chosen), 1, space.dimension))
    lengths = np.array([0, *TUNING.chaos_probes])[:, None] * space.spread * ~space.is_integer
    fits = evaluator.fits(chosen[:, None] + direction * lengths)
    with np.errstate(all="ignore"):
        features, slopes = (part[:, 1:] - part[:, :1] for part in fits[1:])
        tiny, small = np.abs(features * slopes).sum(axis=2).T
    scrambled = (tiny > TUNING.chaos_saturation * small) & (tiny > features.shape[2])
    return float(np.mean(scrambled & np.isfinite(fits.cost).all(axis=1)))


def _solved_twice(evaluator: Evaluator, particles: Particles) -> tuple[Particles, Particles]:
    coarse = particles[:: max(1, len(particles) // TUNING.n_checked)][: TUNING.n_checked]
    points, seed = (coarse.points, coarse.log_prior), evaluator.new_seed()
    if evaluator.target.is_stochastic:
        coarse = evaluator.simulate(*points, evaluator.accuracy, seed)
    return coarse, evaluator.simulate(*points, evaluator.accuracy / TUNING.check_refinement, seed)
