"""The calibrated test of some comparisons."""

from collections.abc import Callable

from ..comparison import Outcome
from ..cross_fitting import CrossFittedLabels
from ..experiment import Experiment
from .clusters import CrossFittedTest
from .combine import ScoreModels, ZeroTest, select_genes
from .hypotheses import Memberships
from .problem import Problem


def run_score_tests(
    experiment: Experiment,
    problem: Problem,
    zero_test: ZeroTest | None = None,
    labels: CrossFittedLabels | None = None,
) -> Callable[[int], Outcome]:
    """Return a function from a comparison's index to its outcome. Clusters come with their cross-fitted `labels`."""
    selection = select_genes(experiment, problem)
    models = ScoreModels(experiment, problem, selection, zero_test)
    hypotheses = problem.build_hypotheses(Memberships.from_matrix(problem.members))
    test = models.run_tests(models.fit_mean_models(), hypotheses, selection)
    if labels is None:
        return test.get_outcome
    return CrossFittedTest(problem, models, selection, hypotheses, test, labels).get_outcome
