"""What a kernel is written for, and the numbers that it reads."""

from dataclasses import dataclass

from pymc_falsify.simulators.ode.system import System

#: The head of the `settings` array. An absolute tolerance per state follows, and then, for an
#: uneven input, the time of each sample and infinity.
SETTINGS = ("start", "dt", "rtol", "max_steps", "keep_peak")

#: Rounding swamps the error estimate below this.
TIGHTEST_RTOL = 1e-14


@dataclass(frozen=True)
class Problem:
    """All that a kernel's code depends on. The rest is data."""

    system: System
    #: Of the input's polynomial pieces.
    degree: int
    #: If so, each particle is queued once per parameter, and that lane also carries the
    #: derivatives along that parameter.
    sensitivities: bool = False
    #: Whether the input's samples have times of their own.
    uneven: bool = False
