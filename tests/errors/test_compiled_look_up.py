import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from pymc_falsify.errors import tabulated
from pymc_falsify.errors.convolution import SCORES

UNIFORM = stats.norm.cdf(SCORES)
HEAVY = np.sign(SCORES) * stats.t(3).isf(stats.norm.sf(np.abs(SCORES)))
#: Five sensors of two shapes, and one that has no fixed part.
FIXED = np.stack([SCORES, 3 * UNIFORM - 1, 1e-3 * SCORES, HEAVY, 0 * SCORES])


@pytest.mark.parametrize("method", ["score", "shortfall", "log_density"])
@pytest.mark.parametrize("varies", [False, True])
def test_the_compiled_look_up_gives_numpy_s_to_the_last_bit(monkeypatch, varies, method):
    rng, shape = np.random.default_rng(0), (40, 30, 5 if varies else 4)
    parts = [FIXED, np.stack(5 * [UNIFORM - 0.3])] if varies else [FIXED[:4]]
    look_up = getattr(tabulated.Table(parts, shortest=not varies), method)
    errors = rng.normal(size=shape) * rng.choice([1e-3, 1, 1, 5, 1e6], shape)
    errors.flat[:4] = np.nan, np.inf, -np.inf, 0
    sizes = rng.choice([-1e9, -30, -3.4, -1e-7, 0, 0.02, 3.4, 3.5, 1e5, np.nan], shape)
    arguments = errors, rng.normal(size=(30, 1)), [sizes * rng.uniform(1, 1.02, shape)] * varies
    with np.errstate(all="ignore"):
        monkeypatch.setattr(tabulated, "COMPILE_AFTER", np.inf)
        expected = look_up(*arguments)
        monkeypatch.setattr(tabulated, "COMPILE_AFTER", 0)
        monkeypatch.delattr(tabulated, "_Laws")
        np.testing.assert_array_equal(look_up(*arguments), expected)


def test_shapes_that_are_new_are_computed_after_compiling_too(monkeypatch):
    errors, factors = np.linspace(-4, 4, 300), [np.linspace(1, 1.1, 300)]
    found = []
    for count in (np.inf, 0):
        monkeypatch.setattr(tabulated, "COMPILE_AFTER", count)
        found.append(tabulated.Table([SCORES, UNIFORM], False).score(errors, np.zeros(()), factors))
    np.testing.assert_array_equal(*found)


@pytest.mark.slow
def test_gaussian_rules_and_small_tables_compile_nothing():
    code = """
import sys, numpy as np, pymc as pm, pymc_falsify as pf
table = np.random.default_rng(0).normal(size=(12_000, 1000))
for rule in (pf.ErrorSidak, pf.ErrorBH):
    rule(1.0).keeps(table, np.zeros(1000))
pf.ErrorSidak(pf.combine_errors(1.0, pm.Uniform.dist(-1, 2))).keeps(table[:100], np.zeros(1000))
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("grid", [tabulated.FINE_GRID, tabulated.COARSE_GRID])
def test_the_bins_find_the_step_that_bisection_finds(grid):
    shares = grid.shares[: grid.n_steps]
    beside = [np.nextafter(shares, end) for end in (-1, 1)]
    values = np.concatenate([shares, *beside, np.random.default_rng(0).uniform(-1, 1, 10_000)])
    found = grid.steps_below(values)
    np.testing.assert_array_equal(found, np.searchsorted(shares, values, "right") - 1)
