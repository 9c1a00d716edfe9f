"""Corrections of a comparison's p-values that pool information across genes."""

import numpy as np
from scipy import special

N_DECILES = 10
#: Genes with a smaller z tell how unequal the sides' variances are.
MAX_NULL_Z = 3.5
#: Ties below this p-value cost no discovery.
MAX_TIED_PVALUE = 1e-12


def assign_deciles(n_detected: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.quantile(n_detected, np.arange(1, N_DECILES) / N_DECILES), n_detected)


def compute_pvalue_weights(
    relative_variances: np.ndarray, n_detected: np.ndarray, n_cells: int
) -> np.ndarray:
    """Weights of mean 1 within each decile of detection, from variances that have not seen the labels.

    A real change inflates a gene's variance, and permutation holds that against it: the more, the fewer its counts.
    Among a dozen samples the permutations are so few that only a large variance can make a discovery.
    """
    deciles, weights = assign_deciles(n_detected), np.ones(len(n_detected))
    slopes = 3 / np.sqrt(n_detected + 10) + (14 / n_cells) ** 2
    for decile in np.unique(deciles):
        genes = np.flatnonzero(deciles == decile)
        # Rounding ties the genes that differ only by rounding error, and ties get their mean rank.
        _, codes, sizes = np.unique(
            relative_variances[genes].round(9), return_inverse=True, return_counts=True
        )
        normal_scores = special.ndtri((np.cumsum(sizes) - sizes / 2) / len(genes)).clip(-1.75, 1.75)[codes]
        tilted = special.softmax(slopes[genes] * (normal_scores - slopes[genes] / 2)).clip(0.1 / len(genes))
        weights[genes] = tilted / tilted.mean()
    return weights


def compute_min_log_pvalues(side_sizes: np.ndarray) -> np.ndarray:
    """The log probability of a single labelling, for (comparisons x 2) `side_sizes`.

    Genes that separate the sides completely tie there, and so rank by fold change rather than by their weights.
    """
    group, reference = side_sizes.T
    log_pvalues = special.betaln(group + 1, reference + 1) + np.log1p(group + reference)
    return log_pvalues.clip(max=np.log(MAX_TIED_PVALUE))


def estimate_variance_inflation(
    z: np.ndarray, variance_ratios: np.ndarray, families: np.ndarray
) -> np.ndarray:
    """Welch's variance ratio where it is clearly above 1, as a mean over each family of tests, numbered from 0.

    The cells of a small side that varies more than the other are not exchangeable with them.
    """
    is_null = (z < MAX_NULL_Z) & (z != 0)
    null_ratios = variance_ratios * is_null
    count, total, squares = (
        np.bincount(families, values).clip(1e-300) for values in (is_null, null_ratios, null_ratios**2)
    )
    excess = (total / count - 1) * (count > 1)
    noise = (squares / count - (total / count) ** 2).clip(0) / count
    return 1 + (excess - 4 * noise / excess.clip(1e-300)).clip(0)[families]
