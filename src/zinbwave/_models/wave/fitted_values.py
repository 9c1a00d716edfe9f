"""What a ZINB-WaVE model says of each entry, as (cells x genes) arrays in single precision.

A gene without parameters has no counts: its mean, zero probability and residuals are 0.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import special

from ..._matrix.counts import Counts
from ..._matrix.walk import chunks
from ..._numerics.likelihood import gamma_part, saturated_part
from .model import WaveModel
from .regression import entry_terms
from .weights import weight_matrix

KINDS = ("mu", "pi", "mean", "weights", "imputed_r")
#: Few cells do not lower the limit of a Pearson residual below this.
LEAST_LIMIT = 10


def fitted_values(counts: Counts, model: WaveModel, kind: str) -> np.ndarray:
    def of_cells(counts: Counts, model: WaveModel) -> np.ndarray:
        if kind == "weights":
            return weight_matrix(counts, model)
        mu, pi = mu_and_pi(model)
        if kind == "imputed_r":
            return counts.matrix.toarray() + (1 - weight_matrix(counts, model)) * mu
        return mu if kind == "mu" else pi if kind == "pi" else (1 - pi) * mu

    return _by_chunk(counts, model, of_cells)


def pearson_residuals(counts: Counts, model: WaveModel) -> np.ndarray:
    """In standard deviations of the ZINB, clipped at the root of the number of cells (Lause et al. 2021)."""
    limit = np.sqrt(max(counts.n_cells, LEAST_LIMIT**2))

    def of_cells(counts: Counts, model: WaveModel) -> np.ndarray:
        mu, pi = mu_and_pi(model)
        mean = (1 - pi) * mu
        variance = mean * (1 + mu * (pi + np.exp(-np.nan_to_num(model.log_theta))))
        return ((counts.matrix.toarray() - mean) / np.sqrt(variance.clip(1e-300))).clip(-limit, limit)

    return _by_chunk(counts, model, of_cells)


def deviance_residuals(counts: Counts, model: WaveModel, saturated: bool) -> np.ndarray:
    """The signed root of twice the log-likelihood's shortfall: from a perfect fit's, or else from 0."""

    def of_cells(counts: Counts, model: WaveModel) -> np.ndarray:
        shortfall = -model.entries(counts, _loglik_terms, np.float64)
        positive = counts.matrix.tocoo()
        arguments = positive.data.astype(np.float64), np.ones(1), np.exp(model.log_theta)[positive.col]
        shortfall[positive.coords] += saturated_part(*arguments) if saturated else -gamma_part(*arguments)
        mu, pi = mu_and_pi(model)
        size = np.sqrt(2 * np.where(model.fitted_genes, shortfall, 0).clip(0))
        return np.where(counts.matrix.toarray() > (1 - pi) * mu, size, -size)

    return _by_chunk(counts, model, of_cells)


def _by_chunk(
    counts: Counts, model: WaveModel, of_cells: Callable[[Counts, WaveModel], np.ndarray]
) -> np.ndarray:
    values = np.empty((counts.n_cells, counts.n_genes), np.float32)
    for cells in chunks(counts.n_cells, counts.n_genes):
        values[cells] = of_cells(Counts(counts.matrix[cells]), model.subset(cells, slice(None)))
    values[~model.fitted_cells] = np.nan
    return values


def mu_and_pi(model: WaveModel) -> tuple[np.ndarray, np.ndarray]:
    genes, parameters = np.arange(len(model.log_theta)), model.gene_parameters()
    log_mu, *logit_pi = (
        np.where(model.fitted_genes, link.of_genes(genes, parameters).T, -np.inf)
        for link in model.gene_predictors()
    )
    return np.exp(log_mu), special.expit(logit_pi[0]) if logit_pi else np.zeros_like(log_mu)


def _loglik_terms(tiles: Any, of_rows: Any, of_columns: Any) -> list[jax.Array]:
    return [entry_terms(tiles[0], of_rows, of_columns).value]
