"""Expressions of a model's variables over many draws, and the labelled arrays that hold them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.logprob.basic import conditional_logp
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant, Variable, clone_get_equiv
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, applys_between, graph_inputs
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.variable import TensorVariable

from pymc_falsify._compat import MeasurableOp, SimulatorRV, replace_rvs_by_values
from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.graph.contracts import Array, ForwardOp, Status, Term, TermMarker, TermVariable
from pymc_falsify.graph.stand_ins import stand_in
from pymc_falsify.weights import first_appearances


def evaluate_draws(
    expressions: Sequence[TensorVariable],
    values: Mapping[str, Array],
    model: pm.Model | None = None,
    accuracy: float = 1.0,
) -> list[Array]:
    """Each expression for each draw. `values` has an array per free variable, a row per draw.

    An observed variable of `model` stands for its data. Solvers run at `accuracy`.
    """
    observed, free = (model.observed_RVs, model.free_RVs) if model else ([], [])
    blockers = [v for v in ancestors(expressions) if v in free or _is_parameter(v)]
    used = set(ancestors(expressions, blockers=[*blockers, *observed]))
    variables = [v for v in blockers if v in used and v not in observed]
    if missing := [v.name for v in variables if v.name not in values]:
        raise ValueError(
            f"The result has no draws of {missing}. Use the model that it was sampled from."
        )
    inputs = {variable: variable.type(variable.name) for variable in variables}
    data = {rv: rv.type.filter_variable(model.rvs_to_values[rv]) for rv in observed}  # type: ignore[union-attr]
    replaced = graph_replace(list(expressions), inputs | data, strict=False)
    copies = clone_get_equiv(
        list(graph_inputs(replaced)), replaced, copy_inputs=False, copy_orphans=False
    )
    outputs = [copies[expression] for expression in replaced]
    forward = []
    for node in list(applys_between([], outputs)):
        if isinstance(node.op, ForwardOp):
            forward.append(node)
            node.op = stand_in(node.op)
            node.inputs[0] = node.inputs[0] * np.float64(accuracy)
        elif isinstance(node.op, SimulatorRV):
            raise ValueError(
                "A stochastic pm.Simulator has no one prediction for a draw. "
                "Use pm.sample_posterior_predictive."
            )
    statuses = [node.outputs[1] for node in forward]
    function = BatchFunction([pt.dscalar(), *inputs.values()], outputs + statuses)
    given = [np.zeros(len(next(iter(values.values())))), *(values[v.name] for v in variables)]
    cheap = {node.op.costly for node in forward} == {False}
    if len(given[0]) > 1 and cheap and not has_random_node(outputs):
        # A resampled posterior holds many copies, which need only one simulation.
        first, places = first_appearances(np.column_stack([a.reshape(len(a), -1) for a in given]))
        arrays = [array[places] for array in function(*(array[first] for array in given))]
    else:
        arrays = function(*given)
    for node, status in zip(forward, arrays[len(outputs) :], strict=True):
        if n_unfinished := np.count_nonzero(status == Status.UNFINISHED):
            raise RuntimeError(
                f"{n_unfinished} of {status.size} simulations could not be finished. "
                f"{node.op.explain_unfinished()}"
            )
    return arrays[: len(outputs)]


def has_random_node(graphs: Sequence[TensorVariable]) -> bool:
    return any(isinstance(node.op, MeasurableOp) for node in applys_between([], graphs))


def is_stochastic(expression: TensorVariable) -> bool:
    return any(isinstance(node.op, SimulatorRV) for node in applys_between([], [expression]))


def _is_parameter(variable: Variable) -> bool:
    """A named random variable, or the named input that stands for one."""
    if variable.owner is not None:
        return variable.name is not None and isinstance(variable.owner.op, MeasurableOp)
    return (
        variable.name is not None
        and not isinstance(variable, Constant | SharedVariable)
        and hasattr(variable.type, "shape")
    )


def transformed_draws(model: pm.Model, values: Mapping[str, Array]) -> list[Array]:
    """Draws of the free variables as PyMC's own samplers hold them, per value variable."""
    transformed = [
        rv if transform is None else transform.forward(rv, *rv.owner.inputs)
        for rv in model.free_RVs
        for transform in [model.rvs_to_transforms[rv]]
    ]
    return evaluate_draws(transformed, values, model)


