"""Errors from several sources: U_measurement − ΣU_model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from pymc_falsify.errors.arrays import is_reordering
from pymc_falsify.errors.joint import Joint, is_own, shared_groups
from pymc_falsify.errors.laws import ErrorLaw, Errors, Graph, Measured, Whitened
from pymc_falsify.errors.multivariate import MultivariateNormal, MultivariateStudentT
from pymc_falsify.errors.sources import Parts, Source, gaussian_sum
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import Shape
from pymc_falsify.graph.memo import Memo

#: Each different law is a numerical convolution of a few milliseconds.
MAX_LAWS = 2000


class CombinedErrors(Errors):
    """The result of `combine_errors`."""

    def __init__(self, sources: Sequence[Source], shortest: bool = False) -> None:
        self.sources = tuple(sources)
        self.shortest = shortest
        self.inputs = tuple(value for source in sources for value in source.law.inputs)
        self.bases = {source.basis for source in sources}
        self.needs_observed = "measured" in self.bases
        self._gaussian = all(source.is_gaussian for source in sources)
        self._tables, self._joint_tables = Memo(4), Memo(64)
        self._n_laws = np.prod(self.shape())  # type: ignore[arg-type]
        self.labels = max((source.law.labels for source in sources), key=len)
        self.partly_labelled = any(
            law.partly_labelled or (not law.labels and set(law.shape()) - {1})
            for law in (source.law for source in sources)
        )
        if any(is_reordering(source.law.labels, self.labels) for source in sources):
            raise ValueError("The sources of error list their sensors in different orders.")
        self._check_mixture()
        # With shared sources alone the errors lie on a line, and only their own bounds can test.
        self._all_shared = all(source.shared for source in sources)
        self.correlated = not self._all_shared and not all(map(is_own, sources))
        self._widths = _where_sources_act([s for s in sources if self._all_shared or not s.shared])
        if not self._gaussian:
            self.smallest_level = 1e-11
            for source in sources:
                source.marginal().require_cdf()

    def _check_mixture(self) -> None:
        laws = [source.law for source in self.sources if source.law.correlated]
        if any(isinstance(law, MultivariateStudentT) for law in laws):
            raise TypeError(
                "MvStudentT errors cannot be added to others, shared, or scaled by a value. Put "
                "the others into its scale matrix, or use MvNormal."
            )
        if len(laws) > 1 and not all(isinstance(law, MultivariateNormal) for law in laws):
            raise TypeError(
                "An autoregressive source can be added to independent and shared ones, but not to "
                "another correlated one. Use a longer rho, or state them all as MvNormal."
            )

    def bounds(
        self, probability: float, *, observed: Any = None, prediction: Any = None
    ) -> tuple[Array, Array]:
        unknown = self.needs_observed or (prediction is None and "predicted" in self.bases)
        if observed is None and unknown:
            raise ValueError("Some errors are a fraction of the values: pass observed=.")
        return super().bounds(probability, observed=observed, prediction=prediction)

    def bind(self, inputs: Sequence[Graph]) -> Self:
        errors = super().bind(inputs)
        rest = iter(inputs)
        errors.sources = tuple(
            replace(source, law=source.law.bind([next(rest) for _ in source.law.inputs]))
            for source in self.sources
        )
        return errors

    def given(self, prediction: Graph, observed: Graph) -> ErrorLaw:
        if self._gaussian:
            return gaussian_sum(self.sources, prediction, observed)
        parts = Parts.of(self.sources, prediction, observed)
        return parts.law(observed, self.shortest, self._tables)

    def whiten(self, measured: Measured) -> Whitened:
        if not self.correlated:
            return super().whiten(measured)
        return Joint(self.sources, measured, self._joint_tables).whitened()

    def require_density(self) -> None:
        if self._all_shared:
            raise ValueError(
                "All of these errors come from one draw for all sensors, so they have no density. "
                "Add the sensors' own noise with combine_errors, or give the distribution a shape."
            )
        own_gaussian = all(source.is_gaussian for source in self.sources if is_own(source))
        if self.correlated and not (own_gaussian and len(shared_groups(self.sources)) <= 1):
            raise ValueError(
                "Likelihood has an exact density for correlated or shared errors only if all "
                "sources but one shared one are Gaussian. Make the shared sources free variables "
                "of the model and add them to the prediction, or use a falsifier."
            )

    def log_likelihood(self, measured: Measured) -> Graph:
        if not self.correlated:
            return super().log_likelihood(measured)
        return Joint(self.sources, measured, self._joint_tables, triangular=True).log_likelihood()

    def measure(self, prediction: Graph) -> Graph:
        """It solves prediction − m = errors + fraction × m for the measurement m."""
        draws: dict[str, Any] = {"absolute": 0.0, "measured": 0.0, "predicted": 0.0}
        for source in self.sources:
            draws[source.basis] += source.draw(prediction.shape)
        return (prediction * (1 - draws["predicted"]) - draws["absolute"]) / (1 + draws["measured"])

    def shape(self) -> tuple[int | None, ...]:
        shapes = [tuple(n or 1 for n in source.law.shape()) for source in self.sources]
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            raise ValueError(f"The sources of error have shapes {shapes}, which differ.") from None

    def check(self, as_source: bool = False) -> None:
        for source in self.sources:
            source.law.check(as_source=True)

    def check_fits(self, shape: Shape) -> None:
        if not shape and any(source.law.correlated for source in self.sources):
            raise ValueError("Correlated errors need several measurements, not one number.")
        super().check_fits(shape)

    def check_values(self, observed: Array) -> None:
        if self._n_laws > MAX_LAWS and not self._gaussian:
            raise ValueError(
                f"These sources make {self._n_laws:,} different laws, and the limit is "
                f"{MAX_LAWS:,}. Give parameters per sensor."
            )
        try:
            absolute, relative = (np.broadcast_to(w, observed.shape) for w in self._widths)
        except ValueError:
            return  # `check_fits` names the shapes
        if (bare := ~(absolute | relative | np.isnan(observed))).any():
            raise ValueError(
                f"The errors have no width of their own at observed{np.argwhere(bare)[0].tolist()}"
                ". Add a source there, such as the sensor's noise."
            )
        if (bare := (observed == 0) & ~absolute).any():
            raise ValueError(
                f"observed{np.argwhere(bare)[0].tolist()} is 0, where an error that is "
                "only a fraction of the value has no width. Add an absolute source."
            )

    def __repr__(self) -> str:
        interval = "shortest" if self.shortest else "equal-tailed"
        return f"CombinedErrors({len(self.sources)} sources, {interval})"


def _where_sources_act(sources: Sequence[Source]) -> list[Array]:
    """The sensors at which an absolute source has some width, and those where a relative has."""
    widths = [np.array(False), np.array(False)]
    for source in sources:
        acts = source.varies or evaluate(source.marginal().standard_form()[2])[0] != 0
        widths[source.basis != "absolute"] = widths[source.basis != "absolute"] | acts
    return widths
