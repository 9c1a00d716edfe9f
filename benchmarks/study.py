"""The steps of a study after the test: pooled effects, abundance and gene sets, on real donors; and their speed.

    python benchmarks/study.py DATA_DIRECTORY {pooling,pooling-null,abundance,gene-sets,speed} [--draws 20] [--seed 1]

Donors are assigned to two arms at random, and known effects are made by thinning counts or cells in one arm.
`speed` times PyDESeq2 too, if `--peer-python` has it installed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import io, sparse

import zinbwave as zw

DATASETS = ("kang_ifnb", "velmeshev")
ALPHA, CHANGED_FRACTION = 0.05, 0.1
INTERFERON_SET = "HALLMARK_INTERFERON_ALPHA_RESPONSE"
#: The fraction of the changed genes that change in all cell types. Each of the others changes in one.
SHARED_FRACTIONS = {"all types": 1, "one type": 0, "half and half": 0.5}
TYPE_COUNT, DONOR_COUNT, GENE_COUNT, CELLS_PER_SAMPLE = 30, 100, 15_000, 12


def read_dataset(directory: Path, name: str) -> ad.AnnData:
    adata = ad.read_h5ad(directory / f"{name}.h5ad")
    return adata[adata.obs["donor"].notna()].copy()


def assign_arms(obs: pd.DataFrame, rng: np.random.Generator, paired: bool = False) -> pd.DataFrame:
    """With `paired`, each donor's two conditions are assigned to the two arms at random."""
    donors, names = pd.factorize(obs["donor"])
    codes = (rng.permutation(len(names)) % 2)[donors]
    if paired:
        codes = rng.integers(2, size=len(names))[donors] ^ pd.factorize(obs["condition"])[0]
    return obs[["donor", "cell_type"]].assign(arm=pd.Categorical.from_codes(codes, ["a", "b"]))


def run_test(counts: sparse.sparray, obs: pd.DataFrame, genes: pd.Index) -> ad.AnnData:
    adata = ad.AnnData(counts, obs, pd.DataFrame(index=genes))
    zw.tl.rank_genes_weighted(adata, "arm", reference="a", sample_key="donor", split_by="cell_type")
    return adata


def measure_pooling_draw(
    adata: ad.AnnData, shared_fraction: float, fold_change: int, rng: np.random.Generator
) -> dict[str, int]:
    obs, gene_count = assign_arms(adata.obs, rng), adata.n_vars
    types = obs["cell_type"].cat
    is_changed = rng.random(gene_count) < CHANGED_FRACTION
    truth = np.zeros((gene_count, len(types.categories)), bool)
    truth[is_changed, rng.choice(types.codes, is_changed.sum())] = True
    truth[is_changed & (rng.random(gene_count) < shared_fraction)] = True
    entries, thinned_arm = sparse.coo_array(adata.X), rng.integers(2, size=gene_count)
    is_thinned = truth[entries.col, types.codes.to_numpy()[entries.row]]
    is_thinned &= thinned_arm[entries.col] == obs["arm"].cat.codes.to_numpy()[entries.row]
    entries.data = rng.binomial(entries.data.astype(int), np.where(is_thinned, 1 / fold_change, 1))
    tested = run_test(entries.tocsr(), obs, adata.var_names)
    zw.tl.pool_effects(tested)

    table = zw.get.de_table(tested)
    genes = adata.var_names.get_indexer(table["names"])
    is_true, is_specific = (
        truth[genes, types.categories.get_indexer(table["split"])],
        truth.sum(1)[genes] == 1,
    )
    separate, pooled, by_svalue = (table[name].to_numpy() < ALPHA for name in ("pvals_adj", "lfsr", "svalue"))
    return {
        "separate true": (separate & is_true).sum(),
        "separate false": (separate & ~is_true).sum(),
        "pooled true": (pooled & is_true).sum(),
        "pooled false": (pooled & ~is_true).sum(),
        "s-value true": (by_svalue & is_true).sum(),
        "s-value false": (by_svalue & ~is_true).sum(),
        "specific called": len(set(genes[pooled & is_specific])),
        "specific called elsewhere": len(set(genes[pooled & is_specific & ~is_true])),
    }


