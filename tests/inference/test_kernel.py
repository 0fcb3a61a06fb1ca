import numpy as np
import pymc as pm
import pytest
from known_problems import discrete_index, simplex_and_hierarchy, two_modes
from oscillators import CUBIC_QUINTIC, cubic_quintic
from small_models import assert_evidence, polynomial, run

import pymc_falsify as pf


def smc(model, **options):
    options = {"chains": 2, "cores": 1, "random_seed": 0, "progressbar": False, **options}
    return pm.sample_smc(1000, pf.SMC, model=model, **options)


@pytest.mark.parametrize(("problem", "chains"), [(simplex_and_hierarchy, 2), (discrete_index, 1)])
def test_the_kernel_gives_the_same_answer_as_sample(problem, chains):
    model, truth = problem()
    idata = smc(model, chains=chains)
    assert_evidence(idata, truth)
    assert pf.compare_posteriors({"smc": idata}, run(model))["shift"].abs().max() < 0.2


def test_every_chain_holds_both_modes_in_proportion():
    share = (smc(two_modes()[0]).posterior["x"] > 0).mean("draw")
    np.testing.assert_allclose(share, 0.9, atol=0.05)


def test_a_falsified_class_raises_itself_even_with_worker_processes():
    with pytest.raises(pf.ModelFalsified) as caught:
        smc(polynomial(0), cores=2)
    assert "closest" in caught.value.result.children


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_chains_run_in_worker_processes_after_threads_have_started(method):
    idata = smc(cubic_quintic("Bayes"), cores=2, mp_ctx=method)
    assert_evidence(idata, CUBIC_QUINTIC["results"]["Bayes"]["log_evidence"])
    assert not np.isin(*idata.posterior["m"].values).any()


@pytest.mark.parametrize(("cores", "stored"), [(2, False), (1, True)])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_external_behind_a_deterministic_repeats_no_run(tmp_path, cores, stored):
    log = tmp_path / "calls.txt"

    def square(k):
        with log.open("a") as file:
            file.write(f"{k:.11e}\n")
        return k**2

    external = pf.External(square, (), store=tmp_path / "runs.sqlite" if stored else None)
    with pm.Model() as model:
        k = pm.Uniform("k", 0.3, 7)
        y = pm.Deterministic("y", external(k=k))
        pm.Deterministic("doubled", external(k=2 * k))
        pf.Unfalsified("data", y, pf.ErrorSidak(0.1), observed=2.0)
    idata = pm.sample_smc(
        50, pf.SMC, model=model, chains=2, cores=cores, particles=100, random_seed=0
    )
    calls, posterior = log.read_text().split(), idata.posterior
    assert len(calls) == len(set(calls))
    np.testing.assert_allclose(posterior["y"], posterior["k"] ** 2, rtol=1e-12)
    np.testing.assert_allclose(posterior["doubled"], 4 * posterior["y"], rtol=1e-12)


def test_the_kernel_refuses_to_run_outside_sample_smc():
    with pytest.raises(RuntimeError, match=r"Use pf\.sample"):
        pf.SMC(model=polynomial(1))


def test_a_start_is_refused():
    with pytest.raises(ValueError, match="starts from the prior"):
        smc(polynomial(1), start={"coefficients": np.zeros((1000, 2))})
