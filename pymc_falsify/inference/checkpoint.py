"""A run on disk, which resumes by replay and so knows nothing of the sampler.

A resumed run starts again from the same seed. It asks for the same batches, and gets those that
the file holds without simulating. `docs/long-runs.md` describes the format.
"""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from importlib import metadata
from typing import Any, Self

import numpy as np
import xarray as xr
from pytensor.graph.traversal import toposort

from pymc_falsify import results
from pymc_falsify.database import Database, FileKind, ForeignFile
from pymc_falsify.graph.calls import one_call
from pymc_falsify.graph.contracts import Array, ForwardOp
from pymc_falsify.graph.draws import by_draw
from pymc_falsify.graph.memo import digest
from pymc_falsify.graph.structure import model_digest
from pymc_falsify.graph.target import Target
from pymc_falsify.inference import report, same_model
from pymc_falsify.inference.migration import Format1
from pymc_falsify.inference.named_arrays import NamedArrays

FORMAT_VERSION = 2
CHECKPOINT = FileKind("checkpoint", 0x50464350, FORMAT_VERSION, exclusive=True)
#: The journal grows by at most this for each second of simulating that it saves. A batch that is
#: quicker than that is simply evaluated again.
JOURNAL_BYTES_PER_SECOND = 2e6
#: Particles whose scores are stored, to be evaluated again when the file is opened.
N_PROBES = 16
#: The most particles that are kept, as starts for a later version's sampler.
MAX_PARTICLES = 4000

type Seed = int | np.random.Generator | None


def root_seed(seed: Seed) -> int:
    """The integer from which a run's random numbers all follow."""
    if isinstance(seed, int | np.integer):
        return int(seed)
    return int(np.random.default_rng(seed).integers(2**63))


