"""Time the whole default test, without a stored fit, beside illico's Wilcoxon test in one process.

    python benchmarks/wilcoxon.py DATA_DIRECTORY [--cores 1 2] [--jobs narrow wide screen pbmc3k] [--scanpy] [--methods]
    python benchmarks/wilcoxon.py DATA_DIRECTORY --first-call

The calls take turns, after one untimed call each on a few cells, and the table gives each one's median in seconds. illico
gets log-normalised counts, whose preparation is not timed. `--first-call` times pbmc3k in new processes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData, read_h5ad

import zinbwave as zw

N_CELLS, N_GROUPS, N_GUIDES = 100_000, 30, 1000
FIRST_CALL = """
import sys, time, anndata
adata, start = anndata.read_h5ad(sys.argv[1]), time.perf_counter()
from zinbwave import tl
imported = time.perf_counter()
tl.rank_genes_weighted(adata, "cell_type", clustered=sys.argv[2] == "True")
print(f"import {imported - start:.1f} s, call {time.perf_counter() - imported:.1f} s")
"""


def load_pbmc3k(directory: Path) -> AnnData:
    adata = read_h5ad(directory / "pbmc3k.h5ad")
    adata.obs["group"] = adata.obs["cell_type"]
    return adata[adata.obs["group"].notna()].copy()


def resample_cells(name: str, directory: Path) -> AnnData:
    """Real cells, drawn with replacement and thinned a little. Each cell type is divided into groups."""
    source, rng = read_h5ad(directory / f"{name}.h5ad"), np.random.default_rng(0)
    cells = rng.integers(source.n_obs, size=N_CELLS)
    adata = AnnData(source.X[cells])
    adata.X.data = rng.binomial(adata.X.data.astype(int), 0.9).astype(np.float32)
    adata.X.eliminate_zeros()
    types = source.obs["cell_type"].cat.codes.to_numpy()[cells]
    groups = (types + rng.random(N_CELLS)).argsort().argsort() * N_GROUPS // N_CELLS
    adata.obs["group"] = pd.Categorical(groups.astype(str))
    return adata


def make_screen(directory: Path) -> AnnData:
    """Random groups, and a control of a twentieth of the cells."""
    adata, rng = resample_cells("kang_controls", directory), np.random.default_rng(1)
    codes = np.where(rng.random(N_CELLS) < 0.05, N_GUIDES, rng.integers(N_GUIDES, size=N_CELLS))
    adata.obs["group"] = pd.Categorical.from_codes(codes, [*map(str, range(N_GUIDES)), "control"])
    return adata


JOBS = {
    "pbmc3k": load_pbmc3k,
    "narrow": partial(resample_cells, "kang_controls"),
    "wide": partial(resample_cells, "kang_ifnb"),
    "screen": make_screen,
}


def list_calls(adata: AnnData, n_cores: int, options: argparse.Namespace) -> dict[str, Callable[[], object]]:
    reference = "control" if "control" in adata.obs["group"].cat.categories else None
    test = partial(zw.tl.rank_genes_weighted, adata, "group", reference=reference or "rest", clustered=False)
    calls = {"default": test} | ({} if reference else {"cross-fitted": partial(test, clustered=True)})
    calls |= {
        method: partial(test, method=method) for method in ("edger", "deseq2", "voom") if options.methods
    }
    logged = AnnData(adata.X.astype(np.float32), adata.obs[["group"]])
    sc.pp.normalize_total(logged)
    sc.pp.log1p(logged)
    if options.scanpy:
        calls["scanpy"] = partial(sc.tl.rank_genes_groups, logged, "group", method="wilcoxon")
    if find_spec("illico"):
        from illico import asymptotic_wilcoxon
        from loguru import logger

        logger.disable("illico")
        calls["illico"] = partial(asymptotic_wilcoxon, logged, True, "group", reference, n_threads=n_cores)
    return calls


def time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_first_calls(directory: Path) -> None:
    for clustered in (False, True):
        with tempfile.TemporaryDirectory() as cache:
            for state in ("without", "with"):
                command = sys.executable, "-c", FIRST_CALL, directory / "pbmc3k.h5ad", str(clustered)
                output = subprocess.run(
                    command, env=os.environ | {"NUMBA_CACHE_DIR": cache}, capture_output=True, check=True
                )
                print(f"clustered={clustered}, {state} numba's cache: {output.stdout.decode().strip()}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--jobs", choices=JOBS, nargs="+", default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scanpy", action="store_true", help="also time scanpy's own Wilcoxon test")
    parser.add_argument("--methods", action="store_true", help="also time calibrated edgeR, DESeq2 and voom")
    parser.add_argument("--first-call", action="store_true")
    options, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    if options.first_call:
        time_first_calls(options.directory)
        return
    warnings.simplefilter("ignore")
    sc.settings.verbosity = "error"
    if not find_spec("illico"):
        print("illico is not installed")
    for job in options.jobs:
        adata = JOBS[job](options.directory)
        for call in list_calls(adata[:: max(adata.n_obs // 10_000, 1), :2000].copy(), 1, options).values():
            call()
        for n_cores in options.cores:
            os.sched_setaffinity(0, cores[:n_cores])
            sc.settings.n_jobs, calls = n_cores, list_calls(adata, n_cores, options)
            seconds = pd.DataFrame(
                [{name: time_call(call) for name, call in calls.items()} for _ in range(options.repeats)]
            )
            times = ", ".join(f"{name} {value:.2f}" for name, value in seconds.median().items())
            print(f"{job}, {adata.n_obs:,} x {adata.n_vars:,}, {n_cores} core(s): {times}", flush=True)


if __name__ == "__main__":
    main()
