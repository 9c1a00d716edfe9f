"""Products of log-normalised counts and loadings, kept apart for each fold of genes."""

from functools import partial

import numpy as np
from numpy import float32, uint32, uint64
from numpy import ndarray as Array

from .._runtime.kernels import compile_kernel
from .chunks import Chunk
from .counts import Counts

#: So many cells are made dense at a time, which fit in the cache.
BLOCK_CELLS = 64
#: The logarithms of counts below this are computed once for each cell.
LOG_TABLE_SIZE = 16


def project_log_counts(counts: Counts, scales: Array, genes: Array, loadings: Array) -> Array:
    """The (folds x cells x components) sums of `log1p(scale * count) * loading` over the genes of each fold.

    `genes` is a (folds x genes) array of indices, in which -1 pads; `loadings` is (folds x genes x components).
    """
    dense_columns = np.full(counts.n_genes + 1, genes.size, np.int32)
    dense_columns[genes.ravel()] = np.arange(genes.size)
    dense_columns[-1] = genes.size  # skipped entries all go to one extra column
    project = partial(_project_chunk, scales.astype(float32), dense_columns, loadings.astype(float32))
    scores = np.empty((len(loadings), counts.n_cells, loadings.shape[2]), float32)
    for cells, chunk_scores in counts.map_chunks(project):
        scores[:, cells] = chunk_scores
    return scores


def _project_chunk(scales: Array, dense_columns: Array, loadings: Array, chunk: Chunk) -> tuple[slice, Array]:
    n_folds, fold_size, n_components = loadings.shape
    scores = np.empty((n_folds, len(chunk.rows), n_components), float32)
    columns, scales = dense_columns[chunk.columns], scales[chunk.cells]
    log_table = np.empty(LOG_TABLE_SIZE, float32)
    for start in range(0, len(chunk.rows), BLOCK_CELLS):
        rows = chunk.rows[block := slice(start, start + BLOCK_CELLS)]
        values = np.zeros((len(rows), n_folds * fold_size + 1), float32)
        scatter_log_counts(*chunk.arrays[:3], rows, columns, scales[block], log_table, values)
        by_fold = values[:, :-1].reshape(len(rows), n_folds, fold_size)
        np.matmul(by_fold.swapaxes(0, 1), loadings, out=scores[:, block])
    return chunk.cells, scores


@compile_kernel
def scatter_log_counts(
    indptr: Array,
    indices: Array,
    data: Array,
    rows: Array,
    columns: Array,
    scales: Array,
    log_table: Array,
    values: Array,
) -> None:
    """Write `log1p(scale * count)` into the dense `values`. No element of `columns` is negative. `log_table` is scratch."""
    for cell in range(len(rows)):
        cell_values, scale = values[cell], scales[cell]
        for count in range(LOG_TABLE_SIZE):
            log_table[count] = np.log(float32(1) + float32(count) * scale)
        for entry in range(uint64(indptr[rows[cell]]), uint64(indptr[rows[cell] + 1])):
            value, column = float32(data[entry]), uint32(columns[uint32(indices[entry])])
            if value < LOG_TABLE_SIZE:
                cell_values[column] = log_table[uint32(value)]
            else:
                cell_values[column] = np.log(float32(1) + value * scale)
