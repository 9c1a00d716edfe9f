from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.lazy import loaded
from .._anndata.read.annotations import read_annotations
from .._anndata.read.counts import read_counts
from .._anndata.read.de_results import label_columns_of, read_tests, reference_labels, renaming
from .._anndata.read.fit import counts_layer
from .._anndata.store import de_results as de_store
from .._anndata.store.kinds import DE_TESTS
from .._design.columns import is_continuous, is_hashable
from .._design.groups import pooled
from .._matrix.counts import summed_counts
from .._numerics.strata import Strata


def pseudobulk(adata: AnnData, *, split: Any = None, key: str = DE_TESTS.key) -> AnnData:
    """The summed samples of a test across donors.

    Parameters
    ----------
    adata
        An object that was tested with samples as the unit.
    split
        One or more levels of the test's `split_by`. None takes all that were tested.
    key
        The test's `key_added`.

    Returns
    -------
    A new object with a row for each sample, group and split that has the test's `min_cells`, and their summed counts in
    `X`. Its `obs` has ``n_cells``, each column that is constant within these rows, and the mean of each other numeric one.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> adata.obs["donor"] = ["a", "b", "c", "d"] * 175
    >>> adata.obs["arm"] = adata.obs["donor"].isin(["a", "b"])
    >>> zw.tl.rank_genes_weighted(adata, "arm")
    >>> zw.get.pseudobulk(adata).obs["n_cells"].to_list()
    [175, 175, 175, 175]
    """
    tested = read_tests(adata, key)
    params, annotations = tested.params, read_annotations(adata)
    if params["sample_key"] is None:
        raise ValueError(
            f"`uns[{key!r}]` is a test of cells. Run `zw.tl.rank_genes_weighted` with `sample_key`."
        )
    labels = {"sample": annotations.labels(params["sample_key"], "sample_key")}
    labels |= {part: annotations.labels(name, part) for part, name in label_columns_of(params).items()}
    if params.get("conserved_in") is not None:
        labels["level"] = annotations.labels(params["conserved_in"], "conserved_in")
    if params.get("summed_by") is not None:
        labels["group"] = annotations.labels(params["summed_by"], "design")
    then = de_store.read_labels(adata, tested.record)
    regrouped = then is not None and not all(
        renaming(then[part], pd.Series(labels[part])) for part in labels.keys() & then
    )
    if regrouped or not de_store.is_current(adata, key):
        raise ValueError(
            f"The cells or their labels have changed since `uns[{key!r}]`. Run `zw.tl.rank_genes_weighted` again."
        )

    if len(references := reference_labels(params)) > 1 and params["reference"] != "rest":
        labels["group"] = pooled(labels["group"], references, params["reference"])
    codes, splits = (
        np.column_stack([each.codes for each in labels.values()]),
        tested.table(split).get("split"),
    )
    kept = (codes >= 0).all(1) & (splits is None or labels["split"].isin(splits.unique()))
    every = Strata.of(codes)
    kept &= every.sizes[every.codes] >= params.get("min_cells", 0)
    sums = Strata.of(codes[kept, ::-1])
    counts = read_counts(adata, counts_layer(adata, params["layer"], params["fit_key"]), True)
    names = [
        " | ".join(parts) for parts in zip(*(each[kept][sums.first] for each in labels.values()), strict=True)
    ]
    obs = _described(annotations.obs.drop(columns=list(annotations.own_columns))[kept], sums).set_axis(
        pd.Index(names, dtype=object)
    )
    if params["column"] is not None and params["column"] not in obs:  # a sum pools several reference groups
        obs[params["column"]] = labels["group"][kept][sums.first]
    return AnnData(
        summed_counts(counts, sums.codes, np.flatnonzero(kept))[0].matrix.toarray(),
        obs=obs,
        var=loaded(adata.var).copy(),
    )


def _described(obs: pd.DataFrame, sums: Strata) -> pd.DataFrame:
    obs = obs[[name for name in obs if is_hashable(obs[name])]]
    by_sum = obs.groupby(sums.codes)
    constant = by_sum.nunique(dropna=False).max() == 1
    means = by_sum[[name for name in obs if not constant[name] and is_continuous(obs[name])]].mean()
    first = obs.loc[:, constant].iloc[sums.first].reset_index(drop=True)
    return pd.concat([first, means], axis=1).assign(n_cells=sums.sizes)
