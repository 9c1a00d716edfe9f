"""The decisions that `rank_genes_weighted` makes when `sample_key` and `clustered` are None.

python benchmarks/defaults.py labels    # how well stored clusterings, graphs and embeddings reproduce labels
python benchmarks/defaults.py donors    # discoveries between random arms of real donors
python benchmarks/defaults.py overhead  # CPU seconds of the decisions and the plan
"""

import argparse
import time
import timeit
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse
from sklearn.cluster import KMeans

import zinbwave as zw
from zinbwave._anndata.read.annotations import read_annotations
from zinbwave._de.engines import DEFAULT
from zinbwave._design import clusterings
from zinbwave._design.arguments import DesignArguments
from zinbwave._design.crosstab import encode_column
from zinbwave._design.plan import Plan
from zinbwave._design.replicates import choose_replicates

REAL_LABELS = {
    "pbmc3k": ["cell_type"],
    "pancreas": ["cell_type", "phase"],
    "kang_ifnb": ["cell_type", "condition", "donor"],
    "velmeshev_astro": ["diagnosis", "donor"],
    "campbell": ["sex"],
    "islam_sim": ["group"],
    "tenx_sim": ["group"],
}


def run_leiden(adata: ad.AnnData, resolution: float) -> np.ndarray:
    sc.tl.leiden(adata, resolution=resolution, flavor="igraph", n_iterations=2)
    return encode_column(adata.obs["leiden"])


def preprocess(adata: ad.AnnData) -> ad.AnnData:
    adata = ad.AnnData(sparse.csr_matrix(adata.X, dtype=np.float32), adata.obs)
    sc.pp.filter_genes(adata, min_cells=3)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=min(1000, adata.n_vars), subset=True)
    sc.pp.pca(adata, 30)
    sc.pp.neighbors(adata, transformer="sklearn")
    return adata


def iterate_labels(options: argparse.Namespace) -> Iterator[tuple[str, ad.AnnData, np.ndarray]]:
    """Each kind of labels, with an object whose "leiden" is another run than any that made them."""
    rng = np.random.default_rng(options.seed)
    for cell_count in (300, 1500, 5000):
        means = np.outer(rng.lognormal(0, 0.3, cell_count), np.append(8, rng.lognormal(-1, 1.2, 999)))
        guides = rng.integers(2, size=cell_count)
        means[guides == 1, 0] /= 4
        adata = preprocess(ad.AnnData(rng.poisson(means * rng.gamma(4, 0.25, means.shape))))
        clusters, k_means = run_leiden(adata, 0.8), KMeans(5, random_state=options.seed)
        run_leiden(adata, 1.5)
        yield "noise: Leiden", adata, clusters
        yield "noise: Leiden merged into two", adata, clusters % 2
        for count in (10, 30):
            yield "noise: k-means", adata, k_means.fit_predict(adata.obsm["X_pca"][:, :count])
        yield "noise: a label that lowers one gene", adata, guides
        yield "noise: random", adata, rng.integers(4, size=cell_count)
    for name, columns in REAL_LABELS.items():
        adata = preprocess(ad.read_h5ad(options.data / f"{name}.h5ad"))
        run_leiden(adata, 1.0)
        yield from ((f"{name}: {column}", adata, encode_column(adata.obs[column])) for column in columns)


def report_labels(options: argparse.Namespace) -> None:
    rows = []
    for kind, adata, codes in iterate_labels(options):
        cells, graph = np.flatnonzero(codes >= 0), sparse.csr_array(adata.obsp["connectivities"])
        rows.append(
            {
                "labels": kind,
                "nesting": clusterings.compute_nesting(encode_column(adata.obs["leiden"]), codes),
                "graph": clusterings.compute_graph_kappa(graph, codes, cells),
                "centroid": clusterings.compute_centroid_kappa(adata.obsm["X_pca"], codes, cells),
            }
        )
    print(pd.DataFrame(rows).groupby("labels", sort=False).agg(["min", "max"]).round(2).to_string())


def report_donors(options: argparse.Namespace) -> None:
    rng = np.random.default_rng(options.seed)
    astrocytes = ad.read_h5ad(options.data / "velmeshev_astro.h5ad")
    astrocytes = astrocytes[astrocytes.obs["diagnosis"] == astrocytes.obs["diagnosis"].iloc[0]]
    monocytes = ad.read_h5ad(options.data / "kang_controls.h5ad")
    monocytes = monocytes[monocytes.obs["cell_type"] == "CD14+ Monocytes"]
    for name, cells, sizes in (
        ("astrocytes", astrocytes, (4, 4)),
        ("astrocytes", astrocytes, (1, 5)),
        ("monocytes", monocytes, (1, 4)),
    ):
        donors, rows = cells.obs["donor"].value_counts().loc[lambda counts: counts >= 10].index, []
        for _ in range(options.draws):
            drawn = rng.choice(donors, sum(sizes), replace=False)
            adata = cells[cells.obs["donor"].isin(drawn)].copy()
            adata.obs = adata.obs[["donor"]].assign(arm=adata.obs["donor"].isin(drawn[: sizes[0]]))
            zw.tl.rank_genes_weighted(adata, "arm", reference=False)
            table = zw.get.de_table(adata)
            rows.append([(table["pvals_adj"] < 0.05).sum(), (table["pvals"].dropna() < 0.05).mean()])
        counts, levels = np.transpose(rows)
        print(
            f"{name}, {sizes[0]} v {sizes[1]}: discoveries in {np.count_nonzero(counts)} of {options.draws} draws, "
            f"median {np.median(counts):.0f}, at most {counts.max():.0f}; p < 0.05 in {levels.mean():.1%}",
            flush=True,
        )


def report_overhead(options: argparse.Namespace) -> None:

    rng, cell_count = np.random.default_rng(options.seed), 100_000
    for group_count in (30, 1000):
        level_counts = {"group": group_count, "donor": 12, "batch": 4, "phase": 3, "leiden": 25}
        obs = pd.DataFrame(
            {
                name: pd.Categorical(rng.integers(count, size=cell_count))
                for name, count in level_counts.items()
            }
        )
        obs = obs.assign(n_genes=rng.poisson(2000, cell_count), pct_mt=rng.random(cell_count)).rename(
            index=str
        )
        adata = ad.AnnData(obs=obs, obsm={"X_pca": rng.standard_normal((cell_count, 50), np.float32)})
        adata.obsp["connectivities"] = sparse.random_array(
            (cell_count,) * 2, density=2e-4, format="csr", dtype=np.float32, rng=rng
        )
        annotations, asked = read_annotations(adata), DesignArguments("group", min_cells=10)
        steps = {
            "unit": partial(choose_replicates, annotations, asked),
            "cross-fitting": partial(clusterings.choose_clustering, annotations, asked, DEFAULT, None),
            "plan": partial(Plan.checked, annotations, asked, DEFAULT),
        }
        seconds = {
            name: min(timeit.repeat(step, timer=time.process_time, number=1, repeat=3))
            for name, step in steps.items()
        }
        print(
            f"{cell_count:,} cells, {group_count:,} groups:",
            *(f"{name} {value:.3f} s" for name, value in seconds.items()),
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    reports = {"labels": report_labels, "donors": report_donors, "overhead": report_overhead}
    parser.add_argument("part", choices=reports)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    options = parser.parse_args()
    sc.settings.verbosity = 0
    warnings.simplefilter("ignore")
    reports[options.part](options)


if __name__ == "__main__":
    main()
