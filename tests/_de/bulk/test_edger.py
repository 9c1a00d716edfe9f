"""The weighted GLM and edgeR's tests, against statsmodels, SciPy and results kept from R."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import N_MARKERS, dense, edger, kept_from_r, published
from scipy import sparse, stats

import zinbwave as zw
from zinbwave._matrix.counts import Counts
from zinbwave._models.size_factors import tmm_factors


@pytest.mark.parametrize("covariate", ["group", "batch", "age"])
@pytest.mark.parametrize("weighting", ["none", "zeros", "fractional"])
def test_against_r(weighting, covariate):
    counts, weights = kept_from_r("counts").to_numpy(), kept_from_r("weights").to_numpy()
    adata = ad.AnnData(counts, obs=kept_from_r("cells").rename(index=str))
    adata.layers["fractional"], adata.layers["zeros"] = weights, np.where(counts > 0, 1, weights)
    r = kept_from_r("results").set_index(["weighting", "covariate"]).sort_index().loc[weighting, covariate]
    for test in ["lrt"] if weighting == "none" else ["lrt", "f"]:
        ours = edger(
            adata,
            groups="c",
            reference="a",
            covariates=[] if covariate == "group" else [covariate],
            weights=None if weighting == "none" else weighting,
            test=test,
        )
        ours = ours.loc["c"].loc[adata.var_names]
        np.testing.assert_allclose(ours["dispersion"], r["dispersion"], rtol=0.005)
        np.testing.assert_allclose(ours["logfoldchanges"], r["logfoldchanges"], atol=0.003)
        np.testing.assert_allclose(ours["log_cpm"], r["log_cpm"], atol=0.003)
        np.testing.assert_allclose(np.log10(ours["pvals"]), np.log10(r[test]), atol=0.003, rtol=0.005)


def test_tmm_against_r():
    counts = Counts(sparse.csr_array(kept_from_r("counts").to_numpy()))
    np.testing.assert_allclose(tmm_factors(counts), kept_from_r("cells")["tmm"], rtol=1e-6)


def test_tmm_when_cells_share_no_gene_with_the_reference():
    rng = np.random.default_rng(0)
    counts = np.kron(np.eye(6, dtype=int), np.ones((5, 20), int)) * rng.poisson(20, (30, 120))
    factors = tmm_factors(Counts(sparse.csr_array(counts)))
    assert ((factors > 0.8) & (factors < 1.25)).all()


@pytest.mark.parametrize("covariate", ["batch", "age"])
def test_likelihood_ratio_against_statsmodels(fitted, covariate):
    fitted.obs["depth"] = fitted.X.sum(1)
    ours = edger(fitted, groups="a", covariates=[covariate], test="lrt", size_factors="depth").loc["a"]
    known = sm.add_constant(pd.get_dummies(fitted.obs[[covariate]], drop_first=True, dtype=float))
    for gene in fitted.var_names[::15]:
        null, full = (
            sm.GLM(
                fitted[:, gene].X.ravel(),
                design,
                sm.families.NegativeBinomial(alpha=ours.loc[gene, "dispersion"]),
                exposure=fitted.obs["depth"],
                var_weights=dense(fitted[:, gene].layers["zinb_weights"]).ravel().astype(float),
            ).fit(tol=1e-12)
            for design in (known, known.assign(a=(fitted.obs["group"] == "a") * 1.0))
        )
        row = ours.loc[gene]
        assert row["statistic"] == pytest.approx(null.deviance - full.deviance, abs=1e-4)
        assert row["pvals"] == pytest.approx(stats.chi2.sf(row["statistic"], 1), rel=1e-6, abs=0)
        # Fold changes have a prior count of 0.125, which statsmodels lacks.
        assert row["logfoldchanges"] == pytest.approx(full.params["a"] / np.log(2), rel=0.1, abs=0.02)
        assert row["lfc_se"] == pytest.approx(full.bse["a"] / np.log(2), rel=0.1)


def test_planted_markers_come_first(tested):
    top = zw.get.de_table(tested, "a").head(N_MARKERS)
    assert set(top["names"]) == set(tested.var_names[:N_MARKERS])
    background = zw.get.de_table(tested, "a")["logfoldchanges"].median()
    assert top["logfoldchanges"].median() - background == pytest.approx(np.log2(6), abs=0.4)


def test_descriptive_columns(tested, table):
    rows, seen = table.loc["b"].loc[tested.var_names], tested.X > 0
    inside = (tested.obs["group"] == "b").to_numpy()
    np.testing.assert_allclose(rows["pct_group"], seen[inside].mean(0))
    np.testing.assert_allclose(rows["pct_reference"], seen[~inside].mean(0))
    np.testing.assert_allclose(rows["n_effective"], tested.layers["zinb_weights"].sum(0), rtol=1e-5)
    np.testing.assert_allclose(rows["pvals_adj"], stats.false_discovery_control(rows["pvals"]))
    np.testing.assert_allclose(
        rows["scores"], np.sign(rows["logfoldchanges"]) * stats.norm.isf(rows["pvals"] / 2)
    )


def test_rest_is_all_other_cells_pooled(fitted, table):
    fitted.obs["two"] = np.where(fitted.obs["group"] == "a", "a", "other")
    two = edger(fitted, "two")
    pd.testing.assert_frame_equal(two.loc["a"], table.loc["a"], atol=1e-5)
    np.testing.assert_allclose(two.loc["other", "scores"], -two.loc["a", "scores"])
    np.testing.assert_allclose(two.loc["other", "pct_group"], two.loc["a", "pct_reference"])


def test_the_layer_and_the_parameters_give_the_same_weights(fitted, table):
    pd.testing.assert_frame_equal(edger(fitted, weights="zinb_weights"), table, rtol=1e-3, atol=1e-4)
    del fitted.layers["zinb_weights"]
    pd.testing.assert_frame_equal(edger(fitted), table)


def test_mask_var_changes_only_the_adjustment(fitted, table):
    genes = list(fitted.var_names[5:40])
    masked = edger(fitted, mask_var=genes).loc["a"]
    assert set(masked.index) == set(genes)
    np.testing.assert_allclose(masked["pvals"], table.loc["a"].loc[masked.index, "pvals"])
    np.testing.assert_allclose(masked["pvals_adj"], stats.false_discovery_control(masked["pvals"]))


def test_covariates_are_inherited_from_the_fit(adata):
    zw.tl.fit_zinbwave(adata, design="~ batch + group", n_comps=0)
    inherited = edger(adata, groups="a")
    pd.testing.assert_frame_equal(inherited, edger(adata, groups="a", covariates="batch"), atol=1e-5)
    assert (inherited["scores"] - edger(adata, groups="a", covariates=[])["scores"]).abs().max() > 0.1


def test_a_covariate_may_be_in_obsm_and_in_any_units(fitted):
    fitted.obsm["seconds"] = sparse.csr_matrix(fitted.obs[["age"]].to_numpy() * 3e7 + 1e9)
    in_years, in_seconds = (edger(fitted, groups="a", covariates=name) for name in ("age", "seconds"))
    pd.testing.assert_frame_equal(in_years, in_seconds, atol=1e-5)


@pytest.mark.parametrize("test", ["f", "lrt"])
def test_too_little_weight_gives_no_p_value(adata, test):
    adata.layers["own"] = np.ones(adata.shape)
    adata.layers["own"][:, 20] = 0.01
    adata.layers["own"][:, 21] = 0
    rows = edger(adata, weights="own", test=test, groups="a").loc["a"]
    light = rows.loc[["gene20", "gene21"]]
    assert (light["status"] == "too few effective cells").all()
    assert light[["pvals", "pvals_adj"]].isna().all(axis=None)
    assert (light["scores"] == 0).all()
    rest = rows.drop(light.index)
    np.testing.assert_allclose(rest["pvals_adj"], stats.false_discovery_control(rest["pvals"]))


def test_a_gene_that_is_off_outside_one_group(adata):
    inside = (adata.obs["group"] == "b").to_numpy()
    adata.X[:, 20] = inside * np.random.default_rng(0).poisson(50, adata.n_obs)
    unweighted = edger(adata, weights=None).loc["b"]
    assert unweighted["scores"].idxmax() == "gene20"
    assert 5 < unweighted.loc["gene20", "logfoldchanges"] < 15

    zw.tl.fit_zinbwave(adata, n_comps=0)
    weighted = edger(adata).xs("gene20", level="names")
    assert weighted["status"].to_list() == [
        f"weights collapsed in {side}" for side in ("group", "reference", "group")
    ]
    assert np.isfinite(weighted[["scores", "logfoldchanges"]]).all(axis=None)


def test_a_gene_absent_from_one_batch_is_tested(adata):
    adata.X[(adata.obs["batch"] == "x").to_numpy(), 0] = 0
    row = edger(adata, weights=None, covariates="batch", groups="a").loc["a", "gene0"]
    assert row["status"] == "ok"
    assert row["pvals"] < 0.01
    assert row["logfoldchanges"] > 1


def test_six_zero_cells_are_weak_evidence():
    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(2, 2 / (2 + np.exp(rng.normal(1, 0.7, 40))), (4102, 40))
    counts[:, 0] = rng.negative_binomial(2, np.sqrt(0.46), 4102)
    counts[:6, 0] = 0
    adata = ad.AnnData(counts)
    adata.obs["group"] = np.where(np.arange(4102) < 6, "few", "many")
    zw.tl.fit_zinbwave(adata, n_comps=0)
    for method in ("edger", "deseq2", "voom"):
        assert 0.001 < published(adata, method, groupby="group", groups="few").loc["0", "pvals"] < 0.05, (
            method
        )
