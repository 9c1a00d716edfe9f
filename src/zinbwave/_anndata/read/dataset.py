"""The counts, fit and weights that a test rests on, and the genes that it reports."""

from functools import cache
from typing import Any

import numpy as np
from anndata import AnnData

from ..._de.engines import from_fit
from ..._de.experiment import StoredFit
from ..._de.table import TableOptions
from ..._design.dataset import Dataset
from ..._models.wave.model import WaveModel
from ..store import fit as fit_store
from ..store.kinds import WAVE_FIT
from .counts import read_counts
from .fit import read_extended_model
from .genes import check_unique_genes, find_feature_type_column, gene_mask, gene_names, is_gene
from .screens import read_pairs
from .weights import read_weights_layer


def read_dataset(
    adata: AnnData,
    layer: str | None,
    fit_key: str,
    weights: str | None,
    size_factors: Any,
    also: np.ndarray | bool = False,
) -> Dataset:
    """`also` masks features to read beside the genes."""
    genes, counts, has_fit = is_gene(adata), read_counts(adata, layer, also), WAVE_FIT.is_at(adata, fit_key)

    @cache
    def read_model() -> WaveModel:
        if (fit_store.fitted_features(adata, fit_key) & ~genes).any():
            raise ValueError(
                f"The depths in `uns[{fit_key!r}]` include features that `var[{find_feature_type_column(adata)!r}]` says "
                "are not genes. Refit with `zw.tl.fit_zinbwave`."
            )
        return read_extended_model(adata, fit_key, counts, also & ~genes)

    # The fit behind a layer lets calibration make weights that have not seen the labels.
    is_fit_layer = has_fit and isinstance(weights, str) and weights == fit_store.weights_layer(fit_key)
    fit = StoredFit(has_fit, read_model) if from_fit(weights) or is_fit_layer else None
    weights_layer = (
        None if weights is None or from_fit(weights) else read_weights_layer(adata, weights, counts)
    )
    return Dataset(counts, adata.var_names, genes, fit, weights_layer, size_factors)


def read_table_options(adata: AnnData, mask_var: Any, pairs: Any, gene_symbols: str | None) -> TableOptions:
    """The genes to report."""
    check_unique_genes(adata)
    gene_names(adata, gene_symbols)  # a wrong column is refused now, and not by what reads the result
    if pairs is not None:
        if mask_var is not None:
            raise ValueError("`pairs` names the genes to test. Leave out `mask_var`.")
        pairs = read_pairs(adata, pairs, gene_symbols)
        asked = np.isin(np.arange(adata.n_vars), np.concatenate(list(pairs.values())))
    elif mask_var is not None:
        asked = gene_mask(adata, mask_var, "mask_var", gene_symbols)
    else:
        return TableOptions(np.ones(adata.n_vars, bool), is_gene(adata))
    return TableOptions(asked, is_gene(adata) | asked, pairs)
