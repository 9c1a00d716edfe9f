from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.read.any_results import is_joint_test
from .._anndata.read.de_results import read_tests, rows_with
from .._anndata.store.abundance import ABUNDANCE
from .._anndata.store.kinds import DE_TESTS
from .._anndata.store.pooling import check_pooled
from .._de.table import UNTESTED
from .._runtime.arguments import check_number, check_share, listing
from ._de_table import de_table

SIZE_COLUMNS = ["n_cells_group", "n_cells_reference", "n_samples_group", "n_samples_reference"]


def de_summary(
    adata: AnnData,
    group: Any = None,
    *,
    split: Any = None,
    alpha: float = 0.05,
    pooled: bool = False,
    key: str = DE_TESTS.key,
) -> pd.DataFrame:
    """A row for each test of :func:`zinbwave.tl.rank_genes_weighted`: what it rests on, and what it found.

    Parameters
    ----------
    adata, group, split, key
        As in :func:`de_table`.
    alpha
        The FDR of a discovery.
    pooled
        Count the discoveries of :func:`zinbwave.tl.pool_effects`, whose ``lfsr`` is at most `alpha`.

    Returns
    -------
    The ``group``, the ``split`` (missing without `split_by`) and the ``unit`` of replication; ``n_cells_group``,
    ``n_cells_reference``, ``n_samples_group`` and ``n_samples_reference``; ``n_tested``, the genes with a p-value;
    ``n_significant``, ``n_up`` and ``n_down``; and the ``status``, ``"ok"`` or ``"too few samples"``.
    A test of cells has no numbers of samples, a joint test no ``n_up`` or ``n_down``, and a result that an earlier
    release stored no numbers of cells or samples.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.rank_genes_weighted(adata, "cell_type", groups="CD19+ B")
    >>> zw.get.de_summary(adata)[["group", "unit", "n_cells_group", "status"]].to_numpy().tolist()
    [['CD19+ B', 'cell', 95, 'ok']]
    """
    stored = read_tests(adata, key)
    check_share("alpha", alpha)
    indices, unit = stored.chosen(split, group), stored.params["unit"]
    table = stored.whole(indices)
    if pooled:
        check_pooled(table, key)
    boundaries = np.cumulative_sum(np.diff(stored.record["starts"])[indices], include_initial=True)
    counts = pd.DataFrame(
        [_count_discoveries(table.iloc[start:stop], alpha, pooled) for start, stop in pairwise(boundaries)],
        indices,
        ["n_tested", "n_significant", "n_up", "n_down", "status"],
    )
    labels = stored.tests.reset_index(drop=True).reindex(indices, columns=["group", "split"]).astype(str)
    sizes = stored.record.get("sizes", pd.DataFrame()).reset_index(drop=True)
    sizes = sizes.filter(like="n_cells" if unit == "cell" else "n_").reindex(indices, columns=SIZE_COLUMNS)
    summary = pd.concat([labels.assign(unit=unit), sizes, counts], axis=1).reset_index(drop=True)
    return summary.astype(dict.fromkeys(summary.filter(regex="^n_"), "Int64"))


def _count_discoveries(rows: pd.DataFrame, alpha: float, pooled: bool) -> tuple[Any, ...]:
    error_rate, change = ("lfsr", "lfc_posterior") if pooled else ("pvals_adj", "logfoldchanges")
    changes = rows[change][(rows[error_rate] <= alpha) & rows["names"].notna()]
    by_sign = (None, None) if is_joint_test(rows) else ((changes > 0).sum(), (changes < 0).sum())
    return (
        rows["pvals"].count(),
        len(changes),
        *by_sign,
        UNTESTED if (rows["status"] == UNTESTED).all() else "ok",
    )


