"""Modes and frequency responses of a linear structure, from its matrices.

Each takes NumPy data and gives arrays, or takes symbolic matrices and gives graphs with gradients.
Leading axes of the matrices are separate models.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply, Variable

from pymc_falsify._compat import register_vectorize
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import as_floats
from pymc_falsify.graph.ops import Computed
from pymc_falsify.simulators.features import as_operands, check_count

#: Each part of a complex response, and its derivative along that response.
_PARTS: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Any]]] = {
    "real": (np.real, lambda response: 1),
    "imag": (np.imag, lambda response: -1j),
    "log_magnitude": (lambda response: np.log(np.abs(response)), np.reciprocal),
}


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
    matrices, size = _square(mass=mass, stiffness=stiffness)
    _check_modes(count, size)
    backward = _Selection(count, None, None).backward
    return _apply(partial(_frequencies, count), backward, matrices, [(count or size,)])[0]


def modes(
    mass: Any, stiffness: Any, count: int | None = None, *, like: Any = None, at: Any = None
) -> tuple[Any, Any]:
    """The undamped modes, lowest first or paired with measured ones.

    Parameters
    ----------
    mass, stiffness : array_like or tensor
        As for `natural_frequencies`.
    count : int, optional
        How many of the lowest modes to return or, with `like`, to choose from. By default, all.
    like : array_like, optional
        Measured shapes, `(mode, sensor)`. Each is paired with a mode of its own, so that the sum
        of the modal assurance criteria (MAC) is greatest. That mode is scaled to fit it by least
        squares.
    at : sequence of int, optional
        The degrees of freedom at which shapes are measured and returned. By default, all.

    Returns
    -------
    frequencies : ndarray or tensor
        In cycles per unit of time.
    shapes : ndarray or tensor
        `(mode, dof)`. Without `like`, each has unit modal mass and its largest entry is positive.

    Examples
    --------
    >>> frequencies, shapes = modes([1, 1], [[2, -1], [-1, 2]], like=[[-3, 3]])
    >>> (2 * np.pi * frequencies).round(3), shapes.round(3)
    (array([1.732]), array([[-3.,  3.]]))
    """
    matrices, size = _square(mass=mass, stiffness=stiffness)
    _check_modes(count, size)
    at = None if at is None else _checked_dofs(at, size)
    sensors = size if at is None else len(at)
    like = None if like is None else _checked_like(like, sensors, count or size)
    selection, length = _Selection(count, like, at), (count or size) if like is None else len(like)
    found = _apply(selection.forward, selection.backward, matrices, [(length,), (length, sensors)])
    return found[0], found[1]


def frequency_response(
    mass: Any,
    damping: Any,
    stiffness: Any,
    frequencies: Any,
    *,
    part: Literal["real", "imag", "log_magnitude"] | None = None,
) -> Any:
    """The receptance (K - ω²M + iωC)⁻¹: each displacement per unit of each harmonic force.

    Parameters
    ----------
    mass, damping, stiffness : array_like or tensor
        Square matrices, after any leading axes of models. `mass` and `damping` may also be one
        vector, of a diagonal.
    frequencies : array_like or pm.Data
        In Hz.
    part : {"real", "imag", "log_magnitude"}, optional
        A real part of the response, which a symbolic model needs. The logarithm is natural.

    Returns
    -------
    ndarray or tensor
        `(frequency, dof, dof)`. It is NaN at an exact undamped resonance.
    """
    matrices, size = _square(mass=mass, damping=damping, stiffness=stiffness)
    *matrices, frequencies = as_operands(
        **dict(zip(("mass", "damping", "stiffness"), matrices, strict=True)),
        frequencies=frequencies,
    )
    symbolic = isinstance(frequencies, Variable)
    if frequencies.ndim > 1:
        raise ValueError(f"frequencies must be a vector, but has {frequencies.ndim} axes.")
    if part not in _PARTS and (symbolic or part is not None):
        raise ValueError(
            f'part must be "real", "imag" or "log_magnitude", not {part!r}. A symbolic model '
            "needs one, since it cannot hold complex numbers."
        )
    frequencies = frequencies if frequencies.ndim else frequencies[None]
    shape = ((frequencies.type.shape if symbolic else frequencies.shape)[0], size, size)
    functions = partial(_response, part), partial(_response_backward, part)
    return _apply(*functions, matrices, [shape], frequencies)[0]


class _OfMatrices(Computed):
    """A NumPy function of `n_matrices` matrices of one shape, and then of data.

    `backward` takes the same inputs and a cotangent per output, and returns one per matrix.
    """

    def __init__(self, function: Any, shapes: Any, backward: Any, n_matrices: int) -> None:
        super().__init__(function, shapes)
        self.backward, self.n_matrices = backward, n_matrices

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        given = [
            pt.zeros_like(output) if isinstance(each.type, DisconnectedType) else each
            for output, each in zip(outputs, cotangents, strict=True)
        ]
        n = self.n_matrices
        backward = Computed(self.backward, [matrix.type.shape for matrix in inputs[:n]])
        data = [grad_not_implemented(self, i, each) for i, each in enumerate(inputs[n:], n)]
        return [*backward(*inputs, *given, return_list=True), *data]


@register_vectorize(_OfMatrices)
def _vectorize(op: _OfMatrices, node: Apply, *inputs: Any) -> Apply:
    gained = (None,) * (max(new.ndim for new in inputs) - node.inputs[0].ndim)
    matrices, data = pt.broadcast_arrays(*inputs[: op.n_matrices]), inputs[op.n_matrices :]
    if any(each.ndim > 1 for each in data):
        raise ValueError("The frequencies of a response must not depend on free variables.")
    shapes = [gained + shape for shape in op.shapes]
    return _OfMatrices(op.function, shapes, op.backward, op.n_matrices).make_node(*matrices, *data)


def _apply(forward: Any, backward: Any, matrices: list, shapes: list, *data: Any) -> Sequence[Any]:
    if not isinstance(matrices[0], Variable):
        with np.errstate(all="ignore"):
            return forward(*matrices, *data)
    matrices = list(pt.broadcast_arrays(*matrices))
    shapes = [(*matrices[0].type.shape[:-2], *shape) for shape in shapes]
    return _OfMatrices(forward, shapes, backward, len(matrices))(*matrices, *data, return_list=True)


def _square(**given: Any) -> tuple[list[Any], Any]:
    """The matrices, and their size if it is known."""
    matrices = as_operands(**given)
    symbolic = isinstance(matrices[0], Variable)
    for i, matrix in enumerate(matrices[:-1]):
        if matrix.ndim == 1:
            matrices[i] = pt.diag(matrix) if symbolic else np.diag(matrix)
    shapes = [matrix.type.shape if symbolic else matrix.shape for matrix in matrices]
    sizes = {length for shape in shapes for length in shape[-2:]} - {None}
    if min(map(len, shapes)) < 2 or len(sizes) > 1:
        raise ValueError(f"{' and '.join(given)} must be square and of one size, not {shapes}.")
    return matrices, next(iter(sizes), None)


def _check_modes(count: int | None, size: int | None) -> None:
    if count is not None:
        check_count(count)
        if size is not None and count > size:
            raise ValueError(f"count is {count}, but there are only {size} degrees of freedom.")


def _checked_dofs(at: Any, size: int | None) -> Array:
    dofs, limit = np.array(at, ndmin=1), size or np.inf
    if dofs.ndim > 1 or dofs.dtype.kind not in "iu" or ((dofs < -limit) | (dofs >= limit)).any():
        raise ValueError(f"at must list degrees of freedom, as integers from 0 below {size}: {at}.")
    return dofs


def _checked_like(like: Any, sensors: int | None, available: int | None) -> Array:
    shapes = np.array(as_floats(like, "like"), float, ndmin=2)
    if shapes.ndim > 2 or sensors not in (None, shapes.shape[1]):
        raise ValueError(
            f"like has shape {shapes.shape}, but needs a row per mode and {sensors} columns. "
            "Name the measured degrees of freedom with at=."
        )
    if available is not None and len(shapes) > available:
        raise ValueError(f"like has {len(shapes)} modes, but there are {available} to choose from.")
    if not (np.isfinite(shapes).all() and shapes.any(axis=1).all()):
        raise ValueError("Each row of like must be finite and not all zero. Leave out that sensor.")
    return shapes


class _Spectrum(NamedTuple):
    """Of M x = μ (K + s M) x, which unlike K x = λ M x allows M or K to be singular."""

    #: λ, lowest first, and NaN for an invalid model.
    squares: Array
    mu: Array
    #: A row per mode, with x (K + s M) x = 1.
    vectors: Array


def _spectrum(mass: Array, stiffness: Array, with_vectors: bool = True) -> _Spectrum:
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
    if with_vectors:
        mu, rotation = np.linalg.eigh(whitened)
        vectors = (rotation.mT @ inverse)[..., ::-1, :]
    else:
        mu, vectors = np.linalg.eigvalsh(whitened), np.empty(0)
    mu = mu[..., ::-1]
    massless = np.abs(mu) < 1e-14 * mu[..., :1]
    squares = np.where(massless, np.inf, 1 / mu - shift)
    valid = valid & (squares > -1e-7 * shift).all(axis=-1)
    return _Spectrum(np.where(valid[..., None], squares.clip(0), np.nan), mu, vectors)


def _in_hertz(squares: Array) -> Array:
    return np.sqrt(squares) / (2 * np.pi)


def _frequencies(count: int | None, mass: Array, stiffness: Array) -> list[Array]:
    return [_in_hertz(_spectrum(mass, stiffness, with_vectors=False).squares[..., :count])]


@dataclass(frozen=True, eq=False)
class _Selection:
    """Which modes to return, where, and at what scale."""

    count: int | None
    like: Array | None
    at: Array | None

    def _sensed(self, shapes: Array) -> Array:
        return shapes if self.at is None else shapes[..., self.at]

    def _chosen(self, spectrum: _Spectrum) -> tuple[Array, Array, Array]:
        """Their λ and μ, and their whole shapes with unit modal mass."""
        squares, mu = spectrum.squares[..., : self.count], spectrum.mu[..., : self.count]
        modal_mass = np.where(np.isinf(squares), 1, np.where(np.isnan(squares), np.nan, mu))
        shapes = spectrum.vectors[..., : self.count, :] / np.sqrt(modal_mass)[..., None]
        if self.like is None:
            # Entries that are equal by symmetry must not leave the sign to rounding.
            large = np.abs(shapes) >= 0.999 * np.abs(shapes).max(axis=-1, keepdims=True)
            first = np.take_along_axis(shapes, large.argmax(axis=-1, keepdims=True), -1)
            return squares, mu, shapes * np.sign(first)
        order = _paired(self.like, self._sensed(shapes), np.isfinite(squares))
        squares, mu = (np.take_along_axis(each, order, -1) for each in (squares, mu))
        return squares, mu, np.take_along_axis(shapes, order[..., None], -2)

    def forward(self, mass: Array, stiffness: Array) -> list[Array]:
        squares, _, shapes = self._chosen(_spectrum(mass, stiffness))
        shapes = self._sensed(shapes)
        if self.like is not None:
            shapes = shapes * _dot(shapes, self.like) / _dot(shapes, shapes)
        return [_in_hertz(squares), shapes]

    def backward(
        self, mass: Array, stiffness: Array, on_frequencies: Array, on_shapes: Array | None = None
    ) -> list[Array]:
        """By expanding each shape's change in the other modes."""
        spectrum = _spectrum(mass, stiffness)
        squares, mu, shapes = self._chosen(spectrum)
        # A rigid-body or massless mode keeps its frequency.
        on_squares = np.where(squares > 0, on_frequencies / (4 * np.pi * np.sqrt(squares)), 0)
        left, on_norm = on_squares[..., None] * shapes, np.zeros_like(shapes)
        if on_shapes is not None:
            on_whole = self._on_whole_shapes(shapes, on_shapes)
            gaps = spectrum.mu[..., None, :] / mu[..., None] - 1
            shares = np.where(np.abs(gaps) > 1e-10, on_whole @ spectrum.vectors.mT / gaps, 0)
            left, on_norm = left + shares @ spectrum.vectors, _dot(on_whole, shapes) / 2 * shapes
        finite = np.where(np.isinf(squares), 0, squares)[..., None]
        results = -(finite * left + on_norm).mT @ shapes, left.mT @ shapes
        return [(each + each.mT) / 2 for each in results]

    def _on_whole_shapes(self, shapes: Array, on_shapes: Array) -> Array:
        sensed = self._sensed(shapes)
        if self.like is not None:
            norm = _dot(sensed, sensed)
            scale, along = _dot(sensed, self.like) / norm, _dot(on_shapes, sensed) / norm
            on_shapes = scale * on_shapes + along * (self.like - 2 * scale * sensed)
        return on_shapes @ self._sensed(np.eye(shapes.shape[-1])).T


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(axis=-1, keepdims=True)


