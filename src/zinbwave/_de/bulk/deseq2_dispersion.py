"""Dispersions at their posterior mode under a log-normal prior, as in DESeq2 (Love, Huber and Anders 2014)."""

from dataclasses import replace

import numpy as np
from scipy import optimize, special

from ..._matrix.csr import with_values
from ..._matrix.walk import product
from ..._models.glm.data import Columns, GeneChunk, GlmData
from ..._models.glm.dispersion import Dispersions
from ..._models.glm.fit import glm_of
from ..._models.glm.least_squares import LeastSquares
from ..._models.glm.pool import Function
from ..._models.weights import MappedWeights
from ..._numerics.design_matrix import Design
from ..._numerics.likelihood import gamma_part, trigamma
from ..._numerics.linalg import eliminate
from ..._numerics.smoothing import interpolated_argmax, local_quadratic, spline_at
from ..._numerics.strata import indicators

MIN_DISPERSION = 1e-8
#: Estimates below this say nothing of the trend or the prior.
LEAST_INFORMATIVE = 1e-6
GRID_STEP = 0.8
#: DESeq2's ascent takes a gentler slope for the top: its last steps there gain under 1e-6.
FLAT_SLOPE = 0.01
#: The means under which dispersions are estimated come from a fit with this floor.
FIRST_FIT_MIN_MEAN, NO_FLOOR = 0.5, 1e-300
#: Lighter observations are left out of the Cox-Reid adjustment, and the others count in full.
MIN_ADJUSTED_WEIGHT = 0.01
MIN_PRIOR_VARIANCE = 0.25
OUTLIER_SDS = 2.0
LOCAL_SPAN = 0.7
POWERS: dict[int, Function] = {1: np.asarray, 2: np.square}


def mean_normalised_count(data: GlmData, power: int = 1) -> np.ndarray:
    """Of the first or second power of the weighted counts over size factors."""
    by_gene, n_cells = data.counts.transposed, data.counts.n_cells
    if data.at_positive is not None:
        by_gene = with_values(by_gene, by_gene.data * data.at_positive)
    elif (pool := data.pool) is not None:
        return data.pooled_sums(None, POWERS[power], _inverse_factors(data, pool.offset) ** power) / n_cells
    scales = _inverse_factors(data, data.offset) ** power
    return product(by_gene, scales, None, lambda values: values.astype(np.float64) ** power) / n_cells


def _inverse_factors(data: GlmData, offset: np.ndarray) -> np.ndarray:
    return np.exp(data.offset.mean() - offset)


def log_mean_rate(data: GlmData, design: Design, batch: GeneChunk) -> np.ndarray:
    """The coefficients of a design that is only groups, from their weighted means of normalised counts."""
    own = design.take(batch.cells)
    strata = own.strata()
    members = indicators(strata.codes)
    means = (
        batch.totals * _inverse_factors(data, batch.offset) @ members / (batch.weights @ members).clip(1e-300)
    )
    logs = np.log(means.clip(1e-30)) - data.offset.mean()
    return LeastSquares(own.take(strata.first)).fit(np.ones(logs.shape), logs).coefficients


