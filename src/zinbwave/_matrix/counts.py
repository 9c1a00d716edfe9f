"""A count matrix, with the summaries that every model needs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._runtime.cluster import map_jobs, n_workers
from . import kernels
from .assembly import stack_matrices, transpose
from .chunks import Chunk, ChunkedMatrix
from .csr import worth_sharing
from .histogram import CountHistogram
from .sources import SparseSource
from .walk import chunks, join_rows, product, take_rows

#: Work on fewer entries is not worth splitting.
MIN_SPLIT_ENTRIES = 2**20
#: What a job on some genes holds for each cell: its designs, and its shares in a grid.
BYTES_PER_CELL = 800
#: The tasks of one pass. Each fills a table of its own.
MAX_TASKS = 32


class Margins(NamedTuple):
    """The result of the first pass over a matrix."""

    cell_totals: np.ndarray
    gene_totals: np.ndarray
    n_detected: np.ndarray
    n_irregular: int  # entries that are out of order, or are not positive counts


class Counts:
    """Whole, non-negative counts of cells x genes.

    `map_chunks`, `sum_chunks`, the margins and the subsets read the caller's own matrix in place. `matrix` and
    `transposed` are canonical CSR copies, made on first use. They may be on disk: select their rows or `walk` them,
    as any other operation on the whole ignores the memory budget.
    """

    def __init__(self, matrix: sparse.csr_array | ChunkedMatrix, n_genes: int = 0) -> None:
        """A `ChunkedMatrix` needs `n_genes`, as its last genes may have no stored column."""
        if isinstance(matrix, ChunkedMatrix):
            self.chunked, self.n_cells, self.n_genes = matrix, len(matrix.rows), n_genes
        else:
            self.matrix, (self.n_cells, self.n_genes) = matrix, matrix.shape

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the copy, and never the caller's matrix."""
        return {"matrix": self.matrix} | {
            name: value for name, value in vars(self).items() if name != "chunked"
        }

    @cached_property
    def chunked(self) -> ChunkedMatrix:
        return ChunkedMatrix.from_matrix(self.matrix)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        matrices = self.map_chunks(partial(copy_chunk, self.n_genes))
        matrix = stack_matrices(matrices, self.n_cells * self.n_genes)
        del self.chunked  # later passes read the copy, which is compact and at hand
        return matrix

    def subset(self, cells: np.ndarray | None = None, genes: np.ndarray | None = None) -> Counts:
        """Keep the cells and genes of two boolean masks."""
        counts = self if cells is None or cells.all() else self.take_cells(np.flatnonzero(cells))
        return counts if genes is None or genes.all() else counts.take_genes(np.flatnonzero(genes))

    def take_cells(self, indices: np.ndarray) -> Counts:
        """`indices` ascend, and may repeat a cell."""
        return Counts(self.chunked.take_rows(indices), self.n_genes)

    def take_genes(self, indices: np.ndarray) -> Counts:
        """`indices` ascend strictly."""
        new_indices = np.full(self.n_genes, -1)
        new_indices[indices] = np.arange(len(indices))
        counts = Counts(self.chunked.map_columns(new_indices), len(indices))
        margins = vars(self).get("margins")
        if margins is not None and not margins.n_detected[new_indices < 0].any():
            counts.margins = margins._replace(
                gene_totals=margins.gene_totals[indices], n_detected=margins.n_detected[indices]
            )
        return counts

    def mask_genes(self, mask: np.ndarray) -> Counts:
        """The same shape, with no counts in the genes outside `mask`."""
        if mask.all():
            return self
        return Counts(self.chunked.map_columns(np.where(mask, np.arange(self.n_genes), -1)), self.n_genes)

    def map_chunks[Result](self, function: Callable[[Chunk], Result]) -> Iterator[Result]:
        """Yield `function(chunk)` in the order of the cells, from threads or Dask workers."""
        for results in self.chunked.map_tasks(lambda task_chunks: list(map(function, task_chunks))):
            yield from results

    def sum_chunks(
        self,
        kernel: Callable[..., None],
        shape: tuple[int, ...],
        cell_arrays: Sequence[np.ndarray],
        tables: Sequence[np.ndarray] = (),
        dtype: type = np.float64,
        visit_keys: np.ndarray | None = None,
    ) -> np.ndarray:
        """Run one of `kernels` over all chunks, and return the table of `shape` that it adds to.

        A chunk's cells are visited in the order of `visit_keys`, by default the first of `cell_arrays`, so that the rows
        of the tables stay in the cache.
        """
        # A task should read more entries than its table holds.
        max_tasks = int(np.clip(self.chunked.n_entries / np.prod(shape).clip(1) / 2, 2, MAX_TASKS))
        task = partial(
            _sum_task,
            kernel.__name__,
            shape,
            dtype,
            cell_arrays,
            tables,
            cell_arrays[0] if visit_keys is None else visit_keys,
        )
        task_sums = self.chunked.map_tasks(task, max_tasks)
        total = np.require(next(task_sums), requirements="W")
        for sums in task_sums:
            total += sums
        return total

    def sum_by_code(self, codes: np.ndarray, n_codes: int) -> tuple[np.ndarray, np.ndarray]:
        """The (codes x genes) numbers of non-zeros, and totals, over the cells of each code."""
        cell_arrays = [codes.astype(np.intp), np.ones(self.n_cells)]
        sums = self.sum_chunks(kernels.add_moments, (n_codes, self.n_genes, 2), cell_arrays)
        return sums[..., 0], sums[..., 1]

    def multiply(self, gene_values: np.ndarray) -> np.ndarray:
        """The product of the matrix and a vector."""
        vector = np.append(gene_values.astype(np.float64), 0)[self.chunked.columns]
        return np.concatenate(list(self.chunked.map_tasks(partial(_multiply_task, vector), MAX_TASKS)))

    @cached_property
    def margins(self) -> Margins:
        results = self.chunked.map_tasks(partial(_margins_task, self.n_genes), MAX_TASKS)
        cell_totals, task_sums, n_irregular = zip(*results, strict=True)
        n_detected, gene_totals = np.sum(task_sums, 0).T.copy()
        return Margins(
            np.concatenate(cell_totals), gene_totals, n_detected.astype(np.int64), sum(n_irregular)
        )

    @cached_property
    def transposed(self) -> sparse.csr_array:
        return transpose(self.matrix)

    @cached_property
    def by_cell(self) -> SparseSource:
        return SparseSource(self.matrix)

    @cached_property
    def by_gene(self) -> SparseSource:
        return SparseSource(self.transposed)

    @property
    def cell_totals(self) -> np.ndarray:
        return self.margins.cell_totals

    @property
    def gene_totals(self) -> np.ndarray:
        return self.margins.gene_totals

    @property
    def n_detected(self) -> np.ndarray:
        """The number of cells in which each gene has a count."""
        return self.margins.n_detected

    @cached_property
    def histogram(self) -> CountHistogram:
        return CountHistogram.of(self.transposed)

    def map_jobs[Job, Result](
        self, work: Callable[[Job], Result], jobs: Sequence[Job], n_genes: int
    ) -> Iterator[Result]:
        """Run jobs that read so many genes in all, on the cores or on a cluster."""
        _ = self.by_gene.in_strips, self.histogram  # made now, or every job would make its own
        shared = worth_sharing(self.transposed, n_genes * self.n_cells)
        return map_jobs(work, jobs, shared, job_size=BYTES_PER_CELL * self.n_cells)

    def map_genes[Result](
        self,
        work: Callable[[np.ndarray], Result],
        genes: np.ndarray | None = None,
        at_once: int | None = None,
    ) -> Result:
        """`work(genes)`, which returns rows, in chunks on all cores or workers. By default a chunk may be made dense."""
        chosen = np.arange(self.n_genes) if genes is None else genes
        entries, cut = len(chosen) * self.n_cells, (self.n_cells, None) if at_once is None else (1, at_once)

        def of_part(rows: np.ndarray) -> Result:
            return join_rows(work(chosen[rows[chunk]]) for chunk in chunks(len(rows), *cut))

        shared = worth_sharing(self.transposed, entries)
        n_parts = min(len(chosen), n_workers(shared)) if entries >= MIN_SPLIT_ENTRIES else 1
        if n_parts == 1 and not shared:
            return of_part(np.arange(len(chosen)))
        # Neighbouring genes cost about the same, so they are dealt out in turn.
        parts = [np.arange(first, len(chosen), n_parts) for first in range(n_parts)]
        return take_rows(
            join_rows(self.map_jobs(of_part, parts, len(chosen))), np.argsort(np.concatenate(parts))
        )

    def detected(
        self, of_cells: np.ndarray | sparse.csr_array, genes: np.ndarray | None = None
    ) -> np.ndarray:
        """Sum the columns of a (cells x k) array over the cells in which each gene is seen."""
        table = of_cells.astype(np.float64, copy=False)
        return product(self.transposed, table, genes, lambda values: np.ones(len(values)))


