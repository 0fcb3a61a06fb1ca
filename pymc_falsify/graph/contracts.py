"""The two things a sampler may know about a model's graph.

A *term* scores a prediction against measurements. However it was written (`Unfalsified`,
`pm.Potential` or `pm.Simulator`), its log value passes through a `TermMarker`, from which the
sampler reads the continuous discrepancy behind the accept/reject verdict.

A *forward Op* is a simulator. It takes a whole population at once and says, for each particle,
whether the run finished.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.tensor.variable import TensorVariable

from pymc_falsify._compat import register_vectorize
from pymc_falsify.database import Database

type Array = NDArray[Any]


@dataclass(frozen=True)
class TermParts:
    """One model's term, as scalar graphs: `log_weight` if `discrepancy <= threshold`, else -inf.

    The discrepancy is finite for every finite prediction, keeps growing away from the data, and
    does not depend on the rule's setting (φ or tolerance). It is NaN or +inf for a prediction
    that is not finite.

    The `guide` is a smoother discrepancy to temper on first, for rules whose own is rugged.
    `guide <= guide_threshold` holds wherever `discrepancy <= threshold` does.
    """

    discrepancy: TensorVariable
    threshold: TensorVariable
    log_weight: TensorVariable | None = None  # None for an indicator
    guide: TensorVariable | None = None
    guide_threshold: TensorVariable | None = None


class Rule(Protocol):
    """What stands behind a term. An exact one has only the members down to `identity`.

    NumPy predictions have a leading axis of models, followed by the shape of `observed`.
    """

    #: True for a normalised likelihood, which has full support and no threshold.
    exact: bool
    #: "phi" or "tolerance", and its value.
    setting_name: str
    setting: float

    @property
    def inputs(self) -> tuple[TensorVariable, ...]:
        """The error law's symbolic parameters, which a graph must carry to survive cloning."""

    def bind(self, inputs: Sequence[TensorVariable]) -> Self:
        """The same rule over other `inputs`."""

    def log_term(self, prediction: TensorVariable, observed: TensorVariable) -> TensorVariable:
        """The term's log value, or pieces that add up to it."""

    def misfit(self, prediction: TensorVariable, observed: TensorVariable) -> TensorVariable:
        """The vector of whitened residuals in units of their errors, for least squares."""

    def identity(self, observed: Array) -> dict[str, str]:
        """What two evidences must share to be comparable, in words that can be stored."""

    def at(self, setting: float) -> Self:
        """The same rule at another φ or tolerance."""

    def kernel(self) -> Self:
        """The weighted form of the rule."""

    def ladder(self) -> Array:
        """Round settings, its own among them, at which to tabulate the evidence."""

    def thresholds(self, settings: Array, observed: Array) -> Array:
        """The threshold on the discrepancy at each setting."""

    def parts(self, prediction: TensorVariable, observed: TensorVariable) -> TermParts:
        """The term's graphs."""

    def bounds(self, prediction: Array, observed: Array) -> tuple[Array, Array]:
        """Limits on each residual, shaped like `prediction`. Beyond them it is a miss."""

    def widening(self, prediction: Array, observed: Array) -> Array:
        """For each model, the factor on the errors' width at which it would just survive."""


