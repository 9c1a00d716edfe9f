"""Entries hidden from a fit, by which models of any size can be compared."""

from typing import NamedTuple

import numpy as np

from ..._matrix.counts import Counts
from .dense_backend import DenseBackend, DeviceCounts
from .fit import evaluate_model
from .model import WaveModel

HIDDEN_FRACTION = 0.1
#: This fraction of the genes' gains is clipped at each end, as one outlying read count can outweigh all the rest.
WINSORIZED_FRACTION = 0.05


class Split(NamedTuple):
    """The entries to fit, and those to predict."""

    training: DenseBackend
    held_out: DenseBackend

    @classmethod
    def from_counts(cls, counts: Counts, rng: np.random.Generator) -> Split:
        """A gene's first and a cell's first positive count are never hidden, or an intercept would go to minus infinity."""
        hidden = rng.random((counts.n_cells, counts.n_genes), np.float32) < HIDDEN_FRACTION
        for view, matrix in ((hidden, counts.matrix), (hidden.T, counts.transposed)):
            rows = np.flatnonzero(np.diff(matrix.indptr))
            view[rows, matrix.indices[matrix.indptr[rows]]] = False
        data = DeviceCounts(counts, hidden)
        return cls(*(DenseBackend(data, True, use_hidden) for use_hidden in (False, True)))

    def score_model(self, model: WaveModel) -> np.ndarray:
        """Each gene's log-likelihood of its hidden entries."""
        return evaluate_model(self.held_out, model, model.ridges(1.0)).gene_logliks


def compare_scores(scores: np.ndarray, baseline: np.ndarray) -> tuple[float, float]:
    """By how much the first scores exceed `baseline` in total, and its standard error across genes."""
    gains = scores - baseline
    gains = gains.clip(*np.quantile(gains, [WINSORIZED_FRACTION, 1 - WINSORIZED_FRACTION]))
    return float(gains.sum()), float(gains.std() * np.sqrt(len(gains)) / (1 - 2 * WINSORIZED_FRACTION))
