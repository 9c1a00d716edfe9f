import numpy as np
from anndata import AnnData
from scipy import sparse

from .._anndata.call import check_output, writable
from .._anndata.read.counts import choose_layer, read_values, refuse_transformed


def round_counts(
    adata: AnnData,
    *,
    force: bool = False,
    layer: str | None = None,
    key_added: str = "counts",
    rng: int | np.random.Generator = 0,
    copy: bool = False,
) -> AnnData | None:
    """Round estimated counts (salmon, kallisto, RSEM, ambient correction) to whole numbers, without bias.

    A value is rounded up with probability equal to its fractional part. Rounding to the nearest would turn 0.7 back
    into 1, and so undo an ambient correction. Log-transformed and normalised values are refused, also in some cells only.

    Parameters
    ----------
    adata
        Cells x genes.
    force
        Round values that look transformed, if you know that they are estimated counts.
    layer
        Where the estimates are. None is ``layers["counts"]`` if it exists, else `X`.
    key_added
        The layer to write. If it exists, it is kept as ``layers[f"{key_added}_unrounded"]``.
    rng
        A seed or a generator.

    Examples
    --------
    >>> import anndata, numpy
    >>> estimates = numpy.random.default_rng(0).gamma(2, [0.2, 20, 5], (10_000, 3))
    >>> adata = anndata.AnnData(estimates)
    >>> zw.pp.round_counts(adata)
    >>> numpy.allclose(adata.layers["counts"].mean(0), estimates.mean(0), atol=0.02)
    True
    """
    layer = choose_layer(adata, layer)
    check_output(adata, key_added, copy)
    matrix = read_values(adata, layer)
    fractions, whole = np.modf(matrix.data)
    if (changed := fractions.any()) and not force:
        refuse_transformed(adata, layer, matrix)
    matrix.data = whole + (np.random.default_rng(rng).random(len(whole), np.float32) < fractions)
    matrix.eliminate_zeros()
    adata = writable(adata, copy)
    if key_added in adata.layers and (changed or key_added != layer):
        adata.layers[f"{key_added}_unrounded"] = adata.layers[key_added]
    adata.layers[key_added] = sparse.csr_matrix(matrix)
    return adata if copy else None
