"""Sums of scores over blocks of cells. All cells are summed as zeros, from their bins; a pass adds the non-zeros."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._matrix import kernels
from ..._matrix.walk import chunks
from ..._numerics.linalg import pair_basis, symmetric
from ..._runtime.threads import in_parallel
from .hypotheses import Blocks, multiply_rows
from .null_model import JOB_ENTRIES, ScoreModel

#: How many times as fast a dense product is, for each entry.
DENSE_SPEEDUP = 16


class ScoreSums(NamedTuple):
    """(blocks x genes) sums. A cell's score is `observed - rate * expected`; `rate` is 1 under the null model."""

    observed: np.ndarray
    expected: np.ndarray
    observed_squares: np.ndarray
    cross_products: np.ndarray
    expected_squares: np.ndarray
    information: np.ndarray
    linear_variance: np.ndarray
    quadratic_variance: np.ndarray

    def combine(self, matrix: sparse.csr_array) -> ScoreSums:
        """Linear combinations of the blocks."""
        expected = matrix @ self.expected
        return ScoreSums(*(expected if sums is self.expected else matrix @ sums for sums in self))

    def compute_squares(self, rate: np.ndarray) -> np.ndarray:
        """The sum of the squared scores."""
        squares = self.observed_squares + rate * (rate * self.expected_squares - 2 * self.cross_products)
        return np.maximum(squares, 0, out=squares)

    def compute_precision(self, rate: np.ndarray) -> np.ndarray:
        """The factor on the scores that makes their variance equal their information."""
        variance = self.linear_variance + rate * self.quadratic_variance
        # The floor is above the rounding error of a row that has no information.
        return self.information.clip(1e-10) / variance.clip(1e-10)


