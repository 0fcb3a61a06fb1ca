"""A shear building on a base isolator, in Mg, kN, m and s.

The system is that of Dasgupta and Johnson's model-class example (Eqs. 22-31).
"""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import pymc as pm
from pymc_falsify.models.model_class import ModelClass, check_choice

from pymc_falsify import ODE

FLOOR_MASS = 300.0
BASE_MASS = 500.0
STOREY_STIFFNESS = 40_000.0
DAMPING_RATIO = 0.03
GRAVITY = 9.81


def _secant(r_k: Any, ductility: Any) -> tuple[Any, Any]:
    hardening = 1 + r_k * (ductility - 1)
    return hardening / ductility, 2 * (1 - r_k) * (1 - 1 / ductility) / (math.pi * hardening)


def _modified_secant(r_k: Any, r_d: Any) -> tuple[Any, Any]:
    stiffness, damping = _secant(r_k, r_d)
    return stiffness / (1 - 0.737 * (r_d - 1) / r_d**2) ** 2, damping * r_d**0.58 / (6 - 10 * r_k)


def _caltrans(r_k: Any, r_d: Any) -> tuple[Any, Any]:
    return (1 + pm.math.log(1 + 0.13 * (r_d - 1) ** 1.137)) ** -2, 0.0587 * (r_d - 1) ** 0.371


# The Bouc-Wen exponent of each hysteretic isolator.
_EXPONENTS = {"bilinear": 100, "bouc_wen": 1}
# Each linear isolator's stiffness over the pre-yield stiffness, and its damping ratio.
_EQUIVALENTS: dict[str, Callable[[Any, Any], tuple[Any, Any]]] = {
    "aashto": _secant,
    "jpwri": lambda r_k, r_d: _secant(r_k, 0.7 * r_d),
    "modified_aashto": _modified_secant,
    "caltrans": _caltrans,
}
ISOLATORS = (*_EXPONENTS, *_EQUIVALENTS)


def building(isolator: str = "bouc_wen", storeys: int = 3, output: str = "relative") -> ModelClass:
    """A base-isolated building, whose input is the ground acceleration in m/s².

    Its parameters are `k_post` (MN/m), `c_b` (kN s/m), the hardness ratio `r_k`, and either the
    yield force `Q_y` (% of the total weight) or, for a linear isolator, the ductility `r_d`.

    Parameters
    ----------
    isolator : str
        One of `ISOLATORS`.
    storeys : int
        The floors above the base. Their first two fixed-base modes have 3% Rayleigh damping.
    output : {"relative", "absolute"}
        Which acceleration of the base is observed, in m/s².
    """
    check_choice("isolator", isolator, ISOLATORS)
    check_choice("output", output, ["relative", "absolute"])
    if not isinstance(storeys, Integral) or storeys < 1:
        raise ValueError(f"storeys must be a whole number of at least 1, not {storeys!r}.")
    levels, hysteretic = storeys + 1, isolator in _EXPONENTS
    per_mass, per_stiffness = _rayleigh(storeys)
    weight = GRAVITY * (BASE_MASS + storeys * FLOOR_MASS)

    def isolator_force(x: Any, v: Any, z: Any, p: Any) -> tuple[Any, list[Any]]:
        k_pre = 1000 * p.k_post / p.r_k
        if not hysteretic:
            ratio, damping = _EQUIVALENTS[isolator](p.r_k, p.r_d)
            k = k_pre * ratio
            return (p.c_b + 2 * damping * pm.math.sqrt(k * BASE_MASS)) * v + k * x, []
        yield_force = p.Q_y * weight / 100
        yielding = (v * abs(z) + z * abs(v)) * abs(z) ** (_EXPONENTS[isolator] - 1) / 2
        force = p.c_b * v + 1000 * p.k_post * x + yield_force * (1 - p.r_k) * z
        return force, [k_pre / yield_force * (v - yielding)]

    def rhs(t: Any, y: Any, p: Any, u: Any) -> list[Any]:
        """The states: displacements from the ground, base first, then velocities, then any z."""
        x, v = y[:levels], y[levels : 2 * levels]
        shear = STOREY_STIFFNESS * (x[1:] - x[:-1] + per_stiffness * (v[1:] - v[:-1]))
        drag = per_mass * FLOOR_MASS * (v[1:] - v[0])
        on_floors = pm.math.concatenate([shear[1:], [0.0]]) - shear - drag
        force, hysteresis = isolator_force(x[0], v[0], y[-1], p)
        base = (shear[0] + drag.sum() - force) / BASE_MASS
        return [v, base - u, on_floors / FLOOR_MASS - u, *hysteresis]

    def base_acceleration(t: Any, y: Any, p: Any, u: Any) -> Any:
        return rhs(t, y, p, u)[1] + (u if output == "absolute" else 0)

    priors = {
        "k_post": _lognormal(mean=4.5, sd=0.25),
        "c_b": _lognormal(mean=25, sd=5),
        "r_k": pm.Uniform.dist(0.15, 0.17),
        **({"Q_y": pm.Uniform.dist(4.25, 5.25)} if hysteretic else {"r_d": pm.Uniform.dist(2, 3)}),
    }
    true = {"k_post": 4, "c_b": 20, "r_k": 0.1667, "Q_y": 5, "r_d": 2.5}
    ode = ODE(rhs, list(priors), y0=[0] * (2 * levels + hysteretic), observe=base_acceleration)
    return ModelClass(ode, priors, {name: true[name] for name in priors})


def _rayleigh(storeys: int) -> tuple[float, float]:
    """The damping matrix's factors on the mass and stiffness matrices."""
    first, second = (
        2 * math.sqrt(STOREY_STIFFNESS / FLOOR_MASS) * math.sin(math.pi * odd / (4 * storeys + 2))
        for odd in (1, 3 if storeys > 1 else 1)
    )
    per_stiffness = 2 * DAMPING_RATIO / (first + second)
    return first * second * per_stiffness, per_stiffness


def _lognormal(mean: float, sd: float) -> Any:
    variance = math.log1p((sd / mean) ** 2)
    return pm.LogNormal.dist(math.log(mean) - variance / 2, math.sqrt(variance))
