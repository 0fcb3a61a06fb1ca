"""Every benchmark in one run: `make bench`. It takes about 45 minutes.

python benchmarks/run.py [SEEDS_FOR_NAUTILUS_AND_PYABC]

Figures are printed, and saved to build/bench.json. The picture goes to docs/performance.png.
"""

import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

ROOT = Path(__file__).parent.parent
SAVED = ROOT / "build" / "bench.json"
EXACT_PEERS = ["BlackJAX SMC", "stock sample_smc", "nautilus"]


def measured(module, arguments=""):
    """In a process of its own, so that no library's threads are left to disturb the next."""
    code = f"import json, {module}; print(json.dumps({module}.figures({arguments}), default=float))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "benchmarks")
    return json.loads(output.splitlines()[-1])


def ratios(found):
    """For each target: how many times better than the best peer we are, by seed, and the aim."""

    def over(peers, ours, figure):
        best = min(np.median(found[f"{peer}: {figure}"]) for peer in peers)
        return best / np.array(found[f"{ours}: {figure}"])

    return {
        **{
            f"Solves per second, {name}": (found[f"{name}, over the faster peer"], 2)
            for name in ("cubic-quintic", "building", "silverbox")
        },
        "Exact Bayes, compiled": (over(EXACT_PEERS, "ours", "compiled, s"), 4),
        "Exact Bayes, whole process": (over(EXACT_PEERS, "ours", "whole process, s"), 2),
        "Exact Bayes, simulations": (over(["nautilus"], "ours", "simulations"), 2),
        "f_ES, time (pyABC unfinished)": (over(["pyABC, f_ES"], "ours, f_ES", "compiled, s"), 100),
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
    figure.savefig(ROOT / "docs" / "performance.png", dpi=100)


if __name__ == "__main__":
    SAVED.parent.mkdir(exist_ok=True)
    slow_seeds, found = int(sys.argv[1]) if sys.argv[1:] else 5, {}
    for module in ("solver", "solver_peers", "answers", "gradient", "interfaces"):
        own = measured(module, f"slow_seeds={slow_seeds}" * (module == "answers"))
        for name, values in own.items():
            print(f"{name}: {np.median(values):.4g} ({min(values):.4g} to {max(values):.4g})")
        found |= own
        SAVED.write_text(json.dumps(found, indent=1))
    for script in ("table", "external", "rules"):
        subprocess.run([sys.executable, f"{script}.py"], cwd=ROOT / "benchmarks", check=True)
    draw(ratios(found))
