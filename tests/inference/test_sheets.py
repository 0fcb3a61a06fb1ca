"""A thin, curved sheet is followed to its ends, from a sample of its middle."""

import numpy as np
import pymc as pm
import pytest
from oscillators import CUBIC_QUINTIC, cubic_quintic

import pymc_falsify as pf
from pymc_falsify.graph.target import Target
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.optimize.profiles import profile_fits
from pymc_falsify.inference.proposals.fitting import Hints, fit_mixture
from pymc_falsify.inference.tuning import TUNING

THICKNESS = 1e-3


def sheet(x):
    return np.sin(2 * x) + 3 * x


def test_profile_fits_lie_on_the_sheet_where_the_polynomial_has_left_it():
    with pm.Model() as model:
        x, y = pm.Uniform("x", -3, 3), pm.Uniform("y", -20, 20)
        pf.Unfalsified("gap", y - sheet(x), pf.ErrorSidak(THICKNESS), observed=0.0)
    rng = np.random.default_rng(0)
    evaluator, middle = Evaluator(Target(model), rng), rng.uniform(-0.6, 0.6, 400)
    sample = evaluator.run(
        np.column_stack([middle, sheet(middle) + THICKNESS * rng.uniform(-2, 2, 400)])
    )
    hints = Hints(evaluator.target.space.bounds)
    mixture = fit_mixture(sample.points, np.ones(400), hints, TUNING.importance_fit, False, rng)

    fits = profile_fits(evaluator, mixture, sample)
    far = fits[np.abs(fits[:, 0]) > 0.9]
    assert len(far) > 10
    np.testing.assert_allclose(fits[:, 1], sheet(fits[:, 0]), atol=THICKNESS)
    flat, inner = (mixture.charts[0].transform.forward(p)[0] for p in (far, sample.points))
    assert (np.abs(flat - inner.mean(axis=0)) / inner.std(axis=0)).max() > 10


@pytest.mark.slow
def test_short_runs_do_not_leave_out_the_ends_of_the_oscillators_sheet():
    """One run cannot show a loss of 3% of the mass, which is its own error. Sixty can."""
    errors = []
    for term in ("ES", "EB", "LS"):
        model, truth = cubic_quintic(term), CUBIC_QUINTIC["results"][term]["log_evidence"]
        for seed in range(100, 120):
            found = pf.evidence(pf.sample(250, model=model, random_seed=seed, progressbar=False))
            errors.append((found.log_evidence - truth) / found.se)
    print(f"Mean error {np.mean(errors):.2f} se, within two: {np.mean(np.abs(errors) <= 2):.0%}")
    assert abs(np.mean(errors)) <= 4 / np.sqrt(len(errors))
