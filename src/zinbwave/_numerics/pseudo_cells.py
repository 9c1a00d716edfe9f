"""A few pseudo-cells that stand in for many cells, in sums of a smooth function.

Cells are sorted into `boxes`. Where errors of second order will do, a box's mean stands for it.
Otherwise its cells are shared out among its Gauss-Legendre nodes by polynomial interpolation,
whose errors all but cancel in a sum. Boxes depend on no data, so two sets over the same cells,
one split by labels, have the same errors: these drop out of a likelihood ratio.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import ArrayLike
from scipy import sparse

from .strata import Strata, indicators

N_NODES, MAX_DIMENSIONS = 5, 2
#: A coordinate with no more values than this is matched exactly, and not interpolated.
MAX_LEVELS = 256


def boxes(points: np.ndarray, widths: ArrayLike) -> Strata:
    """Cut each column of (cells x coordinates) points at the multiples of its width; at a width of 0, between any values."""
    widths = np.asarray(widths)
    return Strata.of(np.where(widths > 0, np.floor(points / np.where(widths > 0, widths, 1)), points))


def even_boxes(points: np.ndarray, n_steps: ArrayLike) -> Strata:
    """So many along the range of each coordinate."""
    return boxes(points - points.min(0), np.ptp(points, axis=0) * (1 + 1e-12) / np.asarray(n_steps))


@dataclass(frozen=True)
class PseudoCells:
    """Every box has as many. Cells with too few neighbours to fill a box stand for themselves, in further boxes."""

    points: np.ndarray  # (pseudo-cells x coordinates), box after box
    members: np.ndarray  # for each pseudo-cell, a cell that has its exact coordinates
    widths: np.ndarray
    n_nodes: int  # along each dimension
    box: np.ndarray  # of each cell
    places: np.ndarray  # (cells x dimensions), from -1 to 1 within a box
    loose: np.ndarray  # the cells that stand for themselves

    @classmethod
    def of(cls, points: np.ndarray, widths: np.ndarray, n_nodes: int = N_NODES) -> PseudoCells:
        found, smooth = boxes(points, widths), np.flatnonzero(widths)
        nodes = np.array(list(product(legendre.leggauss(n_nodes)[0], repeat=len(smooth))))
        size, (corners, within) = len(nodes), np.divmod(points[:, smooth] / widths[smooth], 1)
        full = found.sizes > size
        box, places = (np.cumsum(full) - 1)[found.codes], 2 * within - 1
        loose = np.flatnonzero(~full[found.codes])
        box[loose] = full.sum() + np.arange(len(loose)) // size
        places[loose] = nodes[np.arange(len(loose)) % size]

        pooled = np.repeat(found.first[full], size)
        members = np.concatenate([pooled, loose, np.zeros(-len(loose) % size, int)])
        pseudo, at_nodes = points[members], np.tile(nodes + 1, (int(full.sum()), 1)) / 2
        pseudo[: len(pooled), smooth] = (corners[pooled] + at_nodes) * widths[smooth]
        return cls(pseudo, members, widths, n_nodes, box.astype(np.int32), places, loose)

    @classmethod
    def where_smooth(cls, points: np.ndarray, widths: np.ndarray) -> PseudoCells | None:
        """Interpolate only the coordinates that have many values. None if there are too many of those."""
        smooth = np.array([len(np.unique(column)) > MAX_LEVELS for column in points.T])
        usable = smooth.sum() <= MAX_DIMENSIONS and np.isfinite(points).all()
        return cls.of(points, widths * smooth) if usable else None

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def shares(self) -> np.ndarray:
        """(cells x pseudo-cells of a box): how each cell is shared out."""
        shares, degree = np.ones((len(self.box), 1)), self.n_nodes - 1
        to_lagrange = np.linalg.inv(legendre.legvander(legendre.leggauss(self.n_nodes)[0], degree))
        for place in self.places.T:
            along = legendre.legvander(place, degree) @ to_lagrange
            shares = np.einsum("pi,pj->pij", shares, along).reshape(len(shares), -1)
        shares[self.loose] = np.rint(shares[self.loose])  # so that a sum of zeros stays exactly 0
        return shares

    @cached_property
    def sizes(self) -> np.ndarray:
        """How many cells each pseudo-cell stands for. Some may be negative."""
        return (indicators(self.box).T @ self.shares).ravel()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("shares", "_by_box")}

    def matrix(self) -> sparse.csr_array:
        """The shares, as (cells x pseudo-cells)."""
        size = self.shares.shape[1]
        nodes = (self.box[:, None] * size + np.arange(size, dtype=np.int32)).ravel()
        starts = np.arange(0, len(nodes) + 1, size)
        return sparse.csr_array((self.shares.ravel(), nodes, starts), (len(self.box), len(self)))

    def interpolate(self, values: np.ndarray) -> np.ndarray:
        """From a row of values for each pseudo-cell to one for each cell."""
        return self.matrix() @ values

    def sums(self, matrix: sparse.csc_array, *values: np.ndarray) -> list[np.ndarray]:
        """(rows x pseudo-cells) sums of each vector of values at the entries of a (rows x cells) matrix.

        Column by column, the shares are read in order; row by row, each would miss the cache.
        """
        (n_rows, n_cells), n_boxes = matrix.shape, len(self) // self.shares.shape[1]
        rows = matrix.indices * n_boxes + np.repeat(self.box, np.diff(matrix.indptr))
        by_box = (
            sparse.csc_array((each, rows, matrix.indptr), (n_rows * n_boxes, n_cells)) for each in values
        )
        return [(each @ self.shares).reshape(n_rows, -1) for each in by_box]

    def dense_sums(self, values: np.ndarray) -> np.ndarray:
        """The same of a dense (rows x cells) array."""
        return np.hstack(
            [values.take(cells, axis=1).astype(np.float64) @ shares for cells, shares in self._by_box]
        )

    @cached_property
    def _by_box(self) -> list[tuple[np.ndarray, np.ndarray]]:
        order = np.argsort(self.box, kind="stable")
        return [
            (cells, self.shares[cells]) for cells in np.split(order, np.cumsum(np.bincount(self.box))[:-1])
        ]
