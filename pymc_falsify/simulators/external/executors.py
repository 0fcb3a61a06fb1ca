"""Spread runs over an executor, try failed ones again, and outlive lost workers."""

import math
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from operator import call
from queue import Empty, SimpleQueue
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

from pymc_falsify.simulators.external.shipping import shipped

type Task = Callable[[], Any]
type Outcome = tuple[Any, Any, BaseException | None]  # a key, and its result or its error

#: How often to ask whether a silent cluster is still there, in seconds.
POLL_SECONDS = 0.5
#: So that a model which is pickled and loaded in the same process finds its executor again.
_executors: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()


class ExecutorFailed(RuntimeError):
    """The executor can run nothing more, which says nothing about any run."""

    def __str__(self) -> str:
        return (
            f"The executor is closed or broken, and takes no more runs ({self.args[0]}). The "
            "finished runs are kept. Set the External's `executor` to a working one, and call "
            "again."
        )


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
        self._scheduler = None
        if executor is not None:
            _executors[self._home] = executor
            if _is_dask(executor) and executor.scheduler is not None:
                self._scheduler = executor.scheduler.address

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_executor": None}

    @property
    def executor(self) -> Any:
        """In a chain that PyMC started as a process, a pool is out of reach but a cluster not."""
        if self._home[0] == os.getpid():
            return _executors.get(self._home)
        return _connect(self._scheduler, os.getpid()) if self._scheduler else None

    def count(self) -> int:
        """How many tasks run at once. An executor of an unknown kind is taken to run one."""
        executor = self.executor
        client = getattr(executor, "_client", executor)  # from Dask's `get_executor`
        if client is not None and _is_dask(client):
            with suppress(Exception):  # A closed cluster is reported when a run is sent to it.
                return max(sum(client.nthreads().values()), 1)
        return getattr(executor, "_max_workers", None) or 1

    def portable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` as it is now, in a form that reaches the workers."""
        executor = self.executor
        if executor is None or isinstance(executor, ThreadPoolExecutor):
            return function
        try:
            return shipped(function, getattr(executor, "_initializer", None))
        except TypeError:
            if _is_dask(executor) or _pool_maker(executor):
                raise
            return function  # An executor of an unknown kind may not need to pickle it.

    def run[K: Hashable](
        self,
        keys: Sequence[K],
        task: Callable[[K], Task],
        finished: Callable[[K, Any], None],
        retries: int,
    ) -> dict[K, BaseException]:
        """Call `finished` with each task's result as it comes. Returns the last errors of the rest.

        On any error or Ctrl-C, the runs that have ended still reach `finished`, and those that
        have not started are cancelled.
        """
        executor = self.executor
        if executor is None:
            return _run_here(keys, task, finished, retries)
        batch = (_DaskBatch if _is_dask(executor) else _PoolBatch)(executor, task)
        failures: dict[K, BaseException] = {}
        attempts: Counter[K] = Counter()
        waiting = deque(keys)
        try:
            while waiting or batch.pending or batch.ended:
                if not batch.ended:
                    room = int(min(batch.room, len(waiting)))
                    batch.submit([waiting.popleft() for _ in range(room)])
                    batch.wait()
                key, result, error = batch.ended[0]
                if error is None:
                    finished(key, result)
                elif isinstance(error, KeyboardInterrupt):
                    raise error  # Ctrl-C reaches a pool's processes too.
                else:
                    attempts[key] += batch.is_to_blame(key, error)
                    if attempts[key] <= retries:
                        waiting.appendleft(key)
                    else:
                        failures[key] = error
                batch.ended.popleft()
            if failures:
                batch.require_running()
        except BaseException:
            for key, result in batch.salvage():
                with suppress(Exception):  # The error that is on its way says more.
                    finished(key, result)
            raise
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
        self._client: Any = executor if _is_dask(executor) else getattr(executor, "_client", None)
        self._done: SimpleQueue[Any] = SimpleQueue()
        self.pending: dict[Any, Any] = {}
        self.ended: deque[Outcome] = deque()

    @property
    def room(self) -> float:
        """A pool gets one run per worker, so that no finished run waits in a queue to be stored.

        A cluster gets them all, since it may grow to meet them.
        """
        return (getattr(self._executor, "_max_workers", None) or math.inf) - len(self.pending)

    def submit(self, keys: Sequence[Any]) -> None:
        self.require_running()
        tasks = [self._task(key) for key in keys]
        try:
            self._submit(keys, tasks)
        except Exception as error:
            raise ExecutorFailed(f"{type(error).__name__}: {error}") from error

    def wait(self) -> None:
        """Until at least one run has ended."""
        while True:
            with suppress(Empty):
                first = self._done.get(timeout=POLL_SECONDS)
                self._collect([first, *(self._done.get() for _ in range(self._done.qsize()))])
                return
            self.require_running()

    def salvage(self) -> list[tuple[Any, Any]]:
        """The results that have come and were not taken."""
        with suppress(Exception):
            self._collect([future for future in self.pending if future.done()])
        return [(key, result) for key, result, error in self.ended if error is None]

    def require_running(self) -> None:
        if _is_dask(self._client) and self._client.status != "running":
            raise ExecutorFailed(f"the Dask client is {self._client.status}")

    def is_to_blame(self, key: Any, error: BaseException) -> bool:
        return True

    @abstractmethod
    def close(self) -> None:
        """Cancel what is pending."""

    @abstractmethod
    def _submit(self, keys: Sequence[Any], tasks: Sequence[Task]) -> None: ...

    def _watch(self, future: Any, key: Any) -> None:
        self.pending[future] = key
        future.add_done_callback(self._done.put)

    def _collect(self, futures: Sequence[Any]) -> None:
        for future in futures:
            try:
                self.ended.append((self.pending[future], future.result(), None))
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                self.ended.append((self.pending[future], None, error))
            del self.pending[future]


class _DaskBatch(_Batch):
    """Submits and gathers in bulk, as each message to the scheduler costs milliseconds."""

    def _submit(self, keys: Sequence[Any], tasks: Sequence[Task]) -> None:
        futures = self._executor.map(call, tasks, pure=False, key="external") if tasks else []
        for future, key in zip(futures, keys, strict=True):
            self._watch(future, key)

    def _collect(self, futures: Sequence[Any]) -> None:
        self.require_running()
        good = [future for future in futures if future.status == "finished"]
        with suppress(Exception):  # If one was lost with its worker, each is asked for below.
            for future, result in zip(good, self._executor.gather(good), strict=True):
                self.ended.append((self.pending.pop(future), result, None))
        super()._collect([future for future in futures if future in self.pending])

    def close(self) -> None:
        if self.pending and self._executor.status == "running":
            with suppress(Exception):  # The cluster may be closing.
                self._executor.cancel(list(self.pending))


class _PoolBatch(_Batch):
    """On a `concurrent.futures` executor."""

    def __init__(self, executor: Any, task: Callable[[Any], Task]) -> None:
        super().__init__(executor, task)
        self._make_pool = _pool_maker(executor)
        self._alone: set[Any] = set()

    def _submit(self, keys: Sequence[Any], tasks: Sequence[Task]) -> None:
        for key, task in zip(keys, tasks, strict=True):
            # Dask's executor would answer a repeated task with the first attempt's outcome.
            options = {"key": f"external-{uuid4().hex}"} if _is_dask(self._client) else {}
            try:
                future = self._executor.submit(call, task, **options)
            except BrokenExecutor:
                if self._make_pool is None:
                    raise
                self._executor = _SeparateProcesses(self._make_pool, self._executor._max_workers)
                future = self._executor.submit(call, task)
            if isinstance(self._executor, _SeparateProcesses):
                self._alone.add(key)
            self._watch(future, key)

    def is_to_blame(self, key: Any, error: BaseException) -> bool:
        """One crash fails every run in a pool."""
        return not isinstance(error, BrokenExecutor) or key in self._alone or not self._is_broken()

    def _is_broken(self) -> bool:
        """Otherwise the function itself raised the error, from a pool of its own."""
        flags = getattr(self._executor, "_flags", None)
        broken = getattr(self._executor, "_broken", getattr(flags, "broken", False))
        return bool(broken) or isinstance(self._executor, _SeparateProcesses)

    def close(self) -> None:
        for future in self.pending:
            with suppress(Exception):  # The cluster may be closing.
                future.cancel()
        if isinstance(self._executor, _SeparateProcesses):
            self._executor.shutdown()


def _pool_maker(executor: Any) -> Callable[[], Any] | None:
    """What makes a pool of one process with this pool's settings, if it is a process pool."""
    if isinstance(executor, ProcessPoolExecutor):
        pool: Any = executor
        settings = pool._mp_context, pool._initializer, pool._initargs
        return partial(
            ProcessPoolExecutor, 1, *settings, max_tasks_per_child=pool._max_tasks_per_child
        )
    for name in ("loky", "joblib.externals.loky"):
        if (loky := sys.modules.get(name)) and isinstance(executor, loky.ProcessPoolExecutor):
            names = "context", "initializer", "initargs", "env"
            options = {name: getattr(executor, f"_{name}") for name in names}
            return partial(loky.ProcessPoolExecutor, 1, **options)
    return None


class _SeparateProcesses(Executor):
    """Stands in for a broken process pool, with workers that do not take each other down."""

    def __init__(self, make_pool: Callable[[], Any], max_workers: int) -> None:
        self._make_pool, self._max_workers = make_pool, max_workers
        self._threads = ThreadPoolExecutor(max_workers)
        self._pools: dict[int, Any] = {}
        self._starting = threading.Lock()

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._threads.submit(self._run, fn, *args)

    def _run(self, *call: Any) -> Any:
        thread = threading.get_ident()
        try:
            # A process forked while another starts would hold its pipe open, and hide its death.
            with self._starting:
                if thread not in self._pools:
                    self._pools[thread] = self._make_pool()
                future = self._pools[thread].submit(*call)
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
