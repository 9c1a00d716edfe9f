from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.call import computing
from .._anndata.read.any_results import read_results
from .._anndata.read.truth import true_excess_zeros, true_genes
from .._anndata.read.weights import named_weights
from .._anndata.store.kinds import DE_TESTS, WAVE_FIT
from .._matrix.walk import chunks, join_rows
from .._runtime.arguments import check_share

LEVELS = (0.01, 0.05, 0.1)


def fdp_tpr(
    adata: AnnData,
    results: Any = DE_TESTS.key,
    *,
    truth: Any = "is_de",
    group: Any = None,
    gene_symbols: str | None = None,
    levels: float | Sequence[float] | None = LEVELS,
) -> pd.DataFrame:
    """The false discovery proportion and true positive rate of tests, where the truth is known.

    FDP is FP / max(1, FP + TP), and TPR is TP over all truly different genes. A gene without a
    p-value, or absent from a table, is never called, and so counts as missed if it differs.

    Parameters
    ----------
    adata
        An object that holds the truth, such as one from :func:`zinbwave.sim.simulate`.
    results
        A `uns` key of :func:`zinbwave.tl.rank_genes_weighted` or of scanpy's ``rank_genes_groups``;
        a table of DESeq2, edgeR, limma, Seurat or any tool (:ref:`other-tools`); or a Series or array of
        p-values. For several methods, a list of keys, or a mapping from labels to any of these.
    truth
        The genes that differ: a boolean `var` column's name, a mask or gene names.
    group
        The tested group. Needed only if there are several that are not just two against each other.
        With `split_by`, write ``"split: group"``.
    gene_symbols
        A `var` column of names by which `truth` and the tables may name genes.
    levels
        Nominal FDRs, at which the genes with an adjusted p-value that small are called. A table without
        adjusted p-values gets Benjamini and Hochberg's. None gives the whole curve instead: a
        row for each distinct p-value, so that tied genes are called together.

    Returns
    -------
    A row for each ``method`` and ``level`` (or p-value ``threshold``), with ``tp``, ``fp``, ``fdp`` and ``tpr``.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()[:, :4]
    >>> truth, pvalues = [True, True, False, False], [0.001, 0.5, 0.002, 0.9]
    >>> zw.metrics.fdp_tpr(adata, {"mine": pvalues}, truth=truth, levels=0.05)
      method  level  tp  fp  fdp  tpr
    0   mine   0.05   1   1  0.5  0.5
    """
    nominal = np.atleast_1d(LEVELS if levels is None else levels)
    for level in nominal:
        check_share("levels", level)
    tables = []
    for method, genes, true in _methods(adata, results, truth, group, gene_symbols):
        if levels is None:
            table = _calls(genes["pvals"].to_numpy(), true)
        else:
            called = genes["pvals_adj"].to_numpy() <= nominal[:, None]
            table = pd.DataFrame(
                {"level": nominal, "tp": called[:, true].sum(1), "fp": called[:, ~true].sum(1)}
            )
        table.insert(0, "method", method)
        n_called = (table["tp"] + table["fp"]).clip(lower=1)
        tables.append(table.assign(fdp=table["fp"] / n_called, tpr=table["tp"] / true.sum()))
    return pd.concat(tables, ignore_index=True)


def roc(
    adata: AnnData,
    results: Any = DE_TESTS.key,
    *,
    truth: Any = "is_de",
    group: Any = None,
    gene_symbols: str | None = None,
) -> pd.DataFrame:
    """The ROC curves of tests, where the truth is known.

    Tied genes are called together. Those without a p-value tie for the last place.

    Parameters
    ----------
    adata, results, truth, group, gene_symbols
        As in :func:`fdp_tpr`.

    Returns
    -------
    For each ``method``, a row for the origin and one for each p-value ``threshold``, with ``fpr``,
    ``tpr`` and the area under the whole curve, ``auc``.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()[:, :4]
    >>> truth, pvalues = [True, True, False, False], [0.001, 0.5, 0.002, 0.9]
    >>> zw.metrics.roc(adata, {"mine": pvalues}, truth=truth).groupby("method")["auc"].first().to_dict()
    {'mine': 0.75}
    """
    tables = [
        _roc(method, genes["pvals"].fillna(np.inf).to_numpy(), true, "genes")
        for method, genes, true in _methods(adata, results, truth, group, gene_symbols)
    ]
    return pd.concat(tables, ignore_index=True)


