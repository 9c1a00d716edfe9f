"""One log fold change for each gene, from the coefficients of a contrast; and the order of genes by effect size."""

import numpy as np

from .._matrix.walk import chunks
from .comparison import Comparison, GeneTests

#: Standard errors between a log fold change and its bound.
BOUND_STANDARD_ERRORS = 3
#: In a joint test, a level with this standard error of its log mean, or more, is moved by all of it.
IMPRECISE_ERROR = 0.5


def compute_effect_sizes(comparison: Comparison, tests: GeneTests) -> tuple[np.ndarray, np.ndarray]:
    """Return the effect sizes and their standard errors, which are NaN for a joint test.

    A joint test's effect size is the range of the fitted values, after each has been moved towards the others
    by up to one standard error. A level without counts has a standard error as large as its deviation, and so sets neither end.
    """
    if comparison.df == 1:
        unit = comparison.unit
        return tests.log_fold_change[:, 0] * unit, tests.standard_error[:, 0] * abs(unit)
    levels, gene_count = np.unique(comparison.tested, axis=0).T, len(tests.log_fold_change)
    ranges = np.empty(gene_count)
    for genes in chunks(gene_count, levels.shape[1]):
        fitted = tests.log_fold_change[genes] @ levels
        # The tested columns are orthogonal over the cells, so their covariances are left out.
        errors = np.sqrt(tests.standard_error[genes] ** 2 @ levels**2)
        errors *= np.minimum(errors / IMPRECISE_ERROR, 1)
        ranges[genes] = (fitted - errors).max(1) - (fitted + errors).min(1)
    return ranges.clip(0), np.full(gene_count, np.nan)


def compute_lfc_bounds(changes: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return the confidence bound on the side of 0. A joint test's effect size, which has no error, is its own bound."""
    return changes - np.sign(changes) * BOUND_STANDARD_ERRORS * np.nan_to_num(errors)