def _paired(like: Array, shapes: Array, usable: Array) -> Array:
    """For each measured shape, the index of its mode."""
    from scipy.optimize import linear_sum_assignment

    mac = (like @ shapes.mT) ** 2 / (_dot(like, like) * _dot(shapes, shapes).mT)
    mac = np.where(usable[..., None, :] & np.isfinite(mac), mac, -1)
    # Modes that the sensors cannot tell apart are paired in order.
    mac -= 1e-12 * np.subtract.outer(*map(np.arange, mac.shape[-2:])) ** 2
    tables = mac.reshape(-1, *mac.shape[-2:])
    order = tables.argmax(axis=-1)
    for i in np.flatnonzero((np.diff(np.sort(order)) == 0).any(axis=-1)):
        order[i] = linear_sum_assignment(tables[i], maximize=True)[1]
    return order.reshape(mac.shape[:-1])


def _receptance(mass: Array, damping: Array, stiffness: Array, frequencies: Array) -> Array:
    w = 2 * np.pi * frequencies[:, None, None]
    m, c, k = (matrix[..., None, :, :] for matrix in (mass, damping, stiffness))
    dynamic = k - w**2 * m + 1j * w * c
    try:
        return np.linalg.inv(dynamic)
    except np.linalg.LinAlgError:
        # One singular matrix fails the whole call, so find which.
        regular = np.isfinite(np.linalg.slogdet(dynamic).logabsdet)[..., None, None]
        inverse = np.linalg.inv(np.where(regular, dynamic, np.eye(dynamic.shape[-1])))
        return np.where(regular, inverse, complex(np.nan, np.nan))


def _response(part: str | None, *inputs: Array) -> list[Array]:
    response = _receptance(*inputs)
    return [response if part is None else _PARTS[part][0](response)]


def _response_backward(part: Any, *inputs: Array) -> list[Array]:
    mass, damping, stiffness, frequencies, cotangent = inputs
    response = _receptance(mass, damping, stiffness, frequencies)
    weights = np.where(cotangent == 0, 0, cotangent * _PARTS[part][1](response))
    on_dynamic, w = -response.mT @ weights @ response.mT, 2 * np.pi * frequencies[:, None, None]
    return [(factor * on_dynamic).real.sum(axis=-3) for factor in (-(w**2), 1j * w, 1)]
