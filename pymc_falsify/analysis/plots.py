"""Pictures that ArviZ does not have. Each returns its matplotlib figure."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_falsify import results
from pymc_falsify.analysis import panels
from pymc_falsify.analysis.comparison import ClassPrior, compare_path
from pymc_falsify.analysis.fits import fits
from pymc_falsify.analysis.panels import DATA, GUIDE, MISS, MODEL, NEW, Panel, text
from pymc_falsify.analysis.verdicts import parameter_lines

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: The most runs of one kind that `plot_survivors` draws.
MAX_LINES = 1500
#: Sensors whose scales differ by this factor cannot be read on one axis.
MAX_CONTRAST = 20


def plot_fit(
    idata: xr.DataTree,
    model: pm.Model | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    x: Any = None,
    prob: float = 0.9,
    expression: Any = None,
    errors: Any = None,
) -> "Figure":
    """The measurements, with the credible band and the range of the predictions.

    A result without survivors shows its closest model.

    Parameters
    ----------
    idata : DataTree
        From `falsify` or any PyMC sampler.
    model : pm.Model, optional
        By default the one in context. A result of `falsify` needs none.
    var_names : str or sequence of str, optional
        The terms or observed variables to show; by default all.
    coords : dict, optional
        Labels to select along their dimensions, such as `{"sensor": ["roof"]}`.
    x : array_like, optional
        Where each measurement lies, such as its time. By default the model's coordinates.
    prob : float
        The probability within the equal-tailed band.
    expression : tensor, str or callable, optional
        The prediction, as for `predict`. By default a term's own, or an ordinary likelihood's mean.
    errors : True or error law, optional
        Adds the band of a new measurement: under each term's own errors, or under these.
    """
    terms = fits(idata, model, var_names, expression, prob, errors)
    shown = [part for panel in panels.split(terms, x, coords) for part in panel.by_magnitude()]
    figure, axes = panels.new_figure(len(shown))
    for panel, ax in zip(shown, axes, strict=True):
        values = panel.values
        if "median" in values:
            if "new_lower" in values:
                new, label = (
                    (values["new_lower"], values["new_upper"]),
                    f"{100 * prob:g}% of new measurements",
                )
                panel.band(ax, *new, 0.7, color=NEW, alpha=0.3, label=label)
            _range(ax, panel, 0)
            band = values["band_lower"], values["band_upper"]
            panel.band(ax, *band, 0.3, color=MODEL, alpha=0.5, label=f"{100 * prob:g}% band")
            panel.curve(ax, values["median"], color=MODEL, label="median", zorder=3)
        else:
            panel.curve(ax, values["best"], color=MODEL, label="closest model", zorder=3)
        layer = 4 if len(panel.x) <= panels.RESOLUTION else 0.5  # a cloud would hide the bands
        colour = DATA if layer > 1 else GUIDE
        panel.points(ax, values["observed"], color=colour, label="measured", zorder=layer)
        _mark_misses(ax, panel, values["observed"], idata)
        panel.label(ax, panel.title)
    panels.add_legend(figure)
    return figure


def plot_residuals(
    idata: xr.DataTree,
    model: pm.Model | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    x: Any = None,
) -> "Figure":
    """Prediction − measurement against the falsifier's bounds, with a cross on each miss.

    The points are the residuals of the survivor that fits each term best, or of the closest model
    when none survives. An exact likelihood has no bounds, and shows the median residuals. The
    arguments are those of `plot_fit`. Sensors whose bounds differ widely, as those of different
    units do, are each drawn in units of their own.
    """
    shown = list(panels.split(fits(idata, model, var_names), x, coords))
    figure, axes = panels.new_figure(len(shown))
    for panel, ax in zip(shown, axes, strict=True):
        unit = _scale_to_bounds(panel)
        values = panel.values
        ax.axhline(0, color="0.85", linewidth=0.8, zorder=0)
        label = "closest model"
        if "median" in values:
            _range(ax, panel, values["observed"])
            label = "best survivor" if "best" in values else "median"
        for side in ("lower", "upper"):
            if side in values:
                _bound(ax, panel, values[side])
        residual = values.get("best", values.get("median")) - values["observed"]
        panel.points(ax, residual, color=MODEL, label=label, zorder=3)
        _mark_misses(ax, panel, residual, idata)
        panel.label(ax, f"residual of {panel.title}{unit}")
    panels.add_legend(figure)
    return figure


def _scale_to_bounds(panel: Panel) -> str:
    """Divide each sensor's values by its own scale if one axis cannot show all, and say so."""
    values = panel.values
    if "lower" in values:
        unit, sizes = "bound", [values["lower"], values["upper"]]
    else:
        ends = [values[end] for end in ("minimum", "maximum", "best") if end in values]
        unit, sizes = "largest", [end - values["observed"] for end in ends]
    scale = np.fmax.reduce(np.abs(sizes))
    known = np.isfinite(scale) & (scale > 0)
    # The residuals of a curve share their units, and only its bounds can say otherwise.
    comparable = panel.names is not None or (unit == "bound" and known.all())
    if not comparable or not known.any() or scale[known].max() < MAX_CONTRAST * scale[known].min():
        return ""
    own = np.abs(values.get("best", values["observed"]) - values["observed"])
    scale = np.where(known, scale, np.where(own > 0, own, 1))
    panel.values = {name: value / scale for name, value in values.items()}
    return f" ÷ {unit}"


