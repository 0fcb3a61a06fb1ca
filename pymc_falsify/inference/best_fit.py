"""The search alone, for a first look at a model class."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm

from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.contracts import Array, Rule
from pymc_falsify.graph.target import Target
from pymc_falsify.inference import driver, options, report
from pymc_falsify.inference.pipeline import History, search_modes
from pymc_falsify.threads import use_cores


@dataclass(frozen=True)
class BestFit:
    """The model that fits best, within the bounds of the priors.

    Attributes
    ----------
    parameters : dict
        The value of each free variable.
    n_simulations : int
    widening : float or None
        The factor on the errors' width at which it would just survive. It is below 1 if the class
        survives, and None without a falsifier.
    phi : float or None
        The smallest φ at which it would survive, and 1 if that is too near 1 to tell apart. It is
        None without a falsifier that has a φ.
    log_likelihood : float or None
        Its log likelihood, in a model without a falsifier.
    """

    parameters: dict[str, Any]
    n_simulations: int
    widening: float | None = None
    phi: float | None = None
    log_likelihood: float | None = None


def best_fit(
    model: pm.Model | None = None,
    random_seed: int | np.random.Generator | None = None,
    *,
    cores: int | None = None,
    max_simulations: int | None = None,
    particles: int | None = None,
    unsolved: options.Unsolved = "stop",
) -> BestFit:
    """Find the model that is closest to surviving or, without a falsifier, the likeliest.

    It runs the optimiser of `sample` and nothing else, so it gives no draws and no verdict. The
    priors guide the search and bound it, but do not pull on the answer. The keywords are those of
    `sample`.

    Raises
    ------
    NotConverged
        If the budget ends first, or the simulations cannot be trusted.

    Examples
    --------
    >>> with pm.Model():
    ...     pf.Unfalsified("y", pm.Normal("x") * np.ones(2), pf.ErrorSidak(0.1), observed=[0, 1])
    ...     fit = pf.best_fit(random_seed=0)
    >>> round(fit.parameters["x"], 2), round(fit.widening, 2)
    (0.5, 1.78)
    """
    target = Target(pm.modelcontext(model))
    size = options.make_settings(target, 1, 1, particles, None).particles
    evaluator = options.make_evaluator(target, random_seed, max_simulations, unsolved)
    with use_cores(cores), one_call(target.identity):
        with driver.running(evaluator, History()):
            search_modes(evaluator, size, until_survivor=False)
        best = evaluator.closest[:1]
        report.mark_posterior(target, best.points, evaluator.accuracy)
        graphs = [term.prediction for term in target.terms]
        predictions = target.at_points(graphs, best.points, evaluator.accuracy) if graphs else []
    named = target.space.named(best.points)
    parameters = {name: v[0] if v.ndim > 1 else v.item() for name, v in named.items()}
    if not target.terms:
        return BestFit(parameters, evaluator.n_simulations, log_likelihood=best.log_weight.item())
    terms = list(zip(target.terms, predictions, target.observed, best.scores[0], strict=False))
    widening = max(term.rule.widening(predicted, data).item() for term, predicted, data, _ in terms)
    phis = [
        _smallest_phi(term.rule, data, score)
        for term, _, data, score in terms
        if term.rule.setting_name == "phi"
    ]
    return BestFit(parameters, evaluator.n_simulations, widening, max(phis, default=None))


def _smallest_phi(rule: Rule, observed: Array, discrepancy: float) -> float:
    """By bisection on its log odds, between the smallest and largest that a float holds well."""
    low, high = -36.0, 36.0
    while high - low > 1e-4:
        middle = (low + high) / 2
        phi = np.array([1 / (1 + np.exp(-middle))])
        low, high = (
            (low, middle) if discrepancy <= rule.thresholds(phi, observed)[0] else (middle, high)
        )
    return 1.0 if high == 36 else float(1 / (1 + np.exp(-high)))
