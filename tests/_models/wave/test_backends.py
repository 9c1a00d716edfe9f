"""Both backends against SciPy's likelihood and each other, and what the dense one sends to its device."""

import jax
import numpy as np
import pytest
from helpers import zinb_logpmf
from scipy import sparse, special, stats

import zinbwave as zw
from zinbwave._matrix.counts import Counts
from zinbwave._models.wave import dense_backend, drivers, fit, sparse_backend
from zinbwave._models.wave.levels import Levels
from zinbwave._models.wave.model import Link, WaveModel
from zinbwave._models.wave.passes import tabulate_counts
from zinbwave._runtime import threads

N_CELLS, N_GENES = 2000, 300


def simulate_model(inflated=True, n_levels=0):
    """Sparse counts in two batches, and their model."""
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(N_CELLS), np.arange(N_CELLS) % 2 - 0.5])
    links = []
    for centre, spread, cell_spread in ((-2.5, 2, 0.5), (-1.5, 1, 2))[: 1 + inflated]:
        beta = rng.normal([centre, 0], [spread, 0.15], (N_GENES, 2))
        gamma = rng.normal(0, cell_spread, (N_CELLS, 1))
        effects = rng.normal(0, 0.2, (N_GENES, n_levels))
        levels = Levels(np.arange(N_CELLS) % n_levels, np.ones(n_levels), effects) if n_levels else None
        links.append(Link(design, np.ones((N_GENES, 1)), beta, gamma, beta[:, :0], gamma[:, :0], levels))
    model = WaveModel(tuple(links), np.zeros((N_CELLS, 0)), rng.normal(1, 0.5, N_GENES))
    log_mu, *logit_pi = compute_predictors(model)
    theta = np.exp(model.log_theta)
    counts = rng.negative_binomial(theta, theta / (theta + np.exp(log_mu)))
    if inflated:
        counts[rng.random(counts.shape) < special.expit(logit_pi[0])] = 0
    return Counts(sparse.csr_array(counts)), model


def compute_predictors(model):
    return [
        link.cell_design @ link.beta.T
        + link.gamma
        + (0 if link.levels is None else link.levels.effects.T[link.levels.codes])
        for link in model.links
    ]


def compute_gene_logliks(counts, model):
    values, predictors = counts.matrix.toarray(), compute_predictors(model)
    if len(predictors) == 2:
        return zinb_logpmf(values, *predictors, model.log_theta).sum(0)
    probability = special.expit(model.log_theta - predictors[0])
    return stats.nbinom.logpmf(values, np.exp(model.log_theta), probability).sum(0)


@pytest.mark.parametrize(("inflated", "n_levels"), [(True, 0), (False, 0), (True, 9)])
def test_backends_match_scipy_and_each_other(inflated, n_levels, monkeypatch):
    monkeypatch.setattr(sparse_backend, "MIN_GRID_CELLS", 100)
    counts, model = simulate_model(inflated, n_levels)
    backends = (
        fit.create_backend(counts, model),
        dense_backend.DenseBackend(dense_backend.DeviceCounts(counts)),
    )
    assert 0 < backends[0]._n_dense < N_GENES / 2
    points = [fit.evaluate_model(backend, model, model.ridges(1.0), 1, 0.2) for backend in backends]
    for point in points:
        np.testing.assert_allclose(point.gene_logliks, compute_gene_logliks(counts, point.model), atol=0.02)
    errors = np.abs(points[0].model.cell_parameters() - points[1].model.cell_parameters())
    assert np.quantile(errors, 0.99) < 2e-3

    actual, expected = (fit.evaluate_model(backend, model, model.ridges(1.0)).genes for backend in backends)
    for index in (1, 2):
        np.testing.assert_allclose(actual.coefficients[index], expected.coefficients[index], 1e-3, 0.01)
    for term, table in expected.level_sums.items():
        np.testing.assert_allclose(actual.level_sums[term], table, 1e-3, 0.01)


