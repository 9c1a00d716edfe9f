"""The scores that a calibrated test needs, and how their p-values are combined."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._numerics.pvalues import chi2_log_sf, signed_z
from ..comparison import Comparison, GeneTests, Outcome
from ..composition import best_detected, shrink_to_zero
from ..experiment import Experiment
from ..questions import log_p_beyond
from ..weighting import combine_tests, harmonic_mean
from .hypotheses import Hypotheses
from .null_model import NullModel, estimate_side_depths
from .problem import Problem
from .score_test import GeneSelection, ScoreResult, ScoreTest
from .zeros import ZeroScoreModel

#: A z-score of detection beyond this, against the weighted score, sets that score aside.
CONTRADICTION_Z = 2.0


class ZeroTest(NamedTuple):
    """A test of the zero probability in one comparison, which has a row for each cell."""

    name: str  # "zero" or "both"
    comparison: Comparison


def select_genes(experiment: Experiment, problem: Problem) -> GeneSelection:
    tested = (
        np.arange(experiment.counts.n_genes) if problem.pairs is None else np.unique(problem.pairs.indices)
    )
    composition = best_detected(experiment) if experiment.size_factors is None else None
    return GeneSelection(tested, composition, problem.pairs)


class ScoreModels:
    """The null models of the unweighted score, of the weighted one, and of the score of zeros, as far as each is used."""

    def __init__(
        self, experiment: Experiment, problem: Problem, selection: GeneSelection, zero_test: ZeroTest | None
    ) -> None:
        self._experiment, self._problem, self._zero_test = experiment, problem, zero_test
        self._genes = selection.required if len(selection.required) else np.zeros(1, int)
        self._weights = experiment.null_weights(problem.null, problem.covariates)
        self._zero_model = None
        if zero_test is not None:
            self._zero_model = ZeroScoreModel(experiment, zero_test.comparison, problem.varying_covariates)

    def fit_mean_models(self, use_labels: bool = True) -> list[NullModel]:
        """The weighted model comes first. Without `use_labels`, depths are not taken relative to a cell's side."""
        experiment, problem, models = self._experiment, self._problem, list[NullModel]()
        is_adaptive = self._weights is not None and experiment.adaptive_weights
        for weights in [self._weights, None] if is_adaptive else [self._weights]:
            depth = experiment.log_depth(None, weights is not None)
            side_depth = estimate_side_depths(depth, problem.members, problem.null) if use_labels else 0.0
            designs = problem.null, problem.varying_covariates
            models.append(NullModel(experiment.counts, weights, depth, side_depth, *designs, self._genes))
        return models

    def run_tests(
        self, models: list[NullModel], hypotheses: Hypotheses, selection: GeneSelection
    ) -> CombinedTest:
        needs_detection = len(models) > 1 or self._zero_test is not None
        tests = [
            ScoreTest(
                model,
                hypotheses,
                selection,
                needs_detection and model is models[-1],
                self._problem.on_progress,
            )
            for model in models
        ]
        zeros = None
        if self._zero_test is not None and self._zero_model is not None:
            zeros = self._zero_test.name, ScoreTest(self._zero_model, hypotheses, selection)
        return CombinedTest(
            tests, float(self._weights is not None), zeros, _bound_depth_bias(models, tests, hypotheses)
        )


def _bound_depth_bias(models: list[NullModel], tests: list[ScoreTest], hypotheses: Hypotheses) -> np.ndarray:
    """For each comparison, the log fold change that unequal depths can give the weighted score of a null gene.

    ZINB-WaVE divides a difference in depth between the mean and the excess zeros, alike for all genes. If counts come
    in clumps, as reads and cut sites do, an abundant gene loses no cells, and its mean takes the zeros' part too.
    """
    if len(models) == 1 or hypotheses.df > 1:
        return np.zeros(len(hypotheses.pools))
    in_mean, in_total = (
        hypotheses.compute_side_differences(model.log_depth) + test.log_shifts[:, 0]
        for model, test in zip(models, tests, strict=True)
    )
    variances = models[1].log_depth.var() * (1 / hypotheses.side_sizes).sum(1)
    fraction = (in_mean / np.where(in_total == 0, 1, in_total)).clip(0, 1)
    return np.abs(shrink_to_zero(in_total, variances)) * (1 - fraction)


class CombinedTest(NamedTuple):
    """One or two scores of the mean, and perhaps a test of zeros with its name."""

    mean_tests: list[ScoreTest]
    single_score_share: float  # 1 if a lone score is weighted
    zeros: tuple[str, ScoreTest] | None
    depth_biases: np.ndarray  # the weighted score tests for a larger log fold change than these

    def get_outcome(self, index: int) -> Outcome:
        """Of one comparison."""
        results = [test.get_result(index) for test in self.mean_tests]
        weighted, unweighted = results[0], results[-1]
        outcome = Outcome(weighted.tests, weighted.log_p, self.single_score_share)
        if bias := self.depth_biases[index]:
            change, error = weighted.tests.log_fold_change[:, 0], weighted.tests.standard_error[:, 0]
            outcome = outcome._replace(
                log_p=log_p_beyond(signed_z(weighted.log_p, change), change, error, bias)
            )
        if len(results) > 1:
            outcome = combine_tests(
                outcome,
                Outcome(unweighted.tests, unweighted.log_p, 0.0),
                _find_contradictions(weighted, unweighted),
            )
        tests, log_p = outcome.tests, outcome.log_p
        if self.zeros is not None:
            name, test = self.zeros
            tests, log_p = _combine_with_zeros(name, outcome, unweighted, test.get_result(index))
        log_p = np.where(np.isnan(tests.log_p), np.nan, log_p)
        return outcome._replace(tests=tests, log_p=log_p, genes=unweighted.genes, sides=unweighted.sides)


def _find_contradictions(weighted: ScoreResult, unweighted: ScoreResult) -> np.ndarray:
    """The genes whose unweighted score, or whose detection, moves against the weighted score."""
    is_opposed = np.vecdot(weighted.direction, unweighted.direction) < 0
    return is_opposed | (np.vecdot(weighted.direction, unweighted.detection) < -CONTRADICTION_Z)


def _combine_with_zeros(
    name: str, mean: Outcome, unweighted: ScoreResult, zeros: ScoreResult
) -> tuple[GeneTests, np.ndarray]:
    """The test of zeros, alone or combined with that of the mean. Fold changes are those of the overall mean."""
    statistic, df, log_p = zeros.tests.statistic, mean.tests.df, zeros.log_p
    if name == "both":
        # The sign is the mean's, and a gene that is switched off in most cells must not pass for raised.
        is_opposed = np.vecdot(unweighted.direction, unweighted.detection) < -CONTRADICTION_Z
        log_p = np.where(is_opposed, mean.log_p, harmonic_mean(mean.log_p, log_p, 0.5))
        statistic, df = statistic + mean.tests.statistic, 2 * df
    tests = replace(unweighted.tests, statistic=statistic, df=df, log_p=chi2_log_sf(statistic, df))
    return replace(tests, dispersions=mean.tests.dispersions), log_p
