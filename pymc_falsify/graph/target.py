"""What a PyMC model says about a population: discrepancies, weights and failed runs."""

from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.simulator import SimulatorRV
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.graph.traversal import applys_between, graph_inputs
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.random.type import random_generator_type
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.variable import TensorVariable

from pymc_falsify import results
from pymc_falsify.graph.batching import BatchFunction, evaluate
from pymc_falsify.graph.contracts import Array, ForwardOp, Status, Term, TermMarker
from pymc_falsify.graph.draws import distinct_names
from pymc_falsify.graph.particles import Level, Particles
from pymc_falsify.graph.space import Space
from pymc_falsify.graph.stochastic import simulate

N_CLOSEST = 100
#: Without residuals, a scout's step costs simulations as the square of the dimension.
MAX_BLIND_DIMENSIONS = 12


class Target:
    """A model, ready to be evaluated a population at a time.

    Each compact term is taken apart into a column of scores with a goal, and a weight. Everything
    else in the model's data log density is weight.
    """

    def __init__(self, model: pm.Model) -> None:
        self.space = Space(model)
        self._accuracy = pt.dscalar("accuracy")
        self._rng = random_generator_type("rng")
        self._particle = pt.dscalar("particle")
        logps = self.space.observed_logps + self.space.in_values(model.potentials)
        located = [self.space.in_values(list(pair)) for pair in _location_misfits(model)]
        graph = self._rewired(logps + [part for pair in located for part in pair])
        logps, located = graph.outputs[: len(logps)], graph.outputs[len(logps) :]

        summands = [_summands(logp) for logp in logps]
        weights = []
        self.terms: list[Term] = []
        self.term_names: list[str] = []
        for variable, pieces in zip(model.observed_RVs + model.potentials, summands, strict=True):
            for piece in pieces:
                if _is_marked(piece) and not piece.owner.op.rule.exact:
                    self.terms.append(Term.from_marker(piece.owner))
                    self.term_names.append(variable.name)
                else:
                    weights.append(piece.sum())
        self.term_names = distinct_names(self.term_names)
        self._check_terms()
        self.identity = _identity(model, logps, summands)
        parts = [term.rule.parts(term.prediction, term.observed) for term in self.terms]
        # Outside its region a kernel may be zero, which must not end the search there.
        kernels = [part.log_weight for part in parts if part.log_weight is not None]
        weights += [pt.switch(pt.isinf(k) | pt.isnan(k), 0.0, k) for k in kernels]
        self.is_weighted = bool(weights)

        guided = [index for index, part in enumerate(parts) if part.guide is not None]
        scores = [part.discrepancy for part in parts] + [parts[i].guide for i in guided]
        goals = [part.threshold for part in parts] + [parts[i].guide_threshold for i in guided]
        self.goals = np.array(evaluate(*goals) if goals else [], dtype=float)
        #: For each term, the column that leads the search: its guide's, if it has one.
        self.leading = np.arange(len(parts))
        self.leading[guided] = len(parts) + np.arange(len(guided))
        self.observed = [evaluate(term.observed)[0] for term in self.terms]

        nodes = graph.toposort()
        self.forward: list[Apply] = [node for node in nodes if isinstance(node.op, ForwardOp)]
        self.is_approximate = any(node.op.approximate for node in self.forward)
        self.is_stochastic = any(self._rng in node.inputs for node in nodes)
        self.costly = [node for node in self.forward if node.op.costly]
        statuses = [node.outputs[1] for node in self.forward]
        self._function = self._compile([pt.add(np.float64(0), *weights), *scores, *statuses])

        marked = [Term.from_marker(node) for logp in logps for node in _markers(logp)]
        predictions = [term.prediction for term in marked] + located[::3]
        misfits = [term.rule.misfit(term.prediction, term.observed) for term in marked]
        self._misfits = misfits + located[1::3]
        data = [term.observed for term in marked] + located[2::3]
        self.record_lengths = [np.count_nonzero(~np.isnan(evaluate(d)[0])) for d in data]
        self.n_measurements = sum(self.record_lengths)
        # Scouts descend on the continuous columns, where runs are repeatable.
        shaping = self.space.columns_of(predictions or self.space.values)
        blind = not predictions and len(shaping) > MAX_BLIND_DIMENSIONS
        shaping = shaping[:0] if self.is_stochastic or blind else shaping
        self.scouted_columns = shaping[~self.space.is_integer[shaping]]
        self.index_columns = shaping[self.space.is_integer[shaping]]

    @property
    def final_level(self) -> Level:
        return self.level_at(self.goals[: len(self.terms)])

    def level_at(self, thresholds: Array) -> Level:
        """Full weights, and the terms' own discrepancies cut at `thresholds`."""
        cuts = np.full(len(self.goals), np.inf)
        cuts[: len(self.terms)] = thresholds
        return Level(cuts, 1.0)

    def __call__(self, points: Array, log_prior: Array, accuracy: float, seed: int) -> Particles:
        """Simulate every point."""
        n = len(points)
        rng = np.random.default_rng(seed) if self.is_stochastic else None
        log_weight, *rest = self._function(np.zeros(n), *self.space.split(points), accuracy, rng)
        n_scores = len(self.goals)
        scores = np.array(rest[:n_scores], dtype=float).reshape(n_scores, n).T
        unfinished = np.zeros(n, dtype=bool)
        for status in rest[n_scores:]:
            unfinished |= (status == Status.UNFINISHED).reshape(n, -1).any(axis=1)
        # A forward model that this particle does not use (a model index picks another) may fail.
        failed = ~(np.isfinite(log_weight) & np.isfinite(scores).all(axis=1))
        return Particles(
            points,
            log_prior,
            np.where(failed[:, None], np.inf, scores),
            np.where(failed, -np.inf, log_weight),
            unfinished & failed,
        )

    def misfits(self, points: Array, accuracy: float) -> Array:
        """Standardised residuals, a row per point."""
        n = len(points)
        parts = self._misfit_function(np.zeros(n), *self.space.split(points), accuracy, None)
        return np.hstack([part.reshape(n, -1) for part in parts])

    @cached_property
    def _misfit_function(self) -> BatchFunction:
        return self._compile(self._misfits)

    def shortfall(self, particles: Particles) -> Array:
        """The worst term's discrepancy above its threshold, relative to that threshold."""
        goals = self.goals[: len(self.terms)]
        scale = np.where(goals == 0, 1, np.abs(goals))
        return ((particles.scores[:, : len(goals)] - goals) / scale).max(axis=1, initial=-np.inf)

    def closest(self, groups: list[Particles | None]) -> Particles:
        """The distinct particles nearest to surviving. There are none without a falsifier."""
        particles = Particles.join([group for group in groups if group is not None])
        shortfall = self.shortfall(particles)
        order = np.argsort(shortfall)[:N_CLOSEST]
        return particles[order[np.isfinite(shortfall[order])]].distinct()

    def at_points(
        self, expressions: list[TensorVariable], points: Array, accuracy: float
    ) -> list[Array]:
        """Parts of the terms' graphs. Costly simulators answer from their stored runs."""
        values, rng = self.space.split(points), np.random.default_rng(0)
        return self._compile(expressions)(np.zeros(len(points)), *values, accuracy, rng)

    def explain_unfinished(self) -> str:
        return " ".join(dict.fromkeys(node.op.explain_unfinished() for node in self.forward))

    def _compile(self, outputs: list[TensorVariable]) -> BatchFunction:
        inputs = [self._particle, *self.space.values]
        return BatchFunction(inputs, outputs, shared=[self._accuracy, self._rng])

    def _rewired(self, logps: list[TensorVariable]) -> FunctionGraph:
        """A copy in which solvers take our accuracy, and simulators our random stream."""
        graph = FunctionGraph(outputs=logps, clone=True, copy_inputs=False)
        # Repeated calls with the same arguments become one run.
        MergeOptimizer().rewrite(graph)
        for node in graph.toposort():
            if isinstance(node.op, ForwardOp):
                graph.change_node_input(node, 0, self._accuracy, import_missing=True)
            elif isinstance(node.op, SimulatorRV):
                draw = simulate(node.outputs[1], self._particle, self._rng)
                graph.replace(node.outputs[1], draw, import_missing=True)
        return graph

    def _check_terms(self) -> None:
        for name, term in zip(self.term_names, self.terms, strict=True):
            if set(graph_inputs([term.observed, *term.rule.inputs])) & set(self.space.values):
                raise ValueError(
                    f"The errors or the data of {name!r} depend on a free variable, so the widest "
                    "errors would always win. Fix them, or use pf.Likelihood, which allows this."
                )


