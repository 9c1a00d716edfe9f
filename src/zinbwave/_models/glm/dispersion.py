"""Weighted Cox-Reid dispersions, shrunk by weighted likelihood (McCarthy, Chen and Smyth 2012)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._matrix.counts import Counts
from ..._numerics.design_matrix import Design
from ..._numerics.likelihood import gamma_part, saturated_part
from ..._numerics.smoothing import interpolated_argmax, local_average, lowess_span
from ..._numerics.strata import indicators
from ..._numerics.variance_prior import variance_prior
from .blocked import BlockedColumns
from .data import GeneChunk, GlmData
from .fit import fit_genes, glm_of

GRID = 0.1 * 2.0 ** np.arange(-10, 11)
MIN_TOTAL_COUNT = 5  # a rarer gene takes the trend's value at its low end
CPM_PRIOR_COUNT = 2.0
#: With covariates, edgeR lowers the means of levels without counts until their weighted sum is 1e-6,
#: and takes the df of cells whose mean is then below 1e-4. Zeros lighter than the ratio keep their df.
VANISHED_MEAN, MIN_VANISHED_WEIGHT = 1e-4, 1e-2


class Dispersions(NamedTuple):
    """NB dispersions (1 / theta) of all genes; for voom, residual variances of log2 counts."""

    trended: np.ndarray
    genewise: np.ndarray
    prior_df: float
    log_cpm: np.ndarray


def estimate_dispersions(data: GlmData, design: Design) -> Dispersions:
    design = design.reduced()[0]
    n_cells, n_coefficients = len(design.matrix), design.n_coefficients
    totals = data.counts.gene_totals
    used = totals >= min(MIN_TOTAL_COUNT, totals.max())
    profiles, coefficients = _adjusted_profiles(data, design, used)
    common = float(_peak(profiles.sum(0, keepdims=True))[0])
    log_cpm = average_log_cpm(data, common)

    shared = local_average(log_cpm[used], profiles, trend_span(len(profiles)))
    trend = _peak(shared)
    trended = np.full(len(used), trend[log_cpm[used].argmin()])
    trended[used] = trend

    deviance, df = residual_deviances(data, design, trended, coefficients)
    prior_df, _ = variance_prior(deviance[used] / df[used].clip(1), df[used], log_cpm[used])
    genewise = trended.copy()
    genewise[used] = _peak(profiles + min(prior_df / (n_cells - n_coefficients), 1e6) * shared)
    return Dispersions(trended, genewise, prior_df, log_cpm)


def unshrunk_dispersions(data: GlmData, design: Design) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's own Cox-Reid estimate, and coefficients to start other fits."""
    profiles, coefficients = _adjusted_profiles(data, design, np.ones(data.counts.n_genes, bool))
    return _peak(profiles), coefficients


def pooled_log_cpm(counts: Counts) -> np.ndarray:
    """log2 of each gene's counts per million of all counts."""
    return np.log2(1e6 * counts.gene_totals / counts.gene_totals.sum())


def trend_span(n_genes: int) -> float:
    return lowess_span(n_genes, 50, 0.25, 0.5)


def _peak(profiles: np.ndarray) -> np.ndarray:
    return GRID[0] * 2 ** interpolated_argmax(profiles)


