"""Random draws for simulations."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from ..._matrix.walk import chunks

#: The paper's fold changes: this least one, plus an exponential variable of this mean.
LEAST_FOLD_CHANGE, MEAN_EXCESS_FOLD_CHANGE = 2.0, 2.0
#: Leaves room under the largest 32-bit integer for the Poisson draw.
MAX_RATE = 2e9
#: Changing this would change what a seed draws.
DRAWN_AT_ONCE = 2**22


def resample(n_items: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Positions at even steps from a random start, shuffled.

    Every item is equally likely, and sorted items keep their distribution far better than in independent draws.
    """
    return rng.permutation(
        ((rng.random() + np.arange(size)) * n_items / size).astype(int).clip(max=n_items - 1)
    )


def papers_fold_changes(size: int, rng: np.random.Generator) -> np.ndarray:
    return LEAST_FOLD_CHANGE + rng.exponential(MEAN_EXCESS_FOLD_CHANGE, size)


def balanced_signs(moved: np.ndarray, up_fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Random signs that are positive for about `up_fraction` of the genes, and of the counts `moved`.

    From the largest down, each gene leans towards making up for those before it. So at a half
    the groups' totals agree, and unchanged genes keep their share of them.
    """
    signs, owed = np.empty(len(moved)), 0.0
    for gene, chance in zip(np.argsort(-moved), rng.random(len(moved)), strict=True):
        up = chance * moved[gene] < up_fraction * moved[gene] + owed
        signs[gene], owed = 1 if up else -1, owed + (up_fraction - up) * moved[gene]
    return signs


def draw_zinb(
    n_cells: int,
    dispersion: np.ndarray,
    mu_and_pi: Callable[[slice], tuple[np.ndarray, np.ndarray]],
    rng: np.random.Generator,
) -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
    """Counts, and a mask of the entries that came from the point mass at zero, a few cells at a time."""
    counts, excess = [], []
    for cells in chunks(n_cells, len(dispersion), DRAWN_AT_ONCE):
        mu, pi = mu_and_pi(cells)
        dropped = rng.random(mu.shape) < pi
        rates = np.where(dropped, 0, rng.gamma(1 / dispersion, mu * dispersion))
        counts.append(sparse.csr_matrix(rng.poisson(np.minimum(rates, MAX_RATE)).astype(np.int32)))
        excess.append(sparse.csr_matrix(dropped))
    return sparse.vstack(counts, "csr"), sparse.vstack(excess, "csr")


def random_entries(shape: tuple[int, int], share: float, rng: np.random.Generator) -> sparse.csr_array:
    """A mask that holds each entry with the same probability."""
    rows = chunks(*shape)
    return sparse.vstack(
        [sparse.csr_array(rng.random((each.stop - each.start, shape[1])) < share) for each in rows], "csr"
    )
