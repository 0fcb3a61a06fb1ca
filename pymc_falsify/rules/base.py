"""The base class of accept/reject rules.

A rule states a discrepancy and a threshold, once, as graphs. Everything else follows here: the
PyMC term, the weighted form, and the NumPy methods, which run those same graphs over a table.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from numbers import Real
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pymc_falsify.errors.arrays import as_measurements
from pymc_falsify.errors.laws import Graph
from pymc_falsify.graph.batching import BatchFunction, evaluate
from pymc_falsify.graph.contracts import Array, TermParts
from pymc_falsify.graph.inputs import is_data
from pymc_falsify.graph.memo import digest
from pymc_falsify.rules.residuals import Residuals
from pymc_falsify.rules.term import Scorer

ROUND_PHIS = (0.1, 0.3, 0.5, 0.7, 0.9, 0.95, 0.99, 0.999)


class Falsifier(Scorer):
    """A rule that keeps a model when its `discrepancy` is at most the `threshold`.

    To add a rule, subclass this and write those two methods.

    Parameters
    ----------
    errors : float, array_like, distribution, combined errors or callable
        The law of prediction − measurement: a Gaussian standard deviation, an unnamed PyMC
        distribution such as `pm.Laplace.dist(0, 0.1)` or `pm.MvNormal.dist(cov=...)`, the result
        of `autoregressive` or `combine_errors`, or a function from the prediction to one of those.
        It broadcasts to the measurements, and may hold `pm.Data` but no free variable.
    phi : float
        The target probability of keeping the true model, between 0 and 1.

    Examples
    --------
    >>> class Bonferroni(pf.Falsifier):
    ...     def discrepancy(self, residuals):
    ...         return -residuals.log_p.min()
    ...
    ...     def threshold(self, residuals):
    ...         return -pm.math.log((1 - self.phi) / residuals.count)
    """

    setting_name = "phi"
    weighted = False

    def __init__(self, errors: Any, phi: float = 0.99) -> None:
        super().__init__(errors)
        if not is_data(*self.inputs):
            raise ValueError(
                f"The errors of {type(self).__name__} depend on a free variable, and the widest "
                "errors would always win. Fix their size, or use pf.Likelihood to infer it. "
                "A law is written without a name, as in pm.Laplace.dist(0, 0.1)."
            )
        self.errors.require_cdf()
        self.setting = self.checked_setting(phi)

    @abstractmethod
    def discrepancy(self, residuals: Residuals) -> Graph:
        """A scalar that is 0 for a perfect fit, keeps growing with misfit, and ignores φ."""

    @abstractmethod
    def threshold(self, residuals: Residuals) -> Graph | float:
        """The largest discrepancy that is kept. It may use φ and `residuals.count`."""

    def log_kernel(self, residuals: Residuals) -> Graph:
        """The log weight of a kept model under `kernel()`. By default, minus the discrepancy."""
        return -self.discrepancy(residuals)

    def guide(self, residuals: Residuals) -> tuple[Graph, Graph] | None:
        """A smoother discrepancy and its threshold, whose region contains the rule's, if any."""
        return None

    def limits(self, residuals: Residuals) -> tuple[Graph, Graph]:
        """The graphs behind `bounds`. By default, the Šidák interval of each error."""
        return residuals.interval(self.sidak_level(residuals))

    def outside(self, residuals: Residuals) -> tuple[Graph, Graph]:
        """Whether each residual is below its `limits`, and whether it is above them."""
        if residuals.law.has_normal_scores and type(self).limits is Falsifier.limits:
            # The discrepancy needs these scores anyway, whereas relative limits are dear.
            score = residuals.spread(residuals.standardised)
            reach = residuals.law.reach(self.sidak_level(residuals))
            return score < -reach, score > reach
        lower, upper = self.limits(residuals)
        return residuals.errors < lower, residuals.errors > upper

    @property
    def phi(self) -> float:
        return self.setting

    def sidak_level(self, residuals: Residuals) -> Graph:
        """1 − φ^(1/N), the level at which N independent tests all pass with probability φ."""
        return -pt.expm1(np.log(self.phi) / residuals.count)

    def checked_setting(self, setting: float) -> float:
        if not isinstance(setting, Real | np.ndarray) or not 0 < float(setting) < 1:
            raise ValueError(f"phi must be a number between 0 and 1, such as 0.99, not {setting}.")
        return float(setting)

    def check(self, observed: Array) -> None:
        super().check(observed)
        count = np.count_nonzero(~np.isnan(observed))
        if (1 - self.phi) / count < self.errors.smallest_level:
            raise ValueError(
                f"phi = {self.phi} with {count} measurements needs tail probabilities below "
                f"{self.errors.smallest_level:g}, which these errors do not resolve. Lower phi."
            )

    def kernel(self) -> Self:
        """The weighted form: the same survivors, weighted by a kernel that peaks at 1."""
        rule = copy(self)
        rule.weighted = True
        return rule

    def at(self, setting: float) -> Self:
        """The same rule at another φ or tolerance."""
        rule = copy(self)
        rule.setting = self.checked_setting(setting)
        return rule

    def __repr__(self) -> str:
        weighted = ".kernel()" * self.weighted
        return f"{type(self).__name__}({self.setting_name}={self.setting:g}){weighted}"

    # What the sampler asks.

    def ladder(self) -> Array:
        """Round settings, its own among them, at which to tabulate the evidence."""
        return np.union1d(ROUND_PHIS, self.setting)

    def thresholds(self, settings: Array, observed: Array) -> Array:
        """The threshold on the discrepancy at each setting."""
        measured = pt.constant(as_measurements(observed))
        residuals = Residuals(self.errors, measured, measured)
        return np.array(evaluate(*(self.at(s).threshold(residuals) for s in settings)), dtype=float)

    def parts(self, prediction: Graph, observed: Graph) -> TermParts:
        """The term's graphs."""
        residuals = Residuals(self.errors, prediction, observed)
        single = is_data(residuals.count) and evaluate(residuals.count)[0] == 1
        guide = None if single else self.guide(residuals)
        log_weight = self.log_kernel(residuals) if self.weighted else None
        return TermParts(*self._verdict(residuals), log_weight, *(guide or ()))

    def _verdict(self, residuals: Residuals) -> tuple[Graph, Graph]:
        discrepancy = pt.as_tensor_variable(self.discrepancy(residuals))
        threshold = pt.as_tensor_variable(self.threshold(residuals)).astype("float64")
        if discrepancy.ndim or threshold.ndim:
            raise ValueError(
                f"The discrepancy and threshold of {type(self).__name__} must be scalars. "
                "Reduce over the measurements, with .max() or .sum() for example."
            )
        if not type(self).discrepancy.__module__.startswith(__package__):
            # A user's count or median of residuals may well be finite when one of them is not.
            discrepancy = discrepancy + pt.switch(pt.isfinite(residuals.values).all(), 0, np.nan)
        return discrepancy, threshold

    def _scores(self, residuals: Residuals) -> list[Graph]:
        discrepancy, threshold = self._verdict(residuals)
        weight = self.log_kernel(residuals) if self.weighted else np.float64(0)
        return [discrepancy, threshold, pt.switch(discrepancy <= threshold, weight, -np.inf)]

    def log_term(self, prediction: Graph, observed: Graph) -> Graph:
        return self._scores(Residuals(self.errors, prediction, observed))[2]

    def identity(self, observed: Array) -> dict[str, str]:
        """What two evidences must share to be comparable, in words that can be stored."""
        return {
            "rule": type(self).__name__ + ".kernel()" * self.weighted,
            self.setting_name: f"{self.setting:.12g}",
            "errors": self.describe_errors(as_measurements(observed)),
        }

    def describe_errors(self, observed: Array) -> str:
        """The law by its quantiles, so that the way it was written does not matter."""
        measured = pt.constant(observed)
        levels = pt.constant(np.reshape([0.05, 0.6, 1e-4], (3,) + (1,) * observed.ndim))
        # The second prediction tells a fraction of the predicted value from one of the measured.
        laws = [self.errors.given(measured * factor, measured) for factor in (1.0, 1.5)]
        graphs = [end for law in laws for end in law.interval(levels)]
        if self.errors.correlated:
            # What whitening makes of some uneven residuals tells one correlation from another.
            probe = laws[0].centre() + (graphs[1] - graphs[0])[1] * (2 + np.cos(observed))
            residuals = Residuals(self.errors, measured + probe, measured)
            graphs.append(residuals.spread(residuals.standardised))
        ends = np.stack(
            [
                np.broadcast_to(end, (3, *observed.shape))[:, ~np.isnan(observed)]
                for end in evaluate(*graphs)
            ]
        )
        mantissa, exponent = np.frexp(ends)
        rounded = np.ldexp(np.round(mantissa * 2**20), exponent - 20) + 0.0
        # In the order of the measured values, so that the sensors' order does not matter.
        keys = [*rounded[:2, 0], observed[~np.isnan(observed)]]
        rounded = rounded[..., np.lexsort(keys)]
        lower, upper = rounded[0, 0].min(), rounded[1, 0].max()
        kind = ", correlated" * self.errors.correlated
        return f"95% within [{lower:.4g}, {upper:.4g}]{kind} (law {digest(rounded)[:8]})"

    # NumPy in and out. Leading axes of `prediction` are models.

    def keeps(self, prediction: Any, observed: Any) -> Array:
        """Whether each model survives.

        Parameters
        ----------
        prediction : array_like
            Shaped like `observed`, after any leading axes of models.
        observed : array_like
            The measurements, with NaN for the missing ones.

        Returns
        -------
        ndarray of bool
            One verdict per model. A prediction that is NaN or infinite is falsified.
        """
        discrepancy, threshold, _ = self.scores(prediction, observed)
        return discrepancy <= threshold

    def scores(self, prediction: Any, observed: Any) -> tuple[Array, float, Array]:
        """Each model's discrepancy, the threshold, and each model's log weight.

        The log weight is the log of the term: -inf for a falsified model, and 0 for a survivor
        unless this is a `kernel()`. The arguments are those of `keeps`.
        """
        table, measured, models = self.tabled(prediction, observed)
        function = self._function("scores", self._scores, measured)
        discrepancy, threshold, weight = function(table if len(table) else measured[None], measured)
        return (
            discrepancy[: len(table)].reshape(models)[()],
            float(threshold[0]),
            weight[: len(table)].reshape(models)[()],
        )

    def bounds(self, prediction: Any, observed: Any) -> tuple[Array, Array]:
        """Lower and upper limits on each residual, shaped like `prediction`.

        They decide the verdict of `ErrorSidak`, and of `ErrorBH`, which gives each residual the
        interval of its rank. Under the other rules they are only a yardstick for one residual.
        Under correlated errors, a residual's limits depend on the model's other residuals. They
        are NaN at a missing measurement.
        """
        table, measured, models = self.tabled(prediction, observed)

        def limits(residuals: Residuals) -> list[Graph]:
            return [pt.switch(residuals.present, end, np.nan) for end in self.limits(residuals)]

        def varies() -> bool:
            model = pt.tensor(dtype="float64", shape=measured.shape)
            return model in ancestors(limits(Residuals(self.errors, model, pt.constant(measured))))

        per_model = self._functions.get("bounds vary", varies) and len(table) > 0
        function = self._function("bounds", limits, measured)
        lower, upper = (
            np.broadcast_to(end, table.shape).reshape(models + measured.shape)
            for end in function(table if per_model else measured[None], measured)
        )
        return lower, upper

    def diagnose(self, table: Array, measured: Array) -> list[Array]:
        """For each row of a table: its discrepancy, its log weight, and its `outside` flags."""

        def outputs(residuals: Residuals) -> list[Graph]:
            discrepancy, _, log_weight = self._scores(residuals)
            return [discrepancy, log_weight, *self.outside(residuals)]

        return self._function("diagnose", outputs, measured)(table, measured)

    def widening(self, prediction: Any, observed: Any) -> Array:
        """For each model, the factor on the errors' width at which it would just survive.

        The errors are stretched about their centre, so a bias stays where it is. The factor is
        at most 1 for a survivor, and infinite where no width would do.
        """
        table, measured, models = self.tabled(prediction, observed)
        function = self._function("widening", self._scores, measured, widened=True)

        def survives(exponent: Array) -> Array:
            return function(table, 2.0**exponent, measured)[2] > -np.inf

        low, high = np.full(len(table), -512.0), np.full(len(table), 512.0)
        never, always = ~survives(high), survives(low)
        for _ in range(44):
            middle = (low + high) / 2
            kept = survives(middle)
            low, high = np.where(kept, low, middle), np.where(kept, middle, high)
        return np.select([never, always], [np.inf, 0], 2.0**high).reshape(models)[()]

    def _function(
        self,
        name: str,
        outputs: Callable[[Residuals], Sequence[Graph]],
        measured: Array,
        widened: bool = False,
    ) -> BatchFunction:
        """`outputs` over a table. One function serves all data with the same missing values."""
        missing = np.isnan(measured)
        self.check_values(measured)

        def build() -> BatchFunction:
            self.check(measured)
            prediction, observed = (pt.tensor(dtype="float64", shape=missing.shape) for _ in "po")
            widening = [pt.dscalar()] * widened
            residuals = Residuals(self.errors, prediction, observed, missing, *widening)
            return BatchFunction([prediction, *widening], outputs(residuals), [observed])

        return self.cached((name, self.setting), missing, build)
