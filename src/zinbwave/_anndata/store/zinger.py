"""A zingeR fit in an AnnData."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._matrix.counts import Counts
from ..._models.zinger import ZingerFit
from ..lazy import loaded
from .fingerprint import fingerprinted, has_changed
from .kinds import ZINGER_FIT


def weights_layer(key: str) -> str:
    return f"{key}_weights"


def record_behind(adata: AnnData, layer: str) -> Mapping[str, Any] | None:
    """Of the fit that wrote a layer, if one did."""
    key = layer.removesuffix(weights_layer(""))
    return ZINGER_FIT.read(adata, key) if key != layer and ZINGER_FIT.is_at(adata, key) else None


def counts_changed(adata: AnnData, layer: str, counts: Counts) -> bool:
    """Since a fit wrote this layer, as far as its notes tell. Version 1 has none."""
    key, record = layer.removesuffix(weights_layer("")), record_behind(adata, layer) or {}
    cells, genes = loaded(adata.obsm.get(f"{key}_cells")), loaded(adata.varm.get(f"{key}_genes"))
    if "shape" not in record or cells is None or genes is None:
        return False
    return has_changed(cells, genes, record["shape"], counts)


def write_fit(
    adata: AnnData,
    key: str,
    counts: Counts,
    fit: ZingerFit,
    cells: np.ndarray,
    genes: np.ndarray,
    weights: np.ndarray,
    params: dict[str, Any],
) -> None:
    """`cells` and `genes` are the positions in the AnnData of those that were fitted."""

    def frame(columns: dict[str, np.ndarray], rows: np.ndarray, names: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(columns, index=rows).reindex(range(len(names))).set_axis(names)

    model = fit.model
    adata.obsm[f"{key}_cells"], adata.varm[f"{key}_genes"] = fingerprinted(
        frame({"pi": model.pi, "log_depth": model.log_depth}, cells, adata.obs_names),
        frame({"dispersion": model.dispersion}, genes, adata.var_names),
        counts,
    )
    adata.layers[weights_layer(key)] = weights
    adata.uns[key] = ZINGER_FIT.stamped(
        {
            "params": params,
            "shape": np.array(adata.shape),
            "depth_slope": float(model.zero_coefficients[1]),
            "trace": fit.trace,
            "converged": fit.converged,
        }
    )
