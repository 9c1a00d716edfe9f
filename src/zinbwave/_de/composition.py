"""The fold change that most genes share, which belongs to depth.

Depths are estimated from all genes, so when many genes move one way the rest seem to move back.
"""

import numpy as np

from .experiment import Experiment

MIN_GENES, MAX_GENES = 3, 1500
#: Among many cells, every second to fifth of those genes says as much.
ENOUGH_COUNTS, WIDEST_STEP = 4_000_000, 8
LARGEST_ERROR = 100.0
#: The spread of log fold changes that still counts as unchanged.
UNCHANGED_SD = 0.05
MAX_STEPS, LEAST_STEP = 100, 2e-5


def best_detected(experiment: Experiment) -> np.ndarray:
    """The genes whose fold changes are read."""
    counts = experiment.counts
    # Totals break ties, and all genes that still tie with the last are kept, so the order of the genes does not matter.
    ranking = (counts.n_detected + counts.gene_totals / (counts.gene_totals.max() + 1)) * experiment.is_gene
    cutoff = np.partition(ranking, -min(MAX_GENES, len(ranking)))[-min(MAX_GENES, len(ranking))]
    best = np.flatnonzero(ranking >= max(cutoff, 1))
    step = min(counts.n_detected[best].sum() // ENOUGH_COUNTS + 1, WIDEST_STEP * len(best) // MAX_GENES)
    return np.sort(best[np.argsort(-ranking[best], kind="stable")][:: max(step, 1)])


def shrink_to_zero(estimates: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The non-negative garrote: an estimate within two standard errors of 0 becomes 0, and a large one stays."""
    return estimates * (1 - 4 * variances / (estimates**2).clip(1e-100)).clip(0)


def composition_bias(changes: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """For each column of (genes x columns) log fold changes, the change of the majority, less its uncertainty."""
    usable = ((errors > 0) & (errors < LARGEST_ERROR)).T
    bias, enough = np.zeros(len(usable)), usable.sum(1) >= MIN_GENES
    values, variances = (
        np.where(usable, each.T, 1.0)[enough] for each in (changes, errors**2 + UNCHANGED_SD**2)
    )
    centre, variance = _spikes(values, variances, usable[enough])
    bias[enough] = shrink_to_zero(centre, variance)
    return bias


def _spikes(values: np.ndarray, variances: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """EM for a spike that holds at least half of each row's values, beside a slab with its own mean."""
    found, rows = np.zeros((2, len(values))), np.arange(len(values))
    centre = slab_mean = np.ma.median(np.ma.array(values, mask=~usable), 1).filled()[:, None]
    share, slab_variance = np.full_like(centre, 0.8), np.ones_like(centre)

    def average(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return (np.vecdot(terms, weights) / weights.sum(1))[:, None]

    for _ in range(MAX_STEPS):
        wide, last = variances + slab_variance, centre
        misfit = (values - centre) ** 2 / variances - (values - slab_mean) ** 2 / wide
        in_spike = 1 / (1 + (1 / share - 1) * np.sqrt(variances / wide) * np.exp((misfit / 2).clip(max=200)))
        share = average(in_spike, usable).clip(0.5, 0.99)
        precision, in_slab = usable * in_spike / variances, usable * ((1 - in_spike) / wide + 1e-200)
        centre, slab_mean = average(values, precision), average(values, in_slab)
        slab_variance = average((values - slab_mean) ** 2 - variances, in_slab / wide).clip(0.1)
        found[:, rows] = centre[:, 0], 1 / precision.sum(1)
        if not (moving := np.abs(centre - last)[:, 0] >= LEAST_STEP).any():
            break
        rows, values, variances, usable, centre, slab_mean, share, slab_variance = (
            each[moving]
            for each in (rows, values, variances, usable, centre, slab_mean, share, slab_variance)
        )
    return found
