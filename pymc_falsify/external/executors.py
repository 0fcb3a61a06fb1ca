"""Spread runs over an executor, try failed ones again, and outlive lost workers."""

import os
import pickle
import threading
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
        self._scheduler = executor.scheduler.address if _is_dask(executor) else None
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
        batch = _Batch(executor, task)
        failures: dict[K, BaseException] = {}
        attempts: Counter[K] = Counter()
        try:
            batch.check_portable(keys[0])
            for key in keys:
                batch.submit(key)
            while batch.pending:
                key, future, shared_pool = batch.next_done()
                try:
                    result = future.result()
                except (Exception, SystemExit) as error:
                    # One crash fails every run in a process pool, and only one is to blame.
                    attempts[key] += not (shared_pool and isinstance(error, BrokenExecutor))
                    if attempts[key] <= retries:
                        batch.submit(key)
                    else:
                        failures[key] = error
                else:
                    finished(key, result)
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


class _Batch:
    """The futures of one population."""

    def __init__(self, executor: Any, task: Callable[[Any], Task]) -> None:
        self._executor, self._task = executor, task
        self._done: SimpleQueue[Any] = SimpleQueue()
        self._by_value = False
        self.pending: dict[Any, tuple[Any, bool]] = {}

    def check_portable(self, key: Any) -> None:
        """A process pool pickles by name, which a lambda or a nested function does not have."""
        if isinstance(self._executor, ProcessPoolExecutor):
            try:
                pickle.dumps(self._task(key))
            except (pickle.PicklingError, AttributeError):
                self._by_value = True

    def submit(self, key: Any) -> None:
        task = _ByValue(self._task(key)) if self._by_value else self._task(key)
        shared_pool = isinstance(self._executor, ProcessPoolExecutor)
        if _is_dask(self._executor):
            future = self._executor.submit(task, pure=False)
        else:
            try:
                future = self._executor.submit(call, task)
            except BrokenExecutor:
                if not shared_pool:
                    raise
                self._executor = _SeparateProcesses(self._executor)
                return self.submit(key)
        self.pending[future] = key, shared_pool
        future.add_done_callback(self._done.put)

    def next_done(self) -> tuple[Any, Any, bool]:
        future = self._done.get()
        key, shared_pool = self.pending.pop(future)
        return key, future, shared_pool

    def close(self) -> None:
        if not _is_dask(self._executor):
            for future in self.pending:
                future.cancel()
        elif self.pending:
            self._executor.cancel(list(self.pending))
        if isinstance(self._executor, _SeparateProcesses):
            self._executor.shutdown()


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
