"""What the plots of genes by tests share."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import get
from .._anndata.read.de_results import read_tests
from .._anndata.read.genes import gene_mask, gene_names, inherited_symbols, symbols_of
from .._anndata.store.de_results import joint_label
from .._de.table import UNTESTED
from .._design.columns import as_list, label_text


def label_tests(tests: pd.DataFrame) -> pd.Categorical:
    """Return each row's test label: its split if all rows share the group, and else its split and group."""
    if "split" not in tests or tests["split"].isna().all():
        codes, labels = pd.factorize(tests["group"].astype(str))
        return pd.Categorical.from_codes(codes, labels)
    codes, pairs = pd.MultiIndex.from_frame(tests[["split", "group"]]).factorize()
    has_one_group = tests["group"].nunique() == 1
    return pd.Categorical.from_codes(
        codes, [pair[0] if has_one_group else joint_label(*pair) for pair in pairs]
    )


def read_tested_rows(
    adata: AnnData, group: Any, split: Any, key: str, sort_by: Any = "scores"
) -> pd.DataFrame:
    """Return `get.de_table` without the tests that could not be made, and with each row's label in "test"."""
    table = get.de_table(adata, group, split=split, sort_by=sort_by, key=key)
    if (table := table[table["status"] != UNTESTED]).empty:
        raise ValueError("`group` and `split` select no test that could be made. See `zw.get.de_summary`.")
    return table.assign(test=label_tests(table))


def resolve_genes(adata: AnnData, genes: Any, gene_symbols: str | None, key: str) -> list[str]:
    """Return the `var_names` of some names or symbols, in the order given."""
    gene_symbols = inherited_symbols(adata, gene_symbols, read_tests(adata, key).params)
    requested, symbols = list(map(label_text, as_list(genes))), gene_names(adata, gene_symbols)
    gene_mask(adata, np.array(requested, object), "genes", gene_symbols)
    return as_list(
        name for gene in requested for name in adata.var_names[(adata.var_names == gene) | (symbols == gene)]
    )


def get_gene_labels(adata: AnnData, names: list[str], gene_symbols: str | None, key: str) -> list[str]:
    return symbols_of(adata, names, inherited_symbols(adata, gene_symbols, read_tests(adata, key).params))


def pivot_genes(table: pd.DataFrame, names: list[str], column: str) -> pd.DataFrame:
    """Return a column as (genes x tests), with NaN where there is no row."""
    rows = table[table["names"].isin(names)].reindex(columns=["names", "test", column])
    return rows.pivot(index="names", columns="test", values=column).reindex(
        names, columns=table["test"].cat.categories
    )
