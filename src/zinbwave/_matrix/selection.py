"""Some cells and their non-empty genes, in an order that depends on their counts alone."""

from typing import Any, NamedTuple

import numpy as np

from .._runtime.arguments import listing
from .assembly import rebuilt
from .counts import Counts
from .walk import product, transposed_product


class Selection(NamedTuple):
    """Counts of some cells and their non-empty genes, with their positions in the AnnData.

    Cells and genes are ordered by their contents, so that no result, random draws and
    rounding included, depends on the order in which the user holds them.
    """

    counts: Counts
    cells: np.ndarray
    genes: np.ndarray


def check_not_empty(cell_names: Any, cells: np.ndarray, totals: np.ndarray) -> None:
    if (empty := totals == 0).any():
        raise ValueError(
            f"{empty.sum():,} cells have no counts: {listing(cell_names[cells[empty]])}. "
            "Remove them with `zw.pp.filter_cells(adata)`, with the same `layer`. If the object holds only some of the "
            "cells' genes, keep them, and pass the full totals as `size_factors`."
        )


def select(cell_names: Any, counts: Counts, cells: np.ndarray | None = None) -> Selection:
    """Keep a mask of cells, set aside the genes that are empty in them, and order both."""
    positions = np.arange(counts.n_cells) if cells is None else np.flatnonzero(cells)
    if not len(positions):
        raise ValueError("No cells are left to work on. Are all their labels missing?")
    check_not_empty(cell_names, positions, totals := counts.cell_totals[positions])
    matrix, gene_totals = counts.matrix, counts.gene_totals
    if len(positions) < counts.n_cells:
        gene_totals = transposed_product(matrix, np.ones(len(positions)), positions)
    cell_prints = product(matrix, _scrambled(gene_totals), positions, _unsigned)
    gene_prints = transposed_product(matrix, _scrambled(cell_prints), positions, _unsigned)
    cell_order = positions[np.lexsort((cell_prints, totals))]
    gene_order = np.lexsort((gene_prints, gene_totals))[np.count_nonzero(gene_totals == 0) :]
    # Transposing twice is a counting sort of each row.
    ordered = rebuilt(lambda piece: piece.T.tocsr()[gene_order].T.tocsr(), matrix, cell_order)
    return Selection(Counts(ordered), cell_order, gene_order)


def _unsigned(counts: np.ndarray) -> np.ndarray:
    """Signed counts times uint64 would be summed as floats."""
    return counts.astype(np.uint64)


def _scrambled(values: np.ndarray) -> np.ndarray:
    """A hash. Sums of these wrap around, and so are exact in any order."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
