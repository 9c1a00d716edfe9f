"""The contrasts of a formula that compare clusters, and so are cross-fitted."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from .._de.table import Analysis, Question
from .annotations import Annotations
from .arguments import DesignArguments
from .contrasts import ContrastComparer
from .dataset import Dataset
from .skips import Part
from .units import UnitMaker, Units


class ClusterContrasts:
    """A formula's other contrasts, such as those of a condition within clusters, keep their labels."""

    def __init__(self, annotations: Annotations, arguments: DesignArguments) -> None:
        self._annotations, self._arguments = annotations, arguments
        self._questions: set[Question] = set()

    def register(self, question: Question, contrast: Any, comparer: ContrastComparer) -> None:
        if (column := self._arguments.cluster_column) is not None and comparer.involves_only(
            contrast, column
        ):
            self._questions.add(question)

    def split_analysis(self, analysis: Analysis, units: Units) -> list[Analysis]:
        """Of a test of cells: the contrasts between clusters get an analysis of their own."""
        if self._questions.isdisjoint(analysis.questions):
            return [analysis]
        assert isinstance(analysis.comparisons, list)
        mask = np.array([question in self._questions for question in analysis.questions])
        return [
            analysis._replace(
                comparisons=list(compress(analysis.comparisons, selected)),
                questions=list(compress(analysis.questions, selected)),
                cluster_codes=codes,
            )
            for selected, codes in ((mask, self._encode_clusters(units)), (~mask, None))
            if selected.any()
        ]

    def build_bounds(
        self,
        dataset: Dataset,
        part: Part,
        cells: np.ndarray,
        labelled: np.ndarray,
        contrasts: Mapping[Question, Any],
    ) -> list[Analysis]:
        """Of a test across samples: the cross-fitted test of a mask of cells, which caps its p-values."""
        if not (questions := [question for question in contrasts if question in self._questions]):
            return []
        maker = UnitMaker(
            self._annotations, replace(self._arguments, sample_key=None), None, False, coded=True
        )
        units = maker.units(dataset, cells, None)
        comparer = ContrastComparer(
            maker.terms(np.flatnonzero(labelled))[0], units.formula, units.covariates, "cell"
        )
        comparisons = [comparer.compare(contrasts[question]) for question in questions]
        return [
            Analysis(*part, units.experiment, comparisons, questions, [], True, self._encode_clusters(units))
        ]

    def _encode_clusters(self, units: Units) -> np.ndarray:
        clusters = self._annotations.labels(str(self._arguments.cluster_column), "design")[units.cells]
        return clusters.remove_unused_categories().codes.astype(np.int64)
