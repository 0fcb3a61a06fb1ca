import numpy as np
import pymc as pm
import pytest
from locations import REFERENCE, reference, shared
from ode_systems import DATA, FORCE, TIMES, by_scipy, relative_error, status_of
from pymc.distributions.shape_utils import change_dist_size
from scipy import linalg, signal

import pymc_falsify as pf
from pymc_falsify import models
from pymc_falsify.graph.contracts import Status

QUAKE, BUILDING_TIMES = models.synthetic_ground_motion(), 0.05 * np.arange(1, 601)
SECOND_PAPER = reference("abc_smc")


def cosine(t):
    return 20 * pm.math.cos(10 * t)


def sine(t):
    return 10 * pm.math.sin(3 * t)


def table(name):
    return np.genfromtxt(REFERENCE / f"{name}.csv", delimiter=",", names=True)


def draws(system, n):
    laws = [change_dist_size(law, n) for law in system.priors.values()]
    return dict(zip(system.priors, pm.draw(laws, random_seed=0, mode="FAST_COMPILE"), strict=True))


@pytest.mark.parametrize("isolator", models.ISOLATORS)
def test_each_building_matches_its_reference_trajectory(isolator):
    record = np.loadtxt(shared("data/ground_motion/elcentro_3p417_ms2.txt"))[1:1502]
    exact, system = table("building_trajectories"), models.building(isolator)
    values = system.ode.simulate(exact["time"], pf.Signal(record, 0.02), **system.true)
    assert relative_error(values + exact["ground"], exact[isolator]) < 3e-4


@pytest.mark.parametrize("storeys", [1, 8])
def test_a_building_of_any_height_matches_its_matrix_equations(storeys):
    stiffness = 2 * np.eye(storeys) - np.eye(storeys, k=1) - np.eye(storeys, k=-1)
    stiffness[-1, -1] = 1
    stiffness *= 40_000
    w1, w2 = np.sqrt(linalg.eigvalsh(stiffness / 300))[[0, min(1, storeys - 1)]]
    damping = 0.06 / (w1 + w2) * (w1 * w2 * 300 * np.eye(storeys) + stiffness)
    from_base = np.column_stack([-np.ones(storeys), np.eye(storeys)])
    k, c = (from_base.T @ matrix @ from_base for matrix in (stiffness, damping))
    isolator = reference("building")["setup"]["trajectories"]["aashto"]
    k[0, 0] += isolator["k_kN_per_m"]
    c[0, 0] += isolator["c_kN_s_per_m"]
    n, mass = storeys + 1, np.array([500] + [300] * storeys)[:, None]
    a = np.block([[np.zeros((n, n)), np.eye(n)], [-k / mass, -c / mass]])
    b = np.repeat([0, -1], n)[:, None]
    exact = signal.lsim((a, b, a[n], 0), QUAKE.values, QUAKE.times)[1]
    system = models.building("aashto", storeys, output="absolute")
    assert relative_error(system.ode.simulate(QUAKE.times, QUAKE, **system.true), exact) < 3e-4


def test_the_building_has_the_reference_priors():
    priors = {**models.building().priors, **models.building("jpwri").priors}
    for name, law in reference("building")["setup"]["priors"].items():
        expected = [law[key] for key in ("mu", "sigma", "lower", "upper") if key in law]
        node = priors[name].owner
        np.testing.assert_allclose([x.data for x in node.op.dist_params(node)], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("system", "setup"),
    [
        (models.oscillator(), reference("cubic_quintic")),
        (models.oscillator(paper="ben_abdessalem"), SECOND_PAPER["example_1"]),
        (models.bouc_wen(), SECOND_PAPER["example_2"]),
    ],
)
def test_the_oscillators_have_the_reference_priors(system, setup):
    bounds = {name: [x.data for x in law.owner.inputs[2:]] for name, law in system.priors.items()}
    assert bounds == setup["uniform_priors"]


def test_the_oscillators_reproduce_the_reference_data():
    quintic, cubic = models.oscillator(), models.oscillator("cubic", "ben_abdessalem", cosine)
    values = quintic.ode.simulate(TIMES, FORCE, **quintic.true)
    assert relative_error(values, DATA["true"]) < 3e-4
    duffing = table("duffing_data")
    assert relative_error(cubic.ode.simulate(duffing["t"], **cubic.true), duffing["exact"]) < 3e-4


def test_the_bouc_wen_oscillator_is_far_more_accurate_than_the_papers_last_tolerance():
    def rhs(t, y):
        _, v, z = y
        return (
            v,
            10 * np.sin(3 * t) - 20 * v - z,
            6680 * v - 1.5 * abs(z) * (abs(v) * z - v * abs(z)),
        )

    system, times = models.bouc_wen(2, sine), 0.001 * np.arange(1, 10_001)
    exact = by_scipy(rhs, [0, 0, 0], 0.1 * np.arange(101))[1:, 0]
    values = system.ode.simulate(times, **system.true)[99::100]
    assert 100 * np.mean((values - exact) ** 2) / exact.var() < 5e-8 / 1e4


