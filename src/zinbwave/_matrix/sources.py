"""Matrices that give out dense blocks, and that an accelerator keeps for as long as they last."""

import threading
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from .._runtime.device import compiled, current_device, device_memory, on_accelerator
from .csr import DiskRows, on_disk, pointers
from .walk import walk

MAX_STRIP_WIDTH, MANY_STRIPS = 2048, 8
#: In a matrix up to this size, even twice the work costs less than compiling again.
CHEAP_ENTRIES = 2**20
#: The share of an accelerator's memory for one matrix. A fit keeps two, and needs room to work.
RESIDENT_SHARE = 1 / 4

_uploading = threading.Lock()


def strips(n_rows: int, n_columns: int) -> tuple[list[slice], int]:
    """Cut columns into strips of one width, rounded up so that similar sizes share a kernel."""
    n_strips = -(-n_columns // MAX_STRIP_WIDTH)
    needed = -(-n_columns // n_strips)
    if needed <= 256:
        unit = 8 if needed <= 16 else 16 if needed <= 64 else 32
    elif n_strips >= MANY_STRIPS or n_rows * n_columns <= CHEAP_ENTRIES:
        unit = 2 ** (needed - 1).bit_length()
    else:
        unit = 2 ** (needed.bit_length() - 4)
    width = -(-needed // unit) * unit
    return [slice(start, min(start + width, n_columns)) for start in range(0, n_columns, width)], width


class Source(ABC):
    """One that is `lasting` never changes, and is worth moving to an accelerator whole."""

    def __init__(self, matrix: Any, lasting: bool = True) -> None:
        self.matrix, self.shape, self._lasting = matrix, matrix.shape, lasting
        self._resident: dict[tuple[Any, int], jax.Array] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_resident": {}, "_lasting": False}  # a worker keeps nothing between tasks

    @property
    def stays_on_device(self) -> bool:
        size = self.shape[0] * self.shape[1] * self.matrix.dtype.itemsize
        return self._lasting and on_accelerator() and size <= RESIDENT_SHARE * device_memory()

    def block(self, rows: np.ndarray, strip: slice, shape: tuple[int, int]) -> np.ndarray | jax.Array:
        """The given rows of a strip, padded with zeros to `shape`."""
        if not self.stays_on_device:
            return self._read(rows, strip, shape)
        key, n_rows = (current_device(), strip.start), self.shape[0]
        with _uploading:
            if key not in self._resident:
                parts = np.array_split(np.arange(n_rows), -(-n_rows // shape[0]))
                blocks = [jnp.asarray(self._read(part, strip, (len(part), shape[1]))) for part in parts]
                self._resident[key] = jnp.concatenate(blocks)
        whole = self._resident[key]
        padded = np.pad(rows, (0, shape[0] - len(rows)), constant_values=len(whole))
        return compiled(_rows_or_zeros, key[0].platform, ())(whole, padded)

    @abstractmethod
    def _read(self, rows: np.ndarray, strip: slice, shape: tuple[int, int]) -> np.ndarray: ...


def _rows_or_zeros(matrix: jax.Array, rows: jax.Array) -> jax.Array:
    return matrix.at[rows].get(mode="fill", fill_value=0)


class SparseSource(Source):
    """A sparse matrix, in memory or on disk."""

    @cached_property
    def in_strips(self) -> sparse.csr_array:
        """A row for each strip of each row."""
        return split_rows(self.matrix, strips(*self.shape)[1])

    def _read(self, rows: np.ndarray, strip: slice, shape: tuple[int, int]) -> np.ndarray:
        n_strips = self.in_strips.shape[0] // self.shape[0]
        part = self.in_strips[rows * n_strips + strip.start // shape[1]]
        part.indices -= strip.start
        indptr = np.append(part.indptr, np.full(shape[0] - len(rows), part.indptr[-1]))
        return sparse.csr_array((part.data, part.indices, indptr), shape).toarray()


class DenseSource(Source):
    """A dense matrix in memory."""

    def _read(self, rows: np.ndarray, strip: slice, shape: tuple[int, int]) -> np.ndarray:
        block = np.zeros(shape, self.matrix.dtype)
        block[: len(rows), : strip.stop - strip.start] = self.matrix[rows, strip]
        return block


def split_rows(matrix: sparse.csr_array, width: int) -> sparse.csr_array:
    """The same entries, not copied, with each row cut into one for every `width` columns."""
    n_parts = -(-matrix.shape[1] // width)
    if n_parts == 1:
        return matrix

    def sizes(_: slice, piece: sparse.csr_array) -> np.ndarray:
        parts = np.ones(piece.nnz, np.int32), piece.indices // width, piece.indptr
        return sparse.csr_array(parts, (piece.shape[0], n_parts)).toarray().ravel()

    indptr = pointers(np.concatenate(list(walk(sizes, matrix))))
    if on_disk(matrix):
        return DiskRows.of(matrix.files, indptr, matrix.shape[1])
    ordered = matrix if matrix.has_sorted_indices else matrix.sorted_indices()
    return sparse.csr_array((ordered.data, ordered.indices, indptr), (len(indptr) - 1, matrix.shape[1]))
