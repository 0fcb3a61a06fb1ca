import warnings

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.traversal import applys_between
from scipy import stats

import pymc_falsify as pf
from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.graph.contracts import Term, TermMarker

X, DATA = np.array([1.0, 2.0, 3.0]), np.array([1.1, 1.8, 3.2])
GAPPED = np.array([1.1, np.nan, 3.2])
PYTHON = "FAST_COMPILE"


def simulate(rng, k, size):
    return np.broadcast_to(k * X, size)


def model_with(term, way="Unfalsified", observed=DATA):
    with pm.Model() as model:
        k = pm.Normal("k", 1, 0.3)
        if way == "Unfalsified":
            pf.Unfalsified("y", k * X, term, observed=observed)
        elif way == "Potential":
            pm.Potential("y", term.logp(k * X, observed))
        else:
            pm.Simulator("y", simulate, k, distance=term, observed=observed)
    return model


def terms_of(model):
    nodes = applys_between([], [model.logp()])
    return [Term.from_marker(node) for node in nodes if isinstance(node.op, TermMarker)]


def data_logp(model, **point):
    return model.compile_fn(model.datalogp, inputs=model.value_vars, mode=PYTHON)(point)


@pytest.mark.parametrize("way", ["Unfalsified", "Potential", "Simulator"])
def test_every_way_of_writing_a_term_leaves_one_marker(way):
    [term] = terms_of(model_with(pf.ErrorBH(0.2, 0.9), way))
    assert term.rule.identity(DATA) == pf.ErrorBH(0.2, 0.9).identity(DATA)
    np.testing.assert_array_equal(term.observed.eval(mode=PYTHON), DATA)


@pytest.mark.parametrize("way", ["Unfalsified", "Potential", "Simulator"])
def test_missing_measurements_are_not_imputed(way):
    falsifier = pf.ErrorSidak(0.2).kernel()
    model = model_with(falsifier, way, pt.constant(GAPPED) if way == "Simulator" else GAPPED)
    assert [rv.name for rv in model.free_RVs] == ["k"]
    assert data_logp(model, k=1.0) == pytest.approx(np.log(2 * stats.norm.sf(1)))


def test_simulator_refuses_data_that_pymc_has_split():
    with pytest.warns(pm.exceptions.ImputationWarning):
        model = model_with(pf.ErrorSidak(0.2), "Simulator", GAPPED)
    with pytest.raises(ValueError, match=r"observed=pytensor.tensor.constant"):
        model.logp()


def test_simulator_refuses_an_epsilon():
    with pm.Model() as model:
        k = pm.Normal("k")
        pm.Simulator("y", simulate, k, distance=pf.ErrorBH(1), epsilon=0.5, observed=DATA)
    with pytest.raises(ValueError, match="epsilon at 1"):
        model.logp()


def test_simulator_names_a_wrong_shape_although_its_probe_hides_errors():
    with pytest.raises(ValueError, match="errors has shape"):
        model_with(pf.ErrorSidak([1, 2]), "Simulator").logp()


@pytest.mark.parametrize("way", ["Unfalsified", "Potential"])
def test_a_compact_term_refuses_a_gradient(way):
    with pytest.raises(TypeError, match=r"kernel=pf\.SMC"):
        model_with(pf.LikelihoodSidak(0.2).kernel(), way).dlogp()


def test_free_errors_are_refused_by_a_falsifier():
    with pm.Model():
        sigma = pm.HalfNormal("sigma")
        for errors in (sigma, 2 * sigma, pm.Laplace.dist(0, sigma), pf.of_measured(sigma)):
            with pytest.raises(ValueError, match="widest errors would always win"):
                pf.ErrorSidak(errors)


@pytest.mark.parametrize("family", [pm.Normal, pm.Laplace])
def test_likelihood_and_its_gradient_equal_pymcs_own(family):
    def evaluated(ours):
        with pm.Model() as model:
            k, scale = pm.Normal("k"), pm.HalfNormal("scale")
            if ours:
                errors = pf.Likelihood(family.dist(0.1, 2 * scale))
                pf.Unfalsified("y", k * X, errors, observed=GAPPED)
            else:
                family("y", k * X[::2] - 0.1, 2 * scale, observed=DATA[::2])
        function = model.compile_fn([model.logp(), model.dlogp()], mode=PYTHON)
        return np.hstack(function({"k": 0.7, "scale_log__": -1.0}))

    np.testing.assert_allclose(evaluated(ours=True), evaluated(ours=False))


