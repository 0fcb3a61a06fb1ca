"""The picture of a layout of sensors."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pymc_falsify.analysis import panels
from pymc_falsify.analysis.panels import MODEL

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MEASURES = {
    "survivors": "share of runs that survive",
    "confusion": "probability of wrong classes",
    "target_width": "range of the target",
}


def plot_placement(layout: pd.DataFrame) -> "Figure":
    """What each further sensor of `place_sensors` gains, with the spread over possible tests.

    Where a curve turns upwards, a sensor widens the others' bounds by more than it tells.
    """
    if not isinstance(layout, pd.DataFrame) or "survivors_se" not in layout:
        raise TypeError("Pass the DataFrame that pf.place_sensors returns.")
    shown = [name for name in MEASURES if name in layout]
    figure, axes = panels.new_figure(len(shown))
    places = np.arange(len(layout))
    for name, ax in zip(shown, axes, strict=True):
        spread = layout[f"{name}_q05"], layout[f"{name}_q95"]
        ax.vlines(places, *spread, color=MODEL, alpha=0.25, linewidth=8, label="90% of tests")
        error, label = 2 * layout[f"{name}_se"], "mean ± 2 Monte Carlo errors"
        ax.errorbar(places, layout[name], error, color=MODEL, marker="o", label=label)
        panels.name_ticks(ax, np.array([f"{i}: {own}" for i, own in enumerate(layout.index, 1)]))
        ax.set(ylabel=MEASURES[name], ylim=(0, None), xlim=(-0.5, len(layout) - 0.5))
    axes[-1].set_xlabel("number of sensors: the one added")
    panels.add_legend(figure)
    return figure
