import doctest
import inspect
import os
import re
import runpy
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import scanpy as sc
from helpers import ROOT
from tqdm import tqdm

import zinbwave as zw
from zinbwave._runtime import messages

PUBLIC = {
    f"{module}.{name}": getattr(getattr(zw, module), name)
    for module in zw.__all__
    for name in getattr(getattr(zw, module), "__all__", [])
}


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_examples(name):
    examples = doctest.DocTestFinder(recurse=False).find(PUBLIC[name], name, globs={"zw": zw})
    failed, attempted = doctest.DocTestRunner().run(examples[0])
    assert attempted
    assert not failed


def test_the_manual_lists_every_function():
    page = (ROOT / "docs" / "reference" / "api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^   (\w+\.\w+)$", page, re.MULTILINE)) == sorted(PUBLIC)


def test_quickstart_prints_known_markers(capsys):
    runpy.run_path(str(ROOT / "tutorials" / "quickstart.py"))
    clusters = [set(line.split()[1:]) for line in capsys.readouterr().out.splitlines()]
    for markers in ({"CD79A", "CD79B", "MS4A1"}, {"NKG7", "GNLY"}, {"FCER1A", "CLEC10A"}, {"CD3D", "CD3E"}):
        assert any(markers <= genes for genes in clusters), markers


def test_pbmc700_holds_scanpys_cells():
    ours, source = zw.datasets.pbmc700(), sc.datasets.pbmc68k_reduced()
    assert not (ours.layers["counts"] != source.layers["counts"]).nnz
    assert ours.obs["cell_type"].to_dict() == source.obs["bulk_labels"].to_dict()
    assert list(ours.var_names) == list(source.var_names)


def test_pbmc700_holds_the_counts_behind_its_log_values():
    adata = zw.datasets.pbmc700()
    counts = adata.layers["counts"].toarray()
    unrounded = np.expm1(adata.X.toarray()) * adata.obs[["total_counts"]].to_numpy() / 1e4
    assert counts.dtype.kind == "i"
    assert np.abs(counts - unrounded).max() < 0.1
    assert (counts.sum(1) < adata.obs["total_counts"]).all()


def test_a_fit_changes_no_global_state_and_keeps_to_its_core():
    script = """
import os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import sys, zinbwave as zw
assert "jax" not in sys.modules
import anndata, jax, matplotlib, numpy as np
style = {key: value for key, value in dict.items(matplotlib.rcParams) if key != "backend"}
zw.tl.fit_zinbwave(anndata.AnnData(np.random.default_rng(0).poisson(3, (20, 30))), n_comps=0)
zw.pl.bcv
assert not jax.config.jax_enable_x64
assert all(matplotlib.rcParams[key] == value for key, value in style.items())
from zinbwave._runtime.threads import granted_cores
assert granted_cores() == 1 or not hasattr(os, "sched_setaffinity")
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"MPLBACKEND": "Agg"})


@pytest.mark.parametrize(("verbosity", "shown"), [("error", False), ("warning", True)])
def test_progress_follows_scanpy(verbosity, shown, adata, monkeypatch, capsys, request):
    request.addfinalizer(partial(setattr, sc.settings, "verbosity", sc.settings.verbosity))
    sc.settings.verbosity = verbosity
    monkeypatch.setattr(messages, "tqdm", lambda **arguments: tqdm(**arguments | {"delay": 0}))
    zw.tl.fit_zinbwave(adata, n_comps=0)
    assert ("ZINB-WaVE" in capsys.readouterr().err) == shown


def test_ticks_within_a_step_move_the_clock_and_not_the_estimate(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    with messages.progress("testing", "comparisons", 4) as bar:
        for clock[0], steps in [(9, 0), (10, 1), (15, 0)]:
            bar.update(steps)
    shown = capsys.readouterr().err
    assert "1/4 comparisons [00:10<00:30]" in shown
    assert "1/4 comparisons [00:15<" in shown


def test_the_fit_and_the_default_test_need_only_the_numerical_libraries():
    script = """
import sys
for name in "anndata cloudpickle dask formulaic matplotlib pandas psutil scanpy threadpoolctl tqdm".split():
    sys.modules[name] = None
import numpy as np
from scipy import sparse
from zinbwave._de.engines import DEFAULT
from zinbwave._de.experiment import Experiment, StoredFit
from zinbwave._de.groups import REST, GroupComparisons
from zinbwave._de.run import run_tests
from zinbwave._matrix.counts import Counts
from zinbwave._numerics.design_matrix import Design
from zinbwave._numerics.strata import indicators
values = np.random.default_rng(0).poisson(3, (60, 100)).astype(np.float32)
values[::2, 0] *= 5
experiment = Experiment(Counts(sparse.csr_array(values)), np.arange(100), np.ones(100, bool), stored_fit=StoredFit(False, None))
comparisons = GroupComparisons(indicators(np.arange(60) % 2).tocsc(), np.array([[0, REST]]), Design.empty(60))
((_, get_result),) = run_tests(experiment.with_model_weights(may_fit=True), comparisons, DEFAULT)
assert get_result().columns["scores"].argmax() == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", [name for name, each in PUBLIC.items() if inspect.isfunction(each)])
def test_every_parameter_is_described(name):
    described = {word for line in PUBLIC[name].__doc__.splitlines() for word in line.split(", ")}
    assert set(inspect.signature(PUBLIC[name]).parameters) <= described
