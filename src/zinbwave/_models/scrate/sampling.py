"""Importance sampling on lattices, for a batch of posteriors of a few dimensions each."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

DEGREES_OF_FREEDOM = 4
#: A proposal counts as this many draws when it is matched to a sample.
_INERTIA = 2.0
#: In posterior standard deviations. Leaving out a cell widens the posterior, and its tails are long.
SCALE = 1.5
_BEND_PER_SKEWNESS, _MAX_BEND = 0.5, 0.6
_MEAN_ROUNDED = 1.35  # of sqrt(1 + z^2) for a standard normal z


class Proposal(NamedTuple):
    """Independent t variables, bent, mixed and shifted for each gene."""

    centre: np.ndarray
    covariance: np.ndarray
    bend: np.ndarray  # a variable's upper tail is stretched by 1 + bend, and its lower by 1 - bend

    def draw(self, n_draws: int, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(genes x draws x size) points, and their log densities up to a constant that depends only on the size."""
        size = self.centre.shape[1]
        uniform = (_lattice(n_draws, size) + shift[:size]) % 1
        standard = special.stdtrit(DEGREES_OF_FREEDOM, uniform.clip(1e-6, 1 - 1e-6))
        rounded, bend = np.hypot(standard, 1), self.bend[:, None]
        log_density = -(DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(standard**2 / DEGREES_OF_FREEDOM)
        log_density = log_density - np.log1p(bend * standard / rounded)
        bent = SCALE * (standard + bend * (rounded - _MEAN_ROUNDED))
        root = np.linalg.cholesky(self.covariance)
        log_density = log_density - np.log(np.einsum("gkk->gk", root))[:, None]
        return self.centre[:, None] + bent @ root.mT, log_density.sum(2)

    def matched(self, points: np.ndarray, weights: np.ndarray) -> Proposal:
        """Move to the moments of a weighted sample, the further the more effective draws it has."""
        centre = np.einsum("gs,gsk->gk", weights, points)
        centred = points - centre[:, None]
        trust = 1 / (1 + _INERTIA / effective_draws(weights))[:, None, None]
        covariance = trust * ((centred * weights[:, :, None]).mT @ centred) + (1 - trust) * self.covariance
        whitened = centred @ np.linalg.inv(np.linalg.cholesky(covariance)).mT
        skewness = np.einsum("gs,gsk->gk", weights, whitened**3)
        return Proposal(centre, covariance, (_BEND_PER_SKEWNESS * skewness).clip(-_MAX_BEND, _MAX_BEND))


@cache
def _lattice(n_points: int, size: int) -> np.ndarray:
    """The Korobov lattice in the unit cube that best integrates smooth periodic functions.

    A t's tails outlast the posterior's, so the weights vanish on the cube's faces and are such a function.
    """

    def points(multiplier: int) -> np.ndarray:
        generator = np.array([pow(multiplier, power, n_points) for power in range(size)])
        return np.outer(np.arange(n_points), generator) % n_points / n_points

    def error(lattice: np.ndarray) -> float:
        return float((1 + 6 * (lattice**2 - lattice + 1 / 6)).prod(1).sum().round(8))

    return min(map(points, range(1, n_points // 2 + 2, 2)), key=error)


def effective_draws(weights: np.ndarray) -> np.ndarray:
    return 1 / (weights**2).sum(-1)


def pareto_k(weights: np.ndarray) -> np.ndarray:
    """The shape of a generalised Pareto tail fitted to the largest weights of each row.

    This is the estimate of Zhang and Stephens (2009), shrunk to 0.5 as in Vehtari et al. (2024).
    """
    n_draws = weights.shape[1]
    n_tail = int(np.ceil(min(n_draws / 5, 3 * np.sqrt(n_draws))))
    top = np.sort(weights, axis=1)[:, -n_tail - 1 :]
    excess = np.maximum(top[:, 1:] - top[:, :1], 1e-100)
    n_grid = 30 + int(np.sqrt(n_tail))
    steps = 1 - np.sqrt(n_grid / (np.arange(n_grid) + 0.5))
    grid = 1 / excess[:, -1:] + steps / (3 * excess[:, int(n_tail / 4 + 0.5) - 1, None])
    shapes = np.log1p(-grid[:, :, None] * excess[:, None]).mean(2)
    with np.errstate(invalid="ignore", divide="ignore"):
        profile = np.nan_to_num(n_tail * (np.log(-grid / shapes) - shapes - 1), nan=-np.inf)
    best = (special.softmax(profile, axis=1) * grid).sum(1, keepdims=True)
    return (np.log1p(-best * excess).sum(1) + 5) / (n_tail + 10)


def quantiles(values: np.ndarray, weights: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
    """(levels x genes), from each gene's weighted draws."""
    order = values.argsort(1)
    values, weights = (np.take_along_axis(part, order, 1) for part in (values, weights))
    below = weights.cumsum(1) - weights / 2
    # Each gene gets a stretch of the axis to itself, so that one interpolation serves all.
    lanes = 2.0 * np.arange(len(values))[:, None]
    wanted = np.clip(levels, below[:, :1], below[:, -1:])
    return np.interp(wanted + lanes, (below + lanes).ravel(), values.ravel()).T
