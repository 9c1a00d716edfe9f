"""Rows that are equal in some keys, and sums over them."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse


@dataclass(frozen=True)
class Strata:
    """Rows, numbered by the distinct values of some vectors and matrices, in sorted order."""

    codes: np.ndarray
    first: np.ndarray  # a row of each
    sizes: np.ndarray

    @classmethod
    def of(cls, *keys: np.ndarray) -> Strata:
        codes, n_codes = np.zeros(len(keys[0]), np.int64), 1
        for column in (column for key in keys for column in np.atleast_2d(key.T)):
            if n_codes * len(codes) >= 2**62:
                n_codes, codes = len(codes), np.unique(codes, return_inverse=True)[1]
            distinct, position = np.unique(column, return_inverse=True)
            n_codes, codes = n_codes * len(distinct), codes * len(distinct) + position
        _, first, codes, sizes = np.unique(codes, return_index=True, return_inverse=True, return_counts=True)
        return cls(codes, first, sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def means(self, values: np.ndarray) -> np.ndarray:
        return ((indicators(self.codes).T @ values).T / self.sizes).T

    def shared_with(self, other: Strata) -> sparse.csr_array:
        """How many rows each of these strata has in common with each of the others."""
        return (indicators(self.codes).T @ indicators(other.codes)).tocsr()


class NonzeroPlaces:
    """Where the non-zeros of some genes fall in a (genes x strata) table."""

    def __init__(self, piece: sparse.csr_array, strata: Strata) -> None:
        self._shape = piece.shape[0], len(strata)
        self._index = strata.codes[piece.indices.astype(np.intp)]
        self._index += np.repeat(np.arange(piece.shape[0]) * len(strata), np.diff(piece.indptr))

    def pick(self, table: np.ndarray) -> np.ndarray:
        return table.ravel()[self._index]

    def sums(self, values: np.ndarray | None = None) -> np.ndarray:
        """Without values, how many non-zeros each place has."""
        return np.bincount(self._index, values, self._shape[0] * self._shape[1]).reshape(self._shape)


def indicators(codes: np.ndarray, n_codes: int | None = None) -> sparse.csr_array:
    """(rows x codes), for codes that are numbered from 0."""
    shape = len(codes), int(codes.max()) + 1 if n_codes is None else n_codes
    return sparse.csr_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)), shape)


def spans(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Several ranges, one after another: the range that each number belongs to, and the numbers."""
    sizes = stops - starts
    owner = np.repeat(np.arange(len(sizes)), sizes)
    return owner, np.arange(len(owner)) + (stops - np.cumsum(sizes))[owner]


def sample_evenly(values: np.ndarray, size: int) -> np.ndarray:
    """The ascending indices of at most `size` values, at evenly spaced ranks, and so whatever their order."""
    size = min(size, len(values))
    return np.sort(
        np.argsort(values, kind="stable")[(2 * np.arange(size) + 1) * len(values) // max(2 * size, 1)]
    )