class CovariateSums(NamedTuple):
    """(blocks x genes x columns) sums over the cells, of their covariates x."""

    score: np.ndarray  # of x times the score
    first: np.ndarray  # of x times the information
    second: np.ndarray  # of the upper triangle of x x' times the information

    def combine(self, matrix: sparse.csr_array) -> CovariateSums:
        return CovariateSums(*(multiply_rows(matrix, sums) for sums in self))

    def compute_moments(self, information: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance of x within each block."""
        divisor = information.clip(1e-300)[..., None]
        means = self.first / divisor
        second = symmetric(self.second / divisor, means.shape[2])
        # Subtraction leaves only rounding error of a block without information.
        is_empty = information <= 1e-12 * information.max(0, initial=0)
        means[is_empty], second[is_empty] = 0, 0
        return means, second - means[..., None] * means[..., None, :]


class BlockSums(NamedTuple):
    """All that a comparison needs to know of each block, for some genes."""

    scores: ScoreSums
    covariates: CovariateSums | None
    detected: np.ndarray
    total: np.ndarray
    zero_moments: tuple[np.ndarray, np.ndarray]  # `expected` and `expected_squares`, if all counts were 0
    weight: np.ndarray | None  # None without weights
    expected_detected: np.ndarray | None


class BlockSummer:
    """Makes the pass over a batch of genes, and then completes the sums of any of them."""

    def __init__(self, model: ScoreModel, blocks: Blocks, gene_folds: np.ndarray) -> None:
        self.model, self.blocks, self.gene_folds = model, blocks, gene_folds
        bins, scales = (blocks.take_members(values) for values in (model.bins.codes, model.scales))
        self._cell_arrays = [bins, scales, blocks.codes, model.covariates[bins]]
        self._visit_keys = blocks.codes[:, -1] * np.int64(len(model.bins)) + bins
        #: For each fold, the (blocks x bins) sums of the cells' scales to the powers 0, 1 and 2.
        self._scale_sums = [
            [_tabulate(codes, bins, scales**power, (blocks.n_filled, len(model.bins))) for power in range(3)]
            for codes in blocks.codes.T
        ]
        self._first_covariate = 8 if model.has_zero_terms else 5
        self._n_fields = self._first_covariate + model.covariates.shape[1]
        self._columns = np.zeros(model.counts.n_genes, np.intp)

    @property
    def entries_per_gene(self) -> int:
        """In the tables of a pass."""
        return self.blocks.n_filled * self._n_fields + 4 * len(self.model.bins)

    def load_genes(self, genes: np.ndarray) -> None:
        model, blocks = self.model, self.blocks
        model.load_genes(genes)
        self._columns[genes] = np.arange(len(genes))
        #: The batch: its genes, their counts, and the kernels' table of terms.
        self.genes, self.counts = genes, model.counts.take_genes(genes)
        self.terms = np.empty((len(model.bins), len(genes), 4 if model.has_zero_terms else 2), np.float32)

        def fill_terms(part: slice) -> None:
            for field, table in enumerate(model.compute_terms(genes[part])[: self.terms.shape[2]]):
                self.terms[:, part, field] = table

        list(in_parallel(fill_terms, chunks(len(genes), min(len(model.bins), JOB_ENTRIES / 16), JOB_ENTRIES)))
        counts = self.counts if blocks.cells is None else self.counts.take_cells(blocks.cells)
        shape, tables = (blocks.n_filled, len(genes), self._n_fields), [self.gene_folds[genes], self.terms]
        self._sums = counts.sum_chunks(
            kernels.add_scores, shape, self._cell_arrays, tables, visit_keys=self._visit_keys
        )

    def compute_sums(self, genes: np.ndarray, with_detection: bool = False) -> BlockSums:
        """Of some genes of the batch that share a fold."""
        model, append_totals = self.model, self.blocks.append_totals
        terms, scale_sums = (
            model.compute_terms(genes, with_detection),
            self._scale_sums[self.gene_folds[genes[0]]],
        )
        pass_sums = append_totals(self._sums.take(self._columns[genes], 1))
        fields = np.moveaxis(pass_sums[..., : self._first_covariate], 2, 0).copy()

        def sum_cells(table: np.ndarray, power: int = 1) -> np.ndarray:
            return append_totals(multiply_rows(scale_sums[power], table))

        expected, expected_squares = sum_cells(terms.zero_expected), sum_cells(terms.zero_expected**2, 2)
        weight = None if terms.zero_weight is None else sum_cells(terms.zero_weight, 0)
        information, zero_moments = expected, (expected, expected_squares)
        if model.has_zero_terms:
            information = sum_cells(terms.information)
            expected = expected + fields[kernels.EXPECTED_GAIN]
            expected_squares = expected_squares + fields[kernels.EXPECTED_SQUARES_GAIN]
            weight += fields[kernels.WEIGHT_GAIN]
        scores = ScoreSums(
            fields[kernels.OBSERVED],
            expected,
            fields[kernels.OBSERVED_SQUARES],
            fields[kernels.CROSS_PRODUCTS],
            expected_squares,
            information,
            sum_cells(terms.linear_variance),
            sum_cells(terms.quadratic_variance, 2),
        )
        covariates = None
        if (columns := model.covariates).shape[1]:
            covariates = CovariateSums(
                pass_sums[..., self._first_covariate :]
                - sum_cells(terms.zero_expected[..., None] * columns[:, None]),
                sum_cells(terms.information[..., None] * columns[:, None]),
                np.stack(
                    [sum_cells(terms.information * pair[:, None]) for pair in pair_basis(columns).T], -1
                ),
            )
        expected_detected = None if terms.detection is None else sum_cells(terms.detection, 0)
        return BlockSums(
            scores,
            covariates,
            fields[kernels.DETECTED],
            fields[kernels.TOTAL],
            zero_moments,
            weight,
            expected_detected,
        )


def _tabulate(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array | np.ndarray:
    """Sum values into a matrix, which is dense if its products are then faster."""
    if shape[0] * shape[1] < DENSE_SPEEDUP * max(shape) or shape[0] * shape[1] < len(values):
        return np.bincount(rows * np.int64(shape[1]) + columns, values, shape[0] * shape[1]).reshape(shape)
    return sparse.csr_array((values, (rows, columns)), shape)
