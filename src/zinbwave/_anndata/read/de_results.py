"""Our stored tests, under the labels that they go by now."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._de.table import UNTESTED
from ..._design.columns import as_labels, known_labels, label_text
from ..store import de_results as de_store
from .annotations import read_column


class StoredTests(NamedTuple):
    """A result. `tests` has a "group", and perhaps a "split", for each test."""

    tests: pd.DataFrame
    params: Mapping[str, Any]
    record: Mapping[str, Any]  # as stored, under the labels of the time

    def chosen(self, split: Any = None, group: Any = None) -> np.ndarray:
        """The positions of the tests of some splits and groups; None is all."""
        tests = self.tests.apply(de_store.as_text)
        return rows_with(
            rows_with(tests.reset_index(drop=True), "split", split), "group", group
        ).index.to_numpy()

    def whole(self, chosen: np.ndarray) -> pd.DataFrame:
        """All rows of some tests. Those that scanpy's filter removed have no name."""
        owner, table = de_store.read_rows(self.record, chosen)
        if "weakest" in table and self.params["reference"] == "each":
            table["weakest"] = table["weakest"].map(self._renamed_rival, na_action="ignore")
        return table.assign(
            **{part: de_store.as_text(labels.iloc[chosen])[owner] for part, labels in self.tests.items()}
        )

    def _renamed_rival(self, label: str) -> str:
        """The label of a group, and perhaps the level that it was compared in."""
        renamed = dict(zip(self.record["tests"]["group"], self.tests["group"], strict=True))
        for old in sorted(renamed, key=len, reverse=True):
            if label == old or (self.params["conserved_in"] and label.startswith(f"{old} in ")):
                return renamed[old] + label.removeprefix(old)
        return label

    def table(self, split: Any = None, group: Any = None) -> pd.DataFrame:
        """The rows that hold a test."""
        whole = self.whole(self.chosen(split, group))
        return whole[whole["names"].notna() & (whole["status"] != UNTESTED)]


def rows_with(table: pd.DataFrame, column: str, labels: Any) -> pd.DataFrame:
    if labels is None:
        return table
    if column not in table:
        raise ValueError(f"`{column}` is for a test that was run with `split_by`.")
    rows = table[table[column].isin(known_labels(column, labels, dict.fromkeys(table[column].unique())))]
    return rows.assign(**{column: rows[column].cat.remove_unused_categories()})


def reference_labels(params: Mapping[str, Any]) -> list[str]:
    """The groups that were pooled as the reference; none for the rest, or for each other group."""
    if "references" in params:
        return list(params["references"])
    return [] if params["reference"] == "rest" or params["column"] is None else [params["reference"]]


def read_tests(adata: AnnData, key: str) -> StoredTests:
    """Labels are those of scanpy's arrays. A result without arrays follows a renaming of its columns."""
    record = de_store.read_record(adata, key)
    stored, params, then = (
        record["tests"].astype(object),
        record["params"],
        de_store.read_labels(adata, record),
    )
    tests, has_arrays = stored.copy(), "names" in record
    if has_arrays:
        has_field = de_store.find_field_indices(record) >= 0
        tests.loc[has_field, "group"] = _groups_of_fields(record["names"].dtype.names, stored[has_field])

    for part, name in label_columns_of(params).items():
        if then is None or name not in adata.obs:
            continue
        renamed = renaming(then[part], read_column(adata.obs, name, part))
        references = reference_labels(params) if part == "group" else []
        old, shown = [*stored[part], *references], [*tests[part], *references]
        if not has_arrays:
            shown = [renamed.get(label, label) for label in old]
        elif params["groupby"] == name and any(
            renamed.get(a) == a != b for a, b in zip(old, shown, strict=True)
        ):
            shown = old  # copies of an AnnData share their fields' names, and it is another that was renamed
        owners = {new: label for label, new in renamed.items()}
        if taken := [b for a, b in zip(old, shown, strict=True) if owners.get(b, a) != a]:
            raise ValueError(
                f"In `obs[{name!r}]`, {taken[0]!r} now names other cells than in `uns[{key!r}]`, which did not "
                "follow the renaming. Run `zw.tl.rank_genes_weighted` again, or undo the renaming."
            )
        tests[part] = shown[: len(tests)]
        if references:
            references = shown[len(tests) :]
            label = "rest" if tests[part].iloc[0] in references else " + ".join(references)
            params = {**params, "reference": label, "references": references}
    return StoredTests(tests, params, record)


def cells_of_tests(adata: AnnData, key: str, tested: StoredTests, chosen: np.ndarray) -> np.ndarray:
    """Each cell's place among some tests of groups; one past the last in their reference, and else -1."""
    record = tested.record
    tests, params = record["tests"].iloc[chosen], record["params"]
    if (cells := de_store.read_labels(adata, record)) is None:
        if "labels_key" in record:
            raise ValueError(
                f"`obsm[{record['labels_key']!r}]` no longer holds the labels that `uns[{key!r}]` was tested with. "
                "Run `zw.tl.rank_genes_weighted` again."
            )
        tests = tested.tests.iloc[chosen]  # version 1 kept no labels
        cells = pd.DataFrame(
            {
                part: as_labels(read_column(adata.obs, name, part))
                for part, name in label_columns_of(params).items()
            }
        )
    places = pd.MultiIndex.from_frame(tests).get_indexer(pd.MultiIndex.from_frame(cells[list(tests)]))
    references = reference_labels(params)
    compared = cells["group"].isin(references) if references else cells["group"].notna()
    if "split" in tests:
        compared &= cells["split"].isin(tests["split"])
    return np.where((places < 0) & compared, len(chosen), places)


def label_columns_of(params: Mapping[str, Any]) -> dict[str, str]:
    named = {"group": params["column"], "split": params["split_by"]}
    return {part: name for part, name in named.items() if name is not None}


def _groups_of_fields(fields: Sequence[object], stored: pd.DataFrame) -> list[str]:
    """A field that was renamed gives its name. Version 1 named fields by their joint labels."""
    splits = stored.get("split", [None] * len(stored))
    return [
        group
        if field in (de_store.field_name(split, group), de_store.joint_label(split, group))
        else str(field)
        for field, split, group in zip(fields, splits, stored["group"], strict=True)
    ]


def renaming(then: pd.Series, now: pd.Series) -> dict[str, str]:
    """Each label's present name. Empty if the cells have been grouped anew."""
    pairs = pd.DataFrame({"then": then.array, "now": now.array}).dropna().drop_duplicates()
    if not (pairs["then"].is_unique and pairs["now"].is_unique):
        return {}
    return dict(zip(pairs["then"], map(label_text, pairs["now"]), strict=True))
