"""Models of `pymc.dims` variables give what the same models with `dims=` do."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
import xarray as xr
from known_problems import normal_mass, sidak, simplex_and_hierarchy
from scipy import stats
from small_models import assert_evidence, run

import pymc_falsify as pf

COORDS = {"sensor": ["a", "b"], "case": [1, 2, 3]}
DATA = xr.DataArray([[0.5, 1.0, 1.5], [-0.2, -0.4, -0.6]], COORDS)
RULE = pf.ErrorSidak(0.05, 0.95)


def linear(written):
    with pm.Model(coords=COORDS) as model:
        load = pmd.Data("load", [1.0, 2.0, 3.0], dims="case")
        curve = pmd.Deterministic("curve", load * pmd.Normal("x", dims="sensor"))
        if written == "term":
            pf.Unfalsified("y", curve, RULE, observed=DATA)
        else:
            pmd.Potential("y", RULE.logp(curve.transpose("sensor", "case"), DATA.values))
    return model, np.log(normal_mass(np.array([0.5, -0.2]), 0.05 * sidak(6) / 3)).sum()


@pytest.mark.parametrize("written", ["term", "potential"])
def test_a_falsifier_takes_a_prediction_with_named_axes(written):
    model, truth = linear(written)
    idata = run(model, draws=250)
    assert_evidence(idata, truth)
    curve = idata.posterior["curve"]
    np.testing.assert_allclose(curve.sel(case=3), 3 * idata.posterior["x"])
    xr.testing.assert_allclose(pf.predict(idata, "curve", model), curve)
    assert pf.best_fit(model, 0).parameters["x"] == pytest.approx([0.5, -0.2], abs=1e-3)


def test_the_kernel_and_rejection_take_named_axes_too():
    model, truth = linear("term")
    options = {"model": model, "random_seed": 0, "progressbar": False}
    assert_evidence(pm.sample_smc(200, pf.SMC, chains=1, **options), truth)
    assert_evidence(pf.sample_rejection(100_000, **options), truth)


def test_transformed_priors_and_likelihoods_with_named_axes_have_their_evidence():
    with pm.Model(coords={"kind": range(3)}) as model:
        shares = pmd.Dirichlet(
            "p", pmd.as_xtensor([1.0, 2.0, 0.7], dims=["kind"]), core_dims="kind"
        )
        pm.Multinomial("counts", 40, shares.values, observed=[12, 3, 25])
        effect = pmd.Normal("effect", 0, pmd.HalfNormal("spread", 1), dims="kind")
        pmd.Normal("y", effect, 0.3, observed=pmd.as_xtensor([1.0, -1.5, 0.4], dims=["kind"]))
    assert_evidence(run(model, draws=250), simplex_and_hierarchy()[1])


def test_simulators_take_parameters_with_named_axes():
    ode = pf.ODE(lambda t, y, p, u: [-p.k * y[0]], ["k"], y0=[1], observe=lambda t, y, p, u: y[0])
    program = pf.External(lambda k: np.exp([-k]), shape=1)
    ends = -np.log(0.5 + 0.05 * sidak(1) * np.array([1, -1]))
    for simulator in (lambda k: ode([1.0], k=k), lambda k: program(k=k)):
        with pm.Model() as model:
            pf.Unfalsified("y", simulator(pmd.Uniform("k", 0, 2)), RULE, observed=[0.5])
        idata = run(model, draws=100, particles=200)
        assert_evidence(idata, np.log(np.diff(stats.uniform.cdf(ends, 0, 2))[0]))