class TermMarker(Op):
    """The identity on a term's log value. Inputs: that value, prediction, observed, rule inputs."""

    view_map: ClassVar = {0: [0]}

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor_variable(value) for value in inputs]
        return Apply(self, tensors, [tensors[0].type()])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        outputs[0][0] = inputs[0]

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        return [shapes[0]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        # A compact term stays connected through its prediction, so that pullback can refuse.
        return [
            [index == 0 or (index == 1 and not self.rule.exact)]
            for index in range(len(node.inputs))
        ]

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        if not self.rule.exact:
            raise TypeError(
                f"{type(self.rule).__name__} is -inf outside its bounds, so it has no useful "
                "gradient. Sample with pf.sample() or pm.sample_smc(kernel=pf.SMC), or use "
                "pf.Likelihood for NUTS."
            )
        return [cotangents[0], *(DisconnectedType()() for _ in inputs[1:])]


class TermVariable(SymbolicRandomVariable):
    """An observed variable whose log density is one marked term."""


def mark_term(
    rule: Rule, logp: TensorVariable, prediction: TensorVariable, observed: TensorVariable
) -> TensorVariable:
    """Label `logp` as the value of `rule`'s term."""
    return TermMarker(rule)(logp, prediction, observed, *rule.inputs)


@dataclass(frozen=True)
class Term:
    """A term as read back from a graph."""

    rule: Rule
    logp: TensorVariable
    prediction: TensorVariable
    observed: TensorVariable

    @classmethod
    def from_marker(cls, node: Apply) -> Self:
        logp, prediction, observed, *rule_inputs = node.inputs
        return cls(node.op.rule.bind(rule_inputs), logp, prediction, observed)


class Status(IntEnum):
    """How one particle's run ended. Its values are NaN unless it is OK."""

    OK = 0
    DIVERGED = 1  # the model blows up, which falsifies it
    UNFINISHED = 2  # out of steps, or crashed: no verdict


class ForwardOp(Op):
    """A deterministic simulator over a population.

    Inputs: `accuracy`, `parameters`, then whatever all particles share (times, a forcing).
    `accuracy` is a scalar factor on the solver's tolerances, 1 in the graph that users build.
    `parameters` is a float64 vector per particle, with any leading axes.

    Outputs: the values, and an int8 `Status`, both with those leading axes. A particle's outputs
    never depend on the others in its batch.
    """

    #: Whether a lower `accuracy` input can change the values.
    approximate: bool = False
    #: Whether runs are dear. Such an Op gets whole batches from the calling thread, and keeps its
    #: runs: evaluating it again at the same parameters costs nothing within `calls.one_call`. Only
    #: such an Op has the members down to `keep_runs_in`.
    costly: bool = False
    #: Whether it is an emulator, and whether terms must then allow for its `deviations`.
    emulated: bool = False
    uncertain: bool = False

    def deviations(self, parameters: TensorVariable) -> TensorVariable:
        """The error in the values is the sum along the first axis, with standard normal weights."""
        raise NotImplementedError

    @property
    def simulator(self) -> object:
        """What owns the runs. Several Ops may share one."""
        raise NotImplementedError

    def label(self) -> tuple[str, str]:
        """The simulator's name, and the shapes of its parameters and outputs in words."""
        raise NotImplementedError

    def recall(self, parameters: Array, values: Array, only_if_missing: bool = False) -> bool:
        """Take in finished runs, a row each, if making the first ones again gives the same.

        Says whether it did. With `only_if_missing`, runs that it already has are not checked here.
        """
        raise NotImplementedError

    def mark_posterior(self, parameters: Array) -> None:
        """Note that these runs lie where the posterior is, which is where later calls check."""
        raise NotImplementedError

    def expect(self, parameters: Array) -> None:
        """Make these runs, and for the rest of the call use them despite rounding errors."""
        raise NotImplementedError

    def keep_runs_in(self, database: Database, index: int) -> AbstractContextManager[None]:
        """Check and take in a checkpoint's `index`th table of runs, and keep it up to date."""
        raise NotImplementedError

    def input_at_outputs(self, *shared: Array) -> Array | None:
        """The input signal as `(output time, channel)`, from the shared inputs, if there is one."""
        return None

    def hint_if_falsified(self, *shared: Array) -> str:
        """A sentence on a likely slip in the shared inputs, for when no model survives."""
        return ""

    def explain_unfinished(self) -> str:
        """A sentence on why runs were not finished, and what the user can do."""
        raise NotImplementedError


@register_vectorize(TermMarker)
def _vectorize_marker(op: TermMarker, node: Apply, *inputs: TensorVariable) -> Apply:
    return op.make_node(*inputs)


@register_vectorize(ForwardOp)
def _vectorize_forward(op: ForwardOp, node: Apply, *inputs: TensorVariable) -> Apply:
    batched = [new.ndim > old.ndim for old, new in zip(node.inputs, inputs, strict=True)]
    if np.any(np.delete(batched, 1)):
        raise ValueError(
            "A forward model's times and input must not depend on free variables. "
            "Make the gain, offset or other unknown a parameter of the model instead."
        )
    return op.make_node(*inputs)
