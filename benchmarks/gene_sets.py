"""False positives of `tl.gsea` among xCell's sets under random labels on real cells, and real cell types' top sets.

    python benchmarks/gene_sets.py DATA_FOLDER [--draws 20] [--only kang] [--preranked]

Each draw labels the cells or donors at random and tests the genes with default arguments. A draw of more than two
groups gives a ranking for each.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData, read_h5ad

import zinbwave as zw


class Setting(NamedTuple):
    """Which cells are labelled, into how many groups, and how they are tested."""

    dataset: str
    cell_type: str | None
    n_groups: int
    test: str = "default"


SETTINGS = [
    Setting("pbmc3k", "Naive CD4 T", 2),
    Setting("pbmc3k", "CD14+ Mono", 5),
    Setting("pbmc3k", None, 2),
    Setting("pbmc3k", None, 40),
    Setting("pbmc3k", None, 6, "reference"),
    Setting("pbmc3k", None, 2, "slope"),
    Setting("pbmc3k", None, 5, "wilcoxon"),
    Setting("pbmc3k", None, 5, "table"),
    Setting("kang_ifnb", None, 5),
    Setting("kang_ifnb", None, 5, "covariate"),
    Setting("kang_ifnb", "CD14 Mono", 2, "donors"),
    Setting("velmeshev", None, 2, "donors"),
]


def load(folder: Path, dataset: str, cell_type: str | None, fit: bool) -> AnnData:
    adata = read_h5ad(folder / f"{dataset}.h5ad")
    types = adata.obs["cell_type"]
    adata = adata[types.notna() if cell_type is None else types == cell_type]
    adata = adata[:, adata.X.getnnz(0) >= 3].copy()
    if fit:
        zw.tl.fit_zinbwave(adata, n_comps=0)
    return adata


def tested(adata: AnnData, setting: Setting, rng: np.random.Generator) -> object:
    """Test random labels, and return the `results` for `tl.gsea`."""
    obs, test = adata.obs, setting.test
    units = pd.factorize(obs["donor"])[0] if test == "donors" else np.arange(adata.n_obs)
    labels = (rng.permutation(units.max() + 1) % setting.n_groups)[units]
    obs["label"] = pd.Categorical.from_codes(
        np.where(units < 0, -1, labels), list(map(str, range(setting.n_groups)))
    )
    groups = "all" if setting.n_groups > 2 else ["0"]
    if test in ("wilcoxon", "table"):
        if "counts" not in adata.layers:
            adata.layers["counts"] = adata.X.copy()
            sc.pp.normalize_total(adata)
            sc.pp.log1p(adata)
        sc.tl.rank_genes_groups(adata, "label", method="wilcoxon", tie_correct=True)
        return "rank_genes_groups" if test == "wilcoxon" else sc.get.rank_genes_groups_df(adata, None)
    if test == "slope":
        obs["x"] = rng.normal(size=adata.n_obs)
        zw.tl.rank_genes_weighted(adata, design="~ x")
    else:
        more = {"reference": {"reference": "1"}, "covariate": {"covariates": ["cell_type", "condition"]}}
        unit = "donor" if test == "donors" else False
        zw.tl.rank_genes_weighted(adata, "label", groups=groups, sample_key=unit, **more.get(test, {}))
    return "rank_genes_weighted"


def draws(adata: AnnData, setting: Setting, options: argparse.Namespace) -> Iterator[pd.DataFrame]:
    rng = np.random.default_rng([options.seed, SETTINGS.index(setting)])
    for draw in range(max(2, 2 * options.draws // setting.n_groups)):
        results = tested(adata, setting, rng)
        for method in ["camera", "preranked"][: 1 + options.preranked]:
            zw.tl.gsea(adata, options.data / "xcell.gmt", method=method, results=results, n_permutations=1000)
            yield zw.get.gsea(adata).assign(method=method, draw=draw)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--draws", type=int, default=20, help="of two groups; fewer are made of more groups")
    parser.add_argument("--only", default="", help="a part of the settings' names")
    parser.add_argument("--preranked", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options, loaded = parser.parse_args(), {}
    sc.settings.verbosity = "error"
    print(
        "| Setting | Method | Rankings | p < 0.05 | p < 0.001 | Rankings with a set at 5% FDR |\n"
        + "|---" * 6
        + "|"
    )
    for setting in SETTINGS:
        name = f"{setting.dataset}, {setting.cell_type or 'all types'}, {setting.n_groups} groups, {setting.test}"
        if options.only not in name:
            continue
        if (key := (*setting[:2], setting.test not in ("donors", "wilcoxon", "table"))) not in loaded:
            loaded = {key: load(options.data, *key)}
        for method, table in pd.concat(draws(loaded[key], setting, options)).groupby("method"):
            found = table.groupby(["draw", "group"])["pvals_adj"].min() < 0.05
            shares = " | ".join(f"{(table['pvals'] < level).mean():.4f}" for level in (0.05, 0.001))
            print(f"| {name} | {method} | {len(found)} | {shares} | {found.sum()} |", flush=True)
    if not options.only:
        adata = load(options.data, "pbmc3k", None, True)
        zw.tl.rank_genes_weighted(adata, "cell_type")
        zw.tl.gsea(adata, options.data / "xcell.gmt")
        print(
            zw.get.gsea(adata).groupby("group")["gene_set"].agg(lambda sets: ", ".join(sets[:3])).to_string()
        )


if __name__ == "__main__":
    main()
