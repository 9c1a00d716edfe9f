"""Tables as the sheets of an Excel workbook, through XlsxWriter."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from .._design.columns import is_continuous
from .._runtime.messages import progress

#: Excel's limits.
MAX_ROWS, MAX_COLUMNS, MAX_CELL_CHARACTERS, MAX_SHEET_NAME_LENGTH = 1_048_576, 16_384, 32_767, 31
RESERVED_SHEET_NAME = "history"
MIN_COLUMN_WIDTH, MAX_COLUMN_WIDTH = 10, 40


def check_destination(path: Path) -> None:
    if path.suffix.lower() != ".xlsx":
        raise ValueError(f"`path` must end in '.xlsx', or Excel will not open it; got {str(path)!r}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"`path`: there is no directory {str(path.parent)!r}. Create it first.")


def make_sheet_names(labels: Iterable[str]) -> list[str]:
    """Return valid names, which are unique whatever their case."""
    names, used_names = [], {RESERVED_SHEET_NAME}
    for label in labels:
        stem, number = re.sub(r"[\[\]:*?/\\\x00-\x1f]", "_", label), 1
        name = _truncate_name(stem, "")
        while name.casefold() in used_names:
            number += 1
            name = _truncate_name(stem, f" ({number})")
        names.append(name)
        used_names.add(name.casefold())
    return names


def _truncate_name(stem: str, suffix: str) -> str:
    """Excel counts UTF-16 code units, and allows no apostrophe at either end."""
    code_units = stem.encode("utf-16-le", "replace")[: 2 * (MAX_SHEET_NAME_LENGTH - len(suffix))]
    return (code_units.decode("utf-16-le", "ignore").strip("' ") or "Sheet") + suffix


def write_workbook(path: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    """Nothing is written to `path` unless all sheets succeed."""
    try:
        import xlsxwriter
    except ImportError as error:
        raise ImportError(
            "`io.write_excel` needs XlsxWriter. Install it with `pip install XlsxWriter`."
        ) from error
    for name, table in tables.items():
        _check_limits(name, table)
    with (
        TemporaryDirectory(dir=path.parent) as directory,
        progress("writing", "sheets", len(tables)) as bar,
    ):
        temporary_path = Path(directory, path.name)
        workbook = xlsxwriter.Workbook(
            temporary_path, {"constant_memory": True, "tmpdir": directory, "use_zip64": True}
        )
        text_format = workbook.add_format({"num_format": "@"})
        header_format = workbook.add_format({"num_format": "@", "bold": True})
        for name, table in tables.items():
            _write_sheet(workbook.add_worksheet(name), table, text_format, header_format)
            bar.update()
        workbook.close()
        temporary_path.replace(path)


def _check_limits(name: str, table: pd.DataFrame) -> None:
    if len(table) >= MAX_ROWS or table.shape[1] > MAX_COLUMNS:
        raise ValueError(
            f"Sheet {name!r} would have {len(table) + 1:,} rows and {table.shape[1]:,} columns, and Excel allows "
            f"{MAX_ROWS:,} and {MAX_COLUMNS:,}. Pass `n_genes` or `pval_cutoff`, or write the table with `to_csv`."
        )
    for column, values in table.items():
        if not is_continuous(values) and (length := values.astype(str).str.len().max()) > MAX_CELL_CHARACTERS:
            raise ValueError(
                f"Column {column!r} of sheet {name!r} has a text of {length:,.0f} characters, and Excel allows "
                f"{MAX_CELL_CHARACTERS:,}. Shorten it, or write the table with `to_csv`."
            )


def _write_sheet(sheet: Any, table: pd.DataFrame, text_format: Any, header_format: Any) -> None:
    """Write row by row, as the constant-memory mode requires. Missing values are blank, and infinite ones are text."""
    columns = []
    for index, (name, values) in enumerate(table.items()):
        sheet.write_string(0, index, str(name), header_format)
        cells, is_text = np.full(len(values), None), values.notna().to_numpy()
        if is_continuous(values):
            numbers = values.to_numpy(float, na_value=np.nan)
            cells[np.isfinite(numbers)], is_text = numbers[np.isfinite(numbers)], np.isinf(numbers)
        cells[is_text] = texts = list(map(str, values[is_text]))
        width = max(map(len, [str(name), *texts])) + 3
        sheet.set_column(index, index, min(max(width, MIN_COLUMN_WIDTH), MAX_COLUMN_WIDTH))
        columns.append(cells)
    for row, row_cells in enumerate(zip(*columns, strict=True), 1):
        for index, value in enumerate(row_cells):
            if isinstance(value, float):
                sheet.write_number(row, index, value)
            elif value is not None:
                sheet.write_string(row, index, value, text_format)
    sheet.freeze_panes(1, 1)
    if table.size:
        sheet.autofilter(0, 0, len(table), table.shape[1] - 1)
    # XlsxWriter keeps a file open for each sheet, and a screen has thousands. It reopens them when it saves.
    sheet._opt_close()
