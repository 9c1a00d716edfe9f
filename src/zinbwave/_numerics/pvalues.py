"""Tail probabilities that do not underflow, signed scores, and adjustment for many tests."""

import numpy as np
from scipy import special

from .smoothing import lowess

N_CUTOFFS = 50
#: With no more discoveries than this, choosing a cutoff would only chase noise.
FEW_DISCOVERIES = 10


def chi2_log_sf(statistic: np.ndarray, df: float) -> np.ndarray:
    if df == 1:  # many times quicker
        return np.log(2) + special.log_ndtr(-np.sqrt(np.maximum(statistic, 0)))
    half, shape = np.maximum(statistic, 1e-300) / 2, df / 2
    leading_term = (shape - 1) * np.log(half) - half - special.gammaln(shape)
    return _log_or(special.gammaincc(shape, half), leading_term)


def f_log_sf(statistic: np.ndarray, df: np.ndarray | float, residual_df: np.ndarray) -> np.ndarray:
    """Of an F statistic. Infinite residual df are allowed, and those not above 0 give NaN."""
    a, b = np.where(residual_df > 0, np.minimum(residual_df, 1e12), np.nan) / 2, df / 2
    odds = np.maximum(statistic, 1e-300) * b / a
    log_x, log_rest = -np.log1p(odds), -np.log1p(1 / odds.clip(1e-300))
    leading_term = a * log_x + (b - 1) * log_rest - np.log(a) - special.betaln(a, b)
    return _log_or(special.betaincc(b, a, np.exp(log_rest)), leading_term)


def _log_or(probability: np.ndarray, far_tail: np.ndarray) -> np.ndarray:
    return np.where(probability < 1e-300, far_tail, np.log(probability.clip(1e-300)))


def weighed(log_p: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The log of 1 - (1 - p)^(1 / weight): p / weight where that is small, and never above 1."""
    bounded = log_p.clip(-30, -1e-12)
    return np.log(-np.expm1(np.log1p(-np.exp(bounded)) / weights)) + (log_p - bounded).clip(max=0)


def signed_z(log_p: np.ndarray, sign: np.ndarray) -> np.ndarray:
    """The normal quantile of a two-sided p-value; 0 where there is none."""
    return np.nan_to_num(-special.ndtri_exp(np.minimum(log_p, 0) - np.log(2)) * np.sign(sign)) + 0.0


def benjamini_hochberg(pvalues: np.ndarray) -> np.ndarray:
    """Missing p-values stay missing, and do not count as tests. SciPy's checks would cost a screen more than the work."""
    known = np.flatnonzero(~np.isnan(pvalues))
    falling, adjusted = known[np.argsort(-pvalues[known])], np.full(len(pvalues), np.nan)
    adjusted[falling] = np.minimum.accumulate(
        pvalues[falling] * (len(known) / np.arange(len(known), 0, -1))
    ).clip(max=1)
    return adjusted


def discovered(log_p: np.ndarray, level: float) -> np.ndarray:
    """A mask of the discoveries at an FDR. Only the p-values below it need sorting."""
    small = np.sort(log_p[log_p < np.log(level)])
    passing = small[np.exp(small) * np.count_nonzero(~np.isnan(log_p)) < level * np.arange(1, len(small) + 1)]
    return log_p <= passing[-1] if len(passing) else np.zeros(len(log_p), bool)


def filtered_adjustment(pvalues: np.ndarray, abundance: np.ndarray, level: float) -> np.ndarray:
    """Independent filtering (Bourgon et al. 2010): adjust only above a cutoff of abundance, and give NaN below.

    The cutoff is the lowest whose discoveries at `level` come within noise of the most.
    """
    if not (known := np.isfinite(abundance)).any():
        return benjamini_hochberg(pvalues)
    shares = np.linspace(0, 0.95, N_CUTOFFS)
    adjusted = [
        benjamini_hochberg(np.where(abundance >= cutoff, pvalues, np.nan))
        for cutoff in np.quantile(abundance[known], shares)
    ]
    found = (np.array(adjusted) < level).sum(1)
    if found.max() <= FEW_DISCOVERIES:
        return adjusted[0]
    smooth = np.interp(shares, *lowess(shares, found, 0.2))
    noise = np.sqrt(((found - smooth)[found > 0] ** 2).mean())
    return adjusted[(found > smooth.max() - noise).argmax()]
