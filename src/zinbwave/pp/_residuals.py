from typing import Any, Literal

import numpy as np
from anndata import AnnData

from .._anndata.call import check_output, computing, writable
from .._anndata.read.fit import counts_layer, read_fitted
from .._anndata.store.kinds import WAVE_FIT
from .._models.wave.fitted_values import deviance_residuals, pearson_residuals
from .._runtime.arguments import check_choice
from .._runtime.settings import check_dense_size


def residuals(
    adata: AnnData,
    *,
    latent: bool = False,
    kind: Literal["pearson", "deviance"] | None = None,
    saturated: bool | None = None,
    layer: str | None = None,
    fit_key: str = WAVE_FIT.key,
    key_added: str = "zinb_residuals",
    device: Any = None,
    copy: bool = False,
) -> AnnData | None:
    """Write the residuals of a ZINB-WaVE fit to a layer.

    Parameters
    ----------
    adata
        A fitted object.
    latent
        False removes depth and the known covariates, and keeps the biology, as R's
        ``normalizedValues`` do. True removes the latent factors too, as R's ``residuals`` do;
        genes outside the latent model are then fitted first, with the cells' parameters held.
    kind
        ``"pearson"`` is the count less its fitted mean, in standard deviations, which has mean 0 and variance
        1 at any depth. It is clipped at the root of the number of cells, or 10 if that is more. ``"deviance"`` is
        ``sqrt(2 * (best - loglik))`` with the same sign, and follows depth where counts are low. None is
        Pearson's, unless `saturated` is given.
    saturated
        For deviance residuals. True or None takes ``best`` as the log-likelihood of a perfect fit: mu equal
        to the count, and no inflation. False takes it as 0, which is R zinbwave's definition.
    layer
        Where the counts are. None is the fit's layer, else ``layers["counts"]``, else `X`.
    key_added
        The layer to write.

    Returns
    -------
    None, or the copy. Writes the dense ``layers[key_added]``, which is 0 for genes without counts.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.fit_zinbwave(adata, n_comps=0)
    >>> zw.pp.residuals(adata)
    >>> adata.layers["zinb_residuals"].shape
    (700, 765)
    """
    layer = counts_layer(adata, layer, fit_key)
    check_output(adata, key_added, copy)
    if kind is None:
        kind = "pearson" if saturated is None else "deviance"
    check_choice("kind", kind, ("pearson", "deviance"))
    if kind == "pearson" and saturated is not None:
        raise ValueError('`saturated` belongs to `kind="deviance"`. Leave one of the two out.')
    if key_added == layer:
        raise ValueError(f"`key_added={key_added!r}` would overwrite the counts. Choose another name.")
    check_dense_size(adata.shape, "The layer of residuals", "Subset the object to the genes that you need.")
    with computing(device):
        counts, model = read_fitted(adata, np.ones(adata.n_vars, bool), latent, layer, fit_key)
        if kind == "pearson":
            values = pearson_residuals(counts, model)
        else:
            values = deviance_residuals(counts, model, saturated is None or saturated)
    adata = writable(adata, copy)
    adata.layers[key_added] = values
    return adata if copy else None
