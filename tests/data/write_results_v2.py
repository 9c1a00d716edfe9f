"""Writes results_v2.h5ad: tests in version 2 of the format, each with the table that its release read from it.

Users hold such files, so leave it as it is. It was run under the release that wrote version 2, with `PYTHONPATH=tests`.
"""

from pathlib import Path

from helpers import paired_donors

import zinbwave as zw

adata = paired_donors()
adata = adata[(adata.obs["kind"] != "q") | (adata.obs["donor"] == 0), :60].copy()
adata.layers["counts"] = adata.X
zw.tl.rank_genes_weighted(adata, "condition", reference="control", split_by="kind", key_added="split")
zw.tl.rank_genes_weighted(adata, "kind", weights=None, key_added="markers")
zw.tl.rank_genes_weighted(adata, "kind", weights=None, pairs=[("p", "0"), ("r", "1")], key_added="pairs")
adata.uns["expected"] = {key: zw.get.de_table(adata, key=key) for key in ("split", "markers", "pairs")}
adata.write_h5ad(Path(__file__).with_name("results_v2.h5ad"))
