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
    _check_count(count)

    def peaks(records: Array) -> Array:
        bins = _highest_peaks(_spectrum(records, dt, segment), count)
        return bins / ((segment or records.shape[-1]) * dt)

    return _along_time(peaks, lambda samples: count, values, dt, segment, axis)


def natural_frequencies(mass: Any, stiffness: Any, count: int | None = None) -> Any:
    """The undamped natural frequencies, in cycles per unit of time, lowest first.

    Parameters
    ----------
    mass, stiffness : array_like or tensor
        Symmetric matrices, after any leading axes of models. `mass` may also be one vector of
        lumped masses.
    count : int, optional
        How many to return. By default, one per degree of freedom.

    Returns
    -------
    ndarray or tensor
        A rigid-body mode is 0 and a massless one is infinite. An unstable structure, or a
        negative mass, gives NaN, which falsifies the model.
    """
    mass, stiffness = _operands(mass=mass, stiffness=stiffness)
    symbolic = isinstance(mass, Variable)
    if mass.ndim == 1:
        mass = pt.diag(mass) if symbolic else np.diag(mass)
    shapes = [matrix.type.shape if symbolic else matrix.shape for matrix in (mass, stiffness)]
    sizes = {length for shape in shapes for length in shape[-2:]} - {None}
    if min(map(len, shapes)) < 2 or len(sizes) > 1:
        raise ValueError(f"mass and stiffness must be square and of one size, not {shapes}.")
    size = next(iter(sizes), None)
    if count is not None:
        _check_count(count)
        if size is not None and count > size:
            raise ValueError(f"count is {count}, but there are only {size} degrees of freedom.")
    if not symbolic:
        with np.errstate(all="ignore"):
            return _frequencies(mass, stiffness)[..., :count]
    shape = (*(mass + stiffness).type.shape[:-2], count or size)
    mass, stiffness = (pt.atleast_Nd(matrix, n=len(shape) + 1) for matrix in (mass, stiffness))
    return Computed(lambda m, k: [_frequencies(m, k)[..., :count]], [shape])(mass, stiffness)


def _operands(**values: Any) -> list[Any]:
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


def _check_count(count: Any) -> None:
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
    [values] = _operands(values=values)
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


def _frequencies(mass: Array, stiffness: Array) -> Array:
    """Solves M x = μ (K + s M) x, which unlike K x = λ M x allows M or K to be singular."""
    for name, matrix in (("mass", mass), ("stiffness", stiffness)):
        size = np.abs(matrix).max(axis=(-2, -1), keepdims=True)
        if (np.abs(matrix - matrix.mT) > 1e-6 * size).any():
            raise ValueError(f"The {name} matrix is not symmetric.")
    typical = np.linalg.trace(stiffness) / np.linalg.trace(mass)
    shift = 1e-6 * typical[..., None]
    shifted = stiffness + shift[..., None] * mass
    valid = np.isfinite(shifted).all(axis=(-2, -1)) & (typical > 0)
    identity = np.eye(shifted.shape[-1])
    try:
        factor = np.linalg.cholesky(np.where(valid[..., None, None], shifted, identity))
    except np.linalg.LinAlgError:
        # One unstable model fails the whole call, so find which.
        spectrum = np.linalg.eigvalsh(np.where(valid[..., None, None], shifted, identity))
        valid = valid & (spectrum[..., 0] > 1e-14 * spectrum[..., -1])
        factor = np.linalg.cholesky(np.where(valid[..., None, None], shifted, identity))
    inverse = np.linalg.inv(factor)
    whitened = np.where(valid[..., None, None], inverse @ mass @ inverse.mT, identity)
    mu = np.linalg.eigvalsh(whitened)[..., ::-1]
    massless = np.abs(mu) < 1e-14 * mu[..., :1]
    squares = np.where(massless, np.inf, 1 / mu - shift)
    valid = valid & (squares > -1e-7 * shift).all(axis=-1)
    return np.where(valid[..., None], np.sqrt(squares.clip(0)) / (2 * np.pi), np.nan)
