"""The axes of the default embedding: from a fit's factors to each cell's position."""

from typing import NamedTuple

import numpy as np

from ..._matrix.counts import Counts
from .denoised import GeneScales, denoise_counts
from .model import WaveModel
from .sampling import sample_cells

#: Past twice as many cells, the axes are found on so many.
SUBSAMPLE = 10_000
#: Steps of subspace iteration.
POWER_STEPS = 8
_TINY = 1e-12


class Axes(NamedTuple):
    """All that places a cell, with a row for each gene."""

    usual: np.ndarray
    weight: np.ndarray
    centre: np.ndarray  # one column
    loadings: np.ndarray  # a cell's scores times these are about its centred values

    def positions(self, counts: Counts, depth: np.ndarray, model: WaveModel) -> np.ndarray:
        """By least squares, so that any subset of the genes will do."""
        projection = np.linalg.pinv(self.loadings).T
        scores = denoise_counts(counts, depth, model, GeneScales(self.usual, self.weight), projection)[0]
        return _map_to_unit_ball(scores - self.centre.T @ projection)


def estimate_axes(counts: Counts, depth: np.ndarray, model: WaveModel, rng: np.random.Generator) -> Axes:
    cells = sample_cells(counts, SUBSAMPLE, model.n_comps, rng)[1]
    counts, depth, model = counts.subset(cells), depth[cells], model.subset(cells, slice(None))
    scales = GeneScales.from_counts(counts.matrix, depth, model)
    values, noise = denoise_counts(counts, depth, model, scales)
    centre = values.mean(0, float)
    values -= centre
    extra = rng.normal(size=(len(values), min(model.n_comps, min(values.shape) - model.n_comps)))
    scores = np.hstack([model.factors, extra], dtype=np.float32)
    for _ in range(POWER_STEPS):
        directions = np.linalg.svd(values.T @ np.linalg.qr(scores)[0], full_matrices=False)[0]
        scores = values @ directions
    selected = _select_axes(scores.astype(float), noise, model.n_comps)
    scores, directions = scores @ selected, directions @ selected
    # Marchenko and Pastur's edge: the variance that the residuals alone would give a leading component.
    axis_scales = _compute_axis_scales(
        scores, noise.mean() * (1 + np.sqrt(counts.n_genes / len(values))) ** 2
    )
    rotation = np.linalg.svd(_map_to_unit_ball(scores * axis_scales), full_matrices=False)[2].T
    loadings = directions @ np.linalg.pinv(np.diag(axis_scales)) @ rotation
    signs = np.where(loadings.max(0) >= -loadings.min(0), 1, -1)
    return Axes(*scales, centre[:, None], loadings * signs)


def _select_axes(scores: np.ndarray, noise: np.ndarray, n_comps: int) -> np.ndarray:
    """Principal axes of the subspace with most variance, if a cell weighs as much as it stands out from its noise.

    By variance alone, the axis of a rare type is lost among the many of like size that all cells share.
    """
    weights = np.sqrt((scores**2 / (scores.var(0) + _TINY)).sum(1) / (noise + _TINY))
    span = np.linalg.eigh(scores.T * weights @ scores)[1][:, -n_comps:]
    return span @ np.linalg.svd(scores @ span, full_matrices=False)[2].T


def _compute_axis_scales(scores: np.ndarray, noise: float) -> np.ndarray:
    """An axis's variance becomes its root, as in W, so that the largest do not drown the rest.

    It is then cut to its share of signal, so that axes of noise stay short. The variances add up to 1.
    """
    variances = scores.var(0)
    squares = np.sqrt(variances) / (variances + noise + _TINY)
    return np.sqrt(squares / (squares @ variances + _TINY))


def _map_to_unit_ball(scores: np.ndarray) -> np.ndarray:
    """Into the unit ball. Far out, where length mostly tells how deep a cell is, this is cosine distance."""
    return scores / np.sqrt(1 + (scores**2).sum(1, keepdims=True))
