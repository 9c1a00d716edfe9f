"""Groups as sets of cells, which may overlap, and their comparisons as codes."""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .._de.groups import REST, GroupComparisons
from .._de.score_test.hypotheses import Blocks, Hypotheses, Memberships
from .._de.score_test.statistic import find_estimable
from .._de.table import Question
from .._numerics.strata import indicators
from .factors import NotEstimableError
from .groups import confounded, too_small
from .terms import Term, as_design, check_size, standardised, with_codes


class Membership(NamedTuple):
    """Named sets of cells."""

    names: list[str]
    matrix: sparse.csr_array  # (cells x sets) indicators

    @classmethod
    def of_labels(cls, labels: pd.Categorical) -> Membership:
        used = labels.remove_unused_categories()
        return cls(list(used.categories), indicators(used.codes))

    def only_in(self, names: Collection[str]) -> np.ndarray:
        """A mask of the cells that are in some of these sets, and in no other."""
        named = pd.Index(self.names).isin(names)
        return (self.matrix @ named > 0) & (self.matrix @ ~named == 0)

    def pooled(self, reference: Collection[str], baseline: str | None) -> Membership:
        """With the sets of the reference as one, which shares no cell with another."""
        if baseline is None:
            return self
        kept, own = (
            ~pd.Index(self.names).isin(reference),
            sparse.csr_array(self.only_in(reference)[:, None] * 1.0),
        )
        return Membership(
            [*np.array(self.names, object)[kept], baseline], sparse.hstack([self.matrix[:, kept], own], "csr")
        )


class SetComparer:
    """Makes the comparisons among the sets of some cells."""

    def __init__(self, groupby: str, sets: Membership, terms: Sequence[Term]) -> None:
        self._groupby, self._terms, self._members = groupby, with_codes(terms), sets.matrix.tocsc()
        self._places = {name: index for index, name in enumerate(sets.names)}
        check_size(terms, sets.matrix.shape[0], 2)

    def failures(self, questions: Sequence[Question]) -> dict[Question, NotEstimableError]:
        """The comparisons that these cells cannot make by themselves."""
        n_cells, found = self._members.shape[0], {}
        sizes = dict(zip(self._places, np.diff(self._members.indptr).tolist(), strict=True))
        for each in questions:
            own = sizes.get(each.group, 0)
            other = n_cells - own if each.reference is None else sizes.get(each.reference, 0)
            if min(own, other) < 2:
                name = (
                    repr(each.group)
                    if own < 2
                    else "the rest"
                    if each.reference is None
                    else repr(each.reference)
                )
                found[each] = too_small(self._groupby, name, own if own < 2 else other, "cell")
        left = [each for each in questions if each not in found] if self._terms else []
        if bad := left and list(compress(left, ~self._estimable(left, self._terms))):
            alone = {term.name: self._estimable(bad, [term]) for term in self._terms}
            for index, each in enumerate(bad):
                culprits = [name for name, good in alone.items() if not good[index]]
                found[each] = confounded(self._groupby, each.group, culprits or list(alone))
        return found

    def comparisons(
        self, questions: Sequence[Question], genes: sparse.csr_array | None, clustered: bool
    ) -> GroupComparisons:
        covariates = as_design(standardised(self._terms), self._members.shape[0])
        return GroupComparisons(
            self._members,
            self._pairs(questions),
            covariates,
            genes,
            clustered,
        )

    def _pairs(self, questions: Sequence[Question]) -> np.ndarray:
        return np.array(
            [[REST if name is None else self._places[name] for name in each[:2]] for each in questions]
        )

    def _estimable(self, questions: Sequence[Question], terms: Sequence[Term]) -> np.ndarray:
        design = as_design(standardised(terms), self._members.shape[0])
        levels = design.block_strata()
        blocks = Blocks(Memberships.from_matrix(self._members), levels.codes)
        return find_estimable(
            Hypotheses.from_pairs(blocks, self._pairs(questions)), design.within(levels).matrix
        )


def listed_genes(
    pairs: Mapping[str, np.ndarray] | None, questions: Sequence[Question], genes: np.ndarray, n_features: int
) -> sparse.csr_array | None:
    """(questions x genes): the pairs that were asked for, among the genes at some positions."""
    if pairs is None:
        return None
    own = [np.union1d(pairs[each.group], pairs[each.mirror or each.group]) for each in questions]
    rows = np.repeat(np.arange(len(own)), list(map(len, own)))
    return sparse.csr_array((np.ones(len(rows), bool), (rows, np.concatenate(own))), (len(own), n_features))[
        :, genes
    ]
