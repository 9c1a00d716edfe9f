"""Write counts, weights and labels to the working folder, for in_r.R."""

import numpy as np
import scipy.io

import zinbwave as zw

adata = zw.datasets.pbmc700()
adata = adata[adata.obs["cell_type"].isin(["CD19+ B", "CD56+ NK"])].copy()
zw.pp.filter_genes(adata)
zw.tl.fit_zinbwave(adata, n_comps=0)

scipy.io.mmwrite(
    "counts.mtx", adata.layers["counts"].T
)  # R wants genes x cells
np.asarray(adata.layers["zinb_weights"], "<f4").tofile("weights.f32")
adata.obs.to_csv("cells.csv")
adata.var.to_csv("genes.csv")
