"""The weighted negative binomial GLM with a log link, for a batch of genes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._matrix.blocks import Blocks
from ..._matrix.sources import DenseSource
from ..._numerics.design_matrix import Design
from ..._numerics.likelihood import linear_predictor, nb_terms
from ..._numerics.linalg import log_determinant, pair_basis, symmetric, weighted_solution
from ..._numerics.newton import Evaluation, Stopping, maximize
from ..._numerics.strata import Strata, indicators
from .absorbing import AbsorbingGlm
from .data import GeneChunk, GlmData
from .result import GlmFit

FOLD_CHANGE_PRIOR_COUNT = 0.125
#: A wide prior on tested coefficients, for finite fold changes.
TESTED_RIDGE = 0.02
_ROUNDING = 1e-14


class Glm:
    """Fits one design to one batch, at any dispersions.

    Below a mean of `min_mean`, the log-likelihood goes on as its quadratic, so that every fit is finite.
    """

    def __init__(self, batch: GeneChunk, design: Design, min_mean: float = 0.0) -> None:
        own = design.take(batch.cells)
        self._matrix, self._size = own.matrix, own.matrix.shape[1]
        self._totals, self.weights, self._offset = batch.totals, batch.weights, batch.offset
        #: (genes x levels): where a gene has no count, and so a fitted mean of zero.
        self.empty_levels = batch.totals @ own.levels == 0
        if self.empty_levels.any() and not min_mean:
            self.weights = np.where(own.vanished(self.empty_levels), 0.0, batch.weights)
        # A lone intercept is padded, to share the compiled kernel of two groups.
        self._padding = ((0, 0), (0, int(self._size == 1)))
        matrix = np.pad(own.matrix, self._padding)
        pairs = pair_basis(matrix)
        self._blocks = Blocks(
            _glm_terms,
            [DenseSource(self._totals), DenseSource(self.weights)],
            (matrix, batch.offset, np.full(len(batch.cells), np.log(max(min_mean, 1e-300)))),
            [np.ones((len(batch.cells), 1)), matrix, pairs, pairs],
            np.float64,
        )

    def fit(
        self,
        dispersion: np.ndarray | float,
        start: np.ndarray | None = None,
        precision: float = 1e-3,
        ridge: np.ndarray | None = None,
    ) -> GlmFit:
        """`precision` bounds the last step, and so the relative error of `information`.

        `ridge` is the matrix of a quadratic penalty, which `loglik` then includes.
        """
        log_theta = np.broadcast_to(-np.log(dispersion), len(self._totals))
        information = np.zeros((len(log_theta), self._size * (self._size + 1) // 2))

        def objective(rows: np.ndarray, coefficients: np.ndarray) -> Evaluation:
            value, gradient, curvature, information[rows] = self._sums(rows, coefficients, log_theta[rows])
            value, curvature = value[:, 0], symmetric(curvature, self._size)
            if ridge is not None:
                pull = coefficients @ ridge
                value, gradient, curvature = (
                    value - (pull * coefficients).sum(1) / 2,
                    gradient - pull,
                    curvature + ridge,
                )
            return Evaluation(value, gradient, curvature, _ROUNDING * np.abs(value))

        scale = np.abs(self._matrix).max(0)
        found = maximize(
            objective,
            self._start() if start is None else start,
            scale,
            Stopping(precision**2 / 10, precision),
        )
        return GlmFit(
            found.parameters,
            found.value,
            symmetric(information, self._size),
            found.converged,
            self.empty_levels,
        )

    def evaluate(
        self, coefficients: np.ndarray, dispersion: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """`loglik` and `log_determinant`, without fitting."""
        log_theta = np.broadcast_to(-np.log(dispersion), len(coefficients))
        value, _, _, information = self._sums(np.arange(len(log_theta)), coefficients, log_theta)
        return value[:, 0], log_determinant(symmetric(information, self._size))

    def _sums(self, rows: np.ndarray, coefficients: np.ndarray, log_theta: np.ndarray) -> list[np.ndarray]:
        sums = self._blocks.sums(rows, (np.pad(coefficients, self._padding), log_theta))
        return [part[:, :1] for part in sums] if self._size == 1 else sums

    def _start(self) -> np.ndarray:
        """Least squares on the log rates of the strata; with one mean for each, the Poisson fit."""
        strata = Strata.of(self._matrix)
        exposure = self.weights * np.exp(self._offset)
        if len(strata) > len(self._matrix) // 2:  # too few cells in each to give a rate
            rate = np.log(self._totals.sum(1).clip(1e-300) / exposure.sum(1).clip(1e-300))
            return np.outer(rate, np.linalg.lstsq(self._matrix, np.ones(len(self._matrix)))[0])
        members, rows = indicators(strata.codes), self._matrix[strata.first]
        totals, exposure = self._totals @ members, exposure @ members
        overall = (totals.sum(1) / exposure.sum(1).clip(1e-300))[:, None]
        totals = np.where(totals > 0, totals, np.minimum(overall * exposure, 1) / 2).clip(1e-300)
        log_rates = np.log(totals / exposure.clip(1e-300))
        return weighted_solution(rows, totals, (totals * log_rates) @ rows)


def glm_of(batch: GeneChunk, design: Design, min_mean: float = 0.0) -> Glm | AbsorbingGlm:
    """For a design that is `Design.reduced`."""
    return (Glm if design.blocks is None else AbsorbingGlm)(batch, design, min_mean)


def fit_genes(data: GlmData, design: Design, dispersion: np.ndarray, prior_count: float = 0.0) -> GlmFit:
    """Fit every gene, each at its own dispersion."""
    mean_depth = data.mean_depth

    def fit(batch: GeneChunk) -> GlmFit:
        padded = batch.with_prior_count(prior_count, mean_depth) if prior_count else batch
        return glm_of(padded, design).fit(dispersion[batch.genes])

    return data.map(design, fit)


def _glm_terms(tiles: Any, of_rows: Any, of_columns: Any) -> list[jax.Array]:
    (totals, weights), (coefficients, log_theta), (design, offset, floor) = tiles, of_rows, of_columns
    log_mu = linear_predictor(coefficients, design) + offset
    below = jnp.minimum(log_mu - floor, 0)
    entry = nb_terms(totals, weights, log_mu - below, log_theta[:, None])
    score, bend = entry.gradient["mu"], entry.weight * below
    curvature = jnp.where(below < 0, entry.weight, entry.curvature["mu", "mu"])
    return [entry.value + below * (score - bend / 2), score - bend, curvature, entry.weight]
