"""Passes over the caller's own counts, in blocks of rows with fixed dtypes, so that each kernel compiles once."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse

from ..._matrix import kernels
from ..._matrix.chunks import Chunk
from ..._matrix.counts import Counts
from ..._matrix.histogram import CountHistogram
from ..._runtime.kernels import compile_kernel

#: A smaller matrix still gets up to `MIN_BLOCKS` for the threads to share, of at least `MIN_BLOCK_ENTRIES`.
BLOCK_ENTRIES, MIN_BLOCKS, MIN_BLOCK_ENTRIES = 2**21, 4, 2**17
#: Counts below this are tabulated densely.
TABLE_WIDTH = 16

#: CSR's indptr, indices and data.
type Rows = tuple[np.ndarray, np.ndarray, np.ndarray]


def map_row_blocks[Result](
    counts: Counts, function: Callable[[slice, Rows], Result], columns: np.ndarray, dtype: type
) -> Iterator[Result]:
    """Yield `function(cells, rows)` in order, from threads or Dask workers. Gene j gets column `columns[j]`."""

    def run_task(task_chunks: Iterator[Chunk]) -> Result:
        loaded = list(task_chunks)
        cells = slice(loaded[0].cells.start, loaded[-1].cells.stop)
        # The kernel also writes each skipped entry, to the index after the last selected one.
        capacity = 1 + sum(
            int((chunk.indptr[chunk.rows + 1] - chunk.indptr[chunk.rows]).sum()) for chunk in loaded
        )
        indptrs, size = [np.zeros(1, np.int64)], 0
        indices = np.empty(capacity, np.int32)
        data: np.ndarray = np.empty(capacity, dtype)
        for chunk in loaded:
            indptr = np.zeros(len(chunk.rows) + 1, np.int32)
            arguments = *chunk.arrays, indptr, indices[size:], data[size:]
            kernels.copy_entries(*arguments)
            indptrs.append(indptr[1:] + np.int64(size))
            size += int(indptr[-1])
        return function(cells, (np.concatenate(indptrs), indices[:size], data[:size]))

    n_entries = int(counts.n_cells * counts.chunked.entries_per_row)
    n_blocks = max(n_entries // BLOCK_ENTRIES, min(n_entries // MIN_BLOCK_ENTRIES, MIN_BLOCKS), 1)
    return counts.chunked.map_columns(columns).map_tasks(run_task, n_blocks)


def tabulate_counts(counts: Counts) -> CountHistogram:
    """The same as `counts.histogram`, without a transposed copy."""
    n_genes = counts.n_genes

    def tabulate_block(_: slice, rows: Rows) -> sparse.csr_array:
        table = np.zeros((n_genes, TABLE_WIDTH))
        n_large = _tabulate_small_counts(*rows[1:], table)
        coordinates = rows[1][:n_large], rows[2][:n_large].astype(np.int64)
        small = sparse.csr_array(table)
        small.resize(shape := (n_genes, int(coordinates[1].max(initial=TABLE_WIDTH)) + 1))
        total = small + sparse.csr_array((np.ones(n_large), coordinates), shape)
        return sparse.csr_array((total.data, total.indices, total.indptr), (n_genes, 2**62))

    tables = map_row_blocks(counts, tabulate_block, np.arange(n_genes), np.int32)
    table = sum(tables, next(tables))
    values, codes = np.unique(table.indices, return_inverse=True)
    frequencies = sparse.csr_array((table.data, codes, table.indptr), (n_genes, len(values)))
    return CountHistogram(frequencies, values.astype(float), np.ones(len(values)))


@compile_kernel
def _tabulate_small_counts(genes: np.ndarray, values: np.ndarray, table: np.ndarray) -> int:
    """Moves the other entries to the front of both arrays, and returns their number."""
    n_large = 0
    for entry in range(len(values)):
        if values[entry] < TABLE_WIDTH:
            table[np.uint32(genes[entry]), np.uint32(values[entry])] += 1
        else:
            genes[n_large], values[n_large] = genes[entry], values[entry]
            n_large += 1
    return n_large
