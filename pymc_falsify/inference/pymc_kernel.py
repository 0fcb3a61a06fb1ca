"""The sampler as a kernel for `pm.sample_smc`. Only this file knows PyMC's kernel interface."""

from dataclasses import asdict, fields, replace
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.smc.kernels import SMC_KERNEL

from pymc_falsify import results
from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.draws import transformed_draws
from pymc_falsify.graph.target import Target
from pymc_falsify.inference import driver, options
from pymc_falsify.inference.pipeline import History, measure_again
from pymc_falsify.inference.report import check_residuals, mark_posterior


class SMC(SMC_KERNEL):
    """The kernel for `pm.sample_smc(kernel=pf.SMC)`: the same sampler as `sample`.

    The search runs once, in the calling process, before PyMC starts its chains. So
    `ModelFalsified` and `NotConverged` arrive as themselves, and no chain is left alone in a local
    optimum. Each chain then makes its own independent importance sample, as its one stage.

    `pm.sample_smc` passes on `particles`, `thresholds`, `unsolved` and `max_simulations`, which
    here limits the search and each chain separately.
    """

    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {
        field.name: (float, []) for field in fields(results.ChainStats)
    }

    def __init__(
        self,
        draws: int = 2000,
        start: None = None,
        model: pm.Model | None = None,
        random_seed: int | None = None,
        compile_kwargs: dict[str, Any] | None = None,
        *,
        particles: int | None = None,
        thresholds: Any = None,
        max_simulations: int | None = None,
        unsolved: options.Unsolved = "stop",
    ) -> None:
        # The base class would compile the model one particle at a time, which nothing here uses.
        self.draws, self.model = draws, pm.modelcontext(model)
        self.variables = self.model.value_vars
        self._options = max_simulations, unsolved
        options.require_count("draws", draws, 1, options.MAX_DRAWS)
        target, history = Target(self.model), History()
        settings = options.make_settings(target, 1, 1, particles, thresholds)
        evaluator = options.make_evaluator(target, random_seed, *self._options)
        with one_call(target.identity):
            self._outcome = driver.drive(evaluator, settings, history)
            assert self._outcome.estimate is not None
            typical = self._outcome.estimate.resampled(settings.particles, evaluator.rng)
            mark_posterior(target, typical.points, evaluator.accuracy)
            self._record = driver.record(evaluator, history, "survives", self._outcome)
            check_residuals(self._record, target, typical.points, evaluator.accuracy)
        self._record.n_shared_simulations = evaluator.n_simulations
        self._settings = replace(settings, draws=draws)
        self._target: Target | None = target

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_target": None}

    def initialize(self, start: dict[str, Array] | None, rng: np.random.Generator) -> None:
        if start is not None:
            raise ValueError(
                "pf.SMC starts from the prior, or its evidence would be wrong. Leave out `start`."
            )
        self.rng, self.beta = rng, 0.0

    def update_beta_and_weights(self) -> None:
        self.beta = 1.0

    def step(self) -> dict[str, float]:
        self.mutate()
        return self.sample_stats()

    def mutate(self) -> None:
        target = self._target = self._target or Target(self.model)
        evaluator = options.make_evaluator(target, self.rng.integers(2**63), *self._options)
        evaluator.accuracy = self._record.solver_accuracy
        with one_call(target.identity), driver.running(evaluator, History("reweighting")):
            estimate = measure_again(evaluator, self._outcome, self._settings)
        draws, (self._stats,) = estimate.chains(1, self.draws, evaluator.n_simulations, self.rng)
        self._store(target.space.named(draws.points))

    def sample_stats(self) -> dict[str, float]:
        return asdict(self._stats)

    def sample_settings(self) -> dict[str, Any]:
        return self._record.as_attrs()

    def _store(self, values: dict[str, Array]) -> None:
        """Leave the draws as PyMC reads them: its own transformed values, side by side."""
        arrays = transformed_draws(self.model, values)
        self.var_info = {
            value.name: (array.shape[1:], array[0].size)
            for value, array in zip(self.variables, arrays, strict=True)
        }
        self.tempered_posterior = np.hstack(
            [a.reshape(self.draws, -1) for a in arrays], dtype=float
        )
