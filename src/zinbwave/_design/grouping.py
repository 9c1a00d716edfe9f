"""Which cells take part in a test, and how their labels divide them."""

from typing import Any

import numpy as np
import pandas as pd

from .._de.table import Question
from .._runtime.messages import log
from .annotations import Annotations
from .arguments import DesignArguments
from .groups import Choice, against_rest, pooled
from .sets import Membership


class Grouping:
    """`labels` are the user's. In `_labels` or `_sets`, the groups of the reference are one, the `baseline`."""

    def __init__(
        self, annotations: Annotations, arguments: DesignArguments, membership: Membership | None
    ) -> None:
        self.arguments = arguments
        named = {
            "split_by": arguments.split_by,
            "conserved_in": arguments.conserved_in,
            "sample_key": arguments.sample_key,
        }
        named["groupby"] = arguments.groupby if membership is None else None
        columns = {
            argument: annotations.labels(name, argument)
            for argument, name in named.items()
            if name is not None
        }
        self.labels, self.splits, self._levels = map(columns.get, ("groupby", "split_by", "conserved_in"))
        self.labelled = np.ones(len(annotations.obs), bool)
        for labels in columns.values():
            self.labelled &= labels.notna()
        self.choice: Choice | None = None
        self.baseline: str | None = None
        self._labels, self._sets = self.labels, membership
        if arguments.groupby is not None:
            self._choose(arguments.groupby)
        if not self.labelled.any():
            raise ValueError("No cell has all of its labels, so none is left to test.")

    @property
    def against_each(self) -> bool:
        return self.choice is not None and self.choice.each

    @property
    def _n_compared(self) -> int:
        """How many groups could each stop a comparison."""
        if self.against_each and self.labels is not None:
            return len(self.labels.categories)
        return 0 if self.choice is None else len(self.choice.groups)

    @property
    def _has_reference(self) -> bool:
        return self.baseline is not None or self.against_each

    def cells_of(self, split: str | None, level: str | None = None) -> np.ndarray:
        cells = self.labelled
        for labels, label in ((self.splits, split), (self._levels, level)):
            cells = cells if label is None else cells & (labels == label)
        return cells

    def _choose(self, groupby: str) -> None:
        labels: Any = self.labels
        sets = self._sets
        names = list(labels.categories) if labels is not None else sets.names if sets else []
        self.choice = choice = Choice.of(groupby, names, self.arguments.groups, self.arguments.reference)
        self.baseline = choice.baseline(names)
        if "rest" in names and len(names) > 2 and not (choice.reference or choice.each):
            log(
                "the reference is all other cells, not the group 'rest'; `reference=['rest']` compares with that"
            )
        if labels is not None:
            self._labels = pooled(labels, choice.reference, self.baseline)
        elif sets is not None:
            if choice.each or self.arguments.sample_key is not None:
                raise ValueError(
                    f'The groups of `obsm[{groupby!r}]` may share cells, so `sample_key` and `reference="each"` cannot be '
                    "used. Leave them out, or give each cell one label in a column of `obs`."
                )
            self._sets = sets.pooled(choice.reference, self.baseline)
        if choice.within_reference:
            self.labelled &= sets.only_in(choice.reference) if sets else labels.isin(choice.reference)

    def _present(self, labels: pd.Categorical | None, cells: np.ndarray | None = None) -> list[Any]:
        cells = self.labelled if cells is None else cells
        return [None] if labels is None else list(labels[cells].remove_unused_categories().categories)

    def _crossed(self) -> pd.Categorical | None:
        if self.splits is None or self._levels is None:
            return self.splits if self._levels is None else self._levels
        return pd.Categorical(
            np.asarray(self.splits, str) + np.strings.add(", ", np.asarray(self._levels, str))
        )

    def _sides(
        self, cells: np.ndarray, question: Question | None
    ) -> tuple[np.ndarray, pd.Categorical | None]:
        """The cells and the labels that one question needs."""
        if question is None or (labels := self._labels) is None:
            return cells, self._labels
        if question.reference is None:
            return cells, against_rest(labels, question.group)
        return cells & ((labels == question.group) | (labels == question.reference)), labels