def measure_pooling(options: argparse.Namespace, rng: np.random.Generator) -> None:
    rows = {}
    for name in options.datasets:
        adata = read_dataset(options.data, name)
        for scenario, shared_fraction in SHARED_FRACTIONS.items():
            for fold_change in (2, 4):
                draws = [
                    measure_pooling_draw(adata, shared_fraction, fold_change, rng)
                    for _ in range(options.draws)
                ]
                sums = pd.DataFrame(draws).sum()
                row = rows[name, scenario, fold_change] = {
                    "separate true": sums["separate true"] / options.draws
                }
                for rule in ("separate", "pooled", "s-value"):
                    true_count, false_count = sums[f"{rule} true"], sums[f"{rule} false"]
                    row[f"{rule} gain"] = true_count / max(sums["separate true"], 1)
                    row[f"{rule} FDP"] = false_count / max(true_count + false_count, 1)
                row["called elsewhere"] = sums["specific called elsewhere"] / max(sums["specific called"], 1)
    print(pd.DataFrame(rows).T.drop(columns="separate gain").round(3).to_string())


def measure_pooling_null(options: argparse.Namespace, rng: np.random.Generator) -> None:
    for name in options.datasets:
        adata, rows = read_dataset(options.data, name), []
        for _ in range(options.draws):
            tested = run_test(adata.X, assign_arms(adata.obs, rng), adata.var_names)
            zw.tl.pool_effects(tested)
            rows.append((zw.get.de_table(tested)[["pvals_adj", "lfsr"]] < ALPHA).any())
        print(
            f"{name}, draws of {options.draws} with a discovery in any type:",
            pd.DataFrame(rows).sum().to_dict(),
        )


def compare_abundance(obs: pd.DataFrame) -> pd.DataFrame:
    adata = ad.AnnData(obs=obs)
    zw.tl.compare_abundance(adata, "cell_type", groupby="arm", sample_key="donor")
    return zw.get.abundance_table(adata).set_index("names")


def measure_abundance(options: argparse.Namespace, rng: np.random.Generator) -> None:
    """Each of the four most frequent types loses three quarters of its cells in turn."""
    for name, paired in (
        ("kang_ifnb", True),
        ("kang_ifnb", False),
        ("kang_controls", False),
        ("velmeshev", False),
    ):
        all_cells, pvalues, rows = read_dataset(options.data, name).obs, [], []
        for _ in range(options.draws):
            obs = assign_arms(all_cells, rng, paired)
            pvalues += compare_abundance(obs)["pvals"].dropna().to_list()
            for cell_type in obs["cell_type"].value_counts().index[:4]:
                is_removed = (
                    (obs["cell_type"] == cell_type) & (obs["arm"] == "b") & (rng.random(len(obs)) < 0.75)
                )
                is_discovery = compare_abundance(obs[~is_removed])["pvals_adj"] < ALPHA
                fdp = is_discovery.drop(cell_type).sum() / max(is_discovery.sum(), 1)
                rows.append({"depleted": cell_type, "found": is_discovery[cell_type], "FDP": fdp})
        print(
            f"{name}, {'paired' if paired else 'unpaired'}: null p < 0.05 in {np.mean(np.less(pvalues, ALPHA)):.3f}"
        )
        print(pd.DataFrame(rows).groupby("depleted", sort=False).mean().round(3).to_string(), flush=True)


def measure_gene_sets(options: argparse.Namespace, rng: np.random.Generator) -> None:
    adata = read_dataset(options.data, "kang_ifnb")
    zw.tl.rank_genes_weighted(adata, "condition", reference="ctrl", sample_key="donor", split_by="cell_type")
    zw.tl.gsea(adata, options.data / "hallmark.gmt")
    print(
        zw.get.gsea(adata).query("gene_set == @INTERFERON_SET")[["split", "pvals_adj"]].to_string(index=False)
    )
    for name in options.datasets:
        adata, tables = read_dataset(options.data, name), []
        for draw in range(options.draws):
            tested = run_test(adata.X, assign_arms(adata.obs, rng), adata.var_names)
            for collection in ("hallmark", "xcell"):
                zw.tl.gsea(tested, options.data / f"{collection}.gmt")
                tables.append(zw.get.gsea(tested).assign(collection=collection, draw=draw))
        for collection, table in pd.concat(tables).groupby("collection"):
            has_discovery = table.groupby(["draw", "group"])["pvals_adj"].min() < ALPHA
            print(
                f"{name}, {collection}: p < 0.05 in {(table['pvals'] < ALPHA).mean():.4f}, p < 0.001 in "
                f"{(table['pvals'] < 0.001).mean():.4f}; a discovery in {has_discovery.sum()} of {len(has_discovery)} rankings",
                flush=True,
            )


