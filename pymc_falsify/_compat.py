"""The parts of PyMC and PyTensor that we use and that they do not promise to keep.

`tests/test_compat.py` checks what we assume of each, so a new version fails there by name. It
also checks the adapters that nothing else may load: `inference/pymc_kernel` subclasses PyMC's SMC
kernel, and `simulators/ode/jit` and `native` call llvmlite and numba's extension interface.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from inspect import currentframe, unwrap
from traceback import walk_stack
from types import FrameType
from typing import Any

import pymc as pm
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import _support_point
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.simulator import SimulatorRV
from pymc.logprob.abstract import MeasurableOp, _logprob
from pymc.logprob.utils import local_check_parameter_to_ninf_switch, replace_rvs_by_values
from pymc.pytensorf import collect_default_updates, find_rng_nodes, reseed_rngs, resolve_shapes
from pymc.step_methods.hmc.quadpotential import QuadPotentialFull
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.tensor import _as_tensor_variable
from pytensor.tensor.subtensor import unflatten_index_variables

__all__ = [
    "FlatRV",
    "HalfFlatRV",
    "MeasurableOp",
    "MixtureRV",
    "QuadPotentialFull",
    "SimulatorRV",
    "call_python_from_numba",
    "check_parameters",
    "collect_default_updates",
    "distribution_mean",
    "find_rng_nodes",
    "inline_ofg_node",
    "local_check_parameter_to_ninf_switch",
    "log_likelihood_request",
    "outermost_pymc_frame",
    "register_logprob",
    "register_support_point",
    "register_vectorize",
    "replace_rvs_by_values",
    "reseed_rngs",
    "resolve_shapes",
    "set_print_name",
    "simulator_functions",
    "smc_chain_generators",
    "unflatten_index_variables",
    "wrap_tensor_conversion",
]

register_logprob = _logprob.register
register_support_point = _support_point.register
register_vectorize = _vectorize_node.register


def __getattr__(name: str) -> Any:
    """PyTensor's helpers for numba, on first use, since numba is slow to import."""
    if name not in ("numba_njit", "register_funcify_and_cache_key"):
        raise AttributeError(name)
    from pytensor.link.numba.dispatch import basic

    return getattr(basic, name)


def distribution_mean(variable: Any) -> Any:
    """The mean of a random variable, as a graph of its parameters."""
    from pymc.distributions.moments.means import mean

    return mean(variable)


def wrap_tensor_conversion(kind: type, wrapper: Callable[[Any], Any]) -> None:
    """Replace the function by which PyTensor makes a tensor of a `kind` with `wrapper` of it."""
    _as_tensor_variable.register(kind, wrapper(_as_tensor_variable.dispatch(kind)))


def simulator_functions(op: Op) -> tuple[Any, Any]:
    """The distance and the summary statistic of a `pm.Simulator`."""
    return op._distance, op._sum_stat


def set_print_name(op: Op, name: str) -> None:
    """Name a distribution in PyMC's text and LaTeX descriptions of a model."""
    op._print_name = name, rf"\operatorname{{{name}}}"


def log_likelihood_request() -> tuple[pm.Model, Sequence[str] | None] | None:
    """The model and `var_names` of a user's own call of `pm.compute_log_likelihood`, if in one."""
    for frame, _ in walk_stack(None):
        if frame.f_code is pm.compute_log_likelihood.__code__ and frame.f_back is not None:
            if frame.f_back.f_globals.get("__name__", "").startswith("pymc."):
                return None
            return pm.modelcontext(frame.f_locals["model"]), frame.f_locals["var_names"]
    return None


def outermost_pymc_frame() -> FrameType | None:
    """The call of PyMC's that led here, if any. Its frame lasts as long as that call."""
    found, frame = None, currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith("pymc."):
            found = frame
        frame = frame.f_back
    return found


def smc_chain_generators() -> list[Any]:
    """The random generator of each chain of the `pm.sample_smc` that is making its kernel."""
    for frame, _ in walk_stack(currentframe()):
        if frame.f_code is unwrap(pm.sample_smc).__code__ and "rngs" in frame.f_locals:
            return frame.f_locals["rngs"]
    raise RuntimeError(
        "pf.SMC works only as pm.sample_smc(kernel=pf.SMC), and perhaps not with this version of "
        "PyMC. Use pf.sample, which is the same sampler."
    )


@cache
def call_python_from_numba(op_type: type[Op]) -> None:
    """Let compiled graphs run such an Op's `perform`. Call it late: numba is slow to import."""
    from pytensor.link.numba.dispatch.basic import generate_fallback_impl, numba_funcify

    @numba_funcify.register(op_type)
    def call_python(op: Op, node: Apply, **kwargs: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # Calling Python is the purpose.
            return generate_fallback_impl(op, node)
