"""The memory budget: counts on disk, lazy input, lazy weights and refusals, all on small data."""

import gc
import pickle
import shutil
from functools import partial

import anndata as ad
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from anndata.experimental import read_elem_lazy
from helpers import assert_same, edger, simulate
from scipy import sparse

import zinbwave as zw
from zinbwave._anndata.read.counts import read_counts
from zinbwave._matrix import assembly, chunks, walk
from zinbwave._matrix import containers as stored
from zinbwave._matrix.csr import on_disk
from zinbwave._matrix.histogram import CountHistogram
from zinbwave._models.size_factors import SIZE_FACTORS, most_variable
from zinbwave._models.wave import weights as weights_layer
from zinbwave._runtime import scratch, threads
from zinbwave._runtime.machine import granted_memory


@pytest.fixture(autouse=True)
def _default_settings():
    yield
    zw.settings.max_memory = zw.settings.scratch_dir = None


@pytest.fixture
def _in_pieces_on_disk(monkeypatch):
    monkeypatch.setattr(threads, "granted_cores", lambda: 2)
    monkeypatch.setattr(walk, "SPARSE_ENTRIES", 1000)
    monkeypatch.setattr(chunks, "MEMORY_CHUNK_ENTRIES", 1000)
    monkeypatch.setattr(chunks, "LOADED_CHUNK_ENTRIES", 1000)
    monkeypatch.setattr(assembly, "BUDGET_PER_TRANSPOSED_ENTRY", 2**60)
    monkeypatch.setattr(walk, "DENSE_ENTRIES", 1000)
    monkeypatch.setattr(scratch, "MATRIX_SHARE", 10_000 / zw.settings.max_memory)


@pytest.fixture
def lazy(adata, monkeypatch):
    """Fitted, with weights in ragged chunks."""
    monkeypatch.setattr(weights_layer, "MAX_DENSE_BYTES", 0)
    monkeypatch.setattr(weights_layer, "CHUNK_CELLS", 40)
    zw.tl.fit_zinbwave(adata, n_comps=0)
    return adata


def from_file(adata, how, folder):
    if how == "zarr":
        adata.write_zarr(folder / "data.zarr")
        element = zarr.open(folder / "data.zarr")["X"]
    else:
        adata.write_h5ad(folder / "data.h5ad")
        if how == "backed":
            return ad.read_h5ad(folder / "data.h5ad", backed="r")
        element = h5py.File(folder / "data.h5ad")["X"]
    chunks = {"csr": (25, -1), "csc": (-1, 25), None: (25, 50)}[getattr(adata.X, "format", None)]
    return ad.AnnData(read_elem_lazy(element, chunks=chunks), obs=adata.obs, var=adata.var)


@pytest.mark.usefixtures("_in_pieces_on_disk")
@pytest.mark.parametrize("how", ["backed", "h5ad", "zarr"])
@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_files_are_read_in_pieces(adata, hold, how, tmp_path):
    expected = adata.X.copy()
    expected[-1, -1] = 70_000  # too large for the dtype of the pieces that are on disk by then
    adata.X = hold(expected)
    counts = read_counts(from_file(adata, how, tmp_path), None)
    assert on_disk(counts.matrix)
    assert_same(counts.matrix[:].toarray(), expected)
    assert_same(counts.transposed[[7, 3, 3, -1]].toarray(), expected.T[[7, 3, 3, -1]])
    assert_same(counts.matrix[:, 5:9].toarray(), expected[:, 5:9])
    assert_same(pickle.loads(pickle.dumps(counts.matrix)).toarray(), expected)


@pytest.mark.usefixtures("_in_pieces_on_disk")
def test_results_from_disk_are_those_from_memory(adata, fitted, table, tmp_path):
    adata.X = sparse.csr_matrix(adata.X)
    adata = from_file(adata, "h5ad", tmp_path)
    zw.tl.fit_zinbwave(adata, n_comps=2)
    assert isinstance(adata.X, da.Array)
    np.testing.assert_allclose(adata.layers["zinb_weights"], fitted.layers["zinb_weights"], atol=1e-6)
    np.testing.assert_allclose(adata.obsm["X_zinbwave"], fitted.obsm["X_zinbwave"], atol=1e-4)
    pd.testing.assert_frame_equal(edger(adata), table, rtol=1e-6)


