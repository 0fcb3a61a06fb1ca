"""Emulators in the place of costly simulators, in the graphs that are prepared meanwhile."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from pymc_falsify.graph.contracts import ForwardOp

_current: ContextVar[Mapping[ForwardOp, ForwardOp] | None] = ContextVar("stand-ins", default=None)


@contextmanager
def standing_in(stand_ins: Mapping[ForwardOp, ForwardOp]) -> Iterator[None]:
    """Each value has the inputs and outputs of its key, and is evaluated instead of it."""
    token = _current.set({**(_current.get() or {}), **stand_ins})
    try:
        yield
    finally:
        _current.reset(token)


def stand_in(op: ForwardOp) -> ForwardOp:
    """What to evaluate for `op`, which is usually itself."""
    return (_current.get() or {}).get(op, op)
