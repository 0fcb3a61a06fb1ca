import numpy as np
import pytest
from ode_systems import CUBIC_QUINTIC, FORCE, TIMES, prior_draws

import pymc_falsify as pf
from pymc_falsify.simulators.ode import solver
from pymc_falsify.simulators.ode.sharing import share


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_item_meets_each_rung_once_until_one_finishes_it(threads):
    rng = np.random.default_rng(0)
    needs, efforts, met = rng.integers(0, 5, 1000), rng.random(1000), []

    def attempt(piece, rung):
        met.extend((item, rung) for item in piece)
        left = piece[needs[piece] > rung]
        return left, efforts[left]

    share(np.arange(1000), attempt, rungs=4, threads=threads, pieces=7, block=16)
    assert sorted(met) == [(i, rung) for i in range(1000) for rung in range(min(needs[i] + 1, 4))]


@pytest.mark.parametrize("derivatives", [False, True])
@pytest.mark.parametrize(("cores", "longest_call"), [(2, 2**21), (5, 2**21), (1, 10**4)])
def test_sharing_a_batch_changes_no_bit(derivatives, cores, longest_call, monkeypatch):
    node = CUBIC_QUINTIC(TIMES, FORCE, **prior_draws(500)).owner
    op = node.op.with_derivatives() if derivatives else node.op
    inputs = 1, np.column_stack([*prior_draws(500).values()]), *(v.data for v in node.inputs[2:])
    with pf.use_cores(1):
        expected = op.run(*inputs)
    monkeypatch.setattr(solver, "MAX_SHARE", longest_call)
    with pf.use_cores(cores):
        for found, whole in zip(op.run(*inputs), expected, strict=True):
            np.testing.assert_array_equal(found, whole)
