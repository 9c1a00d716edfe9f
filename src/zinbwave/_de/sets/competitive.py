"""Whether a set's genes rank above other genes that are as abundant, by more than their correlation explains."""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special, stats

from ..._numerics.pvalues import f_log_sf, signed_z
from ..._numerics.strata import Strata, indicators

#: The standard deviation of null z is 1 on average, but reaches this where a factor of the donors follows the groups.
MAX_NOISE_SPREAD = 1.5


class Enrichment(NamedTuple):
    """One set's result. `leading_edge` holds positions in the ranking, the most extreme first."""

    score: float
    normalised: float
    pvalue: float
    leading_edge: np.ndarray


def enrich(
    scores: np.ndarray, members: sparse.csc_array, strata: np.ndarray, inflation: np.ndarray, df: float
) -> list[Enrichment]:
    """`scores` fall from first to last, and `members` is (genes x sets). Each set's `inflation` rests on `df`."""
    codes = Strata.of(strata).codes
    in_strata, values = indicators(codes), np.zeros(len(scores))
    variance, noise = np.zeros((2, in_strata.shape[1]))
    for stratum in range(len(noise)):
        own = scores[codes == stratum]
        # By rank, so that no few genes carry a set. Where the z hardly vary, as in rare genes, they count less.
        normal = special.ndtri((stats.rankdata(own) - 0.5) / len(own))
        values[codes == stratum] = (normal - normal.mean()) * min(own.std(), 1)
        variance[stratum] = (values[codes == stratum] ** 2).sum() / max(len(own) - 1, 1)
        # What exceeds the spread of noise is the genes' true changes, which the cells do not correlate.
        noise[stratum] = 1 / max(stats.iqr(own, scale="normal") / MAX_NOISE_SPREAD, 1) ** 2
    inside = (in_strata.T @ members).toarray()
    weights = inside * (1 - inside / in_strata.sum(0)[:, None])
    # A set's correlated genes may well be its abundant ones, so rare genes' smaller variance does not lessen the excess.
    of_noise = (variance * noise) @ weights + noise @ weights * (inflation - 1)
    total = (of_noise + (variance * (1 - noise)) @ weights).clip(1e-300)
    sums, sizes = values @ members, members.sum(0)
    # As in Welch's test: markers of cell types vary more than other genes, so a set's own scatter counts if it is wider.
    scatter = (values**2 @ members - sums**2 / sizes) / (sizes - 1).clip(1)
    excess = (scatter * sizes / (variance @ inside).clip(1e-100)).clip(1)
    t = np.where(total > 1e-12, sums / np.sqrt(total * excess), 0)
    log_p = f_log_sf(t**2, 1, df / (of_noise / total).clip(1e-6) ** 2)  # Satterthwaite's df
    z = signed_z(log_p, t)
    found = []
    for index, positions in enumerate(np.split(members.indices, members.indptr[1:-1])):
        score, edge = _running_sum(scores, positions, z[index] >= 0)
        found.append(Enrichment(score, z[index], np.exp(log_p[index]), edge))
    return found


def _running_sum(scores: np.ndarray, positions: np.ndarray, rising: bool) -> tuple[float, np.ndarray]:
    """The extreme of GSEA's running sum on one side, and the genes that lead to it (Subramanian et al. 2005)."""
    ordered = positions if rising else positions[::-1]
    passed = (ordered if rising else len(scores) - 1 - ordered) - np.arange(len(ordered))
    climbed = np.cumsum(np.abs(scores[ordered]) + 1e-12)
    heights = climbed / climbed[-1] - passed / (len(scores) - len(ordered))
    return heights.max() * (1 if rising else -1), ordered[: heights.argmax() + 1]
