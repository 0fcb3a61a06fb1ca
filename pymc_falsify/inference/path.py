"""The evidence at looser thresholds, measured on the way back from the final one.

The annealing's own estimates can be far too low: a mode that matters in the end may be nearly
empty of particles on the way. So each threshold gets an importance stage of its own, which starts
from the annealing's particles there *and* from the draws of the next stricter threshold.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Particles
from pymc_falsify.graph.target import Target
from pymc_falsify.inference.census import find_modes
from pymc_falsify.inference.importance import Importance
from pymc_falsify.inference.lab import Lab
from pymc_falsify.inference.scouts import Scouts


@dataclass
class EvidencePath:
    """`settings` are values of φ or tolerance, strictest first."""

    settings: Array
    thresholds: Array
    stricter: Particles
    log_evidences: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    importance: Importance | None = None
    #: A threshold between this and the best fit seen may or may not have survivors.
    doubtful_from: float = np.inf

    @classmethod
    def start(
        cls, target: Target, settings: list[float], found: Particles, doubtful_from: float
    ) -> Self:
        thresholds = target.terms[0].rule.thresholds(np.array(settings), target.observed[0])
        order = np.argsort(thresholds)
        return cls(np.array(settings)[order], thresholds[order], found, doubtful_from=doubtful_from)

    @property
    def is_complete(self) -> bool:
        return len(self.log_evidences) == len(self.settings)

    def step(self, lab: Lab, trail: list[Particles], size: int, scouts: Scouts | None) -> None:
        if self.importance is None:
            level = lab.target.level_at(self.thresholds[len(self.log_evidences), None])
            seeds = self.stricter[level.contains(self.stricter)][: size // 4]
            if not lab.target.is_weighted or not len(seeds):
                # The earliest particles to meet the threshold are the most evenly spread.
                met = [part[level.contains(part)] for part in trail]
                seeds = Particles.join([seeds, Particles.join(met)[:size]])
            if not len(seeds):
                unknown = level.cuts[0] > self.doubtful_from
                self._record(*((np.nan, np.nan) if unknown else (-np.inf, 0.0)))
                return
            # What a stricter threshold keeps of the prior, this one keeps too.
            known = np.exp([] if lab.target.is_weighted else self.log_evidences)
            share = float(np.nanmax([0.05, *known]))
            modes = find_modes(scouts, seeds.points, lab)[0] if scouts else []
            self.importance = Importance(level, seeds, size / 2, size, share, modes=modes)
        self.importance.step(lab)
        if self.importance.outcome == "done":
            self.stricter = self.importance.resampled(size, lab.rng)
            answer, most = self.importance.answer, np.inf if lab.target.is_weighted else 0.0
            self._record(min(answer.log_evidence, most), answer.se)
        elif self.importance.outcome == "failed":
            self._record(np.nan, np.nan)

    def _record(self, log_evidence: float, se: float) -> None:
        self.log_evidences.append(log_evidence)
        self.errors.append(se)
        self.importance = None


def looser_settings(target: Target, thresholds: object) -> list[float]:
    """The user's `thresholds`, checked, without the falsifier's own."""
    if thresholds is None:
        return []
    automatic = isinstance(thresholds, str)
    if automatic and thresholds != "auto":
        raise ValueError(f'thresholds must be numbers or "auto", not {thresholds!r}.')
    if len(target.terms) != 1:
        if automatic:
            return []
        raise ValueError(
            f"thresholds needs a model with exactly one falsifier, and this has "
            f"{len(target.terms)}. Run each setting separately."
        )
    rule, observed = target.terms[0].rule, target.observed[0]
    settings = rule.ladder() if automatic else np.unique(np.asarray(thresholds, dtype=float))
    for setting in settings:
        rule.at(setting)  # refuses a value that is out of range
    settings = settings[~np.isclose(settings, rule.setting, rtol=1e-12, atol=0)]
    if not len(settings):
        return []
    looser = rule.thresholds(settings, observed) >= target.goals[0]
    if not automatic and not np.all(looser):
        raise ValueError(
            f"thresholds {settings[~looser].tolist()} are stricter than the falsifier's own "
            f"{rule.setting_name} of {rule.setting:g}. Give the falsifier the strictest value."
        )
    return settings[looser].tolist()
