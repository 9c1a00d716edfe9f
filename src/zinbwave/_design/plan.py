"""From the arguments of a test to the analyses that answer them."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from .._de.comparison import Comparison
from .._de.engines import Method
from .._de.groups import FEW_MODELS, Comparisons
from .._de.table import Analysis, Question, TableOptions, TestName
from .._runtime.arguments import listing
from .._runtime.messages import log, warn
from .._runtime.settings import check_fits
from .annotations import Annotations
from .arguments import DesignArguments
from .cluster_contrasts import ClusterContrasts
from .columns import as_list
from .contrasts import ContrastComparer, named_contrasts
from .dataset import Dataset, WeightsLayer
from .factors import MAX_COLUMNS, NotEstimableError, check_width
from .formulas import formula_variables
from .grouping import Grouping
from .groups import FEW_GROUPS, GroupComparer, find_small_groups, omit_references
from .samples import Sampling, check_samples
from .sets import Membership, SetComparer, listed_genes
from .sizes import SideSizes, count_group_sides, count_set_sides
from .skips import Part, Skips
from .terms import Term, coded_term
from .units import UnitMaker, Units

#: What both scores keep of a gene in a comparison, and its row in the table.
BYTES_PER_ROW = 200


class Plan(Grouping):
    """Made before any count is read, so that a design that cannot work is refused at once.

    What one level of `split_by` cannot answer is skipped, with a warning; so is a group with too few samples.
    """

    def __init__(
        self,
        annotations: Annotations,
        arguments: DesignArguments,
        method: Method | None = None,
        membership: Membership | None = None,
    ) -> None:
        """`membership` stands in for a column of labels."""
        super().__init__(annotations, arguments, membership)
        general = method is not None and method.is_general
        self._obs, self._guarded = annotations.obs, method is not None and method.guarded
        self._calibrated = method is not None and method.calibrate
        of_cells, choice = method is not None and arguments.sample_key is None, self.choice
        #: Whether the test takes its widest covariate as codes.
        self._absorbing = of_cells and bool(method and (method.calibrate or method.engine.fit))
        is_many = self._labels is None or len(self._labels.categories) > FEW_MODELS + 1
        #: Whether groups are held as codes, and not as the columns of a design.
        self._coded = of_cells and choice is not None and (is_many or self._calibrated)
        self.sampling = None
        if arguments.sample_key is not None:
            keys = self._crossed(), self._labels
            self.sampling = Sampling(
                annotations, arguments, arguments.sample_key, keys, self.labelled, general
            )
        self.maker = UnitMaker(annotations, arguments, self.sampling, general, coded=self._absorbing)

        self._cluster_contrasts = ClusterContrasts(annotations, arguments)
        self._omitted_references: list[str] = []
        self._sizes = SideSizes(self.sampling is not None)
        self._sample_count = 1 if self.sampling is None else len(self.sampling.names.categories)
        many = self._n_compared > FEW_GROUPS
        self._skips = Skips(
            arguments, choice is not None and (many or self.sampling is not None or self._sets is not None)
        )
        #: The parts that can be tested, as far as is known yet.
        self._parts: list[Part] = []
        for part in product(*map(self._present, (self.splits, self._levels))):
            with self._skips.skipping(part):
                cells = self.cells_of(*part)
                if (
                    self._labels is not None
                    and self._has_reference
                    and not (self._coded or self._is_pairwise(cells))
                ):
                    check_width({str(arguments.groupby): len(self._labels[cells].unique()) - 1})
                self.maker.check_width(cells)
                self._parts += [part] * bool(cells.any())
        self._skips.check_any(bool(self._parts))

    @classmethod
    def checked(
        cls,
        annotations: Annotations,
        arguments: DesignArguments,
        method: Method | None = None,
        membership: Membership | None = None,
    ) -> Plan:
        """Of the user's own labels, and not of a mock comparison's."""
        plan = cls(annotations, arguments, method, membership)
        arguments.check_constants(annotations, plan.labelled)
        if n_left_out := np.count_nonzero(~plan.labelled):
            log(f"leaving out {n_left_out:,} cells without a label")
        return plan

    @property
    def split_names(self) -> list[str | None]:
        return list(dict.fromkeys(split for split, _ in self._parts))

    @property
    def min_cells(self) -> int:
        return 0 if self.sampling is None else self.sampling.min_cells

    @property
    def cell_labels(self) -> dict[str, pd.Categorical]:
        named = {
            "group": self.labels,
            "split": self.splits,
            "sample": self.sampling and self.sampling.names,
        }
        return {name: labels for name, labels in named.items() if labels is not None}

    @property
    def divider(self) -> str | None:
        return None if self.sampling is None else self.sampling.divider

    @property
    def test_labels(self) -> list[str]:
        return list(self._contrasts) if self.choice is None else self.choice.groups

    def check_size(self, report: TableOptions) -> None:
        """That the results will fit in memory."""
        n_rows = len(self._parts) * (
            sum(map(len, report.pairs.values()))
            if report.pairs
            else len(self.test_labels) * int(report.tested.sum())
        )
        if self.against_each and self.labels is not None:
            n_rows *= max(len(self.labels.categories) // 2, 1)
        remedy = "Test some `groups` at a time, list the `pairs` that matter, or drop the rare genes."
        check_fits(BYTES_PER_ROW * n_rows, f"The results of {n_rows:,} tests of a gene", remedy)

    def analyses(self, dataset: Dataset, pairs: Mapping[str, np.ndarray] | None = None) -> list[Analysis]:
        """`pairs` holds the positions of each group's genes, if only those are wanted."""
        sampling, analyses = self.sampling, []
        blocks = [] if sampling is None or sampling.block is None else [sampling.block]
        for part in self._parts:
            cells = self.cells_of(*part)
            runs = self._group_questions(cells)
            finer = (
                self.maker.summed(dataset, cells, self._labels)
                if len(runs) > 1 and self.maker.can_sum(cells)
                else None
            )
            for run, questions in runs:
                with self._skips.skipping(part, questions[0] if run is not None else None):
                    units = self.maker.units(dataset, *self._sides(cells, run), finer)
                    if self.against_each and sampling is None:
                        questions = self._omit_small_references(part, units, questions)
                    genes = listed_genes(pairs, questions, units.experiment.genes, dataset.counts.n_genes)
                    made, answered = self._build_comparisons(part, units, questions, genes)
                    adjusted = [*(term.name for term in units.covariates), *blocks]
                    analysis = Analysis(*part, units.experiment, made, answered, adjusted)
                    if answered:
                        analyses += (
                            [analysis]
                            if sampling
                            else self._cluster_contrasts.split_analysis(analysis, units)
                        )
            analyses += self._build_bounds(dataset, part, analyses)
        self._skips.check_any(bool(analyses))
        self._skips.warn()
        if self._omitted_references:
            warn(
                f"{listing(self._omitted_references)} of {self.arguments.groupby!r}: too few counts to be a reference under "
                '`reference="each"`, so the other groups\' markers may be expressed there too.'
            )
        if adjusted := adjusted_for(analyses):
            log(f"adjusting for {', '.join(adjusted)}")
        return analyses

    def reported(self, analyses: Sequence[Analysis]) -> list[TestName]:
        """The tests that get a table. Across samples, and in a screen, one that could not be made does too."""
        made = {
            (analysis.split, name)
            for analysis in analyses
            for question in analysis.questions
            for name in (question.group, question.mirror)
        }
        every = self.sampling is not None or self.splits is None
        return [name for name in product(self.split_names, self.test_labels) if every or name in made]

    def tabulate_sizes(self, names: Sequence[TestName]) -> pd.DataFrame:
        """The cells and samples on each side of each test. Call it once, after `analyses`."""
        for part in self._parts if self.choice is not None else []:
            cells = self.cells_of(*part)
            for group, cell_counts in self._count_sides(cells).items():
                self._sizes.add_counts((part[0], group), cell_counts)
        return self._sizes.to_frame(names)

    def _count_sides(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        if self._sets is not None:
            return count_set_sides(self._sets, cells, self.test_labels, self.baseline)
        assert self._labels is not None
        samples = None if self.sampling is None else self.sampling.names[cells]
        is_rest_summed = self._is_rest_summed(len(self._labels.categories))
        return count_group_sides(
            self._labels[cells], samples, self.test_labels, self.baseline, self.min_cells, is_rest_summed
        )

    def _is_rest_summed(self, group_count: int) -> bool:
        """Whether each sample's other groups form one sum, which then differs for each tested group."""
        is_paired = self.sampling is not None and self.sampling.paired
        return is_paired and not self._has_reference and group_count > 2

    def warn_of_informed_weights(self, layer: WeightsLayer | None) -> None:
        """Calibration cannot refit zingeR's weights, as it does those of ZINB-WaVE."""
        if layer is None or layer.zinger_formula is None:
            return
        groupby, design = self.arguments.groupby, self.arguments.design
        tested = {groupby} if groupby is not None else formula_variables(design or "~ 1")
        if seen := tested & formula_variables(layer.zinger_formula):
            warn(
                f"`layers[{layer.name!r}]` was fitted with {listing(seen)} in its design, so tests of that give "
                "too many false positives. Run `zw.tl.fit_zinger` again without it."
            )

    def _omit_small_references(self, part: Part, units: Units, questions: list[Question]) -> list[Question]:
        assert units.labels is not None
        omitted = find_small_groups(units.labels, units.experiment.counts.cell_totals)
        self._omitted_references += [", ".join(filter(None, (*part, name))) for name in omitted]
        return omit_references(questions, omitted)

    def _is_pairwise(self, cells: np.ndarray) -> bool:
        """Whether, across samples, each of many groups is modelled with its reference alone.

        Where it can be had, one model of all is kept for covariates and for unpaired samples, which need its df.
        """
        sampling, arguments = self.sampling, self.arguments
        if sampling is None or not self._has_reference:
            return False
        is_screen = sampling.paired and arguments.design is None and not as_list(arguments.covariates)
        max_groups = FEW_MODELS + 1 if is_screen else MAX_COLUMNS
        return len(self._present(self._labels, cells)) > max_groups and self.maker.can_sum(cells)

    def _group_questions(self, cells: np.ndarray) -> list[tuple[Question | None, list[Question]]]:
        """The questions of a mask of cells, in runs that share their units. With each, any that has units of its own."""
        if self.choice is None:
            return [(None, list(map(Question, self._contrasts)))]
        present = [] if self._labels is None else self._present(self._labels, cells)
        questions = self.choice.questions(present, self.baseline)
        return (
            [(question, [question]) for question in questions]
            if self._is_rest_summed(len(present)) or self._is_pairwise(cells)
            else [(None, questions)]
        )

    def _build_comparisons(
        self, part: Part, units: Units, questions: list[Question], genes: sparse.csr_array | None
    ) -> tuple[Comparisons, list[Question]]:
        """With the questions that they answer."""
        groupby, unit, sampling = str(self.arguments.groupby), units.experiment.unit, self.sampling
        if self._coded:
            sets = (
                self._sets._replace(matrix=self._sets.matrix[units.cells])
                if self._sets
                else Membership.of_labels(units.labels)
            )
            comparer = SetComparer(groupby, sets, units.covariates)
            failures = comparer.failures(questions)
            if not self._needs_other_groups(units, failures):
                for question, error in failures.items():
                    self._skips.skip(part, question, error)
                testable = [index for index, question in enumerate(questions) if question not in failures]
                questions, genes = (
                    [questions[index] for index in testable],
                    None if genes is None else genes[testable],
                )
                return comparer.comparisons(questions, genes, self.arguments.clustered), questions
        if units.labels is not None:
            unreplicated = [] if sampling is None else sampling.unreplicated
            of_groups = GroupComparer(
                groupby, units.labels, units.covariates, unit, self._absorbing, unreplicated
            )
        elif self.choice is None:
            of_contrasts = ContrastComparer(self._overall_formula, units.formula, units.covariates, unit)
        made: dict[Question, Comparison] = {}
        for question in questions:
            with self._skips.skipping(part, question):
                if self.choice is None:
                    comparison = of_contrasts.compare(self._contrasts[question.group])
                else:
                    comparison = of_groups.compare(question.group, question.reference)
                check_samples(units.experiment, comparison, None if sampling is None else sampling.block)
                made[question] = comparison
                if self.choice is None:
                    self._sizes.add_contrast((part[0], question.group), units, comparison, self._sample_count)
                    self._cluster_contrasts.register(question, self._contrasts[question.group], of_contrasts)
        return list(made.values()), list(made)

    def _build_bounds(self, dataset: Dataset, part: Part, analyses: Sequence[Analysis]) -> list[Analysis]:
        """Where samples hold more than two groups, the same comparisons among the cells of each sample.

        A small group's sums can all miss the few cells that carry a gene, and so agree on a change that relabelled
        cells would often show. And clusters differ in every sample's sums by construction, so their cells are
        compared however few the groups are, under cross-fitted labels.
        """
        sampling, labels, is_clustered = self.sampling, self._labels, self.arguments.clustered
        if sampling is None or sampling.summed:
            return []
        made = [analysis for analysis in analyses if (analysis.split, analysis.level) == part]
        questions = [question for analysis in made for question in analysis.questions]
        cells = sampling.large(self.cells_of(*part))
        if labels is None:
            contrasts = {question: self._contrasts[question.group] for question in questions}
            return self._cluster_contrasts.build_bounds(dataset, part, cells, self.labelled, contrasts)
        has_small_groups = self._guarded and sampling.paired and len(self._present(labels, cells)) > 2
        if not questions or not (is_clustered or has_small_groups):
            return []
        experiment, cells = dataset.experiment(self._obs, cells)
        samples = coded_term(pd.DataFrame({sampling.key: sampling.names[cells]}), sampling.key)
        adjusted = adjusted_for(made)
        terms = [term for terms in self.maker.terms(cells) for term in terms if term.name in adjusted]
        comparer = SetComparer(
            str(self.arguments.groupby), Membership.of_labels(labels[cells]), [samples, *terms]
        )
        failures = comparer.failures(questions)
        questions = [question for question in questions if question not in failures]
        return (
            [
                Analysis(
                    *part,
                    experiment,
                    comparer.comparisons(questions, None, is_clustered),
                    questions,
                    [],
                    True,
                )
            ]
            if questions
            else []
        )

    def _needs_other_groups(self, units: Units, failures: Collection[Question]) -> bool:
        """Whether two of a few groups share no batch, and are linked by a third. That takes one model of all."""
        is_screen = self._calibrated and len(self.test_labels) > FEW_GROUPS
        if not failures or units.labels is None or self.arguments.clustered or is_screen:
            return False
        for question in failures:
            with suppress(NotEstimableError):
                GroupComparer(str(self.arguments.groupby), units.labels, units.covariates, "cell").compare(
                    *question[:2]
                )
                return True
        return False

    @cached_property
    def _overall_formula(self) -> list[Term]:
        return self.maker.terms(np.flatnonzero(self.labelled))[0]

    @cached_property
    def _contrasts(self) -> dict[str, Any]:
        return named_contrasts(self.arguments.contrast, self._overall_formula)


def adjusted_for(analyses: Sequence[Analysis]) -> list[str]:
    return list(dict.fromkeys(name for analysis in analyses for name in analysis.adjusted_for))
