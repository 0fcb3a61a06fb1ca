"""The engine's state on disk: a NumPy `.npz` of arrays and one JSON text, with no pickle."""

import json
import os
import zipfile
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pymc_falsify import results
from pymc_falsify.graph.contracts import Array
from pymc_falsify.graph.particles import Level, Particles
from pymc_falsify.graph.target import Target
from pymc_falsify.inference.census import Census
from pymc_falsify.inference.engine import Settings, State
from pymc_falsify.inference.importance import Importance, Round
from pymc_falsify.inference.lab import Tally
from pymc_falsify.inference.mixture import Anchor, Mixture
from pymc_falsify.inference.moves import Mover, Proposer
from pymc_falsify.inference.path import EvidencePath
from pymc_falsify.inference.schedule import Stage
from pymc_falsify.inference.scouts import Scouts
from pymc_falsify.inference.search import Search
from pymc_falsify.inference.shear import Shear
from pymc_falsify.inference.warp import Warp

FORMAT_VERSION = 1
_N_PROBES = 8
_STORED = (
    *(Anchor, Proposer, Importance, Level, Mixture, Mover, Particles, EvidencePath, Round),
    *(Census, Scouts, Search, Settings, Shear, Stage, State, Tally, Warp),
)
_CLASSES = {stored.__name__: stored for stored in _STORED}


