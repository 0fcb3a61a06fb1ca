import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats

import pymc_falsify as pf

RULES = [pf.ErrorSidak, pf.ErrorBH, pf.LikelihoodSidak, pf.LikelihoodBH]
LAWS = {
    "biased normal": (lambda: pm.Normal.dist(3, 0.5), stats.norm(3, 0.5)),
    "Laplace": (lambda: pm.Laplace.dist(-1, 2e-9), stats.laplace(-1, 2e-9)),
    "Student t": (lambda: pm.StudentT.dist(3, sigma=1e9), stats.t(3, scale=1e9)),
    "uniform": (lambda: pm.Uniform.dist(1, 4), stats.uniform(1, 3)),
    "Gumbel": (lambda: pm.Gumbel.dist(1, 2), stats.gumbel_r(1, 2)),
    "triangular": (lambda: pm.Triangular.dist(lower=0, c=1, upper=5), stats.triang(0.2, 0, 5)),
    "truncated": (
        lambda: pm.Truncated.dist(pm.Logistic.dist(0, 1), lower=-1),
        stats.truncate(stats.make_distribution(stats.logistic)(), lb=-1),
    ),
    "inverse gamma": (lambda: pm.InverseGamma.dist(3, 1), stats.invgamma(3)),
    "shifted gamma": (lambda: pm.Gamma.dist(3, 1) - 2, stats.gamma(3, -2)),
}


def quantile(exact, p):
    return exact.ppf(p) if hasattr(exact, "ppf") else exact.icdf(p)


@pytest.mark.parametrize("name", LAWS)
def test_scores_match_scipy(name):
    make, exact = LAWS[name]
    phi, n = 0.8, 4
    probabilities = np.random.default_rng(0).beta(0.5, 0.5, (50, n)).clip(1e-5, 1 - 1e-5)
    table = quantile(exact, probabilities)
    log_p = np.sort(np.log(2 * np.minimum(exact.cdf(table), 1 - exact.cdf(table))))
    mode = optimize.minimize_scalar(
        lambda p: -exact.logpdf(quantile(exact, p)), bounds=(0, 1), options={"xatol": 1e-12}
    )
    ranks = np.arange(1, n + 1) / n

    def edge(level):
        ends = quantile(exact, np.array([level / 2, 1 - level / 2]))
        return -mode.fun - exact.logpdf(ends).min(axis=0)

    shortfall = (-mode.fun - exact.logpdf(table)).sum(axis=1)
    sidak = 1 - phi ** (1 / n)
    expected = [
        (-log_p[:, 0], -np.log(sidak)),
        ((np.log(ranks) - log_p).max(axis=1), -np.log(1 - phi)),
        (shortfall, n * edge(sidak)),
        (shortfall, edge((1 - phi) * ranks).sum()),
    ]
    for rule, (discrepancy, threshold) in zip(RULES, expected, strict=True):
        scores = rule(make(), phi).scores(table, np.zeros(n))
        np.testing.assert_allclose(scores[0], discrepancy, atol=1e-6)
        assert scores[1] == pytest.approx(threshold, abs=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: 1,
        lambda: pm.Laplace.dist(0, 1),
        lambda: pm.Uniform.dist(-1, 1),
        lambda: pm.Gumbel.dist(0, 1),
        lambda: pf.combine_errors(pm.Uniform.dist(-1, 1), pm.Uniform.dist(-0.5, 0.1)),
    ],
    ids=["Gaussian", "Laplace", "uniform", "Gumbel", "combined"],
)
@pytest.mark.parametrize("rule", RULES[:3])
def test_discrepancy_is_finite_and_grows_far_away(rule, make):
    distances = np.geomspace(3, 1e12, 60)
    falsifier = rule(make())
    for side in (1, -1):
        table = np.stack([side * distances, np.zeros(60)], axis=1)
        discrepancy, _, _ = falsifier.scores(table, [0, 0])
        assert np.isfinite(discrepancy).all()
        assert (np.diff(discrepancy) > 0).all()
    broken = [[np.nan, 0], [0, np.inf], [-np.inf, 0]]
    discrepancy, _, log_weight = falsifier.kernel().scores(broken, [0, 0])
    assert not np.isfinite(discrepancy).any()
    assert (log_weight == -np.inf).all()


