"""Screens: speed beside pysceptre, where that is installed, and the level of small groups.

    python benchmarks/screens.py papalexi   # 25 targets against the control, with covariates
    python benchmarks/screens.py level      # control guides, and random groups of 20 to 200 real cells
    python benchmarks/screens.py disk FILE  # 10,000 groups of an h5ad, which stays on disk; see `scale.py`

Times are of first calls, compilation included. Run under `taskset -c 0` for one core.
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
from scipy import stats

import zinbwave as zw
import zinbwave.get
import zinbwave.tl

LEVELS = (5e-2, 1e-2, 1e-3, 1e-4, 1e-5)
PAPALEXI = {"covariates": ["bio_rep", "p_mito"], "size_factors": "total_counts_all_genes"}


def timed(name: str, function, *arguments, **keywords):
    start, used = time.perf_counter(), time.process_time()
    result = function(*arguments, **keywords)
    print(
        f"{name}: {time.perf_counter() - start:.1f} s ({time.process_time() - used:.1f} s of CPU)", flush=True
    )
    return result


def installed(name: str) -> bool:
    if not (found := importlib.util.find_spec(name) is not None):
        print(f"{name} is not installed")
    return found


def random_guides(n_cells: int, n_guides: int, rng: np.random.Generator) -> pd.Categorical:
    """A twentieth of the cells are controls."""
    codes = np.where(rng.random(n_cells) < 0.05, n_guides, rng.integers(n_guides, size=n_cells))
    return pd.Categorical.from_codes(codes, [*map(str, range(n_guides)), "control"])


def papalexi(options: argparse.Namespace) -> None:
    adata = ad.read_h5ad(options.data / "papalexi.h5ad")
    arguments = {"reference": "non-targeting", "fdr_over": "all", **PAPALEXI}
    timed("zinbwave", zw.tl.rank_genes_weighted, adata, "target", **arguments)
    print(f"  {(zw.get.de_table(adata)['pvals_adj'] < 0.05).sum()} discoveries at an FDR of 0.05")
    if installed("pysceptre"):
        from pysceptre.pipeline.api import run_discovery_analysis

        obs = adata.obs.reset_index(drop=True)
        control, targets = obs["target"] == "non-targeting", obs.groupby("target", observed=True).indices
        controls = {
            guide: rows.to_numpy()
            for guide, rows in obs[control].groupby("guide", observed=True).groups.items()
        }
        del targets["non-targeting"]
        numbers = [obs["p_mito"], np.log(obs["total_counts_all_genes"])]
        covariates = np.column_stack(
            [np.ones(len(obs)), pd.get_dummies(obs["bio_rep"], drop_first=True), *numbers]
        )
        pairs = pd.MultiIndex.from_product([adata.var_names, targets], names=["response_id", "grna_target"])
        given = (
            adata.X.T.tocsr(),
            list(adata.var_names),
            covariates.astype(float),
            targets,
            pairs.to_frame(index=False),
        )
        found = timed("pysceptre", run_discovery_analysis, *given, moi="low", ntc_grna_cells=controls, seed=0)
        adjusted = stats.false_discovery_control(found["p_value"].dropna().clip(0, 1))
        print(f"  {(adjusted < 0.05).sum()} discoveries at an FDR of 0.05")


def print_level(name: str, tables: list[pd.DataFrame]) -> None:
    pvalues = pd.concat(tables)["pvals"].dropna()
    rates = ", ".join(f"{(pvalues < level).mean() / level:.2f} at {level:g}" for level in LEVELS)
    print(f"{name}, {len(pvalues):,} tests; the rate over the nominal one: {rates}", flush=True)


def level(options: argparse.Namespace) -> None:
    adata, rng = ad.read_h5ad(options.data / "papalexi.h5ad"), np.random.default_rng(options.seed)
    zw.tl.rank_genes_weighted(adata, "target", groups="STAT1", reference="non-targeting", **PAPALEXI)
    zw.tl.check_calibration(adata, "guide")
    print_level("papalexi's control guides", [zw.get.de_table(adata, key="check_calibration")])
    others = {name: ad.read_h5ad(options.data / f"{name}.h5ad") for name in ("kang_controls", "pbmc3k")}
    for name, cells in ({"papalexi": adata} | others).items():
        for size in (20, 200):
            tables = []
            for _ in range(options.draws):
                codes = np.minimum(rng.permutation(cells.n_obs) // size, int(0.7 * cells.n_obs) // size)
                cells.obs["random"] = pd.Categorical(codes)
                arguments = PAPALEXI if name == "papalexi" else {}
                zw.tl.rank_genes_weighted(
                    cells, "random", reference=codes.max(), sample_key=False, clustered=False, **arguments
                )
                tables.append(zw.get.de_table(cells))
            print_level(f"{name}, random groups of {size}", tables)


def disk(options: argparse.Namespace) -> None:
    zw.settings.max_memory = "6GB"
    adata = ad.read_h5ad(options.file, backed="r")
    adata.obs["guide"] = random_guides(adata.n_obs, 10_000, np.random.default_rng(0))
    timed("zinbwave", zw.tl.rank_genes_weighted, adata, "guide", reference="control")
    timed("one group's table", zw.get.de_table, adata, "17")
    print(f"at most {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


def main() -> None:
    parts = {part.__name__: part for part in (papalexi, level, disk)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    sc.settings.verbosity = 0
    parts[options.part](options)


if __name__ == "__main__":
    main()
