"""Points on a thin, curved sheet beyond where it has been sampled.

A shear is fitted to the sample, and its polynomial soon strays from the sheet outside that. No draw
then lands there, so the sample never grows. These points are fitted across the sheet only, as in a
profile likelihood. They show the next shear the way, whether or not they survive.
"""

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.optimize.levenberg_marquardt import in_blocks
from pymc_falsify.inference.proposals.mixture import Mixture
from pymc_falsify.inference.proposals.shear import Shear
from pymc_falsify.inference.proposals.transforms import Chain
from pymc_falsify.inference.tuning import TUNING


@np.errstate(all="ignore")
def profile_fits(evaluator: Evaluator, mixture: Mixture, particles: Particles) -> Array:
    """Such points further out than the `particles`, and nearly as good as the worst of them."""
    space, chart, sample = evaluator.target.space, mixture.charts[0], particles.points
    if not len(sample) or not any(isinstance(link, Shear) for link in chart.transform.links):
        return sample[:0]
    folded, cells = mixture.symmetry.fold(sample)
    centre, flat = chart.components.means[-1], chart.transform.forward(folded)[0]
    stretch = evaluator.rng.uniform(*TUNING.profile_stretch, (len(sample), 1))
    ends = (folded + TUNING.bound_reaches[0] * (end - folded) for end in space.bounds)
    points = np.clip(chart.transform.backward(centre + stretch * (flat - centre)), *ends)
    across = _across(chart.transform, folded, points)
    found, offsets = [], np.insert(TUNING.profile_probe * across, 0, 0, axis=1)
    for _ in range(TUNING.profile_iterations):
        probes = (points[:, None] + offsets).reshape(-1, space.dimension)
        probes = mixture.symmetry.place(probes, cells.repeat(offsets.shape[1], axis=0))
        inside = np.isfinite(space.log_prior(probes)).reshape(offsets.shape[:2]).all(axis=1)
        if not inside.any():
            break
        blocks = in_blocks(
            evaluator.target.cost, probes.reshape(offsets.shape)[inside], offsets.shape[1]
        )
        steps = np.concatenate([_gauss_newton_steps(evaluator, block) for block in blocks])
        points, offsets, cells = points[inside], offsets[inside], cells[inside]
        points = points + (steps * offsets[:, 1:]).sum(axis=1)
        settled = np.abs(steps).max(axis=(1, 2)) * TUNING.profile_probe < TUNING.settled_profile
        found.append(mixture.symmetry.place(points[settled], cells[settled]))
        points, offsets, cells = points[~settled], offsets[~settled], cells[~settled]
    fitted = evaluator.run(np.vstack([sample[:0], *found]))
    shortfall = evaluator.target.shortfall
    worst, best = shortfall(particles).max(), shortfall(evaluator.closest)[0]
    return fitted.points[shortfall(fitted) <= worst + TUNING.profile_slack * (worst - best)]


def _gauss_newton_steps(evaluator: Evaluator, probes: Array) -> Array:
    """From each row's first point, in multiples of the offsets of its other points."""
    fits = evaluator.fits(probes)
    features, slopes = (part[:, 1:] - part[:, :1] for part in fits[1:])
    curvature, gradient = (
        np.nan_to_num(features @ each.mT, posinf=0, neginf=0)
        for each in (slopes, fits.slopes[:, :1])
    )
    return -np.linalg.pinv(curvature) @ gradient


def _across(transform: Chain, sample: Array, points: Array) -> Array:
    """For each point and each shear, the step that crosses one standard deviation of the sheet."""
    steps = []
    for index, link in enumerate(transform.links):
        if isinstance(link, Shear):
            head = Chain(transform.links[: index + 1])
            flat = head.forward(points)[0]
            # The central 40% of a normal law is about one standard deviation wide.
            low, high = np.quantile(head.forward(sample)[0][:, link.column], [0.3, 0.7])
            flat[:, link.column] += high - low
            steps.append(head.backward(flat) - points)
    return np.stack(steps, axis=1)
