"""Each gene's sum of the NB's gamma functions, with its derivatives in log theta."""

import numpy as np
from numpy.polynomial import polynomial

from .._matrix.histogram import CountHistogram
from .likelihood import LOG_THETA_RANGE, gamma_part_derivatives

_KNOT_SPACING = 0.25
_KNOTS = np.arange(LOG_THETA_RANGE[0], LOG_THETA_RANGE[1] + _KNOT_SPACING / 2, _KNOT_SPACING)
_THETAS = np.exp(_KNOTS)
#: Maps a value, slope and second derivative at 0 and at 1 to the coefficients of their quintic.
_HERMITE = np.linalg.inv(
    [polynomial.polyval(at, polynomial.polyder(np.eye(6), order)) for at in (0, 1) for order in range(3)]
)


def gamma_derivatives(histogram: CountHistogram, genes: np.ndarray, log_theta: np.ndarray) -> np.ndarray:
    """The genes' totals of `gamma_part_derivatives`; quick if they share one theta."""
    if (log_theta == log_theta[:1]).all():
        return histogram.total(gamma_part_derivatives, genes, np.exp(log_theta))
    return tabulated_gamma_derivatives(histogram, genes, log_theta)


def tabulated_gamma_derivatives(
    histogram: CountHistogram, genes: np.ndarray, log_theta: np.ndarray
) -> np.ndarray:
    """Interpolated, as a gene of read counts has about as many distinct counts as cells.

    No gene's result depends on which others are asked for.
    """
    outside = ~((log_theta >= _KNOTS[0]) & (log_theta <= _KNOTS[-1]))
    position = np.where(outside, 0, (log_theta - _KNOTS[0]) / _KNOT_SPACING)
    knot = np.minimum(position.astype(int), len(_KNOTS) - 2)
    units = np.array([1, _KNOT_SPACING, -(_KNOT_SPACING**2)])
    ends = (
        histogram.table(gamma_part_derivatives, _THETAS)[genes[:, None], knot[:, None] + np.arange(2)] * units
    )
    quintic = _HERMITE @ ends.reshape(-1, 6).T
    derivatives = [
        polynomial.polyval(position - knot, polynomial.polyder(quintic, order), tensor=False)
        for order in range(3)
    ]
    found = np.column_stack(derivatives) / units
    if outside.any():
        found[outside] = histogram.total(gamma_part_derivatives, genes[outside], np.exp(log_theta[outside]))
    return found
