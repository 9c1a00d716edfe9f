import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.read.any_results import read_mock
from .._anndata.store.kinds import MOCK_NULL
from .._numerics.pvalues import benjamini_hochberg
from .._runtime.arguments import check_share


def pcer(adata: AnnData, *, alpha: float = 0.05, key: str = MOCK_NULL.key) -> pd.DataFrame:
    """The per-comparison error rate of each mock comparison of :func:`zinbwave.tl.mock_null`.

    Parameters
    ----------
    adata
        An object on which `mock_null` has run.
    alpha
        The nominal level.
    key
        The `key_added` of `mock_null`.

    Returns
    -------
    A row for each ``method`` and ``draw``: ``n_tested`` genes, the share of them with a p-value of at
    most `alpha` (``pcer``, which should be `alpha`), and ``n_discoveries`` at an FDR of `alpha` (which
    should be 0 in all but that share of the draws).

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.mock_null(adata, methods=["t-test"], n_draws=3)
    >>> list(zw.metrics.pcer(adata))
    ['method', 'draw', 'n_tested', 'pcer', 'n_discoveries']
    """
    check_share("alpha", alpha)
    rows = []
    for method, draws in read_mock(adata, key).items():
        for draw, pvalues in enumerate(draws):
            tested = pvalues[~np.isnan(pvalues)]
            rate = (tested <= alpha).mean() if len(tested) else np.nan
            rows.append((method, draw, len(tested), rate, int((benjamini_hochberg(tested) <= alpha).sum())))
    return pd.DataFrame(rows, columns=["method", "draw", "n_tested", "pcer", "n_discoveries"])