@pytest.mark.usefixtures("_in_pieces_on_disk")
@pytest.mark.parametrize("hold", [sparse.csr_matrix, sparse.csc_matrix])
def test_bad_values_are_counted_over_all_pieces(adata, hold):
    values = adata.X.astype(float)
    values[[80, 40, 60], [2, 110, 50]] = -1, np.nan, np.inf
    adata.X = hold(values)
    with pytest.raises(ValueError, match=r"has 3 .* first \(nan\) in cell 'cell40', gene 'gene110'"):
        zw.tl.fit_zinbwave(adata)


@pytest.mark.usefixtures("_in_pieces_on_disk")
@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_the_histogram_adds_up_over_pieces(adata, dtype):
    table = CountHistogram.of(sparse.csr_array(adata.X.T.astype(dtype)))
    assert_same(table.frequencies.toarray(), (adata.X.T[:, :, None] == table.counts).sum(1))
    assert table.frequencies.sum() == np.count_nonzero(adata.X)


@pytest.mark.parametrize("summary", [*SIZE_FACTORS.values(), partial(most_variable, n_genes=30)])
def test_normalisation_in_pieces(adata, summary, request):
    adata.X[:, 25:] *= np.random.default_rng(0).random((adata.n_obs, adata.n_vars - 25)) < 0.05  # as UMIs
    expected = summary(read_counts(adata, None))
    request.getfixturevalue("_in_pieces_on_disk")
    np.testing.assert_allclose(summary(read_counts(adata, None)), expected, rtol=1e-12)


def test_samples_are_summed_in_pieces(adata, request):
    adata.obs["donor"] = np.arange(adata.n_obs) // 10
    expected = edger(adata, sample_key="donor")
    request.getfixturevalue("_in_pieces_on_disk")
    pd.testing.assert_frame_equal(edger(adata, sample_key="donor"), expected)


def test_lazy_weights_are_the_dense_ones(lazy, fitted):
    lazy.X[:] = 1  # the layer must not follow
    layer, expected = lazy.layers["zinb_weights"], fitted.layers["zinb_weights"]
    assert isinstance(layer, da.Array)
    assert layer.dtype == np.float32
    for key in (np.s_[:], np.s_[:, 7], np.s_[3], np.s_[50:20:-3, [9, 2]], np.s_[4, 5], np.s_[:0]):
        np.testing.assert_allclose(layer[key].compute(), expected[key], rtol=1e-5)
    part = lazy[lazy.obs["group"] == "b", ::2].copy()
    np.testing.assert_allclose(part.layers["zinb_weights"].compute(), expected[30:60, ::2], rtol=1e-5)


@pytest.mark.parametrize(("write", "read"), [("write_h5ad", ad.read_h5ad), ("write_zarr", ad.read_zarr)])
def test_lazy_weights_are_saved(lazy, fitted, write, read, tmp_path):
    getattr(lazy, write)(tmp_path / "saved")
    saved = read(tmp_path / "saved").layers["zinb_weights"]
    np.testing.assert_allclose(saved, fitted.layers["zinb_weights"], rtol=1e-5)


def test_a_test_computes_lazy_weights_at_most_once(lazy, table, monkeypatch):
    entries, compute = [], weights_layer.weight_matrix

    def counted(counts, model):
        entries.append(counts.n_cells * counts.n_genes)
        return compute(counts, model)

    monkeypatch.setattr(weights_layer, "weight_matrix", counted)
    pd.testing.assert_frame_equal(edger(lazy), table)
    assert not entries
    np.testing.assert_allclose(edger(lazy, weights="zinb_weights")["scores"], table["scores"], atol=1e-3)
    assert sum(entries) == lazy.n_obs * lazy.n_vars


