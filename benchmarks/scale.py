"""Time the default test, or the fit, on simulated UMI counts, and report the peak memory.

    python benchmarks/scale.py FOLDER --cells 100000 [--groups 30] [--backed] [--max-memory 2GB] [--cores 1] [--workers 2]

The counts are written to FOLDER once. So are the results of the first run on them, with which
later runs are compared. Compiling is counted; imports, and loading counts into memory, are not.
"""

import argparse
import os
import resource
import time
from contextlib import ExitStack
from pathlib import Path

import anndata as ad
import atlas
import h5py
import numpy as np
import pandas as pd
import scanpy as sc

import zinbwave as zw


def write_counts(path: Path, n_cells: int, n_genes: int, n_groups: int) -> None:
    unfinished = path.with_suffix(".part")
    ad.AnnData(obs=pd.DataFrame(index=np.arange(n_cells).astype(str)), shape=(n_cells, n_genes)).write_h5ad(
        unfinished
    )
    with h5py.File(unfinished, "a") as file:
        pieces = atlas.pieces(n_cells, n_genes, n_groups)
        ad.io.write_elem(file, "X", next(pieces), dataset_kwargs={"indptr_dtype": "int64"})
        for piece in pieces:
            ad.io.sparse_dataset(file["X"]).append(piece)
    unfinished.rename(path)


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def timed(name: str, function, *arguments, **keywords) -> None:
    start, used = time.perf_counter(), time.process_time()
    function(*arguments, **keywords)
    seconds, used = time.perf_counter() - start, time.process_time() - used
    print(
        f"{name}: {seconds:.1f} s ({used:.1f} s of CPU in this process), peak so far {peak():.2f} GB",
        flush=True,
    )


def compare(adata: ad.AnnData, path: Path) -> None:
    table = zw.get.de_table(adata, group="1").set_index("names").loc[adata.var_names]
    found = {"log10 p": np.log10(table["pvals"].to_numpy().clip(1e-300))}
    if not path.exists():
        np.savez(path, **found)
        return
    for name, first in np.load(path).items():
        print(
            f"largest difference from the first run in {name}: {np.nanmax(np.abs(found[name] - first)):.2g}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cells", type=int, default=100_000)
    parser.add_argument("--genes", type=int, default=15_000)
    parser.add_argument("--groups", type=int, default=30)
    parser.add_argument("--backed", action="store_true")
    parser.add_argument("--max-memory")
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0, help="of a local cluster, with one thread each")
    parser.add_argument("--repeats", type=int, default=1, help="only the first compiles")
    parser.add_argument("--job", choices=["test", "fit", "others", "embedding"], default="test")
    options = parser.parse_args()

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-options.cores :])
    path = options.folder / f"atlas_{options.cells}x{options.genes}_{options.groups}.h5ad"
    if not path.exists():
        write_counts(path, options.cells, options.genes, options.groups)
    adata, tools = ad.read_h5ad(path, backed="r" if options.backed else None), zw.tl
    adata.obs["group"] = pd.Categorical(atlas.labels(adata.n_obs, options.groups).astype(str))
    sc.settings.verbosity, zw.settings.max_memory = "error", options.max_memory

    print(f"peak before any work: {peak():.2f} GB")
    with ExitStack() as stack:
        if options.workers:
            from distributed import Client

            stack.enter_context(
                Client(n_workers=options.workers, threads_per_worker=1, dashboard_address="127.0.0.1:0")
            )
        if options.job == "embedding":
            timed("fit with 10 factors", tools.fit_zinbwave, adata)
        elif options.job == "fit":
            timed("fit", tools.fit_zinbwave, adata, n_comps=0)
        elif options.job == "others":
            for method in ("edger", "deseq2", "voom"):
                timed(method, tools.rank_genes_weighted, adata, "group", method=method)
            timed("count models", tools.select_count_model, adata)
        else:
            for _ in range(options.repeats):
                timed("test", tools.rank_genes_weighted, adata, "group")
            compare(adata, path.with_suffix(".npz"))


if __name__ == "__main__":
    main()
