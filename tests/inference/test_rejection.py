import numpy as np
import pymc as pm
import pytest
from known_problems import kernel_beside_a_likelihood, needle, normal_mass, sidak
from scipy import stats
from small_models import assert_evidence, polynomial, run

import pymc_falsify as pf


def test_the_error_is_binomial():
    with pm.Model():
        pf.Unfalsified("y", pm.Normal("x"), pf.ErrorSidak(0.1, 0.95), observed=1.0)
        idata = pf.sample_rejection(50_000, random_seed=0)
    found, kept = pf.evidence(idata), idata.posterior.sizes["draw"]
    assert_evidence(idata, np.log(normal_mass(1, 0.1 * sidak(1))))
    assert found.n_simulations == 50_000
    assert found.log_evidence == pytest.approx(np.log(kept / 50_000))
    assert found.se == pytest.approx(np.sqrt((1 - kept / 50_000) / kept), rel=1e-3)
    row = pf.evidence_path(idata).loc[0.5]
    assert abs(row["log_evidence"] - np.log(normal_mass(1, 0.067449))) <= 4 * row["se"]


def test_weighted_draws_follow_the_kernel():
    model, truth = kernel_beside_a_likelihood()
    idata = pf.sample_rejection(100_000, model=model, random_seed=0)
    assert_evidence(idata, truth)
    thinned = run(model).posterior["x"].values.ravel()[::4]
    assert stats.ks_2samp(idata.posterior["x"].values.ravel(), thinned).pvalue > 1e-3


def test_no_survivor_gives_an_upper_bound_and_no_posterior():
    idata = pf.sample_rejection(10_000, model=needle()[0], random_seed=0)
    assert "posterior" not in idata.children
    assert np.exp(pf.evidence(idata).log_upper_bound) == pytest.approx(3e-4, rel=0.01)
    assert idata["misses"]["widening"][0] > 1
    assert pf.compare({"needle": idata})["verdict"].item() == "no survivor"


def test_weights_that_rest_on_a_few_draws_are_no_answer():
    with pytest.raises(pf.NotConverged, match="rests on"):
        pf.sample_rejection(1000, model=polynomial(1, pf.Likelihood(0.05)), random_seed=0)
