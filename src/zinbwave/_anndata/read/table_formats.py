"""Other tools' tables of test results, with their columns under our names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._design.columns import as_labels
from ..._runtime.arguments import listing

#: The names of each column in scanpy, DESeq2, edgeR, limma, Seurat, illico, pdex and pertpy, by precedence.
COLUMN_ALIASES = {
    "names": ("names", "gene", "genes", "gene_id", "feature", "variable"),
    "pvals": ("pvals", "pvalue", "PValue", "P.Value", "p_val", "pval", "p_value", "p"),
    "pvals_adj": ("pvals_adj", "padj", "FDR", "fdr", "adj.P.Val", "p_val_adj", "pval_adj", "adj_p_value", "qval"),
    "logfoldchanges": (
        "logfoldchanges", "log2FoldChange", "logFC", "avg_log2FC", "log2fc", "log_fc", "log2_fold_change", "fold_change",
    ),
    "lfc_se": ("lfc_se",),
    "statistic": ("scores", "stat", "t", "LR", "F", "z_score", "t_value"),
    "group": ("group", "cluster", "pert", "target", "comparison", "contrast"),
}  # fmt: skip


def convert_to_frame(adata: AnnData, source: Any, name: str) -> pd.DataFrame:
    """Return a pandas table with a flat index, from a pandas or Polars table or a vector of p-values."""
    if type(source).__module__.startswith("polars.") and hasattr(source, "columns"):
        return pd.DataFrame({column: source[column].to_numpy() for column in source.columns})
    if isinstance(source, pd.Series):
        source = source.to_frame("pvals")
    if isinstance(source, pd.DataFrame):
        if source.index.names == ["pert", "feature"] and "statistic" in source:
            source = source[source["statistic"] != -1]  # illico's rows for the reference itself
        return source.reset_index() if source.index.nlevels > 1 else source
    if isinstance(source, np.ndarray | Sequence) and len(source) == adata.n_vars and np.isscalar(source[0]):
        return pd.DataFrame({"pvals": source}, adata.var_names)
    raise TypeError(
        f"{name!r} must be a key of `uns`, a table, or a p-value for each of the {adata.n_vars:,} genes; got "
        f"{type(source).__name__}. Give several tables as a mapping from their labels."
    )


def find_column(table: pd.DataFrame, standard_name: str) -> pd.Series | None:
    return next((table[alias] for alias in COLUMN_ALIASES[standard_name] if alias in table), None)


def find_test_rows(table: pd.DataFrame) -> dict[tuple[str | None, str], np.ndarray]:
    """Return the row indices of each split and group. Without such columns, they are None and ""."""
    groups = find_column(table, "group")
    if groups is None or groups.isna().all():  # pertpy labels a lone contrast None
        return {(None, ""): np.arange(len(table))}
    labels = as_labels(groups)
    if "split" not in table:
        rows = table.groupby(labels).indices
        return {(None, group): rows[group] for group in labels.categories}
    rows = table.groupby([as_labels(table["split"]), labels]).indices
    return dict(sorted(rows.items(), key=lambda item: item[1][0]))


def standardize_columns(source: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return the numeric columns under our names, indexed by gene."""
    if find_column(source, "pvals") is None or source.empty:
        raise ValueError(
            f"{name!r} has no p-values. Name their column one of {listing(COLUMN_ALIASES['pvals'])}; "
            f"it has {len(source):,} rows, and the columns {listing(source.columns, 30)}."
        )
    names = find_column(source, "names")
    table = pd.DataFrame(index=pd.Index(source.index if names is None else names, dtype=object).map(str))
    for column in ("pvals", "pvals_adj", "logfoldchanges", "lfc_se", "statistic"):
        if (values := find_column(source, column)) is None:
            continue
        numbers = pd.to_numeric(values, errors="coerce").to_numpy(float, na_value=np.nan)
        is_invalid, requirement = np.isnan(numbers) & values.notna().to_numpy(), "numbers"
        if column.startswith("pvals"):
            is_invalid, requirement = is_invalid | (numbers < 0) | (numbers > 1), "numbers from 0 to 1"
        if is_invalid.any():
            raise ValueError(
                f"Column {values.name!r} of {name!r} must hold {requirement}, or NaN; gene "
                f"{table.index[is_invalid.argmax()]!r} has {listing(values[is_invalid].head(1))}."
            )
        # illico's `fold_change` is a ratio, but some releases of pdex gave this name to its logarithm.
        if values.name == "fold_change" and not (numbers < 0).any():
            with np.errstate(divide="ignore"):
                numbers = np.log2(numbers)
        table[column] = numbers
    return table
