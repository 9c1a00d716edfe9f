"""The ZINB-WaVE model: its parameters, its penalty, and the two regressions that it splits into.

For log mu and for logit pi alike, the (cells x genes) predictor is

    X beta' + gamma V' + W alpha' + offset

with known designs X (cells) and V (genes), and latent factors W that both links share. One factor of X
may be held as `Levels`, in place of its columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._matrix.blocks import Terms
from ..._matrix.counts import Counts
from .levels import Levels
from .regression import Predictor, ZinbRegression, entry_blocks

LOGIT_INTERCEPT_RIDGE = 1e-3


@dataclass(frozen=True)
class Link:
    """One predictor's terms. The first column of a design, unless it is empty, is its intercept."""

    cell_design: np.ndarray
    gene_design: np.ndarray
    beta: np.ndarray
    gamma: np.ndarray
    alpha: np.ndarray
    offset: np.ndarray  # of cells: one column, or none
    levels: Levels | None = None

    @classmethod
    def blank(
        cls,
        cell_design: np.ndarray,
        gene_design: np.ndarray,
        offset: np.ndarray,
        levels: Levels | None = None,
    ) -> Link:
        (n_cells, n_betas), (n_genes, n_gammas) = cell_design.shape, gene_design.shape
        beta, gamma = np.zeros((n_genes, n_betas)), np.zeros((n_cells, n_gammas))
        return cls(cell_design, gene_design, beta, gamma, np.zeros((n_genes, 0)), offset, levels)

    def with_effects(self, effects: np.ndarray) -> Link:
        """Of its levels, if it has any."""
        return self if self.levels is None else replace(self, levels=replace(self.levels, effects=effects))

    @property
    def has_intercept(self) -> bool:
        """Whether X has one. Factors held in an otherwise empty X come first, and are none."""
        return bool(self.cell_design.size) and not (np.abs(self.cell_design[:, 0] - 1) > 1e-6).any()

    @property
    def offset_loadings(self) -> np.ndarray:
        return np.ones((len(self.beta), self.offset.shape[1]))


class Ridges(NamedTuple):
    """The penalty's coefficients; `beta` and `gamma` hold one vector for each link."""

    beta: list[np.ndarray]
    gamma: list[np.ndarray]
    alpha: float
    factors: float
    log_theta: float  # on its deviations from their mean
    effects: float  # of levels, times their weights
    log_theta_centre: float | None = None  # in place of the mean, for genes added to a fit


