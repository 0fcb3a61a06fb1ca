"""Error laws, rules, kernels, and the PyMC terms."""

from pymc_falsify.falsifiers.combined import combine_errors, of_measured, of_predicted
from pymc_falsify.falsifiers.falsifier import Falsifier
from pymc_falsify.falsifiers.features import natural_frequencies, peak_frequencies, power_spectrum
from pymc_falsify.falsifiers.likelihood import Likelihood
from pymc_falsify.falsifiers.residuals import Residuals
from pymc_falsify.falsifiers.rules import (
    NMSE,
    ErrorBH,
    ErrorSidak,
    LikelihoodBH,
    LikelihoodSidak,
)
from pymc_falsify.falsifiers.variable import Unfalsified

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
    "combine_errors",
    "natural_frequencies",
    "of_measured",
    "of_predicted",
    "peak_frequencies",
    "power_spectrum",
]
