"""The negative binomial (NB) and zero-inflated NB (ZINB) log-likelihoods, with their derivatives.

An NB count y has mean mu and variance mu + mu^2 / theta. With s = mu / (mu + theta), its
log-likelihood splits into

    y log(s) + theta log(1 - s)                    per entry, in JAX
    lgamma(y + theta) - lgamma(theta) - log(y!)    per distinct positive count, in NumPy

Neither per-entry term is large where the model fits, so they keep their digits in single
precision even for counts in the millions. "Curvature" is minus the second derivative.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

MIN_WEIGHT = 1e-15
LOG_THETA_RANGE = (-10.0, 14.0)
_MAX_LOGIT = 40.0  # the square of such odds is finite in single precision


class EntryTerms(NamedTuple):
    """Per-entry derivatives in log mu, logit pi and log theta, and the entry's weight."""

    value: jax.Array
    gradient: dict[str, jax.Array]
    curvature: dict[tuple[str, str], jax.Array]
    weight: jax.Array


def _log1p_of_fraction(x: jax.Array) -> jax.Array:
    """log(1 + x) for x in [0, 1], by the series of atanh. XLA's own is general, and far slower."""
    ratio = x / (2 + x)
    last = 13 if x.dtype == jnp.float32 else 31
    series = jnp.full_like(x, 2 / last)
    for order in range(last - 2, 0, -2):
        series = series * (ratio * ratio) + 2 / order
    return ratio * series


def _logistic(logit: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A probability, its complement, and minus the log of the greater."""
    lesser_odds = jnp.exp(-jnp.abs(logit))
    greater = 1 / (1 + lesser_odds)
    lesser = lesser_odds * greater
    return (
        jnp.where(logit > 0, greater, lesser),
        jnp.where(logit > 0, lesser, greater),
        _log1p_of_fraction(lesser_odds),
    )


def nb_terms(
    total: jax.Array, weight: jax.Array | float, log_mu: jax.Array, log_theta: jax.Array
) -> EntryTerms:
    """The per-entry part for `weight` NB observations whose weighted counts add up to `total`.

    It is linear in both, which is what lets cells be pooled. The `weight` returned is the
    expected curvature in log mu: the working weight of a GLM.
    """
    share, rest, correction = _logistic(logit := log_mu - log_theta)
    size = weight * jnp.exp(log_theta)
    log_zero = -size * (jnp.maximum(logit, 0) + correction)
    score = total * rest - size * share
    curvature = (total + size) * (share * rest)
    return EntryTerms(
        log_zero + total * (jnp.minimum(logit, 0) - correction),
        {"mu": score, "theta": log_zero - score},
        {
            ("mu", "mu"): curvature,
            ("mu", "theta"): -score * share,
            ("theta", "theta"): curvature - 2 * size * share - log_zero,
        },
        size * share,
    )


def zinb_terms(
    count: jax.Array, log_mu: jax.Array, logit_pi: jax.Array | None, log_theta: jax.Array
) -> EntryTerms:
    """The per-entry part of the ZINB log-likelihood; without `logit_pi`, of the NB's.

    The `weight` returned is the posterior probability that the count came from the NB.
    """
    nb = nb_terms(count, 1.0, log_mu, log_theta)
    if logit_pi is None:
        return nb._replace(weight=jnp.ones_like(count))
    zero = count == 0
    odds, nb_zero = jnp.exp(jnp.clip(logit_pi, -_MAX_LOGIT, _MAX_LOGIT)), jnp.exp(nb.value)
    mixture = jnp.where(zero, odds + nb_zero, 1.0)
    reciprocal = 1 / (mixture * (1 + odds))
    not_pi, per_mixture = mixture * reciprocal, (1 + odds) * reciprocal
    weight, excess = jnp.where(zero, nb_zero * per_mixture, 1.0), jnp.where(zero, odds * per_mixture, 0.0)
    doubt, pi = weight * excess, odds * not_pi

    gradient = {name: weight * score for name, score in nb.gradient.items()} | {"pi": excess - pi}
    curvature = {
        (first, second): weight * value - doubt * nb.gradient[first] * nb.gradient[second]
        for (first, second), value in nb.curvature.items()
    }
    curvature["mu", "pi"] = doubt * nb.gradient["mu"]
    curvature["pi", "theta"] = doubt * nb.gradient["theta"]
    curvature["pi", "pi"] = pi * not_pi - doubt
    return EntryTerms(jnp.log(mixture * not_pi) + jnp.where(zero, 0.0, nb.value), gradient, curvature, weight)


def gamma_part(count: np.ndarray, weight: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """The part that is free of mu. A weighted count is read as the mean of `weight` counts."""
    total, size = weight * count, weight * theta
    with np.errstate(invalid="ignore"):
        value = special.gammaln(total + size) - special.gammaln(size) - special.gammaln(total + 1)
    return np.where(weight > 0, value, 0.0)


def gamma_part_derivatives(count: np.ndarray, weight: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Value, gradient and curvature in log theta of `gamma_part`, as three columns."""
    total, size = weight * count, weight * theta
    slope = size * (special.digamma(total + size) - special.digamma(size))
    bend = size**2 * (trigamma(total + size) - trigamma(size))
    return np.column_stack([gamma_part(count, weight, theta), slope, -slope - bend])


def saturated_part(count: np.ndarray, weight: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """The per-entry part at mu = count."""
    return -weight * (count * np.log1p(theta / count) + theta * np.log1p(count / theta))


def trigamma(x: np.ndarray) -> np.ndarray:
    """By recurrence and Stirling's series, since SciPy's goes through a slow zeta function."""
    inverse = 1 / (x + 6)
    square = inverse * inverse
    tail = 1 / 6 + square * (-1 / 30 + square * (1 / 42 + square * (-1 / 30 + square * 5 / 66)))
    return sum(1 / (x + k) ** 2 for k in range(6)) + inverse + square / 2 + inverse * square * tail


def linear_predictor(of_rows: jax.Array, of_columns: jax.Array) -> jax.Array:
    """`of_rows @ of_columns.T`; written out when short, so that it fuses with what follows."""
    if of_rows.shape[1] > 4:
        return of_rows @ of_columns.T
    return reduce(jnp.add, (of_rows[:, k, None] * of_columns[:, k] for k in range(of_rows.shape[1])))
