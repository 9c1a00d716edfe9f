"""Run the analyses of one call, and make a table of each comparison."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._numerics.pvalues import benjamini_hochberg, filtered_adjustment
from .._runtime.arguments import listing
from .._runtime.messages import progress, warn
from .._runtime.threads import in_parallel
from .cross_fitting import cross_fit_labels
from .diagnostics import check_panel, warn_of_depth_gap, warn_of_few_labellings
from .engines import DEFAULT, Method
from .experiment import Experiment
from .groups import Comparisons, GroupComparisons, get_cell_covariates
from .questions import Columns, beyond_threshold, cap, weakest
from .run import PROBLEMS, Result, resolve_weights, run_tests
from .shrinkage import shrunken
from .weighting import FDR

#: Even if all fell on one of two equal sides, fewer counts would not stand out among thousands of genes.
LEAST_TOTAL = 16
#: Among more tests, all but the p-values are kept in single precision.
FEW_TESTS = 200
#: On shorter tables, threads lose more time to the GIL than they gain.
MIN_THREADED_ROWS = 8000
UNTESTED = "too few samples"
STATUSES = ["ok", *PROBLEMS, "no counts", "filtered", "not a gene", UNTESTED]
_WITHOUT_COUNTS = dict.fromkeys(
    ("scores", "logfoldchanges", "pct_group", "pct_reference", "mean_group", "mean_reference"), 0.0
) | {"auc": 0.5, "status": STATUSES.index("no counts")}

#: A split, or None, and a group or a contrast.
type TestName = tuple[str | None, str]


class Question(NamedTuple):
    """What one comparison is of."""

    group: str
    reference: str | None = None  # None for the rest, or for a contrast
    mirror: str | None = None  # the group whose answer it is too, with the sides swapped


class Analysis(NamedTuple):
    """The comparisons of one experiment."""

    split: str | None
    level: str | None  # of the column that markers must be conserved in
    experiment: Experiment
    comparisons: Comparisons
    questions: list[Question]
    adjusted_for: list[str]
    #: Whether it only caps the evidence of earlier analyses, by the default test of cells.
    bounds: bool = False
    #: For contrasts between clusters, each cell's cluster from 0. The tested columns are then cross-fitted.
    cluster_codes: np.ndarray | None = None


class TableOptions(NamedTuple):
    """What goes into the tables."""

    reported: np.ndarray  # masks of all features
    tested: np.ndarray  # the others keep a row, as scanpy's dot plot needs one for every feature
    pairs: Mapping[str, np.ndarray] | None = None  # the positions of each group's genes, if those are listed
    shrink_lfc: bool = False
    lfc_threshold: float = 0.0
    filtering_level: float | None = None
    least_total: int = 0  # rarer genes keep their p-values, but are left out of the adjustment
    fdr_over_all: bool = False

    def genes_of(self, group: str) -> np.ndarray:
        return np.flatnonzero(self.reported) if self.pairs is None else self.pairs[group]


class DeTable(NamedTuple):
    """The reported genes of one test, best first. "gene" holds their positions."""

    split: str | None
    group: str
    columns: Columns
    weights_share: float
    separation: float = 0.0


def run_analyses(
    analyses: Sequence[Analysis],
    wanted: Sequence[TestName],
    method: Method,
    report: TableOptions,
    each: bool = False,
) -> list[DeTable]:
    """A test that several comparisons answer, as one against `each` other group, takes the weakest for each gene."""
    found: dict[TestName, DeTable] = {}
    experiments = resolve_weights(
        [(analysis.experiment, analysis.comparisons) for analysis in analyses], method
    )
    with progress("testing", "comparisons", sum(len(analysis.questions) for analysis in analyses)) as bar:
        for analysis, experiment in zip(analyses, experiments, strict=True):
            for table, reference in _run_analysis(
                analysis._replace(experiment=experiment),
                DEFAULT if analysis.bounds else method,
                report,
                len(wanted) > FEW_TESTS,
                bar,
            ):
                name, columns = (table.split, table.group), table.columns
                if analysis.bounds:
                    cap(found[name].columns, columns)
                    found[name] = found[name]._replace(
                        separation=max(found[name].separation, table.separation)
                    )
                    continue
                if against := [
                    label for label in (reference if each else None, analysis.level) if label is not None
                ]:
                    columns["weakest"] = np.full(len(columns["gene"]), " in ".join(against), object)
                if (known := found.get(name)) is not None:
                    separation = max(known.separation, table.separation)
                    table = known._replace(columns=weakest(known.columns, columns), separation=separation)
                found[name] = table
    example = next(iter(found.values())).columns
    tables = [
        found.get(name) or DeTable(*name, _untested(example, report.genes_of(name[1])), 0.0)
        for name in wanted
    ]

    def finish_tables(family: Sequence[DeTable]) -> None:
        """Adjust the p-values of tables that share an FDR, and sort each."""
        for table in family:
            _settle(table.columns)
        _adjust(family, report)
        list(_map_tables(_sort_rows, [table.columns for table in family], len(family[0].columns["gene"])))

    families = [tables] if report.fdr_over_all else [[table] for table in tables]
    list(_map_tables(finish_tables, families, len(tables[0].columns["gene"])))
    return tables


def _map_tables[Job, Value](
    function: Callable[[Job], Value], jobs: Iterable[Job], n_rows: int
) -> Iterator[Value]:
    return in_parallel(function, jobs) if n_rows >= MIN_THREADED_ROWS else map(function, jobs)


def _sort_rows(columns: Columns) -> None:
    order = _best_first(columns["scores"], columns["logfoldchanges"])
    columns.update({name: values.take(order) for name, values in columns.items()})


def _best_first(scores: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """By score, then by change, then by position. Only ties need the slow sort."""
    order = np.argsort(-scores)
    equal = scores[order[1:]] == scores[order[:-1]]
    tied = order[places := np.flatnonzero(np.append(equal, False) | np.append(False, equal))]
    order[places] = tied[np.lexsort((tied, -changes[tied], -scores[tied]))]
    return order


def _run_analysis(
    analysis: Analysis, method: Method, report: TableOptions, compact: bool, bar: Any
) -> Iterator[tuple[DeTable, str | None]]:
    """Yield the unsorted table of each comparison, and of its mirror image, with its reference."""
    experiment, comparisons, questions = analysis.experiment, analysis.comparisons, analysis.questions
    if isinstance(comparisons, GroupComparisons):
        comparisons = replace(comparisons, on_progress=lambda: bar.update(0))
    warn_of_depth_gap(experiment, comparisons, [question.group for question in questions])
    if method.calibrate:
        warn_of_few_labellings(experiment, comparisons)

    def make_table(group: str, result: Result) -> DeTable:
        columns = _aligned(result, report.genes_of(group), report.tested, compact)
        return DeTable(analysis.split, group, columns, result.weights_share, result.separation)

    def make_tables(job: tuple[int, Callable[[], Result]]) -> list[tuple[DeTable, str | None]]:
        (group, reference, mirror), result = questions[job[0]], job[1]()
        columns = result.columns
        change, error, scores = columns["logfoldchanges"], columns["lfc_se"], columns["scores"]
        if not method.calibrate:
            check_panel(experiment, group, change, error)
        if analysis.level is not None and result.df > 1 and not method.of_zeros:
            raise ValueError(
                f"`conserved_in` needs one direction of change, and {group!r} tests {result.df} together."
            )
        if report.lfc_threshold and result.df > 1:
            raise ValueError(
                f"`lfc_threshold` needs one fold change, and {group!r} tests {result.df} together. Name one."
            )
        if report.lfc_threshold:
            columns |= beyond_threshold(columns, report.lfc_threshold)
        if report.shrink_lfc and result.df == 1:
            columns["logfoldchanges"], columns["lfc_se"] = shrunken(change, error, scores)
        tables = [(make_table(group, result), reference)]
        return tables if mirror is None else [*tables, (make_table(mirror, result.mirrored()), group)]

    labels = None
    if analysis.cluster_codes is not None:
        labels = cross_fit_labels(experiment, analysis.cluster_codes, get_cell_covariates(comparisons))
    results = run_tests(experiment, comparisons, method, labels)
    for tables in _map_tables(make_tables, results, len(report.genes_of(questions[0].group))):
        yield from tables
        bar.update()


def _aligned(result: Result, genes: np.ndarray, tested: np.ndarray, compact: bool) -> Columns:
    """With a row for each of some genes."""
    places = np.full(len(tested), len(result.genes))
    places[result.genes] = np.arange(len(result.genes))
    places, table = places[genes], {"gene": genes.astype(np.int32)}
    for name, values in result.columns.items():
        kind = (
            np.int8 if name == "status" else np.float32 if compact and not name.startswith("pvals") else float
        )
        padded = np.empty(len(values) + 1, kind)
        padded[:-1], padded[-1] = values, _WITHOUT_COUNTS.get(name, np.nan)
        table[name] = padded[places]
    table["logfoldchanges"][np.isnan(table["logfoldchanges"])] = 0
    table["status"][other := ~tested[genes]] = STATUSES.index("not a gene")
    for name in table.keys() & {"pct_group", "pct_reference", "mean_group", "mean_reference", "auc"}:
        table[name][other] = np.nan
    return table


def _untested(example: Columns, genes: np.ndarray) -> Columns:
    given = {
        "gene": genes,
        "scores": 0,
        "logfoldchanges": 0,
        "status": STATUSES.index(UNTESTED),
        "opposed": False,
    }
    return {
        name: np.full(len(genes), given.get(name, np.nan), values.dtype) for name, values in example.items()
    }


def _settle(columns: Columns) -> None:
    """A gene that does not move one way in all its comparisons is no marker."""
    if (opposed := columns.pop("opposed", None)) is not None:
        columns["pvals"][opposed & ~np.isnan(columns["pvals"])], columns["scores"][opposed] = 1, 0


def _adjust(family: Sequence[DeTable], report: TableOptions) -> None:
    pvalues = np.concatenate([each.columns["pvals"] for each in family])
    abundance, level = (
        np.concatenate([each.columns.pop("abundance") for each in family]),
        report.filtering_level,
    )
    if report.least_total and (rare := abundance < report.least_total).sum() < np.isfinite(abundance).sum():
        pvalues, abundance = np.where(rare, np.nan, pvalues), np.where(rare, np.nan, abundance)
    adjusted = (
        benjamini_hochberg(pvalues) if level is None else filtered_adjustment(pvalues, abundance, level)
    )
    ends = np.cumsum([len(each.columns["pvals"]) for each in family])
    for table, own in zip(family, np.split(adjusted, ends[:-1]), strict=True):
        # A cluster that cannot be told from its reference has no markers, whatever chance gave one gene.
        table.columns["pvals_adj"] = np.maximum(own, table.separation * (table.separation >= FDR))
        table.columns["status"][np.isnan(own) & ~np.isnan(table.columns["pvals"])] = STATUSES.index(
            "filtered"
        )


def warn_of_unconfirmed(tables: Sequence[DeTable], names: Sequence[str]) -> None:
    """`names` are those of all features."""
    leading = {}
    for split, group, columns, *_ in tables:
        unconfirmed = columns["status"] == STATUSES.index(PROBLEMS[-1])
        if unconfirmed.any() and not (columns["pvals_adj"] < FDR).any():
            best = columns["gene"][np.argmax(np.where(unconfirmed, columns["statistic"], -1))]
            leading[group if split is None else f"{split}: {group}"] = names[best]
    if leading:
        warn(
            f"No marker of {listing(leading)} is confirmed by other genes. Clustering alone makes such differences, here "
            f"most of all in {listing(leading.values())}; but a cluster that one gene defines looks the same. "
            "`zw.tl.check_clusters` shows what to merge, and `clustered=False` ranks genes by the labels as they are."
        )


def filtering_level(independent_filtering: object) -> float | None:
    """The FDR at which to maximise discoveries."""
    if isinstance(independent_filtering, bool | np.bool_ | None):
        return 0.05 if independent_filtering else None
    if not isinstance(independent_filtering, float) or not 0 < independent_filtering < 1:
        raise ValueError(
            f"`independent_filtering` must be True, False, None or an FDR between 0 and 1; got {independent_filtering!r}."
        )
    return independent_filtering