def test_the_linear_bouc_wen_class_is_a_linear_oscillator():
    values = models.bouc_wen("linear").ode.simulate(TIMES, FORCE, m=1, c=2, A=50)
    exact = signal.lsim(([1], [1, 2, 50]), FORCE.values, FORCE.times)[1][4::4]
    assert relative_error(values, exact) < 3e-4
    linear = models.oscillator("linear").ode
    assert relative_error(linear.simulate(TIMES, FORCE, m=1, c=2, k=50), exact) < 3e-4


CLASSES = {
    **{name: (models.building(name), BUILDING_TIMES, QUAKE) for name in models.ISOLATORS},
    **{
        spring: (models.oscillator(spring, "ben_abdessalem", cosine), 0.01 * np.arange(1001), None)
        for spring in ("cubic", "cubic_quintic")
    },
    **{
        f"n={n}": (models.bouc_wen(n, sine), 0.001 * np.arange(10_001), None)
        for n in ("linear", 1, 2, 3, 4)
    },
}


@pytest.mark.parametrize("name", CLASSES)
def test_every_prior_draw_is_finished(name):
    system, times, input = CLASSES[name]
    status = status_of(system.ode, times, input, **draws(system, 1000))
    assert Status.UNFINISHED not in status
    assert (Status.DIVERGED in status) == (name == "n=4")


def test_a_model_scores_data_and_responds_to_a_new_input():
    narrow = pm.Uniform.dist(0.95, 1.05)
    system = models.oscillator().with_priors(m=narrow, c=0.05, k=50, k3=1e3, k5=1e5)
    model = system.model(TIMES, FORCE, pf.ErrorSidak(0.005), DATA["measured"])
    assert [rv.name for rv in model.free_RVs] == ["m"]
    idata = pf.sample_rejection(2000, model=model, random_seed=0)
    masses = idata.posterior["m"].values
    assert masses.min() < 1 < masses.max() < 1.02
    new = pf.Signal(np.sin(np.arange(501) / 10), 0.01)
    predicted = pf.predict(idata, system.response(model, TIMES, new), model)
    expected = system.ode.simulate(TIMES, new, **{**system.true, "m": masses})
    np.testing.assert_allclose(predicted, expected, rtol=1e-9)


def test_one_law_used_twice_gives_independent_variables():
    law = pm.Uniform.dist(1, 2)
    system = models.oscillator("linear").with_priors(m=law, c=law)
    model = system.model(TIMES, FORCE, pf.NMSE(1), DATA["measured"])
    m, c = pm.draw([model["m"], model["c"]], random_seed=0, mode="FAST_COMPILE")
    assert m != c


@pytest.mark.parametrize("simulator", [False, True])
def test_the_toy_problem_has_the_reference_evidence(simulator):
    exact = next(row for row in reference("toy")["results"] if row["rule"] == "ES")
    model = models.toy(pf.ErrorSidak(exact["sd"], exact["phi"]), simulator=simulator)
    found = pf.evidence(pf.sample_rejection(20_000, model=model, random_seed=0))
    assert abs(found.log_evidence - exact["log_evidence"]) < 4 * found.se


def test_the_synthetic_ground_motion_is_seeded_scaled_and_dies_away():
    np.testing.assert_array_equal(QUAKE.values, models.synthetic_ground_motion(0).values)
    assert not np.allclose(QUAKE.values, models.synthetic_ground_motion(1).values)
    assert (len(QUAKE.values), np.abs(QUAKE.values).max()) == (1501, pytest.approx(3.417))
    assert QUAKE.values[-250:].std() < 0.25 * QUAKE.values[100:350].std()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: models.building("rubber"), "isolator must be one of"),
        (lambda: models.building(storeys=0), "storeys must be"),
        (lambda: models.building(storeys=10**6), "may have 500 states"),
        (lambda: models.oscillator("quartic"), "spring must be one of"),
        (lambda: models.bouc_wen(0), "n must be"),
        (lambda: models.bouc_wen().with_priors(k=1), "not among the parameters"),
        (lambda: models.bouc_wen().with_priors(m=(1, 2)), "a .dist.. or a number"),
        (lambda: models.bouc_wen().model([1], None, pf.NMSE(1), [1]), "needs an input"),
        (lambda: models.bouc_wen(2, sine).model([1], FORCE, pf.NMSE(1), [1]), "ignore the input"),
        (lambda: models.synthetic_ground_motion(dt=0), "must be positive"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
