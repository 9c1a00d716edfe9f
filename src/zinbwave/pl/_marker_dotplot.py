from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .._anndata.read.any_results import is_joint_test
from .._anndata.read.de_results import read_tests
from .._anndata.store.de_results import joint_label
from .._anndata.store.kinds import DE_TESTS
from .._runtime.arguments import check_share, check_whole
from ._figure import finish, label_columns, panels, plain, resize_for_matrix
from ._gene_tables import get_gene_labels, pivot_genes, read_tested_rows, resolve_genes

MAX_DOT_AREA = 170
LEGEND_FRACTIONS = (0.25, 0.5, 1)


def marker_dotplot(
    adata: AnnData,
    group: Any = None,
    *,
    split: Any = None,
    n_genes: int = 4,
    genes: str | Sequence[str] | None = None,
    sort_by: Literal["scores", "lfc_bound", "auc"] = "lfc_bound",
    alpha: float = 0.05,
    gene_symbols: str | None = None,
    key: str = DE_TESTS.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """A dot plot of each tested group's top raised genes.

    A dot's area is the fraction of cells with a count, and its colour the mean count at average depth, relative to the
    gene's largest. Both are from the test's table, so neither `X` nor scanpy's preset matters. A lone group is drawn
    with its reference.

    Parameters
    ----------
    adata, group, split, sort_by, gene_symbols, key
        As in :func:`zinbwave.get.de_table`.
    n_genes
        The most markers of each group. A gene is drawn once, for the first group that has it.
    genes
        Draw these genes instead.
    alpha
        The FDR of a marker.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.rank_genes_weighted(adata, "cell_type")
    >>> "CD79A" in [label.get_text() for label in zw.pl.marker_dotplot(adata, show=False).get_xticklabels()]
    True
    """
    table = read_tested_rows(adata, group, split, key, sort_by)
    check_whole("n_genes", n_genes, 1)
    check_share("alpha", alpha)
    if any(is_joint_test(rows) for _, rows in table.groupby("test")):
        raise ValueError(
            "A joint test has no raised genes. Test with `groupby`, or draw `zw.pl.lfc_heatmap`."
        )
    markers = table[(table["pvals_adj"] <= alpha) & (table["logfoldchanges"] > 0)]
    markers = markers.groupby("test").head(n_genes).drop_duplicates("names")
    if genes is None and markers.empty:
        raise ValueError(f"No gene is raised at `alpha={alpha}`. Name the `genes` to draw, or raise `alpha`.")
    names = list(markers["names"]) if genes is None else resolve_genes(adata, genes, gene_symbols, key)
    params = read_tests(adata, key).params
    reference = (
        "reference" if params["column"] is None and not params.get("membership") else params["reference"]
    )
    fractions, means = (_tabulate_sides(table, names, statistic, reference) for statistic in ("pct", "mean"))
    fractions.columns = get_gene_labels(adata, names, gene_symbols, key)
    # Results of format 1 have no means.
    intensities = (means / means.max().clip(lower=1e-100)).fillna(0.5).to_numpy()

    (panel,) = axes = panels(ax, 1)
    if ax is None:
        resize_for_matrix(panel, fractions, (0.23, 0.27), 2.6)
    rows, columns = np.indices(fractions.shape).reshape(2, -1)
    areas = MAX_DOT_AREA * fractions.fillna(0).to_numpy().ravel()
    dots = panel.scatter(
        columns,
        rows,
        areas,
        intensities.ravel(),
        cmap="Reds",
        vmin=0,
        vmax=1,
        edgecolors="0.4",
        linewidths=0.3,
    )
    for boundary in np.flatnonzero(np.diff(markers["test"].cat.codes)) if genes is None else []:
        panel.axvline(boundary + 0.5, color="0.8", linewidth=0.6, zorder=0)
    label_columns(panel, list(fractions.columns))
    panel.set_yticks(range(len(fractions)), map(plain, fractions.index))
    panel.set(xlim=(-0.7, len(names) - 0.3), ylim=(len(fractions) - 0.3, -0.7))
    panel.grid(False)
    panel.figure.colorbar(
        dots, ax=panel, label="Relative mean count", pad=0.01, shrink=min(1, 12 / len(fractions))
    )
    handles = [
        Line2D(
            [],
            [],
            color="0.5",
            marker="o",
            markersize=(MAX_DOT_AREA * value) ** 0.5,
            linestyle="",
            label=f"{value:.0%}",
        )
        for value in LEGEND_FRACTIONS
    ]
    panel.legend(
        handles=handles, title="Cells with a count", loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False,
        fontsize="small", title_fontsize="small", columnspacing=0.8,
    )  # fmt: skip
    return finish(axes, ax, show)


def _tabulate_sides(table: pd.DataFrame, names: list[str], statistic: str, reference: str) -> pd.DataFrame:
    """Return (groups x genes), with a row for the reference of each split that has a single group."""
    group_values, reference_values = (
        pivot_genes(table, names, f"{statistic}_{side}") for side in ("group", "reference")
    )
    tests = table.drop_duplicates("test").reindex(columns=["test", "split", "group"]).astype(object)
    rows = []
    for (test, split, group), is_alone in zip(
        tests.to_numpy(), ~tests["split"].duplicated(keep=False), strict=True
    ):
        prefix = None if pd.isna(split) else split
        rows.append(group_values[test].rename(joint_label(prefix, group)))
        if is_alone:
            rows.append(reference_values[test].rename(joint_label(prefix, reference)))
    return pd.DataFrame(rows, dtype=float)
