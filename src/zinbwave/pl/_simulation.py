from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .._anndata.call import computing
from .._anndata.read.counts import choose_layer, read_counts
from .._matrix.selection import select
from .._models.glm.dispersion import MIN_TOTAL_COUNT
from .._models.simulation.population import nb_dispersions
from .._models.simulation.zero_model import log_cpm
from .._numerics.design_matrix import Design
from ._figure import COLORS, finish, panels

ABUNDANCE, BCV = "Average log2 counts per million", "Biological coefficient of variation"
TOTAL = "log10 total counts of a cell"
GENE_ZEROS, CELL_ZEROS = "Fraction of zeros in a gene", "Fraction of zeros in a cell"
DISTRIBUTIONS = (ABUNDANCE, BCV, TOTAL)
RELATIONS = ((ABUNDANCE, GENE_ZEROS), (ABUNDANCE, BCV), (TOTAL, CELL_ZEROS))
STYLES = {
    "Real": {"color": COLORS[0], "linestyle": "-", "marker": "o"},
    "Simulated": {"color": COLORS[1], "linestyle": "--", "marker": "^"},
}


def simulation(
    adata: AnnData, template: AnnData, *, layer: str | None = None, ax: Any = None, show: bool | None = None
) -> Axes | list[Axes] | None:
    """Plot simulated counts beside the real ones that they should resemble.

    Above are the distributions of abundance, of edgeR's unweighted BCV without groups, and of totals.
    Below, zeros and BCV are set against abundance, and zeros against totals. Totals, abundances and BCVs
    depend on the numbers of cells and genes, so compare objects of one shape. Empty genes are left out,
    and those with under 5 counts have no BCV.

    Parameters
    ----------
    adata
        The simulated object.
    template
        The real one.
    layer
        Where the template's counts are. None is ``layers["counts"]`` if it exists, else `X`.
    ax
        Six axes to draw on.

    Examples
    --------
    >>> real = zw.datasets.pbmc700()
    >>> len(zw.pl.simulation(zw.sim.simulate(real), real, show=False))
    6
    """
    summaries = {"Real": summary(template, layer), "Simulated": summary(adata)}
    axes = panels(plt.subplots(2, 3, figsize=(11.5, 6.8), layout="constrained")[1] if ax is None else ax, 6)
    handles = [_draw(axes, name, values, STYLES[name]) for name, values in summaries.items()]
    axes[0].legend(handles=handles, loc="lower right", frameon=False, fontsize="small")
    return finish(axes, ax, show)


def _draw(axes: list[Axes], name: str, values: dict[str, np.ndarray], style: dict[str, Any]) -> Line2D:
    """One object in every panel. Returns its entry for the legend."""
    line: dict[str, Any] = style | {"marker": ""}
    dots: dict[str, Any] = style | {"linestyle": "-"}
    for panel, x in zip(axes[:3], DISTRIBUTIONS, strict=True):
        panel.ecdf(values[x][~np.isnan(values[x])], linewidth=1.8, **line)
        panel.set(xlabel=x, ylabel=f"Cumulative share of {'cells' if x == TOTAL else 'genes'}")
    for panel, (x, y) in zip(axes[3:], RELATIONS, strict=True):
        size, alpha = np.clip(4000 / len(values[x]), 2, 18), np.clip(3000 / len(values[x]), 0.25, 0.7)
        panel.scatter(values[x], values[y], size, alpha=alpha, linewidths=0, rasterized=True, **dots)
        panel.set(xlabel=x, ylabel=y)
    return Line2D([], [], label=f"{name}, {values[CELL_ZEROS].mean():.1%} zeros", **style)


def summary(adata: AnnData, layer: str | None = None) -> dict[str, np.ndarray]:
    everything = read_counts(adata, choose_layer(adata, layer))
    counts = select(adata.obs_names, everything, everything.cell_totals > 0).counts
    with computing(None):
        dispersions = nb_dispersions(counts, Design.intercept(counts.n_cells))
    estimable = counts.gene_totals >= min(MIN_TOTAL_COUNT, counts.gene_totals.max())
    return {
        ABUNDANCE: log_cpm(counts),
        BCV: np.where(estimable, np.sqrt(dispersions.genewise), np.nan),
        TOTAL: np.log10(counts.cell_totals),
        GENE_ZEROS: 1 - counts.n_detected / counts.n_cells,
        CELL_ZEROS: 1 - np.diff(counts.matrix.indptr) / adata.n_vars,
    }