def summed_counts(
    counts: Counts, codes: np.ndarray, cells: np.ndarray | None = None
) -> tuple[Counts, np.ndarray]:
    """A row for each code, numbered from 0, of the cells at some positions; and how many of its cells have each gene."""
    if cells is not None:
        order = np.argsort(cells, kind="stable")
        counts, codes = counts.take_cells(cells[order]), codes[order]
    detected, totals = counts.sum_by_code(codes, int(codes.max()) + 1)
    return Counts(sparse.csr_array(totals, dtype=np.int64)), detected.astype(np.int32)


# Tasks are module-level functions that look their kernel up, so that a Dask worker loads it from numba's cache.


def _sum_task(
    kernel_name: str,
    shape: tuple[int, ...],
    dtype: type,
    cell_arrays: Sequence[np.ndarray],
    tables: Sequence[np.ndarray],
    visit_keys: np.ndarray,
    task_chunks: Iterator[Chunk],
) -> np.ndarray:
    kernel = getattr(kernels, kernel_name)
    sums: np.ndarray = np.zeros(shape, dtype)
    for chunk in task_chunks:
        order = np.argsort(visit_keys[chunk.cells])
        arrays = chunk._replace(rows=chunk.rows[order]).arrays
        kernel(*arrays, *(array[chunk.cells][order] for array in cell_arrays), *tables, sums)
    return sums


