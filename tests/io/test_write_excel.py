import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

import zinbwave as zw
from zinbwave.io import _workbook


@pytest.fixture
def study(donors):
    donors.var_names = ["SEPT2", "=x", "007", "1e5", "http://a.b", *donors.var_names[5:]]
    donors.obs["kind"] = donors.obs["kind"].map({"p": "CD4+/CD25 T", "q": "summary", "r": "=1+1"})
    zw.tl.rank_genes_weighted(donors, "condition", reference="control", sample_key="donor", split_by="kind")
    return donors


def test_workbook_holds_every_test_with_text_intact(study, tmp_path):
    extra = pd.DataFrame({"value": [np.inf, np.nan, 1.5]}, ["a", "b", "c"])
    zw.io.write_excel(study, path := tmp_path / "study.xlsx", extra_sheets={"Extra": extra})
    assert list(tmp_path.iterdir()) == [path]
    workbook, summary = openpyxl.load_workbook(path), pd.read_excel(path)
    assert workbook.sheetnames == ["Summary", "=1+1", "CD4+_CD25 T", "summary (2)", "Extra"]
    assert summary["n_up"].to_list() == zw.get.de_summary(study)["n_up"].to_list()
    for sheet, split in summary[["sheet", "split"]].to_numpy():
        expected, (header, *rows) = zw.get.de_table(study, split=split), workbook[sheet].values
        table = pd.DataFrame(rows, columns=header)
        assert table["names"].to_list() == expected["names"].to_list()
        assert {cell.data_type for cell in workbook[sheet]["A"]} == {"s"}
        np.testing.assert_allclose(table["pvals_adj"].astype(float), expected["pvals_adj"])
    assert list(workbook["Extra"].values) == [("index", "value"), ("a", "inf"), ("b", None), ("c", 1.5)]

    zw.io.write_excel(study, path, split="summary", pval_cutoff=0)
    assert [sheet.max_row for sheet in openpyxl.load_workbook(path)] == [2, 1]


def test_sheet_names_are_valid_and_unique():
    labels = ["a" * 40, "A" * 35, "'x'", "History", "[]:*?/\\", "''", "\N{MICROBE}" * 20]
    expected = ["a" * 31, "A" * 27 + " (2)", "x", "History (2)", "_" * 7, "Sheet", "\N{MICROBE}" * 15]
    assert _workbook.make_sheet_names(labels) == expected


def test_refusals_leave_an_existing_file_intact(study, tmp_path, monkeypatch):
    (path := tmp_path / "study.xlsx").write_text("earlier")
    for table, message in (
        (pd.DataFrame({"x": np.zeros(2**20)}), "1,048,577 rows.*`n_genes`"),
        (pd.DataFrame({"x": ["a" * 40_000]}), "40,000 characters"),
    ):
        with pytest.raises(ValueError, match=message):
            zw.io.write_excel(study, path, extra_sheets={"large": table})
    with pytest.raises(ValueError, match="xlsx"):
        zw.io.write_excel(study, tmp_path / "study.csv")
    with pytest.raises(FileNotFoundError, match="no directory"):
        zw.io.write_excel(study, tmp_path / "absent" / "study.xlsx")
    monkeypatch.setitem(sys.modules, "xlsxwriter", None)
    with pytest.raises(ImportError, match="pip install XlsxWriter"):
        zw.io.write_excel(study, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