def _range(ax: "Axes", panel: Panel, origin: Any) -> None:
    lower, upper = (panel.values[end] - origin for end in ("minimum", "maximum"))
    panel.band(ax, lower, upper, 0.5, color=MODEL, alpha=0.2, label=panel.sample)


def _bound(ax: "Axes", panel: Panel, bound: Any) -> None:
    known = bound[np.isfinite(bound)]
    # Bounds by rank jump about, and a line through them would hide the residuals.
    smooth = len(known) > 1 and np.abs(np.diff(known)).sum() <= 0.02 * np.abs(known).sum()
    if panel.separate or (smooth and 2 * len(known) > len(bound)):
        panel.curve(ax, bound, 0.8, color=DATA, label="bounds")
    else:
        panel.points(ax, bound, color=GUIDE, marker="_", markeredgewidth=1, label="bounds")


def _mark_misses(ax: "Axes", panel: Panel, heights: Any, idata: xr.DataTree) -> None:
    """Under the likelihood rules a survivor may miss a bound, which then falsifies nothing."""
    values = panel.values
    if "lower" not in values or "posterior" in idata.children:
        return
    residual = values["best"] - values["observed"]
    missed = (residual < values["lower"]) | (residual > values["upper"])
    if missed.any():
        size = float(np.clip(60 / np.sqrt(missed.sum()), 2, 9))
        style: dict[str, Any] = {
            "color": MISS,
            "markersize": size,
            "zorder": 5,
            "rasterized": size == 2,
        }
        ax.plot(panel.x[missed], heights[missed], "x", label="beyond its bound", **style)


def plot_survivors(
    result: xr.DataTree,
    var_names: Sequence[str] | pm.Model | None = None,
    *,
    model: pm.Model | None = None,
) -> "Figure":
    """A parallel-axis plot of the survivors, over a table's falsified runs or a model's prior.

    Each axis spans all runs in its own units, so it shows how much the measurements have ruled
    out. (`az.plot_parallel` shows the survivors alone, on one scale.) Without survivors it shows
    the nearest runs. Of many runs it draws a random 1,500 of each kind, and the extremes.

    Parameters
    ----------
    result : DataTree
        From `falsify`, with `parameters`, or from a sampler.
    var_names : sequence of str, optional
        The parameters to show, in order; by default all. The model may stand here instead.
    model : pm.Model, optional
        By default the one in context. Without one, a sampled result is drawn without its prior.
    """
    from matplotlib.collections import LineCollection

    # The other plots take the model second, so this one accepts it there too.
    if isinstance(var_names, pm.Model):
        var_names, model = None, var_names
    kinds = parameter_lines(result, model)
    known = [str(name) for name in next(iter(kinds.values()))]
    wanted = [var_names] if isinstance(var_names, str) else [str(n) for n in var_names or known]
    entries = {
        name: [name] if name in known else [own for own in known if own.startswith(f"{name}[")]
        for name in wanted
    }
    if unknown := [name for name, own in entries.items() if not own]:
        raise ValueError(f"There are no parameters {unknown}, only {known}.")
    names = [entry for own in entries.values() for entry in own]
    values = np.vstack([table[names].to_numpy(float) for table in kinds.values()])
    least, most = np.fmin.reduce(values), np.fmax.reduce(values)

    figure, [ax] = panels.new_figure(1, width=min(max(8, 0.9 * len(names)), 30))
    places = np.arange(len(names)) if len(names) > 1 else np.array([-0.2, 0.2])
    for label, table in kinds.items():
        colour, width = {"surviving": (MODEL, 1.8), "nearest": (MISS, 1.2)}.get(label, ("0.7", 0.6))
        lines = table[names].to_numpy(float)
        if len(lines) > MAX_LINES:
            some = np.random.default_rng(0).choice(len(lines), MAX_LINES, replace=False)
            lines = lines[np.r_[some, lines.argmin(axis=0), lines.argmax(axis=0)]]
        heights = np.full(lines.shape, 0.5)
        np.divide(lines - least, most - least, out=heights, where=most > least)
        vertices: Any = np.stack(np.broadcast_arrays(places, heights), axis=-1)
        alpha = float(np.clip(4 / np.sqrt(len(lines) + 1), 0.12, 0.9))
        ax.add_collection(LineCollection(vertices, color=colour, linewidth=width, alpha=alpha))
        ax.plot([], [], color=colour, label=f"{label} ({len(table):,})")
    for place, (low, high) in enumerate(zip(least, most, strict=True)):
        ax.plot([place, place], [0, 1], color=DATA, linewidth=0.8)
        ax.text(place, -0.02, f"{low:.4g}", ha="center", va="top", fontsize="small")
        ax.text(place, 1.02, f"{high:.4g}", ha="center", va="bottom", fontsize="small")
    panels.name_ticks(ax, np.array(names))
    ax.set(xlim=(-0.3, len(names) - 0.7), ylim=(-0.1, 1.1), yticks=[])
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    ax.grid(False)
    panels.add_legend(figure)
    return figure


