import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from ode_systems import DECAY, first_state, jacobian, status_of

import pymc_falsify as pf
from pymc_falsify.graph.contracts import Status
from pymc_falsify.graph.structure import model_digest


def ball(direction=-1, floor=0):
    bounce = pf.Event(
        lambda t, y, p, u: (y[0], -p.e * y[1]),
        when=lambda t, y, p, u: y[0] - floor,
        direction=direction,
    )
    names = ["g", "e", "h"]
    return pf.ODE(
        lambda t, y, p, u: (y[1], -p.g), names, lambda p: [p.h + floor, 0], events=[bounce]
    )


def flight(times, g, e, h):
    """Height and velocity. The arguments may be complex, for derivatives."""
    fall = np.sqrt(2 * h / g)
    speeds = g * fall * e ** np.arange(3000)
    starts = np.concatenate([[0], np.cumsum(2 * speeds / g)]) - fall
    k = np.searchsorted(starts.real, times, "right") - 1
    aloft, k = k < len(speeds), np.minimum(k, len(speeds) - 1)
    since = times - starts[k]
    return (np.stack([speeds[k] * since - g * since**2 / 2, speeds[k] - g * since]) * aloft).T


def complex_step(function, times, point):
    return [
        function(times, *shifted).imag * 1e20 for shifted in point + 1e-20j * np.eye(len(point))
    ]


@pytest.mark.parametrize(("direction", "floor"), [(-1, 0), (0, 0), (-1, 3.7)])
@pytest.mark.parametrize("n", [4, 200])
def test_a_ball_bounces_and_comes_to_rest(direction, floor, n):
    times, e = np.linspace(0.1, 10, n), np.array([0, 0.3, 0.8, 0.9, 0.97, 1])
    values = ball(direction, floor).simulate(times, g=9.81, e=e, h=1) - [floor, 0]
    np.testing.assert_allclose(values, [flight(times, 9.81, each, 1) for each in e], atol=1e-6)


@pytest.mark.parametrize("e", [0.5, 0.95])
def test_a_balls_gradient_matches_its_closed_form(e):
    times = np.linspace(0.1, 6, 30)
    exact = complex_step(flight, times, [9.81, e, 1])
    np.testing.assert_allclose(jacobian(ball(), times, g=9.81, e=e, h=1), exact, atol=1e-4)


def test_a_result_with_events_does_not_depend_on_its_batch():
    times, e, ode = np.linspace(0, 5, 9), np.linspace(0.1, 1, 11), ball()
    alone = [ode.simulate(times, g=9.81, e=each, h=1) for each in e]
    np.testing.assert_array_equal(ode.simulate(times, g=9.81, e=e, h=1), alone)


def test_a_body_at_rest_lifts_off_when_the_force_turns():
    stop = pf.Event(lambda t, y, p, u: (y[0], -0.5 * y[1]), when=first_state, direction=-1)
    ode = pf.ODE(lambda t, y, p, u: (y[1], t - 2), [], [0, 0], first_state, events=[stop])
    times = np.array([1, 2, 3, 5])
    np.testing.assert_allclose(ode.simulate(times), np.maximum(times - 2, 0) ** 3 / 6, atol=1e-5)


def test_events_without_end_are_unfinished():
    halve = pf.Event(lambda t, y, p, u: (y[1], y[1] / 2), when=first_state, direction=-1)
    ode = pf.ODE(lambda t, y, p, u: (-1, 0), [], [1, 0.5], events=[halve], max_steps=5000)
    assert status_of(ode, [3]) == Status.UNFINISHED


def dosed(times, rate, dose, gap):
    since = times[:, None] - gap * np.arange(4)
    return (dose * np.exp(-rate * since) * (since.real >= 0)).sum(1)


@pytest.mark.parametrize("at", [[4, 0, 2, 6], lambda p: p.gap * np.arange(4)])
def test_repeated_doses_and_their_gradient_match_the_closed_form(at):
    dose = pf.Event(lambda t, y, p, u: y + p.dose, at=at)
    ode = pf.ODE(DECAY.rhs, ["rate", "dose", "gap"], [0], events=[dose])
    times, point = np.array([0, 1, 2, 2, 3.5, 6]), {"rate": 0.4, "dose": 3, "gap": 2}
    np.testing.assert_allclose(ode.simulate(times, **point), dosed(times, 0.4, 3, 2), rtol=1e-6)
    exact = np.array(complex_step(dosed, times, [0.4, 3, 2])) * [[1], [1], [callable(at)]]
    np.testing.assert_allclose(jacobian(ode, times, **point), exact, atol=1e-5)


def test_doses_at_one_time_all_count_and_rounding_does_not_delay_them():
    dose = pf.Event(lambda t, y, p, u: y + 1, at=[-1, 0.1 * 3, 0.1 * 3, 9])
    assert pf.ODE(DECAY.rhs, ["rate"], [0], events=[dose]).simulate([0.3], rate=0) == 2


@pytest.mark.parametrize(("direction", "count"), [(0, 6), (1, 3), (-1, 3)])
@pytest.mark.parametrize("level", [0.2, 0.9999])
def test_each_crossing_in_the_stated_direction_counts_once(direction, count, level):
    tally = pf.Event(
        lambda t, y, p, u: y + np.array([0, 0, 1]),
        when=lambda t, y, p, u: y[0] - p.level,
        direction=direction,
    )
    ode = pf.ODE(lambda t, y, p, u: (y[1], -y[0], 0), ["level"], [0, 1, 0], events=[tally])
    assert ode.simulate([6 * np.pi], level=level)[0, 2] == count


def test_a_stiff_system_resets_at_its_threshold():
    reset = pf.Event(lambda t, y, p, u: (0, y[1]), when=lambda t, y, p, u: y[0] - 1)
    ode = pf.ODE(
        lambda t, y, p, u: (2 - y[0], 1e7 * (y[0] - y[1])), [], [0, 0], first_state, events=[reset]
    )
    times = np.linspace(0.1, 5, 8)
    np.testing.assert_allclose(ode.simulate(times), 2 - 2 * np.exp(-(times % np.log(2))), atol=1e-4)


def test_events_have_a_native_gradient():
    e, times = pt.dscalar(), np.array([1.0, 2])
    height = ball()(times, g=9.81, e=e, h=1)[:, 0].sum()
    slope = pytensor.function([e], pt.grad(height, e), mode="NUMBA")(0.8)
    np.testing.assert_allclose(slope, complex_step(flight, times, [9.81, 0.8, 1])[1][:, 0].sum())


def test_events_and_the_start_enter_a_models_digest():
    def digest(at=1, dose=1, t0=0):
        ode = pf.ODE(
            DECAY.rhs, ["rate"], [1], t0=t0, events=[pf.Event(lambda t, y, p, u: y + dose, at=at)]
        )
        with pm.Model() as model:
            pf.Unfalsified("y", ode([2], rate=pm.Uniform("rate")), pf.ErrorSidak(1), observed=[1])
        return model_digest(model)

    assert len({digest(), digest(), digest(at=1.5), digest(dose=2), digest(t0=0.5)}) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either when="),
        ({"at": [np.nan]}, "finite times"),
        ({"at": 1, "direction": 1}, "needs when="),
        ({"when": lambda t, y, p, u: y[0] < 0}, "not a comparison"),
        ({"at": 1, "then": lambda t, y, p, u: (1, 2)}, "one value per state"),
    ],
)
def test_a_faulty_event_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        event = pf.Event(**{"then": first_state, **options})
        pf.ODE(DECAY.rhs, ["rate"], [1], events=[event]).simulate([1], rate=1)
