"""Whether clusters differ by more than depth and covariates, in the genes that their cross-fitted labels did not use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from .._numerics.design_matrix import Design

#: The null hypothesis allows this distance, in standard deviations within a cluster. Depth is measured with error, so
#: a regression on it leaves a small distance, which enough cells would detect.
NULL_DISTANCE = 0.35
#: The trend in log depth is a polynomial, plus a linear spline with a segment for so many cells.
DEPTH_DEGREE, CELLS_PER_SEGMENT = 3, 200


class ClusterEffects(NamedTuple):
    """The regression of component scores on one fold's labels, depth and covariates, in one half of the cells.

    The scores are rotated and scaled so that the residuals of the `training` scores have the identity as covariance.
    """

    training: np.ndarray  # (clusters x components) coefficients, for the genes that gave the labels
    held_out: np.ndarray  # the same for the fold's own genes
    held_out_covariance: np.ndarray  # (components x components), of their residuals
    shared_variance: float  # the trace of the covariance between the two kinds of residuals
    unscaled_covariance: np.ndarray  # (clusters x clusters), of the coefficients


def fit_cluster_effects(
    training: np.ndarray, held_out: np.ndarray, indicators: np.ndarray, depth: np.ndarray, covariates: Design
) -> ClusterEffects:
    """All arguments have a row for each cell."""
    knots = np.quantile(depth, np.linspace(0, 1, len(depth) // CELLS_PER_SEGMENT + 1)[1:-1])
    powers = np.vander(depth - depth.mean(), DEPTH_DEGREE + 1)
    basis = np.hstack([powers, np.maximum(depth[:, None] - knots, 0)])
    nuisance = Design(basis, np.zeros((len(depth), 0), bool)).join(covariates)
    residuals = nuisance.residuals(np.hstack([indicators, training, held_out], dtype=np.float64))
    gram, n_clusters, n_components = residuals.T @ residuals, indicators.shape[1], training.shape[1]
    # The ridge gives a huge variance to contrasts that are confounded, or whose cluster has no cell here.
    inverse = np.linalg.inv(gram[:n_clusters, :n_clusters] + 1e-6 * np.eye(n_clusters))
    coefficients = inverse @ gram[:n_clusters, n_clusters:]
    covariance = gram[n_clusters:, n_clusters:] - gram[n_clusters:, :n_clusters] @ coefficients
    covariance /= max(len(depth) - n_clusters - nuisance.n_coefficients, 1)
    whitening = compute_whitening(covariance[:n_components, :n_components])
    return ClusterEffects(
        coefficients[:, :n_components] @ whitening,
        coefficients[:, n_components:] @ whitening,
        whitening.T @ covariance[n_components:, n_components:] @ whitening,
        np.trace(whitening.T @ covariance[:n_components, n_components:] @ whitening),
        inverse,
    )


def compute_whitening(covariance: np.ndarray) -> np.ndarray:
    """A square matrix W for which W' covariance W is the identity, or 0 along directions without variance."""
    variances, directions = np.linalg.eigh(covariance.astype(np.float64))
    has_variance = variances > 1e-6 * variances.max(initial=1e-6)
    return directions / np.sqrt(np.where(has_variance, variances, np.inf))


def compute_separation_pvalues(
    effects: Sequence[Sequence[ClusterEffects]], contrasts: np.ndarray
) -> np.ndarray:
    """For each row of (comparisons x clusters) `contrasts`, adjusted for the number of clusters.

    `effects[half][fold]` gives a direction from its training genes, and the distance of the sides along it from its
    held-out genes. The distances add up over the folds.
    """
    distances, variances = np.zeros((2, len(effects), len(contrasts)))
    for half, half_effects in enumerate(effects):
        for fold in half_effects:
            directions = contrasts @ fold.training
            lengths = np.linalg.norm(directions, axis=1).clip(1e-12)
            directions /= lengths[:, None]
            # Chance enters twice: in the user's labels and in their redrawing; and with either fold of a pair held out.
            chance = 2 * np.vecdot(contrasts @ fold.unscaled_covariance, contrasts)
            bias = chance * fold.shared_variance / lengths
            distances[half] += np.vecdot(directions, contrasts @ fold.held_out) - bias
            variances[half] += chance * np.vecdot(directions @ fold.held_out_covariance, directions)
    precisions = 1 / np.where(variances > 0, variances, np.inf)
    z = ((distances - NULL_DISTANCE) * precisions).sum(0) / np.sqrt(precisions.sum(0)).clip(1e-300)
    return np.minimum(contrasts.shape[1] * special.ndtr(-z), 1.0)
