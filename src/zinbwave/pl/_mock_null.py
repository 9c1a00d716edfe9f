from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from .. import metrics
from .._anndata.read.any_results import read_mock
from .._anndata.store.kinds import MOCK_NULL
from ._figure import COLORS, finish, panels, plain


def pcer(
    adata: AnnData,
    *,
    alpha: float = 0.05,
    key: str = MOCK_NULL.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Box plots of each method's false-positive rate over the mock comparisons.

    A calibrated method is centred on the dashed line (Van den Berge et al. 2018, Figure 5c).

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.mock_null` has run.
    alpha
        The nominal level.
    key
        The `key_added` of `mock_null`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.mock_null(adata, methods=["t-test"], n_draws=3)
    >>> zw.pl.pcer(adata, show=False).get_xlabel()
    'Share of genes with p ≤ 0.05'
    """
    table = metrics.pcer(adata, alpha=alpha, key=key)
    rates = {method: rows["pcer"].dropna() for method, rows in table.groupby("method", sort=False)}
    (panel,) = panels(ax, 1)
    style: dict[str, Any] = {"showfliers": False, "medianprops": {"color": "black"}, "widths": 0.55}
    panel.boxplot(
        list(rates.values()), orientation="horizontal", tick_labels=list(map(plain, rates)), **style
    )
    for index, values in enumerate(rates.values()):
        heights = index + 1 + np.linspace(-0.18, 0.18, len(values) + 2)[1:-1]
        panel.scatter(values, heights, s=14, color=COLORS[index % len(COLORS)], linewidths=0, zorder=3)
    panel.axvline(alpha, color="0.4", linestyle="--", linewidth=1)
    panel.set(xlabel=f"Share of genes with p ≤ {alpha:g}", xlim=(0, None), ylim=(len(rates) + 0.5, 0.5))
    return finish([panel], ax, show)


def pvalue_histograms(
    adata: AnnData,
    *,
    key: str = MOCK_NULL.key,
    bins: int = 20,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Histograms of each method's p-values over the mock comparisons.

    They should be flat; a peak at zero is false positives (Van den Berge et al. 2018, Figure 5d).

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.mock_null` has run.
    key
        The `key_added` of `mock_null`.
    bins
        The number of bars.
    ax
        Axes to draw on, one for each method.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.mock_null(adata, methods=["t-test"], n_draws=3)
    >>> zw.pl.pvalue_histograms(adata, show=False).get_title()
    't-test'
    """
    pvalues = read_mock(adata, key)
    axes = panels(ax, len(pvalues), sharey=True)
    for index, (panel, (method, values)) in enumerate(zip(axes, pvalues.items(), strict=True)):
        color = COLORS[index % len(COLORS)]
        panel.hist(
            values[~np.isnan(values)], bins, range=(0, 1), density=True, color=color, edgecolor="white"
        )
        panel.axhline(1, color="0.2", linestyle="--", linewidth=1)
        panel.set(title=plain(method), xlabel="p-value", xlim=(0, 1))
    axes[0].set_ylabel("Density")
    return finish(axes, ax, show)
