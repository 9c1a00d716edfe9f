"""Patterns of fold changes over splits that recur among the strongest genes, such as a response of one lineage."""

import numpy as np

from .estimates import Estimates

MAX_PATTERNS, MIN_PATTERN_GENES, CLUSTERING_STEPS = 6, 10, 10
#: A gene is strong if its |z| exceeds this in two splits. Patterns of one split are in the prior already.
MIN_STRONG_Z, MAX_STRONG_GENES = 3.0, 1000
#: A pattern fixes the sign in every split that it includes. So loadings under this fraction of the largest, or under
#: `MIN_STRONG_Z` standard errors, are set to 0.
MIN_LOADING = 0.25


def learn_patterns(estimates: Estimates) -> np.ndarray:
    """Return (patterns x splits) loadings, whose largest absolute value is 1.

    Strong genes are clustered around lines through the origin, by weighted least squares. Each line starts at the
    gene that the earlier lines fit worst.
    """
    strength = np.sort(np.abs(estimates.z), axis=1)[:, -2]
    strongest = np.argsort(-strength, kind="stable")[:MAX_STRONG_GENES]
    z, inverse_errors, _ = estimates.subset_genes(strongest[strength[strongest] > MIN_STRONG_Z])
    split_count = z.shape[1]
    if len(z) < MIN_PATTERN_GENES:
        return np.zeros((0, split_count))
    products, precisions = z * inverse_errors, inverse_errors**2

    def project_genes(patterns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each gene's coefficient on each pattern, and the sum of squared z that this explains."""
        scores = products @ patterns.T
        coefficients = scores / (precisions @ patterns.T**2).clip(1e-12)
        return coefficients, coefficients * scores

    patterns, totals = np.ones((1, split_count)), (z**2).sum(1)
    for _ in range(MAX_PATTERNS):
        worst = np.argmin(project_genes(patterns)[1].max(1) / totals)
        patterns = np.vstack([patterns, products[worst] / (precisions[worst] + 1)])
    for _ in range(CLUSTERING_STEPS):
        coefficients, explained = project_genes(patterns)
        is_member = explained.argmax(1)[:, None] == np.arange(len(patterns))
        coefficients *= is_member
        information = coefficients.T**2 @ precisions
        patterns = coefficients.T @ products / information.clip(1e-12)
    patterns *= np.abs(patterns) * np.sqrt(information) > MIN_STRONG_Z
    patterns /= np.abs(patterns).max(1, keepdims=True).clip(1e-12)
    patterns *= np.abs(patterns) >= MIN_LOADING
    return patterns[(is_member.sum(0) >= MIN_PATTERN_GENES) & (np.count_nonzero(patterns, axis=1) > 1)]
