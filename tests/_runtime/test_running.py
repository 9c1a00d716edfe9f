"""Cores, threads, forks, solvers that give up, and designs past the limit."""

import os
import subprocess
import sys

import anndata as ad
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import zinbwave as zw
from zinbwave._anndata.call import computing
from zinbwave._anndata.read import counts
from zinbwave._design import factors, terms
from zinbwave._models.wave import fit as wave_fit
from zinbwave._runtime import device, threads
from zinbwave._runtime.blas import serial_blas
from zinbwave._runtime.machine import core_quota


@pytest.mark.parametrize(
    ("quota", "omp", "n_jobs", "expected"),
    [(24, "", None, 16), (3, "", None, 3), (24, "2", None, 2), (24, "4,2", None, 4), (24, "0", None, 16),
     (24, "1", 5, 5), (3, "", 8, 3), (24, "", -1, 16)],
)  # fmt: skip
def test_threads_keep_to_what_was_granted(quota, omp, n_jobs, expected, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setattr(threads, "core_quota", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    monkeypatch.setattr(zw.settings, "_n_jobs", None)
    zw.settings.n_jobs = n_jobs
    assert threads.granted_cores() == expected


@pytest.mark.parametrize("value", [0, -2, 1.5, "2"])
def test_a_bad_number_of_threads_is_refused(value):
    with pytest.raises(ValueError, match="`n_jobs` must be"):
        zw.settings.n_jobs = value


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_memory_budget_fits_within_the_address_space_limit():
    script = (
        "import resource, zinbwave as zw;"
        "resource.setrlimit(resource.RLIMIT_AS, (400_000_000, resource.getrlimit(resource.RLIMIT_AS)[1]));"
        "reserved = bytearray(150_000_000); budget = zw.settings.max_memory; bytearray(budget); print(budget)"
    )
    budget = int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert 100_000_000 < budget < 250_000_000


def test_cache_dir_sets_the_compilation_cache(tmp_path):
    previous = zw.settings.cache_dir
    try:
        zw.settings.cache_dir = tmp_path
        assert jax.config.jax_compilation_cache_dir == str(tmp_path)
        zw.settings.cache_dir = False
        assert zw.settings.cache_dir is None
    finally:
        zw.settings.cache_dir = previous


def test_calls_that_overlap_leave_blas_its_threads():
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    with threadpool_limits(3, "blas"):
        before = threads()
        serial_blas.__enter__()  # another thread's call starts first, and ends first
        with computing(None):
            serial_blas.__exit__()
            assert threads() <= {1}
        assert threads() == before


def test_xla_heeds_the_option_that_keeps_a_kernel_on_one_core():
    kernel = jax.jit(lambda x: jnp.exp(x) * jnp.log1p(x), compiler_options=device.CPU_OPTIONS)
    assert "partitions" not in kernel.lower(np.ones((2000, 2000), np.float32)).compile().as_text()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_worker_forked_after_jax_started_names_the_cure():
    script = """
import multiprocessing, anndata, numpy as np, zinbwave as zw
def size(_):
    adata = anndata.AnnData(np.random.default_rng(0).poisson(3, (20, 30)))
    zw.tl.fit_zinbwave(adata, n_comps=0)
    return adata.layers["zinb_weights"].size
def forked():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(size, [0]).get(120)
print(forked(), flush=True)
import jax
jax.numpy.ones(2)
forked()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "600\n"
    assert run.stderr.strip().endswith('`multiprocessing.get_context("spawn")`.')


@pytest.mark.parametrize("value", [np.nan, -1e12])
def test_a_fit_that_cannot_move_is_not_called_converged(adata, value, monkeypatch):
    evaluate = wave_fit.evaluate_model

    def corrupt_steps(backend, model, ridges, n_steps=0, step_scale=1.0):
        point = evaluate(backend, model, ridges, n_steps, step_scale)
        if n_steps:
            point.gene_logliks[0] = value
        return point

    monkeypatch.setattr(wave_fit, "evaluate_model", corrupt_steps)
    with pytest.warns(UserWarning, match="did not converge") as said:
        zw.tl.fit_zinbwave(adata, n_comps=0)
    assert len(said) == 1
    assert not adata.uns["zinbwave"]["converged"]
    assert np.isfinite(adata.uns["zinbwave"]["trace"]).all()


PAST_THE_LIMIT = {
    "fit": lambda a: zw.tl.fit_zinbwave(a, design="~ plate * arm"),
    "numbered": lambda a: zw.tl.fit_zinbwave(a, zero_design="~ plate + C(number)"),
    "latent": lambda a: zw.tl.fit_zinbwave(a, latent_design="~ row:well"),
    "ranks": lambda a: zw.tl.choose_n_comps(a, design="~ row:well"),
    "zinger": lambda a: zw.tl.fit_zinger(a, design="~ plate"),
    "covariate": lambda a: zw.tl.rank_genes_weighted(a, "arm", design="~ row:well", weights=None),
    "obsm": lambda a: zw.tl.rank_genes_weighted(a, "arm", covariates="wide", weights=None),
    "contrast": lambda a: zw.tl.rank_genes_weighted(a, design="~ arm + plate", weights=None),
    "ratio": lambda a: zw.tl.rank_genes_weighted(a, "arm", covariates="plate", calibrate=False),
    "paired": lambda a: zw.tl.rank_genes_weighted(a, "arm", sample_key="plate", method="voom", min_cells=1),
    "count models": lambda a: zw.tl.select_count_model(a, covariates="wide"),
    "template": lambda a: zw.sim.estimate_nb(a, covariates="plate"),
}


@pytest.mark.parametrize("name", PAST_THE_LIMIT)
def test_a_design_past_the_limit_is_refused_before_anything_is_read_or_built(name, monkeypatch):
    number = np.arange(3600) % 900
    labels = {"plate": number, "row": number % 30, "well": number // 30, "arm": np.arange(3600) // 1800}
    obs = pd.DataFrame(labels, map(str, range(3600))).astype("category").assign(number=number)
    adata = ad.AnnData(np.ones((3600, 5)), obs, obsm={"wide": np.ones((3600, 900))})
    monkeypatch.setattr(counts, "_open_counts", None)
    monkeypatch.setattr(terms, "Term", None)
    with pytest.raises(ValueError, match=f"columns or more; it may have at most {factors.MAX_COLUMNS}"):
        PAST_THE_LIMIT[name](adata)


@pytest.mark.parametrize(
    ("entry", "files"),
    [("0::/job", {"job/cpu.max": "max 100000", "cpu.max": "250000 100000"}),
     ("2:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "150000", "cpu/job/cpu.cfs_period_us": "50000"})],
)  # fmt: skip
def test_a_containers_quota_of_cores_is_read(entry, files, tmp_path):
    for name, text in [("../../../proc/self/cgroup", entry), *files.items()]:
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert core_quota(tmp_path) == 3
