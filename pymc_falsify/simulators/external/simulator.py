"""Any Python function as a forward model."""

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.graph.contracts import Array, Status
from pymc_falsify.graph.inputs import Shape, known_shape
from pymc_falsify.simulators.external.executors import Workers
from pymc_falsify.simulators.external.fingerprint import fingerprint
from pymc_falsify.simulators.external.ops import ExternalOp, Layout
from pymc_falsify.simulators.external.timeouts import with_timeout

#: Finished runs are kept up to this many bytes, after which the least recently used go.
MEMO_BYTES = 2**28
_BYTES_PER_ENTRY = 400


class External:
    """A deterministic Python function, such as one that runs a solver, as a forward model.

    Call the result with parameters by name to get a PyTensor variable. Each population's runs are
    spread over the executor, and the same parameters are not run twice.

    Parameters
    ----------
    fn : callable
        Takes the parameters by name, as numbers or arrays, and returns an array of `shape`. It
        returns NaN to say that the model has no solution, which falsifies it. If it raises, there
        is no verdict.
    shape : int or tuple of int
        The shape of what `fn` returns.
    executor : concurrent.futures.Executor or dask.distributed.Client, optional
        Where to run. By default, one run after another in this process.
    retries : int
        How many more times to try a run that raises, times out or loses its worker.
    timeout : float, optional
        Seconds after which a run is killed, with any program that it started. To make that
        possible, each run then has a Python process of its own.
    param_shapes : dict, optional
        The shape of each array parameter, which `simulate` needs in order to tell it from a batch
        of numbers. Calling the model symbolically also records them.

    Examples
    --------
    >>> beam = pf.External(lambda ei: np.array([1.0, 8.0]) / (3 * ei), shape=2)
    >>> beam.simulate(ei=[1, 2, 4]).shape
    (3, 2)
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        shape: int | Sequence[int],
        executor: Any = None,
        *,
        retries: int = 2,
        timeout: float | None = None,
        param_shapes: Mapping[str, int | Sequence[int]] | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function, not {fn!r}.")
        if not isinstance(retries, int) or retries < 0:
            raise ValueError(f"retries must be a whole number, 0 or more, not {retries!r}.")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self.fn, self.shape = fn, _as_shape("shape", shape)
        self.retries, self.timeout = retries, timeout
        self.param_shapes = {k: _as_shape(k, v) for k, v in (param_shapes or {}).items()}
        self.name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        self.fingerprint = fingerprint(fn)
        self.identity = uuid4()
        self._workers = Workers(executor)
        self._memo: OrderedDict[tuple[Any, bytes], Array] = OrderedDict()
        self._last_failure = ""

    def __call__(self, /, **params: Any) -> TensorVariable:
        """The simulator's output for symbolic parameters."""
        self._check_names(params)
        tensors = {name: _as_tensor(params[name]) for name in sorted(params)}
        shapes = {name: _shape_of(name, tensor) for name, tensor in tensors.items()}
        self.param_shapes = shapes | self.param_shapes
        layout = Layout(tuple((name, shapes[name], t.dtype) for name, t in tensors.items()))
        flat = [t.astype("float64").reshape((math.prod(shapes[n]),)) for n, t in tensors.items()]
        return ExternalOp(self, layout)(np.float64(1), pt.concatenate(flat))[0]

    def simulate(self, /, **params: Any) -> Array:
        """The simulator's output, NumPy in and out.

        Parameters broadcast, and their shape leads the result. A run that returns NaN or inf is
        NaN throughout. One that cannot be finished raises `RuntimeError`; the others are kept, so
        calling again repeats only that one.
        """
        self._check_names(params)
        arrays = {name: np.asarray(params[name]) for name in sorted(params)}
        shapes = {name: self.param_shapes.get(name, ()) for name in arrays}
        leading = {}
        for name, array in arrays.items():
            split = array.ndim - len(shapes[name])
            if array.dtype.kind not in "biuf" or split < 0 or array.shape[split:] != shapes[name]:
                raise ValueError(
                    f"{name} must be numbers whose shape ends in {shapes[name]}, "
                    f"not {array.dtype} of shape {array.shape}."
                )
            leading[name] = array.shape[:split]
        try:
            batch = np.broadcast_shapes(*leading.values())
        except ValueError:
            raise ValueError(
                f"The parameters' shapes {leading} do not broadcast. If one is an array that "
                f"{self.name} takes whole, give its shape in param_shapes."
            ) from None
        columns = [
            np.broadcast_to(array, batch + shapes[name]).reshape(*batch, math.prod(shapes[name]))
            for name, array in arrays.items()
        ]
        layout = Layout(tuple((name, shapes[name], a.dtype.name) for name, a in arrays.items()))
        values, status = self.run(layout, np.concatenate(columns, axis=-1, dtype=float))
        self.require_finished(status)
        return values

    def run(self, layout: Layout, parameters: Array) -> tuple[Array, Array]:
        """Values and statuses for flat parameter vectors with any leading axes."""
        rows = parameters.reshape(-1, parameters.shape[-1])
        keys = [layout.key(row) for row in rows]
        results = {key: self._memo[key] for key in keys if key in self._memo}
        tasks = {}
        for key, row in zip(keys, rows, strict=True):
            if np.isnan(row).any():
                results[key] = np.full(self.shape, np.nan)
            elif key in results:
                self._memo.move_to_end(key)
            else:
                tasks[key] = row

        def task(key: Any) -> Callable[[], Any]:
            call = partial(self.fn, **layout.unpack(tasks[key]))
            return call if self.timeout is None else with_timeout(call, self.timeout)

        def finished(key: Any, output: Any) -> None:
            results[key] = self._checked(output, layout, tasks[key])
            self._store(key, results[key])

        for key, error in self._workers.run(list(tasks), task, finished, self.retries).items():
            where = layout.describe(tasks[key])
            self._last_failure = f"{self.name}({where}) failed with {type(error).__name__}: {error}"
        values = np.full((len(rows), *self.shape), np.nan)
        status = np.full(len(rows), Status.UNFINISHED, dtype="int8")
        for index, key in enumerate(keys):
            if key in results and np.isfinite(results[key]).all():
                values[index], status[index] = results[key], Status.OK
            elif key in results:
                status[index] = Status.DIVERGED
        batch = parameters.shape[:-1]
        return values.reshape(batch + self.shape), status.reshape(batch)

    def remember(self, layout: Layout, parameters: Array, values: Array) -> None:
        for row, output in zip(parameters, values, strict=True):
            self._store(layout.key(row), np.array(output, dtype=float).reshape(self.shape))

    def explain_unfinished(self) -> str:
        return (
            f"{self._last_failure.rstrip('.')}. It was tried {self.retries + 1} time(s). A failed "
            "run says nothing about the model: fix the cause, or return NaN for parameters that "
            "have no solution."
        )

    def require_finished(self, status: Array) -> None:
        if count := np.count_nonzero(status == Status.UNFINISHED):
            raise RuntimeError(
                f"{count} of {status.size} runs did not finish. {self.explain_unfinished()}"
            )

    def _store(self, key: Any, output: Array) -> None:
        self._memo[key] = output
        self._memo.move_to_end(key)
        while len(self._memo) > max(
            1, MEMO_BYTES // (output.nbytes + len(key[1]) + _BYTES_PER_ENTRY)
        ):
            self._memo.popitem(last=False)

    def _checked(self, output: Any, layout: Layout, row: Array) -> Array:
        try:
            array = np.ma.asarray(output)
        except ValueError:
            array = np.ma.asarray(None)
        if array.dtype.kind not in "biuf":
            problem = f"{output!r:.80}, but must return real numbers"
        elif array.shape != self.shape:
            problem = f"shape {array.shape}, but External was given shape={self.shape}"
        else:
            return np.array(np.ma.filled(array.astype(float), np.nan))
        raise ValueError(f"{self.name}({layout.describe(row)}) returned {problem}.")

    def _check_names(self, params: Mapping[str, Any]) -> None:
        if not params:
            raise TypeError(f"Give the parameters of {self.name} by name.")
        try:
            signature = inspect.signature(self.fn)
        except ValueError:
            return  # a compiled function need not have one
        try:
            signature.bind_partial(**params)  # a misspelt name says more than a missing one
            signature.bind(**params)
        except TypeError as error:
            raise TypeError(f"{self.name}{signature}: {error}.") from None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_memo": OrderedDict()}

    def __repr__(self) -> str:
        return f"External({self.name}, shape={self.shape})"


def _as_shape(name: str, shape: Any) -> Shape:
    lengths = tuple(shape) if np.iterable(shape) else (shape,)
    if not all(isinstance(length, int | np.integer) and length > 0 for length in lengths):
        raise ValueError(f"{name} must be a positive integer or a tuple of them, not {shape!r}.")
    return tuple(map(int, lengths))


def _as_tensor(value: Any) -> TensorVariable:
    # By way of NumPy, or PyTensor would store 0.5 in single precision.
    return pt.as_tensor_variable(np.asarray(value) if np.isscalar(value) else value)


def _shape_of(name: str, tensor: TensorVariable) -> Shape:
    if None in (shape := known_shape(tensor)):
        raise ValueError(f"The shape of {name} is unknown. Use pt.specify_shape on it.")
    return shape  # type: ignore[return-value]
