"""Sums that follow the non-zeros, and a cluster, against the plain sums over every entry."""

import os
from functools import partial

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from scipy import sparse, special

import zinbwave as zw
from zinbwave._design import wave as wave_design
from zinbwave._matrix import walk
from zinbwave._matrix.counts import Counts
from zinbwave._models.wave import drivers, sparse_genes
from zinbwave._models.wave import regression as zinb_regression
from zinbwave._models.wave.model import Link, WaveModel
from zinbwave._numerics import pooled_counts as pooled
from zinbwave._numerics.log_gammas import gamma_derivatives
from zinbwave._runtime import threads

N_CELLS, N_GENES = 3000, 400


@pytest.fixture(scope="module")
def truth():
    """Sparse counts, and the model in two batches that they were drawn from."""
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(N_CELLS), np.arange(N_CELLS) % 2 - 0.5])
    links, predictors = [], []
    for centre, spread in ((-2.5, 2), (-1.5, 1)):
        beta, gamma = rng.normal([centre, 0], [spread, 0.15], (N_GENES, 2)), rng.normal(0, 0.5, (N_CELLS, 1))
        links.append(Link(design, np.ones((N_GENES, 1)), beta, gamma, beta[:, :0], gamma[:, :0]))
        predictors.append(design @ beta.T + gamma)
    theta = np.exp(rng.normal(1, 0.5, N_GENES))
    counts = rng.negative_binomial(theta, theta / (theta + np.exp(predictors[0])))
    counts[rng.random(counts.shape) < special.expit(predictors[1])] = 0
    model = WaveModel(tuple(links), np.zeros((N_CELLS, 0)), np.log(theta))
    return Counts(sparse.csr_array(counts.astype(np.uint16))), model


def as_many(monkeypatch):
    monkeypatch.setattr(zinb_regression, "MIN_SPARSE_CELLS", N_CELLS)
    monkeypatch.setattr(sparse_genes, "LARGEST_SHARE", 1)


def create_regression(counts, model):
    gammas = partial(gamma_derivatives, counts.histogram)
    return zinb_regression.ZinbRegression(counts.by_gene, model.gene_predictors(), np.ones(4), gammas=gammas)


def assert_close(found, expected):
    """Within 0.02 of a log-likelihood, and a hundredth of a standard error."""
    size = np.sqrt(np.abs(np.einsum("rkk->rk", expected.curvature))).clip(1)
    np.testing.assert_allclose(found.value, expected.value, atol=0.02, rtol=0)
    assert np.abs((found.gradient - expected.gradient) / size).max() < 0.01
    assert np.abs((found.curvature - expected.curvature) / size[:, None] / size[..., None]).max() < 0.01
    assert (found.value != expected.value).any()  # or the plain sums were taken twice


@pytest.mark.parametrize("kept_share", [pooled.KEPT_SHARE, 1e-4], ids=["kept", "pooled again"])
def test_genes_sums(truth, kept_share, monkeypatch):
    counts, model = truth
    genes = np.random.default_rng(0).permutation(N_GENES)[:300]
    arguments = genes, model.gene_parameters()[genes]
    expected = create_regression(counts, model).evaluate(*arguments)
    as_many(monkeypatch)
    monkeypatch.setattr(pooled, "KEPT_SHARE", kept_share * 1e10 / zw.settings.max_memory)
    regression = create_regression(counts, model)
    regression.evaluate(np.arange(50), model.gene_parameters()[:50])
    assert_close(regression.evaluate(*arguments), expected)


def _squares(tiles, of_rows, of_columns):
    return [zinb_regression.entry_terms(tiles[0], of_rows, of_columns).gradient["mu"] ** 2]


