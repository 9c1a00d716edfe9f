from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._anndata.store.kinds import WAVE_FIT, ZINGER_FIT
from ._figure import COLORS, finish, panels


def convergence(
    adata: AnnData, key: str = WAVE_FIT.key, *, ax: Any = None, show: bool | None = None
) -> Axes | list[Axes] | None:
    """Plot how a fit converged.

    For ZINB-WaVE, this is each sweep's gain relative to the objective; a sweep that gained nothing
    is not drawn. For zingeR, it is the mean weight of zeros after each round.

    Parameters
    ----------
    adata
        A fitted object.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.fit_zinbwave(adata, n_comps=2)
    >>> [line.get_label() for line in zw.pl.convergence(adata, show=False).lines]
    ['Weights model', 'Latent model']
    """
    if ZINGER_FIT.is_at(adata, key):
        record = ZINGER_FIT.read(adata, key)
        curves = [("zingeR", record, record["trace"])]
        labels = {"xlabel": "Round", "ylabel": "Mean weight of zeros"}
    else:
        record = WAVE_FIT.read(adata, key)
        if record.get("projected"):
            raise ValueError("These cells were projected, which leaves no trace. Plot the reference instead.")
        models = {"Weights model": record, "Latent model": record.get("latent")}
        curves = [(name, part, _relative_gains(part["trace"])) for name, part in models.items() if part]
        labels = {"xlabel": "Sweep", "ylabel": "Relative gain of the objective", "yscale": "log"}

    (panel,) = axes = panels(ax, 1)
    for (name, part, values), color in zip(curves, COLORS, strict=False):
        label = name if part["converged"] else f"{name} (not converged)"
        panel.plot(np.arange(len(values)) + 1, values, "o-", color=color, markersize=3.5, label=label)
    panel.set(**labels)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.legend(frameon=False)
    return finish(axes, ax, show)


def _relative_gains(trace: np.ndarray) -> np.ndarray:
    gains = np.diff(trace) / np.abs(trace[1:])
    return np.where(gains > 0, gains, np.nan)
