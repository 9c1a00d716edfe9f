"""The shortcuts for many cells, against visits to every entry."""

import numpy as np
import pytest
from helpers import zinb_weights
from scipy import sparse

from zinbwave._de.bulk.quasi import QuasiLikelihood
from zinbwave._de.bulk.quasi_pooled import PooledQuasiLikelihood
from zinbwave._de.bulk.voom_fit import LogCounts, _in_bins
from zinbwave._de.comparison import Comparison
from zinbwave._matrix.counts import Counts
from zinbwave._models.glm.data import Columns, GlmData
from zinbwave._models.glm.zero_weights import MANY_CELLS, zero_weights
from zinbwave._models.wave.regression import Predictor
from zinbwave._models.weights import GivenWeights, ModelWeights, SomeWeights
from zinbwave._numerics.design_matrix import Design
from zinbwave._numerics.strata import Strata

N_GENES = 12


@pytest.fixture(scope="module")
def twins():
    """Data with a model's weights for every other gene, pooled for four groups; the same, written out; a design."""
    rng, cells, genes = np.random.default_rng(0), np.arange(MANY_CELLS), np.arange(N_GENES)
    offsets, parameters = rng.normal(0, 0.4, (2, MANY_CELLS, 1)), rng.normal(size=(N_GENES, 3))
    log_mu, logit_pi = offsets + parameters.T[:2, None]
    values = rng.poisson(np.exp(log_mu + (cells[:, None] % 4 == 0) * 0.5)) * (rng.random(log_mu.shape) > 0.3)
    counts, offset = Counts(sparse.csr_array(values)), offsets[0, :, 0] + 7
    links = [
        Predictor(np.ones((MANY_CELLS, 1)), np.array([k]), np.ones((N_GENES, 1)), offsets[k]) for k in (0, 1)
    ]
    some = SomeWeights(
        counts, ModelWeights(counts, links, parameters), slice(None), np.where(genes % 2, genes, -1)
    )
    written = np.where(genes % 2, zinb_weights(values, log_mu, logit_pi, parameters[:, 2]), 1)
    design, pool = Design.of_labels(cells % 4 == 0), GlmData(counts, None, offset, Strata.of(cells % 4)).pool
    exact = GlmData(counts, GivenWeights(counts, written, cells, genes), offset, design.strata())
    assert zero_weights(some) is not None
    return GlmData(counts, some, offset, design.strata(), pool), exact, design


def test_binned_weights_of_zeros_have_the_same_sums(twins):
    quick, exact, design = twins
    found, wanted = (Columns(each, design).reader()(np.arange(N_GENES)) for each in (quick, exact))
    np.testing.assert_allclose(found, wanted, atol=1e-3 * wanted.max())
    np.testing.assert_allclose(*(each.cell_weights(np.arange(N_GENES)) for each in (quick, exact)), atol=0.04)
    np.testing.assert_allclose(quick.weight_sums(design.matrix), exact.weight_sums(design.matrix), rtol=1e-3)


def test_voom_in_bins_of_depth_has_the_same_fit(twins):
    quick, exact, design = twins
    assert (_in_bins(quick, design) is None, _in_bins(exact, design) is None) == (False, True)
    found, wanted = (LogCounts(each, design).final_fit() for each in (quick, exact))
    np.testing.assert_allclose(found.coefficients, wanted.coefficients, atol=1e-3)
    np.testing.assert_allclose(found.gram, wanted.gram, rtol=2e-3, atol=1e-6)
    np.testing.assert_allclose(found.residual_squares, wanted.residual_squares, rtol=2e-3)


def test_pooled_fits_give_the_same_quasi_likelihood_test(adata):
    counts, labels = Counts(sparse.csr_array(adata.X)), (adata.obs["group"] == "a").to_numpy(int)
    weights = GivenWeights(counts, np.where(adata.X == 0, 0.4, 1), *map(np.arange, adata.shape))
    comparison = Comparison.of_labels(labels, 1, 0, Design.empty(90), np.zeros((90, 0)), np.arange(90))
    data = GlmData(counts, weights, np.log(counts.cell_totals), comparison.design.strata())
    found, wanted = (
        each(data, comparison.design).test(comparison) for each in (PooledQuasiLikelihood, QuasiLikelihood)
    )
    for name in ("log_p", "log_fold_change", "standard_error"):
        np.testing.assert_allclose(getattr(found, name), getattr(wanted, name), rtol=2e-3, atol=1e-4)
