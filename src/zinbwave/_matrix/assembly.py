"""Large sparse matrices put together from pieces: in memory or, beyond the budget or for a cluster, on disk."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from .._runtime.cluster import JOBS_PER_TASK, active_client, map_jobs, n_workers
from .._runtime.scratch import ScratchArray, check_space, matrix_budget, scratch_folder
from .._runtime.settings import settings
from .._runtime.threads import in_parallel
from . import csr
from . import walk as walking
from .csr import DiskRows, index_dtype, is_shared, on_disk, ones, pointers, row_range, worth_sharing
from .walk import chunks, transposed_product

#: Transposing on disk takes a write for each row and piece, so its pieces grow with the budget.
BUDGET_PER_TRANSPOSED_ENTRY = 128

type Piece = sparse.csr_array


def rebuilt(change: Callable[[Piece], Piece], matrix: Piece, chosen: np.ndarray | None = None) -> Piece:
    """A matrix of some rows, each piece of them changed."""
    order = np.arange(matrix.shape[0]) if chosen is None else chosen
    sizes = np.diff(matrix.indptr)[order]
    parts = chunks(len(sizes), sizes)

    def make(part: slice) -> Piece:
        return change(matrix[order[part]])

    if worth_sharing(matrix, sizes.sum()):
        return stacked_by_workers(make, parts)
    return stacked(make, parts, int(sizes.sum()))


def stacked[Job](make: Callable[[Job], Piece], jobs: Iterable[Job], most: int) -> Piece:
    return stack_matrices(in_parallel(make, jobs), most)


def stack_matrices(pieces: Iterable[Piece], max_entries: int) -> Piece:
    """Stack canonical CSR matrices by rows, in the widest of their dtypes."""
    clustered, room = active_client() is not None, min(max_entries, int(matrix_budget() / 4))
    data, indices, sizes = _Growing(room, clustered), _Growing(room, clustered), []
    for piece in pieces:
        sizes.append(np.diff(piece.indptr))
        size, width = data.size + piece.nnz, np.promote_types(data.dtype, piece.dtype).itemsize + 4
        to_disk = size * width > matrix_budget() or (clustered and size >= csr.MIN_SHARED_ENTRIES)
        data.append(piece.data, to_disk)
        indices.append(piece.indices.astype(index_dtype(size), copy=False), to_disk)
    indptr, n_columns = pointers(np.concatenate(sizes)), piece.shape[1]
    if data.file is not None and indices.file is not None:
        return DiskRows.of((data.file, indices.file), indptr, n_columns)
    return sparse.csr_array((data.trimmed(), indices.trimmed(), indptr), (len(indptr) - 1, n_columns))


def stacked_by_workers[Job](
    make: Callable[[Job], Piece], jobs: Sequence[Job], per_task: int = JOBS_PER_TASK
) -> Piece:
    """The same, without any entry passing through this process.

    A piece's place is known only once all before it are made, so each waits in a file of its own.
    """
    with scratch_folder() as folder:

        def set_aside(numbered: tuple[int, Job]) -> tuple[np.ndarray, np.dtype, int]:
            piece = make(numbered[1])
            Path(folder, str(numbered[0])).write_bytes(pickle.dumps(piece))
            return np.diff(piece.indptr), piece.dtype, piece.shape[1]

        sizes, dtypes, widths = zip(
            *map_jobs(set_aside, list(enumerate(jobs)), True, per_task=per_task), strict=True
        )
        indptr, edges = pointers(np.concatenate(sizes)), pointers(np.array([each.sum() for each in sizes]))
        files = _reserved(int(indptr[-1]), (np.result_type(*set(dtypes)), indptr.dtype), shared=True)

        def put(index: int) -> None:
            piece = pickle.loads(Path(folder, str(index)).read_bytes())
            for file, values in zip(files, (piece.data, piece.indices), strict=True):
                file.write(values, edges[index : index + 1], np.array([piece.nnz]))

        list(map_jobs(put, range(len(jobs)), True))
    return DiskRows.of(files, indptr, widths[0])


def transpose(matrix: Piece) -> Piece:
    """In memory or on disk, as the matrix is. Each core or worker deals out the entries of one range of rows."""
    (n_rows, n_columns), shared, sizes = matrix.shape, is_shared(matrix), np.diff(matrix.indptr)
    workers, entries = n_workers(shared), walking.SPARSE_ENTRIES
    if on_disk(matrix):
        entries = max(entries, settings.max_memory // (BUDGET_PER_TRANSPOSED_ENTRY * workers))
    elif workers == 1 or matrix.nnz <= entries:
        return matrix.T.tocsr()
    ranges = chunks(n_rows, sizes, -(-matrix.nnz // workers))

    def tally(part: slice) -> np.ndarray:
        chosen = np.arange(part.start, part.stop)
        return transposed_product(matrix, np.ones(len(chosen), np.int32), chosen, ones)

    tallies = np.array(list(map_jobs(tally, ranges, shared)))
    indptr, dtypes = pointers(tallies.sum(0)), (matrix.dtype, matrix.indices.dtype)
    targets: Any = (
        _reserved(matrix.nnz, dtypes, shared)
        if on_disk(matrix)
        else [np.empty(matrix.nnz, each) for each in dtypes]
    )

    def deal(index: int) -> None:
        first, starts = ranges[index].start, indptr[:-1] + tallies[:index].sum(0)
        for part in chunks(ranges[index].stop - first, sizes[ranges[index]], entries):
            piece = row_range(matrix, slice(first + part.start, first + part.stop)).T.tocsr()
            piece.indices += first + part.start
            _scatter(piece, starts, targets)
            starts += np.diff(piece.indptr)

    list(map_jobs(deal, range(len(ranges)), shared))
    if on_disk(matrix):
        return DiskRows.of(targets, indptr, n_rows)
    return sparse.csr_array((*targets, indptr), (n_columns, n_rows))


def _scatter(piece: Piece, starts: np.ndarray, targets: Any) -> None:
    """Write each row's values and indices from its start in a pair of arrays or files."""
    (data, indices), sizes = targets, np.diff(piece.indptr)
    if isinstance(data, ScratchArray):
        data.write(piece.data, starts, sizes)
        indices.write(piece.indices, starts, sizes)
    else:
        places = np.repeat(starts - piece.indptr[:-1], sizes) + np.arange(piece.nnz)
        data[places], indices[places] = piece.data, piece.indices


