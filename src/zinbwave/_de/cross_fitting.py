"""Cross-fitted cluster labels, so that no gene is tested against labels that depend on its own counts.

Genes are split into folds, and cells into halves. Each half is projected on the principal components of the other.
For each fold, a linear discriminant on the other folds' scores gives posterior probabilities of the user's labels,
from which new labels are drawn. docs/methods/cross-fitting.md has the equations.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, sparse

from .._matrix.csr import with_values
from .._matrix.log_projection import project_log_counts
from .._numerics.design_matrix import Design
from .._numerics.strata import indicators, spans
from .._runtime.settings import check_fits
from .._runtime.threads import in_parallel
from .experiment import Experiment
from .separation import ClusterEffects, compute_whitening, fit_cluster_effects

N_FOLDS, N_GENES, N_COMPONENTS = 5, 2000, 32
#: Of each half, for its principal components and for the test of separation.
MAX_SAMPLE_CELLS = 3000
#: The fewest cells of a half for each component. With fewer, the discriminant would overfit.
CELLS_PER_COMPONENT = 8
N_POWER_ITERATIONS = 3
#: Added to a gene's expected variance, or genes with a few counts would dominate the components.
VARIANCE_FLOOR = 0.01


class CrossFittedLabels(NamedTuple):
    """The last fold holds the genes that are not variable. Its labels come from all variable genes."""

    folds: np.ndarray  # of the genes
    labels: np.ndarray  # (folds x cells)
    user_labels: np.ndarray
    centroids: np.ndarray  # (clusters x dimensions), in standard deviations within a cluster
    effects: list[list[ClusterEffects]]  # for each half, of each fold but the last


def cross_fit_labels(experiment: Experiment, labels: np.ndarray, covariates: Design) -> CrossFittedLabels:
    """`labels` are numbered from 0, and none is unused. `covariates` has a row for each cell."""
    counts, sizes = experiment.counts, np.bincount(labels)
    n_clusters = len(sizes)
    n_components = min(max(N_COMPONENTS, n_clusters), max(counts.n_cells // 2 // CELLS_PER_COMPONENT, 2))
    check_fits(
        4 * counts.n_cells * ((N_FOLDS + 1) * n_components + 4 * n_clusters),
        f"Cross-fitting the labels of {n_clusters:,} clusters",
        "Test some clusters at a time, or pass `clustered=False` for a ranking.",
    )
    depth = experiment.log_depth(None, False)
    scales = np.exp(depth.mean() - depth).astype(np.float32)
    # This order depends on each cell's counts, and not on the order of the cells, the genes or the clusters.
    cell_ranks = _rank(counts.multiply(np.log1p(counts.gene_totals)))
    cluster_ranks = _rank(np.bincount(labels, np.sqrt(cell_ranks)))
    cell_order = np.argsort(cluster_ranks[labels] * counts.n_cells + cell_ranks)
    halves = [np.sort(cell_order[half::2]) for half in range(2)]

    def select_sample(half: np.ndarray, half_labels: np.ndarray) -> np.ndarray:
        return _sample_evenly(cluster_ranks[half_labels], cell_ranks[half])

    samples = [half[select_sample(half, labels[half])] for half in halves]
    sample_matrices = list(in_parallel(lambda cells: _read_log_counts(experiment, scales, cells), samples))
    genes, gene_scales = _select_variable_genes(sample_matrices, experiment.is_gene)

    def fit_components(half: int) -> tuple[np.ndarray, np.ndarray]:
        values = sample_matrices[half][:, genes].toarray()
        values -= values.mean(0)
        values /= gene_scales
        cluster_sums = (
            indicators(cluster_ranks[labels[samples[half]]], n_clusters).T.astype(np.float32) @ values
        )
        return _compute_loadings(values, n_components) / gene_scales[:, None], cluster_sums

    loadings, cluster_sums = zip(*in_parallel(fit_components, range(2)), strict=True)
    sample_sizes = np.bincount(cluster_ranks[labels[np.concatenate(samples)]])
    fold_members = _assign_folds(sum(cluster_sums) / np.sqrt(sample_sizes)[:, None])
    fold_genes = np.append(genes, -1)[fold_members]
    fold_scores = [
        project_log_counts(counts.take_cells(half), scales[half], fold_genes, other_loadings[fold_members])
        for half, other_loadings in zip(halves, loadings[::-1], strict=True)
    ]
    total_scores, n_folds = [scores.sum(0) for scores in fold_scores], len(fold_scores[0])
    # The largest sum of a log posterior and Gumbel noise is a draw from the posterior.
    noise = np.random.default_rng(0).standard_exponential((n_clusters, counts.n_cells), np.float32)
    noise = -np.log(noise.clip(1e-30)).take(cluster_ranks, 0).take(cell_ranks[np.concatenate(halves)], 1)
    noise += np.log(sizes, dtype=np.float32)[:, None]

    def cross_fit_fold(fold: int) -> tuple[np.ndarray, list[ClusterEffects], np.ndarray]:
        training = [
            total - scores[fold] if fold < n_folds else total
            for total, scores in zip(total_scores, fold_scores, strict=True)
        ]
        log_likelihoods, centroids = zip(
            *(
                _fit_discriminant(scores, labels[half], n_clusters)
                for scores, half in zip(training, halves, strict=True)
            ),
            strict=True,
        )
        utilities = np.hstack(log_likelihoods)
        utilities += noise
        fold_labels, effects = np.empty(counts.n_cells, np.int32), []
        fold_labels[np.concatenate(halves)] = _assign_labels(utilities, sizes, cluster_ranks)
        for index, half in enumerate(halves if fold < n_folds else []):
            cells = half[rows := select_sample(half, fold_labels[half])]
            scores = training[index][rows], fold_scores[index][fold, rows]
            members = fold_labels[cells, None] == np.arange(n_clusters)
            effects.append(fit_cluster_effects(*scores, members, depth[cells], covariates.take(cells)))
        return fold_labels, effects, np.hstack(centroids) / np.sqrt(2)

    fold_labels, effects, centroids = zip(*in_parallel(cross_fit_fold, range(n_folds + 1)), strict=True)
    folds = np.full(counts.n_genes + 1, n_folds)
    folds[fold_genes] = np.arange(n_folds)[:, None]
    half_effects = [list(each) for each in zip(*effects[:-1], strict=True)]
    return CrossFittedLabels(folds[:-1], np.stack(fold_labels), labels, centroids[-1], half_effects)


def _rank(values: np.ndarray) -> np.ndarray:
    ranks = np.empty(len(values), np.int64)
    ranks[np.argsort(values, kind="stable")] = np.arange(len(values))
    return ranks


def _sample_evenly(labels: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Indices of all cells of a rare cluster and of equal numbers of the others, evenly spaced in `ranks`."""
    sizes = np.bincount(labels)
    limits = np.arange(1, sizes.max() + 1)
    totals = np.cumsum(len(sizes) - np.searchsorted(np.sort(sizes), limits))
    limit = max(int(np.searchsorted(totals, MAX_SAMPLE_CELLS, "right")), CELLS_PER_COMPONENT)
    sample_sizes = np.minimum(sizes, limit)
    clusters, steps = spans(np.zeros_like(sizes), sample_sizes)
    offsets = (2 * steps + 1) * sizes[clusters] // (2 * sample_sizes[clusters])
    return np.argsort(labels * (ranks.max() + 1) + ranks)[(np.cumsum(sizes) - sizes)[clusters] + offsets]