@pytest.mark.parametrize("term", [pf.ErrorBH(1), pf.Likelihood(1), pf.NMSE(1)], ids=repr)
def test_a_prediction_that_is_not_finite_is_minus_infinity(term):
    prediction = pt.tensor(shape=(3,))
    function = BatchFunction([prediction], [term.logp(prediction, DATA).sum()])
    [values] = function(DATA + np.array([[np.nan, 0, 0], [0, np.inf, 0], [0, 0, 0]]))
    assert values[0] == values[1] == -np.inf < values[2]


@pytest.mark.parametrize("family", [pm.Normal, pm.Laplace])
@pytest.mark.parametrize("rule", [pf.ErrorBH, pf.LikelihoodBH])
def test_errors_and_data_follow_set_data(rule, family):
    with pm.Model() as model:
        x, data, scale = pm.Data("x", X), pm.Data("data", DATA), pm.Data("scale", 0.2)
        falsifier = rule(family.dist(0, scale)).kernel()
        pf.Unfalsified("y", pm.Flat("k") * x, falsifier, observed=data)
        logp = model.compile_logp(mode=PYTHON)
        assert not falsifier.keeps([3, 4], [1, 1])
        pm.set_data({"x": [3, 4], "data": [1, 1], "scale": 5.0})
        expected = rule(family.dist(0, 5)).kernel().scores([3, 4], [1, 1])[2]
        assert logp({"k": 1.0}) == pytest.approx(expected)
        assert falsifier.keeps([3, 4], [1, 1])
        pm.set_data({"x": [3]})
        with pytest.raises(ValueError, match="differ in shape"):
            logp({"k": 1.0})


def test_a_cloned_model_has_its_own_errors():
    with pm.Model() as model:
        errors = pm.Laplace.dist(0, pm.Data("scale", 0.01))
        pf.Unfalsified("y", pm.Flat("k") * X, pf.ErrorSidak(errors), observed=DATA)
    clone = cloudpickle.loads(cloudpickle.dumps(pm.do(model, {"scale": 1.0})))
    assert (data_logp(model, k=1.0), data_logp(clone, k=1.0)) == (-np.inf, 0)


@pytest.mark.parametrize(
    ("term", "mean", "sd"),
    [
        (lambda: pf.ErrorSidak([1, 2, 3]), 0, X),
        (lambda: pf.ErrorBH(pm.Uniform.dist(1, 3)), 2, 3**-0.5),
        (lambda: pf.Likelihood(pm.Exponential.dist(2) - 3), -2.5, 0.5),
        (lambda: pf.NMSE(1), 0, 0),
    ],
)
def test_a_predictive_draw_is_the_prediction_minus_an_error(term, mean, sd):
    with model_with(term(), observed=GAPPED):
        prior = pm.sample_prior_predictive(1000, random_seed=0, compile_kwargs={"mode": PYTHON})
    errors = prior.prior["k"].values[0, :, None] * X - prior.prior_predictive["y"].values[0]
    assert (np.abs(errors.mean(axis=0) - mean) <= 4 * sd / np.sqrt(1000) + 1e-12).all()
    np.testing.assert_allclose(errors.std(axis=0), sd, rtol=0.18, atol=1e-12)
    assert sd is X or not sd or abs(np.corrcoef(errors.T)[0, 1]) < 4 / np.sqrt(1000)
    np.testing.assert_array_equal(prior.observed_data["y"], GAPPED)


def test_dims_label_a_matrix_of_measurements():
    posterior = az.from_dict({"posterior": {"k": np.linspace(0.9, 1.1, 200).reshape(2, 100)}})
    observed = np.outer(DATA, [1, 10])
    with pm.Model(coords={"time": X, "sensor": ["a", "b"]}) as model:
        y = pm.Normal("k") * np.outer(X, [1, 10])
        pf.Unfalsified("y", y, pf.ErrorBH([0.2, 2]), observed=observed, dims=("time", "sensor"))
        pf.Unfalsified("z", y, pf.Likelihood([0.2, 2]), observed=observed, dims=("time", "sensor"))
        options = {"progressbar": False, "compile_kwargs": {"mode": PYTHON}}
        pm.sample_posterior_predictive(posterior, extend_inferencedata=True, **options)
        pm.compute_log_likelihood(posterior, **options)
        with pytest.raises(ValueError, match=r"lengths \(2,\)"):
            pf.Unfalsified("w", y[:, 0], pf.ErrorBH(1), observed=DATA, dims="sensor")
    assert posterior.posterior_predictive["y"].dims == ("chain", "draw", "time", "sensor")
    assert posterior.log_likelihood["z"].dims == ("chain", "draw", "time", "sensor")
    assert posterior.log_likelihood["y"].dims == ("chain", "draw")
    assert "ErrorBH" in model.str_repr()


