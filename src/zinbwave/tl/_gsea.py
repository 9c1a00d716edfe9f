from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.call import check_output, computing, writable
from .._anndata.read.any_results import MethodResults, read_results
from .._anndata.read.genes import check_unique_genes
from .._anndata.read.replicates import read_replicates
from .._anndata.store.de_results import as_text
from .._anndata.store.kinds import DE_TESTS, ENRICHMENT
from .._de.sets import competitive, overlap, preranked
from .._de.sets.correlation import (
    ASSUMED_CORRELATION,
    assume_inflation,
    measure_inflation,
    moderate_inflation,
)
from .._design.gene_sets import Membership, read_gene_sets
from .._numerics.pvalues import benjamini_hochberg
from .._runtime.arguments import check_choice, check_share, check_whole
from .._runtime.messages import progress, warn


def gsea(
    adata: AnnData,
    gene_sets: str | PathLike[str] | Mapping[str, Iterable[str]] | pd.DataFrame,
    *,
    method: Literal["camera", "preranked", "ora"] = "camera",
    results: Any = DE_TESTS.key,
    group: Any = None,
    split: Any = None,
    gene_symbols: str | None = None,
    min_size: int = 10,
    max_size: int = 500,
    n_permutations: int = 10_000,
    alpha: float = 0.05,
    direction: Literal["both", "up", "down"] = "both",
    key_added: str = ENRICHMENT.key,
    rng: int | np.random.Generator = 0,
    copy: bool = False,
) -> AnnData | None:
    """Gene set enrichment analysis of test results, with genes ranked by their signed z.

    The z is the normal quantile of the two-sided p-value, with the sign of the fold change, so that
    methods can be compared (Van den Berge et al. 2018). Genes without a p-value are left out. A joint
    test of several coefficients has no sign, so only its enriched sets mean anything.

    Parameters
    ----------
    adata
        A tested object.
    gene_sets
        The path of a GMT file, a mapping from each set's name to its genes, or decoupler's table of ``source``,
        ``target`` and optionally ``weight``, whose negative targets form the set ``"<source> (negative)"``.
        Genes are spelt as in `var_names` or in `gene_symbols`.
    method
        ``"camera"`` compares a set with other genes that are as abundant, and allows for the correlation of its genes
        in the cells or samples that were tested (:doc:`/methods/gene-sets`). For another tool's table, those are all
        the cells. ``"preranked"`` is the paper's GSEA, by fgsea's method, and needs the ``gsea`` extra. ``"ora"`` tests
        over-representation among the discoveries, against the genes that have an adjusted p-value. These two take
        genes to be independent, so their p-values are too small.
    results
        One method's results or several, as in :func:`zinbwave.metrics.fdp_tpr`. A table needs fold changes.
    group, split
        A tested group, and a level of the test's `split_by`, or lists of them. None is all.
    gene_symbols
        A `var` column of names to match the sets by, and to report. None is the test's. A symbol that
        several genes share stands for all of them.
    min_size, max_size
        Sets with fewer or more tested genes are left out.
    n_permutations
        For ``"preranked"``: random sets from which scores are normalised. Small p-values are refined beyond them.
    alpha, direction
        For ``"ora"``: the FDR of a discovery, and the signs of fold change that count.
    rng
        Seeds the permutations, and the order of tied genes.

    Returns
    -------
    None, or the copy. Writes ``uns[key_added]``, for :func:`zinbwave.get.gsea` and :func:`zinbwave.pl.gsea`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.rank_genes_weighted(adata, "cell_type", groups="CD19+ B")
    >>> sets = {"B": ["CD79A", "CD79B", "MS4A1", "CD37"], "T": ["CD3D", "CD3E", "CD2", "CD7"]}
    >>> zw.tl.gsea(adata, sets, min_size=3)
    >>> zw.get.gsea(adata).query("nes > 0")["gene_set"].to_list()
    ['B']
    """
    methods = read_results(adata, results, gene_symbols)
    check_output(adata, key_added, copy, ENRICHMENT)
    check_choice("method", method, ("camera", "preranked", "ora"))
    check_whole("min_size", min_size, 1)
    check_whole("max_size", max_size, min_size)
    check_whole("n_permutations", n_permutations, 100)
    check_share("alpha", alpha)
    check_choice("direction", direction, ("both", "up", "down"))
    if method == "preranked":
        preranked.library()
    sets, seed = read_gene_sets(gene_sets), int(np.random.default_rng(rng).integers(2**31))
    required_columns = ["pvals_adj"] if method == "ora" else []
    method_rankings = [
        {
            label: _rank_genes(result.get_signed_table(label).dropna(subset=required_columns), seed)
            for label in result.select_labels(group, split)
        }
        for result in methods
    ]
    if not all(method_rankings):
        raise ValueError("`group` and `split` must name at least one test.")
    memberships = [Membership(sets, rankings.values(), min_size, max_size) for rankings in method_rankings]

    tables = []
    with computing(None), progress("enrichment", "rankings", sum(map(len, method_rankings))) as bar:
        for result, rankings, membership in zip(methods, method_rankings, memberships, strict=True):
            if method == "camera":
                enrichments = _run_camera(adata, result, rankings, membership)
            elif method == "ora":
                enrichments = _run_ora(rankings, membership, alpha, direction)
            else:
                enrichments = _run_preranked(rankings, membership, n_permutations, seed)
            tables_by_label = {}
            for label, enrichment in enrichments:
                tables_by_label[label] = _build_table(rankings[label], membership, enrichment)
                bar.update()
            tables += [
                pd.DataFrame(
                    {
                        "method": result.name,
                        "group": label,
                        **tables_by_label[label],
                        "split": result.tests[label][0],
                    }
                )
                for label in rankings
            ]

    adata = writable(adata, copy)
    params: dict[str, Any] = {
        "method": method,
        "min_size": min_size,
        "max_size": max_size,
        "n_permutations": n_permutations,
    }
    if method == "ora":
        params |= {"alpha": alpha, "direction": direction}
    table = pd.concat(tables, ignore_index=True)
    if table["split"].isna().all():
        del table["split"]
    texts = {
        name: as_text(table[name])
        for name in table.filter(["method", "group", "split", "gene_set", "leading_edge"])
    }
    adata.uns[key_added] = ENRICHMENT.stamped({"params": params, "table": table.assign(**texts)})
    return adata if copy else None


