"""Weighted least squares of many genes on one design."""

from typing import NamedTuple

import numpy as np

from ..._numerics.design_matrix import Design
from ..._numerics.linalg import eliminate, pair_basis, symmetric
from .blocked import BlockedColumns


class LinearFit(NamedTuple):
    """A row for each gene."""

    coefficients: np.ndarray
    gram: np.ndarray  # X' W X, less what any blocks explain
    residual_squares: np.ndarray


class LeastSquares:
    """A row of the design may stand for many cells, so it takes their sums."""

    def __init__(self, design: Design) -> None:
        self._matrix, self._pairs = design.matrix, pair_basis(design.matrix)
        self._blocked = (
            None if design.blocks is None else BlockedColumns(design.matrix, design.block_strata())
        )

    def fit(self, weights: np.ndarray, sums: np.ndarray, squares: np.ndarray | float = 0.0) -> LinearFit:
        """(genes x rows) sums of weights and of weighted responses, and each gene's weighted sum of squares."""
        if (blocked := self._blocked) is not None:
            slopes, intercepts, fitted = blocked.newton_step(working := weights.T.copy(), sums.T)
            left = (squares - np.vecdot(fitted.T, sums)).clip(0)
            return LinearFit(np.hstack([slopes, intercepts.T]), blocked.eliminated(working)[2], left)
        gram, products = symmetric(weights @ self._pairs, self._matrix.shape[1]), sums @ self._matrix
        coefficients = eliminate(gram, products).solution
        return LinearFit(coefficients, gram, (squares - np.vecdot(coefficients, products)).clip(0))
