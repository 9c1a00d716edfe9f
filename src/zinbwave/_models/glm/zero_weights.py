"""A model's weights of zeros in fine bins of cells, so that their sums cost no visit to each zero."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._matrix.counts import Counts
from ..._numerics.pseudo_cells import boxes
from ..._numerics.strata import Strata
from ..weights import MappedWeights, ModelWeights, SomeWeights, Weights

#: Fewer cells are all visited, and so are cells that would leave over this share as many bins.
MANY_CELLS, LARGEST_SHARE = 20_000, 0.25
#: The widths of a bin, in what a cell brings to log mu and to logit pi.
STEPS = (1 / 16, 1 / 8)


class ZeroWeights(NamedTuple):
    """A positive count weighs 1."""

    bins: Strata
    of_genes: Callable[[np.ndarray], np.ndarray]  # a (genes x bins) array


def zero_weights(weights: Weights) -> ZeroWeights | None:
    """None if binning would not pay, or if the weights come from no model."""
    counts = weights.counts
    if isinstance(weights, MappedWeights | SomeWeights):
        if weights.source.counts is not counts or (source := zero_weights(weights.source)) is None:
            return None
        if isinstance(weights, MappedWeights):
            return ZeroWeights(source.bins, lambda genes: weights.function(source.of_genes(genes)))
        chosen = weights.genes
        return ZeroWeights(
            source.bins,
            lambda genes: np.where(chosen[genes, None] < 0, 1, source.of_genes(chosen[genes].clip(0))),
        )
    if not isinstance(weights, ModelWeights) or counts.n_cells < MANY_CELLS:
        return None
    links = weights.predictors
    points = np.hstack([link.of_columns() / step for link, step in zip(links, STEPS, strict=False)])
    codes = [link.levels.codes for link in links if link.levels is not None]
    if len(bins := boxes(np.column_stack([points, *codes]), 1)) > LARGEST_SHARE * counts.n_cells:
        return None
    links = [link.of_strata(bins) for link in links]
    zeros = Counts(sparse.csr_array((len(bins), counts.n_genes), dtype=counts.matrix.dtype))
    return ZeroWeights(bins, ModelWeights(zeros, links, weights.parameters).of_genes)
