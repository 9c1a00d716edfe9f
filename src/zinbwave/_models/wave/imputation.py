"""Fill a cell's zeros from its nearest neighbours, as far as they have more zeros than an NB explains.

The fit alone cannot do this: to a model without the cell types, a marker's true zeros are dropouts.
"""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from ..._matrix.counts import Counts
from ..._matrix.walk import chunks
from ..size_factors import most_variable
from .fitted_values import mu_and_pi
from .model import WaveModel
from .start import principal_components

#: A cell has a fifth of all cells as neighbours, up to this many. They are sought among at most `MAX_SOURCES`.
MAX_NEIGHBOURS, MAX_SOURCES = 30, 20_000
N_COMPS, N_GENES = 10, 1000
#: With so many positive counts among the neighbours, at most half of their counts can be excess zeros.
HALF_TRUSTED = 3
SHARE_STEPS = 8


def rough_embedding(counts: Counts, model: WaveModel) -> np.ndarray:
    """For want of latent factors: principal components of the variable genes, free of the design."""
    cells = model.fitted_cells & (counts.cell_totals > 0)
    counts = counts.subset(cells)
    genes = most_variable(counts, N_GENES)
    n_comps, points = min(N_COMPS, counts.n_cells - 1, genes.sum() - 1), np.zeros((len(cells), N_COMPS))
    if n_comps > 0:
        mean, rng = model.subset(cells, genes).links[0], np.random.default_rng(0)
        found = principal_components(counts.subset(genes=genes), mean, n_comps, rng)
        points[cells, :n_comps] = found * np.linalg.norm(found, axis=0)
    return points


def imputed_counts(counts: Counts, model: WaveModel, points: np.ndarray) -> np.ndarray:
    """(cells x genes) in single precision. `points` are the cells' positions."""
    values = np.full((counts.n_cells, counts.n_genes), np.nan, np.float32)
    if not (cells := model.fitted_cells).any():
        return values
    neighbours = _neighbours(points[cells])
    for genes in chunks(counts.n_genes, counts.n_cells):
        own = counts.transposed[genes].T.toarray()[cells]
        values[cells, genes] = np.where(own > 0, own, _fills(own, model.subset(cells, genes), neighbours))
    return values


def _neighbours(points: np.ndarray) -> sparse.csr_array:
    """A row of ones for each cell."""
    n_cells = len(points)
    sources = np.lexsort(points.T)[:: -(-n_cells // MAX_SOURCES)]
    size = int(np.clip(n_cells // 5, 1, MAX_NEIGHBOURS))
    nearest = sources[KDTree(points[sources]).query(points, size)[1]].ravel()
    parts = np.ones(len(nearest), np.float32), nearest, size * np.arange(n_cells + 1)
    return sparse.csr_array(parts, (n_cells, n_cells))


def _fills(counts: np.ndarray, model: WaveModel, neighbours: sparse.csr_array) -> np.ndarray:
    """The neighbours' NB mean at the cell's own depth, times the probability that its zero is in excess."""
    mu, pi = mu_and_pi(model)
    size, theta = int(neighbours.indptr[1]), np.exp(np.nan_to_num(model.log_theta)).astype(np.float32)
    mean, n_positive = neighbours @ counts.astype(np.float32) / size, neighbours @ np.float32(counts > 0)

    def nb_zero(mean: np.ndarray) -> np.ndarray:
        return np.exp(-theta * np.log1p(mean / theta))

    # Only zeros beyond one standard error count, and a few stray counts cannot vouch for many dropouts.
    chance = nb_zero(mean)
    zeros = 1 - n_positive / size - np.sqrt(chance * (1 - chance) / size)
    most, share = n_positive / (n_positive + HALF_TRUSTED), np.zeros_like(mean)
    for _ in range(SHARE_STEPS):
        share = np.clip((zeros - chance) / (1 - chance).clip(1e-6), 0, most)
        chance = nb_zero(mean / (1 - share))
    own_mu = mean / (1 - share) * np.minimum(mu / (neighbours @ mu / size).clip(1e-300), size)
    share = np.minimum(share, pi)
    return own_mu * share / (share + (1 - share) * nb_zero(own_mu)).clip(1e-300)
