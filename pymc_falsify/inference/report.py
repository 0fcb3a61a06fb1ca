"""From particles to the groups of a result."""

from collections.abc import Mapping

import numpy as np
import pymc as pm
import xarray as xr

from pymc_falsify import results
from pymc_falsify.checks.fitted import model_fits
from pymc_falsify.checks.statistics import check_all
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import evaluate_draws, labelled
from pymc_falsify.graph.target import Target
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.misses import N_REPORTED, describe_misses
from pymc_falsify.weights import first_appearances


def new_record(evaluator: Evaluator, verdict: results.Verdict, method: str) -> results.Record:
    return results.Record(
        verdict,
        method,
        evaluator.target.identity,
        n_diverged=evaluator.n_diverged,
        n_unfinished=evaluator.n_unfinished,
        solver_accuracy=evaluator.accuracy,
    )


def check_residuals(record: results.Record, target: Target, points: Array, accuracy: float) -> None:
    """Store the checks of the draws, or of the closest models, for `compare` to show."""
    if len(points):
        fits = model_fits(target.space.model, target.space.named(points), accuracy)
        record.residual_checks = check_all(fits, record.verdict == "survives")


def posterior_groups(
    target: Target, draws: Array, chains: int, accuracy: float
) -> dict[str, xr.Dataset]:
    """From the points of the draws, chain after chain."""
    groups = model_groups(target.space.model, target.space.named(draws), chains, accuracy)
    return groups | run_groups(target, draws, accuracy)


def run_groups(target: Target, draws: Array, accuracy: float) -> dict[str, xr.Dataset]:
    """The costly runs behind the draws, which are also where later calls check."""
    if not target.costly:
        return {}
    mark_posterior(target, draws, accuracy)
    distinct = draws[np.sort(first_appearances(draws)[0])]
    return {"simulations": _costly_runs(target, distinct, accuracy)}


def model_groups(
    model: pm.Model, free: Mapping[str, Array], chains: int, accuracy: float
) -> dict[str, xr.Dataset]:
    """The posterior with its `Deterministic`s, and the data, from the free variables' draws."""
    values, groups = dict(free), _data_groups(model)
    if model.deterministics:
        derived = evaluate_draws(model.deterministics, values, model, accuracy)
        values |= {v.name: array for v, array in zip(model.deterministics, derived, strict=True)}
    by_chain = {name: v.reshape(chains, -1, *v.shape[1:]) for name, v in values.items()}
    return {"posterior": labelled(model, by_chain, ["chain", "draw"]), **groups}


def mark_posterior(target: Target, points: Array, accuracy: float) -> None:
    """Tell costly simulators to check their stored runs at these points, which have been run."""
    if target.costly and len(points):
        inputs = target.at_points([node.inputs[1] for node in target.costly], points, accuracy)
        for node, parameters in zip(target.costly, inputs, strict=True):
            node.op.mark_posterior(parameters)


def closest_groups(
    target: Target, closest: Array | None, accuracy: float
) -> tuple[dict[str, xr.Dataset], str]:
    """The models nearest to surviving and what they miss, and a sentence on the nearest."""
    model = target.space.model
    if closest is None or not len(closest):
        return _data_groups(model), ""
    mark_posterior(target, closest, accuracy)
    if not target.terms:
        best = labelled(model, target.space.named(closest[:N_REPORTED]), ["candidate"])
        return {"closest": best, **_data_groups(model)}, ""
    predictions = target.at_points([term.prediction for term in target.terms], closest, accuracy)
    terms = zip(target.term_names, target.terms, predictions, target.observed, strict=True)
    scored = [(name, term.rule, predicted, data) for name, term, predicted, data in terms]
    order, misses, sentence = describe_misses(scored, model.named_vars_to_dims)
    parameters = labelled(model, target.space.named(closest[order]), ["candidate"])
    return {"closest": parameters, "misses": misses, **_data_groups(model)}, sentence


def _data_groups(model: pm.Model) -> dict[str, xr.Dataset]:
    observed = {rv.name: model.rvs_to_values[rv] for rv in model.observed_RVs}
    constant = {data.name: data for data in model.data_vars if data not in observed.values()}
    return {
        group: labelled(model, dict(zip(graphs, evaluate(*graphs.values()), strict=True)))
        for group, graphs in (("observed_data", observed), ("constant_data", constant))
        if graphs
    }


def _costly_runs(target: Target, draws: Array, accuracy: float) -> xr.Dataset:
    """Each costly simulator's inputs and outputs, so that predictions need not run it again."""
    runs = xr.Dataset()
    for index, node in enumerate(target.costly):
        parameters, values = target.at_points([node.inputs[1], node.outputs[0]], draws, accuracy)
        rows = parameters.reshape(-1, parameters.shape[-1])
        values = values.reshape(len(rows), *values.shape[parameters.ndim - 1 :])
        finished = np.isfinite(values.reshape(len(rows), -1)).all(axis=1)
        for role, array in (("parameters", rows[finished]), ("values", values[finished])):
            name = f"{role}_{index}"
            axes = [f"{name}_dim_{axis}" for axis in range(array.ndim - 1)]
            runs[name] = ([f"run_{index}", *axes], array)
        runs[f"values_{index}"].attrs["simulator"] = " ".join(node.op.label())
    return runs
