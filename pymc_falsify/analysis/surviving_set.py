"""A sampled model's surviving set as an optimiser sees it: constraints, and quantities on it."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs

from pymc_falsify import results
from pymc_falsify.errors.laws import Gaussian, Graph
from pymc_falsify.graph.contracts import Array, ForwardOp, Status, Term
from pymc_falsify.graph.stand_ins import stand_in
from pymc_falsify.graph.target import Target
from pymc_falsify.rules import NMSE, ErrorBH, ErrorSidak, LikelihoodBH, LikelihoodSidak, Residuals
from pymc_falsify.rules.ranks import rank_fractions
from pymc_falsify.simulators.emulator.ops import EmulatorOp

#: The largest error of an emulator at an extreme, as a share of its output's range over the draws.
TRUSTED_ERROR = 0.25


class SurvivingSet(Target):
    """The points that the prior allows and no term rejects, whatever their weights."""

    def __init__(self, model: pm.Model, quantities: Graph, accuracy: float) -> None:
        super().__init__(model)
        self.accuracy = accuracy
        # A term's prediction is written over inputs that only share the free variables' names.
        free = {rv.name: rv for rv in model.free_RVs}
        inputs = graph_inputs([quantities], blockers=model.free_RVs)
        named = {v: free[v.name] for v in inputs if v.owner is None and v.name in free}
        quantities = graph_replace(quantities, named)
        graph = self._rewired(self.space.in_values([quantities]))
        margins, smooth = zip(*map(_margins, self.terms), strict=True)
        #: Whether a gradient method can be trusted to end at a local extreme.
        self.is_smooth = all(smooth) and not self.space.is_integer.any()
        self._own_runs = [node for node in graph.toposort() if isinstance(node.op, ForwardOp)]
        statuses = [node.outputs[1] for node in self._own_runs]
        self._values = self._compile([graph.outputs[0], *statuses])
        self._constrained = self._compile([graph.outputs[0], pt.concatenate(margins)])

    def survives(self, points: Array) -> Array:
        log_prior = self.space.log_prior(points)
        if (alive := np.isfinite(log_prior)).any():
            found = self(points[alive], log_prior[alive], self.accuracy, 0)
            _require_finished(found.unfinished, self.explain_unfinished())
            alive[alive] = np.isfinite(found.log_weight) & (self.shortfall(found) <= 0)
        return alive

    def values(self, survivors: Array) -> Array:
        values, *statuses = self._values(*self._arguments(survivors))
        for node, status in zip(self._own_runs, statuses, strict=True):
            _require_finished(status == Status.UNFINISHED, node.op.explain_unfinished())
        return values

    def constrained(self, points: Array) -> list[Array]:
        """The quantities, and margins that are all positive for a survivor and of order 1."""
        return self._constrained(*self._arguments(points))

    def beyond_emulators(self, points: Array, draws: Array) -> Array:
        """Whether an emulator that is taken as exact is too unsure at each point to be so."""
        unsure = np.zeros(len(points), dtype=bool)
        for node in [*self.forward, *self._own_runs]:
            if isinstance(op := stand_in(node.op), EmulatorOp) and not op.uncertain:
                inputs = self._compile([node.inputs[1]])
                at_points, at_draws = (inputs(*self._arguments(x))[0] for x in (points, draws))
                spans = np.ptp(op.surrogate.mean(op.checked(at_draws)[0]), axis=0)
                errors = op.surrogate.standard_deviation(op.checked(at_points)[0])[:, spans > 0]
                shares = errors / spans[spans > 0]
                unsure |= (shares > TRUSTED_ERROR).reshape(len(points), -1).any(axis=1)
        return unsure

    def _arguments(self, points: Array) -> tuple[Any, ...]:
        return np.zeros(len(points)), *self.space.split(points), self.accuracy, None


def _require_finished(unfinished: Array, advice: str) -> None:
    if unfinished.any():
        raise results.NotConverged(
            f"The search for the extremes met runs that could not be finished, and bounds without "
            f"them could be too narrow. {advice}"
        )


def _margins(term: Term) -> tuple[Graph, bool]:
    """A term as inequalities, and whether those are smooth."""
    rule: Any = term.rule
    residuals = Residuals(rule.errors, term.prediction, term.observed)
    if type(rule) is ErrorSidak:
        # Its discrepancy has a kink at each corner, which is where the extremes lie.
        if residuals.law.has_normal_scores:
            place = residuals.standardised / residuals.law.reach(rule.sidak_level(residuals))
        else:
            lower, upper = residuals.law.interval(rule.sidak_level(residuals))
            errors = residuals.spread(residuals.whitened)
            place = residuals.select((2 * errors - lower - upper) / (upper - lower))
        return pt.concatenate([1 - place, 1 + place]), True
    if type(rule) is ErrorBH:
        limits = -pt.log(np.float64(1 - rule.phi) * rank_fractions(residuals.count))
        return 1 + pt.sort(residuals.log_p) / limits, False
    parts = rule.parts(term.prediction, term.observed)
    scale = pt.switch(pt.eq(parts.threshold, 0), 1, pt.abs(parts.threshold))
    quadratic = isinstance(residuals.law.standard_form()[0], Gaussian)
    smooth = quadratic and type(rule) in (NMSE, LikelihoodSidak, LikelihoodBH)
    return ((parts.threshold - parts.discrepancy) / scale)[None], smooth
