"""Events inside a kernel: finding their times, and making the state jump."""

import math
from functools import partial

from pymc_falsify.graph.contracts import Status
from pymc_falsify.simulators.ode.block import EPSILON, Block
from pymc_falsify.simulators.ode.breakpoints import bisect
from pymc_falsify.simulators.ode.codegen import Variable
from pymc_falsify.simulators.ode.derivatives import tangents
from pymc_falsify.simulators.ode.expression import (
    Expr,
    Value,
    any_of,
    as_expr,
    copy,
    equal,
    larger,
    polynomial,
    select,
    sign,
    smaller,
    total,
)
from pymc_falsify.simulators.ode.steppers import Step, Vector
from pymc_falsify.simulators.ode.system import TracedEvent

#: A bounce this much slower than the fastest one is the last. Its height is near rounding.
RESTING_SPEED = 1e-6
#: A body at rest that sinks at this share of that speed is held by contacts that conflict.
SINKING_SPEED = 1e-3
#: Crossings that follow each other within this share of the solve are piling up without end.
SHORTEST_PAUSE = 1e-11


def _set_where(where: Expr, variable: Variable, value: Value) -> None:
    variable.set(select(where, value, variable.get()))


def _difference(a: Expr, b: Expr) -> Expr:
    """Exactly zero where they cancel, so that a body at rest does not tremble."""
    return select(abs(a - b) < 8 * EPSILON * abs(a), 0, a - b)


class Schedule:
    """An event at given times, which may differ from lane to lane and need not be sorted."""

    def __init__(self, block: Block, event: TracedEvent) -> None:
        self.block, self.event = block, event
        self.times = event.trigger(*block.p)
        block.stop(any_of([~equal(time, time) for time in self.times]), Status.DIVERGED)
        self.next, self.index, self.delay = (block.code.variable(0) for _ in range(3))
        self._choose(as_expr(1), block.start - 8 * EPSILON * abs(block.start), as_expr(-1))

    def _choose(self, where: Expr, last: Expr, last_index: Expr) -> None:
        """The earliest time after the last, with ties in the order given."""
        best = [as_expr(math.inf), as_expr(0), as_expr(0)]
        delays = self.block.sensitivity(self.times) or [as_expr(0)] * len(self.times)
        for index, (time, delay) in enumerate(zip(self.times, delays, strict=True)):
            pending = (last < time) | (equal(last, time) & (last_index < index))
            better = pending & (time < best[0])
            best = [
                select(better, *pair)
                for pair in zip((time, as_expr(index), delay), best, strict=True)
            ]
        for variable, value in zip((self.next, self.index, self.delay), best, strict=True):
            _set_where(where, variable, value)

    def is_due(self, elapsed: Expr, tick: Expr) -> Expr:
        return self.block.running() & (self.next.get() - self.block.t <= elapsed + tick)

    def fire(self, elapsed: Expr, tick: Expr) -> None:
        block = self.block
        with block.code.loop(lambda: block.code.any(self.is_due(elapsed, tick))):
            due = self.is_due(elapsed, tick)
            block.jump(elapsed, due, partial(block.call, self.event.then), self.delay.get())
            self._choose(due, self.next.get(), self.index.get())


