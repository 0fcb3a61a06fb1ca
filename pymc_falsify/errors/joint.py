"""Whitening for a sum of independent, correlated and shared sources.

A linear map first gives the sum a unit covariance: that of the correlated and independent sources,
then a rank-one correction for each shared one. If all sources are Gaussian, that is the end.

A shared source that is not Gaussian then lies along one direction, where the whitened errors are
that source plus the rest. This one number is replaced by its normal score. The result is exactly
standard normal if the rest is Gaussian. Otherwise each source in turn, and last each measurement's
own, takes the rest for Gaussian, which is close but gives no exact density.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from pymc_falsify.errors import convolution
from pymc_falsify.errors.laws import Graph, Measured, Whitened, standard_normal
from pymc_falsify.errors.multivariate import MultivariateNormal
from pymc_falsify.errors.sources import Parts, Source, gaussian_sum
from pymc_falsify.errors.tabulated import Table
from pymc_falsify.errors.tabulated_sum import Sum
from pymc_falsify.errors.whitening import Correlated, Whitener
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.memo import Memo, digest
from pymc_falsify.graph.ops import Computed

#: Keeps a direction of no length, or a rest of no variance, from dividing by 0.
TINY = 1e-30
#: Rounding in a variance that is found as a difference from 1.
ROUNDING = 1e-14


def shared_groups(sources: Sequence[Source]) -> list[list[Source]]:
    """The shared sources that are not Gaussian. Those that act alike on all sensors go together."""
    groups: dict[object, list[Source]] = {}
    for index, source in enumerate(sources):
        if source.shared and not source.is_gaussian:
            alike = not source.varies and set(source.law.shape()) <= {1}
            groups.setdefault(source.basis if alike else index, []).append(source)
    return list(groups.values())


def is_own(source: Source) -> bool:
    """Whether each measurement has its own independent draw of a source."""
    return not source.shared and not source.law.correlated


@dataclass(frozen=True)
class _Shared:
    """A shared error: a mean, plus `loading` times one draw of mean 0 and variance 1."""

    loading: Graph
    #: The draw's law before it is standardised, or None if it is Gaussian.
    law: Sum | None = None


class Joint:
    """One model's errors under these sources. `memo` keeps their tables between graphs."""

    def __init__(
        self, sources: Sequence[Source], measured: Measured, memo: Memo, triangular: bool = False
    ) -> None:
        self._measured, self._memo, self._ndim = measured, memo, measured.observed.ndim
        values = measured.prediction, measured.observed
        self._own = [source for source in sources if is_own(source)]
        self._own_mean, self._own_variance = self._own_moments()
        gaussian = [source for source in sources if source.is_gaussian and not is_own(source)]
        mean = self._own_mean + gaussian_sum(gaussian, *values).centre()
        self._shared = [_Shared(s.standard_form(*values)[2]) for s in gaussian if s.shared]
        for index, group in enumerate(shared_groups(sources)):
            if len(group) > 1:
                law = Sum(tuple((source.marginal(), source.sign) for source in group))
                shift, factor = 0.0, group[0].value(*values)
            else:
                standard, shift, factor = group[0].standard_form(*values)
                law = Sum(((standard, 1),))
            centre, deviation = self._moments(("shared", index), law)
            mean = mean + shift + factor * centre
            self._shared.append(_Shared(factor * deviation, law))
        self._background = self._whitener(sources, triangular)
        self._centred = measured.errors - mean

    def _moments(self, key: object, law: Sum) -> list[Graph]:
        detached, memo, ndim = law.detached(), self._memo, self._ndim

        def moments(*values: Array) -> tuple[Array, Array]:
            def compute() -> tuple[Array, Array]:
                quantiles = detached.quantiles(values, ndim)
                return convolution.moments(np.array(quantiles, ndmin=ndim + 1))

            return memo.get((key, digest(ndim, *values)), compute)

        own = np.broadcast_shapes((1,) * ndim, *(term.shape() for term, _ in law.terms))  # type: ignore[arg-type]
        return Computed(moments, [tuple(own)] * 2)(*law.inputs)

    def _own_moments(self) -> tuple[Graph, Graph]:
        values = self._measured.prediction, self._measured.observed
        gaussian = gaussian_sum([source for source in self._own if source.is_gaussian], *values)
        mean, variance = gaussian.centre(), pt.sqr(gaussian.sigma)
        for index, source in enumerate(self._own):
            if not source.is_gaussian:
                standard, shift, scale = source.standard_form(*values)
                centre, deviation = self._moments(("own", index), Sum(((standard, 1),)))
                mean, variance = mean + shift + scale * centre, variance + (scale * deviation) ** 2
        return mean, variance

    def _whitener(self, sources: Sequence[Source], triangular: bool) -> Whitener:
        measured = self._measured
        laws = [
            source.law.times(source.sign * source.value(measured.prediction, measured.observed))
            for source in sources
            if isinstance(source.law, Correlated)
        ]
        if not laws:
            return Whitener(lambda e: e, pt.sqrt(self._own_variance), pt.constant(np.float64(0)))
        if len(laws) > 1:
            laws = [MultivariateNormal(*(sum(law.inputs[i] for law in laws) for i in (0, 1)))]
        return laws[0].whitener(measured, self._own_variance if self._own else None, triangular)

    def _on_background(self, values: Graph) -> Graph:
        zeroed = self._measured.zeroed
        values = zeroed(pt.zeros_like(self._measured.observed) + values)
        return zeroed(self._background.standardised(values))

    @cached_property
    def _linear(self) -> tuple[Graph, list[Graph], Graph, Graph]:
        """The errors and loadings at unit covariance, and the corrections' slope and log volume."""
        loadings = [shared.loading for shared in self._shared]
        vectors = [self._on_background(values) for values in (self._centred, *loadings)]
        slope, log_volume = pt.constant(np.float64(1)), pt.constant(np.float64(0))
        for index in range(1, len(vectors)):
            loading = vectors[index]
            stretch = pt.sqrt(1 + pt.sqr(loading).sum())
            weights = loading / (stretch * (stretch + 1))
            vectors = [vector - weights * (loading * vector).sum() for vector in vectors]
            slope, log_volume = slope * (1 - weights * loading), log_volume - pt.log(stretch)
        return vectors[0], vectors[1:], slope, log_volume

    @cached_property
    def _along_shared(self) -> tuple[Graph, Graph]:
        """The errors with normal scores along the shared directions, and the change in density."""
        errors, loadings, _, _ = self._linear
        correction = pt.constant(np.float64(0))
        for index, (shared, loading) in enumerate(zip(self._shared, loadings, strict=True)):
            if shared.law is not None:
                length = pt.sqrt(pt.sqr(loading).sum() + TINY)
                rest = pt.sqrt(pt.maximum(1 - length**2, ROUNDING))
                along = (loading * errors).sum() / length
                score, density = self._with_noise(index, shared.law, along / rest, length / rest)
                correction += density - pt.log(rest) - standard_normal().log_density(along)
                errors = errors + loading * ((score - along) / length)
        return errors, correction

    def _with_noise(self, key: int, law: Sum, error: Graph, factor: Graph) -> list[Graph]:
        """The normal score and log density under N(0, 1) + factor × the standardised `law`."""
        detached, memo, ndim = law.detached(), self._memo, self._ndim

        def look_up(error: Array, factor: Array, *values: Array) -> tuple[Array, Array]:
            def build() -> Table:
                return Table([convolution.SCORES, _one_shape(detached, values, ndim)], False)

            table, arguments = memo.get((key, digest(*values)), build), (np.zeros(()), [factor])
            return table.score(error, *arguments), table.log_density(error, *arguments)

        return Computed(look_up, [(), ()])(error, factor, *law.inputs)

    def whitened(self) -> Whitened:
        measured, background, errors = self._measured, self._background, self._along_shared[0]
        slope = self._linear[2] * pt.exp(background.log_slope) / background.scale
        if not all(source.is_gaussian for source in self._own):
            # In a measurement's own units, its whitened error is its own plus a share of the rest.
            parts = Parts.of(self._own, measured.prediction, measured.observed)
            rest = pt.maximum(slope**-2 - self._own_variance, 0)
            parts = replace(
                parts, variance=rest if parts.variance is None else rest + parts.variance
            )
            law = parts.law(measured.observed, False, self._memo.get("own", lambda: Memo(4)))
            errors = law.standardised(errors / slope + self._own_mean)
        return Whitened(errors, standard_normal(), slope)

    def log_likelihood(self) -> Graph:
        errors, _, _, log_volume = self._linear
        log_slope = self._background.log_slope - pt.log(self._background.scale)
        each = standard_normal().log_density(errors) + log_slope
        return self._measured.zeroed(each).sum() + log_volume + self._along_shared[1]


def _one_shape(law: Sum, values: Sequence[Array], ndim: int) -> Array:
    """The standardised quantiles that all sensors have in common."""
    quantiles = law.quantiles(values, ndim).reshape(-1, len(convolution.SCORES))
    mean, deviation = convolution.moments(quantiles)
    standard = (quantiles - mean[:, None]) / deviation[:, None]
    middle = standard[:, np.abs(convolution.SCORES) < 4]
    if not np.allclose(middle, middle[0], rtol=1e-4, atol=1e-4):
        raise ValueError(
            "A shared source may differ between sensors in location and scale, but not in shape. "
            "Give all sensors one shape, or make the source a free variable of the model."
        )
    return standard[0]
