"""A sum of independent errors that has no closed form, as an error law."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Self

import numpy as np
import pytensor.tensor as pt

from pymc_falsify.errors import convolution
from pymc_falsify.errors.laws import ErrorLaw, Graph, NormalScores
from pymc_falsify.errors.tabulated import Table
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.memo import Memo, digest
from pymc_falsify.graph.ops import Computed

#: Parts whose size varies. Each doubles the cost of looking up an error.
MAX_VARYING_PARTS = 3


@dataclass(frozen=True)
class Sum:
    """Independent errors whose laws are the same for every model, each with its sign."""

    terms: tuple[tuple[ErrorLaw, int], ...] = ()

    @property
    def inputs(self) -> list[Graph]:
        return [value for law, _ in self.terms for value in law.inputs]

    def bind(self, inputs: Sequence[Graph]) -> Self:
        rest = iter(inputs)
        terms = ((law.bind([next(rest) for _ in law.inputs]), sign) for law, sign in self.terms)
        return type(self)(tuple(terms))

    def detached(self) -> Self:
        """A copy without graphs, so that an Op holds no part of the model."""
        return self.bind([value.type() for value in self.inputs])

    def quantiles(self, values: Sequence[Array], ndim: int) -> Array:
        """Along a last axis, at these values of the inputs."""
        terms = self.bind([pt.constant(value) for value in values]).terms
        each = (_scaled(_quantiles(law, ndim), sign) for law, sign in terms)
        return reduce(_add, each, np.zeros_like(convolution.SCORES))


def _add(first: Array, second: Array) -> Array:
    return np.vectorize(convolution.add, signature="(n),(n)->(n)")(first, second)


def _scaled(quantiles: Array, factor: Array | int) -> Array:
    return np.vectorize(convolution.scaled, signature="(n),()->(n)")(quantiles, factor)


def _quantiles(law: ErrorLaw, ndim: int) -> Array:
    standard, *affine = law.standard_form()
    scores = convolution.COARSE_SCORES
    outer = np.reshape(-scores[scores <= 0], (-1,) + (1,) * ndim)
    ends = standard.interval(pt.erfc(outer / np.sqrt(2)))
    lower, upper, shift, scale = evaluate(*ends, *affine)
    coarse = np.maximum.accumulate(np.concatenate([lower, upper[-2::-1]]))
    fine = np.apply_along_axis(partial(convolution.refined, scores), -1, np.moveaxis(coarse, 0, -1))
    return shift[..., None] + _scaled(fine, scale)


class TabulatedSum(NormalScores):
    """shift + `fixed` + Σ factor × part, for the pairs (part, factor) in `varying`.

    `like` has the shape of the measurements. `tables` must serve only sums of these same laws.
    """

    slack = 1e-3

    def __init__(
        self,
        fixed: Sum,
        varying: Sequence[tuple[Sum, Graph]],
        shift: Graph | None,
        like: Graph,
        shortest: bool,
        tables: Memo,
    ) -> None:
        if len(varying) > MAX_VARYING_PARTS:
            raise ValueError(
                f"These errors add up {len(varying)} parts that vary with the values, and unless "
                f"all are Gaussian the limit is {MAX_VARYING_PARTS}. Merge some of the functions."
            )
        parts = [fixed, *(part for part, _ in varying)]
        self._parts = [part.detached() for part in parts]
        self._shortest, self._tables = shortest, tables
        graphs = [like, np.float64(0) if shift is None else shift, *(f for _, f in varying)]
        self.inputs = (
            *(pt.atleast_Nd(graph, n=like.ndim) for graph in graphs),
            *(value for part in parts for value in part.inputs),
        )

    def _look_up(self, method: Callable[..., Array], argument: Graph) -> Graph:
        parts, shortest, tables = self._parts, self._shortest, self._tables
        ndim = self.inputs[0].ndim

        def look_up(argument: Array, like: Array, shift: Array, *rest: Array) -> list[Array]:
            factors, values = rest[: len(parts) - 1], rest[len(parts) - 1 :]

            def build() -> Table:
                left = iter(values)
                quantiles = [p.quantiles([next(left) for _ in p.inputs], ndim) for p in parts]
                return Table(quantiles, shortest)

            result = method(tables.get(digest(ndim, *values), build), argument, shift, factors)
            return [np.broadcast_to(result, np.broadcast_shapes(result.shape, like.shape))]

        return Computed(look_up, [(argument + self.inputs[0]).type.shape])(argument, *self.inputs)

    def shape(self) -> tuple[int | None, ...]:
        return self.inputs[0].type.shape

    def centre(self) -> Graph:
        return self._look_up(Table.error, pt.constant(0.0, dtype="float64"))

    def standardised(self, error: Graph) -> Graph:
        return self._look_up(Table.score, error)

    def log_density(self, error: Graph) -> Graph:
        return self._look_up(Table.log_density, error)

    def shortfall(self, error: Graph) -> Graph:
        return self._look_up(Table.shortfall, error)

    def interval(self, level: Graph) -> tuple[Graph, Graph]:
        reach = self.reach(level)
        return self._look_up(Table.error, -reach), self._look_up(Table.error, reach)
