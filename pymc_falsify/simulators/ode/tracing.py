"""Run the user's functions on PyTensor variables, and read the graphs as scalar expressions."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.graph.contracts import Array
from pymc_falsify.simulators.ode.algebra import factored
from pymc_falsify.simulators.ode.events import Event
from pymc_falsify.simulators.ode.expression import (
    Expr,
    Tape,
    leaf,
)
from pymc_falsify.simulators.ode.interpreter import elementwise, interpret
from pymc_falsify.simulators.ode.system import System, TracedEvent

#: Compiling takes about a minute at this many operations in one function.
MAX_OPERATIONS = 10_000

type Shapes = Mapping[str, tuple[int, ...]]


class _Argument(TensorVariable):
    """In PyTensor `x == 0` is always False, so `if x == 0` would take one branch in silence."""

    __hash__ = TensorVariable.__hash__

    def __eq__(self, other: object) -> Any:
        return pt.eq(self, other) if isinstance(other, Real) else self is other

    def __ne__(self, other: object) -> Any:
        return pt.neq(self, other) if isinstance(other, Real) else self is not other

    def __getitem__(self, index: Any) -> TensorVariable:
        element = super().__getitem__(index)
        element.__class__ = _Argument
        return element


def _argument(name: str, shape: tuple[int, ...] = ()) -> TensorVariable:
    return _Argument(pt.TensorType("float64", shape), None, name=name)


class Parameters(SimpleNamespace):
    """The `p` of the user's functions."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"p.{name} is not a parameter. Correct it, or add it to params={list(vars(self))}."
        )


def trace_of_parameters(what: str, value: Any, shapes: Shapes) -> Tape:
    """Of numbers, or of a function of `p` alone."""
    p = {name: _argument(name, shape) for name, shape in shapes.items()}
    function = value if callable(value) else lambda p: value
    return _record(what, partial(function, Parameters(**p)), list(p.values()))


def trace_system(
    rhs: Callable[..., Any],
    observe: Callable[..., Any] | None,
    events: Sequence[Event],
    y0: Tape,
    shapes: Shapes,
    input_shape: tuple[int, ...] | None,
) -> System:
    n_states = len(y0.outputs)
    t, y = _argument("t"), _argument("y", (n_states,))
    p = {name: _argument(name, shape) for name, shape in shapes.items()}
    u = None if input_shape is None else _argument("u", input_shape)
    inputs = [t, y, *p.values(), *([] if u is None else [u])]

    def record(what: str, function: Callable[..., Any], per_state: str | None = None) -> Tape:
        call = partial(function, t, y, Parameters(**p), u)
        tape = _record(what, call, inputs, p.values(), has_input=u is not None)
        if per_state and len(tape.outputs) != n_states:
            raise ValueError(
                f"{what} returns {len(tape.outputs)} {per_state}s, but y0 has {n_states} states. "
                f"Return one {per_state} per state."
            )
        return tape

    def trace_event(name: str, event: Event) -> TracedEvent:
        then = record(f"{name}.then", event.then, "value")
        if event.when is None:
            return TracedEvent(then, trace_of_parameters(f"{name}.at", event.at, shapes), None)
        gap = record(f"{name}.when", event.when)
        if len(gap.outputs) != 1 or _is_a_condition(gap):
            raise ValueError(
                f"{name}.when must return one number that passes through zero, such as "
                "y[0] - level, and not a comparison. Give each crossing an Event of its own."
            )
        return TracedEvent(then, gap, event.direction)

    return System(
        y0,
        record("rhs", rhs, "derivative"),
        record("observe", observe or (lambda t, y, p, u: y)),
        n_parameters=sum(map(math.prod, shapes.values())),
        n_inputs=0 if input_shape is None else math.prod(input_shape),
        events=tuple(
            trace_event(f"events[{index}]", event)
            for index, event in enumerate(events)
            if event.at is None or callable(event.at) or event.at.size
        ),
    )


def _is_a_condition(tape: Tape) -> bool:
    """Of a tape with one output, which is its last step."""
    return bool(tape.steps) and tape.steps[-1][0] in ("lt", "le", "eq", "and", "or", "not")


def _record(
    what: str,
    call: Callable[[], Any],
    inputs: list[Variable],
    fixed: Any = (),
    has_input: bool = True,
) -> Tape:
    try:
        result = call()
        if result is None:
            raise ValueError(f"{what} returned None. It needs a return statement.")
        many = isinstance(result, list | tuple) or getattr(result, "dtype", None) == np.dtype("O")
        outputs = [pt.as_tensor_variable(each) for each in (result if many else [result])]
    except (TypeError, NotImplementedError, IndexError, ValueError) as error:
        if advice := _advice(str(error), has_input):
            raise type(error)(f"{what} {advice}") from error
        error.add_note(f"Raised while running {what} on symbolic arguments.")
        raise
    leaves = [
        elementwise(partial(leaf, fixed=each in fixed), np.empty(each.type.shape))
        for each in inputs
    ]
    arrays = interpret(what, dict(zip(inputs, leaves, strict=True)), outputs)
    if any(array.ndim > 1 for array in arrays) or not sum(array.size for array in arrays):
        shapes = [array.shape for array in arrays]
        raise ValueError(f"{what} must give scalars or vectors, at least one, not shapes {shapes}.")
    tape = Tape.record(_flat(leaves), _flat(arrays))
    if len(tape.steps) > MAX_OPERATIONS:
        raise ValueError(
            f"{what} has {len(tape.steps):,} scalar operations, and the limit is "
            f"{MAX_OPERATIONS:,}. Wrap so large a model in pf.External."
        )
    return Tape.record(_flat(leaves), factored(tape(*_flat(leaves))))


def _advice(message: str, has_input: bool) -> str | None:
    if "bool" in message.lower():
        return (
            "branches on a symbolic value with a Python `if`, `and`, `or`, `max` or `min`. It runs "
            "once, for all states and parameters, so use pm.math.switch(condition, a, b), &, |, "
            "pm.math.maximum or pm.math.minimum."
        )
    if "TensorVariable" in message and ("Python float" in message or "ufunc" in message):
        return "calls `math` or NumPy on a symbolic value. Use pm.math, as in pm.math.sin(x)."
    if "None" in message and "returned" not in message and not has_input:
        return "uses the input u, but there is none. Pass a Signal after the times."
    if "values to unpack" in message:
        return f"unpacks the wrong number of values: {message}. Check it against y0 and the input."
    return None


def _flat(arrays: Sequence[Array]) -> list[Expr]:
    return [node for array in arrays for node in array.ravel()]
