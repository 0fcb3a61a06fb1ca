import itertools
import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from emulated_problems import diverging, smooth, table

import pymc_falsify as pf

FRESH, FRESH_OUTPUTS = table(smooth, 500, seed=99)


def scores(emulator, parameters, outputs):
    return (emulator.simulate(**parameters) - outputs) / emulator.standard_deviation(**parameters)


def test_forty_runs_give_a_smooth_simulator_to_a_thousandth():
    errors = pf.Emulator(*table(smooth, 40)).simulate(**FRESH) - FRESH_OUTPUTS
    assert np.sqrt(np.mean(errors**2)) < 1e-3


@pytest.mark.filterwarnings("ignore:These parameters are outside")
@pytest.mark.parametrize("n", [6, 12, 40])
def test_stated_error_covers_the_error_on_fresh_runs(n):
    emulators = [pf.Emulator(*table(smooth, n, seed)) for seed in range(8)]
    sizes = np.abs([scores(emulator, FRESH, FRESH_OUTPUTS) for emulator in emulators])
    assert np.mean(sizes < 2) > 0.85 and np.mean(sizes < 4) > 0.98
    assert np.median(sizes) > 0.1


def test_validation_reports_the_error_on_fresh_runs():
    parameters, outputs = table(smooth, 40)
    emulator = pf.Emulator(parameters, pd.DataFrame(outputs, columns=list("wxyz")))
    found = emulator.validate()
    real = np.sqrt(np.mean((emulator.simulate(**FRESH) - FRESH_OUTPUTS) ** 2, axis=0))
    assert list(found.index) == list("wxyz")
    assert real.mean() / 3 < found["rmse"].mean() < 10 * real.mean()
    assert (found["relative_rmse"] < 0.02).all()
    assert found["coverage"].mean() > 0.85


def test_validation_does_not_judge_the_emulator_by_extrapolation():
    x = np.array([0.1, *np.linspace(0.5, 2, 12)])
    found = pf.Emulator({"x": x}, 1 / x[:, None]).validate().iloc[0]
    assert found["median_error"] <= found["max_error"] < 0.2


def test_validation_shows_that_noise_cannot_be_predicted():
    parameters, _ = table(smooth, 60)
    found = pf.Emulator(parameters, np.random.default_rng(0).normal(size=(60, 3))).validate()
    assert (found["relative_rmse"] > 0.9).all() and found["coverage"].mean() > 0.85


def springs(unit):
    """As on a bridge, each support acts only within a part of its range of stiffness."""
    fixity = 1 / (1 + 10 ** (-6 * (unit[:, 1:] - [0.2, 0.5, 0.45, 0.8])))
    mixing = np.random.default_rng(0).random((4, 7))
    return (3 - 0.6 * fixity @ mixing) / (1 + unit[:, :1])


def test_grid_of_four_levels_does_not_claim_to_know_what_lies_between():
    grid = np.array(list(itertools.product(np.linspace(0, 1, 4), repeat=5)))
    emulator = pf.Emulator({f"x[{i}]": grid[:, i] for i in range(5)}, springs(grid))
    between = np.random.default_rng(1).random((2000, 5))
    errors = emulator.simulate(x=between) - springs(between)
    assert np.mean(np.abs(errors) < 2 * emulator.standard_deviation(x=between)) > 0.9
    assert emulator.standard_deviation(x=grid).max() < errors.std() / 10


def test_validation_on_a_grid_holds_out_whole_levels():
    grid = np.array(list(itertools.product(np.linspace(0, 1, 4), repeat=3)))
    padded = np.pad(grid, ((0, 0), (0, 2)))
    emulator = pf.Emulator({f"x[{i}]": grid[:, i] for i in range(3)}, springs(padded))
    between = np.random.default_rng(1).random((500, 3))
    errors = emulator.simulate(x=between) - springs(np.pad(between, ((0, 0), (0, 2))))
    assert emulator.validate()["rmse"].mean() > errors.std(axis=0).mean() / 2


def test_outside_its_runs_it_warns_and_states_a_large_error():
    emulator = pf.Emulator(*table(smooth, 40))
    far = {"a": np.array([1.3, 2.0, -0.5, 4.0]), "b": np.array([0.5, 0.5, 2.0, 0.5])}
    with pytest.warns(UserWarning, match="outside the range of the runs"):
        assert (np.abs(scores(emulator, far, smooth(**far))) < 3).all()


