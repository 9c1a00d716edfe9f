import pandas as pd
from anndata import AnnData

from .._anndata.store.kinds import CLUSTER_CHECK


def check_clusters(adata: AnnData, *, key: str = CLUSTER_CHECK.key) -> pd.DataFrame:
    """The results of :func:`zinbwave.tl.check_clusters`, from the most alike pair of neighbours to the least.

    Parameters
    ----------
    adata
        An object whose clusters were checked.
    key
        The `key_added` of `tl.check_clusters`.

    Returns
    -------
    A row for each ``group`` and ``neighbor``. They are ``distinct`` if held-out genes confirm a difference beyond depth
    and covariates, by ``pvals_adj`` below 0.05, which allows for the number of clusters; it is missing where a cluster
    has one cell, or is confounded with a covariate. ``n_genes`` differ at an FDR of 0.05, of which the first are named
    as ``higher`` or ``lower`` in the group. ``group_kept`` and ``neighbor_kept`` are the shares of their cells that got
    the same cross-fitted label.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.check_clusters(adata, "cell_type")
    >>> list(zw.get.check_clusters(adata))[:4]
    ['group', 'neighbor', 'distinct', 'n_genes']
    """
    table = CLUSTER_CHECK.read(adata, key)["table"]
    return table.astype(dict.fromkeys(table.select_dtypes("category"), str)).reset_index(drop=True)
