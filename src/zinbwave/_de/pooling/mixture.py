"""Fit the weights of the prior's components to all genes, and summarise each gene's posterior."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from ..._matrix.walk import chunks
from .components import ComponentGroup, GroupModel, build_effect_components, build_outlier_components
from .estimates import Estimates, estimate_donor_correlation
from .patterns import learn_patterns

#: Pseudo-counts of genes: for the components without an effect, and spread over all so that none is impossible.
NULL_PSEUDOCOUNT, SPREAD_PSEUDOCOUNT = 10, 0.5
#: EM stops when a step gains less than `EM_TOLERANCE` in log-likelihood.
MAX_EM_STEPS, EM_TOLERANCE = 1000, 1e-2
#: EM drops the components with a smaller expected number of genes.
MIN_COMPONENT_GENES = 0.01
#: Components with a smaller posterior probability are left out of a gene's moments.
MIN_RESPONSIBILITY = 1e-5
CHUNK_GENES, CHUNK_ENTRIES = 512, 2**18


class Posterior(NamedTuple):
    """(genes x splits) summaries of the log2 fold changes; NaN where a gene was not tested."""

    mean: np.ndarray
    standard_deviation: np.ndarray
    lfsr: np.ndarray


def pool_estimates(estimates: Estimates, on_progress: Callable[[float], object]) -> Posterior:
    """`on_progress` receives fractions of the work, which add up to 1."""
    genes = np.flatnonzero(estimates.inverse_errors.any(1))
    tested, split_count = estimates.subset_genes(genes), estimates.z.shape[1]
    effect_groups = build_effect_components(learn_patterns(tested), estimate_donor_correlation(tested))
    outlier_groups, outlier_counts = build_outlier_components(tested)
    is_null = np.concatenate([group.is_null for group in effect_groups])
    gene_chunks = chunks(len(genes), max(split_count**2, CHUNK_ENTRIES / CHUNK_GENES), CHUNK_ENTRIES)

    groups, effect_count = effect_groups + outlier_groups, len(is_null)
    likelihoods = np.empty((len(genes), effect_count + len(outlier_counts)), np.float32)
    for chunk in gene_chunks:
        logs = np.hstack([GroupModel(tested.subset_genes(chunk), group).log_likelihoods for group in groups])
        # The floor avoids subnormal numbers, which are slow.
        likelihoods[chunk] = np.exp((logs - logs.max(1, keepdims=True)).clip(-50))
        on_progress(0.5 / len(gene_chunks))
    effect_counts = fit_component_counts(likelihoods[:, :effect_count], is_null)

    summaries = np.full((3, *estimates.z.shape), np.nan)
    for chunk in gene_chunks:
        # A gene's prior rests on the other genes, or one extreme gene would support its own component.
        own_counts = _normalize_rows(likelihoods[chunk, :effect_count] * effect_counts)
        joint = likelihoods[chunk].astype(float)
        joint[:, :effect_count] *= (effect_counts - own_counts).clip(0) + SPREAD_PSEUDOCOUNT / effect_count
        joint[:, effect_count:] *= outlier_counts
        summaries[:, genes[chunk]] = summarize_posterior(
            tested.subset_genes(chunk), effect_groups, _normalize_rows(joint)
        )
        on_progress(0.5 / len(gene_chunks))
    return Posterior(*np.where(estimates.inverse_errors > 0, summaries, np.nan))


def _normalize_rows(values: np.ndarray) -> np.ndarray:
    return values / values.sum(1, keepdims=True)


def fit_component_counts(likelihoods: np.ndarray, is_null: np.ndarray) -> np.ndarray:
    """Return each component's expected number of genes at the maximum of the penalised likelihood, by EM."""
    pseudocounts, active = NULL_PSEUDOCOUNT * is_null / is_null.sum(), np.arange(len(is_null))
    counts = np.where(is_null, 0.9 / is_null.sum(), 0.1 / len(is_null)) * len(likelihoods)
    objective = -np.inf
    for _ in range(MAX_EM_STEPS):
        weights = counts / counts.sum()
        marginals = likelihoods @ weights.astype(np.float32)
        counts = weights * (1 / marginals @ likelihoods) + pseudocounts
        previous_objective = objective
        objective = np.log(marginals, dtype=float).sum() + special.xlogy(pseudocounts, weights).sum()
        if objective - previous_objective < EM_TOLERANCE:
            break
        if (is_retained := counts > MIN_COMPONENT_GENES).mean() < 0.8:
            likelihoods, objective = likelihoods.compress(is_retained, axis=1), -np.inf
            counts, pseudocounts, active = (values[is_retained] for values in (counts, pseudocounts, active))
    return np.bincount(active, counts, len(is_null))


def summarize_posterior(
    estimates: Estimates, groups: Sequence[ComponentGroup], responsibilities: np.ndarray
) -> np.ndarray:
    """Return the fields of `Posterior`. `responsibilities` has the groups' components first, and any others are null.

    The probability of the components that are left out counts towards the false sign rate.
    """
    boundaries = np.cumsum([len(group.patterns) for group in groups])
    sums = np.zeros((4, *estimates.z.shape))
    for group, weights in zip(groups, np.split(responsibilities, boundaries, axis=1)[:-1], strict=True):
        is_included = (weights > MIN_RESPONSIBILITY) & ~group.is_null
        if not (is_used := is_included.any(0)).any():
            continue
        pairs = sparse.csr_array((weights * is_included)[:, is_used])
        mean, variance = GroupModel(estimates, group.subset_components(is_used)).compute_moments(
            *pairs.nonzero()
        )
        is_nonzero, positive = variance > 0, special.ndtr(mean / np.sqrt(variance.clip(1e-100)))
        by_gene = sparse.csr_array(
            (pairs.data, np.arange(pairs.nnz), pairs.indptr), (len(weights), pairs.nnz)
        )
        terms = mean, mean**2 + variance, positive * is_nonzero, (1 - positive) * is_nonzero
        sums += [by_gene @ term for term in terms]
    mean, second_moment, positive, negative = sums
    lfsr = (1 - np.maximum(positive, negative)).clip(0, 1)
    return np.stack([mean, np.sqrt((second_moment - mean**2).clip(0)), lfsr])


def compute_svalues(lfsr: np.ndarray) -> np.ndarray:
    """Return the mean false sign rate of the entries whose rate is no larger (Stephens 2017). NaN stays NaN."""
    ordered = np.sort(lfsr)
    running_means = np.cumsum(ordered) / np.arange(1, len(lfsr) + 1)
    return running_means[np.searchsorted(ordered, lfsr, side="right") - 1]
