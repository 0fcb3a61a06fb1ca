"""Time to an answer, and simulations for it, against other samplers.

python benchmarks/answers.py

Each tool and seed is a fresh process, which may use both cores. A tool's launches share its own
compilation caches, which start empty: the first launch is reported apart.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from answer_tools import COMPILES_LATE, PROBLEM, TOOLS
from timing import SEEDS, print_figures


def launch(name, seed, caches, warm=True):
    environment = {
        **os.environ,
        "XDG_CACHE_HOME": caches,
        "PYTENSOR_FLAGS": f"base_compiledir={caches}/pytensor",
        "JAX_COMPILATION_CACHE_DIR": f"{caches}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    script = Path(__file__).with_name("answer_tools.py")
    command = [sys.executable, script, name, str(seed), str(time.time()), str(1 + warm)]
    with tempfile.TemporaryFile("w+") as output:
        subprocess.run(
            command, env=environment, stdout=output, stderr=subprocess.DEVNULL, check=True
        )
        output.seek(0)
        return json.loads(output.read().splitlines()[-1])


def figures(names=tuple(TOOLS)):
    found = {}
    for name in names:
        with tempfile.TemporaryDirectory() as caches:
            if name in COMPILES_LATE:
                found[f"{name}: first launch, s"] = [launch(name, 0, caches, warm=False)["process"]]
            rows = [launch(name, seed, caches, name in COMPILES_LATE) for seed in SEEDS]
        labels = {"compiled": "compiled, s", "process": "whole process, s"}
        for key in rows[0]:
            values = [row[key] for row in rows]
            if None in values:
                continue
            if key == "log_evidence" and "Simulator" not in name:
                truth = PROBLEM["results"]["ES" if "f_ES" in name else "Bayes"]["log_evidence"]
                key, values = "error in log evidence", np.abs(np.array(values) - truth).tolist()
            found[f"{name}: {labels.get(key, key)}"] = values
    return found


if __name__ == "__main__":
    print_figures(figures(sys.argv[1:] or tuple(TOOLS)))
