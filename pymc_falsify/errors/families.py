"""A PyMC distribution read as shift + scale × a standard one.

In that form a law may follow the prediction, have no width at some sensors, or be drawn once for
all of them, and its quantiles are still found only once.
"""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.tensor.elemwise import DimShuffle

from pymc_falsify.errors.distributions import holds_own_randomness, narrowed, random_parts
from pymc_falsify.errors.laws import Graph

#: A standard distribution, a shift and a scale.
type Standardised = tuple[Graph, Graph, Graph]
ZERO, ONE = pt.constant(np.float64(0)), pt.constant(np.float64(1))


def _triangular(lower: Graph, mode: Graph, upper: Graph) -> Standardised:
    peak = pt.switch(upper > lower, (mode - lower) / (upper - lower), 0.5)
    return pm.Triangular.dist(lower=0, c=peak, upper=1), lower, upper - lower


#: Each takes the parameters in the order of the family's random variable.
_FAMILIES: dict[type, Callable[..., Standardised]] = {
    pm.Normal: lambda mu, sigma: (pm.Normal.dist(), mu, sigma),
    pm.Uniform: lambda lower, upper: (pm.Uniform.dist(0, 1), lower, upper - lower),
    pm.Triangular: _triangular,
    pm.StudentT: lambda nu, mu, sigma: (pm.StudentT.dist(nu), mu, sigma),
    pm.Laplace: lambda mu, b: (pm.Laplace.dist(0, 1), mu, b),
    pm.Logistic: lambda mu, s: (pm.Logistic.dist(0, 1), mu, s),
    pm.Cauchy: lambda alpha, beta: (pm.Cauchy.dist(0, 1), alpha, beta),
    pm.Gumbel: lambda mu, beta: (pm.Gumbel.dist(0, 1), mu, beta),
    pm.HalfNormal: lambda start, sigma: (pm.HalfNormal.dist(1), start, sigma),
    pm.Exponential: lambda scale: (pm.Exponential.dist(1), ZERO, scale),
    pm.Gamma: lambda alpha, scale: (pm.Gamma.dist(alpha, 1), ZERO, scale),
    pm.LogNormal: lambda mu, sigma: (pm.LogNormal.dist(0, sigma), ZERO, pt.exp(mu)),
}


def of_family(variable: Graph) -> Standardised | None:
    """The standard form of a random variable, if its family is known."""
    node = variable.owner
    for family, standardise in _FAMILIES.items():
        if issubclass(type(node.op), family):
            return standardise(*map(narrowed, node.op.dist_params(node)))
    return None


def without_arithmetic(variable: Graph) -> Standardised:
    """The distribution inside sums and products with values that are not random."""
    node = variable.owner
    scalar_op = getattr(node.op, "scalar_op", None)
    random = [parent for parent in node.inputs if holds_own_randomness(parent)]
    others = [parent for parent in node.inputs if parent not in random]
    if len(random) != 1:
        return variable, ZERO, ONE
    inner, shift, scale = without_arithmetic(random[0])
    is_first = node.inputs[0] is random[0]
    if isinstance(node.op, DimShuffle) and node.op.is_left_expand_dims:
        return inner, shift, scale
    if isinstance(scalar_op, ps.Add):
        return inner, pt.add(shift, *others), scale
    if isinstance(scalar_op, ps.Sub) and is_first:
        return inner, shift - others[0], scale
    if isinstance(scalar_op, ps.Sub | ps.Neg):
        return inner, pt.add(-shift, *others), -scale
    if isinstance(scalar_op, ps.Mul):
        return inner, pt.mul(shift, *others), pt.mul(scale, *others)
    if isinstance(scalar_op, ps.TrueDiv) and is_first:
        return inner, shift / others[0], scale / others[0]
    return variable, ZERO, ONE


def is_one_draw(variable: Graph) -> bool:
    """Whether an expression spreads a single random number over several sensors."""

    def varying_axes(value: Graph) -> int:
        return sum(length != 1 for length in value.type.shape)

    drawn = max(map(varying_axes, random_parts(variable)))
    if 0 < drawn < varying_axes(variable):
        raise ValueError(
            "These errors repeat each random draw along one axis of the measurements only. Give "
            "the distribution their whole shape, or put the scale in its parameters."
        )
    return drawn < varying_axes(variable)
