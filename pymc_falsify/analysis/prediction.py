"""What the surviving models predict."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.traversal import applys_between
from pytensor.tensor.variable import TensorVariable

from pymc_falsify import results
from pymc_falsify.analysis.comparison import ClassPrior, compare
from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.contracts import ForwardOp
from pymc_falsify.graph.draws import by_draw, evaluate_draws, labelled
from pymc_falsify.graph.inputs import check_prob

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
        a callable is given the model and returns the expression.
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


def bands(prediction: xr.DataArray, prob: float = 0.9) -> xr.Dataset:
    """Summarise a prediction over its draws, with class weights if it has them.

    Returns
    -------
    xarray.Dataset
        `mean`, `median`, the equal-tailed credible band from `lower` to `upper`, and the envelope
        of all the sampled survivors, from `minimum` to `maximum`.
    """
    check_prob(prob)
    flat = prediction.transpose("chain", "draw", ...)
    values = flat.values.reshape(-1, *flat.shape[2:])
    if np.isnan(values).any():
        raise ValueError(
            f"{np.isnan(values.reshape(len(values), -1)).any(axis=1).sum()} of {len(values)} draws "
            "predict NaN: they diverge under this input. Bands without them would be too narrow. "
            "Drop them yourself if that is what you want."
        )
    weights = np.tile(flat["weight"].values, flat.shape[0]) if "weight" in flat.coords else None
    levels = [(1 - prob) / 2, 0.5, (1 + prob) / 2]
    lower, median, upper = np.quantile(values, levels, 0, weights=weights, method="inverted_cdf")
    summaries = {
        "mean": np.average(values, axis=0, weights=weights),
        "median": median,
        "lower": lower,
        "upper": upper,
        "minimum": values.min(axis=0),
        "maximum": values.max(axis=0),
    }
    like = flat.isel(chain=0, draw=0, drop=True)
    return xr.Dataset(
        {name: like.copy(data=v) for name, v in summaries.items()}, attrs={"prob": prob}
    )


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
    if isinstance(expression, str):
        if expression not in model.named_vars:
            raise ValueError(f"The model has no {expression!r}, only {list(model.named_vars)}.")
        expression = model[expression]
    elif callable(expression):
        expression = expression(model)
    expression = pt.as_tensor_variable(expression)

    shape = posterior.sizes["chain"], posterior.sizes["draw"]
    n = shape[0] * shape[1]
    if n * np.prod([length or 1 for length in expression.type.shape]) > MAX_ELEMENTS:
        raise ValueError(
            f"{n:,} draws of shape {expression.type.shape} are more than the limit of "
            f"{MAX_ELEMENTS:,} numbers. Predict at fewer times, or thin the draws."
        )
    _recall_runs(idata, expression)
    accuracy = results.read_record(idata).solver_accuracy if results.is_result(idata) else 1.0
    (values,) = evaluate_draws([expression], by_draw(posterior), model, accuracy)

    own = model is not None and model.named_vars.get(expression.name) is expression
    name = expression.name if own else "prediction"
    by_chain = {name: values.reshape(*shape, *values.shape[1:])}
    array = labelled(model if own else None, by_chain, ["chain", "draw"])[name]
    return array.assign_coords(chain=posterior["chain"], draw=posterior["draw"])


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
    return xr.DataArray(values[None], coords, first.dims, first.name)


def _recall_runs(idata: xr.DataTree, expression: TensorVariable) -> None:
    """Offer each costly simulator the result's runs, which it takes if it still gives them."""
    if "simulations" not in idata.children:
        return
    runs = idata["simulations"].to_dataset()
    labels = {str(key): runs[key].attrs.get("simulator", "") for key in runs.data_vars}
    for node in applys_between([], [expression]):
        if isinstance(node.op, ForwardOp) and node.op.costly:
            name, shapes = node.op.label()
            fitting = [key for key, label in labels.items() if label.endswith(shapes)]
            for key in [key for key in fitting if name in labels[key]] or fitting:
                parameters = runs[key.replace("values", "parameters")].values
                node.op.recall(parameters, runs[key].values, only_if_missing=True)
