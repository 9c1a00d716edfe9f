"""A likelihood ratio test in each gene's own ZINB model.

A gene's mean, zero probability and dispersion are all refitted under each hypothesis. So the zeros
of an on/off marker can be read as true zeros under the alternative, which fixed weights forbid.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from .._matrix.walk import product
from .._models.glm.dispersion import Dispersions, pooled_log_cpm
from .._models.glm.fit import TESTED_RIDGE
from .._models.wave.gene_zinb import GeneZinb
from .._models.weights import weight_terms
from .._numerics.linalg import contrast_covariance, standard_errors
from .._numerics.newton import Solution
from .._numerics.pvalues import chi2_log_sf
from .comparison import Comparison, GeneTests
from .composition import best_detected, composition_bias
from .experiment import Experiment

#: A chi-square for the difference in detection, above which a gene may be switched off on one side.
#: A third of it will do for a side without any count.
SWITCH_EVIDENCE = 9.0
SWITCHED_LOGIT_PI = -2.0


class ZinbLrt:
    """The genes' models under one null design, with their empirical Bayes prior."""

    def __init__(self, experiment: Experiment, comparison: Comparison, test: str) -> None:
        self._experiment, self._test = experiment, test
        models = experiment.gene_models(comparison.null, comparison.covariates)
        first = models.fit_all(models.start())
        self._models = models.with_estimated_prior(first)
        self._start = first.parameters

    def test(self, comparison: Comparison) -> GeneTests:
        counts, models = self._experiment.counts, self._models
        if self._experiment.size_factors is None:
            # Only fold changes are read, so the null values do not matter.
            unshifted = ZinbNull(models, self._start, np.zeros(counts.n_genes), "mean")
            found = unshifted.alternative(best_detected(self._experiment), comparison)
            models = models.with_offset(comparison.tested @ composition_bias(found.change, found.error))
        fitted = models.fit_all(self._start)
        null = ZinbNull(models, fitted.parameters, fitted.value, self._test)
        found = null.alternative(np.arange(counts.n_genes), comparison)
        trend, own = np.exp(-models.prior.mean), np.exp(-found.log_theta)
        dispersions = Dispersions(trend, own, 2 / models.prior.variance, pooled_log_cpm(counts))
        df = comparison.df * (2 if self._test == "both" else 1)
        testable = found.weight_sums[:, 2] > comparison.design.matrix.shape[1]
        return GeneTests(
            found.change,
            found.error,
            found.statistic,
            df,
            np.where(testable, chi2_log_sf(found.statistic, df), np.nan),
            found.converged & fitted.converged,
            dispersions,
            found.weight_sums,
            counts.gene_totals,
        )


class Alternative(NamedTuple):
    """Each gene's fit with the tested columns."""

    statistic: np.ndarray
    change: np.ndarray
    error: np.ndarray
    log_theta: np.ndarray
    converged: np.ndarray
    weight_sums: np.ndarray


