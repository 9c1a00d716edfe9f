import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import assert_same, simulate, zinb_logpmf, zinb_weights
from scipy import optimize, stats
from wave_helpers import stored

import zinbwave as zw
from zinbwave._models.wave import fit as wave_fit
from zinbwave._models.wave import restart
from zinbwave.tl import _fit_zinbwave


def stored_model(adata, latent=False):
    """The stored parameters by name, as docs/reference/stored.md lists them."""
    prefix = "zinbwave_latent" if latent else "zinbwave"
    frames = adata.obsm[f"{prefix}_cells"], adata.varm[f"{prefix}_genes"]
    names = (["X_mu", "X_pi", "gamma_mu", "gamma_pi", "W"], ["V_mu", "V_pi", "log_theta"])
    names[1].extend(f"{name}_{link}" for name in ("beta", "alpha") for link in ("mu", "pi"))
    return {
        name: frame.filter(regex=rf"^{name}_\d+$").to_numpy(float)
        for frame, own in zip(frames, names, strict=True)
        for name in own
    }


def predictors(p):
    log_mu, logit_pi = (
        p[f"X_{k}"] @ p[f"beta_{k}"].T + p[f"gamma_{k}"] @ p[f"V_{k}"].T + p["W"] @ p[f"alpha_{k}"].T
        for k in ("mu", "pi")
    )
    return log_mu, logit_pi, p["log_theta"].T


def objective(counts, p, epsilon):
    def squares(*arrays):
        return sum((array**2).sum() for array in arrays)

    n_cells, n_genes = counts.shape
    penalty = 1e-3 * squares(p["beta_pi"][:, 0], p["gamma_pi"]) + epsilon / n_cells * squares(p["W"])
    penalty += (
        epsilon / n_genes * squares(p["beta_mu"][:, 1:], p["beta_pi"][:, 1:], p["alpha_mu"], p["alpha_pi"])
    )
    return zinb_logpmf(counts, *predictors(p)).sum() - penalty / 2


@pytest.mark.parametrize(("design", "epsilon"), [("~ 1", None), ("~ batch", None), ("~ batch", 30.0)])
def test_objective_recomputed_from_the_stored_parameters(adata, design, epsilon):
    zw.tl.fit_zinbwave(adata, design=design, epsilon=epsilon, n_comps=2)
    for latent, record in ((False, adata.uns["zinbwave"]), (True, adata.uns["zinbwave"]["latent"])):
        default = record["epsilon"] if latent else adata.n_vars
        expected = objective(adata.X, stored_model(adata, latent), epsilon or default)
        assert record["objective"] == pytest.approx(expected, rel=1e-6)
        assert record["converged"]
        assert record["trace"][-1] == record["objective"] > record["trace"][0]
        assert (np.diff(record["trace"]) >= 0).all()


def test_scipy_cannot_improve_the_fit(fitted):
    p = stored_model(fitted)
    moves = [("log_theta", slice(None))]
    moves += [(name, row) for name in ("beta_mu", "beta_pi", "gamma_mu", "gamma_pi") for row in (0, 33)]

    def loss(steps):
        moved = {name: values.copy() for name, values in p.items()}
        for (name, rows), step in zip(moves, steps, strict=True):
            moved[name][rows] += step
        return -objective(fitted.X, moved, fitted.n_vars)

    start = np.zeros(len(moves))
    assert loss(start) - optimize.minimize(loss, start, method="L-BFGS-B").fun < 0.02
    assert 2 < np.exp(p["log_theta"][0, 0]) < 3.3  # simulated with 3, and unmodelled effects