@pytest.mark.parametrize("rule", RULES[2:])
def test_likelihood_rules_keep_exactly_the_support_of_uniform_errors(rule):
    table = [[0.1, 0.7, 0.3], [0.1, 0.7 + 1e-9, 0.3], [0.1 - 1e-9, 0.5, 0.5]]
    kept = rule(pm.Uniform.dist(0.1, 0.7)).keeps(table, np.zeros(3))
    assert kept.tolist() == [True, False, False]


def test_a_mixture_is_a_law():
    parts = [pm.Normal.dist(0, 1), pm.Normal.dist(2, 5)]
    falsifier = pf.ErrorSidak(pm.Mixture.dist([0.9, 0.1], parts), 0.99)
    ends = np.array(falsifier.bounds(0, 0))
    probabilities = 0.9 * stats.norm.cdf(ends) + 0.1 * stats.norm(2, 5).cdf(ends)
    np.testing.assert_allclose(probabilities, [0.005, 0.995], rtol=1e-9)


def test_each_column_of_a_matrix_has_its_own_law():
    scales, observed = np.array([1, 10, 100]), np.zeros((4, 3))
    observed[0, 0] = np.nan
    falsifier = pf.ErrorSidak(pm.Laplace.dist(0, scales), 0.9)
    _, upper = falsifier.bounds(np.zeros((2, 4, 3)), observed)
    expected = observed - scales * np.log(1 - 0.9 ** (1 / 11))
    np.testing.assert_allclose(upper, [expected, expected])
    _, threshold, _ = pf.LikelihoodBH(pm.Laplace.dist(0, scales), 0.9).scores(observed, observed)
    assert threshold == pytest.approx(-np.log(0.1 * np.arange(1, 12) / 11).sum())


def test_laws_of_different_shapes_share_levels_in_the_most_lenient_way():
    freedom, levels = np.array([2, 50]), np.array([0.05, 0.1])
    t = stats.t(freedom)
    table = t.logpdf(0) - t.logpdf(t.isf(levels[:, None] / 2))
    for order in (freedom, freedom[::-1]):
        falsifier = pf.LikelihoodBH(pm.StudentT.dist(order), 0.9)
        _, threshold, _ = falsifier.scores([0, 0], [0, 0])
        assert threshold == pytest.approx(max(np.trace(table), np.trace(table[::-1])))


def test_identity_depends_on_the_law_and_not_on_how_it_is_written():
    observed = np.array([1.0, 2.0, 3.0])

    def identity(errors):
        return pf.ErrorSidak(errors).identity(observed)

    same = [0.3, 0.1 + 0.2, [0.3] * 3, pm.Normal.dist(0, tau=1 / 0.09), pf.combine_errors(0.3)]
    assert all(identity(errors) == identity(0.3) for errors in same)
    assert identity(0.3)["errors"].startswith("95% within [-0.588, 0.588]")
    others = [0.3, 0.3001, [0.3, 0.3, 0.2], pm.Normal.dist(0.01, 0.3), pm.Laplace.dist(0, 0.3)]
    others += [pf.of_measured(0.3), pf.of_predicted(0.3)]
    assert len({identity(errors)["errors"] for errors in others}) == len(others)


