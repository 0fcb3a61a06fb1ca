"""Differential equations as forward models, solved with SIMD across particles.

`tracing` reads the user's functions as `expression` graphs. `kernel` wraps one of the `steppers`
and a `control` around them, `codegen` writes that as LLVM IR, and `jit` compiles it. `solver`
passes particles from kernel to kernel, and `ops` and `native` offer it to PyTensor.
"""

from pymc_falsify.simulators.ode.equations import ODE
from pymc_falsify.simulators.ode.events import Event
from pymc_falsify.simulators.ode.signals import Signal

__all__ = ["ODE", "Event", "Signal"]
