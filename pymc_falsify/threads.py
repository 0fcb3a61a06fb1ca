"""One pool of threads for the whole package.

Compiled kernels and NumPy release the GIL, so plain threads fill the cores. Unlike numba's own
threading layers they survive the `fork` with which PyMC starts its chains.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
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


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="pymc-falsify")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def thread_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item, in order. Calls nested inside it run on one thread."""
    threads = min(available_cores(), len(items))
    if threads <= 1:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    tickets = count()
    stopped = False

    def work() -> None:
        nonlocal stopped
        try:
            with use_cores(1):
                while not stopped and (index := next(tickets)) < len(items):
                    results[index] = function(items[index])
        finally:
            # After an error or Ctrl-C, the other threads finish their item and take no more.
            stopped = True

    helpers = [_pool().submit(work) for _ in range(threads - 1)]
    try:
        work()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
    return [results[index] for index in range(len(items))]