class Crossing:
    """An event where a function, the gap, crosses zero."""

    def __init__(self, block: Block, event: TracedEvent) -> None:
        self.block, self.event, code = block, event, block.code
        gap, rate = self.gap(as_expr(0), block.y, block.slope)
        leaving = as_expr(-event.direction) if event.direction else sign(rate)
        #: The gap's sign, or 0 while that is unknown.
        self.side = code.variable(select(equal(gap, 0), leaving, sign(gap)))
        #: What rounding left of the gap at the last crossing. It counts as zero.
        self.offset = code.variable(0)
        self.fastest, self.resting = code.variable(0), code.variable(0)
        self.last_crossed = code.variable(-math.inf)
        self.can_rest = not self._contact(as_expr(0), block.y, block.slope)[2].equals(0)

    def gap(self, elapsed: Expr, y: Vector, slope: Vector) -> tuple[Expr, Expr]:
        (gap,), (rate,) = self.block.along(self.event.trigger, elapsed, y, slope)
        return gap, rate

    def _blur(self, elapsed: Expr, y: Vector, rate: Value, tick: Expr) -> Expr:
        """A gap this small is zero but for the rounding of the time and the state."""
        state = [copy(value) for value in y]
        gap = self.block.call(self.event.trigger, elapsed, state)
        rounding = total(abs(tangents(gap, {each: each})[0]) for each in state)
        return tick * abs(rate) + 8 * EPSILON * rounding

    def _contact(self, elapsed: Expr, y: Vector, slope: Vector) -> tuple[Expr, Vector, Expr]:
        """The gap's acceleration, the push of ever smaller bounces, and its effect on the gap."""
        block, time, state = self.block, copy(elapsed), [copy(value) for value in y]
        _, rate = self.gap(time, state, block.free_rhs(time, state))
        _, after = block.along(self.event.then, elapsed, y, slope)
        kick = [new - old for new, old in zip(after, slope, strict=True)]
        (acceleration,) = tangents([rate], {time: 1, **dict(zip(state, slope, strict=True))})
        return acceleration, kick, tangents([rate], dict(zip(state, kick, strict=True)))[0]

    def supported(self, elapsed: Expr, y: Vector, slope: Vector) -> Vector:
        """The slope with the contact force, which is the limit of endless bouncing."""
        acceleration, kick, effect = self._contact(elapsed, y, slope)
        pressed = self.resting.get() & (self.side.get() * acceleration < 0) & ~equal(effect, 0)
        force = select(pressed, acceleration / effect, 0)
        return [_difference(free, force * push) for free, push in zip(slope, kick, strict=True)]

    def find(self, step: Step, elapsed: Expr, h: Expr, tick: Expr, where: Expr) -> Vector:
        """How far into the step the gap closes (inf if it does not), and whether at its end.

        The cubic through the gap's values and rates also shows a dip within the step.
        """
        block, side, offset = self.block, self.side.get(), self.offset.get()
        ends = (elapsed, block.y, block.slope), (elapsed + h, step.state, step.slope)
        (first, v0), (last, v1) = (
            (side * (gap - offset), side * rate) for gap, rate in (self.gap(*end) for end in ends)
        )
        early, late = (
            self._blur(elapsed, block.y, v0, tick),
            self._blur(elapsed, step.state, v1, tick),
        )
        jumped, closing = first < -early, (first <= early) & (v0 < 0)
        first = larger(first, 0)
        a, b = 3 * (last - first) - h * (2 * v0 + v1), h * (v0 + v1) - 2 * (last - first)
        cubic = partial(polynomial, [first, h * v0, a, b])
        root = (a * a - 3 * b * h * v0) ** 0.5
        lowest = select(a > 0, -h * v0 / (a + root), (root - a) / (3 * b))
        dips = (lowest > 0) & (lowest < 1) & (cubic(lowest) < -larger(early, late))
        where = where & ~self.resting.get()
        arrives = where & (v1 < 0) & (abs(last) <= late) & ~dips
        inside = where & (jumped | dips | (last < -late))
        bracket = [as_expr(0), select(dips, lowest, 1)]
        share, _ = bisect(block.code, lambda x: cubic(x) < 0, bracket, as_expr(EPSILON), inside)
        return [select(inside, select(jumped | closing, 0, share * h), math.inf), arrives]

    def follow(self, elapsed: Expr, h: Expr, moved: Expr) -> None:
        """After a step, learn an unknown side, and release a body that is pulled off its rest."""
        block, side = self.block, self.side.get()
        gap, rate = self.gap(elapsed, block.y, block.slope)
        _set_where(moved & equal(side, 0), self.side, sign(gap))
        if self.can_rest:
            resting = moved & self.resting.get()
            acceleration = self._contact(elapsed, block.y, block.free_rhs(elapsed, block.y))[0]
            speed = self.fastest.get() + h * abs(acceleration)
            block.stop(resting & (side * rate < -SINKING_SPEED * speed), Status.UNFINISHED)
            released = resting & (side * acceleration > 0)
            _set_where(released & (side * (gap - self.offset.get()) < 0), self.offset, gap)
            _set_where(released, self.resting, 0)

    def fire(self, elapsed: Expr, tick: Expr, crossed: Expr) -> None:
        block = self.block
        block.fetch()
        gap, rate = self.gap(elapsed, block.y, block.slope)
        delay = as_expr(0)
        for shift in block.sensitivity([gap]):
            # A gap that jumped across zero, with the input, did so at a fixed time.
            closed = abs(gap - self.offset.get()) <= 4 * self._blur(elapsed, block.y, rate, tick)
            delay = select(closed & (abs(rate) > 0), -shift / rate, 0)
        wanted = crossed & (self.side.get() * self.event.direction <= 0)
        block.jump(elapsed, wanted, partial(block.call, self.event.then), delay)

    def settle(self, elapsed: Expr, tick: Expr, crossed: Expr, before: tuple[Expr, Expr]) -> None:
        """Find the side anew after all jumps. A jump across zero is not itself a crossing."""
        block, side = self.block, self.side.get()
        block.fetch()
        gap, rate = self.gap(elapsed, block.y, block.slope)
        blur = self._blur(elapsed, block.y, before[1], tick)
        near = abs(gap) <= abs(self.offset.get()) + 4 * blur
        touching = crossed & near
        away = (crossed | ~equal(gap, before[0])) & ~near
        _set_where(crossed, self.fastest, larger(self.fastest.get(), abs(before[1])))
        _set_where(touching | away, self.offset, select(away, 0, gap))
        rests = as_expr(0)
        if self.can_rest:
            rests = touching & (side * self.event.direction <= 0)
            acceleration = self._contact(elapsed, block.y, block.free_rhs(elapsed, block.y))[0]
            unresolved = rate * rate <= 100 * blur * abs(acceleration)
            rests = rests & (unresolved | (abs(rate) <= RESTING_SPEED * self.fastest.get()))
            rests = rests & (~equal(rate, before[1]) | equal(rate, 0))
            struck = away | (side * (rate - before[1]) > 0) | (side * (rate - before[1]) < 0)
            self.resting.set(rests | (self.resting.get() & ~struck))
            block.jump(elapsed, rests | struck, partial(self._stopped, rests))
        now = block.t + elapsed
        hasty = now - self.last_crossed.get() < SHORTEST_PAUSE * block.span
        block.stop(crossed & hasty & ~rests, Status.UNFINISHED)
        _set_where(crossed, self.last_crossed, now)
        onward = select(rests | (side * rate > 0), side, -side)
        self.side.set(select(touching, onward, select(away, sign(gap), side)))

    def _stopped(self, where: Expr, elapsed: Expr, y: Vector) -> Vector:
        slope = self.block.free_rhs(elapsed, y)
        _, kick, effect = self._contact(elapsed, y, slope)
        impulse = select(where & ~equal(effect, 0), self.gap(elapsed, y, slope)[1] / effect, 0)
        return [_difference(value, impulse * push) for value, push in zip(y, kick, strict=True)]