def simulate_study(rng: np.random.Generator) -> ad.AnnData:
    """Donor effects are half shared between types. A tenth of the genes respond: in all types, a third or one."""
    log_rates, donor_effects = (
        rng.normal(-2.8, 1.5, GENE_COUNT),
        rng.normal(0, 0.2, (DONOR_COUNT, GENE_COUNT)),
    )
    effects = rng.normal(0, 0.7, GENE_COUNT) * (rng.random(GENE_COUNT) < CHANGED_FRACTION)
    extents, centers = rng.choice([1, 10, TYPE_COUNT], GENE_COUNT), rng.integers(TYPE_COUNT, size=GENE_COUNT)
    is_treated, blocks = np.arange(DONOR_COUNT) % 2, []
    for cell_type in range(TYPE_COUNT):
        log_means = (
            log_rates
            + rng.normal(0, 0.5, GENE_COUNT)
            + donor_effects
            + rng.normal(0, 0.2, donor_effects.shape)
        )
        log_means += np.outer(is_treated, effects * (cell_type // extents == centers // extents))
        means = np.repeat(np.exp(log_means), CELLS_PER_SAMPLE, axis=0)
        blocks.append(sparse.csr_array(rng.poisson(means).astype(np.float32)))
    types, donors = np.divmod(np.arange(TYPE_COUNT * DONOR_COUNT).repeat(CELLS_PER_SAMPLE), DONOR_COUNT)
    obs = pd.DataFrame({"cell_type": types, "donor": donors, "arm": np.where(is_treated[donors], "b", "a")})
    return ad.AnnData(sparse.vstack(blocks, "csr"), obs.astype(str).astype("category").rename(index=str))


def time_pydeseq2(sums: ad.AnnData, options: argparse.Namespace, directory: Path) -> float | None:
    """Return the mean seconds for one cell type's sums, or None if PyDESeq2 is not installed."""
    if subprocess.run([options.peer_python, "-c", "import pydeseq2"], capture_output=True).returncode:
        return None
    seconds, script = [], Path(__file__).with_name("peer_pydeseq2.py")
    for cell_type in sums.obs["cell_type"].unique()[: options.peer_types]:
        samples = sums[sums.obs["cell_type"] == cell_type]
        io.mmwrite(directory / "counts.mtx", sparse.coo_array(samples.X.T))
        samples.obs[["arm"]].to_csv(directory / "cells.csv", index=False)
        command = [options.peer_python, script, "pydeseq2", directory, str(options.cores), "~ arm"]
        seconds.append(float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1]))
    return float(np.mean(seconds))


def measure_speed(options: argparse.Namespace, rng: np.random.Generator) -> None:
    adata = simulate_study(rng)
    gene_sets = {f"set{index}": rng.choice(adata.var_names, 150, replace=False) for index in range(50)}
    arms = {"reference": "a", "sample_key": "donor"}

    def time_step(name: str, step: Callable[[], object]) -> float:
        start, cpu_start = time.perf_counter(), time.process_time()
        step()
        seconds = time.perf_counter() - start
        print(f"{name}: {seconds:.1f} s ({time.process_time() - cpu_start:.1f} s of CPU)", flush=True)
        return seconds

    steps = {
        "rank_genes_weighted": lambda: zw.tl.rank_genes_weighted(adata, "arm", split_by="cell_type", **arms),
        "pool_effects": lambda: zw.tl.pool_effects(adata),
        "compare_abundance": lambda: zw.tl.compare_abundance(adata, "cell_type", groupby="arm", **arms),
        "gsea": lambda: zw.tl.gsea(adata, gene_sets),
        "tables": lambda: (zw.get.de_summary(adata), zw.get.effect_sharing(adata), zw.get.de_table(adata)),
    }
    total = sum(time_step(name, step) for name, step in steps.items())
    print(f"all computation: {total:.1f} s, for {adata.n_obs:,} cells and {adata.X.nnz:,} non-zeros")
    with tempfile.TemporaryDirectory() as directory:
        time_step("write_excel, all genes", lambda: zw.io.write_excel(adata, Path(directory, "study.xlsx")))
        seconds = time_pydeseq2(zw.get.pseudobulk(adata), options, Path(directory))
    if seconds is None:
        print("PyDESeq2 is not installed, and is left out")
    else:
        peer_total = seconds * TYPE_COUNT
        print(
            f"PyDESeq2: {peer_total:.0f} s, from {options.peer_types} types; {peer_total / total:.1f} times ours"
        )


MEASURES = {
    "pooling": measure_pooling,
    "pooling-null": measure_pooling_null,
    "abundance": measure_abundance,
    "gene-sets": measure_gene_sets,
    "speed": measure_speed,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--datasets", nargs="+", default=DATASETS, help="for pooling and gene sets")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--peer-types", type=int, default=3, help="the cell types that PyDESeq2 is timed on")
    parser.add_argument("--cores", type=int, default=2, help="for PyDESeq2")
    options = parser.parse_args()
    sc.settings.verbosity = "error"
    warnings.filterwarnings("ignore", "Tests were skipped")
    MEASURES[options.measure](options, np.random.default_rng(options.seed))


if __name__ == "__main__":
    main()
