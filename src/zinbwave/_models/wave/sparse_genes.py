"""Each gene's ZINB terms, summed over cells at a cost that follows its non-zeros.

A cell enters through its rows of the designs and its offsets. If at most two of those are
continuous, some hundreds of pseudo-cells for each stratum can stand in for all cells.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from ..._matrix.blocks import Terms
from ..._matrix.walk import take_rows
from ..._numerics.pooled_counts import PooledCounts
from ..._numerics.pseudo_cells import PseudoCells

#: How far log mu and logit pi may move across a box of pseudo-cells.
BOX_WIDTHS = (1.0, 2.0)
#: Boxes allow for a continuous covariate with this slope. Steeper genes are summed cell by cell.
STEEPEST = 2.0
#: Pooling must leave no more than this share of the cells.
LARGEST_SHARE = 0.25

#: Maps (rows, their arguments) to each term's sums, as `Blocks.sums` does.
Summing = Callable[[np.ndarray, Any], list[np.ndarray]]
#: Maps the designs of some (pseudo-)cells, and the cells whose strata they share, to each term's basis.
BasesOf = Callable[[list[np.ndarray], Any], list[np.ndarray]]


class SparseGenes:
    """Genes x cells, with the cells pooled."""

    def __init__(
        self, matrix: sparse.csr_array, pseudo: PseudoCells, sizes: Sequence[tuple[int, int]]
    ) -> None:
        self._pseudo, self._counts = pseudo, PooledCounts(matrix, pseudo)
        totals = [sum(size) for size in sizes]
        self._columns = np.hsplit(pseudo.points, np.cumsum(totals)[:-1])
        self._designs = [columns[:, : size[0]] for columns, size in zip(self._columns, sizes, strict=True)]
        self._reach = pseudo.widths / np.repeat(BOX_WIDTHS[: len(sizes)], totals)

    @classmethod
    def of(
        cls, matrix: sparse.csr_array, known: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> SparseGenes | None:
        """`known` has the cells' design and offsets in each link. None if pooling would not pay."""
        sizes = [(design.shape[1], offsets.shape[1]) for design, offsets in known]
        widths = [
            np.repeat([width / STEEPEST, width], size) for width, size in zip(BOX_WIDTHS, sizes, strict=False)
        ]
        pseudo = PseudoCells.where_smooth(
            np.hstack([part for link in known for part in link]), np.concatenate(widths)
        )
        if pseudo is None or len(pseudo.points) > LARGEST_SHARE * matrix.shape[1]:
            return None
        return cls(matrix, pseudo, sizes)

    def keeps(self, basis: np.ndarray) -> bool:
        """Whether the cells that are pooled together have the same rows of a basis."""
        found = self._pseudo.interpolate(basis[self._pseudo.members])
        return bool(np.abs(found - basis).max() <= 1e-9 * np.abs(basis).max())

    def summing(self, terms: Terms, bases_of: BasesOf, exact: Summing) -> Summing:
        bases, reach = bases_of(self._designs, self._pseudo.members), self._reach
        pooled = self._counts.summing(terms, (self._columns, None), bases)

        def sums(genes: np.ndarray, arguments: Any) -> list[np.ndarray]:
            steep = (np.abs(np.hstack(arguments[0])) * reach > 1 + 1e-9).any(1)
            totals = [np.empty((len(genes), basis.shape[1])) for basis in bases]
            for chosen, summing in ((~steep, pooled), (steep, exact)):
                if chosen.any():
                    parts = summing(genes[chosen], take_rows(arguments, chosen))
                    for total, part in zip(totals, parts, strict=True):
                        total[chosen] = part
            return totals

        return sums
