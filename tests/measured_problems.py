"""Models of two public data sets, which are read in place."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from locations import shared

import pymc_falsify as pf

TANK_RATES = ["k1", "k2", "k3", "k4", "k5", "l1", "l2", "l3"]
TANK_PRIORS = {
    "leaky": {
        "l1": (0, 0.03),
        "k2": (-0.1, 0.2),
        "k3": (0, 0.3),
        "k4": (0, 0.1),
        "k5": (0, 6),
        "l2": (-0.03, 0.05),
        "l3": (-0.05, 0.03),
    },
    "full": {
        **dict.fromkeys(TANK_RATES[:4], (0, 0.2)),
        "k5": (0, 2),
        **dict.fromkeys(TANK_RATES[5:], (-0.03, 0.03)),
    },
}


def tank_rates(t, y, p, u):
    roots = [pt.sqrt(pt.maximum(level, 0)) for level in y]
    inflow = p.k4 * u - p.k1 * roots[0] - p.l1 * y[0]
    full = (y[0] >= 10) & (inflow > 0)
    lower = p.k2 * roots[0] + p.l2 * y[0] - p.k3 * roots[1] - p.l3 * y[1]
    lower += pt.switch(full, p.k5 * inflow, 0)
    return pt.switch(full, 0, inflow), pt.switch((y[1] >= 10) & (lower > 0), 0, lower)


def tanks(name, rule=None):
    """Two cascaded tanks (Schoukens, Mattsson, Wigren and Noël). Without a rule, σ is free."""
    data = pd.read_csv(shared("data/tanks/dataBenchmark.csv"))
    ode = pf.ODE(
        tank_rates,
        [*TANK_RATES, "x1", "x2", "offset"],
        y0=lambda p: [p.x1, p.x2],
        observe=lambda t, y, p, u: pt.minimum(y[1] + p.offset, 10),
    )
    ends = {**TANK_PRIORS[name], "x1": (0, 10), "x2": (3, 7), "offset": (-2, 2)}
    with pm.Model() as model:
        values = dict.fromkeys(TANK_RATES, 0.0) | {n: pm.Uniform(n, *e) for n, e in ends.items()}
        pump = pf.Signal(data["uEst"].values, dt=4, hold="zero")
        level = ode(4.0 * np.arange(len(data)), pump, **values)
        rule = rule or pf.Likelihood(pm.HalfNormal("sigma", 1))
        pf.Unfalsified("level", level, rule, observed=data["yEst"].values)
    return model


STAT5_RATES = [
    "Epo_degradation_BaF3",
    "k_exp_hetero",
    "k_exp_homo",
    "k_imp_hetero",
    "k_imp_homo",
    "k_phos",
]
STAT5_OUTPUTS = ["pSTAT5A_rel", "pSTAT5B_rel", "rSTAT5A_rel"]


def stat5_rates(t, y, p, u):
    a, b, *dimers = y
    phosphorylation = 1.25e-7 * p.k_phos * pt.exp(-p.Epo_degradation_BaF3 * t)
    imports = [p.k_imp_hetero * dimers[0], p.k_imp_homo * dimers[1], p.k_imp_homo * dimers[2]]
    exports = [p.k_exp_hetero * dimers[3], p.k_exp_homo * dimers[4], p.k_exp_homo * dimers[5]]
    formed, ratio = [phosphorylation * pair for pair in (a * b, a * a, b * b)], 0.45 / 1.4
    return [
        *(ratio * (2 * exports[i] + exports[0]) - 2 * formed[i] - formed[0] for i in (1, 2)),
        *(formed[i] - imports[i] for i in range(3)),
        *(imports[i] / ratio - exports[i] for i in range(3)),
    ]


def stat5_outputs(t, y, p, u):
    a, b, ab, aa, bb, *_ = y
    s = 0.107
    total_a, total_b = ab + s * (a + 2 * aa), ab + (1 - s) * (b + 2 * bb)
    shares = (ab + 2 * s * aa) / total_a, (ab + 2 * (1 - s) * bb) / total_b
    return [100 * share for share in (*shares, total_a / (total_a + total_b))]


def stat5():
    """STAT5 dimerisation (Boehm et al. 2014), with priors over ten decades."""
    folder, study = shared("data/boehm"), "Boehm_JProteomeRes2014.tsv"
    rows = pd.read_csv(folder / f"measurementData_{study}", sep="\t")
    data = rows.pivot(index="time", columns="observableId", values="measurement")[STAT5_OUTPUTS]
    limits = pd.read_csv(folder / f"parameters_{study}", sep="\t", index_col="parameterId")
    y0 = [207.6 * 0.693, 207.6 * 0.307, *[0] * 6]
    ode = pf.ODE(stat5_rates, STAT5_RATES, y0=y0, observe=stat5_outputs)

    def log_uniform(name):
        ends = np.log10(limits.loc[name, ["lowerBound", "upperBound"]].to_numpy(float))
        return 10 ** pm.Uniform(name, *ends)

    with pm.Model() as model:
        outputs = ode(data.index.values, **{name: log_uniform(name) for name in STAT5_RATES})
        noise = pt.stack([log_uniform(f"sd_{name}") for name in STAT5_OUTPUTS])
        pf.Unfalsified("y", outputs, pf.Likelihood(noise), observed=data.values)
    return model
