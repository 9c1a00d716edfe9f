"""Tests across donors: false discoveries and power on random arms of real donors, null slopes, and speed.

    python benchmarks/donors.py DATA_FOLDER {arms,slopes,speed,scale} [--draws 30] [--seed 0] [--methods ...]

edgeR 5 (edgepython) runs beside ours if it is installed: `filterByExpr`, TMM and a robust quasi-likelihood test.
"""

import argparse
import importlib.util
import resource
import time
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from scale import write_counts
from scipy import sparse, stats

import zinbwave as zw

#: Data set, the cells, and the donors in each arm.
ARMS = [
    ("kang_ifnb", "cell_type == 'CD14 Mono' and condition == 'ctrl'", 3),
    ("kang_ifnb", "cell_type == 'CD14 Mono' and condition == 'ctrl'", 4),
    ("kang_ifnb", "cell_type == 'CD4 Memory T' and condition == 'stim'", 3),
    *(("velmeshev", "cell_type == 'Microglia'", size) for size in (3, 4, 6, 9)),
    ("velmeshev", "cell_type == 'Endothelial'", 5),
    ("velmeshev", "cell_type.notna()", 10),
]
THINNED_SHARE, KEPT_COUNTS = 0.1, 0.25


def read(folder: Path, name: str, cells: str) -> ad.AnnData:
    """With the donors that have ten such cells."""
    adata = ad.read_h5ad(folder / f"{name}.h5ad")
    adata = adata[adata.obs.eval(cells) & adata.obs["donor"].notna()]
    return adata[adata.obs.groupby("donor")["donor"].transform("size") >= 10].copy()


def ours(adata: ad.AnnData, method: str, **arguments) -> pd.DataFrame:
    zw.tl.rank_genes_weighted(adata, sample_key="donor", method=method, **arguments)
    return zw.get.de_table(adata).set_index("names").loc[adata.var_names, ["pvals", "pvals_adj"]]


def edger_4(adata: ad.AnnData) -> pd.DataFrame:
    import edgepython as ep

    sums = sc.get.aggregate(adata, ["donor", "arm"], "sum")
    counts, arm = sums.layers["sum"].T.astype(float), sums.obs["arm"].cat.codes.to_numpy()
    kept = np.asarray(ep.filter_by_expr(counts, group=arm))
    fit = ep.glm_ql_fit(
        ep.calc_norm_factors(ep.make_dgelist(counts[kept])), np.column_stack([arm * 0 + 1, arm]), robust=True
    )
    pvalues = ep.glm_ql_ftest(fit)["table"]["PValue"].to_numpy()
    table = pd.DataFrame(
        {"pvals": pvalues, "pvals_adj": stats.false_discovery_control(pvalues)}, adata.var_names[kept]
    )
    return table.reindex(adata.var_names)


def thinned(adata: ad.AnnData, rng: np.random.Generator) -> tuple[ad.AnnData, np.ndarray]:
    """A tenth of the genes lose three quarters of their counts, each in one arm or the other."""
    changed, arm = rng.random(adata.n_vars) < THINNED_SHARE, rng.integers(2, size=adata.n_vars)
    entries = sparse.coo_array(adata.X)
    hit = changed[entries.col] & (arm[entries.col] == adata.obs["arm"].cat.codes.to_numpy()[entries.row])
    entries.data = rng.binomial(entries.data.astype(int), np.where(hit, KEPT_COUNTS, 1))
    return ad.AnnData(entries.tocsr(), adata.obs, adata.var), changed


def power(table: pd.DataFrame, changed: np.ndarray) -> dict[str, float]:
    found = table["pvals_adj"].to_numpy() < 0.05
    return {
        "true discoveries": (found & changed).sum(),
        "FDP": (found & ~changed).sum() / max(found.sum(), 1),
    }


