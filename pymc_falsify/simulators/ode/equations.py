"""`ODE`: a user's equations, as a forward model."""

import difflib
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.named_axes import plain
from pymc_falsify.simulators.ode.events import Event
from pymc_falsify.simulators.ode.ops import Prepare, Solve
from pymc_falsify.simulators.ode.problem import SETTINGS, TIGHTEST_RTOL, Problem
from pymc_falsify.simulators.ode.signals import (
    Signal,
    as_doubles,
    as_number,
    checked_times,
    current_value,
    is_symbolic,
)
from pymc_falsify.simulators.ode.tracing import Shapes, trace_of_parameters, trace_system

MAX_STATES = 500
MAX_PARAMETERS = 500
#: Values that one call of `simulate` may return (16 GB).
MAX_RESULT_SIZE = 2 * 10**9

_NO_INPUT = Signal([0, 0], dt=1)


class ODE:
    """The system dy/dt = rhs(t, y, p, u), solved for whole populations at once.

    Parameters
    ----------
    rhs : callable
        `rhs(t, y, p, u)` returns a derivative per state. `y` unpacks and indexes, `p` has an
        attribute per parameter, and `u` is the input at `t` (None without one). It runs once, on
        symbolic arguments, so it uses operators and `pm.math`, not `if` or `math`.
    params : sequence of str, or mapping
        The names of scalar parameters, or each name's shape: `{"k": 5, "M": (5, 5), "c": ()}`.
    y0 : sequence or callable
        The initial state, or a function of `p` that returns it.
    observe : callable, optional
        `observe(t, y, p, u)` returns one output or several. By default they are the states.
    rtol : float
        The error to aim for over the whole solve, as a fraction of each state's peak.
    atol : float or sequence, optional
        If given, each state's error is measured against `atol + rtol * abs(y)` instead.
    max_steps : int
        The steps that one method may take, beyond one per output time and input sample.
    t0 : float, optional
        The time of `y0`. By default it is the input's first sample, or 0 without an input.
    events : sequence of Event
        Jumps of the state, such as impacts and doses.

    Examples
    --------
    >>> decay = ODE(lambda t, y, p, u: -p.rate * y, params=["rate"], y0=[1])
    >>> decay.simulate([1, 2], rate=[0.5, 1]).round(4)
    array([[0.6065, 0.3679],
           [0.3679, 0.1353]])
    """

    def __init__(
        self,
        rhs: Callable[..., Any],
        params: Sequence[str] | Mapping[str, int | Sequence[int]],
        y0: Any,
        observe: Callable[..., Any] | None = None,
        rtol: float = 1e-4,
        atol: Any = None,
        *,
        max_steps: int = 1_000_000,
        t0: float | None = None,
        events: Sequence[Event] = (),
    ) -> None:
        if not callable(rhs) or not (observe is None or callable(observe)):
            raise TypeError("rhs and observe must be functions of (t, y, p, u).")
        self.events = (events,) if isinstance(events, Event) else tuple(events)
        if not all(isinstance(event, Event) for event in self.events):
            raise TypeError("events must be a list of pf.Event(then, when=...) or (then, at=...).")
        self.shapes, self.t0 = _checked_shapes(params), t0
        self.rhs, self.params, self.y0, self.observe = rhs, tuple(self.shapes), y0, observe
        self.rtol, self.atol, self.max_steps = rtol, atol, max_steps
        if not callable(y0) and not is_symbolic(y0):
            y0 = np.ravel(np.asarray(y0)).tolist() if not isinstance(y0, list | tuple) else y0
            _check_count("states", len(y0), MAX_STATES)
        self._y0 = trace_of_parameters("y0", y0, self.shapes)
        _check_count("states", len(self._y0.outputs), MAX_STATES)
        if not all(math.isfinite(number or 0) for *_, number in self._y0.steps):
            raise ValueError(f"y0 must be finite, not {self.y0}.")
        self._settings(None)
        self._ops: dict[tuple, Solve] = {}

    def __repr__(self) -> str:
        return f"<ODE of {len(self._y0.outputs)} states, with parameters {list(self.params)}>"

    def __call__(self, times: Any, input: Signal | None = None, /, **params: Any) -> TensorVariable:
        """The solution as a PyTensor variable, `(time,)` for one output, else `(time, output)`.

        Parameters
        ----------
        times : array_like or pm.Data
            Sorted output times. None may be before the start.
        input : Signal, optional
            What `u` follows.
        **params
            A value or variable per parameter. Axes before a parameter's own shape are separate
            solves. They broadcast, and lead the result.
        """
        self._ops.clear()  # A constant that the equations read may have been edited.
        op, known_times, pieces, settings = self._prepare(times, input, params)
        parameters = _symbolic_rows(params, self.shapes)
        signal = input or _NO_INPUT
        if is_symbolic(times) or is_symbolic(signal.values):
            samples = pt.as_tensor_variable(signal.values)
            known_times, pieces = Prepare(float(settings[0]), float(settings[1]), *_layout(pieces))(
                times.ravel() if is_symbolic(times) else known_times,
                samples if samples.ndim == 2 else samples[:, None],
                signal.uneven_steps,
            )
        return op(np.float64(1), parameters, known_times, pieces, settings)[0]

    def simulate(self, times: Any, input: Signal | None = None, /, **params: Any) -> Array:
        """The solution, with NumPy in and out. A solve that diverges or cannot finish is NaN.

        The arguments are those of calling the ODE. Parameters broadcast, and their shape leads
        the result.
        """
        op, times, pieces, settings = self._prepare(times, input, params)
        if symbolic := [name for name, value in params.items() if is_symbolic(value)]:
            raise TypeError(
                f"simulate takes numbers, but {symbolic[0]} is symbolic. In a model, call "
                "ode(times, ...) itself."
            )
        columns = [as_doubles(params[name], name) for name in self.params]
        batches = [
            _leading_axes(name, column.shape, self.shapes[name])
            for name, column in zip(self.params, columns, strict=True)
        ]
        try:
            shape = np.broadcast_shapes(*batches)
        except ValueError:
            shapes = {name: np.shape(value) for name, value in params.items()}
            raise ValueError(f"The parameters' shapes do not broadcast: {shapes}.") from None
        if (size := math.prod(shape) * len(times) * op.problem.system.n_outputs) > MAX_RESULT_SIZE:
            raise ValueError(
                f"The result would hold {size:,} values, and the limit is {MAX_RESULT_SIZE:,}. "
                "Simulate in batches."
            )
        parameters, start = np.empty((*shape, op.problem.system.n_parameters)), 0
        for column, batch, own in zip(columns, batches, self.shapes.values(), strict=True):
            size = math.prod(own)
            parameters[..., start : start + size] = column.reshape(*batch, size)
            start += size
        return op.run(1, parameters, times, pieces, settings)[0]

    def _prepare(
        self, times: Any, input: Signal | None, params: dict[str, Any]
    ) -> tuple[Solve, Array, Array, Array]:
        """The Op and its shared inputs as they are now, after every check."""
        if input is not None and not isinstance(input, Signal):
            raise TypeError(
                f"The input must be a Signal, not {type(input).__name__}: use Signal(values, dt). "
                "Parameters are passed by name."
            )
        self._check_parameters(params)
        settings = self._settings(input)
        pieces = (input or _NO_INPUT).pieces()
        times = checked_times(current_value(times), settings[0], settings[1], len(pieces))
        degree, channels = _layout(pieces)
        shape = None if input is None else (channels,) * (input.values.ndim - 1)
        uneven = input is not None and input.dt is None
        if (key := (self.rhs, self.observe, *self.events, shape, degree, uneven)) not in self._ops:
            system = trace_system(self.rhs, self.observe, self.events, self._y0, self.shapes, shape)
            self._ops[key] = Solve(Problem(system, degree, uneven=uneven))
        return self._ops[key], times, pieces, settings

    def _check_parameters(self, given: dict[str, Any]) -> None:
        missing = [name for name in self.params if name not in given]
        for name in given:
            if name not in self.params:
                close = difflib.get_close_matches(name, missing, n=1, cutoff=0.4)
                hint = f"Did you mean {close[0]!r}?" if close else f"It has {list(self.params)}."
                if name == "input":
                    hint = "Pass the input by position, after the times."
                raise TypeError(f"The ODE has no parameter {name!r}. {hint}")
        if missing:
            raise TypeError(f"Missing parameters {missing}. Pass each by name.")

    def _settings(self, input: Signal | None) -> Array:
        n_states = len(self._y0.outputs)
        if not TIGHTEST_RTOL <= self.rtol < 1:
            raise ValueError(f"rtol must be at least {TIGHTEST_RTOL} and below 1, not {self.rtol}.")
        if not self.max_steps >= 1:
            raise ValueError(f"max_steps must be at least 1, not {self.max_steps}.")
        atol = np.zeros(n_states) if self.atol is None else as_doubles(self.atol, "atol")
        if atol.shape not in ((), (n_states,)) or not (np.isfinite(atol) & (atol >= 0)).all():
            raise ValueError(
                f"atol must be a number or one per state ({n_states}), finite and not negative, "
                f"not {self.atol}."
            )
        start = (input.t0 if input else 0) if self.t0 is None else as_number("t0", self.t0)
        if input and start != input.t0:
            raise ValueError(
                f"The ODE has t0 = {start:.10g}, but its input starts at {input.t0:.10g}. A solve "
                "starts with its input, so leave out t0 or shift the Signal."
            )
        head = {
            "start": start,
            "dt": input.mean_step if input else math.inf,
            "rtol": self.rtol,
            "max_steps": self.max_steps,
            "keep_peak": self.atol is None,
        }
        samples = [input.times, [math.inf]] if input and input.dt is None else []
        numbers = [head[name] for name in SETTINGS]
        return np.concatenate([numbers, atol + np.zeros(n_states), *samples])


