"""A text that changes when a function's code, or a plain value that it reads, does."""

import dis
import inspect
from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from numbers import Number
from pathlib import PurePath
from types import CodeType
from typing import Any

import numpy as np


def fingerprint(function: Any) -> str:
    """The same in every process. Files, lists, dicts and other modules are beyond its sight."""
    named = getattr(function, "func", function)
    text = "\n".join(_describe(function, set()))
    name = getattr(named, "__qualname__", type(named).__qualname__)
    return f"{name} {sha256(text.encode()).hexdigest()[:16]}"


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, Number | str | bytes | PurePath | None):
        yield repr(value)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield f"{value.dtype}{value.shape}{sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, tuple):
        for item in value:
            yield from _describe(item, seen)
    elif isinstance(value, frozenset):
        yield repr(sorted(map(repr, value)))
    elif isinstance(value, CodeType):
        yield from _describe((value.co_code, value.co_names, value.co_consts), seen)
    elif isinstance(value, partial):
        yield from _describe((value.func, value.args, *sorted(value.keywords.items())), seen)
    elif callable(value) and id(value) not in seen:
        seen.add(id(value))
        yield from _describe(_contents(value), seen)


def _contents(function: Any) -> tuple[Any, ...]:
    """What a callable is made of. What it assigns to, such as a count of calls, is left out."""
    owner = function.__self__ if inspect.ismethod(function) else None
    if owner is not None:
        function = function.__func__
    elif not inspect.isfunction(function):
        owner, function = function, type(function).__call__
    if not inspect.isfunction(function):
        return (getattr(owner, "__name__", None),)
    assigned = {
        step.argval
        for step in dis.get_instructions(function)
        if step.opname in ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")
    }
    # A global string is usually a scratch folder, which may differ from one launch to the next.
    read = {
        name: value
        for name in _names(function.__code__)
        if not isinstance(value := function.__globals__.get(name), str | PurePath | None)
        and (not callable(value) or getattr(value, "__module__", None) == function.__module__)
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            read[name] = cell.cell_contents
        except ValueError:
            continue  # not assigned yet
    read |= getattr(owner, "__dict__", {}) | (function.__kwdefaults__ or {})
    values = [(name, read[name]) for name in sorted(read) if name not in assigned]
    return function.__code__, function.__defaults__, *values


def _names(code: CodeType) -> set[str]:
    nested = (_names(value) for value in code.co_consts if isinstance(value, CodeType))
    return set(code.co_names).union(*nested)
