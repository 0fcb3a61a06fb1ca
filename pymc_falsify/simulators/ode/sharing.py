"""Share a ladder's work among threads, though nobody knows beforehand which particles are hard.

Each rung has one queue for all threads, so its blocks are as full as on one thread. No thread waits
for a rung to end: it goes on with what has reached the next one.
"""

import math
import threading
from collections.abc import Callable

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.threads import repeat_on_threads


class _Queue:
    """The items that wait for one rung, which are handed out hardest first."""

    def __init__(self) -> None:
        self.waiting = self.arrived = 0
        self._parts: list[tuple[Array, Array]] = []
        self._is_sorted = True

    def put(self, items: Array, efforts: Array, is_sorted: bool = False) -> None:
        self._parts.append((items, efforts))
        self._is_sorted = is_sorted
        self.waiting += len(items)
        self.arrived += len(items)

    def take(self, count: int) -> Array:
        items, efforts = self._parts[0]
        if not self._is_sorted:
            items, efforts = map(np.concatenate, zip(*self._parts, strict=True))
            order = (-efforts).argsort()
            items, efforts, self._is_sorted = items[order], efforts[order], True
        self._parts = [(items[count:], efforts[count:])]
        self.waiting = max(0, self.waiting - count)
        return items[:count]


def share(
    items: Array,
    attempt: Callable[[Array, int], tuple[Array, Array]],
    rungs: int,
    threads: int,
    pieces: int,
    block: int,
) -> None:
    """Pass `items` down the rungs, each of which takes them in that many pieces of whole blocks.

    `attempt(piece, rung)` returns the items that it leaves, and an estimate of their effort.
    """
    lock, queues = threading.Lock(), [_Queue() for _ in range(rungs)]
    queues[0].put(items, items, is_sorted=True)

    def task() -> bool:
        with lock:
            rung = next((index for index, queue in enumerate(queues) if queue.waiting), None)
            if rung is None:
                return False
            piece = queues[rung].take(block * math.ceil(queues[rung].arrived / pieces / block))
        left, efforts = attempt(piece, rung)
        if len(left) and rung + 1 < rungs:
            with lock:
                queues[rung + 1].put(left, efforts)
        return True

    repeat_on_threads(task, threads)
