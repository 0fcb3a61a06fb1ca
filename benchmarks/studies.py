"""The building study from start to end, under this version and under an earlier one.

python benchmarks/studies.py

The earthquakes are the example's synthetic ones. On the paper's records, version 0.1.0 stops with a
singular matrix on some processors.
"""

import subprocess
import sys
import tempfile
import time

import numpy as np
from timing import print_figures
from versions import BASELINE, environment, tree


def building(baseline):
    """Its seconds, and the standard errors of the classes that it samples."""
    command = [sys.executable, tree(baseline) / "examples" / "building.py"]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        output = subprocess.check_output(command, cwd=folder, env=environment(baseline), text=True)
        seconds = time.perf_counter() - start
    errors = [float(line.split()[2]) for line in output.splitlines() if line.endswith("survives")]
    return {"building.py, s": [seconds], "building.py, mean se": [np.mean(errors)]}


def figures():
    return building(False) | {f"{BASELINE}, {name}": v for name, v in building(True).items()}


if __name__ == "__main__":
    print_figures(figures())
