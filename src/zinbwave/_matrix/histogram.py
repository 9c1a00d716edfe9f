"""The distinct positive counts of each gene, on which gamma functions are evaluated."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from .csr import index_dtype
from .walk import walk

#: Of a count, its weight and theta.
type CountTerm = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class CountHistogram:
    """How often each gene has each distinct pair of a positive count and its weight."""

    frequencies: sparse.csr_array
    counts: np.ndarray
    weights: np.ndarray
    _tables: dict[CountTerm, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, by_gene: sparse.csr_array, weights: np.ndarray | None = None) -> CountHistogram:
        """Tabulate a genes x cells matrix; `weights` go with its stored entries."""
        if weights is not None and not (weights == 1).all():
            pairs, codes = np.unique(by_gene.data + 1j * weights.astype(np.float64), return_inverse=True)
            table = _tabulated(by_gene, codes)
            return cls(_with_columns(table, table.indices, len(pairs)), pairs.real, pairs.imag)
        table = sparse.vstack(list(walk(lambda _, piece: _tabulated(piece, piece.data), by_gene)), "csr")
        counts, codes = np.unique(table.indices, return_inverse=True)
        return cls(_with_columns(table, codes, len(counts)), counts.astype(np.float64), np.ones(len(counts)))

    def total(self, term: CountTerm, genes: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Sum `term(count, weight, theta)` over each gene's positive counts; a term may have columns."""
        if len(genes) and (theta == theta[0]).all():
            return (self.frequencies @ term(self.counts, self.weights, theta[:1]))[genes]
        table = self.frequencies[genes]
        values = term(
            self.counts[table.indices], self.weights[table.indices], np.repeat(theta, np.diff(table.indptr))
        )
        return (
            sparse.csr_array((table.data, np.arange(table.nnz), table.indptr), (len(genes), table.nnz))
            @ values
        )

    def table(self, term: CountTerm, thetas: np.ndarray) -> np.ndarray:
        """(genes x thetas x columns) totals, kept for the next call with this term."""
        if term not in self._tables:
            by_count = np.hstack([term(self.counts, self.weights, theta) for theta in thetas])
            self._tables[term] = (self.frequencies @ by_count).reshape(
                self.frequencies.shape[0], len(thetas), -1
            )
        return self._tables[term]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Tables are quicker made than sent."""
        return CountHistogram, (self.frequencies, self.counts, self.weights)


def _tabulated(by_gene: sparse.csr_array, codes: np.ndarray) -> sparse.csr_array:
    """How often each gene has each code, in a column for every count that there can be."""
    n_codes = int(codes.max(initial=0)) + 1
    table = sparse.csr_array(
        (np.ones(by_gene.nnz, np.int32), codes.astype(index_dtype(n_codes)), by_gene.indptr.copy()),
        (by_gene.shape[0], n_codes),
    )
    if by_gene.shape[0] * n_codes < 2 * by_gene.nnz:  # adding up is then faster than sorting
        table = sparse.csr_array(table.toarray())
    table.sum_duplicates()
    return _with_columns(table, table.indices.copy(), 2**62)


def _with_columns(table: sparse.csr_array, columns: np.ndarray, n_columns: int) -> sparse.csr_array:
    return sparse.csr_array((table.data.astype(float), columns, table.indptr), (table.shape[0], n_columns))