def test_a_column_is_never_broadcast_against_a_row():
    falsifier, expected = pf.LikelihoodSidak(0.2).kernel(), -0.5 * 0.09 / 0.04
    for prediction, observed in [(X[:, None], DATA), (X, DATA[:, None])]:
        with pm.Model() as model:
            pf.Unfalsified("y", pm.Flat("k") * prediction, falsifier, observed=observed)
        assert data_logp(model, k=1.0) == pytest.approx(expected)


def test_one_number_may_predict_one_measurement_or_all_of_them():
    for observed, expected in [(3, -2), ([3], -2), ([3, 0], -2.5)]:
        with pm.Model() as model:
            pf.Unfalsified("y", pm.Flat("k"), pf.LikelihoodSidak(1).kernel(), observed=observed)
        assert data_logp(model, k=1.0) == pytest.approx(expected)


def test_wrong_shapes_are_named_when_the_model_is_built():
    with pm.Model():
        k = pm.Normal("k")
        for prediction in (k * np.ones(4), k * pm.Data("x", np.ones(4)), k * np.ones((3, 3))):
            with pytest.raises(ValueError, match=r"but observed has shape \(3,\)"):
                pf.Unfalsified("y", prediction, pf.ErrorBH(1), observed=DATA)
        with pytest.raises(TypeError, match="pass observed="):
            pf.Unfalsified("y", k, pf.ErrorBH(1))
        with pytest.raises(TypeError, match="rule with its errors"):
            pf.Unfalsified("y", k, pf.ErrorBH, observed=DATA)


@pytest.mark.slow
def test_numba_compiles_gaussian_terms_natively_and_all_terms_quietly():
    prediction, data, scale = pt.dvector(), pytensor.shared(GAPPED), pytensor.shared(0.2)
    rules = [pf.ErrorSidak, pf.ErrorBH, pf.LikelihoodSidak, pf.LikelihoodBH]
    gaussian = [rule(scale).kernel() for rule in rules]
    others = [
        pf.ErrorBH(pm.Laplace.dist(0, scale)),
        pf.ErrorSidak(pf.of_predicted(pm.Uniform.dist(-1, 1))),
    ]
    for terms in (gaussian, [term.kernel() for term in others]):
        with warnings.catch_warnings(action="error", category=UserWarning):
            function = pytensor.function([prediction], [t.logp(prediction, data) for t in terms])
        ops = {type(node.op).__name__ for node in function.maker.fgraph.apply_nodes}
        assert "TermMarker" not in ops and ("Computed" in ops) == (terms is not gaussian)
        for point in (X, 9 * X, X * [1, 1, np.nan], X * [np.inf, 1, 1]):
            np.testing.assert_allclose(function(point), [t.scores(point, GAPPED)[2] for t in terms])


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("way", ["Unfalsified", "Potential"])
def test_stock_smc_finds_the_surviving_interval(way):
    falsifier = pf.ErrorSidak(0.2, 0.9)
    with model_with(falsifier, way):
        draws = pm.sample_smc(1000, chains=2, random_seed=0, progressbar=False).posterior["k"]
    half_width = 0.2 * stats.norm.isf((1 - 0.9 ** (1 / 3)) / 2)
    ends = ((DATA - half_width) / X).max(), ((DATA + half_width) / X).min()
    assert (draws.min(), draws.max()) == pytest.approx(ends, abs=0.003)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_nuts_and_loo_work_on_a_likelihood(sampler):
    x = np.linspace(1, 2, 40)
    data = x + np.random.default_rng(0).normal(0, 0.2, 40)
    with pm.Model():
        pf.Unfalsified("y", pm.Normal("k") * x, pf.Likelihood(0.2), observed=data)
        result = pm.sample(chains=2, nuts_sampler=sampler, random_seed=0, progressbar=False)
        pm.compute_log_likelihood(result, progressbar=False)
    precision = 1 + x @ x / 0.04
    error = result.posterior["k"].mean() - x @ data / 0.04 / precision
    assert abs(error) < 4 * az.mcse(result)["k"]
    assert az.loo(result).p == pytest.approx(1, abs=0.5)


