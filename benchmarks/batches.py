"""Time the weights fit and the default test as the number of batches grows.

    python benchmarks/batches.py [--cells 100000] [--genes 2000] [--batches 5 50 500] [--cores 1]

Each run is a fresh process, so JAX's compiling is counted; imports and simulating are not.
Each batch changes 5% of the genes, and two groups are compared within the batches.
"""

import argparse
import importlib
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import atlas
import numpy as np
import pandas as pd
from scipy import sparse


def run(n_cells: int, n_genes: int, n_batches: int) -> dict[str, float]:
    import anndata as ad

    import zinbwave as zw

    importlib.import_module("scanpy").settings.verbosity = 0
    adata = ad.AnnData(sparse.vstack(list(atlas.pieces(n_cells, n_genes, n_batches)), "csr"))
    adata.obs["batch"] = pd.Categorical(atlas.labels(n_cells, n_batches))
    adata.obs["group"] = pd.Categorical(np.random.default_rng(0).choice(["a", "b"], n_cells))
    fit, test = zw.tl.fit_zinbwave, zw.tl.rank_genes_weighted
    start, cpu = time.perf_counter(), time.process_time()
    fit(adata, n_comps=0, design="~ batch")
    fitted = time.perf_counter()
    test(adata, "group", groups="a", reference="b")
    return {
        "fit, s": fitted - start,
        "test, s": time.perf_counter() - fitted,
        "CPU, s": time.process_time() - cpu,
        "sweeps": len(adata.uns["zinbwave"]["trace"]) - 1,
        "null p < 0.05": (zw.get.de_table(adata)["pvals"].dropna() < 0.05).mean(),
        "peak, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cells", type=int, default=100_000)
    parser.add_argument("--genes", type=int, default=2000)
    parser.add_argument("--batches", type=int, nargs="+", default=[5, 50, 500])
    parser.add_argument("--cores", type=int, default=1)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = {n: pool.submit(run, arguments.cells, arguments.genes, n).result() for n in arguments.batches}
    table = pd.DataFrame(rows).T.rename_axis("batches")
    total = table["fit, s"] + table["test, s"]
    print(table.assign(ratio=total / total.iloc[0]).round(3).to_string())


if __name__ == "__main__":
    main()
