"""Test results in an AnnData: scanpy's five arrays where a file can hold them, and a table of all else.

Each value is stored once. So what anndata and scanpy do to their arrays, we read too.
"""

import zlib
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._de.engines import Method
from ..._de.table import STATUSES, UNTESTED, Analysis, DeTable, TableOptions
from ..._design.columns import as_list
from ..._design.plan import Plan, adjusted_for
from ..._numerics.strata import spans
from ..._runtime.messages import log
from ..lazy import loaded
from .kinds import DE_TESTS, belongs

SCANPY_FIELDS = ("names", "scores", "logfoldchanges", "pvals", "pvals_adj")
PUBLIC_COLUMNS = [
    "group", "names", "scores", "logfoldchanges", "lfc_se", "pvals", "pvals_adj", "pvals_asymptotic", "statistic",
    "dispersion", "log_cpm", "n_effective", "pct_group", "pct_reference", "mean_group", "mean_reference", "auc",
    "status", "weakest", "split",
]  # fmt: skip
FRACTION_COLUMNS = {"pts": "pct_group", "pts_rest": "pct_reference"}
#: These often depend on the gene alone, and are then stored once for all tests.
GENE_COLUMNS = ("dispersion", "dispersion_trend", "log_cpm", "mean_count", "n_effective", "zero_weight")
#: HDF5 describes an array's fields in a header of 64 kB. Each takes its name, and at most so many bytes more.
HEADER_BYTES, BYTES_PER_FIELD = 65_000, 60
#: anndata can rename fields, so a name has at least this much room.
NAME_BYTES = 100


def label_columns(adata: AnnData) -> set[str]:
    """The columns of `obs` that tests have added."""
    return {
        f"{key}_groups"
        for key, record in adata.uns.items()
        if DE_TESTS.is_at(adata, key)
        and (params := record.get("params", {})).get("groupby") != params.get("column")
    } & set(adata.obs.columns)


def joint_label(split: str | None, group: str) -> str:
    """What our functions know a test by."""
    return group if split is None else f"{split}: {group}"


def field_name(split: str | None, group: str) -> str:
    """What scanpy knows a test by. Zarr's format 2 cannot save a field with a colon."""
    return (group if split is None else f"{split} | {group}").replace(":", "\N{RATIO}")


def fit_in_arrays(fields: Sequence[str]) -> bool:
    size = sum(max(len(field.encode()), NAME_BYTES) + BYTES_PER_FIELD for field in fields)
    return size <= HEADER_BYTES and len(set(fields)) == len(fields)


def scanpy_arrays(table: pd.DataFrame, fields: Sequence[str]) -> dict[str, np.ndarray]:
    """Of a table that has the same number of rows for each field."""
    kinds = dict.fromkeys(SCANPY_FIELDS, float) | {"names": object}
    return {
        name: np.rec.fromarrays(
            np.split(np.asarray(table[name], kind), len(fields)), dtype=[(field, kind) for field in fields]
        )
        for name, kind in kinds.items()
    }


class ScanpyRecord(dict[str, Any]):
    """A record that derives scanpy's `pts` and `pts_rest` on request, for `sc.tl.filter_rank_genes_groups`.

    They are not items, and so are not saved. As stored frames they would stop `write_h5ad` at a label with a slash,
    and every scanpy plot after `rename_categories`, which renames the fields of the five arrays alone.
    """

    def __contains__(self, key: object) -> bool:
        return key in FRACTION_COLUMNS or super().__contains__(key)

    def __missing__(self, key: str) -> pd.DataFrame:
        fractions, names = self["table"][FRACTION_COLUMNS[key]].to_numpy(), self["names"]
        # Every test has the same genes, in its own order.
        by_test = fractions.reshape(-1, len(names))[find_field_indices(self) >= 0]
        genes = pd.Index(names[names.dtype.names[0]], dtype=object)
        columns = {
            field: values[np.argsort(genes.get_indexer(names[field]))]
            for field, values in zip(names.dtype.names, by_test, strict=True)
        }
        return pd.DataFrame(columns, genes)


def find_field_indices(record: Mapping[str, Any]) -> np.ndarray:
    """Each test's field in scanpy's arrays; -1 for one that could not be made."""
    return np.asarray(record.get("field_indices", np.arange(len(record["tests"]))))


def as_text(values: Any) -> pd.Categorical:
    """Text that every version of anndata saves, in the order of appearance."""
    codes, texts = pd.Series(values).factorize()
    return pd.Categorical.from_codes(codes, pd.Index(texts.to_numpy(object), dtype=object))


