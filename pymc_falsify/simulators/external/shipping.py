"""Send a function to another process as it is now.

Pickle sends a function by name, and a worker then runs whatever it imported or inherited under
that name. So the user's own code, which is everything outside installed packages, travels by value
here, with the globals that it reads. The code that a worker runs to load it travels by value too,
so that a worker need not import this package.
"""

from __future__ import annotations  # A worker gets none of the names that annotations use.

import hashlib
import importlib
import io
import pickle
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import cloudpickle

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_registering = threading.Lock()


def shipped(
    function: Callable[..., Any], initializer: Any = None, load_at_once: bool = False
) -> Callable[..., Any]:
    """A stand-in for `function` that any pickler can send. `initializer` is the pool's.

    It is loaded when it is called, since an error in unpickling would break a pool, unless it is
    to `load_at_once`, which keeps its imports out of a time limit.
    """
    modules, named = _users_modules(), getattr(function, "func", function)
    is_nested = "<" in getattr(named, "__qualname__", "")
    home = None if is_nested else getattr(named, "__module__", None)
    initializer = getattr(initializer, "func", initializer)
    content: tuple[Any, ...] = function, None, None
    if isinstance(initializer, types.FunctionType):
        # A module that travels by value has another namespace than its functions do.
        name = initializer.__module__
        content = function, initializer, None if name == "__main__" else sys.modules.get(name)
    with _by_value(modules):
        try:
            payload = _pickled(content, {})
        except Exception:
            try:
                payload = _pickled(content, _unpicklable_globals(modules))
            except Exception as error:
                raise TypeError(
                    f"{function!r} cannot be sent to another process: {error}. Create that "
                    "object inside the function, or use a ThreadPoolExecutor with no timeout."
                ) from error
    with _by_value([sys.modules[__name__]]):
        parcel = hashlib.sha256(payload).digest(), payload, home
        sent = _Reduced(_function, *parcel) if load_at_once else partial(_call, *parcel)
        return _Reduced(pickle.loads, cloudpickle.dumps(sent))


class _Reduced:
    """Unpickles as the callable that `make(*arguments)` returns."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._make, self._arguments = make, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make, self._arguments

    def __call__(self, /, **params: Any) -> Any:
        return self._make(*self._arguments)(**params)


def _call(key: bytes, payload: bytes, home: str | None, /, **params: Any) -> Any:
    return _function(key, payload, home)(**params)


def _function(key: bytes, payload: bytes, home: str | None) -> Callable[..., Any]:
    """In the worker. It keeps the last few functions, and so whatever they keep between runs."""
    name = "_pymc_falsify_functions"
    loaded = vars(sys.modules.setdefault(name, types.ModuleType(name))).setdefault("loaded", {})
    if (function := loaded.get(key)) is None:
        with suppress(Exception):  # Importing may set a solver up, but the file need not be here.
            importlib.import_module(home or "")
        function = loaded[key] = _load(payload)
        for old in list(loaded)[:-8]:
            loaded.pop(old, None)
    return function


def _load(payload: bytes) -> Callable[..., Any]:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: tuple[str, str]) -> Any:
            return getattr(importlib.import_module(place[0]), place[1])

    function, initializer, its_module = Unpickler(io.BytesIO(payload)).load()
    if initializer is None or (module := sys.modules.get(initializer.__module__)) is None:
        return function
    # What the pool's initializer set up belongs to this worker. In a spawned one, the functions of
    # the main script have other globals than its module.
    own = getattr(getattr(module, initializer.__name__, None), "__globals__", vars(module))
    for sent in (initializer.__globals__, vars(its_module) if its_module else {}):
        for name, value in list(own.items()):
            is_set_up = name in initializer.__code__.co_names
            if sent.get(name) is None or (is_set_up and not callable(sent[name])):
                sent[name] = value
    return function


def _pickled(content: Any, by_name: dict[int, tuple[str, str]]) -> bytes:
    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> tuple[str, str] | None:
            return by_name.get(id(value))

    file = io.BytesIO()
    (Pickler if by_name else cloudpickle.Pickler)(file).dump(content)
    return file.getvalue()


def _unpicklable_globals(modules: list[types.ModuleType]) -> dict[int, tuple[str, str]]:
    """Locks, open files and the like, for which a worker must use its own."""
    found = {}
    for module in modules:
        for name, value in list(vars(module).items()):
            if not isinstance(value, types.FunctionType | types.ModuleType | type):
                try:
                    cloudpickle.dumps(value)
                except Exception:
                    found[id(value)] = module.__name__, name
    return found


def _users_modules() -> list[types.ModuleType]:
    found = [sys.modules["__main__"]]
    for name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and vars(module).get("__name__") == name:
            file = str(vars(module).get("__file__"))
            ours = name.partition(".")[0] == "pymc_falsify"
            if file.endswith(".py") and not file.startswith(_INSTALLED) and not ours:
                found.append(module)
    return found


@contextmanager
def _by_value(modules: list[types.ModuleType]) -> Iterator[None]:
    with _registering:
        registered = cloudpickle.list_registry_pickle_by_value()
        added = {module for module in modules if module.__name__ not in registered}
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)
