"""How much the correlation of a set's genes inflates the variance of their mean z (Wu and Smyth 2012).

No matrix of correlations is formed: the variance of a weighted sum of genes is that of each cell's own sum.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._matrix.csr import with_values
from ..._matrix.walk import DENSE_ENTRIES, walk
from ..._numerics.strata import indicators

#: Genes are compared within strata of abundance: at most so many, of at least so many genes.
MAX_STRATA, MIN_STRATUM_GENES = 20, 250
#: camera's default correlation, and the degrees of freedom that it counts for beside the measured one.
ASSUMED_CORRELATION, PRIOR_DF = 0.01, 8


class Replicates(NamedTuple):
    """The cells or summed samples behind some tests."""

    matrix: sparse.csr_array
    rows: np.ndarray  # those of the matrix; the other fields go with these
    depth: np.ndarray | None  # None if the values are normalised already
    design: sparse.csr_array  # what the tests adjust for; its columns may repeat each other
    groups: sparse.csr_array  # (rows x tests) members, whose own mean is no noise in that test
    weights: np.ndarray | None = None  # the rows' precisions; `groups` must then be empty


class Inflation(NamedTuple):
    """Of each set's variance, over that of independent genes."""

    factors: np.ndarray  # (tests x sets)
    sizes: np.ndarray  # of the sets, in the genes that it rests on
    df: float
    strata: np.ndarray  # of the genes


def assume_inflation(members: sparse.csr_array, n_tests: int) -> Inflation:
    sizes = members.sum(0)
    factors = np.tile(1 + (sizes - 1) * ASSUMED_CORRELATION, (n_tests, 1))
    return Inflation(factors, sizes, np.inf, np.zeros(members.shape[0], int))


def moderate_inflation(measured: Inflation) -> Inflation:
    """Return the posterior under a scaled inverse chi-square prior at the assumed correlation.

    A few donors leave one or two df, at which no t statistic is significant. The prior adds df, and may raise a
    factor but not lower it: sets of truly co-regulated genes lie far above it.
    """
    prior = 1 + (measured.sizes - 1) * ASSUMED_CORRELATION
    posterior = (measured.df * measured.factors + PRIOR_DF * prior) / (measured.df + PRIOR_DF)
    return measured._replace(factors=np.maximum(measured.factors, posterior), df=measured.df + PRIOR_DF)


def measure_inflation(
    replicates: Replicates, genes: np.ndarray, members: sparse.csr_array
) -> Inflation | None:
    """`members` is (genes x sets), and `genes` are columns of the matrix, or -1. None if no gene is left to vary."""
    residuals = _Residuals(replicates)
    spread, abundance = (np.append(each, 0)[genes] for each in residuals.summarize_genes())
    if residuals.df < 1 or not (varying := spread > 0).any():
        return None
    strata = _assign_strata(abundance, varying)
    members, in_strata = members[varying], indicators(strata[varying] - 1)
    scaling = sparse.csr_array(
        (1 / spread[varying], (genes[varying], np.arange(varying.sum()))),
        (replicates.matrix.shape[1], varying.sum()),
    )
    inside = (in_strata.T @ members).toarray()
    fractions = inside / in_strata.sum(0).clip(1)[:, None]
    variance = residuals.compute_sums_of_squares(scaling @ members, (scaling @ in_strata), fractions)
    independent = (inside * (1 - fractions)).sum(0)
    return Inflation((variance / independent.clip(1e-9)).clip(1), members.sum(0), residuals.df, strata)


