"""Model falsification inside PyMC."""

from pymc_falsify.threads import use_cores

__all__ = ["use_cores"]
