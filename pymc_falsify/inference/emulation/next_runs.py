"""The runs to make next, for those who make them by hand."""

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import by_draw
from pymc_falsify.graph.target import Target
from pymc_falsify.inference import driver
from pymc_falsify.inference.emulation.preview import preview, usual_particles
from pymc_falsify.inference.emulation.survey import Emulated
from pymc_falsify.inference.emulation.tuning import EMULATION
from pymc_falsify.inference.options import require_count
from pymc_falsify.simulators.emulator.design import best_runs, first_runs
from pymc_falsify.simulators.emulator.ops import EmulatorOp
from pymc_falsify.simulators.emulator.stored import stand_ins_of

MAX_RUNS = 1000


@one_call()
def next_runs(idata: xr.DataTree, n: int, model: pm.Model | None = None) -> pd.DataFrame:
    """The runs that would most reduce the emulator's share of the error in a result.

    Half are among the models that survive if the emulator is right, and half among those that its
    error leaves in doubt. The same result gives the same runs.

    Parameters
    ----------
    idata : DataTree
        A result of the model, which holds an `Emulator` or was sampled with `emulate=True`. That
        of a `ModelFalsified` or `NotConverged` serves too.
    n : int
        The number of runs. There are fewer only if discrete parameters leave no more.
    model : pm.Model, optional
        By default the one in context.

    Returns
    -------
    pandas.DataFrame
        A row per run, the most useful first, with the columns of the emulator's `parameters`. If
        the model has several emulators they share the runs, and the index also has the `emulator`'s
        number, in their order in the model.
    """
    require_count("n", n, 1, MAX_RUNS)
    if not isinstance(idata, xr.DataTree):
        raise TypeError(f"idata must be a result of pf.sample, not a {type(idata).__name__}.")
    if (model := model or pm.Model.get_context(error_if_none=False)) is None:
        raise TypeError("Pass the model that was sampled as model=, or call inside its `with`.")
    target = Target(model)
    ops = {node.op: node.op for node in target.forward if node.op.emulated}
    ops |= stand_ins_of(idata, [node.outputs[0] for node in target.costly])
    if not ops or any(node.op not in ops for node in target.costly):
        raise ValueError(
            "next_runs needs a model whose simulators are each a pf.Emulator, or a result of "
            "pf.sample(emulate=True)."
        )
    emulated, space = Emulated(model, ops), target.space
    for op, emulator in ops.items():
        emulated.use(op, emulator.surrogate)
    rng = np.random.default_rng(sum(len(emulator.surrogate.runs) for emulator in ops.values()))
    size = max(EMULATION.candidates, 4 * n)
    with driver.one_blas_thread():
        seen = preview(emulated, usual_particles(target), rng, size)
        cautious = seen.cautious
        if "posterior" in idata.children:
            draws = space.points_of(by_draw(idata["posterior"].to_dataset()))
            cautious = draws[rng.permutation(len(draws))[:size]]
        samples = [emulated.rows(x) for x in (seen.plain, cautious, space.draw(size, rng))]
        tables = {}
        for index, (op, emulator) in enumerate(ops.items()):
            count, surrogate = len(range(index, int(n), len(ops))), emulator.surrogate
            rows = best_runs(surrogate, [rows[op] for rows in samples[:2]], count, count // 4)
            if len(rows) < count:
                done = np.vstack([surrogate.runs.inputs, rows])
                others = first_runs(surrogate.scaling, done, samples[2][op], count - len(rows))
                rows = np.vstack([rows, others])
            tables[index] = _as_table(emulator, rows)
    return tables[0] if len(tables) == 1 else pd.concat(tables, names=["emulator", None])


def _as_table(emulator: EmulatorOp, rows: Array) -> pd.DataFrame:
    types = emulator.layout.columns()
    table = pd.DataFrame(rows, columns=list(types)).astype(types)
    if (given := emulator.table) is None:
        return table
    table = table[[str(label) for label in given.columns]].set_axis(given.columns, axis=1)
    whole = [c for c in given if given[c].dtype.kind in "iu" and not (table[c] % 1).any()]
    return table.astype(dict.fromkeys(whole, int))
