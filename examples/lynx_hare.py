"""One predator-prey model three ways: NUTS, exact SMC and falsification.

    python examples/lynx_hare.py hudson_lynx_hare.json.zip

The data are the Hudson's Bay Company's pelts for 1900 to 1920, in thousands, from posteriordb
(BSD-3-Clause), whose priors these are too. PATH is that file or its folder.
"""

import json
import sys
import zipfile
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm

import pymc_falsify as pf


def rhs(t, y, p, u):
    hare, lynx = y
    return (p.alpha - p.beta * lynx) * hare, (p.delta * hare - p.gamma) * lynx


RATES = {"alpha": (1, 0.5), "beta": (0.05, 0.05), "gamma": (1, 0.5), "delta": (0.05, 0.05)}
ode = pf.ODE(rhs, params=[*RATES, "hare", "lynx"], y0=lambda p: [p.hare, p.lynx])


def read_pelts(path):
    archive = path / "hudson_lynx_hare.json.zip" if path.is_dir() else path
    data = json.loads(zipfile.Path(archive, "hudson_lynx_hare.json").read_bytes())
    return np.array([data["y_init"], *data["y"]])


def lotka_volterra(pelts, falsifier=None):
    """Without a falsifier, the errors in the logarithm are Gaussian and their size is inferred."""
    with pm.Model(coords={"year": range(1900, 1921), "species": ["hare", "lynx"]}) as model:
        rates = {name: pm.TruncatedNormal(name, *law, lower=0) for name, law in RATES.items()}
        start = pm.LogNormal("start", np.log(10), 1, dims="species")
        counts = ode(np.arange(21), **rates, hare=start[0], lynx=start[1])
        rule = falsifier or pf.Likelihood(pm.LogNormal("sigma", -1, 1, dims="species"))
        pf.Unfalsified("y", pm.math.log(counts), rule, np.log(pelts), dims=("year", "species"))
    return model


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    pelts = read_pelts(Path(sys.argv[1]))
    with lotka_volterra(pelts):
        exact = pf.sample(random_seed=0, progressbar="exact")
        nuts = pm.sample(**pf.start_from(exact), random_seed=0)
    with lotka_volterra(pelts, pf.ErrorSidak(0.25, phi=0.95)):
        survivors = pf.sample(random_seed=0, progressbar="falsification")

    found = {"NUTS": nuts, "exact SMC": exact, "falsification": survivors}
    names = [*RATES, "start"]
    print(pf.compare_posteriors(found, "NUTS", names).round(3).to_string())
    hidden = dict.fromkeys(["point_estimate", "point_estimate_text", "credible_interval"], False)
    layout = {"layout": "constrained", "figsize": (12, 6)}
    figure = az.plot_dist(found, var_names=names, col_wrap=3, visuals=hidden, figure_kwargs=layout)
    figure.add_legend("model", title="", loc="outside right upper")
    figure.savefig("lynx_hare.png")
