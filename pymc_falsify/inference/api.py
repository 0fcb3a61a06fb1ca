"""`sample` and `sample_classes`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import numpy as np
import pymc as pm
import xarray as xr

from pymc_falsify import results
from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.target import Target
from pymc_falsify.inference import driver, options, report
from pymc_falsify.inference.checkpoint import Checkpoint, root_seed
from pymc_falsify.inference.emulation.loop import Loop, has_costly_simulator
from pymc_falsify.inference.emulation.progress import emulation_bar, notice_of_slowness
from pymc_falsify.inference.emulation.tuning import EMULATION
from pymc_falsify.inference.evaluator import Evaluator
from pymc_falsify.inference.pipeline import History, Outcome
from pymc_falsify.inference.progress import progress_bar
from pymc_falsify.threads import use_cores


def sample(
    draws: int = 1000,
    *,
    chains: int | None = None,
    cores: int | None = None,
    model: pm.Model | None = None,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool | str = True,
    max_simulations: int | None = None,
    particles: int | None = None,
    thresholds: Sequence[float] | Literal["auto"] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    unsolved: options.Unsolved = "stop",
    emulate: bool = False,
) -> xr.DataTree:
    """Draw the models that the data cannot reject, and measure the evidence.

    Works on any PyMC model with proper priors, with or without falsifiers.

    Parameters
    ----------
    draws : int
        Draws per chain. The run goes on until its effective size is about `draws * chains`.
    chains : int, default 4
        Independent parts of the final sample. All share one search.
    cores : int, optional
        Threads to use; by default all. The draws do not depend on it.
    model : pm.Model, optional
        By default the one in context.
    random_seed : int or Generator, optional
    progressbar : bool or str
        A text is shown as the bar's label.
    max_simulations : int, default 20 million
        The budget for the whole run.
    particles : int, optional
        The size of the searching population and, roughly, of each batch of simulations. By
        default 1,000, or 60 per dimension if that is more. Fewer suit a slow simulator, and more
        a fit with many local optima.
    thresholds : sequence of float or "auto", optional
        Looser values of the falsifier's φ or tolerance at which to measure the evidence too. See
        `evidence_path`. "auto" takes round ones.
    checkpoint : path, optional
        A file that keeps the work as it is done. Calling again resumes from it.
    unsolved : {"stop", "falsify"}
        What to do when simulations that crashed or ran out of steps could change the answer.
    emulate : bool
        Sample Gaussian processes in place of the model's `External`s, and make real runs only where
        they would change the answer: about a hundred. Runs that are stored already are used first.
        `max_simulations` (by default 1,000) and `n_simulations` then count this call's real runs,
        and the standard error includes the emulators'.

    Returns
    -------
    xarray.DataTree
        An ArviZ result. `evidence` reads its log evidence and standard error.

    Raises
    ------
    ModelFalsified
        If repeated searches find no model that survives.
    NotConverged
        If the budget ends first, or the answer could not be trusted.
    """
    if isinstance(draws, pm.Model):
        raise TypeError("The first argument is the number of draws. Write sample(model=model).")
    target = Target(pm.modelcontext(model))
    chains = 4 if chains is None else chains
    settings = options.make_settings(target, draws, chains, particles, thresholds)
    if emulate and max_simulations is None:
        max_simulations = EMULATION.default_budget
    evaluator = options.make_evaluator(target, None, max_simulations, unsolved)
    run = _run_emulated if emulate else _run
    with use_cores(cores), one_call(target.identity):
        if checkpoint is None:
            return run(evaluator, root_seed(random_seed), settings, History(), progressbar)
        described = asdict(settings) | ({"emulate": True} if emulate else {})
        with Checkpoint(checkpoint, target, described, random_seed) as file:
            if (result := file.result()) is None:
                evaluator.journal, evaluator.on_unsolved = file.recorded, file.retry_unfinished
                history = History(starts=file.starts, on_level=file.save_particles)
                try:
                    result = run(evaluator, file.seed, settings, history, progressbar)
                except results.ModelFalsified as outcome:
                    result = outcome.result
                file.save_result(result)
    if (record := results.read_record(result)).verdict == "falsified":
        raise results.ModelFalsified(record.message, result)
    return result


def _run(
    evaluator: Evaluator, seed: int, settings: options.Settings, history: History, shown: bool | str
) -> xr.DataTree:
    evaluator.rng = np.random.default_rng(seed)
    with progress_bar(evaluator, history, shown), notice_of_slowness(evaluator, settings.particles):
        outcome = driver.drive(evaluator, settings, history)
    return _result(settings, evaluator, history, outcome)


def _run_emulated(
    evaluator: Evaluator, seed: int, settings: options.Settings, history: History, shown: bool | str
) -> xr.DataTree:
    evaluator.rng = np.random.default_rng(seed)
    loop = Loop(evaluator, settings)
    with emulation_bar(loop, shown):
        return loop.run(partial(_result, settings))


def _result(
    settings: options.Settings, evaluator: Evaluator, history: History, outcome: Outcome
) -> xr.DataTree:
    points, stats, record = driver.conclude(settings, evaluator, history, outcome)
    groups = report.posterior_groups(evaluator.target, points, settings.chains, evaluator.accuracy)
    return results.build(record, stats, groups)


def sample_classes(models: Mapping[str, pm.Model], **sample_kwargs: Any) -> dict[str, xr.DataTree]:
    """Sample each model class, for `compare`. A falsified class is a result here, not an error.

    Takes `sample`'s keywords, which apply to each class. `thresholds` defaults to "auto", for
    `compare_path`. `checkpoint` is a folder, which gets a file per class. With `emulate`, a class
    that has no `External` is sampled as it is, outside the budget of real runs.

    Raises
    ------
    NotConverged
        If a class does, since the others' probabilities would mean nothing without it. The other
        classes are sampled first, and the exception's `.results` holds them all.
    """
    given = list(models.values()) if isinstance(models, Mapping) else []
    if not given or not all(isinstance(model, pm.Model) for model in given):
        raise ValueError("sample_classes takes a dict of at least one {name: pm.Model}.")
    keywords = {"thresholds": "auto", **sample_kwargs}
    seeds = np.random.default_rng(keywords.pop("random_seed", None)).integers(
        2**62, size=len(models)
    )
    seeded = sample_kwargs.get("random_seed") is not None
    shown, folder = keywords.pop("progressbar", True), keywords.pop("checkpoint", None)
    if folder is not None:
        Path(folder).mkdir(exist_ok=True)
    found, failures = {}, {}
    for (name, model), seed in zip(models.items(), seeds, strict=True):
        own = keywords
        if keywords.get("emulate") and not has_costly_simulator(model):
            own = keywords | {"emulate": False, "max_simulations": None}
        try:
            found[name] = sample(
                model=model,
                random_seed=int(seed) if seeded else None,
                progressbar=shown and str(name),
                checkpoint=folder and Path(folder, f"{quote(str(name), safe='')}.npz"),
                **own,
            )
        except results.ModelFalsified as outcome:
            found[name] = outcome.result
        except results.NotConverged as outcome:
            found[name] = failures[name] = outcome.result
    if failures:
        reasons = (
            f"Class {name!r}: {results.read_record(r).message}" for name, r in failures.items()
        )
        raise results.NotConverged(" ".join(reasons), next(iter(failures.values())), found)
    return found
