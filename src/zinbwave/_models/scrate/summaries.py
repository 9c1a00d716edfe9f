"""Posterior means and intervals, from weighted draws of the hyperparameters."""

import numpy as np
from scipy import special

from ..._numerics.newton import bisect
from .families import Family
from .sampling import quantiles

#: The columns' names start with these.
ESTIMATES = ("rate", "dispersion", "pi", "sd")
INTERVAL = (0.025, 0.975)
RATE_UNIT = 10_000


def summarise(
    family: Family, points: np.ndarray, weights: np.ndarray, means: np.ndarray, relative_variance: np.ndarray
) -> dict[str, np.ndarray]:
    """The arguments start with axes of genes and draws; `means` are those of the strata."""
    cells, flat = family.cells, points.reshape(weights.size, -1)
    given = family.parameters(flat)
    rate = means @ cells.depth_shares * (RATE_UNIT / np.exp(cells.log_unit))
    columns = {"rate": (weights * rate).sum(1)}
    columns["rate_low"], columns["rate_high"] = _gamma_mixture_interval(rate, relative_variance, weights)

    draws = {}
    if family.dispersed:
        draws["dispersion"] = np.exp(-given.log_theta).reshape(weights.shape)
    if family.inflated:
        draws["pi"] = special.expit(given.logit_pi).reshape(weights.shape)
    for name, values in draws.items():
        columns[name] = (weights * values).sum(1)
        columns[f"{name}_low"], columns[f"{name}_high"] = np.exp(quantiles(np.log(values), weights, INTERVAL))
    for factor, sds in enumerate(family.factor_sds(flat).T):
        columns[f"sd{factor}"] = (weights * sds.reshape(weights.shape)).sum(1)
    return columns


def _gamma_mixture_interval(
    mean: np.ndarray, relative_variance: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Given the hyperparameters a rate is about gamma, and so its cube root about normal."""
    spread = np.minimum(relative_variance / 9, 0.5)
    centre, sd = np.cbrt(mean) * (1 - spread), np.cbrt(mean) * np.sqrt(spread)
    low = quantiles(centre - 4 * sd, weights, (0.001,))[0].clip(0)
    high, levels = quantiles(centre + 4 * sd, weights, (0.999,))[0].clip(0), np.array(INTERVAL)[:, None]
    return (
        bisect(
            lambda at: (weights * special.ndtr((at[..., None] - centre) / sd)).sum(-1) < levels, low, high, 11
        )
        ** 3
    )
