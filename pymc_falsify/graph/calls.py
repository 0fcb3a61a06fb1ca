"""One call by the user, which is how long a simulator is taken to stay the same.

Between calls anything may have been edited. So a costly simulator checks its stored runs the first
time that a call needs them, and trusts them for the rest of that call.
"""

import json
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from pymc_falsify._compat import outermost_pymc_frame


@dataclass(eq=False)
class Call:
    """`subject` names the posterior that the call is after, and is empty if there is none."""

    subject: str = ""
    #: What to close when the call ends.
    cleanup: ExitStack = field(default_factory=ExitStack)
    #: For each costly simulator, runs that it will be asked for again but for rounding.
    expected: dict[Hashable, Any] = field(default_factory=dict)


_current: ContextVar[Call | None] = ContextVar("call", default=None)
#: Kept among a frame's locals, a call ends with that frame however it exits.
_PROLONGED = "pymc_falsify_call"


@contextmanager
def one_call(subject: Any = None) -> Iterator[Call]:
    """Share one check of the stored runs among everything inside. An outer call prevails.

    A sampler passes its `Target.identity`, so that the check is made where that model's posterior
    was last seen. Outside any call, each batch of runs is checked on its own.
    """
    if (outer := _current.get()) is not None:
        yield outer
        return
    call = Call("" if subject is None else json.dumps(subject, sort_keys=True))
    token = _current.set(call)
    try:
        with call.cleanup:
            yield call
    finally:
        _current.reset(token)


def current_call() -> Call | FrameType:
    """An object that stays the same for as long as the user's call lasts.

    PyMC's own samplers cannot announce themselves, so the outermost of PyMC's functions on the
    stack stands for their call.
    """
    if (call := _current.get()) is not None:
        return call
    frame = outermost_pymc_frame()
    return Call() if frame is None else frame.f_locals.get(_PROLONGED, frame)


def prolong_call() -> None:
    """Let the present `one_call` go on until the function of PyMC that led to it returns."""
    if (frame := outermost_pymc_frame()) is not None:
        frame.f_locals[_PROLONGED] = _current.get()
