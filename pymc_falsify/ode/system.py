"""Traced equations, and what their form says about how to solve them."""

import math
from dataclasses import dataclass

from pymc_falsify.ode.algebra import degree
from pymc_falsify.ode.expression import Expr, Tape, leaf, walk

_JUMPS = ("lt", "le", "floor", "rint")


@dataclass(frozen=True)
class System:
    """Traced equations. `rhs` and `observe` take the time, states, parameters and inputs, flat."""

    y0: Tape
    rhs: Tape
    observe: Tape
    n_parameters: int
    n_inputs: int

    @property
    def n_states(self) -> int:
        return len(self.y0.outputs)

    @property
    def n_outputs(self) -> int:
        return len(self.observe.outputs)

    @property
    def switches(self) -> Tape:
        """The steps of `rhs` whose values change by jumps."""
        first = 1 + self.n_states + self.n_parameters + self.n_inputs
        steps = enumerate(self.rhs.steps, first)
        return Tape(self.rhs.steps, tuple(i for i, (op, *_) in steps if op in _JUMPS))

    @property
    def is_smooth(self) -> bool:
        """Whether `rhs` has neither kinks nor jumps along a solution."""
        return all(
            node.fixed or node.op not in ("abs", *_JUMPS) for node in walk(self._slopes()[0])
        )

    @property
    def is_polynomial(self) -> bool:
        """Whether `rhs` is a polynomial in the states, linear in the inputs, and free of time."""
        slopes, (t, *states), inputs = self._slopes()
        degrees = {t: math.inf, **dict.fromkeys(states, 0), **dict.fromkeys(inputs, 1)}
        return degree(slopes, degrees) <= 1

    def _slopes(self) -> tuple[list[Expr], list[Expr], list[Expr]]:
        """`rhs` of new leaves, then those of time and the states, then those of the inputs."""
        varying = [leaf() for _ in range(1 + self.n_states)]
        inputs = [leaf() for _ in range(self.n_inputs)]
        parameters = [leaf(fixed=True) for _ in range(self.n_parameters)]
        return self.rhs(*varying, *parameters, *inputs), varying, inputs
