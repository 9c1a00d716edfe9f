"""What a screen brings: cells that carry several guides, and lists of pairs to test."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ..._design.columns import as_labels, label_text
from ..._design.sets import Membership
from ..._matrix.containers import in_memory
from ..._runtime.arguments import listing
from ..lazy import loaded
from .annotations import read_column
from .de_results import StoredTests, reference_labels
from .genes import gene_mask, gene_names


def read_membership(adata: AnnData, groupby: str | None, group_names: Any) -> Membership | None:
    """None unless `groupby` names an entry of `obsm`."""
    if not isinstance(groupby, str) or groupby in adata.obs or groupby not in adata.obsm:
        if group_names is not None:
            raise ValueError(
                "`group_names` names the columns of a matrix in `obsm`. Give its key as `groupby`."
            )
        return None
    stored = loaded(adata.obsm[groupby])
    if isinstance(stored, pd.DataFrame):
        group_names = stored.columns if group_names is None else group_names
        is_sparse = all(isinstance(each, pd.SparseDtype) for each in stored.dtypes)
        stored = stored.sparse.to_coo() if is_sparse else stored.to_numpy(float, na_value=np.nan)
    if (stored := in_memory(stored)).ndim != 2 or not np.isin(
        (matrix := sparse.csr_array(stored, dtype=float, copy=True)).data, (0, 1)
    ).all():
        raise ValueError(
            f"`obsm[{groupby!r}]` must be a cells x groups matrix of 0 and 1, or of False and True. If it holds the "
            "guides' counts, assign guides first, as with `counts >= 5`."
        )
    matrix.eliminate_zeros()
    names = as_labels(
        pd.Series(list(range(matrix.shape[1]) if group_names is None else group_names), name="group_names")
    )
    if len(names) != matrix.shape[1] or len(names.categories) != len(names):
        raise ValueError(
            f"`group_names` must give each of the {matrix.shape[1]:,} columns of `obsm[{groupby!r}]` its own name."
        )
    return Membership(list(names), matrix)


def read_pairs(adata: AnnData, pairs: Any, gene_symbols: str | None) -> dict[str, np.ndarray]:
    """The positions of each group's genes."""
    table = (
        pairs if isinstance(pairs, pd.DataFrame) else pd.DataFrame(list(pairs) if np.iterable(pairs) else [])
    )
    if table.shape[1] != 2 or table.empty or table.isna().any(axis=None):
        raise ValueError(
            "`pairs` must be a list of (group, gene), or a table of those two columns, with nothing missing; "
            f"it has {len(table):,} rows and the columns {listing(table.columns)}."
        )
    groups, genes = (table.iloc[:, place].astype(object).map(label_text).to_numpy(object) for place in (0, 1))
    gene_mask(adata, pd.unique(genes), "pairs", gene_symbols)
    known = pd.DataFrame(
        {"name": [*adata.var_names, *gene_names(adata, gene_symbols)], "gene": [*range(adata.n_vars)] * 2}
    )
    found = pd.DataFrame({"group": groups, "name": genes}).merge(known.drop_duplicates())
    positions = found["gene"].to_numpy()
    return {
        group: np.unique(positions[rows])
        for group, rows in found.groupby("group", sort=False).indices.items()
    }


def cells_of_sets(adata: AnnData, key: str, tested: StoredTests, chosen: np.ndarray) -> np.ndarray:
    """As `cells_of_tests`, for the groups of a matrix in `obsm`. A cell in several takes the first."""
    params, tests = tested.params, tested.record["tests"].iloc[chosen]
    if (
        params["membership"] not in adata.obsm
        or (sets := read_membership(adata, params["membership"], params["group_names"])) is None
    ):
        raise ValueError(
            f"`obsm[{params['membership']!r}]` no longer holds the groups of `uns[{key!r}]`. Put it back."
        )
    references, places = reference_labels(params), np.full(adata.n_obs, -1)
    compared = sets.only_in(references) if references else np.ones(adata.n_obs, bool)
    splits = (
        None if "split" not in tests else as_labels(read_column(adata.obs, params["split_by"], "split_by"))
    )
    places[compared & (splits is None or splits.isin(tests["split"]))] = len(chosen)
    for place, test in reversed(list(enumerate(tests.itertuples()))):
        carried = sets.matrix[:, [sets.names.index(test.group)]].sum(1) > 0
        places[carried & (splits is None or splits == test.split)] = place
    return places