def estimate_map_dispersions(data: GlmData, design: Design) -> Dispersions:
    design = design.reduced()[0]
    n_cells, n_coefficients = len(design.matrix), design.n_coefficients
    largest = max(10, n_cells)
    grid = np.log(largest) + GRID_STEP * np.arange(np.log(LEAST_INFORMATIVE / largest) // GRID_STEP, 2)
    means = mean_normalised_count(data)
    rough = _moment_estimates(data, design, means).clip(MIN_DISPERSION, largest)
    profiles = _adjusted_profiles(data, design, rough, np.exp(grid))

    def peak(values: np.ndarray) -> np.ndarray:
        return np.exp(grid[0] + GRID_STEP * interpolated_argmax(values)).clip(max=largest)

    own = np.exp(_climbed(profiles, grid, np.log(rough), np.log(peak(profiles))))
    informative = (own > LEAST_INFORMATIVE) & (means > 0)
    log_cpm = np.log2(means.clip(1e-30) * 1e6 / np.exp(data.offset.mean()))
    if not informative.any():
        poisson = np.full(len(own), LEAST_INFORMATIVE)
        return Dispersions(poisson, poisson, np.inf, log_cpm)
    trend = _trend(means[informative], own[informative], means.clip(1e-30))
    residuals = np.log(own.clip(MIN_DISPERSION) / trend)
    spread = np.median(np.abs(residuals[informative] - np.median(residuals[informative]))) / special.ndtri(
        0.75
    )
    variance = max(
        _prior_variance(residuals[informative], spread, n_cells - n_coefficients), MIN_PRIOR_VARIANCE
    )
    shrunk = peak(profiles - (grid - np.log(trend)[:, None]) ** 2 / (2 * variance))
    outlying = informative & (residuals > OUTLIER_SDS * spread)
    return Dispersions(trend.clip(max=largest), np.where(outlying, own, shrunk), 2 / variance, log_cpm)


def _climbed(profiles: np.ndarray, grid: np.ndarray, start: np.ndarray, peak: np.ndarray) -> np.ndarray:
    """The log dispersion at which a gradient ascent like DESeq2's ends, on its way from `start` to `peak`.

    Towards the Poisson limit a profile is flat, and an ascent that starts there, or is thrown there by its
    first step, stays there. On UMI counts that befalls one gene in four, and so shapes the trend.
    """

    def height_and_slope(at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        height, slope = spline_at(profiles, (at - grid[0]).clip(0) / GRID_STEP)
        return height, slope / GRID_STEP * np.exp(np.minimum(at - grid[0], 0))

    height, slope = height_and_slope(start)
    thrown = start + slope.clip(max=0)
    start = np.where(
        (height_and_slope(thrown)[0] > height) & (thrown > np.log(MIN_DISPERSION / 10)), thrown, start
    )
    return np.where(np.abs(height_and_slope(start)[1]) < FLAT_SLOPE, start, peak)


def _moment_estimates(data: GlmData, design: Design, means: np.ndarray) -> np.ndarray:
    """The lesser of two: from the residuals of a linear model, and from the overall variance."""
    n_cells, n_coefficients = len(design.matrix), design.n_coefficients
    overall = (mean_normalised_count(data, 2) - means**2) * n_cells / (n_cells - 1)
    columns = Columns(data, design)
    own, scales = design.take(columns.cells), _inverse_factors(data, columns.offset)
    readers = [columns.reader(each, weighted=False) for each in (None, *POWERS.values())]
    squares = LeastSquares(own)

    def within(genes: np.ndarray) -> np.ndarray:
        sizes, first, second = (read(genes) * scales**power for power, read in enumerate(readers))
        inverse = 1 / np.maximum(own.predicted(squares.fit(sizes, first).coefficients), 1)
        return (second * inverse**2 - 2 * first * inverse + sizes * (1 - inverse)).sum(1)

    linear = data.counts.map_genes(within, at_once=data.batch_size(design)) / (n_cells - n_coefficients)
    poisson = _inverse_factors(data, data.offset).mean() * means
    return np.minimum(linear, (overall - poisson) / (means**2).clip(1e-300))


def _is_heavy(weights: np.ndarray) -> np.ndarray:
    return 1.0 * (weights > MIN_ADJUSTED_WEIGHT)


def _adjusted_profiles(data: GlmData, design: Design, rough: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Cox-Reid adjusted log-likelihoods on the grid, at means that are fitted once."""
    read_counted = None
    if data.weights is not None:
        heavy = MappedWeights(data.counts, data.weights, _is_heavy)
        read_counted = Columns(
            GlmData(data.counts, heavy, data.offset, data.strata, data.pool), design
        ).reader()
    of_means = data.weights is None and len(design.strata()) <= design.n_coefficients

    def of_batch(batch: GeneChunk) -> np.ndarray:
        genes, profile = batch.genes, []
        coefficients = (
            log_mean_rate(data, design, batch)
            if of_means
            else glm_of(batch, design, FIRST_FIT_MIN_MEAN).fit(rough[genes]).coefficients
        )
        # With a floor, however low, levels without counts keep their weights.
        weighted = glm_of(batch, design, NO_FLOOR)
        unweighted = read_counted and glm_of(replace(batch, weights=read_counted(genes)), design, NO_FLOOR)
        for dispersion in grid:
            loglik, adjustment = weighted.evaluate(coefficients, dispersion)
            if unweighted:
                adjustment = unweighted.evaluate(coefficients, dispersion)[1]
            profile.append(loglik - adjustment / 2)
        return np.column_stack(profile)

    profiles = data.map(design, of_batch)

    def gammas(count: np.ndarray, weight: np.ndarray, _: np.ndarray) -> np.ndarray:
        return weight[:, None] * gamma_part(count[:, None], np.ones(1), 1 / grid)

    return profiles + data.histogram.total(gammas, np.arange(len(rough)), np.ones(len(rough)))


def _trend(means: np.ndarray, dispersions: np.ndarray, at: np.ndarray) -> np.ndarray:
    """a + b / mean, by gamma regression without outliers; or a local regression, if that fails."""
    basis, coefficients = np.column_stack([np.ones(len(means)), 1 / means]), np.array([0.1, 1.0])
    for _ in range(11):
        ratio = dispersions / (basis @ coefficients)
        kept, last = (ratio > 1e-4) & (ratio < 15), coefficients
        coefficients = _gamma_regression(basis[kept], dispersions[kept], last)
        if not (coefficients > 0).all():
            break
        if (np.log(coefficients / last) ** 2).sum() < 1e-6:
            return coefficients[0] + coefficients[1] / at
    return np.exp(local_quadratic(np.log(means), np.log(dispersions), means, LOCAL_SPAN, np.log(at)))


def _gamma_regression(basis: np.ndarray, values: np.ndarray, start: np.ndarray) -> np.ndarray:
    """With the identity link, by Fisher scoring. Unlike statsmodels, it halves steps to keep the fitted values positive."""
    coefficients = start
    for _ in range(50):
        scaled = basis / (fitted := basis @ coefficients)[:, None]
        step = eliminate((scaled.T @ scaled)[None], (values / fitted - 1)[None] @ scaled).solution[0]
        while (basis @ (coefficients + step) <= 0).any():
            step /= 2
        coefficients = coefficients + step
        if (np.abs(step) < 1e-5 * np.abs(coefficients)).all():
            break
    return coefficients


def _prior_variance(residuals: np.ndarray, spread: float, df: int) -> float:
    """The variance of log dispersions, less that of sampling.

    On 3 df or fewer, sampling error is far from normal, so the whole histogram is matched.
    """
    if df > 3:
        return float(spread**2 - trigamma(np.array(df / 2)))
    edges = np.arange(-10, 10.25, 0.5)
    found = np.histogram(residuals, edges)[0]
    noise = np.log(special.chdtri(df, (np.arange(500) + 0.5) / 500) / df)

    def deviance(variance: float) -> float:
        shares = np.diff(special.ndtr((edges[:, None] - noise) / np.sqrt(variance)).mean(1))
        return float(-found @ np.log(shares / shares.sum() + 1e-4))

    return float(optimize.minimize_scalar(deviance, bounds=(0.01, 8), method="bounded").x)
