"""What every term shares: an error law, and the ways into `pm.Potential` and `pm.Simulator`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs

from pymc_falsify.errors.api import as_law
from pymc_falsify.errors.arrays import (
    is_reordering,
    labels_of,
    match_graphs,
    match_table,
    with_shape_of,
)
from pymc_falsify.errors.laws import Graph
from pymc_falsify.graph.batching import BatchFunction, evaluate
from pymc_falsify.graph.contracts import Array, mark_term
from pymc_falsify.graph.inputs import Shape, is_data, known_shape
from pymc_falsify.graph.memo import Memo, digest
from pymc_falsify.graph.named_axes import plain
from pymc_falsify.rules.residuals import Residuals


class Scorer(ABC):
    """The part of `contracts.Rule` that falsifiers and the exact likelihood have in common."""

    exact = False

    def __init__(self, errors: Any) -> None:
        self.errors = as_law(errors)
        self._functions = Memo()

    def __copy__(self) -> Self:
        rule = object.__new__(type(self))
        rule.__dict__.update(self.__dict__, _functions=Memo())
        return rule

    def cached[T](self, key: Hashable, values: Array, build: Callable[[], T]) -> T:
        """`build()`, kept for as long as `values` and the errors' `pm.Data` stay the same."""
        data = [v.get_value() for v in ancestors(self.inputs) if hasattr(v, "get_value")]
        return self._functions.get((key, digest(values, *data)), build)

    @property
    def inputs(self) -> tuple[Graph, ...]:
        return self.errors.inputs

    def bind(self, inputs: Sequence[Graph]) -> Self:
        """The same rule over other `inputs`."""
        rule = copy(self)
        rule.errors = self.errors.bind(inputs)
        return rule

    def logp(self, prediction: Any, observed: Any) -> Graph:
        """The log of the term, for `pm.Potential`.

        Parameters
        ----------
        prediction : tensor_like
            One model's prediction of each measurement.
        observed : array_like or pm.Data
            The measurements, with NaN for the missing ones.
        """
        return self.marked(*self.matched(prediction, observed))

    def __call__(self, epsilon: Any, observed: Any, simulated: Any) -> Graph:
        """The term as the `distance` of a `pm.Simulator`."""
        if all(_is_placeholder(value) for value in (epsilon, observed, simulated)):
            # PyMC tries a distance on these, and silently wraps one that raises in a Python Op.
            return (simulated - observed).sum()
        epsilon, observed = pt.as_tensor_variable(epsilon), pt.as_tensor_variable(observed)
        if not is_data(epsilon) or (evaluate(epsilon)[0] != 1).any():
            raise ValueError(
                f"{type(self).__name__} sets its own scale, so leave pm.Simulator's epsilon at 1."
            )
        if any("_unobserved" in (leaf.name or "") for leaf in graph_inputs([observed])):
            raise ValueError(
                "pm.Simulator splits data with missing values in two, and would apply the term "
                "to each part. Pass observed=pytensor.tensor.constant(data), NaN included."
            )
        if not is_data(*self.inputs):
            raise ValueError(
                "pm.Simulator cannot pass a free variable to its distance. Fix the errors, or "
                "use pf.Unfalsified with a deterministic prediction."
            )
        return self.logp(simulated, observed)

    def matched(self, prediction: Any, observed: Any) -> tuple[Graph, Graph]:
        """Both as graphs, checked against each other and against the errors."""
        self.check_labels(observed)
        prediction, observed = match_graphs(plain(prediction), plain(observed))
        if is_data(observed):
            self.check(evaluate(observed)[0])
        elif None not in (shape := known_shape(observed)):
            self.errors.check_fits(shape)  # type: ignore[arg-type]
        return prediction, observed

    def tabled(self, prediction: Any, observed: Any) -> tuple[Array, Array, Shape]:
        """Both as arrays, the first with one leading axis of models, and the models' own shape."""
        self.check_labels(observed)
        return match_table(prediction, observed)

    def check_labels(self, observed: Any) -> None:
        """Errors apply by position, so raise if their labels say that this is wrong."""
        if self.errors.labels and is_reordering(self.errors.labels, labels_of(observed)):
            raise ValueError(
                "errors and observed list their sensors in different orders. "
                "Reorder one, as in errors[observed.index]."
            )

    def check(self, observed: Any) -> None:
        """Raise if this term cannot score these measurements."""
        self.errors.check_fits(observed.shape)
        self.check_values(observed)

    def check_values(self, observed: Any) -> None:
        """The part of `check` that looks at more than the shape and the missing values."""
        self.errors.check_values(observed)

    def marked(self, prediction: Graph, observed: Graph) -> Graph:
        """The log term of matched graphs, labelled for the sampler."""
        prediction = with_shape_of(prediction, observed)
        value = self.log_term(prediction, observed)
        return mark_term(self, value, prediction, observed)  # type: ignore[arg-type]

    @abstractmethod
    def log_term(self, prediction: Graph, observed: Graph) -> Graph:
        """The log term of matched graphs."""

    def misfit(self, prediction: Graph, observed: Graph) -> Graph:
        """The vector of whitened, standardised residuals, for least squares."""
        return Residuals(self.errors, prediction, observed).standardised

    def normal_scores(self, table: Array, measured: Array) -> Array:
        """Each row's residuals, as values that the stated errors make independent and normal."""
        missing = np.isnan(measured)

        def build() -> BatchFunction:
            prediction, observed = (pt.tensor(dtype="float64", shape=missing.shape) for _ in "po")
            residuals = Residuals(self.errors, prediction, observed, missing)
            scores = self.errors.normal_scores(residuals.measured)
            return BatchFunction([prediction], [scores], [observed])

        return self.cached("normal scores", missing, build)(table, measured)[0]

    def draw(self, prediction: Graph) -> Graph:
        """A random set of measurements: the prediction minus an error."""
        return self.errors.measure(prediction)


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, Variable) and value.owner is None and not is_data(value)
