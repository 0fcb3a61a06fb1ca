"""`Event`: a jump of the state, as users state it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_falsify.simulators.ode.signals import as_doubles, is_symbolic

#: The times are part of the compiled code.
MAX_EVENT_TIMES = 2000


class Event:
    """A jump of the state, at a crossing or at given times.

    Parameters
    ----------
    then : callable
        `then(t, y, p, u)` returns the whole state after the event.
    when : callable, optional
        The event happens where the scalar `when(t, y, p, u)` crosses zero.
    at : array_like or callable, optional
        Or it happens at these times, which may be a function of `p`. An output at an event's time
        is taken after it.
    direction : {0, -1, 1}
        Whether `when` counts in both directions, only falling, or only rising.

    Examples
    --------
    >>> bounce = Event(lambda t, y, p, u: (0, -p.e * y[1]), when=lambda t, y, p, u: y[0])
    >>> doses = Event(lambda t, y, p, u: y + p.dose, at=[0, 12, 24])
    """

    def __init__(
        self,
        then: Callable[..., Any],
        *,
        when: Callable[..., Any] | None = None,
        at: Any = None,
        direction: int = 0,
    ) -> None:
        if (when is None) == (at is None):
            raise TypeError("An Event needs either when= (a crossing) or at= (times), not both.")
        if not callable(then) or not (when is None or callable(when)):
            raise TypeError("then and when must be functions of (t, y, p, u).")
        if direction not in (-1, 0, 1) or (direction and when is None):
            raise ValueError(f"direction must be -1, 0 or 1, and needs when=. It is {direction!r}.")
        if is_symbolic(at):
            raise TypeError(
                "at must be numbers or a function of p. Make an unknown time a parameter, and "
                "write at=lambda p: p.name."
            )
        if at is not None and not callable(at):
            at = as_doubles(at, "at")
            if at.ndim > 1 or at.size > MAX_EVENT_TIMES or not np.isfinite(at).all():
                raise ValueError(
                    f"at must be a vector of up to {MAX_EVENT_TIMES:,} finite times. For more, "
                    "use a periodic when=, or a Signal."
                )
        self.then, self.when, self.at, self.direction = then, when, at, int(direction)
