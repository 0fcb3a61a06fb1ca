"""Outside simulators and their executors."""

from pymc_falsify.simulators.external.simulator import External

__all__ = ["External"]
