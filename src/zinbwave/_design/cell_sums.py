"""Sums of cells, from which the samples of many comparisons are made without reading the counts again."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .._de.experiment import Experiment, Pseudobulk
from .._matrix.counts import Counts
from .._matrix.selection import select
from .._numerics.strata import indicators


class KeptDepths(NamedTuple):
    """What the weights leave of each sum's depth."""

    kept: np.ndarray  # (sums x genes)
    whole: np.ndarray
    genes: pd.Index  # their positions in the AnnData


class CellSums(NamedTuple):
    """Arrays have a row for each sum."""

    cell_names: pd.Index
    codes: np.ndarray  # the sum of each cell, or -1
    is_gene: np.ndarray
    totals: sparse.csr_array
    detected: np.ndarray
    size_factors: np.ndarray | None
    depths: KeptDepths | None

    def experiment(
        self, cells: np.ndarray, codes: np.ndarray, blocks: np.ndarray | None
    ) -> tuple[Experiment, np.ndarray]:
        """A row for each code of a mask of cells, which must keep these sums whole.

        Also returns, in the experiment's order, a cell of each row, by its place among those.
        """
        own, cell = np.unique(self.codes[cells], return_index=True)
        merge = indicators(codes[cell]).T.tocsr().astype(np.int64)
        counts, order, genes = select(self.cell_names, Counts((merge @ self.totals[own]).sorted_indices()))
        merge, kept = merge[order], None
        factors = None if self.size_factors is None else merge @ self.size_factors[own]
        if (depths := self.depths) is not None:
            kept = (merge @ depths.kept[own]).T[depths.genes.get_indexer(genes)] / (merge @ depths.whole[own])
        first = np.unique(codes, return_index=True)[1][order]
        blocks = None if blocks is None else pd.factorize(blocks[first])[0]
        known = Pseudobulk((merge @ self.detected[own]).T[genes], np.bincount(codes)[order], blocks, kept)
        return Experiment(counts, genes, self.is_gene[genes], factors, pseudobulk=known), first
