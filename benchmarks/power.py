"""Power and false discoveries where the truth is known, and the markers of real cell types.

python benchmarks/power.py DATA_FOLDER [simulations] [thinned] [markers] [depth] [coverage]
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData, read_h5ad
from scipy import sparse, special

import zinbwave as zw

METHODS = {
    "default": {},
    "edgeR, published": {"method": "edger", "calibrate": False},
}
MARKERS = {
    "B": "CD79A",
    "NK": "GZMB",
    "DC": "FCER1A",
    "CD14+ Mono": "CD14",
    "Platelet": "PF4",
    "stim": "CXCL10",
}
SEEDS = (1, 2, 3)
CALIBRATED_METHODS = ("zinb", "edger", "deseq2", "voom")
#: The real data that are thinned, and how many cells go on each side.
THINNED = {"pbmc3k": 300, "velmeshev": 300, "usoskin": 75, "cellbench_dropseq": 105}
#: Group sizes, the share of DE genes, whether they all rise, and each group's dispersion multiple.
SCENARIOS = {
    "10% DE, 50 v 50": ((50, 50), 0.1, False, (1, 1)),
    "30% DE, all up": ((50, 50), 0.3, True, (1, 1)),
    "1:5, small group twice as dispersed": ((50, 250), 0.1, False, (2, 1)),
    "1:5, large group twice as dispersed": ((50, 250), 0.1, False, (1, 2)),
}


def simulate(scenario: str, dropouts: bool, seed: int, n_genes: int = 4000) -> AnnData:
    """Reads with dropouts, or sparse UMI counts without."""
    sizes, de_share, all_up, spread = SCENARIOS[scenario]
    rng, group = np.random.default_rng(seed), np.repeat([0, 1], sizes)
    is_de = rng.random(n_genes) < de_share
    change = is_de * rng.uniform(0.5, 1.5, n_genes) * (1 if all_up else rng.choice([-1, 1], n_genes))
    log_mu = rng.normal(2 if dropouts else -0.7, 1.4, n_genes) + rng.normal(0, 0.4, (len(group), 1))
    dispersion = np.outer(np.take(spread, group), rng.lognormal(-0.7, 0.4, n_genes))
    counts = rng.poisson(
        rng.gamma(1 / dispersion, np.exp(log_mu + np.outer(group == 0, change)) * dispersion)
    )
    if dropouts:
        logit_pi = rng.normal(-0.7, 1, n_genes) + rng.normal(0, 0.5, (len(group), 1))
        counts *= rng.random(counts.shape) > special.expit(logit_pi)
    adata = AnnData(sparse.csr_matrix(counts))
    adata.obs["group"], adata.var["is_de"] = np.take(["a", "b"], group), is_de
    return adata


def rates(adata: AnnData) -> pd.Series:
    """TPR and FDP of each method, at a nominal FDR of 5%."""
    first, true = sorted(set(adata.obs["group"]))[0], adata.var["is_de"].astype(bool)
    tables = {}
    for label, arguments in METHODS.items():
        if arguments.get("calibrate") is False:
            zw.tl.fit_zinbwave(adata, n_comps=0, store_weights=False)
        zw.tl.rank_genes_weighted(adata, "group", groups=first, **arguments)
        tables[label] = zw.get.de_table(adata)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.tl.rank_genes_groups(adata, "group", method="wilcoxon", tie_correct=True)
    tables["Wilcoxon"] = sc.get.rank_genes_groups_df(adata, first)
    values = {}
    for label, table in tables.items():
        found = table.set_index("names")["pvals_adj"][adata.var_names] < 0.05
        values[label, "TPR"], values[label, "FDP"] = (
            found[true].mean(),
            (found & ~true).sum() / max(found.sum(), 1),
        )
    return pd.Series(values)


def simulations(folder: Path) -> None:
    rows = {name: rates(read_h5ad(folder / f"{name}.h5ad")) for name in ("islam_sim", "tenx_sim")}
    for scenario in SCENARIOS:
        for kind in ("reads", "UMIs"):
            rows[f"{kind}: {scenario}"] = sum(
                rates(simulate(scenario, kind == "reads", seed)) for seed in SEEDS
            ) / len(SEEDS)
    print(pd.DataFrame(rows).T.round(3).to_string())


def thin(source: AnnData, size: int, seed: int) -> AnnData:
    """Real cells with random labels. A tenth of the genes keep 25% to 60% of their counts on one side or the other."""
    rng = np.random.default_rng(seed)
    counts = source.X[rng.choice(source.n_obs, 2 * size, replace=False)].tocoo()
    is_de, side = rng.random(source.n_vars) < 0.1, rng.integers(2, size=source.n_vars)
    kept = np.where(is_de, rng.uniform(0.25, 0.6, source.n_vars), 1)
    hit = counts.row // size == side[counts.col]
    counts.data = rng.binomial(counts.data.astype(int), np.where(hit, kept[counts.col], 1))
    adata = AnnData(counts.tocsr())
    adata.obs["group"], adata.var["is_de"] = np.repeat(["a", "b"], size), is_de
    return adata


def thinned(folder: Path) -> None:
    rows = {}
    for name, size in THINNED.items():
        source = read_h5ad(folder / f"{name}.h5ad")
        rows[name] = sum(rates(thin(source, size, seed)) for seed in SEEDS) / len(SEEDS)
    print(pd.DataFrame(rows).T.round(3).to_string())


def clear_markers(adata: AnnData, column: str, group: str) -> pd.Series:
    """The signs of the genes detected in 40 points more of one side's cells, with a fourfold mean the same way."""
    scaled = sparse.diags_array(1 / np.ravel(adata.X.sum(1))) @ adata.X
    sides = [(adata.obs[column] == group).to_numpy() == side for side in (True, False)]
    seen, mean = ([np.ravel(values[side].mean(0)) for side in sides] for values in (scaled > 0, scaled))
    up, down = ((seen[a] - seen[b] >= 0.4) & (mean[a] >= 4 * mean[b]) for a, b in ((0, 1), (1, 0)))
    return pd.Series(up.astype(int) - down, adata.var_names)[up | down]


