"""Whether cell types' proportions differ between groups of samples.

Each type's cells are compared with those of the baseline types in the same sample, in a logistic model with extra
variation between samples (Williams 1982) and a moderated F test. A type that is found to change leaves the
baseline, so that it does not move the others.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from .._numerics.pvalues import f_log_sf
from .._numerics.strata import indicators
from .._numerics.variance_prior import moderated, variance_prior

#: A type leaves the baseline if its Bonferroni-adjusted p-value is below this.
BASELINE_ALPHA = 0.2
#: Cells added to each sample's type and baseline, which keep the logits of absent types finite.
TEST_PSEUDOCOUNT, EFFECT_PSEUDOCOUNT = 1e-3, 0.25
#: A few cell types cannot show that their variances are equal, so the prior counts for at most so many df.
MAX_PRIOR_DF = 4
MAX_NEWTON_STEPS, MAX_LOGIT_STEP, DEVIANCE_TOLERANCE = 50, 3.0, 1e-7
VARIANCE_STEPS = 4


class AbundanceDesign(NamedTuple):
    """Of the samples of one comparison."""

    in_group: np.ndarray
    covariates: np.ndarray  # (samples x columns), independent of each other and of the blocks
    blocks: np.ndarray  # codes of the samples that share an intercept

    @property
    def residual_df(self) -> int:
        return len(self.blocks) - (int(self.blocks.max()) + 1) - self.covariates.shape[1] - 1


class AbundanceTests(NamedTuple):
    """An entry for each cell type. Logarithms are natural."""

    log_fold_change: np.ndarray
    standard_error: np.ndarray
    log_p: np.ndarray
    is_baseline: np.ndarray


class LogisticFit(NamedTuple):
    """A row for each cell type."""

    deviance: np.ndarray
    coefficients: np.ndarray  # (types x columns)
    variances: np.ndarray  # of the coefficients, unscaled


def compare_proportions(
    counts: np.ndarray, design: AbundanceDesign, is_baseline: np.ndarray | None = None
) -> AbundanceTests:
    """`counts` is (samples x types). Without `is_baseline`, it starts as all types and keeps more than half."""
    if is_baseline is not None:
        return compare_with_baseline(counts, design, is_baseline)
    is_baseline = counts.any(0)
    type_count = is_baseline.sum()
    while True:
        tests = compare_with_baseline(counts, design, is_baseline)
        log_p = np.where(is_baseline, np.nan_to_num(tests.log_p), 0)
        if log_p.min() > np.log(BASELINE_ALPHA / type_count) or 2 * (is_baseline.sum() - 1) <= type_count:
            return tests
        # The type that moves the others has the largest change, but a stabler one may have the smallest p-value.
        bounds = np.where(is_baseline, np.abs(tests.log_fold_change) - tests.standard_error, np.nan)
        is_baseline = is_baseline & (np.arange(len(bounds)) != np.nanargmax(bounds))


def compute_baseline_weights(
    counts: np.ndarray, design: AbundanceDesign, is_baseline: np.ndarray
) -> np.ndarray:
    """Return weights inverse to the types' overdispersion, which is measured blind to the groups."""
    totals = (counts @ is_baseline)[:, None] + counts * ~is_baseline + 2 * TEST_PSEUDOCOUNT
    null = fit_logistic(
        counts + TEST_PSEUDOCOUNT, totals, np.ones(counts.shape), design.covariates, design.blocks
    )
    weights = is_baseline / (null.deviance / (design.residual_df + 1)).clip(1)
    type_totals = counts.sum(0) * is_baseline
    return weights * type_totals.sum() / max(type_totals @ weights, 1e-100)


