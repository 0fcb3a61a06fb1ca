"""What the surviving models predict."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.exceptions import UndefinedMomentException
from pytensor.graph.traversal import applys_between
from pytensor.tensor.variable import TensorVariable

from pymc_falsify import results
from pymc_falsify._compat import SimulatorRV, distribution_mean
from pymc_falsify.analysis.bands import POSTERIOR
from pymc_falsify.analysis.comparison import ClassPrior, compare
from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.contracts import ForwardOp
from pymc_falsify.graph.draws import by_draw, evaluate_draws, labelled, model_terms
from pymc_falsify.graph.named_axes import has_named_axes
from pymc_falsify.simulators.emulator.stored import emulated_as_in

#: The largest prediction, in numbers: 8 GB.
MAX_ELEMENTS = 10**9


@one_call()
def predict(
    idata: xr.DataTree | Mapping[str, xr.DataTree],
    expression: Any,
    model: pm.Model | Mapping[str, pm.Model] | None = None,
    *,
    prior: ClassPrior = None,
) -> xr.DataArray:
    """An expression of the model's variables for every draw, in one batched call.

    Parameters
    ----------
    idata : DataTree, or dict of them
        A result, from any PyMC sampler. Given one per class, the classes are averaged.
    expression : tensor, str or callable, or dict of them
        Such as the forward model under a new input. A string names a variable of the model, and
        a callable is given the model and returns the expression. An observed variable or a term
        stands for its prediction.
    model : pm.Model, or dict of them, optional
        By default the one in context.
    prior : dict or sequence, optional
        The classes' prior weights, as in `compare`.

    Returns
    -------
    xarray.DataArray
        With dimensions `(chain, draw, ...)`. For several classes it is one chain with the draws
        of every class that survives, and the coordinates `model_class` and `weight`, which
        `bands` uses.
    """
    if isinstance(idata, xr.DataTree):
        return _predict_one(idata, expression, model)
    parts = []
    for name, probability in class_probabilities(idata, prior).items():
        one = _predict_one(idata[name], for_class(expression, name), for_class(model, name))
        parts.append((name, probability, one))
    return _mixed(parts)


def class_probabilities(idatas: Mapping[str, xr.DataTree], prior: ClassPrior) -> dict[str, float]:
    """Of the classes that have any."""
    probabilities = compare(idatas, prior)["probability"]
    if probabilities.isna().all():
        raise results.ModelFalsified("Every class is falsified, so there is nothing to predict.")
    return probabilities[probabilities > 0].to_dict()


def for_class(value: Any, name: str) -> Any:
    """`value[name]` if there is one value per class, else `value`."""
    if not isinstance(value, Mapping):
        return value
    if name not in value:
        raise ValueError(f"Nothing is given for the class {name!r}, only for {list(value)}.")
    return value[name]


def posterior_of(idata: xr.DataTree) -> xr.Dataset:
    if "posterior" not in idata.children:
        raise ValueError(f"This result has no posterior. {results.read_record(idata).message}")
    return idata["posterior"].to_dataset()


def _predict_one(idata: xr.DataTree, expression: Any, model: Any) -> xr.DataArray:
    posterior = posterior_of(idata)
    if model is None and isinstance(expression, TensorVariable):
        model = pm.Model.get_context(error_if_none=False)
    else:
        model = pm.modelcontext(model)
    expression, own = as_expression(expression, model)
    name = own or "prediction"

    shape = posterior.sizes["chain"], posterior.sizes["draw"]
    n = shape[0] * shape[1]
    if n * np.prod([length or 1 for length in expression.type.shape]) > MAX_ELEMENTS:
        raise ValueError(
            f"{n:,} draws of shape {expression.type.shape} are more than the limit of "
            f"{MAX_ELEMENTS:,} numbers. Predict at fewer times, or thin the draws."
        )
    recall_runs(idata, [expression])
    accuracy = results.read_record(idata).solver_accuracy if results.is_result(idata) else 1.0
    with emulated_as_in(idata, [expression]):
        (values,) = evaluate_draws([expression], by_draw(posterior), model, accuracy)

    by_chain = {name: values.reshape(*shape, *values.shape[1:])}
    array = labelled(model if own else None, by_chain, ["chain", "draw"])[name]
    array = array.assign_coords(chain=posterior["chain"], draw=posterior["draw"])
    free = [rv.name for rv in model.free_RVs] if model else list(posterior)
    array.encoding[POSTERIOR] = posterior[[name for name in free if name in posterior]]
    return array


def as_expression(expression: Any, model: Any) -> tuple[TensorVariable, str | None]:
    """The graph that a user means, and its name if it is one of the model's variables."""
    if isinstance(expression, str):
        try:
            expression = model[expression]
        except KeyError:
            known = list(model.named_vars)
            raise ValueError(f"The model has no {expression!r}, only {known}.") from None
    elif callable(expression):
        expression = expression(model)
    expression = expression if has_named_axes(expression) else pt.as_tensor_variable(expression)
    own = model is not None and model.named_vars.get(expression.name) is expression
    name = expression.name if own else None
    if own and expression in (*model.observed_RVs, *model.potentials):
        expression = _predicted_by(expression, model)
    return expression, name


