from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.call import computing
from .._anndata.lazy import loaded
from .._anndata.read.fit import counts_layer, read_fit, read_fitted
from .._anndata.read.genes import gene_mask, gene_names
from .._anndata.store.kinds import WAVE_FIT
from .._models.wave.fitted_values import KINDS, fitted_values
from .._models.wave.imputation import imputed_counts, rough_embedding
from .._runtime.arguments import check_choice
from .._runtime.settings import check_dense_size


def fitted(
    adata: AnnData,
    genes: Any = None,
    *,
    kind: Literal["mu", "pi", "mean", "weights", "imputed", "imputed_r"] = "mu",
    latent: bool = False,
    gene_symbols: str | None = None,
    layer: str | None = None,
    fit_key: str = WAVE_FIT.key,
    device: Any = None,
) -> pd.DataFrame:
    """Values of a ZINB-WaVE fit for chosen genes, computed from its parameters.

    Parameters
    ----------
    adata
        A fitted object.
    genes
        A gene's name, a list of them, a mask, or a boolean `var` column's name. None is all.
    kind
        ``"mu"``, the NB mean; ``"pi"``, the probability of an excess zero; ``"mean"``, the expected
        count ``(1 - pi) * mu``; ``"weights"``; or ``"imputed"``, the counts with zeros filled from
        a cell's 30 nearest neighbours, as far as those have more zeros than an NB explains. ``"imputed_r"`` is R
        zinbwave's formula, mu times 1 minus the weight, which gives cells the markers of other types.
    latent
        Whether the latent factors enter. Genes outside the latent model are then fitted first,
        with the cells' parameters held.
    gene_symbols
        A `var` column of names for the table's columns, by which `genes` may name them too.
    layer
        Where the counts are. None is the fit's layer, else ``layers["counts"]``, else `X`.

    Returns
    -------
    A new table of cells x genes. Named genes come in the order given.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.fit_zinbwave(adata, n_comps=0)
    >>> zw.get.fitted(adata, ["LYZ", "CD79A"], kind="pi").columns.to_list()
    ['LYZ', 'CD79A']
    """
    layer = counts_layer(adata, layer, fit_key)
    check_choice("kind", kind, (*KINDS, "imputed"))
    names = gene_names(adata, gene_symbols)
    if isinstance(genes, str) and (genes in adata.var_names or genes in names or genes not in adata.var):
        genes = [genes]
    mask = np.ones(adata.n_vars, bool) if genes is None else gene_mask(adata, genes, "genes", gene_symbols)
    check_dense_size((adata.n_obs, int(mask.sum())), "The table", "Name fewer `genes`.")
    with computing(device):
        counts, model = read_fitted(adata, mask, latent, layer, fit_key)
        if kind == "imputed":
            values = imputed_counts(counts, model, _positions(adata, layer, fit_key))
        else:
            values = fitted_values(counts, model, kind)
    table = pd.DataFrame(values, adata.obs_names, names[mask], copy=False)
    if np.ndim(genes) != 1 or not isinstance(next(iter(genes)), str):
        return table
    given = pd.Index(genes).unique()
    places = np.maximum(given.get_indexer(adata.var_names[mask]), given.get_indexer(names[mask]))
    return table.iloc[:, np.argsort(places, kind="stable")]


def _positions(adata: AnnData, layer: str | None, fit_key: str) -> np.ndarray:
    if (embedding := adata.obsm.get(f"X_{fit_key}")) is not None:
        return np.asarray(loaded(embedding))
    return rough_embedding(*read_fit(adata, layer, fit_key))
