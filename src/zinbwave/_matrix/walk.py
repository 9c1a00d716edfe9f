"""The one way through a large matrix: `chunks` cuts its rows, and `walk` works on them in parallel.

SciPy converts all of a matrix's values for a product, and copies them all to select a column.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import jax
import numpy as np
from scipy import sparse

from .._runtime.cluster import map_jobs
from .csr import row_range, rows_of, with_values, worth_sharing

#: The entries of a chunk of a dense array and of a sparse one, and of several that must stay in the cache.
DENSE_ENTRIES, SPARSE_ENTRIES, CACHE_ENTRIES = 2**22, 2**20, 2**19


def chunks(n_rows: int, row_size: float | np.ndarray = 1, limit: float | None = None) -> list[slice]:
    """Runs of rows, of one size or each of its own, that add up to about `limit`."""
    if isinstance(row_size, np.ndarray):
        before = (np.cumsum(row_size) - row_size) // max(SPARSE_ENTRIES if limit is None else limit, 1)
        starts = [0, *(np.flatnonzero(np.diff(before)) + 1).tolist()]
    else:
        starts = list(range(0, n_rows, max(1, int((DENSE_ENTRIES if limit is None else limit) // row_size))))
    return [slice(*ends) for ends in pairwise([*starts, n_rows])]


def walk[Result](
    work: Callable[[slice, sparse.csr_array], Result],
    matrix: sparse.csr_array,
    rows: np.ndarray | None = None,
    *,
    row_size: float | None = None,
    limit: float | None = None,
) -> Iterator[Result]:
    """`work` on each chunk of the rows, with its place among them; in order, on all cores or workers.

    Give `row_size` for work that makes the rows dense. A chunk may be a view, and must not be changed.
    """
    sizes = np.diff(matrix.indptr)[slice(None) if rows is None else rows]
    return map_jobs(
        lambda part: work(part, row_range(matrix, part) if rows is None else rows_of(matrix, rows[part])),
        chunks(len(sizes), sizes if row_size is None else row_size, limit),
        worth_sharing(matrix, sizes.sum()),
    )


def join_rows[Record](records: Iterable[Record]) -> Record:
    """Of arrays, or tuples of them, that have a row for each gene or cell."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *records)


def take_rows[Record](record: Record, rows: np.ndarray | slice) -> Record:
    return jax.tree.map(lambda array: array[rows], record)


def product(
    matrix: sparse.csr_array,
    right: np.ndarray | sparse.csr_array,
    rows: np.ndarray | None = None,
    of_values: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> np.ndarray:
    """`matrix[rows] @ right` as a dense array, with a function applied to the stored values."""
    parts = walk(lambda _, piece: with_values(piece, of_values(piece.data)) @ right, matrix, rows)
    return np.concatenate([part.toarray() if sparse.issparse(part) else part for part in parts])


def transposed_product(
    matrix: sparse.csr_array,
    dense: np.ndarray,
    rows: np.ndarray | None = None,
    of_values: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> np.ndarray:
    """`matrix[rows].T @ dense`, with a function applied to the stored values."""
    parts = walk(lambda part, piece: with_values(piece, of_values(piece.data)).T @ dense[part], matrix, rows)
    return sum(parts, next(parts))
