"""Some genes' counts, with like cells merged into a few weighted *rows*.

Cells of one stratum with the same count differ only in depth, and all that is summed over cells
is smooth in log depth. So those in a narrow box of depths are replaced by the two rows of their
Gaussian quadrature rule: leaving a cell out needs positive weights, which interpolation does not give.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from ..._numerics.pseudo_cells import boxes
from .cells import Cells

#: In log depth. The relative error of a sum of means is about its fourth power over 4,000.
BAND_WIDTH = 0.7
TILE_ROWS = 4
_TIED_VARIANCE = 1e-9


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The concatenation of `arange(start, start + size)`."""
    return np.arange(sizes.sum()) + np.repeat(starts - first_of(sizes), sizes)


def first_of(sizes: np.ndarray) -> np.ndarray:
    """Where each of some consecutive runs starts."""
    return np.cumsum(sizes) - sizes


def largest(scores: np.ndarray, n_tiles: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gene, tile and row of each gene's `most` highest (tiles x rows) scores, -inf aside."""
    tile, row = np.nonzero(scores > -np.inf)
    gene = np.repeat(np.arange(len(n_tiles)), n_tiles)[tile]
    order = np.lexsort((-scores[tile, row], gene))
    kept = order[np.arange(len(gene)) - np.searchsorted(gene, gene) < most]
    return gene[kept], tile[kept], row[kept]


@dataclass(frozen=True)
class Table:
    """Rows in *tiles* of one gene and stratum each, in the order of the genes. Padding weighs 0."""

    cells: Cells
    rows: np.ndarray  # (tiles x 3 x rows): the count, the number of cells it stands for, the offset
    stratum: np.ndarray  # of each tile
    n_tiles: np.ndarray  # of each gene
    code: np.ndarray  # (tiles x rows): the position of each count among its gene's distinct ones
    distinct: np.ndarray  # each gene's distinct counts, one gene after another
    frequency: np.ndarray
    n_distinct: np.ndarray

    @property
    def n_genes(self) -> int:
        return len(self.n_tiles)

    @cached_property
    def first_tile(self) -> np.ndarray:
        return first_of(self.n_tiles)

    @cached_property
    def first_distinct(self) -> np.ndarray:
        return first_of(self.n_distinct)

    def tiles_of(self, genes: np.ndarray) -> np.ndarray:
        return ranges(self.first_tile[genes], self.n_tiles[genes])

    def distinct_of(self, genes: np.ndarray) -> np.ndarray:
        return ranges(self.first_distinct[genes], self.n_distinct[genes])

    def without(self, genes: np.ndarray, tile: np.ndarray, row: np.ndarray) -> Table:
        """A copy of each of some genes, less one cell of the given row of the given tile."""
        tiles, distinct = self.tiles_of(genes), self.distinct_of(genes)
        less = Table(
            self.cells,
            self.rows[tiles],
            self.stratum[tiles],
            self.n_tiles[genes],
            self.code[tiles],
            self.distinct[distinct],
            self.frequency[distinct],
            self.n_distinct[genes],
        )
        less.rows[less.first_tile + tile - self.first_tile[genes], 1, row] -= 1
        less.frequency[less.first_distinct + self.code[tile, row]] -= 1
        return less

    def total(self, of_rows: np.ndarray) -> np.ndarray:
        """Each gene's sum over its cells of a (tiles x rows) array."""
        return np.add.reduceat((of_rows * self.rows[:, 1]).sum(1), self.first_tile)

    def standard_error(self, of_rows: np.ndarray) -> np.ndarray:
        """Of `total`, were the cells drawn again."""
        n_cells = len(self.cells.depth)
        centred = of_rows - np.repeat(self.total(of_rows) / n_cells, self.n_tiles)[:, None]
        return np.sqrt(self.total(centred**2) * n_cells / (n_cells - 1))


def tabulate(by_gene: sparse.csr_array, cells: Cells) -> Table:
    """`by_gene` is (genes x cells), without stored zeros."""
    n_genes = by_gene.shape[0]
    gene, stratum, count, weight, offset = _rows(by_gene, cells)
    span = int(count.max()) + 1
    distinct, position = np.unique(gene * span + count, return_inverse=True)
    n_distinct = np.bincount(distinct // span, minlength=n_genes)

    # With a continuous covariate, most strata are a single cell.
    width = TILE_ROWS if len(cells.depth) >= 2 * cells.n_strata else 1
    slot = gene * cells.n_strata + stratum
    order, sizes = np.argsort(slot, kind="stable"), np.bincount(slot)
    n_tiles = -(-sizes // width)
    # Padding repeats a real row, so that its terms are as tame as theirs.
    source = np.repeat(order[first_of(sizes)], n_tiles * width)
    real = ranges(first_of(n_tiles) * width, sizes)
    source[real] = order
    weights = np.zeros(len(source))
    weights[real] = weight[order]
    tiled = source.reshape(-1, width)
    return Table(
        cells,
        np.stack([count[tiled], weights.reshape(-1, width), offset[tiled]], axis=1),
        stratum[tiled[:, 0]],
        n_tiles.reshape(n_genes, -1).sum(1),
        (position - first_of(n_distinct)[gene])[tiled],
        (distinct % span).astype(np.float64),
        np.bincount(position, weight),
        n_distinct,
    )


def _rows(by_gene: sparse.csr_array, cells: Cells) -> tuple[np.ndarray, ...]:
    """The gene, stratum, count, weight and offset of each row."""
    bands = boxes(np.column_stack([cells.stratum, cells.offset]), [0, BAND_WIDTH])
    band, first = bands.codes, bands.first
    n_genes, n_bands = by_gene.shape[0], len(first)
    powers = (cells.offset - cells.offset[first][band]) ** np.arange(4)[:, None]

    span = int(by_gene.data.max()) + 1
    place = np.repeat(np.arange(n_genes) * n_bands, np.diff(by_gene.indptr)) + band[by_gene.indices]
    keys, group = np.unique(place * span + by_gene.data, return_inverse=True)
    positive = np.array([np.bincount(group, power[by_gene.indices]) for power in powers])
    zero = np.array(
        [
            np.tile(np.bincount(band, power), n_genes) - np.bincount(keys // span, sums, n_genes * n_bands)
            for power, sums in zip(powers, positive, strict=True)
        ]
    )
    with_zeros = np.flatnonzero(zero[0])
    weight, shift = _two_point_rule(np.hstack([zero[:, with_zeros], positive]))
    kept = np.nonzero(weight)
    place, count = np.divmod(np.concatenate([with_zeros * span, keys])[kept[0]], span)
    gene, cell = place // n_bands, first[place % n_bands]
    return gene, cells.stratum[cell], count, weight[kept], cells.offset[cell] + shift[kept]


def _two_point_rule(power_sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(groups x 2) weights and nodes with the given sums of powers 0 to 3."""
    size = power_sums[0]
    mean, second, third = power_sums[1:] / size
    variance = second - mean**2
    spread = variance > _TIED_VARIANCE
    variance = np.where(spread, variance, 1.0)
    lean = (third - 3 * mean * second + 2 * mean**3) / (2 * variance)
    half_gap = np.sqrt(variance + lean**2)
    lower_share = np.where(spread, (1 + lean / half_gap) / 2, 1.0)
    nodes = mean + spread * np.array([lean - half_gap, lean + half_gap])
    return (size * np.array([lower_share, 1 - lower_share])).T, nodes.T
