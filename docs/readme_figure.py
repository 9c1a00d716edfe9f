"""Draw the README's figure: `python docs/readme_figure.py usoskin.h5ad`."""

import sys
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt

import zinbwave as zw

adata = ad.read_h5ad(sys.argv[1])
zw.pp.filter_genes(adata)
zw.tl.rank_genes_weighted(adata, "cell_type", groups="NF")

figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
axes[1].sharey(axes[0])
zw.pl.bcv(adata, compare=True, ax=axes[:2])
zw.pl.volcano(adata, genes=["Nefl", "Nefh", "Pvalb"], ax=axes[2])
figure.savefig(Path(__file__).parent / "figures" / "readme.png", dpi=90)
