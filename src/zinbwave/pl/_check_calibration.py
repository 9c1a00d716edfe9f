from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from scipy import special

from .._anndata.read.de_results import read_tests
from .._anndata.store.kinds import DE_TESTS
from ._figure import COLORS, finish, panels

#: Of millions of p-values, so many ranks are drawn, evenly on the log scale.
N_POINTS = 2000
#: Stronger results are drawn at the edge, or they would flatten the controls.
TOP = 12


def check_calibration(
    adata: AnnData,
    *,
    results: str = DE_TESTS.key,
    key: str = "check_calibration",
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """A QQ plot of the control guides' p-values, with those of the real guides over it.

    The controls should keep to the band, which holds 95% of independent uniform p-values, or stay below it.

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.check_calibration` has run.
    results
        The `key_added` of the real guides' test.
    key
        The `key_added` of `tl.check_calibration`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> adata.obs["guide"] = ["a", "b", "control 1", "control 2", "control 3"] * 140
    >>> zw.tl.rank_genes_weighted(adata, "guide", reference=["control 1", "control 2", "control 3"])
    >>> zw.tl.check_calibration(adata)
    >>> len(zw.pl.check_calibration(adata, show=False).get_legend().get_texts())
    2
    """
    DE_TESTS._replace(cure="Run `zw.tl.check_calibration` first.").read(adata, key)
    controls, real = read_tests(adata, key), read_tests(adata, results)
    others = np.flatnonzero(~real.tests["group"].isin(controls.tests["group"]))
    tables = {"Control guides": controls.table(), "Real guides": real.whole(others)}
    (panel,) = axes = panels(ax, 1)
    for (label, table), color in zip(tables.items(), ("0.35", COLORS[1]), strict=True):
        pvalues = np.sort(table["pvals"].dropna().to_numpy())
        ranks = np.unique(np.geomspace(1, max(len(pvalues), 1), N_POINTS).round().astype(int))[: len(pvalues)]
        expected, seen = -np.log10(ranks / (len(pvalues) + 1)), -np.log10(pvalues[ranks - 1].clip(10.0**-TOP))
        found = f"{label}: {(table['pvals_adj'] < 0.05).sum():,} of {len(pvalues):,} found"
        panel.scatter(expected[seen < TOP], seen[seen < TOP], 9, color, linewidths=0, label=found, zorder=2)
        panel.scatter(expected[seen >= TOP], seen[seen >= TOP], 14, color, marker="^", linewidths=0)
        if table is tables["Control guides"]:
            band = (
                -np.log10(special.betaincinv(ranks, len(pvalues) + 1 - ranks, each))
                for each in (0.025, 0.975)
            )
            panel.fill_between(expected, *band, color="0.87", linewidth=0, zorder=0)
    panel.axline((0, 0), slope=1, color="0.2", linewidth=0.8, zorder=1)
    panel.set(
        xlabel=r"Expected $-\log_{10} p$", ylabel=r"Observed $-\log_{10} p$", xlim=(0, None), ylim=(0, None)
    )
    panel.legend(loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False, fontsize="small", markerscale=2)
    panel.grid(False)
    return finish(axes, ax, show)
