"""The systems that the solver's benchmarks share. They also run under version 0.1.0."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size

import pymc_falsify as pf
from pymc_falsify import models

REFERENCE = Path(__file__).parent.parent / "tests" / "reference"
SAMPLES = np.loadtxt(REFERENCE / "cubic_quintic_force.csv", delimiter=",", skiprows=1)[:, 1].copy()
FORCE, TIMES = pf.Signal(SAMPLES, dt=0.01), 0.04 * np.arange(1, 126)
SETUP = json.loads((REFERENCE / "cubic_quintic.json").read_text())
_, MEASURED, EXACT = np.loadtxt(REFERENCE / "cubic_quintic_data.csv", delimiter=",", skiprows=1).T
TRUE, BOUNDS = SETUP["true"], SETUP["uniform_priors"]
LOW, HIGH = np.transpose(list(BOUNDS.values()))
#: The true parameters, in the coordinates that a gradient sampler moves in.
START = np.log((list(TRUE.values()) - LOW) / (HIGH - list(TRUE.values())))


def on_one_core(function):
    def limited():
        with pf.use_cores(1):
            return function()

    return limited


def prior_draws(system, n, seed):
    laws = [change_dist_size(law, n) for law in system.priors.values()]
    values = pm.draw(laws, random_seed=seed, mode="FAST_COMPILE")
    return dict(zip(system.priors, values, strict=True))


def cubic_quintic_model():
    with pm.Model() as model:
        priors = {name: pm.Uniform(name, *ends) for name, ends in BOUNDS.items()}
        x = models.oscillator().ode(TIMES, FORCE, **priors)
        pm.Normal("x", x, SETUP["sigma"], observed=MEASURED)
    return model


def gradient_function(model):
    """The log density with its gradient, as PyMC's NUTS calls it."""
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    return function


@dataclass
class Case:
    """`slopes(y, p, u, xp)` is written once, for `xp` either PyTensor or JAX."""

    slopes: object
    n_states: int
    draw: object
    signal: pf.Signal
    #: Outputs are `ticks` steps of `tick` apart, and a tick divides the input's step.
    tick: float
    ticks: int
    observe: object = lambda y, p, u, xp: y[0]

    @property
    def times(self):
        step = self.tick * self.ticks
        return step * np.arange(1, round(self.signal.times[-1] / step) + 1)

    def ode(self, **options):
        return pf.ODE(
            lambda t, y, p, u: self.slopes(list(y), p, u, pt),
            list(self.draw(0)),
            [0] * self.n_states,
            lambda t, y, p, u: self.observe(list(y), p, u, pt),
            **options,
        )

    def solver(self, seed):
        """A call that solves one seed's draws on one core, and their number."""
        ode, draws, times = self.ode(), self.draw(seed), self.times
        size = len(next(iter(draws.values())))
        return on_one_core(lambda: ode.simulate(times, self.signal, **draws)), size


def uniform(n, /, **bounds):
    def draw(seed):
        rng = np.random.default_rng(seed)
        return {name: rng.uniform(*ends, n) for name, ends in bounds.items()}

    return draw


def cubic_quintic(y, p, u, xp):
    x, v = y
    return [v, (u - p.c * v - p.k * x - p.k3 * x**3 - p.k5 * x**5) / p.m]


def building(y, p, u, xp):
    x, v, z = y[:4], y[4:8], y[8]
    shear = [40_000 * (x[i + 1] - x[i] + 0.0030709731 * (v[i + 1] - v[i])) for i in range(3)] + [0]
    floors = [(shear[i + 1] - shear[i]) - 68.170461 * (v[i + 1] - v[0]) for i in range(3)]
    q = 137.34 * p.Q_y
    isolator = p.c_b * v[0] + 1000 * p.k_post * x[0] + q * (1 - p.r_k) * z
    hysteresis = 1000 * p.k_post / p.r_k / q * (v[0] - (v[0] * abs(z) + z * abs(v[0])) / 2)
    return [*v, -(sum(floors) + isolator) / 500 - u, *(f / 300 - u for f in floors), hysteresis]


def silverbox(y, p, u, xp):
    x, v = y
    return [v, p.w**2 * (p.g * u - x - p.a3 * x**3) - 2 * p.zeta * p.w * v]


def multisine():
    """Like the Silverbox input: 22 mV RMS, flat to 200 Hz."""
    dt, rng = 2**14 / 1e7, np.random.default_rng(0)
    spectrum = np.exp(2j * np.pi * rng.random(1537)) * (np.fft.rfftfreq(3072, dt) < 200)
    values = np.fft.irfft(spectrum)
    return pf.Signal(0.022 * values / values.std(), dt, hold="cubic")


def elementary(y, p, u, xp):
    x, v = y
    return [v, u - p.k * xp.sin(x) - p.c * v * xp.exp(-x * x) - p.k * x * (0.01 + x * x) ** p.n]


def pendulums(y, p, u, xp):
    x, v = [0, *y[:20], 0], y[20:]
    coupling = [p.n * 100 * (x[i] - 2 * x[i + 1] + x[i + 2]) for i in range(20)]
    return [*v, *(u + coupling[i] - p.k * xp.sin(x[i + 1]) - p.c * v[i] for i in range(20))]


SPRINGS = {"k": (5, 500), "c": (0.1, 2), "n": (0.3, 1.5)}
CASES = {
    "cubic-quintic": Case(
        cubic_quintic, 2, lambda s: prior_draws(models.oscillator(), 2000, s), FORCE, 0.01, 4
    ),
    "building": Case(
        building,
        9,
        lambda seed: prior_draws(models.building(), 400, seed),
        models.synthetic_ground_motion(),
        0.01,
        5,
        lambda y, p, u, xp: building(y, p, u, xp)[4],
    ),
    "silverbox": Case(
        silverbox,
        2,
        uniform(400, w=(200, 800), zeta=(0.01, 0.2), g=(0.5, 2), a3=(0, 10)),
        multisine(),
        2**14 / 1e7,
        1,
    ),
    "sin, exp and power": Case(elementary, 2, uniform(1000, **SPRINGS), FORCE, 0.01, 4),
    "40 states": Case(pendulums, 40, uniform(200, **SPRINGS), FORCE, 0.01, 4),
}
