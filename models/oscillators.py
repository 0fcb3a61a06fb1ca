"""Single masses on nonlinear springs. The displacement is observed, from rest."""

from collections.abc import Callable, Mapping
from typing import Any

import pymc as pm
from pymc_falsify.models.model_class import ModelClass, check_choice

from pymc_falsify import ODE

type Forcing = Callable[[Any], Any]

#: The powers of displacement in each spring, by the name of their coefficient.
SPRINGS = {
    "linear": {"k": 1},
    "cubic": {"k": 1, "k3": 3},
    "cubic_quintic": {"k": 1, "k3": 3, "k5": 5},
}

_SHARED_BOUNDS = {"m": (0.1, 10), "k": (5, 500), "k3": (100, 1e4)}
_BOUNDS = {
    "dasgupta_johnson": {**_SHARED_BOUNDS, "c": (5e-4, 0.5), "k5": (1e4, 1e6)},
    "ben_abdessalem": {**_SHARED_BOUNDS, "c": (5e-3, 0.5), "k5": (1e3, 1e5)},
}
_TRUE = {"m": 1, "c": 0.05, "k": 50, "k3": 1e3}
_TRUE_K5 = {"dasgupta_johnson": 1e5, "ben_abdessalem": 1e4}

_BOUC_WEN_BOUNDS = {
    "m": (0.1, 10),
    "c": (2, 200),
    "alpha": (0.15, 15),
    "beta": (-15, -0.15),
    "A": (668, 66800),
}
_BOUC_WEN_TRUE = {"m": 1, "c": 20, "alpha": 1.5, "beta": -1.5, "A": 6680}


def oscillator(
    spring: str = "cubic_quintic", paper: str = "dasgupta_johnson", forcing: Forcing | None = None
) -> ModelClass:
    """m x'' + c x' + k x + k3 x³ + k5 x⁵ = force.

    Parameters
    ----------
    spring : {"linear", "cubic", "cubic_quintic"}
        Which terms are present.
    paper : {"dasgupta_johnson", "ben_abdessalem"}
        Whose uniform priors to use.
    forcing : callable, optional
        The force as a function of time, such as `lambda t: 20 * pm.math.cos(10 * t)`. Without
        one, the force is the input.
    """
    check_choice("spring", spring, SPRINGS)
    check_choice("paper", paper, _BOUNDS)

    def rhs(t: Any, y: Any, p: Any, u: Any) -> Any:
        x, v = y
        restoring = sum(getattr(p, name) * x**power for name, power in SPRINGS[spring].items())
        return v, ((forcing(t) if forcing else u) - p.c * v - restoring) / p.m

    ode = ODE(rhs, ["m", "c", *SPRINGS[spring]], y0=[0, 0], observe=_displacement)
    return _uniform_class(ode, _BOUNDS[paper], {**_TRUE, "k5": _TRUE_K5[paper]}, forcing)


def bouc_wen(n: float | str = 2, forcing: Forcing | None = None) -> ModelClass:
    """`m x'' + c x' + z = force`, with `z' = A x' - alpha |x'| z |z|ⁿ⁻¹ - beta x' |z|ⁿ`.

    The priors are those of Ben Abdessalem, Dervilis, Wagg and Worden (2016), whose data have
    n = 2.

    Parameters
    ----------
    n : float or "linear"
        The exponent, at least 1. The linear class has z = A x, and no alpha or beta.
    forcing : callable, optional
        The force as a function of time, such as `lambda t: 10 * pm.math.sin(3 * t)`. Without
        one, the force is the input.
    """
    if n != "linear" and (isinstance(n, str) or not n >= 1):
        raise ValueError(f"n must be 'linear' or a number of at least 1, not {n!r}.")

    def acceleration(t: Any, v: Any, z: Any, p: Any, u: Any) -> Any:
        return ((forcing(t) if forcing else u) - p.c * v - z) / p.m

    def linear(t: Any, y: Any, p: Any, u: Any) -> Any:
        x, v = y
        return v, acceleration(t, v, p.A * x, p, u)

    def hysteretic(t: Any, y: Any, p: Any, u: Any) -> Any:
        _, v, z = y
        softening = (p.alpha * abs(v) * z + p.beta * v * abs(z)) * abs(z) ** (float(n) - 1)
        return v, acceleration(t, v, z, p, u), p.A * v - softening

    if n == "linear":
        ode = ODE(linear, ["m", "c", "A"], y0=[0, 0], observe=_displacement)
    else:
        ode = ODE(hysteretic, list(_BOUC_WEN_BOUNDS), y0=[0, 0, 0], observe=_displacement)
    return _uniform_class(ode, _BOUC_WEN_BOUNDS, _BOUC_WEN_TRUE, forcing)


def _displacement(t: Any, y: Any, p: Any, u: Any) -> Any:
    return y[0]


def _uniform_class(
    ode: ODE, bounds: Mapping[str, Any], true: Mapping[str, float], forcing: Forcing | None
) -> ModelClass:
    priors = {name: pm.Uniform.dist(*map(float, bounds[name])) for name in ode.params}
    return ModelClass(ode, priors, {name: true[name] for name in ode.params}, forcing is None)
