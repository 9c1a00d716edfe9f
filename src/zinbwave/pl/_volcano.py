from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from scipy import special

from .._anndata.read.any_results import is_joint_test, read_result
from .._anndata.read.counts import choose_layer, read_counts
from .._anndata.read.genes import gene_mask, inherited_symbols
from .._anndata.store.kinds import DE_TESTS
from .._design.columns import as_list
from .._models.simulation.zero_model import log_cpm
from .._runtime.arguments import check_share, check_whole
from ._figure import COLORS, JOINT_COLOR, create_facets, finish, get_category_colors, plain, spread_rare_genes
from ._point_labels import PointLabels, label_points

FOLD_CHANGE = "log2 fold change"
JOINT_EFFECT = "Range of log2 fold changes (joint test)"


class _Comparison(NamedTuple):
    genes: pd.DataFrame
    title: str
    colors: tuple[Any, Any]  # of the group and of the reference
    is_joint: bool

    @property
    def effect_label(self) -> str:
        return JOINT_EFFECT if self.is_joint else FOLD_CHANGE


def volcano(
    adata: AnnData,
    group: Any = None,
    *,
    split: Any = None,
    key: Any = DE_TESTS.key,
    alpha: float = 0.05,
    min_log2fc: float = 0.0,
    genes: int | Sequence[str] = 10,
    gene_symbols: str | None = None,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot each gene's p-value against its fold change.

    Discoveries take the colour that scanpy gave the group, or the reference, in which they are higher;
    those of a joint test have no direction.
    For our tests the height is exact even where the p-value underflows to 0.

    Parameters
    ----------
    adata
        A tested object.
    group
        The tested group, or a list for a panel each. None is the only one, or the second of two that were
        tested against each other.
    split
        One or more levels of the test's `split_by`, each in a panel. None draws all that were tested.
    key
        The `key_added` of our test or scanpy's, or another tool's table (:ref:`other-tools`).
    alpha
        The FDR at which genes are coloured.
    min_log2fc
        The least absolute log2 fold change of a coloured gene.
    genes
        The genes to name, or how many of the strongest discoveries.
    gene_symbols
        A `var` column of names to draw, and by which `genes` may name them. None is the test's.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.rank_genes_weighted(adata, "cell_type", groups="CD19+ B")
    >>> zw.pl.volcano(adata, show=False).get_title()
    'CD19+ B vs rest'
    """
    comparisons = _read_comparisons(adata, key, group, split, alpha, min_log2fc, genes, gene_symbols)
    axes, point_labels = create_facets(ax, len(comparisons)), []
    for panel, comparison in zip(axes, comparisons, strict=True):
        table = comparison.genes
        height = -(np.log(2) + special.log_ndtr(-table["scores"].abs())) / np.log(10)
        height = height.where(table["scores"] != 0, -np.log10(table["pvals"].clip(lower=1e-300)))
        panel.set(xlabel=comparison.effect_label, ylabel="-log10 p-value")
        panel.axvline(0, color="0.5", linewidth=0.8, zorder=0)
        point_labels.append(_draw_genes(panel, comparison, table["logfoldchanges"], height, alpha))
    label_points(axes, point_labels, circled=True)
    return finish(axes, ax, show)


def ma(
    adata: AnnData,
    group: Any = None,
    *,
    split: Any = None,
    key: Any = DE_TESTS.key,
    alpha: float = 0.05,
    min_log2fc: float = 0.0,
    genes: int | Sequence[str] = 10,
    gene_symbols: str | None = None,
    layer: str | None = None,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot each gene's fold change against its abundance.

    Parameters
    ----------
    adata, group, split, key, alpha, min_log2fc, genes, gene_symbols, ax, show
        As in :func:`volcano`.
    layer
        The counts that give the abundance for results other than ours. None is ``layers["counts"]``
        if it exists, else `X`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.rank_genes_weighted(adata, "cell_type", groups="CD19+ B")
    >>> [text.get_text() for text in zw.pl.ma(adata, genes=["CD79A"], show=False).texts]
    ['CD79A']
    """
    comparisons = _read_comparisons(adata, key, group, split, alpha, min_log2fc, genes, gene_symbols)
    overall = pd.Series(dtype=float)
    if "log_cpm" not in comparisons[0].genes:
        overall = pd.Series(log_cpm(read_counts(adata, choose_layer(adata, layer))), adata.var_names)
    axes, point_labels = create_facets(ax, len(comparisons)), []
    for panel, comparison in zip(axes, comparisons, strict=True):
        table = comparison.genes
        abundance = table["log_cpm"] if overall.empty else overall[~overall.index.duplicated()][table.index]
        panel.set(xlabel="Average log2 counts per million", ylabel=comparison.effect_label)
        spread_rare_genes(panel, abundance)
        panel.axhline(0, color="0.5", linewidth=0.8, zorder=0)
        point_labels.append(_draw_genes(panel, comparison, abundance, table["logfoldchanges"], alpha))
    label_points(axes, point_labels, circled=True)
    return finish(axes, ax, show)


def _read_comparisons(
    adata: AnnData,
    key: Any,
    group: Any,
    split: Any,
    alpha: float,
    min_log2fc: float,
    genes: Any,
    gene_symbols: str | None,
) -> list[_Comparison]:
    result = read_result(adata, key, gene_symbols)
    check_share("alpha", alpha)
    tables = {label: result.get_signed_table(label) for label in result.select_panel_labels(group, split)}
    if not tables:
        raise ValueError("`group` and `split` must name at least one test.")
    requested = as_list(genes) if isinstance(genes, str) or not np.isscalar(genes) else None
    if requested is None:
        check_whole("genes", genes, 0)
    else:
        drawn_names = {name for table in tables.values() for name in (*table.index, *table["symbol"])}
        if missing := [gene for gene in requested if gene not in drawn_names]:  # untested, or an error
            gene_mask(adata, missing, "genes", inherited_symbols(adata, gene_symbols, result.params))
    groupby = result.params.get("column", result.params.get("groupby"))
    reference = "" if groupby is None else str(result.params["reference"])
    palette, comparisons = get_category_colors(adata, groupby), []
    for label, table in tables.items():
        changes, is_joint = table["logfoldchanges"], is_joint_test(table)
        is_discovery = (table["pvals_adj"] <= alpha) & (changes.abs() >= min_log2fc)
        if requested is None:
            is_named = table.index.isin(table["scores"][is_discovery].abs().nlargest(genes).index)
        else:
            is_named = table.index.isin(requested) | table["symbol"].isin(requested)
        # An infinite fold change is drawn at the edge of the finite ones.
        limit = np.abs(changes[np.isfinite(changes)].to_numpy()).max(initial=1)
        sign = (1 if is_joint else np.sign(changes)) * is_discovery
        points = table.assign(logfoldchanges=changes.clip(-limit, limit), sign=sign, is_named=is_named)
        colors = _choose_colors(palette, result.tests[label][1], reference)
        comparisons.append(
            _Comparison(points, f"{label} vs {reference}" if reference else label, colors, is_joint)
        )
    return comparisons


def _choose_colors(palette: dict[str, Any], group: str, reference: str) -> tuple[Any, Any]:
    if group not in palette:
        return COLORS[1], COLORS[0]
    if len(palette) == 2:
        reference = next(label for label in palette if label != group)
    return palette[group], palette.get(reference, "0.15")


def _draw_genes(
    panel: Axes, comparison: _Comparison, x: pd.Series, y: pd.Series, alpha: float
) -> PointLabels:
    """Draw the points and the legend, and return the labels to add, the strongest first."""
    genes = comparison.genes
    size = float(np.clip(40000 / max(len(genes), 1), 5, 16))
    # The markers distinguish the signs where scanpy's colours do not.
    classes = [(1, "Higher", comparison.colors[0], "^"), (-1, "Lower", comparison.colors[1], "v")]
    if comparison.is_joint:
        classes = [(1, "Differs", JOINT_COLOR, "o")]
    for sign, label, color, marker in [(0, "Other", "0.75", "o"), *classes]:
        mask = genes["sign"] == sign
        style: dict[str, Any] = {
            "color": color,
            "marker": marker,
            "s": size * (1 + abs(sign)),
            "linewidths": 0,
        }
        panel.scatter(x[mask], y[mask], label=f"{label} ({mask.sum():,})", rasterized=True, **style)
    panel.margins(0.1)
    panel.set_title(plain(comparison.title))
    panel.legend(
        title=f"FDR ≤ {alpha:g}",
        frameon=False,
        fontsize="small",
        title_fontsize="small",
        markerscale=np.sqrt(20 / size),
    )
    is_drawn = genes["is_named"] & np.isfinite(x) & np.isfinite(y)
    named = genes["scores"][is_drawn].abs().sort_values(ascending=False).index
    return PointLabels(np.column_stack([x[named], y[named]]), list(genes["symbol"][named]))
