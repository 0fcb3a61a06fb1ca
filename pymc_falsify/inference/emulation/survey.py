"""Where an emulated posterior may lie, and how much of it rests on the emulators.

A model is seen in two ways. The *cautious* target allows for the emulators' error in every term,
and the *plain* one takes their means as exact. The error in the answer is how far the plain answer
moves when the means are replaced by whole simulators that the runs allow.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm

from pymc_falsify.graph.contracts import Array, ForwardOp
from pymc_falsify.graph.particles import Particles
from pymc_falsify.graph.stand_ins import standing_in
from pymc_falsify.graph.target import Target
from pymc_falsify.graph.uncertainty import CAUTION
from pymc_falsify.inference.emulation.tuning import EMULATION
from pymc_falsify.inference.estimate import Estimate
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.level import Level
from pymc_falsify.results import MAX_EMULATOR_SE
from pymc_falsify.simulators.emulator.ops import EmulatorOp
from pymc_falsify.simulators.emulator.surrogate import Surrogate
from pymc_falsify.weights import effective_size, log_sum, normalized, resample

#: Numbers in the outputs of a survey's draws. With many outputs there are fewer draws.
MAX_ELEMENTS = 5_000_000
LEAST_DRAWS = 500


class Emulated:
    """Both targets of a model. `ops` has the uncertain emulator for each Op in its graph."""

    def __init__(
        self, model: pm.Model, ops: Mapping[ForwardOp, EmulatorOp], cautious: Target | None = None
    ) -> None:
        self.ops = dict(ops)
        self.certain = {op: EmulatorOp(e.layout, e.shape, uncertain=False) for op, e in ops.items()}
        with standing_in(self.ops):
            self.cautious = cautious or Target(model)
        with standing_in(self.certain):
            self.plain = Target(model)
        owners = {certain: op for op, certain in self.certain.items()}
        self.nodes = [node for node in self.plain.forward if node.op in owners]
        #: For each node, the Op of the model that it stands for.
        self.owners = [owners[node.op] for node in self.nodes]
        self._inputs = self.plain.function_of([node.inputs[1] for node in self.nodes])
        self.given_outputs = self.plain.given([node.outputs[0] for node in self.nodes])
        width = sum(np.prod(node.outputs[0].type.shape) for node in self.nodes)
        #: The size of a survey.
        self.n_draws = int(np.clip(MAX_ELEMENTS // width, LEAST_DRAWS, EMULATION.survey_draws))

    @classmethod
    def of_tables(cls, target: Target) -> "Emulated":
        """For a target that holds `Emulator`s."""
        ops = {node.op: node.op for node in target.forward if node.op.emulated}
        emulated = cls(target.space.model, ops, target)
        for op in ops:
            emulated.use(op, op.surrogate)
        return emulated

    def use(self, op: ForwardOp, surrogate: Surrogate) -> None:
        self.ops[op].surrogate = self.certain[op].surrogate = surrogate

    def inputs(self, points: Array) -> dict[ForwardOp, Array]:
        """For each Op, `(point, call, input)`: a model may call a simulator several times."""
        found: dict[ForwardOp, list[Array]] = {op: [] for op in self.ops}
        for op, inputs in zip(self.owners, self._inputs(points, 1.0), strict=True):
            found[op].append(inputs.reshape(len(points), -1, inputs.shape[-1]))
        return {op: np.concatenate(calls, axis=1) for op, calls in found.items()}

    def largest(self, method: Callable[[Surrogate, Array], Array], points: Array) -> Array:
        """`(emulator, point)`: the largest value of a surrogate's `method` over a point's calls."""
        found = []
        for op, inputs in self.inputs(points).items():
            values = method(self.ops[op].surrogate, self.ops[op].checked(inputs)[0])
            found.append(values.reshape(inputs.shape[:2]).max(axis=1))
        return np.array(found)

    def rows(self, points: Array) -> dict[ForwardOp, Array]:
        """For each Op, the finite inputs of all its calls."""
        flat = {op: x.reshape(-1, x.shape[-1]) for op, x in self.inputs(points).items()}
        return {op: rows[np.isfinite(rows).all(axis=1)] for op, rows in flat.items()}


@dataclass(frozen=True)
class Errors:
    """What the emulators leave open. See `EmulationTuning` for the goal of each."""

    log_evidence: float
    shift: float
    distance: float
    unexplored: float = 0.0
    #: The shares of the survivors whose runs may crash, and surely would.
    may_crash: float = 0.0
    would_crash: float = 0.0

    @property
    def se(self) -> float:
        return float(np.hypot(self.log_evidence, self.unexplored + self.may_crash))

    @property
    def ratio(self) -> float:
        """The largest ratio of an error to its goal."""
        return max(
            self.log_evidence / EMULATION.evidence_goal,
            self.shift / EMULATION.shift_goal,
            self.distance / EMULATION.distance_goal,
            (self.unexplored + self.may_crash) / EMULATION.unexplored_goal,
        )


UNKNOWN = Errors(np.inf, np.inf, 1.0, 1.0)


class Survey:
    """Points, with their log weights under both targets.

    `log_ratios` are those of the prior to the density that the points were drawn from.
    """

    def __init__(
        self,
        emulated: Emulated,
        points: Array,
        log_ratios: Array,
        accuracy: float,
        rng: np.random.Generator,
    ) -> None:
        self._emulated, self._accuracy, self._seed = emulated, accuracy, int(rng.integers(2**63))
        self.points, self._log_ratios = points, log_ratios
        self._log_prior = emulated.plain.space.log_prior(points)
        self._final = Level.final(emulated.plain)
        self._is_survivors_only = False

    @classmethod
    def of_estimate(cls, emulated: Emulated, estimate: Estimate, evaluator: Evaluator) -> "Survey":
        """Around an estimate of the evaluator's target, which is one of the two.

        Its proposal reaches beyond the survivors. If that seldom hits them, its own draws serve.
        """
        rng, accuracy, is_plain = (
            evaluator.rng,
            evaluator.accuracy,
            evaluator.target is emulated.plain,
        )
        points = estimate.proposal.draw(emulated.n_draws, rng)
        log_prior = emulated.plain.space.log_prior(points)
        points, log_prior = (values[np.isfinite(log_prior)] for values in (points, log_prior))
        if len(points):
            ratios = log_prior - estimate.proposal.log_density(points)
            survey = cls(emulated, points, ratios, accuracy, rng)
            if effective_size(survey.plain if is_plain else survey.cautious) >= EMULATION.effective:
                return survey
        draws = estimate.resampled(emulated.n_draws, rng)
        ratios = -Level.final(evaluator.target).log_factor(draws)
        survey = cls(emulated, draws.points, ratios, accuracy, rng)
        survey._is_survivors_only = is_plain
        return survey

    @classmethod
    def of_draws(
        cls, emulated: Emulated, draws: Particles, accuracy: float, rng: np.random.Generator
    ) -> "Survey":
        """From equally weighted draws of the cautious posterior."""
        draws = draws[: emulated.n_draws]
        log_ratios = -Level.final(emulated.cautious).log_factor(draws)
        return cls(emulated, draws.points, log_ratios, accuracy, rng)

    @cached_property
    def plain(self) -> Array:
        return self._log_weights(self._emulated.plain)

    @cached_property
    def cautious(self) -> Array:
        return self._log_weights(self._emulated.cautious)

    def _log_weights(self, target: Target) -> Array:
        particles = target(self.points, self._log_prior, self._accuracy, self._seed)
        return self._log_ratios + self._final.log_factor(particles)

    def _realisations(self, factor: float = 1.0) -> Array:
        """The log weights under each of some simulators, with `factor` times the stated error."""
        emulated, rng, n = self._emulated, np.random.default_rng(self._seed), len(self.points)
        joints, chances = {}, {}
        for op, inputs in emulated.inputs(self.points).items():
            rows, surrogate = emulated.ops[op].checked(inputs)[0], emulated.ops[op].surrogate
            joints[op], chances[op] = surrogate.joint(rows), surrogate.chance_of_diverging(rows)
        found = []
        # A border's whole length moves together, which is the worst case.
        for border in (np.arange(EMULATION.realisations) + 0.5) / EMULATION.realisations:
            calls = {}
            for op, joint in joints.items():
                outputs = joint.mean + factor * joint.draw(rng)
                outputs[chances[op] > (border if factor > 0 else 1 - border)] = np.nan
                calls[op] = outputs.reshape(n, -1)
            values = []
            for node, op in zip(emulated.nodes, emulated.owners, strict=True):
                shape = node.outputs[0].type.shape
                own, calls[op] = np.split(calls[op], [int(np.prod(shape))], axis=1)
                values.append(own.reshape(n, *shape))
            particles = emulated.given_outputs(self.points, self._log_prior, self._accuracy, values)
            found.append(self._log_ratios + self._final.log_factor(particles))
        return np.array(found)

    def _clipped(self, log_weights: Array) -> tuple[Array, Array]:
        """These and the realisations' weights, with the heaviest draws made lighter in all alike.

        A few heavy draws that cross a bound would otherwise pass for a large error.
        """
        realisations = self._realisations()
        own = np.where(np.isfinite(log_weights), log_weights, realisations.max(axis=0))
        alive = np.sort(log_weights[np.isfinite(log_weights)])
        excess = np.maximum(own - alive[int((1 - EMULATION.clipped_share) * len(alive))], 0)
        return log_weights - excess, realisations - excess

    @cached_property
    def errors(self) -> Errors:
        """Of the plain target's answer, apart from what is `unexplored`."""
        if not np.isfinite(self.plain).any():
            return UNKNOWN
        plain, realisations = self._clipped(self.plain)
        if not np.isfinite(realisations).any(axis=1).all():
            return UNKNOWN
        lost = _root_mean_square(np.isinf(realisations) @ normalized(plain))
        if self._is_survivors_only:
            # To first order, an error gains the models that the opposite error loses.
            gained = np.where(np.isinf(self._realisations(-1.0)), plain, -np.inf)
            realisations = np.logaddexp(realisations, gained)
        weights, others = normalized(plain), np.array([*map(normalized, realisations)])
        centred = self.points - weights @ self.points
        shifts = others @ centred / (np.sqrt(weights @ np.square(centred)) + 1e-300)
        crashing = self._emulated.largest(Surrogate.chance_of_crashing, self.points).max(axis=0)
        return Errors(
            log_evidence=_root_mean_square(log_sum(realisations, axis=1) - log_sum(plain)),
            shift=max(map(_root_mean_square, shifts.T)),
            distance=max(_root_mean_square(np.abs(others - weights).sum(axis=1) / 2), lost),
            may_crash=float(weights @ crashing),
            would_crash=float(weights @ (crashing == 1)),
        )

    def is_far(self, points: Array) -> Array:
        """Whether an emulator is far less sure at other `points` than among the plain survivors."""
        usual, spreads = (self._emulated.largest(Surrogate.spread, x) for x in (self._own, points))
        limits = EMULATION.far_spread * np.quantile(usual, 0.9, axis=1, keepdims=True)
        return (spreads > limits).any(axis=0)

    def blind_spots(self) -> tuple[Array, float]:
        """Prior draws where another mode could hide, and the error that they stand for."""
        emulated, rng = self._emulated, np.random.default_rng(self._seed)
        points = emulated.plain.space.draw(min(EMULATION.prior_draws, emulated.n_draws), rng)
        points = points[np.isfinite(points).all(axis=1)]
        own, blind = emulated.inputs(self._own), np.zeros(len(points), dtype=bool)
        for op, inputs in emulated.inputs(points).items():
            emulator, calls = emulated.ops[op], []
            surrogate = emulator.surrogate
            for call in range(inputs.shape[1]):
                fitting = np.median(surrogate.mean(own[op][:, call]), axis=0)
                rows = emulator.checked(inputs[:, call])[0]
                # No run could show more where the simulator fails.
                failing = surrogate.chance_of_diverging(rows) + surrogate.chance_of_crashing(rows)
                calls.append(surrogate.could_give(rows, fitting) & (failing < 0.5))
            blind |= np.all(calls, axis=0)
        blind &= self.is_far(points)
        return points[blind], min(EMULATION.blind_weight * float(blind.mean()), 1.0)

    @cached_property
    def _own(self) -> Array:
        """Equally weighted points of the plain posterior, or failing that of the cautious one."""
        weights = self.plain if np.isfinite(self.plain).any() else self.cautious
        return self.points[resample(weights, EMULATION.candidates, np.random.default_rng(0))]

    def unforeseen(self) -> Array:
        """At each point, the share of the cautious weight that is to be expected beyond the plain.

        A cautious falsifier keeps whatever might survive, so it is also asked how likely that is.
        """
        chances = np.ones(len(self.points))
        if self._emulated.plain.terms:
            chances = np.isfinite(self._realisations(CAUTION)).mean(axis=0)
        with np.errstate(all="ignore"):
            return np.fmax(chances - np.exp(self.plain - self.cautious), 0)

    def cautious_error(self) -> float:
        """The standard error that the emulators add to the cautious target's log evidence."""
        if not np.isfinite(self.cautious).any():
            return np.inf
        cautious, realisations = self._clipped(self.cautious)
        changes = log_sum(realisations, axis=1) - log_sum(cautious)
        # The draws cannot show a fall far below the weight of one of them.
        changes = np.maximum(changes, -2 * np.log(self._emulated.n_draws))
        if (spread := _root_mean_square(changes)) > MAX_EMULATOR_SE:
            spread = np.abs(changes).max()  # They are far from Gaussian, with a long tail.
        return float(np.hypot(spread, self.blind_spots()[1]))

    def resting_share(self) -> float:
        """The share of the cautious posterior that would be elsewhere if the means were exact."""
        if not (np.isfinite(self.plain).any() and np.isfinite(self.cautious).any()):
            return 1.0
        return float(np.abs(normalized(self.cautious) - normalized(self.plain)).sum() / 2)


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.square(values).mean()))
