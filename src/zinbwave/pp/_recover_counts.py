from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from .._anndata.call import check_output, writable
from .._anndata.lazy import loaded
from .._anndata.read.counts import choose_layer, place, read_values
from .._anndata.read.not_counts import unlogged
from .._design.columns import positive_cell_values
from .._runtime.arguments import check_number


def recover_counts(
    adata: AnnData,
    totals: Any,
    *,
    target_sum: float = 1e4,
    layer: str = "X",
    key_added: str = "counts",
    copy: bool = False,
) -> AnnData | None:
    """Get the counts back from log-normalised values, such as those of an object converted from Seurat.

    This undoes ``log1p(count / total * target_sum)``, and raises unless that gives whole numbers.

    Parameters
    ----------
    adata
        Cells x genes. For values in `.raw`, run ``adata = adata.raw.to_adata()`` first.
    totals
        An `obs` column or an array of the cells' totals when they were normalised, such as ``"nCount_RNA"``.
    target_sum
        The total to which the cells were scaled. The default is Seurat's.
    layer
        Where the log-normalised values are.
    key_added
        The layer to write, which must not exist yet.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.pp.recover_counts(adata, "total_counts", key_added="recovered")
    >>> (adata.layers["recovered"] != adata.layers["counts"]).nnz
    0
    """
    chosen = choose_layer(adata, layer)
    check_output(adata, key_added, copy)
    if key_added in adata.layers:
        raise ValueError(f"`layers[{key_added!r}]` exists already. Delete it, or choose another `key_added`.")
    check_number("target_sum", target_sum, lambda value: value > 0, "a positive number")
    depths = positive_cell_values(loaded(adata.obs), totals, "totals", np.arange(adata.n_obs))
    if (counts := unlogged(read_values(adata, chosen), depths, target_sum)) is None:
        raise ValueError(
            f"{place(chosen)} gives no counts with these `totals` and `target_sum={target_sum:g}`. Pass those "
            "that it was normalised with. Corrected or scaled values cannot be undone."
        )
    adata = writable(adata, copy)
    adata.layers[key_added] = sparse.csr_matrix(counts)
    return adata if copy else None
