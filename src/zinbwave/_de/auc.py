"""The area under the ROC curve of each gene's counts over depth, for a group against its reference.

It is P(group > reference) + P(group = reference) / 2 for two random cells, whatever the covariates. One pass makes a fine
histogram of the reference, and another adds up the ranks of each group's non-zeros in it. Values that share a bin tie.
"""

import numpy as np

from .._matrix import kernels
from .._matrix.counts import Counts
from .._matrix.walk import chunks
from .._runtime.threads import in_parallel
from .experiment import Experiment
from .groups import REST, GroupComparisons
from .score_test.null_model import split_genes

#: The doublings that a histogram covers at most. Its last bin takes all larger values.
MAX_OCTAVES = 32
GENES_PER_JOB = 8192


class Aucs:
    """The AUCs of all comparisons, in single precision."""

    def __init__(self, experiment: Experiment, comparisons: GroupComparisons, depths: np.ndarray) -> None:
        counts, members = experiment.counts, comparisons.members.sorted_indices()
        genes = (
            np.arange(counts.n_genes) if comparisons.genes is None else np.unique(comparisons.genes.indices)
        )
        self._genes, self._values = (
            experiment.genes[genes],
            np.zeros((len(comparisons), len(genes) + 1), np.float32),
        )
        factors = (depths.max() / depths.clip(depths[depths > 0].min())).astype(np.float32)
        n_octaves = np.clip(np.log2((counts.cell_totals * factors).max()), 0, MAX_OCTAVES - 1) + 1
        n_bins = int(n_octaves) << kernels.EXPRESSION_BITS
        groups, references = comparisons.pairs.T
        for reference in np.unique(references):
            indices = np.flatnonzero(references == reference)
            pool = np.arange(counts.n_cells) if reference == REST else members[:, [reference]].indices
            cells, codes = members[:, groups[indices]].tocsr().tocoo().coords
            sizes = np.bincount(codes, minlength=len(indices))[:, None]
            for batch in split_genes(genes, len(indices) + n_bins):
                batch_counts = counts.take_genes(batch)
                ranks, n_zeros = _compute_ranks(batch_counts.take_cells(pool), factors[pool], n_bins)
                wins = batch_counts.take_cells(cells).sum_chunks(
                    kernels.add_ranks,
                    (len(indices), len(batch)),
                    [codes.astype(np.intp), factors[cells]],
                    [ranks],
                    visit_keys=codes + factors[cells] / (2 * factors.max()),
                )
                wins += sizes * n_zeros / 2
                # Against the rest, the pool also holds the group, whose cells win half of their pairs with each other.
                n_shared = sizes * (reference == REST)
                values = (wins - sizes * n_shared / 2) / (sizes * (len(pool) - n_shared))
                self._values[indices[:, None], np.searchsorted(genes, batch)] = values

    def get_values(self, index: int, genes: np.ndarray) -> np.ndarray:
        """Of one comparison, for the genes at some indices in the AnnData."""
        return self._values[index, np.searchsorted(self._genes, genes)].astype(np.float64).clip(0, 1)


def _compute_ranks(counts: Counts, factors: np.ndarray, n_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (bins x genes) midranks, less the midrank of a zero, and each gene's number of zeros."""
    shape = n_bins, counts.n_genes
    histograms = counts.sum_chunks(kernels.add_expression_histograms, shape, [factors], dtype=np.int32)
    ranks, n_zeros = np.empty(shape, np.float32), np.empty(counts.n_genes)

    def fill_ranks(genes: slice) -> None:
        n_zeros[genes] = counts.n_cells - histograms[:, genes].sum(0)
        below = (n_zeros[genes] / 2).astype(np.float32)
        for bin_ranks, bin_sizes in zip(
            ranks[:, genes], histograms[:, genes].astype(np.float32), strict=True
        ):
            np.add(below, bin_sizes / 2, out=bin_ranks)
            below += bin_sizes

    list(in_parallel(fill_ranks, chunks(counts.n_genes, 1, GENES_PER_JOB)))
    return ranks, n_zeros
