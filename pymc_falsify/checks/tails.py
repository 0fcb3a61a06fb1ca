"""Tail probabilities that every run needs. Importing SciPy's would add a tenth to a short one."""

import math
from itertools import count

import numpy as np

PRECISION = 1e-14


@np.vectorize(otypes=[float, float])
def chi_square_tails(freedom: float, value: float) -> tuple[float, float]:
    """Below the value and above it: Abramowitz and Stegun, 6.5.29 and 6.5.31."""
    a, x = freedom / 2, value / 2
    if not 0 < x < math.inf:
        return (0.0, 1.0) if x <= 0 else (1.0, 0.0)
    scale = math.exp(a * math.log(x) - x - math.lgamma(a))
    if x < a + 1:
        term = total = 1 / a
        for n in count(1):
            term *= x / (a + n)
            total += term
            if term < PRECISION * total:
                return scale * total, 1 - scale * total
    # The continued fraction, by Lentz's method.
    fraction = numerator = x + 1 - a
    denominator = 0.0
    for n in count(1):
        top, bottom = n * (a - n), x + 2 * n + 1 - a
        numerator, denominator = bottom + top / numerator, 1 / (bottom + top * denominator)
        fraction *= numerator * denominator
        if abs(numerator * denominator - 1) < PRECISION:
            break
    return 1 - scale / fraction, scale / fraction
