"""CSR matrices whose entries are in memory or in temporary files."""

from typing import Any

import numpy as np
from scipy import sparse

from .._runtime.cluster import active_client
from .._runtime.scratch import ScratchArray

#: A matrix with fewer entries is not worth sending to a cluster.
MIN_SHARED_ENTRIES = 2**22


class DiskRows(sparse.csr_array):
    """A CSR matrix whose entries are in temporary files. Selecting rows reads just those.

    SciPy's other operations work too, on a map of the files.
    """

    files: tuple[ScratchArray, ScratchArray] | None = None  # None in what those operations return

    @classmethod
    def of(cls, files: tuple[ScratchArray, ScratchArray], indptr: np.ndarray, n_columns: int) -> DiskRows:
        data, indices = (file.mapped() for file in files)
        matrix = cls((data, indices, indptr.astype(indices.dtype)), (len(indptr) - 1, n_columns))
        matrix.files, matrix.has_canonical_format = files, True
        return matrix

    def __getitem__(self, key: Any) -> Any:
        whole_rows = isinstance(key, slice) or (isinstance(key, list | np.ndarray) and np.ndim(key) == 1)
        if self.files is None or not whole_rows:
            return super().__getitem__(key)
        starts = self.indptr[:-1][key]
        sizes = self.indptr[1:][key] - starts
        data, indices = (file.read(starts, sizes) for file in self.files)
        return sparse.csr_array((data, indices, pointers(sizes)), (len(sizes), self.shape[1]))

    def __reduce__(self) -> tuple[Any, ...]:
        if is_shared(self):
            return DiskRows.of, (self.files, self.indptr, self.shape[1])
        return sparse.csr_array, ((self.data, self.indices, self.indptr), self.shape)


def on_disk(matrix: sparse.csr_array) -> bool:
    return isinstance(matrix, DiskRows) and matrix.files is not None


def is_shared(matrix: sparse.csr_array) -> bool:
    """Whether a cluster's workers can read it."""
    return on_disk(matrix) and matrix.files[0].shared


def worth_sharing(matrix: sparse.csr_array, entries: float) -> bool:
    """Whether work on so many of its entries goes to a cluster."""
    return is_shared(matrix) and entries >= MIN_SHARED_ENTRIES and active_client() is not None


def row_range(matrix: sparse.csr_array, part: slice) -> sparse.csr_array:
    """Consecutive rows, to be read only: in memory they may be a view."""
    if on_disk(matrix):
        return matrix[part]
    indptr = matrix.indptr[part.start : part.stop + 1]
    view = sparse.csr_array((len(indptr) - 1, matrix.shape[1]), dtype=matrix.dtype)
    # The constructor would copy a small part of a large array.
    view.data, view.indices = matrix.data[indptr[0] : indptr[-1]], matrix.indices[indptr[0] : indptr[-1]]
    view.indptr = indptr - indptr[0]
    return view


def rows_of(matrix: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
    """Those at some positions, to be read only."""
    if len(rows) and (np.diff(rows) == 1).all():
        return row_range(matrix, slice(rows[0], rows[-1] + 1))
    return matrix[rows]


def with_values(matrix: Any, values: np.ndarray) -> Any:
    """Other values at the same entries of a CSR or CSC matrix."""
    return type(matrix)((values, matrix.indices, matrix.indptr), matrix.shape)


def ones(values: np.ndarray) -> np.ndarray:
    return np.ones(len(values), np.int32)


def index_dtype(n_entries: int) -> type:
    return np.int32 if n_entries < 2**31 else np.int64


def pointers(sizes: np.ndarray) -> np.ndarray:
    ends = np.cumulative_sum(sizes, dtype=np.int64, include_initial=True)
    return ends.astype(index_dtype(int(ends[-1])))
