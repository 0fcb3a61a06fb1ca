"""One step of each method, as expressions. The loops around them are in `control`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pymc_falsify.simulators.ode.derivatives import tangents
from pymc_falsify.simulators.ode.expression import Expr, total

type Vector = list[Expr]
type Rhs = Callable[[Expr, Vector], Vector]
type Rows = tuple[tuple[float, ...], ...]


class Step(NamedTuple):
    state: Vector
    slope: Vector  # at the new state, so that the next step starts with it
    error: Vector
    #: The changes of state and of slope between two stages at one time, which reveal stiffness.
    probe: tuple[Vector, Vector] | None = None
    #: An estimate of lower order, by which `error` is extrapolated to the method's own order.
    rough_error: Vector | None = None


def _combine(start: Sequence[Expr | float], weights: Sequence, vectors: list[Vector]) -> Vector:
    return [
        total((weight * vector[i] for weight, vector in zip(weights, vectors, strict=True)), first)
        for i, first in enumerate(start)
    ]


def _advance(start: Sequence[Expr | float], h: Expr, row: Sequence, slopes: list[Vector]) -> Vector:
    """`start + h * row @ slopes`. Slopes whose weights are of one size share a multiplication.

    The newest slope comes last and alone, as the next stage waits for it.
    """
    groups: dict[float, Vector] = {}
    for weight, slope in zip(row[:-1], slopes[:-1], strict=True):
        sums = groups.pop(abs(weight), [0] * len(start))
        groups[abs(weight)] = _combine(sums, [math.copysign(1, weight)], [slope])
    return _combine(
        start, [h * size for size in (*groups, row[-1])], [*groups.values(), slopes[-1]]
    )


@dataclass(frozen=True)
class RungeKutta:
    """An explicit pair whose last two stages are at time 1, the last being the new state."""

    order: int
    #: Each stage's time, and its weights on the slopes before it.
    times: tuple[float, ...]
    rows: Rows
    #: Weights of the error estimate, which shrinks as the step to the power `order`.
    error: tuple[float, ...]
    #: If given, `error` and these are of orders 5 and 3, and combine to the power `order`.
    rough_error: tuple[float, ...] | None = None

    def step(self, rhs: Rhs, t: Expr, y: Vector, slope: Vector, h: Expr) -> Step:
        stages, slopes = [y], [slope]
        for time, row in zip(self.times, self.rows, strict=True):
            stages.append(_advance(y, h, row, slopes))
            slopes.append(rhs(t + time * h, stages[-1]))
        error = _advance([0] * len(y), h, self.error, slopes)
        moved = [a - b for a, b in zip(*stages[-2:], strict=True)]
        turned = [a - b for a, b in zip(*slopes[-2:], strict=True)]
        rough = None
        if self.rough_error is not None:
            rough = _advance([0] * len(y), h, self.rough_error, slopes)
        return Step(stages[-1], slopes[-1], error, (moved, turned), rough)


@dataclass(frozen=True)
class Rosenbrock:
    """A stiffly accurate linearly implicit method, whose last increment is its error estimate.

    The form is that of Hairer and Wanner, Solving Ordinary Differential Equations II, IV.7.
    """

    order: int
    gamma: float
    #: For each stage after the first: its time, and its weights on earlier increments.
    times: tuple[float, ...]
    rows: Rows
    couplings: Rows
    #: Each stage's weight on the derivative in time.
    drifts: tuple[float, ...]

    def step(self, rhs: Rhs, t: Expr, y: Vector, slope: Vector, h: Expr) -> Step:
        graph = rhs(t, y)
        drift = tangents(graph, {t: 1})
        rate = 1 / h
        columns = [tangents(graph, {state: -1}) for state in y]
        matrix = [list(row) for row in zip(*columns, strict=True)]
        for i, row in enumerate(matrix):
            row[i] = row[i] + rate * (1 / self.gamma)
        solve = _factorize(matrix)
        increments = [solve(_combine(slope, [h * self.drifts[0]], [drift]))]
        for time, weights, coupling, on_drift in zip(
            self.times, self.rows, self.couplings, self.drifts[1:], strict=True
        ):
            stage = _combine(y, weights, increments)
            factors = [h * on_drift, *(rate * weight for weight in coupling)]
            load = _combine(rhs(t + time * h, stage), factors, [drift, *increments])
            increments.append(solve(load))
        state = _combine(stage, [1], increments[-1:])
        return Step(state, rhs(t + h, state), increments[-1])


def _factorize(matrix: list[Vector]) -> Callable[[Vector], Vector]:
    """Sparse Gaussian elimination in place, taking first the diagonal entry that fills in least.

    Lanes cannot pivot by size. A poor pivot spoils the error estimate, and the shorter step that
    follows strengthens the diagonal.
    """
    remaining = set(range(len(matrix)))
    rows = [{j for j in remaining - {i} if not matrix[i][j].equals(0)} for i in remaining]
    columns = [{i for i in remaining if j in rows[i]} for j in remaining]
    eliminations = []

    def fill(i: int) -> tuple[int, int]:
        return len(rows[i] & remaining) * len(columns[i] & remaining), i

    while remaining:
        k = min(remaining, key=fill)
        remaining.remove(k)
        below, right = sorted(columns[k] & remaining), sorted(rows[k] & remaining)
        eliminations.append((k, below, right))
        matrix[k][k] = 1 / matrix[k][k]
        for i in below:
            matrix[i][k] = matrix[i][k] * matrix[k][k]
            for j in right:
                matrix[i][j] = matrix[i][j] - matrix[i][k] * matrix[k][j]
                rows[i].add(j)
                columns[j].add(i)

    def solve(load: Vector) -> Vector:
        x = list(load)
        for k, below, _ in eliminations:
            for i in below:
                x[i] = x[i] - matrix[i][k] * x[k]
        for k, _, right in reversed(eliminations):
            for j in right:
                x[k] = x[k] - matrix[k][j] * x[j]
            x[k] = x[k] * matrix[k][k]
        return x

    return solve


type Stepper = RungeKutta | Rosenbrock

#: The classical method. Its estimate compares two slopes at one time, so it is blind to kinks and
#: to forcing that is not a cubic in time.
CLASSICAL4 = RungeKutta(
    order=4,
    times=(1 / 2, 1 / 2, 1, 1),
    rows=((1 / 2,), (0, 1 / 2), (0, 0, 1), (1 / 6, 1 / 3, 1 / 3, 1 / 6)),
    error=(0, 0, 0, 1 / 6, -1 / 6),
)

#: Kutta's 3/8 rule. At a kink no method keeps its order, and its mild weights then err least.
KUTTA4 = RungeKutta(
    order=4,
    times=(1 / 3, 2 / 3, 1, 1),
    rows=((1 / 3,), (-1 / 3, 1), (1, -1, 1), (1 / 8, 3 / 8, 3 / 8, 1 / 8)),
    error=(1 / 24, -1 / 8, 1 / 8, 1 / 8, -1 / 6),
)

# fmt: off
#: Tsitouras (2011), Runge-Kutta pairs of order 5(4) satisfying only the first column simplifying
#: assumption.
TSITOURAS5 = RungeKutta(
    order=5,
    times=(0.161, 0.327, 0.9, 0.9800255409045097, 1, 1),
    rows=(
        (0.161,),
        (-0.008480655492356989, 0.335480655492357),
        (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
        (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
        (5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401,
         -0.028269050394068383),
        (0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081,
         2.324710524099774),
    ),
    error=(0.001780011052225777, 0.0008164344596567469, -0.007880878010261995,
           0.1447110071732629, -0.5823571654525552, 0.45808210592918697, -1 / 66),
)

#: Dormand and Prince's pair of order 8(5, 3), from Hairer and Wanner's DOP853.
DORMAND_PRINCE8 = RungeKutta(
    order=8,
    times=(0.05260015195876773, 0.0789002279381516, 0.1183503419072274, 0.2816496580927726,
           0.3333333333333333, 0.25, 0.3076923076923077, 0.6512820512820513, 0.6,
           0.8571428571428571, 1, 1),
    rows=(
        (0.05260015195876773,),
        (0.0197250569845379, 0.0591751709536137),
        (0.02958758547680685, 0, 0.08876275643042054),
        (0.2413651341592667, 0, -0.8845494793282861, 0.924834003261792),
        (0.037037037037037035, 0, 0, 0.17082860872947386, 0.12546768756682242),
        (0.037109375, 0, 0, 0.17025221101954405, 0.06021653898045596, -0.017578125),
        (0.03709200011850479, 0, 0, 0.17038392571223998, 0.10726203044637328,
         -0.015319437748624402, 0.008273789163814023),
        (0.6241109587160757, 0, 0, -3.3608926294469414, -0.868219346841726, 27.59209969944671,
         20.154067550477894, -43.48988418106996),
        (0.47766253643826434, 0, 0, -2.4881146199716677, -0.590290826836843, 21.230051448181193,
         15.279233632882423, -33.28821096898486, -0.020331201708508627),
        (-0.9371424300859873, 0, 0, 5.186372428844064, 1.0914373489967295, -8.149787010746927,
         -18.52006565999696, 22.739487099350505, 2.4936055526796523, -3.0467644718982196),
        (2.273310147516538, 0, 0, -10.53449546673725, -2.0008720582248625, -17.9589318631188,
         27.94888452941996, -2.8589982771350235, -8.87285693353063, 12.360567175794303,
         0.6433927460157636),
        (0.054293734116568765, 0, 0, 0, 0, 4.450312892752409, 1.8915178993145003,
         -5.801203960010585, 0.3111643669578199, -0.1521609496625161, 0.20136540080403034,
         0.04471061572777259),
    ),
    error=(0.01312004499419488, 0, 0, 0, 0, -1.2251564463762044, -0.4957589496572502,
           1.6643771824549864, -0.35032884874997366, 0.3341791187130175, 0.08192320648511571,
           -0.022355307863886294, 0),
    rough_error=(-0.18980075407240762, 0, 0, 0, 0, 4.450312892752409, 1.8915178993145003,
                 -5.801203960010585, -0.4226823213237919, -0.1521609496625161,
                 0.20136540080403034, 0.02265179219836082, 0),
)

#: Hairer and Wanner's RODAS, of order 4(3) and L-stable.
RODAS4 = Rosenbrock(
    order=4,
    gamma=0.25,
    times=(0.386, 0.21, 0.63, 1, 1),
    rows=(
        (1.544,),
        (0.9466785280815826, 0.2557011698983284),
        (3.314825187068521, 2.896124015972201, 0.9986419139977817),
        (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895),
        (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895, 1),
    ),
    couplings=(
        (-5.6688,),
        (-2.430093356833875, -0.2063599157091915),
        (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
        (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616),
        (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136,
         -6.058818238834054),
    ),
    drifts=(0.25, -0.1043, 0.1035, -0.0362, 0, 0),
)
# fmt: on
