"""Moment estimates of each gene's NB, whose mean is a rate times the cell's total count."""

import numpy as np

from ..._matrix.counts import Counts
from ..._matrix.walk import product

MIN_DISPERSION, MAX_DISPERSION = 1e-3, 1e3


def nb_moments(counts: Counts) -> tuple[np.ndarray, np.ndarray]:
    """Rates and dispersions from all counts, zeros included."""
    totals = counts.cell_totals
    rate = counts.gene_totals / totals.sum()
    moments = product(
        counts.transposed, np.ones(counts.n_cells), None, lambda values: values * (values - 1.0)
    )
    return rate, moment_dispersion(moments, rate**2 * (totals @ totals))


def moment_dispersion(factorial_moment: np.ndarray, mean_squares: np.ndarray) -> np.ndarray:
    """From E[Y (Y - 1)] = mu^2 (1 + dispersion)."""
    return np.clip(factorial_moment / mean_squares - 1, MIN_DISPERSION, MAX_DISPERSION)
