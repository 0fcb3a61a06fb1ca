"""The building study from start to end, under this version and under an earlier one.

python benchmarks/studies.py

It uses the paper's earthquake records if they are at hand, and otherwise synthetic ones.
"""

import subprocess
import sys
import tempfile
import time

import numpy as np
from timing import print_figures
from versions import BASELINE, ROOT, environment, tree

RECORDS = ROOT.parent / "shared" / "data" / "ground_motion"
QUAKES = ["elcentro_3p417_ms2.txt,units=m/s2,dt=0.02", "CITOW2.RAW,channel=90"]


def building(baseline):
    """Its seconds, and the standard errors of the classes that it samples."""
    quakes = [RECORDS / quake for quake in QUAKES if RECORDS.is_dir()]
    command = [sys.executable, tree(baseline) / "examples" / "building.py", *quakes]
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
