"""The normal approximation to the coefficients' posterior, given the hyperparameters."""

from typing import NamedTuple

import numpy as np

from ..._numerics.linalg import eliminate, symmetric
from .cells import Cells
from .problems import Problems

#: Newton's method cannot cycle on a logistic curve with steps this short.
MAX_STEP = 1.5
MAX_STEPS = 60


class Hessian:
    """Of the log posterior, with the diagonal block of the levels eliminated. Problems are the last axis."""

    def __init__(self, cells: Cells, curvature: np.ndarray, precision: np.ndarray) -> None:
        self._cells = cells
        size = self._size = cells.dense.shape[1]
        self._diagonal = cells.levels.T @ curvature + precision[size:]
        cross = (cells.dense_by_level @ curvature).reshape(size, *self._diagonal.shape)
        self._ratios = cross / self._diagonal
        self._reduced = symmetric(curvature.T @ cells.dense_pairs, size)
        self._reduced -= self._ratios.transpose(2, 0, 1) @ cross.T
        self._reduced[:, np.arange(size), np.arange(size)] += precision[:size].T

    def solve(self, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The solution for a (coefficients x problems) array, and the log determinant."""
        top, bottom = right[: self._size], right[self._size :]
        dense, pivots, _ = eliminate(self._reduced, (top - np.einsum("qln,ln->qn", self._ratios, bottom)).T)
        levels = bottom / self._diagonal - np.einsum("qln,nq->ln", self._ratios, dense)
        log_pivots = np.log(np.where(pivots > 0, pivots, 1.0))
        return np.vstack([dense.T, levels]), log_pivots.sum(1) + np.log(self._diagonal).sum(0)

    def predictor_variance(self) -> np.ndarray:
        """(strata x problems)."""
        cells = self._cells
        centred = cells.dense - np.array([cells.levels @ ratio for ratio in self._ratios]).T
        shared = np.einsum("nkq,nkq->kn", centred @ np.linalg.inv(self._reduced), centred)
        return shared + cells.levels @ (1 / self._diagonal)


class Laplace(NamedTuple):
    """The posterior under a parabola for each stratum's log-likelihood."""

    coefficients: np.ndarray  # its mean
    parabola: np.ndarray  # the strata's values, slopes and curvatures at that mean
    log_evidence: np.ndarray  # of the hyperparameters; under flat priors, the greatest log-likelihood


def approximate(problems: Problems, start: np.ndarray, tolerance: float) -> Laplace:
    """Take Newton steps until one moves no predictor, and misjudges no gain, by more than `tolerance`."""
    cells, size = problems.table.cells, len(problems)
    coefficients, parabola = start.copy(), np.empty((3, cells.n_strata, size))
    log_determinant = np.empty(size)
    active, moving = np.arange(size), problems
    for _ in range(MAX_STEPS):
        given, current = moving.given, coefficients[:, active]
        value, slope, curvature = moving.derivatives(cells.design @ current)
        curvature = np.maximum(curvature, 0)  # a zero that may be an excess one can bend upwards
        gradient = cells.transposed @ slope - given.precision * (current - given.prior_mean)
        step, log_determinant[active] = Hessian(cells, curvature, given.precision).solve(gradient)
        shift = cells.design @ step
        length = np.abs(shift).max(0)
        damping = MAX_STEP / np.maximum(length, MAX_STEP)
        coefficients[:, active] = current + step * damping
        shift *= damping
        parabola[:, :, active] = (
            value + shift * (slope - curvature * shift / 2),
            slope - curvature * shift,
            curvature,
        )
        settled = length * np.maximum((step * gradient).sum(0) / 2, 1) < tolerance
        if not len(active := active[~settled]):
            break
        if len(active) < len(moving):
            moving = problems.take(active)

    given = problems.given
    penalty = (given.precision * (coefficients - given.prior_mean) ** 2).sum(0) / 2
    evidence = parabola[0].sum(0) + problems.free_totals() - penalty
    if problems.family.priors:
        evidence += (np.log(given.precision).sum(0) - log_determinant) / 2
    return Laplace(coefficients, parabola, evidence)