def test_identity_tells_rules_kernels_and_settings_apart():
    terms = [rule(1) for rule in RULES] + [pf.ErrorBH(1).kernel(), pf.ErrorBH(1, 0.9), pf.NMSE(1)]
    assert len({str(term.identity(np.arange(3.0))) for term in terms}) == len(terms)
    assert pf.Likelihood(1).identity(np.ones(2)) == pf.Likelihood(2).identity(np.ones(2))


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        (lambda: 0, "must be positive"),
        (lambda: [1, -2], "not -2"),
        (lambda: np.nan, "must be positive"),
        (lambda: pm.Normal.dist(0, -1), "must be positive"),
        (lambda: pm.Laplace.dist(0, -1), "must be positive"),
        (lambda: "wide", "real numbers"),
        (lambda: pm.Normal, "unnamed PyMC distribution"),
        (lambda: stats.norm(), "unnamed PyMC distribution"),
        (lambda: pm.Poisson.dist(3), "discrete"),
        (lambda: pm.Dirichlet.dist(np.ones(2)), "multivariate"),
        (lambda: pm.VonMises.dist(0, 1), "log CDF"),
    ],
)
def test_bad_errors_are_named(errors, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pf.ErrorSidak(errors())


@pytest.mark.parametrize("scale", [2, np.array([1, 2, 3])])
def test_bounds_by_rank_match_the_quantiles(scale):
    table = np.random.default_rng(0).normal(size=(40, 3))
    rank = stats.rankdata(-np.abs(table / scale), axis=1)
    _, upper = pf.ErrorBH(pm.Laplace.dist(0, scale), 0.9).bounds(table, np.zeros(3))
    np.testing.assert_allclose(upper, -scale * np.log(0.1 * rank / 3))


@pytest.mark.parametrize(
    ("law", "reference"),
    [
        (lambda: pm.Laplace.dist(0.3, 0.7), stats.laplace(0.3, 0.7)),
        (lambda: pm.StudentT.dist(4, sigma=2), stats.t(4, scale=2)),
        (lambda: pm.Uniform.dist(-1, 3), stats.uniform(-1, 4)),
        (lambda: pm.Gumbel.dist(0, 1), stats.gumbel_r()),
        (lambda: pm.Triangular.dist(-1, 1, 0.001), stats.triang(0.5005, -1, 2)),
    ],
)
def test_error_bh_finds_the_deciding_rank_under_symmetric_and_skewed_laws(law, reference):
    errors = reference.rvs((300, 200), random_state=0)
    errors[100:200] = reference.median() + 0.3 * (errors[100:200] - reference.median())
    p = np.sort(2 * np.minimum(reference.cdf(errors), reference.sf(errors)))
    expected = -np.log(p * 200 / np.arange(1, 201)).min(axis=1)
    rule, observed = pf.ErrorBH(law()), np.zeros(200)
    np.testing.assert_allclose(rule.scores(errors, observed)[0], expected, atol=1e-8)
    errors[0, 5], errors[1, 7] = np.nan, np.inf
    assert not rule.keeps(errors[:2], observed).any()


def test_error_bh_with_another_law_gives_the_same_term_when_compiled():
    with pm.Model() as model:
        rule = pf.ErrorBH(pm.Laplace.dist(0, pm.Data("scale", 0.5))).kernel()
        pm.Potential("y", rule.logp(pm.Flat("x", shape=3), np.zeros(3)))
    errors = np.array([0.4, -1.1, 0.2])
    p = np.sort(2 * stats.laplace(0, 0.5).sf(np.abs(errors)))
    expected = np.log(p * 3 / np.arange(1, 4)).min()
    assert model.compile_logp()({"x": errors}) == pytest.approx(expected)


def test_a_users_rule_can_read_the_density_below_its_peak():
    class WorstDensity(pf.Falsifier):
        def discrepancy(self, residuals):
            return -residuals.log_density_ratio.min()

        def threshold(self, residuals):
            return 3.0

    errors = np.array([[0.5, -1.0], [2.0, 0.1]])
    found = WorstDensity(pm.Gumbel.dist(0, 1)).scores(errors, np.zeros(2))[0]
    law = stats.gumbel_r()
    np.testing.assert_allclose(found, law.logpdf(0) - law.logpdf(errors).min(axis=1))
