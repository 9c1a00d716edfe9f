"""Answer comparisons across samples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from ..._matrix.counts import Counts, summed_counts
from ..._models.glm.data import GlmData
from ..._models.glm.dispersion import Dispersions
from ..._numerics.strata import Strata
from ..bulk.quasi import QuasiLikelihood
from ..comparison import Comparison, GeneTests, Outcome
from ..engines import Method, published_tests
from ..experiment import Experiment
from ..weighting import combine_tests
from .slopes import slope_tests

#: An informative gene expects so many counts in the median sample. The most abundant few always are.
LEAST_COUNT, FEWEST_INFORMATIVE = 10, 50


def informative_genes(sums: Counts, is_gene: np.ndarray | bool = True) -> np.ndarray:
    """Those to learn depths and priors from. Rarer genes look regular, and would make the prior too sure.

    Unlike `filterByExpr` it goes by the total alone: a rule on single samples picks the noisiest of the rare genes.
    """
    depths = sums.multiply(np.ones(sums.n_genes) * is_gene)
    expected = sums.gene_totals * is_gene * np.median(depths) / depths.sum()
    informative = is_gene & (expected >= min(LEAST_COUNT, np.sort(expected)[-FEWEST_INFORMATIVE:][0]))
    return informative | (is_gene & (sums.multiply(informative) == 0).any())


def sample_tests(
    experiment: Experiment, comparisons: Sequence[Comparison], method: Method
) -> Iterator[Outcome]:
    """Of an experiment whose rows are sums, or cells that know their samples."""
    counts, samples = experiment.counts, experiment.sample_of_cells
    informative = np.ones(counts.n_genes, bool)
    if method.guarded:
        informative = informative_genes(
            counts if samples is None else summed_counts(counts, samples)[0], experiment.is_gene
        )
    tests_of = partial(slope_tests, experiment, comparisons, informative)
    if samples is None:
        learnt_from = experiment.of_genes(informative)
        tests_of = partial(
            _of_sums, experiment, comparisons, informative, learnt_from.log_depth("tmm", False)
        )
    plain = tests_of(False)
    if method.name == "zinb" and experiment.has_weights:
        for first, second in zip(tests_of(True), plain, strict=True):
            contradicted = np.vecdot(first.log_fold_change, second.log_fold_change) < 0
            outcomes = Outcome(first, first.log_p, 1.0), Outcome(second, second.log_p, 0.0)
            # Sums seldom need weights, so these count only once they have found more.
            yield combine_tests(outcomes[0], outcomes[1], contradicted, head_start=0)
    elif method.is_general:
        yield from (Outcome(each, each.log_p, 0.0) for each in plain)
    else:
        own_test = published_tests(learnt_from, method, comparisons)
        for own, quasi in zip(map(own_test, comparisons), plain, strict=True):
            tests = _filled_in(own, quasi, informative)
            yield Outcome(tests, np.maximum(tests.log_p, quasi.log_p), 0.0)


def _of_sums(
    experiment: Experiment,
    comparisons: Sequence[Comparison],
    informative: np.ndarray,
    offset: np.ndarray,
    weighted: bool,
) -> Iterator[GeneTests]:
    assert experiment.pseudobulk is not None
    relative = None
    if weighted and (kept := experiment.pseudobulk.kept_share) is not None:
        # What a sample loses of all genes has lowered its depth already.
        logs = np.log(kept) - np.log(kept).mean(1, keepdims=True)
        relative = np.exp(logs - np.median(logs[informative], axis=0))
    data = GlmData(experiment.counts, None, offset, Strata.of(np.arange(len(offset))))
    for _, sharing in groupby(comparisons, key=lambda each: id(each.design)):
        each_sum = [each.of_cells() for each in sharing]
        fit = QuasiLikelihood(data, each_sum[0].design, experiment.pseudobulk.blocks, informative, relative)
        yield from map(fit.test, each_sum)


def _filled_in(own: GeneTests, quasi: GeneTests, informative: np.ndarray) -> GeneTests:
    """An engine's results for the informative genes, and the quasi-likelihood test's for the others."""

    def placed(values: np.ndarray, others: np.ndarray) -> np.ndarray:
        whole = others.copy()
        whole[informative] = values
        return whole

    names = "log_fold_change", "standard_error", "statistic", "log_p", "converged"
    missing, (trended, genewise, prior_df, log_cpm) = np.full(len(informative), np.nan), own.dispersions
    dispersions = Dispersions(
        placed(trended, missing),
        placed(genewise, missing),
        prior_df,
        placed(log_cpm, quasi.dispersions.log_cpm),
    )
    fields: dict[str, Any] = {name: placed(getattr(own, name), getattr(quasi, name)) for name in names}
    return replace(quasi, dispersions=dispersions, **fields)