def _read_log_counts(experiment: Experiment, scales: np.ndarray, cells: np.ndarray) -> sparse.csr_array:
    """With a row for each of `cells`, in their order."""
    matrix = experiment.counts.take_cells(np.sort(cells)).matrix[_rank(cells)]
    values = matrix.data * np.repeat(scales[cells], np.diff(matrix.indptr))
    return with_values(matrix, np.log(1 + values, dtype=np.float32))


def _select_variable_genes(
    matrices: list[sparse.csr_array], is_gene: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The genes whose variance most exceeds the median at their mean, in that order; and the root of that median."""
    n_cells = sum(matrix.shape[0] for matrix in matrices)
    mean, mean_square = (
        np.sum([np.bincount(matrix.indices, matrix.data**power, len(is_gene)) for matrix in matrices], axis=0)
        / n_cells
        for power in (1, 2)
    )
    variance, order, trend = mean_square - mean**2, np.argsort(mean, kind="stable"), np.empty(len(mean))
    trend[order] = ndimage.median_filter(variance[order], len(mean) // 50 * 2 + 9, mode="nearest")
    excess = np.where(is_gene & (mean > 0), (variance - trend) / (trend + VARIANCE_FLOOR), -np.inf)
    genes = np.lexsort((mean, -excess))[: min(N_GENES, np.isfinite(excess).sum())]
    return genes, np.sqrt(trend[genes] + VARIANCE_FLOOR).astype(np.float32)


def _assign_folds(marker_scores: np.ndarray) -> np.ndarray:
    """From (clusters x genes) scores to the (folds x genes) indices of each fold's genes, padded with -1.

    A cluster's best markers get different folds, so that two are enough to confirm each other.
    """
    order = np.lexsort((-marker_scores.max(0), marker_scores.argmax(0)))
    return np.pad(order, (0, -len(order) % N_FOLDS), constant_values=-1).reshape(-1, N_FOLDS).T


def _compute_loadings(values: np.ndarray, n_components: int) -> np.ndarray:
    """A (genes x components) basis of the leading principal components of centred values, by subspace iteration."""
    size = min(n_components + 10, values.shape[1])
    basis = np.random.default_rng(0).standard_normal((values.shape[1], size), np.float32)
    for _ in range(N_POWER_ITERATIONS):
        image = values.T @ (values @ basis)
        basis = np.linalg.qr(image)[0]
    scores = values @ basis
    return basis @ np.linalg.eigh(scores.T @ scores)[1][:, ::-1][:, :n_components]


def _fit_discriminant(
    scores: np.ndarray, labels: np.ndarray, n_clusters: int
) -> tuple[np.ndarray, np.ndarray]:
    """The leave-one-out (clusters x cells) log likelihoods, up to a constant of each cell; and the whitened centroids.

    Each centroid includes one pseudo-cell at the overall mean, so that it exists without any one cell.
    """
    sizes = np.bincount(labels, minlength=n_clusters).astype(np.float32)
    sums = indicators(labels, n_clusters).T.astype(np.float32) @ scores
    mean = sums.sum(0) / len(scores)
    centroids = (sums + mean) / (sizes[:, None] + 1)
    residuals = scores - centroids.take(labels, 0)
    whitening = compute_whitening(residuals.T @ residuals / max(len(scores) - n_clusters, 1))
    whitened = (centroids - mean) @ whitening
    weights = whitened @ whitening.T
    log_likelihoods = weights.astype(np.float32) @ scores.T
    log_likelihoods -= (weights @ mean + np.vecdot(whitened, whitened) / 2).astype(np.float32)[:, None]
    residuals = residuals @ whitening.astype(np.float32)
    inflation = (1 + 1 / sizes[labels]) ** 2 - 1
    log_likelihoods[labels, np.arange(len(labels))] -= (
        np.einsum("ij,ij->i", residuals, residuals) * inflation / 2
    )
    return log_likelihoods, whitened


def _assign_labels(utilities: np.ndarray, sizes: np.ndarray, tie_breaks: np.ndarray) -> np.ndarray:
    """From the smallest cluster up, each takes its size in unassigned cells: those that prefer it most to any other.

    Overwrites the (clusters x cells) `utilities`.
    """
    best, runner_up = np.full((2, utilities.shape[1]), -np.inf, np.float32)
    for row in utilities:
        np.maximum(runner_up, np.minimum(best, row), out=runner_up)
        np.maximum(best, row, out=best)
    labels, unassigned = np.empty(len(best), np.int32), np.arange(len(best))
    for cluster in np.lexsort((tie_breaks, sizes)):
        row = utilities[cluster]
        margins = (row - np.where(row == best, runner_up, best)).take(unassigned)
        selected = np.argpartition(margins, -sizes[cluster])[-sizes[cluster] :]
        labels[unassigned[selected]] = cluster
        unassigned = np.delete(unassigned, selected)
    return labels
