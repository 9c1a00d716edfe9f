from anndata import AnnData

from .._anndata.call import apply_filter, check_filter_output
from .._anndata.read.counts import choose_layer, read_counts
from .._runtime.arguments import check_whole
from .._runtime.messages import log


def filter_cells(
    adata: AnnData,
    *,
    min_counts: int = 1,
    layer: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Keep the cells that have at least `min_counts` counts in genes.

    scanpy's function of this name sums `X`, which may be normalised or scaled, and counts antibodies and peaks too.

    Parameters
    ----------
    min_counts
        The smallest total to keep.
    key_added
        Mark the cells in this column of `obs`, and remove none.

    Examples
    --------
    >>> import anndata, numpy
    >>> adata = anndata.AnnData(numpy.array([[5, 2, 90], [0, 0, 70], [0, 1, 0]]))
    >>> adata.var["feature_types"] = ["Gene Expression", "Gene Expression", "Antibody Capture"]
    >>> zw.pp.filter_cells(adata)
    >>> adata.obs_names.to_list()
    ['0', '2']
    """
    layer = choose_layer(adata, layer)
    check_whole("min_counts", min_counts, 1)
    check_filter_output(adata, key_added, copy)
    is_retained = read_counts(adata, layer).cell_totals >= min_counts
    if not is_retained.any():
        raise ValueError(f"No cell has `min_counts={min_counts}` counts in genes. Lower it.")
    log(f"keeping {is_retained.sum():,} of {adata.n_obs:,} cells")
    return apply_filter(adata, "obs", is_retained, key_added, copy)
