"""Samplers: optimisation, sequential Monte Carlo and importance sampling, or plain rejection."""

from pymc_falsify.inference.api import sample, sample_classes
from pymc_falsify.inference.best_fit import BestFit, best_fit
from pymc_falsify.inference.emulation.next_runs import next_runs
from pymc_falsify.inference.rejection import sample_rejection

__all__ = [
    "BestFit",
    "best_fit",
    "next_runs",
    "sample",
    "sample_classes",
    "sample_rejection",
]