class Triggers:
    """All events of a block. A step with a crossing in it is taken again, up to the crossing."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.events = [
            Schedule(block, event) if event.direction is None else Crossing(block, event)
            for event in block.system.events
        ]
        self.schedules = [each for each in self.events if isinstance(each, Schedule)]
        self.crossings = [each for each in self.events if isinstance(each, Crossing)]
        block.supports = [each.supported for each in self.crossings if each.can_rest]
        self.aim = block.code.variable(math.inf)
        self._crossed = dict.fromkeys(self.crossings, as_expr(0))
        if self.schedules:
            self._fire(as_expr(0), self._tick(as_expr(0)))

    def _tick(self, length: Expr) -> Expr:
        """Times that are closer than this are the same but for rounding."""
        return 8 * EPSILON * (abs(self.block.t) + length) + self.block.slack()

    def resting(self) -> Expr:
        return any_of([each.resting.get() for each in self.crossings])

    def shorten(self, elapsed: Expr, h: Expr) -> Expr:
        for schedule in self.schedules:
            h = smaller(h, schedule.next.get() - self.block.t - elapsed)
        return smaller(h, self.aim.get()) if self.crossings else h

    def review(self, step: Step, elapsed: Expr, h: Expr, length: Expr, accurate: Expr) -> Expr:
        """Where an `accurate` step may be taken."""
        if not self.crossings:
            return accurate
        tick, earliest = self._tick(length), as_expr(math.inf)
        found = {each: each.find(step, elapsed, h, tick, accurate) for each in self.crossings}
        for time, _ in found.values():
            earliest = smaller(earliest, time)
        clear = accurate & equal(earliest, math.inf)
        self._crossed = {
            each: (time <= tick) | (clear & end) for each, (time, end) in found.items()
        }
        self.aim.set(select(earliest > tick, earliest, math.inf))
        return clear

    def finish(self, elapsed: Expr, h: Expr, length: Expr, moved: Expr) -> None:
        """Fire what is due, now that the lanes stand at `elapsed`."""
        if not self.events:
            return
        block, tick = self.block, self._tick(length)
        block.fetch()
        for crossing in self.crossings:
            crossing.follow(elapsed, h, moved)
        due = [*self._crossed.values(), *(each.is_due(elapsed, tick) for each in self.schedules)]
        with block.code.when(block.code.any(any_of(due))):
            self._fire(elapsed, tick)

    def _fire(self, elapsed: Expr, tick: Expr) -> None:
        block = self.block
        block.fetch()
        before = {each: each.gap(elapsed, block.y, block.slope) for each in self.crossings}
        for event in self.events:
            if isinstance(event, Schedule):
                event.fire(elapsed, tick)
            else:
                event.fire(elapsed, tick, self._crossed[event])
        for crossing, gap in before.items():
            crossing.settle(elapsed, tick, self._crossed[crossing], gap)
