"""Outside simulators and their executors."""

from pymc_falsify.external.simulator import External

__all__ = ["External"]
