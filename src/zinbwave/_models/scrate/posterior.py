"""One model's posterior for a table of genes, by importance sampling round the hyperparameters' mode."""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..._matrix.walk import take_rows
from .conditional import Conditional, condition
from .families import Family
from .mode import Mode, log_posterior
from .problems import Problems, runs_of
from .sampling import Proposal, effective_draws, pareto_k
from .summaries import summarise
from .table import Table, first_of, largest

#: By the number of hyperparameters; the last serves for any more.
N_DRAWS = (1, 32, 64, 64, 128, 256)
MAX_PARETO_K = 0.7
MIN_EFFECTIVE_DRAWS = 12
#: Genes whose weights fail are sampled again, with these multiples of the draws.
ROUNDS = (1, 2, 8)
#: Pareto's k is estimated for this many of a gene's rows, those whose weights are most uneven.
N_CHECKED_ROWS = 6
_ROUGH_TOLERANCE = 0.15
_MAX_PROPOSAL_SD = 2.0


class Posterior(NamedTuple):
    """What is kept of a model's posteriors."""

    left_out: np.ndarray  # (tiles x rows): the log density of a count, given the other cells
    row_k: np.ndarray  # likewise, Pareto's k of the weights that gave it; -inf if not checked
    columns: dict[str, np.ndarray]  # a value for each gene
    means: np.ndarray  # (genes x strata): of the count component at a typical depth


def _n_draws(family: Family) -> int:
    return N_DRAWS[min(family.size, len(N_DRAWS) - 1)]


def _rough_sample(
    table: Table, family: Family, mode: Mode, proposal: Proposal, n_draws: int, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Draws and their log weights, with the coefficients integrated out by Laplace's method alone."""
    points, log_density = proposal.draw(n_draws, shift)
    genes = np.arange(table.n_genes)
    values, _ = log_posterior(table, family, genes, points, mode.coefficients, _ROUGH_TOLERANCE)
    return points, _finite(values) - log_density


def _proposal(table: Table, family: Family, mode: Mode, shift: np.ndarray) -> Proposal:
    """From the curvature at the mode, corrected by a pilot sample."""
    curvatures, directions = np.linalg.eigh(np.nan_to_num(mode.curvature))
    variances = 1 / np.maximum(curvatures, _MAX_PROPOSAL_SD**-2)
    first = Proposal(mode.point, (directions * variances[:, None]) @ directions.mT, np.zeros_like(mode.point))
    if not family.size:
        return first
    points, log_weights = _rough_sample(table, family, mode, first, _n_draws(family) // 2, shift)
    return first.matched(points, special.softmax(log_weights, axis=1))


def log_evidence(
    table: Table, family: Family, mode: Mode, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Comparable with `explore`'s column of that name, at a fraction of its cost; and its Pareto's k."""
    proposal, n_draws = _proposal(table, family, mode, shift), _n_draws(family)
    _, log_weights = _rough_sample(table, family, mode, proposal, n_draws, shift)
    k = pareto_k(special.softmax(log_weights, axis=1)) if family.size else np.full(table.n_genes, -np.inf)
    return _log_sum(log_weights)[0] - np.log(n_draws), k


def explore(table: Table, family: Family, mode: Mode, shift: np.ndarray) -> Posterior:
    """Sample each gene's hyperparameters until its weights pass, or the rounds run out."""
    genes, n_draws, proposal = (
        np.arange(table.n_genes),
        _n_draws(family),
        _proposal(table, family, mode, shift),
    )
    result = Posterior(
        np.empty(table.code.shape),
        np.empty(table.code.shape),
        {},
        np.empty((table.n_genes, table.cells.n_strata)),
    )
    for multiple in ROUNDS:
        points, log_density = proposal.draw(n_draws * multiple, shift)
        weights = np.empty(log_density.shape)
        for chunk in runs_of(table, genes, points.shape[1]):
            own, tiles = genes[chunk], table.tiles_of(genes[chunk])
            part, weights[chunk] = _sample(
                table, family, own, points[chunk], log_density[chunk], mode.coefficients
            )
            result.left_out[tiles], result.row_k[tiles], result.means[own] = (
                part.left_out,
                part.row_k,
                part.means,
            )
            for name, values in part.columns.items():
                result.columns.setdefault(name, np.empty(table.n_genes, values.dtype))[own] = values
        failed = ~result.columns["sampled_well"][genes]
        if not failed.any():
            break
        genes, proposal = genes[failed], take_rows(proposal, failed).matched(points[failed], weights[failed])
    return result


def _sample(
    table: Table,
    family: Family,
    genes: np.ndarray,
    points: np.ndarray,
    log_density: np.ndarray,
    start: np.ndarray,
) -> tuple[Posterior, np.ndarray]:
    """The posterior of a few genes, and the weights of their draws."""
    n_draws, sizes = points.shape[1], table.n_tiles[genes]
    # Draw by draw, so that the tiles of all problems make a (draws x tiles) array.
    flat, owners = points.swapaxes(0, 1).reshape(len(genes) * n_draws, -1), np.tile(genes, n_draws)
    parts = [
        condition(Problems(table, family, owners[run], family.parameters(flat[run])), start[:, owners[run]])
        for run in runs_of(table, owners)
    ]
    given = Conditional(*(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)))
    rough = _finite(given.log_evidence + family.log_prior(flat)).reshape(n_draws, -1) - log_density.T
    log_weights = special.log_softmax(_finite(rough + given.correction.reshape(n_draws, -1)), axis=0)
    weights, of_tiles = np.exp(log_weights.T), np.repeat(log_weights, sizes, axis=1)

    shape, n_cells = (-1, n_draws, sizes.sum()), table.rows[table.tiles_of(genes), 1]
    left_out_weights = of_tiles - given.left_out.reshape(shape)
    log_inverse, largest_share = _log_sum(left_out_weights)
    fitted, _ = _log_sum(of_tiles + given.fitted.reshape(shape))
    row_k, k = np.full(n_cells.shape, -np.inf), np.full(len(genes), np.nan)
    if family.size:
        _, tile, row = largest(np.where(n_cells > 0, largest_share.T, -np.inf), sizes, N_CHECKED_ROWS)
        row_k[tile, row] = pareto_k(special.softmax(left_out_weights[row, :, tile], axis=1))
        k = pareto_k(weights)

    means = given.means.reshape(-1, n_draws, len(genes)).T
    columns = {
        "log_evidence": _log_sum(rough.T)[0] - np.log(n_draws),
        "log_density": np.add.reduceat((n_cells * fitted.T).sum(1), first_of(sizes)),
        "n_draws": np.full(len(genes), n_draws),
        "pareto_k": k,
        "sampled_well": ~(k > MAX_PARETO_K) & (effective_draws(weights) >= min(MIN_EFFECTIVE_DRAWS, n_draws)),
        **summarise(family, points, weights, means, given.relative_variance.reshape(n_draws, -1).T),
    }
    return Posterior(-log_inverse.T, row_k, columns, np.einsum("gs,gsk->gk", weights, means)), weights


def _log_sum(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of a sum over the second axis, and its largest term's share."""
    peak = logs.max(1)
    total = np.exp(logs - peak[:, None]).sum(1)
    return peak + np.log(total), 1 / total


def _finite(values: np.ndarray) -> np.ndarray:
    """A draw that cannot be evaluated gets no weight."""
    return np.where(np.isfinite(values), values, -1e300)