def _location_misfits(model: pm.Model) -> list[tuple[TensorVariable, ...]]:
    """The prediction, standardised residuals and data of each ordinary likelihood that has such."""
    pairs = []
    for rv in model.observed_RVs:
        family = getattr(rv.owner.op, "name", None)
        if family in ("normal", "lognormal", "laplace", "logistic", "cauchy", "studentt", "t"):
            location, scale = rv.owner.op.dist_params(rv.owner)[-2:]
            observed = model.rvs_to_values[rv]
            observed = pt.log(observed) if family == "lognormal" else observed
            pairs.append((location, (location - observed) / scale, observed))
    return pairs


def _is_marked(variable: Variable) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, TermMarker)


def _markers(variable: Variable) -> list[Apply]:
    return [n for n in applys_between([], [variable]) if isinstance(n.op, TermMarker)]


def _summands(logp: TensorVariable) -> list[TensorVariable]:
    """Pieces that add up to `logp`. A term used in any other way stays an opaque weight."""
    node = logp.owner
    if _is_marked(logp) or not _markers(logp):
        return [logp]
    if isinstance(node.op, Sum | DimShuffle | ViewOp | SpecifyShape | CheckAndRaise):
        return _summands(node.inputs[0])
    scalar_op, pieces = getattr(node.op, "scalar_op", None), list(node.inputs)
    if isinstance(scalar_op, ps.Sub):
        pieces[1] = -pieces[1]
    repeats = any(piece.type.broadcastable != logp.type.broadcastable for piece in pieces)
    if isinstance(node.op, MakeVector) or (isinstance(scalar_op, ps.Add | ps.Sub) and not repeats):
        return [summand for piece in pieces for summand in _summands(piece)]
    return [logp]


