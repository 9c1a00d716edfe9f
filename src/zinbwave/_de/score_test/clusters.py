"""Tests of clusters, whose labels were made from the counts: each gene is tested against cross-fitted labels."""

import numpy as np

from ..comparison import Confirmation, Outcome
from ..cross_fitting import CrossFittedLabels
from ..separation import compute_separation_pvalues
from ..weighting import FDR
from .combine import CombinedTest, ScoreModels
from .hypotheses import Hypotheses, Memberships
from .problem import Problem
from .score_test import GeneSelection


class CrossFittedTest:
    """Keeps the estimates under the user's labels, and takes the p-values under the cross-fitted ones."""

    def __init__(
        self,
        problem: Problem,
        models: ScoreModels,
        selection: GeneSelection,
        hypotheses: Hypotheses,
        user_test: CombinedTest,
        labels: CrossFittedLabels,
    ) -> None:
        self._n_genes, self._user_test = len(labels.folds), user_test
        memberships = Memberships(None, labels.labels.T, problem.members.shape[1])
        self._test = models.run_tests(
            models.fit_mean_models(use_labels=False),
            problem.build_hypotheses(memberships),
            selection._replace(folds=labels.folds),
        )
        self._separations = _test_separations(hypotheses, labels)

    def get_outcome(self, index: int) -> Outcome:
        """A gene whose sign differs between the two labellings gets a p-value of 1."""
        outcome, cross_fitted = self._user_test.get_outcome(index), self._test.get_outcome(index)
        user_changes, separation = outcome.tests.log_fold_change, float(self._separations[index])
        log_p, changes = np.zeros(self._n_genes), np.zeros((self._n_genes, user_changes.shape[1]))
        log_p[cross_fitted.genes] = cross_fitted.log_p
        changes[cross_fitted.genes] = cross_fitted.tests.log_fold_change
        log_p = np.where(np.vecdot(changes[outcome.genes], user_changes) > 0, log_p[outcome.genes], 0.0)
        if separation >= FDR:  # at least both p-values, and in the genes' order
            log_p = np.log1p((1 - separation) * np.expm1(log_p))
        log_p[np.isnan(outcome.log_p)] = np.nan
        return outcome._replace(log_p=log_p, confirmation=Confirmation(outcome.log_p, separation))


def _test_separations(hypotheses: Hypotheses, labels: CrossFittedLabels) -> np.ndarray:
    """Of each comparison's two sides. A joint test needs one of its clusters to be separated from its others."""
    sizes = np.bincount(labels.user_labels)
    side_sizes = hypotheses.sum_sides(np.vstack([np.diag(sizes), sizes]))
    if hypotheses.df > 1:
        compared = np.diag(side_sizes.sum((0, 1)))
        compared = compared[compared.any(1)]
        side_sizes = np.stack([compared, compared.sum(0) - compared], 1)
    shares = side_sizes / side_sizes.sum(2, keepdims=True).clip(1)
    pvalues = compute_separation_pvalues(labels.effects, shares[:, 0] - shares[:, 1])
    return pvalues.min(keepdims=True, initial=1) if hypotheses.df > 1 else pvalues
