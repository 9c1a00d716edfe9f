"""limma-voom's moderated t and F tests, with observation weights (Van den Berge et al. 2018)."""

import numpy as np

from ..._models.glm.data import GlmData
from ..._models.glm.dispersion import Dispersions
from ..._numerics.design_matrix import Design
from ..._numerics.linalg import contrast_covariance, inverse_form, standard_errors
from ..._numerics.pvalues import f_log_sf
from ..._numerics.variance_prior import moderated, variance_prior
from ..comparison import Comparison, GeneTests
from .voom_fit import LogCounts


class Voom:
    """The fit of one design, against which any number of its contrasts can be tested."""

    def __init__(self, data: GlmData, design: Design, _test: str) -> None:
        design, self._kept = design.reduced()
        self._data, self._logs, counts = data, (logs := LogCounts(data, design)), data.counts
        self._fit = logs.final_fit()
        self._df = data.weight_sums(np.ones((counts.n_cells, 1)))[:, 0] - design.n_coefficients
        variance = self._fit.residual_squares / logs.residual_df
        prior_df, prior = variance_prior(variance, self._df, np.zeros(counts.n_genes))
        self._variance = moderated(variance, self._df, prior_df, prior)
        to_log2 = 1 / np.log(2)
        self.dispersions = Dispersions(
            logs.variance_trend * to_log2**2,
            logs.variance * to_log2**2,
            prior_df,
            (logs.mean + np.log(1e6)) * to_log2,
        )

    def test(self, comparison: Comparison) -> GeneTests:
        contrast = comparison.contrast[:, self._kept]
        change = self._fit.coefficients[:, : contrast.shape[1]] @ contrast.T
        covariance = contrast_covariance(self._fit.gram, contrast) * self._variance[:, None, None]
        statistic = inverse_form(covariance, change) / comparison.df
        total_df = np.minimum(self._df + self.dispersions.prior_df, self._df.clip(0).sum())
        return GeneTests(
            change,
            standard_errors(covariance),
            statistic,
            comparison.df,
            np.where(self._df > 1e-6, f_log_sf(statistic, comparison.df, total_df), np.nan),
            np.ones(len(statistic), bool),
            self.dispersions,
            self._data.weight_sums(comparison.sides),
            self._logs.mean,
        )
