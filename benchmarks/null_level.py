"""False positives of the calibrated tests on real cells with random labels.

    python benchmarks/null_level.py DATA_FOLDER [--draws 40] [--only usoskin] [--methods zinb edger]

Each draw labels a sample of cells at random, and tests all genes with default arguments.
Only the setting "label in fit" has a stored fit.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import scanpy as sc
from anndata import AnnData, read_h5ad

import zinbwave as zw

MIN_CELLS = 8


@dataclass(frozen=True)
class Setting:
    """A dataset, the two groups' sizes, and what makes the test harder."""

    dataset: str
    sizes: tuple[int, int]
    twist: str = "plain"

    def __str__(self) -> str:
        return f"{self.dataset} {self.sizes[0]} v {self.sizes[1]} {self.twist}"


SETTINGS = [
    Setting("islam", (24, 24)),
    Setting("pollen", (32, 32)),
    Setting("usoskin", (45, 45)),
    Setting("usoskin", (25, 125)),
    Setting("pbmc3k", (45, 45)),
    Setting("pbmc3k", (100, 500)),
    *(
        Setting(dataset, sizes, twist)
        for dataset, sizes in (("usoskin", (45, 45)), ("pbmc3k", (100, 100)))
        for twist in ("label in fit", "covariate", "thinned")
    ),
    Setting("pbmc3k", (1000, 1000)),
    *(Setting("pbmc3k", (24, 1200), twist) for twist in ("plain", "covariate")),
    Setting("velmeshev", (24, 1200)),
    Setting("pbmc3k", (100, 100), "continuous covariate"),
    Setting("pbmc3k", (50, 2500)),
    Setting("pbmc3k", (1000, 1000), "thinned"),
]


@cache
def load(folder: Path, dataset: str) -> AnnData:
    adata = read_h5ad(folder / f"{dataset}.h5ad")
    if dataset == "islam":
        return adata[adata.obs["group"] == "stemCell"].copy()
    if dataset == "pollen":
        return adata[adata.obs["Coverage_Type"] == "High"].copy()
    return adata[adata.obs["cell_type"].notna()].copy()


def draws(source: AnnData, setting: Setting, n_draws: int, seed: int) -> Iterator[AnnData]:
    rng = np.random.default_rng([seed, SETTINGS.index(setting)])
    for _ in range(n_draws):
        adata = source[rng.choice(source.n_obs, sum(setting.sizes), replace=False)].copy()
        label(adata, setting, rng)
        if setting.twist == "label in fit":
            zw.tl.fit_zinbwave(adata, design="~ label", n_comps=0, store_weights=False)
        yield adata


def label(adata: AnnData, setting: Setting, rng: np.random.Generator) -> None:
    lean = np.zeros(adata.n_obs)
    if setting.twist == "covariate":  # every other level leans about 3:1 to one label
        lean = 2.2 * (adata.obs["cell_type"].cat.codes.to_numpy() % 2)
    if setting.twist == "continuous covariate":  # the share of ribosomal counts, which follows the cell type
        share = np.ravel(adata[:, adata.var_names.str.match("RP[LS]")].X.sum(1) / adata.X.sum(1))
        adata.obs["ribosomal"] = lean = (share - share.mean()) / share.std()
    first = (lean + rng.logistic(size=adata.n_obs)).argsort().argsort() < setting.sizes[0]
    adata.obs["label"] = np.where(first, "a", "b")
    if setting.twist == "thinned":
        kept = np.repeat(np.where(first, 0.2, 1.0), np.diff(adata.X.indptr))
        adata.X.data = rng.binomial(adata.X.data, kept)
        adata.X.eliminate_zeros()


def measure(adata: AnnData, setting: Setting, method: str) -> list[float]:
    covariates = {"covariate": "cell_type", "continuous covariate": "ribosomal"}.get(setting.twist)
    zw.tl.rank_genes_weighted(
        adata, "label", groups="a", method=method, covariates=covariates, sample_key=False
    )
    table = zw.get.de_table(adata).dropna(subset="pvals")
    common = table["names"].isin(adata.var_names[adata.X.getnnz(axis=0) >= MIN_CELLS])
    return [
        (table["pvals"] < 0.05).mean(),
        (table["pvals"] < 0.001).mean(),
        (table["pvals_adj"] < 0.05).any(),
        (table["pvals"][common] < 0.05).mean(),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--draws", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="run the settings whose names hold one of these"
    )
    parser.add_argument("--methods", nargs="+", default=["zinb"])
    options = parser.parse_args()
    sc.settings.verbosity = "error"

    print("| Setting | Method | p < 0.05 | p < 0.001 | Draws with a discovery | p < 0.05, genes in 8 cells |")
    chosen = dict.fromkeys(setting for part in options.only for setting in SETTINGS if part in str(setting))
    for setting in chosen:
        results = [
            [measure(adata, setting, method) for method in options.methods]
            for adata in draws(load(options.folder, setting.dataset), setting, options.draws, options.seed)
        ]
        for method, (at_5, at_01, found, common) in zip(options.methods, np.mean(results, 0), strict=True):
            flagged = f"{found * options.draws:.0f} of {options.draws}"
            print(
                f"| {setting} | {method} | {at_5:.3f} | {at_01:.4f} | {flagged} | {common:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
