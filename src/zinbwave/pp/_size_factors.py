from typing import Literal

import numpy as np
from anndata import AnnData

from .._anndata.call import check_output, writable
from .._anndata.read.counts import choose_layer, read_counts
from .._matrix.selection import select
from .._models.size_factors import SIZE_FACTORS
from .._runtime.arguments import check_choice


def size_factors(
    adata: AnnData,
    method: Literal["totals", "tmm", "poscounts"] = "totals",
    *,
    layer: str | None = None,
    key_added: str = "size_factors",
    copy: bool = False,
) -> AnnData | None:
    """Estimate each cell's depth, on a scale whose geometric mean is 1.

    A test estimates its own. Run this before you cut an object to a few genes, and pass the column as
    `size_factors`.

    Parameters
    ----------
    adata
        Cells x genes.
    method
        ``"totals"`` is the cell's total. ``"tmm"`` multiplies it by edgeR's trimmed mean of M values, and
        ``"poscounts"`` is DESeq2's median ratio over positive counts. Both are for bulk samples and deep reads:
        on sparse counts they understate differences in depth, which a test then takes for expression.
    key_added
        The column of `obs` to write.

    Examples
    --------
    >>> import anndata, numpy
    >>> adata = anndata.AnnData(numpy.array([[1, 2, 3], [4, 8, 12]]))
    >>> zw.pp.size_factors(adata)
    >>> adata.obs["size_factors"].round(3).to_list()
    [0.5, 2.0]
    """
    layer = choose_layer(adata, layer)
    check_output(adata, key_added, copy)
    check_choice("method", method, SIZE_FACTORS)
    selection, logs = select(adata.obs_names, read_counts(adata, layer)), np.empty(adata.n_obs)
    logs[selection.cells] = np.log(SIZE_FACTORS[method](selection.counts))
    adata = writable(adata, copy)
    adata.obs[key_added] = np.exp(logs - logs.mean())
    return adata if copy else None
