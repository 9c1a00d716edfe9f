"""What a test is asked to compare."""

import re
from collections.abc import Collection, Mapping, Sequence, ValuesView
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .annotations import Annotations
from .columns import is_word
from .factors import check_varies
from .formulas import formula_variables, split_random_intercept, variables_by_term


@dataclass(frozen=True)
class DesignArguments:
    """What the user asks to compare; see `rank_genes_weighted`."""

    groupby: str | None
    design: str | None = None
    covariates: str | Sequence[str] | None = None
    sample_key: str | None = None
    split_by: str | None = None
    groups: Any = "all"
    reference: Any = "rest"
    contrast: Any = None
    min_cells: int = 0
    conserved_in: str | None = None
    cluster_column: str | None = None  # the tested column, if its labels are cross-fitted

    @property
    def clustered(self) -> bool:
        return self.cluster_column is not None

    @property
    def tests_all_groups(self) -> bool:
        return is_word(self.groups, "all")

    def may_test(self, name: str) -> bool:
        """Whether a contrast may involve this column of the formula, as far as its text tells."""
        if self.groupby is not None:
            return name == self.groupby
        if self.contrast is None:
            return name in variables_by_term(str(self.design))[-1]
        given = self.contrast.values() if isinstance(self.contrast, Mapping) else self.contrast
        each_given = given if isinstance(given, list | tuple | ValuesView) else [given]
        word = rf"(?<!\w){re.escape(name)}(?!\w)"
        return any(not isinstance(each, str) or re.search(word, each) for each in each_given)

    def list_tested_columns(self) -> list[str]:
        if self.groupby is not None:
            return [self.groupby]
        return sorted(filter(self.may_test, formula_variables(str(self.design))))

    def with_random_intercept(self, sample_key: object) -> DesignArguments:
        """With a term `(1 | donor)` moved from `design` to `sample_key`, which is given as the caller passed it."""
        if self.design is None:
            return self
        design, name = split_random_intercept(self.design)
        if name is None:
            return self
        if sample_key not in (None, name):
            raise ValueError(
                f"`(1 | {name})` in `design` means `sample_key={name!r}`, but `sample_key={sample_key!r}` was passed. "
                "Leave out one of them."
            )
        return replace(self, design=design, sample_key=name)

    def settled(self, annotations: Annotations) -> DesignArguments:
        """With `groupby` if groups are compared, and without it if a formula's contrasts are."""
        of_groups = not (self.tests_all_groups and is_word(self.reference, "rest"))
        if self.contrast is not None and (self.design is None or self.groupby is not None or of_groups):
            raise ValueError(
                '`contrast` goes with a formula, as in `design="~ batch + group", contrast="group"`. Give `design`, and '
                "leave out `groupby`, `groups` and `reference`."
            )
        if self.design is None:
            taken = self.sample_key, self.split_by, self.conserved_in
            return (
                self if self.groupby is not None else replace(self, groupby=annotations.infer_groupby(taken))
            )
        terms = variables_by_term(self.design)
        if self.groupby is None and (of_groups or not terms):
            raise ValueError(
                "Name the column to test with `groupby`, or give `design` a term to test with `contrast`."
            )
        if any(self.groupby in variables and len(variables) > 1 for variables in terms):
            raise ValueError(
                f"`design={self.design!r}` lets the effect of {self.groupby!r} vary with another term, so no one "
                "difference between its groups exists. Leave out `groupby` and name a `contrast`; or remove the "
                "interaction, and pass the other column as `split_by`."
            )
        return self

    def of_pairs(self, listed: Collection[str] | None) -> DesignArguments:
        """With the groups of a list of pairs."""
        if listed is None:
            return self
        if self.groupby is None or not self.tests_all_groups:
            raise ValueError(
                "`pairs` names the groups of `groupby` to test. Give that, and leave out `groups` and `contrast`."
            )
        return replace(self, groups=list(listed))

    def check_constants(self, annotations: Annotations, labelled: np.ndarray) -> None:
        """Over all labelled cells: within one level of `split_by`, a covariate may well be constant."""
        annotations.check_covariates_vary(self.covariates, labelled)
        if self.design is not None:
            check_varies(annotations.obs[labelled], self.design, "design")
