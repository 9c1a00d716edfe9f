from collections.abc import Sequence
from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from .. import get
from .._anndata.store.kinds import ENRICHMENT
from .._design.columns import known_labels
from .._runtime.arguments import check_share, check_whole
from ._figure import draw_heatmap, finish, panels, plain, resize_for_matrix


def gsea(
    adata: AnnData,
    group: Any = None,
    *,
    split: Any = None,
    gene_sets: str | Sequence[str] | None = None,
    n_sets: int = 15,
    alpha: float = 0.05,
    key: str = ENRICHMENT.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """A heat map of normalised enrichment scores, with a column for each method and group.

    This is Figure 6b of Van den Berge et al. (2018). Sets without a score are grey.

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.gsea` has run.
    group, split
        A group, and a level of the test's `split_by`, or lists of them. None is all.
    gene_sets
        The sets to draw, in order. None takes the `n_sets` with the strongest scores.
    n_sets
        How many.
    alpha
        Stars mark the sets found at this FDR.
    key
        The `key_added` of `tl.gsea`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.rank_genes_weighted(adata, "cell_type", groups="CD19+ B")
    >>> zw.tl.gsea(adata, {"B": ["CD79A", "CD79B", "MS4A1"]}, min_size=3)
    >>> [label.get_text() for label in zw.pl.gsea(adata, show=False).get_yticklabels()]
    ['B']
    """
    check_whole("n_sets", n_sets, 1)
    check_share("alpha", alpha)
    table = get.gsea(adata, group, split=split, key=key)
    varying = [name for name in ("method", "group") if table[name].nunique() > 1] or ["method"]
    table["column"] = table[varying].agg(lambda parts: ": ".join(filter(None, parts)), axis=1)
    scores, adjusted = (
        table.pivot(index="gene_set", columns="column", values=name)[table["column"].unique()]
        for name in ("nes", "pvals_adj")
    )
    if gene_sets is None:
        strongest = scores.loc[scores.abs().max(axis=1).nlargest(n_sets).index]
        rows = list(strongest.iloc[np.argsort(-strongest.mean(axis=1).to_numpy())].index)
    elif not (rows := known_labels("gene_sets", gene_sets, list(scores.index))):
        raise ValueError("`gene_sets` must name at least one set.")
    scores, is_significant = scores.loc[rows], adjusted.loc[rows].to_numpy() <= alpha

    (panel,) = axes = panels(ax, 1)
    if ax is None:
        resize_for_matrix(panel, scores)
    limit = np.nan_to_num(scores.abs().to_numpy()).max() or 1.0
    draw_heatmap(panel, scores, is_significant, (-limit, limit), f"Normalised score\n★ FDR ≤ {alpha:g}")
    panel.set(xlabel=" and ".join(varying).capitalize(), ylabel="Gene set")
    if "group" not in varying:
        panel.set_title(plain(table["group"].iloc[0]))
    return finish(axes, ax, show)