def compare_with_baseline(
    counts: np.ndarray, design: AbundanceDesign, is_baseline: np.ndarray
) -> AbundanceTests:
    """Test each type against the sum of the other baseline types."""
    baseline_weights = compute_baseline_weights(counts, design, is_baseline)
    others = ((counts @ baseline_weights)[:, None] - counts * baseline_weights).clip(0)
    totals, blocks = counts + others, indicators(design.blocks).T
    full_columns = np.column_stack([design.covariates, design.in_group])
    # A block without the type or without its baseline is fitted exactly, and says nothing of the variance.
    is_informative = (blocks @ counts > 0) & (blocks @ others > 0)
    df = ((blocks @ (totals > 0) - 1) * is_informative).sum(0) - full_columns.shape[1]
    is_testable = (df > 0) & (design.in_group @ totals > 0) & (~design.in_group @ totals > 0)
    if not is_testable.any():
        missing = np.full(counts.shape[1], np.nan)
        return AbundanceTests(missing, missing, missing, is_baseline)
    df = np.where(is_testable, df, 0)

    def fit_model(
        columns: np.ndarray, weights: np.ndarray, pseudocount: float = TEST_PSEUDOCOUNT
    ) -> LogisticFit:
        return fit_logistic(counts + pseudocount, totals + 2 * pseudocount, weights, columns, design.blocks)

    # The logit of a sample has the binomial variance, plus a variance between samples.
    block_proportions = (blocks @ counts / (blocks @ totals).clip(1e-100))[design.blocks]
    information = totals * block_proportions * (1 - block_proportions)
    between_variance = 0.0
    for _ in range(VARIANCE_STEPS):
        weights = 1 / (1 + between_variance * information)
        scales = fit_model(full_columns, weights).deviance / df.clip(1)
        slopes = (weights * information).mean(0)
        step = np.average((scales - 1)[is_testable] / slopes[is_testable], weights=slopes[is_testable] ** 2)
        between_variance = max(between_variance + step, 0)
    weights = 1 / (1 + between_variance * information)

    full, null = fit_model(full_columns, weights), fit_model(design.covariates, weights)
    scales = full.deviance / df.clip(1)
    prior_df, prior_scale = variance_prior(scales, df, np.zeros(len(df)))
    prior_df = min(prior_df, MAX_PRIOR_DF)
    # No type varies less than the sampling of cells makes it.
    scales = np.maximum(moderated(scales, df, prior_df, prior_scale), weights.mean(0))
    log_p = f_log_sf((null.deviance - full.deviance).clip(0) / scales, 1, df + prior_df)
    effect = fit_model(full_columns, weights, EFFECT_PSEUDOCOUNT)
    columns = effect.coefficients[:, -1], np.sqrt(effect.variances[:, -1] * scales), log_p
    changes, errors, log_p = np.where(is_testable, columns, np.nan)
    return AbundanceTests(changes, errors, log_p, is_baseline)


def fit_logistic(
    successes: np.ndarray, totals: np.ndarray, weights: np.ndarray, columns: np.ndarray, blocks: np.ndarray
) -> LogisticFit:
    """Fit each type by reweighted least squares, with the blocks' intercepts absorbed. The arrays are (samples x types)."""
    members, observed = indicators(blocks).T, successes / totals
    sample_count, type_count = totals.shape
    logits = special.logit((members @ (weights * successes)) / (members @ (weights * totals)))[blocks]
    coefficients = np.zeros((type_count, columns.shape[1]))
    for _ in range(MAX_NEWTON_STEPS):
        proportions = special.expit(logits)
        working = (weights * totals * proportions * (1 - proportions)).clip(1e-12)
        residuals, block_weights = weights * totals * (observed - proportions), members @ working
        block_sums = members @ (working[..., None] * columns[:, None]).reshape(sample_count, -1)
        block_means = block_sums.reshape(*block_weights.shape, columns.shape[1]) / block_weights[..., None]
        centered = (columns[:, None] - block_means[blocks]).swapaxes(0, 1)
        inverse = np.linalg.pinv(centered.mT @ (centered * working.T[..., None]), hermitian=True)
        step = np.matvec(inverse, np.vecmat(residuals.T, centered))
        logit_step = (members @ residuals / block_weights)[blocks] + np.matvec(centered, step).T
        step_scale = MAX_LOGIT_STEP / np.abs(logit_step).max(0).clip(MAX_LOGIT_STEP)
        logits, coefficients = logits + step_scale * logit_step, coefficients + step_scale[:, None] * step
        if (residuals * logit_step).sum(0).max() < DEVIANCE_TOLERANCE:
            break
    log_ratios = successes * (np.log(observed) - special.log_expit(logits))
    log_ratios += (totals - successes) * (np.log1p(-observed) - special.log_expit(-logits))
    return LogisticFit(2 * (weights * log_ratios).sum(0).clip(0), coefficients, np.diagonal(inverse, 0, 1, 2))
