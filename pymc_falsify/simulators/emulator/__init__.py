"""Gaussian processes fitted to a simulator's finished runs, as forward models."""

from pymc_falsify.simulators.emulator.emulator import Emulator

__all__ = ["Emulator"]
