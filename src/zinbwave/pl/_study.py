from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.cluster import hierarchy

from .. import get
from .._anndata.read.any_results import is_joint_test
from .._anndata.store.kinds import DE_TESTS
from .._anndata.store.pooling import check_pooled
from .._runtime.arguments import check_share, check_whole
from ._figure import COLORS, JOINT_COLOR, draw_heatmap, finish, panels, plain, resize_for_matrix
from ._gene_tables import get_gene_labels, label_tests, pivot_genes, read_tested_rows, resolve_genes


def de_counts(
    adata: AnnData,
    group: Any = None,
    *,
    split: Any = None,
    alpha: float = 0.05,
    pooled: bool = False,
    key: str = DE_TESTS.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot the numbers of raised and lowered genes in each test.

    The numbers follow a test's power as much as its response, so each label gives its samples or cells.

    Parameters
    ----------
    adata, group, split, alpha, pooled, key
        As in :func:`zinbwave.get.de_summary`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.rank_genes_weighted(adata, "cell_type", groups="CD19+ B")
    >>> zw.pl.de_counts(adata, show=False).get_yticklabels()[0].get_text()
    'CD19+ B (95 v 605 cells)'
    """
    summary = get.de_summary(adata, group, split=split, alpha=alpha, pooled=pooled, key=key)
    if summary.empty:
        raise ValueError("`group` and `split` must name at least one test.")
    unit, is_joint = summary["unit"].iloc[0], summary["n_up"].isna()
    labels = [
        label if is_unsided or pd.isna(sizes[0]) else f"{label} ({sizes[0]:,} v {sizes[1]:,} {unit}s)"
        for label, is_unsided, *sizes in zip(
            label_tests(summary),
            is_joint,
            summary[f"n_{unit}s_group"],
            summary[f"n_{unit}s_reference"],
            strict=True,
        )
    ]
    (panel,) = axes = panels(ax, 1)
    if ax is None:
        figure: Any = panel.figure
        figure.set_size_inches(4.5 + 0.085 * max(map(len, labels)), 1.4 + 0.28 * max(len(labels), 4))
    is_tested = summary["status"] == "ok"
    for column, mask, sign, label, color in (
        ("n_down", ~is_joint, -1, "Lower", COLORS[0]),
        ("n_up", ~is_joint, 1, "Higher", COLORS[1]),
        ("n_significant", is_joint, 1, "Differs", JOINT_COLOR),
    ):
        if len(counts := summary[column][mask & is_tested].astype(int)):
            bars = panel.barh(counts.index, sign * counts, color=color, label=label)
            panel.bar_label(
                bars, [f"{count:,}" if count else "" for count in counts], padding=2, size="small"
            )
    for row in summary.index[~is_tested]:
        panel.annotate(
            summary["status"][row],
            (0, row),
            (4, 0),
            textcoords="offset points",
            va="center",
            color="0.4",
            size="small",
        )
    panel.axvline(0, color="0.3", linewidth=0.8)
    panel.set_yticks(range(len(labels)), map(plain, labels))
    panel.use_sticky_edges = False
    panel.margins(x=0.15)
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    panel.xaxis.set_major_formatter(lambda count, _: f"{abs(count):,.0f}")
    panel.set(xlabel=f"Genes at {'lfsr' if pooled else 'FDR'} ≤ {alpha:g}", ylim=(len(labels) - 0.4, -0.6))
    if is_tested.any():
        panel.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return finish(axes, ax, show)


def lfc_heatmap(
    adata: AnnData,
    group: Any = None,
    *,
    split: Any = None,
    genes: int | str | Sequence[str] = 30,
    alpha: float = 0.05,
    pooled: bool | None = None,
    gene_symbols: str | None = None,
    key: str = DE_TESTS.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """A heat map of log2 fold changes, with a row for each gene and a column for each test.

    Stars mark discoveries. Genes without a test are grey.

    Parameters
    ----------
    adata, group, split, gene_symbols, key
        As in :func:`zinbwave.get.de_table`.
    genes
        The genes to draw, in order; or how many to take from the tests in turn, which gives each test's largest
        raised and lowered discoveries first. Those are ordered by similarity.
    alpha
        The FDR, or the local false sign rate, of a discovery.
    pooled
        Draw the posterior fold changes of :func:`zinbwave.tl.pool_effects`. None does so if it has run.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.rank_genes_weighted(adata, "cell_type", groups=["CD19+ B", "Dendritic"])
    >>> zw.pl.lfc_heatmap(adata, genes=["CD79A", "LYZ", "CD3D"], show=False).images[0].get_array().shape
    (3, 2)
    """
    table = read_tested_rows(adata, group, split, key, "lfc_bound")
    check_share("alpha", alpha)
    if pooled := "lfsr" in table if pooled is None else pooled:
        check_pooled(table, key)
    change_column, error_rate_column = (
        ("lfc_posterior", "lfsr") if pooled else ("logfoldchanges", "pvals_adj")
    )
    joint_flags = {is_joint_test(rows) for _, rows in table.groupby("test")}
    if len(joint_flags) > 1:
        raise ValueError(
            "Joint tests have no sign, and cannot share a colour scale with the others. Choose with `group`."
        )
    table = table[table["pvals"].notna()]
    if isinstance(genes, str) or not np.isscalar(genes):
        names = resolve_genes(adata, genes, gene_symbols, key)
    else:
        check_whole("genes", genes, 1)
        names = _select_top_genes(table, int(genes), alpha)
        if len(names) > 2:
            profiles = pivot_genes(table, names, change_column).fillna(0).to_numpy()
            order = hierarchy.leaves_list(hierarchy.linkage(profiles, "average", optimal_ordering=True))
            names = [names[index] for index in order]
    changes = pivot_genes(table, names, change_column).set_axis(
        get_gene_labels(adata, names, gene_symbols, key)
    )
    is_discovery = pivot_genes(table, names, error_rate_column).to_numpy() <= alpha

    (panel,) = axes = panels(ax, 1)
    if ax is None:
        resize_for_matrix(panel, changes, (0.35, 0.2))
    # A fold change without evidence may be large, and does not set the scale.
    limit = np.nan_to_num(changes.abs().to_numpy())[is_discovery if is_discovery.any() else ...].max() or 1.0
    quantity = "Posterior log2 fold change" if pooled else "log2 fold change"
    quantity, limits = (
        ("Range of log2 fold changes", (0, limit)) if True in joint_flags else (quantity, (-limit, limit))
    )
    draw_heatmap(
        panel, changes, is_discovery, limits, f"{quantity}\n★ {'lfsr' if pooled else 'FDR'} ≤ {alpha:g}"
    )
    if "split" in table and table["group"].nunique() == 1:
        panel.set_title(plain(table["group"].iloc[0]))
    return finish(axes, ax, show)


def _select_top_genes(table: pd.DataFrame, count: int, alpha: float) -> list[str]:
    """Take discoveries from each test and sign in turn, by their bounds, and then the other genes by their scores."""
    is_discovery = table["pvals_adj"] <= alpha
    signs = np.where(table["logfoldchanges"] < 0, -1, 1)
    ranks = (
        (table["lfc_bound"] * signs).where(is_discovery).groupby([table["test"], signs]).rank(ascending=False)
    )
    order = np.lexsort([-table["scores"].abs(), ranks.fillna(np.inf)])
    return list(table["names"].iloc[order].drop_duplicates().head(count))
