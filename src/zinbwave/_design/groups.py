"""From `groupby`, `groups` and `reference` to comparisons."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._de.comparison import Comparison
from .._de.groups import FEW_LEVELS
from .._de.table import Question
from .._numerics.design_matrix import Design
from .._numerics.strata import Strata
from .._runtime.arguments import listing
from .columns import as_list, is_word, label_text
from .factors import NotEstimableError
from .samples import CELLS_INSTEAD
from .terms import Term, as_design, check_size, standardised

MAX_GROUPS = 20_000
#: More groups make a screen: donors do not pair them by default, and one that cannot be tested stops no other.
FEW_GROUPS = 20
#: With `reference="each"`, a group is no reference if it has fewer counts than so many median cells, and under this
#: fraction of the counts of the median cell's group.
MIN_REFERENCE_CELLS, MIN_REFERENCE_FRACTION = 20, 0.1


class Choice(NamedTuple):
    """The labels of the groups to test, and what they are compared with."""

    groups: list[str]
    reference: list[str]  # pooled; empty for the rest, or for each other group
    each: bool

    @classmethod
    def of(cls, groupby: str, names: Sequence[str], groups: Any, reference: Any) -> Choice:
        if not names:
            raise ValueError(f"{groupby!r} has no groups to compare. Are all its labels missing?")
        if len(names) < 2:
            raise ValueError(f"{groupby!r} needs at least two groups to compare; it has {listing(names)}.")
        if len(names) > MAX_GROUPS:
            raise ValueError(
                f"{groupby!r} has {len(names):,} groups, and may have at most {MAX_GROUPS:,}. Merge some, or test the "
                "cells of some at a time."
            )
        known = dict.fromkeys(names)
        rest, each = is_word(reference, "rest"), is_word(reference, "each") and "each" not in known
        pooled = [] if rest or each else _check_labels(known, reference, "reference", groupby)
        if not (rest or each or pooled):
            raise ValueError('`reference` must name at least one group, or be "rest" or "each".')
        requested = list(names) if is_word(groups, "all") else _check_labels(known, groups, "groups", groupby)
        outside = set(requested) - set(pooled)
        if not outside and (not requested or len(pooled) < 2):
            raise ValueError("`groups` must name at least one group other than the reference.")
        return cls([group for group in requested if group in outside or not outside], pooled, each)

    @property
    def within_reference(self) -> bool:
        """Whether groups of the reference are tested, each against its others."""
        return self.groups[0] in self.reference

    def baseline(self, names: Collection[str]) -> str | None:
        """One label for the reference, which is no other group's."""
        if not self.reference or self.within_reference:
            return None
        label = " + ".join(self.reference)
        while len(self.reference) > 1 and label in names:
            label += " pooled"
        return label

    def questions(self, names: Sequence[str], baseline: str | None) -> list[Question]:
        """Among the groups that are present. Two groups that are each other's reference are compared once."""
        if not self.each and (baseline is not None or len(names) != 2 or set(self.groups) != set(names)):
            return [Question(group, baseline) for group in self.groups]
        if not self.each:
            return [Question(names[0], None, names[1])]
        tested = set(self.groups)
        ordered = sorted(dict.fromkeys([*names, *self.groups]), key=lambda name: name not in tested)
        return [
            Question(first, second, second if second in tested else None)
            for first, second in combinations(ordered, 2)
            if first in tested
        ]


def encode_compared_groups(
    groupby: str, labels: pd.Categorical, groups: Any, reference: Any
) -> tuple[np.ndarray, np.ndarray, int | None]:
    """The cells' group codes, with -1 outside all comparisons; the tested codes; and the pooled reference's code."""
    choice = Choice.of(groupby, list(labels.categories), groups, reference)
    tested, references = (labels.categories.get_indexer(names) for names in (choice.groups, choice.reference))
    if not len(references):
        return labels.codes.astype(np.int64), tested, None
    code_map = np.full(len(labels.categories) + 1, -1)
    code_map[references] = references if choice.within_reference else references[0]
    code_map[tested] = tested
    return code_map[labels.codes], tested, None if choice.within_reference else int(references[0])


def find_small_groups(labels: pd.Categorical, cell_totals: np.ndarray) -> list[str]:
    """Those with too few counts to show that they lack another group's marker."""
    sizes = np.bincount(labels.codes, cell_totals, len(labels.categories)) / max(np.median(cell_totals), 1)
    is_small = sizes < min(MIN_REFERENCE_CELLS, MIN_REFERENCE_FRACTION * np.median(sizes[labels.codes]))
    is_present = sizes > 0
    return list(labels.categories[is_small & is_present]) if (is_present & ~is_small).sum() > 1 else []


