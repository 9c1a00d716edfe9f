"""Sums along the rows of a sparse count matrix, with its columns pooled into pseudo-cells.

At positive counts, the terms that are summed are at most quadratic in the count. So a row is summed up
by a few numbers at each pseudo-cell: its share of zeros, and the moments of its positive counts.
These take one pass over the non-zeros; after that, no sum costs more for having more columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from .._matrix.blocks import Blocks, Terms
from .._matrix.csr import worth_sharing
from .._matrix.sources import DenseSource
from .._matrix.walk import SPARSE_ENTRIES, chunks, take_rows
from .._runtime.cluster import map_jobs, n_workers
from .._runtime.settings import settings
from .._runtime.threads import affordable_threads, in_task
from .pseudo_cells import PseudoCells

#: The number of zeros, and the powers 0, 1 and 2 of count - 1 over the positive counts.
N_MOMENTS = 4
#: The share of the budget in which pooled rows are kept. The rest are pooled again when needed.
KEPT_SHARE = 1 / 16
#: Pseudo-cells are padded to a multiple of this, so that similar numbers of them share a kernel.
WIDTH_UNIT = 512
#: A sum counts as so many entries of a piece, which keeps a piece's sums within the cache.
CACHE_WEIGHT = 16
#: A piece reads the shares of all columns, so it should use each several times.
ENTRIES_PER_COLUMN = 8


class PooledCounts:
    """The rows of `matrix` at the pseudo-cells of its columns."""

    def __init__(self, matrix: sparse.csr_array, pseudo: PseudoCells) -> None:
        self._matrix, self.pseudo = matrix, pseudo
        n_rows, width = matrix.shape[0], -(-len(pseudo.points) // WIDTH_UNIT) * WIDTH_UNIT
        budget = KEPT_SHARE * settings.max_memory / (affordable_threads() if in_task() else 1)
        capacity = int(np.clip(budget / (4 * N_MOMENTS * width), 1, n_rows))
        self._tables = np.zeros((capacity, N_MOMENTS, width), np.float32)
        self._slots, self._n_kept = np.full(n_rows, -1), 0

    def summing(
        self, terms: Terms, column_arguments: Any, bases: Sequence[np.ndarray]
    ) -> Callable[[np.ndarray, Any], list[np.ndarray]]:
        """As `Blocks(...).sums`, given the arguments and bases of the pseudo-cells."""
        capacity, n_moments, width = self._tables.shape
        padded = take_rows((column_arguments, bases), np.arange(width) % len(self.pseudo.points))
        sources = [DenseSource(self._tables[:, moment], lasting=False) for moment in range(n_moments)]
        blocks = Blocks(_PooledTerms(terms), sources, *padded)

        def sums(rows: np.ndarray, row_arguments: Any) -> list[np.ndarray]:
            parts = [
                blocks.sums(self._kept(rows[batch]), take_rows(row_arguments, batch))
                for batch in chunks(len(rows), limit=capacity)
            ]
            return [np.concatenate(each) for each in zip(*parts, strict=True)]

        return sums

    def _kept(self, rows: np.ndarray) -> np.ndarray:
        """Where the rows are in the tables, once they are there."""
        missing = np.unique(rows[self._slots[rows] < 0])
        if self._n_kept + len(missing) > len(self._tables):
            self._slots[:], self._n_kept, missing = -1, 0, np.unique(rows)
        if len(missing):
            matrix, pseudo, first = self._matrix, self.pseudo, self._n_kept
            sizes = np.diff(matrix.indptr)[missing] + CACHE_WEIGHT * len(pseudo.points)
            shared, tables = worth_sharing(matrix, sizes.sum()), self._tables[first:, :, : len(pseudo.points)]
            largest = max(SPARSE_ENTRIES, ENTRIES_PER_COLUMN * matrix.shape[1])
            parts = chunks(len(sizes), sizes, min(largest, sizes.sum() / n_workers(shared)))
            found = map_jobs(lambda part: _moments(matrix[missing[part]], pseudo), parts, shared)
            for part, moments in zip(parts, found, strict=True):
                tables[part] = moments
            self._slots[missing], self._n_kept = first + np.arange(len(missing)), first + len(missing)
        return self._slots[rows]


def _moments(rows: sparse.csr_array, pseudo: PseudoCells) -> np.ndarray:
    """(rows x moments x pseudo-cells)."""
    piece = rows.tocsc()
    (positive,) = pseudo.sums(piece, np.ones(piece.nnz))
    piece.data = piece.data - piece.dtype.type(1)
    piece.eliminate_zeros()  # most counts are 1, and add nothing to the higher moments
    excess = piece.data.astype(np.float64)
    return np.stack(
        [pseudo.sizes - positive, positive, *pseudo.sums(piece, excess, excess**2)], 1, dtype=np.float32
    )


@dataclass(frozen=True)
class _PooledTerms:
    """The terms at a count of 0, and their Taylor series around a count of 1, each times its moment."""

    terms: Terms

    def __call__(self, tiles: Any, of_rows: Any, of_columns: Any) -> list[jax.Array]:
        def at(count: jax.Array) -> Sequence[jax.Array]:
            return self.terms([count], of_rows, of_columns)

        zeros, *moments = tiles
        one, totals = jnp.ones_like(zeros), [zeros * term for term in at(jnp.zeros_like(zeros))]
        coefficients: Callable[[jax.Array], Sequence[jax.Array]] = at
        for order, moment in enumerate(moments):
            totals = [total + moment * term for total, term in zip(totals, coefficients(one), strict=True)]
            coefficients = partial(_slopes, coefficients, one / (order + 1))
        return totals


def _slopes(function: Callable[[jax.Array], Any], tangent: jax.Array, at: jax.Array) -> Sequence[jax.Array]:
    return jax.jvp(function, (at,), (tangent,))[1]
