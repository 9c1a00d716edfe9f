"""Each option of the model: against R on a small case, and against the truth on simulated counts."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, edger, zinb_weights
from scipy import special
from wave_helpers import DATA, correlation, explained, objective, predictor, simulate_wave, small_case, stored

import zinbwave as zw
from zinbwave._models.wave import drivers

OFFSETS = {"offset": "log_depth", "zero_offset": "dropout"}
AS_IN_R = {"n_comps": 2, "latent_genes": None, "weights_from": "latent"}
CASES = {
    "plain": {"n_comps": 0},
    "latent": AS_IN_R,
    "gene_design": AS_IN_R | {"gene_design": "~ gc"},
    "zero_design": AS_IN_R | {"zero_design": "~ batch"},
    "mean_design": AS_IN_R | {"design": "~ batch", "zero_design": "~ 1"},
    "empty_zero_design": {"n_comps": 0, "design": "~ batch", "zero_design": "~ 0"},
    "absorbed_offsets": {"n_comps": 0} | OFFSETS,
    "offsets": AS_IN_R | OFFSETS | {"gene_design": "~ 0"},
    "genewise": AS_IN_R | {"dispersion": "gene"},
    "nb": AS_IN_R | {"zero_inflation": False},
}


@pytest.mark.parametrize("case", CASES)
def test_objective_is_as_defined_and_at_least_that_of_r(case):
    adata, r = small_case(), pd.read_csv(DATA / "wave_objectives.csv", index_col=0)["objective"][case]
    zw.tl.fit_zinbwave(adata, epsilon=adata.n_vars, **CASES[case])
    record = adata.uns["zinbwave"]
    print(f"{case}: {record['objective']:,.2f} against R's {r:,.2f}")
    assert record["objective"] == pytest.approx(objective(adata, adata.n_vars), rel=1e-6)
    assert record["objective"] >= r
    assert record["converged"]
    assert (np.diff(record["trace"]) >= 0).all()


def test_gene_covariates_are_recovered_in_any_units():
    adata = simulate_wave(n_comps=2, gc=0.4)
    zw.tl.fit_zinbwave(adata, gene_design="~ gc", **AS_IN_R)
    slopes = stored(adata, "gamma_mu")[:, 1] * np.polyfit(adata.var["gc"], stored(adata, "V_mu")[:, 1], 1)[0]
    assert correlation(slopes, adata.obs["gc_effect"]) > 0.95
    assert np.polyfit(adata.obs["gc_effect"], slopes, 1)[0] == pytest.approx(1, abs=0.1)

    rescaled = zw.tl.fit_zinbwave(adata, gene_design="~ I(1000 * gc + 5)", copy=True, **AS_IN_R)
    np.testing.assert_allclose(rescaled.layers["zinb_weights"], adata.layers["zinb_weights"], atol=1e-3)


def test_an_effect_on_the_zeros_alone_is_recovered():
    adata = simulate_wave(zero_batch=2.5)
    zw.tl.fit_zinbwave(adata, zero_design="~ batch", **AS_IN_R)
    logit_pi, in_y = predictor(adata, "pi"), (adata.obs["batch"] == "y").to_numpy()
    assert stored(adata, "beta_mu").shape[1] == 1
    assert correlation(logit_pi[in_y].mean(0) - logit_pi[~in_y].mean(0), adata.var["zero_batch"]) > 0.9


def test_an_empty_zero_design_gives_each_cell_one_probability():
    adata = simulate_wave()
    zw.tl.fit_zinbwave(adata, design="~ batch", zero_design="~ 0", n_comps=0)
    pi = zw.get.fitted(adata, kind="pi").to_numpy()
    assert np.ptp(pi, axis=1).max() == 0
    assert np.abs(pi[:, 0] - adata.layers["pi"].mean(1)).mean() < 0.04


def test_offsets_take_the_place_of_the_cells_intercepts():
    adata = simulate_wave()
    zw.tl.fit_zinbwave(adata, gene_design="~ 0", n_comps=0, **OFFSETS)
    assert not stored(adata, "gamma_mu").size
    errors = (
        stored(adata, "beta_mu")[:, 0] - adata.var["log_rate"],
        stored(adata, "beta_pi")[:, 0] - adata.var["logit_pi"],
    )
    assert np.abs(errors[0]).mean() < 0.08
    assert np.abs(errors[1]).mean() < 0.3
    expected = zinb_weights(
        adata.X, predictor(adata, "mu"), predictor(adata, "pi"), stored(adata, "log_theta").T
    )
    np.testing.assert_allclose(adata.layers["zinb_weights"], expected, atol=1e-5)


def test_genewise_dispersions_are_recovered_and_a_large_penalty_makes_them_common():
    adata = simulate_wave(theta_spread=0.8)
    zw.tl.fit_zinbwave(adata, dispersion="gene", n_comps=0)
    assert correlation(stored(adata, "log_theta"), adata.var["log_theta"]) > 0.9
    assert stored(adata, "log_theta").mean() == pytest.approx(adata.var["log_theta"].mean(), abs=0.15)

    common = zw.tl.fit_zinbwave(adata, n_comps=0, copy=True)
    zw.tl.fit_zinbwave(adata, dispersion="gene", epsilon=1e12, n_comps=0)
    np.testing.assert_allclose(stored(adata, "log_theta"), stored(common, "log_theta"), atol=2e-3)


def test_the_nb_factor_model_recovers_factors_and_dispersion():
    adata = simulate_wave(n_comps=2, inflated=False)
    zw.tl.fit_zinbwave(adata, zero_inflation=False, **AS_IN_R)
    assert explained(adata.obsm["W"], adata.obsm["X_zinbwave"]) > 0.97
    assert stored(adata, "log_theta")[0, 0] == pytest.approx(1.2, abs=0.15)
    assert (adata.layers["zinb_weights"] == 1).all()
    assert (zw.get.fitted(adata, kind="pi") == 0).all(axis=None)


def test_weights_from_latent_are_those_of_r():
    adata = small_case()
    zw.tl.fit_zinbwave(adata, **AS_IN_R)
    r = pd.read_csv(DATA / "wave_values.csv.gz")["latent_weights"].to_numpy().reshape(10, -1).T
    assert np.abs(adata.layers["zinb_weights"][:, :10] - r)[adata.X[:, :10] == 0].mean() < 0.005


def test_genes_outside_the_latent_model_are_fitted_around_its_factors():
    adata, outside = simulate_wave(n_comps=2), np.arange(120) >= 113
    zw.tl.fit_zinbwave(adata, n_comps=2, latent_genes=~outside, weights_from="latent")
    np.testing.assert_array_equal(stored(adata, "W"), stored(adata, "W", latent=True))
    assert correlation(predictor(adata, "mu")[:, outside], np.log(adata.layers["mu"][:, outside])) > 0.97
    assert adata.uns["zinbwave"]["objective"] == pytest.approx(objective(adata, adata.n_vars), rel=1e-6)
    assert not adata.varm["zinbwave_loadings"][outside].any()


def test_factors_are_ordered_and_signed_and_have_their_loadings(fitted):
    factors, loadings = fitted.obsm["X_zinbwave"], fitted.varm["zinbwave_loadings"]
    gram = factors.T @ factors
    assert gram[0, 0] > gram[1, 1] > 1e4 * abs(gram[0, 1])
    assert (loadings.max(0) > -loadings.min(0)).all()

    # The loadings give the positions back, from values that are worked out here by the manual's formula.
    depth = fitted.X.sum(1, keepdims=True) / np.median(fitted.X.sum(1))
    mu, pi = np.exp(predictor(fitted, "mu", True)), special.expit(predictor(fitted, "pi", True))
    theta, logs = np.exp(stored(fitted, "log_theta", latent=True).T), np.log1p(fitted.X / depth)
    positive = 1 - (1 + mu / theta) ** -theta
    values = (logs + (1 - pi) * positive * np.log1p(mu / positive / depth)) / 2 / logs.std(0)
    scores = np.linalg.lstsq(loadings, (values - values.mean(0)).T)[0].T
    np.testing.assert_allclose(factors, scores / np.sqrt(1 + (scores**2).sum(1, keepdims=True)), atol=1e-5)


def test_factors_as_covariates_remove_a_hidden_confounder():
    adata = simulate_wave(n_comps=2)
    noise = np.random.default_rng(1).normal(size=adata.n_obs)
    adata.obs["group"] = np.where(adata.obsm["W"][:, 0] + noise > 0, "a", "b")
    zw.tl.fit_zinbwave(adata, n_comps=2)
    assert (edger(adata).loc["a", "pvals_adj"] < 0.05).sum() > 30
    adata.obsm["factors"] = adata.obsm["zinbwave_latent_cells"].filter(like="W_").to_numpy()
    assert (edger(adata, covariates=["factors"]).loc["a", "pvals_adj"] < 0.05).sum() <= 2


@pytest.mark.parametrize("case", ["gene_design", "empty_zero_design", "offsets", "nb"])
def test_the_default_test_runs_on_other_models(case):
    adata = small_case()
    adata.obs["group"] = np.where(np.arange(adata.n_obs) < 45, "a", "b")
    adata.X[:45, 0] *= 20
    zw.tl.fit_zinbwave(adata, **CASES[case])
    zw.tl.rank_genes_weighted(adata, "group", calibrate=False)
    table = zw.get.de_table(adata, "a")
    assert table["names"][0] == "gene0"
    assert table["pvals"].notna().all()


def test_a_start_from_a_subsample_ends_at_the_same_fit(monkeypatch):
    adata = simulate_wave(n_comps=2)
    adata.X[:, :3] = np.eye(adata.n_obs, 3)  # genes that a subsample will lack
    direct = zw.tl.fit_zinbwave(adata, copy=True, **AS_IN_R)
    monkeypatch.setattr(drivers, "SAMPLE_SIZE", 22)
    zw.tl.fit_zinbwave(adata, **AS_IN_R)
    assert adata.uns["zinbwave"]["trace"][0] != direct.uns["zinbwave"]["trace"][0]
    assert adata.uns["zinbwave"]["objective"] == pytest.approx(direct.uns["zinbwave"]["objective"], rel=1e-4)
    assert explained(adata.obsm["X_zinbwave"], direct.obsm["X_zinbwave"]) > 0.999


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dispersion": "cell"}, "`dispersion` must be one of 'common', 'gene'"),
        ({"weights_from": "W"}, "`weights_from` must be one of"),
        ({"weights_from": "latent", "n_comps": 0}, "needs latent factors"),
        ({"zero_inflation": "no"}, "True or False"),
        ({"zero_inflation": False, "zero_design": "~ batch"}, "keep zero inflation"),
        ({"zero_design": "~ 0", "gene_design": "~ 0"}, "nothing sets the zero probability"),
        ({"gene_design": "~ 0"}, "Pass its log as `offset`"),
        ({"zero_design": "~ donor"}, "`zero_design`: `obs` has no column 'donor'"),
        ({"gene_design": "~ batch"}, "`gene_design`: `var` has no column 'batch'"),
        ({"gene_design": "~ length"}, "'length' is missing or infinite for 1 genes: 'gene0'"),
        ({"gene_design": "~ symbol"}, "120 columns for 120 genes"),
        ({"offset": np.full(90, 5000.0)}, "Pass the log of a depth"),
        ({"zero_offset": np.zeros((90, 120))}, "a number for each of the 90 cells"),
    ],
)
def test_bad_model_arguments_change_nothing(arguments, message):
    adata = simulate_wave()
    adata.var = adata.var.assign(length=[np.nan, *range(119)], symbol=adata.var_names)
    before = adata.copy()
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        zw.tl.fit_zinbwave(adata, **arguments)
    assert_same(adata, before)
