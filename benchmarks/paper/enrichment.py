"""Figure 6: gene sets that tell memory from naive CD4 T cells."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData

import zinbwave as zw

from .study import Study, methods, report

#: Memory comes last, so it is the group tested.
TYPES = ["Naive CD4 T", "Memory CD4 T"]
SETS = ["CD4+ Tem", "CD4+ Tcm", "CD4+ memory T-cells", "CD4+ T-cells", "CD4+ naive T-cells"]
RESOLUTIONS = (0.8, 1.0, 1.3, 1.6, 2.0, 3.0)


def _labelled(study: Study) -> AnnData:
    adata = study.read("pbmc3k", min_cells=3)
    return adata[adata.obs["cell_type"].notna()].copy()


def _tsne(study: Study) -> AnnData:
    adata = _labelled(study)
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, subset=True)
    adata.X = adata.X.toarray()
    sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, n_comps=10)
    sc.tl.tsne(adata, n_pcs=10)
    return AnnData(obs=adata.obs[["cell_type"]], obsm={"X_tsne": adata.obsm["X_tsne"]})


def _types_from_factors(study: Study) -> pd.Series:
    """Leiden clusters of 20 factors, named by their commonest type, at the lowest resolution that has both."""
    adata = _labelled(study)
    zw.tl.fit_zinbwave(adata, n_comps=20, store_weights=False)
    sc.pp.neighbors(adata, use="obsm.X_zinbwave")
    for resolution in RESOLUTIONS:
        sc.tl.leiden(adata, resolution=resolution, flavor="igraph", n_iterations=2)
        types = (
            adata.obs["cell_type"]
            .astype(str)
            .groupby(adata.obs["leiden"], observed=True)
            .transform(lambda each: each.mode()[0])
        )
        if set(TYPES) <= set(types):
            return types
    raise RuntimeError(f"No resolution among {RESOLUTIONS} separates naive from memory CD4 T cells.")


def figure_6(study: Study) -> None:
    figure, axes = plt.subplot_mosaic("ab;ac", figsize=(14, 7), layout="constrained")
    cells = study.kept("t-SNE", partial(_tsne, study))
    palette = [
        "#0072B2",
        "#E69F00",
        "#009E73",
        "#CC79A7",
        "#000000",
        "#D55E00",
        "#56B4E9",
        "#999999",
        "#F0E442",
    ]
    sc.pl.tsne(
        cells,
        color="cell_type",
        palette=palette,
        size=35,
        title="Seurat's clusters",
        ax=axes["a"],
        show=False,
    )
    axes["a"].legend(
        loc="upper center",
        bbox_to_anchor=(0.5, -0.04),
        ncols=5,
        frameon=False,
        markerscale=1.3,
        columnspacing=0.6,
        handletextpad=0,
    )

    by_components = study.read("pbmc_cd4")
    types = study.kept("clusters of factors", partial(_types_from_factors, study))
    report("Clusters of 20 factors, against Seurat's", pd.crosstab(types, cells.obs["cell_type"]).loc[TYPES])
    by_factors = _labelled(study)[types.isin(TYPES)]
    by_factors = by_factors[:, by_factors.X.getnnz(0) >= 5].copy()
    by_factors.obs["group"] = types

    for letter, name, adata in (
        ("b", "principal components", by_components),
        ("c", "ZINB-WaVE factors", by_factors),
    ):
        adata.obs["group"] = pd.Categorical(adata.obs["group"], TYPES)
        tables = study.tests(name, adata, methods(umi=True))
        zw.tl.gsea(adata, study.data / "xcell.gmt", method="preranked", results=tables)
        zw.pl.gsea(adata, gene_sets=SETS, alpha=0.1, ax=axes[letter])
        axes[letter].set(title=f"Memory vs naive, from {name}", xlabel="")
        found = zw.get.gsea(adata).pivot(index="method", columns="gene_set").loc[list(tables)]
        n_genes = [np.sum(table["pvals_adj"] <= 0.05) for table in tables.values()]
        medians = [table["scores"].median() for table in tables.values()]
        report(
            f"From {name}: normalised scores",
            found["nes"][SETS].assign(genes_found=n_genes, median_score=medians),
        )
        report(f"From {name}: FDR", found["pvals_adj"][SETS])
    axes["b"].tick_params(labelbottom=False)
    study.save(figure, "figure-6", axes)
