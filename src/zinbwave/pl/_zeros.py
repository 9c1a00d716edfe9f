from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from scipy import special

from .._anndata.call import computing
from .._anndata.read.annotations import read_column
from .._anndata.read.counts import choose_layer, read_counts
from .._anndata.read.weights import named_weights
from .._anndata.store.kinds import WAVE_FIT
from .._design.columns import as_labels
from .._matrix.counts import Counts
from .._matrix.selection import select
from .._matrix.walk import chunks
from .._models.weights import Weights
from .._numerics.logistic import fit_logistic
from .._runtime.arguments import listing
from ._figure import COLORS, finish, panels, plain

WEIGHT_BINS = np.linspace(0, 1, 41)
MAX_GROUPS = 24
MARKERS = "os^D"


def zero_weights(
    adata: AnnData,
    keys: str | Sequence[str] = WAVE_FIT.key,
    *,
    layer: str | None = None,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot a histogram of the weights of zero counts (Van den Berge et al. 2018, Figure 5b).

    A mode near 0 is made of zeros taken for excess ones; near 1, of zeros that the NB explains.
    Genes without counts are left out.

    Parameters
    ----------
    adata
        A fitted object.
    keys
        The `key_added` of a ZINB-WaVE or zingeR fit, or a layer of weights; or several, to compare.
    layer
        Where the counts are. None is the first fit's layer, else ``layers["counts"]``, else `X`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.fit_zinbwave(adata, n_comps=0)
    >>> zw.pl.zero_weights(adata, show=False).get_xlabel()
    'Weight of a zero count'
    """
    with computing(None):
        selection, weights = named_weights(adata, keys, layer)
        histograms = [_histogram(selection.counts, each) for each in weights.values()]

    (panel,) = axes = panels(ax, 1)
    for key, histogram, color in zip(weights, histograms, cycle(COLORS)):
        shares = 100 * histogram / max(histogram.sum(), 1)
        panel.stairs(shares, WEIGHT_BINS, color=color, fill=True, alpha=0.25)
        panel.stairs(shares, WEIGHT_BINS, color=color, linewidth=1.5, label=plain(key))
    panel.set(xlabel="Weight of a zero count", ylabel="Share of zeros (%)")
    panel.legend(frameon=False)
    return finish(axes, ax, show)


def _histogram(counts: Counts, weights: Weights) -> np.ndarray:
    def of_genes(genes: np.ndarray) -> np.ndarray:
        zeros = counts.transposed[genes].toarray() == 0
        return np.histogram(weights.of_genes(genes)[zeros], WEIGHT_BINS)[0]

    return np.sum([of_genes(np.r_[genes]) for genes in chunks(counts.n_genes, counts.n_cells)], axis=0)


def zero_fraction(
    adata: AnnData,
    groupby: str | None = None,
    *,
    layer: str | None = None,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot each cell's fraction of zeros against its depth, with logistic fits.

    Batches that lie on different curves belong in the fit's `design` (Van den Berge et al. 2018,
    Figure 5a). Genes without counts are left out. No fit is needed.

    Parameters
    ----------
    groupby
        An `obs` column of batches, each of which gets its colour and its curve.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> len(zw.pl.zero_fraction(adata, "cell_type", show=False).lines)
    11
    """
    layer = choose_layer(adata, layer)
    labels = None if groupby is None else as_labels(read_column(adata.obs, groupby, "groupby"))
    if labels is not None and len(labels.categories) > MAX_GROUPS:
        raise ValueError(
            f"`groupby` must be a column of at most {MAX_GROUPS} batches; {groupby!r} has "
            f"{listing(labels.categories, 3)}."
        )
    selection = select(adata.obs_names, read_counts(adata, layer))
    counts = selection.counts
    depth, fraction = counts.cell_totals, 1 - np.diff(counts.matrix.indptr) / counts.n_genes
    codes = np.full(len(depth), -1) if labels is None else labels.codes[selection.cells]

    (panel,) = axes = panels(ax, 1)
    style: dict[str, Any] = {
        "s": float(np.clip(4000 / len(depth), 3, 16)),
        "linewidths": 0,
        "alpha": 0.6,
        "rasterized": True,
    }
    panel.scatter(depth[codes < 0], fraction[codes < 0], color="0.5", **style)
    palette = [color for color in COLORS if color != "#000000"]
    handles: list[Any] = []
    for code, label in enumerate([] if labels is None else labels.categories):
        own, (turn, shade) = codes == code, divmod(code, len(palette))
        handles.append(
            panel.scatter(
                depth[own],
                fraction[own],
                color=palette[shade],
                marker=MARKERS[turn],
                label=plain(label),
                **style,
            )
        )
        panel.plot(*_logistic_curve(depth[own], fraction[own]), color=palette[shade], linewidth=1.8)
    handles += panel.plot(*_logistic_curve(depth, fraction), "k--", linewidth=1.5, label="All cells")
    panel.set(xscale="log", xlabel="Total counts of a cell", ylabel="Fraction of zeros")
    beside: dict[str, Any] = (
        {"loc": "center left", "bbox_to_anchor": (1, 0.5), "fontsize": "small"} if len(handles) > 5 else {}
    )
    if beside and ax is None:
        figure: Any = panel.figure
        figure.set_figwidth(figure.get_figwidth() + 2)
    title = None if groupby is None else plain(groupby)
    panel.legend(handles=handles, title=title, frameon=False, markerscale=np.sqrt(30 / style["s"]), **beside)
    return finish(axes, ax, show)


def _logistic_curve(depth: np.ndarray, fraction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    log_depth = np.log(depth)
    design = np.column_stack([np.ones(len(depth)), log_depth - log_depth.mean()])
    intercept, slope = fit_logistic(design, fraction, np.ones(len(depth)))
    grid = np.linspace(log_depth.min(), log_depth.max(), 100)
    return np.exp(grid), special.expit(intercept + slope * (grid - log_depth.mean()))