def test_steep_genes_and_unpooled_bases_get_plain_sums(truth, monkeypatch):
    counts, model = truth
    rng, genes = np.random.default_rng(0), np.arange(N_GENES)
    mean, zero = model.gene_predictors()
    mean.design[:, 1], zero.column_offset[:] = rng.normal(0, 0.3, N_CELLS), 0
    parameters = model.gene_parameters()
    parameters[:10, 1] = 5

    def sums(basis):
        regression = zinb_regression.ZinbRegression(
            counts.by_gene, [mean, zero], np.ones(4), gammas=partial(gamma_derivatives, counts.histogram)
        )
        return regression.sums(_squares, genes, parameters, [basis])[0]

    bases = zero.design + 1, rng.random((N_CELLS, 2))
    expected = [sums(basis) for basis in bases]
    as_many(monkeypatch)
    found = sums(bases[0])
    np.testing.assert_allclose(found, expected[0], rtol=1e-3)
    assert (found[:10] == expected[0][:10]).all()
    assert (found[10:] != expected[0][10:]).any()
    assert (sums(bases[1]) == expected[1]).all()


def analysed(matrix, calibrate=False, methods=("zinb",), **options):
    obs = pd.DataFrame({"group": np.arange(N_CELLS) % 2}, np.arange(N_CELLS).astype(str))
    adata, tables = ad.AnnData(matrix, obs), []
    zw.tl.fit_zinbwave(adata, n_comps=0, **options)
    for method in methods:
        zw.tl.rank_genes_weighted(adata, "group", groups=1, method=method, calibrate=calibrate)
        tables.append(zw.get.de_table(adata).set_index("names").sort_index())
    return adata.layers["zinb_weights"], pd.concat(tables)


def test_results_are_those_of_plain_sums(truth, monkeypatch):
    table = analysed(truth[0].matrix)[1]
    as_many(monkeypatch)
    found = analysed(truth[0].matrix)[1]
    assert (found["scores"] != table["scores"]).any()
    np.testing.assert_allclose(found["scores"], table["scores"], rtol=0.01, atol=0.05)
    np.testing.assert_allclose(found["n_effective"], table["n_effective"], rtol=0.02)
    np.testing.assert_allclose(found["logfoldchanges"], table["logfoldchanges"], rtol=0.01, atol=0.01)


def assert_same_results(found, expected):
    np.testing.assert_allclose(found[0], expected[0], atol=1e-4)
    np.testing.assert_allclose(
        np.log10(found[1]["pvals"]), np.log10(expected[1]["pvals"]), rtol=0.01, atol=1e-6
    )


def test_results_do_not_depend_on_the_cores(truth, monkeypatch):
    as_many(monkeypatch)
    monkeypatch.setattr(walk, "SPARSE_ENTRIES", 20_000)
    results = []
    for cores in (1, 3):
        monkeypatch.setattr(threads, "granted_cores", lambda cores=cores: cores)
        results.append(analysed(truth[0].matrix, True, ["zinb", "deseq2", "voom"]))
    assert_same_results(*results)


def test_a_fit_on_a_cluster_equals_the_fit_on_threads(truth, monkeypatch, tmp_path):
    def record_reader(chunk):
        with (tmp_path / f"reader-{os.getpid()}").open("a") as file:
            file.write("x")
        return chunk

    monkeypatch.setattr(drivers, "SAMPLE_SIZE", 700)
    monkeypatch.setattr(wave_design, "SAMPLE_SIZE", 700)
    matrix = sparse.csr_matrix(truth[0].matrix)
    expected = zw.tl.fit_zinbwave(ad.AnnData(matrix), n_comps=0, copy=True)
    lazy = da.from_array(matrix, ((1000, 0, 1300, 700), -1), asarray=False)
    adata = ad.AnnData(lazy.map_blocks(record_reader, meta=matrix[:0, :0]))
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, local_directory=tmp_path, **options) as local, Client(local):
        zw.tl.fit_zinbwave(adata, n_comps=0)
    assert np.abs(adata.layers["zinb_weights"] - expected.layers["zinb_weights"]).mean() < 1e-4
    assert not (tmp_path / f"reader-{os.getpid()}").exists()
    n_reads = sum(path.stat().st_size for path in tmp_path.glob("reader-*"))
    assert n_reads >= 3 * len(adata.uns["zinbwave"]["trace"])