def _margins_task(n_genes: int, task_chunks: Iterator[Chunk]) -> tuple[np.ndarray, np.ndarray, int]:
    cell_totals, sums, n_irregular = [np.zeros(0)], np.zeros((n_genes, 2)), 0
    for chunk in task_chunks:
        cell_totals.append(np.empty(len(chunk.rows)))
        n_irregular += kernels.add_margins(*chunk.arrays, cell_totals[-1], sums)
    return np.concatenate(cell_totals), sums, n_irregular


def _multiply_task(vector: np.ndarray, task_chunks: Iterator[Chunk]) -> np.ndarray:
    products = [np.zeros(0)]
    for chunk in task_chunks:
        products.append(np.empty(len(chunk.rows)))
        kernels.multiply_rows(*chunk.arrays[:4], vector, products[-1])
    return np.concatenate(products)


def copy_chunk(n_genes: int, chunk: Chunk) -> sparse.csr_array:
    """In the narrowest integer type that holds its counts."""
    # The kernel also writes each skipped entry, to the index after the last selected one.
    capacity = int((chunk.indptr[chunk.rows + 1] - chunk.indptr[chunk.rows]).sum()) + 1
    indptr, indices = np.zeros(len(chunk.rows) + 1, np.int32), np.empty(capacity, np.int32)
    kernels.copy_entries(*chunk.arrays, indptr, indices, data := np.empty(capacity, chunk.data.dtype))
    data, indices = data[: indptr[-1]], indices[: indptr[-1]]
    max_count = float(data.max(initial=0))
    dtype = np.uint16 if max_count < 2**16 else np.int32 if max_count <= kernels.MAX_COUNT else np.int64
    return sparse.csr_array((data.astype(dtype, copy=False), indices, indptr), (len(chunk.rows), n_genes))
