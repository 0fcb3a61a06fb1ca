import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from ode_systems import CUBIC_QUINTIC, DECAY, FORCE, TIMES, TRUE
from scipy.interpolate import CubicSpline

import pymc_falsify as pf

FORMS = {
    "list": lambda a: a.tolist(),
    "integers": lambda a: a.astype(int),
    "float32": lambda a: a.astype("float32"),
    "masked": np.ma.masked_invalid,
    "series": lambda a: pd.Series(a, index=10 + np.arange(len(a))),
    "frame": pd.DataFrame,
    "xarray": xr.DataArray,
    "column": lambda a: a[:, None],
    "strided": lambda a: np.repeat(a, 2)[::2],
}


@pytest.mark.parametrize("form", FORMS)
def test_times_and_samples_as_users_have_them_give_the_same_result(form):
    times, samples = np.array([1.0, 2, 2, 3]), np.array([0.0, 3, -1, 2])
    clean = CUBIC_QUINTIC.simulate(times, pf.Signal(samples, 1), **TRUE)
    values = CUBIC_QUINTIC.simulate(FORMS[form](times), pf.Signal(FORMS[form](samples), 1), **TRUE)
    np.testing.assert_array_equal(values, clean)


def test_single_precision_times_may_round_past_the_end():
    signal = pf.Signal(np.ones(4), dt=0.1)
    values = CUBIC_QUINTIC.simulate(np.float32([0.3]), signal, **TRUE)
    np.testing.assert_allclose(values, CUBIC_QUINTIC.simulate([0.3], signal, **TRUE), rtol=1e-5)


def test_parameters_broadcast_and_lead_the_result():
    params = {**TRUE, "m": np.array([[1], [2]]), "k": pd.Series([40, 50, 60])}
    values = CUBIC_QUINTIC.simulate(TIMES, FORCE, **params)
    assert values.shape == CUBIC_QUINTIC(TIMES, FORCE, **params).type.shape == (2, 3, 125)
    np.testing.assert_array_equal(values[0, 1], CUBIC_QUINTIC.simulate(TIMES, FORCE, **TRUE))
    assert DECAY.simulate([1, 2], rate=[]).shape == (0, 2)


def test_a_signal_keeps_its_own_copy():
    samples = np.ones(3)
    signal = pf.Signal(samples, 1)
    samples[0] = 5
    assert signal.values.tolist() == [1, 1, 1]


@pytest.mark.parametrize("n", [2, 3, 4, 5, 50])
def test_the_cubic_hold_is_the_not_a_knot_spline(n):
    signal = pf.Signal(np.random.default_rng(n).normal(size=n), dt=0.3, hold="cubic")
    expected = CubicSpline(signal.times, signal.values).c[::-1].T
    np.testing.assert_allclose(signal.pieces()[:-1, 0], expected, atol=1e-10)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([1, 3, 2], r"sorted, but times\[2\] = 2"),
        ([*TIMES, 5.04], r"times\[125\] = 5.04 is past the end of the input \(5.0\)"),
        ([-1, 1], "before the start"),
        ([1, np.nan], r"times\[1\] is nan"),
        (np.ma.masked_equal([1, 2], 2), r"times\[1\] is nan"),
        ([], "at least one time"),
        (np.ones((2, 2)), "must be a vector"),
        (pd.to_datetime(["2020-01-01"]), "dates or durations"),
        (["soon"], "must be real numbers"),
        (np.broadcast_to(1.0, 10**9), "may have 100,000,000"),
        (pm.Normal.dist(shape=2), "must not depend on free variables"),
    ],
)
@pytest.mark.parametrize("call", [CUBIC_QUINTIC, CUBIC_QUINTIC.simulate])
def test_bad_times_are_refused(call, times, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(times, FORCE, **TRUE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DECAY([1]), r"Missing parameters \['rate'\]"),
        (lambda: DECAY([1], rat=1), "no parameter 'rat'. Did you mean 'rate'"),
        (lambda: DECAY([1], [1, 2], rate=1), "must be a Signal"),
        (lambda: DECAY([1], input=FORCE, rate=1), "input by position"),
        (lambda: DECAY.simulate([1], rate=pm.Normal.dist()), "rate is symbolic"),
        (lambda: DECAY.simulate(np.ones(10**5), rate=np.ones(10**5)), "Simulate in batches"),
        (
            lambda: CUBIC_QUINTIC.simulate([1], FORCE, **{**TRUE, "m": [1, 2], "k": [1, 2, 3]}),
            "do not broadcast",
        ),
        (lambda: pf.Signal([1, np.nan], 1), r"values\[1\] is nan"),
        (lambda: pf.Signal([1], 1), "at least two"),
        (lambda: pf.Signal([1, 2], 0), "dt must be positive"),
        (lambda: pf.Signal([1, 2], [0, 1]), "dt must be one finite number"),
        (lambda: pf.Signal([1, 2], 1, hold="spline"), "hold must be"),
        (lambda: pf.ODE(DECAY.rhs, "rate", [1]), "list of names"),
        (lambda: pf.ODE(DECAY.rhs, ["a", "a"], [1]), "more than once"),
        (lambda: pf.ODE(DECAY.rhs, ["rate"], [np.nan]), "y0 must be finite"),
        (lambda: pf.ODE(DECAY.rhs, ["rate"], []), "at least one"),
        (lambda: pf.ODE(DECAY.rhs, ["rate"], [pm.Normal.dist()]), "from outside"),
        (lambda: pf.ODE(DECAY.rhs, ["rate"], np.zeros(10**5)), "may have 500 states"),
        (lambda: pf.ODE(DECAY.rhs, ["rate"], [1], rtol=0), "rtol must be"),
        (lambda: pf.ODE(DECAY.rhs, ["rate"], [1], atol=[1, 2]), "one per state"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
