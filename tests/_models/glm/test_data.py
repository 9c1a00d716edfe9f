"""The GLM at pseudo-cells, against the GLM at the cells."""

import numpy as np
import pytest
from scipy import sparse

from zinbwave._matrix.counts import Counts
from zinbwave._models.glm import pool
from zinbwave._models.glm.data import GlmData
from zinbwave._models.glm.fit import Glm
from zinbwave._models.weights import GivenWeights
from zinbwave._numerics.design_matrix import Design
from zinbwave._numerics.strata import Strata


@pytest.mark.parametrize("kept_share", [0, 1])
def test_pooling_cells_does_not_change_a_fit(adata, kept_share, monkeypatch):
    monkeypatch.setattr(pool, "POOLED_SHARE", kept_share)
    rng = np.random.default_rng(0)
    counts, cells = Counts(sparse.csr_array(adata.X)), np.arange(adata.n_obs)
    weights = GivenWeights(counts, rng.random(adata.shape), cells, np.arange(adata.n_vars))
    design, offset = Design.of_labels(adata.obs["group"].cat.codes.to_numpy()), rng.uniform(-2, 2, len(cells))
    pooled, unpooled = (
        GlmData(counts, weights, offset, strata).reader(design)(np.arange(adata.n_vars))
        for strata in (design.strata(), Strata.of(cells))
    )
    assert len(pooled.cells) < len(unpooled.cells) == adata.n_obs
    for dispersion in (1e-4, 0.3, 50.0):
        first, second = (Glm(batch, design).fit(dispersion, precision=1e-6) for batch in (pooled, unpooled))
        np.testing.assert_allclose(first.coefficients, second.coefficients, atol=1e-6)
        np.testing.assert_allclose(first.loglik, second.loglik, rtol=1e-8)
        np.testing.assert_allclose(first.information, second.information, rtol=1e-5)
