"""A small cache keyed on the contents of arrays."""

from collections.abc import Callable, Hashable
from hashlib import sha256
from threading import RLock
from typing import Any

import numpy as np


def digest(*arrays: Any) -> str:
    """A fingerprint of the arrays' shapes and values."""
    fingerprint = sha256()
    for array in map(np.asarray, arrays):
        fingerprint.update(f"{array.shape}{array.dtype}".encode())
        fingerprint.update(array.tobytes())
    return fingerprint.hexdigest()


class Memo:
    """The last few results, shared between threads and left out of pickles."""

    def __init__(self, size: int = 16) -> None:
        self._size = size
        self._results: dict[Hashable, Any] = {}
        self._lock = RLock()

    def get[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            result = self._results.pop(key) if key in self._results else compute()
            self._results[key] = result
            if len(self._results) > self._size:
                del self._results[next(iter(self._results))]
            return result

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Memo, (self._size,)
