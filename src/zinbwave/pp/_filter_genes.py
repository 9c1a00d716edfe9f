from numbers import Real

import numpy as np
from anndata import AnnData

from .._anndata.call import apply_filter, check_filter_output
from .._anndata.read.counts import choose_layer, read_counts
from .._runtime.messages import log


def filter_genes(
    adata: AnnData,
    *,
    min_counts: int = 1,
    min_cells: int = 5,
    layer: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Keep the genes that have at least `min_counts` counts in each of at least `min_cells` cells.

    Parameters
    ----------
    adata
        Cells x genes.
    min_counts, min_cells
        The two thresholds. scanpy's function of this name takes only one, and its `min_counts` is a total.
    key_added
        Mark the genes in this column of `var`, for `mask_var`, and remove none.

    Examples
    --------
    >>> import anndata, numpy
    >>> adata = anndata.AnnData(numpy.array([[5, 9, 0], [7, 1, 0], [0, 1, 2]]))
    >>> zw.pp.filter_genes(adata, min_counts=5, min_cells=2)
    >>> adata.var_names.to_list()
    ['0']
    """
    layer = choose_layer(adata, layer)
    check_filter_output(adata, key_added, copy)
    if not all(isinstance(least, Real) and least >= 1 for least in (min_counts, min_cells)):
        raise ValueError(
            f"`min_counts` and `min_cells` must be 1 or more; got {min_counts!r} and {min_cells!r}."
        )
    histogram = read_counts(adata, layer, True).histogram
    kept = histogram.frequencies @ (histogram.counts >= min_counts).astype(np.float64) >= min_cells
    if not kept.any():
        raise ValueError(
            f"No gene has {min_counts} counts in {min_cells} of the {adata.n_obs:,} cells. Lower one."
        )
    log(f"keeping {kept.sum():,} of {adata.n_vars:,} genes")
    return apply_filter(adata, "var", kept, key_added, copy)
