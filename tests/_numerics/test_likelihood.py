"""Likelihoods and their derivatives, against SciPy and autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import zinb_logpmf, zinb_weights
from scipy import sparse, special, stats

from zinbwave._matrix.histogram import CountHistogram
from zinbwave._numerics import likelihood


@pytest.fixture(scope="module")
def entries():
    """Counts, log mu, logit pi and log theta."""
    rng = np.random.default_rng(0)
    log_mu = rng.uniform(-6, 9, 400)
    counts = rng.poisson(np.exp(log_mu + rng.normal(size=400))) * (rng.random(400) < 0.6)
    return counts.astype(float), log_mu, rng.uniform(-10, 10, 400), rng.uniform(-3, 6, 400)


def test_zinb_likelihood_and_weights(entries):
    counts, log_mu, _, log_theta = entries
    gamma = likelihood.gamma_part(counts, np.ones(400), np.exp(log_theta))
    with jax.enable_x64(True):
        zinb = jax.device_get(jax.jit(likelihood.zinb_terms)(*entries))
        nb = jax.device_get(jax.jit(likelihood.zinb_terms)(counts, log_mu, None, log_theta))
    np.testing.assert_allclose(zinb.value + gamma, zinb_logpmf(*entries), rtol=1e-8, atol=1e-9)
    np.testing.assert_allclose(zinb.weight.clip(1e-15), zinb_weights(*entries), rtol=1e-8)
    expected = stats.nbinom.logpmf(counts, np.exp(log_theta), special.expit(log_theta - log_mu))
    np.testing.assert_allclose(nb.value + gamma, expected, rtol=1e-8, atol=1e-9)


def test_zinb_derivatives_against_autodiff(entries):
    def plain(parameters, count):
        mu, pi, theta = jnp.exp(parameters[0]), jax.nn.sigmoid(parameters[1]), jnp.exp(parameters[2])
        nb = -count * jnp.log1p(theta / mu) - theta * jnp.log1p(mu / theta) + jnp.log1p(-pi)
        return jnp.where(count == 0, jnp.log(pi + jnp.exp(nb)), nb)

    names, at = ["mu", "pi", "theta"], (np.column_stack(entries[1:]), entries[0])
    with jax.enable_x64(True):
        terms = jax.device_get(jax.jit(likelihood.zinb_terms)(*entries))
        gradient, hessian = (np.asarray(jax.jit(jax.vmap(d(plain)))(*at)) for d in (jax.grad, jax.hessian))
    for index, name in enumerate(names):
        np.testing.assert_allclose(terms.gradient[name], gradient[:, index], rtol=1e-7, atol=1e-8)
    assert len(terms.curvature) == 6
    for (first, second), curvature in terms.curvature.items():
        expected = -hessian[:, names.index(first), names.index(second)]
        np.testing.assert_allclose(curvature, expected, rtol=1e-6, atol=1e-7)


def test_single_precision_holds_for_huge_counts_and_extreme_odds():
    at = np.array([[3e6, 15, -2, 1], [0, 15, -30, 3], [0, -20, 35, 14], [1, -12, 0, -10]], np.float32).T
    terms = jax.device_get(jax.jit(likelihood.zinb_terms)(*at))
    exact = at.astype(float)
    gamma = likelihood.gamma_part(exact[0], np.ones(4), np.exp(exact[3]))
    np.testing.assert_allclose(terms.value + gamma, zinb_logpmf(*exact), atol=1e-4)
    assert np.isfinite(jax.tree.leaves(terms)).all()


def test_gamma_derivatives(entries):
    counts, theta = entries[0] + 1, np.exp(entries[3])
    weights, step = np.linspace(0.1, 1, 400), 1e-4
    at, above, below = (
        likelihood.gamma_part_derivatives(counts, weights, theta * np.exp(shift))
        for shift in (0, step, -step)
    )
    slopes = (above - below) / (2 * step)
    np.testing.assert_allclose(at[:, 1], slopes[:, 0], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(at[:, 2], -slopes[:, 1], rtol=1e-5, atol=1e-5)
    x = np.geomspace(1e-6, 1e8, 100)
    np.testing.assert_allclose(likelihood.trigamma(x), special.polygamma(1, x), rtol=1e-8)


@pytest.mark.parametrize("theta", [np.full(3, 2.0), np.array([0.5, 2, 9])], ids=["common", "gene-wise"])
def test_histogram_sums_over_positive_counts(theta):
    counts, genes = np.random.default_rng(0).poisson(2, (6, 50)), np.array([4, 0, 2])
    found = CountHistogram.of(sparse.csr_array(counts)).total(likelihood.gamma_part, genes, theta)
    expected = special.gammaln(counts[genes] + theta[:, None]) - special.gammaln(theta[:, None])
    np.testing.assert_allclose(found, (expected - special.gammaln(counts[genes] + 1)).sum(1))
