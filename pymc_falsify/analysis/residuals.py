"""Do the data bear out the stated errors?"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_falsify import results
from pymc_falsify.analysis import panels
from pymc_falsify.analysis.fits import chosen
from pymc_falsify.analysis.panels import DATA, GUIDE, MISS, MODEL, Panel, text
from pymc_falsify.analysis.prediction import recall_runs
from pymc_falsify.checks.fitted import Fit, model_fits
from pymc_falsify.checks.statistics import LEVEL, check_all
from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import by_draw, labelled
from pymc_falsify.simulators.emulator.stored import emulated_as_in
from pymc_falsify.tables.table import TERM, is_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: The most rows of three panels in one figure, and the most lags in a panel.
MAX_ROWS, PLOTTED_LAGS = 12, 30
_NOTHING_TO_CHECK = (
    "This result has no residuals to check. That needs a deterministic prediction, in a falsifier, "
    "in pf.Likelihood or as the location of a likelihood, and errors with a log CDF."
)


def check_residuals(result: xr.DataTree, model: pm.Model | None = None) -> pd.DataFrame:
    """Test whether the best fit's residuals bear out the stated errors.

    The residuals are whitened under the stated law, and the tests allow for the fitted parameters.
    A right model fails any of them in at most about 2.5% of data sets. A falsifier's errors are
    bounds, so residuals that are smaller than stated pass there.

    Parameters
    ----------
    result : DataTree
        From `falsify` or any sampler. For a falsified class, its closest models are checked.
    model : pm.Model, optional
        By default the one in context. Only a result of PyMC's own samplers needs it.

    Returns
    -------
    pandas.DataFrame
        A row per `term` and `test`: "bias", "scale", "outlier", "autocorrelation", and "input" if
        an `ODE` has an input signal. The `p_value` is adjusted for the number of tests, and a test
        has `passed` if that is at least 0.025. A failed one has a `suggestion`.
    """
    if not isinstance(result, xr.DataTree):
        raise TypeError(f"Pass one result, not a {type(result).__name__}.")
    rows = results.read_record(result).residual_checks if results.is_result(result) else []
    return pd.DataFrame(rows or check_all(_fits(result, model), "posterior" in result.children))


def plot_residual_checks(
    result: xr.DataTree,
    model: pm.Model | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    x: Any = None,
) -> "Figure":
    """The residuals that `check_residuals` tests: in order, as quantiles, and by autocorrelation.

    Under the stated errors they are independent and standard normal, and stay within the grey
    bands. The arguments are those of `plot_fit`.
    """
    checks = check_residuals(result, model)
    if is_table(result):
        scores = {TERM: result["sensors"].to_dataset()["score"]}
    else:
        model = model or pm.Model.get_context(error_if_none=False)
        fits = _fits(result, model)
        scores = {name: labelled(model, {name: fit.residuals})[name] for name, fit in fits.items()}
    shown = [
        (name, panel)
        for name in chosen(list(scores), var_names, model)
        for panel in panels.split({name: xr.Dataset({"observed": scores[name]})}, x, coords)
    ]
    if len(shown) > MAX_ROWS:
        raise ValueError(
            f"That would be {len(shown)} rows of panels, and the limit is {MAX_ROWS}. "
            "Choose some with var_names= or coords=."
        )
    figure, axes = panels.new_figure(3 * len(shown), width=4, n_columns=3)
    for index, (name, panel) in enumerate(shown):
        in_order, quantiles, lags = axes[3 * index : 3 * index + 3]
        failed = checks["test"][(checks["term"] == name) & ~checks["passed"]]
        verdict = f"{name} fails: {', '.join(failed)}" if len(failed) else f"{name} passes"
        in_order.set_title(text(verdict), loc="left", color=MISS if len(failed) else DATA)
        _in_order(in_order, panel)
        _quantiles(quantiles, panel.values["observed"])
        _autocorrelation(lags, panel.values["observed"])
    return figure


@one_call()
def _fits(result: xr.DataTree, model: pm.Model | None) -> dict[str, Fit]:
    if is_table(result):
        raise ValueError("This table's result holds no check of its residuals. Falsify it again.")
    model = model or pm.Model.get_context(error_if_none=False)
    if model is None:
        raise TypeError("Pass the model that was sampled as model=, or call inside its `with`.")
    if "posterior" in result.children:
        values = by_draw(result["posterior"].to_dataset())
    elif "closest" in result.children:
        values = {str(name): a.values for name, a in result["closest"].to_dataset().items()}
    else:
        raise ValueError("This result holds no model, so it has no residuals.")
    if absent := [rv.name for rv in model.free_RVs if rv.name not in values]:
        raise ValueError(f"The result has no draws of {absent}. Pass the model that was sampled.")
    recall_runs(result, [*model.observed_RVs, *model.potentials])
    accuracy = results.read_record(result).solver_accuracy if results.is_result(result) else 1.0
    with emulated_as_in(result, [*model.observed_RVs, *model.potentials]):
        fits = model_fits(model, values, accuracy)
    if not fits:
        raise ValueError(_NOTHING_TO_CHECK)
    return fits


def _reach(count: int) -> float:
    """What the largest of `count` standard normal values seldom exceeds."""
    from scipy.special import ndtri

    return -ndtri(LEVEL / 4 / max(count, 1))


def _in_order(ax: "Axes", panel: Panel) -> None:
    scores = panel.values["observed"]
    reach = _reach(int(np.count_nonzero(~np.isnan(scores))))
    ax.axhspan(-reach, reach, color=GUIDE, alpha=0.2, linewidth=0)
    panel.points(ax, scores, color=MODEL)
    panel.label(ax, f"whitened residual of {panel.title}")


def _quantiles(ax: "Axes", scores: Array) -> None:
    from scipy.special import betaincinv, ndtri

    ordered = np.sort(scores[~np.isnan(scores)])
    n = len(ordered)
    # Every rank in the tails, and enough of the others.
    half = np.geomspace(1, max(n, 1), min(n, panels.RESOLUTION)).round().astype(int)
    ranks = np.union1d(half, n + 1 - half) if n > panels.RESOLUTION else np.arange(1, n + 1)
    expected = ndtri((ranks - 0.5) / n)
    band = (ndtri(betaincinv(ranks, n + 1 - ranks, tail)) for tail in (0.001, 0.999))
    ax.fill_between(expected, *band, color=GUIDE, alpha=0.2, linewidth=0)
    ax.plot(expected, ordered[ranks - 1], ".", color=MODEL, markersize=4)
    ax.set(xlabel="normal quantile", ylabel="sorted residual")


def _autocorrelation(ax: "Axes", scores: Array) -> None:
    count, known = int(np.count_nonzero(~np.isnan(scores))), np.nan_to_num(scores)
    lags = np.arange(1, min(PLOTTED_LAGS, len(known) // 2) + 1)
    products = np.array([known[lag:] @ known[:-lag] for lag in lags])
    reach = min(1, _reach(len(lags)) / np.sqrt(max(count, 1)))
    ax.axhspan(-reach, reach, color=GUIDE, alpha=0.2, linewidth=0)
    ax.bar(lags, products / max(known @ known, 1e-300), 0.6, color=MODEL)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="lag", ylabel="autocorrelation")
