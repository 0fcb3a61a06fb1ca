"""Ground motions."""

from pymc_falsify.io.ground_motion import read_ground_motion

__all__ = ["read_ground_motion"]
