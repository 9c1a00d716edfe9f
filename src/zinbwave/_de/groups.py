"""Comparisons between sets of cells, held as codes so that there can be thousands."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from .._numerics.design_matrix import Design
from .._numerics.strata import Strata, indicators
from .comparison import Comparison

#: As a reference, all cells outside the group.
REST = -1
#: Up to so many groups share one model with a reference, or have a model each. More would cost groups x cells.
FEW_MODELS = 32
#: Up to so many levels of a covariate, the engines are as quick with columns.
FEW_LEVELS = 12


@dataclass(frozen=True)
class GroupComparisons:
    """Each is of one set against another that shares no cell with it, or against the rest."""

    members: sparse.csc_array  # (cells x sets) indicators
    pairs: np.ndarray  # (comparisons x 2): the sets that are the group and the reference
    covariates: Design  # of the cells
    genes: sparse.csr_array | None = None  # (comparisons x genes): which to test; None for all
    clustered: bool = False  # whether the sets were made from the counts that are tested
    on_progress: Callable[[], object] = lambda: None

    def __len__(self) -> int:
        return len(self.pairs)

    def as_design(self, index: int, absorbing: bool) -> Comparison:
        """One of them, in a model of its two sides and of the other cells as one group.

        An `absorbing` engine takes a factor of many levels as codes.
        """
        group, reference = self.pairs[index]
        sides = self.members[:, [group, reference]] @ np.array([1, 2 * (reference != REST)])
        labels = Strata.of(sides).codes
        strata = Strata.of(labels, self._patterns)
        own = self.covariates.take(strata.first)
        own = replace(own, levels=own.levels[:, own.levels.any(0)])
        if not absorbing or len(own.block_strata()) <= FEW_LEVELS:
            own = own.dense()
        compared = (
            labels[(sides == 1).argmax()],
            labels[(sides == 2).argmax() if reference != REST else sides.argmin()],
        )
        return Comparison.of_labels(labels[strata.first], *compared, own, own.matrix, strata.codes)

    def kinds(self) -> Strata:
        """Cells that are alike in every one of those designs."""
        return Strata.of(
            self.members @ np.random.default_rng(0).random(self.members.shape[1]), self._patterns
        )

    @cached_property
    def _patterns(self) -> np.ndarray:
        return self.covariates.strata().codes

    @property
    def null(self) -> Design:
        return Design.intercept(self.members.shape[0]).join(self.covariates).independent()

    @property
    def against_rest(self) -> bool:
        return bool((self.pairs[:, 1] == REST).all())

    def some(self, chosen: np.ndarray) -> GroupComparisons:
        """The comparisons at some positions."""
        return replace(
            self, pairs=self.pairs[chosen], genes=None if self.genes is None else self.genes[chosen]
        )

    def on(self, cells: np.ndarray, genes: np.ndarray) -> GroupComparisons:
        """On a mask of cells, and the genes at some positions."""
        return replace(
            self,
            members=self.members[cells],
            covariates=self.covariates.take(cells),
            genes=None if self.genes is None else self.genes[:, genes],
        )

    def runs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For a test that rests on the compared cells alone: comparisons that can share a model, and the sets in it.

        Each has its own. But many groups against one reference are dealt into `FEW_MODELS`, so that its cells are read
        only so often. The deal goes by the sets' cells, and not by their names or by which are tested.
        """
        members, (groups, references) = self.members, self.pairs.T
        if np.ptp(references):
            yield from ((np.array([index]), pair) for index, pair in enumerate(self.pairs))
            return
        others = np.delete(np.arange(members.shape[1]), references[0])
        run = np.full(members.shape[1], -1)
        run[others] = (
            np.argsort(np.argsort((np.arange(members.shape[0]) @ members)[others], kind="stable"))
            % FEW_MODELS
        )
        for each in dict.fromkeys(run[groups]):
            yield np.flatnonzero(run[groups] == each), np.append(np.flatnonzero(run == each), references[0])


type Comparisons = GroupComparisons | Sequence[Comparison]


def side_sums(comparisons: Comparisons, of_cells: np.ndarray) -> np.ndarray:
    """(comparisons x 2) sums over the group and the reference."""
    if not isinstance(comparisons, GroupComparisons):
        return np.array([np.bincount(each.rows, of_cells) @ each.sides[:, :2] for each in comparisons])
    group, reference = (of_cells @ comparisons.members)[comparisons.pairs].T
    return np.column_stack(
        [group, np.where(comparisons.pairs[:, 1] == REST, of_cells.sum() - group, reference)]
    )


def get_cell_covariates(comparisons: Comparisons) -> Design:
    """With a row for each cell; for contrasts, the terms that the first does not involve."""
    if isinstance(comparisons, GroupComparisons):
        return comparisons.covariates
    return comparisons[0].covariates.take(comparisons[0].rows)


def list_cell_groups(comparisons: Comparisons) -> list[np.ndarray]:
    """The ascending cell indices of each set; for contrasts, of the cells that share their categorical terms."""
    if isinstance(comparisons, GroupComparisons):
        members = comparisons.members.sorted_indices()
    else:
        first = comparisons[0]
        members = indicators(Strata.of(first.design.levels, first.sets).codes[first.rows]).tocsc()
    return np.split(members.indices, members.indptr[1:-1])
