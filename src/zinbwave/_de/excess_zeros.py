"""Whether excess zeros inflate the variance of the counts, which is what weights can win back."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from .._matrix.counts import Counts
from .._numerics.smoothing import interpolated_argmax
from .._numerics.strata import Strata, indicators, sample_evenly

#: Real UMI counts reach about 1.1, and reads start at 1.6.
MAX_UNWEIGHTED_INFLATION = 1.5
#: The sample: so many groups, and so many of each one's cells and genes.
N_GROUPS, MAX_CELLS, MAX_GENES = 3, 300, 300
#: A smaller group cannot tell the two dispersions apart. Without a larger one, all cells form one group.
MIN_GROUP_SIZE = 10
MIN_DETECTION_RATE = 0.25
N_DEPTH_BINS, N_NEWTON_STEPS = 6, 4
LOG_DISPERSIONS = np.linspace(-5.5, 3.5, 10)

#: Counts, and the ascending indices of some of their cells.
type CellGroup = tuple[Counts, np.ndarray]


def has_excess_zeros(groups: Sequence[CellGroup]) -> bool:
    return measure_variance_inflation(groups) > MAX_UNWEIGHTED_INFLATION


def list_largest_groups(counts: Counts, cells_by_group: Sequence[np.ndarray]) -> list[CellGroup]:
    largest = [cells for cells in sorted(cells_by_group, key=len)[-N_GROUPS:] if len(cells) >= MIN_GROUP_SIZE]
    return [(counts, cells) for cells in largest or [np.arange(counts.n_cells)]]


def measure_variance_inflation(groups: Sequence[CellGroup]) -> float:
    """The mean of (1 + phi m) / (1 + phi' m) over the well-detected genes of the largest groups.

    A gene has the mean count m. The common NB dispersion phi is fitted to all of a group's counts, and phi' to the
    positive ones alone.
    """
    largest = sorted(groups, key=lambda group: len(group[1]))[-N_GROUPS:]
    ratios = np.concatenate([_compute_variance_ratios(*group) for group in largest])
    return float(ratios.mean()) if len(ratios) else 1.0


def _compute_variance_ratios(counts: Counts, cells: np.ndarray) -> np.ndarray:
    cells = cells[counts.cell_totals[cells] > 0]
    cells = cells[sample_evenly(counts.cell_totals[cells], MAX_CELLS)]
    if len(cells) < 2:
        return np.zeros(0)
    sample = Counts(counts.take_cells(cells).matrix[:])
    genes = np.flatnonzero(sample.n_detected >= MIN_DETECTION_RATE * len(cells))
    if not len(genes := genes[sample_evenly(sample.gene_totals[genes], MAX_GENES)]):
        return np.zeros(0)
    values, depths = sample.take_genes(genes).matrix, sample.cell_totals
    bins = Strata.of(np.searchsorted(np.quantile(depths, np.arange(1, N_DEPTH_BINS) / N_DEPTH_BINS), depths))
    members, dense = indicators(bins.codes).T, values.toarray().astype(np.float64)
    totals, detected, depths = members @ dense, members @ np.sign(dense), bins.means(depths)[:, None]
    distinct, frequencies = np.unique(values.data, return_counts=True)
    theta = np.exp(-LOG_DISPERSIONS)[:, None]
    gamma_terms = (special.gammaln(distinct + theta) - special.gammaln(theta)) @ frequencies

    def fit_dispersion(sizes: np.ndarray, is_truncated: bool) -> float:
        profile = gamma_terms + _profile_likelihood(totals, sizes, depths, is_truncated)
        return np.exp(
            np.interp(interpolated_argmax(profile[None])[0], np.arange(len(profile)), LOG_DISPERSIONS)
        )

    means = dense.mean(0)
    return (1 + fit_dispersion(bins.sizes[:, None], False) * means) / (
        1 + fit_dispersion(detected, True) * means
    )


def _profile_likelihood(
    totals: np.ndarray, sizes: np.ndarray, depths: np.ndarray, is_truncated: bool
) -> np.ndarray:
    """The NB log-likelihood of (bins x genes) sums at each of `LOG_DISPERSIONS`, without its gamma functions.

    Each gene's rate is fitted by Fisher scoring.
    """
    phi = np.exp(LOG_DISPERSIONS)[:, None, None]
    rates = (totals.sum(0) - 0.9 * is_truncated * sizes.sum(0)) / (sizes * depths).sum(0)
    mu = np.broadcast_to(rates * depths, (len(phi), *totals.shape))
    for step in range(N_NEWTON_STEPS + 1):
        log_inflation = np.log(inflation := 1 + phi * mu)
        detection = -np.expm1(-log_inflation / phi) if is_truncated else 1.0
        if step < N_NEWTON_STEPS:
            mean = mu / detection
            score = ((totals - sizes * mean) / inflation).sum(1, keepdims=True)
            information = (sizes * mean * (inflation + mu - mean) / inflation**2).sum(1, keepdims=True)
            mu = mu * np.exp((score / information.clip(1e-12)).clip(-2, 2))
    terms = totals * (np.log(phi * mu) - log_inflation) - sizes * (log_inflation / phi + np.log(detection))
    return terms.sum((1, 2))
