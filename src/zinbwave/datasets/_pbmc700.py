from pathlib import Path

import numpy as np
from anndata import AnnData, read_h5ad
from scipy import sparse


def pbmc700() -> AnnData:
    """UMI counts of 700 blood cells and 765 variable genes, with no download.

    They are those of :func:`scanpy.datasets.pbmc68k_reduced`,
    a sample of the 68k PBMCs of Zheng et al. (2017), 10x Genomics.

    Returns
    -------
    Counts in ``layers["counts"]`` and log-normalised values in `X`. `obs` has the authors'
    ``cell_type``, and ``total_counts`` over all the genes that they measured.

    Examples
    --------
    >>> zw.datasets.pbmc700().shape
    (700, 765)
    """
    adata = read_h5ad(Path(__file__).with_name("pbmc700.h5ad"))
    adata.layers["counts"] = adata.X
    scaled = adata.X.multiply(1e4 / adata.obs["total_counts"].to_numpy()[:, None])
    adata.X = sparse.csr_matrix(scaled).log1p().astype(np.float32)
    return adata