def test_very_overdispersed_zeros_are_not_taken_for_dropouts(monkeypatch):
    rng = np.random.default_rng(1)  # counts that have two optima
    theta = 0.02 * np.exp(rng.normal(0, 0.3, 400))
    means = np.exp(rng.normal(1, 2, 400) + rng.normal(0, 1, (140, 1)))
    adata = ad.AnnData(rng.poisson(rng.gamma(theta, means / theta)))
    sc.pp.filter_genes(adata, min_counts=1)
    both = zw.tl.fit_zinbwave(adata, n_comps=0, copy=True)
    monkeypatch.setattr(restart, "MAX_THETA", 1e-9)
    zw.tl.fit_zinbwave(adata, n_comps=0)
    assert objective(adata.X, stored_model(both), 1) > objective(adata.X, stored_model(adata), 1) + 50
    assert np.exp(stored_model(both)["log_theta"][0, 0]) == pytest.approx(0.02, rel=0.5)


def test_weights_are_posterior_probabilities(fitted):
    weights = fitted.layers["zinb_weights"]
    assert weights.dtype == np.float32
    assert (weights[fitted.X > 0] == 1).all()
    np.testing.assert_allclose(weights, zinb_weights(fitted.X, *predictors(stored_model(fitted))), rtol=1e-4)


def test_weights_at_the_extremes():
    rng = np.random.default_rng(0)
    means = np.r_[1e5, np.full(19, 0.1), np.exp(rng.normal(2, 1, 100))]
    adata = ad.AnnData(rng.negative_binomial(10, 10 / (10 + means), (90, 120)))
    adata.X[0, 0] = 0
    zw.tl.fit_zinbwave(adata, n_comps=0)
    weights = adata.layers["zinb_weights"]
    assert 0 < weights[0, 0] < 1e-10
    assert np.median(weights[:, 1:20][adata.X[:, 1:20] == 0]) > 0.95


def test_the_design_is_removed_from_the_embedding(adata):
    def explained(labels):
        embedding = adata.obsm["X_zinbwave"]
        known = np.column_stack([np.ones(len(embedding)), embedding])
        return stats.pearsonr(known @ np.linalg.lstsq(known, labels * 1.0)[0], labels).statistic ** 2

    batch, group = (adata.obs["batch"] == "x").to_numpy(), (adata.obs["group"] == "a").to_numpy()
    zw.tl.fit_zinbwave(adata, design="~ batch", n_comps=2)
    assert explained(batch) < 0.05 < 0.7 < explained(group)
    zw.tl.fit_zinbwave(adata, design="~ batch", latent_design="~ 1", n_comps=2)
    assert explained(batch) > 0.7


def test_units_and_the_first_level_do_not_matter(adata):
    other = adata.copy()
    other.obs["age"] = other.obs["age"] * -365 + 1e4
    other.obs["group"] = other.obs["group"].cat.reorder_categories(["c", "a", "b"])
    for each in (adata, other):
        zw.tl.fit_zinbwave(each, design="~ group + age", n_comps=0)
    assert adata.uns["zinbwave"]["objective"] == pytest.approx(other.uns["zinbwave"]["objective"], abs=0.01)
    assert np.abs(adata.layers["zinb_weights"] - other.layers["zinb_weights"]).max() < 1e-4


def test_latent_genes(adata):
    adata.var["highly_variable"] = chosen = np.arange(adata.n_vars) < 116
    alone = zw.tl.fit_zinbwave(adata[:, chosen].copy(), n_comps=2, latent_genes=None, copy=True)
    for genes in ("auto", "highly_variable", chosen, list(adata.var_names[chosen])):
        zw.tl.fit_zinbwave(adata, n_comps=2, latent_genes=genes)
        np.testing.assert_array_equal(stored(adata, "W", latent=True), stored(alone, "W", latent=True))
    assert adata.uns["zinbwave"]["n_genes"] == adata.n_vars


def test_a_cell_without_latent_counts_is_announced(adata):
    adata.X[7, :116] = 0
    with pytest.warns(UserWarning, match="no counts in the latent genes.*cell7"):
        zw.tl.fit_zinbwave(adata, n_comps=2, latent_genes=np.arange(adata.n_vars) < 116)
    assert np.isfinite(adata.obsm["X_zinbwave"]).all()


