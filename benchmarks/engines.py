"""Time edgeR, DESeq2 and voom on simulated UMI counts in 30 groups, perhaps with a covariate of many levels.

    python benchmarks/engines.py --cells 100000 [--genes 2000] [--tested 1] [--levels 0 50 500] [--methods edger ql]

"ql" is edgeR's quasi-likelihood test. Times are of the CPU, after the fit.
"""

import argparse
import resource
import time

import anndata as ad
import atlas
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse

import zinbwave as zw

N_GROUPS = 30


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cells", type=int, default=100_000)
    parser.add_argument("--genes", type=int, default=2_000)
    parser.add_argument("--tested", type=int, default=N_GROUPS, help="how many of the groups")
    parser.add_argument("--levels", type=int, nargs="+", default=[0])
    parser.add_argument("--methods", nargs="+", default=["edger", "deseq2", "voom"])
    parser.add_argument("--published", action="store_true", help="with calibrate=False")
    options = parser.parse_args()

    sc.settings.verbosity = "error"
    adata = ad.AnnData(sparse.vstack(list(atlas.pieces(options.cells, options.genes, N_GROUPS)), "csr"))
    adata.obs["group"] = pd.Categorical(atlas.labels(adata.n_obs, N_GROUPS).astype(str))
    adata = adata[np.diff(adata.X.indptr) > 0].copy()
    zw.tl.fit_zinbwave(adata, n_comps=0)
    shared = {"groups": list(map(str, range(options.tested))), "calibrate": not options.published}
    for n_levels in options.levels:
        adata.obs["batch"] = pd.Categorical(
            np.random.default_rng(0).integers(max(n_levels, 1), size=adata.n_obs)
        )
        for name in options.methods:
            method, start = (
                {"method": "edger", "test": "ql"} if name == "ql" else {"method": name},
                time.process_time(),
            )
            zw.tl.rank_genes_weighted(
                adata, "group", covariates=["batch"] * bool(n_levels), **method, **shared
            )
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
            print(
                f"{name}, {n_levels} levels: {time.process_time() - start:.1f} s, peak so far {peak:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
