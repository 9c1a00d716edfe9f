"""Tests of designs with terms that vary within samples, against the variation between samples.

The statistic is a likelihood ratio of the cells, in which no sample outweighs the others by its number
of counts. It is divided by how much the samples' own scores vary, over what the model expects: a
cluster-robust variance, with the leverages and df of Bell and McCaffrey (2002), moderated across genes.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._matrix.walk import DENSE_ENTRIES
from ..._models.glm.blocked import BlockedGlm, unit_deviances
from ..._models.glm.dispersion import Dispersions, pooled_log_cpm
from ..._models.glm.moments import nb_moments
from ..._models.weights import Weights, weight_sums
from ..._numerics.design_matrix import Design
from ..._numerics.pvalues import f_log_sf
from ..._numerics.smoothing import lowess
from ..._numerics.strata import Strata, indicators
from ..._numerics.variance_prior import LEAST_VARIANCE, moderated, robust_variance_prior
from ..._runtime.settings import check_fits
from ..comparison import Comparison, GeneTests
from ..composition import best_detected, composition_bias
from ..experiment import Experiment

#: Typical variances between samples, of a slope per standard deviation and of a level. They set only the
#: samples' weights, on which power depends, but not validity.
SLOPE_VARIANCE, LEVEL_VARIANCE = 0.01, 0.1
#: Shared out by depth. It keeps a slope from closing in on a few counts, whose likelihood ratio would be too large.
PRIOR_COUNT = 1.0


class _Estimates(NamedTuple):
    ratio: np.ndarray  # twice the log
    variance: np.ndarray  # between the samples, over the model's
    df: np.ndarray
    sphericity: (
        np.ndarray
    )  # the share of the tested directions in which the samples vary (Greenhouse and Geisser 1959)
    change: np.ndarray
    error: np.ndarray
    converged: np.ndarray


def slope_tests(
    experiment: Experiment, comparisons: Sequence[Comparison], informative: np.ndarray, weighted: bool
) -> Iterator[GeneTests]:
    counts, log_cpm = experiment.counts, pooled_log_cpm(experiment.counts)
    dispersion = nb_moments(counts)[1]
    for comparison in (each.of_cells() for each in comparisons):
        weights = experiment.null_weights(comparison.null, comparison.covariates) if weighted else None
        model = _SlopeModel(experiment, comparison, weights, dispersion)
        if experiment.size_factors is None:
            best = model.estimates(best_detected(experiment))
            model.shift_depth(
                composition_bias(best.change, best.error * np.sqrt(best.variance.clip(1))[:, None])
            )
        found, df = model.estimates(None), comparison.df
        prior_df, prior = robust_variance_prior(found.variance, found.df, log_cpm, informative)
        variance = moderated(found.variance, found.df, prior_df, prior).clip(LEAST_VARIANCE)
        statistic = found.ratio / df / variance
        log_p = f_log_sf(statistic, df * found.sphericity, np.where(found.df > 0, found.df + prior_df, 0))
        trend = np.interp(log_cpm, *lowess(log_cpm, dispersion, 0.3, rounds=0)).clip(dispersion.min())
        yield GeneTests(
            found.change,
            found.error * np.sqrt(variance)[:, None],
            statistic,
            df,
            log_p,
            found.converged,
            Dispersions(trend, dispersion, 0.0, log_cpm),
            weight_sums(counts, weights, comparison.sides),
            counts.gene_totals,
        )


class _SlopeModel:
    """Cells of one sample with nearly the same row of the design are summed in a bin, so that cost follows the bins."""

    def __init__(
        self, experiment: Experiment, comparison: Comparison, weights: Weights | None, dispersion: np.ndarray
    ) -> None:
        self._counts, self._weights, self._dispersion, self._df = (
            experiment.counts,
            weights,
            dispersion,
            comparison.df,
        )
        full = comparison.null.join(Design(comparison.tested, comparison.design.levels))
        patterns = full.coarse_strata()
        self._bins = bins = Strata.of(np.asarray(experiment.sample_of_cells), patterns.codes)
        self._members, self._depth = (
            indicators(bins.codes),
            np.exp(experiment.log_depth(None, weights is not None)),
        )
        samples, rows = (
            np.asarray(experiment.sample_of_cells)[bins.first],
            patterns.means(full.matrix)[patterns.codes[bins.first]],
        )
        check_fits(
            4 * rows.size * rows.shape[1],
            "A design whose terms vary within samples",
            "Drop terms, or merge their levels.",
        )
        self._samples, self._tested, self._shift = (
            indicators(samples).T.tocsr(),
            rows[:, -self._df :],
            np.ones((len(rows), 1)),
        )
        designs = (
            Design(rows[:, : -self._df], comparison.null.levels[bins.first]),
            Design(rows, full.levels[bins.first]),
        )
        # Where most of the comparison lies within samples, each gets its own level.
        within, across = ([BlockedGlm(each, blocks) for each in designs] for blocks in (samples, None))
        self._between, (self._null, self._full) = LEVEL_VARIANCE, across
        if within[0].residual_df - within[1].residual_df == self._df:
            sizes = bins.sizes[:, None].astype(float)
            inside, overall = (each[1].standard_errors(sizes, self._df) for each in (within, across))
            if (inside**2 <= 2 * overall**2).all():
                self._between, (self._null, self._full) = SLOPE_VARIANCE, within

    def shift_depth(self, shared_change: np.ndarray) -> None:
        self._shift = np.exp(self._tested @ shared_change)[:, None]

    def estimates(self, genes: np.ndarray | None) -> _Estimates:
        width = max(
            len(self._bins) * (2 + self._full.matrix.shape[1]),
            0 if self._weights is None else self._counts.n_cells,
        )
        return self._counts.map_genes(self._estimates, genes, DENSE_ENTRIES // width)

    def _estimates(self, genes: np.ndarray) -> _Estimates:
        counts = (self._counts.transposed[genes] @ self._members).T.toarray("C")
        depth = self._depth if self._weights is None else self._weights.of_genes(genes) * self._depth
        depth = np.atleast_2d(depth @ self._members).T * self._shift
        counts = counts + PRIOR_COUNT * depth / depth.sum(0)
        dispersion = self._dispersion[genes] / self._bins.sizes[:, None]
        typical = depth * counts.sum(0) / depth.sum(0)
        weights = self._samples.T @ (
            1 / (1 + self._between * (self._samples @ (typical / (1 + dispersion * typical))))
        )

        null, full = (each.fit(counts, depth, dispersion, weights) for each in (self._null, self._full))
        gains = unit_deviances(counts, null.mean, dispersion) - unit_deviances(counts, full.mean, dispersion)
        errors = self._full.standard_errors(weights * full.mean / (1 + dispersion * full.mean), self._df)
        # Under the null's weights, since a side without counts would have none.
        scale = weights / (1 + dispersion * null.mean)
        spread = self._variation(scale * null.mean, scale * (counts - full.mean))
        return _Estimates(
            (weights * gains).sum(0).clip(0),
            *spread,
            full.coefficients[:, -self._df :],
            errors,
            null.converged & full.converged,
        )

    def _variation(
        self, working: np.ndarray, residuals: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The variance, df and sphericity of `_Estimates`."""
        basis = self._full.orthonormal(working)
        intercept, scores, df = 1 / np.sqrt(working.sum(0)), [], np.zeros(working.shape[1])
        for tested in basis[-self._df :]:
            expected = self._samples @ (working * tested**2)
            # What the fit takes from each sample's score, and shares with the others.
            taken = np.stack(
                [self._samples @ (working * tested * each) for each in (intercept, *basis)], axis=2
            )
            lost = np.vecdot(taken, taken)
            factor = np.divide(
                expected,
                expected - lost,
                out=np.zeros_like(lost),
                where=expected - lost > 1e-6 * expected + 1e-9,
            )
            total = (expected * (factor > 0)).sum(0).clip(1e-300)
            scores.append(self._samples @ (residuals * tested) * np.sqrt(factor / total))
            shared = np.einsum("sgj,sgk->gjk", taken * factor[..., None], taken, optimize=True)
            df += total**2 / (
                (factor**2 * expected * (expected - 2 * lost)).sum(0) + (shared**2).sum((1, 2))
            ).clip(1e-300)
        covariance = np.einsum("jsg,ksg->gjk", scores, scores)
        trace = np.einsum("gkk->g", covariance)
        sphericity = (trace**2 / (covariance**2).sum((1, 2)).clip(1e-300)).clip(1) / self._df
        return trace / self._df, df * sphericity, sphericity
