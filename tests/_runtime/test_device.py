"""The fit under JAX settings that the package does not control."""

import os

import jax
import numpy as np
import pytest

import zinbwave as zw
from zinbwave._runtime import device


def test_a_compiler_option_that_xla_rejects_is_dropped(monkeypatch, request):
    assert device._select_cpu_options() == device.CPU_OPTIONS
    monkeypatch.setattr(device, "CPU_OPTIONS", {"xla_option_that_was_removed": 1})
    device._select_cpu_options.cache_clear()
    request.addfinalizer(device._select_cpu_options.cache_clear)
    assert device.compiled(lambda x: x + 1, "cpu", ())(np.float32(1)) == 2


def test_the_fit_runs_without_jit(adata, fitted):
    with jax.disable_jit():
        zw.tl.fit_zinbwave(adata, n_comps=0)
    np.testing.assert_allclose(adata.layers["zinb_weights"], fitted.layers["zinb_weights"], atol=1e-4)


@pytest.mark.parametrize(("user_value", "expected"), [(None, ["false"]), ("0.5", [])])
def test_gpu_memory_is_not_reserved_unless_requested(user_value, expected, monkeypatch):
    values = []
    monkeypatch.setattr(os, "environ", {"XLA_PYTHON_CLIENT_MEM_FRACTION": user_value} if user_value else {})
    monkeypatch.setattr(jax, "devices", lambda: values.append(os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]))
    device._start_backends.__wrapped__()
    assert values == expected
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
