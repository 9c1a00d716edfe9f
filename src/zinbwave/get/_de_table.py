from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.lazy import loaded
from .._anndata.read.de_results import cells_of_tests, read_tests
from .._anndata.read.genes import inherited_symbols, symbols_of
from .._anndata.read.screens import cells_of_sets
from .._anndata.store import de_results as de_store
from .._anndata.store.kinds import DE_TESTS
from .._anndata.store.pooling import POOLED_COLUMNS
from .._de.effect_sizes import compute_lfc_bounds
from .._de.table import UNTESTED
from .._de.weighting import FDR
from .._runtime.arguments import check_choice, check_number, check_whole


def de_table(
    adata: AnnData,
    group: Any = None,
    *,
    split: Any = None,
    n_genes: int | None = None,
    sort_by: Literal["scores", "lfc_bound", "auc"] = "scores",
    pval_cutoff: float | None = None,
    log2fc_min: float | None = None,
    log2fc_max: float | None = None,
    gene_symbols: str | None = None,
    key: str = DE_TESTS.key,
) -> pd.DataFrame:
    """The results of :func:`zinbwave.tl.rank_genes_weighted`: a row for each group and gene, best first.

    Parameters
    ----------
    adata
        A tested object.
    group
        A group or a contrast, or a list of them. None gives all.
    split
        Likewise, levels of the test's `split_by`.
    n_genes
        Keep so many rows of each test, after filtering and sorting. None keeps all.
    sort_by
        ``"scores"`` ranks by evidence. ``"lfc_bound"`` ranks the discoveries at 5% FDR by their log2 fold change less
        3 standard errors, which it adds as a column; the other genes lie between the raised and the lowered ones.
        ``"auc"``, for tests of groups of cells, ranks by how well a gene separates the group from its reference.
    pval_cutoff
        Keep the genes whose ``pvals_adj`` is below this, as in scanpy.
    log2fc_min, log2fc_max
        Keep the genes whose ``logfoldchanges`` is above the one, and below the other.
    gene_symbols
        A `var` column of names to add beside ``names``, as in scanpy. None is the test's.
    key
        The test's `key_added`, or that of ``sc.tl.filter_rank_genes_groups``, for the genes that it kept.

    Returns
    -------
    A new table, whose columns are described in :doc:`/reference/stored`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.rank_genes_weighted(adata, "cell_type", groups="CD19+ B")
    >>> len(zw.get.de_table(adata, "CD19+ B"))
    765
    """
    tested = read_tests(adata, key)
    check_choice("sort_by", sort_by, ("scores", "lfc_bound", "auc"))
    if n_genes is not None:
        check_whole("n_genes", n_genes, 1)
    table = tested.whole(tested.chosen(split, group)).dropna(subset="names")
    table = table.filter([*de_store.PUBLIC_COLUMNS, *POOLED_COLUMNS])
    if sort_by == "auc" and ("auc" not in table or table["auc"].isna().all()):
        raise ValueError(
            f'`sort_by="auc"` requires a test of groups of cells, and `uns[{key!r}]` has no AUC. Use '
            '`sort_by="lfc_bound"`, or rerun the test if an earlier release stored it.'
        )
    for argument, limit, name, passes in (
        ("pval_cutoff", pval_cutoff, "pvals_adj", np.less),
        ("log2fc_min", log2fc_min, "logfoldchanges", np.greater),
        ("log2fc_max", log2fc_max, "logfoldchanges", np.less),
    ):
        if limit is not None:
            check_number(argument, limit, lambda _: True, "a finite number, or None")
            table = table[passes(table[name], limit)]
    if sort_by != "scores":
        table = _sort_by_effect(table, sort_by)
    if n_genes is not None:
        table = _group_by_test(table).head(n_genes)
    table = table.astype({"names": str, "status": str}).reset_index(drop=True)
    if (gene_symbols := inherited_symbols(adata, gene_symbols, tested.params)) is not None:
        table.insert(2, gene_symbols, symbols_of(adata, table["names"], gene_symbols))
    return table


