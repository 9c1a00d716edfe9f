"""A ZINB regression for each gene, with the cells' parameters held at those of a ZINB-WaVE fit."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..._matrix.counts import Counts
from ..._numerics.linalg import inverse_form
from ..._numerics.log_gammas import tabulated_gamma_derivatives
from ..._numerics.newton import Evaluation, Solution, Stopping, maximize
from ..._numerics.smoothing import local_average
from ..._numerics.strata import Strata, sample_evenly
from .gene_step import GeneOptions
from .levels import Levels
from .model import LOGIT_INTERCEPT_RIDGE, Link, WaveModel, ridge_vector
from .project import fit_genes
from .regression import Predictor, ZinbRegression
from .start import gene_intercepts, with_starting_genes

STOPPING = Stopping(gain=1e-3, trusted_step=0.2)
#: Keeps the coefficient of a level without counts finite, and is otherwise negligible.
MEAN_RIDGE = 1e-4
ZERO_COVARIATE_RIDGE = 1.0
#: The prior variance of a cell's intercept of logit pi.
ZERO_OFFSET_VARIANCE = 0.25
CELLS_SAMPLED = 64
TREND_SPAN = 0.3
LOG_THETA_VARIANCES = np.geomspace(0.02, 4, 30)


class ThetaPrior(NamedTuple):
    """A normal prior on each gene's log theta."""

    mean: np.ndarray
    variance: float

    @classmethod
    def pinned(cls, log_theta: np.ndarray) -> ThetaPrior:
        return cls(log_theta, 1e-7)

    def terms(self, genes: np.ndarray, log_theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The log density, less its peak, with its slope and curvature."""
        distance = log_theta - self.mean[genes]
        return -(distance**2) / (2 * self.variance), -distance / self.variance, 1 / self.variance


def with_shrunken_zero_offsets(counts: Counts, fit: WaveModel) -> WaveModel:
    """Shrink the cells' intercepts of logit pi to their mean, as far as few genes inform them.

    Where little is inflated, they are fitted to the zeros of the few on/off markers, and would
    explain those away. Where dropouts abound, they are precise and stay as they are.
    """
    if len(fit.links) == 1 or not fit.links[1].gamma.size:
        return fit
    sampled = np.zeros(counts.n_cells, bool)
    sampled[sample_evenly(fit.links[1].gamma[:, 0], CELLS_SAMPLED)] = True
    part = fit.subset(sampled, slice(None))
    regression = part.cell_regression(counts.subset(cells=sampled), fit.ridges(counts.n_genes))
    intercept = fit.links[0].gamma.shape[1]
    curvature = regression.evaluate(np.arange(sampled.sum()), part.cell_parameters()).curvature
    information = max(float(np.median(curvature[:, intercept, intercept])), 0)
    gamma = fit.links[1].gamma.copy()
    gamma[:, 0] += (gamma[:, 0].mean() - gamma[:, 0]) / (1 + information * ZERO_OFFSET_VARIANCE)
    return replace(fit, links=(fit.links[0], replace(fit.links[1], gamma=gamma)))


def _with_blocks_alone(counts: Counts, fit: WaveModel, blocks: np.ndarray | None) -> WaveModel:
    """The fit's cells, with nothing else that its genes were regressed on."""
    levels = (
        None if blocks is None else Levels.blank(Strata.of(blocks).codes, counts.n_genes, standardised=True)
    )
    intercept = np.ones((counts.n_cells, 1))
    links = tuple(
        replace(Link.blank(intercept, link.gene_design, link.offset, levels), gamma=link.gamma)
        for link in fit.links
    )
    model = replace(WaveModel.blank(links), log_theta=fit.log_theta)
    if levels is None:
        return model
    options = GeneOptions(genewise=False, centre=False)
    return fit_genes(counts, with_starting_genes(counts, model), model.ridges(counts.n_genes), options)[0]


@dataclass(frozen=True)
class GeneZinb:
    """The models' structure. A gene's parameters are those of each predictor, then log theta."""

    counts: Counts
    predictors: tuple[Predictor, ...]
    ridge: np.ndarray
    prior: ThetaPrior

    @classmethod
    def of(
        cls,
        counts: Counts,
        fit: WaveModel,
        mean_design: np.ndarray,
        covariates: np.ndarray,
        blocks: np.ndarray | None = None,
    ) -> GeneZinb:
        """The zero probability has an intercept and the covariates; the prior is wide, around the fit's theta.

        The effects of `blocks` are fitted first, and then held.
        """
        fit = _with_blocks_alone(counts, fit, blocks)
        zero_design = np.column_stack([np.ones(counts.n_cells), covariates])
        designs = [mean_design, zero_design][: len(fit.links)]
        ridges = [
            np.full(mean_design.shape[1], MEAN_RIDGE),
            ridge_vector(zero_design.shape[1], LOGIT_INTERCEPT_RIDGE, ZERO_COVARIATE_RIDGE),
        ]
        predictors = tuple(
            replace(link, design=design, index=start + np.arange(design.shape[1]))
            for link, design, start in zip(
                fit.gene_predictors(), designs, (0, mean_design.shape[1]), strict=False
            )
        )
        prior = ThetaPrior(np.full(counts.n_genes, np.clip(np.median(fit.log_theta), -3, 6)), 1.0)
        return cls(counts, predictors, np.concatenate(ridges[: len(designs)]), prior)

    def with_column(self, link: int, column: np.ndarray, ridge: float) -> GeneZinb:
        """One more coefficient in a predictor; it comes last before log theta."""
        old = self.predictors[link]
        new = replace(
            old, design=np.column_stack([old.design, column]), index=np.append(old.index, len(self.ridge))
        )
        predictors = (*self.predictors[:link], new, *self.predictors[link + 1 :])
        return replace(self, predictors=predictors, ridge=np.append(self.ridge, ridge))

    def with_offset(self, offset: np.ndarray) -> GeneZinb:
        """Add to each cell's log mu, through the intercept of the genes' design."""
        mean = self.predictors[0]
        column_offset = mean.column_offset.copy()
        column_offset[:, 0] += offset
        return replace(self, predictors=(replace(mean, column_offset=column_offset), *self.predictors[1:]))

    @property
    def log_depth(self) -> np.ndarray:
        return self.predictors[0].mean_offset()

    def start(self) -> np.ndarray:
        log_rate, logit_pi = gene_intercepts(self.counts, np.exp(self.log_depth))
        parameters = np.zeros((self.counts.n_genes, len(self.ridge) + 1))
        for link, level in zip(self.predictors, (log_rate, logit_pi), strict=False):
            parameters[:, link.index] = np.outer(
                level, np.linalg.lstsq(link.design, np.ones(len(link.design)))[0]
            )
        parameters[:, -1] = self.prior.mean
        return parameters

    @cached_property
    def regression(self) -> ZinbRegression:
        """Kept, as it holds the pooled counts of many cells."""
        return ZinbRegression(
            self.counts.by_gene,
            self.predictors,
            self.ridge,
            gammas=partial(tabulated_gamma_derivatives, self.counts.histogram),
        )

    def fit(self, genes: np.ndarray, start: np.ndarray) -> Solution:
        regression = self.regression

        def objective(rows: np.ndarray, parameters: np.ndarray) -> Evaluation:
            found = regression.evaluate(genes[rows], parameters)
            value, slope, curvature = self.prior.terms(genes[rows], parameters[:, -1])
            found.gradient[:, -1] += slope
            found.curvature[:, -1, -1] += curvature
            return found._replace(value=found.value + value)

        return maximize(objective, start, np.append(regression.scale, 1.0), STOPPING)

    def fit_all(self, start: np.ndarray) -> Solution:
        """Each core or worker takes some genes, and its own copy of the models to pool them in."""
        return self.counts.map_genes(lambda genes: replace(self).fit(genes, start[genes]), at_once=len(start))

    def with_estimated_prior(self, solution: Solution) -> GeneZinb:
        """Empirical Bayes: a trend in abundance, and the variance around it, from a fit of all genes.

        Each gene's likelihood for log theta is taken to be normal, once the present prior is divided out.
        """
        curvature, log_theta = solution.last.curvature, solution.parameters[:, -1]
        profile = curvature[:, -1, -1] - inverse_form(curvature[:, :-1, :-1], curvature[:, :-1, -1])
        information = np.maximum(profile - 1 / self.prior.variance, 0.05)
        estimate = log_theta + (log_theta - self.prior.mean) / (self.prior.variance * information)
        abundance = np.log(self.counts.gene_totals)

        precision = 1 / (1 / information + 1 / (1 + 1 / self.prior.variance))
        span = min(1.0, max(TREND_SPAN, 200 / len(abundance)))
        weighted, weight = local_average(
            abundance, np.column_stack([precision * estimate, precision]), span
        ).T
        # One gene's worth of the present prior steadies stretches that hold little information.
        steady = 1 / (span * len(abundance))
        trend = (weighted + steady * self.prior.mean) / (weight + steady)
        spread = 1 / information + LOG_THETA_VARIANCES[:, None]
        variance = LOG_THETA_VARIANCES[(np.log(spread) + (estimate - trend) ** 2 / spread).sum(1).argmin()]
        return replace(self, prior=ThetaPrior(trend.clip(-4, 8), float(variance)))
