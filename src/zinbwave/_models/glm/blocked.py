"""The NB GLM with an intercept for each block of columns, at a cost that is linear in the blocks.

It serves sums over donors, whose tables are too small and too varied in shape to compile for.
Arrays are (columns x genes).
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._numerics.design_matrix import Design
from ..._numerics.linalg import (
    contrast_covariance,
    eliminate,
    log_determinant,
    pair_basis,
    standard_errors,
    symmetric,
)
from ..._numerics.strata import Strata, indicators

#: Newton's method cannot cycle with steps this short, on the scale of the log mean.
MAX_STEP = 1.5
MAX_STEPS = 60
#: A gene is done after a step that promised less log-likelihood than this.
GAIN = 1e-4
#: Above what rounding leaves of a direction without information, as a share of its diagonal entry.
DEAD_RIDGE = 1e-10


class BlockedFit(NamedTuple):
    """The maximum for each gene."""

    mean: np.ndarray
    coefficients: np.ndarray  # (genes x columns of the design)
    converged: np.ndarray


class BlockedColumns:
    """Weighted normal equations of a matrix beside an intercept for each block."""

    def __init__(self, matrix: np.ndarray, blocks: Strata) -> None:
        self.matrix, self.blocks = matrix, blocks
        self._members, self._pairs = indicators(blocks.codes).T.tocsr(), pair_basis(matrix)
        self._by_block = sparse.vstack([self._members, *map(self._members.multiply, matrix.T)], "csr")

    def sums(self, values: np.ndarray) -> np.ndarray:
        return self._members @ values

    def newton_step(
        self, working: np.ndarray, score: np.ndarray, ridge: tuple[np.ndarray, np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of the (genes x columns of the matrix) coefficients, the intercepts and the predictor.

        `ridge` holds the gradient and the curvature of a penalty on those coefficients.
        """
        (in_blocks, centres, information), of_blocks = self.eliminated(working), self.sums(score)
        gradient = (self.matrix.T @ score - np.einsum("kbg,bg->kg", centres, of_blocks)).T
        if ridge is not None:
            gradient, information = gradient - ridge[0], information + ridge[1]
        step = eliminate(information, gradient).solution
        intercepts = of_blocks / in_blocks - np.einsum("kbg,gk->bg", centres, step)
        return step, intercepts, self.matrix @ step.T + intercepts[self.blocks.codes]

    def eliminated(self, working: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each block's weight, the (columns of the design x blocks x genes) weighted means, and the information."""
        size = self.matrix.shape[1]
        sums = (self._by_block @ working).reshape(size + 1, len(self.blocks), working.shape[1])
        in_blocks = sums[0].clip(1e-100)
        centres, information = sums[1:] / in_blocks, symmetric(working.T @ self._pairs, size)
        ridge = DEAD_RIDGE * (np.einsum("gkk->gk", information) + 1)
        information -= np.einsum("jbg,kbg->gjk", centres, sums[1:])
        information[:, np.arange(size), np.arange(size)] += ridge
        return in_blocks, centres, information


class BlockedGlm(BlockedColumns):
    """Without `blocks`, all columns form one. `matrix` is the design centred in them, less what they explain."""

    def __init__(self, design: Design, blocks: np.ndarray | None = None) -> None:
        strata = Strata.of(np.zeros(len(design.matrix)) if blocks is None else blocks)
        super().__init__(design.within(strata).matrix, strata)
        self._levels = design.levels.astype(np.float32)
        self.residual_df = len(self.matrix) - len(self.blocks) - self.matrix.shape[1]

    def fit(
        self,
        counts: np.ndarray,
        depth: np.ndarray,
        dispersion: Any,
        weights: Any = 1.0,
        gain: float = GAIN,
        ridge: np.ndarray | None = None,
    ) -> BlockedFit:
        """The other arguments broadcast against `counts`. In a block or level without counts, the mean is 0.

        `ridge` is the matrix of a quadratic penalty on the coefficients.
        """
        codes, n_genes, weighted = self.blocks.codes, counts.shape[1], weights * counts
        mean = depth * (self._levels @ (self._levels.T @ weighted == 0) == 0)
        mean *= ((self._members @ weighted) / (self._members @ (weights * mean)).clip(1e-300))[codes]
        found = BlockedFit(
            np.empty_like(mean), np.zeros((n_genes, self.matrix.shape[1])), np.zeros(n_genes, bool)
        )
        genes = np.arange(n_genes)
        for _ in range(MAX_STEPS):
            damping = 1 / (1 + dispersion * mean)
            score = (counts - mean) * (scale := weights * damping)
            pull = None if ridge is None else (found.coefficients[genes] @ ridge, ridge)
            step, _, shift = self.newton_step(scale * damping * mean * (1 + dispersion * counts), score, pull)
            shift *= mean > 0
            length = MAX_STEP / np.abs(shift).max(0).clip(MAX_STEP)
            found.mean[:, genes] = mean = mean * np.exp(shift * length)
            found.coefficients[genes] += step * length[:, None]
            promised = np.einsum("cg,cg->g", score, shift) - (0 if pull is None else np.vecdot(pull[0], step))
            found.converged[genes] = done = promised < 2 * gain
            if done.all():
                break
            genes, mean, counts, dispersion, weights = (
                each if np.ndim(each) == 0 else each.compress(~done, -1)
                for each in (genes, mean, counts, dispersion, weights)
            )
        return found

    def standard_errors(self, working: np.ndarray, n_last: int) -> np.ndarray:
        """Of each gene's last coefficients, under some working weights."""
        return standard_errors(
            contrast_covariance(self.eliminated(working)[2], np.eye(self.matrix.shape[1])[-n_last:])
        )

    def log_determinant(self, working: np.ndarray) -> np.ndarray:
        """Of the whole information, over the directions that hold any."""
        in_blocks, _, information = self.eliminated(working)
        return np.log(np.where(in_blocks > 1e-10, in_blocks, 1)).sum(0) + log_determinant(information)

    def orthonormal(self, working: np.ndarray) -> np.ndarray:
        """(columns of the design x columns x genes): each made orthogonal to the blocks and to those before it."""
        _, centres, information = self.eliminated(working)
        left = self.matrix.T[:, :, None] - centres[:, self.blocks.codes]
        return np.ascontiguousarray(
            (np.linalg.inv(np.linalg.cholesky(information)) @ left.transpose(2, 0, 1)).transpose(1, 2, 0)
        )

    def leverages(self, working: np.ndarray) -> np.ndarray:
        in_blocks = (self._members @ working).clip(1e-100)
        return working * (1 / in_blocks[self.blocks.codes] + (self.orthonormal(working) ** 2).sum(0))


def unit_deviances(counts: np.ndarray, mean: np.ndarray, dispersion: Any) -> np.ndarray:
    ratio = np.log(counts.clip(1e-100) / mean.clip(1e-100))
    return 2 * (
        counts * ratio
        - (counts + 1 / dispersion) * np.log((1 + dispersion * counts) / (1 + dispersion * mean))
    ).clip(0)