class Checkpoint:
    """One run's file. It recognises its model by how that model treats a few stored particles."""

    def __init__(self, location: str | os.PathLike[str], target: Target, seed: int | None) -> None:
        self._path, self._target, self._seed = Path(location), target, seed
        self._probes: Particles | None = None
        if not self._path.parent.is_dir() or not os.access(self._path.parent, os.W_OK):
            raise ValueError(
                f"The checkpoint's folder {str(self._path.parent)!r} does not exist or cannot be "
                "written to. Create it, or choose another path."
            )

    def save(self, state: State) -> None:
        if self._probes is None or not len(self._probes):
            self._probes = self._choose_probes(state)
        arrays: dict[str, bytearray] = {}
        content = {
            "format_version": FORMAT_VERSION,
            "model": self._description(),
            "simulators": self._simulators(),
            "seed": self._seed,
            "kept_shapes": self._target.kept_shapes,
            "probes": _encode(self._probes, arrays),
            "state": _encode(state, arrays),
            "scouted": _encode(self._scouted_runs(state), arrays),
        }
        # One array per type: a state has thousands of small ones.
        packed: dict[str, Any] = {
            dtype: np.frombuffer(data, dtype) for dtype, data in arrays.items()
        }
        scratch = self._path.with_name(f"{self._path.name}.partial")
        with scratch.open("wb") as file:
            np.savez(file, content=np.frombuffer(json.dumps(content).encode(), np.uint8), **packed)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(self._path)

    def load(self, settings: Settings) -> State | None:
        """The stored state, or None if there is no file yet."""
        if not self._path.exists():
            return None
        try:
            with np.load(self._path, allow_pickle=False) as file:
                content = json.loads(file["content"].tobytes())
                version = content["format_version"]
                arrays = {name: file[name] for name in file.files}
        except (ValueError, KeyError, TypeError, EOFError, OSError, zipfile.BadZipFile):
            raise self._refusal("it is not a checkpoint, or it is damaged") from None
        if version > FORMAT_VERSION:
            raise self._refusal("a newer pymc-falsify wrote it")
        stored, current = content["model"], self._description()
        if difference := results.identity_difference(stored["terms"], current["terms"]):
            raise self._refusal(f"it is of another model, and {difference}")
        if stored["variables"] != current["variables"]:
            raise self._refusal(f"it is of another model, with variables {stored['variables']}")
        if None not in (content["seed"], self._seed) and content["seed"] != self._seed:
            raise self._refusal(f"it was started with random_seed={content['seed']}")
        state, scouted = _decode([content["state"], content.get("scouted")], arrays)
        if state.settings != settings:
            raise self._refusal(f"it was started with {state.settings}, not {settings}")
        self._target.kept_shapes = [tuple(shape) for shape in content["kept_shapes"]]
        self._probes = _decode(content["probes"], arrays)
        self._check_probes(content["simulators"] == self._simulators())
        if self._target.costly:
            # Scouts come back to where they stand, and to some particles.
            held = Particles.join(list(_all_particles([state, scouted])))
            if held := held[np.isfinite(held.log_weight)].distinct():
                self._target.remember(held, state.tally.accuracy)
        return state

    def _scouted_runs(self, state: State) -> Particles | None:
        """Of a costly simulator, which still remembers them."""
        if not self._target.costly or (scouts := state.search.scouts) is None:
            return None
        log_prior = self._target.space.log_prior(scouts.points)
        return self._target(scouts.points, log_prior, state.tally.accuracy, seed=0)

    def _choose_probes(self, state: State) -> Particles:
        seen = state.search.population or state.search.visits[0]
        probes = seen[np.isfinite(seen.log_weight)][:_N_PROBES]
        if len(probes) and not self._target.costly:
            probes = self._target(probes.points, probes.log_prior, 1.0, seed=0)
        return probes

    def _check_probes(self, same_simulators: bool) -> None:
        probes, target = self._probes, self._target
        if probes is None or not len(probes):
            return
        if not np.allclose(target.space.log_prior(probes.points), probes.log_prior, 1e-6, 1e-6):
            raise self._refusal("it is of another model, with other priors")
        if target.costly and same_simulators:
            target.remember(probes, 1.0)
        elif target.costly:
            probes = probes[:1]  # the code was edited, and one run tells whether that matters
        again = target(probes.points, probes.log_prior, 1.0, seed=0)
        if target.costly and target.is_stochastic:
            return
        # A solver's own error may change between versions.
        tolerance = 1e-2 if target.is_approximate else 1e-6
        for new, old in ((again.scores, probes.scores), (again.log_weight, probes.log_weight)):
            if not np.allclose(new, old, rtol=tolerance, atol=1e-9):
                raise self._refusal("it is of another model, which predicts differently")

    def _description(self) -> dict[str, Any]:
        space = self._target.space
        shapes = zip(space.variables, space.shapes, strict=True)
        variables = [f"{rv.name}{list(shape) or ''}" for rv, shape in shapes]
        return {"terms": self._target.identity, "variables": variables}

    def _simulators(self) -> list[str]:
        return [node.op.fingerprint() for node in self._target.costly]

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"Cannot resume from {str(self._path)!r}: {reason}. The file was left as it is. "
            "Choose another path, or delete it to start again."
        )


def _all_particles(value: Any) -> Iterator[Particles]:
    if isinstance(value, Particles):
        yield value
    elif is_dataclass(value) or isinstance(value, list):
        for member in value if isinstance(value, list) else vars(value).values():
            yield from _all_particles(member)


def _encode(value: Any, arrays: dict[str, bytearray]) -> Any:
    if isinstance(value, np.ndarray):
        data = arrays.setdefault(value.dtype.name, bytearray())
        start = len(data) // value.itemsize
        data += value.tobytes()
        return {"array": value.dtype.name, "start": start, "shape": value.shape}
    if is_dataclass(value):
        members = {
            field.name: _encode(getattr(value, field.name), arrays) for field in fields(value)
        }
        return {"class": type(value).__name__, "fields": members}
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _decode(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if isinstance(value, dict) and "array" in value:
        stop = value["start"] + int(np.prod(value["shape"]))
        return arrays[value["array"]][value["start"] : stop].reshape(value["shape"]).copy()
    if isinstance(value, dict) and "class" in value:
        members = {name: _decode(member, arrays) for name, member in value["fields"].items()}
        return _CLASSES[value["class"]](**members)
    return value
