"""From sums over rows of cells to a score statistic and a fold change.

Arrays have an axis of rows or of comparisons, then one of genes, and then any axes of columns.
"""

from typing import NamedTuple

import numpy as np

from ..._models.glm.fit import TESTED_RIDGE
from ..._numerics.linalg import pair_basis
from ..._numerics.strata import indicators
from .block_sums import BlockSums, CovariateSums
from .hypotheses import Hypotheses

TINY = 1e-300
#: Added to the observed and to the expected count of each side.
PRIOR_COUNT = 0.5
#: A level's variance is halfway between its own and the gene's if it rests on so many non-zeros.
PRIOR_NONZEROS = 15
#: Newton's method for fold changes: its steps, their length in log mean, and the step that ends it.
MAX_STEPS, MAX_STEP_LENGTH, STEP_TOLERANCE = 30, 2.0, 1e-2


class Regression:
    """Weighted least squares on the covariates and the tested columns, with an intercept for each stratum."""

    def __init__(
        self, hypotheses: Hypotheses, columns: np.ndarray, scatter: np.ndarray | None, weights: np.ndarray
    ) -> None:
        """`columns` holds each row's means, and `scatter` the covariance of the first columns within the row."""
        self._hypotheses, self._scatter, strata = hypotheses, scatter, hypotheses.strata
        self._n_covariates, weights = columns.shape[2] - hypotheses.df, weights[..., None]
        self.centered = columns - strata.expand(strata.sum(weights * columns) / (strata.sum(weights) + TINY))
        self.gram = self.sum_squares(self.centered, weights[..., 0])
        #: The (comparisons x genes x columns x df) coefficients that leave the residuals of the tested columns.
        self._projection = None
        if size := self._n_covariates:
            # Above what rounding leaves of a covariate that is constant in these cells.
            ridge = 1e-9 * hypotheses.comparisons.sum(weights)[..., None] * np.eye(size)
            self.gram[..., :size, :size] += ridge
            slopes = solve(self.gram[..., :size, :size], self.gram[..., :size, size:])
            identity = np.broadcast_to(
                np.eye(hypotheses.df), (*slopes.shape[:2], hypotheses.df, hypotheses.df)
            )
            self._projection = np.concatenate([-slopes, identity], 2)

    def sum_squares(self, columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted Gram matrix of the cells' columns, from their rows' means `columns`."""
        comparisons = self._hypotheses.comparisons
        gram = comparisons.sum_outer(weights[..., None] * columns, columns)
        if self._scatter is not None:
            size = self._scatter.shape[2]
            gram[..., :size, :size] += comparisons.sum(weights[..., None, None] * self._scatter)
        return gram

    def compute_gradient(self, residuals: np.ndarray, within_rows: np.ndarray | None) -> np.ndarray:
        """`within_rows` holds each row's products of the residuals and the centred first columns."""
        terms = self.centered * residuals[..., None]
        if within_rows is not None:
            terms[..., : within_rows.shape[2]] += within_rows
        return self._hypotheses.comparisons.sum(terms)

    def residualize(self, vectors: np.ndarray) -> np.ndarray:
        """From products with all columns to those with the residuals of the tested columns."""
        return vectors if self._projection is None else np.vecmat(vectors, self._projection)

    def residualize_gram(self, gram: np.ndarray) -> np.ndarray:
        return gram if self._projection is None else self._projection.mT @ gram @ self._projection

    def compute_exposure(self, direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's mean and variance of the residuals of the tested columns, combined by `direction`."""
        if self._projection is not None:
            direction = np.matvec(self._projection, direction)
        direction = self._hypotheses.comparisons.expand(direction)
        means = dot(self.centered, direction)
        if self._scatter is None:
            return means, np.zeros(means.shape)
        varying = direction[..., : self._scatter.shape[2]]
        return means, dot(np.matvec(self._scatter, varying), varying).clip(0)

    @property
    def is_estimable(self) -> np.ndarray:
        """Whether the covariates leave anything of the tested columns."""
        tested = self.gram[..., self._n_covariates :, self._n_covariates :]
        return trace(self.residualize_gram(self.gram)) > 1e-7 * trace(tested) + 1e-200


def solve(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Of stacks of positive semi-definite matrices."""
    if (size := matrices.shape[-1]) == 1:
        return right / (matrices + TINY)
    ridge = 1e-12 * np.abs(trace(matrices))[..., None, None] + 1e-100
    return np.linalg.solve(matrices + ridge * np.eye(size), right)


def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Along the last axis, which is often of length 1."""
    return left[..., 0] * right[..., 0] if left.shape[-1] == 1 else np.einsum("...k,...k->...", left, right)


def trace(matrices: np.ndarray) -> np.ndarray:
    return matrices[..., 0, 0] if matrices.shape[-1] == 1 else np.einsum("...kk->...", matrices)


class Statistic(NamedTuple):
    """The score test of each comparison and gene."""

    z: np.ndarray  # at least 0
    direction: np.ndarray  # a unit vector of the tested columns' scores
    variance_ratio: np.ndarray  # the variance from each row's own scores, over the pooled one
    row_variances: np.ndarray  # of the rows' sums
    combination: np.ndarray  # of the tested columns, along which `z` is measured


class RowScores:
    """The scores of some genes, after each comparison has refitted the rate of each stratum to its own cells.

    Scores are linear in the counts, so that takes one ratio of sums. Each row's scores are then multiplied by their
    precision, which differs from 1 only where the sides differ in depth.
    """

    def __init__(
        self, hypotheses: Hypotheses, block_sums: BlockSums, log_shifts: np.ndarray, is_rate_model: bool
    ) -> None:
        """`log_shifts` holds the (comparisons x df) fold changes that most genes share, which belong to depth."""
        self._hypotheses, self._block_sums, strata = hypotheses, block_sums, hypotheses.strata
        self._sums = sums = block_sums.scores.combine(hypotheses.row_blocks)
        self._detected = hypotheses.row_blocks @ block_sums.detected
        self._is_rate_model = is_rate_model
        self._precision = self._rate = np.ones(sums.observed.shape)
        if is_rate_model:
            shift = np.exp(np.vecdot(hypotheses.tested, hypotheses.comparisons.expand(log_shifts)))[:, None]
            self._precision = sums.compute_precision(shift)
            observed = strata.sum(self._precision * sums.observed) * (strata.sum(self._detected) > 0)
            expected = strata.sum(self._precision * shift * sums.expected)
            self._rate = shift * strata.expand(observed.clip(0) / expected.clip(TINY))
        self._observed = self._precision * sums.observed
        self._expected = (scaled_rate := self._precision * self._rate) * sums.expected
        information = self._expected if sums.information is sums.expected else scaled_rate * sums.information
        self._information = information.clip(0)

        self._columns = np.hstack([hypotheses.covariates, hypotheses.tested])[:, None]
        self._scatter = self._within_rows = None
        if block_sums.covariates is not None:
            covariate_sums = block_sums.covariates.combine(hypotheses.row_blocks)
            means, self._scatter = covariate_sums.compute_moments(sums.information)
            within_rows = covariate_sums.score - means * (sums.observed - sums.expected)[..., None]
            self._within_rows = self._precision[..., None] * within_rows
            self._columns = _prepend_columns(means, self._columns)

    def compute_statistic(self) -> tuple[Statistic, Regression]:
        hypotheses = self._hypotheses
        regression = Regression(hypotheses, self._columns, self._scatter, self._information)
        score = regression.residualize(
            regression.compute_gradient(self._observed - self._expected, self._within_rows)
        )
        squares = self._precision**2 * self._sums.compute_squares(self._rate)
        variances = self._estimate_variances(squares)
        covariance, row_covariance = (
            regression.residualize_gram(regression.sum_squares(regression.centered, weights))
            for weights in (variances, squares)
        )
        is_testable = regression.is_estimable & (trace(covariance) > 1e-12 * trace(regression.gram))
        combination = solve(covariance, (score * is_testable[..., None])[..., None])[..., 0]
        # Fitting took degrees of freedom from the squares. The permutation variance allows for the first.
        n_coefficients = hypotheses.n_strata + self._columns.shape[2] - hypotheses.df
        df_factor = (hypotheses.n_cells - n_coefficients).clip(0.5) / (hypotheses.n_cells - 1).clip(1)
        z = np.sqrt(dot(score, combination).clip(0) * df_factor[:, None])
        direction = score / (np.sqrt(dot(score, score)) + TINY)[..., None]
        variance_ratio = trace(row_covariance) / (trace(covariance) + TINY) * is_testable
        return Statistic(z, direction, variance_ratio, variances, combination), regression

    def _estimate_variances(self, squares: np.ndarray) -> np.ndarray:
        """The model divides a level's variance among its rows, and the level's squared scores say how much it is."""
        hypotheses, sums = self._hypotheses, self._sums
        comparisons, levels = hypotheses.comparisons, hypotheses.variance_levels
        factor = self._precision**2 * self._rate
        model = factor * (sums.linear_variance.clip(0) + self._rate * sums.quadratic_variance.clip(0))
        model_total = comparisons.sum(model) + TINY
        scale = comparisons.expand(overall := comparisons.sum(squares) / model_total)
        if len(levels) > len(comparisons):
            level_model = levels.sum(model) + TINY
            level_scale = levels.expand(levels.sum(squares) / level_model)
            n_nonzeros = comparisons.expand(comparisons.sum(self._detected) / model_total) * levels.expand(
                level_model
            )
            shrunk = level_scale + (scale - level_scale) / (1 + n_nonzeros / PRIOR_NONZEROS)
            # A level that lies on one side, as in an interaction, varies least just when it is low by chance.
            is_one_sided = levels.expand(hypotheses.is_one_sided)
            shrunk[is_one_sided] = np.maximum(level_scale[is_one_sided], scale[is_one_sided])
            scale = shrunk
        if not self._is_rate_model:  # a gene without zeros has only a trace of the mean's score left to vary
            scale = scale + comparisons.expand((1 - overall).clip(0))
        if hypotheses.df > 1:  # a joint test is conservative without what follows
            return scale * model
        # The few counts of a shallow side dominate `squares`, so one that is low by chance would shrink its own
        # variance. Dividing by the precision gives the deeper side its share, and the larger scale is used.
        precision = self._precision + 1e-30
        balanced = comparisons.sum(squares / precision) / (comparisons.sum(model / precision) + TINY)
        return scale * model * comparisons.expand((balanced / (overall + TINY)).clip(1))

    def compute_detection_z(self) -> np.ndarray:
        """(comparisons x genes x df) z-scores of the number of non-zeros."""
        hypotheses, strata = self._hypotheses, self._hypotheses.strata
        expected = (hypotheses.row_blocks @ self._block_sums.expected_detected).clip(0)
        expected *= strata.expand((strata.sum(self._detected) / (strata.sum(expected) + TINY)).clip(max=1))
        variances = (expected * (1 - expected / hypotheses.row_sizes[:, None])).clip(0)
        regression = Regression(hypotheses, self._columns, self._scatter, variances)
        score = regression.residualize(regression.compute_gradient(self._detected - expected, None))
        return score / np.sqrt(
            np.einsum("...kk->...k", regression.residualize_gram(regression.gram)).clip(0) + 1e-12
        )

    def estimate_fold_changes(self) -> tuple[np.ndarray, np.ndarray]:
        """A Poisson regression of the observed on the expected terms, and its sandwich standard errors.

        For two means without further covariates this is the estimate of Mantel and Haenszel, in closed form.
        """
        hypotheses, comparisons, df = self._hypotheses, self._hypotheses.comparisons, self._hypotheses.df
        by_set, block_sums = hypotheses.blocks.by_set, self._block_sums
        # What one count adds to a score, on average over all cells.
        gene_unit = by_set.sum(block_sums.scores.observed)[-1] / by_set.sum(block_sums.total)[-1].clip(1)
        count_unit = self._precision * gene_unit
        leverage = hypotheses.row_sizes * np.linalg.norm(hypotheses.centered_tested, axis=1)
        leverage /= comparisons.expand(comparisons.sum(leverage)) + TINY
        prior = count_unit * ((df + 1) * PRIOR_COUNT * leverage)[:, None]
        observed, expected = self._observed.clip(0) + prior, self._expected.clip(0) + prior + TINY

        coefficients = np.zeros((len(comparisons), observed.shape[1], self._columns.shape[2]))
        if hypotheses.is_pair:
            terms = (
                observed * Regression(hypotheses, hypotheses.tested[:, None], None, expected).centered[..., 0]
            )
            higher, lower = (comparisons.sum(np.maximum(side, 0)) + 1e-100 for side in (terms, -terms))
            coefficients[..., -1] = np.log(higher / lower)
        fitted, regression = self._fit_rows(coefficients, observed, expected, gene_unit)

        squares = (
            self._precision**2 * self._sums.compute_squares(self._rate * fitted / expected)
            + prior * count_unit
        )
        bread = solve(regression.residualize_gram(regression.gram) + 1e-100 * np.eye(df), np.eye(df))
        meat = regression.residualize_gram(regression.sum_squares(regression.centered, squares))
        variances = (
            meat[..., 0] * bread[..., 0] ** 2 if df == 1 else np.einsum("...kk->...k", bread @ meat @ bread)
        )
        return coefficients[..., -df:], np.sqrt(np.abs(variances))

    def _fit_rows(
        self, coefficients: np.ndarray, observed: np.ndarray, expected: np.ndarray, count_unit: np.ndarray
    ) -> tuple[np.ndarray, Regression]:
        """Update `coefficients` in place by Newton's method, with the strata's intercepts profiled out.

        Variation of the covariates within rows enters as a quadratic term. Returns the fitted values of the last step.
        """
        hypotheses, comparisons, strata = (
            self._hypotheses,
            self._hypotheses.comparisons,
            self._hypotheses.strata,
        )
        totals, is_active = strata.sum(observed), np.ones(coefficients.shape[:2], bool)
        # It keeps a curve from closing in on a lone large count. A mean for each set needs none.
        is_curve = not hypotheses.is_pair and hypotheses.blocks.n_sets > hypotheses.df + 1
        is_tested = np.arange(coefficients.shape[2])[::-1] < hypotheses.df
        ridge = np.outer(TESTED_RIDGE * is_curve * count_unit, is_tested)
        predictor_point = coefficients.copy()
        for _ in range(MAX_STEPS):
            row_coefficients = comparisons.expand(predictor_point)
            fitted = expected * np.exp(dot(self._columns, row_coefficients).clip(-100, 100))
            fitted *= strata.expand(totals / (strata.sum(fitted) + TINY))
            regression = Regression(hypotheses, self._columns, self._scatter, fitted)
            if hypotheses.is_pair and coefficients.shape[2] == 1:
                break
            within_rows = self._within_rows
            if self._scatter is not None:
                varying = row_coefficients[..., : self._scatter.shape[2]]
                within_rows = within_rows - fitted[..., None] * np.matvec(self._scatter, varying)
            gradient = regression.compute_gradient(observed - fitted, within_rows) - ridge * predictor_point
            step = solve(regression.gram + ridge[..., None] * np.eye(len(is_tested)), gradient[..., None])[
                ..., 0
            ]
            step *= (is_active & regression.is_estimable)[..., None]
            length = np.abs(step).max(2)
            coefficients += step * (MAX_STEP_LENGTH / length.clip(MAX_STEP_LENGTH))[..., None]
            # A finished gene keeps its last fit, so that no result depends on the other genes of the job.
            if not (is_active := length > STEP_TOLERANCE).any():
                break
            predictor_point[is_active] = coefficients[is_active]
        return fitted, regression


def _prepend_columns(first: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.concatenate([first, np.broadcast_to(others, (*first.shape[:2], others.shape[2]))], 2)


def find_estimable(hypotheses: Hypotheses, covariates: np.ndarray) -> np.ndarray:
    """For each comparison, whether its strata and (cells x columns) `covariates` leave anything to test."""
    blocks, sizes = hypotheses.blocks, hypotheses.row_sizes[:, None]
    columns, scatter = hypotheses.tested[:, None], None
    if covariates.shape[1]:
        values, members = blocks.take_members(covariates), indicators(blocks.codes[:, 0]).T
        first, second = (
            blocks.append_totals(members @ terms)[:, None] for terms in (values, pair_basis(values))
        )
        means, scatter = (
            CovariateSums(first, first, second).combine(hypotheses.row_blocks).compute_moments(sizes)
        )
        columns = _prepend_columns(means, columns)
    return Regression(hypotheses, columns, scatter, sizes).is_estimable[:, 0]