def _predicted_by(variable: TensorVariable, model: pm.Model) -> TensorVariable:
    """The prediction behind a term or an observed variable, whose own value is just the data."""
    if isinstance(variable.owner.op, SimulatorRV):
        raise ValueError(
            f"{variable.name!r} is a stochastic pm.Simulator, which has no one prediction for a "
            "draw. Use pm.sample_posterior_predictive and ArviZ, or give an expression=."
        )
    if term := model_terms(model).get(variable.name):
        return term.prediction
    if variable in model.potentials:
        return variable
    try:
        return distribution_mean(variable)
    except (NotImplementedError, UndefinedMomentException):
        raise ValueError(
            f"PyMC knows no mean for {variable.name!r}. Give its prediction as the expression=, "
            "or leave it out of a plot with var_names=."
        ) from None


def _mixed(parts: list[tuple[str, float, xr.DataArray]]) -> xr.DataArray:
    shapes = {name: array.shape[2:] for name, _, array in parts}
    if len(set(shapes.values())) > 1:
        raise ValueError(
            f"The classes predict different shapes, {shapes}, so they cannot be mixed."
        )
    first = parts[0][2]
    counts = [array.sizes["chain"] * array.sizes["draw"] for _, _, array in parts]
    values = np.concatenate([array.values.reshape(-1, *first.shape[2:]) for _, _, array in parts])
    coords = {
        **first.isel(chain=0, draw=0, drop=True).coords,
        "chain": [0],
        "draw": np.arange(len(values)),
        "model_class": ("draw", np.repeat([str(name) for name, _, _ in parts], counts)),
        "weight": (
            "draw",
            np.repeat([p / n for (_, p, _), n in zip(parts, counts, strict=True)], counts),
        ),
    }
    mixed = xr.DataArray(values[None], coords, first.dims, first.name)
    draws = [by_draw(array.encoding[POSTERIOR]) for _, _, array in parts]
    common = {
        name: (
            ["chain", "draw", *(f"{name}_dim_{i}" for i in range(own.ndim - 1))],
            np.concatenate([other[name] for other in draws])[None],
        )
        for name, own in draws[0].items()
        if all(name in other and other[name].shape[1:] == own.shape[1:] for other in draws)
    }
    mixed.encoding[POSTERIOR] = xr.Dataset(common, {"chain": [0], "draw": coords["draw"]})
    return mixed


def recall_runs(idata: xr.DataTree, expressions: list[TensorVariable]) -> None:
    """Offer each costly simulator the result's runs, which it takes if it still gives them."""
    if "simulations" not in idata.children:
        return
    runs = idata["simulations"].to_dataset()
    labels = {str(key): runs[key].attrs.get("simulator", "") for key in runs.data_vars}
    for node in applys_between([], expressions):
        if isinstance(node.op, ForwardOp) and node.op.costly:
            name, shapes = node.op.label()
            fitting = [key for key, label in labels.items() if label.endswith(shapes)]
            for key in [key for key in fitting if name in labels[key]] or fitting:
                parameters = runs[key.replace("values", "parameters")].values
                node.op.recall(parameters, runs[key].values, only_if_missing=True)
