"""CSR chunks of a matrix where the caller holds it: in memory, in a file, on a GPU or in a Dask array."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._runtime.cluster import active_client, compute_on_workers
from .._runtime.threads import in_parallel
from .containers import ASSUMED_DENSITY, canonical, chunk_lines, in_memory, joined_line
from .csr import on_disk
from .walk import chunks

#: The fewest stored entries that are worth a chunk in memory, and those in a chunk that has to be loaded.
MEMORY_CHUNK_ENTRIES, LOADED_CHUNK_ENTRIES = 2**18, 2**21


class Chunk(NamedTuple):
    """Some cells of a CSR matrix. The arrays may be the caller's own, and must not be changed."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    rows: np.ndarray  # the rows of `indptr` to read
    columns: np.ndarray  # the gene index of each stored column, or -1 to skip the column
    cells: slice  # the cell indices of `rows`

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The first arguments of every kernel."""
        return self[:5]


class _ChunkSpec(NamedTuple):
    """A chunk before it is loaded. `rows` index the loaded matrix."""

    key: Any  # a slice of the stored rows, or a list of delayed Dask chunks
    rows: np.ndarray
    cells: slice


@dataclass(frozen=True)
class ChunkedMatrix:
    """A view of some rows and columns of a matrix that can be sliced by rows. It copies no entries."""

    stored: Any
    row_sizes: np.ndarray  # the stored entries of each row, or an estimate
    rows: np.ndarray  # ascending; a row may be repeated
    columns: np.ndarray  # see `Chunk`
    is_canonical: bool = True  # whether sparse chunks are sorted, without duplicates or explicit zeros

    @classmethod
    def from_matrix(cls, stored: Any) -> ChunkedMatrix:
        n_rows, n_columns = stored.shape
        if sparse.issparse(stored):
            row_sizes = np.diff(stored.indptr)
        elif hasattr(stored, "group"):
            row_sizes = np.diff(stored.group["indptr"][:])
        else:
            row_sizes = np.full(n_rows, n_columns * (ASSUMED_DENSITY if hasattr(stored, "format") else 1))
        return cls(stored, row_sizes, np.arange(n_rows), np.arange(n_columns, dtype=np.int32))

    @cached_property
    def n_entries(self) -> float:
        """In the selected rows."""
        return float(self.row_sizes[self.rows].sum())

    @property
    def entries_per_row(self) -> float:
        return self.n_entries / max(len(self.rows), 1)

    def take_rows(self, indices: np.ndarray) -> ChunkedMatrix:
        return replace(self, rows=self.rows[indices])

    def map_columns(self, new_indices: np.ndarray) -> ChunkedMatrix:
        """`new_indices` holds the new index of each current column, or -1."""
        return replace(self, columns=np.append(new_indices, -1).astype(np.int32)[self.columns])

    def map_tasks[Result](
        self, function: Callable[[Iterator[Chunk]], Result], max_tasks: int | None = None
    ) -> Iterator[Result]:
        """Call `function` on runs of consecutive chunks, on threads or Dask workers, and yield the results in order.

        The runs depend on the matrix and `max_tasks` alone, so no result depends on the number of cores.
        """
        specs = self._list_chunks(max_tasks)
        if hasattr(self.stored, "numblocks") and active_client() is not None:
            run = partial(_run_task, function, self.columns, self.is_canonical, None)
            return compute_on_workers(run, [[spec] for spec in specs])
        run = partial(_run_task, function, self.columns, self.is_canonical, self.stored)
        n_tasks = max(min(max_tasks or len(specs), len(specs)), 1)
        edges = np.linspace(0, len(specs), n_tasks + 1).astype(int)
        return in_parallel(run, [specs[start:stop] for start, stop in pairwise(edges)])

    def _list_chunks(self, max_tasks: int | None) -> list[_ChunkSpec]:
        """The chunks that hold any selected row."""
        stored, rows = self.stored, self.rows
        if is_resident(stored):
            n_chunks = self.n_entries // MEMORY_CHUNK_ENTRIES
            # Two to a power divides evenly among most numbers of cores.
            n_chunks = 2 ** int(np.log2(np.clip(n_chunks if max_tasks else n_chunks / 2, 1, max_tasks)))
            parts = chunks(len(rows), self.row_sizes[rows], self.n_entries // n_chunks + 1)
            return [_ChunkSpec(None, rows[cells], cells) for cells in parts]
        if hasattr(stored, "numblocks"):
            edges, lines = np.unique(np.cumsum([0, *stored.chunks[0]])), chunk_lines(stored, False)
        else:
            parts, lines = chunks(stored.shape[0], self.row_sizes, LOADED_CHUNK_ENTRIES), None
            edges = np.array([*(part.start for part in parts), stored.shape[0]])
        specs = []
        for index, cells in enumerate(starmap(slice, pairwise(np.searchsorted(rows, edges).tolist()))):
            if cells.start < cells.stop:
                first_row = edges[index] if lines else rows[cells.start]
                key = lines[index] if lines else slice(int(first_row), int(rows[cells.stop - 1]) + 1)
                specs.append(_ChunkSpec(key, rows[cells] - first_row, cells))
        return specs


def is_resident(stored: Any) -> bool:
    """Whether kernels can read the matrix in place."""
    return sparse.issparse(stored) and stored.format == "csr" and not on_disk(stored)


def _run_task[Result](
    function: Callable[[Iterator[Chunk]], Result],
    columns: np.ndarray,
    is_canonical: bool,
    stored: Any,
    specs: Sequence[tuple[Any, np.ndarray, slice]],
) -> Result:
    def load_chunk(key: Any, rows: np.ndarray, cells: slice) -> Chunk:
        matrix = stored
        if key is not None:
            matrix = joined_line(key, False) if isinstance(key, list) else in_memory(stored[key])
            if not (is_canonical and is_resident(matrix)):
                matrix = canonical(matrix)
        return Chunk(matrix.indptr, matrix.indices, matrix.data, rows, columns, cells)

    return function(load_chunk(*spec) for spec in specs)
