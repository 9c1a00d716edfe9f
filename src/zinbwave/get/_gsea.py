from typing import Any

import pandas as pd
from anndata import AnnData

from .._anndata.read.any_results import select_test_labels
from .._anndata.store.de_results import joint_label
from .._anndata.store.kinds import ENRICHMENT


def gsea(adata: AnnData, group: Any = None, *, split: Any = None, key: str = ENRICHMENT.key) -> pd.DataFrame:
    """The results of :func:`zinbwave.tl.gsea`, from the most enriched set to the most depleted.

    Parameters
    ----------
    adata
        An object on which `tl.gsea` has run.
    group, split
        A group, and a level of the test's `split_by`, or lists of them. None gives all.
    key
        The `key_added` of `tl.gsea`.

    Returns
    -------
    A row for each ``method``, ``group`` and ``gene_set``: its ``size`` in tested genes, the enrichment
    score ``es`` of GSEA's running sum, the normalised score ``nes`` (positive where the set is higher in the group),
    ``pvals``, ``pvals_adj`` (Benjamini and Hochberg's, over that method's and group's sets), and the genes of the
    ``leading_edge``, joined by semicolons. By default ``nes`` is the set's z. For ``"preranked"`` it is fgsea's; if
    nearly all genes then move one way, a set that moves the other has only its ``es``. For ``"ora"``, ``es`` is the
    number of discoveries in the set over its expectation, ``nes`` that number's z, and ``leading_edge`` those genes.
    After `split_by`, ``group`` reads ``"split: group"``, and there is a column ``split``.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.rank_genes_weighted(adata, "cell_type", groups="CD19+ B")
    >>> zw.tl.gsea(adata, {"B": ["CD79A", "CD79B", "MS4A1"]}, min_size=3)
    >>> list(zw.get.gsea(adata))
    ['method', 'group', 'gene_set', 'size', 'es', 'nes', 'pvals', 'pvals_adj', 'leading_edge']
    """
    table = ENRICHMENT.read(adata, key)["table"]
    tests = {
        label: (None, label) if pd.isna(level) else (level, label.removeprefix(joint_label(level, "")))
        for label, level in table.reindex(columns=["group", "split"]).drop_duplicates().to_numpy()
    }
    table = table[table["group"].isin(select_test_labels(tests, group, split))]
    return table.astype(dict.fromkeys(table.select_dtypes("category"), str)).reset_index(drop=True)
