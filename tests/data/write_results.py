"""Writes results_v1.h5ad: every kind of result, on simulated counts, in version 1 of the format.

Users hold such files, so leave it as it is, and add another when a new format is released.
Run with `PYTHONPATH=tests python tests/data/write_results.py`.
"""

from pathlib import Path

from public_calls import MARKED, analyse, awkward

import zinbwave as zw
from zinbwave._anndata.store.kinds import FORMAT_VERSION

adata = analyse(zw.sim.add_zeros(awkward(), 0.02))
zw.tl.rank_genes_weighted(adata, "cell type", groups=MARKED, key_added="calibrated")
zw.tl.rank_genes_weighted(
    adata, "cell type", groups=MARKED, split_by="batch", calibrate=False, key_added="split"
)
zw.tl.rank_genes_weighted(
    adata, design="~ `cell type` + age", method="edger", calibrate=False, key_added="slope"
)

adata.write_h5ad(Path(__file__).with_name(f"results_v{FORMAT_VERSION}.h5ad"))
