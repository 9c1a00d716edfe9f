"""Passes over chunks of the caller's matrix, and the default test on every container."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from helpers import untidy
from scipy import sparse

import zinbwave as zw
from zinbwave._matrix import chunks
from zinbwave._matrix.counts import Counts
from zinbwave._runtime import scratch

NUMBERS = ["scores", "logfoldchanges", "lfc_se", "pvals", "auc", "pct_group", "mean_reference", "dispersion"]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "MEMORY_CHUNK_ENTRIES", 5000)
    monkeypatch.setattr(chunks, "LOADED_CHUNK_ENTRIES", 5000)


@pytest.fixture
def umis():
    rng = np.random.default_rng(0)
    obs = pd.DataFrame(
        {"group": np.resize(list("abc"), 1500), "batch": rng.choice(["x", "y"], 1500)}, dtype="category"
    )
    means = np.outer(rng.lognormal(0, 0.3, 1500), rng.lognormal(-1, 1, 200))
    means[obs["group"] == "a", :10] *= 3
    return ad.AnnData(sparse.csr_matrix(rng.poisson(means), dtype=np.float32), obs.rename(index=str))


def run_test(adata, **arguments):
    zw.tl.rank_genes_weighted(adata, "group", covariates="batch", **arguments)
    table = zw.get.de_table(adata).astype({"group": str, "names": str})
    return table.set_index(["group", "names"]).sort_index()[NUMBERS]


def test_views_match_dense_indexing(umis):
    dense, rng = umis.X.toarray(), np.random.default_rng(1)
    cells, genes = np.sort(rng.integers(1500, size=900)), np.flatnonzero(rng.random(200) < 0.5)
    mask, codes, vector = rng.random(len(genes)) < 0.8, rng.integers(4, size=900), rng.random(len(genes))
    view = Counts(sparse.csr_array(umis.X)).take_cells(cells).take_genes(genes).mask_genes(mask)
    expected = dense[cells][:, genes] * mask
    np.testing.assert_array_equal(view.cell_totals, expected.sum(1))
    np.testing.assert_array_equal(view.n_detected, (expected > 0).sum(0))
    np.testing.assert_allclose(view.multiply(vector), expected @ vector)
    np.testing.assert_array_equal(view.sum_by_code(codes, 4)[1], np.eye(4)[codes].T @ expected)
    np.testing.assert_array_equal(view.matrix.toarray(), expected)


@pytest.mark.parametrize("container", ["memory", "backed", "dask", "untidy dask"])
def test_the_default_test_copies_no_more_than_a_sample(umis, container, monkeypatch, tmp_path):
    expected = run_test(umis)
    if container == "backed":
        umis.write_h5ad(tmp_path / "umis.h5ad")
        umis = ad.read_h5ad(tmp_path / "umis.h5ad", backed="r")
    elif container != "memory":
        umis.X = da.from_array(umis.X.toarray(), (400, -1)).map_blocks(
            untidy if container == "untidy dask" else sparse.csr_matrix, meta=umis.X[:0, :0]
        )
    copied_rows, copy = [], Counts.matrix.func
    monkeypatch.setattr(
        Counts.matrix, "func", lambda counts: copied_rows.append(counts.n_cells) or copy(counts)
    )
    monkeypatch.setattr(scratch.ScratchArray, "__init__", None)
    pd.testing.assert_frame_equal(run_test(umis), expected, rtol=1e-4)
    assert 0 < max(copied_rows) <= 300


def test_a_cluster_needs_no_shared_directory(umis, monkeypatch, tmp_path):
    expected = run_test(umis)

    def record_worker(chunk):
        from distributed import get_worker

        (tmp_path / f"worker-{get_worker().name}").touch()
        return chunk

    umis.X = da.from_array(umis.X, (400, -1), asarray=False).map_blocks(record_worker, meta=umis.X[:0, :0])
    monkeypatch.setattr(scratch.ScratchArray, "__init__", None)
    options = {
        "threads_per_worker": 1,
        "processes": False,
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(n_workers=2, local_directory=tmp_path, **options) as cluster, Client(cluster):
        pd.testing.assert_frame_equal(run_test(umis), expected, rtol=1e-4)
    assert len(list(tmp_path.glob("worker-*"))) == 2


@pytest.mark.parametrize("reference", ["rest", "b"])
def test_results_do_not_depend_on_threads_or_batches_of_genes(umis, reference, monkeypatch):
    expected = run_test(umis, reference=reference)
    monkeypatch.setattr(zw.settings, "_n_jobs", 1)
    pd.testing.assert_frame_equal(run_test(umis, reference=reference), expected, check_exact=True)
    monkeypatch.setattr(zw.settings, "_max_memory", 10**6)
    pd.testing.assert_frame_equal(run_test(umis, reference=reference), expected, rtol=1e-4)


def test_reordering_changes_results_only_by_rounding(umis):
    expected, rng = run_test(umis), np.random.default_rng(0)
    pd.testing.assert_frame_equal(
        run_test(umis[rng.permutation(1500), rng.permutation(200)].copy()), expected, rtol=1e-4
    )
