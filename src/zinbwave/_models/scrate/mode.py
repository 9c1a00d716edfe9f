"""The mode of the hyperparameters, with the coefficients integrated out by Laplace's method."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..._numerics.newton import Evaluation, Stopping, maximize
from .families import Family
from .laplace import approximate
from .problems import Problems, runs_of
from .table import Table

_DIFFERENCE = 0.1
_TOLERANCE = 0.003


class Mode(NamedTuple):
    """For each gene."""

    point: np.ndarray
    value: np.ndarray
    curvature: np.ndarray
    coefficients: np.ndarray  # (coefficients x genes)
    converged: np.ndarray


def log_posterior(
    table: Table, family: Family, genes: np.ndarray, points: np.ndarray, start: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Laplace's, at (genes x draws x size) points; and the coefficients at each gene's first."""
    n_draws = points.shape[1]
    flat, owners = points.reshape(len(genes) * n_draws, -1), np.repeat(genes, n_draws)
    values, coefficients = family.log_prior(flat), start[:, owners]
    for chunk in runs_of(table, owners):
        problems = Problems(table, family, owners[chunk], family.parameters(flat[chunk]))
        normal = approximate(problems, coefficients[:, chunk], tolerance)
        values[chunk] += normal.log_evidence
        coefficients[:, chunk] = normal.coefficients
    return values.reshape(-1, n_draws), coefficients[:, ::n_draws]


def find_mode(table: Table, family: Family, point: np.ndarray, coefficients: np.ndarray, gain: float) -> Mode:
    """Newton's method on finite differences, as the coefficients are integrated out."""
    size, coefficients = family.size, coefficients.copy()
    axes = np.eye(size)
    pairs = [axes[first] + axes[second] for first, second in combinations(range(size), 2)]
    stencil = _DIFFERENCE * np.vstack([np.zeros(size), axes, -axes, *pairs])
    first, second = np.triu_indices(size, 1)

    def evaluate(genes: np.ndarray, points: np.ndarray) -> Evaluation:
        # Settling the centre first lets the points round it start next to their answers.
        middle, coefficients[:, genes] = log_posterior(
            table, family, genes, points[:, None], coefficients, _TOLERANCE
        )
        rises = np.zeros((len(genes), 0))
        if size:
            around = points[:, None] + stencil[1:]
            rises = log_posterior(table, family, genes, around, coefficients, _TOLERANCE)[0] - middle
        up, down, across = np.split(rises, [size, 2 * size], axis=1)
        curvature = -(up + down)[:, :, None] * axes
        curvature[:, first, second] = curvature[:, second, first] = up[:, first] + up[:, second] - across
        return Evaluation(
            middle[:, 0], (up - down) / (2 * _DIFFERENCE), curvature / _DIFFERENCE**2, np.zeros(len(genes))
        )

    found = maximize(evaluate, point, np.ones(size), Stopping(gain, max_steps=30, trust_flat=True))
    return Mode(found.parameters, found.value, found.last.curvature, coefficients, found.converged)