def markers(folder: Path) -> None:
    blood, kang = (read_h5ad(folder / f"{name}.h5ad") for name in ("pbmc3k", "kang_ifnb"))
    studies = {
        "pbmc3k": (blood[blood.obs["cell_type"].notna()].copy(), "cell_type"),
        "kang_ifnb monocytes": (kang[kang.obs["cell_type"] == "CD14 Mono"].copy(), "condition"),
    }
    for name, (adata, column) in studies.items():
        sizes = adata.obs[column].value_counts(sort=False)
        groups = sizes.index[-1:] if len(sizes) == 2 else sizes.index
        clear = pd.concat({group: clear_markers(adata, column, group) for group in groups})
        for method in CALIBRATED_METHODS:
            zw.tl.rank_genes_weighted(adata, column, method=method, sample_key=False, clustered=False)
            table = zw.get.de_table(adata).astype({"group": str, "names": str})
            table = table.assign(rank=table.groupby("group").cumcount() + 1).set_index(["group", "names"])
            own = table.loc[clear.index]
            found = own["pvals_adj"] < 0.05
            wrong = found & (np.sign(own["logfoldchanges"]) != clear)
            counted = pd.DataFrame({"clear": 1, "lost": ~found, "wrong sign": wrong}).groupby(level=0).sum()
            print(f"\n{name}, {method}\n{counted.assign(cells=sizes).T.to_string()}")
            known = table.loc[table.index.intersection(list(MARKERS.items()))]
            print("ranks:", known["rank"].droplevel(0).to_dict())


