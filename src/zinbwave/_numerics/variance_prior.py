"""Scaled inverse chi-square priors for the genes' variances, with a trend in abundance."""

from collections.abc import Callable

import numpy as np
from scipy import optimize, special, stats

from .likelihood import trigamma
from .newton import bisect
from .pvalues import benjamini_hochberg
from .smoothing import lowess, lowess_span, natural_spline_basis

LEAST_DF, OUTLIER_FDR = 0.01, 0.3
#: Over less, the rounding error of a likelihood ratio would be significant.
LEAST_VARIANCE = 1e-6


def variance_prior(variances: np.ndarray, df: np.ndarray, covariate: np.ndarray) -> tuple[float, np.ndarray]:
    """The df and the trended scale of a scaled inverse chi-square prior (Smyth 2004), by moments of logs."""
    usable = (df > 0) & np.isfinite(variances)
    if usable.sum() < 2:
        return 0.0, np.full(len(df), variances[usable].sum() or 1.0)
    half_df, observed = df[usable] / 2, variances[usable].clip(0)
    logs = (
        np.log(observed.clip(1e-5 * (np.median(observed) or 1.0)))
        - special.digamma(half_df)
        + np.log(half_df)
    )
    n_knots = 1 + sum(len(logs) >= enough for enough in (3, 6, 30))
    knots = np.unique(np.quantile(covariate[usable], np.linspace(0, 1, n_knots)).round(12))
    basis = natural_spline_basis(knots, covariate)
    coefficients, _, rank, _ = np.linalg.lstsq(basis[usable], logs)
    trend = basis @ coefficients
    excess = ((logs - trend[usable]) ** 2).sum() / (len(logs) - rank) - trigamma(half_df).mean()
    if excess <= 1e-12:
        return np.inf, np.exp(trend) if rank > 1 else np.full(len(df), observed.mean())
    half_prior = np.exp(optimize.brentq(lambda at: trigamma(np.exp(at)) - excess, -30, 30))
    return float(2 * half_prior), np.exp(trend + special.digamma(half_prior) - np.log(half_prior))


def moderated(
    variances: np.ndarray, df: np.ndarray, prior_df: np.ndarray | float, prior: np.ndarray
) -> np.ndarray:
    """The posterior variances under `variance_prior`."""
    share = df.clip(0) / (df.clip(0) + prior_df).clip(1e-300)
    return share * variances.clip(0) + (1 - share) * prior


def robust_variance_prior(
    variances: np.ndarray, df: np.ndarray, covariate: np.ndarray, informative: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's prior df and scale, learnt from the `informative` genes, whose df may differ (Chen et al. 2025).

    Outlying variances hardly count in the fit, and the large ones get few prior df (Phipson et al. 2016).
    """
    used = informative & (df > LEAST_DF) & (variances > 0)
    if used.sum() < 3:
        return np.zeros(len(df)), np.ones(len(df))
    df = df.clip(LEAST_DF)
    own, own_df, at = variances[used].clip(1e-12 * np.median(variances[used])), df[used], covariate[used]
    prior_df, trend = _likeliest_prior(own, own_df, at, np.ones(len(own)))
    upper = special.fdtrc(own_df, prior_df, own / trend(at))
    fdr = benjamini_hochberg(2 * np.minimum(upper, 1 - upper))
    if (outlying := fdr <= OUTLIER_FDR).any():
        prior_df, trend = _likeliest_prior(own, own_df, at, np.where(outlying, fdr, 1))
    prior, each_df = trend(covariate), np.full(len(df), prior_df)
    if outlying.any():
        each_df[used] = _outliers_df(own / prior[used], own_df, upper, prior_df)
    if len(
        others := np.flatnonzero(~used)
    ):  # each is as much of an outlier as an informative gene with its tail
        order, tails = (
            np.argsort(upper),
            special.fdtrc(df[others], prior_df, variances[others] / prior[others]),
        )
        each_df[others] = np.interp(tails, upper[order], each_df[used][order])
    return each_df, prior


def _likeliest_prior(
    variances: np.ndarray, df: np.ndarray, covariate: np.ndarray, weights: np.ndarray
) -> tuple[float, Callable[[np.ndarray], np.ndarray]]:
    """The trend gives the mean log variance, and the df maximise the likelihood of the F distribution."""
    half = df / 2
    unbiased, span = np.log(variances * half) - special.digamma(half), lowess_span(len(df), 500, 0.3)
    curve = lowess(covariate, unbiased, span, (weights / trigamma(half)).clip(1e-8), rounds=0)
    relative = half * variances / np.exp(np.interp(covariate, *curve))

    def misfit(log_half_prior: float) -> float:
        shape = np.exp(log_half_prior)
        log_rate = special.digamma(shape)
        density = special.gammaln(half + shape) - special.gammaln(shape) - half * log_rate
        return float(weights @ ((half + shape) * np.log1p(relative / np.exp(log_rate)) - density))

    shape = np.exp(optimize.minimize_scalar(misfit, bounds=(0, np.log(5000)), options={"xatol": 0.01}).x)
    return float(2 * shape), lambda at: np.exp(np.interp(at, *curve) + special.digamma(shape)) / shape


def _outliers_df(ratios: np.ndarray, df: np.ndarray, upper: np.ndarray, prior_df: float) -> np.ndarray:
    """Between the prior's df and those that would make the most extreme ratio a median, by the chance of being typical."""
    typical = (upper * len(upper) / (stats.rankdata(-ratios) - 0.5)).clip(max=1)
    order = np.argsort(upper)
    typical[order] = optimize.isotonic_regression(typical[order]).x
    worst = order[:1]
    least = bisect(
        lambda at: special.fdtrc(df[worst], at, ratios[worst]) > 0.5,
        np.zeros(1),
        np.ones(1) * min(prior_df, 4),
    )
    return typical * prior_df + (1 - typical) * least
