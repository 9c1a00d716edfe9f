"""edgeR's tests with observation weights (Van den Berge et al. 2018)."""

import numpy as np

from ..._matrix.walk import chunks, join_rows
from ..._models.glm.data import GlmData
from ..._models.glm.dispersion import estimate_dispersions
from ..._models.glm.fit import FOLD_CHANGE_PRIOR_COUNT, fit_genes
from ..._models.glm.zero_weights import MANY_CELLS
from ..._numerics.design_matrix import Design
from ..._numerics.linalg import contrast_covariance, standard_errors
from ..._numerics.pvalues import chi2_log_sf, f_log_sf
from ..comparison import Comparison, GeneTests
from .quasi import QuasiLikelihood
from .quasi_pooled import PooledQuasiLikelihood

CELLS_IN_MEDIAN = 256


class Edger:
    """The fit of one design, against which any number of its contrasts can be tested.

    `test` is the weighted F test ("f") or the likelihood ratio test ("lrt").
    """

    def __init__(self, data: GlmData, design: Design, test: str) -> None:
        design, self._kept = design.reduced()
        self._data, self._design, self._test = data, design, test
        self.dispersions = estimate_dispersions(data, design)
        self._dispersion = self.dispersions.genewise
        self._fit = fit_genes(data, design, self._dispersion)
        self._finite = fit_genes(data, design, self._dispersion, FOLD_CHANGE_PRIOR_COUNT)

    def test(self, comparison: Comparison) -> GeneTests:
        null, df = fit_genes(self._data, comparison.null.reduced()[0], self._dispersion), comparison.df
        contrast = comparison.contrast[:, self._kept]
        statistic = (2 * (self._fit.loglik - null.loglik)).clip(0)
        weight_sums = self._data.weight_sums(comparison.sides)
        residual_df = weight_sums[:, -1] - self._design.n_coefficients
        if self._test == "lrt":
            log_p = chi2_log_sf(statistic, df)
        else:
            log_p = f_log_sf(statistic / df, df, residual_df + self._prior_df_gained())
        return GeneTests(
            self._finite.coefficients[:, : contrast.shape[1]] @ contrast.T,
            standard_errors(contrast_covariance(self._finite.information, contrast)),
            statistic,
            df,
            np.where(residual_df > 1e-6, log_p, np.nan),
            self._fit.converged & null.converged,
            self.dispersions,
            weight_sums,
            self._mean_fitted(),
        )

    def _log_rates(self, cells: np.ndarray, genes: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The fitted (genes x cells) log means, less the offsets."""
        rows = self._design.take(cells)
        return np.where(
            rows.vanished(self._fit.empty_levels[genes]),
            -np.inf,
            rows.predicted(self._fit.coefficients[genes]),
        )

    def _mean_fitted(self) -> np.ndarray:
        strata = self._design.strata()
        shares = np.bincount(strata.codes, np.exp(self._data.offset)) / len(strata.codes)
        cut = chunks(self._data.counts.n_genes, len(shares))
        return join_rows(np.exp(self._log_rates(strata.first, genes).clip(max=300)) @ shares for genes in cut)

    def _prior_df_gained(self) -> float:
        """The prior df, over the square of the share of a typical variance that is not Poisson."""
        offset = self._data.offset
        order = np.lexsort((offset, self._design.strata().codes))
        n_sampled = min(len(order), CELLS_IN_MEDIAN)
        cells = order[((np.arange(n_sampled) + 0.5) * len(order) / n_sampled).astype(int)]
        log_mu = (self._log_rates(cells) + offset[cells]).astype(np.float32)
        excess = np.median(self.dispersions.genewise) * np.exp(float(np.median(log_mu)))
        return self.dispersions.prior_df * (1 + 1 / excess) ** 2 if excess > 0 else np.inf


def fit_edger(data: GlmData, design: Design, test: str) -> Edger | QuasiLikelihood:
    if test != "ql":
        return Edger(data, design, test)
    if data.pool is not None and data.counts.n_cells >= MANY_CELLS:
        return PooledQuasiLikelihood(data, design)
    return QuasiLikelihood(data, design, design.blocks)
