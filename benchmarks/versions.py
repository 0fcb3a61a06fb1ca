"""Running a benchmark under an earlier version of the package, which git supplies."""

import io
import json
import os
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BASELINE, COMMIT = "0.1.0", "75e8d89"


@cache
def tree(baseline):
    """The folder that holds this version's package and examples."""
    folder = ROOT / "build" / COMMIT if baseline else ROOT
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", COMMIT], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        (folder / "models").rename(folder / "pymc_falsify" / "models")
    return folder


def environment(baseline):
    # Both versions must load compiled bytecode, as they do when they are installed.
    settings = {**os.environ, "PYTHONPATH": str(tree(baseline))}
    return {name: value for name, value in settings.items() if name != "PYTHONDONTWRITEBYTECODE"}


def measured(module, function="figures", baseline=False):
    """In a process of its own, so that no library's threads are left to disturb the next."""
    code = f"import json, {module}; print(json.dumps({module}.{function}(), default=float))"
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=ROOT / "benchmarks", env=environment(baseline)
    )
    found = json.loads(output.splitlines()[-1])
    return {f"{BASELINE}, " * baseline + name: values for name, values in found.items()}
