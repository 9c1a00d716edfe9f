"""The block iterator."""

import jax
import numpy as np
import pytest
from helpers import simulate
from scipy import sparse

import zinbwave as zw
from zinbwave._matrix import blocks, sources
from zinbwave._runtime import threads


def _scaled(tiles, of_rows, of_columns):
    return [tiles[0] * of_rows[:, None] + of_columns]


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("source", [sources.DenseSource, lambda x: sources.SparseSource(sparse.csr_array(x))])
def test_blocks_cover_a_ragged_matrix_once(source, cores, monkeypatch):
    monkeypatch.setattr(threads, "granted_cores", lambda: cores)
    rng = np.random.default_rng(0)
    matrix, rows = rng.poisson(0.5, (700, sources.MAX_STRIP_WIDTH + 51)), rng.permutation(700)[:601]
    of_rows, of_columns, basis = (
        rng.random(601),
        rng.random(matrix.shape[1]),
        rng.random((matrix.shape[1], 2)),
    )
    expected = matrix[rows] * of_rows[:, None] + of_columns
    (sums,) = blocks.Blocks(_scaled, [source(matrix)], of_columns, [basis], np.float64).sums(rows, of_rows)
    np.testing.assert_allclose(sums, expected @ basis, rtol=1e-12)
    entries = blocks.Blocks(_scaled, [source(matrix)], of_columns).entries(rows, of_rows)
    np.testing.assert_allclose(entries, expected, rtol=1e-6)


def test_an_accelerator_reads_the_counts_once(adata, monkeypatch):
    """The CPU stands in for one."""
    for module in (threads, blocks, sources):
        monkeypatch.setattr(module, "on_accelerator", lambda: True)
    monkeypatch.setattr(sources, "device_memory", lambda: 10**9)
    monkeypatch.setattr(blocks, "ACCELERATOR_BLOCK_ENTRIES", 5000)
    monkeypatch.setattr(threads, "QUEUED_BLOCKS", 2)
    entries, read = [], sources.SparseSource._read

    def counted(self, rows, strip, shape):
        entries.append(len(rows) * (strip.stop - strip.start))
        return read(self, rows, strip, shape)

    monkeypatch.setattr(sources.SparseSource, "_read", counted)
    source, rows = sources.SparseSource(sparse.csr_array(adata.X)), np.arange(adata.n_obs)
    for scale in (1.0, 2.0):
        actual = blocks.Blocks(_scaled, [source], np.zeros(adata.n_vars)).entries(
            rows, np.full(len(rows), scale)
        )
        np.testing.assert_array_equal(actual, scale * adata.X)
    assert sum(entries) == adata.n_obs * adata.n_vars


def test_data_of_a_similar_shape_compile_nothing(caplog):
    def analyse(n_cells, n_genes):
        adata = simulate(n_cells=n_cells, n_genes=n_genes)
        zw.tl.fit_zinbwave(adata, n_comps=0)
        zw.tl.rank_genes_weighted(adata, "group", groups="a", calibrate=False)

    analyse(90, 120)
    with jax.log_compiles():
        analyse(78, 105)
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 0)()
        assert "Compiling" in caplog.text


@pytest.mark.parametrize("n_rows", [3, 40, 70])
def test_few_long_rows(n_rows):
    rng = np.random.default_rng(0)
    matrix = rng.poisson(0.5, (70, sources.MANY_STRIPS * sources.MAX_STRIP_WIDTH))
    rows, of_rows, of_columns = rng.permutation(70)[:n_rows], rng.random(n_rows), rng.random(matrix.shape[1])
    source = sources.SparseSource(sparse.csr_array(matrix))
    entries = blocks.Blocks(_scaled, [source], of_columns).entries(rows, of_rows)
    np.testing.assert_allclose(entries, _scaled([matrix[rows]], of_rows, of_columns)[0], rtol=1e-5)
