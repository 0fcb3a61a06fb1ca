"""Identify a steel frame from its natural frequencies, with OpenSeesPy on a local Dask cluster.

python examples/frame_opensees.py

The unknowns are how much bending stiffness the ground-floor columns and the beams have left. An
emulator keeps the runs to a few dozen. Stop the script at any time: run again in the same folder,
it starts from the runs in frame.sqlite. On a computing cluster, replace `LocalCluster` with one
from dask-jobqueue.
"""

import sys
from importlib.util import find_spec

import numpy as np
import pymc as pm

import pymc_falsify as pf

if not (find_spec("distributed") and find_spec("openseespy")):
    sys.exit('This example needs the "examples" extra: pip install ".[examples]"')

from distributed import Client, LocalCluster

STOREYS, HEIGHT, BAY, FLOOR_MASS = 3, 3.5, 6.0, 30e3  # m, m, kg
MODULUS, AREA, COLUMN_INERTIA, BEAM_INERTIA = 200e9, 0.015, 2.5e-4, 3.4e-4  # Pa, m², m⁴, m⁴
TRUTH = {"columns": 0.7, "beams": 0.85}


def frequencies(columns, beams):
    """The frame's three sway frequencies, in Hz."""
    import openseespy.opensees as ops

    ops.wipe()
    ops.model("basic", "-ndm", 2, "-ndf", 3)
    ops.geomTransf("Linear", 1)

    def member(tag, start, end, inertia):
        ops.element("elasticBeamColumn", tag, start, end, AREA, MODULUS, inertia, 1)

    for floor in range(STOREYS + 1):
        left, right = 10 * floor + 1, 10 * floor + 2
        for node, x in ((left, 0.0), (right, BAY)):
            ops.node(node, x, floor * HEIGHT)
            if floor == 0:
                ops.fix(node, 1, 1, 1)
            else:
                ops.mass(node, FLOOR_MASS / 2, FLOOR_MASS / 2, 0.0)
                member(node, node - 10, node, COLUMN_INERTIA * (columns if floor == 1 else 1))
        if floor:
            member(10 * floor, left, right, BEAM_INERTIA * beams)
    return np.sqrt(ops.eigen(STOREYS)) / (2 * np.pi)


def model_of(frame):
    """The model of the frame, for measurements that are made up with it."""
    noise = np.random.default_rng(1).normal(0, 0.005, STOREYS)
    measured = frame.simulate(**TRUTH) * (1 + noise)
    errors = pf.combine_errors(
        measurement=pf.of_measured(0.005),
        model=pf.of_predicted(pm.Uniform.dist(-0.01, 0.01)),
    )
    with pm.Model(coords={"mode": ["first", "second", "third"]}) as model:
        predicted = frame(**{name: pm.Uniform(name, 0.3, 1.2) for name in TRUTH})
        falsifier = pf.ErrorSidak(errors, phi=0.95)
        pf.Unfalsified("frequency", predicted, falsifier, observed=measured, dims="mode")
    return model


if __name__ == "__main__":
    # OpenSees holds one model per process, so each worker gets one thread.
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        frame = pf.External(frequencies, shape=STOREYS, executor=client, store="frame.sqlite")
        model = model_of(frame)
        idata = pf.sample(model=model, emulate=True, max_simulations=150, random_seed=1)

    # Nothing below makes a run.
    pf.plot_residuals(idata, model).savefig("frame_opensees.png")
    pf.plot_emulator(idata).savefig("frame_emulator.png")
    found = pf.evidence(idata)
    print(f"Log evidence {found.log_evidence:.3f} ± {found.se:.3f}.")
    print(f"Survivors, from {found.n_simulations} new runs of {len(frame.runs()[0])}:")
    for name, truth in TRUTH.items():
        draws = idata.posterior[name].values
        print(f"  {name}: {draws.min():.2f} to {draws.max():.2f} (truth {truth})")
