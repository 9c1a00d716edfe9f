"""Send comparisons to the score test, to a published engine, or to both; and choose the cells that each rests on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from .._matrix.walk import take_rows
from .._models.glm.pool import Pool
from .._models.weights import SomeWeights
from .._numerics.strata import Strata
from .comparison import Comparison, Outcome, Sides
from .cross_fitting import CrossFittedLabels, cross_fit_labels
from .donors.run import sample_tests
from .engines import Method, published_tests, shared_pool
from .experiment import Experiment
from .groups import REST, GroupComparisons
from .score_test.combine import ZeroTest
from .score_test.problem import Problem
from .score_test.run import run_score_tests

#: A comparison's index, the part of the experiment that it rests on, and a function that returns its outcome.
type PendingOutcome = tuple[int, Experiment, Callable[[], Outcome]]


def run_group_tests(
    experiment: Experiment, comparisons: GroupComparisons, method: Method, labels: CrossFittedLabels | None
) -> Iterator[PendingOutcome]:
    """In any order. `labels` are the cross-fitted labels of clusters, if they are at hand."""
    if comparisons.clustered and labels is None:
        labels = cross_fit_labels(experiment, comparisons.members.tocsr().indices, comparisons.covariates)
    if method.calibrate and method.of_zeros:
        yield from _run_zero_tests(experiment, comparisons, method, labels)
        return
    get_outcome = (
        run_score_tests(experiment, Problem.from_groups(comparisons), None, labels)
        if method.calibrate
        else None
    )
    if get_outcome is not None and method.engine.fit is None:
        yield from ((index, experiment, partial(get_outcome, index)) for index in range(len(comparisons)))
        return
    # An engine's dispersions do not allow for cells that are unlike the compared ones.
    runs = [(np.arange(len(comparisons)), None)] if comparisons.against_rest else comparisons.runs()
    for indices, sets in runs:
        part, run = _restrict(experiment, comparisons.some(indices), _find_members(comparisons, sets))
        is_engine = method.engine.fit is not None
        pool = shared_pool(part, method, run.kinds()) if is_engine and len(run) > 1 else None
        sides = _sum_sides(part, run) if get_outcome is None else []
        for position, index in enumerate(indices.tolist()):
            comparison = run.as_design(position, is_engine)
            if get_outcome is not None:
                scored = _reindex_genes(get_outcome(index), experiment, part)
                outcome = _add_engine_fit(part, comparison, method, scored, pool)
            else:
                tests = published_tests(part, method, [comparison], pool)(comparison)
                outcome = Outcome(tests, tests.log_p, float(part.has_weights), sides=sides[position])
            yield index, part, partial(_identity, outcome)


def run_contrast_tests(
    experiment: Experiment,
    comparisons: Sequence[Comparison],
    method: Method,
    labels: CrossFittedLabels | None,
) -> Iterator[PendingOutcome]:
    if method.guarded or (experiment.has_samples and method.is_general):
        outcomes = ((experiment, outcome) for outcome in sample_tests(experiment, comparisons, method))
    elif method.calibrate:
        outcomes = (_score_contrast(experiment, comparison, method, labels) for comparison in comparisons)
    else:
        tests = map(published_tests(experiment, method, comparisons), comparisons)
        outcomes = ((experiment, Outcome(test, test.log_p, float(experiment.has_weights))) for test in tests)
    for index, ((part, outcome), sides) in enumerate(
        zip(outcomes, experiment.sides(comparisons), strict=True)
    ):
        sides = take_rows(sides, np.isin(experiment.genes, part.genes))
        yield index, part, partial(_identity, outcome._replace(sides=sides))


def _identity(outcome: Outcome) -> Outcome:
    return outcome


def _score_contrast(
    experiment: Experiment, comparison: Comparison, method: Method, labels: CrossFittedLabels | None
) -> tuple[Experiment, Outcome]:
    """Without the cells of other groups, if the contrast does not need them."""
    if labels is None and (alone := comparison.alone()) is not None:
        experiment = experiment.of_cells((comparison.group | comparison.reference)[comparison.rows])
        comparison = alone
    by_cell, clusters = comparison.of_cells(), None if labels is None else Strata.of(labels.user_labels)
    # An interaction with the clusters compares cells within them, and is not biased by how they were found.
    if clusters is not None and not np.allclose(
        clusters.means(by_cell.tested)[clusters.codes], by_cell.tested
    ):
        clusters = labels = None
    zero_test = ZeroTest(method.test, by_cell) if method.of_zeros else None
    outcome = run_score_tests(experiment, Problem.from_contrast(by_cell, clusters), zero_test, labels)(0)
    return experiment, _add_engine_fit(
        experiment, comparison, method, outcome
    ) if method.engine.fit else outcome


def _run_zero_tests(
    experiment: Experiment, comparisons: GroupComparisons, method: Method, labels: CrossFittedLabels | None
) -> Iterator[PendingOutcome]:
    """One comparison at a time, as the null model of zeros has a mean for each of its sides."""
    for index, sets in enumerate(comparisons.pairs):
        cells = _find_members(comparisons, None if sets[1] == REST else sets)
        if labels is not None:
            cells |= np.isin(labels.labels, sets).any(0)
        part, single = _restrict(experiment, comparisons.some(np.array([index])), cells)
        part_labels = labels and labels._replace(
            folds=labels.folds[np.isin(experiment.genes, part.genes)], labels=labels.labels[:, cells]
        )
        zero_test = ZeroTest(method.test, single.as_design(0, True).of_cells())
        yield (
            index,
            part,
            partial(run_score_tests(part, Problem.from_groups(single), zero_test, part_labels), 0),
        )


def _find_members(comparisons: GroupComparisons, sets: np.ndarray | None) -> np.ndarray:
    """A mask of the cells in some sets; None selects all cells."""
    members = comparisons.members
    return np.ones(members.shape[0], bool) if sets is None else members[:, sets].sum(1) > 0


def _restrict(
    experiment: Experiment, comparisons: GroupComparisons, cells: np.ndarray
) -> tuple[Experiment, GroupComparisons]:
    """To a mask of cells, and to the genes that have counts in them."""
    if cells.all():
        return experiment, comparisons
    part = experiment.of_cells(cells)
    return part, comparisons.on(cells, np.flatnonzero(np.isin(experiment.genes, part.genes)))


def _reindex_genes(outcome: Outcome, experiment: Experiment, part: Experiment) -> Outcome:
    """From indices in `experiment` to those in a `part` that has all of the outcome's genes."""
    return outcome._replace(genes=np.searchsorted(part.genes, experiment.genes[outcome.genes]))


