"""Which runs to make next."""

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.simulators.emulator.gaussian_process import GaussianProcess, Kernel
from pymc_falsify.simulators.emulator.scaling import InputScaling
from pymc_falsify.simulators.emulator.surrogate import Surrogate
from pymc_falsify.weights import first_appearances

#: The first runs are spread as for a kernel of this length, in units of the inputs' ranges.
FIRST_LOG_LENGTH = 0.3
#: A run teaches nothing where it would crash, so such a place is tried only as a last resort.
LEAST_PROMISE = 1e-6


def first_runs(scaling: InputScaling, done: Array, candidates: Array, n: int) -> Array:
    """Up to `n` of the candidates, which with the runs `done` cover the others best."""
    candidates = candidates[is_new(candidates, done)]
    kernel = Kernel.initial(scaling.warp_prior[0], FIRST_LOG_LENGTH)
    # A run far outside the range stands in for none.
    known = np.vstack([scaling(done), np.full(len(kernel.warps), 10.0)])
    process = GaussianProcess(kernel, known, known[:, :0], np.zeros(len(known)))
    factor = process.factor(scaling(candidates), 3 * n)
    everywhere = [np.arange(len(candidates))]
    return candidates[_greedy(factor, np.zeros(len(factor)), np.ones(len(factor)), everywhere, n)]


def best_runs(surrogate: Surrogate, samples: list[Array], n: int, n_border: int = 0) -> Array:
    """Up to `n` new rows, taken from the samples in turn, that most reduce the error over each.

    `n_border` of them go instead where it is least sure whether the simulator has a solution.
    """
    candidates = np.vstack(samples)
    firsts, places = first_appearances(candidates)
    groups = np.split(places, np.cumsum([len(sample) for sample in samples])[:-1])
    candidates = candidates[firsts]
    allowed = is_new(candidates, surrogate.runs.inputs)
    diverging = surrogate.chance_of_diverging(candidates)
    crashing = surrogate.chance_of_crashing(candidates)
    doubt = allowed * np.maximum(diverging * (1 - diverging), crashing * (1 - crashing))
    border = _along_border(surrogate.scaling(candidates), doubt, min(n_border, n))
    allowed[border] = False
    joint = surrogate.joint(candidates)
    promise = allowed * np.maximum(np.square((1 - diverging) * (1 - crashing)), LEAST_PROMISE)
    return candidates[border + _greedy(joint.factor, joint.rough, promise, groups, n - len(border))]


def is_new(rows: Array, done: Array) -> Array:
    """Whether each row is neither among those `done`, nor a repeat of an earlier one."""
    firsts = first_appearances(np.vstack([done, rows]) + 0.0)[0]
    return np.isin(np.arange(len(rows)) + len(done), firsts)


def _greedy(factor: Array, rough: Array, promise: Array, groups: list[Array], n: int) -> list[int]:
    """Each pick removes the most variance from a group, given the picks before it (Cohn, 1996)."""
    chosen: list[int] = []
    factor, promise = factor.copy(), promise.copy()
    while len(chosen) < n and promise.any():
        group = groups[len(chosen) % len(groups)]
        own = np.square(factor).sum(axis=1)
        variances = own * (1 + 1e-9) + rough**2 + 1e-300
        removed = ((factor @ (factor[group].T @ factor[group])) * factor).sum(axis=1) + rough**4
        gains = (np.maximum(removed, 0) / variances + 1e-200) * promise
        chosen.append(
            pick := int(group[gains[group].argmax()] if gains[group].any() else gains.argmax())
        )
        promise[pick] = 0
        shrinkage = (1 - np.sqrt(max(1 - own[pick] / variances[pick], 0))) / (own[pick] + 1e-300)
        factor -= np.outer(factor @ factor[pick], shrinkage * factor[pick])
    return chosen


def _along_border(inputs: Array, doubt: Array, n: int) -> list[int]:
    chosen: list[int] = []
    room = np.ones(len(inputs))
    while len(chosen) < n and (doubt * room).any():
        chosen.append(int((doubt * room).argmax()))
        room = np.minimum(room, np.linalg.norm(inputs - inputs[chosen[-1]], axis=1))
    return chosen
