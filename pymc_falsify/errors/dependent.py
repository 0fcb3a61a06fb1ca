"""Errors whose law is a function of the prediction."""

from collections.abc import Callable

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_falsify.errors.distributions import is_constant
from pymc_falsify.errors.laws import ErrorLaw, Errors, Graph, Measured, Whitened
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.inputs import Shape

#: The function is tried on a prediction with each of these numbers of axes.
NDIMS = (1, 2, 0, 3)


class PredictionDependent(Errors):
    """A function's law, traced at once so that later changes to its variables cannot reach it.

    The `inputs` are the `pm.Data` and model variables that the function uses.
    """

    def __init__(self, function: Callable[[Graph], Errors]) -> None:
        traced: dict[Graph, Errors] = {}
        self._failures: dict[int, str] = {}
        for ndim in NDIMS:
            prediction = pt.tensor(dtype="float64", shape=(None,) * ndim)
            try:
                traced[prediction] = function(prediction)
            except Exception as reason:
                self._failures[ndim] = f"{type(reason).__name__}: {reason}"
        if not traced:
            raise self._failure(1)
        used = (v for g, law in traced.items() for p in law.inputs for v in _outside(p, g))
        self.inputs = tuple(dict.fromkeys(used))
        self._slots = [value.type() for value in self.inputs]
        slots = dict(zip(self.inputs, self._slots, strict=True))
        self._templates = {g.ndim: (g, _replaced(law, slots)) for g, law in traced.items()}
        first = next(iter(traced.values()))
        self.correlated, self.smallest_level = first.correlated, first.smallest_level
        self.labels, self.partly_labelled = first.labels, first.partly_labelled
        self.needs_observed = first.needs_observed

    def _failure(self, ndim: int) -> TypeError:
        reason = self._failures.get(ndim, f"it may have at most {max(NDIMS)} axes")
        return TypeError(
            f"The function in errors failed on a symbolic prediction ({reason}). It must return a "
            "law, as in lambda g: pm.Normal.dist(0, 0.1 * abs(g)). Use pm.math in it, and NumPy "
            "arrays rather than pandas objects."
        )

    def at(self, prediction: Graph) -> Errors:
        """The errors of one prediction."""
        if prediction.ndim not in self._templates:
            raise self._failure(prediction.ndim)
        placeholder, template = self._templates[prediction.ndim]
        slots = dict(zip(self._slots, self.inputs, strict=True))
        return _replaced(template, {placeholder: prediction, **slots})

    def _traced(self, ndim: int | None = None) -> Errors:
        ndim = next(iter(self._templates)) if ndim is None else ndim
        return self.at(pt.tensor(dtype="float64", shape=(None,) * ndim))

    def shape(self) -> tuple[int | None, ...]:
        return self._traced().shape()

    def check_fits(self, shape: Shape) -> None:
        self._traced(len(shape)).check_fits(shape)

    def check_values(self, observed: Array) -> None:
        if observed.ndim in self._templates:
            self._templates[observed.ndim][1].check_values(observed)

    def require_cdf(self) -> None:
        self._traced().require_cdf()

    def require_density(self) -> None:
        self._traced().require_density()

    def given(self, prediction: Graph, observed: Graph) -> ErrorLaw:
        return self.at(prediction).given(prediction, observed)

    def whiten(self, measured: Measured) -> Whitened:
        return self.at(measured.prediction).whiten(measured)

    def log_likelihood(self, measured: Measured) -> Graph:
        return self.at(measured.prediction).log_likelihood(measured)

    def normal_scores(self, measured: Measured) -> Graph:
        return self.at(measured.prediction).normal_scores(measured)

    def measure(self, prediction: Graph) -> Graph:
        return self.at(prediction).measure(prediction)

    def bounds(self, probability: float, **values: Array | None) -> tuple[Array, Array]:  # type: ignore[override]
        if all(value is None for value in values.values()):
            raise ValueError("These errors depend on the prediction: pass prediction=.")
        return super().bounds(probability, **values)


def _outside(variable: Variable, prediction: Graph) -> list[Graph]:
    """The named variables and `pm.Data` that a graph uses, besides the prediction."""
    named = [v for v in ancestors([variable]) if v.name is not None]
    reached = ancestors([variable], blockers=named)
    leaves = (v for v in reached if v.name is not None or v.owner is None)
    return [v for v in leaves if v is not prediction and not is_constant(v)]


def _replaced(law: Errors, replacements: dict[Graph, Graph]) -> Errors:
    inputs = list(law.inputs)
    return law.bind(graph_replace(inputs, replacements, strict=False) if inputs else [])