def _identity(
    model: pm.Model, logps: list[TensorVariable], summands: list[list[TensorVariable]]
) -> results.Identity:
    """What the evidence means: each term's rule and data."""
    terms: list[dict[str, str]] = []
    exact: list[Array] = []
    for variable, logp, pieces in zip(
        model.observed_RVs + model.potentials, logps, summands, strict=True
    ):
        for marker in _markers(logp):
            term = Term.from_marker(marker)
            (observed,) = evaluate(term.observed)
            if term.rule.exact:
                exact.append(observed)
            else:
                terms.append(results.describe_term(term.rule, observed))
        if all(_is_marked(piece) for piece in pieces):
            continue
        if variable in model.potentials:
            terms.append({"rule": f"the potential {variable.name!r}"})
            continue
        (observed,) = evaluate(model.rvs_to_values[variable])
        op = variable.owner.op
        if isinstance(op, SimulatorRV):
            names = [getattr(f, "__name__", type(f).__name__) for f in (op._distance, op._sum_stat)]
            terms.append(
                {
                    "rule": f"Simulator distance {names[0]} of {names[1]}",
                    "errors": f"epsilon {results.describe_data(evaluate(op.epsilon)[0])}",
                    "data": results.describe_data(observed),
                }
            )
        else:
            exact.append(observed)
    return results.make_identity(terms, exact)
