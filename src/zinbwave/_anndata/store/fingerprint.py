"""What a fit notes of its counts, so that a change to them is noticed after any slicing.

A row's total holds while the other axis is whole. For objects cut on both axes, each cell and each gene
also keeps a few of its positive entries, by the position of their partner.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ..._matrix.counts import Counts, copy_chunk

ENTRIES_PER_CELL, ENTRIES_PER_GENE = 4, 32
#: The genes' entries come from so many cells.
SAMPLED_CELLS = 1024
#: An entry is `partner * SPAN + count % SPAN`, which stays exact when pandas turns it into a float.
SPAN = 2**22
_ENTRY = "entry_"


def fingerprinted(
    cells: pd.DataFrame, genes: pd.DataFrame, counts: Counts
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The frames of all cells and genes, with the notes."""
    rng = np.random.default_rng(0)
    starts = rng.random(counts.n_cells)
    gene_count = counts.n_genes
    of_cells = np.concatenate(
        list(
            counts.map_chunks(
                lambda chunk: _entries(copy_chunk(gene_count, chunk), ENTRIES_PER_CELL, starts[chunk.cells])
            )
        )
    )
    sampled = np.sort(rng.permutation(counts.n_cells)[:SAMPLED_CELLS])
    by_gene = counts.take_cells(sampled).matrix.T.tocsr()
    by_gene = sparse.csr_array(
        (by_gene.data, sampled[by_gene.indices], by_gene.indptr), (gene_count, counts.n_cells)
    )

    def noted(frame: pd.DataFrame, totals: np.ndarray, entries: np.ndarray) -> pd.DataFrame:
        columns = {f"{_ENTRY}{index}": values for index, values in enumerate(entries.T)}
        return frame.assign(total=totals, position=np.arange(len(frame)), **columns)

    return (
        noted(cells, counts.cell_totals, of_cells),
        noted(genes, counts.gene_totals, _entries(by_gene, ENTRIES_PER_GENE, rng.random(counts.n_genes))),
    )


def _entries(matrix: sparse.csr_array, number: int, starts: np.ndarray) -> np.ndarray:
    """Spread along each row; -1 in an empty one."""
    sizes, entries = np.diff(matrix.indptr), np.full((matrix.shape[0], number), -1)
    shares = (starts[sizes > 0, None] + np.arange(number)) / number
    places = matrix.indptr[:-1][sizes > 0, None] + (shares * sizes[sizes > 0, None]).astype(np.int64)
    entries[sizes > 0] = (
        matrix.indices[places].astype(np.int64) * SPAN + matrix.data[places].astype(np.int64) % SPAN
    )
    return entries


def has_changed(cells: pd.DataFrame, genes: pd.DataFrame, shape: np.ndarray, counts: Counts) -> bool:
    """Whether the counts are not those that were noted, in an object of `shape`."""
    if cells["total"].hasnans or genes["total"].hasnans:
        return True
    kept = [
        frame["position"].to_numpy(np.int64) if "position" in frame else None  # version 1 has totals alone
        for frame in (cells, genes)
    ]
    repeated = [
        not pd.Index(frame.index if own is None else own).is_unique
        for frame, own in zip((cells, genes), kept, strict=True)
    ]
    whole = [
        len(frame) == size and not again
        for frame, size, again in zip((cells, genes), shape, repeated, strict=True)
    ]
    for now, then, other in (
        (counts.cell_totals, cells["total"], 1),
        (counts.gene_totals, genes["total"], 0),
    ):
        # Dropping genes can only lower a cell's total, and dropping cells a gene's.
        differs = now != then if whole[other] else now > then
        if (differs & ((then == 0) | (not repeated[other]))).any():
            return True
    if all(whole) or kept[0] is None or kept[1] is None:
        return False
    own_cells, their_genes, of_cells = _surviving(cells, kept[1], shape[1])
    own_genes, their_cells, of_genes = _surviving(genes, kept[0], shape[0])
    places = np.append(own_cells, their_cells), np.append(their_genes, own_genes)
    return _any_differs(counts, *places, np.append(of_cells, of_genes))


def _surviving(frame: pd.DataFrame, partners: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """The present positions of the entries that are left, and their counts."""
    present = np.full(size + 1, -1)  # the last serves empty rows
    present[partners] = np.arange(len(partners))
    then, values = np.divmod(frame.filter(like=_ENTRY).to_numpy(np.int64), SPAN)
    left = (now := present[then]) >= 0
    return left.nonzero()[0], now[left], values[left]


def _any_differs(counts: Counts, cells: np.ndarray, genes: np.ndarray, values: np.ndarray) -> bool:
    order = np.argsort(cells, kind="stable")
    ordered, gene_count = cells[order], counts.n_genes

    def has_difference(chunk: Any) -> bool:
        start, stop = chunk.cells.start, chunk.cells.stop
        if not len(entries := order[slice(*np.searchsorted(ordered, [start, stop]))]):
            return False
        current = copy_chunk(gene_count, chunk)[cells[entries] - start, genes[entries]]
        return bool((current.astype(np.int64) % SPAN != values[entries]).any())

    return any(counts.map_chunks(has_difference))
