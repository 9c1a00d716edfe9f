from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.call import check_output, computing, writable
from .._anndata.read.annotations import read_annotations
from .._anndata.read.dataset import read_dataset
from .._anndata.read.depths import use_whole_cell_depths
from .._anndata.read.fit import counts_layer
from .._anndata.read.genes import gene_names
from .._anndata.store.de_results import as_text
from .._anndata.store.kinds import CLUSTER_CHECK
from .._de.cross_fitting import cross_fit_labels
from .._de.engines import DEFAULT
from .._de.run import Result, run_tests
from .._de.table import Question
from .._de.weighting import FDR
from .._design.arguments import DesignArguments
from .._design.neighbours import merged_labels, neighbours
from .._design.plan import Plan
from .._design.sets import Membership, SetComparer
from .._design.terms import as_design, standardised, with_codes
from .._numerics.pvalues import benjamini_hochberg
from .._runtime.arguments import check_whole
from .._runtime.messages import progress

N_LISTED_GENES = 3


def check_clusters(
    adata: AnnData,
    groupby: str | None = None,
    *,
    n_neighbors: int = 3,
    covariates: str | Sequence[str] | None = None,
    size_factors: Any = None,
    gene_symbols: str | None = None,
    layer: str | None = None,
    fit_key: str = "zinbwave",
    key_added: str = CLUSTER_CHECK.key,
    device: Any = None,
    copy: bool = False,
) -> AnnData | None:
    """Which clusters are real: whether each differs from its neighbours in held-out genes.

    Each gene is tested against labels cross-fitted from other genes, as with ``clustered=True`` in
    :func:`rank_genes_weighted`. It needs no fit. Two parts of a continuum count as distinct.

    Parameters
    ----------
    groupby
        The `obs` column of the clusters. None takes the only one of ``leiden`` and ``louvain``.
    n_neighbors
        Each cluster is compared with so many, the nearest in expression.
    covariates, size_factors, gene_symbols, layer
        As in :func:`rank_genes_weighted`.

    Returns
    -------
    None, or the copy. Writes ``uns[key_added]``, for :func:`zinbwave.get.check_clusters` and
    :func:`zinbwave.pl.check_clusters`; and ``obs[key_added + "_merged"]``, which joins the clusters that are not distinct.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.check_clusters(adata, "cell_type")
    >>> "CD19+ B" in adata.obs["check_clusters_merged"].cat.categories
    True
    """
    layer = counts_layer(adata, layer, fit_key)
    check_output(adata, key_added, copy, CLUSTER_CHECK)
    check_whole("n_neighbors", n_neighbors, 1)
    annotations, symbols = read_annotations(adata, covariates, fit_key), gene_names(adata, gene_symbols)
    arguments, method = (
        DesignArguments(groupby, covariates=covariates).settled(annotations),
        DEFAULT,
    )
    plan, groupby = Plan.checked(annotations, arguments, method), str(arguments.groupby)

    with computing(device), progress("checking clusters", "steps") as bar:
        dataset = use_whole_cell_depths(
            adata, read_dataset(adata, layer, fit_key, None, size_factors), fit_key
        )[0]
        units = plan.maker.units(dataset, plan.labelled, plan.labels)
        sets = Membership.of_labels(units.labels)
        comparer = SetComparer(groupby, sets, units.covariates)
        covariate_design = as_design(standardised(with_codes(units.covariates)), len(sets.matrix.indices))
        cross_fitted = cross_fit_labels(units.experiment, sets.matrix.indices, covariate_design)
        pairs = {
            Question(sets.names[a], sets.names[b]): (a, b)
            for a, b in neighbours(cross_fitted.centroids, n_neighbors)
        }
        failures = comparer.failures(list(pairs))
        if not (questions := [each for each in pairs if each not in failures]):
            raise next(iter(failures.values()))
        results = run_tests(
            units.experiment,
            replace(comparer.comparisons(questions, None, True), on_progress=bar.update),
            method,
            cross_fitted,
        )
        rows = {questions[index]: _summarize_result(get_result(), symbols) for index, get_result in results}

    untested = {"distinct": False, "n_genes": 0, "pvals_adj": np.nan, "higher": "", "lower": ""}
    user_labels = sets.matrix.indices
    agreement = np.bincount(user_labels, (cross_fitted.labels == user_labels).mean(0)) / np.bincount(
        user_labels
    )
    table = pd.DataFrame(
        {"group": each.group, "neighbor": each.reference, **rows.get(each, untested)}
        | {"group_kept": agreement[first], "neighbor_kept": agreement[second]}
        for each, (first, second) in pairs.items()
    )
    indistinct, distinct = (
        list(table.loc[rows, ["group", "neighbor"]].itertuples(False))
        for rows in (~table["distinct"] & table["pvals_adj"].notna(), table["distinct"])
    )
    merged = merged_labels(sets.names, indistinct, distinct)
    table = table.sort_values("n_genes", kind="stable", ignore_index=True)
    texts = {name: as_text(table[name]) for name in ("group", "neighbor", "higher", "lower")}

    adata, names = writable(adata, copy), as_text(list(merged.values()))
    adata.obs[f"{key_added}_merged"] = names.take(plan.cell_labels["group"].codes, allow_fill=True)
    params = {"groupby": groupby, "n_neighbors": n_neighbors, "layer": layer}
    adata.uns[key_added] = CLUSTER_CHECK.stamped({"params": params, "table": table.assign(**texts)})
    return adata if copy else None


def _summarize_result(result: Result, symbols: pd.Index) -> dict[str, Any]:
    distinct, scores = result.separation < FDR, result.columns["scores"]
    is_discovery = distinct & (benjamini_hochberg(result.columns["pvals"]) < FDR)
    order = np.flatnonzero(is_discovery)[np.argsort(-np.abs(scores[is_discovery]), kind="stable")]
    top_genes = {
        name: ", ".join(symbols[result.genes[order[side * scores[order] > 0][:N_LISTED_GENES]]])
        for name, side in (("higher", 1), ("lower", -1))
    }
    return {
        "distinct": distinct,
        "n_genes": int(is_discovery.sum()),
        "pvals_adj": result.separation,
        **top_genes,
    }
