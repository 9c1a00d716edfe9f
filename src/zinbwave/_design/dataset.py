"""What was read of all cells, and the experiment on some of them."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from .._de.excess_zeros import has_excess_zeros, list_largest_groups
from .._de.experiment import Experiment, StoredFit
from .._matrix.counts import Counts, summed_counts
from .._matrix.selection import Selection, check_not_empty
from .._matrix.walk import chunks
from .._models.wave.model import WaveModel
from .._models.weights import GivenWeights
from .._numerics.strata import indicators
from .cell_sums import CellSums, KeptDepths
from .columns import positive_cell_values


@dataclass(frozen=True)
class WeightsLayer:
    """The user's own weights, or zingeR's."""

    name: str
    array: Any  # (cells x genes)
    zinger_formula: str | None

    @property
    def stale(self) -> str:
        return f"These counts differ from those that `layers[{self.name!r}]` was fitted to. Refit with `zw.tl.fit_zinger`."

    def of(self, selection: Selection, cell_names: pd.Index, gene_names: pd.Index) -> GivenWeights:
        counts, any_weighed = selection.counts, False
        weights = GivenWeights(counts, self.array, selection.cells, selection.genes)
        for genes in chunks(counts.n_genes, counts.n_cells):
            values = weights.of_genes(np.r_[genes])
            if (bad := ~((values >= 0) & (values <= 1))).any():
                gene, cell = np.argwhere(bad)[0]
                raise ValueError(
                    f"Weights must lie between 0 and 1, but `layers[{self.name!r}]` has {values[gene, cell]:g} in cell "
                    f"{cell_names[selection.cells[cell]]!r}, gene {gene_names[selection.genes[genes][gene]]!r}. "
                    "If the object was concatenated, compute its weights again."
                )
            of_positive = values[counts.transposed[genes].nonzero()]
            if self.zinger_formula is not None and (of_positive < 1).any():
                raise ValueError(self.stale)
            any_weighed = any_weighed or bool(of_positive.any())
        if not any_weighed:
            raise ValueError(
                f"`layers[{self.name!r}]` gives no weight to any positive count. Entries not stored in a sparse layer weigh 0."
            )
        return weights


@dataclass(frozen=True)
class Dataset:
    """All cells and features, in the AnnData's order."""

    counts: Counts
    gene_names: pd.Index
    is_gene: np.ndarray
    fit: StoredFit | None  # for `weights="auto"`, or behind the layer
    layer: WeightsLayer | None
    size_factors: Any  # as the user gave them

    def experiment(self, obs: pd.DataFrame, cells: np.ndarray) -> tuple[Experiment, np.ndarray]:
        """Of a mask of cells and the genes with counts in them, in the AnnData's order; and those cells' indices."""
        indices = np.flatnonzero(cells)
        factors = self._read_size_factors(obs, indices)
        counts = self.counts.subset(cells)
        genes = np.flatnonzero(counts.n_detected)
        if not self.is_gene[genes].any():
            raise ValueError(f"None of the {len(indices):,} cells to test has a count in any gene.")
        experiment = Experiment(
            counts.subset(genes=counts.n_detected > 0), genes, self.is_gene[genes], factors
        )
        fit = self.fit
        if fit is not None:
            fit = StoredFit(fit.exists, partial(_read_subset, fit, indices, genes))
        if self.layer is None:
            return replace(experiment, stored_fit=fit), indices
        weights = self.layer.of(Selection(experiment.counts, indices, genes), obs.index, self.gene_names)
        return replace(experiment, weights=weights, fit=fit and fit.read()), indices

    def summed(self, obs: pd.DataFrame, cells: np.ndarray, codes: np.ndarray) -> CellSums:
        """A sum for each code of a mask of cells."""
        indices, kept = np.flatnonzero(cells), None
        if (factors := self._read_size_factors(obs, indices)) is not None:
            factors = np.bincount(codes, factors)
        totals, detected = summed_counts(self.counts, codes, indices)
        cell_codes = np.full(len(cells), -1)
        cell_codes[cells] = codes
        if self.fit is not None:
            experiment, members = self.experiment(obs, cells)[0], indicators(codes).tocsc()
            groups = list_largest_groups(
                experiment.genes_alone, np.split(members.indices, members.indptr[1:-1])
            )
            if has_excess_zeros(groups) and (
                depths := experiment.with_model_weights(True).kept_depths(codes)
            ):
                kept = KeptDepths(*depths, pd.Index(experiment.genes))
        return CellSums(obs.index, cell_codes, self.is_gene, totals.matrix, detected, factors, kept)

    def _read_size_factors(self, obs: pd.DataFrame, cells: np.ndarray) -> np.ndarray | None:
        """Of the cells at some indices. Without size factors, a cell needs counts to have a depth."""
        if not len(cells):
            raise ValueError("No cells are left to test. Are all their labels missing?")
        if self.size_factors is not None:
            return positive_cell_values(obs, self.size_factors, "size_factors", cells)
        if not (totals := self._cell_totals_in_genes)[cells].all():
            check_not_empty(obs.index, np.arange(len(totals)), totals)  # names those of every split
        return None

    @cached_property
    def _cell_totals_in_genes(self) -> np.ndarray:
        has_other_features = self.counts.n_detected[~self.is_gene].any()
        return self.counts.multiply(self.is_gene) if has_other_features else self.counts.cell_totals


def _read_subset(fit: StoredFit, cells: np.ndarray, genes: np.ndarray) -> WaveModel:
    return fit.read().subset(cells, genes)
