"""Run an engine over a list of comparisons, and put its answers in columns."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .._matrix.counts import Counts
from .._models.glm.dispersion import Dispersions
from .._models.weights import weight_sums
from .._numerics.design_matrix import Design
from .._numerics.pvalues import discovered, signed_z
from .auc import Aucs
from .comparison import Outcome
from .cross_fitting import CrossFittedLabels
from .dispatch import run_contrast_tests, run_group_tests
from .effect_sizes import compute_effect_sizes
from .engines import ENGINES, Method, glm_data
from .excess_zeros import has_excess_zeros, list_largest_groups
from .experiment import Experiment
from .groups import Comparisons, GroupComparisons, list_cell_groups, side_sums
from .score_test.null_model import NullModel
from .weighting import FDR

#: What can be amiss with a gene that has counts, the most serious first. A `status` counts them from 1.
PROBLEMS = (
    "too few effective cells",
    "not converged",
    "weights collapsed in group",
    "weights collapsed in reference",
    "not confirmed by other genes",
)


class Result(NamedTuple):
    """The answer to one comparison."""

    genes: np.ndarray  # the positions of those with counts in the cells that were used
    columns: dict[str, np.ndarray]
    weights_share: float  # of the weighted score, in the combined p-value
    df: int
    separation: float  # see `Confirmation`; 0 unless clusters are compared

    def mirrored(self) -> Result:
        """With the sides swapped."""
        own = self.columns
        signed = ["logfoldchanges", "scores"][: 1 + (self.df == 1)]
        columns = own | {name: 0.0 - own[name] for name in signed}
        for name in ("pct", "mean"):
            columns |= {f"{name}_group": own[f"{name}_reference"], f"{name}_reference": own[f"{name}_group"]}
        if "auc" in own:
            columns["auc"] = 1 - own["auc"]
        return self._replace(columns=columns | {"status": np.take([0, 1, 2, 4, 3, 5], own["status"])})


def resolve_weights(problems: Sequence[tuple[Experiment, Comparisons]], method: Method) -> list[Experiment]:
    """Settle `weights="auto"`, once for all the experiments of a call.

    A calibrated test of the mean takes weights only if the counts have excess zeros.
    """
    unresolved = [(experiment, comparisons) for experiment, comparisons in problems if experiment.stored_fit]
    may_fit = method.calibrate or any(experiment.has_samples for experiment, _ in problems)
    groups = [
        group
        for experiment, comparisons in unresolved
        for group in list_largest_groups(experiment.genes_alone, list_cell_groups(comparisons))
    ]
    if not unresolved or (may_fit and not method.of_zeros and not has_excess_zeros(groups)):
        return [experiment for experiment, _ in problems]
    return [experiment.with_model_weights(may_fit) for experiment, _ in problems]


def run_tests(
    experiment: Experiment, comparisons: Comparisons, method: Method, labels: CrossFittedLabels | None = None
) -> Iterator[tuple[int, Callable[[], Result]]]:
    """Yield each comparison's index, in any order, with a function that completes its result in any thread.

    No result depends on which other comparisons are made. Clusters may come with their cross-fitted `labels`.
    """
    if method.of_zeros and experiment.fit and len(experiment.fit.links) == 1:
        raise ValueError(
            f"`test={method.test!r}` needs a zero probability. Refit with `zero_inflation=True`."
        )
    rows = np.ones(experiment.counts.n_cells)
    cells = rows if experiment.pseudobulk is None else experiment.pseudobulk.n_cells
    depths = (
        experiment.genes_alone.cell_totals if experiment.size_factors is None else experiment.size_factors
    )
    sizes = [side_sums(comparisons, values) for values in (rows, cells, depths * cells.sum() / depths.sum())]

    aucs = Aucs(experiment, comparisons, depths) if isinstance(comparisons, GroupComparisons) else None

    def make_result(index: int, part: Experiment, get_outcome: Callable[[], Outcome]) -> Result:
        (n_rows, n_cells, depth), outcome = (values[index] for values in sizes), get_outcome()
        tests, sides = outcome.tests, outcome.sides
        assert sides is not None
        change, error = tests.log_fold_change[:, 0], tests.standard_error[:, 0]
        if not isinstance(comparisons, GroupComparisons):
            change, error = compute_effect_sizes(comparisons[index], tests)
        columns = _columns(outcome, change, error, n_rows)
        columns |= _dispersion_columns(part.counts, tests.dispersions, tests.weight_sums[:, 2], outcome.genes)
        columns["pct_group"], columns["pct_reference"] = sides.detected.T / n_cells[:, None]
        columns["mean_group"], columns["mean_reference"] = sides.totals.T / depth[:, None]
        genes = part.genes[outcome.genes]
        if aucs is not None:
            columns["auc"] = aucs.get_values(index, genes)
        separation = 0.0 if outcome.confirmation is None else outcome.confirmation.separation
        return Result(genes, columns, outcome.weights_share, tests.df, separation)

    if isinstance(comparisons, GroupComparisons):
        outcomes = run_group_tests(experiment, comparisons, method, labels)
    else:
        outcomes = run_contrast_tests(experiment, comparisons, method, labels)
    return ((index, partial(make_result, index, part, get_outcome)) for index, part, get_outcome in outcomes)


def _columns(
    found: Outcome, change: np.ndarray, error: np.ndarray, sizes: np.ndarray
) -> dict[str, np.ndarray]:
    tests, pvalues = found.tests, np.exp(found.log_p)
    # Fewer than two cells' worth of weight, or under 1% of a large group's, is no replication.
    collapsed = tests.weight_sums[:, :2] < np.maximum(np.minimum(2, sizes / 2), sizes / 100)
    problems = [np.isnan(tests.log_p), ~tests.converged, collapsed[:, 0], collapsed[:, 1]]
    if (confirmation := found.confirmation) is not None:
        confirmed = discovered(found.log_p, FDR) & (confirmation.separation < FDR)
        problems.append(discovered(confirmation.own_log_p, FDR) & ~confirmed)
    return {
        "scores": signed_z(found.log_p, change if tests.df == 1 else np.ones(len(change))),
        "logfoldchanges": change / np.log(2),
        "lfc_se": error / np.log(2),
        "pvals": pvalues,
        "pvals_asymptotic": np.exp(tests.log_p),
        "statistic": tests.statistic,
        "abundance": tests.abundance,
        "status": np.select(problems, range(1, len(problems) + 1)),
    }


def dispersion_columns(
    experiment: Experiment, design: Design, method: str, weighed: bool
) -> dict[str, np.ndarray]:
    """The columns that describe a method's dispersions under a design, without any test.

    Those on the weights are right only if `weighed`, which visits every entry.
    """
    counts, weights, engine = experiment.counts, experiment.weights, ENGINES[method]
    if engine.fit is None:
        depth, covariates = experiment.log_depth(None, weights is not None), np.zeros((counts.n_cells, 0))
        found = NullModel(
            counts, weights, depth, 0.0, design, covariates, np.arange(counts.n_genes)
        ).dispersions
    else:
        found = engine.fit(glm_data(experiment, engine, design.strata()), design, engine.tests[0]).dispersions
    n_effective = weight_sums(counts, weights if weighed else None, np.ones((counts.n_cells, 1)))[:, 0]
    return _dispersion_columns(counts, found, n_effective)


def _dispersion_columns(
    counts: Counts, dispersions: Dispersions, n_effective: np.ndarray, genes: np.ndarray | slice = slice(None)
) -> dict[str, np.ndarray]:
    n_positive = counts.n_detected[genes]
    n_zeros = np.where(n_positive < counts.n_cells, counts.n_cells - n_positive, np.nan)
    return {
        "dispersion": dispersions.genewise,
        "dispersion_trend": dispersions.trended,
        "log_cpm": dispersions.log_cpm,
        "mean_count": counts.gene_totals[genes] / counts.n_cells,
        "n_effective": n_effective,
        "zero_weight": ((n_effective - n_positive) / n_zeros).clip(0, 1),
    }
