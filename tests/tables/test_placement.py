from itertools import combinations

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_falsify as pf

PHI = 0.9


def table(seed, n_runs=200, n_sensors=7):
    rng = np.random.default_rng(seed)
    parameters = rng.uniform(-1, 1, (n_runs, 3))
    runs = parameters @ rng.normal(size=(3, n_sensors)) + parameters[:, :1] ** 2
    return pd.DataFrame(runs, columns=[f"s{i}" for i in range(n_sensors)]), parameters


def reach(count):
    return stats.norm.isf((1 - PHI ** (1 / count)) / 2)


def exact_share(runs, sigma):
    """Under Šidák's rule and independent Gaussian errors, in closed form."""
    gaps, z = (runs[:, None] - runs) / sigma, reach(runs.shape[1])
    return (stats.norm.cdf(z - gaps) - stats.norm.cdf(-z - gaps)).prod(axis=2).mean()


@pytest.mark.parametrize("seed", range(3))
def test_the_layout_is_within_two_percent_of_the_best_subset(seed):
    runs, _ = table(seed)
    layout = pf.place_sensors(runs, pf.ErrorSidak(0.2, PHI), 3, random_seed=seed)
    shares = {own: exact_share(runs[list(own)].values, 0.2) for own in combinations(runs, 3)}
    assert shares[tuple(sorted(layout.index))] <= 1.02 * min(shares.values())
    for count, (_, row) in enumerate(layout.iterrows(), 1):
        exact = exact_share(runs[layout.index[:count]].values, 0.2)
        assert abs(row["survivors"] - exact) < 4 * row["survivors_se"]
        assert row["survivors_q05"] < row["survivors_q50"] < row["survivors_q95"]


@pytest.mark.parametrize("rule", [pf.ErrorSidak, pf.ErrorBH, pf.LikelihoodSidak])
def test_correlated_errors_and_other_rules_get_their_own_best_layout(rule):
    runs = table(5, 100, 6)[0].values
    covariance = 0.09 * 0.9 ** np.abs(np.subtract.outer(range(6), range(6)))
    noise = np.random.default_rng(0).multivariate_normal(np.zeros(6), covariance, 3000)
    measured = np.tile(runs, (30, 1)) - noise
    shares = {}
    for own in map(list, combinations(range(6), 2)):
        values, vectors = np.linalg.eigh(covariance[np.ix_(own, own)])
        white = (runs[:, own] - measured[:, None, own]) @ (vectors / values**0.5) @ vectors.T
        shares[tuple(own)] = rule(1.0, PHI).keeps(white, np.zeros(2)).mean()
    falsifier = rule(pm.MvNormal.dist(np.zeros(6), covariance), PHI)
    layout = pf.place_sensors(runs, falsifier, 2, random_seed=0)
    share = shares[tuple(sorted(layout.index))]
    assert share <= 1.02 * min(shares.values())
    assert abs(layout["survivors"].iloc[-1] - share) < 6 * layout["survivors_se"].iloc[-1]


@pytest.mark.parametrize(
    "errors",
    [
        lambda sigma: sigma,
        lambda sigma: pm.Uniform.dist(-sigma.values, 2 * sigma.values),
        lambda sigma: pf.combine_errors(sigma, pf.shared(pf.of_predicted(0.1))),
    ],
)
def test_units_and_the_order_of_columns_change_nothing(errors):
    runs = table(1, 60, 5)[0]
    sigma, units = pd.Series(np.linspace(0.1, 0.3, 5), runs.columns), 10.0 ** np.arange(-9, 6, 3)
    order = runs.columns[[3, 0, 4, 2, 1]]
    first = pf.place_sensors(runs, pf.ErrorSidak(errors(sigma)), 2, random_seed=0)
    falsifier = pf.ErrorSidak(errors((sigma * units)[order]))
    second = pf.place_sensors((runs * units)[order], falsifier, 2, random_seed=0)
    pd.testing.assert_frame_equal(first, second)