def omit_references(questions: Sequence[Question], omitted: Collection[str]) -> list[Question]:
    """Pairwise comparisons in which the `omitted` groups are still tested, but are no reference for the others."""
    remaining = []
    for question in questions:
        group, reference, mirror = question
        if (group in omitted) == (reference in omitted):
            remaining.append(question)
        elif group in omitted:
            remaining.append(Question(group, reference))
        elif mirror is not None:
            remaining.append(Question(mirror, group))
    return remaining


def pooled(labels: pd.Categorical, reference: Collection[str], baseline: str | None) -> pd.Categorical:
    """With the groups of the reference under one label."""
    if baseline is None:
        return labels
    codes, names = pd.factorize(labels.categories.where(~labels.categories.isin(reference), baseline))
    return pd.Categorical.from_codes(np.append(codes, -1)[labels.codes], names)


def too_small(groupby: str, name: str, size: int, unit: str) -> NotEstimableError:
    return NotEstimableError(
        f"In {groupby!r}, {name} has {'a single' if size else 'no'} {unit}, and a test "
        "needs two on each side. Name other groups in `groups`, or "
        + ("add cells." if unit == "cell" else f"lower `min_cells`. {CELLS_INSTEAD}")
    )


def confounded(groupby: str, group: str, culprits: Sequence[str]) -> NotEstimableError:
    return NotEstimableError(
        f"Group {group!r} of {groupby!r} is confounded with {listing(culprits)}, so their effects cannot be told apart. "
        "If that column holds donors or samples, pass it as `sample_key` instead. Leaving it out of `design` or "
        "`covariates` (`covariates=[]` also drops those of the fit's design) attributes its effect to the groups."
    )


class GroupComparer:
    """Makes the comparisons among the groups of some cells or samples, which share a design where they can."""

    def __init__(
        self,
        groupby: str,
        labels: pd.Categorical,
        terms: Sequence[Term],
        unit: str,
        absorbing: bool = False,
        unreplicated: Collection[str] = (),
    ) -> None:
        """An `absorbing` engine takes a factor of many levels as codes.

        An `unreplicated` group has one sample by design, and takes the variance of the other side.
        """
        self._unreplicated = unreplicated
        self._groupby, self._unit, self._labels = groupby, unit, labels.remove_unused_categories()
        terms = [term if absorbing and _has_many_levels(term) else term.expanded() for term in terms]
        coded, self._terms = as_design(terms, len(labels)).matrix, standardised(terms)
        self._strata = Strata.of(
            self._labels.codes, coded, *(term.codes for term in terms if term.codes is not None)
        )
        self._coded, self._covariates = coded[self._strata.first], self._design(self._terms)
        self._first: Comparison | None = None

    def compare(self, group: str, baseline: str | None) -> Comparison:
        strata, of_strata = self._strata, self._labels[self._strata.first]
        names, codes = list(of_strata.categories), of_strata.codes.astype(int)
        own = np.asarray(of_strata == group)
        other = ~own if baseline is None else np.asarray(of_strata == baseline)
        for name, side in (
            (repr(group), own),
            (
                f"the rest ({listing(of_strata[other].unique())})" if baseline is None else repr(baseline),
                other,
            ),
        ):
            size = strata.sizes[side].sum()
            is_exempt = (
                size == 1 and of_strata[side][0] in self._unreplicated and strata.sizes[own | other].sum() > 2
            )
            if size < 2 and not is_exempt:
                raise too_small(self._groupby, name, size, self._unit)
        one_model = baseline is not None or len(names) == 2
        check_size(self._terms, len(self._labels), len(names) if one_model else 2, self._unit)
        labels = codes if one_model else own.astype(int)

        def adjusted_for(covariates: Design) -> Comparison:
            sides = labels[own][0], labels[other][0]
            return replace(
                Comparison.of_labels(labels, *sides, covariates, self._coded, strata.codes), labels=codes
            )

        if not (comparison := adjusted_for(self._covariates)).df:
            culprits = [term.name for term in self._terms if not adjusted_for(self._design([term])).df]
            raise confounded(self._groupby, group, culprits or [term.name for term in self._terms])
        self._first = self._first or comparison
        return replace(comparison, design=self._first.design) if one_model else comparison

    def _design(self, terms: Sequence[Term]) -> Design:
        return as_design(terms, len(self._labels)).take(self._strata.first)


def _has_many_levels(term: Term) -> bool:
    return term.codes is not None and term.codes.max() >= FEW_LEVELS


def _check_labels(names: Collection[str], given: Any, argument: str, groupby: str) -> list[str]:
    for label in (labels := [None] if given is None else as_list(given)):
        if label_text(label) not in names:
            raise ValueError(
                f"`{argument}`: {groupby!r} has no group {label!r}. Groups: {listing(names, 30)}."
            )
    return as_list(map(label_text, labels))


def against_rest(labels: pd.Categorical, group: str) -> pd.Categorical:
    """The other groups as one, so that each sample's rest is summed once."""
    return pd.Categorical.from_codes(np.asarray(labels == group, int), pd.Index(["", group], dtype=object))
