"""What is made from a fit: the choice of rank, fitted values, residuals and projections."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, edger
from scipy import special, stats
from wave_helpers import DATA, correlation, explained, log_pmf, predictor, simulate_wave, small_case, stored

import zinbwave as zw


@pytest.fixture(scope="module")
def _small():
    return zw.tl.fit_zinbwave(small_case(), n_comps=2, epsilon=120, copy=True)


@pytest.fixture
def small(_small):
    return _small.copy()


def from_r(name):
    """For the first ten genes."""
    return pd.read_csv(DATA / "wave_values.csv.gz")[name].to_numpy().reshape(10, -1).T


def test_the_criteria_find_the_true_rank_and_match_separate_fits(tmp_path):
    adata = simulate_wave(n_comps=2)
    zw.tl.choose_n_comps(adata, [3, 0, 2], criterion="bic")
    adata.write_h5ad(tmp_path / "saved.h5ad")
    record = ad.read_h5ad(tmp_path / "saved.h5ad").uns["choose_n_comps"]
    table = record["table"].set_index("n_comps")
    assert record["best"] == {"aic": 2, "bic": 2}
    assert record["n_comps"] == 2
    r = pd.read_csv(DATA / "wave_objectives.csv", index_col=0)["n_parameters"]
    assert table.loc[[0, 2], "n_parameters"].to_list() == r[["plain", "latent"]].to_list()

    zw.tl.fit_zinbwave(adata, n_comps=2, epsilon=120)
    separate = adata.uns["zinbwave"]["loglik"], adata.uns["zinbwave"]["latent"]["loglik"]
    np.testing.assert_allclose(table.loc[[0, 2], "loglik"], separate, rtol=1e-4)
    np.testing.assert_allclose(table["aic"], 2 * table["n_parameters"] - 2 * table["loglik"])
    np.testing.assert_allclose(table["bic"] - table["aic"], (np.log(90) - 2) * table["n_parameters"])


@pytest.mark.parametrize(("rank", "epsilon"), [(0, None), (1, None), (1, 120)])
def test_held_out_entries_find_the_true_rank(rank, epsilon):
    adata = simulate_wave(n_comps=rank)
    zw.tl.choose_n_comps(adata, range(3), epsilon=epsilon)
    assert adata.uns["choose_n_comps"]["n_comps"] == rank


@pytest.mark.parametrize(
    ("ranks", "message"),
    [(5, "two or more"), ([2, 2], "two or more"), ([1, -1], "whole number"), ([1, 90], "below")],
)
def test_bad_ranks(adata, ranks, message):
    with pytest.raises(ValueError, match=message):
        zw.tl.choose_n_comps(adata, ranks)


@pytest.mark.parametrize("latent", [False, True])
def test_fitted_values_and_residuals_follow_their_formulas(small, latent):
    mu, pi = np.exp(predictor(small, "mu", latent)), special.expit(predictor(small, "pi", latent))
    for kind, expected in (("mu", mu), ("pi", pi), ("mean", (1 - pi) * mu)):
        table = zw.get.fitted(small, ["gene7", "gene2"], kind=kind, latent=latent)
        np.testing.assert_allclose(table, expected[:, [7, 2]], rtol=1e-5)

    theta = np.exp(stored(small, "log_theta", latent).T)
    best = stats.nbinom.logpmf(small.X, theta, theta / (theta + small.X))
    zw.pp.residuals(small, latent=latent, kind="deviance")
    expected = np.sign(small.X - (1 - pi) * mu) * np.sqrt(2 * (best - log_pmf(small, latent)))
    np.testing.assert_allclose(small.layers["zinb_residuals"], expected, atol=1e-4)

    nb = stats.nbinom(theta, theta / (theta + mu))
    variance = (1 - pi) * (nb.var() + mu**2) - ((1 - pi) * mu) ** 2
    zw.pp.residuals(small, latent=latent)
    expected = ((small.X - (1 - pi) * mu) / np.sqrt(variance)).clip(-10, 10)
    np.testing.assert_allclose(small.layers["zinb_residuals"], expected, atol=1e-4)


def test_residuals_of_low_counts_do_not_follow_depth():
    rng = np.random.default_rng(0)
    log_depth = rng.normal(0, 0.8, 90)
    adata = ad.AnnData(rng.poisson(np.exp(log_depth[:, None] + rng.normal(-1, 0.5, 120))))
    zw.tl.fit_zinbwave(adata, n_comps=0)
    zw.pp.residuals(adata)
    for cells in (log_depth < -0.4, log_depth > 0.4):
        residuals = adata.layers["zinb_residuals"][cells]
        assert abs(residuals.mean()) < 0.05  # deviance residuals average about -0.25 here
        assert 0.8 < residuals.std() < 1.1
    with pytest.raises(ValueError, match="`saturated` belongs to"):
        zw.pp.residuals(adata, kind="pearson", saturated=False)


@pytest.mark.parametrize("n_comps", [0, 2])
def test_imputation_fills_dropouts_and_invents_no_markers(n_comps):
    rng = np.random.default_rng(0)
    mu = np.outer(np.exp(rng.normal(0, 0.3, 90)), np.full(120, 20.0))
    mu[30:, :30] = 0.02
    adata = ad.AnnData(rng.negative_binomial(8, 8 / (8 + mu)) * (rng.random(mu.shape) > 0.3))
    zw.tl.fit_zinbwave(adata, n_comps=n_comps)
    imputed, dropped = zw.get.fitted(adata, kind="imputed").to_numpy(), (adata.X == 0) & (mu > 1)
    np.testing.assert_array_equal(imputed[adata.X > 0], adata.X[adata.X > 0])
    assert (
        imputed[30:, :30].mean()
        < 0.2
        < 5
        < zw.get.fitted(adata, kind="imputed_r").to_numpy()[30:, :30].mean()
    )
    assert np.median(imputed[dropped] / mu[dropped]) == pytest.approx(1, abs=0.15)


def test_residuals_and_imputed_values_are_those_of_r(small):
    for name, latent in (("residuals", False), ("latent_residuals", True)):
        zw.pp.residuals(small, latent=latent, saturated=False)
        assert np.median(np.abs(small.layers["zinb_residuals"][:, :10] - from_r(name))) < 0.005
    imputed, positive = zw.get.fitted(small, kind="imputed_r").to_numpy(), small.X > 0
    np.testing.assert_array_equal(imputed[positive], small.X[positive])
    np.testing.assert_allclose(imputed[:, :10], from_r("imputed"), rtol=0.02, atol=0.05)
    np.testing.assert_array_equal(zw.get.fitted(small, kind="weights"), small.layers["zinb_weights"])


def test_latent_values_reach_genes_outside_the_latent_model_and_empty_genes():
    adata, outside = simulate_wave(n_comps=2), np.arange(120) >= 113
    adata.X[:, 0] = 0
    zw.tl.fit_zinbwave(adata, n_comps=2, latent_genes=~outside)
    mu = zw.get.fitted(adata, outside, latent=True)
    assert correlation(np.log(mu), np.log(adata.layers["mu"][:, outside])) > 0.97
    logit_pi = special.logit(zw.get.fitted(adata, outside, kind="pi", latent=True).to_numpy(float))
    assert np.ptp(logit_pi - logit_pi[:, :1], axis=0).max() < 1e-3  # no factors, as in the latent model
    for kind, value in (("mu", 0), ("pi", 0), ("weights", 1), ("imputed", 0)):
        assert (zw.get.fitted(adata, "gene0", kind=kind)["gene0"] == value).all()
    for latent, least, most in ((False, 0.15, 1), (True, 0, 0.03)):
        zw.pp.residuals(adata, latent=latent)
        residuals = adata.layers["zinb_residuals"]
        assert not residuals[:, 0].any()
        assert least < np.mean([explained(gene, adata.obsm["W"]) for gene in residuals[:, 1:].T]) < most


def test_values_follow_slicing_and_refuse_what_they_cannot_give(small):
    whole = zw.get.fitted(small, latent=True)
    pd.testing.assert_frame_equal(zw.get.fitted(small[::-2, 5:9], latent=True), whole.iloc[::-2, 5:9])
    with pytest.raises(KeyError, match="not in `var_names`: 'CD4'"):
        zw.get.fitted(small, "CD4")
    with pytest.raises(ValueError, match="`kind` must be one of"):
        zw.get.fitted(small, kind="theta")
    small.layers["counts"] = small.X
    with pytest.raises(ValueError, match="would overwrite the counts"):
        zw.pp.residuals(small, key_added="counts")
    zw.tl.fit_zinbwave(small, n_comps=0)
    with pytest.raises(ValueError, match="needs latent factors"):
        zw.pp.residuals(small, latent=True)


@pytest.mark.parametrize(
    "arguments",
    [
        {"design": "~ batch"},
        {"gene_design": "~ gc", "weights_from": "latent"},
        {"gene_design": "~ 0", "offset": "log_depth", "zero_offset": "dropout", "weights_from": "latent"},
    ],
    ids=["design", "gene_design", "offsets"],
)
def test_fitted_cells_project_onto_themselves(arguments):
    reference = zw.tl.fit_zinbwave(small_case(), n_comps=2, copy=True, **arguments)
    before, cells = reference.copy(), (reference.obs["batch"] == "y").to_numpy()
    new = small_case()[cells, ::-1].copy()  # one level of the design, and the genes in another order
    zw.tl.project(new, reference)
    assert_same(reference, before)
    np.testing.assert_allclose(new.obsm["X_zinbwave"], reference.obsm["X_zinbwave"][cells], atol=0.005)
    np.testing.assert_allclose(
        new.layers["zinb_weights"], reference.layers["zinb_weights"][cells, ::-1], atol=0.02
    )
    assert new.uns["zinbwave"]["loglik"] == pytest.approx(log_pmf(new).sum(), rel=1e-6)


def test_dotted_names_and_transforms_are_projected():
    def named():
        adata = small_case()
        adata.obs["orig.ident"], adata.var["gc.content"] = adata.obs["batch"], adata.var["gc"]
        return adata

    arguments = {"design": "~ orig.ident + scale(dropout)", "gene_design": "~ gc.content"}
    reference, new = zw.tl.fit_zinbwave(named(), n_comps=0, copy=True, **arguments), named()
    zw.tl.project(new, reference)
    np.testing.assert_allclose(new.layers["zinb_weights"], reference.layers["zinb_weights"], atol=0.02)


def test_new_cells_and_new_genes_are_placed_and_can_be_saved_and_tested(tmp_path):
    both = simulate_wave(180, n_comps=2)
    reference, new = both[:90, 4:].copy(), both[90:, :-3].copy()
    zw.tl.fit_zinbwave(reference, n_comps=2)
    reference.write_h5ad(tmp_path / "reference.h5ad")
    zw.tl.project(new, ad.read_h5ad(tmp_path / "reference.h5ad"))
    factors = np.vstack([stored(each, "W", latent=True) for each in (reference, new)])
    assert explained(both.obsm["W"], factors) > 0.95
    together = np.vstack([reference.obsm["X_zinbwave"], new.obsm["X_zinbwave"]])
    assert explained(factors, together) > 0.75

    new.write_h5ad(tmp_path / "new.h5ad")
    new = ad.read_h5ad(tmp_path / "new.h5ad")
    means = zw.get.fitted(new, kind="mean").to_numpy()
    np.testing.assert_allclose(means[:, :4].mean(0), new.X[:, :4].mean(0), rtol=0.15)
    assert edger(new, "batch")["pvals"].notna().all()
    with pytest.raises(ValueError, match="itself projected"):
        zw.tl.project(reference, new)


def test_projection_refuses_what_the_reference_cannot_describe():
    reference = zw.tl.fit_zinbwave(small_case(), design="~ batch", n_comps=0, copy=True)

    def refused(new, message, **arguments):
        with pytest.raises((ValueError, KeyError), match=message):
            zw.tl.project(new, reference, **arguments)
        assert not new.uns

    new = small_case()
    refused(new, "fitted without `offset`", offset="log_depth")
    new.obs["batch"] = ["z", *new.obs["batch"][1:]]
    refused(new, "no effects for 1 rows of `obs`.*'cell0'")
    del new.obs["batch"]
    refused(new, "no column 'batch'")
    new = small_case()
    new.X[3] = 0
    refused(new, "no counts in the reference's genes: 'cell3'")
    new.var_names = new.var_names.str.upper()
    refused(new, "0 of the 120 genes")


def test_a_cell_whose_zero_intercept_is_flat_has_converged():
    cells = zw.datasets.pbmc700()
    reference, new = cells[:600].copy(), cells[600:].copy()
    zw.tl.fit_zinbwave(reference)
    zw.tl.project(new, reference)
    assert new.uns["zinbwave"]["latent"]["converged"]
