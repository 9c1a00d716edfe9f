"""The observed fold changes of one comparison in several splits, and the correlation of their errors."""

from typing import NamedTuple

import numpy as np

#: Below this |z|, the ratio of a fold change to its z is unstable, and the model's standard error is used.
MIN_IMPLYING_Z = 0.5
#: z is clipped here before it is correlated, so that a few large effects do not dominate.
MAX_CORRELATED_Z = 2.0
#: Keeps every error covariance positive definite.
MAX_DONOR_FRACTION = 0.98


class Estimates(NamedTuple):
    """(genes x splits) arrays, which are all 0 where a gene was not tested."""

    z: np.ndarray
    inverse_errors: np.ndarray  # z is the log2 fold change times this
    donor_loadings: np.ndarray  # square roots of the fraction of the error variance that donors cause

    @classmethod
    def from_tests(
        cls, z: np.ndarray, changes: np.ndarray, errors: np.ndarray, excess_variance: np.ndarray
    ) -> Estimates:
        """`z` is NaN without a test. `excess_variance` is the NB dispersion times the mean count.

        The error is the one that z implies, so the test's degrees of freedom and calibration carry over.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            # The bound keeps a fold change that a prior count has brought near 0 from looking precise.
            implied = np.minimum(np.abs(z / changes), np.abs(z).clip(1) / errors)
            inverse_errors = np.where(np.abs(z) > MIN_IMPLYING_Z, implied, 1 / errors)
            # What the implied error adds to the model's comes from this split's own variance estimate.
            model_fraction = (errors * inverse_errors).clip(max=1) ** 2
        is_tested = np.isfinite(z) & np.isfinite(inverse_errors) & (inverse_errors > 0)
        donor_fraction = (1 - 1 / (1 + np.nan_to_num(excess_variance))).clip(0, MAX_DONOR_FRACTION)
        loadings = np.sqrt(donor_fraction * model_fraction)
        return cls(*(np.where(is_tested, values, 0) for values in (z, inverse_errors, loadings)))

    def subset_genes(self, genes: slice | np.ndarray) -> Estimates:
        return Estimates(*(values[genes] for values in self))

    def compute_error_correlations(self, donor_correlation: np.ndarray) -> np.ndarray:
        """Return (genes x splits x splits). Poisson noise is independent between splits, and donor noise is not."""
        correlations = self.donor_loadings[:, :, None] * self.donor_loadings[:, None, :] * donor_correlation
        np.einsum("gss->gs", correlations)[:] = 1
        return correlations


def estimate_donor_correlation(estimates: Estimates) -> np.ndarray:
    """Return the (splits x splits) correlation of donor noise, by regressing products of z on products of loadings.

    True shared effects add to it, which is conservative.
    """
    loadings = estimates.donor_loadings
    weighted_z = estimates.z.clip(-MAX_CORRELATED_Z, MAX_CORRELATED_Z) * loadings
    slopes = (weighted_z.T @ weighted_z / (loadings.T**2 @ loadings**2 + 1)).clip(-1, 1)
    np.fill_diagonal(slopes, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(slopes)
    root = eigenvectors * np.sqrt(eigenvalues.clip(0))
    root /= np.linalg.norm(root, axis=1, keepdims=True)
    return root @ root.T
