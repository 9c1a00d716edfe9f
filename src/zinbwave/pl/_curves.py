from collections.abc import Mapping, Sequence
from itertools import cycle, product
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .. import metrics
from .._anndata.store.kinds import DE_TESTS, WAVE_FIT
from .._runtime.arguments import check_choice
from ._figure import COLORS, finish, panels, plain

Styles = Mapping[str, Mapping[str, Any]] | None
MAX_POINTS = 2000
MAX_LEGEND_INSIDE = 4


def fdp_tpr(
    adata: AnnData,
    results: Any = DE_TESTS.key,
    *,
    truth: Any = "is_de",
    group: Any = None,
    gene_symbols: str | None = None,
    levels: float | Sequence[float] = (0.01, 0.05, 0.1),
    max_fdp: float = 0.4,
    styles: Styles = None,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot each method's true positive rate against its false discovery proportion.

    Circles mark the calls at each nominal FDR, and are filled where the FDP is no higher than that
    level (Van den Berge et al. 2018, Figure 3). A good method is high, with its circles filled.

    Parameters
    ----------
    adata, results, truth, group, gene_symbols
        As in :func:`zinbwave.metrics.fdp_tpr`.
    levels
        The nominal FDRs. Circles grow with the level.
    max_fdp
        Where the axis ends, unless a circle lies beyond.
    styles
        For some methods' labels, properties of their lines, such as ``{"color": "red"}``.

    Examples
    --------
    >>> adata = zw.sim.simulate(zw.datasets.pbmc700(), n_cells=100, n_genes=300)
    >>> zw.tl.rank_genes_weighted(adata, "group", method="edger", weights=None, calibrate=False)
    >>> zw.pl.fdp_tpr(adata, show=False).get_xlabel()
    'False discovery proportion'
    """
    if levels is None or not 0 < max_fdp <= 1:
        raise ValueError(
            f"`levels` must be nominal FDRs, and `max_fdp` above 0 and at most 1; got {levels} and {max_fdp}."
        )
    nominal = np.unique(levels)
    points = metrics.fdp_tpr(
        adata, results, truth=truth, group=group, gene_symbols=gene_symbols, levels=nominal.tolist()
    )
    curves = metrics.fdp_tpr(adata, results, truth=truth, group=group, gene_symbols=gene_symbols, levels=None)
    looks = _looks(points["method"].unique() if len(points) else curves["method"].unique(), styles)

    (panel,) = axes = panels(ax, 1)
    for level in nominal:
        panel.axvline(level, color="0.75", linestyle=":", linewidth=1, zorder=0)
    handles = []
    for method, look in looks.items():
        curve, own = curves[curves["method"] == method], points[points["method"] == method]
        handles += panel.plot(curve["fdp"], curve["tpr"], label=plain(method), **look)
        color = handles[-1].get_color()
        fills = [color if held else "white" for held in own["fdp"] <= own["level"]]
        sizes = np.linspace(70, 25, len(own))[::-1]
        panel.scatter(
            own["fdp"], own["tpr"], sizes, facecolors=fills, edgecolors=color, linewidths=1.4, zorder=3
        )
    right = max(max_fdp, min(1.05 * points["fdp"].to_numpy().max(initial=0), 1.02))
    panel.set(xlabel="False discovery proportion", ylabel="True positive rate")
    panel.set(xlim=(-0.025 * right, right), ylim=(-0.025, 1.02))
    if len(nominal):
        shown = ", ".join(f"{100 * level:g}%" for level in nominal)
        for fill, label in (("0.3", f"FDR {shown}: held"), ("white", f"FDR {shown}: exceeded")):
            handles.append(
                Line2D([], [], color="0.3", marker="o", linestyle="", markerfacecolor=fill, label=label)
            )
    _legend(panel, handles, ax is None)
    return finish(axes, ax, show)


def roc(
    adata: AnnData,
    results: Any = DE_TESTS.key,
    *,
    truth: Any = "is_de",
    group: Any = None,
    gene_symbols: str | None = None,
    styles: Styles = None,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot each method's ROC curve, with the area under it.

    Parameters
    ----------
    adata, results, truth, group, gene_symbols
        As in :func:`zinbwave.metrics.fdp_tpr`.
    styles, ax, show
        As in :func:`fdp_tpr`.

    Examples
    --------
    >>> adata = zw.sim.simulate(zw.datasets.pbmc700(), n_cells=100, n_genes=300)
    >>> zw.tl.rank_genes_weighted(adata, "group", method="edger", weights=None, calibrate=False)
    >>> zw.pl.roc(adata, show=False).get_xlabel()
    'False positive rate'
    """
    table = metrics.roc(adata, results, truth=truth, group=group, gene_symbols=gene_symbols)
    return _draw_roc(table, ("False positive rate", "True positive rate"), styles, ax, show)


def excess_zero_roc(
    adata: AnnData,
    keys: str | Sequence[str] = WAVE_FIT.key,
    *,
    truth: str = "excess_zero",
    layer: str | None = None,
    styles: Styles = None,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot how well low weights find the excess zeros (Van den Berge et al. 2018, Figure 2b).

    Parameters
    ----------
    adata, keys, truth, layer
        As in :func:`zinbwave.metrics.excess_zero_roc`.
    styles, ax, show
        As in :func:`fdp_tpr`.

    Examples
    --------
    >>> adata = zw.sim.add_zeros(zw.datasets.pbmc700(), 0.2)
    >>> zw.tl.fit_zinbwave(adata, n_comps=0)
    >>> zw.pl.excess_zero_roc(adata, show=False).get_ylabel()
    'Share of excess zeros found'
    """
    table = metrics.excess_zero_roc(adata, keys, truth=truth, layer=layer)
    return _draw_roc(
        table, ("Share of NB zeros taken for excess", "Share of excess zeros found"), styles, ax, show
    )


def _draw_roc(
    table: pd.DataFrame, labels: tuple[str, str], styles: Styles, ax: Any, show: bool | None
) -> Axes | list[Axes] | None:
    looks = _looks(table["method"].unique(), styles)
    (panel,) = axes = panels(ax, 1)
    handles = []
    for method, look in looks.items():
        curve = table[table["method"] == method]
        # Both ends of every step that can be seen are kept.
        moved = np.diff(np.floor((curve["fpr"] + curve["tpr"]) * MAX_POINTS / 2)) > 0
        curve = curve[np.append(True, moved) | np.append(moved, True)]
        label = f"{plain(method)} (AUC {curve['auc'].iloc[0]:.2f})"
        handles += panel.plot(curve["fpr"], curve["tpr"], label=label, **look)
    panel.axline((0, 0), slope=1, color="0.75", linestyle=":", linewidth=1, zorder=0)
    panel.set(xlabel=labels[0], ylabel=labels[1], xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    _legend(panel, handles, ax is None)
    return finish(axes, ax, show)


def _looks(methods: Sequence[str], styles: Styles) -> dict[str, dict[str, Any]]:
    for label in styles or {}:
        check_choice("styles", label, list(methods))
    # The last colour, yellow, is too faint for a line.
    defaults = cycle(product(("-", "--", ":", "-."), COLORS[:-1]))
    return {
        method: {"linestyle": dashes, "color": color, "linewidth": 1.6, **(styles or {}).get(method, {})}
        for method, (dashes, color) in zip(methods, defaults, strict=False)
    }


def _legend(panel: Axes, handles: list[Line2D], own_figure: bool) -> None:
    if len(handles) <= MAX_LEGEND_INSIDE:
        panel.legend(handles=handles, loc="best", frameon=False, fontsize="small")
        return
    panel.legend(handles=handles, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    if own_figure:
        figure: Any = panel.figure
        figure.set_figwidth(figure.get_figwidth() + 2.4)