def test_parameter_over_many_decades_and_one_wild_run_do_not_spoil_the_fit():
    stiffness = np.geomspace(1e6, 1e12, 30)
    outputs = np.column_stack([np.log(stiffness), 1 / (1 + stiffness / 1e9)])
    outputs[0] = 1e15
    emulator = pf.Emulator({"k": stiffness}, outputs)
    np.testing.assert_allclose(emulator.simulate(k=3e9), [np.log(3e9), 0.25], rtol=0.02)


def test_runs_with_no_solution_mark_a_region_and_leave_the_rest_alone():
    emulator = pf.Emulator(*table(diverging, 60))
    assert np.isnan(emulator.simulate(a=0.9, b=0.5)).all()
    np.testing.assert_allclose(emulator.simulate(a=0.3, b=0.5), smooth(0.3, 0.5), atol=1e-3)


def test_tables_of_an_external_give_its_array_parameters_back():
    external = pf.External(lambda k, c: c * k.sum(axis=0), shape=2, param_shapes={"k": (2, 2)})
    rng = np.random.default_rng(0)
    external.simulate(k=rng.random((60, 2, 2)), c=rng.random(60))
    parameters, predictions = external.runs()
    emulator = pf.Emulator(parameters.iloc[::-1, ::-1], predictions)
    k = np.array([[0.2, 0.7], [0.4, 0.5]])
    np.testing.assert_allclose(emulator.simulate(k=k, c=0.5), [0.3, 0.6], atol=0.01)
    symbolic = emulator(k=pt.as_tensor(k), c=0.5)
    np.testing.assert_allclose(symbolic.eval(), emulator.simulate(k=k, c=0.5))
    copy = pickle.loads(pickle.dumps(emulator))
    np.testing.assert_array_equal(copy.simulate(k=k, c=0.5), emulator.simulate(k=k, c=0.5))


def test_constant_output_and_repeated_runs_are_harmless():
    a = np.tile(np.linspace(0, 1, 10), 2)
    emulator = pf.Emulator({"a": a}, np.column_stack([a**2, np.zeros(20), np.full(20, 7.0)]))
    np.testing.assert_allclose(emulator.simulate(a=0.5), [0.25, 0, 7], atol=1e-3)
    assert emulator.validate().notna().all(axis=None)


def test_parameter_that_never_varied_keeps_its_value():
    emulator = pf.Emulator({"a": np.arange(9.0), "load": np.full(9, 2.0)}, np.arange(9.0))
    assert emulator.simulate(a=2.5, load=2) == pytest.approx(2.5, abs=1e-2)
    with pytest.raises(ValueError, match="has load = 2, so it knows nothing"):
        emulator.simulate(a=2.5, load=3)


@pytest.mark.parametrize(
    ("parameters", "predictions", "message"),
    [
        ({"a": [1, 2, 3]}, [1, 2, 3, 4], "3 rows but there are 4"),
        ({"a": [1, 2]}, [1, 2], "needs at least 3"),
        ({"a": [1, 1, 1, 1]}, [1, 2, 3, 4], "1 different runs"),
        ({"a": [1, 2, np.nan, 4]}, [1, 2, 3, 4], "nan for 'a' in row '2'"),
        ({"a": [1, 2, 3, 4]}, {"u": [1, 2, 3, 4], "v": [np.nan] * 4}, "no value for 'v'"),
        ({"a": [1, 2, "x", 4]}, [1, 2, 3, 4], "not a number"),
        ({"a": np.arange(5001)}, np.arange(5001), "limit is 5,000"),
    ],
)
def test_bad_tables_are_refused_with_the_cause(parameters, predictions, message):
    with pytest.raises(ValueError, match=message):
        pf.Emulator(parameters, predictions)


def test_bad_calls_are_refused_with_the_cause():
    emulator = pf.Emulator(*table(smooth, 10))
    with pytest.raises(TypeError, match=r"takes the parameters \['a', 'b'\]"):
        emulator.simulate(a=1, c=2)
    with pm.Model():
        with pytest.raises(ValueError, match=r"a has shape \(2,\)"):
            emulator(a=pm.Uniform("a", shape=2), b=0.5)
        with pytest.raises(ValueError, match="cannot be another's parameter"):
            emulator(a=emulator(a=0.5, b=0.5)[0], b=0.5)
