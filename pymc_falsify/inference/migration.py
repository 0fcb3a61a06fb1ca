"""Read a checkpoint of format 1, which version 0.1.0 wrote.

It is a NumPy `.npz` with one array per dtype and a JSON text, which lays out that version's sampler
as nested records that point into the arrays. Here those are read as dictionaries. The few rules
that give them meaning (its coordinates, and how it picked its draws) are fixed for good.
"""

import json
import zipfile
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pymc.logprob.transforms import CircularTransform, IntervalTransform

from pymc_falsify import results
from pymc_falsify._compat import replace_rvs_by_values
from pymc_falsify.database import Database
from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import evaluate_draws
from pymc_falsify.graph.target import Target
from pymc_falsify.inference import report, same_model
from pymc_falsify.weights import (
    effective_size,
    first_appearances,
    log_sum,
    normalized,
    pareto_k,
    standard_error,
)

type Record = dict[str, Any]
#: A row per particle in each of `points`, `log_prior`, `scores`, `log_weight`, `unfinished`, and
#: `outputs`, which has the costly simulators' outputs side by side.
type Rows = dict[str, Array]


class Format1:
    """An old file, seen through the model that it is being opened for."""

    def __init__(self, content: Record, file: Database, target: Target) -> None:
        self._content, self._state = content, content["state"]
        self._refusal, self._target = file.refusal, target
        self._accuracy = self._state["tally"]["accuracy"]
        self.is_finished = self._state["phase"] == "done"
        self.description = content["model"] | {
            "settings": self._state["settings"],
            "random_seed": content["seed"],
            "versions": {},
        }

    @classmethod
    def read(cls, file: Database, target: Target) -> Self | None:
        """None if the file is anything else."""
        try:
            with open(str(file.path), "rb") as stream, np.load(stream, allow_pickle=False) as npz:
                arrays = dict(npz)
            content = json.loads(arrays["content"].tobytes(), object_hook=_decoder(arrays))
            return cls(content, file, target) if content["format_version"] == 1 else None
        except (ValueError, KeyError, TypeError, EOFError, OSError, zipfile.BadZipFile):
            return None

    def check(self) -> None:
        """Hand the costly simulators their runs, and refuse a model that has changed."""
        target = self._target
        held = _joined([self._leading(), *_all_rows(self._content)])
        held = _distinct(_take(held, np.isfinite(held["log_prior"]) & ~held["unfinished"]))
        alive = _take(held, np.isfinite(held["log_weight"]))
        if not len(alive["points"]):
            return
        if not same_model.has_same_prior(target, self._points(alive), alive["log_prior"]):
            raise self._refusal(same_model.OTHER_PRIORS)
        self._recall_runs(held)
        if target.is_stochastic:
            # Only the probes were drawn with a known seed, and not if they were costly.
            groups = [] if target.costly else [(self._content["probes"], 1.0, False)]
        else:
            groups = [(alive, self._accuracy, False)]
            groups += [(self._leading(), self._accuracy, True)] * self.is_finished
        for rows, accuracy, is_final in groups:
            if not len(rows["points"]):
                continue
            # The closest models of a falsified class were never solved to the final accuracy.
            is_tight = is_final and not self._state["falsified"]
            shift = same_model.FINAL_SHIFT if is_tight else same_model.PASSING_SHIFT
            again = same_model.evaluated(target, self._points(rows), accuracy)
            if not same_model.has_same_scores(target, rows, again, shift):
                raise self._refusal(same_model.OTHER_PREDICTIONS)

    def starts(self, most: int) -> dict[str, Array]:
        """The particles that had come furthest, by variable."""
        points = self._leading()["points"][:most]
        return self._named(points) if len(points) else {}

    def result(self) -> xr.DataTree:
        """What version 0.1.0 returned for a finished file."""
        state, target, tally = self._state, self._target, self._state["tally"]
        record = results.Record(
            "survives",
            "importance" if state["importance"] else "islands",
            target.identity,
            n_diverged=tally["n_diverged"],
            n_unfinished=tally["n_unfinished"],
            solver_accuracy=self._accuracy,
            history=self._history(),
        )
        if state["falsified"]:
            points = self._points(state["closest"])
            groups, closest = report.closest_groups(target, points, self._accuracy)
            record.verdict, record.method = "falsified", "search"
            searches = f"{len(state['searches'])} independent searches"
            record.message = f"No model survives, by {searches}. {closest}"
            chains, estimate = (
                [results.ChainStats(-np.inf, 0, tally["n_simulations"])],
                (-np.inf, 0.0),
            )
        else:
            draws, chains = self._draws()
            named, model = self._named(draws), target.space.model
            groups = report.model_groups(model, named, len(chains), self._accuracy)
            groups |= report.run_groups(target, self._points({"points": draws}), self._accuracy)
            estimate = results.pool(
                np.array([chain.log_marginal_likelihood for chain in chains]),
                np.array([chain.log_marginal_likelihood_se for chain in chains]),
            )
        if len(target.terms) == 1:
            rule, path = target.terms[0].rule, state["path"] or {}
            first = zip(
                ("settings", "log_evidences", "errors"), (rule.setting, *estimate), strict=True
            )
            record.path = results.path_table(rule, *([a, *path.get(key, [])] for key, a in first))
        return results.build(record, chains, groups)

    def _leading(self) -> Rows:
        """The particles nearest to the answer: the final sample, if there is one."""
        state, search = self._state, self._state["search"]
        rounds = state["importance"]["rounds"] if state["importance"] else []
        if state["falsified"]:
            rows = state["closest"]
        elif rounds and state["importance"]["outcome"] == "done":
            rows = _joined(rounds[-1]["batches"])
        elif state["importance"]:
            rows = state["importance"]["seeds"]
        else:
            found = [search["population"], state["closest"], *search["visits"]]
            rows = next((rows for rows in found if rows is not None), self._content["probes"])
        return _take(rows, np.isfinite(rows["log_weight"]))

    def _recall_runs(self, held: Rows) -> None:
        """In the graph's order, since one simulator's parameters may be another's outputs."""
        target, start = self._target, 0
        shapes, outputs = self._content["kept_shapes"], held["outputs"]
        if len(shapes) != len(target.costly):
            raise self._refusal(same_model.OTHER_PREDICTIONS)
        # A particle that was never simulated has zeros. One with NaN diverged, unless another
        # simulator stood in for a run that failed.
        alive, diverged = np.isfinite(held["log_weight"]), np.isnan(outputs).any(axis=1)
        was_run = alive | ((outputs != 0).any(axis=1) & (~diverged | (len(shapes) == 1)))
        for node, shape in zip(target.costly, shapes, strict=True):
            values = outputs[:, start : (start := start + int(np.prod(shape)))]
            usable = was_run & ~(alive & np.isnan(values).any(axis=1))
            if not usable.any():
                continue
            points = self._points(_take(held, usable))
            (parameters,) = target.at_points([node.inputs[1]], points, self._accuracy)
            rows = parameters.reshape(-1, parameters.shape[-1])
            if values[usable].size % len(rows) or not node.op.recall(
                rows, values[usable].reshape(len(rows), -1)
            ):
                raise self._refusal(same_model.OTHER_PREDICTIONS)
            node.op.mark_posterior(rows[: len(self._leading()["points"])])

    def _points(self, rows: Rows) -> Array:
        points = rows["points"]
        return same_model.points_now(self._target.space, points, self._named(points))

    def _named(self, points: Array) -> dict[str, Array]:
        """The variables' own values at points of format 1."""
        function, shapes = self._untransform
        variables = self._target.space.model.free_RVs
        edges = np.cumsum([int(np.prod(shape)) for shape in shapes])
        if edges[-1] != points.shape[1]:
            raise self._refusal(same_model.OTHER_PRIORS)
        arrays = [
            (columns if "float" in rv.dtype else np.rint(columns)).reshape(len(points), *shape)
            for rv, shape, columns in zip(
                variables, shapes, np.split(points, edges[:-1], axis=1), strict=True
            )
        ]
        return {rv.name: value for rv, value in zip(variables, function(*arrays), strict=True)}

    @cached_property
    def _untransform(self) -> tuple[BatchFunction, list[tuple[int, ...]]]:
        """Format 1 kept PyMC's transforms, except the interval and circular ones."""
        space, model = self._target.space, self._target.space.model
        transforms = {
            rv: transform
            for rv, transform in model.rvs_to_transforms.items()
            if transform and not isinstance(transform, IntervalTransform | CircularTransform)
        }
        values = {
            rv: model.rvs_to_values[rv] if rv in transforms else rv.type(rv.name)
            for rv in model.free_RVs
        }
        forward = [
            pt.as_tensor(transforms[rv].forward(rv, *rv.owner.inputs) if rv in transforms else rv)
            for rv in values
        ]
        example = space.named(space.draw(8, np.random.default_rng(0)))
        shapes = [array.shape[1:] for array in evaluate_draws(forward, example, model)]
        graphs = replace_rvs_by_values(
            list(values), rvs_to_values=model.rvs_to_values | values, rvs_to_transforms=transforms
        )
        return BatchFunction(list(values.values()), graphs), shapes

    def _draws(self) -> tuple[Array, list[results.ChainStats]]:
        """The file has the weighted sample, and the random state that picked draws from it."""
        state, search = self._state, self._state["search"]
        n_chains, n_draws = state["settings"]["chains"], state["settings"]["draws"]
        rng = np.random.Generator(np.random.PCG64())
        rng.bit_generator.state = state["random_state"]
        if state["importance"]:
            last = state["importance"]["rounds"][-1]
            points, log_weights = _joined(last["batches"])["points"], last["log_weights"]
            owner, places = last["places"] % n_chains, np.arange(last["n_drawn"]) % n_chains
            se = standard_error(effective_size(log_weights), last["n_drawn"])
            tail, independent = max(pareto_k(log_weights), -1.0), 1.0
        else:
            points, logs = search["population"]["points"], search["log_evidences"]
            n, island = len(logs), np.arange(search["size"]) % len(logs)
            log_weights, owner, places = logs[island], island % n_chains, island % n_chains
            se = normalized(logs).std(ddof=1) * np.sqrt(n) * (1 + 1.3 / (n - 1))
            means = points.reshape(-1, n, points.shape[1]).mean(axis=0)
            ratio = np.median(points.var(axis=0) / means.var(axis=0, ddof=1))
            tail, independent = np.nan, min(ratio * n / len(points), 1.0)
        members = [np.flatnonzero(owner == chain) for chain in range(n_chains)]
        logs = np.array([log_sum(log_weights[rows]) for rows in members])
        logs -= np.log(np.bincount(places))
        spent = np.diff(np.linspace(0, state["tally"]["n_simulations"], n_chains + 1).astype(int))
        chains, draws = [], []
        for chain, rows in enumerate(members):
            edges = np.cumsum(normalized(log_weights[rows]))
            positions = (rng.random() + np.arange(n_draws)) / n_draws * edges[-1]
            picks = rows[rng.permutation(np.searchsorted(edges, positions))]
            draws.append(points[picks])
            resampled = n_draws**2 / np.square(np.bincount(picks)).sum()
            chains.append(
                results.ChainStats(
                    float(logs[chain]),
                    float(se / np.sqrt(np.square(normalized(logs)).sum())),
                    int(spent[chain]),
                    float(min(effective_size(log_weights[rows]) * independent, resampled)),
                    len(first_appearances(draws[-1])[0]),
                    tail,
                    float(normalized(log_weights).max()),
                )
            )
        return np.concatenate(draws), chains

    def _history(self) -> dict[str, list[float]]:
        searches = self._state["searches"]
        stages = [stage | {"search": i} for i, search in enumerate(searches) for stage in search]
        keys = "search", "n_simulations", "log_evidence", "beta"
        history = {key: [stage[key] for stage in stages] for key in keys}
        for column, name in enumerate(self._target.term_names):
            history[f"threshold_{name}"] = [float(stage["worst"][column]) for stage in stages]
            history[f"goal_{name}"] = [float(self._target.goals[column])] * len(stages)
        return history


def _decoder(arrays: dict[str, Array]) -> Any:
    def decode(record: Record) -> Any:
        if record.keys() == {"array", "start", "shape"}:
            flat = arrays[record["array"]][record["start"] :]
            return flat[: int(np.prod(record["shape"]))].reshape(record["shape"])
        return record["fields"] if record.keys() == {"class", "fields"} else record

    return decode


def _all_rows(value: Any) -> Iterator[Rows]:
    if isinstance(value, dict) and "log_weight" in value:
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _all_rows(member)


def _take(rows: Rows, chosen: Array) -> Rows:
    return {name: column[chosen] for name, column in rows.items()}


def _joined(parts: Sequence[Rows]) -> Rows:
    parts = [part for part in parts if len(part["points"])] or parts[:1]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _distinct(rows: Rows) -> Rows:
    return _take(rows, np.sort(first_appearances(rows["points"])[0]))
