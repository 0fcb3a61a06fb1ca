"""Sampled inputs, and the checks on them and on output times."""

import math
from typing import Any, Literal

import numpy as np
from pytensor.graph.basic import Constant, Variable

from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import as_floats, is_data

DEGREES = {"zero": 0, "linear": 1, "cubic": 3}
#: The most samples in an input, and the most output times.
MAX_POINTS = 10**8


class Signal:
    """An input sampled at even intervals.

    Parameters
    ----------
    values : array_like or pm.Data
        The samples, `(sample,)` or `(sample, channel)`.
    dt : float
        The time between samples.
    t0 : float
        The time of the first sample, which is where a solve starts.
    hold : {"linear", "zero", "cubic"}
        What the input does between samples: a straight line, each value kept until the next, or
        a not-a-knot cubic spline, which suits band-limited measurements.

    Examples
    --------
    >>> Signal([0.0, 1.0, 0.5], dt=0.1).times
    array([0. , 0.1, 0.2])
    """

    def __init__(
        self,
        values: Any,
        dt: float,
        t0: float = 0,
        hold: Literal["linear", "zero", "cubic"] = "linear",
    ) -> None:
        if hold not in DEGREES:
            raise ValueError(f"hold must be 'linear', 'zero' or 'cubic', not {hold!r}.")
        self.dt, self.t0, self.hold = _number("dt", dt), _number("t0", t0), hold
        self._cache: dict[str, Any] = {}
        if self.dt <= 0:
            raise ValueError(f"dt must be positive, not {dt}.")
        if is_symbolic(values):
            if values.ndim not in (1, 2):
                raise ValueError(f"A Signal's values need 1 or 2 axes, not {values.ndim}.")
            self.values = values
        else:
            self.values = checked_samples(values)
            self.values.flags.writeable = False

    def __repr__(self) -> str:
        values = self.values if is_symbolic(self.values) else f"<{self.values.shape} samples>"
        return f"Signal({values}, dt={self.dt:g}, t0={self.t0:g}, hold={self.hold!r})"

    @property
    def times(self) -> Array:
        """The time of each sample."""
        return self.t0 + self.dt * np.arange(len(current_value(self.values)))

    def pieces(self) -> Array:
        """Polynomial coefficients `(sample, channel, power)`, in the time since that sample."""
        if is_symbolic(self.values):
            return Signal(current_value(self.values), self.dt, self.t0, self.hold).pieces()
        key = id(self.values), self.dt, self.hold
        if self._cache.get("key") != key:
            columns = checked_samples(self.values).reshape(len(self.values), -1)
            pieces = polynomial_pieces(columns, self.dt, DEGREES[self.hold])
            self._cache.update(pieces=pieces, values=self.values, key=key)
        return self._cache["pieces"]


def polynomial_pieces(values: Array, dt: float, degree: int) -> Array:
    """The pieces of `(sample, channel)` values. Plain loops, since numba compiles this too."""
    n = len(values)
    pieces = np.zeros((n, values.shape[1], degree + 1))
    for channel in range(values.shape[1]):
        column = values[:, channel]
        # A spline's second derivatives. At either end, one cubic spans two intervals.
        bend = np.zeros(n)
        if degree == 3 and n > 2:
            factor = np.zeros(n)
            for i in range(1, n - 1):
                bend[i] = (column[i - 1] - 2 * column[i] + column[i + 1]) / dt**2
                if 1 < i < n - 2:
                    factor[i] = 1 / (4 - factor[i - 1])
                    bend[i] = (6 * bend[i] - bend[i - 1]) * factor[i]
            for i in range(n - 3, 1, -1):
                bend[i] -= factor[i] * bend[i + 1]
            bend[0] = 2 * bend[1] - bend[min(2, n - 2)]
            bend[-1] = 2 * bend[-2] - bend[max(n - 3, 1)]
        for i in range(n - 1):
            pieces[i, channel, 0] = column[i]
            if degree > 0:
                chord = (column[i + 1] - column[i]) / dt
                pieces[i, channel, 1] = chord - dt * (2 * bend[i] + bend[i + 1]) / 6
            if degree == 3:
                pieces[i, channel, 2] = bend[i] / 2
                pieces[i, channel, 3] = (bend[i + 1] - bend[i]) / (6 * dt)
        pieces[-1, channel, 0] = column[-1]
    return pieces


