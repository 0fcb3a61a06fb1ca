"""exp, log, sin and their kin as plain arithmetic, because a call to libm is not SIMD.

Each reduces its argument to a short interval and sums a Taylor series there. The results are
within a few units in the last place.
"""

import math
from collections.abc import Callable, Sequence

from pymc_falsify.simulators.ode.expression import (
    Expr,
    apply,
    equal,
    larger,
    polynomial,
    select,
    smaller,
)

# Constants as a float and what it leaves over.
_LN2 = (math.log(2), 2.3190468138462996e-17)
_PI = (math.pi, 1.2246467991473532e-16)


def _series(coefficients: Sequence[float], x: Expr) -> Expr:
    """Even and odd terms apart, which halves the chain of dependent operations."""
    square = x * x
    return polynomial(coefficients[::2], square) + x * polynomial(coefficients[1::2], square)


def _remainder(x: Expr, count: Expr, period: tuple[float, float]) -> Expr:
    return apply("fma", count, -period[1], apply("fma", count, -period[0], x))


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """`half` and `excess`, where exp(x) = 2 half (1 + excess). The ends give 0 and inf."""
    x = smaller(larger(x, -708.5), 710)
    count = apply("rint", x * (1 / _LN2[0]))
    r = _remainder(x, count, _LN2)
    excess = r * _series([1 / math.factorial(n) for n in range(1, 14)], r)
    return apply("two_to", count - 1), excess


def _exp(x: Expr) -> Expr:
    half, excess = _exp_parts(x)
    return half * (2 * excess + 2)


def _expm1(x: Expr) -> Expr:
    half, excess = _exp_parts(x)
    return 2 * (half * excess + (half - 0.5))


def _tanh(x: Expr) -> Expr:
    grown = _expm1(2 * smaller(x, 20))
    return grown / (grown + 2)


def _log(x: Expr) -> Expr:
    mantissa = apply("mantissa", x)
    high = mantissa > math.sqrt(2)
    mantissa = select(high, 0.5 * mantissa, mantissa)
    s = (mantissa - 1) / (mantissa + 1)
    near_one = s * _series([2 / n for n in range(1, 21, 2)], s * s)
    result = apply("fma", apply("exponent", x) + high, _LN2[0], near_one)
    return select(x > 0, select(x < math.inf, result, x), select(equal(x, 0), -math.inf, math.nan))


def _is_odd(integer: Expr) -> Expr:
    return ~equal(0.5 * integer, apply("rint", 0.5 * integer))


def _pow(x: Expr, y: Expr) -> Expr:
    size = _exp(y * _log(abs(x)))
    if x.op != "abs":
        sign = select(equal(y, apply("rint", y)), select(_is_odd(y), -1, 1), math.nan)
        size = select(x < 0, sign * size, size)
    return select(equal(y, 0), 1, size)


def _sine(x: Expr, half_turns: float) -> Expr:
    """sin(x + half_turns π)."""
    count = apply("rint", x * (1 / math.pi) + half_turns)
    r = _remainder(x, count - half_turns, _PI)
    sine = r * _series([(-1) ** n / math.factorial(2 * n + 1) for n in range(11)], r * r)
    sine = larger(smaller(sine, 1), -1)  # rounding must not leave the domain of an arcsine
    return select(_is_odd(count), -sine, sine)


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "copy": lambda x: x,
    # The choice of a pivot, which unlike other comparisons makes nothing jump.
    "outweighs": lambda a, b: abs(a) > abs(b),
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, x)),
    # A NaN on either side is passed on.
    "max": lambda a, b: select(equal(b, b), larger(a, b), b),
    "min": lambda a, b: select(equal(b, b), smaller(a, b), b),
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "sigmoid": lambda x: 1 / (1 + _exp(-x)),
    "softplus": lambda x: larger(x, 0) + apply("log1p", _exp(-abs(x))),
    "log": _log,
    "pow": _pow,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.5),
}
