"""DESeq2's Wald and likelihood ratio tests, with observation weights (Van den Berge et al. 2018)."""

from dataclasses import replace

import numpy as np

from ..._matrix.counts import Counts
from ..._models.glm.data import GeneChunk, GlmData
from ..._models.glm.fit import fit_genes, glm_of
from ..._models.weights import MappedWeights, Weights
from ..._numerics.design_matrix import Design
from ..._numerics.linalg import contrast_covariance, inverse_form, standard_errors
from ..._numerics.pvalues import chi2_log_sf, f_log_sf
from ..comparison import Comparison, GeneTests
from .deseq2_dispersion import estimate_map_dispersions, log_mean_rate, mean_normalised_count

MIN_MEAN = 1e-6
UNBOUNDED_ERROR = 1e3
RIDGE = 1e-6 / np.log(2) ** 2


def with_largest_weight_one(counts: Counts, weights: Weights | None) -> Weights | None:
    if weights is None or weights.of_positive_counts() is None:
        return weights
    return MappedWeights(counts, weights, _over_largest)


def _over_largest(weights: np.ndarray) -> np.ndarray:
    return weights / weights.max(1, keepdims=True).clip(1e-30)


class Deseq2:
    """The fit of one design, against which any number of its contrasts can be tested."""

    def __init__(self, data: GlmData, design: Design, test: str) -> None:
        design, self._kept = design.reduced()
        self._data, self._design, self._test = data, design, test
        self.dispersions = estimate_map_dispersions(data, design)
        self._fit = fit_genes(data, design, self.dispersions.genewise)

    def test(self, comparison: Comparison) -> GeneTests:
        data, df = self._data, comparison.df
        change, covariance = self._estimates(comparison)
        weight_sums = data.weight_sums(comparison.sides)
        residual_df = weight_sums[:, -1] - self._design.n_coefficients
        if self._test == "wald":
            statistic = inverse_form(covariance, change)
            # DESeq2's default reference is the normal; the paper uses `useT=TRUE` with weights.
            is_weighted = data.weights is not None
            log_p = f_log_sf(statistic / df, df, residual_df) if is_weighted else chi2_log_sf(statistic, df)
        else:
            statistic = (2 * (self._fit.loglik - self._null_loglik(comparison.null.reduced()[0]))).clip(0)
            log_p = chi2_log_sf(statistic, df)
        return GeneTests(
            change,
            standard_errors(covariance),
            statistic,
            df,
            np.where(residual_df > 1e-6, log_p, np.nan),
            self._fit.converged,
            self.dispersions,
            weight_sums,
            mean_normalised_count(data),
        )

    def _estimates(self, comparison: Comparison) -> tuple[np.ndarray, np.ndarray]:
        """The contrast and its covariance. Where the counts do not bound it, a faint ridge keeps them finite."""
        contrast, data = comparison.contrast[:, self._kept], self._data
        change = self._fit.coefficients[:, : contrast.shape[1]] @ contrast.T
        covariance = contrast_covariance(self._fit.information, contrast)
        unbounded = (standard_errors(covariance) > UNBOUNDED_ERROR).any(1) | ~data.has_counts(
            comparison.sets
        ).all(1)
        # The ridge is on the coefficients of counts over size factors, which lack the mean offset.
        coding = comparison.coding if self._design.blocks is None else comparison.coding[1:, self._kept]
        ridge = RIDGE * coding.T @ coding
        if comparison.df > 1:  # a joint effect size needs finite errors for the levels without counts
            ridge = ridge + contrast.T @ contrast

        def ridged(batch: GeneChunk) -> tuple[np.ndarray, np.ndarray]:
            glm = glm_of(replace(batch, offset=batch.offset - data.offset.mean()), self._design, MIN_MEAN)
            fit = glm.fit(self.dispersions.genewise[batch.genes], precision=1e-4, ridge=ridge)
            bread = np.linalg.solve(fit.information + ridge, contrast.T)
            return fit.coefficients[:, : contrast.shape[1]] @ contrast.T, bread.mT @ fit.information @ bread

        if unbounded.any():
            change[unbounded], covariance[unbounded] = data.map(
                self._design, ridged, np.flatnonzero(unbounded)
            )
        return change, covariance

    def _null_loglik(self, null: Design) -> np.ndarray:
        """A lone intercept is the mean of the normalised counts, as in DESeq2, though that is not its maximum."""
        data, dispersion = self._data, self.dispersions.genewise
        if null.n_coefficients > 1:
            return fit_genes(data, null, dispersion).loglik

        def of_batch(batch: GeneChunk) -> np.ndarray:
            return glm_of(batch, null).evaluate(log_mean_rate(data, null, batch), dispersion[batch.genes])[0]

        return data.map(null, of_batch)
