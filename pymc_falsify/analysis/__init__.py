"""What to do with results: compare classes, predict, and draw pictures."""

from pymc_falsify.analysis.bands import bands
from pymc_falsify.analysis.comparison import compare, compare_path
from pymc_falsify.analysis.decisions import exceedance, prediction_bounds
from pymc_falsify.analysis.emulators import plot_emulator
from pymc_falsify.analysis.layouts import plot_placement
from pymc_falsify.analysis.plots import (
    plot_class_probabilities,
    plot_fit,
    plot_progress,
    plot_residuals,
    plot_survivors,
)
from pymc_falsify.analysis.posteriors import compare_posteriors, start_from
from pymc_falsify.analysis.prediction import predict
from pymc_falsify.analysis.regression import kernel_regression
from pymc_falsify.analysis.residuals import check_residuals, plot_residual_checks
from pymc_falsify.analysis.verdicts import falsified_by, survivors

__all__ = [
    "bands",
    "check_residuals",
    "compare",
    "compare_path",
    "compare_posteriors",
    "exceedance",
    "falsified_by",
    "kernel_regression",
    "plot_class_probabilities",
    "plot_emulator",
    "plot_fit",
    "plot_placement",
    "plot_progress",
    "plot_residual_checks",
    "plot_residuals",
    "plot_survivors",
    "predict",
    "prediction_bounds",
    "start_from",
    "survivors",
]
