"""The sampler as a kernel for `pm.sample_smc`. Only this file knows PyMC's kernel interface."""

from dataclasses import asdict, fields
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.smc.kernels import SMC_KERNEL
from pytensor.graph.traversal import applys_between

from pymc_falsify import results
from pymc_falsify._compat import smc_chain_generators
from pymc_falsify.graph.calls import one_call, prolong_call
from pymc_falsify.graph.contracts import Array, ForwardOp
from pymc_falsify.graph.draws import evaluate_draws, transformed_draws
from pymc_falsify.graph.target import Target
from pymc_falsify.inference import driver, options
from pymc_falsify.inference.pipeline import History
from pymc_falsify.inference.report import mark_posterior


class SMC(SMC_KERNEL):
    """The kernel for `pm.sample_smc(kernel=pf.SMC)`: the same sampler as `sample`.

    It runs once, in the calling process, and PyMC's chains only hand over their shares of the
    draws. So `ModelFalsified` and `NotConverged` arrive as themselves, and an `External` uses its
    executor and repeats no run.

    `pm.sample_smc` passes on `particles`, `thresholds`, `unsolved` and `max_simulations`.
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
        model = pm.modelcontext(model)
        # PyMC tells a chain nothing of itself but its generator.
        self._states = [rng.bit_generator.state for rng in smc_chain_generators()]
        target, history, chains = Target(model), History(), len(self._states)
        settings = options.make_settings(target, draws, chains, particles, thresholds)
        evaluator = options.make_evaluator(target, random_seed, max_simulations, unsolved)
        with one_call(target.identity):
            outcome = driver.drive(evaluator, settings, history)
            points, self._stats, self._record = driver.conclude(
                settings, evaluator, history, outcome
            )
            mark_posterior(target, points, evaluator.accuracy)
            values = target.space.named(points)
            _prepare_deterministics(model, values)
        # PyMC reads the draws as its own transformed values, side by side.
        self.draws, self.variables = draws, model.value_vars
        arrays = transformed_draws(model, values)
        self.var_info = {
            value.name: (array.shape[1:], array[0].size)
            for value, array in zip(self.variables, arrays, strict=True)
        }
        columns = [array.reshape(chains, settings.draws, -1) for array in arrays]
        self._chains = np.concatenate(columns, axis=2, dtype=float)

    def initialize(self, start: dict[str, Array] | None, rng: np.random.Generator) -> None:
        if start is not None:
            raise ValueError(
                "pf.SMC starts from the prior, or its evidence would be wrong. Leave out `start`."
            )
        self._chain, self.beta = self._states.index(rng.bit_generator.state), 0.0

    def update_beta_and_weights(self) -> None:
        self.beta = 1.0

    def step(self) -> dict[str, float]:
        self.mutate()
        return self.sample_stats()

    def mutate(self) -> None:
        self.tempered_posterior = self._chains[self._chain]

    def sample_stats(self) -> dict[str, float]:
        return asdict(self._stats[self._chain])

    def sample_settings(self) -> dict[str, Any]:
        return self._record.as_attrs()


def _prepare_deterministics(model: pm.Model, values: dict[str, Array]) -> None:
    """Make the costly runs behind the `Deterministic`s, which PyMC will ask for draw by draw."""
    nodes = applys_between(model.basic_RVs, model.deterministics)
    if costly := [node for node in nodes if isinstance(node.op, ForwardOp) and node.op.costly]:
        inputs = evaluate_draws([node.inputs[1] for node in costly], values, model)
        for node, parameters in zip(costly, inputs, strict=True):
            node.op.expect(parameters)
        prolong_call()
