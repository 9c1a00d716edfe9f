"""Weighted linear models of log counts, with voom's precision weights (Law et al. 2014)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._matrix.blocks import MIN_TILE_ROWS
from ..._matrix.walk import CACHE_ENTRIES, DENSE_ENTRIES, SPARSE_ENTRIES
from ..._models.glm.data import Columns, GlmData
from ..._models.glm.least_squares import LeastSquares, LinearFit
from ..._models.glm.zero_weights import LARGEST_SHARE, MANY_CELLS, zero_weights
from ..._models.log_counts import PSEUDO_COUNT, log_count
from ..._models.weights import MappedWeights
from ..._numerics.design_matrix import Design
from ..._numerics.pseudo_cells import boxes
from ..._numerics.smoothing import lowess
from ..._numerics.strata import NonzeroPlaces

TREND_SPAN = 0.5
TREND_TABLE_SIZE = 2**14
#: Precision is too steep in depth to be interpolated, so many cells are put in bins of this width in log depth.
DEPTH_STEP = 1 / 128


class _Sums(NamedTuple):
    """Columns that stand for cells of one depth and one row of the design."""

    design: Design
    offset: np.ndarray
    read: Callable[
        [np.ndarray], list[np.ndarray]
    ]  # some genes' weights, times the powers 0 to 2 of log counts
    at_once: int

    @property
    def log_depth(self) -> np.ndarray:
        return np.logaddexp(self.offset, 0)


class LogCounts:
    """Natural logarithms of counts per depth, and the trend of their spread around a design."""

    def __init__(self, data: GlmData, design: Design) -> None:
        self._data, self._design, counts = data, design, data.counts
        smooth, log_depth = _at_columns(data, design), np.logaddexp(data.offset, 0)
        self._coefficients, _, residual_squares = self._fit(smooth, lambda _: 1.0)
        everywhere, n_weighted = np.ones((counts.n_cells, 1)), np.full(counts.n_genes, counts.n_cells)
        if data.weights is not None:
            counted = MappedWeights(counts, data.weights, np.sign)
            n_weighted = GlmData(counts, counted, data.offset, data.strata, data.pool).weight_sums(
                everywhere
            )[:, 0]
        self.residual_df = (np.rint(n_weighted) - design.n_coefficients).clip(1)
        self.variance = residual_squares / self.residual_df

        level = data.totals(log_count) / counts.n_cells + np.log(PSEUDO_COUNT)
        self.mean = level - log_depth.mean()
        at, root_sd = lowess(level, self.variance**0.25, TREND_SPAN)
        root_sd = root_sd.clip(max(1e-2 * root_sd.max(), 1e-4))
        self.variance_trend = np.interp(level, at, root_sd) ** 4
        # Looking up the nearest of many even steps is far quicker than interpolating.
        self._lowest, self._step = at[0], max(np.ptp(at), 1e-6) / (TREND_TABLE_SIZE - 1)
        self._precision = np.interp(at[0] + self._step * np.arange(TREND_TABLE_SIZE), at, root_sd) ** -4.0

    def final_fit(self) -> LinearFit:
        """Each entry's weight is multiplied by the inverse of the trend's variance at its fitted count."""
        data = self._data
        sums = _in_bins(data, self._design) or _at_columns(data.unpooled(), self._design)
        start = (sums.log_depth - self._lowest) / self._step + 0.5

        def precision(genes: np.ndarray) -> np.ndarray:
            position = sums.design.predicted(self._coefficients[genes] / self._step)
            position += start
            return self._precision.take(position.astype(np.int64), mode="clip")

        return self._fit(sums, precision)

    def _fit(self, sums: _Sums, precision: Callable[[np.ndarray], np.ndarray | float]) -> LinearFit:
        squares, at_zero = LeastSquares(sums.design), np.log(PSEUDO_COUNT) - sums.log_depth

        def of_genes(genes: np.ndarray) -> LinearFit:
            own, (weights, first, second) = precision(genes), sums.read(genes)
            response = first + weights * at_zero
            second += (first + response) * at_zero
            return squares.fit(own * weights, own * response, (own * second).sum(1))

        return self._data.counts.map_genes(of_genes, at_once=sums.at_once)


def _squared_log_count(counts: np.ndarray) -> np.ndarray:
    return log_count(counts) ** 2


def _at_columns(data: GlmData, design: Design) -> _Sums:
    columns = Columns(data, design)
    readers, size = list(map(columns.reader, (None, log_count, _squared_log_count))), len(columns.cells)
    at_once = min(
        max(CACHE_ENTRIES // size, min(MIN_TILE_ROWS, DENSE_ENTRIES // size)), data.batch_size(design)
    )
    return _Sums(
        design.take(columns.cells), columns.offset, lambda genes: [read(genes) for read in readers], at_once
    )


def _in_bins(data: GlmData, design: Design) -> _Sums | None:
    """At a cost that follows the non-zeros. None if that would not pay."""
    counts = data.counts
    if counts.n_cells < MANY_CELLS:
        return None
    bins = boxes(np.column_stack([design.strata().codes, data.offset]), [0, DEPTH_STEP])
    zeros = None if data.weights is None else zero_weights(data.weights)
    if len(bins) > LARGEST_SHARE * counts.n_cells or (zeros is None) != (data.weights is None):
        return None
    shared = None if zeros is None else zeros.bins.shared_with(bins)

    def read(genes: np.ndarray) -> list[np.ndarray]:
        piece = counts.transposed[genes]
        places, logs = NonzeroPlaces(piece, bins), log_count(piece.data)
        if zeros is None or shared is None:
            weights = np.tile(bins.sizes.astype(np.float64), (len(genes), 1))
        else:
            of_zeros = zeros.of_genes(genes).astype(np.float64)
            weights = of_zeros @ shared + places.sums(1 - NonzeroPlaces(piece, zeros.bins).pick(of_zeros))
        return [weights, places.sums(logs), places.sums(logs**2)]

    at_once = min(SPARSE_ENTRIES * counts.n_genes // counts.matrix.nnz, CACHE_ENTRIES // len(bins))
    return _Sums(
        design.take(bins.first), bins.means(data.offset), read, min(at_once, data.batch_size(design))
    )
