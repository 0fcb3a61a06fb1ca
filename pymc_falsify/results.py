"""What a result holds, and how it is read back.

A result is an ordinary ArviZ `DataTree`. Our part of it lives in `sample_stats`, the one group
that `pm.sample_smc` lets a kernel fill: an estimate per chain as variables, and a JSON `Record`
and the format version as attributes. `docs/results.md` describes the format.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pymc_falsify.graph.contracts import Array, Rule

FORMAT_VERSION = 1
VERSION_KEY = "pymc_falsify_format_version"
RECORD_KEY = "pymc_falsify_record"
#: An attribute of its own, which a result of the same format may lack.
CHECKS_KEY = "pymc_falsify_residual_checks"
#: Chains further apart than this many standard errors did not sample the same thing.
MAX_DISAGREEMENT = 5.0
#: An emulator's error beyond this is too far from Gaussian for a standard error to describe.
MAX_EMULATOR_SE = 0.5

type Identity = list[dict[str, str]]
type Verdict = Literal["survives", "falsified", "no survivor", "not converged"]


class ModelFalsified(Exception):
    """No model of the class survives. `.result` holds the closest ones, and no `posterior`."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result: xr.DataTree = result


class NotConverged(Exception):
    """The run reached no answer. `.result` holds the work so far, and no `posterior`.

    From `sample_classes`, `.results` holds every class's result.
    """

    def __init__(
        self, message: str, result: Any = None, results: dict[str, xr.DataTree] | None = None
    ) -> None:
        super().__init__(message)
        self.result: xr.DataTree = result
        self.results = results


@dataclass(frozen=True)
class Evidence:
    """The prior mean of a model's terms: for indicators, the share of the prior that survives.

    Attributes
    ----------
    log_evidence : float
        Its logarithm, -inf when nothing survives.
    se : float
        The standard error of `log_evidence`: that of Monte Carlo, and of any emulator.
    n_simulations : int
        Simulations spent, over all chains.
    log_upper_bound : float or None
        When none of a fixed set of draws survived, a 95% upper bound on the log evidence.
    emulator_se : float or None
        The part of `se` that is due to an emulator, and that only more runs can reduce.
    emulator_share : float or None
        The share of the posterior that rests on an emulator's error, and could move with more runs.
    """

    log_evidence: float
    se: float
    n_simulations: int
    log_upper_bound: float | None = None
    emulator_se: float | None = None
    emulator_share: float | None = None


@dataclass
class ChainStats:
    """One chain's share of the estimate."""

    log_marginal_likelihood: float
    log_marginal_likelihood_se: float
    n_simulations: int
    effective_size: float = 0.0
    distinct_draws: int = 0
    pareto_k: float = np.nan
    largest_weight: float = np.nan


@dataclass
class Record:
    """What a run concluded, and what its evidence means."""

    verdict: Verdict
    method: str
    identity: Identity
    message: str = ""
    #: Spent before the chains began, and so in none of their counts.
    n_shared_simulations: int = 0
    n_diverged: int = 0
    n_unfinished: int = 0
    solver_accuracy: float = 1.0
    log_upper_bound: float | None = None
    #: See `Evidence`. The chains' standard errors leave the emulator's out.
    emulator_se: float | None = None
    emulator_share: float | None = None
    #: Columns of the tables that `evidence_path` and `run_history` return.
    path: dict[str, list[float]] = field(default_factory=dict)
    history: dict[str, list[float]] = field(default_factory=dict)
    #: The rows of the table that `check_residuals` returns.
    residual_checks: list[dict[str, Any]] = field(default_factory=list)

    def as_attrs(self) -> dict[str, Any]:
        fields = asdict(self)
        checks = json.dumps(fields.pop("residual_checks"))
        # Version 0.1.0 refuses these fields, which is right only where it would miss an error.
        if self.emulator_se is None:
            del fields["emulator_se"], fields["emulator_share"]
        return {VERSION_KEY: FORMAT_VERSION, RECORD_KEY: json.dumps(fields), CHECKS_KEY: checks}


def build(
    record: Record, chains: Sequence[ChainStats], groups: Mapping[str, xr.Dataset]
) -> xr.DataTree:
    rows = [asdict(chain) for chain in chains]
    stats = xr.Dataset(
        {name: ("chain", [row[name] for row in rows]) for name in rows[0]},
        coords={"chain": np.arange(len(rows))},
        attrs=record.as_attrs(),
    )
    filled = {name: group for name, group in groups.items() if group.data_vars}
    tree = xr.DataTree.from_dict({**filled, "sample_stats": stats})
    tree.attrs[VERSION_KEY] = FORMAT_VERSION
    return tree


def is_result(idata: object) -> bool:
    stats = idata.children.get("sample_stats") if isinstance(idata, xr.DataTree) else None
    return stats is not None and RECORD_KEY in stats.attrs