@pytest.mark.parametrize("chunks", [(25, -1), (-1, 25), (40, 50)])
@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_matrix])
def test_columns_of_a_lazy_layer(chunks, hold):
    values = np.random.default_rng(0).random((90, 120))
    copy = stored.ColumnsOnDisk(da.from_array(values, chunks).map_blocks(hold))
    assert_same(copy[:, np.array([119, 0, 1, 60])], values[:, [119, 0, 1, 60]])


def test_a_small_budget_makes_the_weights_lazy():
    zw.settings.max_memory = "1MB"
    adata = simulate(n_cells=540)
    zw.tl.fit_zinbwave(adata, n_comps=0)
    assert isinstance(adata.layers["zinb_weights"], da.Array)


def test_what_cannot_fit_is_refused_before_counts_are_read():
    zw.settings.max_memory = "2GB"
    unreadable = da.zeros((300_000, 5000), chunks=(100_000, -1)).map_blocks(lambda x: 1 / 0, dtype=float)
    adata = ad.AnnData(unreadable)
    with pytest.raises(ValueError, match=r"n_comps=10.* would take \d\.\d GB.* is 2\.0 GB.*lower `n_comps`"):
        zw.tl.fit_zinbwave(adata, epsilon=1000)
    with pytest.raises(ValueError, match=r"would take 6\.0 GB.*Name fewer `genes`"):
        zw.get.fitted(adata)
    assert not adata.uns


def test_a_design_that_cannot_fit_is_refused(adata):
    zw.settings.max_memory = "1MB"
    adata.obs["plate"] = pd.Categorical(np.arange(adata.n_obs) % 30)
    with pytest.raises(ValueError, match=r"120 genes in 30 batches would take .*Merge levels"):
        zw.tl.fit_zinbwave(adata, design="~ plate", n_comps=0)


@pytest.mark.usefixtures("_in_pieces_on_disk")
def test_a_full_disk_is_named(adata, monkeypatch, tmp_path):
    zw.settings.scratch_dir = tmp_path
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=rf"{tmp_path.name}.*scratch_dir"):
        zw.tl.fit_zinbwave(adata)


def test_shared_files_go_with_their_array(tmp_path):
    zw.settings.scratch_dir = tmp_path
    array, run = scratch.ScratchArray(np.int32, shared=True), (np.array([0]), np.array([3]))
    array.write(np.array([4, 5, 6]), *run)
    sent = pickle.dumps(array)
    assert pickle.loads(sent).read(*run).tolist() == [4, 5, 6]
    del array
    gc.collect()
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileNotFoundError, match="all workers share"):
        pickle.loads(sent)


@pytest.mark.parametrize("value", [8, -1e9, "lots", "", float("nan"), float("inf"), [1]])
def test_a_bad_budget_is_refused(value):
    with pytest.raises(ValueError, match='such as "8GB"'):
        zw.settings.max_memory = value


def test_misspelt_settings_and_missing_folders_are_refused(tmp_path):
    with pytest.raises(AttributeError):
        zw.settings.memory = "8GB"
    with pytest.raises(ValueError, match="existing folder"):
        zw.settings.scratch_dir = tmp_path / "absent"


@pytest.mark.parametrize(
    ("entry", "limited"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_the_default_budget_keeps_to_a_jobs_limit(entry, limited, tmp_path):
    for name, text in (
        ("proc/self/cgroup", f"3:cpu:/other\n{entry}\n"),
        (f"sys/fs/cgroup/{limited}", "5000000\n"),
        ("sys/fs/cgroup/job/step/memory.max", "max\n"),
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert granted_memory(tmp_path) == 5_000_000


def test_sums_of_counts_may_pass_32_bits():
    table = CountHistogram.of(sparse.csr_array(np.array([[3, 2**33, 2**33], [0, 3, 5]])))
    np.testing.assert_array_equal(table.counts, [3, 5, 2**33])
    np.testing.assert_array_equal(table.frequencies.toarray(), [[1, 0, 2], [1, 1, 0]])
