"""A table of finished runs as a forward model."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import Shape
from pymc_falsify.graph.uncertainty import uncertain_nodes
from pymc_falsify.simulators.emulator.ops import EmulatorOp
from pymc_falsify.simulators.emulator.surrogate import Runs, Surrogate
from pymc_falsify.simulators.emulator.validation import held_out, summary
from pymc_falsify.simulators.external.layout import Layout, flat_arrays, flat_tensors, labels
from pymc_falsify.tables.columns import as_table, has_row_labels, names, rows_like

#: A prediction costs the square of the number of runs, and the fit their cube.
MAX_RUNS = 5000
MAX_PARAMETERS = 50
MAX_OUTPUTS = 100_000
#: `simulate` warns this far outside the runs, in units of their range.
NOTABLE_EXCESS = 0.1
BLOCK_ROWS = 1024


class Emulator:
    """A forward model that is fitted to finished runs, and knows how wrong it may be.

    Call the result with parameters by name to get a PyTensor variable, as for an `External`. Every
    term that this variable feeds allows for the emulator's error.

    Parameters
    ----------
    parameters : DataFrame or dict
        A row per run and a column per parameter. The columns `k[0]`, `k[1]` and so on are the
        entries of an array `k`.
    predictions : DataFrame or array_like
        A row per run and a column per output. A row with NaN is a run that has no solution, and
        the models around it are falsified. Leave out a run that is merely missing.

    Examples
    --------
    >>> ei = np.linspace(1, 4, 12)
    >>> beam = pf.Emulator({"ei": ei}, np.array([1.0, 8.0]) / (3 * ei[:, None]))
    >>> beam.simulate(ei=2.0).round(3)
    array([0.167, 1.333])
    """

    def __init__(self, parameters: Any, predictions: Any) -> None:
        inputs = as_table(parameters, "parameters")
        if isinstance(predictions, np.ndarray) and predictions.ndim > 2:
            self.shape: Shape = predictions.shape[1:]
            outputs = as_table(predictions.reshape(len(predictions), -1), "predictions")
        else:
            outputs = as_table(predictions, "predictions")
            self.shape = outputs.shape[1:]
        labelled = has_row_labels(parameters) and has_row_labels(predictions)
        inputs = rows_like(inputs, outputs.index, "parameters", labelled)
        for count, limit, what in (
            (len(inputs), MAX_RUNS, "runs"),
            (inputs.shape[1], MAX_PARAMETERS, "parameters"),
            (outputs.shape[1], MAX_OUTPUTS, "outputs"),
        ):
            if count > limit:
                raise ValueError(
                    f"The tables have {count:,} {what}, and an emulator's limit is {limit:,}. "
                    "Pass fewer, or give the whole table to pf.falsify."
                )
        #: The labels of the two tables' columns.
        self.columns, self.outputs = inputs.columns, outputs.columns
        inputs = inputs.set_axis(names(inputs.columns, "parameters"), axis=1)
        self._layout = _read_layout(list(inputs.columns))
        self._shapes = {name: shape for name, shape, _ in self._layout.fields}
        runs = _checked_runs(inputs[list(self._layout.columns())], outputs)
        self.surrogate = Surrogate(runs)
        self._op = EmulatorOp(self._layout, self.shape).fitted(self.surrogate)
        self._op.table = inputs.iloc[:0].set_axis(self.columns, axis=1)

    def __call__(self, /, **params: Any) -> TensorVariable:
        """The emulator's mean output for symbolic parameters."""
        self._check_names(params)
        layout, flat = flat_tensors(params)
        for name, shape, _ in layout.fields:
            if shape != self._shapes[name]:
                raise ValueError(f"{name} has shape {shape}, but {self._shapes[name]} in the runs.")
        if uncertain_nodes([flat]):
            raise ValueError(
                "One emulator's output cannot be another's parameter, because its error would be "
                "lost on the way. Fit one emulator to the two simulators together."
            )
        return self._op(np.float64(1), flat)[0]

    def simulate(self, /, **params: Any) -> Array:
        """The emulator's mean output, NumPy in and out.

        Parameters broadcast, and their shape leads the result. It is NaN where the simulator
        surely has no solution. It warns of parameters well outside those of the runs.
        """
        batch, rows = self._rows(params)
        if (self.surrogate.scaling.excess(rows) > NOTABLE_EXCESS).any():
            scaling, columns = self.surrogate.scaling, self._layout.columns()
            ranges = zip(columns, scaling.low, scaling.high, rows.T, strict=True)
            passed = [
                f"{name} from {low:g} to {high:g}"
                for name, low, high, values in ranges
                if (values < low).any() or (values > high).any()
            ]
            warnings.warn(
                f"These parameters are outside the range of the runs ({', '.join(passed)}), where "
                "the emulator only guesses. See its standard_deviation there, or add runs.",
                stacklevel=2,
            )
        values = [self._op.run(block)[0] for block in _blocks(rows)]
        return np.concatenate(values).reshape(batch + self.shape)

    def standard_deviation(self, /, **params: Any) -> Array:
        """The size of the error in each number that `simulate` gives."""
        batch, rows = self._rows(params)
        sizes = [self.surrogate.standard_deviation(self._op.checked(b)[0]) for b in _blocks(rows)]
        return np.concatenate(sizes).reshape(batch + self.shape)

    def validate(self) -> pd.DataFrame:
        """How well emulators fitted to some of the runs predict the others.

        A fifth of the runs is held out at a time, but not those that span a parameter's range.
        Where a parameter takes only a few values, each of its inner values is held out instead,
        since a run on a grid is too easy to predict.

        Returns
        -------
        pandas.DataFrame
            A row per output: the `median_error`, `rmse` and `max_error` on the held-out runs, the
            `relative_rmse` against the output's own standard deviation, the root mean square of
            the `stated_sd`, and the `coverage` of the stated 95% intervals.
        """
        return summary(held_out(self.surrogate)).set_axis(self.outputs).rename_axis("output")

    def _rows(self, params: Mapping[str, Any]) -> tuple[Shape, Array]:
        self._check_names(params)
        flat = flat_arrays(params, self._shapes, "the emulator")[1]
        return flat.shape[:-1], flat.reshape(-1, flat.shape[-1])

    def _check_names(self, params: Mapping[str, Any]) -> None:
        if params.keys() != self._shapes.keys():
            raise TypeError(
                f"The emulator takes the parameters {list(self._shapes)}, not {list(params)}."
            )

    def __repr__(self) -> str:
        return f"Emulator({len(self.surrogate.runs):,} runs, shape={self.shape})"


