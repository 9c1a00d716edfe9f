"""Log-normalised counts, moved halfway to what a fit expects of them and freed of its known effects.

W alone says nothing of a cell's depth or its fraction of zeros, which often mark its type, and the
likelihood lets a few abundant genes decide it. These values keep both, and weigh all genes alike.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from ..._matrix.counts import Counts
from ..._runtime.device import compiled, current_device
from ..._runtime.threads import fetched
from .dense_backend import DeviceCounts
from .model import Link, WaveModel

#: The fit misses what has no factor, and the counts are noisy, so the two are averaged.
RESIDUAL_WEIGHT = 0.5
#: In standard deviations of the gene.
MAX_RESIDUAL = 10
MAX_PREDICTOR = 40


class GeneScales(NamedTuple):
    """A row for each gene."""

    usual: np.ndarray  # for each link, the known effects in an average cell
    weight: np.ndarray  # one column: 1 over the standard deviation of its log counts

    @classmethod
    def from_counts(cls, matrix: sparse.csr_array, depth: np.ndarray, model: WaveModel) -> GeneScales:
        logs = np.log1p(matrix.data / np.repeat(depth, np.diff(matrix.indptr)))
        mean, square = (np.bincount(matrix.indices, x, matrix.shape[1]) / len(depth) for x in (logs, logs**2))
        deviation = np.sqrt((square - mean**2).clip(0))
        weight = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-6)
        return cls(np.column_stack([_average_known_effects(link) for link in model.links]), weight[:, None])


def _average_known_effects(link: Link) -> np.ndarray:
    effects = link.beta @ link.cell_design.mean(0) + link.gene_design[:, 1:] @ link.gamma[:, 1:].mean(0)
    levels = link.levels
    return effects if levels is None else effects + levels.effects @ levels.sizes / len(levels.codes)


def denoise_counts(
    counts: Counts,
    depth: np.ndarray,
    model: WaveModel,
    scales: GeneScales,
    projection: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """(cells x genes) values in the genes' standard deviations, and the mean square of each cell's residuals.

    `depth` is each cell's total over that of the median cell. With a (genes x factors) `projection`, the values are
    multiplied by it on the device.
    """
    data, cell_terms, gene_terms = DeviceCounts(counts), [], []
    for link, usual in zip(model.links, scales.usual.T, strict=True):
        # A predictor's terms that describe the cell itself, and then its known effects.
        cell_terms.append(
            ((link.gamma[:, :1], link.offset, model.factors), (link.cell_design, link.gamma[:, 1:]))
        )
        own = link.gene_design[:, :1], link.offset_loadings, link.alpha
        effects = None if link.levels is None else link.levels.effects
        gene_terms.append((np.hstack(own), np.hstack([link.beta, link.gene_design[:, 1:]]), effects, usual))
    matrix = np.zeros((counts.n_genes, model.n_comps)) if projection is None else projection
    gene_arrays = gene_terms, model.log_theta, scales.weight[:, 0], matrix
    shared = data.upload(jax.tree.map(data.pad_genes, gene_arrays))
    codes = np.zeros(len(depth), int) if model.levels is None else model.levels.codes
    has_covariates = any(
        link.beta.shape[1] > 1 or link.gamma.shape[1] > 1 or link.levels is not None for link in model.links
    )
    kernel = compiled(_denoise_block, current_device().platform, ("has_covariates",))

    def start_block(cells: slice) -> Any:
        arrays = data.upload(data.pad_cells((cell_terms, codes, depth), cells))
        values, scores, squares = kernel(
            data.get_block(cells), *arrays, *shared, has_covariates=has_covariates
        )
        return values if projection is None else scores, squares

    values, squares = map(np.concatenate, zip(*fetched(start_block, data.blocks), strict=True))
    n_columns = counts.n_genes if projection is None else model.n_comps
    return values[: len(depth), :n_columns], squares[: len(depth)].astype(float) / counts.n_genes


def _denoise_block(
    counts: jax.Array,
    cell_terms: Any,
    codes: jax.Array,
    depth: jax.Array,
    gene_terms: Any,
    log_theta: jax.Array,
    weight: jax.Array,
    projection: jax.Array,
    *,
    has_covariates: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    depth, theta = depth[:, None], jnp.exp(log_theta)

    def expect_logs(predictors: list[jax.Array]) -> jax.Array:
        """The mean of log(1 + count / depth), as if every positive count were the average one."""
        mu, *odds = (jnp.exp(values.clip(-MAX_PREDICTOR, MAX_PREDICTOR)) for values in predictors)
        positive = (1 - jnp.exp(-theta * jnp.log1p(mu / theta))).clip(1e-7)
        logs = positive * jnp.log(1 + mu / positive / depth)
        return logs / (1 + odds[0]) if odds else logs

    predictors, adjusted = [], []
    for (own, known), (loadings, coefficients, effects, usual) in zip(cell_terms, gene_terms, strict=True):
        base = jnp.hstack(own) @ loadings.T
        predictors.append(
            base + jnp.hstack(known) @ coefficients.T + (0 if effects is None else effects.T[codes])
        )
        adjusted.append(base + usual)
    expected = expect_logs(predictors)
    residuals = ((jnp.log(1 + counts / depth) - expected) * weight).clip(-MAX_RESIDUAL, MAX_RESIDUAL)
    values = (expect_logs(adjusted) if has_covariates else expected) * weight + RESIDUAL_WEIGHT * residuals
    return values, values @ projection, (residuals**2).sum(1)
