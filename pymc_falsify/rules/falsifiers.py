"""The rules of two papers.

Dasgupta and Johnson, "Model falsification from a Bayesian viewpoint with applications to
parameter inference and model selection of dynamical systems", for the four falsifiers.

Ben Abdessalem, Dervilis, Wagg and Worden, "Identification of nonlinear dynamical systems using
approximate Bayesian computation based on a sequential Monte Carlo sampler", for `NMSE`.
"""

from numbers import Real
from typing import Self

import numpy as np
import pytensor.tensor as pt

from pymc_falsify.errors.laws import Graph
from pymc_falsify.graph.contracts import Array
from pymc_falsify.rules.base import Falsifier
from pymc_falsify.rules.ranks import by_rank, largest_by_rank, rank_fractions, shared_shortfall
from pymc_falsify.rules.residuals import Residuals


def _sum_of_squares(residuals: Residuals, level: Graph) -> tuple[Graph, Graph]:
    """A ball that contains the box in which every p-value is `level` or more."""
    radius = residuals.total(pt.sqr(residuals.reference_law.reach(level)))
    return pt.sqr(residuals.standardised).sum(), radius * (1 + 1e-9)


class ErrorSidak(Falsifier):
    """f_ES: every residual must lie in the interval that holds φ^(1/N) of its error.

    The true model survives with probability φ. The kernel is k_ES, the smallest p-value.
    See Dasgupta and Johnson, Table 1 and Eqs. 13 and 35, and `Falsifier` for the parameters.
    """

    def discrepancy(self, residuals: Residuals) -> Graph:
        return -residuals.smallest_log_p

    def threshold(self, residuals: Residuals) -> Graph:
        return -pt.log(self.sidak_level(residuals))

    def guide(self, residuals: Residuals) -> tuple[Graph, Graph]:
        return _sum_of_squares(residuals, self.sidak_level(residuals))


class ErrorBH(Falsifier):
    """f_EB: the i-th smallest p-value must be at least (1 − φ) i/N (Benjamini and Hochberg).

    The true model survives with probability φ. The kernel is k_EB, the smallest p_(i) N/i.
    See Dasgupta and Johnson, Table 1 and Eqs. 13 and 35, and `Falsifier` for the parameters.
    """

    def discrepancy(self, residuals: Residuals) -> Graph:
        return largest_by_rank(residuals)

    def threshold(self, residuals: Residuals) -> float:
        return -np.log1p(-self.phi)

    def guide(self, residuals: Residuals) -> tuple[Graph, Graph]:
        return _sum_of_squares(residuals, np.float64(1 - self.phi) / residuals.count)

    def limits(self, residuals: Residuals) -> tuple[Graph, Graph]:
        level = by_rank(residuals, np.float64(1 - self.phi) * rank_fractions(residuals.count))
        return residuals.interval(residuals.spread(level))

    def outside(self, residuals: Residuals) -> tuple[Graph, Graph]:
        # By p-value, since finding every residual's interval would cost far more than the verdict.
        levels = np.float64(1 - self.phi) * rank_fractions(residuals.count)
        law = residuals.law
        limits = pt.sqr(law.reach(levels)) if law.has_normal_scores else -pt.log(levels)
        missed = residuals.extremeness > by_rank(residuals, limits)
        side = residuals.spread(pt.switch(missed, residuals.standardised, 0))
        return side < 0, side > 0


class LikelihoodSidak(Falsifier):
    """f_LS: the likelihood must be at least that of residuals all on their Šidák bounds.

    It keeps all that `ErrorSidak` keeps and far more: φ is not its coverage. The kernel is k_L,
    cut to this region. See Dasgupta and Johnson, Eqs. 9 to 11 and 36, and `Falsifier` for the
    parameters.
    """

    def discrepancy(self, residuals: Residuals) -> Graph:
        return residuals.shortfall.sum()

    def threshold(self, residuals: Residuals) -> Graph:
        return residuals.total(residuals.reference_law.edge_shortfall(self.sidak_level(residuals)))


class LikelihoodBH(Falsifier):
    """f_LB: the likelihood must be at least that of residuals all on their `ErrorBH` bounds.

    It keeps all that `ErrorBH` keeps and far more: φ is not its coverage. The kernel is k_L, cut
    to this region. See Dasgupta and Johnson, Eqs. 9 to 11 and 36, and `Falsifier` for the
    parameters.
    """

    def discrepancy(self, residuals: Residuals) -> Graph:
        return residuals.shortfall.sum()

    def threshold(self, residuals: Residuals) -> Graph:
        return shared_shortfall(
            residuals, np.float64(1 - self.phi) * rank_fractions(residuals.count)
        )


class NMSE(Falsifier):
    """The normalised mean square error, in per cent, must be at most `tolerance`.

    NMSE = 100 mean((prediction − observed)²) / var(observed), over all measurements together.
    See Ben Abdessalem, Dervilis, Wagg and Worden, Eq. 4.

    Parameters
    ----------
    tolerance : float
        The largest NMSE that is kept. Predicting the measurements' mean scores 100.
    """

    setting_name = "tolerance"

    def __init__(self, tolerance: float) -> None:
        super().__init__(1.0, tolerance)

    @property
    def tolerance(self) -> float:
        return self.setting

    def discrepancy(self, residuals: Residuals) -> Graph:
        scale = 100 / (residuals.count * residuals.observed.var())
        return pt.sqr(residuals.values).sum() * scale

    def threshold(self, residuals: Residuals) -> Graph:
        return pt.constant(self.tolerance, dtype="float64")

    def limits(self, residuals: Residuals) -> tuple[Graph, Graph]:
        root_mean_square = pt.sqrt(residuals.observed.var() * np.float64(self.tolerance / 100))
        return -root_mean_square, root_mean_square

    def misfit(self, prediction: Graph, observed: Graph) -> Graph:
        residuals = Residuals(self.errors, prediction, observed)
        return residuals.values / self.limits(residuals)[1]

    def checked_setting(self, setting: float) -> float:
        if not isinstance(setting, Real | np.ndarray) or not 0 < float(setting) < np.inf:
            raise ValueError(f"tolerance must be a positive number, not {setting}.")
        return float(setting)

    def check(self, observed: Array) -> None:
        self.check_values(observed)

    def check_values(self, observed: Array) -> None:
        if np.nanmin(observed) == np.nanmax(observed):
            raise ValueError(
                "NMSE divides by the variance of observed, which is 0. "
                "It needs at least two different measurements."
            )

    def kernel(self) -> Self:
        raise TypeError("NMSE has no weighted form. Use LikelihoodSidak(sigma).kernel().")

    def ladder(self) -> Array:
        decades = range(int(np.ceil(np.log10(self.tolerance))), 3)
        return np.union1d([float(f"1e{decade}") for decade in decades], self.tolerance)

    def describe_errors(self, observed: Array) -> str:
        return "none"

    def draw(self, prediction: Graph) -> Graph:
        return prediction.copy()