def arms(options: argparse.Namespace) -> None:
    methods = {
        name: lambda adata, name=name: ours(adata, name, groupby="arm", groups="b")
        for name in options.methods
    }
    if "edger" in methods and importlib.util.find_spec("edgepython"):
        methods["edgeR 5"] = edger_4
    else:
        print("edgeR 5 is left out: it runs beside edger, if edgepython is installed")
    for name, cells, size in ARMS:
        whole, rng, rows = read(options.data, name, cells), np.random.default_rng(options.seed), []
        if "zinb" in methods:
            zw.tl.fit_zinbwave(whole, n_comps=0, store_weights=False)
        for _ in range(options.draws):
            donors = rng.permutation(whole.obs["donor"].unique().to_numpy())[: 2 * size]
            adata = whole[whole.obs["donor"].isin(donors)].copy()
            adata.obs["arm"] = pd.Categorical(np.where(adata.obs["donor"].isin(donors[:size]), "a", "b"))
            spiked, changed = thinned(adata, rng)
            for method, test in methods.items():
                null = test(adata)
                row = {
                    "any discovery": (null["pvals_adj"] < 0.05).any(),
                    "p < 0.05": (null["pvals"].dropna() < 0.05).mean(),
                }
                rows.append(
                    {"method": method} | row | (power(test(spiked), changed) if "edge" in method else {})
                )
        print(f"{name}, {cells}, {size} v {size}")
        print(pd.DataFrame(rows).groupby("method", sort=False).mean().round(3).to_string(), flush=True)


def slopes(options: argparse.Namespace) -> None:
    """Real cells get a random pseudotime. Thinning gives every gene a slope in each donor, and some genes a shared one."""
    rng = np.random.default_rng(options.seed)
    for name, cells in ((ARMS[0][:2]), (ARMS[3][:2])):
        whole = read(options.data, name, cells)
        for spread in (0, 0.3, 1):
            rows = []
            for _ in range(options.draws):
                donors = rng.permutation(whole.obs["donor"].unique().to_numpy())[:8]
                adata = whole[whole.obs["donor"].isin(donors)].copy()
                adata.obs["pseudotime"] = time = rng.random(adata.n_obs)
                changed = rng.random(adata.n_vars) < THINNED_SHARE / 2
                slope = rng.normal(0, spread, (8, adata.n_vars)) + 2 * changed * rng.choice(
                    [-1, 1], adata.n_vars
                )
                entries = sparse.coo_array(adata.X)
                own = slope[adata.obs["donor"].cat.codes.to_numpy()[entries.row], entries.col]
                entries.data = rng.binomial(
                    entries.data.astype(int), np.exp(own * time[entries.row] - own.clip(0))
                )
                adata.X = entries.tocsr()
                table = ours(adata, "edger", design="~ pseudotime")
                null = table[~changed].dropna()["pvals"]
                rows.append(
                    {f"p < {level}": (null < level).mean() for level in (0.05, 0.001)} | power(table, changed)
                )
            print(f"{name}, slopes with a standard deviation of {spread} between 8 donors")
            print(pd.DataFrame(rows).mean().round(4).to_dict(), flush=True)


def timed(label: str, adata: ad.AnnData, *groupby: str, **arguments) -> None:
    test = zw.tl.rank_genes_weighted  # imported now
    start = time.perf_counter()
    test(adata, *groupby, sample_key="donor", **arguments)
    seconds, n_tested = time.perf_counter() - start, zw.get.de_table(adata)["pvals"].count()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{label}: {seconds:.2f} s, {1000 * seconds / n_tested:.3f} ms for each of {n_tested:,} tests; peak {peak:.1f} GB"
    )


def speed(options: argparse.Namespace) -> None:
    adata = ad.read_h5ad(options.data / "kang_ifnb.h5ad")
    adata.obs["score"] = np.random.default_rng(0).random(adata.n_obs)
    for call in ("first", "second"):
        timed(f"all cell types, {call} call", adata, "condition", reference="ctrl", split_by="cell_type")
    timed("a slope in all cells", adata, design="~ score")


def scale(options: argparse.Namespace) -> None:
    """Paired donors of 1,000 cells each and 15,000 genes, read from the files of scale.py."""
    for n_cells in (100_000, 1_000_000):
        if not (path := options.data / f"atlas_{n_cells}x15000_30.h5ad").exists():
            write_counts(path, n_cells, 15_000, 30)
        adata, cells = ad.read_h5ad(path, backed="r"), np.arange(n_cells)
        adata.obs["donor"], adata.obs["condition"] = pd.Categorical(cells // 1000), pd.Categorical(cells % 2)
        timed(f"{n_cells // 1000:,} donors", adata, "condition", groups="1")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("measure", choices=["arms", "slopes", "speed", "scale"])
    parser.add_argument("--draws", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", default=["edger", "deseq2", "voom", "zinb"])
    options = parser.parse_args()
    sc.settings.verbosity = "error"
    warnings.filterwarnings("ignore", "Tests were skipped")
    globals()[options.measure](options)


if __name__ == "__main__":
    main()
