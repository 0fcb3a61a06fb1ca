"""Model classes side by side: evidences, Bayes factors and probabilities."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from pymc_falsify import results
from pymc_falsify.graph.contracts import Array

#: A class so far behind the best has under 1% of its probability.
DECISIVE_LOG_ODDS = 5.0

type ClassPrior = Mapping[str, float] | Sequence[float] | None

#: The fewest effective runs on which a weighted table's evidence may rest.
LEAST_RUNS = 5


def compare(idatas: Mapping[str, xr.DataTree], prior: ClassPrior = None) -> pd.DataFrame:
    """Rank model classes by their probability given the data.

    Parameters
    ----------
    idatas : dict
        A result for each class, all under the same data, rule, φ and error law.
    prior : dict or sequence, optional
        Prior weights of the classes, which need not add up to 1. Equal by default.

    Returns
    -------
    pandas.DataFrame
        A row per class, best first: `log_evidence` and its `se`, `log_bayes_factor` against the
        largest evidence, `probability` and `probability_se`, and `verdict`. A falsified class has
        probability 0. When all are falsified the probabilities are NaN. A class with no survivor
        among fixed draws also has a `log_upper_bound` on its evidence. `residuals` is "ok", or
        the tests of `check_residuals` that the class failed, in which case its evidence rests on
        errors that the data contradict.

    Raises
    ------
    ValueError
        If the evidences do not mean the same thing.
    NotConverged
        If a class's run did not converge, had too few draws for its lack of survivors to count,
        has too poor an `Emulator` for its rank to be known,
        or is a table whose weight rests on a few runs.
    """
    records = comparable_records(idatas)
    log_prior = _log_prior(list(idatas), prior)
    found = [results.evidence(idata) for idata in idatas.values()]
    logs = np.array([estimate.log_evidence for estimate in found])
    errors = np.array([estimate.se for estimate in found])
    probabilities, probability_errors = _probabilities(logs + log_prior, errors)
    _require_known_order(idatas, found, logs + log_prior)
    for name, record, weight in zip(records, records.values(), log_prior, strict=True):
        # A table is the whole of its class. Rejection's draws are only a sample of theirs.
        if record.method == "rejection" and record.log_upper_bound is not None:
            odds = record.log_upper_bound + weight - np.logaddexp.reduce(logs + log_prior)
            if 0 < odds < np.inf:
                raise results.NotConverged(
                    f"No draw of class {name!r} survived, but it had too few to show that it loses "
                    "to the others. Give it more simulations, or use pf.sample.",
                    idatas[name],
                )
            # The bound is three survivors' worth, and one is the scale of the doubt.
            probability_errors = np.hypot(probability_errors, np.exp(min(odds, 0)) / 3)
    table = pd.DataFrame(
        {
            "log_evidence": logs,
            "se": errors,
            "log_bayes_factor": logs - logs.max() if np.isfinite(logs).any() else np.nan,
            "probability": probabilities,
            "probability_se": probability_errors,
            "verdict": [record.verdict for record in records.values()],
            "residuals": [_failed_checks(record) for record in records.values()],
        },
        index=pd.Index(list(idatas), name="class", tupleize_cols=False),
    )
    if any(estimate.log_upper_bound is not None for estimate in found):
        table["log_upper_bound"] = np.array([e.log_upper_bound for e in found], dtype=float)
    return table.iloc[np.lexsort([-logs, -(logs + log_prior)])]


def compare_path(idatas: Mapping[str, xr.DataTree], prior: ClassPrior = None) -> pd.DataFrame:
    """Class probabilities against φ or tolerance: a row per threshold, a column per class.

    The thresholds are those that every run measured (see `sample`'s `thresholds`). A row is NaN
    where every class is falsified, or where one class's evidence could not be measured.
    """
    comparable_records(idatas)
    paths = {name: results.evidence_path(idata)["log_evidence"] for name, idata in idatas.items()}
    logs = pd.concat(paths, axis=1, join="inner")
    log_prior = _log_prior(list(idatas), prior)
    rows = [_probabilities(row + log_prior, np.zeros(len(row)))[0] for row in logs.to_numpy()]
    return pd.DataFrame(rows, index=logs.index, columns=logs.columns)


def comparable_records(idatas: Mapping[str, xr.DataTree]) -> dict[str, results.Record]:
    if not isinstance(idatas, Mapping) or isinstance(idatas, xr.DataTree) or not idatas:
        raise ValueError("Pass a dict of at least one {class name: result}.")
    records = {name: results.read_record(idata) for name, idata in idatas.items()}
    first_name, first = next(iter(records.items()))
    for name, record in records.items():
        if record.verdict == "not converged":
            raise results.NotConverged(
                f"Class {name!r} has no evidence, so no probability can be given. {record.message}",
                idatas[name],
            )
        if record.method == "table":
            _require_shared_weight(name, idatas[name])
        if difference := results.identity_difference(first.identity, record.identity):
            raise ValueError(
                f"The evidences of {first_name!r} and {name!r} cannot be compared, because "
                f"{difference}. Give both the same falsifier, and the same data in the same order."
            )
    return records


def _require_shared_weight(name: str, result: xr.DataTree) -> None:
    """With a few unequal weights, the runs that a table lacks may hold far more than it does."""
    runs = result["runs"].to_dataset()
    weights, n_survivors = runs["weight"].values, int(runs["survives"].sum())
    if n_survivors and (effective := 1 / (weights @ weights)) < min(LEAST_RUNS, n_survivors / 2):
        raise results.NotConverged(
            f"The weight of class {name!r} rests on about {effective:.0f} of its runs, so its "
            "evidence could be wrong by any factor. The table is too coarse for these errors: add "
            "runs near its best ones, or sample the model.",
            result,
        )


def _failed_checks(record: results.Record) -> str:
    failed = dict.fromkeys(row["test"] for row in record.residual_checks if not row["passed"])
    return ", ".join(failed) or ("ok" if record.residual_checks else "not checked")


def _require_known_order(
    idatas: Mapping[str, xr.DataTree], found: list[results.Evidence], logs: Array
) -> None:
    """A class with a poor emulator can be ranked only if it loses in any case."""
    for name, estimate, log in zip(idatas, found, logs, strict=True):
        error = estimate.emulator_se or 0
        may_win = log + 3 * error > logs.max() - DECISIVE_LOG_ODDS
        if error > results.MAX_EMULATOR_SE and may_win and len(idatas) > 1:
            raise results.NotConverged(
                f"The evidence of class {name!r} rests on its emulator, which leaves its logarithm "
                f"open by {error:.2g}, so the classes cannot be ranked. Add the runs that "
                "pf.next_runs chooses for it, and sample again.",
                idatas[name],
            )


def _log_prior(names: list[str], prior: ClassPrior) -> Array:
    if prior is None:
        return np.zeros(len(names))
    if isinstance(prior, Mapping | pd.Series):
        if set(prior.keys()) != set(names):
            raise ValueError(f"prior has the classes {list(prior.keys())}, but needs {names}.")
        prior = [prior[name] for name in names]
    weights = np.asarray(prior, dtype=float)
    if weights.shape != (len(names),) or not (weights >= 0).all() or not 0 < weights.sum() < np.inf:
        raise ValueError(f"prior needs a non-negative weight for each of {names}, not {prior}.")
    with np.errstate(divide="ignore"):
        return np.log(weights)


def _probabilities(logs: Array, errors: Array) -> tuple[Array, Array]:
    """Normalised weights, and their standard errors by the delta method."""
    if np.isnan(logs).any() or not np.isfinite(logs).any():
        return np.full(len(logs), np.nan), np.full(len(logs), np.nan)
    probabilities = np.exp(logs - np.logaddexp.reduce(logs))
    slopes = np.diag(probabilities) - np.outer(probabilities, probabilities)
    return probabilities, np.sqrt(slopes**2 @ errors**2)
