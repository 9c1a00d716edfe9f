"""Leave-one-out predictions given the hyperparameters, with the coefficients integrated out.

Each stratum's predictor is integrated by Gauss-Hermite quadrature against its own exact
likelihood; only what the other strata say of it is taken to be normal. With one stratum, nothing is.
"""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from .laplace import Hessian, approximate
from .problems import Problems, Rows

N_NODES = 7
#: Leaving out a cell may move its predictor this many standard deviations before the nodes miss it,
MAX_SHIFT = 2.5
#: or take this share of the predictor's precision.
MAX_LEVERAGE = 0.75
_LEAST_PRECISION = 1e-4  # below any prior's; only rounding gets there
_TOLERANCE = 0.15  # loose, as quadrature makes up for it


class Conditional(NamedTuple):
    """For each problem, or (rows x tiles) for a cell of each row."""

    log_evidence: np.ndarray  # Laplace's
    correction: np.ndarray  # what quadrature adds to it
    left_out: np.ndarray  # the log density of the count, given the other cells
    fitted: np.ndarray  # the same, given all cells
    means: np.ndarray  # (strata x problems): the mean of the count component at a typical depth
    relative_variance: np.ndarray  # of the average of those means


@cache
def _nodes() -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = hermegauss(N_NODES)
    return nodes[:, None, None], np.log(weights / weights.sum())[:, None, None]


def condition(problems: Problems, start: np.ndarray) -> Conditional:
    cells, normal = problems.table.cells, approximate(problems, start, _TOLERANCE)
    value, slope, curvature = normal.parabola
    hessian = Hessian(cells, curvature, problems.given.precision)
    centre, variance = cells.design @ normal.coefficients, hessian.predictor_variance()

    nodes, log_weights = _nodes()
    shifts = nodes * np.sqrt(variance)
    of_tiles, of_rows = zip(*problems.run(_at_nodes, problems.of_tiles(centre + shifts)), strict=True)
    log_mass = (
        log_weights + problems.by_stratum(of_tiles) - (value + shifts * (slope - curvature * shifts / 2))
    )
    peak = log_mass.max(0)
    mass = np.exp(log_mass - peak)
    correction = peak + np.log(mass.sum(0))
    mass /= mass.sum(0)

    blocks = problems.run(_predict, of_rows, *map(problems.of_tiles, (mass, centre)))
    at_centre, inverse_ratio, ratio, row_slope, row_curvature = problems.joined(blocks)
    at_centre += problems.free_of_rows()
    loss = np.log(inverse_ratio)
    leverage = variance.take(problems.slot) * row_curvature
    far = (leverage > MAX_LEVERAGE) | (
        variance.take(problems.slot) * row_slope**2 > (MAX_SHIFT * (1 - leverage)) ** 2
    )
    if far.any():
        others = np.array([-slope, 1 / variance - curvature])
        loss[far] = _normal_loss(
            problems, centre, others, np.nonzero(far)[1], row_slope[far], row_curvature[far]
        )
    means = (mass * np.exp(centre + shifts)).sum(0)
    shares = cells.depth_shares[:, None] * means
    direction = cells.transposed @ (shares / shares.sum(0))
    relative_variance = (hessian.solve(direction)[0] * direction).sum(0)
    return Conditional(
        normal.log_evidence,
        correction.sum(0),
        at_centre - loss,
        at_centre + np.log(ratio),
        means,
        relative_variance,
    )


def _normal_loss(
    problems: Problems,
    centre: np.ndarray,
    others: np.ndarray,
    tiles: np.ndarray,
    slope: np.ndarray,
    curvature: np.ndarray,
) -> np.ndarray:
    """How far some cells' log densities fall when their parabolas are taken out of a normal posterior.

    `others` is the slope and curvature that the prior and the other strata give each stratum. Its own
    are taken afresh at the centre, since a cell that is most of its stratum must cancel them exactly.
    """
    needed, position = np.unique(problems.problem[tiles], return_inverse=True)
    stratum = problems.slot[tiles] // len(problems)
    _, own_slope, own_curvature = problems.take(needed).derivatives(centre[:, needed])[:, stratum, position]
    other_slope, other_curvature = others[:, stratum, needed[position]]
    other_curvature = np.maximum(other_curvature, _LEAST_PRECISION)
    total_slope = other_slope + own_slope
    with_cell = other_curvature + np.maximum(own_curvature, 0)
    without = other_curvature + np.maximum(own_curvature - curvature, 0)
    return (
        (total_slope - slope) ** 2 / without - total_slope**2 / with_cell + np.log(with_cell / without)
    ) / 2


def _at_nodes(rows: Rows, nodes: jax.Array, *, inflated: bool) -> tuple[jax.Array, jax.Array]:
    """The log-likelihoods of the tiles, and of a cell of each row."""

    def at(node: jax.Array) -> tuple[jax.Array, jax.Array]:
        value = rows.terms(node, inflated)[0]
        return jnp.ones(len(value)) @ (value * rows.columns()[1]), value

    return jax.lax.map(at, nodes)


def _predict(
    rows: Rows, at_nodes: jax.Array, mass: jax.Array, centre: jax.Array, *, inflated: bool
) -> jax.Array:
    """A cell's log-likelihood at the centre, the posterior means of its ratios to that, and its derivatives."""
    value, slope, curvature = jax.lax.optimization_barrier(rows.terms(centre, inflated))
    ratios = jnp.exp(jnp.clip(at_nodes - value, -300, 300))
    return jnp.stack([value, sum(mass[:, None] / ratios), sum(mass[:, None] * ratios), slope, curvature])