class Checkpoint:
    """A context manager that locks the file, and refuses it if it is of another model or run.

    Attributes
    ----------
    seed : int
        The root seed, which is the file's once it has one.
    starts : array or None
        Points that another version's sampler had reached. They stay the same from then on.
    """

    def __init__(
        self, path: str | os.PathLike[str], target: Target, settings: Mapping[str, Any], seed: Seed
    ) -> None:
        self._target, self._database = target, Database(path, CHECKPOINT)
        self._arrays = NamedArrays(self._database)
        self.seed = root_seed(seed)
        self.starts: Array | None = None
        space = target.space
        shapes = zip(space.variables, space.shapes, strict=True)
        self._description = {
            "terms": target.identity,
            "variables": [f"{rv.name}{list(shape) or ''}" for rv, shape in shapes],
            "settings": json.loads(json.dumps(settings, default=lambda value: value.tolist())),
            "random_seed": self.seed if isinstance(seed, int | np.integer) else None,
            "versions": _versions(),
            "graph": model_digest(space.model),
        }
        self._result: xr.DataTree | None = None
        #: Calls of `save_particles`, in this run and before it.
        self._n_saves = self._n_stored_saves = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(one_call(self._target.identity))
            stack.callback(self._database.close)
            if (old := self._older_file()) is not None:
                self._migrate(old)
            if self._result is None:
                self._open(stack)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.close()

    def recorded(
        self, inputs: Sequence[Any], compute: Callable[[], Sequence[Array]]
    ) -> list[Array]:
        """What `compute` gave for these `inputs` before, or else what it gives now."""
        group = f"journal/{digest(*inputs)}"
        if stored := self._arrays.read(group):
            return list(stored.values())
        start = time.perf_counter()
        outputs = [np.asarray(output) for output in compute()]
        affordable = (time.perf_counter() - start) * JOURNAL_BYTES_PER_SECOND
        # Until there are particles to check it by, a graph's batch could not be trusted later. A
        # costly batch is always kept, since a run that failed in it might not fail again.
        if self._target.costly or (self._n_saves and sum(a.nbytes for a in outputs) <= affordable):
            self._arrays.write(group, {str(index): array for index, array in enumerate(outputs)})
        return outputs

    def retry_unfinished(self) -> None:
        """Call it on stopping for runs that failed, or a resumed run would replay the failures."""
        self._arrays.delete("journal/")

    def save_particles(self, points: Array) -> None:
        """Note where the posterior is so far. The points must have been simulated, and finished."""
        if not len(points):
            return
        self._n_saves += 1
        if self._n_saves <= self._n_stored_saves:
            return  # The replay has not yet caught up with the file.
        target, space = self._target, self._target.space
        kept, probed = (_thinned(points, size) for size in (MAX_PARTICLES, N_PROBES))
        probes = {"points": probed, **same_model.evaluated(target, probed, 1.0)}
        probes |= {f"values/{name}": values for name, values in space.named(probed).items()}
        particles = space.named(kept)
        with self._database.transaction():
            self._arrays.write("particles", particles)
            self._arrays.write("probes/latest" if self._n_saves > 1 else "probes/first", probes)
            self._arrays.write_json("n_saves", self._n_saves)
        report.mark_posterior(target, probed, 1.0)

    def result(self) -> xr.DataTree | None:
        """The finished run's result. `Deterministic`s are those of the model as it is now."""
        tree = self._result or self._arrays.read_tree("result")
        if self._result is None and tree is not None and "posterior" in tree.children:
            posterior, accuracy = tree["posterior"], results.read_record(tree).solver_accuracy
            draws, model = by_draw(posterior.to_dataset()), self._target.space.model
            groups = report.model_groups(model, draws, posterior.sizes["chain"], accuracy)
            for name, group in groups.items():
                if group.data_vars:
                    tree[name] = xr.DataTree(group)
        return tree

    def save_result(self, tree: xr.DataTree) -> None:
        """The journal has then served its purpose."""
        tree, space = tree.copy(), self._target.space
        if "posterior" in tree.children:
            free = tree["posterior"].to_dataset()[[rv.name for rv in space.variables]]
            tree["posterior"] = xr.DataTree(free)
        with self._database.transaction():
            self._arrays.write_tree("result", tree)
            self._arrays.delete("journal/")
        try:
            self._database.read("VACUUM")
        except OSError:
            return  # Shrinking the file needs room on the disk, and nothing depends on it.

    def _older_file(self) -> Format1 | None:
        """Takes the lock. Only a file that SQLite does not know is opened in any other way."""
        try:
            self._arrays.prepare()
        except ForeignFile:
            if (old := Format1.read(self._database, self._target)) is None:
                raise
            return old
        return None

    def _open(self, stack: ExitStack) -> None:
        self._arrays.prepare()
        stored = self._arrays.read_json("description")
        holds_work = any(map(self._arrays.holds, ("particles", "journal/", "starts", "result")))
        is_same_library = stored is not None and stored["versions"] == _versions()
        if holds_work:
            self._check_description(stored)
            for probes, points in self._probes():
                if not same_model.has_same_prior(self._target, points, probes["log_prior"]):
                    raise self._database.refusal(same_model.OTHER_PRIORS)
            if is_same_library and stored["graph"] != self._description["graph"]:
                raise self._database.refusal(
                    "it is of another model, whose graph has other priors or predicts differently: "
                    "an equation, a constant, a solver's setting or data were edited"
                )
        self._keep_runs(stack)
        for probes, points in self._probes():
            again = same_model.evaluated(self._target, points, 1.0)
            allowed = 0.0 if is_same_library else same_model.PASSING_SHIFT
            if not same_model.has_same_scores(self._target, probes, again, allowed):
                raise self._database.refusal(same_model.OTHER_PREDICTIONS)

        if holds_work or (stored is not None and self._description["random_seed"] is None):
            self.seed = stored["seed"]
        if not holds_work:
            self._arrays.write_json("description", self._description | {"seed": self.seed})
        elif not is_same_library and not self._arrays.holds("result"):
            self._change_version(stored)
        self._n_stored_saves = self._arrays.read_json("n_saves") or 0
        if starts := self._arrays.read("starts"):
            self.starts = self._target.space.points_of(starts)

    def _check_description(self, stored: Mapping[str, Any]) -> None:
        current, refusal = self._description, self._database.refusal
        if difference := results.identity_difference(stored["terms"], self._target.identity):
            raise refusal(f"it is of another model, and {difference}")
        if stored["variables"] != current["variables"]:
            raise refusal(f"it is of another model, with variables {stored['variables']}")
        if len({stored["random_seed"], current["random_seed"]} - {None}) > 1:
            raise refusal(f"it was started with random_seed={stored['random_seed']}")
        for name, value in dict(current["settings"]).items():  # type: ignore[arg-type]
            # Another version may have other defaults, and its particles serve as starts anyway.
            may_differ = name == "particles" and _is_other_sampler(stored)
            if stored["settings"].get(name, value) != value and not may_differ:
                raise refusal(f"it was started with {name}={stored['settings'][name]}, not {value}")

    def _probes(self) -> list[tuple[dict[str, Array], Array]]:
        """Each stored group of probes, and its points in the present coordinates."""
        space, found = self._target.space, []
        for group in ("probes/first", "probes/latest"):
            if probes := self._arrays.read(group):
                named = {rv.name: probes[f"values/{rv.name}"] for rv in space.variables}
                found.append((probes, same_model.points_now(space, probes["points"], named)))
        return found

    def _keep_runs(self, stack: ExitStack) -> None:
        """Give each costly simulator its table of runs, which it checks."""
        derived = toposort(self._target.space.model.deterministics)
        ops = [node.op for node in (*self._target.costly, *derived)]
        costly = {op.simulator: op for op in ops if isinstance(op, ForwardOp) and op.costly}
        for index, op in enumerate(costly.values()):
            stack.enter_context(op.keep_runs_in(self._database, index))

    def _change_version(self, stored: Mapping[str, Any]) -> None:
        """Other libraries may round differently, and another sampler asks for other batches."""
        with self._database.transaction():
            self._arrays.delete("journal/")
            self._arrays.delete("probes/")
            self._arrays.write_json("n_saves", 0)
            if _is_other_sampler(stored) and (particles := self._arrays.read("particles")):
                self._arrays.write("starts", particles)
            seeds = {name: stored[name] for name in ("seed", "random_seed")}
            self._arrays.write_json("description", self._description | seeds)

    def _migrate(self, old: Format1) -> None:
        """A finished file is only read. Any other is replaced, once its successor is complete."""
        self._check_description(old.description)
        if old.is_finished:
            old.check()
            self._result = old.result()
            return
        path, home = self._database.path, self._database
        assert path is not None
        scratch = path.with_name(f"{path.name}.migrating")
        self._database = Database(scratch, CHECKPOINT)
        arrays = NamedArrays(self._database)
        arrays.prepare()  # Its lock keeps a second process from migrating too.
        try:
            with ExitStack() as stack:
                stack.callback(self._database.close)
                self._keep_runs(stack)
                old.check()
                seed = old.description["random_seed"]
                seeds = {"seed": self.seed if seed is None else seed, "random_seed": seed}
                arrays.write_json("description", self._description | seeds)
                arrays.write("starts", old.starts(MAX_PARTICLES))
            scratch.replace(path)
        finally:
            self._database = home
            scratch.unlink(missing_ok=True)


def _thinned(points: Array, size: int) -> Array:
    return points[:: -(-len(points) // size)]


def _is_other_sampler(stored: Mapping[str, Any]) -> bool:
    return bool(stored["versions"].get("pymc-falsify") != _versions()["pymc-falsify"])


@cache
def _versions() -> dict[str, str]:
    """Of the libraries that decide a model's graph and its last digits."""
    names = "pymc-falsify", "pymc", "pytensor", "numpy", "scipy"
    return {name: metadata.version(name) for name in names}