class ZinbNull(NamedTuple):
    """The fitted null models, from which the alternatives start."""

    models: GeneZinb
    parameters: np.ndarray
    value: np.ndarray
    test: str

    def alternative(self, genes: np.ndarray, comparison: Comparison) -> Alternative:
        return self.models.counts.map_genes(
            lambda some: self._alternative(some, comparison), genes, len(genes)
        )

    def _alternative(self, genes: np.ndarray, comparison: Comparison) -> Alternative:
        first, df = len(self.models.ridge), comparison.df

        def ratio(found: Solution) -> np.ndarray:
            penalty = TESTED_RIDGE * (found.parameters[:, first:-1] ** 2).sum(1)
            return 2 * (found.value - self.value[genes]) + penalty

        models, found = self._fit_mean(genes, comparison)
        statistic, change = ratio(found), found.parameters[:, first:-1]
        gradient = np.eye(first + df + 1)[first:-1]

        if self.test != "mean":
            models, mean_only = _with_tested(models, 1, comparison), found
            found = _better(
                models.fit(genes, _widened(mean_only.parameters, df)),
                models.fit(genes, _widened(self.parameters[genes], 2 * df)),
            )
            statistic = ratio(found) - (0 if self.test == "both" else statistic)
            change, gradient = _overall_change(models, found.parameters, first + np.arange(df))

        (sums,) = models.regression.sums(weight_terms, genes, found.parameters, [comparison.sides])
        error = standard_errors(contrast_covariance(found.last.curvature, gradient))
        return Alternative(statistic.clip(0), change, error, found.parameters[:, -1], found.converged, sums)

    def _fit_mean(self, genes: np.ndarray, comparison: Comparison) -> tuple[GeneZinb, Solution]:
        """Start from the null and, where detection differs, also from a mean that is switched off on one side.

        Under the null, a marker's true zeros pass for excess ones and exert no pull on its mean.
        """
        models, sets = _with_tested(self.models, 0, comparison), comparison.sets
        start = _widened(self.parameters[genes], comparison.df)
        found = models.fit(genes, start)
        if len(models.predictors) == 1 or sets.shape[1] == 1:
            return models, found
        sizes, seen = sets.sum(0), models.counts.detected(sets, genes)
        share = seen.sum(1) / sizes.sum()
        needed = np.where(seen.all(1), *(_evidence(SWITCH_EVIDENCE / cut, len(sizes) - 1) for cut in (1, 3)))
        suspects = np.flatnonzero((seen / sizes - share[:, None]) ** 2 @ sizes > needed * share * (1 - share))
        if not len(suspects):
            return models, found
        totals = product(models.counts.transposed, sets, genes[suspects])
        log_rates = np.log((totals + 0.5) / (np.exp(models.log_depth) @ sets))
        (mean, zero), start = models.predictors, start[suspects]
        of_sets = np.linalg.lstsq(mean.design, sets)[0].T
        start[:, mean.index] += (log_rates - log_rates.max(1, keepdims=True)) @ of_sets
        start[:, zero.index[0]] = np.minimum(start[:, zero.index[0]], SWITCHED_LOGIT_PI)
        return models, _better(found, models.fit(genes[suspects], start), suspects)


def _evidence(on_one_df: float, df: int) -> float:
    """The chi-square on `df` that is as unlikely as the given one."""
    return float(special.chdtri(df, special.chdtrc(1, on_one_df)))


def _with_tested(models: GeneZinb, link: int, comparison: Comparison) -> GeneZinb:
    for column in comparison.tested.T:
        models = models.with_column(link, column, TESTED_RIDGE)
    return models


def _widened(parameters: np.ndarray, n_added: int) -> np.ndarray:
    return np.insert(parameters, [-1] * n_added, 0, axis=1)


def _better(first: Solution, second: Solution, rows: np.ndarray | None = None) -> Solution:
    """Overwrite `first` wherever `second`, a solution of its `rows`, is higher."""
    rows = np.arange(len(first.value)) if rows is None else rows
    wins = second.value > first.value[rows]
    for kept, new in zip(
        (first.parameters, first.value, first.converged, *first.last),
        (second.parameters, second.value, second.converged, *second.last),
        strict=True,
    ):
        kept[rows[wins]] = new[wins]
    return first


def _overall_change(
    models: GeneZinb, parameters: np.ndarray, tested: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The log fold change of (1 - pi) mu in a typical cell, and its gradient in the parameters."""
    zero = models.predictors[1]
    typical = parameters[:, zero.index[0]] + zero.column_offset.mean(0) @ zero.row_offset.mean(0)
    each, of_zero = np.arange(len(tested)), tested + len(tested)
    in_group, in_reference = (typical[:, None] + side * parameters[:, of_zero] for side in (0.5, -0.5))
    gradient = np.zeros((len(parameters), len(tested), parameters.shape[1]))
    gradient[:, each, tested] = 1
    gradient[:, each, of_zero] = -(special.expit(in_group) + special.expit(in_reference)) / 2
    gradient[:, :, zero.index[0]] = special.expit(in_reference) - special.expit(in_group)
    return parameters[:, tested] + special.log_expit(-in_group) - special.log_expit(-in_reference), gradient