def _layout(pieces: Array) -> tuple[int, int]:
    """The degree and the number of channels."""
    return pieces.shape[2] - 1, pieces.shape[1]


def _checked_shapes(params: Any) -> dict[str, tuple[int, ...]]:
    names = tuple(params)
    if isinstance(params, str) or not all(isinstance(n, str) and n.isidentifier() for n in names):
        raise ValueError(f"params must be a list of names, such as ['m', 'k'], not {params!r}.")
    shapes = dict.fromkeys(names, tuple[int, ...]())
    for name, shape in params.items() if isinstance(params, Mapping) else ():
        lengths = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        if not all(isinstance(length, int | np.integer) and length > 0 for length in lengths):
            raise ValueError(
                f"params gives {name} the shape {shape!r}. A shape is (), a length or a tuple of "
                "lengths. Values are passed when the ODE is called."
            )
        shapes[name] = tuple(map(int, lengths))
    _check_count("parameters", sum(map(math.prod, shapes.values())), MAX_PARAMETERS)
    if repeated := {name for name, count in Counter(names).items() if count > 1}:
        raise ValueError(f"params names {sorted(repeated)} more than once.")
    return shapes


def _leading_axes(name: str, given: tuple, own: tuple[int, ...]) -> tuple:
    """Those of separate solves. A symbolic length may be None."""
    count = len(given) - len(own)
    if count < 0 or any(a not in (b, None) for a, b in zip(given[count:], own, strict=True)):
        raise ValueError(
            f"{name} has shape {given}, but params gives it {own}. Its last axes must be those."
        )
    return given[:count]


def _symbolic_rows(params: dict[str, Any], shapes: Shapes) -> Any:
    """All parameters as one vector per solve."""
    columns = []
    for name, own in shapes.items():
        value = params[name]
        value = plain(value) if isinstance(value, Variable) else as_doubles(value, name)
        value = pt.cast(value, "float64")
        batch = _leading_axes(name, value.type.shape, own)
        if own:
            value = pt.specify_shape(value, (*batch, *own))
        if len(own) > 1:
            value = value.reshape((*tuple(value.shape)[: len(batch)], math.prod(own)))
        columns.append(value)
    if not any(shapes.values()):
        return pt.stack(pt.broadcast_arrays(*columns), axis=-1) if columns else np.empty(0)
    columns = [c if own else c[..., None] for c, own in zip(columns, shapes.values(), strict=True)]
    zero = sum(pt.zeros_like(column[..., :1]) for column in columns)
    return pt.concatenate([column + zero for column in columns], axis=-1)


def _check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(
            f"An ODE may have {limit} {what}, not {count}. Wrap a larger model in pf.External."
        )
