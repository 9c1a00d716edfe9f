"""A design matrix, with what is known of its structure."""

from dataclasses import dataclass, replace

import numpy as np

from .linalg import eliminate, weighted_solution
from .strata import Strata, indicators

#: In standard deviations of a covariate.
COVARIATE_STEP = 0.125
COVARIATE_QUANTILES = 32


@dataclass(frozen=True)
class Design:
    """A (rows x coefficients) matrix, and the (rows x levels) indicators of its categorical terms.

    A gene without counts in some level has a fitted mean of zero there, which no finite
    coefficients reach. `levels` lets a model take that limit directly.

    One factor may be held as the codes `blocks`, in place of columns: each block has an intercept of its own.
    """

    matrix: np.ndarray
    levels: np.ndarray
    blocks: np.ndarray | None = None

    @classmethod
    def intercept(cls, n_rows: int) -> Design:
        return cls(np.ones((n_rows, 1)), np.zeros((n_rows, 0), bool))

    @classmethod
    def of_labels(cls, labels: np.ndarray) -> Design:
        """One mean for each label, in sorted order."""
        indicators = labels[:, None] == np.unique(labels)
        return cls(indicators.astype(np.float64), indicators)

    @classmethod
    def empty(cls, n_rows: int) -> Design:
        return cls(np.zeros((n_rows, 0)), np.zeros((n_rows, 0), bool))

    def independent(self) -> Design:
        """Without the columns that earlier ones already span, with the blocks but the first."""
        matrix = self.matrix
        if self.blocks is not None:
            blocks = self.block_strata()
            matrix = np.where(blocks.codes[:, None] > 0, self._centred(blocks), matrix)
        return replace(self, matrix=self.matrix[:, self._new_columns(matrix)])

    def reduced(self) -> tuple[Design, np.ndarray]:
        """With its blocks numbered from 0, and without the columns that they make needless; and a mask of those kept."""
        if self.blocks is None:
            return self, np.ones(self.matrix.shape[1], bool)
        kept = self._new_columns(self._centred(blocks := self.block_strata()))
        return Design(self.matrix[:, kept], self.levels, blocks.codes), kept

    @property
    def n_coefficients(self) -> int:
        """Of a reduced design, as are the next two. The blocks come last."""
        return self.matrix.shape[1] + (0 if self.blocks is None else int(self.blocks.max()) + 1)

    def predicted(self, coefficients: np.ndarray) -> np.ndarray:
        """(many x rows), from (many x coefficients)."""
        values = coefficients[:, : (size := self.matrix.shape[1])] @ self.matrix.T
        return values if self.blocks is None else values + coefficients[:, size + self.blocks]

    def vanished(self, empty: np.ndarray) -> np.ndarray:
        """(many x rows): whether a row lies in a level or block of a (many x levels and blocks) mask."""
        found = empty[:, : (size := self.levels.shape[1])].astype(np.float32) @ self.levels.T > 0
        return found if self.blocks is None else found | empty[:, size + self.blocks]

    def _centred(self, blocks: Strata) -> np.ndarray:
        return self.matrix - blocks.means(self.matrix)[blocks.codes]

    def _new_columns(self, left: np.ndarray) -> np.ndarray:
        """A mask of those that add to the earlier ones, of what blocks have left of the matrix."""
        left = left * (np.linalg.norm(left, axis=0) > 1e-7 * np.linalg.norm(self.matrix, axis=0))
        return eliminate((left.T @ left)[None], np.zeros((1, left.shape[1]))).pivots[0] > 0

    def dense(self) -> Design:
        """With columns for the blocks, beside an intercept."""
        if self.blocks is None:
            return self
        blocks = self.block_strata()
        own = Design.of_labels(blocks.first[blocks.codes])  # in the order of the rows, and not of names
        return replace(self, blocks=None).join(replace(own, matrix=own.matrix[:, 1:])).independent()

    def block_strata(self) -> Strata:
        """Without blocks, all rows form one."""
        return Strata.of(np.zeros(len(self.matrix), int) if self.blocks is None else self.blocks)

    def within(self, blocks: Strata) -> Design:
        """Centred in each block of rows, without the columns that the blocks and earlier columns span."""
        centred = self._centred(blocks)
        return Design(centred[:, self._new_columns(centred)], self.levels)

    def residuals(self, columns: np.ndarray) -> np.ndarray:
        matrix = self.matrix
        if self.blocks is not None:
            blocks = self.block_strata()
            matrix, columns = self.within(blocks).matrix, columns - blocks.means(columns)[blocks.codes]
        return columns - matrix @ np.linalg.lstsq(matrix, columns)[0]

    def fitted(self, weights: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """The weighted least-squares fit of `sums / weights`, for each row of these (many x rows) arrays."""
        if self.blocks is None:
            return weighted_solution(self.matrix, weights, sums @ self.matrix) @ self.matrix.T
        blocks = self.block_strata()
        matrix, members = self.within(blocks).matrix, indicators(blocks.codes)

        def block_means(sums: np.ndarray) -> np.ndarray:
            return (sums @ members / (weights @ members).clip(1e-300))[:, blocks.codes]

        left = np.zeros((*weights.shape, matrix.shape[1]))
        for index, column in enumerate(matrix.T):
            left[..., index] = column - block_means(weights * column)
        slopes = eliminate(left.mT @ (weights[..., None] * left), (sums[:, None] @ left)[:, 0]).solution
        return block_means(sums) + (left @ slopes[..., None])[..., 0]

    def spans(self, columns: np.ndarray) -> np.ndarray:
        """For each of some columns, whether it is a combination of the design's."""
        columns = columns.astype(np.float64)
        return (self.residuals(columns) ** 2).sum(0) <= 1e-12 * (columns**2).sum(0)

    def join(self, other: Design) -> Design:
        """At most one of the two has blocks."""
        blocks = other.blocks if self.blocks is None else self.blocks
        return Design(np.hstack([self.matrix, other.matrix]), np.hstack([self.levels, other.levels]), blocks)

    def take(self, rows: np.ndarray) -> Design:
        return Design(
            self.matrix[rows], self.levels[rows], None if self.blocks is None else self.blocks[rows]
        )

    def strata(self) -> Strata:
        """The distinct rows."""
        return Strata.of(self.matrix, *self._codes)

    def coarse_strata(self) -> Strata:
        """Levels stay apart. A covariate is cut by value, and by rank lest an outlier put the rest in one stratum."""
        ranks = np.linspace(0, 1, COVARIATE_QUANTILES, endpoint=False)
        by_rank = [np.digitize(each, np.quantile(each, ranks)) for each in self.matrix.T]
        return Strata.of(self.levels, np.rint(self.matrix / COVARIATE_STEP), *by_rank, *self._codes)

    @property
    def _codes(self) -> list[np.ndarray]:
        return [] if self.blocks is None else [self.blocks]
