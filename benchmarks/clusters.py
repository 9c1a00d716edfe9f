"""Markers after clustering: in noise, where there are none, and in real clusters, which must keep theirs.

    python benchmarks/clusters.py noise [--cells 200 2000 20000] [--draws 10] [--data ../shared/data]
    python benchmarks/clusters.py random [--draws 10] [--data ../shared/data]
    python benchmarks/clusters.py real [--data ../shared/data]

Noise is simulated, or one type of real cells with each gene shuffled within tenths of depth. `random` gives
random labels to real cells of several types, whose structure the cross-fitted labels must not follow.
"""

import argparse
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse

import zinbwave as zw


def with_leiden(adata: ad.AnnData, scale: bool, resolution: float = 1.0) -> ad.AnnData:
    """Scanpy's usual steps, on a copy."""
    work = ad.AnnData(sparse.csr_matrix(adata.X, dtype=np.float32, copy=True))
    sc.pp.filter_genes(work, min_cells=3)
    sc.pp.normalize_total(work)
    sc.pp.log1p(work)
    sc.pp.highly_variable_genes(work, n_top_genes=min(2000, work.n_vars), subset=True)
    if scale:
        sc.pp.scale(work, max_value=10)
    sc.pp.pca(work, n_comps=min(30, work.n_vars - 1))
    sc.pp.neighbors(work, transformer="sklearn")
    sc.tl.leiden(work, resolution=resolution, flavor="igraph", n_iterations=2)
    adata.obs["leiden"], adata.uns["leiden"] = work.obs["leiden"].array, work.uns["leiden"]
    return adata


def simulated(n_cells: int, rng: np.random.Generator) -> np.ndarray:
    mean = np.exp(rng.normal(0, 0.35, (n_cells, 1)) + rng.normal(-1, 1.2, rng.choice([300, 1000])))
    return rng.poisson(rng.gamma(2, mean / 2))


def shuffled(real: np.ndarray, n_cells: int, rng: np.random.Generator) -> np.ndarray:
    counts = real[rng.choice(len(real), n_cells, replace=n_cells > len(real))]
    for cells in np.array_split(np.argsort(counts.sum(1)), 10):
        counts[cells] = rng.permuted(counts[cells], axis=0)
    return counts


def run_both_tests(adata: ad.AnnData, groupby: str) -> list[pd.DataFrame]:
    """Without and with `clustered`."""
    results = []
    for clustered in (False, True):
        zw.tl.rank_genes_weighted(adata, groupby, clustered=clustered, sample_key=False)
        results.append(zw.get.de_table(adata).set_index(["group", "names"]).sort_index())
    return results


def run_noise(options: argparse.Namespace) -> None:
    sources = {"simulated": simulated}
    if (path := options.data / "kang_controls.h5ad").exists():
        real = ad.read_h5ad(path)
        real = real[real.obs["cell_type"] == "CD14+ Monocytes"].X.toarray()[:, ::2]
        sources["shuffled"] = lambda n_cells, rng: shuffled(real, n_cells, rng)
    for name, source in sources.items():
        for n_cells in options.cells:
            rows = []
            for draw in range(options.draws):
                counts = source(n_cells, np.random.default_rng([options.seed, draw, n_cells]))
                adata = with_leiden(ad.AnnData(sparse.csr_matrix(counts)), scale=draw % 2 == 0)
                plain, cross_fitted = run_both_tests(adata, "leiden")
                n_markers = [(each["pvals_adj"] < 0.05).sum() for each in (plain, cross_fitted)]
                rows.append([n_markers[0], n_markers[1] > 0, (cross_fitted["pvals"].dropna() < 0.05).mean()])
            markers, any_found, level = np.mean(rows, axis=0)
            print(
                f"{name}, {n_cells:,} cells: {markers:.0f} markers without `clustered`; with it, any in "
                f"{any_found * len(rows):.0f} of {len(rows)}, and p < 0.05 in {level:.1%}",
                flush=True,
            )


def run_real(options: argparse.Namespace) -> None:
    for name in ("pbmc3k", "kang_ifnb"):
        adata = with_leiden(ad.read_h5ad(options.data / f"{name}.h5ad"), scale=True)
        for groupby in ("cell_type", "leiden"):
            plain, cross_fitted = run_both_tests(adata, groupby)
            before, after = plain["pvals_adj"] < 0.05, cross_fitted["pvals_adj"] < 0.05
            gap = plain["pct_group"] - plain["pct_reference"]
            clear = before & (gap.abs() >= 0.4) & (plain["logfoldchanges"] * np.sign(gap) >= 2)
            print(
                f"{name}, {groupby}: {before.sum():,} discoveries become {after.sum():,}, and {after[before].mean():.1%} "
                f"of them stay; so do {after[clear].sum()} of {clear.sum()} clear markers",
                flush=True,
            )


def run_random(options: argparse.Namespace) -> None:
    source = ad.read_h5ad(options.data / "pbmc3k.h5ad")
    counts = source.X[:, np.ravel(source.X.sum(0)) > 400]
    for n_cells, n_clusters in ((130, 4), (130, 20), (2700, 8), (2700, 30)):
        has_markers = []
        for draw in range(options.draws):
            cells = np.random.default_rng([options.seed, draw]).permutation(source.n_obs)[:n_cells]
            adata = ad.AnnData(counts[cells])
            adata.obs["label"] = pd.Categorical((np.arange(n_cells) % n_clusters).astype(str))
            has_markers.append(
                [(table["pvals_adj"] < 0.05).any() for table in run_both_tests(adata, "label")]
            )
        plain, cross_fitted = np.sum(has_markers, 0)
        print(
            f"{n_cells:,} cells, {n_clusters} labels: any marker in {plain} of {options.draws} without `clustered`, "
            f"and in {cross_fitted} with it",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["noise", "random", "real"])
    parser.add_argument("--cells", type=int, nargs="+", default=[200, 2000, 20_000])
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    sc.settings.verbosity = 0
    {"noise": run_noise, "random": run_random, "real": run_real}[options.part](options)


if __name__ == "__main__":
    main()