def _adjusted_profiles(data: GlmData, design: Design, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Cox-Reid adjusted profile log-likelihoods on the grid, and coefficients to start other fits."""

    def of_batch(batch: GeneChunk) -> tuple[np.ndarray, np.ndarray]:
        glm, path, profile = glm_of(batch, design), list[np.ndarray](), []
        for dispersion in GRID:
            fit = glm.fit(dispersion, _extrapolated(path), precision=1e-5)
            path.append(fit.coefficients)
            profile.append(fit.loglik - fit.log_determinant / 2)
        return np.column_stack(profile), path[len(GRID) // 2 + 1]

    profiles, coefficients = data.map(design, of_batch)
    genes = np.flatnonzero(used)
    gammas = [
        data.histogram.total(gamma_part, genes, np.full(len(genes), 1 / dispersion)) for dispersion in GRID
    ]
    return profiles[used] + np.column_stack(gammas), coefficients


def _extrapolated(path: list[np.ndarray]) -> np.ndarray | None:
    """Coefficients move smoothly along the grid, so most fits need only confirm this guess."""
    if len(path) < 3:
        return path[-1] if path else None
    return path[-1] + np.clip(2 * path[-1] - 3 * path[-2] + path[-3], -0.5, 0.5)


def average_log_cpm(data: GlmData, dispersion: float) -> np.ndarray:
    """log2 counts per million, from a one-mean GLM with a prior count."""
    design, dispersions = Design.intercept(data.counts.n_cells), np.full(data.counts.n_genes, dispersion)
    log_rate = fit_genes(data, design, dispersions, CPM_PRIOR_COUNT).coefficients[:, 0]
    return (log_rate + np.log(1e6)) / np.log(2)


def residual_deviances(
    data: GlmData, design: Design, dispersion: np.ndarray, start: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Deviances and their df. Cells whose fitted mean is exactly zero carry no df."""
    by_level = replace(design, matrix=design.levels).strata()
    kinds, of_kinds, one_way = (
        by_level.codes,
        design.take(by_level.first),
        len(design.strata()) <= design.n_coefficients,
    )

    def of_batch(batch: GeneChunk) -> tuple[np.ndarray, np.ndarray]:
        glm, genes, own = glm_of(batch, design), batch.genes, kinds[batch.cells]
        fit = glm.fit(dispersion[genes], None if start is None else start[genes])
        vanished = empty = of_kinds.vanished(glm.empty_levels)
        if not one_way:
            # Terms can also combine to send a mean to zero, where no level of any one is empty.
            log_mu = design.take(batch.cells).predicted(fit.coefficients) + batch.offset
            faded = ((log_mu > np.log(VANISHED_MEAN)) | (batch.totals != 0)) @ indicators(own) == 0
            weight = (batch.weights * empty[:, own]).sum(1, keepdims=True)
            vanished = np.where(empty, weight >= MIN_VANISHED_WEIGHT, faded)
        if design.blocks is None:
            return fit.loglik, vanished
        return fit.loglik, ~vanished @ by_level.sizes - _blocked_ranks(
            design.take(batch.cells), ~vanished[:, own]
        )

    loglik, found = data.map(design, of_batch)
    saturated = data.histogram.total(saturated_part, np.arange(len(dispersion)), 1 / dispersion)
    df = _residual_df(design.matrix, kinds, found) if design.blocks is None else found.astype(float)
    return 2 * (saturated - loglik), df


def _blocked_ranks(design: Design, alive: np.ndarray) -> np.ndarray:
    """Of a design with blocks, in each gene's (genes x rows) mask."""
    in_blocks, _, gram = BlockedColumns(design.matrix, design.block_strata()).eliminated(alive.T * 1.0)
    return (in_blocks > 0.5).sum(0) + (np.linalg.eigvalsh(gram) > 1e-8 * (design.matrix**2).sum()).sum(1)


def _residual_df(matrix: np.ndarray, kinds: np.ndarray, vanished: np.ndarray) -> np.ndarray:
    """Cells less rank, for each gene, without the kinds of cell in which its mean has vanished."""
    patterns, pattern_of_gene = np.unique(np.packbits(vanished, axis=1), axis=0, return_inverse=True)
    kept = np.unpackbits(patterns, axis=1, count=vanished.shape[1]) == 0
    grams = np.array([(rows := matrix[kinds == kind]).T @ rows for kind in range(kept.shape[1])])
    ranks = [np.linalg.matrix_rank(grams[alive].sum(0), hermitian=True, rtol=1e-10) for alive in kept]
    return (kept @ np.bincount(kinds) - np.array(ranks, float))[pattern_of_gene]
