from typing import Any

from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._anndata.store.kinds import RANKS
from ._figure import COLORS, finish, panels


def choose_n_comps(
    adata: AnnData, *, key: str = RANKS.key, ax: Any = None, show: bool | None = None
) -> Axes | list[Axes] | None:
    """Plot the criterion against the number of latent factors, with a ring round the choice.

    A bar is the standard error of a number's distance from the best.

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.choose_n_comps` has run.
    key
        Its `key_added`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.choose_n_comps(adata, [0, 2])
    >>> [line.get_label() for line in zw.pl.choose_n_comps(adata, show=False).lines]
    ['recommended: 2']
    """
    record = RANKS.read(adata, key)
    table = record["table"].set_index("n_comps")
    (panel,) = axes = panels(ax, 1)
    for (name, best), color in zip(sorted(record["best"].items()), COLORS, strict=False):
        label = f"recommended: {best}" if name == "held_out" else f"{name.upper()}, least at {best}"
        panel.plot(table.index, table[name], "o-", color=color, markersize=4, label=label)
        panel.scatter(int(best), table[name][int(best)], s=130, facecolors="none", edgecolors=color)
    panel.set(xlabel="Number of latent factors", ylabel="Information criterion")
    if "held_out" in table:
        gains, errors = table["held_out"], table["held_out_se"]
        panel.vlines(table.index, gains - errors, gains + errors, color=COLORS[0], linewidth=1)
        panel.set_ylabel("Gain in held-out log-likelihood")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.legend(frameon=False)
    return finish(axes, ax, show)
