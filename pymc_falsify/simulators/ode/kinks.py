"""Aim steps at a kink, which sensitivities can cross only in a very short one."""

import math

from pymc_falsify.simulators.ode.block import Block
from pymc_falsify.simulators.ode.expression import Expr, as_expr, equal, select, smaller

#: Aimed steps, after which ordinary trial and error takes over until the kink is crossed.
MAX_AIMS = 6
#: An aimed step stops short by this share of its distance, or less as Newton's method closes in.
CAUTION = 0.1


class Kinks:
    """Once a kink has spoilt a step, Newton's method leads up to it in about three.

    This only proposes steps. Each must pass the same error test as any other.
    """

    def __init__(self, block: Block) -> None:
        self.block = block
        explicit = not block.ramp_time
        self.matter = block.problem.sensitivities and explicit and bool(block.system.kinks.outputs)
        self.aims = block.code.variable(0)

    def shorten(self, elapsed: Expr, h: Expr, proposal: Expr) -> Expr:
        if not self.matter:
            return h
        block, aims, step = self.block, self.aims.get(), self.block.code.variable(h)
        aiming = (aims > 0) & (aims <= MAX_AIMS)
        with block.code.when(block.code.any(aiming)):
            distance = as_expr(math.inf)
            gaps, rates = block.along(block.system.kinks, elapsed, block.y, block.slope)
            for gap, rate in zip(gaps, rates, strict=True):
                own = -gap / rate
                distance = select((own >= 0) & (own < distance), own, distance)
            # A step across errs in proportion to its length.
            across = 4 * block.rtol * proposal
            short = distance * (1 - CAUTION * smaller(distance / proposal, 1))
            aimed = select(2 * distance < across, across, short)
            step.set(select(aiming, smaller(h, aimed), h))
        return step.get()

    def review(self, crossed: Expr, accepted: Expr, rejected: Expr) -> Expr:
        """Where this step has found a kink, so that the next is aimed and need not be shorter."""
        if not self.matter:
            return as_expr(0)
        aims = self.aims.get()
        found = crossed & rejected & equal(aims, 0)
        self.aims.set(select(accepted & crossed, 0, aims + (found | (accepted & (aims > 0)))))
        return found
