from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.call import check_output, computing, writable
from .._anndata.read.any_results import is_joint_test
from .._anndata.read.de_results import read_tests
from .._anndata.store.kinds import DE_TESTS
from .._anndata.store.pooling import POOLED_COLUMNS, write_pooled_effects
from .._de.pooling.estimates import Estimates
from .._de.pooling.mixture import compute_svalues, pool_estimates
from .._runtime.messages import log, progress

PROGRESS_STEPS = 100


def pool_effects(adata: AnnData, *, key: str = DE_TESTS.key, copy: bool = False) -> AnnData | None:
    """Pool each gene's fold changes across cell types by empirical Bayes, after Urbut et al. (2019).

    All genes together show how often a response is shared by all cell types, by some, or by one. A rare type then
    borrows strength as far as that supports. Errors may be correlated through shared donors, and a gene may be
    untested in some types (:doc:`/methods/study`). Each group or contrast is pooled separately.

    Parameters
    ----------
    adata
        An object that was tested with `split_by`. Its counts are not read.
    key
        The test's `key_added`.

    Returns
    -------
    None, or the copy. Adds columns to :func:`zinbwave.get.de_table`, which are NaN where a gene has no p-value:
    ``lfc_posterior`` and ``lfc_posterior_sd``, the posterior mean and standard deviation of the log2 fold change;
    ``lfsr``, the probability that the true change is zero or of the other sign; and ``svalue``, the mean ``lfsr`` of
    that test's genes up to this one, which is the analogue of ``pvals_adj``. No other column changes.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> adata = adata[adata.obs["cell_type"].isin(["Dendritic", "CD14+ Monocyte"])].copy()
    >>> adata.obs["donor"] = [f"d{index % 6}" for index in range(adata.n_obs)]
    >>> adata.obs["arm"] = adata.obs["donor"] > "d2"
    >>> zw.tl.rank_genes_weighted(adata, "arm", reference=False, sample_key="donor", split_by="cell_type")
    >>> zw.tl.pool_effects(adata)
    >>> int((zw.get.de_table(adata)["lfsr"] < 0.05).sum())
    0
    """
    stored = read_tests(adata, key)
    check_output(adata, key, copy)
    _check_parameters(stored.params, key)
    table = stored.whole(stored.chosen())
    if table["names"].isna().any():
        raise ValueError(
            f"`uns[{key!r}]` was filtered by scanpy, and pooling needs all genes. Pool the unfiltered test."
        )
    tests = dict(iter(table[table["pvals"].notna()].groupby("group", sort=False)))
    for group, rows in tests.items():
        if is_joint_test(rows) or (stored.params["test"] in ("zero", "both")):
            raise ValueError(
                f"Pooling requires a 1-df test of the mean, and {group!r} is not one. Test one coefficient, with the "
                "default `test`."
            )
    if not (poolable := {group: rows for group, rows in tests.items() if rows["split"].nunique() > 1}):
        raise ValueError(
            f"Pooling requires a group that was tested in 2 or more levels of {stored.params['split_by']!r}. "
            "See `zw.get.de_summary`; lower `min_cells`, or merge rare levels."
        )
    for group in [group for group in tests if group not in poolable]:
        log(f"{group!r} was tested in one split only, and is not pooled")

    columns = np.full((len(POOLED_COLUMNS), len(table)), np.nan)
    with computing(None), progress("pooling", "steps", PROGRESS_STEPS * len(poolable)) as bar:
        for rows in poolable.values():
            columns[:, rows.index] = _pool_rows(
                rows, lambda fraction: bar.update(int(PROGRESS_STEPS * fraction))
            )
    adata = writable(adata, copy)
    write_pooled_effects(adata, key, dict(zip(POOLED_COLUMNS, columns, strict=True)))
    return adata if copy else None


def _check_parameters(params: Mapping[str, Any], key: str) -> None:
    if params["split_by"] is None:
        raise ValueError(
            f"`uns[{key!r}]` has no splits to pool. Run `zw.tl.rank_genes_weighted` with `split_by`, such as the cell type."
        )
    options = [name for name in ("shrink_lfc", "lfc_threshold", "conserved_in") if params.get(name)]
    if params["reference"] == "each":
        options.append('reference="each"')
    if options:
        raise ValueError(
            f"Pooling requires plain estimates and their p-values, and `uns[{key!r}]` was tested with `{options[0]}`. "
            "Run `zw.tl.rank_genes_weighted` without it."
        )


def _pool_rows(rows: pd.DataFrame, on_progress: Callable[[float], object]) -> list[np.ndarray]:
    """Return the values of `POOLED_COLUMNS` for the tested rows of one group."""
    genes, splits = (pd.factorize(rows[name].astype(object), sort=True)[0] for name in ("names", "split"))
    excess_variance = rows["dispersion"] * rows["mean_count"]
    matrices = np.full((4, genes.max() + 1, splits.max() + 1), np.nan)
    matrices[:, genes, splits] = rows["scores"], rows["logfoldchanges"], rows["lfc_se"], excess_variance
    posterior = pool_estimates(Estimates.from_tests(*matrices), on_progress)
    svalues = np.apply_along_axis(compute_svalues, 0, posterior.lfsr)
    return [matrix[genes, splits] for matrix in (*posterior, svalues)]
