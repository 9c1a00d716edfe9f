"""What is tested, as small regressions on blocks of cells. Groups and contrasts differ only in how they build these."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._numerics.design_matrix import Design
from ..._numerics.strata import Strata, indicators, spans
from ..comparison import Comparison
from ..groups import REST


class Segments:
    """A partition of the rows of an array."""

    def __init__(self, codes: np.ndarray, n_segments: int | None = None) -> None:
        self.codes, self.matrix = codes, indicators(codes, n_segments).T.tocsr()

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def sum(self, values: np.ndarray) -> np.ndarray:
        return multiply_rows(self.matrix, values)

    def expand(self, values: np.ndarray) -> np.ndarray:
        """Give each row its segment's value."""
        return values.take(self.codes, 0)

    def sum_outer(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The sums of the outer products along the last axis of two (rows x genes x columns) arrays."""
        if len(self) == 1 and left.shape[2] > 1:
            return (left.transpose(1, 2, 0) @ right.transpose(1, 0, 2))[None]
        return self.sum(left[..., None] * right[..., None, :])


def multiply_rows(matrix: sparse.csr_array | np.ndarray, values: np.ndarray) -> np.ndarray:
    """`matrix @ values` along the first axis of an array of any dimension."""
    flat = values.reshape(len(values), int(np.prod(values.shape[1:])))
    return (matrix @ flat).reshape(matrix.shape[0], *values.shape[1:])


class Memberships(NamedTuple):
    """Which cells are in which sets. Under cross-fitting, each fold of genes has its own labels."""

    cells: np.ndarray | None  # the cell of each membership, ascending; None if each cell has exactly one
    sets: np.ndarray  # (memberships x folds)
    n_sets: int

    @classmethod
    def from_matrix(cls, members: sparse.csc_array) -> Memberships:
        """From (cells x sets) indicators."""
        by_cell = members.tocsr()
        if (np.diff(by_cell.indptr) == 1).all():
            return cls(None, by_cell.indices[:, None], members.shape[1])
        return cls(by_cell.tocoo().row, by_cell.indices[:, None], members.shape[1])


class Blocks:
    """A block holds the cells of one set in one level of the covariates. The last set is that of all cells."""

    def __init__(self, memberships: Memberships, levels: np.ndarray) -> None:
        cells, sets, self.n_sets = memberships
        n_cells, self.n_levels = len(levels), int(levels.max()) + 1
        if cells is not None:  # the blocks of all cells are then no sums of the other blocks
            order = np.argsort(cells := np.append(cells, np.arange(n_cells)), kind="stable")
            cells, sets = cells[order], np.vstack([sets, np.full((n_cells, 1), self.n_sets)])[order]
        keys = sets * np.int64(self.n_levels) + (levels if cells is None else levels[cells])[:, None]
        blocks = Strata.of(keys.ravel())
        #: The cell of each membership, or None; and its set and block in each fold.
        self.cells, self.sets = cells, np.ascontiguousarray(sets, np.int32)
        self.codes = blocks.codes.reshape(keys.shape).astype(np.int32)
        #: The blocks that cells add to. `append_totals` derives any others.
        self.n_filled = len(blocks)
        self.keys = np.union1d(keys.ravel()[blocks.first], self.n_sets * self.n_levels + np.unique(levels))
        self.block_sets, self.block_levels = np.divmod(self.keys, self.n_levels)
        filled_levels = np.searchsorted(np.unique(levels), self.block_levels[: self.n_filled])
        self._by_level = Segments(filled_levels) if cells is None else None
        #: In cells, on average over the folds.
        self.sizes = self.append_totals(blocks.sizes / keys.shape[1])
        self.by_set = Segments(self.block_sets, self.n_sets + 1)

    def append_totals(self, sums: np.ndarray) -> np.ndarray:
        """Extend sums over the filled blocks to all blocks."""
        return sums if self._by_level is None else np.concatenate([sums, self._by_level.sum(sums)])

    def take_members(self, cell_values: np.ndarray) -> np.ndarray:
        """The value of each membership's cell."""
        return cell_values if self.cells is None else cell_values[self.cells]


@dataclass(frozen=True)
class Hypotheses:
    """Each comparison is a regression on some rows. A row is a block, or all cells of a level less one block.

    The rows of a comparison are consecutive. Each stratum has its own intercept, and each variance level its own
    scale. The null hypothesis is that the `tested` columns have no effect.
    """

    blocks: Blocks
    row_blocks: sparse.csr_array  # (rows x blocks) of 1 and -1
    tested: np.ndarray  # (rows x df)
    covariates: np.ndarray  # (rows x columns): those that are constant within a row
    comparisons: Segments
    strata: Segments
    variance_levels: Segments
    side_sets: sparse.csr_array  # (2 comparisons x sets): the group, then the reference, of each comparison
    pools: np.ndarray  # (comparisons x 2): the sets whose cells are permuted; -1 pads

    @classmethod
    def from_pairs(cls, blocks: Blocks, pairs: np.ndarray) -> Hypotheses:
        """Compare the (comparisons x 2) sets within each level in which both have cells."""
        is_rest, n_pairs = pairs[:, 1] == REST, len(pairs)
        sets = np.where(pairs == REST, blocks.n_sets, pairs)
        starts = np.searchsorted(blocks.block_sets, np.arange(blocks.n_sets + 2))
        comparison, group = spans(starts[sets[:, 0]], starts[sets[:, 0] + 1])
        reference_keys = sets[comparison, 1] * np.int64(blocks.n_levels) + blocks.block_levels[group]
        reference = np.searchsorted(blocks.keys, reference_keys).clip(max=len(blocks.keys) - 1)
        is_shared = blocks.keys[reference] == reference_keys
        is_shared &= blocks.sizes[reference] > is_rest[comparison] * blocks.sizes[group]
        comparison, group, reference = comparison[is_shared], group[is_shared], reference[is_shared]
        strata = Segments(np.repeat(np.arange(len(comparison)), 2), len(comparison))
        return cls(
            blocks,
            _select_sides(group, reference, is_rest[comparison], len(blocks.keys)),
            np.tile([[0.5], [-0.5]], (len(comparison), 1)),
            np.zeros((2 * len(comparison), 0)),
            Segments(np.repeat(comparison, 2), n_pairs),
            strata,
            strata,
            _select_sides(sets[:, 0], sets[:, 1], is_rest, blocks.n_sets + 1),
            np.where(is_rest[:, None], [blocks.n_sets, -1], sets),
        )

    @classmethod
    def from_contrast(
        cls, comparison: Comparison, null: Design, levels: Strata, sets: Strata, memberships: Memberships
    ) -> Hypotheses:
        """`comparison` and `null` have a row for each cell; `null` holds the covariates that are constant in `levels`.

        The cells of one of the `sets` share their tested columns, which `memberships` gives to the cells.
        """
        blocks = Blocks(memberships, levels.codes)
        row_sets, row_levels = (
            codes[: blocks.n_filled] for codes in (blocks.block_sets, blocks.block_levels)
        )
        sides = np.vstack([comparison.sides[sets.first, :2], [0, 0]])
        set_tested, pools = sets.means(comparison.tested), np.array([[blocks.n_sets, -1]])
        if set_tested.shape == (2, 1) and np.allclose(
            np.abs(set_tested), 0.5
        ):  # as a group and its reference
            pools = np.argsort(-set_tested.T)
        return cls(
            blocks,
            sparse.eye_array(blocks.n_filled, len(blocks.keys), format="csr"),
            set_tested[row_sets],
            levels.means(null.matrix)[row_levels],
            Segments(np.zeros(blocks.n_filled, int)),
            Segments(null.block_strata().codes[levels.first[row_levels]]),
            Segments(row_levels),
            sparse.csr_array(sides.T),
            pools,
        )

    @property
    def df(self) -> int:
        return self.tested.shape[1]

    @cached_property
    def row_sizes(self) -> np.ndarray:
        return self.row_blocks @ self.blocks.sizes

    @cached_property
    def side_sizes(self) -> np.ndarray:
        """(comparisons x 2) numbers of cells."""
        return self.sum_sides(self.blocks.by_set.sum(self.blocks.sizes))

    @cached_property
    def n_cells(self) -> np.ndarray:
        """In the rows of each comparison."""
        return self.comparisons.sum(self.row_sizes)

    @cached_property
    def n_strata(self) -> np.ndarray:
        """Of each comparison."""
        return self.comparisons.sum(1 / np.bincount(self.strata.codes)[self.strata.codes]).round()

    @cached_property
    def centered_tested(self) -> np.ndarray:
        """The tested columns, less their mean over the cells of each stratum."""
        return self._center_tested(self.strata)

    @cached_property
    def is_pair(self) -> bool:
        """Whether each comparison is one of two means, within strata."""
        contrasted = self.tested[np.abs(self.centered_tested).max(1, initial=0) > 1e-9]
        return self.df == 1 and np.allclose(np.abs(contrasted), 0.5)

    @cached_property
    def is_one_sided(self) -> np.ndarray:
        """For each variance level, whether all its rows have the same tested columns."""
        return self.variance_levels.sum(np.abs(self._center_tested(self.variance_levels)).sum(1)) < 1e-9

    def sum_sides(self, set_sums: np.ndarray) -> np.ndarray:
        """From sums over the sets to (comparisons x 2 x ...) sums over each group and its reference."""
        return multiply_rows(self.side_sets, set_sums).reshape(len(self.pools), 2, *set_sums.shape[1:])

    def compute_side_differences(self, cell_values: np.ndarray) -> np.ndarray:
        """For each comparison, the group's mean less the reference's."""
        blocks = self.blocks
        sums = blocks.append_totals(
            np.bincount(blocks.codes[:, -1], blocks.take_members(cell_values), blocks.n_filled)
        )
        group, reference = (self.sum_sides(blocks.by_set.sum(sums)) / self.side_sizes).T
        return group - reference

    def _center_tested(self, segments: Segments) -> np.ndarray:
        sizes = self.row_sizes[:, None]
        return self.tested - segments.expand(segments.sum(sizes * self.tested) / segments.sum(sizes))


def _select_sides(
    group: np.ndarray, reference: np.ndarray, is_rest: np.ndarray, n_columns: int
) -> sparse.csr_array:
    """A matrix whose rows select each group and then its reference, less the group where `is_rest`."""
    rows = 2 * np.arange(len(group))
    values = np.repeat([1.0, -1.0], [2 * len(group), is_rest.sum()])
    indices = np.r_[rows, rows + 1, rows[is_rest] + 1], np.r_[group, reference, group[is_rest]]
    return sparse.csr_array((values, indices), (2 * len(group), n_columns))
