"""A picture of how well an emulator predicts."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from pymc_falsify.analysis import panels
from pymc_falsify.analysis.panels import GUIDE, MISS, MODEL, text
from pymc_falsify.simulators.emulator import Emulator
from pymc_falsify.simulators.emulator.stored import stored_surrogates
from pymc_falsify.simulators.emulator.validation import INTERVAL, held_out, summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

N_COLUMNS = 3


def plot_emulator(source: Emulator | xr.DataTree, n_outputs: int = 6) -> "Figure":
    """Predicted against real runs, each predicted by a fit that has not seen it.

    The bars are the stated 95% intervals, and a run that its bar misses is red. Runs are held out
    as in `Emulator.validate`.

    Parameters
    ----------
    source : Emulator or DataTree
        Or a result of `sample(emulate=True)`, also one that did not converge.
    n_outputs : int
        How many outputs of each emulator to show. They are those that it predicts the worst.
    """
    is_table = isinstance(source, Emulator)
    if isinstance(source, Emulator):
        surrogates = [source.surrogate]
    elif not (surrogates := stored_surrogates(source) if isinstance(source, xr.DataTree) else []):
        raise ValueError("Pass a pf.Emulator, or a result of pf.sample(emulate=True).")
    if n_outputs < 1:
        raise ValueError(f"n_outputs must be 1 or more, not {n_outputs!r}.")
    shown = []
    for number, found in enumerate(map(held_out, surrogates)):
        table = summary(found).sort_values("relative_rmse", ascending=False, kind="stable")
        for output, row in table.head(n_outputs).iterrows():
            name = f"output {source.outputs[output] if is_table else output}"
            name = f"emulator {number}, {name}" if len(surrogates) > 1 else name
            error, coverage = row["median_error"], row["coverage"]
            title = f"{name}: median error {error:.2g}, {coverage:.0%} covered"
            shown.append((title, [values[:, output] for values in found]))
    figure, axes = panels.new_figure(len(shown), width=4.5, n_columns=min(len(shown), N_COLUMNS))
    for ax, (title, (real, predicted, stated)) in zip(axes, shown, strict=True):
        missed = np.abs(predicted - real) > INTERVAL * stated
        ax.axline((real[0], real[0]), slope=1, color=GUIDE, linewidth=0.8)
        for rows, color, label in ((~missed, MODEL, "covered"), (missed, MISS, "missed")):
            if rows.any():
                ax.errorbar(
                    real[rows],
                    predicted[rows],
                    INTERVAL * stated[rows],
                    label=label,
                    fmt="o",
                    ms=3,
                    lw=0.7,
                    color=color,
                )
        ax.set_title(text(title), loc="left", fontsize="medium")
        ax.set(xlabel="real run", ylabel="predicted")
    panels.add_legend(figure)
    return figure
