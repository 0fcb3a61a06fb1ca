"""Finished tables of runs: falsifying them, and choosing and diagnosing their sensors."""

from pymc_falsify.tables.faults import faulty_sensors
from pymc_falsify.tables.placement import place_sensors
from pymc_falsify.tables.sensors import leave_one_out
from pymc_falsify.tables.table import falsify

__all__ = ["falsify", "faulty_sensors", "leave_one_out", "place_sensors"]