def params_of(
    plan: Plan, analyses: Sequence[Analysis], method: Method, report: TableOptions, size_factors: Any
) -> dict[str, Any]:
    arguments, choice = plan.arguments, plan.choice
    reference = "0" if choice is None else plan.baseline or ("each" if choice.each else "rest")
    return {
        "groupby": arguments.groupby,
        "column": None if plan.labels is None else arguments.groupby,
        "membership": arguments.groupby if plan.labels is None else None,
        "n_groups": 0 if plan.labels is None else len(plan.labels.categories),
        "reference": reference,
        "references": np.array([] if choice is None else choice.reference, object),
        "clustered": arguments.clustered,
        "conserved_in": arguments.conserved_in,
        "lfc_threshold": report.lfc_threshold,
        "fdr_over": "all" if report.fdr_over_all else "group",
        "pairs": report.pairs is not None,
        "design": arguments.design,
        "sample_key": arguments.sample_key,
        "split_by": arguments.split_by,
        "unit": "cell" if arguments.sample_key is None else "sample",
        "min_cells": plan.min_cells,
        "summed_by": plan.divider,
        "method": method.name,
        "test": method.test,
        "calibrate": method.calibrate,
        "covariates": None
        if arguments.covariates is None
        else np.array(as_list(arguments.covariates), object),
        "adjusted_for": np.array(adjusted_for(analyses), object),
        "size_factors": size_factors if size_factors is None or isinstance(size_factors, str) else "given",
        "shrink_lfc": report.shrink_lfc,
        "independent_filtering": report.filtering_level or False,
        "use_raw": False,
        "corr_method": "benjamini-hochberg",
    }


def write_tests(
    adata: AnnData,
    key: str,
    tables: Sequence[DeTable],
    params: dict[str, Any],
    labels: Mapping[str, pd.Categorical],
    sizes: pd.DataFrame,
) -> None:
    """`labels` holds the cells' "group", "split" and "sample", and `sizes` a row for each table."""
    splits, groups, parts, shares, _ = zip(*tables, strict=True)
    # scanpy's filter keeps stored fold changes only if "layer" is its own argument, and else reads `X` or `.raw`.
    params = {
        **params,
        "weights_share": np.array(shares),
        "counts_layer": params["layer"],
        "layer": None,
        "use_raw": _is_scaled_with_raw(adata),
    }
    tests = pd.DataFrame(
        {"group": as_text(groups)} | ({"split": as_text(splits)} if "split" in labels else {})
    )
    starts = np.cumulative_sum([len(part["gene"]) for part in parts], include_initial=True)
    record = DE_TESTS.stamped(
        {"params": params, "tests": tests, "sizes": sizes, "starts": starts, "n_obs": adata.n_obs}
    )
    plot_column, plot_labels = f"{key}_groups", None
    if not params["pairs"] and fit_in_arrays(fields := list(map(field_name, splits, groups, strict=True))):
        table = _concatenate_parts(parts, adata.var_names)
        # scanpy would draw the first genes of an untested group as its markers.
        is_tested = table["status"].array.codes[starts[:-1]] != STATUSES.index(UNTESTED)
        rows = table
        if not is_tested.all():
            rows = table.loc[np.repeat(is_tested, np.diff(starts)), list(SCANPY_FIELDS)]
            first = is_tested.argmin()
            record["untested_names"] = table["names"].iloc[starts[first] : starts[first + 1]].to_numpy(object)
            record["field_indices"] = np.where(is_tested, np.cumsum(is_tested) - 1, -1)
        record = ScanpyRecord(record | scanpy_arrays(rows, list(compress(fields, is_tested))))
        table = table.drop(columns=list(SCANPY_FIELDS))
        plot_labels = _build_plot_labels(adata, labels, params["column"])
    else:
        log(
            "scanpy's arrays cannot hold these tests; `zw.get.for_scanpy` hands its plots those that you pick"
        )
        record["genes"] = _extract_gene_columns(parts, adata.n_vars)
        table = _concatenate_parts(parts, adata.var_names)
    record["table"] = table

    if plot_labels is not None:
        params["groupby"], adata.obs[plot_column] = plot_column, plot_labels
    elif plot_column in label_columns(adata) and plot_column != params["groupby"]:
        adata.obs = loaded(adata.obs).drop(columns=plot_column)
    if labels:
        cells = pd.DataFrame(labels, adata.obs_names)
        record["fit_id"] = zlib.crc32(pd.util.hash_pandas_object(cells, index=False).to_numpy().tobytes())
        record["labels_key"] = f"{key}_labels"
        adata.obsm[record["labels_key"]] = cells.assign(fit_id=record["fit_id"])
    elif DE_TESTS.is_at(adata, key):
        adata.obsm.pop(f"{key}_labels", None)
    adata.uns[key] = record


def _is_scaled_with_raw(adata: AnnData) -> bool:
    """Whether only `.raw` shows scanpy which cells express a gene."""
    if adata.raw is None or not isinstance(adata.X, np.ndarray):
        return False
    return bool((adata.X[:1] < 0).any() and adata.var_names.isin(adata.raw.var_names).all())