def _reserved(
    size: int, dtypes: tuple[np.dtype, np.dtype], shared: bool
) -> tuple[ScratchArray, ScratchArray]:
    check_space(size * sum(dtype.itemsize for dtype in dtypes))
    data, indices = (ScratchArray(dtype, shared).with_room(size) for dtype in dtypes)
    return data, indices


class _Growing:
    """An array of unknown length and dtype, in memory until it is sent to disk. Unused room is never touched."""

    def __init__(self, room: int, shared: bool) -> None:
        self.size, self._shared, self._held = 0, shared, np.empty(room, bool)
        self.file: ScratchArray | None = None

    @property
    def dtype(self) -> np.dtype:
        return (self._held if self.file is None else self.file).dtype

    def append(self, values: np.ndarray, to_disk: bool) -> None:
        dtype = np.promote_types(self.dtype, values.dtype)
        if dtype != self.dtype or (to_disk and self.file is None):
            self._move(dtype, to_disk)
        self._write(values, self.size)
        self.size += len(values)

    def trimmed(self) -> np.ndarray:
        self._held.resize(self.size, refcheck=False)
        return self._held

    def _move(self, dtype: np.dtype, to_disk: bool) -> None:
        held, file = self._held, self.file
        self._held = np.empty(0 if to_disk else len(held), dtype)
        self.file = ScratchArray(dtype, self._shared) if to_disk else None
        for part in chunks(self.size):
            run = np.array([part.start]), np.array([part.stop - part.start])
            self._write(held[part] if file is None else file.read(*run), part.start)

    def _write(self, values: np.ndarray, start: int) -> None:
        if self.file is None:
            self._held[start : start + len(values)] = values
        else:
            check_space(len(values) * self.dtype.itemsize)
            self.file.write(values, np.array([start]), np.array([len(values)]))
