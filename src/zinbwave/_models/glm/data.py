"""The data of weighted NB GLMs, pooled over cells where that loses nothing.

A cell enters the GLM through its weight w, its weighted count w y, its row of the design and
its offset. The likelihood is linear in the first two and smooth in the last. So the cells of a
stratum can be replaced by a dozen or so pseudo-cells along the offset. After one pass over the
data, a fit costs the same for a hundred cells as for a million.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..._matrix.counts import Counts
from ..._matrix.csr import with_values
from ..._matrix.histogram import CountHistogram
from ..._matrix.walk import CACHE_ENTRIES, DENSE_ENTRIES
from ..._numerics.design_matrix import Design
from ..._numerics.strata import Strata, indicators
from ..weights import Weights, weight_sums
from .pool import Function, Pool
from .zero_weights import ZeroWeights, zero_weights


@dataclass(frozen=True)
class GeneChunk:
    """Some genes' dense data. A column is a cell, or a pseudo-cell."""

    genes: np.ndarray
    totals: np.ndarray  # weighted counts
    weights: np.ndarray
    offset: np.ndarray
    cells: np.ndarray  # for each column, a cell that has its design row

    def with_prior_count(self, prior_count: float, mean_depth: float) -> GeneChunk:
        totals, depth = with_prior_count(
            self.totals, np.exp(self.offset), prior_count / mean_depth, self.weights
        )
        return replace(self, totals=totals, offset=np.log(depth))


def with_prior_count(
    totals: np.ndarray, depth: np.ndarray, share: float, weights: np.ndarray | float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Add a `share` of each cell's depth to its count, and twice that to its depth."""
    return totals + weights * (share * depth), depth * (1 + 2 * share)


class Columns:
    """The cells, or the pseudo-cells with those strata merged that a design does not tell apart."""

    def __init__(self, data: GlmData, design: Design) -> None:
        self._data, self.offset, self.cells = data, data.offset, np.arange(len(data.offset))
        if (pool := data.pool) is not None:
            # Two strata stay apart, as another shape would cost more to compile than it saves.
            rows = (
                data.strata.codes[pool.cells]
                if len(data.strata) == 2
                else design.take(pool.cells).strata().codes
            )
            merged = Strata.of(rows, pool.offset)
            self._merge = indicators(merged.codes)
            self.offset, self.cells = pool.offset[merged.first], pool.cells[merged.first]

    def reader(self, of_counts: Function | None = None, weighted: bool = True) -> Function:
        """From genes to their (genes x columns) weights, times any function of the counts that is 0 at 0."""
        data = self._data
        weights = data.weights if weighted and (of_counts is None or data.at_positive is not None) else None
        if data.pool is not None:
            read, merge = data.pool.reader(weights, of_counts), self._merge
            return lambda genes: np.ascontiguousarray(read(genes) @ merge)

        def of_cells(genes: np.ndarray) -> np.ndarray:
            if of_counts is None:
                shape = len(genes), len(self.cells)
                return np.ones(shape) if weights is None else data.cell_weights(genes)
            piece = data.counts.transposed[genes]
            values = with_values(piece, of_counts(piece.data.astype(np.float64))).toarray()
            return values if weights is None else values * weights.of_genes(genes)

        return of_cells


class GlmData:
    """Counts, weights and offsets, for any design whose rows are constant within `strata`.

    A `pool` of these counts and offsets, in these strata or finer ones, may be at hand.
    """

    def __init__(
        self,
        counts: Counts,
        weights: Weights | None,
        offset: np.ndarray,
        strata: Strata,
        pool: Pool | None = None,
    ) -> None:
        self.pool = pool or Pool.of(counts, offset, strata)
        self.counts, self.weights, self.offset, self.strata = counts, weights, offset, strata
        self.mean_depth = float(np.exp(offset).mean())

    @cached_property
    def at_positive(self) -> np.ndarray | None:
        return None if self.weights is None else self.weights.of_positive_counts()

    @cached_property
    def histogram(self) -> CountHistogram:
        return (
            self.counts.histogram
            if self.at_positive is None
            else CountHistogram.of(self.counts.transposed, self.at_positive)
        )

    @cached_property
    def _binned_zeros(self) -> ZeroWeights | None:
        return None if self.weights is None else zero_weights(self.weights)

    def cell_weights(self, genes: np.ndarray) -> np.ndarray:
        """(genes x cells), if there are any."""
        assert self.weights is not None
        if (zeros := self._binned_zeros) is None:
            return self.weights.of_genes(genes).astype(np.float64)
        weights = zeros.of_genes(genes).astype(np.float64).take(zeros.bins.codes, axis=1)
        weights[self.counts.transposed[genes].nonzero()] = 1
        return weights

    def unpooled(self) -> GlmData:
        cells = np.arange(self.counts.n_cells)
        return GlmData(self.counts, self.weights, self.offset, Strata(cells, cells, np.ones(len(cells), int)))

    def totals(self, of_counts: Function) -> np.ndarray:
        """Each gene's unweighted sum of a function of its counts that is 0 at 0."""
        histogram, genes = self.counts.histogram, np.arange(self.counts.n_genes)
        return histogram.total(lambda count, weight, _: weight * of_counts(count), genes, np.ones(len(genes)))

    def reader(self, design: Design) -> Callable[[np.ndarray], GeneChunk]:
        """Gives the data of any genes."""
        columns = Columns(self, design)
        totals, weights = columns.reader(np.asarray), columns.reader()
        return lambda genes: GeneChunk(genes, totals(genes), weights(genes), columns.offset, columns.cells)

    def map[Result](
        self, design: Design, work: Callable[[GeneChunk], Result], genes: np.ndarray | None = None
    ) -> Result:
        """`work` on each batch, its records of rows joined."""
        read = self.reader(design)
        return self.counts.map_genes(lambda some: work(read(some)), genes, self.batch_size(design))

    def batch_size(self, design: Design) -> int:
        # A wide design's information matrices outgrow the data, and are slow once they leave the cache.
        entries = DENSE_ENTRIES if design.blocks is None else CACHE_ENTRIES
        return max(1, entries // max(len((self.pool or self).offset), 8 * design.matrix.shape[1] ** 2))

    def weight_sums(self, sets: np.ndarray) -> np.ndarray:
        """Each gene's sums of weights over sets of whole strata, given as (cells x sets) indicators."""
        if self.pool is None:
            return weight_sums(self.counts, self.weights, sets)
        return self.pooled_sums(self.weights, None, sets[self.pool.cells])

    def has_counts(self, sets: np.ndarray) -> np.ndarray:
        """Likewise, whether each gene has a count in each set."""
        if self.pool is None:
            return self.counts.detected(sets) > 0
        return self.pooled_sums(None, np.asarray, sets[self.pool.cells]) > 0.5

    def pooled_sums(
        self, weights: Weights | None, of_counts: Function | None, columns: np.ndarray
    ) -> np.ndarray:
        """The product of what `Pool.reader` gives with an array that has a row for each pseudo-cell."""
        assert self.pool is not None
        read = self.pool.reader(weights, of_counts)
        return self.counts.map_genes(
            lambda genes: read(genes) @ columns, at_once=DENSE_ENTRIES // len(columns)
        )
