"""Read a matrix as an AnnData holds it (dense, sparse, backed or Dask) a piece at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from .._runtime.scratch import ScratchArray, check_space
from .._runtime.threads import in_task
from .csr import index_dtype, row_range
from .walk import chunks

#: The fraction of non-zeros that is assumed of a sparse matrix whose row sizes are not at hand.
ASSUMED_DENSITY = 0.25


def in_memory(part: Any) -> Any:
    """Load a chunk of a backed, Dask or CuPy array."""
    if hasattr(part, "compute"):
        part = part.compute(scheduler="synchronous") if in_task() else part.compute()
    if type(part).__module__.startswith("cupy"):
        part = part.get()
    return part if sparse.issparse(part) else np.asarray(part)


def by_columns(stored: Any) -> Any:
    """The same matrix, in a form that is quick at `[:, columns]`."""
    if sparse.issparse(stored):
        return sparse.csc_array(stored)
    return stored if isinstance(stored, np.ndarray) else ColumnsOnDisk(stored)


def is_by_column(stored: Any) -> bool:
    """Whether any row takes a pass over all of it."""
    if hasattr(stored, "numblocks"):
        return bool(stored.numblocks[0] < stored.numblocks[1])
    return getattr(stored, "format", None) == "csc"


def raw_pieces(stored: Any, by_column: bool) -> Iterator[Any]:
    """Consecutive rows, in memory but otherwise as they are; with `by_column`, rows of the transpose."""
    if hasattr(stored, "numblocks"):
        for line in chunk_lines(stored, by_column):
            yield from raw_pieces(joined_line(line, by_column), False)
    elif sparse.issparse(stored):
        matrix = sparse.csr_array(stored.T if by_column else stored)
        yield from (row_range(matrix, part) for part in chunks(matrix.shape[0], np.diff(matrix.indptr)))
    else:
        length, width = stored.shape[::-1] if by_column else stored.shape
        entries = width * (ASSUMED_DENSITY if hasattr(stored, "format") else 1)
        for part in chunks(length, entries):
            yield in_memory(stored[:, part]).T if by_column else in_memory(stored[part])


def chunk_lines(stored: Any, by_column: bool) -> list[list[Any]]:
    """A Dask array's chunks, by rows or columns of them."""
    lines = stored.to_delayed().T if by_column else stored.to_delayed()
    return [list(line) for line, length in zip(lines, stored.chunks[by_column], strict=True) if length]


def joined_line(line: list[Any], by_column: bool) -> Any:
    parts = [in_memory(chunk).T if by_column else in_memory(chunk) for chunk in line]
    join = sparse.hstack if any(map(sparse.issparse, parts)) else np.hstack
    return parts[0] if len(parts) == 1 else join(parts)


def canonical(part: Any) -> sparse.csr_array:
    """A CSR copy of a piece, without duplicates or explicit zeros."""
    dtype = np.promote_types(part.dtype, np.float32)  # duplicates must not overflow as they are added
    if not sparse.issparse(part):
        return sparse.csr_array(part.astype(dtype, copy=False))
    part = part.tocsr()
    index = index_dtype(max(part.nnz, *part.shape))
    piece = sparse.csr_array(
        (part.data.astype(dtype), part.indices.astype(index), part.indptr.astype(index)), part.shape
    )
    piece.sum_duplicates()
    piece.eliminate_zeros()
    return piece


def sparse_pieces(stored: Any, by_column: bool) -> Iterator[sparse.csr_array]:
    return map(canonical, raw_pieces(stored, by_column))


class ColumnsOnDisk:
    """A copy of a lazy array, for `[:, columns]`. The array itself would be computed anew for each such call."""

    def __init__(self, stored: Any) -> None:
        (n_rows, n_columns), by_column = stored.shape, is_by_column(stored)
        self._n_rows, self._file = n_rows, ScratchArray(np.promote_types(stored.dtype, np.float32))
        check_space(n_rows * n_columns * self._file.dtype.itemsize)
        done = 0
        for piece in raw_pieces(stored, by_column):
            for part in chunks(*piece.shape):
                values = piece[part].toarray() if sparse.issparse(piece) else piece[part]
                if by_column:
                    self._file.write(values, np.array([done * n_rows]), np.array([values.size]))
                else:
                    starts = np.arange(n_columns) * n_rows + done
                    self._file.write(values.T, starts, np.full(n_columns, len(values)))
                done += len(values)

    def __getitem__(self, key: tuple[slice, np.ndarray]) -> np.ndarray:
        rows, columns = key
        values = self._file.read(columns.astype(np.int64) * self._n_rows, np.full(len(columns), self._n_rows))
        return values.reshape(len(columns), self._n_rows).T[rows]
