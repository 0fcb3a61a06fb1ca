"""Finished tables of runs: falsifying them, and what their sensors say."""

from pymc_falsify.tables.sensors import falsified_by, leave_one_out, prediction_bounds, survivors
from pymc_falsify.tables.table import falsify

__all__ = ["falsified_by", "falsify", "leave_one_out", "prediction_bounds", "survivors"]
