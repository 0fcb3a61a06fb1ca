"""The emulators of an emulated run, kept in its result so that predictions need no more runs."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np
import xarray as xr
from pytensor.graph.traversal import applys_between
from pytensor.tensor.variable import TensorVariable

from pymc_falsify.graph.contracts import ForwardOp
from pymc_falsify.graph.stand_ins import standing_in
from pymc_falsify.simulators.emulator.gaussian_process import Kernel
from pymc_falsify.simulators.emulator.ops import EmulatorOp
from pymc_falsify.simulators.emulator.surrogate import Runs, Surrogate
from pymc_falsify.simulators.external.ops import ExternalOp

GROUP = "emulators"


def as_group(surrogates: Mapping[ExternalOp, Surrogate]) -> xr.Dataset:
    """Plain arrays, whose names end in the emulator's number."""
    group = xr.Dataset()
    for index, (op, surrogate) in enumerate(surrogates.items()):
        runs = surrogate.runs
        arrays = {
            "parameters": (["run", "parameter"], runs.inputs),
            "values": (["run", "output"], runs.outputs),
            "crashed": (["run"], runs.crashed.astype("int8")),
            "reference": (["prior_draw", "parameter"], surrogate.reference),
            "focus": (["output"], surrogate.focus),
            "kernel": (["kernel_entry"], surrogate.kernel.vector),
            "inflation": ([], surrogate.inflation),
        }
        for name, (dims, values) in arrays.items():
            if values is not None:
                group[f"{name}_{index}"] = ([f"{dim}_{index}" for dim in dims], values)
        name, shapes = op.label()
        group[f"values_{index}"].attrs = {"name": name, "shapes": shapes, "id": str(op.identity)}
    return group


def stored_surrogates(idata: xr.DataTree) -> list[Surrogate]:
    return [_surrogate(idata[GROUP].to_dataset(), index) for index in _indices(idata)]


def stand_ins_of(
    idata: xr.DataTree, graphs: Sequence[TensorVariable]
) -> dict[ForwardOp, EmulatorOp]:
    """The result's emulator for each `External` in the graphs that it has one for.

    Any but the very `External` that was sampled must first give one or two of the runs again.
    """
    found: dict[ForwardOp, EmulatorOp] = {}
    nodes = applys_between([], graphs) if _indices(idata) else []
    for op in dict.fromkeys(node.op for node in nodes if isinstance(node.op, ExternalOp)):
        if (index := _index_of(idata, op)) is not None:
            surrogate = _surrogate(idata[GROUP].to_dataset(), index)
            found[op] = EmulatorOp(op.layout, op.external.shape).fitted(surrogate)
    return found


def emulated_as_in(
    idata: xr.DataTree, graphs: Sequence[TensorVariable]
) -> AbstractContextManager[None]:
    """A context in which the graphs are evaluated with the result's emulators, if it has any."""
    return standing_in({op: new.certain() for op, new in stand_ins_of(idata, graphs).items()})


def _indices(idata: xr.DataTree) -> range:
    names = idata[GROUP].data_vars if GROUP in idata.children else []
    return range(sum(str(name).startswith("values_") for name in names))


def _index_of(idata: xr.DataTree, op: ExternalOp) -> int | None:
    group, (name, shapes) = idata[GROUP].to_dataset(), op.label()
    labels = {index: group[f"values_{index}"].attrs for index in _indices(idata)}
    fitting = [index for index, label in labels.items() if label["shapes"] == shapes]
    for index in fitting:
        if labels[index]["id"] == str(op.identity):
            return index
    for index in fitting:
        runs = _runs(group, index)
        # The last runs were made among the survivors.
        latest = runs[np.flatnonzero(runs.solved)[:-3:-1]]
        if op.recall(latest.inputs, latest.outputs, only_if_missing=True):
            return index
    if name != "<lambda>" and any(labels[index]["name"] == name for index in fitting):
        raise ValueError(
            f"{name} no longer gives the runs behind this result's emulator, so each draw would "
            "cost a real run. Sample again, or pass a few draws to its simulate method."
        )
    return None


def _runs(group: xr.Dataset, index: int) -> Runs:
    inputs, outputs, crashed = (
        group[f"{name}_{index}"].values for name in ("parameters", "values", "crashed")
    )
    return Runs(inputs, outputs, crashed.astype(bool))


def _surrogate(group: xr.Dataset, index: int) -> Surrogate:
    reference, focus, kernel, inflation = (
        group[key].values if (key := f"{name}_{index}") in group else None
        for name in ("reference", "focus", "kernel", "inflation")
    )
    assert kernel is not None and inflation is not None
    surrogate = Surrogate(_runs(group, index), reference, focus, Kernel.from_vector(kernel), True)
    surrogate.inflation = float(inflation)
    return surrogate
