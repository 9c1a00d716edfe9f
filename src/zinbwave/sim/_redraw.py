"""New counts for the cells and genes of an existing object."""

from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from .._anndata.call import computing
from .._anndata.lazy import loaded
from .._anndata.read.counts import choose_layer, read_counts
from .._anndata.read.fit import counts_layer, read_fitted
from .._anndata.store.kinds import WAVE_FIT
from .._anndata.store.simulation import EXCESS_LAYER, TRUTH_COLUMNS, simulated
from .._matrix.counts import Counts
from .._models.simulation.draws import draw_zinb, random_entries
from .._models.wave.fitted_values import fitted_values
from .._runtime.arguments import check_share


def add_zeros(
    adata: AnnData, fraction: float = 0.05, *, layer: str | None = None, rng: int | np.random.Generator = 0
) -> AnnData:
    """Set randomly chosen counts to zero (Van den Berge et al. 2018, Figure 1d).

    Parameters
    ----------
    adata
        Real or simulated, with raw counts in `layer`.
    fraction
        The probability that an entry is chosen, whatever its count.
    rng
        Seeds the choice.

    Returns
    -------
    A new AnnData with the same `obs` and `var`, and sparse counts in `X`. ``layers["excess_zero"]`` marks
    the chosen entries, and any that it marked before.

    Examples
    --------
    >>> adata = zw.sim.add_zeros(zw.datasets.pbmc700(), 0.2)
    >>> round(float(adata.layers["excess_zero"].mean()), 2)
    0.2
    """
    layer = choose_layer(adata, layer)
    check_share("fraction", fraction)
    counts = read_counts(adata, layer, True).matrix
    chosen = random_entries(counts.shape, fraction, np.random.default_rng(rng))
    kept = counts - counts.multiply(chosen)
    if EXCESS_LAYER in adata.layers:
        chosen = chosen + sparse.csr_array(loaded(adata.layers[EXCESS_LAYER]), dtype=bool)
    return simulated(kept, chosen, adata.obs, adata.var, {"fraction": float(fraction)})


def from_fit(
    adata: AnnData,
    *,
    latent: bool = False,
    layer: str | None = None,
    fit_key: str = WAVE_FIT.key,
    rng: int | np.random.Generator = 0,
    device: Any = None,
) -> AnnData:
    """Draw new counts for the same cells and genes from a fitted ZINB-WaVE model.

    They keep the effects of the fit's design and, with `latent`, of its factors, and nothing else.

    Parameters
    ----------
    adata
        A fitted object.
    latent, layer, fit_key, device
        As in :func:`zinbwave.get.fitted`, which gives the true mu and pi.
    rng
        Seeds the draw.

    Returns
    -------
    A new AnnData with the same `obs` and `var`, sparse counts in `X`, and ``layers["excess_zero"]``. Genes
    and cells that the model could not fit, for want of counts, are empty. The truth of an earlier
    simulation no longer holds, and is dropped.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.fit_zinbwave(adata, n_comps=0)
    >>> zw.sim.from_fit(adata).shape
    (700, 765)
    """
    # A child stream, as in `simulate`, so that `add_zeros` with the same seed chooses independently.
    layer, generator = counts_layer(adata, layer, fit_key), np.random.default_rng(rng).spawn(1)[0]
    with computing(device):
        counts, model = read_fitted(adata, np.ones(adata.n_vars, bool), latent, layer, fit_key)

        def mu_and_pi(cells: slice) -> tuple[np.ndarray, np.ndarray]:
            part = Counts(counts.matrix[cells]), model.subset(cells, slice(None))
            return np.nan_to_num(fitted_values(*part, "mu")), np.nan_to_num(fitted_values(*part, "pi"))

        drawn, excess = draw_zinb(adata.n_obs, np.exp(-np.nan_to_num(model.log_theta)), mu_and_pi, generator)
    obs, var = (
        loaded(frame).drop(columns=TRUTH_COLUMNS, errors="ignore") for frame in (adata.obs, adata.var)
    )
    return simulated(drawn, excess, obs, var, {"fit_key": fit_key, "latent": bool(latent)})
