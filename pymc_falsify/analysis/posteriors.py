"""Falsification beside exact Bayes: start NUTS from a result, and tabulate the differences."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_falsify import results
from pymc_falsify._compat import QuadPotentialFull
from pymc_falsify.analysis.prediction import posterior_of
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import by_draw, transformed_draws


def start_from(
    idata: xr.DataTree,
    chains: int = 4,
    *,
    model: pm.Model | None = None,
    nuts_sampler: str = "pymc",
    target_accept: float = 0.97,
) -> dict[str, Any]:
    """Keywords that start NUTS where a result found the mass: `pm.sample(**start_from(idata))`.

    From wide priors, chains on an oscillator often stick in a wrong mode. These start at draws of
    `idata`, without the jitter that would throw them out again. Variables that `idata` lacks,
    such as a free σ, keep their usual start. If it lacks none, its covariance is the mass matrix.

    Parameters
    ----------
    idata : DataTree
        A result with the same parameter names, under a falsifier or a likelihood.
    chains : int
    model : pm.Model, optional
        The model that NUTS will sample. By default the one in context.
    nuts_sampler : {"pymc", "nutpie"}
        nutpie takes a single start for all its chains, and learns its own mass matrix.
    target_accept : float
        High, since these posteriors are thin and curved. At 0.9 an oscillator's chains diverge.
    """
    if nuts_sampler not in ("pymc", "nutpie"):
        raise ValueError(f'nuts_sampler must be "pymc" or "nutpie", not {nuts_sampler!r}.')
    model, posterior = pm.modelcontext(model), posterior_of(idata)
    names = [rv.name for rv in model.free_RVs if rv.name in posterior]
    if not names:
        raise ValueError(f"The result has {list(posterior)}, none of which is free in this model.")
    n_draws = posterior.sizes["draw"]
    draws = [
        posterior.isel(chain=chain % posterior.sizes["chain"], draw=chain * n_draws // chains)
        for chain in range(chains)
    ]
    starts = [{name: draw[name].values for name in names} for draw in draws]
    keywords = {"chains": chains, "nuts_sampler": nuts_sampler, "initvals": starts}
    if nuts_sampler == "nutpie":
        keywords |= {"initvals": starts[0], "compile_kwargs": {"jitter_rvs": set()}}
    elif len(names) == len(model.free_RVs) == len(model.continuous_value_vars):
        # Physical parameters are strongly correlated, which a diagonal mass matrix cannot follow.
        columns = [a.reshape(len(a), -1) for a in transformed_draws(model, by_draw(posterior))]
        mass = QuadPotentialFull(np.atleast_2d(np.cov(np.hstack(columns).T)))
        step = pm.NUTS(model.value_vars, potential=mass, target_accept=target_accept, model=model)
        return {**keywords, "step": step}
    else:
        keywords["init"] = "adapt_diag"
    return {**keywords, "target_accept": target_accept}


def compare_posteriors(
    idatas: Mapping[str, xr.DataTree],
    reference: str | xr.DataTree,
    var_names: Sequence[str] | None = None,
) -> pd.DataFrame:
    """How far several posteriors lie from a reference one, such as exact Bayes.

    Parameters
    ----------
    idatas : dict
        Results by name, from any PyMC sampler.
    reference : str or DataTree
        One of those names, or another result.
    var_names : sequence of str, optional
        By default, all that a result shares with the reference.

    Returns
    -------
    pandas.DataFrame
        A row per result and scalar: `mean`, `sd`, the `shift` of the mean in reference standard
        deviations, `sd_ratio`, the `overlap` of the two marginal densities (1 if equal, less
        sampling noise of a few per cent; 0 if disjoint), and `n_simulations`, which for NUTS is
        the gradient evaluations that the result records.
    """
    if isinstance(reference, str):
        if reference not in idatas:
            raise ValueError(f"The reference {reference!r} is not among {list(idatas)}.")
        reference = idatas[reference]
    base = _scalars(posterior_of(reference), var_names)
    rows = {}
    for name, idata in idatas.items():
        own = _scalars(posterior_of(idata), var_names)
        if not own.keys() & base.keys():
            raise ValueError(f"{name!r} shares no variable with the reference.")
        for label in (label for label in own if label in base):
            with np.errstate(divide="ignore", invalid="ignore"):
                rows[name, label] = {
                    "mean": own[label].mean(),
                    "sd": own[label].std(),
                    "shift": (own[label].mean() - base[label].mean()) / base[label].std(),
                    "sd_ratio": own[label].std() / base[label].std(),
                    "overlap": _overlap(own[label], base[label]),
                    "n_simulations": _simulations(idata),
                }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["result", "parameter"])


def _scalars(posterior: xr.Dataset, var_names: Sequence[str] | None) -> dict[str, Array]:
    scalars = {}
    names = [var_names] if isinstance(var_names, str) else var_names
    for name in names or map(str, posterior):
        if name not in posterior:
            raise ValueError(f"A result has no variable {name!r}, only {list(posterior)}.")
        array = posterior[name].transpose(..., "chain", "draw")
        labels = [array[dim].values for dim in array.dims[:-2]]
        for index in np.ndindex(array.shape[:-2]):
            place = ", ".join(str(along[i]) for along, i in zip(labels, index, strict=True))
            scalars[f"{name}[{place}]" if index else str(name)] = array.values[index].ravel() * 1.0
    return scalars


def _overlap(first: Array, second: Array) -> float:
    """The integral of the smaller density, on bins that resolve both however narrow one is."""
    levels = np.linspace(0, 1, int(min(len(first), len(second)) ** (1 / 3)) + 2)
    edges = np.unique(np.concatenate([np.quantile(first, levels), np.quantile(second, levels)]))
    shares = [
        np.bincount(np.searchsorted(edges, draws), minlength=len(edges)) / len(draws)
        for draws in (first, second)
    ]
    return float(np.minimum(*shares).sum())


def _simulations(idata: xr.DataTree) -> float:
    if results.is_result(idata):
        return results.evidence(idata).n_simulations
    groups = [group for name, group in idata.children.items() if name.endswith("sample_stats")]
    return sum(int(group["n_steps"].sum()) for group in groups if "n_steps" in group) or np.nan