def effect_sharing(
    adata: AnnData,
    group: Any = None,
    *,
    split: Any = None,
    alpha: float = 0.05,
    factor: float = 0.5,
    key: str = DE_TESTS.key,
) -> pd.DataFrame:
    """The fraction of responses that each pair of splits shares, from :func:`zinbwave.tl.pool_effects`.

    Parameters
    ----------
    adata
        An object with pooled effects.
    group
        The tested group. None is the only one, or the second of two that were tested against each other.
    split, key
        As in :func:`de_table`.
    alpha
        A response is a gene that was tested in both splits, and has an ``lfsr`` of at most this in either.
    factor
        It is shared if its two posterior fold changes have one sign, and the smaller is at least this fraction of the
        larger. 0 compares only the signs.

    Returns
    -------
    A symmetric table of the pooled splits, which is NaN for a pair without any response.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> adata = adata[adata.obs["cell_type"].isin(["Dendritic", "CD14+ Monocyte"])].copy()
    >>> adata.obs["half"] = [index % 2 for index in range(adata.n_obs)]
    >>> zw.tl.rank_genes_weighted(adata, "cell_type", groups="Dendritic", split_by="half")
    >>> zw.tl.pool_effects(adata)
    >>> bool(zw.get.effect_sharing(adata).loc["0", "1"] > 0.9)
    True
    """
    table = de_table(adata, group, split=split, key=key)
    check_pooled(table, key)
    check_share("alpha", alpha)
    check_number("factor", factor, lambda value: 0 <= value < 1, "at least 0 and below 1")
    groups, params = table["group"].unique(), read_tests(adata, key).params
    is_mirrored = params["reference"] == "rest" and params.get("n_groups") == 2
    if len(groups) != 1 and not (is_mirrored and len(groups) == 2):
        raise ValueError(f"`uns[{key!r}]` has several groups: {listing(groups, 30)}. Name one with `group`.")
    table = table[(table["group"] == groups[-1]) & table["lfsr"].notna()].astype({"split": str})
    splits = pd.Index(table["split"].unique(), name="split")
    changes, lfsr = (
        table.pivot(index="names", columns="split", values=name)[splits].to_numpy().T
        for name in ("lfc_posterior", "lfsr")
    )
    sharing = np.full((len(splits), len(splits)), np.nan)
    for index, (change, rate) in enumerate(zip(changes, lfsr, strict=True)):
        is_response = np.minimum(rate, lfsr) <= alpha
        # The product over the larger square is the signed ratio of the smaller change to the larger.
        is_shared = change * changes > factor * np.maximum(change**2, changes**2)
        totals = is_response.sum(1)
        np.divide((is_shared & is_response).sum(1), totals, out=sharing[index], where=totals > 0)
    return pd.DataFrame(sharing, splits, splits)


def abundance_table(adata: AnnData, group: Any = None, *, key: str = ABUNDANCE.key) -> pd.DataFrame:
    """The results of :func:`zinbwave.tl.compare_abundance`: a row for each group and cell type, by falling score.

    Parameters
    ----------
    adata
        An object on which `tl.compare_abundance` has run.
    group
        A group, or a list of them. None gives all.
    key
        The `key_added` of `tl.compare_abundance`.

    Returns
    -------
    The ``group``; ``names``, the cell types; ``scores``, the p-value as a signed z; ``logfoldchanges``, the log2
    change of the type's ratio to the baseline types, and its ``lfc_se``; ``pvals``; ``pvals_adj``, by Benjamini and
    Hochberg within the group; ``proportion_group`` and ``proportion_reference``, the means of the samples'
    proportions; and ``is_baseline``, whether the type was one of the baseline.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> adata.obs["donor"] = ["a", "b", "c", "d"] * 175
    >>> adata.obs["arm"] = adata.obs["donor"].isin(["a", "b"])
    >>> zw.tl.compare_abundance(adata, "cell_type", groupby="arm", sample_key="donor")
    >>> len(zw.get.abundance_table(adata))
    10
    """
    table = rows_with(ABUNDANCE.read(adata, key)["table"], "group", group)
    return table.astype({"group": str, "names": str}).reset_index(drop=True)
