from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from anndata import AnnData

from .. import get
from .._anndata.store.kinds import DE_TESTS
from .._de.table import UNTESTED
from ._workbook import check_destination, make_sheet_names, write_workbook


def write_excel(
    adata: AnnData,
    path: str | PathLike[str],
    *,
    group: Any = None,
    split: Any = None,
    n_genes: int | None = None,
    sort_by: Literal["scores", "lfc_bound", "auc"] = "scores",
    pval_cutoff: float | None = None,
    gene_symbols: str | None = None,
    extra_sheets: Mapping[str, pd.DataFrame] | None = None,
    key: str = DE_TESTS.key,
) -> None:
    """Write a workbook: :func:`zinbwave.get.de_summary`, then a sheet of :func:`zinbwave.get.de_table` for each test.

    Gene names and labels are written as text, so Excel turns neither ``SEPT2`` into a date nor ``=x`` into a formula.
    Sheet names are made valid and unique, and the summary's column ``sheet`` gives each test's. The sheet of a test
    that could not be made has only its header. This needs the ``excel`` extra.

    Parameters
    ----------
    adata, group, split, n_genes, sort_by, pval_cutoff, gene_symbols, key
        As in :func:`zinbwave.get.de_table`.
    path
        An ``.xlsx`` file. One that exists is replaced, once the new one is complete.
    extra_sheets
        Further tables by name, such as those of :func:`zinbwave.get.gsea`. An index is written if it has a name or
        holds text.

    Examples
    --------
    >>> import os, tempfile
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.rank_genes_weighted(adata, "cell_type", groups="CD19+ B")
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     zw.io.write_excel(adata, f"{directory}/markers.xlsx", n_genes=100)
    ...     os.listdir(directory)
    ['markers.xlsx']
    """
    summary = get.de_summary(adata, group, split=split, key=key)
    check_destination(destination := Path(path).expanduser())
    extra_sheets = {} if extra_sheets is None else extra_sheets
    if not isinstance(extra_sheets, Mapping) or not all(
        isinstance(each, pd.DataFrame) for each in extra_sheets.values()
    ):
        raise TypeError("`extra_sheets` must be a mapping from sheet names to pandas DataFrames.")
    table = get.de_table(
        adata,
        group,
        split=split,
        n_genes=n_genes,
        sort_by=sort_by,
        pval_cutoff=pval_cutoff,
        gene_symbols=gene_symbols,
        key=key,
    )
    table = table[table["status"] != UNTESTED]
    label_columns = [name for name in ("split", "group") if name in table]
    rows_by_test = {test: rows.drop(columns=label_columns) for test, rows in table.groupby(label_columns)}
    tests = list(summary[label_columns].itertuples(index=False, name=None))
    # With one group, its name would only shorten the splits' names.
    part_count = 1 if summary["group"].nunique() == 1 else 2
    names = make_sheet_names(
        ["Summary", *(" - ".join(test[:part_count]) for test in tests), *map(str, extra_sheets)]
    )
    summary.insert(0, "sheet", names[1 : 1 + len(tests)])
    header = table.head(0).drop(columns=label_columns)
    tables = [
        summary,
        *(rows_by_test.get(test, header) for test in tests),
        *map(_flatten_index, extra_sheets.values()),
    ]
    write_workbook(destination, dict(zip(names, tables, strict=True)))


def _flatten_index(table: pd.DataFrame) -> pd.DataFrame:
    is_positional = table.index.name is None and pd.api.types.is_integer_dtype(table.index)
    return table if is_positional else table.reset_index(allow_duplicates=True)
