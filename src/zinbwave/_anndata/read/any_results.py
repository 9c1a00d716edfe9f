"""Test results from anywhere (our keys, scanpy's, other tools' tables) in one form."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from ..._design.columns import as_list, known_labels, label_text
from ..._numerics.pvalues import benjamini_hochberg, signed_z
from ..._runtime.arguments import listing
from ..store import de_results as de_store
from ..store.kinds import DE_TESTS, MOCK_NULL, check_anndata
from .de_results import read_tests
from .genes import gene_names, inherited_symbols, symbols_of
from .table_formats import COLUMN_ALIASES, convert_to_frame, find_test_rows, standardize_columns

LOG_OF_SMALLEST_P = float(np.log(np.finfo(float).smallest_subnormal))


class MethodResults(NamedTuple):
    """One method's tables, by group; without groups, one table under the label "".

    A table has the columns `symbol`, `pvals` and `pvals_adj`, and a row for each gene that the AnnData has;
    one of ours, for each gene that was tested.
    Where fold changes were given, it also has `logfoldchanges` and `scores`, the signed z.
    """

    name: str
    tables: dict[str, pd.DataFrame]
    params: Mapping[str, Any]
    key: str | None  # in `uns`, if the test is ours
    tests: dict[str, tuple[str | None, str]]  # each label's split and group

    def select_labels(self, group: Any, split: Any = None) -> list[str]:
        return (
            list(self.tables) if list(self.tables) == [""] else select_test_labels(self.tests, group, split)
        )

    def select_label(self, group: Any, split: Any = None) -> str:
        """Return the label of exactly one test."""
        labels = self.select_panel_labels(group, split)
        if len(labels) != 1:
            raise ValueError(
                f"{self.name!r} has several groups: {listing(labels, 30)}. Name one with `group`."
            )
        return labels[0]

    def select_panel_labels(self, group: Any, split: Any = None) -> list[str]:
        """Return one label for each split, or those of a list of groups.

        Of two groups that were tested against each other, None selects the second.
        """
        labels = self.select_labels(group, split)
        if group is not None:
            return labels
        labels_by_split: dict[str | None, list[str]] = {}
        for label in labels:
            labels_by_split.setdefault(self.tests[label][0], []).append(label)
        for siblings in labels_by_split.values():
            if len(siblings) > 1 and not self._are_mirrored(siblings):
                raise ValueError(
                    f"{self.name!r} has several groups: {listing(siblings, 30)}. Name one with `group`."
                )
        return [siblings[-1] for siblings in labels_by_split.values()]

    def _are_mirrored(self, labels: Sequence[str]) -> bool:
        first, second = self.tables[labels[0]]["pvals"].align(self.tables[labels[1]]["pvals"])
        return len(labels) == 2 and np.allclose(first, second, rtol=1e-3, atol=1e-6, equal_nan=True)

    def get_signed_table(self, label: str) -> pd.DataFrame:
        """Return the tested genes of a group, with their fold changes."""
        if "logfoldchanges" not in self.tables[label]:
            raise ValueError(
                f"{self.name!r} has no log2 fold changes. Give a table with one of the columns "
                f"{listing(COLUMN_ALIASES['logfoldchanges'])}."
            )
        return self.tables[label].dropna(subset=["pvals", "logfoldchanges"])


def select_test_labels(tests: Mapping[str, tuple[str | None, str]], group: Any, split: Any) -> list[str]:
    """Return the labels of some groups in some splits; None is all. `group` may also be a whole label."""
    if split is not None:
        splits = dict.fromkeys(name for name, _ in tests.values() if name is not None)
        requested = list(map(label_text, as_list(split)))
        if unknown := [name for name in requested if name not in splits]:
            raise ValueError(
                f"`split`: there is no tested level {unknown[0]!r}. Tested levels: {listing(splits, 30)}."
            )
        tests = {label: test for name in requested for label, test in tests.items() if test[0] == name}
    if group is None:
        return list(tests)
    groups = known_labels("group", group, dict.fromkeys([*(name for _, name in tests.values()), *tests]))
    return as_list(label for name in groups for label, test in tests.items() if name in (label, test[1]))


def is_joint_test(table: pd.DataFrame) -> bool:
    """Whether the rows of one test have unsigned effect sizes, which we store without standard errors."""
    if "lfc_se" not in table or not (is_tested := table["pvals"].notna()).any():
        return False
    return bool(table["lfc_se"][is_tested].isna().all())


def read_results(adata: AnnData, results: Any, gene_symbols: str | None) -> list[MethodResults]:
    """From a key or a table, a list of keys, or a mapping from labels to keys and tables."""
    if isinstance(results, list | tuple) and all(isinstance(each, str) for each in results):
        results = {key: key for key in results}
    if not isinstance(results, Mapping):
        return [read_result(adata, results, gene_symbols)]
    if not results:
        raise ValueError("`results` must hold at least one method.")
    return [read_result(adata, source, gene_symbols, str(name)) for name, source in results.items()]


def read_result(
    adata: AnnData, source: Any, gene_symbols: str | None = None, name: str | None = None
) -> MethodResults:
    check_anndata(adata)
    name = name or (source if isinstance(source, str) else "result")
    is_ours = isinstance(source, str) and DE_TESTS.is_at(adata, source)
    if is_ours:
        stored = read_tests(adata, source)
        frame, params = stored.table(), stored.params
        if frame.empty:
            raise ValueError(f"scanpy's filter has left no gene in `uns[{source!r}]`. Loosen it.")
        gene_symbols = inherited_symbols(adata, gene_symbols, params)
    elif isinstance(source, str):
        frame, params = _read_scanpy_table(adata, source), adata.uns[source]["params"]
    else:
        frame, params = convert_to_frame(adata, source, name), {}
    table = standardize_columns(frame, name)
    if is_ours:
        table["scores"], table["log_cpm"] = (
            frame[column].to_numpy(float) for column in ("scores", "log_cpm")
        )
    rows = find_test_rows(frame)
    tests = {de_store.joint_label(*test): test for test in rows}
    tables = {label: table.iloc[rows[test]] for label, test in tests.items()}
    if not is_ours:
        tables = {label: _complete_table(adata, part, name, gene_symbols) for label, part in tables.items()}
    names = pd.Index(np.concatenate([part.index for part in tables.values()])).unique()
    symbols = pd.Series(symbols_of(adata, names, gene_symbols), names)
    tables = {label: part.assign(symbol=symbols) for label, part in tables.items()}
    return MethodResults(name, tables, params, source if is_ours else None, tests)


def _read_scanpy_table(adata: AnnData, key: str) -> pd.DataFrame:
    def is_ranking(record: Any) -> bool:
        return isinstance(record, Mapping) and {"params", "names", "pvals"} <= set(record)

    if not is_ranking(adata.uns.get(key)):
        raise KeyError(
            f"`uns[{key!r}]` holds no test with p-values. Run `zw.tl.rank_genes_weighted` or `sc.tl.rank_genes_groups`, "
            f"or use one of the keys: {listing(each for each in adata.uns if is_ranking(adata.uns[each]))}."
        )
    import scanpy as sc  # slow to import, and needed only here

    groups = adata.uns[key]["names"].dtype.names
    table = pd.concat(sc.get.rank_genes_groups_df(adata, each, key=key).assign(group=each) for each in groups)
    return table.astype({"group": pd.CategoricalDtype(list(groups))})


def _complete_table(adata: AnnData, table: pd.DataFrame, name: str, gene_symbols: str | None) -> pd.DataFrame:
    if "pvals_adj" not in table:
        table = table.assign(pvals_adj=benjamini_hochberg(table["pvals"].to_numpy()))
    if gene_symbols is not None:
        symbols = gene_names(adata, gene_symbols)
        clear = ~symbols.duplicated(keep=False) & ~symbols.isin(adata.var_names)
        table = table.rename(index=dict(zip(symbols[clear], adata.var_names[clear], strict=True)))
    if not (known := table.index.isin(adata.var_names)).any():
        raise ValueError(
            f"No gene of {name!r} ({listing(table.index, 3)}) is in `var_names` ({listing(adata.var_names, 3)}). "
            "Put the genes' names in its index, or in a column 'names'. If they are symbols, name the column of "
            "`var` that holds them in `gene_symbols`."
        )
    table = table[known]
    if not table.index.is_unique:
        raise ValueError(
            f"{name!r} has several rows for {listing(table.index[table.index.duplicated()].unique(), 3)}. Give a table "
            "of one comparison; if `var_names` repeat, run `adata.var_names_make_unique()` before the test."
        )
    if "logfoldchanges" in table and "scores" not in table:
        table = table.assign(scores=_compute_scores(table))
    return table.drop(columns="statistic", errors="ignore")


def _compute_scores(table: pd.DataFrame) -> np.ndarray:
    """The signed z. Genes whose p underflowed come just past all others, in the order of their statistic."""
    pvalues, change = table["pvals"].to_numpy(), table["logfoldchanges"].to_numpy()
    underflowed = pvalues == 0
    log_p = np.log(np.where(underflowed, 1, pvalues))
    strength = table.get("statistic", table["logfoldchanges"]).abs().fillna(0).to_numpy()
    log_p[underflowed] = LOG_OF_SMALLEST_P - stats.rankdata(strength[underflowed])
    return signed_z(log_p, change)


def read_mock(adata: AnnData, key: str) -> dict[str, np.ndarray]:
    """Each method's (draws x genes) p-values."""
    record = MOCK_NULL.read(adata, key)
    return dict(zip(map(str, record["methods"]), record["pvals"], strict=True))