def is_symbolic(value: Any) -> bool:
    return isinstance(value, Variable) and not isinstance(value, Constant)


def current_value(value: Any) -> Any:
    """What a `pm.Data`, or an expression of one, holds now."""
    if not is_symbolic(value):
        return value
    if not is_data(value):
        raise ValueError(
            "Times and inputs must be numbers or pm.Data, and must not depend on free variables. "
            "Make the gain, offset or other unknown a parameter of the ODE instead."
        )
    return evaluate(value)[0]


def as_doubles(values: Any, name: str) -> Array:
    """A copy, in the layout that kernels read."""
    return as_floats(values, name).astype(float, order="C")


def checked_samples(values: Any) -> Array:
    _check_size("A Signal", values)
    samples = as_doubles(values, "A Signal's values")
    if samples.ndim not in (1, 2) or len(samples) < 2 or not samples.size:
        raise ValueError(
            f"A Signal's values have shape {samples.shape}. They need a row per sample, at least "
            "two, and may have a column per channel."
        )
    _check_finite("values", samples, "Fill the gap in the input, by interpolation for instance.")
    return samples


def checked_times(times: Any, start: float, dt: float, n_samples: int) -> Array:
    """Output times as a vector. `dt` is infinite where there is no input."""
    _check_size("times", times)
    times = as_doubles(times, "times")
    if times.ndim == 0 or times.shape[1:] == (1,):
        times = times.ravel()
    if times.ndim != 1 or not len(times):
        raise ValueError(f"times must be a vector with at least one time, not shape {times.shape}.")
    _check_finite("times", times, "Leave out that time and its measurement.")
    if (backwards := times[1:] < times[:-1]).any():
        i = backwards.argmax() + 1
        raise ValueError(
            f"times must be sorted, but times[{i}] = {times[i]:.10g} comes after "
            f"{times[i - 1]:.10g}. Sort the times and their measurements."
        )
    first, last = time_limits(start, dt, n_samples)
    if times[0] < first:
        raise ValueError(
            f"times[0] = {times[0]:.10g} is before the start ({start}). A solve starts at "
            "the input's t0, or at 0 without an input."
        )
    if times[-1] > last:
        i = (times > last).argmax()
        raise ValueError(
            f"times[{i}] = {times[i]:.10g} is past the end of the input "
            f"({round(start + (n_samples - 1) * dt, 10)}). Shorten times or extend the input."
        )
    return times


def time_limits(start: float, dt: float, n_samples: int) -> tuple[float, float]:
    """The input's span, with room for times that were rounded to single precision."""
    if dt == math.inf:
        return start, math.inf
    end = start + (n_samples - 1) * dt
    room = min(1.2e-7 * (abs(start) + abs(end)), 0.01 * dt)
    return start - room, end + room


def _number(name: str, value: Any) -> float:
    number = as_doubles(value, name)
    if number.size != 1 or not np.isfinite(number).all():
        raise ValueError(f"{name} must be one finite number, not {value!r}.")
    return number.item()


def _check_size(name: str, values: Any) -> None:
    if (size := np.size(values)) > MAX_POINTS:
        raise ValueError(f"{name} may have {MAX_POINTS:,} values, not {size:,}. Resample it.")


def _check_finite(name: str, array: Array, remedy: str) -> None:
    if not np.isfinite(array).all():
        where = np.argwhere(~np.isfinite(array))[0]
        raise ValueError(f"{name}{where.tolist()} is {array[tuple(where)]}. {remedy}")
