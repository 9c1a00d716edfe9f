import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import N_MARKERS, assert_same, edger
from scipy import special
from wave_helpers import DATA, correlation, small_case

import zinbwave as zw
from zinbwave._models import zinger
from zinbwave._models.glm import pool as pooling


def simulate_zinger(logit_pi):
    """300 cells whose zero probability is `logit_pi(log depth, whether in batch y)`."""
    rng = np.random.default_rng(0)
    log_depth, in_y = rng.normal(0, 0.5, 300), np.arange(300) % 2 == 1
    mu, theta = np.exp(log_depth[:, None] + rng.normal(1.5, 1.2, 200)), rng.uniform(1, 5, 200)
    pi = special.expit(logit_pi(log_depth, in_y))
    counts = rng.negative_binomial(theta, theta / (theta + mu)) * (rng.random(mu.shape) >= pi[:, None])
    obs = pd.DataFrame({"depth": np.exp(log_depth), "in_y": in_y, "pi": pi}).rename(index=str)
    return ad.AnnData(counts, obs=obs, var=pd.DataFrame({"dispersion": 1 / theta}).rename(index=str))


def test_weights_are_those_of_r():
    adata, r = small_case(), pd.read_csv(DATA / "zinger_weights.csv.gz")["weight"]
    zw.tl.fit_zinger(adata, design="~ batch")
    weights = adata.layers["zinger_weights"]
    of_zeros = weights.T[adata.X.T == 0]
    assert correlation(of_zeros, r) > 0.999
    assert np.abs(of_zeros - r).mean() < 0.005
    assert weights.dtype == np.float32
    assert (weights[adata.X > 0] == 1).all()


def test_both_parts_are_recovered():
    adata = simulate_zinger(lambda log_depth, in_y: -1.5 - log_depth + in_y)
    zw.tl.fit_zinger(adata, zero_design="~ in_y", size_factors="depth")
    assert adata.uns["zinger"]["depth_slope"] == pytest.approx(-1, abs=0.1)
    np.testing.assert_allclose(adata.obsm["zinger_cells"]["pi"], adata.obs["pi"], atol=0.025)
    errors = np.log(adata.varm["zinger_genes"]["dispersion"] / adata.var["dispersion"])
    assert np.median(np.abs(errors)) < 0.2


def test_weights_tend_to_one_without_inflation():
    adata = simulate_zinger(lambda log_depth, _: np.full(len(log_depth), -np.inf))
    zw.tl.fit_zinger(adata)
    print(f"mean weight of NB zeros: {adata.layers['zinger_weights'][adata.X == 0].mean():.4f}")
    assert adata.layers["zinger_weights"][adata.X == 0].mean() > 0.98


def test_leaps_save_rounds_and_end_where_plain_em_does(monkeypatch):
    adata = simulate_zinger(lambda log_depth, _: -1.5 - log_depth)[:, :60].copy()
    adata.X = np.random.default_rng(0).binomial(adata.X, 0.04)  # so that zeros say little
    leaping = zw.tl.fit_zinger(adata, copy=True)
    monkeypatch.setattr(zinger, "MAX_LEAP", 1)
    zw.tl.fit_zinger(adata)
    assert len(leaping.uns["zinger"]["trace"]) < len(adata.uns["zinger"]["trace"])
    assert (
        np.abs(leaping.layers["zinger_weights"] - adata.layers["zinger_weights"])[adata.X == 0].mean() < 1e-3
    )


def test_pooling_the_cells_changes_nothing(monkeypatch):
    adata = simulate_zinger(lambda log_depth, _: -1 - log_depth)
    adata.X[adata.obs["in_y"], 0] = 0
    pooled = zw.tl.fit_zinger(adata, design="~ in_y", copy=True)
    monkeypatch.setattr(pooling, "INTERPOLATION_ERROR", 1e-300)  # more nodes than cells
    zw.tl.fit_zinger(adata, design="~ in_y")
    weights, in_y = adata.layers["zinger_weights"], adata.obs["in_y"].to_numpy()
    np.testing.assert_allclose(pooled.layers["zinger_weights"], weights, atol=1e-4)
    # Where a gene's mean is zero, a zero says nothing about its source.
    np.testing.assert_allclose(weights[in_y, 0], 1 - adata.obsm["zinger_cells"]["pi"][in_y], rtol=1e-6)


def test_the_layer_feeds_a_test_and_is_saved(adata, tmp_path):
    adata.X[:, -1] = 0
    zw.tl.fit_zinger(adata, design="~ batch")
    adata.write_h5ad(tmp_path / "saved.h5ad")
    adata = ad.read_h5ad(tmp_path / "saved.h5ad")
    assert (adata.layers["zinger_weights"][:, -1] == 1).all()
    table = edger(adata, weights="zinger_weights", groups="a").loc["a"]
    assert set(table["pvals"].nsmallest(N_MARKERS).index) == set(adata.var_names[:N_MARKERS])


def test_counts_without_zeros_weigh_one(adata):
    adata.X += 1
    zw.tl.fit_zinger(adata)
    assert (adata.layers["zinger_weights"] == 1).all()


def test_an_unfinished_fit_is_announced(adata, monkeypatch):
    monkeypatch.setattr(zinger, "MAX_ROUNDS", 1)
    with pytest.warns(UserWarning, match="did not converge"):
        zw.tl.fit_zinger(adata)
    assert zw.pl.convergence(adata, "zinger", show=False).lines[0].get_label() == "zingeR (not converged)"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key_added": "zinbwave"}, "holds a ZINB-WaVE fit"),
        ({"zero_design": "~ donor"}, "no column 'donor'"),
        ({"size_factors": np.zeros(90)}, "must be positive"),
    ],
)
def test_bad_arguments_change_nothing(fitted, arguments, message):
    before = fitted.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        zw.tl.fit_zinger(fitted, **arguments)
    assert_same(fitted, before)


def test_leaps_do_not_cycle_on_shallow_counts():
    rng = np.random.default_rng(2)
    kind, batch = np.arange(140) % 3, rng.integers(0, 2, 140)
    log_mean = (
        rng.normal(-3, 1, 300) + rng.normal(0, 0.8, (3, 300))[kind] + rng.normal(0, 0.4, (2, 300))[batch]
    )
    adata = ad.AnnData(rng.negative_binomial(3, 3 / (3 + np.exp(log_mean + rng.normal(0, 0.3, (140, 1))))))
    zw.tl.fit_zinger(adata)
    assert adata.uns["zinger"]["converged"]
    assert adata.uns["zinger"]["trace"][-1] == pytest.approx(0.688, abs=0.01)  # where EM ends without leaps
