"""Cluster 700 blood cells, and print each cluster's marker genes."""

import scanpy as sc

import zinbwave as zw

adata = (
    zw.datasets.pbmc700()
)  # log-normalised X, and raw counts in layers["counts"]
sc.pp.pca(adata, 20)
sc.pp.neighbors(adata, method="jaccard", transformer="sklearn")
sc.tl.leiden(adata, resolution=0.5, flavor="igraph", n_iterations=2)

zw.tl.rank_genes_weighted(adata, "leiden")

for cluster, genes in zw.get.de_table(adata, n_genes=5).groupby(
    "group", observed=True
):
    print(cluster, *genes["names"])
