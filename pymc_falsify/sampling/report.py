"""From particles to the groups of a result."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
import xarray as xr

from pymc_falsify import results
from pymc_falsify.batching import evaluate
from pymc_falsify.contracts import Array, Rule
from pymc_falsify.draws import evaluate_draws, labelled
from pymc_falsify.sampling.lab import Tally
from pymc_falsify.sampling.particles import Particles
from pymc_falsify.sampling.target import Target

N_REPORTED = 10


def new_record(
    target: Target, tally: Tally, verdict: results.Verdict, method: str
) -> results.Record:
    return results.Record(
        verdict,
        method,
        target.identity,
        n_diverged=tally.n_diverged,
        n_unfinished=tally.n_unfinished,
        solver_accuracy=tally.accuracy,
    )


def path_table(
    rule: Rule, settings: Sequence[float], log_evidences: Sequence[float], errors: Sequence[float]
) -> dict[str, list[float]]:
    columns = {rule.setting_name: settings, "log_evidence": log_evidences, "se": errors}
    return {name: [float(value) for value in column] for name, column in columns.items()}


def posterior_groups(
    target: Target, draws: Particles, chains: int, accuracy: float
) -> dict[str, xr.Dataset]:
    model = target.space.model
    groups = _data_groups(model)
    if target.costly:
        groups["simulations"] = _costly_runs(target, draws.distinct(), accuracy)
    values = target.space.named(draws.points)
    if model.deterministics:
        derived = evaluate_draws(model.deterministics, values, model, accuracy)
        values |= {v.name: array for v, array in zip(model.deterministics, derived, strict=True)}
    by_chain = {name: v.reshape(chains, -1, *v.shape[1:]) for name, v in values.items()}
    return {"posterior": labelled(model, by_chain, ["chain", "draw"]), **groups}


def closest_groups(
    target: Target, closest: Particles | None, accuracy: float
) -> tuple[dict[str, xr.Dataset], str]:
    """The models nearest to surviving and what they miss, and a sentence on the nearest."""
    model = target.space.model
    if closest is None or not len(closest):
        return _data_groups(model), ""
    predictions = target.of_particles([term.prediction for term in target.terms], closest, accuracy)
    terms = zip(target.term_names, target.terms, predictions, target.observed, strict=True)
    scored = [(name, term.rule, predicted, data) for name, term, predicted, data in terms]
    order, misses, sentence = describe_misses(scored, model.named_vars_to_dims)
    parameters = labelled(model, target.space.named(closest.points[order]), ["candidate"])
    return {"closest": parameters, "misses": misses, **_data_groups(model)}, sentence


def describe_misses(
    terms: Sequence[tuple[str, Rule, Array, Array]], dims: dict[str, Sequence[str | None]]
) -> tuple[Array, xr.Dataset, str]:
    """Rank models by how much wider the errors must be. Terms: name, rule, predictions, data."""
    widening = np.max(
        [rule.widening(predicted, data) for _, rule, predicted, data in terms], axis=0
    )
    order = np.argsort(widening)[:N_REPORTED]
    misses = xr.Dataset({"widening": ("candidate", widening[order])})
    sentence = (
        f"The closest would survive if the errors were {widening[order[0]]:.3g} times as wide."
    )
    for name, rule, predicted, data in terms:
        given = dims.get(name) or ()
        axes = (
            list(given)
            if len(given) == data.ndim and all(given)
            else [f"{name}_dim_{axis}" for axis in range(data.ndim)]
        )
        residual = predicted[order] - data
        excess = residual - np.clip(residual, *rule.bounds(predicted[order], data))
        misses[f"{name}_residual"] = (["candidate", *axes], residual)
        misses[f"{name}_excess"] = (["candidate", *axes], excess)
        missed = np.nan_to_num(np.abs(excess[0]))
        if missed.any():
            worst = np.unravel_index(missed.argmax(), missed.shape)
            which = (
                f"{np.count_nonzero(missed)} of the {np.count_nonzero(~np.isnan(data))} "
                f"measurements of {name!r}, the worst at index {[int(i) for i in worst]}"
            )
            which = which if data.ndim else repr(name)
            sentence += f" It misses {which} by {missed.max():.3g} beyond its bound."
    return order, misses, f"{sentence} See the result's `closest` and `misses` groups."


def _data_groups(model: pm.Model) -> dict[str, xr.Dataset]:
    observed = {rv.name: model.rvs_to_values[rv] for rv in model.observed_RVs}
    constant = {data.name: data for data in model.data_vars if data not in observed.values()}
    return {
        group: labelled(model, dict(zip(graphs, evaluate(*graphs.values()), strict=True)))
        for group, graphs in (("observed_data", observed), ("constant_data", constant))
        if graphs
    }


def _costly_runs(target: Target, draws: Particles, accuracy: float) -> xr.Dataset:
    """Each costly simulator's inputs and outputs, so that predictions need not run it again."""
    runs = xr.Dataset()
    for index, (node, parameters, values) in enumerate(target.remember(draws, accuracy)):
        for role, array in (("parameters", parameters), ("values", values)):
            name = f"{role}_{index}"
            axes = [f"{name}_dim_{axis}" for axis in range(array.ndim - 1)]
            runs[name] = ([f"run_{index}", *axes], array)
        runs[f"values_{index}"].attrs["simulator"] = node.op.fingerprint()
    return runs