def _concatenate_parts(parts: Sequence[dict[str, np.ndarray]], names: pd.Index) -> pd.DataFrame:
    """The parts are emptied on the way, as they can be large."""
    table: dict[str, Any] = {
        name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])
    }
    table["names"] = pd.Categorical.from_codes(
        table.pop("gene"), pd.Index(names.to_numpy(object), dtype=object)
    )
    table["status"] = pd.Categorical.from_codes(table["status"], pd.Index(STATUSES, dtype=object))
    if "weakest" in table:
        table["weakest"] = as_text(table["weakest"])
    return pd.DataFrame(table, copy=False)


def _extract_gene_columns(parts: Sequence[dict[str, np.ndarray]], gene_count: int) -> pd.DataFrame:
    """Remove from the parts the columns in which each gene has one value, and return them with a row for each gene."""
    columns = {}
    for name in filter(parts[0].__contains__, GENE_COLUMNS):
        by_gene = np.full(gene_count, np.nan, parts[0][name].dtype)
        for part in parts:
            values, expected = part[name], by_gene.take(part["gene"])
            if (differs := values != expected).any():
                differs &= ~np.isnan(values)
                if not np.isnan(expected[differs]).all():
                    break
                by_gene[part["gene"][differs]] = values[differs]
        else:
            columns[name] = by_gene
            for part in parts:
                del part[name]
    return pd.DataFrame(columns, range(gene_count))


def _build_plot_labels(
    adata: AnnData, labels: Mapping[str, pd.Categorical], column: str | None
) -> pd.Categorical | None:
    """The cells' labels as scanpy's plots need them; None if the tested column will do, or if there is none."""
    if "group" not in labels:
        return None
    groups, splits = labels["group"], labels.get("split")
    codes, n_groups = groups.codes.astype(int), len(groups.categories)
    if splits is not None:
        codes = np.where(splits.isna() | groups.isna(), -1, splits.codes.astype(int) * n_groups + codes)
    used = np.unique(codes[codes >= 0])
    fields = as_text(
        [
            field_name(None if splits is None else splits.categories[split], groups.categories[group])
            for split, group in zip(*np.divmod(used, n_groups), strict=True)
        ]
    )
    if list(fields) == list(pd.Categorical(loaded(adata.obs[[column]])[column]).categories):
        return None
    return fields.take(pd.Index(used).get_indexer(codes), allow_fill=True)


def is_current(adata: AnnData, key: str) -> bool:
    """Whether the object has as many cells as when it was tested."""
    return bool(adata.uns[key]["n_obs"] == adata.n_obs)


def read_record(adata: AnnData, key: str) -> dict[str, Any]:
    """In the present format."""
    record = dict(DE_TESTS.read(adata, key))
    if "table" not in record:
        raise ValueError(
            f"`uns[{key!r}]` has lost its table; were objects concatenated? Run `zw.tl.rank_genes_weighted` again."
        )
    params = record["params"]
    record["params"] = {**params, "layer": params.get("counts_layer", params.get("layer")), "use_raw": False}
    if record["format_version"] == 1:
        record |= _from_version_1(record["table"])
    return {
        "starts": np.linspace(0, len(record["table"]), len(record["tests"]) + 1).round().astype(int)
    } | record


def read_rows(record: Mapping[str, Any], indices: np.ndarray) -> tuple[np.ndarray, pd.DataFrame]:
    """The rows of the tests at some positions, with all their columns; and first, which of those tests each is of."""
    owner, rows = spans(record["starts"][indices], record["starts"][indices + 1])
    table = record["table"].take(rows).reset_index(drop=True)
    others = {name: _read_fields(record, name, indices) for name in SCANPY_FIELDS if name not in table}
    if "genes" in record:
        others |= {
            name: values.to_numpy()[table["names"].array.codes] for name, values in record["genes"].items()
        }
    return owner, table.assign(**others)


def _read_fields(record: Mapping[str, Any], name: str, tests: np.ndarray) -> np.ndarray:
    """One of scanpy's arrays, as a column over the tests at some indices."""
    array = record[name]
    fields = [array[field] for field in array.dtype.names]
    if "untested_names" in record:  # index -1 finds it
        fill_value = np.nan if name.startswith("pvals") else 0.0
        fields.append(record["untested_names"] if name == "names" else np.full(len(array), fill_value))
    return np.concatenate([fields[0][:0], *(fields[index] for index in find_field_indices(record)[tests])])


def _from_version_1(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """That table repeated the labels and the arrays. Its numbers stay, as two of the arrays had fewer digits."""
    labels = table.filter(["group", "split"])
    tests = labels.drop_duplicates(ignore_index=True)
    return {"tests": tests, "table": table.drop(columns=[*labels, "names"])}


def read_labels(adata: AnnData, record: Mapping[str, Any]) -> pd.DataFrame | None:
    """The labels that the cells had in the test, if they are still known."""
    cells = loaded(adata.obsm.get(record["labels_key"])) if "labels_key" in record else None
    return cells if belongs(cells, record) else None
