"""Running a benchmark under an earlier version of the package, which git supplies."""

import io
import json
import os
import subprocess
import sys
import tarfile
from collections import defaultdict
from functools import cache
from importlib import import_module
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


def measured(module):
    """Its `figures`, in a process of its own, so that no library's threads disturb the next."""
    code = f"import json, {module}; print(json.dumps({module}.figures(), default=float))"
    command, folder = [sys.executable, "-c", code], ROOT / "benchmarks"
    output = subprocess.check_output(command, cwd=folder, env=environment(False))
    return json.loads(output.splitlines()[-1])


def by_turns(module, wanted=""):
    """Its `measures` under both versions, which take turns so that they meet the same noise.

    `measures()` maps a name to a function of the seed and to the number of seeds. Only the names
    that contain `wanted` are measured.
    """
    found = defaultdict(list)
    with _server(module, False) as ours, _server(module, True) as earlier:
        plan = json.loads(ours.stdout.readline())
        earlier.stdout.readline()  # Nothing is timed until both have started.
        for name, n_seeds in plan.items():
            for seed in range(n_seeds * (wanted in name)):
                for label, server in ((name, ours), (f"{BASELINE}, {name}", earlier)):
                    print(json.dumps([name, seed]), file=server.stdin, flush=True)
                    found[label].append(json.loads(server.stdout.readline()))
    return dict(found)


def _server(module, baseline):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, __file__, module], env=environment(baseline), **options
    )


def _serve(module):
    answers, sys.stdout = sys.stdout, sys.stderr
    measures = import_module(module).measures()
    print(json.dumps({name: n for name, (_, n) in measures.items()}), file=answers, flush=True)
    for name, seed in map(json.loads, sys.stdin):
        print(json.dumps(float(measures[name][0](seed))), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
