"""The sources that a combined error adds up, sorted by how their sum is found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pytensor.tensor as pt

from pymc_falsify.errors.laws import ErrorLaw, Errors, Gaussian, Graph, standard_normal
from pymc_falsify.errors.tabulated_sum import Sum, TabulatedSum
from pymc_falsify.graph.memo import Memo

type Basis = Literal["absolute", "measured", "predicted"]


@dataclass(frozen=True)
class Source:
    """One source of error: `sign` times a draw of `law` times the value that `basis` names."""

    law: Errors
    basis: Basis = "absolute"
    sign: int = 1
    #: Whether one draw serves all measurements.
    shared: bool = False
    #: Whether the law's location or scale differs between models.
    varies: bool = False

    @property
    def is_gaussian(self) -> bool:
        return isinstance(self.marginal().standard_form()[0], Gaussian)

    def marginal(self) -> ErrorLaw:
        return self.law.given(None, None)

    def value(self, prediction: Graph, observed: Graph) -> Graph:
        """What the source is a fraction of."""
        if self.basis == "measured":
            return pt.switch(pt.isnan(observed), 1, observed)
        return prediction if self.basis == "predicted" else pt.constant(np.float64(1))

    def standard_form(self, prediction: Graph, observed: Graph) -> tuple[ErrorLaw, Graph, Graph]:
        """The source at each measurement, as shift + scale × a draw of a fixed law."""
        standard, shift, scale = self.marginal().standard_form()
        factor = self.sign * self.value(prediction, observed)
        return standard, factor * shift, factor * scale

    def draw(self, shape: Graph) -> Graph:
        """Random errors, or fractions of the value."""
        if not self.shared:
            return self.sign * self.law.draw(shape)
        score, law = standard_normal().draw(()), self.marginal()
        standard, shift, scale = law.standard_form()
        if not standard.shape():
            return self.sign * (shift + scale * standard.draw(()))
        level = pt.erfc(pt.abs(score) / np.sqrt(2))
        ends = standard.interval(pt.shape_padleft(level, len(standard.shape())))
        return self.sign * (shift + scale * pt.switch(score < 0, *ends))


def gaussian_sum(sources: Sequence[Source], prediction: Graph, observed: Graph) -> Gaussian:
    forms = [source.standard_form(prediction, observed) for source in sources]
    zero = np.float64(0)
    variance = pt.add(zero, *(pt.sqr(scale) for _, _, scale in forms))
    biased = [
        shift
        for source, (_, shift, _) in zip(sources, forms, strict=True)
        if len(source.marginal().inputs) > 1
    ]
    return Gaussian(pt.sqrt(variance), pt.add(zero, *biased) if biased else None)


@dataclass(frozen=True)
class Parts:
    """Independent errors: shift + `fixed` + Σ factor × part + Gaussian errors of some variance."""

    fixed: Sum
    varying: list[tuple[Sum, Graph]]
    shift: Graph | None
    variance: Graph | None

    @classmethod
    def of(cls, sources: Sequence[Source], prediction: Graph, observed: Graph) -> Self:
        """Fixed sources that are fractions of the same value become one part."""
        groups: dict[Basis, list[Source]] = {"absolute": [], "measured": [], "predicted": []}
        varying, shifts, variances = [], [], []
        for source in sources:
            if not source.varies:
                groups[source.basis].append(source)
                continue
            standard, shift, scale = source.standard_form(prediction, observed)
            shifts.append(shift)
            if source.is_gaussian:
                variances.append(pt.sqr(scale))
            else:
                varying.append((Sum(((standard, 1),)), scale))
        fixed, *fractions = (Sum(tuple((s.marginal(), s.sign) for s in g)) for g in groups.values())
        for part, group in zip(fractions, (groups["measured"], groups["predicted"]), strict=True):
            if group:
                varying.append((part, group[0].value(prediction, observed)))
        shift, variance = (
            sum(terms[1:], terms[0]) if terms else None for terms in (shifts, variances)
        )
        return cls(fixed, varying, shift, variance)

    def law(self, like: Graph, shortest: bool, tables: Memo) -> TabulatedSum:
        varying = self.varying
        if self.variance is not None:
            varying = [(Sum(((standard_normal(), 1),)), pt.sqrt(self.variance)), *varying]
        # A constant, so that thresholds fold.
        known = None not in like.type.shape
        like = pt.constant(np.zeros(like.type.shape)) if known else pt.zeros_like(like)
        return TabulatedSum(self.fixed, varying, self.shift, like, shortest, tables)