@pytest.mark.parametrize(
    "errors",
    [
        lambda: pf.combine_errors([0.1, pf.of_measured(0.1)], pm.Uniform.dist(0, 0.3)),
        lambda: pf.combine_errors(0.1, lambda g: pm.Normal.dist(0.2 * g, 0.1 * abs(g))),
        lambda: pf.combine_errors(0.1, pf.shared(pm.Uniform.dist(-1, 1))),
        lambda: pf.autoregressive(0.2, 0.9),
    ],
)
def test_the_true_run_survives_the_simulated_tests_with_probability_phi(errors):
    layout = pf.place_sensors([[3.0, 4, 5, 6]], pf.ErrorSidak(errors(), PHI), 3, random_seed=0)
    assert (abs(layout["survivors"] - PHI) < 4 * layout["survivors_se"]).all()


def test_a_sensor_that_tells_nothing_shows_as_a_loss():
    runs = pd.DataFrame({"blind": 0.0, "good": np.linspace(0, 5, 300), "deaf": 1.0})
    layout = pf.place_sensors(runs, pf.ErrorSidak(0.1, PHI), 3, random_seed=0)
    assert layout.index[0] == "good"
    assert (np.diff(layout["survivors"]) > 0).all()


def test_a_target_draws_the_sensors_to_what_decides_it():
    a, b = np.random.default_rng(0).uniform(size=(2, 2000))
    runs, falsifier = pd.DataFrame({"a": 5 * a, "b": b}), pf.ErrorSidak(0.02, PHI)
    assert pf.place_sensors(runs, falsifier, 1, random_seed=0).index[0] == "a"
    layout = pf.place_sensors(runs, falsifier, 1, target=pd.Series(10 * b)[::-1], random_seed=0)
    assert layout.index[0] == "b"
    assert layout["target_width_q50"].iloc[0] == pytest.approx(0.4 * reach(1), rel=0.03)
    assert len(pf.plot_placement(layout).axes) == 2


def test_classes_draw_the_sensors_to_where_they_differ():
    a = np.linspace(0, 1, 200)
    classes = {"one": {"wide": 9 * a, "sign": a / 9}, "two": {"sign": a / 9 + 1, "wide": 9 * a}}
    layout = pf.place_sensors(classes, pf.ErrorSidak(0.1), 1, random_seed=0)
    assert layout.index[0] == "sign" and layout["confusion"].iloc[0] < 0.01
    same = pf.place_sensors(classes, pf.ErrorSidak(0.1), 1, installed=["sign"], random_seed=0)
    assert same.index.tolist() == ["wide"]


def test_installed_sensors_costs_and_budgets_steer_the_choice():
    a, b = np.random.default_rng(0).uniform(size=(2, 300))
    runs = pd.DataFrame({"a": 3 * a, "twin": 2.8 * a, "b": b})

    def chosen(n, **options):
        return list(pf.place_sensors(runs, pf.ErrorSidak(0.05), n, random_seed=0, **options).index)

    assert chosen(1) == ["a"]
    assert chosen(1, installed=["a"]) == ["b"]
    assert chosen(2, cost={"a": 5, "twin": 1, "b": 1}) == ["twin", "b"]
    assert chosen(3, cost=[5, 1, 1], budget=2.5) == ["twin", "b"]


def test_one_sensor_stands_for_its_load_cases():
    a, b = np.random.default_rng(0).uniform(size=(2, 200))
    runs = pd.DataFrame({("p", 1): 3 * a, ("q", 1): 2 * a, ("p", 2): 3 * a, ("q", 2): 2 * b})
    falsifier = pf.ErrorSidak(0.1, PHI)
    layout = pf.place_sensors(runs, falsifier, 1, random_seed=0)
    [(sensor, row)] = layout.iterrows()
    assert sensor == "q"
    assert abs(row["survivors"] - exact_share(runs["q"].values, 0.1)) < 4 * row["survivors_se"]
    named = pf.place_sensors(runs.values, falsifier, 1, groups={"q": [1, 3]}, random_seed=0)
    assert named.index.tolist() == ["q"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 8}, "from 1 to 7"),
        ({"installed": ["s9"]}, "s9"),
        ({"cost": {"s0": 1}}, "each sensor"),
        ({"target": np.ones(5)}, "5 rows"),
        ({"target": np.full(200, np.nan)}, "NaN"),
        ({"falsifier": pf.Likelihood(1.0)}, "needs a falsifier"),
        ({"budget": 0.5}, "buys no sensor"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pf.place_sensors(table(0)[0], **{"falsifier": pf.ErrorSidak(1.0), "n": 2, **options})