def thin_one_side(counts: sparse.csr_matrix, kept: np.ndarray, rng: np.random.Generator) -> AnnData:
    """Random labels. Group "a" keeps each count of a gene with the probability `kept`."""
    counts, is_thinned = counts.tocoo(), rng.random(counts.shape[0]) < 0.5
    counts.data = rng.binomial(counts.data.astype(int), np.where(is_thinned[counts.row], kept[counts.col], 1))
    adata = AnnData(counts.tocsr())
    adata.obs["group"] = np.where(is_thinned, "a", "b")
    return adata[np.ravel(adata.X.sum(1)) > 0].copy()


def measure_unequal_depths(directory: Path) -> None:
    """Mixed cell types, and their 2,500 best-detected genes. One side is shallower, and 4% of the genes are halved in it."""
    rows = []
    for name, side_size in (("kang_controls", 1000), ("kang_controls", 4000), ("velmeshev", 1800)):
        source = read_h5ad(directory / f"{name}.h5ad").X
        source = source[:, np.sort(np.argsort(-source.getnnz(0))[:2500])]
        for ratio, seed in product((2, 3, 5), range(100, 110)):
            rng = np.random.default_rng([seed, ratio])
            cells, is_de = rng.choice(source.shape[0], 2 * side_size, replace=False), rng.random(2500) < 0.04
            adata = thin_one_side(source[cells], np.where(is_de, 0.5, 1) / ratio, rng)
            for method in CALIBRATED_METHODS[: None if seed == 100 and ratio == 5 else 1]:
                zw.tl.rank_genes_weighted(adata, "group", groups="a", method=method)
                is_found = zw.get.de_table(adata).set_index("names")["pvals_adj"][adata.var_names] < 0.05
                fdp = (is_found & ~is_de).sum() / max(is_found.sum(), 1)
                rows.append((f"{name}, {side_size}", ratio, seed, method, is_found[is_de].mean(), fdp))
    table = pd.DataFrame(rows, columns=["cells", "ratio", "seed", "method", "TPR", "FDP"])
    print(table.query("method == 'zinb'").pivot_table(["TPR", "FDP"], "cells", "ratio").round(3).to_string())
    print("FDP of each method, in one draw:")
    print(
        table.query("seed == 100 and ratio == 5").pivot_table("FDP", "cells", "method").round(3).to_string()
    )


def measure_coverage(directory: Path) -> None:
    """Of 95% intervals, for the tenth of the genes that are thinned on one side and have a mean count of 0.05."""
    settings = ("kang_controls", "CD14+ Monocytes", 600), ("pbmc3k", None, 600), ("usoskin", None, 150)
    for (name, cell_type, n_cells), log_change in product(settings, (-1, -3)):
        source, rng = read_h5ad(directory / f"{name}.h5ad"), np.random.default_rng(0)
        counts = source.X if cell_type is None else source[source.obs["cell_type"] == cell_type].X
        counts = counts[rng.choice(counts.shape[0], n_cells, replace=False)]
        is_de = (rng.random(source.n_vars) < 0.1) & (np.ravel(counts.mean(0)) >= 0.05)
        adata, results = thin_one_side(counts, np.where(is_de, 2.0**log_change, 1), rng), []
        for method in CALIBRATED_METHODS:
            zw.tl.rank_genes_weighted(adata, "group", groups="a", method=method)
            table = zw.get.de_table(adata).set_index("names").loc[adata.var_names[is_de]]
            is_covered = (table["logfoldchanges"] - log_change).abs() < 1.96 * table["lfc_se"]
            results.append(f"{method} {table['logfoldchanges'].mean():.2f}, {is_covered.mean():.3f}")
        print(
            f"{name}, log2 fold change {log_change}; mean estimate, coverage:", "; ".join(results), flush=True
        )


if __name__ == "__main__":
    sc.settings.verbosity = "error"
    parts = {"simulations": simulations, "thinned": thinned, "markers": markers}
    parts |= {"depth": measure_unequal_depths, "coverage": measure_coverage}
    for part in sys.argv[2:] or parts:
        parts[part](Path(sys.argv[1]))
