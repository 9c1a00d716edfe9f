"""Mix batches within each neighbourhood of an embedding.

A design takes out what a batch does to all its cells alike. What it does to one cell type is left, and
is taken out here by shifts within soft clusters, the idea of Harmony (Korsunsky et al. 2019). Each
round is a fixed map of a cell's position and level, so new cells can be moved in the same way.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from ..._matrix.walk import chunks

MAX_CELLS = 30_000
MAX_CLUSTERS, CELLS_PER_CLUSTER, CLUSTER_STEPS = 50, 40, 5
#: Each round's softness, in units of the mean squared distance of a cell from its nearest centre.
SOFTNESS = (2.0, 2.0, 2.0, 1.0, 1.0, 1.0)


class Alignment(NamedTuple):
    """The maps, with a first axis of rounds. The levels of all covariates are numbered in one run."""

    centres: np.ndarray  # x clusters x factors
    widths: np.ndarray
    shifts: np.ndarray  # x levels x clusters x factors

    def moved(self, points: np.ndarray, codes: Sequence[np.ndarray]) -> np.ndarray:
        """`codes` has each covariate's levels of the cells. Those of -1 are not moved for it."""
        points = points.copy()
        for cells in chunks(len(points), self.shifts[0, 0].size):
            for centres, width, shifts in zip(*self, strict=True):
                shares = _shares(points[cells], centres, width)
                for levels in codes:
                    points[cells] -= _shift_of_cells(shares, shifts, levels[cells])
        return points


def learn_alignment(points: np.ndarray, codes: Sequence[np.ndarray], rng: np.random.Generator) -> Alignment:
    n_levels, chosen = max(levels.max() for levels in codes) + 1, rng.permutation(len(points))[:MAX_CELLS]
    points, codes = points[chosen], [levels[chosen] for levels in codes]
    centres, rounds = _spread_centres(points, rng), []
    for softness in SOFTNESS:
        for _ in range(CLUSTER_STEPS):
            distances = _squared_distances(points, centres)
            members = _indicator(distances.argmin(1), len(centres))
            sizes = members.sum(1)[:, None]
            centres = np.where(sizes > 0, members @ points / sizes.clip(1), centres)
        width = max(softness * distances.min(1).mean(), 1e-12)
        shares, shifts = _shares(points, centres, width), np.zeros((n_levels, *centres.shape), np.float32)
        for levels in codes:
            own = _level_shifts(points, shares, _indicator(levels, n_levels))
            shifts += own
            points = points - _shift_of_cells(shares, own, levels)
        rounds.append((centres, width, shifts))
    return Alignment(*map(np.array, zip(*rounds, strict=True)))


def _spread_centres(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cells drawn as in k-means++, which gives a rare type a centre of its own."""
    centres, nearest = [points[0]], np.full(len(points), np.inf)
    for _ in range(min(len(points) // CELLS_PER_CLUSTER, MAX_CLUSTERS) - 1):
        nearest = np.minimum(nearest, ((points - centres[-1]) ** 2).sum(1) + 1e-30)
        centres.append(points[rng.choice(len(points), p=nearest / nearest.sum())])
    return np.array(centres)


def _level_shifts(points: np.ndarray, shares: np.ndarray, members: sparse.csr_array) -> np.ndarray:
    """(levels x clusters x factors): how far a level's cells lie from a cluster's middle, shrunk as a random effect."""
    sizes = (members @ shares).clip(1e-12)
    middles, parts = shares.T @ points / sizes.sum(0)[:, None], sizes / sizes.sum(0)
    totals = np.stack([members @ (shares * factor[:, None]) for factor in points.T], -1)
    gaps = totals / sizes[..., None] - middles
    # By chance alone a gap has this square, and what the gaps have beyond it is the variance of true shifts.
    spread = (shares * _squared_distances(points, middles)).sum(0) / sizes.sum(0)
    chance = spread * (members @ shares**2) / sizes**2 * (1 - parts)
    true = max((sizes * ((gaps**2).sum(2) - chance)).sum() / len(points), 0)
    return (gaps * (true / (true + spread / sizes + 1e-30))[..., None]).astype(np.float32)


def _shift_of_cells(shares: np.ndarray, shifts: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.where(levels[:, None] >= 0, (shares[:, None] @ shifts[levels])[:, 0], 0)


def _shares(points: np.ndarray, centres: np.ndarray, width: float) -> np.ndarray:
    return special.softmax(-_squared_distances(points, centres) / width, axis=1)


def _squared_distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return ((points**2).sum(1)[:, None] - 2 * points @ centres.T + (centres**2).sum(1)).clip(0)


def _indicator(codes: np.ndarray, size: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))), (size, len(codes)))
