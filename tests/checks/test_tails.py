import numpy as np
import pytest
from scipy import stats

from pymc_falsify.checks.tails import chi_square_tails


@pytest.mark.parametrize("freedom", [0.51, 1, 2, 7.3, 120, 99_996.5])
def test_chi_square_tails_match_scipy(freedom):
    law, levels = stats.chi2(freedom), np.geomspace(1e-30, 0.5, 40)
    values = np.concatenate([[0, freedom + 2, 1e300, np.inf], law.ppf(levels), law.isf(levels)])
    expected = law.cdf(values), law.sf(values)
    np.testing.assert_allclose(chi_square_tails(freedom, values), expected, rtol=1e-8)
