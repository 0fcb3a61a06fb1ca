"""What the plots share: figures in ArviZ's manner, and a panel per sensor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pymc_falsify.graph.contracts import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 40
#: Up to this many measurements with no coordinate are drawn as separate sensors, not as a curve.
MAX_SEPARATE = 40
#: A band with more points than a picture has pixels is merged into this many.
RESOLUTION = 2000
#: Sensors whose values are this many times those of the next smaller ones get their own panel.
MAGNITUDE_GAP = 100
MODEL, NEW, MISS, DATA, GUIDE = "C0", "C1", "#d62728", "0.15", "0.55"


def text(label: Any) -> str:
    """A user's label, which matplotlib would read as mathematics between dollar signs."""
    return str(label).replace("$", r"\$")


def new_figure(
    n_panels: int, width: float = 8, n_columns: int | None = None
) -> tuple["Figure", list["Axes"]]:
    """Colours and fonts come from the active style, as in ArviZ: see `az.style.use`."""
    import matplotlib.pyplot as plt

    if n_panels > MAX_PANELS:
        raise ValueError(
            f"That would be {n_panels} panels, and the limit is {MAX_PANELS}. "
            "Choose some with var_names= or coords=."
        )
    n_columns = n_columns or (1 if n_panels <= 4 else 2 if n_panels <= 12 else 4)
    n_rows = -(-n_panels // n_columns)
    size = (width + 4 * (n_columns - 1), 1.9 + 2.1 * n_rows)
    figure = plt.figure(figsize=size, layout="constrained")
    axes = [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(n_panels)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def add_legend(figure: "Figure") -> None:
    entries = {
        label: handle
        for ax in figure.axes
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    legend = figure.legend(
        entries.values(),
        entries,
        loc="outside upper center",
        ncols=min(len(entries), 4),
        frameon=False,
        fontsize="small",
    )
    for line in legend.get_lines():
        line.set_markersize(6)  # those of a long record are too small to see


def name_ticks(ax: "Axes", names: Array) -> None:
    """Names at the positions 0, 1, ..., or as many of them as can be read."""
    step = -(-len(names) // MAX_SEPARATE)
    labels = [text(name) for name in names[::step]]
    crowded = len(labels) * max(map(len, labels)) > 55
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(np.arange(len(names))[::step], labels, **(slant if crowded else {}))


@dataclass
class Panel:
    """Several values for each of a row of measurements."""

    title: str
    x_label: str
    x: Array
    values: dict[str, Array]
    #: Set where the measurements are separate sensors, which no line should join.
    names: Array | None
    #: What `minimum` and `maximum` are the range of, for a legend.
    sample: str

    @property
    def separate(self) -> bool:
        return self.names is not None and len(self.x) <= 10 * MAX_SEPARATE

    def by_magnitude(self) -> list["Panel"]:
        """Separate sensors, in groups that one axis can show, such as deflections and strains."""
        shown = [v for key, v in self.values.items() if key in ("observed", "best", "maximum")]
        size = np.fmax.reduce(np.abs(shown))
        ordered = np.sort(size[np.isfinite(size) & (size > 0)])
        starts = ordered[1:][ordered[1:] > MAGNITUDE_GAP * ordered[:-1]]
        if self.names is None or not self.separate or not len(starts):
            return [self]
        group = np.searchsorted(starts, size, side="right")
        return [
            replace(
                self,
                x=np.arange(own.sum()),
                values={key: value[own] for key, value in self.values.items()},
                names=self.names[own],
            )
            for own in (group == index for index in range(len(starts), -1, -1))
        ]

    def label(self, ax: "Axes", y_label: str) -> None:
        ax.set(xlabel=text(self.x_label), ylabel=text(y_label))
        if self.names is not None:
            name_ticks(ax, self.names)
        elif self.x.dtype.kind == "M":
            from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

            # Whole dates overlap in a narrow panel.
            ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
            ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        if self.separate:
            ax.set_xlim(-0.6, len(self.x) - 0.4)

    def band(self, ax: "Axes", lower: Array, upper: Array, width: float, **style: Any) -> None:
        if self.separate:
            ax.bar(self.x, upper - lower, width, lower, linewidth=0, **style)
            ax.use_sticky_edges = False
            return
        x = self.x
        if len(x) > 2 * RESOLUTION:
            starts = np.linspace(0, len(x), RESOLUTION, endpoint=False).astype(int)
            x = np.column_stack([x[starts], x[np.append(starts[1:], len(x)) - 1]]).ravel()
            lower = np.fmin.reduceat(lower, starts).repeat(2)
            upper = np.fmax.reduceat(upper, starts).repeat(2)
        ax.fill_between(x, lower, upper, linewidth=0, **style)

    def curve(self, ax: "Axes", y: Array, width: float = 0.5, **style: Any) -> None:
        if self.separate:
            ax.hlines(y, self.x - width / 2, self.x + width / 2, **style)
        else:
            ax.plot(self.x, y, linewidth=1.2, **style)

    def points(self, ax: "Axes", y: Array, **style: Any) -> None:
        size = float(np.clip(40 / np.sqrt(len(self.x)), 1, 5))
        style = {"marker": "o", "markersize": size, "markeredgewidth": 0, **style}
        ax.plot(self.x, y, linestyle="none", rasterized=len(self.x) > 10_000, **style)


def split(
    terms: Mapping[str, xr.Dataset], x: Any, coords: Mapping[str, Any] | None
) -> Iterator[Panel]:
    """The longest axis of each term runs along its panels, and the others count them."""
    if unknown := set(coords or ()) - {dim for data in terms.values() for dim in data.dims}:
        raise ValueError(f"coords has {sorted(unknown)}, which no measurement has as a dimension.")
    for name, data in terms.items():
        data = data.sel({dim: at for dim, at in (coords or {}).items() if dim in data.dims})
        if not data["observed"].ndim:
            data = data.expand_dims({f"{name}_dim_0": 1})
        dims = [str(dim) for dim in data["observed"].dims]
        fitting = [dim for dim in dims if x is None or data.sizes[dim] == np.size(x)]
        if not fitting:
            raise ValueError(
                f"x has {np.size(x)} values but {name!r} has shape {data['observed'].shape}. "
                "Give one per measurement, and choose the terms it is for with var_names=."
            )
        along = max(fitting, key=data.sizes.__getitem__)
        positions = data[along].values if x is None else np.ravel(x)
        counting = np.array_equal(positions, np.arange(len(positions)))
        named = positions.dtype.kind not in "iufM" or (counting and len(positions) <= MAX_SEPARATE)
        order = np.arange(len(positions)) if named else np.argsort(positions, kind="stable")
        x_label = "measurement" if along.startswith(f"{name}_dim_") else along
        others = [dim for dim in dims if dim != along]
        for index in np.ndindex(*(data.sizes[dim] for dim in others)):
            part = data.isel(dict(zip(others, index, strict=True)))
            place = ", ".join(str(part[dim].values) for dim in others)
            yield Panel(
                f"{name}[{place}]" if others else name,
                x_label if x is None else getattr(x, "name", None) or "",
                order if named else positions[order],
                {str(key): array.values[order] for key, array in part.items()},
                positions if named else None,
                data.attrs.get("range", ""),
            )
