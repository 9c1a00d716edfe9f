"""Formulas, contrasts, whole terms and splits."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import statsmodels.api as sm
from formulaic import model_matrix
from helpers import METHODS, N_MARKERS, assert_same, null_data, published
from scipy import stats

import zinbwave as zw

COMPARED = ["logfoldchanges", "lfc_se", "pvals", "pct_group", "pct_reference"]


@pytest.mark.parametrize(
    ("design", "contrast"),
    [
        ("~ batch + group", "group[T.c] - group[T.b]"),
        ("~ batch + group", [0, 0, -1, 1]),
        ("~ 0 + group + batch", "group[c] - group[b]"),
        ("~ group + batch", {"mine": "(2 * `group[T.c]` - 2 * group[T.b]) / 2"}),
    ],
)
def test_a_contrast_of_two_levels_is_the_test_of_those_groups(fitted, design, contrast):
    expected = published(fitted, "edger", groupby="group", groups="c", reference="b", covariates="batch")
    found = published(fitted, "edger", design=design, contrast=contrast)
    pd.testing.assert_frame_equal(found[COMPARED], expected[COMPARED], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("weights", [None, "zinb_weights"])
def test_each_score_takes_a_contrast_as_it_takes_groups(fitted, weights):
    fitted = fitted[fitted.obs["group"] != "c"].copy()
    tables = []
    for arguments in (
        {"groupby": "group", "groups": "a", "reference": "b", "design": "~ batch + group"},
        {"design": "~ batch + group", "contrast": "-group[T.b]"},
    ):
        zw.tl.rank_genes_weighted(fitted, clustered=False, weights=weights, **arguments)
        tables.append(zw.get.de_table(fitted).set_index("names").sort_index())
    np.testing.assert_allclose(tables[0]["logfoldchanges"], tables[1]["logfoldchanges"], atol=1e-4)
    assert np.isclose(tables[0]["scores"], tables[1]["scores"], rtol=0.1, atol=0.15).mean() > 0.95


@pytest.mark.parametrize(
    ("design", "contrast", "null"),
    [
        ("~ batch + bs(age, df=3)", None, "~ batch"),
        ("~ group * batch", "group", "~ batch"),
        ("~ 0 + group + age", "group", "~ age"),
        ("~ batch + group", "group[T.b], group[T.c]", "~ batch"),
        ("~ group * age", "group[T.c]:age", "~ group + age + I((group == 'b') * age)"),
    ],
)
def test_likelihood_ratios_against_statsmodels(adata, design, contrast, null):
    depth = adata.X.sum(1)
    table = published(
        adata, "edger", design=design, contrast=contrast, weights=None, test="lrt", size_factors=depth
    )
    for gene in (0, 50):
        family = sm.families.NegativeBinomial(alpha=table["dispersion"].iloc[gene])
        full, reduced = (
            sm.GLM(
                adata.X[:, gene], model_matrix(formula, adata.obs).to_numpy(float), family, np.log(depth)
            ).fit()
            for formula in (design, null)
        )
        ratio = 2 * (full.llf - reduced.llf)
        assert table["statistic"].iloc[gene] == pytest.approx(ratio, abs=1e-3)
        assert table["pvals"].iloc[gene] == pytest.approx(
            stats.chi2.sf(ratio, reduced.df_resid - full.df_resid), rel=1e-2
        )


@pytest.mark.parametrize(("method", "test"), [*((method, None) for method in METHODS), ("zinb", "both")])
def test_a_whole_term_finds_the_markers_whichever_level_is_first(fitted, method, test):
    tables = []
    for levels in ("abc", "cab"):
        fitted.obs["cell type"] = fitted.obs["group"].cat.reorder_categories(list(levels))
        zw.tl.rank_genes_weighted(
            fitted, design="~ batch + `cell type`", contrast="cell type", method=method, test=test
        )
        tables.append(zw.get.de_table(fitted, "cell type").set_index("names"))
    top = tables[0].head(N_MARKERS)
    assert set(top.index) == set(fitted.var_names[:N_MARKERS])
    assert top["logfoldchanges"].median() == pytest.approx(np.log2(6), abs=0.4)
    np.testing.assert_allclose(tables[1].loc[tables[0].index, "scores"], tables[0]["scores"], atol=0.02)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("twist", "design"), [("batch", "~ batch * label"), ("batch", "~ batch + age"), ("depth", "~ thirds")]
)
def test_calibration_holds_for_interactions_slopes_and_terms(twist, design, method):
    adata = null_data(twist)
    adata.obs["thirds"] = np.repeat(["a", "b", "c"], [45, 30, 15])
    zw.tl.fit_zinbwave(adata, n_comps=0)
    zw.tl.rank_genes_weighted(adata, design=design, method=method, sample_key=False)
    pvalues = zw.get.de_table(adata)["pvals"]
    assert (pvalues < 0.05).mean() == pytest.approx(0.05, abs=0.025)
    assert (pvalues < 0.001).sum() <= 6


@pytest.mark.parametrize("design", ["~ age", "~ bs(age, df=3)"])
def test_a_slope_can_be_as_significant_as_its_cells_allow(design):
    adata = null_data("plain", 200)
    adata.X[:, 0] = np.random.default_rng(0).poisson(20 * np.exp(adata.obs["age"] / 2))
    zw.tl.fit_zinbwave(adata, n_comps=0)
    zw.tl.rank_genes_weighted(adata, design=design)
    assert zw.get.de_table(adata).set_index("names").loc["0", "pvals"] < 1e-5


def test_rare_genes_get_bounded_fold_changes_along_a_spline():
    adata = null_data("plain", 200)
    adata.X[:, :50] *= np.random.default_rng(0).random((adata.n_obs, 50)) < 0.05
    zw.tl.fit_zinbwave(adata, n_comps=0)
    zw.tl.rank_genes_weighted(adata, design="~ bs(age, df=3)")
    assert zw.get.de_table(adata)["logfoldchanges"].max() < 30


def test_a_gene_that_one_level_barely_has_shows_no_interaction():
    """A small cell of the table without any count has no variance of its own."""
    rng, kind = np.random.default_rng(0), np.arange(600) < 300
    mean = np.exp(rng.normal(0, 1, 800)) * np.where(kind[:, None] & (np.arange(800) < 300), 0.02, 1)
    adata = ad.AnnData(rng.negative_binomial(2, 2 / (2 + mean)))
    adata.obs["kind"], adata.obs["label"] = kind, rng.random(600) < 0.25
    zw.tl.fit_zinbwave(adata, n_comps=0)
    zw.tl.rank_genes_weighted(adata, design="~ kind * label")
    assert zw.get.de_table(adata)["pvals_adj"].min() > 0.05


def test_a_slope_is_per_unit(fitted):
    fitted.obs["days"] = fitted.obs["age"] * 365 + 1e6
    years, days = (published(fitted, "zinb", design=f"~ group + {name}") for name in ("age", "days"))
    np.testing.assert_allclose(days["logfoldchanges"] * 365, years["logfoldchanges"], atol=1e-4)
    np.testing.assert_allclose(days["pvals"], years["pvals"], atol=5e-3)


def test_several_contrasts_are_each_tested_saved_and_plotted(fitted, tmp_path):
    fitted.obs["group"] = fitted.obs["group"].cat.rename_categories(["a", "CD4+/CD25 T", "$x$"])
    contrasts = ["group[T.CD4+/CD25 T]", "group[T.$x$] - group[T.CD4+/CD25 T]", "group"]
    zw.tl.rank_genes_weighted(fitted, design="~ group", contrast=contrasts, method="edger", calibrate=False)
    fitted.write_h5ad(tmp_path / "saved.h5ad")
    saved = ad.read_h5ad(tmp_path / "saved.h5ad")
    assert list(zw.get.de_table(saved)["group"].unique()) == contrasts
    assert len(sc.get.rank_genes_groups_df(saved, "group", key="rank_genes_weighted")) == fitted.n_vars
    sc.pl.rank_genes_groups(saved, key="rank_genes_weighted", show=False)
    assert len(zw.pl.bcv(saved, compare=True, show=False)) == 2
    alone = published(fitted, "edger", design="~ group", contrast=contrasts[1])
    np.testing.assert_allclose(
        zw.get.de_table(saved, contrasts[1])["pvals"].sort_values(), alone["pvals"].sort_values()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"design": "~ batch + plate + group"}, "'plate', 'group' cannot be told apart"),
        ({"design": "~ plate + group", "groupby": "group"}, "confounded with 'plate'"),
        ({"design": "~ group", "contrast": "group[T.d]"}, r"'Intercept', 'group\[T.b\]'"),
        ({"design": "~ group", "contrast": [1, -1]}, "a number, not all 0, to each"),
        ({"design": "~ group", "contrast": "Intercept"}, "not a difference"),
        ({"design": "~ group", "contrast": "group[T.b] = 1"}, "constant"),
        ({"design": "~ 0 + age"}, "needs an intercept"),
        ({"design": "~ batch * group", "groupby": "group"}, "name a `contrast`"),
        ({"groupby": "group", "contrast": "group"}, "goes with a formula"),
        ({"design": "~ group", "reference": "a"}, "`groupby`"),
        ({"groupby": "group", "independent_filtering": 5}, "between 0 and 1"),
        ({"groupby": "group", "split_by": "plate"}, "No level of 'plate' can be tested"),
    ],
)
def test_errors(fitted, arguments, message):
    fitted.obs["plate"] = fitted.obs["group"].cat.rename_categories(list("pqr"))
    before = fitted.copy()
    with pytest.raises(ValueError, match=message):
        zw.tl.rank_genes_weighted(fitted, **arguments)
    assert_same(fitted, before)


def test_a_split_is_the_test_of_its_cells(fitted, tmp_path):
    zw.tl.rank_genes_weighted(fitted, "group", split_by="batch")
    fitted.write_h5ad(tmp_path / "saved.h5ad")
    saved, part = ad.read_h5ad(tmp_path / "saved.h5ad"), fitted[fitted.obs["batch"] == "y"].copy()
    zw.tl.rank_genes_weighted(part, "group", groups="b")
    found, expected = zw.get.de_table(saved, "b", split="y"), zw.get.de_table(part)
    pd.testing.assert_frame_equal(found[COMPARED], expected[COMPARED])
    sc.pl.rank_genes_groups_dotplot(saved, key="rank_genes_weighted", n_genes=2, dendrogram=False, show=False)
    assert zw.pl.bcv(saved, split="y", show=False).get_title() == "Weighted, by group, in y"


def test_a_split_that_lacks_the_baseline_is_skipped(fitted):
    fitted = fitted[(fitted.obs["batch"] == "x") | (fitted.obs["group"] != "a")].copy()
    with pytest.warns(UserWarning, match="skipped in 'y'.*lacks a level"):
        table = published(fitted, "edger", design="~ group", contrast="group[T.c]", split_by="batch")
    assert set(table["split"]) == {"x"}


@pytest.mark.parametrize("method", ["edger", "deseq2"])
def test_under_an_interaction_a_coefficient_compares_the_baseline_cells(fitted, method):
    fitted.X[(fitted.obs["batch"] == "x") & (fitted.obs["group"] == "b"), -1] = 0
    gene = published(fitted, method, design="~ batch * group", contrast="group[T.b]", weights=None).iloc[-1]
    assert gene["logfoldchanges"] < -4
    assert gene["pct_group"] == 0


def test_a_split_that_lacks_an_interacting_baseline_is_skipped(fitted):
    fitted.obs["site"] = np.where((fitted.obs["group"] == "a") | (np.arange(90) % 4 < 2), "all", "without a")
    with pytest.warns(UserWarning, match="skipped in 'without a'"):
        published(fitted, "edger", design="~ group * batch", contrast="batch[T.y]", split_by="site")


def test_numbered_labels_are_pointed_out(fitted):
    fitted.obs["plate"] = np.arange(90) % 4
    with pytest.warns(UserWarning, match="gets one slope"):
        published(fitted, "edger", groupby="group", groups="a", covariates="plate")


def test_named_layers_that_saw_the_labels(adata):
    null = null_data("plain")
    zw.tl.fit_zinbwave(null, n_comps=0, design="~ label")
    zw.tl.rank_genes_weighted(null, "label", groups="a", method="edger", weights="zinb_weights")
    assert (zw.get.de_table(null)["pvals"] < 0.05).mean() == pytest.approx(0.05, abs=0.02)
    assert list(null.uns["rank_genes_weighted"]["params"]["weights_share"]) == [1]
    zw.tl.fit_zinger(adata, design="~ group")
    with pytest.warns(UserWarning, match="fitted with 'group' in its design"):
        zw.tl.rank_genes_weighted(adata, "group", groups="a", weights="zinger_weights")


def test_a_covariate_may_be_a_timestamp(adata):
    adata.obs["time"] = 1.7e9 + 1e4 * adata.obs["age"]
    tables = []
    for name in ("age", "time"):
        zw.tl.rank_genes_weighted(
            adata, design=f"~ {name} + group", method="edger", calibrate=False, weights=None
        )
        tables.append(zw.get.de_table(adata).set_index("names")["scores"].sort_index())
    pd.testing.assert_series_equal(*tables, rtol=1e-3, atol=1e-3)