def _add_engine_fit(
    experiment: Experiment, comparison: Comparison, method: Method, scored: Outcome, pool: Pool | None = None
) -> Outcome:
    """Take the statistic, its asymptotic p-value and the dispersions from the engine's published fit.

    That fit has weights for the genes that report the weighted score. The fold changes stay the score test's: on sparse
    counts, edgeR's prior count and voom's logarithm bias theirs towards 0.
    """
    counts, genes = experiment.counts, np.arange(experiment.counts.n_genes)[scored.genes]
    if (
        experiment.weights is not None
        and scored.weighted_genes is not None
        and not scored.weighted_genes.all()
    ):
        weighted = np.arange(counts.n_genes)
        weighted[genes[~scored.weighted_genes]] = -1
        experiment = replace(
            experiment, weights=SomeWeights(counts, experiment.weights, slice(None), weighted)
        )
    tests = published_tests(experiment, method, [comparison], pool)(comparison).of_genes(genes)
    return scored._replace(
        tests=replace(
            tests, log_fold_change=scored.tests.log_fold_change, standard_error=scored.tests.standard_error
        ),
        log_p=np.where(np.isnan(tests.log_p), np.nan, scored.log_p),
    )


def _sum_sides(experiment: Experiment, comparisons: GroupComparisons) -> list[Sides]:
    counts, (cells, sets) = experiment.counts, comparisons.members.tocsr().tocoo().coords
    detected, totals = counts.take_cells(cells).sum_by_code(sets, comparisons.members.shape[1])

    def select_sides(set_sums: np.ndarray, overall: np.ndarray, group: int, reference: int) -> np.ndarray:
        return np.column_stack(
            [set_sums[group], overall - set_sums[group] if reference == REST else set_sums[reference]]
        )

    return [
        Sides(
            select_sides(detected, counts.n_detected, *pair), select_sides(totals, counts.gene_totals, *pair)
        )
        for pair in comparisons.pairs
    ]