def plot_class_probabilities(
    idatas: Mapping[str, xr.DataTree], prior: ClassPrior = None
) -> "Figure":
    """Each class's probability against φ or tolerance, from `compare_path`.

    A gap marks a threshold at which every class is falsified, or one could not be measured.
    """
    path = compare_path(idatas, prior).sort_index()
    figure, [ax] = panels.new_figure(1)
    markers = "osD^vP"
    lines = [
        ax.plot(path.index, path.iloc[:, i], marker=markers[i % len(markers)], clip_on=False)[0]
        for i in range(path.shape[1])
    ]
    if path.index.name == "phi":
        ax.set(xscale="logit", xlabel="φ")
    else:
        ax.set(xscale="log", xlabel=text(path.index.name))
    if len(path) <= 8:
        ax.set_xticks(path.index, [f"{setting:g}" for setting in path.index])
        ax.minorticks_off()
    ax.set(ylim=(-0.03, 1.03), ylabel="class probability")
    labels = [text(name) for name in path.columns]
    figure.legend(lines, labels, loc="outside right upper", frameon=False, fontsize="small")
    return figure


def plot_progress(idata: xr.DataTree) -> "Figure":
    """How the tempering went, from `run_history`: a line per search, against simulations.

    It shows each term's largest discrepancy falling to its goal, any tempering, and the rough log
    evidence. It also takes the `.result` of `ModelFalsified` and `NotConverged`.
    """
    record, history = results.read_record(idata), results.run_history(idata)
    if history.empty:
        raise ValueError(
            f"This result ({record.method}, {record.verdict}) passed no tempering level, so there "
            "is no progress to draw."
        )
    shown = {
        column: f"discrepancy of {column.removeprefix('threshold_')}"
        for column in history
        if column.startswith("threshold_")
    }
    if history["beta"].between(0, 1, inclusive="neither").any():
        shown["beta"] = "tempering β"
    shown["log_evidence"] = "rough log evidence"
    figure, axes = panels.new_figure(len(shown))
    for (column, label), ax in zip(shown.items(), axes, strict=True):
        for index, (_, search) in enumerate(history.groupby("search")):
            spent = search["n_simulations"]
            ax.plot(spent, search[column], ".-", color=f"C{index}", label=f"search {index + 1}")
        if column.startswith("threshold_"):
            goal = history[column.replace("threshold_", "goal_", 1)].iloc[0]
            ax.axhline(goal, color=DATA, linestyle="--", linewidth=1, label="goal")
        if column != "log_evidence" and (history[column] > 0).any():
            ax.set_yscale("log", nonpositive="mask")
        if ax is not axes[0]:
            ax.sharex(axes[0])
        ax.set_ylabel(text(label))
    if record.verdict == "survives":
        final = results.evidence(idata).log_evidence
        axes[-1].axhline(final, color=GUIDE, linestyle=":", label="final estimate")
    axes[-1].set_xlabel(f"simulations (verdict: {record.verdict})")
    axes[-1].xaxis.set_major_formatter("{x:,.0f}")
    panels.add_legend(figure)
    return figure
