"""Spread runs over an executor, try failed ones again, and outlive lost workers."""

import os
import pickle
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from operator import call
from queue import SimpleQueue
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle

type Task = Callable[[], Any]
type Outcome = tuple[Any, Any, BaseException | None]  # a key, and its result or its error

#: So that a model which is pickled and loaded in the same process finds its executor again.
_executors: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()


class Workers:
    """A `concurrent.futures` executor, a Dask client, or None for this thread."""

    def __init__(self, executor: Any) -> None:
        if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
            raise TypeError(
                "executor must be a concurrent.futures executor or a dask.distributed.Client, "
                f"not {executor!r}."
            )
        self._executor = executor
        self._home = os.getpid(), id(executor)
        self._scheduler = executor.scheduler.address if executor and _is_dask(executor) else None
        if executor is not None:
            _executors[self._home] = executor

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_executor": None}

    def _current(self) -> Any:
        """In a chain that PyMC started as a process, a pool is out of reach but a cluster not."""
        if self._home[0] == os.getpid():
            return _executors.get(self._home)
        return _connect(self._scheduler, os.getpid()) if self._scheduler else None

    def run[K: Hashable](
        self,
        keys: Sequence[K],
        task: Callable[[K], Task],
        finished: Callable[[K, Any], None],
        retries: int,
    ) -> dict[K, BaseException]:
        """Call `finished` with each task's result as it comes. Returns the last errors of the rest.

        If `finished` raises, or on Ctrl-C, the runs that have not started are cancelled.
        """
        if not keys:
            return {}
        executor = self._current()
        if executor is None:
            return _run_here(keys, task, finished, retries)
        batch = (_DaskBatch if _is_dask(executor) else _PoolBatch)(executor, task)
        failures: dict[K, BaseException] = {}
        attempts: Counter[K] = Counter()
        try:
            batch.submit(keys)
            while batch.pending:
                for key, result, error in batch.outcomes():
                    if error is None:
                        finished(key, result)
                        continue
                    attempts[key] += batch.is_to_blame(key, error)
                    if attempts[key] <= retries:
                        batch.submit([key])
                    else:
                        failures[key] = error
        finally:
            batch.close()
        return failures


def _run_here[K](
    keys: Sequence[K], task: Callable[[K], Task], finished: Callable[[K, Any], None], retries: int
) -> dict[K, BaseException]:
    failures: dict[K, BaseException] = {}
    for key in keys:
        for _ in range(retries + 1):
            run = task(key)
            try:
                result = run()
            except (Exception, SystemExit) as error:
                failures[key] = error.with_traceback(None)
            else:
                failures.pop(key, None)
                finished(key, result)
                break
    return failures


class _Batch(ABC):
    """The futures of one population."""

    def __init__(self, executor: Any, task: Callable[[Any], Task]) -> None:
        self._executor, self._task = executor, task
        self._done: SimpleQueue[Any] = SimpleQueue()
        self.pending: dict[Any, Any] = {}

    @abstractmethod
    def submit(self, keys: Sequence[Any]) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Cancel what is pending."""

    def outcomes(self) -> list[Outcome]:
        """Wait for at least one run."""
        return [self._outcome(self._done.get())]

    def is_to_blame(self, key: Any, error: BaseException) -> bool:
        return True

    def _watch(self, future: Any, key: Any) -> None:
        self.pending[future] = key
        future.add_done_callback(self._done.put)

    def _outcome(self, future: Any) -> Outcome:
        key = self.pending.pop(future)
        try:
            return key, future.result(), None
        except (Exception, SystemExit) as error:
            return key, None, error


class _DaskBatch(_Batch):
    """Submits and gathers in bulk, as each message to the scheduler costs milliseconds."""

    def submit(self, keys: Sequence[Any]) -> None:
        tasks = [self._task(key) for key in keys]
        futures = self._executor.map(call, tasks, pure=False, key="external")
        for future, key in zip(futures, keys, strict=True):
            self._watch(future, key)

    def outcomes(self) -> list[Outcome]:
        futures = [self._done.get() for _ in range(max(1, self._done.qsize()))]
        good = [future for future in futures if future.status == "finished"]
        try:
            results = dict(zip(good, self._executor.gather(good), strict=True))
        except Exception:
            results = {}  # one was lost with its worker, and then failed: ask for each
        return [
            (self.pending.pop(f), results[f], None) if f in results else self._outcome(f)
            for f in futures
        ]

    def close(self) -> None:
        if self.pending:
            self._executor.cancel(list(self.pending))


class _PoolBatch(_Batch):
    """On a `concurrent.futures` executor."""

    def __init__(self, executor: Any, task: Callable[[Any], Task]) -> None:
        super().__init__(executor, task)
        self._processes = isinstance(executor, ProcessPoolExecutor)
        self._alone: set[Any] = set()

    def submit(self, keys: Sequence[Any]) -> None:
        by_value = self._processes and not _pickles_by_name(self._task(keys[0]))
        for key in keys:
            task = _ByValue(self._task(key)) if by_value else self._task(key)
            try:
                future = self._executor.submit(call, task)
            except BrokenExecutor:
                if not self._processes:
                    raise
                self._executor = _SeparateProcesses(self._executor)
                future = self._executor.submit(call, task)
            if isinstance(self._executor, _SeparateProcesses):
                self._alone.add(key)
            self._watch(future, key)

    def is_to_blame(self, key: Any, error: BaseException) -> bool:
        """One crash fails every run in a process pool."""
        return not (self._processes and isinstance(error, BrokenExecutor)) or key in self._alone

    def close(self) -> None:
        for future in self.pending:
            future.cancel()
        if isinstance(self._executor, _SeparateProcesses):
            self._executor.shutdown()


def _pickles_by_name(task: Task) -> bool:
    """A process pool needs that, and a lambda or a nested function does not."""
    try:
        pickle.dumps(task)
    except (pickle.PicklingError, AttributeError):
        return False
    return True


class _ByValue:
    """Unpickles as the task itself, so that a worker need not import this package."""

    def __init__(self, task: Task) -> None:
        self._pickled = cloudpickle.dumps(task)

    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        return pickle.loads, (self._pickled,)


class _SeparateProcesses(Executor):
    """Stands in for a broken process pool, with workers that do not take each other down."""

    def __init__(self, broken: Any) -> None:
        self._settings = broken._mp_context, broken._initializer, broken._initargs
        self._threads = ThreadPoolExecutor(broken._max_workers)
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._starting = threading.Lock()

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._threads.submit(self._run, fn, *args)

    def _run(self, *call: Any) -> Any:
        thread = threading.get_ident()
        # A process forked while another starts would hold its pipe open, and hide its death.
        with self._starting:
            if thread not in self._pools:
                self._pools[thread] = ProcessPoolExecutor(1, *self._settings)
            future = self._pools[thread].submit(*call)
        try:
            return future.result()
        except BrokenExecutor:
            self._pools.pop(thread).shutdown()
            raise

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._threads.shutdown(cancel_futures=True)
        for pool in self._pools.values():
            pool.shutdown()


def _is_dask(executor: Any) -> bool:
    return any(kind.__module__ == "distributed.client" for kind in type(executor).__mro__)


@cache
def _connect(scheduler: str, process: int) -> Any:
    from distributed import Client

    return Client(scheduler, set_as_default=False)
