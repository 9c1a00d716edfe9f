from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import StrMethodFormatter

from .. import get
from .._anndata.store.kinds import CLUSTER_CHECK
from .._runtime.arguments import check_whole
from ._figure import COLORS, finish, panels, plain


def check_clusters(
    adata: AnnData,
    *,
    n_pairs: int = 25,
    key: str = CLUSTER_CHECK.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """How many genes separate neighbouring clusters, and which. Pairs that none does are marked, as the ones to merge.

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.check_clusters` has run.
    n_pairs
        How many of the most alike pairs to draw.
    key
        The `key_added` of `tl.check_clusters`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.check_clusters(adata, "cell_type")
    >>> len(zw.pl.check_clusters(adata, n_pairs=5, show=False).patches)
    5
    """
    check_whole("n_pairs", n_pairs, 1)
    whole = get.check_clusters(adata, key=key)
    table = whole.head(n_pairs)
    labels = [plain(f"{row.group} | {row.neighbor}") for row in table.itertuples()]
    (panel,) = axes = panels(ax, 1)
    figure: Any = panel.figure
    if ax is None:
        figure.set_size_inches(7 + 0.085 * max(map(len, labels)), 1.2 + 0.26 * max(len(table), 4))
    panel.barh(np.arange(len(table)), table["n_genes"], color=COLORS[0])
    for row in table.itertuples():
        text = f"{row.higher or '-'} | {row.lower or '-'}"
        if not row.distinct:
            text = "cannot be tested" if np.isnan(row.pvals_adj) else "no gene separates them"
        place: Any = {"xycoords": ("axes fraction", "data"), "va": "center", "fontsize": "small"}
        panel.annotate(plain(text), (1.02, row.Index), color="0.15" if row.distinct else COLORS[1], **place)
    alike = table.index[~table["distinct"]]
    panel.plot(np.zeros(len(alike)), alike, "o", color=COLORS[1], clip_on=False, zorder=3)
    panel.set_xscale("symlog", linthresh=1, linscale=0.3)
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    panel.set_yticks(range(len(table)), labels)
    panel.set(xlim=(0, 1.5 * max(table["n_genes"].max(), 10)), ylim=(len(table) - 0.4, -0.6))
    panel.set(
        xlabel="Genes that differ, at an FDR of 0.05",
        title=f"{whole['distinct'].sum()} of {len(whole)} neighbours are distinct",
    )
    panel.grid(False)
    return finish(axes, ax, show)
