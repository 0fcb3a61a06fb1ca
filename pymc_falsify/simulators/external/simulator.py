"""Any Python function as a forward model."""

import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.database import Database
from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.contracts import Array, Status
from pymc_falsify.graph.inputs import Shape
from pymc_falsify.simulators.external.executors import Workers
from pymc_falsify.simulators.external.layout import Layout, flat_arrays, flat_tensors, labels
from pymc_falsify.simulators.external.ops import ExternalOp
from pymc_falsify.simulators.external.reuse import CheckedRuns, CheckFailed
from pymc_falsify.simulators.external.shipping import shipped
from pymc_falsify.simulators.external.store import Run, RunStore, packed
from pymc_falsify.simulators.external.timeouts import with_timeout

_report: ContextVar[Callable[[], None] | None] = ContextVar("report", default=None)


@contextmanager
def reporting_runs(report: Callable[[], None]) -> Iterator[None]:
    """Call `report` whenever a new run of any `External` has ended and is stored."""
    token = _report.set(report)
    try:
        yield
    finally:
        _report.reset(token)


class External:
    """A deterministic Python function, such as one that runs a solver, as a forward model.

    Call the result with parameters by name to get a PyTensor variable. Each population's runs are
    spread over the executor. Finished runs are kept, and a later call reuses them once it has made
    one or two again and got the same.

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
    store : path, optional
        An SQLite file that gets each run the moment it ends, for any later model or process. It is
        refused, and left as it is, if the function no longer gives what it holds.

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
        store: str | os.PathLike[str] | None = None,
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
        self.identity = uuid4()
        self._workers = Workers(executor)
        self._runs = CheckedRuns(store)
        self._last_failure = ""

    @property
    def executor(self) -> Any:
        """Where runs are made. Setting another keeps the finished runs."""
        return self._workers.executor

    @executor.setter
    def executor(self, executor: Any) -> None:
        self._workers = Workers(executor)

    def __call__(self, /, **params: Any) -> TensorVariable:
        """The simulator's output for symbolic parameters."""
        self._check_names(params)
        layout, flat = flat_tensors(params)
        self.param_shapes = {name: shape for name, shape, _ in layout.fields} | self.param_shapes
        return ExternalOp(self, layout)(np.float64(1), flat)[0]

    def simulate(self, /, **params: Any) -> Array:
        """The simulator's output, NumPy in and out.

        Parameters broadcast, and their shape leads the result. A run that returns NaN or inf is
        NaN throughout. One that cannot be finished raises `RuntimeError`; the others are kept, so
        calling again repeats only that one, after checking the others.
        """
        self._check_names(params)
        layout, flat = flat_arrays(params, self.param_shapes, self.name)
        with one_call():
            values, status = self.run(layout, flat)
        self.require_finished(status)
        return values

    def runs(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The finished runs, oldest first, as the tables that `falsify` takes. Nothing is run.

        Returns
        -------
        parameters : DataFrame
            A column per number: `k`, or `k[0]`, `k[1]` and so on for an array.
        predictions : DataFrame
            The flattened outputs, in columns numbered from 0. A run that diverged is NaN.
        """
        runs = [run for run in self._runs.recorded() if run.outputs is not None]
        size = math.prod(self.shape)
        if any(np.size(run.outputs) != size for run in runs):  # type: ignore[arg-type]
            raise self._runs.store.database.refusal(f"its runs do not have shape {self.shape}")
        outputs = np.array([run.outputs for run in runs]).reshape(len(runs), size)
        return self._parameter_table(runs), pd.DataFrame(outputs)

    def failed_runs(self) -> pd.DataFrame:
        """The parameters of the runs that never finished, with the last `error` of each."""
        runs = [run for run in self._runs.recorded() if run.outputs is None]
        table = self._parameter_table(runs)
        table.insert(table.shape[1], "error", np.array([run.error for run in runs], object), True)
        return table

    def run(self, layout: Layout, parameters: Array) -> tuple[Array, Array]:
        """Values and statuses for flat parameter vectors with any leading axes."""
        rows = parameters.reshape(-1, parameters.shape[-1])
        keys = [packed(row) for row in rows]
        valid = ~np.isnan(rows).any(axis=1)
        wanted = list(dict.fromkeys(key for key, ok in zip(keys, valid, strict=True) if ok))
        runs = self._runs.find(layout, wanted, self._rerun)

        def ended(run: Run) -> None:
            runs[run.parameters] = run
            self._runs.add([run])
            if (report := _report.get()) is not None:
                report()

        self._make(layout, [key for key in wanted if key not in runs], ended)
        values = np.full((len(rows), math.prod(self.shape)), np.nan)
        status = np.full(len(rows), Status.DIVERGED, dtype="int8")
        for index in np.flatnonzero(valid):
            if (outputs := runs[keys[index]].outputs) is None:
                status[index] = Status.UNFINISHED
            else:
                values[index] = outputs
        status[np.isfinite(values).all(axis=1)] = Status.OK
        batch = parameters.shape[:-1]
        return values.reshape(batch + self.shape), status.reshape(batch)

    def finished(self, layout: Layout) -> tuple[Array, Array]:
        """The flat parameters and outputs of the stored runs that pass the check before reuse."""
        stored = (run for run in self._runs.recorded() if run.outputs is not None)
        keys = [run.parameters for run in stored if run.layout.shapes == layout.shapes]
        found = self._runs.find(layout, keys, self._rerun)
        runs = [found[key] for key in keys if key in found]
        return (
            np.array([run.row for run in runs]).reshape(len(runs), len(layout.columns())),
            np.array([run.outputs for run in runs]).reshape(len(runs), math.prod(self.shape)),
        )

    def count_workers(self) -> int:
        """How many runs the executor makes at once."""
        return self._workers.count()

    def recall(
        self, layout: Layout, parameters: Array, values: Array, only_if_missing: bool
    ) -> bool:
        """See `ForwardOp.recall`."""
        runs = [
            Run(layout, packed(row), np.ravel(outputs))
            for row, outputs in zip(parameters, values, strict=True)
            if not np.isnan(row).any()
        ]
        if only_if_missing and self._runs.holds(layout, [run.parameters for run in runs]):
            return True
        try:
            return self._runs.recall(runs, self._rerun)
        except CheckFailed:
            if only_if_missing:
                return False  # They may be another simulator's, and can be done without.
            raise

    def mark_posterior(self, layout: Layout, parameters: Array) -> None:
        """See `ForwardOp.mark_posterior`. Two runs far apart show more than two neighbours."""
        rows = parameters.reshape(-1, parameters.shape[-1])
        if len(rows := rows[np.isfinite(rows).all(axis=1)]):
            distances = np.square((rows - rows[0]) / (rows.std(axis=0) + 1e-300)).sum(axis=1)
            chosen = rows[[distances.argmax(), 0]]
            self._runs.mark_posterior(layout, list(dict.fromkeys(map(packed, chosen))))

    def keep_runs_in(self, database: Database, index: int) -> AbstractContextManager[None]:
        """See `ForwardOp.keep_runs_in`."""
        return self._runs.also_in(RunStore(database, index), self._rerun)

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

    def _make(self, layout: Layout, keys: Sequence[bytes], ended: Callable[[Run], None]) -> None:
        """Run the function at each of the packed parameters, and hand on each run as it ends."""
        if not keys:
            return
        if self.timeout is None:
            function = self._workers.portable(self.fn)
        else:
            function = shipped(self.fn, load_at_once=True)

        def task(key: bytes) -> Callable[[], Any]:
            call = partial(function, **layout.unpack(Run(layout, key).row))
            return call if self.timeout is None else with_timeout(call, self.timeout)

        def finished(key: bytes, output: Any) -> None:
            values = self._checked(output, layout, Run(layout, key).row).ravel()
            ended(Run(layout, key, values if np.isfinite(values).all() else values * np.nan))

        for key, error in self._workers.run(keys, task, finished, self.retries).items():
            where = layout.describe(Run(layout, key).row)
            self._last_failure = f"{self.name}({where}) failed with {type(error).__name__}: {error}"
            ended(Run(layout, key, error=self._last_failure))

    def _rerun(self, run: Run) -> Run:
        made: list[Run] = []
        self._make(run.layout, [run.parameters], made.append)
        return made[0]

    def _parameter_table(self, runs: Sequence[Run]) -> pd.DataFrame:
        """A run that was not given some parameter has NaN there."""
        places: dict[Layout, list[int]] = {}
        for index, run in enumerate(runs):
            places.setdefault(run.layout, []).append(index)
        tables = [
            pd.DataFrame(
                np.array([runs[index].row for index in indices]), indices, list(layout.columns())
            ).astype(layout.columns())
            for layout, indices in places.items()
        ]
        if not tables:
            names = [label for item in sorted(self.param_shapes.items()) for label in labels(*item)]
            return pd.DataFrame(columns=names, dtype=float)
        return pd.concat(tables).sort_index().reset_index(drop=True)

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

    def __repr__(self) -> str:
        return f"External({self.name}, shape={self.shape})"


def _as_shape(name: str, shape: Any) -> Shape:
    lengths = tuple(shape) if np.iterable(shape) else (shape,)
    if not all(isinstance(length, int | np.integer) and length > 0 for length in lengths):
        raise ValueError(f"{name} must be a positive integer or a tuple of them, not {shape!r}.")
    return tuple(map(int, lengths))
