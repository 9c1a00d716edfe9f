"""Moment estimates of each gene's NB from its positive counts alone."""

from functools import partial

import numpy as np
from scipy import sparse

from ..._matrix.counts import Counts
from ..._matrix.walk import join_rows, take_rows, walk
from ..glm.moments import moment_dispersion, nb_moments

#: Well-measured genes settle sooner. Those with little but ones never do, and drift slowly from their start.
N_ROUNDS = 15


def detection_probability(mu: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
    """That an NB count is positive."""
    return -np.expm1(-np.log1p(mu * dispersion) / dispersion)


def truncated_moments(counts: Counts) -> tuple[np.ndarray, np.ndarray]:
    """Rates and dispersions from the positive counts alone (Van den Berge et al. 2018, Eq. 5).

    A positive count's moments are the NB's over its probability of being positive. So each round scales
    them by that probability, and matches the NB's again. Eq. 5 adds up raw counts, which lets the few
    deepest cells decide and often finds no dispersion at all; here each is divided by 1 + its mean.
    """
    start, cell_totals = nb_moments(counts), counts.cell_totals

    def of_genes(part: slice, piece: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
        values, totals, sizes = (
            piece.data.astype(np.float64),
            cell_totals[piece.indices],
            np.diff(piece.indptr),
        )
        sums = partial(np.add.reduceat, indices=piece.indptr[:-1])  # every gene has a positive count
        rate, dispersion = take_rows(start, part)
        for _ in range(N_ROUNDS):
            mu = rate.repeat(sizes) * totals
            weight = 1 / (1 + mu)
            scaled = weight * values * detection_probability(mu, dispersion.repeat(sizes))
            exposure = weight * totals
            rate = sums(scaled) / sums(exposure)
            dispersion = moment_dispersion(sums(scaled * weight * (values - 1)), rate**2 * sums(exposure**2))
        return rate, dispersion

    return join_rows(walk(of_genes, counts.transposed))
