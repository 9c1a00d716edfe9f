"""Time `fit_zinbwave`, and measure what its weights layer adds to the memory of filtering genes.

    python benchmarks/fit.py DATA_DIRECTORY [--jobs weights_2511 layer]

Each job is the first call of a new process. Imports, reading and numba's one-time compilation are not timed.
"""

import argparse
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import anndata as ad
import atlas
import numpy as np
import scanpy as sc
from scipy import sparse

from zinbwave.tl import fit_zinbwave

#: The file, the number of cells drawn from it (None keeps its own), and `n_comps`.
FITS = {
    "weights_2511": ("kang_controls", 100_000, 0),
    "weights_14053": ("kang_ifnb", 100_000, 0),
    "factors_pbmc3k": ("pbmc3k", None, 10),
    "factors_2511": ("kang_controls", 100_000, 10),
}


def time_fit(directory: Path, name: str, n_cells: int | None, n_comps: int) -> str:
    sc.settings.verbosity = "error"
    matrix = sparse.csr_matrix(ad.read_h5ad(directory / f"{name}.h5ad").X, dtype=np.float32)
    if n_cells is not None:
        matrix = matrix[np.random.default_rng(0).integers(matrix.shape[0], size=n_cells)]
    adata, wall, cpu = ad.AnnData(matrix), time.perf_counter(), time.process_time()
    fit_zinbwave(adata, n_comps=n_comps)
    times = f"{time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} s of CPU"
    return f"{adata.shape}: {times}; objective {adata.uns['zinbwave']['objective']:,.0f}"


def measure_layer(size: int = 20_000) -> str:
    def measure_filter() -> float:
        tracemalloc.start()
        sc.pp.filter_genes(adata.copy(), min_cells=50)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / 1e9

    sc.settings.verbosity = "error"
    adata = ad.AnnData(sparse.vstack(list(atlas.pieces(size, size)), "csr"))
    before = measure_filter()
    fit_zinbwave(adata, n_comps=0)
    return (
        f"copying and filtering peak at {before:.2f} GB before the fit, and {measure_filter():.2f} GB after"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=[*FITS, "layer"], default=[*FITS, "layer"])
    options = parser.parse_args()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        pool.submit(time_fit, options.directory, "kang_controls", 11_000, 0).result()  # fills numba's cache
        for job in options.jobs:
            call = (measure_layer,) if job == "layer" else (time_fit, options.directory, *FITS[job])
            print(f"{job}: {pool.submit(*call).result()}", flush=True)


if __name__ == "__main__":
    main()
