"""Time every public function, one after another, on simulated UMI counts.

    python benchmarks/functions.py --cells 100 [--genes 2000] [--groups 30] [--dense] [--again] [--only PATTERN]

Prints a Markdown table of CPU seconds on one core, with the number of compilations in brackets. A call
profits from what earlier ones compiled. With --again, all is repeated on other data of a similar shape.
"""

import argparse
import os
import re
import time
from functools import partial

import anndata as ad
import atlas
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse

import zinbwave as zw

test = partial(zw.tl.rank_genes_weighted, groupby="group")
SETS = {f"set {index}": [str(gene) for gene in range(index, 1900, 40)] for index in range(40)}
FIRST = {"group": "0"}
PLOTTED = {
    "bcv": {"compare": True},
    "pseudobulk": {"key": "donors"},
    "zeros_by_group": {"groupby": "group", "margin": 0},
    **dict.fromkeys(("fdp_tpr", "roc", "gsea", "ma", "volcano"), FIRST),
}


def drawn(name: str):
    def call(adata: ad.AnnData) -> None:
        of_data = {"simulation": {"template": adata}, "count_fit": {"gene": adata.uns["commonest"]}}
        getattr(zw.pl, name)(adata, show=False, **(PLOTTED | of_data).get(name, {}))
        plt.gcf().canvas.draw()
        plt.close("all")

    return call


CALLS = {
    "tl.fit_zinbwave(n_comps=0)": partial(zw.tl.fit_zinbwave, n_comps=0),
    "tl.fit_zinbwave": partial(zw.tl.fit_zinbwave, key_added="latent"),
    "tl.project": lambda adata: zw.tl.project(adata, adata, fit_key="latent", key_added="projected"),
    "tl.choose_n_comps([0, 2])": partial(zw.tl.choose_n_comps, n_comps=[0, 2]),
    "tl.fit_zinger": zw.tl.fit_zinger,
    "tl.rank_genes_weighted": test,
    **{
        f"tl.rank_genes_weighted({method!r}, calibrate={calibrate})": partial(
            test, method=method, calibrate=calibrate, key_added=method
        )
        for method in ("edger", "deseq2", "voom")
        for calibrate in (False, True)
    },
    "tl.rank_genes_weighted(sample_key=...)": partial(
        test, sample_key="donor", min_cells=1, key_added="donors"
    ),
    "tl.rank_genes_weighted(clustered=True)": partial(test, clustered=True, key_added="clustered"),
    "tl.check_clusters": partial(zw.tl.check_clusters, groupby="group"),
    "tl.check_calibration": partial(zw.tl.check_calibration, controls="0"),
    "tl.mock_null(n_draws=2)": partial(zw.tl.mock_null, n_draws=2),
    "tl.select_count_model": zw.tl.select_count_model,
    "tl.explain_zero_inflation": partial(zw.tl.explain_zero_inflation, covariates="group"),
    "tl.gsea": partial(zw.tl.gsea, gene_sets=SETS),
    "pp.filter_genes": partial(zw.pp.filter_genes, key_added="kept"),
    "pp.size_factors": zw.pp.size_factors,
    "pp.residuals": zw.pp.residuals,
    "pp.round_counts": partial(zw.pp.round_counts, key_added="rounded"),
    "sim.estimate": zw.sim.estimate,
    "sim.estimate_nb": zw.sim.estimate_nb,
    "sim.simulate": zw.sim.simulate,
    "sim.from_fit": zw.sim.from_fit,
    "sim.add_zeros": zw.sim.add_zeros,
    **{f"get.{name}": getattr(zw.get, name) for name in zw.get.__all__},
    "get.pseudobulk": partial(zw.get.pseudobulk, key="donors"),
    "metrics.pcer": zw.metrics.pcer,
    "metrics.fdp_tpr": partial(zw.metrics.fdp_tpr, **FIRST),
    "metrics.roc": partial(zw.metrics.roc, **FIRST),
    "metrics.excess_zero_roc": zw.metrics.excess_zero_roc,
    **{f"pl.{name}": drawn(name) for name in zw.pl.__all__},
}


def simulated(n_cells: int, n_genes: int, n_groups: int, dense: bool, seed: int) -> ad.AnnData:
    counts = sparse.vstack(list(atlas.pieces(n_cells, n_genes, n_groups, seed)), "csr")
    adata = ad.AnnData(counts.toarray() if dense else counts)
    adata.obs["group"] = pd.Categorical(atlas.labels(n_cells, n_groups).astype(str))
    adata.obs["donor"] = pd.Categorical(np.arange(n_cells) // n_groups % 3)
    adata.uns["commonest"] = adata.var_names[counts.sum(0).argmax()]
    # Any truth takes the metrics as long.
    adata.var["is_de"] = np.arange(n_genes) % 10 == 0
    adata.layers["excess_zero"] = sparse.csr_array((counts.toarray() == 0) & (np.arange(n_genes) % 10 == 0))
    return adata


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cells", type=int, default=100)
    parser.add_argument("--genes", type=int, default=2000)
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--dense", action="store_true")
    parser.add_argument("--again", action="store_true")
    parser.add_argument(
        "--only", default="", help="the first fit always runs; some calls need others before them"
    )
    options = parser.parse_args()

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])
    plt.switch_backend("Agg")
    sc.settings.verbosity, events = "error", []
    jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: events.append(event))
    objects = [
        simulated(
            round(options.cells * share), round(options.genes * share), options.groups, options.dense, seed
        )
        for seed, share in enumerate((1, 0.98)[: 1 + options.again])
    ]

    def measured(call, adata: ad.AnnData) -> str:
        events.clear()
        start = time.process_time()
        call(adata)
        return f"{time.process_time() - start:.1f} ({sum('backend_compile' in event for event in events)})"

    print("| Call |" + " CPU s |" * len(objects) + "\n|---|" + "---|" * len(objects))
    for index, (name, call) in enumerate(CALLS.items()):
        if index == 0 or re.search(options.only, name):
            print(f"| `{name}` | {' | '.join(measured(call, adata) for adata in objects)} |", flush=True)


if __name__ == "__main__":
    main()
