"""A factor of many levels in a predictor: a code for each cell, and each gene's effect of each level."""

from dataclasses import dataclass, replace

import numpy as np

from ..._matrix.sources import Source
from ..._numerics.linalg import eliminate

#: A factor with more levels travels as codes. With fewer, its columns cost less than a step of its own.
MAX_COLUMN_LEVELS = 8
#: The weight in the penalty that holds a reference level's effect at zero.
REFERENCE_WEIGHT = 1e5


@dataclass(frozen=True)
class Levels:
    """An effect's ridge is that of a coefficient, times its level's weight."""

    codes: np.ndarray
    weights: np.ndarray
    effects: np.ndarray  # (genes x levels)

    @classmethod
    def blank(cls, codes: np.ndarray, n_genes: int, standardised: bool) -> Levels:
        """As random effects, or with the penalty of treatment coding.

        The ridge of standardised columns would vanish for small levels, whose zero model then overfits.
        """
        sizes = np.bincount(codes)
        weights = np.r_[1.0 if standardised else REFERENCE_WEIGHT, np.ones(len(sizes) - 1)]
        return cls(codes, weights, np.zeros((n_genes, len(sizes))))

    def subset(self, cells: np.ndarray | slice, genes: np.ndarray | slice) -> Levels:
        return replace(self, codes=self.codes[cells], effects=self.effects[genes])

    def sums(self, of_cells: np.ndarray) -> np.ndarray:
        """Of a (cells x k) array, in each level."""
        sums = np.zeros((len(self.weights), of_cells.shape[1]))
        np.add.at(sums, self.codes, of_cells)
        return sums

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.weights))

    def means(self, of_cells: np.ndarray) -> np.ndarray:
        return self.sums(of_cells) / self.sizes.clip(1)[:, None]

    def centred(self, of_cells: np.ndarray) -> np.ndarray:
        """A vector or array, less its mean in each level."""
        return of_cells - self.means(of_cells.reshape(len(self.codes), -1))[self.codes].reshape(
            of_cells.shape
        )

    def best_shift(
        self,
        of_cells: np.ndarray,
        cell_ridge: np.ndarray,
        sides: list[tuple[Levels, np.ndarray]],
        ridge: float,
    ) -> np.ndarray:
        """The C of least penalty in `of_cells - C[codes]` and each side's `effects + gene_design @ C.T`."""
        system, target = self.sizes[:, None, None] * np.diag(cell_ridge), self.sums(of_cells) * cell_ridge
        for levels, gene_design in sides:
            ridges = ridge * levels.weights[:, None]
            system = system + ridges[..., None] * (gene_design.T @ gene_design)
            target -= ridges * (levels.effects.T @ gene_design)
        return eliminate(system, target).solution

    def shifted(self, of_genes: np.ndarray, of_levels: np.ndarray) -> Levels:
        return replace(self, effects=self.effects + of_genes @ of_levels.T)


class LevelEffects(Source):
    """Each entry's effect, in a matrix whose rows are genes or cells. A gene without parameters gets NaN."""

    def __init__(self, levels: Levels, by_gene: bool) -> None:
        super().__init__(
            np.ascontiguousarray(levels.effects if by_gene else levels.effects.T, np.float32), False
        )
        self._codes, self._by_gene = levels.codes, by_gene
        self.shape = (len(levels.effects), len(levels.codes))[:: 1 if by_gene else -1]

    def _read(self, rows: np.ndarray, strip: slice, shape: tuple[int, int]) -> np.ndarray:
        block = np.zeros(shape, np.float32)
        block[: len(rows), : strip.stop - strip.start] = (
            self.matrix[rows].take(self._codes[strip], axis=1)
            if self._by_gene
            else self.matrix[self._codes[rows], strip]
        )
        return block
