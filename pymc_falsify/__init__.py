"""Model falsification inside PyMC: which models the data cannot reject, and what they predict."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pymc_falsify.errors.api import (
    autoregressive,
    combine_errors,
    of_measured,
    of_predicted,
    shared,
)
from pymc_falsify.graph.stochastic import batched
from pymc_falsify.results import (
    Evidence,
    ModelFalsified,
    NotConverged,
    evidence,
    evidence_path,
    run_history,
)
from pymc_falsify.rules import (
    NMSE,
    ErrorBH,
    ErrorSidak,
    Falsifier,
    Likelihood,
    LikelihoodBH,
    LikelihoodSidak,
    Residuals,
    Unfalsified,
)
from pymc_falsify.threads import use_cores

if TYPE_CHECKING:
    from pymc_falsify.analysis import (
        check_residuals,
        compare,
        compare_path,
        compare_posteriors,
        exceedance,
        falsified_by,
        kernel_regression,
        plot_class_probabilities,
        plot_emulator,
        plot_fit,
        plot_placement,
        plot_progress,
        plot_residual_checks,
        plot_residuals,
        plot_survivors,
        predict,
        prediction_bounds,
        start_from,
        survivors,
    )
    from pymc_falsify.analysis.bands import bands
    from pymc_falsify.inference import (
        next_runs,
        sample,
        sample_classes,
        sample_rejection,
    )
    from pymc_falsify.inference.best_fit import BestFit, best_fit
    from pymc_falsify.inference.pymc_kernel import SMC
    from pymc_falsify.io import read_ground_motion
    from pymc_falsify.simulators.emulator import Emulator
    from pymc_falsify.simulators.external import External
    from pymc_falsify.simulators.features import peak_frequencies, power_spectrum
    from pymc_falsify.simulators.ode import ODE, Event, Signal
    from pymc_falsify.simulators.structures import frequency_response, modes, natural_frequencies
    from pymc_falsify.tables import falsify, faulty_sensors, leave_one_out, place_sensors

#: The modules that load on first use, those that most programs need first.
_DEFERRED = [
    "simulators.ode",
    "inference",
    "simulators.external",
    "simulators.emulator",
    "tables",
    "analysis",
    "io",
    "simulators.features",
    "simulators.structures",
]

__all__ = [
    "NMSE",
    "ODE",
    "SMC",
    "BestFit",
    "Emulator",
    "ErrorBH",
    "ErrorSidak",
    "Event",
    "Evidence",
    "External",
    "Falsifier",
    "Likelihood",
    "LikelihoodBH",
    "LikelihoodSidak",
    "ModelFalsified",
    "NotConverged",
    "Residuals",
    "Signal",
    "Unfalsified",
    "autoregressive",
    "bands",
    "batched",
    "best_fit",
    "check_residuals",
    "combine_errors",
    "compare",
    "compare_path",
    "compare_posteriors",
    "evidence",
    "evidence_path",
    "exceedance",
    "falsified_by",
    "falsify",
    "faulty_sensors",
    "frequency_response",
    "kernel_regression",
    "leave_one_out",
    "modes",
    "natural_frequencies",
    "next_runs",
    "of_measured",
    "of_predicted",
    "peak_frequencies",
    "place_sensors",
    "plot_class_probabilities",
    "plot_emulator",
    "plot_fit",
    "plot_placement",
    "plot_progress",
    "plot_residual_checks",
    "plot_residuals",
    "plot_survivors",
    "power_spectrum",
    "predict",
    "prediction_bounds",
    "read_ground_motion",
    "run_history",
    "sample",
    "sample_classes",
    "sample_rejection",
    "shared",
    "start_from",
    "survivors",
    "use_cores",
]


def __getattr__(name: str) -> Any:
    if name == "SMC":
        return _pymc_kernel()
    for path in _DEFERRED if name in __all__ else ():
        if hasattr(module := import_module(f"{__name__}.{path}"), name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _pymc_kernel() -> type:
    """Loaded apart, so that a change in PyMC's SMC kernels can break nothing else."""
    try:
        from pymc_falsify.inference.pymc_kernel import SMC
    except ImportError as error:
        raise ImportError(
            "pf.SMC does not fit this version of PyMC. Use pf.sample, which is the same sampler."
        ) from error
    return SMC


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