def excess_zero_roc(
    adata: AnnData,
    keys: str | Sequence[str] = WAVE_FIT.key,
    *,
    truth: str = "excess_zero",
    layer: str | None = None,
) -> pd.DataFrame:
    """The ROC curves of low weights, as a way to tell excess zeros from the other zeros.

    Genes without counts have no fitted weights, and are left out.

    Parameters
    ----------
    adata
        A simulated and fitted object.
    keys
        The `key_added` of a ZINB-WaVE or zingeR fit, or a layer of weights; or several, to compare.
    truth
        The layer that marks the excess zeros.
    layer
        Where the counts are. None is the first fit's layer, else ``layers["counts"]``, else `X`.

    Returns
    -------
    As :func:`roc`, with thresholds on the weight.

    Examples
    --------
    >>> adata = zw.sim.add_zeros(zw.datasets.pbmc700(), 0.2)
    >>> zw.tl.fit_zinbwave(adata, n_comps=0)
    >>> list(zw.metrics.excess_zero_roc(adata))
    ['method', 'threshold', 'fpr', 'tpr', 'auc']
    """
    with computing(None):
        selection, weights = named_weights(adata, keys, layer)
        marked = true_excess_zeros(adata, truth, selection)
        counts, parts = selection.counts, []
        for genes in chunks(counts.n_genes, counts.n_cells):
            dense = [marked[genes].toarray(), *(each.of_genes(np.r_[genes]) for each in weights.values())]
            zeros = counts.transposed[genes].toarray() == 0
            parts.append([values[zeros] for values in dense])
    true, *of_zeros = join_rows(parts)
    tables = [_roc(key, values, true, "zeros") for key, values in zip(weights, of_zeros, strict=True)]
    return pd.concat(tables, ignore_index=True)


def _methods(
    adata: AnnData, results: Any, truth: Any, group: Any, gene_symbols: str | None
) -> Iterator[tuple[str, pd.DataFrame, np.ndarray]]:
    methods, true = read_results(adata, results, gene_symbols), true_genes(adata, truth, gene_symbols)
    for method in methods:
        table = method.tables[method.select_label(group)]
        unknown = ~table.index.isin(adata.var_names)
        if unknown.all() or (unknown.any() and len(table) == adata.n_vars):
            raise ValueError(
                f"Genes have been renamed since the test {method.name!r}, and cannot be matched with `truth`. "
                "Run `zw.tl.rank_genes_weighted` again."
            )
        yield method.name, table.reindex(adata.var_names), true


def _calls(values: np.ndarray, true: np.ndarray) -> pd.DataFrame:
    """The true and false positives at or below each distinct value."""
    given = ~np.isnan(values)
    thresholds, position = np.unique(values[given], return_inverse=True)
    tp, fp = (
        np.bincount(position[side], minlength=len(thresholds)).cumsum()
        for side in (true[given], ~true[given])
    )
    return pd.DataFrame({"threshold": thresholds, "tp": tp, "fp": fp})


def _roc(method: str, values: np.ndarray, true: np.ndarray, unit: str) -> pd.DataFrame:
    if true.all() or not true.any():
        raise ValueError(
            f"A ROC curve needs both kinds, but `truth` marks {true.sum():,} of {len(true):,} {unit}."
        )
    calls = _calls(values, true)
    fpr, tpr = np.append(0, calls["fp"] / (~true).sum()), np.append(0, calls["tp"] / true.sum())
    thresholds = np.append(-np.inf, calls["threshold"])
    return pd.DataFrame(
        {"method": method, "threshold": thresholds, "fpr": fpr, "tpr": tpr, "auc": np.trapezoid(tpr, fpr)}
    )
