"""The additive logistic model of zeros on abundance and depth (Van den Berge et al. 2018, Eq. 6)."""

import numpy as np
from scipy import sparse

from ..._matrix.counts import Counts
from ..._matrix.walk import transposed_product, walk
from ..._numerics.logistic import fit_logistic
from ..._numerics.pseudo_cells import even_boxes
from ..._numerics.smoothing import natural_spline_basis

N_ABUNDANCE_BINS, N_DEPTH_BINS = 100, 32
KNOT_QUANTILES = (0, 0.2, 0.4, 0.6, 0.8, 0.95, 1)
#: Added to each bin's zeros and positive counts, so that bins with none of either keep the fit finite.
PSEUDO_COUNT = 0.01


def log_cpm(counts: Counts) -> np.ndarray:
    """log2 of each gene's mean counts per million; NaN without counts."""
    mean = transposed_product(counts.matrix, 1e6 / counts.cell_totals.clip(1)) / counts.n_cells
    return np.log2(np.where(mean > 0, mean, np.nan))


def fit_zero_model(counts: Counts) -> tuple[np.ndarray, np.ndarray]:
    """For each gene, the intercept and slope of the logit of a zero on the log of the cell's total.

    Both are natural cubic splines of abundance, fitted to a table of binned genes and cells.
    """
    abundance, log_totals = log_cpm(counts), np.log(counts.cell_totals)
    genes, cells = even_boxes(abundance, N_ABUNDANCE_BINS), even_boxes(log_totals, N_DEPTH_BINS)
    entries = np.outer(cells.sizes, genes.sizes).ravel()

    def tally(part: slice, piece: sparse.csr_array) -> np.ndarray:
        boxes = (
            cells.codes[part].repeat(np.diff(piece.indptr)) * len(genes.sizes) + genes.codes[piece.indices]
        )
        return np.bincount(boxes, minlength=len(entries))

    positive = np.sum(list(walk(tally, counts.matrix)), axis=0)

    middles = genes.means(abundance)
    knots = np.unique(middles[np.quantile(genes.codes, KNOT_QUANTILES, method="nearest")])
    binned, centre = natural_spline_basis(knots, middles), log_totals.mean()
    n_powers = min(len(cells.sizes), 2)  # cells of one depth tell no slope
    design = np.kron(np.vander(cells.means(log_totals) - centre, n_powers, increasing=True), binned)
    at_knots = np.zeros((2, len(knots)))
    at_knots[:n_powers] = fit_logistic(
        design, entries - positive + PSEUDO_COUNT, entries + 2 * PSEUDO_COUNT
    ).reshape(n_powers, -1)
    at_knots[0] -= centre * at_knots[1]

    intercept, slope = at_knots @ natural_spline_basis(knots, abundance).T
    return intercept, slope
