"""A text that changes when a function's code, or a plain value that it reads, does."""

import dis
import inspect
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import partial
from hashlib import sha256
from numbers import Number
from pathlib import PurePath
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

_MUTATORS = {"append", "extend", "add", "update", "setdefault", "pop"}


def fingerprint(function: Any) -> str:
    """The same in every process. Files, other modules and most objects are beyond its sight."""
    named = getattr(function, "func", function)
    text = "\n".join(_describe(function, {}))
    name = getattr(named, "__qualname__", type(named).__qualname__)
    return f"{name} {sha256(text.encode()).hexdigest()[:16]}"


def _describe(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    if isinstance(value, Number | str | bytes | PurePath | None):
        yield repr(value)
    elif hasattr(value, "__array__") and not isinstance(value, type) and hasattr(value, "shape"):
        if not isinstance(value, Variable) and (array := np.asarray(value)).dtype != object:
            yield f"{array.dtype}{array.shape}{sha256(array.tobytes()).hexdigest()}"
    elif isinstance(value, tuple):
        for item in value:
            yield from _describe(item, seen)
    elif isinstance(value, frozenset | set):
        yield repr(sorted(map(repr, value)))
    elif isinstance(value, CodeType):
        yield from _describe((value.co_code, value.co_names, value.co_consts), seen)
    elif isinstance(value, partial):
        yield from _describe((value.func, value.args, *sorted(value.keywords.items())), seen)
    elif id(value) not in seen:
        seen[id(value)] = value
        if callable(value):
            yield from _describe(_contents(value), seen)
        elif isinstance(value, list):
            yield from _describe(tuple(value), seen)
        elif isinstance(value, dict):
            yield from _describe(tuple(value.items()), seen)
        elif is_dataclass(value) or isinstance(value, SimpleNamespace):
            yield from _describe(getattr(value, "__dict__", None), seen)


def _contents(function: Any) -> tuple[Any, ...]:
    """What a callable is made of. What it writes to, such as a count of calls, is left out."""
    owner = function.__self__ if inspect.ismethod(function) else None
    if owner is not None:
        function = function.__func__
    elif not inspect.isfunction(function):
        owner, function = function, type(function).__call__
    if not inspect.isfunction(function):
        return (getattr(owner, "__name__", None),)
    read = {
        name: value
        for name in _names(function.__code__) & function.__globals__.keys()
        if not callable(value := function.__globals__[name])
        or getattr(value, "__module__", None) == function.__module__
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            read[name] = cell.cell_contents
        except ValueError:
            continue  # not assigned yet
    read |= getattr(owner, "__dict__", {}) | (function.__kwdefaults__ or {})
    values = [(name, read[name]) for name in sorted(read.keys() - _written(function.__code__))]
    return function.__code__, function.__defaults__, *values


def _names(code: CodeType) -> set[str]:
    nested = (_names(value) for value in code.co_consts if isinstance(value, CodeType))
    return set(code.co_names).union(*nested)


def _written(code: CodeType) -> set[str]:
    """The names that `code` rebinds, sets an item of, or adds to."""
    steps = list(dis.get_instructions(code))
    names = set()
    for step, second, third in zip(steps, steps[1:], [*steps[2:], steps[-1]], strict=False):
        rebinds = step.opname in ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")
        adds = second.opname == "LOAD_ATTR" and second.argval in _MUTATORS
        # As in calls[0] = 1, and calls[0] += 1.
        sets_item = third.opname == "STORE_SUBSCR" or (third.opname, third.arg) == ("COPY", 2)
        if isinstance(step.argval, str) and (rebinds or adds or sets_item):
            names.add(step.argval)
    return names
