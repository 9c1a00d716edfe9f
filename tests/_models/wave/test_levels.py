"""A factor that travels as codes, against the same factor as columns and against the model's formulas."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import zinb_weights
from wave_helpers import log_pmf, predictor, simulate_wave, stored

import zinbwave as zw
from zinbwave._de import experiment
from zinbwave._design import wave as wave_design


@pytest.fixture
def batches():
    adata, rng = simulate_wave(n_comps=1), np.random.default_rng(1)
    codes = rng.choice(9, adata.n_obs, p=np.arange(4, 13) / 72)
    adata.obs["batch"], adata.obs["age"] = pd.Categorical(codes), rng.normal(size=9)[codes]
    adata.X = rng.binomial(adata.X, rng.uniform(0.3, 1, (9, adata.n_vars))[codes])
    return adata


@pytest.mark.parametrize(
    "options",
    [
        {"design": "~ batch + age", "epsilon": 100.0},
        {"design": "~ C(batch)", "epsilon": 300.0, "zero_design": "~ 1"},
        {"design": "~ batch + log_depth", "zero_inflation": False, "dispersion": "gene", "epsilon": 100.0},
    ],
    ids=["nested", "treatment coding", "continuous"],
)
def test_codes_reach_the_optimum_of_columns(batches, options, monkeypatch):
    coded = zw.tl.fit_zinbwave(batches, n_comps=0, copy=True, **options)
    monkeypatch.setattr(wave_design, "MAX_COLUMN_LEVELS", 9)
    zw.tl.fit_zinbwave(batches, n_comps=0, **options)
    assert stored(coded, "X_mu").shape[1] == stored(batches, "X_mu").shape[1] - 8
    assert coded.uns["zinbwave"]["loglik"] == pytest.approx(log_pmf(coded).sum(), rel=1e-6)
    assert coded.uns["zinbwave"]["objective"] == pytest.approx(batches.uns["zinbwave"]["objective"], abs=0.5)
    assert np.abs(predictor(coded, "mu") - predictor(batches, "mu")).mean() < 0.005


def test_what_is_made_of_a_coded_fit(batches, tmp_path):
    zw.tl.fit_zinbwave(batches, design="~ batch", n_comps=1)
    batches.write_h5ad(tmp_path / "fit.h5ad")
    saved, expected = ad.read_h5ad(tmp_path / "fit.h5ad"), [predictor(batches, link) for link in ("mu", "pi")]
    weights = zinb_weights(batches.X, *expected, stored(batches, "log_theta").T)
    np.testing.assert_allclose(saved.layers["zinb_weights"], weights, rtol=1e-3, atol=1e-12)
    assert sorted(saved.uns["zinbwave"]["levels"]) == list("012345678")
    assert saved.uns["zinbwave"]["latent"]["loglik"] == pytest.approx(log_pmf(saved, True).sum(), rel=1e-6)
    assert abs(np.corrcoef(saved.obsm["X_zinbwave"][:, 0], saved.obsm["W"][:, 0])[0, 1]) > 0.9

    some = batches[batches.obs["batch"] != 0][::-1]
    new = ad.AnnData(some.X.copy(), some.obs.astype({"batch": str}), some.var)
    zw.tl.project(new, saved)
    np.testing.assert_allclose(new.layers["zinb_weights"], some.layers["zinb_weights"], atol=0.02)
    new.obs["batch"] = "other"
    with pytest.raises(ValueError, match="the reference never had"):
        zw.tl.project(new, saved)


def test_weights_refitted_in_blocks_are_those_of_columns(batches, monkeypatch):
    batches.obs["group"] = pd.Categorical(np.arange(batches.n_obs) % 2)
    zw.tl.fit_zinbwave(batches, design="~ batch + group", n_comps=0)
    scores = []
    for limit in (8, 9):
        monkeypatch.setattr(experiment, "MAX_COLUMN_LEVELS", limit)
        zw.tl.rank_genes_weighted(batches, "group", groups=1)
        scores.append(zw.get.de_table(batches).set_index("names")["scores"].sort_index())
    assert 0 < np.abs(scores[0] - scores[1]).mean() < 0.05


def test_too_many_levels_are_refused_before_the_counts_are_read():
    obs = pd.DataFrame({"batch": pd.Categorical(np.arange(4002) // 2)}, np.arange(4002).astype(str))
    with pytest.raises(ValueError, match=r"2,001 levels.*at most 2,000"):
        zw.tl.fit_zinbwave(ad.AnnData(-np.ones((4002, 2)), obs), design="~ batch", n_comps=0)


def test_the_names_of_batches_change_nothing(batches):
    weights = zw.tl.fit_zinbwave(batches, design="~ batch", n_comps=0, copy=True).layers["zinb_weights"]
    batches.obs["batch"] = pd.Categorical(8 - batches.obs["batch"].astype(int))
    zw.tl.fit_zinbwave(batches, design="~ batch", n_comps=0)
    np.testing.assert_array_equal(batches.layers["zinb_weights"], weights)
