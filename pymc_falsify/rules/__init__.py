"""Rules, their kernels, and the PyMC terms."""

from pymc_falsify.rules.base import Falsifier
from pymc_falsify.rules.falsifiers import (
    NMSE,
    ErrorBH,
    ErrorSidak,
    LikelihoodBH,
    LikelihoodSidak,
)
from pymc_falsify.rules.likelihood import Likelihood
from pymc_falsify.rules.residuals import Residuals
from pymc_falsify.rules.variable import Unfalsified

__all__ = [
    "NMSE",
    "ErrorBH",
    "ErrorSidak",
    "Falsifier",
    "Likelihood",
    "LikelihoodBH",
    "LikelihoodSidak",
    "Residuals",
    "Unfalsified",
]
