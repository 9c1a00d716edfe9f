"""edgeR's quasi-likelihood F test, whose deviances and df are adjusted for small counts (Chen et al. 2025).

A count's variance is its gene's quasi-dispersion times that of an NB, whose dispersion all genes share.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from ..._matrix.walk import CACHE_ENTRIES
from ..._models.glm.blocked import BlockedGlm, unit_deviances
from ..._models.glm.data import GlmData, with_prior_count
from ..._models.glm.dispersion import CPM_PRIOR_COUNT, Dispersions
from ..._models.glm.fit import FOLD_CHANGE_PRIOR_COUNT
from ..._numerics.design_matrix import Design
from ..._numerics.likelihood import gamma_part, saturated_part
from ..._numerics.pvalues import f_log_sf
from ..._numerics.smoothing import lowess, lowess_span
from ..._numerics.variance_prior import LEAST_VARIANCE, moderated, robust_variance_prior
from ..comparison import Comparison, GeneTests

MAX_DISPERSION = 4.0
CPM_DISPERSION = 0.05
#: The means at which the moments of a unit deviance are tabulated, and the step between them.
LOG_MEAN_STEP = 0.05
TABULATED_LOG_MEANS = np.arange(-16, 7, LOG_MEAN_STEP)


class QuasiLikelihood:
    """The fit of one design, against which any number of its contrasts can be tested.

    `blocks` get an intercept each. `informative` masks the genes to learn from, and `relative_depth` multiplies
    the depths of each gene and sample.
    """

    def __init__(
        self,
        data: GlmData,
        design: Design,
        blocks: np.ndarray | None = None,
        informative: np.ndarray | None = None,
        relative_depth: np.ndarray | None = None,
    ) -> None:
        self._data, self._blocks, self._relative_depth = data, blocks, relative_depth
        self._glm, counts = BlockedGlm(design, blocks), data.counts
        informative = np.ones(counts.n_genes, bool) if informative is None else informative
        log_cpm, genes = self._log_cpm(), np.flatnonzero(informative)

        share = lowess_span(len(genes) * np.sqrt(max(self._glm.residual_df, 1)), 20, 0.02)
        shared = self._shared_dispersion(
            genes[np.argsort(-log_cpm[genes], kind="stable")[: int(np.ceil(share * len(genes)))]]
        )
        moments, scale = _deviance_moments(shared), 1.0
        # The counts are read as `scale` times those of an NB, which makes them the more discrete.
        for _ in range(2):
            variance, df, *_ = self._adjusted(genes, shared, shared / scale, scale, moments)
            if (known := df > 1e-8).sum() > 1:
                at = log_cpm[genes][known]
                trend = np.interp(at, *lowess(at, variance[known] ** 0.25, 0.5))
                scale = max(float(np.quantile(trend, 0.9)), 1.0) ** 4
        self._dispersion = shared / scale
        variance, df, self._deviance, self._converged = self._adjusted(
            None, self._dispersion, self._dispersion, scale, moments
        )

        prior_df, prior = robust_variance_prior(variance, df, log_cpm, informative)
        prior = np.where(informative, prior, prior.clip(1))  # rare genes vary at least as counting makes them
        # A prior that was learnt from other genes may raise a gene's variance, but not lower it.
        self._variance = np.maximum(moderated(variance, df, prior_df, prior), variance * ~informative).clip(
            LEAST_VARIANCE
        )
        self._df = np.minimum(df + prior_df, len(genes) * self._glm.residual_df)
        trended, own = (
            prior * self._dispersion,
            self._variance * self._dispersion,
        )  # as they act on large counts
        self.dispersions = Dispersions(trended, own, float(prior_df.max()), log_cpm)

    def test(self, comparison: Comparison) -> GeneTests:
        data, df = self._data, comparison.df
        gain, converged, change, error = self._against_null(comparison)
        statistic = gain.clip(0) / df / self._variance
        sums = data.weight_sums(comparison.sides)
        testable = sums[:, -1] > len(data.offset) - self._glm.residual_df + 1e-6
        return GeneTests(
            change,
            error * np.sqrt(self._variance)[:, None],
            statistic,
            df,
            np.where(testable, f_log_sf(statistic, df, self._df), np.nan),
            converged & self._converged,
            self.dispersions,
            sums,
            data.counts.gene_totals,
        )

    def _against_null(self, comparison: Comparison) -> tuple[np.ndarray, ...]:
        """The rise in deviance, whether its fit converged, and the fold change with its unscaled error."""
        data, df, dispersion, null = self._data, comparison.df, self._dispersion, comparison.null
        reduced = BlockedGlm(null, self._blocks)
        full = BlockedGlm(null.join(Design(comparison.tested, null.levels[:, :0])), self._blocks)

        def of_genes(genes: np.ndarray) -> tuple[np.ndarray, ...]:
            counts, depth, weights = self._read(genes)
            fit = reduced.fit(counts, depth, dispersion, weights)
            deviance = (weights * unit_deviances(counts, fit.mean, dispersion)).sum(0)
            finite = full.fit(
                *with_prior_count(counts, depth, FOLD_CHANGE_PRIOR_COUNT / data.mean_depth),
                dispersion,
                weights,
            )
            error = full.standard_errors(weights * finite.mean / (1 + dispersion * finite.mean), df)
            return deviance - self._deviance[genes], fit.converged, finite.coefficients[:, -df:], error

        return data.counts.map_genes(of_genes)

    def _read(self, genes: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """Counts, depths and weights, which broadcast to (samples x genes)."""
        data = self._data
        counts, depth = (
            data.counts.transposed[genes].astype(np.float64).T.toarray("C"),
            np.exp(data.offset)[:, None],
        )
        if self._relative_depth is not None:
            depth = depth * self._relative_depth[genes].T
        return (
            counts,
            depth,
            1.0 if data.weights is None else np.ascontiguousarray(data.cell_weights(genes).T),
        )

    def _log_cpm(self) -> np.ndarray:
        def of_genes(genes: np.ndarray) -> np.ndarray:
            counts, depth, weights = self._read(genes)
            counts, depth = with_prior_count(counts, depth, CPM_PRIOR_COUNT / self._data.mean_depth)
            mean = BlockedGlm(Design.empty(len(counts))).fit(counts, depth, CPM_DISPERSION, weights).mean
            return np.log2(1e6 * mean[0] / depth[0])

        return self._data.counts.map_genes(of_genes)

    def _adjusted_loglik(self, dispersion: float, genes: np.ndarray) -> np.ndarray:
        def of_genes(genes: np.ndarray) -> np.ndarray:
            counts, depth, weights = self._read(genes)
            mean = self._glm.fit(counts, depth, dispersion, weights).mean
            values = (
                _saturated(counts, weights, dispersion)
                - weights * unit_deviances(counts, mean, dispersion) / 2
            ).sum(0)
            return values - self._glm.log_determinant(weights * mean / (1 + dispersion * mean)) / 2

        return self._data.counts.map_genes(of_genes, genes)

    def _fitter(self, dispersion: float) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
        """From some genes and what `_read` gives of them, to their means and whether those converged."""
        return lambda _, counts, depth, weights: self._glm.fit(counts, depth, dispersion, weights)[::2]

    def _shared_dispersion(self, genes: np.ndarray) -> float:
        """At the peak of these genes' Cox-Reid adjusted likelihood."""
        found = optimize.minimize_scalar(
            lambda root: -self._adjusted_loglik(root**4, genes).sum(),
            bounds=(0.03, MAX_DISPERSION**0.25),
            options={"xatol": 2e-3},
        )
        return float(found.x**4)

    def _adjusted(
        self, genes: np.ndarray | None, fitted_at: float, dispersion: float, scale: float, moments: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Each gene's quasi-dispersion and its df, its plain deviance, and whether its fit converged."""
        fit = self._fitter(fitted_at)

        def of_genes(genes: np.ndarray) -> tuple[np.ndarray, ...]:
            counts, depth, weights = self._read(genes)
            mean, converged = fit(genes, counts, depth, weights)
            free = 1 - self._glm.leverages(weights * mean / (1 + dispersion * mean))
            place = (np.log((weights * mean / scale).clip(1e-100)) - TABULATED_LOG_MEANS[0]) / LOG_MEAN_STEP
            factor, unit_df = (
                np.interp(place, np.arange(len(each)), each, left=0) * (free > 1e-4) for each in moments
            )
            plain = weights * unit_deviances(counts, mean, dispersion)
            # As in edgeR, a weight also scales the dispersion of the deviance that is adjusted.
            scaled = (
                plain
                if np.ndim(weights) == 0
                else weights * unit_deviances(counts, mean, (dispersion * weights).clip(1e-8))
            )
            df, adjusted = (free * unit_df).sum(0), (factor * scaled).sum(0)
            return np.where(df > 1e-4, adjusted / df.clip(1e-4), 0), df, plain.sum(0), converged

        return self._data.counts.map_genes(of_genes, genes, CACHE_ENTRIES // len(self._data.offset))


def _saturated(counts: np.ndarray, weights: Any, dispersion: float) -> np.ndarray:
    """The log-likelihood of each count at a mean equal to it."""
    theta = np.array(1 / dispersion)
    return gamma_part(counts, weights, theta) + saturated_part(counts.clip(1e-100), weights, theta)


def _deviance_moments(dispersion: float) -> np.ndarray:
    """At each tabulated mean: the factor that gives a unit deviance the mean and variance of a chi-square, and its df."""
    # The far tail is summed by the trapezoid rule.
    counts = np.append(np.arange(200.0), np.geomspace(200, 2e5, 500))[:, None]
    deviances = unit_deviances(counts, np.exp(TABULATED_LOG_MEANS), dispersion)
    log_mass = _saturated(counts, np.ones(1), dispersion) - deviances / 2
    mass = np.exp(log_mass.clip(-200)) * np.gradient(counts, axis=0)
    first, second = ((mass * deviances**power).sum(0) / mass.sum(0) for power in (1, 2))
    return 2 * np.stack([first, first**2]) / (second - first**2)