@dataclass(frozen=True)
class WaveModel:
    """All parameters. `links` are those of log mu and, with zero inflation, logit pi."""

    links: tuple[Link, ...]
    factors: np.ndarray
    log_theta: np.ndarray

    @classmethod
    def blank(cls, links: Sequence[Link]) -> WaveModel:
        """What is known before a fit: designs and offsets, with no factors."""
        return cls(tuple(links), np.zeros((len(links[0].gamma), 0)), np.zeros(len(links[0].beta)))

    @property
    def n_comps(self) -> int:
        return self.factors.shape[1]

    @property
    def levels(self) -> Levels | None:
        """Those of the first link that has any. The links' codes are the same."""
        return next((link.levels for link in self.links if link.levels is not None), None)

    @property
    def fitted_cells(self) -> np.ndarray:
        """A mask. In an AnnData's order, what was not fitted has NaN."""
        return ~np.isnan(self.links[0].cell_design[:, 0])

    @property
    def fitted_genes(self) -> np.ndarray:
        return ~np.isnan(self.log_theta)

    def known_columns(self) -> np.ndarray:
        """Only a design that spans these holds all that the genes were regressed on. One column stands for the levels."""
        columns = [*(link.cell_design for link in self.links), self.factors]
        if self.levels is not None:
            columns.append(
                np.random.default_rng(0).normal(size=(len(self.levels.weights), 1))[self.levels.codes]
            )
        return np.hstack(columns)

    def with_factors(self, factors: np.ndarray) -> WaveModel:
        """With other factors, on which no gene loads yet."""
        alpha = np.zeros((len(self.log_theta), factors.shape[1]))
        return replace(self, links=tuple(replace(link, alpha=alpha) for link in self.links), factors=factors)

    def with_first_factors(self, n_comps: int) -> WaveModel:
        links = tuple(replace(link, alpha=link.alpha[:, :n_comps]) for link in self.links)
        return replace(self, links=links, factors=self.factors[:, :n_comps])

    def factors_as_covariates(self) -> WaveModel:
        """The same predictors with W in X, which holds it fixed. Alpha and beta have one ridge."""
        links = tuple(
            replace(
                link,
                cell_design=np.hstack([link.cell_design, self.factors]),
                beta=np.hstack([link.beta, link.alpha]),
            )
            for link in self.links
        )
        return replace(self, links=links).with_first_factors(0)

    def covariates_as_factors(self, n_comps: int) -> WaveModel:
        """Undo `factors_as_covariates`."""
        links = tuple(
            replace(
                link,
                cell_design=link.cell_design[:, :-n_comps],
                beta=link.beta[:, :-n_comps],
                alpha=link.beta[:, -n_comps:],
            )
            for link in self.links
        )
        return replace(self, links=links, factors=self.links[0].cell_design[:, -n_comps:])

    def subset(self, cells: np.ndarray | slice, genes: np.ndarray | slice) -> WaveModel:
        links = tuple(
            Link(
                link.cell_design[cells],
                link.gene_design[genes],
                link.beta[genes],
                link.gamma[cells],
                link.alpha[genes],
                link.offset[cells],
                None if link.levels is None else link.levels.subset(cells, genes),
            )
            for link in self.links
        )
        return WaveModel(links, self.factors[cells], self.log_theta[genes])

    def ridges(
        self, epsilon: float, shape: tuple[int, int] | None = None, zero_ridge: float = LOGIT_INTERCEPT_RIDGE
    ) -> Ridges:
        """Those of a fit to `shape` cells and genes; by default, to this model's own."""
        n_cells, n_genes = shape or (len(self.factors), len(self.log_theta))
        per_gene, per_cell = epsilon / n_genes, epsilon / n_cells
        return Ridges(
            [
                ridge_vector(link.beta.shape[1], intercept if link.has_intercept else per_gene, per_gene)
                for link, intercept in zip(self.links, (0.0, zero_ridge), strict=False)
            ],
            [
                ridge_vector(link.gamma.shape[1], intercept, per_cell)
                for link, intercept in zip(self.links, (0.0, LOGIT_INTERCEPT_RIDGE), strict=False)
            ],
            per_gene,
            per_cell,
            epsilon / max(n_genes - 1, 1),
            per_gene,
        )

    def gene_parameters(self) -> np.ndarray:
        """A row for each gene: beta and alpha of each link, then log theta."""
        parts = [part for link in self.links for part in (link.beta, link.alpha)]
        return np.hstack([*parts, self.log_theta[:, None]])

    def with_gene_parameters(self, parameters: np.ndarray) -> WaveModel:
        widths = [part.shape[1] for link in self.links for part in (link.beta, link.alpha)]
        parts = iter(np.split(parameters, np.cumsum(widths), axis=1))
        links = tuple(replace(link, beta=next(parts), alpha=next(parts)) for link in self.links)
        return replace(self, links=links, log_theta=next(parts)[:, 0])

    def effects(self) -> np.ndarray:
        """A row for each gene: the effects of levels in each link that has them."""
        parts = [link.levels.effects for link in self.links if link.levels is not None]
        return np.hstack([np.zeros((len(self.log_theta), 0)), *parts])

    def with_effects(self, effects: np.ndarray) -> WaveModel:
        sizes = [0 if link.levels is None else len(link.levels.weights) for link in self.links]
        parts = np.hsplit(effects, np.cumsum(sizes)[:-1])
        return replace(self, links=tuple(map(Link.with_effects, self.links, parts, strict=True)))

    def cell_parameters(self) -> np.ndarray:
        """A row for each cell: gamma of each link, then W."""
        return np.hstack([*(link.gamma for link in self.links), self.factors])

    def with_cell_parameters(self, parameters: np.ndarray) -> WaveModel:
        parts = iter(np.split(parameters, np.cumsum([link.gamma.shape[1] for link in self.links]), axis=1))
        links = tuple(replace(link, gamma=next(parts)) for link in self.links)
        return replace(self, links=links, factors=next(parts))

    def gene_ridge(self, ridges: Ridges) -> np.ndarray:
        return np.concatenate([np.append(beta, [ridges.alpha] * self.n_comps) for beta in ridges.beta])

    def cell_ridge(self, ridges: Ridges) -> np.ndarray:
        return np.concatenate([*ridges.gamma, [ridges.factors] * self.n_comps])

    def gene_penalty(self, ridges: Ridges) -> float:
        ridged = (self.gene_parameters()[:, :-1] ** 2 @ self.gene_ridge(ridges)).sum()
        return float(ridged / 2) + self.effect_penalty(ridges) + self.dispersion_penalty(ridges)

    def effect_penalty(self, ridges: Ridges) -> float:
        coded = [link.levels for link in self.links if link.levels is not None]
        return float(ridges.effects * sum((each.effects**2 @ each.weights).sum() for each in coded) / 2)

    def dispersion_penalty(self, ridges: Ridges) -> float:
        return float(ridges.log_theta * ((self.log_theta - self.get_log_theta_centre(ridges)) ** 2).sum() / 2)

    def get_log_theta_centre(self, ridges: Ridges) -> float:
        return self.log_theta.mean() if ridges.log_theta_centre is None else ridges.log_theta_centre

    def cell_penalty(self, ridges: Ridges) -> float:
        return float((self.cell_parameters() ** 2 @ self.cell_ridge(ridges)).sum() / 2)

    def penalty(self, ridges: Ridges) -> float:
        return self.gene_penalty(ridges) + self.cell_penalty(ridges)

    def gene_predictors(self) -> list[Predictor]:
        """The predictors as functions of `gene_parameters`."""
        predictors, start = [], 0
        for link in self.links:
            design = np.hstack([link.cell_design, self.factors])
            predictors.append(
                Predictor(
                    design,
                    start + np.arange(design.shape[1]),
                    np.hstack([link.gene_design, link.offset_loadings]),
                    np.hstack([link.gamma, link.offset]),
                    link.levels,
                )
            )
            start += design.shape[1]
        return predictors

    def cell_predictors(self) -> list[Predictor]:
        """The predictors as functions of `cell_parameters`."""
        ends = np.cumsum([link.gamma.shape[1] for link in self.links])
        return [
            Predictor(
                np.hstack([link.gene_design, link.alpha]),
                np.r_[end - link.gamma.shape[1] : end, ends[-1] : ends[-1] + self.n_comps],
                np.hstack([link.cell_design, link.offset]),
                np.hstack([link.beta, link.offset_loadings]),
                link.levels,
            )
            for link, end in zip(self.links, ends, strict=True)
        ]

    def cell_regression(self, counts: Counts, ridges: Ridges) -> ZinbRegression:
        return ZinbRegression(
            counts.by_cell, self.cell_predictors(), self.cell_ridge(ridges), column_log_theta=self.log_theta
        )

    def entries(self, counts: Counts, terms: Terms, dtype: type = np.float32) -> np.ndarray:
        """One per-entry term as a (cells x genes) array; `terms` takes what `entry_terms` does."""
        predictors, cells = self.cell_predictors(), np.arange(counts.n_cells)
        rows = [link.of_rows(cells, self.cell_parameters()) for link in predictors], None
        return entry_blocks(terms, counts.by_cell, predictors, self.log_theta, dtype=dtype).entries(
            cells, rows
        )


def ridge_vector(size: int, intercept: float, others: float) -> np.ndarray:
    return np.where(np.arange(size) == 0, intercept, others)
