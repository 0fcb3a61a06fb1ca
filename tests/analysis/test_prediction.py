import numpy as np
import pymc as pm
import pytest
import xarray as xr
from known_problems import sidak
from oscillators import FORCED, NAMES, cubic_quintic
from scipy import integrate, special, stats
from small_models import run

import pymc_falsify as pf
from pymc_falsify.simulators.ode.ops import Solve

REACH = 0.3 * sidak(1)


def located(mean, rule=None):
    with pm.Model() as model:
        pf.Unfalsified("y", pm.Normal("x", mean), rule or pf.ErrorSidak(0.3, 0.95), observed=1.0)
    return model


def integral(function, mean):
    def weighted(x):
        return function(x) * stats.norm.pdf(x, mean)

    return integrate.quad(weighted, 1 - REACH, 1 + REACH, points=[1])[0]


def kernel(x):
    return special.erfc(abs(x - 1) / 0.3 / np.sqrt(2))


@pytest.fixture(scope="module")
def classes():
    models = {"low": located(-1), "high": located(2)}
    return models, {name: run(model) for name, model in models.items()}


def test_a_new_input_is_simulated_for_every_draw():
    model = cubic_quintic("Bayes")
    idata, times = run(model, draws=20, chains=2), np.linspace(0.1, 1, 10)
    force = pf.Signal(np.sin(np.arange(101) / 5), dt=0.01)
    predicted = pf.predict(idata, FORCED(times, force, **{name: model[name] for name in NAMES}))
    expected = FORCED.simulate(times, force, **{n: idata.posterior[n].values for n in NAMES})
    assert predicted.dims[:2] == ("chain", "draw")
    np.testing.assert_allclose(predicted, expected, atol=1e-3 * expected.std())


def test_classes_are_averaged_by_their_probabilities(classes):
    models, idatas = classes
    summary = pf.bands(pf.predict(idatas, "x", models), prob=0.5)
    total = sum(integral(np.ones_like, mean) for mean in (-1, 2))
    assert summary["mean"] == pytest.approx(
        sum(integral(lambda x: x, m) for m in (-1, 2)) / total, abs=0.03
    )
    below = sum(stats.norm.cdf(summary["lower"], m) - stats.norm.cdf(1 - REACH, m) for m in (-1, 2))
    assert below / total == pytest.approx(0.25, abs=0.04)
    np.testing.assert_allclose(
        [summary["minimum"], summary["maximum"]], [1 - REACH, 1 + REACH], atol=0.01
    )


def test_a_variable_without_draws_is_named(classes):
    with pm.Model(), pytest.raises(ValueError, match=r"no draws of.*other"):
        pf.predict(classes[1]["low"], 2 * pm.Normal("other"))


def test_bands_refuse_draws_that_diverge(classes):
    models, idatas = classes
    with pytest.raises(ValueError, match="predict NaN"):
        pf.bands(
            pf.predict(idatas["low"], lambda model: pm.math.log(model["x"] - 1), models["low"])
        )


@pytest.mark.parametrize("weighted", [False, True])
def test_kernel_regression_weights_each_survivor_once(weighted):
    rule = pf.ErrorSidak(0.3, 0.95)
    model = located(-1, rule.kernel() if weighted else rule)
    found = pf.kernel_regression(run(model), model["x"] ** 2, model)
    expected = integral(lambda x: x**2 * kernel(x), -1) / integral(kernel, -1)
    assert abs(found["mean"] - expected) <= 4 * found["se"] < 0.06


def test_kernel_regression_across_classes_has_an_error_bar_that_holds(classes):
    models, _ = classes
    expected = sum(integral(lambda x: x * kernel(x), m) for m in (-1, 2))
    expected /= sum(integral(kernel, m) for m in (-1, 2))
    scores = []
    for seed in range(12):
        idatas = {
            n: pf.sample_rejection(3000, model=m, random_seed=[seed, len(n)])
            for n, m in models.items()
        }
        found = pf.kernel_regression(idatas, "x", models)
        scores.append(float((found["mean"] - expected) / found["se"]))
    assert 0.001 < stats.chi2.cdf(np.square(scores).sum(), 12) < 0.999


def test_kernel_regression_refuses_another_models_falsifier(classes):
    with pytest.raises(ValueError, match="not sampled with"):
        pf.kernel_regression(classes[1]["low"], "x", located(-1, pf.ErrorSidak(0.2)))


def test_copies_of_a_draw_are_simulated_once_and_keep_their_places(monkeypatch):
    solved, solve = [], Solve.run

    def counted(op, accuracy, parameters, *shared):
        solved.append(len(parameters))
        return solve(op, accuracy, parameters, *shared)

    monkeypatch.setattr(Solve, "run", counted)
    rates = np.array([[3.0, 1, 3, 2], [2, 2, 1, 3]])
    idata = xr.DataTree.from_dict({"posterior": xr.Dataset({"k": (("chain", "draw"), rates)})})
    with pm.Model():
        decay = pf.ODE(lambda t, y, p, u: [-p.k * y[0]], ["k"], [1.0])
        predicted = pf.predict(idata, decay([0.5], k=pm.Uniform("k", 0, 5)))
    np.testing.assert_allclose(predicted[..., 0], np.exp(-rates / 2), rtol=1e-3)
    assert sum(solved) == 3