def read_record(idata: xr.DataTree) -> Record:
    if not is_result(idata):
        raise ValueError(
            "This is not a pymc-falsify result, so it has no evidence with an error bar. "
            "Sample the model with pf.sample() or pm.sample_smc(kernel=pf.SMC)."
        )
    stats = idata["sample_stats"]
    if (version := int(stats.attrs[VERSION_KEY])) > FORMAT_VERSION:
        raise ValueError(
            f"This result has format {version}, and this pymc-falsify reads up to "
            f"{FORMAT_VERSION}. Upgrade pymc-falsify."
        )
    checks = json.loads(stats.attrs.get(CHECKS_KEY, "[]"))
    return Record(**json.loads(stats.attrs[RECORD_KEY]), residual_checks=checks)


def evidence(idata: xr.DataTree) -> Evidence:
    """The log evidence of a result, with its standard error.

    Raises
    ------
    NotConverged
        If the run did not finish, or its chains disagree.
    """
    record = read_record(idata)
    if record.verdict == "not converged":
        raise NotConverged(f"This run has no evidence. {record.message}", idata)
    logs, errors, spent = (
        np.ravel(idata["sample_stats"][name]).astype(float)
        for name in ("log_marginal_likelihood", "log_marginal_likelihood_se", "n_simulations")
    )
    n_simulations = int(spent.sum()) + record.n_shared_simulations
    if record.verdict != "survives":
        return Evidence(-np.inf, 0.0, n_simulations, record.log_upper_bound)
    log_evidence, se = pool(logs, errors)
    ratios = np.exp(logs - log_evidence)
    if (np.abs(ratios - 1) > MAX_DISAGREEMENT * errors * np.maximum(ratios, 1)).any():
        raise NotConverged(
            f"The chains disagree: their log evidences are {logs.round(2).tolist()}, with standard "
            f"errors of {errors.round(3).tolist()}. Sample again with more particles.",
            idata,
        )
    se = float(np.hypot(se, record.emulator_se or 0))
    return Evidence(
        log_evidence, se, n_simulations, None, record.emulator_se, record.emulator_share
    )


def pool(log_evidences: Array, errors: Array) -> tuple[float, float]:
    """The log of the mean of independent estimates, and its standard error."""
    values = np.exp(log_evidences - log_evidences.max())
    se = np.sqrt(np.square(values * errors).sum()) / values.sum()
    return float(log_evidences.max() + np.log(values.mean())), float(se)


def path_table(
    rule: Rule, settings: Sequence[float], log_evidences: Sequence[float], errors: Sequence[float]
) -> dict[str, list[float]]:
    columns = {rule.setting_name: settings, "log_evidence": log_evidences, "se": errors}
    return {name: [float(value) for value in column] for name, column in columns.items()}


def evidence_path(idata: xr.DataTree) -> pd.DataFrame:
    """`log_evidence` and `se` at each φ or tolerance that the run measured, strictest first.

    NaN marks a threshold at which the evidence could not be measured.
    """
    path = pd.DataFrame(read_record(idata).path)
    if path.empty:
        raise ValueError(
            "This result has no evidence against φ or tolerance. That needs a converged run of a "
            "model with exactly one falsifier."
        )
    return path.set_index(path.columns[0])


def run_history(idata: xr.DataTree) -> pd.DataFrame:
    """A row for each level that the population passed, with its rough log evidence."""
    return pd.DataFrame(read_record(idata).history)


def describe_data(values: Array) -> str:
    """A short text that is equal for equal measurements, whatever their type or last digits."""
    present = np.asarray(values, dtype=float).ravel()
    present = present[~np.isnan(present)]
    mantissas, exponents = np.frexp(present.astype(np.float64) + 0.0)
    rounded = np.ldexp(np.round(mantissas * 2**30), exponents - 30)
    return f"{len(present)} values (digest {hashlib.sha256(rounded.tobytes()).hexdigest()[:12]})"


def describe_term(rule: Rule, observed: Array) -> dict[str, str]:
    return {**rule.identity(observed), "data": describe_data(observed)}


def make_identity(terms: Identity, exact_data: Sequence[Array]) -> Identity:
    """Exact likelihoods compare whatever their form, and however their data are split up."""
    if exact_data:
        pooled = np.sort(np.concatenate([np.ravel(values) for values in exact_data]))
        terms = [*terms, {"rule": "an exact likelihood", "data": describe_data(pooled)}]
    return sorted(terms, key=lambda term: (term.get("data", ""), sorted(term.items())))


def identity_difference(first: Identity, second: Identity) -> str | None:
    """Why two evidences cannot be compared, or None if they can."""
    if len(first) != len(second):
        rules = [[term["rule"] for term in identity] for identity in (first, second)]
        return f"their terms differ: {rules[0]} against {rules[1]}"
    for one, other in zip(first, second, strict=True):
        for key in dict.fromkeys(["data", "rule", *one, *other]):
            if one.get(key) != other.get(key):
                label = "error law" if key == "errors" else key
                return f"they differ in {label}: {one.get(key)} against {other.get(key)}"
    return None
