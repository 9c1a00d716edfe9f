"""Simulated UMI counts of any size. It needs only NumPy and SciPy."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse, special

CELLS_AT_A_TIME = 500


def labels(n_cells: int, n_groups: int) -> np.ndarray:
    return np.arange(n_cells) % n_groups


def pieces(n_cells: int, n_genes: int, n_groups: int = 2, seed: int = 0) -> Iterator[sparse.csr_array]:
    """Rows of ZINB counts, about 5% of them non-zero. In each group, 5% of the genes are changed.

    Genes differ in dispersion and inflation, and cells in depth and in their share of dropouts.
    """
    rng = np.random.default_rng(seed)
    changes = (rng.random((n_groups, n_genes)) < 0.05) * rng.normal(0, 1, (n_groups, n_genes))
    rates = np.exp(rng.normal(-4.2, 1.9, n_genes) + changes)
    theta, logit_pi = np.exp(rng.normal(1, 0.5, n_genes)), rng.normal(-2, 1, n_genes)
    all_groups = labels(n_cells, n_groups)
    for start in range(0, n_cells, CELLS_AT_A_TIME):
        groups = all_groups[start : start + CELLS_AT_A_TIME]
        depth, dropout = np.exp(rng.normal(0, 0.45, len(groups))), rng.normal(0, 0.5, len(groups))
        # The chance of a positive count is below mu, so most draws need no distribution function.
        tails = rng.random((len(groups), n_genes), np.float32)
        cells, genes = np.nonzero(
            tails < rates.astype(np.float32)[groups] * depth.astype(np.float32)[:, None]
        )
        draws, mu = 1 - tails[cells, genes].astype(float), rates[groups[cells], genes] * depth[cells]
        chance = np.exp(-theta[genes] * np.log1p(mu / theta[genes]))
        kept = (chance < draws) & (draws < 1)
        kept &= rng.random(len(cells)) > special.expit(dropout[cells] + logit_pi[genes])
        cells, genes = cells[kept].astype(np.int32), genes[kept].astype(np.int32)
        counts = _quantiles(draws[kept], chance[kept], mu[kept], theta[genes])
        yield sparse.csr_array((counts, (cells, genes)), tails.shape)


def _quantiles(draws: np.ndarray, chance: np.ndarray, mu: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Of NB distributions whose `chance` of a zero is below the draws."""
    counts, rows = np.zeros(len(draws), np.float32), np.arange(len(draws))
    left, share, count = draws - chance, mu / (mu + theta), 0
    while len(rows):
        chance = chance * share * (count + theta) / (count + 1)
        count, left = count + 1, left - chance
        counts[rows] = count
        on = (left > 0) & (chance > 1e-300)
        rows, left, chance, share, theta = rows[on], left[on], chance[on], share[on], theta[on]
    return counts
