"""From particles to the groups of a result."""

import pymc as pm
import xarray as xr

from pymc_falsify import results
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.draws import evaluate_draws, labelled
from pymc_falsify.graph.particles import Particles
from pymc_falsify.graph.target import Target
from pymc_falsify.inference.lab import Tally
from pymc_falsify.misses import describe_misses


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
