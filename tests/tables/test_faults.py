from itertools import combinations

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_falsify as pf


def table(n_runs, n_sensors, rng):
    return rng.uniform(-1, 1, (n_runs, 2)) @ rng.normal(0, 3, (2, n_sensors))


@pytest.mark.parametrize("rule", [pf.ErrorSidak, pf.ErrorBH, pf.LikelihoodSidak])
@pytest.mark.parametrize("errors", [1.0, pm.Laplace.dist(0, 0.7), pf.autoregressive(1.0, 0.7)])
def test_the_sets_are_those_that_trying_every_subset_finds(rule, errors):
    rng, falsifier = np.random.default_rng(0), rule(errors, 0.9)
    runs = table(150, 6, rng)
    measured = runs[0] + rng.normal(size=6) + [9, 0, 0, -8, 0, 0]
    for size in range(6):
        counts = {
            own: falsifier.keeps(runs, np.where(np.isin(range(6), own), np.nan, measured)).sum()
            for own in combinations(range(6), size)
        }
        if expected := {own: count for own, count in counts.items() if count}:
            break
    found = pf.faulty_sensors(runs, measured, falsifier)
    assert size and dict(found.values.tolist()) == expected


@pytest.mark.parametrize("kind", ["independent", "autoregressive", "shared"])
def test_four_faulty_sensors_among_two_hundred_are_found(kind):
    rng = np.random.default_rng(1)
    runs = pd.DataFrame(table(1000, 200, rng)).add_prefix("s")
    errors, noise = {
        "independent": (1.0, rng.normal(size=200)),
        "autoregressive": (
            pf.autoregressive(1.0, 0.9),
            rng.multivariate_normal([0] * 200, 0.9 ** abs(np.subtract.outer(*[range(200)] * 2))),
        ),
        "shared": (pf.combine_errors(1.0, pf.shared(5.0)), rng.normal(size=200) + 6),
    }[kind]
    measured, planted = runs.iloc[7] + noise, ["s3", "s50", "s51", "s199"]
    measured[planted] += [12, -10, 15, 40]
    measured["s100"] = np.nan
    found = pf.faulty_sensors(runs, measured, pf.ErrorSidak(errors))
    assert found["sensors"].tolist() == [tuple(planted)]


def test_sound_sensors_are_accused_at_most_one_minus_phi_of_the_time():
    rng, falsifier, n = np.random.default_rng(2), pf.ErrorSidak(1.0, 0.9), 40
    runs, accused = table(100, 30, rng), np.zeros(2)
    for measured in runs[:n] + rng.normal(size=(n, 30)):
        accused[0] += pf.faulty_sensors(runs, measured, falsifier)["sensors"][0] != ()
        accused[1] += not pf.leave_one_out(runs, measured, falsifier)["validated"].all()
    assert (accused / n <= 0.1 + 2 * np.sqrt(0.09 / n)).all()


def test_too_many_faults_are_a_verdict_on_the_model():
    with pytest.raises(pf.ModelFalsified, match="any 2 of the 5"):
        pf.faulty_sensors(np.zeros((3, 5)), [9, 9, 9, 0, 0], pf.ErrorSidak(1.0), max_faults=2)
