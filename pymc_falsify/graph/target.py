"""What a PyMC model says about a population: discrepancies, weights and failed runs."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.graph.traversal import applys_between, graph_inputs
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import random_generator_type
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.variable import TensorVariable

from pymc_falsify import results
from pymc_falsify._compat import SimulatorRV, simulator_functions
from pymc_falsify.graph.batching import BatchFunction, evaluate
from pymc_falsify.graph.building import quick_building
from pymc_falsify.graph.contracts import Array, ForwardOp, Status, Term, TermMarker
from pymc_falsify.graph.cost import Cost
from pymc_falsify.graph.draws import distinct_names, has_random_node
from pymc_falsify.graph.particles import Particles
from pymc_falsify.graph.space import Space
from pymc_falsify.graph.stand_ins import stand_in
from pymc_falsify.graph.stochastic import simulate
from pymc_falsify.graph.uncertainty import EmulatorError


class Target:
    """A model, ready to be evaluated a population at a time.

    Each compact term is taken apart into a column of scores with a goal, and a weight. Everything
    else in the model's data log density is weight.
    """

    @quick_building()
    def __init__(self, model: pm.Model) -> None:
        self.space = Space(model)
        self._accuracy = pt.dscalar("accuracy")
        self._rng = random_generator_type("rng")
        self._particle = pt.dscalar("particle")
        # One at a time, since PyMC's joint density would rewrite the predictions away.
        logps = [self.space.logps([rv])[0] for rv in model.observed_RVs]
        located = _located_parameters(self.space)
        graph = self._rewired(logps + self.space.in_values(model.potentials) + located)
        split = len(graph.outputs) - len(located)
        logps, self._located = graph.outputs[:split], graph.outputs[split:]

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
                    weights.append(_with_emulator_error(piece).sum())
        self.term_names = distinct_names(self.term_names)
        self._check_terms()
        self._pieces = [piece for pieces in summands for piece in pieces]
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
        self.is_emulated = any(node.op.emulated for node in self.forward)
        self.is_stochastic = any(self._rng in node.inputs for node in nodes)
        self.costly = [node for node in self.forward if node.op.costly]
        statuses = [node.outputs[1] for node in self.forward]
        self._outputs = [pt.add(np.float64(0), *weights), *scores]
        self._function = self._compile([*self._outputs, *statuses])

    def __call__(self, points: Array, log_prior: Array, accuracy: float, seed: int) -> Particles:
        """Simulate every point."""
        inputs = np.zeros(len(points)), *self.space.split(points), accuracy, self.stream(seed)
        return self._particles(points, log_prior, *self._function(*inputs))

    def given(
        self, variables: list[TensorVariable]
    ) -> Callable[[Array, Array, float, list[Array]], Particles]:
        """Like a call, but its last argument has the values to assume for these `variables`."""
        function = self._compile(self._outputs, variables)

        def call(points: Array, log_prior: Array, accuracy: float, given: list[Array]) -> Particles:
            inputs = np.zeros(len(points)), *self.space.split(points), *given
            return self._particles(points, log_prior, *function(*inputs, accuracy, self.stream(0)))

        return call

    def _particles(
        self, points: Array, log_prior: Array, log_weight: Array, *rest: Array
    ) -> Particles:
        n, n_scores = len(points), len(self.goals)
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

    def stream(self, seed: int) -> np.random.Generator | None:
        return np.random.default_rng(seed) if self.is_stochastic else None

    @cached_property
    @quick_building()
    def cost(self) -> Cost:
        """What an optimiser descends. A term with fixed errors enters by its residuals."""
        residuals, log_weights, predictions = [], [], list(self._located)
        for piece in self._pieces:
            terms = [Term.from_marker(node) for node in _markers(piece)]
            fixed = [term for term in terms if not len(self.space.columns_of([*term.rule.inputs]))]
            if not (_is_marked(piece) and fixed):
                fixed = [term for term in fixed if not term.rule.exact]
            residuals += [term.rule.misfit(term.prediction, term.observed) for term in fixed]
            if not fixed:
                log_weights.append(piece.sum())
                predictions += [term.prediction for term in terms]
        return Cost(self.space, residuals, log_weights, predictions, self._compile)

    def shortfall(self, particles: Particles) -> Array:
        """The worst term's discrepancy above its threshold, relative to that threshold.

        Without a falsifier it is minus the log likelihood.
        """
        if not self.terms:
            return -particles.log_weight
        goals = self.goals[: len(self.terms)]
        scale = np.where(goals == 0, 1, np.abs(goals))
        return ((particles.scores[:, : len(goals)] - goals) / scale).max(axis=1)

    def at_points(
        self, expressions: list[TensorVariable], points: Array, accuracy: float
    ) -> list[Array]:
        """Parts of the terms' graphs."""
        return self.function_of(expressions)(points, accuracy)

    def function_of(
        self, expressions: list[TensorVariable]
    ) -> Callable[[Array, float], list[Array]]:
        """`at_points`, prepared once for many calls."""
        function = self._compile(expressions)
        return lambda points, accuracy: function(
            np.zeros(len(points)), *self.space.split(points), accuracy, self.stream(0)
        )

    def explain_unfinished(self) -> str:
        return " ".join(dict.fromkeys(node.op.explain_unfinished() for node in self.forward))

    def _compile(
        self, outputs: list[TensorVariable], given: Sequence[TensorVariable] = ()
    ) -> BatchFunction:
        inputs = [self._particle, *self.space.values, *given]
        return BatchFunction(inputs, outputs, shared=[self._accuracy, self._rng])

    def _rewired(self, logps: list[TensorVariable]) -> FunctionGraph:
        """A copy in which solvers take our accuracy, and simulators our random stream."""
        graph = FunctionGraph(outputs=logps, clone=True, copy_inputs=False)
        # Repeated calls with the same arguments become one run.
        MergeOptimizer().rewrite(graph)
        for node in graph.toposort():
            if isinstance(node.op, ForwardOp):
                node.op = stand_in(node.op)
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


def _located_parameters(space: Space) -> list[TensorVariable]:
    """The likelihoods' parameters that are predictions.

    A prediction has a value for each datum, or combines several free scalars.
    """
    located = []
    for rv in space.model.observed_RVs:
        op, shape = rv.owner.op, rv.type.broadcastable
        if isinstance(op, RandomVariable) and not isinstance(op, SimulatorRV):
            located += [
                p
                for p in space.in_values(list(op.dist_params(rv.owner)))
                if (p.type.broadcastable == shape and not all(shape))
                or (len(space.columns_of([p])) > 1 and p.ndim == rv.ndim)
            ]
    return [p for p in located if not has_random_node([p])]


def _with_emulator_error(piece: TensorVariable) -> TensorVariable:
    """A log density that allows for the error of the emulators now in its graph, if any."""
    nodes = applys_between([], [piece])
    if not any(isinstance(node.op, ForwardOp) and node.op.emulated for node in nodes):
        return piece
    if _is_marked(piece):
        term = Term.from_marker(piece.owner)
        return term.rule.log_term(term.prediction, term.observed)
    # A term that is part of a larger expression is rebuilt where it stands.
    if markers := _markers(piece):
        terms = {node.outputs[0]: _with_emulator_error(node.outputs[0]) for node in markers}
        return graph_replace(piece, terms)
    error = EmulatorError(piece)
    return error.integrate(piece) if error else piece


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
            names = [getattr(f, "__name__", type(f).__name__) for f in simulator_functions(op)]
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