def test_constant_counts_give_an_announced_empty_embedding(adata):
    adata.X[:] = 5
    with pytest.warns(UserWarning, match="shrank 2 of the 2"):
        zw.tl.fit_zinbwave(adata, n_comps=2)
    assert np.abs(adata.obsm["X_zinbwave"]).max() < 1e-3


def test_a_fit_does_not_overwrite_a_test(tested):
    with pytest.raises(ValueError, match="holds a weighted test"):
        zw.tl.fit_zinbwave(tested, key_added="rank_genes_weighted")


def test_a_collapsed_embedding_is_announced(adata):
    with pytest.warns(UserWarning, match="shrank 2 of the 2 latent factors"):
        zw.tl.fit_zinbwave(adata, n_comps=2, epsilon=1e12)
    assert adata.obsm["X_zinbwave"].shape == (adata.n_obs, 2)


@pytest.mark.filterwarnings("ignore:The penalty shrank 1 of")
def test_a_signal_of_rank_one():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=90)
    adata = ad.AnnData(rng.poisson(np.exp(2 + np.outer(truth, rng.normal(0, 0.5, 120)))))
    zw.tl.fit_zinbwave(adata, n_comps=2)
    assert adata.obsm["X_zinbwave"].shape == (90, 2)
    assert abs(stats.pearsonr(stored(adata, "W", latent=True)[:, 0], truth).statistic) > 0.99
    assert abs(stats.spearmanr(adata.obsm["X_zinbwave"][:, 0], truth).statistic) > 0.99


def test_no_convergence_is_said_once(adata, monkeypatch):
    monkeypatch.setattr(wave_fit, "MAX_SWEEPS", 1)
    with pytest.warns(UserWarning, match="did not converge") as caught:
        zw.tl.fit_zinbwave(adata, n_comps=2)
    assert sum("did not converge" in str(each.message) for each in caught) == 1
    assert not adata.uns["zinbwave"]["converged"]
    assert len(adata.uns["zinbwave"]["trace"]) == 2


def test_keys_and_copies(adata, fitted):
    copied = zw.tl.fit_zinbwave(adata, n_comps=2, key_added="k", copy=True)
    assert_same(adata, simulate())
    assert_same(copied.X, adata.X)
    assert set(copied.uns) == {"k"}
    assert_same(copied.layers["k_weights"], fitted.layers["zinb_weights"])
    assert_same(copied.obsm["X_k"], fitted.obsm["X_zinbwave"])


def test_a_refit_leaves_nothing_stale(fitted):
    zw.tl.fit_zinbwave(fitted, n_comps=0, store_weights=False)
    assert "zinb_weights" not in fitted.layers
    assert set(fitted.obsm) == {"zinbwave_cells"}
    assert "latent" not in fitted.uns["zinbwave"]


def test_the_choice_of_layer_is_logged_and_stored(adata, monkeypatch):
    messages = []
    monkeypatch.setattr(sc.logging, "info", messages.append)
    adata.layers["counts"], adata.X = adata.X, np.log1p(adata.X)
    zw.tl.fit_zinbwave(adata, n_comps=0)
    assert adata.uns["zinbwave"]["params"]["layer"] == "counts"
    assert pd.Series(messages).str.contains("layers['counts']", regex=False).any()


def test_a_layer_that_multiplies_the_saved_file_is_announced(adata, monkeypatch):
    messages = []
    monkeypatch.setattr(_fit_zinbwave, "announce", messages.append)
    monkeypatch.setattr(_fit_zinbwave, "MIN_REPORTED_BYTES", 0)
    zw.tl.fit_zinbwave(adata, n_comps=0)  # these counts are dense
    adata.X *= np.random.default_rng(0).random(adata.shape) < 0.2
    zw.tl.fit_zinbwave(adata, n_comps=0, store_weights=False)
    assert not messages
    zw.tl.fit_zinbwave(adata, n_comps=0)
    assert len(messages) == 1
    assert "store_weights=False" in messages[0]