def _rank_genes(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Tied genes are shuffled: in the order of their names, families would stay together."""
    shuffled = (
        table[["scores", "symbol", "pvals_adj", "logfoldchanges"]]
        .sort_index()
        .sample(frac=1, random_state=seed)
    )
    return shuffled.sort_values("scores", ascending=False, kind="stable")


def _run_camera(
    adata: AnnData, method: MethodResults, rankings: Mapping[str, pd.DataFrame], membership: Membership
) -> Iterator[tuple[str, Iterable[competitive.Enrichment]]]:
    check_unique_genes(adata)
    unmeasured = False
    for labels, replicates in read_replicates(adata, method, list(rankings)):
        genes = membership.mask_genes(rankings[label] for label in labels)
        members, columns = membership.matrix[genes], adata.var_names.get_indexer(membership.genes[genes])
        measured = None if replicates is None else measure_inflation(replicates, columns, members)
        inflation = (
            assume_inflation(members, len(labels)) if measured is None else moderate_inflation(measured)
        )
        unmeasured |= measured is None
        for label, factors in zip(labels, inflation.factors, strict=True):
            ranking = rankings[label]
            is_tested, ranked_members = membership.select_members(ranking)
            strata = inflation.strata[membership.genes[genes].get_indexer(ranking.index)]
            # The inflation grows with the number of genes, and a ranking may have more or fewer of them.
            size_ratios = (ranked_members.sum(0) - 1) / (inflation.sizes[is_tested] - 1).clip(1)
            scaled_factors = 1 + (factors[is_tested] - 1) * size_ratios
            scores = ranking["scores"].to_numpy()
            yield label, competitive.enrich(scores, ranked_members, strata, scaled_factors, inflation.df)
    if unmeasured:
        warn(
            f"The object lacks the cells or the counts behind {method.name!r}, so genes are assumed to have a correlation "
            f"of {ASSUMED_CORRELATION}, and the p-values may be too small. Pass the object that was tested, with its counts."
        )


def _run_preranked(
    rankings: Mapping[str, pd.DataFrame], membership: Membership, n_permutations: int, seed: int
) -> Iterator[tuple[str, Iterable[competitive.Enrichment]]]:
    for label, ranking in rankings.items():
        yield (
            label,
            preranked.enrich(
                ranking["scores"].to_numpy(), membership.select_members(ranking)[1], n_permutations, seed
            ),
        )


def _run_ora(
    rankings: Mapping[str, pd.DataFrame], membership: Membership, alpha: float, direction: str
) -> Iterator[tuple[str, Iterable[competitive.Enrichment]]]:
    for label, ranking in rankings.items():
        is_discovery = ranking["pvals_adj"] <= alpha
        if direction != "both":
            is_discovery &= (ranking["logfoldchanges"] < 0) == (direction == "down")
        yield label, overlap.compute_overlaps(is_discovery.to_numpy(), membership.select_members(ranking)[1])


def _build_table(
    ranking: pd.DataFrame, membership: Membership, enriched: Iterable[competitive.Enrichment]
) -> pd.DataFrame:
    (is_tested, members), symbols = membership.select_members(ranking), ranking["symbol"].to_numpy(object)
    es, nes, pvalues, edges = zip(*enriched, strict=True)
    table = pd.DataFrame(
        {
            "gene_set": membership.names[is_tested],
            "size": np.diff(members.indptr).astype(int),
            "es": es,
            "nes": nes,
            "pvals": pvalues,
            "pvals_adj": benjamini_hochberg(np.array(pvalues)),
            "leading_edge": [";".join(symbols[edge]) for edge in edges],
        }
    )
    return table.sort_values(["nes", "gene_set"], ascending=[False, True])
