"""Each gene's quasi-likelihood model without the tested labels, and the terms of its score.

A count y has mean mu = scale * mean[bin] and variance mu + phi * mu^2. Its score is

    omega * (y - mu) / (1 + phi * mean[bin])

where omega is its observation weight. A bin's mean is that at its cells' *relative* depth: their depth, divided by
the typical depth of their side of the comparison. Both sides thus weight their cell types alike, even if one was
sequenced more deeply. `scale` restores each cell's exact depth.
"""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from ..._matrix import kernels
from ..._matrix.counts import Counts
from ..._matrix.walk import chunks
from ..._models.glm.blocked import BlockedGlm
from ..._models.glm.dispersion import Dispersions, pooled_log_cpm
from ..._models.weights import ModelWeights, Weights
from ..._numerics.design_matrix import Design
from ..._numerics.likelihood import MIN_WEIGHT
from ..._numerics.strata import Strata
from ..._runtime.settings import settings
from ..._runtime.threads import in_parallel
from ..composition import shrink_to_zero
from .dispersions import PRIOR_DF, estimate_moments, shrink_dispersions

#: The widths of a bin: in log depth, and in the cells' offsets of the log mu and logit pi behind their weights.
DEPTH_STEP, OFFSET_STEPS = 0.25, (0.5, 1.0)
#: The entries of an array of a job, so that dozens of them stay in the cache.
JOB_ENTRIES = 2**15
#: The fraction of the memory budget for one table of a pass.
TABLE_BUDGET_FRACTION = 1 / 16
MAX_LOG_MEAN = 40.0
SIDE_DEPTH_ITERATIONS = 8


class ScoreTerms(NamedTuple):
    """(bins x genes) tables. A count's score is `slope * count - scale * expected`, with `zero_expected` at a zero."""

    slope: np.ndarray
    expected: np.ndarray
    zero_expected: np.ndarray
    zero_weight: np.ndarray | None  # None without weights
    information: np.ndarray  # times `scale`, the mean of the expected term
    linear_variance: (
        np.ndarray
    )  # the score's variance is scale * linear_variance + scale^2 * quadratic_variance
    quadratic_variance: np.ndarray
    detection: np.ndarray | None  # the probability of a non-zero, if it was requested


class ScoreModel(Protocol):
    """What the score test needs of a null model."""

    counts: Counts
    bins: Strata
    scales: np.ndarray  # of the cells
    covariates: np.ndarray  # (bins x columns) that vary within the levels of `Blocks`
    has_zero_terms: bool  # whether `zero_expected` differs from `expected`
    is_rate_model: bool  # whether a change of rate multiplies `expected`, so that a comparison can refit it
    dispersions: Dispersions
    converged: np.ndarray

    def load_genes(self, genes: np.ndarray) -> None:
        """Prepare `compute_terms` for some genes."""

    def compute_terms(self, genes: np.ndarray, with_detection: bool = False) -> ScoreTerms: ...


def round_to_single(values: np.ndarray) -> np.ndarray:
    """The kernels read terms in single precision. Sums of squares cancel only if all sums use the same values."""
    return values.astype(np.float32).astype(np.float64)


def split_genes(genes: np.ndarray, entries_per_gene: float) -> list[np.ndarray]:
    """Batches whose float64 tables keep to the memory budget."""
    limit = TABLE_BUDGET_FRACTION * settings.max_memory / 8
    return [genes[part] for part in chunks(len(genes), entries_per_gene, limit)]


def estimate_side_depths(log_depth: np.ndarray, members: sparse.csr_array, null: Design) -> np.ndarray:
    """The part of each cell's log depth that its (cells x sets) memberships explain, beyond the covariates.

    An effect within two standard errors of 0 is dropped, so that random labels leave the scores exchangeable.
    """
    sizes, n_memberships = members.sum(0).clip(1), members.sum(1).clip(1)
    has_covariates = null.blocks is not None or null.matrix.shape[1] > 1
    side_depths = np.zeros(len(log_depth))
    for _ in range(SIDE_DEPTH_ITERATIONS if has_covariates else 1):  # backfitting
        residuals = log_depth - side_depths
        residuals = (
            null.residuals(residuals[:, None])[:, 0] if has_covariates else residuals - residuals.mean()
        )
        effects = (residuals + side_depths) @ members / sizes
        side_depths = members @ effects / n_memberships
    variances = np.var(log_depth - side_depths) * (1 / sizes - 1 / len(log_depth))
    return members @ shrink_to_zero(effects, variances) / n_memberships


