"""The components of the prior on a gene's fold changes in all splits, and the normal model under each.

In a component, the fold changes are a pattern times a normal scalar, plus independent normal deviations. So its
covariance is a diagonal plus rank one, and all components with the same diagonal share one inverse for each gene.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from ..._numerics.pvalues import chi2_log_sf, discovered
from ..._runtime.kernels import compile_kernel
from ..weighting import FDR
from .estimates import Estimates

#: In log2: standard deviations of the centred scalars, and of the independent deviations.
CENTERED_SCALES = 2.0 ** np.arange(-2, 4)
DEVIATION_SCALES = (0, 0.25, 0.75, 2.25)
#: In log2: means of the other scalars, with either sign. Each is `SCALAR_OFFSET` standard deviations from 0.
SCALAR_MEANS, SCALAR_OFFSET = 2.0 ** np.arange(-1, 3.1, 0.5), 3.0
#: A gene's donor noise has one of these multiples of the estimated correlation, which true effects inflate.
CORRELATION_FACTORS = (1 / 3, 1)
#: In standard errors of the gene's most precise split: the scalars and deviations of outliers.
OUTLIER_SCALES, OUTLIER_DEVIATION_SCALES = np.array([3.0, 6.0]), (0, 2.0)
#: The data cannot tell outliers from effects, so their expected number is not fitted. It is this fraction of the
#: genes where the separate tests find nothing, and half of that where they find `HALVING_DISCOVERIES` genes.
MAX_OUTLIER_FRACTION, HALVING_DISCOVERIES = 0.003, 4


class ComponentGroup(NamedTuple):
    """The components that share the covariance of errors and deviations."""

    donor_correlation: np.ndarray  # (splits x splits)
    deviation_variance: float
    patterns: np.ndarray  # (components x splits), times the standard deviations of their scalars
    offsets: np.ndarray  # the scalars' means, over their standard deviations
    is_outlier: bool = False  # if so, the component describes noise, and the true fold changes are 0

    @property
    def is_null(self) -> np.ndarray:
        return ~self.patterns.any(1) & (self.deviation_variance == 0)

    def subset_components(self, mask: np.ndarray) -> ComponentGroup:
        return self._replace(patterns=self.patterns[mask], offsets=self.offsets[mask])


def build_effect_components(
    learned_patterns: np.ndarray, donor_correlation: np.ndarray
) -> list[ComponentGroup]:
    """Return no effect, an equal effect, an effect in one split, and the learned patterns, each at every scale."""
    split_count = len(donor_correlation)
    shared = np.vstack([np.ones(split_count), learned_patterns])
    shifted = np.kron(np.append(SCALAR_MEANS, -SCALAR_MEANS)[:, None] / SCALAR_OFFSET, shared)
    groups = []
    for factor, scale in product(CORRELATION_FACTORS, DEVIATION_SCALES):
        patterns = shared if scale else np.vstack([shared, np.eye(split_count)])
        centered = np.vstack([np.zeros(split_count), np.kron(CENTERED_SCALES[:, None], patterns)])
        offsets = np.repeat([0, SCALAR_OFFSET], [len(centered), len(shifted)])
        groups.append(
            ComponentGroup(factor * donor_correlation, scale**2, np.vstack([centered, shifted]), offsets)
        )
    return groups


def build_outlier_components(estimates: Estimates) -> tuple[list[ComponentGroup], np.ndarray]:
    """Return the heavy tail of the noise, and the expected number of genes in each of its components.

    Among few donors, some gene's genotype follows the arms by chance, and shifts the gene in one split or in all.
    Such genes must not be a study's only discoveries, but are a small part of many.
    """
    split_count = estimates.z.shape[1]
    bonferroni_terms = np.log(np.count_nonzero(estimates.inverse_errors, axis=1))
    discovery_count = discovered(chi2_log_sf((estimates.z**2).max(1), 1) + bonferroni_terms, FDR).sum()
    gene_count = MAX_OUTLIER_FRACTION * len(estimates.z) / (1 + (discovery_count / HALVING_DISCOVERIES) ** 2)
    identity = np.eye(split_count)
    patterns = np.kron(OUTLIER_SCALES[:, None], np.vstack([np.ones(split_count), identity]))
    groups = [
        ComponentGroup(identity, scale**2, patterns, np.zeros(len(patterns)), True)
        for scale in OUTLIER_DEVIATION_SCALES
    ]
    weights = np.tile([split_count, *np.ones(split_count)], len(OUTLIER_SCALES) * len(groups))
    return groups, gene_count * weights / weights.sum()


class GroupModel:
    """The normal model of some genes' z under each component of a group."""

    def __init__(self, estimates: Estimates, group: ComponentGroup) -> None:
        z, inverse_errors, _ = estimates
        self._group, patterns = group, group.patterns
        if group.is_outlier:
            inverse_errors = inverse_errors / inverse_errors.max(1, keepdims=True)
        covariance = estimates.compute_error_correlations(group.donor_correlation)
        np.einsum("gss->gs", covariance)[:] += group.deviation_variance * inverse_errors**2
        inverse, log_determinant = invert_covariances(covariance)
        solved = np.matvec(inverse, z)
        # The score and the information of the fold changes, and then of each component's scalar.
        self._score = solved * inverse_errors
        self._information = inverse * inverse_errors[:, :, None] * inverse_errors[:, None, :]
        outer_products = (patterns[:, :, None] * patterns[:, None, :]).reshape(len(patterns), -1)
        self._scalar_variance = 1 / (1 + self._information.reshape(len(z), -1) @ outer_products.T)
        scalar_score = self._score @ patterns.T + group.offsets
        self._scalar_mean = scalar_score * self._scalar_variance
        scalar_terms = scalar_score * self._scalar_mean + np.log(self._scalar_variance) - group.offsets**2
        self.log_likelihoods = (scalar_terms - (log_determinant + np.vecdot(z, solved))[:, None]) / 2

    def compute_moments(self, genes: np.ndarray, components: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior means and variances of the fold changes, as (gene and component pairs x splits)."""
        variance, loadings = self._group.deviation_variance, self._group.patterns[components]
        if variance:
            loadings -= variance * (self._group.patterns @ self._information)[genes, components]
        deviation_variance = (variance - variance**2 * np.einsum("gss->gs", self._information)).clip(0)
        return (
            variance * self._score[genes] + loadings * self._scalar_mean[genes, components, None],
            deviation_variance[genes] + loadings**2 * self._scalar_variance[genes, components, None],
        )


@compile_kernel
def invert_covariances(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the inverses and log determinants of positive definite matrices, by Gauss-Jordan elimination.

    LAPACK's calls take several times as long for matrices this small.
    """
    inverses, log_determinants = matrices.copy(), np.zeros(len(matrices))
    size = matrices.shape[1]
    pivot_row = np.empty(size)
    for index in range(len(matrices)):
        matrix = inverses[index]
        for pivot in range(size):
            reciprocal = 1 / matrix[pivot, pivot]
            log_determinants[index] -= np.log(reciprocal)
            matrix[pivot, pivot] = 1
            for column in range(size):
                pivot_row[column] = matrix[pivot, column] * reciprocal
            for row in range(size):
                factor, matrix[row, pivot] = matrix[row, pivot], 0
                for column in range(size):
                    matrix[row, column] -= factor * pivot_row[column]
            for column in range(size):
                matrix[pivot, column] = pivot_row[column]
    return inverses, log_determinants