def _blocks(rows: Array) -> list[Array]:
    return np.split(rows, range(BLOCK_ROWS, len(rows), BLOCK_ROWS))


def _read_layout(columns: list[str]) -> Layout:
    """The reverse of `Layout.columns`. Labels that make no whole array are names of their own."""
    indices: dict[str, list[list[int]]] = {}
    for column in columns:
        if match := re.fullmatch(r"(.+)\[(\d+(?:, \d+)*)\]", column):
            indices.setdefault(match[1], []).append([int(i) for i in match[2].split(",")])
    shapes: dict[str, Shape] = dict.fromkeys(columns, ())
    for name, entries in indices.items():
        shape = tuple(max(axis) + 1 for axis in zip(*entries, strict=False))
        whole = name not in shapes and np.prod(shape) == len(entries)
        if whole and set(own := labels(name, shape)) <= shapes.keys():
            shapes = {key: value for key, value in shapes.items() if key not in own} | {name: shape}
    return Layout(tuple((name, shapes[name], "float64") for name in sorted(shapes)))


def _checked_runs(inputs: pd.DataFrame, outputs: pd.DataFrame) -> Runs:
    rows, values = inputs.to_numpy(float, copy=True), outputs.to_numpy(float, copy=True)
    if len(gaps := np.argwhere(~np.isfinite(rows))):
        row, column = gaps[0]
        raise ValueError(
            f"parameters has {rows[row, column]} for {inputs.columns[column]!r} in row "
            f"{str(inputs.index[row])!r}. Fill it in, or leave that run out."
        )
    finite = np.isfinite(values)
    if finite.any() and (empty := ~finite.any(axis=0)).any():
        raise ValueError(
            f"predictions has no value for {str(outputs.columns[empty.argmax()])!r} in any row. "
            "Leave that column out."
        )
    runs = Runs(rows, values, np.zeros(len(rows), dtype=bool))
    count, varying = len(np.unique(rows[runs.solved], axis=0)), int((np.ptp(rows, 0) > 0).sum())
    if not varying or count < varying + 2:
        raise ValueError(
            f"The tables have {count} different runs with a solution, and an emulator of "
            f"{max(varying, 1)} parameter(s) needs at least {max(varying, 1) + 2}. Add runs that "
            "are spread over the priors, about three per parameter."
        )
    return runs
