"""Moment estimates of NB dispersions, shrunk to a trend in abundance.

A moment estimate gives the right variance, mu + phi * mu^2, for any mixture of Poisson distributions.
"""

import numpy as np

from ..._models.glm.dispersion import GRID

#: The prior's standard deviation equals its mean, as with a chi-square on so many degrees of freedom.
PRIOR_DF = 2.0
#: The trend is linear between at most so many knots, each with at least so many genes.
MAX_KNOTS, GENES_PER_KNOT = 12, 50
TREND_ITERATIONS = 5
#: An estimate enters the trend as at most so many standard deviations above it.
MAX_TREND_DEVIATION = 3.0


def estimate_moments(
    excess_squares: np.ndarray, expected_squares: np.ndarray, means: np.ndarray
) -> np.ndarray:
    """Solve sum(v * ((y - mu)^2 - y - phi * mu^2)) = 0, with v = (1 + phi * mu)^-2, from (bins x genes) sums."""
    dispersion = np.ones(means.shape[1])
    for _ in range(2):
        weights = 1 / np.square(1 + dispersion.clip(0.01) * means)
        excess, expected = (
            np.einsum("bg,bg->g", weights, sums) for sums in (excess_squares, expected_squares)
        )
        dispersion = excess / expected.clip(1e-300)
    return dispersion


def shrink_dispersions(
    estimates: np.ndarray, means: np.ndarray, n_cells: np.ndarray, abundance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the trend in `abundance`, and each gene's linear Bayes estimate."""
    n_knots = int(np.clip(len(means) // GENES_PER_KNOT, 1, MAX_KNOTS))
    knots = np.unique(np.quantile(abundance, (np.arange(n_knots) + 0.5) / n_knots))
    left, fraction = np.divmod(np.interp(abundance, knots, np.arange(len(knots))), 1)
    left, right = left.astype(int), np.minimum(left + 1, len(knots) - 1).astype(int)

    def sum_by_knot(values: np.ndarray) -> np.ndarray:
        upper = values * fraction
        return np.bincount(left, values - upper, len(knots)) + np.bincount(right, upper, len(knots))

    def compute_variances(trend: np.ndarray) -> np.ndarray:
        return 2 * (1 + trend) * (1 / means.clip(1e-50) + trend) ** 2 / n_cells.clip(1e-50)

    trend = np.full(len(means), np.clip(np.median(estimates[means >= np.median(means)]), 0.01, GRID[-1]))
    for _ in range(TREND_ITERATIONS):
        weights = 1 / (compute_variances(trend) + trend**2)
        bounded = weights * np.minimum(estimates, trend + MAX_TREND_DEVIATION / np.sqrt(weights))
        # One pseudo-gene at the overall mean holds a knot whose genes are too rare to inform it.
        overall = max(bounded.sum() / weights.sum(), GRID[0])
        knot_values = (sum_by_knot(bounded) + 1 / overall) / (sum_by_knot(weights) + 1 / overall**2)
        knot_values = knot_values.clip(GRID[0], GRID[-1])
        trend = knot_values[left] + fraction * (knot_values[right] - knot_values[left])
    variances = compute_variances(trend)
    data_weight = trend**2 / (variances + trend**2)
    # The prior is positive, so the estimate stays above half its posterior standard deviation.
    floor = np.sqrt(data_weight * variances) / 2
    return trend, np.maximum(trend + data_weight * (estimates - trend), floor).clip(GRID[0])
