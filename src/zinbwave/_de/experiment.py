"""What was measured, apart from what is asked of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._matrix.counts import Counts
from .._models.size_factors import SIZE_FACTORS
from .._models.wave.drivers import fit_from_scratch
from .._models.wave.fit import FitSettings
from .._models.wave.gene_zinb import GeneZinb, ThetaPrior, with_shrunken_zero_offsets
from .._models.wave.levels import MAX_COLUMN_LEVELS
from .._models.wave.model import Link, WaveModel
from .._models.weights import ModelWeights, SomeWeights, Weights
from .._numerics.design_matrix import Design
from .._numerics.strata import Strata, indicators
from .comparison import Comparison, Sides

#: A test's own weights need not have converged: they affect its power, and not its validity.
QUICK_FIT_SWEEPS = 12


class StoredFit(NamedTuple):
    """The fit behind `weights="auto"`. It is read, and checked against the counts, only if weights are needed."""

    exists: bool
    read: Callable[[], WaveModel]  # raises if there is none


class Pseudobulk(NamedTuple):
    """What is known of the cells behind some sums."""

    detected: np.ndarray  # (genes x sums) cells with a count
    n_cells: np.ndarray
    blocks: np.ndarray | None  # sums that share an intercept, such as those of one donor
    kept_share: np.ndarray | None  # (genes x sums): the share of depth that is left by the weights


@dataclass(frozen=True)
class Experiment:
    """Counts with their weights, and the fit that gave these if one did."""

    counts: Counts
    genes: np.ndarray  # their positions in the AnnData
    is_gene: np.ndarray  # antibodies and guides say nothing of depth
    size_factors: np.ndarray | None = None
    weights: Weights | None = None
    fit: WaveModel | None = None
    adaptive_weights: bool = False  # whether the weights count only as far as the data bear them out
    pseudobulk: Pseudobulk | None = None  # if the rows are sums of cells
    sample_of_cells: np.ndarray | None = None  # if they are cells, but the samples are the replicates
    stored_fit: StoredFit | None = None  # until `with_model_weights` has resolved it
    _normalized: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def unit(self) -> str:
        return "cell" if self.pseudobulk is None else "sample"

    @property
    def has_samples(self) -> bool:
        return self.pseudobulk is not None or self.sample_of_cells is not None

    @property
    def has_weights(self) -> bool:
        return self.weights is not None or (
            self.pseudobulk is not None and self.pseudobulk.kept_share is not None
        )

    def with_model_weights(self, may_fit: bool) -> Experiment:
        """With the weights of the stored fit; or, if there is none and `may_fit`, of a quick fit."""
        if self.stored_fit is None:
            return self
        fit = self._fit_quickly() if may_fit and not self.stored_fit.exists else self.stored_fit.read()
        weights = ModelWeights.of(self.counts, fit)
        return replace(self, fit=fit, weights=weights, adaptive_weights=True, stored_fit=None)

    def _fit_quickly(self) -> WaveModel:
        """ZINB-WaVE with intercepts alone. Empty cells get the shallowest cell's parameters, and other features none."""
        has_counts = (totals := self.genes_alone.cell_totals) > 0
        counts = self.genes_alone.subset(has_counts)
        link = Link.blank(
            np.ones((counts.n_cells, 1)), np.ones((counts.n_genes, 1)), np.zeros((counts.n_cells, 0))
        )
        settings = FitSettings(counts.n_genes, max_sweeps=QUICK_FIT_SWEEPS)
        model = fit_from_scratch(
            counts, WaveModel.blank([link, link]), 0, settings, np.random.default_rng(0)
        ).model
        cells = np.where(has_counts, np.cumsum(has_counts) - 1, totals[has_counts].argmin())
        model = model.subset(cells, np.cumsum(self.is_gene) - 1)
        parameters = model.gene_parameters()
        parameters[~self.is_gene, :-1] = np.nan
        return model.with_gene_parameters(parameters)

    @cached_property
    def genes_alone(self) -> Counts:
        return self.counts.subset(genes=self.is_gene)

    def log_depth(self, normalization: str | None, weighted: bool) -> np.ndarray:
        """The user's; else by one of `SIZE_FACTORS`; else the fit's, which allows for excess zeros.

        Failing all, a total that no few genes can carry.
        """
        if self.size_factors is not None:
            return self.on_scale_of_totals(np.log(self.size_factors))
        if normalization is not None:
            if normalization not in self._normalized:
                self._normalized[normalization] = SIZE_FACTORS[normalization](self.genes_alone)
            return self.on_scale_of_totals(np.log(self._normalized[normalization]))
        if weighted and self.fit is not None:
            return self.on_scale_of_totals(self.fit.gene_predictors()[0].mean_offset())
        return self._damped_depth

    @cached_property
    def _damped_depth(self) -> np.ndarray:
        damping = self.is_gene / (1 + self.counts.gene_totals / self.counts.n_cells)
        return self.on_scale_of_totals(np.log(self.counts.multiply(damping)))

    def on_scale_of_totals(self, log_depth: np.ndarray) -> np.ndarray:
        """So that prior counts and counts per million keep their meaning."""
        totals = self.genes_alone.cell_totals
        return log_depth - log_depth.mean() + np.log(totals[totals > 0]).mean()

    def gene_models(self, mean_design: Design, covariates: Design) -> GeneZinb:
        if self.fit is None:
            raise ValueError("The genes' ZINB models need a ZINB-WaVE fit.")
        fit = with_shrunken_zero_offsets(self.counts, self.fit)
        if len(mean_design.block_strata()) <= MAX_COLUMN_LEVELS:
            mean_design, covariates = mean_design.dense(), covariates.dense()
        models = GeneZinb.of(self.counts, fit, mean_design.matrix, covariates.matrix, mean_design.blocks)
        if self.size_factors is None:
            return models
        log_factors = np.log(self.size_factors)
        return models.with_offset(log_factors - log_factors.mean() - models.log_depth)

    def null_weights(self, null: Design, covariates: Design) -> Weights | None:
        """The weights, refitted under the null design if their fit saw anything beyond it."""
        if self.fit is None:
            return self.weights
        if null.spans(self.fit.known_columns()).all():
            return self.weights
        models = self.gene_models(null, covariates)
        models = replace(models, prior=ThetaPrior.pinned(self.fit.log_theta))
        return ModelWeights(self.counts, models.predictors, models.fit_all(models.start()).parameters)

    def of_cells(self, cells: np.ndarray) -> Experiment:
        """Of a mask of cells, and the genes that have counts in them."""
        counts = self.counts.subset(cells)
        counts = counts.subset(genes=(genes := counts.gene_totals > 0))
        fit, weights = None if self.fit is None else self.fit.subset(cells, genes), self.weights
        if fit is not None and isinstance(weights, ModelWeights):
            weights = ModelWeights.of(counts, fit)
        elif weights is not None:
            weights = SomeWeights(counts, weights, cells, np.flatnonzero(genes))
        factors = None if self.size_factors is None else self.size_factors[cells]
        return Experiment(
            counts, self.genes[genes], self.is_gene[genes], factors, weights, fit, self.adaptive_weights
        )

    def of_genes(self, genes: np.ndarray) -> Experiment:
        """Of a mask of genes, without weights."""
        return Experiment(
            self.counts.subset(genes=genes), self.genes[genes], self.is_gene[genes], self.size_factors
        )

    def kept_depths(self, sum_of_cells: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """What weights that have seen no labels leave of each sum's depth, as (sums x genes); and all of it."""
        n_cells = self.counts.n_cells
        if not (weights := self.null_weights(Design.intercept(n_cells), Design.empty(n_cells))):
            return None
        depths = indicators(sum_of_cells).multiply(np.exp(self.log_depth(None, True))[:, None]).tocsr()
        return self.counts.map_genes(lambda genes: weights.of_genes(genes) @ depths).T, depths.sum(0)

    def sides(self, comparisons: Sequence[Comparison]) -> Iterator[Sides]:
        """Of each comparison."""
        sides = [each.sides[:, :2] for each in comparisons]
        of_rows = Strata.of(*sides)
        codes = of_rows.codes[comparisons[0].rows]
        detected, totals = (sums.T for sums in self.counts.sum_by_code(codes, len(of_rows)))
        if self.pseudobulk is not None:
            detected = self.pseudobulk.detected @ indicators(codes)
        return (Sides(detected @ masks[of_rows.first], totals @ masks[of_rows.first]) for masks in sides)
