"""How sampling an `External` scales over local Dask workers, with a simulator that takes 50 ms.

python benchmarks/external.py
"""

import time
from functools import partial

import numpy as np
import pymc as pm
from distributed import Client, LocalCluster
from timing import print_figures
from versions import by_turns

import pymc_falsify as pf


def sampled(workers, seed):
    def simulator(k):
        time.sleep(0.05)
        return np.full(10, k)

    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            worker_dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        external = pf.External(simulator, 10, client)
        external.simulate(k=-1.0 - np.arange(2 * workers))  # loads NumPy on every worker
        with pm.Model():
            predicted = external(k=pm.Uniform("k", 0, 10))
            pf.Unfalsified("y", predicted, pf.ErrorSidak(0.1), observed=np.ones(10))
            start = time.perf_counter()
            pf.sample(25, particles=100, random_seed=seed, progressbar=False)
        return time.perf_counter() - start


def measures():
    return {
        "a 50 ms External, one worker, s": (partial(sampled, 1), 1),
        "a 50 ms External, eight workers, s": (partial(sampled, 8), 3),
    }


def figures():
    return by_turns("external")


if __name__ == "__main__":
    print_figures(figures())