def _group_by_test(table: pd.DataFrame) -> Any:
    return table.groupby(list(table.columns.intersection(["split", "group"])), sort=False)


def _sort_by_effect(table: pd.DataFrame, sort_by: str) -> pd.DataFrame:
    """Sort within each test. Ties keep the order of the scores."""
    if sort_by == "auc":
        keys = [-table["auc"]]
    else:
        changes = table["logfoldchanges"]
        table = table.assign(lfc_bound=compute_lfc_bounds(changes.to_numpy(), table["lfc_se"].to_numpy()))
        is_discovery = table["pvals_adj"] <= FDR
        keys = [-table["lfc_bound"].where(is_discovery, 0), np.where(changes < 0, 1, -1) * is_discovery]
    return table.iloc[np.lexsort([*keys, _group_by_test(table).ngroup()])]


def for_scanpy(adata: AnnData, group: Any = None, *, split: Any = None, key: str = DE_TESTS.key) -> AnnData:
    """Some tests of a result, as an object for scanpy's ``rank_genes_groups`` plots.

    A result of more than some hundreds of tests has no arrays for scanpy, as a file could not hold them.

    Parameters
    ----------
    adata
        A tested object.
    group, split, key
        As in :func:`de_table`.

    Returns
    -------
    A new object with the tests under scanpy's default key, and `X`, `var` and `obsm` to draw them by. It has
    the cells of those groups and of their reference, labelled in ``obs["tested"]``; all cells, for contrasts.
    A cell in several of the groups counts for the first.
    The reference has no test of its own, so leave its cells out before you draw ``values_to_plot``.

    Examples
    --------
    >>> import scanpy as sc
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.rank_genes_weighted(adata, "cell_type")
    >>> some = zw.get.for_scanpy(adata, ["CD19+ B", "Dendritic"])
    >>> some.obs["tested"].cat.categories.to_list()
    ['CD19+ B', 'Dendritic', 'rest']
    >>> axes = sc.pl.rank_genes_groups_dotplot(some, n_genes=5, dendrogram=False, show=False)
    """
    tested = read_tests(adata, key)
    chosen = tested.chosen(split, group)
    first_statuses = tested.record["table"]["status"].to_numpy()[tested.record["starts"][chosen]]
    chosen = chosen[first_statuses != UNTESTED]
    if len(set(np.diff(tested.record["starts"])[chosen])) > 1:
        raise ValueError(
            "scanpy's arrays need as many genes for each group, and `pairs` listed others. Choose one `group`."
        )
    fields = [
        de_store.field_name(each.get("split"), each["group"])
        for _, each in tested.tests.iloc[chosen].iterrows()
    ]
    if not fields or not de_store.fit_in_arrays(fields):
        raise ValueError(
            f"scanpy's arrays hold from one test to some hundreds, of distinct names, and these are {len(fields):,}. "
            "Choose some with `group` and `split`."
        )
    obs, cells = loaded(adata.obs), np.ones(adata.n_obs, bool)
    params = {name: tested.params[name] for name in ("groupby", "reference", "method", "use_raw")}
    if tested.params["column"] is not None or tested.params.get("membership"):
        params |= {"groupby": "tested", "reference": de_store.field_name(None, params["reference"])}
        while params["reference"] in fields:
            params["reference"] += " of the cells"
        labels = de_store.as_text([*fields, params["reference"]])
        labels = labels.take(
            (cells_of_tests if tested.params["column"] else cells_of_sets)(adata, key, tested, chosen),
            allow_fill=True,
        ).remove_unused_categories()
        obs, cells = obs.assign(tested=labels), ~labels.isna()
    part = adata if cells.all() else adata[cells]
    return AnnData(
        part.X[:] if adata.isbacked else loaded(part.X),
        obs=obs[cells].copy(),
        var=loaded(adata.var).copy(),
        obsm={
            name: loaded(values)
            for name, values in part.obsm.items()
            if np.ndim(values) == 2 and not hasattr(values, "columns")
        },
        uns={"rank_genes_groups": {"params": params, **de_store.scanpy_arrays(tested.whole(chosen), fields)}},
    )
