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
    """A sampled input.

    Parameters
    ----------
    values : array_like or pm.Data
        The samples, `(sample,)` or `(sample, channel)`.
    dt : float, optional
        The time between samples, if they are evenly spaced.
    t0 : float
        The time of the first sample, which is where a solve starts.
    hold : {"linear", "zero", "cubic"}
        What the input does between samples: a straight line, each value kept until the next, or
        a not-a-knot cubic spline, which suits band-limited measurements.
    times : array_like, optional
        The increasing time of each sample, in place of `dt` and `t0`.

    Examples
    --------
    >>> Signal([0.0, 1.0, 0.5], dt=0.1).times
    array([0. , 0.1, 0.2])
    """

    def __init__(
        self,
        values: Any,
        dt: float | None = None,
        t0: float = 0,
        hold: Literal["linear", "zero", "cubic"] = "linear",
        *,
        times: Any = None,
    ) -> None:
        if hold not in DEGREES:
            raise ValueError(f"hold must be 'linear', 'zero' or 'cubic', not {hold!r}.")
        if (dt is None) == (times is None) or (times is not None and t0 != 0):
            raise TypeError("A Signal needs either dt (and perhaps t0) or times=, not both.")
        #: None where the samples have `times` of their own.
        self.dt: Any = None if dt is None else as_number("dt", dt)
        self.t0, self.hold = as_number("t0", t0), hold
        self._cache: dict[str, Any] = {}
        if self.dt is not None and self.dt <= 0:
            raise ValueError(f"dt must be positive, not {dt}.")
        if is_symbolic(values):
            if values.ndim not in (1, 2):
                raise ValueError(f"A Signal's values need 1 or 2 axes, not {values.ndim}.")
            self.values = values
        else:
            self.values = checked_samples(values)
            self.values.flags.writeable = False
        if times is not None:
            self._times = _checked_sample_times(times, len(current_value(self.values)))
            self.t0 = float(self._times[0])

    def __repr__(self) -> str:
        values = self.values if is_symbolic(self.values) else f"<{self.values.shape} samples>"
        if self.dt is None:
            return (
                f"Signal({values}, times=<{self.t0:g} to {self.times[-1]:g}>, hold={self.hold!r})"
            )
        return f"Signal({values}, dt={self.dt:g}, t0={self.t0:g}, hold={self.hold!r})"

    @property
    def times(self) -> Array:
        """The time of each sample."""
        if self.dt is None:
            return self._times
        return self.t0 + self.dt * np.arange(len(current_value(self.values)))

    @property
    def mean_step(self) -> float:
        return self.dt or (self._times[-1] - self.t0) / (len(self._times) - 1)

    @property
    def uneven_steps(self) -> Array:
        """The time from each sample to the next. It is empty where that is always `dt`."""
        return np.diff(self._times) if self.dt is None else np.empty(0)

    def pieces(self) -> Array:
        """Polynomial coefficients `(sample, channel, power)`, in the time since that sample."""
        key = id(self.values), self.dt, self.hold
        if is_symbolic(self.values) or self._cache.get("key") != key:
            samples = checked_samples(current_value(self.values))
            columns, degree = samples.reshape(len(samples), -1), DEGREES[self.hold]
            pieces = polynomial_pieces(columns, self.mean_step, self.uneven_steps, degree)
            self._cache.update(pieces=pieces, values=self.values, key=key)
        return self._cache["pieces"]


def polynomial_pieces(values: Array, dt: float, uneven_steps: Array, degree: int) -> Array:
    """The pieces of `(sample, channel)` values. Plain loops, since numba compiles this too."""
    n = len(values)
    h = uneven_steps.copy() if len(uneven_steps) else np.full(n - 1, dt)
    if len(h) != n - 1:
        raise ValueError("The input no longer has one sample for each of its times.")
    pieces = np.zeros((n, values.shape[1], degree + 1))
    for channel in range(values.shape[1]):
        column = values[:, channel]
        chords = np.zeros(n - 1)
        for i in range(n - 1):
            chords[i] = (column[i + 1] - column[i]) / h[i]
        # A spline's second derivatives. At either end, one cubic spans two intervals.
        bend = np.zeros(n)
        if degree == 3 and n == 3:
            bend[:] = 2 * (chords[1] - chords[0]) / (h[0] + h[1])
        elif degree == 3 and n > 3:
            first, last, factor = h[0] / h[1], h[-1] / h[-2], np.zeros(n)
            for i in range(1, n - 1):
                left, middle, right = h[i - 1], 2 * (h[i - 1] + h[i]), h[i]
                if i == 1:
                    left, middle, right = 0.0, middle + left * (1 + first), right - left * first
                if i == n - 2:
                    left, middle, right = left - right * last, middle + right * (1 + last), 0.0
                pivot = middle - left * factor[i - 1]
                factor[i] = right / pivot
                bend[i] = (6 * (chords[i] - chords[i - 1]) - left * bend[i - 1]) / pivot
            for i in range(n - 3, 0, -1):
                bend[i] -= factor[i] * bend[i + 1]
            bend[0] = bend[1] + first * (bend[1] - bend[2])
            bend[-1] = bend[-2] + last * (bend[-2] - bend[-3])
        for i in range(n - 1):
            pieces[i, channel, 0] = column[i]
            if degree > 0:
                pieces[i, channel, 1] = chords[i] - h[i] * (2 * bend[i] + bend[i + 1]) / 6
            if degree == 3:
                pieces[i, channel, 2] = bend[i] / 2
                pieces[i, channel, 3] = (bend[i + 1] - bend[i]) / (6 * h[i])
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


def _checked_sample_times(times: Any, n_samples: int) -> Array:
    if is_symbolic(times):
        raise TypeError("A Signal's times must be numbers. Only its values may be pm.Data.")
    _check_size("A Signal", times)
    times = as_doubles(times, "A Signal's times")
    if times.shape not in ((n_samples,), (n_samples, 1)):
        raise ValueError(f"A Signal of {n_samples} samples needs as many times, not {times.shape}.")
    times = times.ravel()
    _check_finite("times", times, "Leave out that sample.")
    if (backwards := times[1:] <= times[:-1]).any():
        i = backwards.argmax() + 1
        raise ValueError(
            f"A Signal's times must increase, but times[{i}] = {times[i]:.10g} follows "
            f'{times[i - 1]:.10g}. Sort the samples, and use hold="zero" for steps.'
        )
    times.flags.writeable = False
    return times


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
            "its input's first sample. Without an input it starts at ODE(t0=...), by default 0."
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


def as_number(name: str, value: Any) -> float:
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
