"""How `External` scales over local Dask workers, with a simulator that takes 50 ms.

python benchmarks/external.py
"""

import time

import numpy as np
from distributed import Client, LocalCluster

import pymc_falsify as pf


def runs_per_second(workers, runs=240):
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
        start = time.perf_counter()
        external.simulate(k=np.arange(runs, dtype=float))
        return runs / (time.perf_counter() - start)


if __name__ == "__main__":
    one, eight = runs_per_second(1), runs_per_second(8)
    print(f"Runs per second: {one:.1f} on one worker, {eight:.1f} on eight ({eight / one:.1f}x)")
