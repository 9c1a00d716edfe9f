"""Columns of `obs` and `var`, the entries of `obsm` that serve as covariates, and the names of layers."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ..._design.annotations import Annotations
from ..._design.columns import as_list, column
from ..._design.factors import check_width
from ..._matrix.containers import in_memory
from ..lazy import is_lazy_table, loaded
from ..store import de_results as de_store
from ..store.kinds import WAVE_FIT, check_anndata

EMBEDDING_PREFIXES = ("x_", "pca", "umap", "tsne", "diffmap", "harmony", "scvi")
#: A wider entry of `obsm` is a matrix of features, such as the variable genes.
MAX_DIMENSIONS = 512


def read_column(frame: Any, name: str, argument: str, where: str = "obs") -> pd.Series:
    """Of a table on disk, only that column is loaded."""
    alone = is_lazy_table(frame) and isinstance(name, str) and name in frame
    return column(loaded(frame[[name]]) if alone else frame, name, argument, where)


def read_annotations(adata: AnnData, covariates: Any = None, fit_key: str = WAVE_FIT.key) -> Annotations:
    check_anndata(adata)
    obs, obsm = loaded(adata.obs), {}
    for name in as_list(covariates):
        if name not in obs and name in adata.obsm:
            check_width({name: prod(adata.obsm[name].shape[1:])})
            obsm[name] = _read_dense(adata, name).astype(float, copy=False)
    formula = adata.uns[fit_key].get("design") if WAVE_FIT.is_at(adata, fit_key) else "~ 1"
    # Spatial coordinates and their graphs are measured apart from the counts.
    graphs = {
        key: partial(_read_graph, adata, key)
        for key in adata.obsp
        if key.endswith("connectivities") and "spatial" not in key.lower()
    }
    embeddings = {
        key: partial(_read_dense, adata, key)
        for key in adata.obsm
        if _is_embedding(key, adata.obsm[key]) and "spatial" not in key.lower()
    }
    own_columns = de_store.label_columns(adata)
    return Annotations(obs, obsm, own_columns, formula, fit_key, _list_clusterings(adata), graphs, embeddings)


def _read_dense(adata: AnnData, key: str) -> np.ndarray:
    stored = in_memory(loaded(adata.obsm[key]))
    return np.asarray(stored.toarray() if sparse.issparse(stored) else stored).reshape(adata.n_obs, -1)


def _read_graph(adata: AnnData, key: str) -> sparse.csr_array:
    return sparse.csr_array(in_memory(loaded(adata.obsp[key])), dtype=np.float32)


def _is_embedding(key: str, stored: Any) -> bool:
    """scanpy's keys start with "X_", but not under its 2.0 preset."""
    is_real_matrix = len(stored.shape) == 2 and getattr(stored, "dtype", np.dtype(object)).kind == "f"
    return is_real_matrix and key.lower().startswith(EMBEDDING_PREFIXES) and stored.shape[1] <= MAX_DIMENSIONS


def _list_clusterings(adata: AnnData) -> list[str]:
    return [
        key
        for key, record in adata.uns.items()
        if isinstance(record, Mapping)
        and isinstance(params := record.get("params"), Mapping)
        and "resolution" in params
    ]


def layer_names(adata: AnnData) -> list[str]:
    return [name for name in adata.layers if name is not None]
