"""Every benchmark in one run: `make bench`. It takes 60 to 90 minutes.

python benchmarks/run.py [MODULE ...]

Figures are printed, and saved to build/bench.json. Naming modules measures only those again.
"""

import json
import sys

import numpy as np
from families import FAMILIES
from timing import print_figures, summary
from versions import BASELINE, ROOT, measured

SAVED = ROOT / "build" / "bench.json"
MODULES = [
    *("interfaces", "solver", "answers", "studies", "chains", "rules", "solver_peers", "gradient"),
    *("solver_taylor", "external", "errors", "table", "placement", "store", "hard", "emulation"),
]
EXACT_PEERS = ["BlackJAX SMC", "stock sample_smc", "nautilus"]
#: Each row's label, our tool, its peers, and the figure that is compared.
ANSWERS = [
    ("Exact Bayes, compiled", "ours", EXACT_PEERS, "compiled, s"),
    ("Exact Bayes, whole process", "ours", EXACT_PEERS, "whole process, s"),
    ("Exact Bayes, simulations", "ours", ["BlackJAX SMC", "nautilus"], "simulations"),
    ("From one opaque number, time", "ours, opaque", EXACT_PEERS, "compiled, s"),
    ("From one opaque number, simulations", "ours, opaque", ["nautilus"], "simulations"),
    ("f_ES, time", "ours, f_ES", ["pyABC, f_ES"], "compiled, s"),
    ("f_ES, simulations", "ours, f_ES", ["pyABC, f_ES"], "simulations"),
]


def over_peers(found):
    """How many times better than the best peer our answers are, by seed."""

    def ratio(ours, peers, figure):
        best = min(np.median(found[f"{peer}{figure}"]) for peer in peers)
        return best / np.array(found[f"{ours}{figure}"])

    ratios = {
        f"{label}, {family}": ratio(ours, peers, f", {family}: {figure}")
        for family in FAMILIES
        for label, ours, peers, figure in ANSWERS
    }
    return ratios | {
        "A NumPy Simulator": ratio("ours", ["stock sample_smc"], ", Simulator: compiled, s")
    }


if __name__ == "__main__":
    SAVED.parent.mkdir(exist_ok=True)
    found = json.loads(SAVED.read_text()) if sys.argv[1:] and SAVED.exists() else {}
    for module in sys.argv[1:] or MODULES:
        print_figures(own := measured(module))
        SAVED.write_text(json.dumps(found := found | own, indent=1))
    print(f"\nThis version over {BASELINE}")
    for name, values in found.items():
        if earlier := np.median(found.get(f"{BASELINE}, {name}", 0)):
            print(summary(name, np.array(values) / earlier))
    if "answers" in (sys.argv[1:] or MODULES):
        print("\nTimes better than the best peer")
        print_figures(over_peers(found))
