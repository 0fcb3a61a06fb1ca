"""Time to an answer, and simulations for it, against other samplers and against version 0.1.0.

python benchmarks/answers.py [TOOL ...]

Each tool and seed is a fresh process, which may use both cores. A tool's launches share its own
compilation caches, which start empty: the first launch is reported apart.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from answer_tools import TOOLS
from families import FAMILIES, log_evidences
from timing import SEEDS, print_figures
from versions import BASELINE, environment

#: These compile before their first run. The other tools compile in it, so a second is timed too.
COMPILE_EARLY = ("nautilus", "pyABC, f_ES", "ours, opaque")


def seeds_of(name):
    """The peers take a hundred times as long as we do, and the slowest get only one."""
    if name.startswith("ours"):
        return SEEDS
    return SEEDS[:1] if name in COMPILE_EARLY else SEEDS[:2]


def launch(name, family, seed, caches, n_runs, baseline):
    settings = {
        **environment(baseline),
        "XDG_CACHE_HOME": caches,
        "PYTENSOR_FLAGS": f"base_compiledir={caches}/pytensor",
        "JAX_COMPILATION_CACHE_DIR": f"{caches}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    script = Path(__file__).with_name("answer_tools.py")
    command = [sys.executable, script, name, family, str(seed), str(time.time()), str(n_runs)]
    with tempfile.TemporaryFile("w+") as output:
        subprocess.run(command, env=settings, stdout=output, stderr=subprocess.DEVNULL, check=True)
        output.seek(0)
        return json.loads(output.read().splitlines()[-1])


def rows(name, family):
    """Each launch's label, seed and figures. Our versions take turns, to meet the same noise."""
    ours, late = name.startswith("ours"), name not in COMPILE_EARLY
    # One timing of under a second is too noisy to compare two versions by.
    n_runs = 1 + late * (3 if ours else 1)
    labels = {False: name} | ({True: f"{BASELINE}, {name}"} if ours and late else {})
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds_of(name):
            for baseline, label in labels.items():
                caches = f"{folder}/{baseline}-{seed if ours else 0}"
                if late and (ours or seed == 0):
                    cold = launch(name, family, seed, caches, 1, baseline)
                    yield label, seed, {"first launch, s": cold["whole process, s"]}
                yield label, seed, launch(name, family, seed, caches, n_runs, baseline)


def figures(names=tuple(TOOLS)):
    found = defaultdict(list)
    for family, make in FAMILIES.items():
        exact = [log_evidences(make(seed)) for seed in SEEDS]
        for name in names:
            if (stochastic := "Simulator" in name) and family != "cubic-quintic":
                continue
            for label, seed, row in rows(name, family):
                value, truth = row.pop("log_evidence", None), exact[seed]["f_ES" in name]
                if None not in (value, truth) and not stochastic:
                    row["error in log evidence"] = abs(value - truth)
                for key, value in row.items():
                    if value is not None:
                        found[f"{label}{f', {family}' * (not stochastic)}: {key}"].append(value)
    return dict(found)


if __name__ == "__main__":
    print_figures(figures(sys.argv[1:] or tuple(TOOLS)))
