"""What is known to be true of simulated data."""

from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from ..._matrix.selection import Selection
from ..._runtime.arguments import listing
from .annotations import layer_names
from .counts import read_values
from .genes import check_unique_genes, gene_mask


def true_genes(adata: AnnData, truth: Any, gene_symbols: str | None) -> np.ndarray:
    """A mask of the genes that differ, from a `var` column's name, a mask or gene names."""
    check_unique_genes(adata)
    return gene_mask(adata, truth, "truth", gene_symbols)


def true_excess_zeros(adata: AnnData, truth: str, selection: Selection) -> sparse.csr_array:
    """A (genes x cells) indicator, in the order of a selection."""
    if not isinstance(truth, str) or truth not in adata.layers:
        raise KeyError(
            f"`truth` must name the layer that marks the excess zeros, as `zw.sim` writes it; got {truth!r}. "
            f"Layers: {listing(layer_names(adata))}."
        )
    marked = read_values(adata, truth)[selection.cells].T.tocsr()[selection.genes].astype(bool)
    if n_positive := marked.multiply(selection.counts.transposed).count_nonzero():
        raise ValueError(
            f"`layers[{truth!r}]` must mark only zeros, but it marks {n_positive:,} positive counts."
        )
    return marked
