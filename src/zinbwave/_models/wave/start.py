"""Starting values for ZINB-WaVE."""

from dataclasses import replace

import numpy as np
from scipy import linalg, special
from scipy.sparse.linalg import LinearOperator, svds

from ..._matrix.counts import Counts
from ..size_factors import log_normalised
from .model import Link, WaveModel

MIN_START_PI, UNINFLATED_LOGIT = 0.25, -5.0


def initialize_model(counts: Counts, blank: WaveModel, n_comps: int, rng: np.random.Generator) -> WaveModel:
    """Rates from the margins, a little inflation everywhere, and factors from a PCA."""
    model = with_starting_genes(counts, _with_depths(counts, blank))
    return with_principal_components(counts, model, n_comps, rng) if n_comps else model


def initialize_uninflated_model(counts: Counts, blank: WaveModel) -> WaveModel:
    """With hardly any excess zeros, so that factors have the first chance to explain a marker's zeros."""
    mean, *inflation = _with_depths(counts, blank).links
    rates = with_starting_genes(counts, replace(blank, links=(mean,))).links[0]
    levels = np.full(counts.n_genes, UNINFLATED_LOGIT)
    zero = (_with_gene_intercepts(link, levels - _cell_level(link).mean()) for link in inflation)
    return replace(blank, links=(rates, *zero))


def with_principal_components(
    counts: Counts, model: WaveModel, n_comps: int, rng: np.random.Generator
) -> WaveModel:
    return model.with_factors(principal_components(counts, model.links[0], n_comps, rng))


def _with_depths(counts: Counts, blank: WaveModel) -> WaveModel:
    depth = counts.cell_totals / np.exp(np.log(counts.cell_totals).mean())
    return replace(blank, links=(_with_cell_intercepts(blank.links[0], np.log(depth)), *blank.links[1:]))


def with_starting_genes(counts: Counts, model: WaveModel) -> WaveModel:
    """Set the genes' intercepts by moments, given the cells' depths in the model."""
    mean, *inflation = model.links
    depth = np.exp(_cell_level(mean))
    if not inflation:
        return replace(model, links=(_with_gene_intercepts(mean, np.log(counts.gene_totals / depth.sum())),))
    log_rate, logit_pi = gene_intercepts(counts, depth)
    zero = _with_gene_intercepts(inflation[0], logit_pi - _cell_level(inflation[0]).mean())
    return replace(model, links=(_with_gene_intercepts(mean, log_rate), zero))


def with_starting_cells(counts: Counts, model: WaveModel) -> WaveModel:
    """Set the cells' intercepts of log mu, so that each expects about the total that it has."""
    mean, *inflation = model.links
    typical = model.subset(slice(1), slice(None))
    log_mu, *logit_pi = (
        link.of_columns() @ link.of_rows(np.zeros(1, int), typical.cell_parameters())[0]
        for link in typical.cell_predictors()
    )
    expected = np.exp(log_mu) @ special.expit(-logit_pi[0]) if inflation else np.exp(log_mu).sum()
    level = np.log(counts.cell_totals.clip(0.5) / expected) + _cell_level(mean)[0]
    return replace(model, links=(_with_cell_intercepts(mean, level), *inflation))


def _cell_level(link: Link) -> np.ndarray:
    return link.gamma[:, :1].sum(1) + link.offset.sum(1)


def _with_cell_intercepts(link: Link, level: np.ndarray) -> Link:
    return replace(link, gamma=_intercepts(link.gamma, level - link.offset.sum(1)))


def _with_gene_intercepts(link: Link, values: np.ndarray) -> Link:
    return replace(link, beta=_intercepts(link.beta, values)) if link.has_intercept else link


def _intercepts(like: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.where(np.arange(like.shape[1]) == 0, values[:, None], like)


def gene_intercepts(counts: Counts, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Moment estimates of log mu and logit pi at theta = 1, where a positive count averages 1 + mu.

    A gene with few positive counts can have two optima, with and without inflation. Erring
    towards inflation finds the better one more often, as pi = 0 is a plateau.
    """
    n_positive, positive_depth = counts.detected(np.column_stack([np.ones(counts.n_cells), depth])).T
    overall = counts.gene_totals / depth.sum()
    rate = np.maximum((counts.gene_totals - n_positive) / positive_depth, overall / (1 - MIN_START_PI))
    pi = np.minimum(1 - overall / rate, 0.99)
    return np.log(rate), np.log(pi / (1 - pi))


def principal_components(counts: Counts, mean: Link, n_comps: int, rng: np.random.Generator) -> np.ndarray:
    """Of log-normalised counts, with the design regressed out and each cell centred, kept sparse."""
    logged = log_normalised(counts)
    within = np.asarray if mean.levels is None else mean.levels.centred
    known = (
        np.linalg.qr(mean.cell_design)[0] if mean.levels is None else linalg.orth(within(mean.cell_design))
    )

    def unexplained(of_cells: np.ndarray) -> np.ndarray:
        of_cells = within(of_cells)
        return of_cells - known @ (known.T @ of_cells)

    def centred(of_genes: np.ndarray) -> np.ndarray:
        return of_genes - of_genes.mean(0)

    residuals = LinearOperator(
        logged.shape,
        matvec=lambda of_genes: unexplained(logged @ centred(of_genes)),
        rmatvec=lambda of_cells: centred(logged.T @ unexplained(of_cells)),
        dtype=np.float64,
    )
    if (
        np.abs(residuals @ np.cos(np.arange(counts.n_genes))).max() < 1e-9
    ):  # ARPACK fails on a matrix of zeros
        return np.zeros((counts.n_cells, n_comps))
    left, sizes, _ = svds(residuals, n_comps, tol=1e-8, rng=rng)
    return left * np.sqrt(sizes) * (counts.n_cells / counts.n_genes) ** 0.25
