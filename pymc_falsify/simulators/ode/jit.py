"""Turn LLVM IR into a callable address, through a cache of machine code on disk."""

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import pytensor

_DIGEST_SIZE = hashlib.sha256().digest_size
# Code lives as long as its engine.
_engines: dict[str, Any] = {}


def cache_folder() -> Path:
    return Path(pytensor.config.base_compiledir) / "pymc_falsify"


@cache
def _host() -> dict[str, str]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ""
    with suppress(RuntimeError):  # LLVM cannot list them on every platform
        features = llvm.get_host_cpu_features().flatten()
    return {"cpu": llvm.get_host_cpu_name(), "features": features}


def register_lanes() -> int:
    """The floats in one of the processor's widest registers, taken as at least four."""
    return 8 if "+avx512f" in _host()["features"] else 4


def _machine() -> Any:
    import llvmlite.binding as llvm

    host = _host()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(**host, opt=2, reloc=relocation, jit=True)


@cache
def _version() -> bytes:
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def key_of(*parts: Any) -> str:
    """A name for the code that this version of the solver makes from `parts`."""
    return hashlib.sha256(_version() + repr(parts).encode()).hexdigest()


def load(source: str) -> int:
    """The address of the function `kernel` in `source`."""
    return load_named(source, lambda: source)


def load_named(name: Any, write: Callable[[], str]) -> int:
    """The same, where `name` decides the source, which is written only if no code is stored."""
    import llvmlite.binding as llvm

    key = key_of(llvm.llvm_version_info, llvm.get_process_triple(), _host(), name)
    if key not in _engines:
        path = cache_folder() / key
        if (binary := _read(path)) is None:
            binary = _compile(write())
            _write(path, binary)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
        engine.finalize_object()
        _engines.setdefault(key, engine)
    return _engines[key].get_function_address("kernel")


def _compile(source: str, machine: Any = None) -> bytes:
    import llvmlite.binding as llvm

    machine = machine or _machine()
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # `codegen` has already shared and hoisted what it can, so LLVM's full pipeline only costs time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def _read(path: Path) -> bytes | None:
    """The stored code, unless it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, binary = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def _write(path: Path, binary: bytes) -> None:
    """Other processes see the whole file or none. A read-only folder only costs the next launch."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
