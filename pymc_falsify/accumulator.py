"""The evidence from a fixed set of equally likely models, gathered a block at a time."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pymc_falsify import results
from pymc_falsify.graph.contracts import Array, Rule
from pymc_falsify.weights import log_sum, standard_error


@dataclass
class WeightSums:
    """With a `rule`, it also counts the survivors at each of that rule's round settings."""

    rule: Rule | None = None
    settings: Array = field(default_factory=lambda: np.zeros(0))
    thresholds: Array = field(default_factory=lambda: np.zeros(0))
    counts: Array | None = None
    n_drawn: int = 0
    n_survivors: int = 0
    log_total: float = -np.inf
    log_squares: float = -np.inf
    log_largest: float = -np.inf

    @classmethod
    def for_rule(cls, rule: Rule, observed: Array) -> Self:
        settings = rule.ladder()
        thresholds = rule.thresholds(settings, observed)
        order = np.argsort(thresholds)
        return cls(rule, settings[order], thresholds[order])

    @property
    def effective(self) -> float:
        return float(np.exp(2 * self.log_total - self.log_squares)) if self.n_survivors else 0.0

    def add(self, log_weights: Array, discrepancies: Array | None = None) -> None:
        """Give `discrepancies` only for an indicator, whose evidence is a count."""
        self.n_drawn += len(log_weights)
        self.n_survivors += int(np.isfinite(log_weights).sum())
        self.log_total = float(np.logaddexp(self.log_total, log_sum(log_weights)))
        self.log_squares = float(np.logaddexp(self.log_squares, log_sum(2 * log_weights)))
        self.log_largest = max(self.log_largest, log_weights.max())
        if discrepancies is not None:
            counts = np.array([(discrepancies <= limit).sum() for limit in self.thresholds])
            self.counts = counts if self.counts is None else self.counts + counts

    def conclude(self, record: results.Record, n_accepted: int) -> results.ChainStats:
        """The estimate. Also writes the verdict, the bound and the path into `record`."""
        n = self.n_drawn
        stats = results.ChainStats(-np.inf, 0.0, n)
        if self.n_survivors:
            stats = results.ChainStats(
                float(self.log_total - np.log(n)),
                standard_error(self.effective, n),
                n,
                effective_size=float(n_accepted),
                distinct_draws=n_accepted,
                largest_weight=float(np.exp(self.log_largest - self.log_total)),
            )
        else:
            # The largest surviving share under which seeing no survivor has a 5% chance.
            share = -np.expm1(np.log(0.05) / n)
            record.verdict, record.log_upper_bound = "no survivor", float(np.log(share))
            record.message = (
                f"None of {n:,} models survives, so less than {share:.2g} of the prior does, "
                f"with 95% confidence. {record.message}"
            )
        if self.rule is not None and self.counts is not None:
            logs = [np.log(count / n) if count else -np.inf for count in self.counts]
            errors = [standard_error(count, n) if count else 0.0 for count in self.counts]
            record.path = results.path_table(self.rule, list(self.settings), logs, errors)
        elif self.rule is not None:
            estimate = [stats.log_marginal_likelihood], [stats.log_marginal_likelihood_se]
            record.path = results.path_table(self.rule, [self.rule.setting], *estimate)
        return stats
