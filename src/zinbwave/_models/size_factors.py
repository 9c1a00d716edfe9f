"""Size factors, and counts scaled by them."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from .._matrix.counts import Counts
from .._matrix.walk import chunks, join_rows, product, transposed_product, walk

RATIO_TRIM = 0.3
ABUNDANCE_TRIM = 0.05

#: The trend of variance on mean has a knot for so many genes, and counts as no less than this.
TREND_GENES, LEAST_TREND = 200, 0.01


def log_normalised(counts: Counts) -> sparse.csr_array:
    """log(1 + counts), with every cell scaled to the median total."""
    return _log_scaled(counts.matrix, _to_median(counts))


def _to_median(counts: Counts) -> np.ndarray:
    return np.median(counts.cell_totals) / counts.cell_totals.clip(1)


def _log_scaled(matrix: sparse.csr_array, scales: np.ndarray) -> sparse.csr_array:
    values = np.log1p(matrix.data * np.repeat(scales, np.diff(matrix.indptr)))
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def most_variable(counts: Counts, n_genes: int) -> np.ndarray:
    """A mask of the genes whose log-normalised counts vary most, beyond those of genes of like mean.

    Variance alone would choose the abundant genes, and its ratio to the trend the nearly absent ones.
    """
    scales = _to_median(counts)

    def moments(cells: slice, piece: sparse.csr_array) -> np.ndarray:
        logged = _log_scaled(piece, scales[cells])
        return np.array([np.bincount(logged.indices, logged.data**power, counts.n_genes) for power in (1, 2)])

    mean, square = sum(walk(moments, counts.matrix), np.zeros((2, 1))) / counts.n_cells
    variance = square - mean**2
    bins = np.array_split(np.argsort(mean, kind="stable"), max(counts.n_genes // TREND_GENES, 1))
    knots = np.array([(0, 0), *((np.median(mean[each]), np.median(variance[each])) for each in bins)])
    trend = np.interp(mean, *knots.T)
    excess = (variance - trend) / np.sqrt(trend + LEAST_TREND)
    return np.isin(np.arange(counts.n_genes), np.argsort(-excess, kind="stable")[:n_genes])


def poscounts_factors(counts: Counts) -> np.ndarray:
    """Each cell's median ratio to the genes' geometric means, over its positive counts (Love et al. 2014).

    A geometric mean takes a zero for a one. The factors have a geometric mean of 1.
    """
    logarithm = partial(np.log, dtype=np.float64)
    log_means = transposed_product(counts.matrix, np.ones(counts.n_cells), None, logarithm) / counts.n_cells

    def of_cells(_: slice, piece: sparse.csr_array) -> np.ndarray:
        sizes = np.diff(piece.indptr)
        ordered = _sorted_rows(logarithm(piece.data) - log_means[piece.indices], piece.indptr)
        return np.take_along_axis(ordered, np.column_stack([(sizes - 1) // 2, sizes // 2]), axis=1).mean(1)

    medians = join_rows(walk(of_cells, counts.matrix, row_size=4 * np.diff(counts.matrix.indptr).max()))
    return np.exp(medians - medians.mean())


def tmm_factors(counts: Counts) -> np.ndarray:
    """The trimmed means of M values (Robinson and Oshlack 2010), with a geometric mean of 1.

    A cell's effective depth is its total times its factor. A cell that shares no gene with
    the reference cell keeps its total.
    """
    totals = counts.cell_totals
    reference = _reference_cell(counts)
    row = counts.matrix[[reference]]
    genes, reference_counts = row.indices, row.data.astype(np.float64)

    def of_cells(cells: slice, piece: sparse.csr_array) -> np.ndarray:
        return _trimmed_mean_ratio(piece[:, genes], totals[cells], reference_counts, totals[reference])

    log_factors = join_rows(walk(of_cells, counts.matrix, row_size=4 * row.nnz))
    return np.exp2(log_factors - log_factors.mean())


def _reference_cell(counts: Counts) -> int:
    """The cell with the most typical upper quartile or, if most quartiles are zero, the richest."""
    matrix = counts.matrix
    quartiles = np.zeros(counts.n_cells)
    rich = np.flatnonzero(np.diff(matrix.indptr) >= (counts.n_genes - 1) // 4)
    for cells in chunks(len(rich), counts.n_genes):
        quartiles[rich[cells]] = np.quantile(matrix[rich[cells]].toarray(), 0.75, axis=1)
    quartiles /= counts.cell_totals
    if np.median(quartiles) > 0:
        return int(np.abs(quartiles - quartiles.mean()).argmin())
    return int(product(matrix, np.ones(counts.n_genes), None, partial(np.sqrt, dtype=np.float64)).argmax())


def _trimmed_mean_ratio(
    shared: sparse.csr_array, totals: np.ndarray, reference: np.ndarray, reference_total: float
) -> np.ndarray:
    n_shared = np.diff(shared.indptr)
    cell = np.repeat(np.arange(len(totals)), n_shared)
    own, other, total = shared.data.astype(np.float64), reference[shared.indices], totals[cell]
    own_share, other_share = own / total, other / reference_total
    ratio = np.log2(own_share / other_share)
    abundance = np.log2(own_share) + np.log2(other_share)
    variance = (1 - own_share) / own + (1 - other_share) / other
    kept = _central(ratio, cell, shared.indptr, RATIO_TRIM) & _central(
        abundance, cell, shared.indptr, ABUNDANCE_TRIM
    )
    precision = np.divide(kept, variance, out=np.zeros(len(kept)), where=variance > 0)
    weighted, weight = (np.bincount(cell, values, len(totals)) for values in (precision * ratio, precision))
    return np.divide(weighted, weight, out=np.zeros(len(totals)), where=weight > 0)


def _sorted_rows(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The stored values of each row of a sparse matrix, padded with infinities."""
    sizes = np.diff(starts)
    ordered = np.full((len(sizes), sizes.max() + 1), np.inf)
    ordered[np.arange(ordered.shape[1]) < sizes[:, None]] = values
    ordered.sort(axis=1)
    return ordered


def _central(values: np.ndarray, cell: np.ndarray, starts: np.ndarray, trim: float) -> np.ndarray:
    """Which values are left after trimming both ends of each cell's; ties go by their mean rank."""
    sizes, ordered = np.diff(starts), _sorted_rows(values, starts)
    trimmed = np.floor(sizes * trim).astype(int)
    kept = np.ones(len(values), bool)
    for sign, rank in ((1, trimmed + 1), (-1, sizes - trimmed)):
        edge = np.take_along_axis(ordered, rank[:, None] - 1, axis=1)
        edge_rank = ((ordered < edge).sum(1) + (ordered <= edge).sum(1) + 1) / 2
        inside = sign * (values - edge[cell, 0])
        kept &= (inside > 0) | ((inside == 0) & (sign * (edge_rank - rank) >= 0)[cell])
    return kept


#: Each gives numbers proportional to the cells' depths.
SIZE_FACTORS: dict[str, Callable[[Counts], np.ndarray]] = {
    "tmm": lambda counts: counts.cell_totals * tmm_factors(counts),
    "poscounts": poscounts_factors,
    "totals": lambda counts: counts.cell_totals,
}
