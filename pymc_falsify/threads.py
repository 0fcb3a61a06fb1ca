"""One pool of threads for the whole package.

Compiled kernels and NumPy release the GIL, so plain threads fill the cores. Unlike numba's own
threading layers they survive the `fork` with which PyMC starts its chains.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from itertools import count

_limit: ContextVar[int | None] = ContextVar("cores", default=None)


def available_cores() -> int:
    """How many threads the calling code may use."""
    if (limit := _limit.get()) is not None:
        return limit
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def use_cores(cores: int | None) -> Iterator[None]:
    """Limit the threads that pymc-falsify uses inside a `with` block. Results do not change."""
    if cores is not None and cores < 1:
        raise ValueError(f"cores must be at least 1, not {cores}.")
    token = _limit.set(cores or _limit.get())
    try:
        yield
    finally:
        _limit.reset(token)


class _Pool:
    """Helper threads, which are kept off their caller's core where the system allows it.

    Linux often wakes a thread on its waker's core, above all in a virtual machine, and moves it
    only milliseconds later. That is as long as a whole batch of solves.
    """

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._placed: tuple[int, set[int]] = 0, set()
        self._current_core = None
        if hasattr(os, "sched_setaffinity"):
            self._current_core = getattr(ctypes.PyDLL(None), "sched_getcpu", None)
        self._executor = ThreadPoolExecutor(
            os.cpu_count(), "pymc-falsify", lambda: self._ids.append(threading.get_native_id())
        )

    def start(self, work: Callable[[], None], helpers: int) -> list[Future[None]]:
        if self._current_core is not None:
            allowed = os.sched_getaffinity(0)
            others = allowed - {self._current_core()} or allowed
            if self._placed != (placed := (len(self._ids), others)):
                self._placed = placed
                with suppress(OSError):  # A sandbox may forbid it.
                    for thread in self._ids:
                        os.sched_setaffinity(thread, others)
        return [self._executor.submit(work) for _ in range(helpers)]


_pool = cache(_Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def repeat_on_threads(task: Callable[[], bool], threads: int) -> None:
    """Each of that many threads calls `task` until it returns False. Nested calls get one thread.

    The caller is one of them, and does not wait for a helper that has yet to start.
    """
    failed = False

    def work() -> None:
        nonlocal failed
        token = _limit.set(1)
        try:
            while not failed and task():
                pass
        except BaseException:
            # After an error or Ctrl-C, the other threads finish their task and take no more.
            failed = True
            raise
        finally:
            _limit.reset(token)

    helpers = _pool().start(work, threads - 1)
    try:
        work()
    finally:
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in errors:
        if error is not None:
            raise error


def thread_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item, in order. Calls nested inside it run on one thread."""
    threads = min(available_cores(), len(items))
    if threads <= 1:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    tickets = count()

    def task() -> bool:
        if (index := next(tickets)) < len(items):
            results[index] = function(items[index])
        return index < len(items)

    repeat_on_threads(task, threads)
    return [results[index] for index in range(len(items))]