class ZeroWeightModel:
    """A ZINB model, evaluated at the centres of bins of cells."""

    def __init__(self, weights: ModelWeights, bins: Strata) -> None:
        self._parameters = weights.parameters
        self._predictors = [predictor.of_strata(bins) for predictor in weights.predictors]

    @staticmethod
    def compute_bin_keys(weights: ModelWeights, refinement: int = 1) -> list[np.ndarray]:
        steps = zip(weights.predictors, OFFSET_STEPS, strict=True)
        return [np.rint(refinement * predictor.mean_offset() / step) for predictor, step in steps]

    def evaluate(self, genes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """(bins x genes) NB means, NB probabilities of a zero, probabilities of no excess zero, and weights of zeros."""
        parameters = self._parameters[genes]
        log_mu, logit_pi = (predictor.of_genes(genes, parameters).T.copy() for predictor in self._predictors)
        # A gene that the fit left out has no parameters, and no excess zeros.
        is_missing, theta = np.isnan(logit_pi), np.exp(np.nan_to_num(parameters[:, -1]))
        log_mu[is_missing], logit_pi[is_missing] = 0, -np.inf
        mu = np.exp(np.minimum(log_mu, MAX_LOG_MEAN))
        log_nb_zero = -theta * np.log1p(mu / theta)
        present, zero_weight = (
            1 / (1 + np.exp(np.minimum(logit, 80))) for logit in (logit_pi, logit_pi - log_nb_zero)
        )
        return mu, np.exp(log_nb_zero), present, np.maximum(zero_weight, MIN_WEIGHT)


class NullModel:
    """The model of the module's docstring, for some genes.

    Cells of a bin share their relative depth, their covariates and the weight of their zeros. Weights that come from
    no model differ in every cell, so each cell is then a bin.
    """

    is_rate_model = True

    def __init__(
        self,
        counts: Counts,
        weights: Weights | None,
        log_depth: np.ndarray,
        log_side_depth: np.ndarray | float,
        design: Design,
        covariates: np.ndarray,
        genes: np.ndarray,
    ) -> None:
        """`design` and `covariates` have a row for each cell. Only `genes` are fitted."""
        if isinstance(weights, ModelWeights) and len(weights.predictors) == 1:
            weights = None
        self.counts, self._weights, self.has_zero_terms = counts, weights, isinstance(weights, ModelWeights)
        patterns, relative_depth = design.coarse_strata(), log_depth - log_depth.mean() - log_side_depth
        keys = [patterns.codes, np.rint(relative_depth / DEPTH_STEP).astype(int)]
        if isinstance(weights, ModelWeights):
            keys += ZeroWeightModel.compute_bin_keys(weights)
        elif weights is not None:
            keys = [np.arange(counts.n_cells)]
        self.bins = bins = Strata.of(*keys)
        self._zero_model = ZeroWeightModel(weights, bins) if isinstance(weights, ModelWeights) else None

        def average_by_pattern(values: np.ndarray) -> np.ndarray:
            return patterns.means(values)[patterns.codes[bins.first]]

        self.covariates = average_by_pattern(covariates)
        design = replace(design.take(bins.first), matrix=average_by_pattern(design.matrix))
        self._glm = BlockedGlm(design, design.blocks)
        self._depths = np.exp(bins.means(relative_depth))[:, None]
        self.log_depth = log_depth
        self.scales = np.exp(log_depth - log_depth.mean()) / self._depths[bins.codes, 0]
        #: (bins x 1) means of the scales, and of their squares.
        self._scale_moments = [bins.means(self.scales**power)[:, None] for power in (1, 2)]

        self.converged = np.ones(counts.n_genes, bool)
        self._moments = np.zeros((3, counts.n_genes))
        self._columns = np.full(counts.n_genes, -1)
        for batch in split_genes(genes, 4 * len(bins)):
            self.load_genes(batch)
        log_cpm, (trend, genewise) = pooled_log_cpm(counts), np.full((2, counts.n_genes), np.nan)
        estimates, means, n_effective = self._moments[:, genes]
        trend[genes], genewise[genes] = shrink_dispersions(estimates, means, n_effective, log_cpm[genes])
        self.dispersions = Dispersions(trend, genewise, PRIOR_DF, log_cpm)

    def load_genes(self, genes: np.ndarray) -> None:
        """Fit the means of a batch of genes, unless they are those at hand."""
        if (self._columns[genes] >= 0).all():
            return
        shape, cell_arrays = (len(self.bins), len(genes), 4), [self.bins.codes, self.scales]
        sums = self.counts.take_genes(genes).sum_chunks(kernels.add_moments, shape, cell_arrays)
        self._columns[:], self._means = -1, np.empty(shape[:2])
        self._columns[genes] = np.arange(len(genes))

        def fit_job(part: slice) -> None:
            self._means[:, part] = self._fit_genes(genes[part], *np.moveaxis(sums[:, part], 2, 0).copy())

        width = len(self.bins) + self._glm.matrix.shape[1] ** 2
        list(in_parallel(fit_job, chunks(len(genes), min(width, JOB_ENTRIES / 16), JOB_ENTRIES)))

    def _fit_genes(
        self,
        genes: np.ndarray,
        detected: np.ndarray,
        totals: np.ndarray,
        squares: np.ndarray,
        scaled: np.ndarray,
    ) -> np.ndarray:
        """Return (bins x genes) means from the sums of `add_moments`, and record the dispersions' moments."""
        weight_sums = np.broadcast_to(self.bins.sizes[:, None] * 1.0, totals.shape)
        if self._zero_model is not None:
            weight_sums = detected + self._zero_model.evaluate(genes)[3] * (weight_sums - detected)
        elif self._weights is not None:
            weight_sums = self._weights.of_genes(genes).T.astype(np.float64)
            totals, squares, scaled = (weight_sums * sums for sums in (totals, squares, scaled))
        exposures, squared_exposures = (weight_sums * moment for moment in self._scale_moments)
        if self._glm.matrix.shape[1]:
            # A dispersion of 1 bounds the leverage of large counts; the estimate is consistent under any.
            fit = self._glm.fit(totals / exposures.clip(1e-300), self._depths, 1.0, exposures)
            means, self.converged[genes] = fit.mean, fit.converged
        else:
            rates = self._glm.sums(totals) / self._glm.sums(exposures * self._depths).clip(1e-300)
            means = rates[self._glm.blocks.codes] * self._depths
        n_effective, expected_squares = weight_sums.sum(0), squared_exposures * means**2
        n_coefficients = (self._glm.sums(totals) > 0).sum(0) + self._glm.matrix.shape[1]
        residual_squares = squares - 2 * means * scaled + expected_squares
        residual_squares *= n_effective / (n_effective - n_coefficients).clip(1)
        dispersion = estimate_moments(residual_squares - totals, expected_squares, means)
        self._moments[:, genes] = dispersion, totals.sum(0) / n_effective.clip(1e-300), n_effective
        return means

    def compute_terms(self, genes: np.ndarray, with_detection: bool = False) -> ScoreTerms:
        means, dispersion = self._means.take(self._columns[genes], 1), self.dispersions.genewise[genes]
        slope = 1 / (1 + dispersion * means)
        expected = information = zero_expected = round_to_single(slope * means)
        linear, quadratic, zero_weight = slope * expected, dispersion * expected**2, None
        detection = None
        if with_detection:
            detection = -np.expm1(-np.log1p(dispersion * means * self._scale_moments[0]) / dispersion)
        if self._zero_model is not None:
            _, nb_zero, present, zero_weight = self._zero_model.evaluate(genes)
            information, zero_expected = present * expected, round_to_single(zero_weight * expected)
            # Uncertainty about which zeros are excess ones takes information from the mean.
            retained = present * (1 - nb_zero * expected * (1 - zero_weight)).clip(0)
            linear, quadratic = retained * linear, retained * quadratic
            detection = None if detection is None else present * detection
        elif self._weights is not None:
            zero_weight = self._weights.of_genes(genes).T.astype(np.float64)
            expected = information = zero_expected = round_to_single(zero_weight * expected)
            slope, linear, quadratic = zero_weight * slope, zero_weight * linear, zero_weight * quadratic
        return ScoreTerms(
            slope, expected, zero_expected, zero_weight, information, linear, quadratic, detection
        )

    def compute_relative_variances(self, genes: np.ndarray) -> np.ndarray:
        """Each gene's variance, over that of genes as abundant."""
        estimates, means, _ = self._moments[:, genes]
        return (1 + estimates * means).clip(0) / (1 + self.dispersions.trended[genes] * means)
