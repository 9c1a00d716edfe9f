"""Sharing information across genes: local averages, interpolated maxima and a variance prior."""

from itertools import pairwise

import numpy as np
from scipy import interpolate

from .linalg import eliminate


def local_average(x: np.ndarray, values: np.ndarray, span: float) -> np.ndarray:
    """Tricube-weighted means of the columns of `values` over the nearest `span` of the x.

    As in Loader's locfit, they are exact at vertices and linear in between.
    """
    n_neighbours = int(len(x) * span + 1e-12)
    if n_neighbours < 2:
        return values
    vertices = _vertices(x, n_neighbours)
    kernel = _tricube(x, vertices, n_neighbours)
    means = kernel @ values / kernel.sum(1, keepdims=True)
    return np.column_stack([np.interp(x, vertices, column) for column in means.T])


def local_quadratic(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, span: float, at: np.ndarray
) -> np.ndarray:
    """Weighted local regression, exact at vertices, cubic in between and constant beyond the x."""
    n_neighbours = int(len(x) * span + 1e-12)
    if n_neighbours < 5 or np.ptp(x) == 0:
        return np.full(len(at), np.average(y, weights=weights))
    vertices = _vertices(x, n_neighbours)
    level, slope, _ = _polynomials(x, y, _tricube(x, vertices, n_neighbours) * weights, vertices, 2).T
    return interpolate.CubicHermiteSpline(vertices, level, slope)(at.clip(x.min(), x.max()))


def lowess(
    x: np.ndarray, y: np.ndarray, span: float, weights: np.ndarray | float = 1.0, rounds: int = 3
) -> tuple[np.ndarray, np.ndarray]:
    """Cleveland's robust local lines, at points no more than 1% of the range apart, to interpolate between.

    statsmodels' fails where one tied x fills the span, as genes with a single count can.
    """
    distinct, reach = np.unique(x), 0.01 * np.ptp(x)
    chosen = [0]
    while chosen[-1] < len(distinct) - 1:
        chosen.append(
            max(int(np.searchsorted(distinct, distinct[chosen[-1]] + reach, "right")) - 1, chosen[-1] + 1)
        )
    at = distinct[chosen]
    kernel = _tricube(x, at, min(max(int(len(x) * span + 1e-7), 2), len(x))) * weights
    fitted = _polynomials(x, y, kernel, at, 1)[:, 0]
    for _ in range(rounds):
        errors = np.abs(y - np.interp(x, at, fitted))
        if (cutoff := 6 * np.median(errors)) <= 1e-7 * np.abs(y).mean():
            break
        trust = (1 - np.minimum(errors / cutoff, 1) ** 2) ** 2
        fitted = _polynomials(x, y, kernel * (trust + 1e-12), at, 1)[:, 0]
    return at, fitted


def lowess_span(n_points: float, few: int, least: float, power: float = 1 / 3) -> float:
    """limma's: all of a `few` points, and a share that falls to the `least` among many."""
    return min(1.0, least + (1 - least) * (few / n_points) ** power)


def _vertices(x: np.ndarray, n_neighbours: int) -> np.ndarray:
    """Halve each interval while it is longer than 0.8 of the bandwidth at one of its ends."""
    bandwidths: dict[float, float] = {}
    added = {x.min(), x.max()}
    while added:
        bandwidths |= {at: np.partition(np.abs(x - at), n_neighbours - 1)[n_neighbours - 1] for at in added}
        added = {
            (left + right) / 2
            for left, right in pairwise(sorted(bandwidths))
            if right - left > 0.8 * max(min(bandwidths[left], bandwidths[right]), np.ptp(x) * 1e-6)
        }
    return np.array(sorted(bandwidths))


def _tricube(x: np.ndarray, at: np.ndarray, n_neighbours: int) -> np.ndarray:
    distance = np.abs(x - at[:, None])
    # The widening keeps the nearest points in when many of them are tied.
    reach = np.partition(distance, n_neighbours - 1)[:, n_neighbours - 1, None] * (1 + 1e-9) + 1e-12
    ratio = np.minimum(distance / reach, 1)
    rest = 1 - ratio * ratio * ratio
    return rest * rest * rest


def _polynomials(x: np.ndarray, y: np.ndarray, kernel: np.ndarray, at: np.ndarray, degree: int) -> np.ndarray:
    """Least squares in powers of x - at, under each row of weights."""
    distance, moments, products = x - at[:, None], [], []
    for _ in range(2 * degree + 1):
        moments.append(kernel.sum(1))
        products.append(kernel @ y)
        kernel = kernel * distance
    orders = np.arange(degree + 1)
    gram = np.column_stack(moments)[:, orders[:, None] + orders]
    # Among tied x, rounding alone would give a slope.
    gram[:, orders[1:], orders[1:]] += 1e-14 * gram[:, :1, 0]
    return eliminate(gram, np.column_stack(products)[:, orders]).solution


def interpolated_argmax(values: np.ndarray) -> np.ndarray:
    """Where a cubic spline through each row, at 0, 1, 2, ..., peaks beside the row's largest value."""
    n_rows, size = values.shape
    bends = values @ _second_derivative_operator(size).T
    rows, top = np.arange(n_rows), values.argmax(1)
    position, height = top.astype(np.float64), values[rows, top]
    for left in (np.maximum(top - 1, 0), np.minimum(top, size - 2)):
        start, bend, next_bend = values[rows, left], bends[rows, left], bends[rows, left + 1]
        linear = values[rows, left + 1] - start - (2 * bend + next_bend) / 6
        quadratic, cubic = bend / 2, (next_bend - bend) / 6
        with np.errstate(invalid="ignore", divide="ignore"):
            peak = linear / (np.sqrt(quadratic**2 - 3 * cubic * linear) - quadratic)
            value = start + peak * (linear + peak * (quadratic + peak * cubic))
        higher = (peak > 0) & (peak < 1) & (value > height)
        position, height = np.where(higher, left + peak, position), np.where(higher, value, height)
    return position


def spline_at(values: np.ndarray, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The height and slope of a cubic spline through each row, at 0, 1, 2, ..., at that row's position."""
    basis = interpolate.CubicSpline(np.arange(values.shape[1]), np.eye(values.shape[1]))
    return (basis(position) * values).sum(1), (basis(position, 1) * values).sum(1)


def _second_derivative_operator(size: int) -> np.ndarray:
    """With the ends of Forsythe, Malcolm and Moler: third derivatives from the outer four points."""
    identity = np.eye(size)
    first, third = np.diff(identity, 1, axis=0), np.diff(identity, 3, axis=0)
    continuity = identity[:-2] + 4 * identity[1:-1] + identity[2:]
    return np.linalg.solve(
        np.vstack([continuity, first[[0, -1]]]), np.vstack([6 * np.diff(identity, 2, axis=0), third[[0, -1]]])
    )


def natural_spline_basis(knots: np.ndarray, x: np.ndarray) -> np.ndarray:
    """A column for each knot; constant beyond them."""
    if len(knots) < 2:
        return np.ones((len(x), 1))
    return interpolate.CubicSpline(knots, np.eye(len(knots)), bc_type="natural")(x.clip(knots[0], knots[-1]))
