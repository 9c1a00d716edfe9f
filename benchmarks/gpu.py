"""Check a GPU's results against the CPU's through the public functions, and time both.

    python benchmarks/gpu.py [--cells 100000] [--genes 2000] [--batches 1] [--device gpu] [--engines]

Each job runs twice on the GPU, as the first call compiles, and once on the CPU. The counts are simulated.
The exit status is 1 if a difference exceeds its tolerance.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial

import anndata as ad
import atlas
import jax
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial.distance import pdist

import zinbwave as zw

N_GROUPS, N_COMPARED_CELLS = 12, 1000
#: Rounding can move the sweep at which a fit stops, so the objectives' tolerances are about one sweep's gain.
TOLERANCES = {
    "objective": 1e-4,
    "weights": 1e-3,
    "latent objective": 1e-3,
    "embedding distances": 2e-2,
    "edger scores": 1e-2,
    "zinb scores": 1e-2,
}


def simulate_counts(n_cells: int, n_genes: int, n_batches: int) -> ad.AnnData:
    adata = ad.AnnData(sparse.vstack(list(atlas.pieces(n_cells, n_genes, N_GROUPS)), "csr"))
    adata.obs["group"] = pd.Categorical(atlas.labels(n_cells, N_GROUPS))
    adata.obs["batch"] = pd.Categorical(np.random.default_rng(0).integers(n_batches, size=n_cells))
    return adata


def time_calls(name: str, n_calls: int, function: Callable[[], object]) -> None:
    seconds = []
    for _ in range(n_calls):
        start = time.perf_counter()
        function()
        seconds.append(f"{time.perf_counter() - start:.1f} s")
    print(f"  {name}: {', then '.join(seconds)}", flush=True)


def run_jobs(adata: ad.AnnData, device: str, options: argparse.Namespace) -> dict[str, np.ndarray]:
    print(device)
    n_calls, design = 1 if device == "cpu" else 2, "~ batch" if options.batches > 1 else "~ 1"
    time_calls(
        "weights and 10 factors", n_calls, lambda: zw.tl.fit_zinbwave(adata, design=design, device=device)
    )
    results = {
        "objective": adata.uns["zinbwave"]["objective"],
        "weights": np.asarray(adata.layers["zinb_weights"][:N_COMPARED_CELLS]),
        "latent objective": adata.uns["zinbwave"]["latent"]["objective"],
        "embedding distances": pdist(adata.obsm["X_zinbwave"][:N_COMPARED_CELLS]),
    }
    for method in ("edger", "zinb") if options.engines else ():
        arguments = {"groups": 0, "method": method, "calibrate": False, "device": device}
        time_calls(method, n_calls, partial(zw.tl.rank_genes_weighted, adata, "group", **arguments))
        results[f"{method} scores"] = (
            zw.get.de_table(adata).set_index("names")["scores"].sort_index().to_numpy()
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cells", type=int, default=100_000)
    parser.add_argument("--genes", type=int, default=2000)
    parser.add_argument("--batches", type=int, default=1)
    parser.add_argument("--device", default="gpu")
    parser.add_argument(
        "--engines", action="store_true", help="also edgeR and the ZINB likelihood-ratio test"
    )
    options = parser.parse_args()

    adata = simulate_counts(options.cells, options.genes, options.batches)
    print(f"{adata.n_obs:,} cells x {adata.n_vars:,} genes, {adata.X.nnz:,} non-zeros; JAX {jax.__version__}")
    actual = run_jobs(adata, options.device, options)
    device = jax.devices(options.device)[0]
    memory = device.memory_stats() or {}
    print(f"  {device.device_kind}: peak {memory.get('peak_bytes_in_use', 0) / 1e9:.1f} GB in use, ", end="")
    print(f"{memory.get('peak_pool_bytes', 0) / 1e9:.1f} GB reserved")
    expected = run_jobs(adata, "cpu", options)

    n_failed = 0
    for name, values in expected.items():
        error = np.abs(actual[name] - values).mean() / np.abs(values).mean()
        n_failed += not error <= TOLERANCES[name]
        print(f"{name}: mean relative difference {error:.2g}, tolerance {TOLERANCES[name]:g}")
    sys.exit(n_failed > 0)


if __name__ == "__main__":
    main()