def _assign_strata(abundance: np.ndarray, varying: np.ndarray) -> np.ndarray:
    """Genes of which the cells say nothing are stratum 0."""
    n_strata = np.clip(varying.sum() // MIN_STRATUM_GENES, 1, MAX_STRATA)
    edges = np.unique(np.quantile(abundance[varying], np.arange(1, n_strata) / n_strata, method="lower"))
    return np.where(varying, 1 + np.searchsorted(edges, abundance), 0)


class _Residuals:
    """Of log-normalised values from the design. They are dense, so only their sums of squares are formed."""

    def __init__(self, replicates: Replicates) -> None:
        self._row_factors = (
            np.ones(len(replicates.rows)) if replicates.weights is None else np.sqrt(replicates.weights)
        )
        design = replicates.design.multiply(self._row_factors[:, None]).tocsr()
        self._replicates = replicates._replace(design=design)
        norms = np.sqrt(design.power(2).sum(0)).clip(1e-100)
        values, vectors = np.linalg.eigh((design.T @ design).toarray() / np.outer(norms, norms))
        is_independent = values > 1e-10 * values.max()
        self._whitening = (vectors[:, is_independent] / np.sqrt(values[is_independent])).T / norms
        self.df = len(replicates.rows) - int(is_independent.sum())
        depth = replicates.depth
        self._scale = None if depth is None else np.exp(np.log(depth).mean()) / depth

    def summarize_genes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each column's root sum of squares, and its abundance."""
        matrix, rows, _, design, *_ = self._replicates

        def sum_chunk(row_slice: slice, chunk: sparse.csr_array) -> tuple[np.ndarray, sparse.coo_array]:
            values = self._normalize_chunk(row_slice, chunk)
            sums = [
                np.bincount(chunk.indices, each, chunk.shape[1]) for each in (values.data**2, values.data)
            ]
            return np.array(sums), (design[row_slice].T.tocsr() @ values).tocoo()

        sums, along = np.zeros((2, matrix.shape[1])), np.zeros((design.shape[1], matrix.shape[1]))
        for chunk_sums, products in walk(sum_chunk, matrix, rows):
            sums += chunk_sums
            along[products.coords] += products.data
        left = sums[0] - ((self._whitening @ along) ** 2).sum(0)
        return np.sqrt(np.where(left > 1e-9 * sums[0], left, 0)), sums[1]

    def compute_sums_of_squares(
        self, weights: sparse.csr_array, pooled: sparse.csr_array, fractions: np.ndarray
    ) -> np.ndarray:
        """(tests x sums) sums of squares, where the genes' weights are `weights - pooled @ fractions`."""
        matrix, rows, _, design, groups, _ = self._replicates
        n_sums, n_columns = weights.shape[1], design.shape[1]
        both, basis = sparse.hstack([weights, pooled], "csr"), sparse.hstack([design, groups], "csr")

        def sum_chunk(row_slice: slice, chunk: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            sums = (self._normalize_chunk(row_slice, chunk) @ both).toarray()
            sums, used = sums[:, :n_sums] - sums[:, n_sums:] @ fractions, np.unique(basis[row_slice].indices)
            return np.einsum("cs,cs->s", sums, sums), used, basis[row_slice][:, used].T @ sums

        squares, along = np.zeros(n_sums), np.zeros((basis.shape[1], n_sums))
        row_size = max(n_sums, np.diff(matrix.indptr)[rows].mean())
        for chunk_sums, used, products in walk(
            sum_chunk, matrix, rows, row_size=row_size, limit=DENSE_ENTRIES // 4
        ):
            squares += chunk_sums
            along[used] += products
        fitted = self._whitening @ along[:n_columns]
        of_groups = (groups.T @ design) @ self._whitening.T
        left = groups.sum(0) - (of_groups**2).sum(1)
        shifts = (along[n_columns:] - of_groups @ fitted) ** 2 / np.where(left > 1e-6, left, np.inf)[:, None]
        lost = np.where(left > 1e-6, self.df / max(self.df - 1, 1), 1)[:, None]
        return (squares - (fitted**2).sum(0) - shifts) * lost

    def _normalize_chunk(self, row_slice: slice, chunk: sparse.csr_array) -> sparse.csr_array:
        values, row_sizes = chunk.data.astype(np.float64), np.diff(chunk.indptr)
        if self._scale is not None:
            values = np.log1p(values * np.repeat(self._scale[row_slice], row_sizes))
        return with_values(chunk, values * np.repeat(self._row_factors[row_slice], row_sizes))