def test_misfit_is_the_vector_of_standardised_residuals():
    prediction, free = pt.dvector(), pt.dscalar()
    laplace_width = -np.log(2 * stats.norm.sf(1))
    for term, expected in [
        (pf.ErrorBH(pm.Normal.dist(1, 2)), [0, 1]),
        (pf.Likelihood(pm.Laplace.dist(1, 2 / laplace_width)), [0, 1]),
        (pf.Likelihood(free), [0.5, 1.5]),
        (pf.Likelihood(pm.Laplace.dist(0, free)), [1, 3]),
        (pf.NMSE(25), np.array([1, 3]) / (0.5 * 1.05)),
    ]:
        function = BatchFunction([prediction, free], [term.misfit(prediction, pt.constant(GAPPED))])
        [[misfit]] = function((DATA + X)[None], np.array([2.0]))
        np.testing.assert_allclose(misfit, expected, atol=1e-9)


@pytest.mark.parametrize("observed", [DATA, GAPPED])
def test_loo_scores_each_measurement_that_is_not_missing(observed):
    present = ~np.isnan(observed)
    precision = 1 + X[present] @ X[present] / 4
    mean = X[present] @ DATA[present] / 4 / precision
    draws = np.random.default_rng(0).normal(mean, precision**-0.5, (4, 500))
    result = az.from_dict({"posterior": {"k": draws}})
    with pm.Model(coords={"x": X}):
        pf.Unfalsified("y", pm.Normal("k") * X, pf.Likelihood(2), observed=observed, dims="x")
        pm.compute_log_likelihood(result, progressbar=False, compile_kwargs={"mode": PYTHON})
    expected = stats.norm(draws[..., None] * X, 2).logpdf(DATA) * present
    np.testing.assert_allclose(result.log_likelihood["y"], expected, atol=1e-10)
    with warnings.catch_warnings(action="ignore"):  # so few points are each influential
        pointwise = az.loo(result, pointwise=True).elpd_i
    assert pointwise["x"].values.tolist() == X.tolist()
    assert (np.abs(pointwise.values) > 1e-9).tolist() == present.tolist()


def test_loo_and_its_pit_name_an_outlier_after_a_gap():
    observed = np.array([np.nan, 0, 0.1, -0.1, 3, 0, 0.1])
    options = {"progressbar": False, "compile_kwargs": {"mode": PYTHON}}
    with pm.Model(coords={"t": np.arange(7)}):
        pf.Unfalsified("y", pm.Normal("m"), pf.Likelihood(1.0), observed=observed, dims="t")
        result = pf.sample(250, random_seed=0, progressbar=False)
        pm.compute_log_likelihood(result, **options)
        pm.sample_posterior_predictive(result, extend_inferencedata=True, random_seed=0, **options)
    loo = az.loo(result, pointwise=True)
    assert loo.elpd_i.idxmin("t") == 4 and loo.pareto_k[0] < 0.5
    assert az.loo_pit(result)["y"].sel(t=4) > 0.98


def test_a_falsifier_refuses_a_pointwise_likelihood_before_loo_can_fail():
    result = az.from_dict({"posterior": {"k": np.ones((2, 10))}})
    with model_with(pf.ErrorSidak(0.2)), pytest.raises(TypeError, match=r"falsifier.*pf\.compare"):
        pm.compute_log_likelihood(result, progressbar=False)


def test_draws_of_a_fraction_of_the_measurement_do_not_keep_old_data():
    with pm.Model() as model:
        pf.Unfalsified("y", [1.0], pf.ErrorSidak(pf.of_measured(0.05)), observed=[100.0])
    draws = pm.draw(pm.observe(model, {"y": [1.0]})["y"], 1000, random_seed=0, mode=PYTHON)
    assert draws.std() == pytest.approx(0.05, rel=0.1)


def test_two_terms_on_one_prediction_keep_their_own_rules():
    with pm.Model() as model:
        prediction = pm.Flat("k") * X
        pf.Unfalsified("loose", prediction, pf.NMSE(50), observed=DATA)
        pf.Unfalsified("tight", prediction, pf.NMSE(1e-3), observed=DATA)
    logps = model.compile_logp(model.observed_RVs, sum=False, mode=PYTHON)({"k": 1.0})
    assert logps == [0, -np.inf]


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_marker_does_not_reach_the_compiler():
    k = pt.dscalar()
    function = pytensor.function([k], pf.ErrorBH(0.2).logp(k * X, DATA), mode="NUMBA")
    assert [function(1.0), function(2.0), function(np.nan)] == [0, -np.inf, -np.inf]
