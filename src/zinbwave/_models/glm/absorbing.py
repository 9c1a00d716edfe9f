"""`Glm` for a design with blocks, whose intercepts are eliminated, at a cost that is linear in their number."""

import numpy as np

from ..._numerics.design_matrix import Design
from ..._numerics.linalg import eliminate
from .blocked import DEAD_RIDGE, MAX_STEP, MAX_STEPS, BlockedColumns
from .data import GeneChunk
from .result import GlmFit


class AbsorbingGlm:
    """The design must be `Design.reduced`. Coefficients are those of its matrix, and then the blocks' intercepts.

    Arrays within are (columns x genes).
    """

    def __init__(self, batch: GeneChunk, design: Design, min_mean: float = 0.0) -> None:
        self._design = own = design.take(batch.cells)
        self._columns = columns = BlockedColumns(own.matrix, own.block_strata())
        self._totals, self._offset, weights = batch.totals.T.copy(), batch.offset[:, None], batch.weights
        self._floor = np.log(min_mean) if min_mean else None
        self.empty_levels = np.hstack([batch.totals @ own.levels, columns.sums(self._totals).T]) == 0
        self._weights = (weights if min_mean else weights * ~own.vanished(self.empty_levels)).T.copy()

    def fit(
        self,
        dispersion: np.ndarray | float,
        start: np.ndarray | None = None,
        precision: float = 1e-3,
        ridge: np.ndarray | None = None,
    ) -> GlmFit:
        """A `ridge` leaves the blocks free, and is no part of `loglik`."""
        of_genes = np.broadcast_to(dispersion, self._totals.shape[1])
        coefficients, converged = self._climb(of_genes, start, precision, ridge)
        loglik, information, determinant = self._at(coefficients, of_genes)
        return GlmFit(coefficients, loglik, information, converged, self.empty_levels, determinant)

    def evaluate(
        self, coefficients: np.ndarray, dispersion: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        loglik, _, determinant = self._at(coefficients, np.broadcast_to(dispersion, len(coefficients)))
        return loglik, determinant

    def _climb(
        self, dispersion: np.ndarray, start: np.ndarray | None, precision: float, ridge: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients at the maximum, and whether it was reached."""
        coefficients, size = self._start() if start is None else start.copy(), self._design.matrix.shape[1]
        genes, converged = np.arange(len(coefficients)), np.zeros(len(coefficients), bool)
        totals, weights = self._totals, self._weights
        for _ in range(MAX_STEPS):
            _, below, mean, damping = self._means(coefficients[genes], dispersion)
            expected = mean * damping
            score, curvature = (
                totals * damping - weights * expected,
                (weights + dispersion * totals) * expected * damping,
            )
            if below is not None:
                score -= (working := weights * expected) * below
                curvature = np.where(below < 0, working, curvature)
            pull = None if ridge is None else (coefficients[genes, :size] @ ridge, ridge)
            step, of_blocks, shift = self._columns.newton_step(curvature, score, pull)
            longest = np.abs(shift * (weights != 0)).max(0)
            coefficients[genes] += (
                np.hstack([step, of_blocks.T]) * (MAX_STEP / longest.clip(MAX_STEP))[:, None]
            )
            # The error that a step leaves is about its square.
            done = (longest**2 < precision / 10) | (
                np.abs(np.einsum("cg,cg->g", score, shift)) < precision**2 / 5
            )
            converged[genes] = done
            if done.all():
                break
            if done.any():
                genes, dispersion, totals, weights = (
                    each.compress(~done, -1) for each in (genes, dispersion, totals, weights)
                )
        return coefficients, converged

    def _at(
        self, coefficients: np.ndarray, dispersion: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The log-likelihood, what the blocks leave of the information, and the log determinant of all of it."""
        log_mu, below, mean, damping = self._means(coefficients, dispersion)
        totals, working = self._totals, self._weights * mean * damping
        values = totals * (log_mu + np.log(dispersion))
        values -= (totals + self._weights / dispersion) * np.log1p(dispersion * mean)
        if below is not None:
            values += below * (totals * damping - working * (1 + below / 2))
        in_blocks, _, information = self._columns.eliminated(working)
        pivots = eliminate(information, np.zeros(information.shape[:2])).pivots
        # A direction without information holds only the ridge that keeps it finite.
        alive = pivots > 10 * DEAD_RIDGE * (working.T @ self._design.matrix**2 + 1)
        factors = np.hstack([np.where(alive, pivots, 1), np.where(in_blocks > 1e-90, in_blocks, 1).T])
        return values.sum(0), information, np.log(factors).sum(1)

    def _means(
        self, coefficients: np.ndarray, dispersion: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
        """The log mean, how far below its floor it would be, the mean, and its share of the variance."""
        size, below = self._design.matrix.shape[1], None
        log_mu = np.ascontiguousarray(coefficients[:, size:].T)[self._columns.blocks.codes]
        log_mu += self._design.matrix @ coefficients[:, :size].T + self._offset
        if self._floor is not None:
            log_mu -= (below := np.minimum(log_mu - self._floor, 0))
        mean = np.exp(log_mu.clip(max=300))
        return log_mu, below, mean, 1 / (1 + dispersion * mean)

    def _start(self) -> np.ndarray:
        """The blocks' own Poisson rates."""
        totals, exposure = map(self._columns.sums, (self._totals, self._weights * np.exp(self._offset)))
        overall = totals.sum(0).clip(0.5) / exposure.sum(0).clip(1e-100)
        rates = np.where(totals > 0, totals / exposure.clip(1e-100), overall)
        return np.hstack([np.zeros((rates.shape[1], self._design.matrix.shape[1])), np.log(rates).T])