def by_draw(posterior: xr.Dataset) -> dict[str, Array]:
    """Each variable with its chains laid end to end."""
    ordered = posterior.transpose("chain", "draw", ...)
    return {str(name): a.values.reshape(-1, *a.shape[2:]) for name, a in ordered.items()}


def separate_logps(
    variables: Sequence[TensorVariable],
    to_values: Mapping[Variable, Variable],
    transforms: Mapping[Variable, Any],
) -> list[TensorVariable] | None:
    """The variables' log densities, unless they need PyMC's joint one, which is slow to derive."""
    logps = []
    for rv in variables:
        value, transform = to_values[rv], transforms.get(rv)
        elementwise = transform is None or getattr(transform, "name", "") in ("log", "logodds")
        if not (elementwise and isinstance(rv.owner.op, RandomVariable | TermVariable)):
            return None
        if transform is None:
            logps.append(pm.logp(rv, value, warn_rvs=False))
        else:
            logp = pm.logp(rv, transform.backward(value, *rv.owner.inputs), warn_rvs=False)
            logps.append(logp.sum() + transform.log_jac_det(value, *rv.owner.inputs).sum())
    logps = replace_rvs_by_values(logps, rvs_to_values=to_values, rvs_to_transforms=transforms)
    # Only the joint density tells a simulator's draws from those of a stray random variable.
    return None if has_random_node(logps) else logps


def model_terms(model: pm.Model) -> dict[str, Term]:
    """The model's falsifiers and `Likelihood`s by name, as graphs that `evaluate_draws` takes."""
    to_values = model.rvs_to_values | {rv: rv.type(rv.name) for rv in model.free_RVs}
    if (graphs := separate_logps(model.observed_RVs, to_values, {})) is None:
        logps = conditional_logp(to_values)
        graphs = [logps[to_values[rv]] for rv in model.observed_RVs]
    graphs += replace_rvs_by_values(model.potentials, rvs_to_values=to_values)
    found = [
        (variable.name, Term.from_marker(node))
        for variable, graph in zip(model.observed_RVs + model.potentials, graphs, strict=True)
        for node in applys_between([], [graph])
        if isinstance(node.op, TermMarker)
    ]
    return dict(
        zip(distinct_names([name for name, _ in found]), (t for _, t in found), strict=True)
    )


def distinct_names(names: Sequence[str]) -> list[str]:
    """Terms that share a `pm.Potential` are numbered."""
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]


def labelled(
    model: pm.Model | None, arrays: Mapping[str, Array], leading: Sequence[str] = ()
) -> xr.Dataset:
    """Arrays named after the model's variables, with its `dims` and `coords`."""
    named_dims, labels = (model.named_vars_to_dims, model.coords) if model else ({}, {})
    variables = {}
    sizes: dict[str, int] = {}
    for name, array in arrays.items():
        given = dict(enumerate(named_dims.get(name, ())))
        own = range(np.ndim(array) - len(leading))
        dims = [*leading, *(given.get(axis) or f"{name}_dim_{axis}" for axis in own)]
        sizes.update(zip(dims, np.shape(array), strict=True))
        variables[name] = (dims, array)
    coords = {dim: _labels(labels.get(dim), size) for dim, size in sizes.items()}
    # Data may be named after their own dimension, as times often are.
    coords |= {name: variables.pop(name)[1] for name in list(variables) if name in coords}
    return xr.Dataset(variables, coords=coords)


def _labels(given: Sequence[Any] | None, size: int) -> Any:
    if given is None:
        return np.arange(size)
    # The tuples of a MultiIndex become text, which netCDF can store.
    return [", ".join(map(str, label)) if isinstance(label, tuple) else label for label in given]
