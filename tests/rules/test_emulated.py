"""An emulator's error in each kind of term."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from emulated_problems import smooth, table
from scipy import stats

import pymc_falsify as pf
from pymc_falsify.graph.batching import BatchFunction
from pymc_falsify.graph.target import Target
from pymc_falsify.graph.uncertainty import CAUTION

#: Far below the error of an emulator of seven runs.
SIGMA, PHI = 0.002, 0.9
CORRELATION = 0.8 ** np.abs(np.subtract.outer(range(4), range(4)))


def correlated(rng, outputs):
    return rng.multivariate_normal(np.zeros(4), SIGMA**2 * CORRELATION, len(outputs))


def independent(rng, outputs):
    return rng.normal(0, SIGMA, outputs.shape)


#: A falsifier, and how to draw its errors.
CASES = {
    "ErrorSidak": (lambda: pf.ErrorSidak(SIGMA, PHI), independent),
    "ErrorBH": (lambda: pf.ErrorBH(SIGMA, PHI), independent),
    "LikelihoodSidak": (lambda: pf.LikelihoodSidak(SIGMA, PHI).kernel(), independent),
    "LikelihoodBH": (lambda: pf.LikelihoodBH(SIGMA, PHI), independent),
    "NMSE": (lambda: pf.NMSE(0.005), independent),
    "uniform": (
        lambda: pf.ErrorSidak(pm.Uniform.dist(0, SIGMA), PHI),
        lambda rng, outputs: rng.uniform(0, SIGMA, outputs.shape),
    ),
    "autoregressive": (lambda: pf.ErrorSidak(pf.autoregressive(SIGMA, 0.8), PHI), correlated),
    "multivariate": (
        lambda: pf.ErrorSidak(pm.MvNormal.dist(cov=SIGMA**2 * CORRELATION), PHI),
        correlated,
    ),
    "shared": (
        lambda: pf.ErrorSidak(pf.combine_errors(measurement=[SIGMA, pf.shared(SIGMA)]), PHI),
        lambda rng, outputs: independent(rng, outputs) + independent(rng, outputs[:, :1]),
    ),
    "function": (
        lambda: pf.ErrorSidak(lambda g: pm.Normal.dist(0.1 * g, SIGMA * (1 + abs(g))), PHI),
        lambda rng, outputs: 0.1 * outputs + independent(rng, outputs) * (1 + abs(outputs)),
    ),
}


def kept(emulator, rule, truths, observed, transform=lambda values: values):
    a, b, data = pt.dscalar(), pt.dscalar(), pt.tensor(shape=(4,))
    log_term = rule.log_term(transform(emulator(a=a, b=b)), data)
    return np.isfinite(BatchFunction([a, b, data], [log_term])(*truths.values(), observed)[0])


@pytest.mark.filterwarnings("ignore:These parameters are outside")
@pytest.mark.parametrize("case", CASES)
def test_true_model_survives_a_poor_emulator_with_probability_phi(case):
    make, draw = CASES[case]
    truths, outputs = table(smooth, 300, seed=99)
    observed, shares = outputs - draw(np.random.default_rng(0), outputs), []
    for seed in range(3):
        emulator = pf.Emulator(*table(smooth, 7, seed))
        shares.append(kept(emulator, make(), truths, observed).mean())
    assert np.mean(shares) >= PHI
    means = emulator.simulate(**truths)[:40]
    rule = make()
    assert np.mean([rule.keeps(*pair) for pair in zip(means, observed, strict=False)]) < 0.5


def test_error_passes_through_a_change_of_the_prediction():
    def transform(values):
        return 1000 * (pt.exp(values[::-1]) - values.sum())

    truths, outputs = table(smooth, 300, seed=99)
    observed = 1000 * (np.exp(outputs[:, ::-1]) - outputs.sum(axis=1, keepdims=True))
    emulator, rule = pf.Emulator(*table(smooth, 7)), pf.ErrorSidak(SIGMA, PHI)
    assert kept(emulator, rule, truths, observed, transform).mean() >= PHI
    assert kept(emulator, rule, truths, observed + 2000, transform).mean() < 0.1


WAYS = {
    "Unfalsified": lambda g, y: pf.Unfalsified("y", g, pf.Likelihood(SIGMA), y),
    "Potential": lambda g, y: pm.Potential("y", pf.Likelihood(SIGMA).logp(g, y).sum()),
    "Normal": lambda g, y: pm.Normal("y", g, SIGMA, observed=y),
    "by hand": lambda g, y: pm.Potential("y", pm.logp(pm.Normal.dist(g, SIGMA), y).sum()),
    "autoregressive": lambda g, y: pf.Unfalsified(
        "y", g, pf.Likelihood(pf.autoregressive(SIGMA, 0.8)), y
    ),
    "MvNormal": lambda g, y: pm.MvNormal("y", g, cov=SIGMA**2 * CORRELATION, observed=y),
}


@pytest.mark.parametrize("way", WAYS)
def test_gaussian_likelihood_takes_in_the_emulators_covariance(way):
    emulator, observed = pf.Emulator(*table(smooth, 7)), smooth(0.6, 0.4)
    with pm.Model() as model:
        WAYS[way](emulator(a=pm.Uniform("a", 0, 1), b=pm.Uniform("b", 0, 1)), observed)
    points = np.array([[0.6, 0.4], [0.55, 0.45], [0.2, 0.7]])
    noise = SIGMA**2 * (CORRELATION if way in ("autoregressive", "MvNormal") else np.eye(4))
    deviations = CAUTION * emulator.surrogate.deviations(points)
    expected = [
        stats.multivariate_normal(mean, noise + own.T @ own).logpdf(observed)
        for mean, own in zip(emulator.surrogate.mean(points), deviations, strict=True)
    ]
    found = Target(model)(points, np.zeros(3), 1.0, 0).log_weight
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [pf.Likelihood(SIGMA), pf.ErrorSidak(SIGMA)], ids=repr)
def test_pymcs_own_log_density_allows_for_the_emulator(rule):
    emulator = pf.Emulator(*table(smooth, 7))
    with pm.Model() as model:
        a, b = (pm.Uniform(name, 0, 1, default_transform=None) for name in "ab")
        pf.Unfalsified("y", emulator(a=a, b=b), rule, smooth(0.6, 0.4))
    expected = Target(model)(np.array([[0.6, 0.4]]), np.zeros(1), 1.0, 0).log_weight[0]
    assert model.compile_logp()({"a": 0.6, "b": 0.4}) == pytest.approx(expected)
