"""Every benchmark in one run: `make bench`. It takes about an hour.

Figures are printed, and saved to build/bench.json. The picture goes to build/bench.png.
"""

import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from timing import summary

ROOT = Path(__file__).parent.parent
SAVED = ROOT / "build" / "bench.json"
EXACT_PEERS = ["BlackJAX SMC", "stock sample_smc", "nautilus"]


def measured(module):
    """In a process of its own, so that no library's threads are left to disturb the next."""
    code = f"import json, {module}; print(json.dumps({module}.figures(), default=float))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "benchmarks")
    return json.loads(output.splitlines()[-1])


def ratios(found):
    """For each target: how many times better than the best peer we are, by seed, and the aim."""

    def over(peers, ours, figure):
        best = min(np.median(found[f"{peer}: {figure}"]) for peer in peers)
        return best / np.array(found[f"{ours}: {figure}"])

    bound = " (at least)" if np.median(found["pyABC, f_ES: threshold"]) > 1 else ""
    return {
        **{
            f"Solves per second, {name}": (found[f"{name}, over the faster peer"], 2)
            for name in ("cubic-quintic", "building", "silverbox")
        },
        "Exact Bayes, compiled": (over(EXACT_PEERS, "ours", "compiled, s"), 4),
        "Exact Bayes, whole process": (over(EXACT_PEERS, "ours", "whole process, s"), 2),
        "Exact Bayes, simulations": (over(["nautilus"], "ours", "simulations"), 2),
        "The same, from one opaque number": (over(["nautilus"], "ours, opaque", "simulations"), 2),
        f"f_ES, time{bound}": (over(["pyABC, f_ES"], "ours, f_ES", "compiled, s"), 100),
        f"f_ES, simulations{bound}": (over(["pyABC, f_ES"], "ours, f_ES", "simulations"), 2),
        "NumPy Simulator": (
            over(["stock sample_smc, Simulator"], "ours, Simulator", "compiled, s"),
            2,
        ),
    }


def draw(table):
    figure, ax = plt.subplots(figsize=(8, 3.8), layout="constrained")
    for row, (values, target) in enumerate(table.values()):
        (seeds,) = ax.plot(values, [row] * len(values), "o", color="C0", alpha=0.6)
        (aim,) = ax.plot(target, row, "|", color="black", markersize=16)
    ax.set(xscale="log", xlim=(0.8, None), xlabel="times better than the best peer")
    ax.set_yticks(range(len(table)), list(table))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.axvline(1, color="0.7")
    ax.invert_yaxis()
    ax.legend([seeds, aim], ["one seed", "target"])
    figure.savefig(SAVED.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    SAVED.parent.mkdir(exist_ok=True)
    found = {}
    for module in ("solver", "solver_peers", "solver_taylor", "answers", "gradient", "interfaces"):
        own = measured(module)
        for name, values in own.items():
            print(summary(name, values), flush=True)
        found |= own
        SAVED.write_text(json.dumps(found, indent=1))
    for script in ("hard", "table", "placement", "external", "store", "rules", "errors"):
        subprocess.run([sys.executable, f"{script}.py"], cwd=ROOT / "benchmarks", check=True)
    if (problems := ROOT.parent / "shared" / "reference").is_dir():
        subprocess.run(
            [sys.executable, "emulation.py", problems], cwd=ROOT / "benchmarks", check=True
        )
    for name, (values, target) in ratios(found).items():
        print(f"{summary(name, values)}, against a target of {target}")
    draw(ratios(found))
