"""Summary statistics: features of a response to falsify on, in place of the response itself.

Each takes NumPy data and gives an array, or takes a symbolic prediction and gives a graph.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.lib.stride_tricks import sliding_window_view
from pytensor.graph.basic import Variable

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import as_floats
from pymc_falsify.graph.ops import Computed

MIN_SAMPLES = 8


def power_spectrum(
    values: Any, dt: float = 1.0, *, segment: int | None = None, axis: int = -1
) -> Any:
    """The one-sided power spectral density of an evenly sampled record.

    Each segment has its mean removed and a Hann window applied.

    Parameters
    ----------
    values : array_like or tensor
        The record. Other axes than `axis` are channels or models.
    dt : float
        The time between samples.
    segment : int, optional
        Average over half-overlapping segments of this many samples (Welch's method), which
        trades resolution for less noise. By default the record is one segment.
    axis : int
        The time axis. Use 0 for an ODE's `(time, output)`.

    Returns
    -------
    ndarray or tensor
        The density at `np.fft.rfftfreq(segment, dt)`, along `axis`.
    """

    def length(samples: int | None) -> int | None:
        return n // 2 + 1 if (n := segment or samples) else None

    return _along_time(lambda x: _spectrum(x, dt, segment), length, values, dt, segment, axis)


def peak_frequencies(
    values: Any, dt: float = 1.0, count: int = 1, *, segment: int | None = None, axis: int = -1
) -> Any:
    """The frequencies of the `count` highest peaks of a record's `power_spectrum`, lowest first.

    A peak is placed between bins by a parabola through the log power, so it moves smoothly with a
    model's parameters. Peaks that a spectrum does not have are NaN, which falsifies a model.
    """
    check_count(count)

    def peaks(records: Array) -> Array:
        bins = _highest_peaks(_spectrum(records, dt, segment), count)
        return bins / ((segment or records.shape[-1]) * dt)

    return _along_time(peaks, lambda samples: count, values, dt, segment, axis)


def as_operands(**values: Any) -> list[Any]:
    """All as graphs if any is symbolic, else all as arrays."""

    def symbolic(value: Any) -> bool:
        nested = isinstance(value, list | tuple)
        return any(map(symbolic, value)) if nested else isinstance(value, Variable)

    def graph(value: Any) -> Any:
        nested = isinstance(value, list | tuple)
        return pt.stack([graph(item) for item in value]) if nested else pt.cast(value, "float64")

    operands = [
        graph(value) if symbolic(value) else as_floats(value, name).astype(float, copy=False)
        for name, value in values.items()
    ]
    return list(map(pt.as_tensor_variable, operands)) if symbolic(operands) else operands


def check_count(count: Any) -> None:
    if not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"count must be a positive integer, not {count!r}.")


def _along_time(
    function: Callable[[Array], Array],
    length: Callable[[int | None], int | None],
    values: Any,
    dt: float,
    segment: int | None,
    axis: int,
) -> Any:
    if not 0 < dt < np.inf:
        raise ValueError(f"dt must be a positive number, not {dt!r}.")
    [values] = as_operands(values=values)
    if not isinstance(values, Variable):
        if values.ndim == 1 and np.isnan(values).any():
            raise ValueError("The record has missing values. Fill them, or take a part without.")
        with np.errstate(all="ignore"):
            return np.moveaxis(function(np.moveaxis(values, axis, -1)), -1, axis)
    values = pt.moveaxis(values, axis, -1)
    *leading, samples = values.type.shape
    if samples is not None:
        _check_length(samples, segment)
    op = Computed(lambda records: [function(records)], [(*leading, length(samples))])
    return pt.moveaxis(op(values), -1, axis)


def _check_length(samples: int, segment: int | None) -> None:
    if samples < MIN_SAMPLES:
        raise ValueError(
            f"A spectrum needs at least {MIN_SAMPLES} samples, and the time axis has {samples}. "
            "If time runs down the rows, pass axis=0."
        )
    if segment is not None and segment not in range(MIN_SAMPLES, samples + 1):
        raise ValueError(f"segment must be from {MIN_SAMPLES} to {samples} samples, not {segment}.")


def _spectrum(records: Array, dt: float, segment: int | None) -> Array:
    _check_length(records.shape[-1], segment)
    n = segment or records.shape[-1]
    segments = sliding_window_view(records, n, axis=-1)[..., :: n - n // 2, :]
    window = np.hanning(n + 1)[:-1]
    transform = np.fft.rfft((segments - segments.mean(axis=-1, keepdims=True)) * window)
    power = (transform.real**2 + transform.imag**2).mean(axis=-2) * (dt / (window @ window))
    power[..., 1 : (n + 1) // 2] *= 2
    return power


def _highest_peaks(power: Array, count: int) -> Array:
    """In bins."""
    # The floor keeps rounding noise from making peaks of its own.
    level = np.log(np.maximum(power, 1e-24 * power.max(axis=-1, keepdims=True)))
    rise, fall = level[..., 1:-1] - level[..., :-2], level[..., 1:-1] - level[..., 2:]
    offset = (rise - fall) / (rise + fall) / 2
    height = np.where(
        (rise > 0) & (fall >= 0), level[..., 1:-1] + (rise - fall) * offset / 4, -np.inf
    )
    peaks = np.full((*power.shape[:-1], count), np.nan)
    for index in range(count):
        best = height.argmax(axis=-1, keepdims=True)
        exists = np.take_along_axis(height, best, -1) > -np.inf
        position = best + 1 + np.take_along_axis(offset, best, -1)
        peaks[..., index] = np.where(exists, position, np.nan)[..., 0]
        np.put_along_axis(height, best, -np.inf, -1)
    return np.sort(peaks)
