"""Over-representation of gene sets among the discoveries, by the hypergeometric test."""

import numpy as np
from scipy import sparse, stats

from .competitive import Enrichment


def compute_overlaps(is_discovery: np.ndarray, members: sparse.csc_array) -> list[Enrichment]:
    """`members` is (genes x sets). The score is the overlap over its expectation, and the normalised score its z."""
    gene_count, discovery_count, sizes = len(is_discovery), is_discovery.sum(), np.diff(members.indptr)
    overlaps, expected = is_discovery.astype(float) @ members, sizes * discovery_count / gene_count
    variances = expected * (1 - discovery_count / gene_count) * (gene_count - sizes) / (gene_count - 1)
    ratios = np.divide(overlaps, expected, out=np.ones(len(sizes)), where=expected > 0)
    z = (overlaps - expected) / np.sqrt(variances.clip(1e-100))
    pvalues = stats.hypergeom.sf(overlaps - 1, gene_count, sizes, discovery_count)
    edges = (genes[is_discovery[genes]] for genes in np.split(members.indices, members.indptr[1:-1]))
    return list(map(Enrichment, ratios, z, pvalues, edges, strict=True))
