"""Samplers: annealing with an importance stage, plain rejection, and tables of finished runs."""

from pymc_falsify.sampling.api import sample, sample_classes
from pymc_falsify.sampling.kernel import SMC
from pymc_falsify.sampling.rejection import sample_rejection
from pymc_falsify.sampling.simulators import batched
from pymc_falsify.sampling.table import falsify

__all__ = ["SMC", "batched", "falsify", "sample", "sample_classes", "sample_rejection"]