def test_gene_derivatives_match_finite_differences():
    counts, model = simulate_model()
    backend, step = fit.create_backend(counts, model), 1e-3
    direction = np.random.default_rng(1).normal(size=model.gene_parameters().shape)
    below, centre, above = (
        compute_gene_logliks(counts, model.with_gene_parameters(model.gene_parameters() + offset * direction))
        for offset in (-step, 0, step)
    )
    _, gradient, curvature = fit.evaluate_model(backend, model, model.ridges(1.0)).genes.coefficients
    np.testing.assert_allclose(np.vecdot(gradient, direction), (above - below) / (2 * step), 1e-3, 0.02)
    second = np.einsum("ri,rij,rj->r", direction, curvature, direction)
    np.testing.assert_allclose(-second, (above - 2 * centre + below) / step**2, 1e-3, 0.05)


def test_histogram_counts_small_and_large_values():
    values = np.random.default_rng(0).choice([0, 1, 15, 16, 2**31 - 1], (50, 7))
    table = tabulate_counts(Counts(sparse.csr_array(values)))
    np.testing.assert_array_equal(table.counts, [1, 15, 16, 2**31 - 1])
    np.testing.assert_array_equal(table.frequencies.toarray(), (values.T[..., None] == table.counts).sum(1))


def test_a_fit_from_a_sample_reaches_the_objective_of_a_direct_fit(monkeypatch):
    counts, model = simulate_model()
    cells = counts.cell_totals > 0
    genes = counts.gene_totals > 0
    counts, model = counts.subset(cells, genes), model.subset(cells, genes)
    blank = WaveModel.blank(
        [Link.blank(link.cell_design, link.gene_design, link.offset) for link in model.links]
    )
    arguments = counts, blank, 0, fit.FitSettings(counts.n_genes), np.random.default_rng(0)
    direct = drivers.fit_from_scratch(*arguments)
    monkeypatch.setattr(drivers, "SAMPLE_SIZE", 600)
    sampled = drivers.fit_from_scratch(*arguments)
    assert sampled.loglik == pytest.approx(compute_gene_logliks(counts, sampled.model).sum(), rel=1e-6)
    assert sampled.trace[-1] == pytest.approx(direct.trace[-1], rel=1e-4)
    assert len(sampled.trace) < len(direct.trace)


@pytest.mark.parametrize("is_resident", [True, False], ids=["resident", "streamed"])
def test_transfers_to_an_accelerator(adata, fitted, is_resident, monkeypatch):
    """The CPU stands in for one, with two blocks of cells."""
    for module in (fit, dense_backend, threads):
        monkeypatch.setattr(module, "on_accelerator", lambda: True)
    monkeypatch.setattr(dense_backend, "ACCELERATOR_BLOCK_ENTRIES", 64 * 128)
    monkeypatch.setattr(dense_backend, "device_memory", lambda: 10**9 * is_resident)
    calls = []

    def count_calls(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: calls.append(name) or function(*arguments))

    count_calls(dense_backend.DeviceCounts, "_upload_block")
    count_calls(dense_backend.DenseBackend, "run_pass")
    count_calls(jax, "device_put")
    count_calls(jax, "device_get")
    with jax.transfer_guard("disallow"):  # of implicit transfers
        zw.tl.fit_zinbwave(adata, n_comps=0, store_weights=False)
    n_passes, n_uploads = calls.count("run_pass"), calls.count("_upload_block")
    assert n_uploads == (2 if is_resident else 2 * n_passes)
    assert calls.count("device_put") == n_uploads + 3 * n_passes  # the genes' parameters, and each block's
    assert calls.count("device_get") == n_passes > 4
    assert adata.uns["zinbwave"]["objective"] == pytest.approx(fitted.uns["zinbwave"]["objective"], rel=1e-6)


def test_the_embedding_on_an_accelerator_equals_that_on_a_cpu(adata, fitted, monkeypatch):
    """The CPU stands in for one. The hidden entries travel with the counts, as negative values."""
    for module in (dense_backend, threads):
        monkeypatch.setattr(module, "on_accelerator", lambda: True)
    monkeypatch.setattr(dense_backend, "ACCELERATOR_BLOCK_ENTRIES", 64 * 128)
    monkeypatch.setattr(dense_backend, "device_memory", lambda: 10**9)
    zw.tl.fit_zinbwave(adata, n_comps=2, store_weights=False)
    np.testing.assert_allclose(adata.obsm["X_zinbwave"], fitted.obsm["X_zinbwave"], atol=1e-3)
