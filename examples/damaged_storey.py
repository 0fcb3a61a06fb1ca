"""Find the damaged storey of a ten-storey frame, from frequencies and incomplete mode shapes.

    python examples/damaged_storey.py

The frame sways in two directions, at nearly equal frequencies. Damage to the bracing of one
direction makes the first two modes swap order, so modes are paired by shape, not by rank.
"""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_falsify as pf

STOREYS = 10
MASS = np.full(2 * STOREYS, 2e5)  # kg, for each floor along x and then along y
DRIFT = np.kron(np.eye(2), np.eye(STOREYS) - np.eye(STOREYS, k=-1))
ALONG_X, ALONG_Y = np.repeat([[4.1e8, 0], [0, 4e8]], STOREYS, axis=1)  # N/m
SENSORS = [1, 3, 6, 9, 11, 13, 16, 19]  # four floors, both ways


def stiffness(intact):
    """`intact` is the share of its stiffness along x that each storey has kept."""
    storeys = ALONG_X * (intact @ np.eye(STOREYS, 2 * STOREYS)) + ALONG_Y
    return DRIFT.T @ (storeys[:, None] * DRIFT)


rng = np.random.default_rng(0)
truth = np.where(np.arange(STOREYS) == 3, 0.65, 1)
frequencies, shapes = pf.modes(MASS, stiffness(truth), 8, at=SENSORS)
frequencies = frequencies * rng.normal(1, 0.002, 8)
shapes = shapes / np.abs(shapes).max(axis=1, keepdims=True) + rng.normal(0, 0.01, shapes.shape)

as_built, _ = pf.modes(MASS, stiffness(np.ones(STOREYS)), 10, like=shapes, at=SENSORS)
print("Rank of each measured mode before the damage:", *as_built.argsort().argsort() + 1)

with pm.Model(coords={"storey": range(1, STOREYS + 1)}):
    intact = pm.Uniform("intact", 0.4, 1.2, dims="storey")
    hertz, paired = pf.modes(MASS, stiffness(intact), 10, like=shapes, at=SENSORS)
    pf.Unfalsified("frequencies", hertz, pf.Likelihood(0.002 * frequencies), observed=frequencies)
    pf.Unfalsified("shapes", paired, pf.Likelihood(0.01), observed=shapes)
    idata = pf.sample(250, random_seed=0)

kept = idata.posterior["intact"].quantile([0.025, 0.5, 0.975], ["chain", "draw"]).T.to_pandas()
print(kept.round(2).to_string())
print("Damaged storey:", kept[0.5].idxmin())

plt.hlines(kept.index, kept[0.025], kept[0.975])
plt.plot(kept[0.5], kept.index, "o")
plt.gca().set(xlabel="share of stiffness kept, with its 95% interval", ylabel="storey")
plt.savefig("damaged_storey.png")
