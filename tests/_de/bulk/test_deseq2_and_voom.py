"""DESeq2 and voom, against results kept from R, statsmodels and SciPy."""

import anndata as ad
import numpy as np
import pytest
from helpers import N_MARKERS, kept_from_r, published
from scipy import sparse, stats

import zinbwave as zw
from zinbwave._de.bulk.deseq2_dispersion import _prior_variance
from zinbwave._de.shrinkage import shrunken

QUESTIONS = {
    "coefficient": ("~ batch + group", "group[T.c]"),
    "term": ("~ batch + group", "group"),
    "slope": ("~ batch + age", "age"),
    "interaction": ("~ batch * group", "batch:group"),
}
ENGINES = [("edger", "f"), ("edger", "ql"), ("deseq2", "lrt"), ("deseq2", "wald"), ("voom", "t")]


@pytest.fixture
def small():
    adata = ad.AnnData(kept_from_r("counts").to_numpy(), obs=kept_from_r("cells").rename(index=str))
    adata.layers["fractional"] = kept_from_r("weights").to_numpy()
    return adata


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize("weighting", ["none", "fractional"])
def test_against_r(small, weighting, question):
    r = kept_from_r("bulk").query("weighting == @weighting and question == @question")
    design, contrast = QUESTIONS[question]
    for name, method, test, tolerance in [
        ("voom", "voom", None, 0.003),
        ("lrt", "edger", "lrt", 0.01),
        ("deseq2", "deseq2", None, 0.03),
    ]:
        weights = None if weighting == "none" else weighting
        ours = published(small, method, design=design, contrast=contrast, test=test, weights=weights)
        close = np.isclose(np.log10(ours["pvals"]), np.log10(r[name]), tolerance, tolerance)
        assert close.mean() >= 0.98, name
    assert np.isclose(ours["dispersion"], r["dispersion"], rtol=0.03).mean() >= 0.98
    if question in ("coefficient", "slope"):
        assert np.isclose(ours["logfoldchanges"], r["logfoldchanges"], 0.005, 0.001).mean() >= 0.98
        assert np.isclose(ours["lfc_se"], r["lfc_se"], rtol=0.02).mean() >= 0.98


def test_wald_is_a_t_test_on_the_weights(fitted):
    table = published(fitted, "deseq2", groupby="group", groups="a", test="wald")
    expected = 2 * stats.t.sf(np.abs(table["logfoldchanges"] / table["lfc_se"]), table["n_effective"] - 2)
    np.testing.assert_allclose(table["pvals"], expected, rtol=1e-6)
    np.testing.assert_allclose(table["n_effective"], fitted.layers["zinb_weights"].sum(0), rtol=1e-4)


def test_unweighted_wald_has_a_normal_reference(small):
    r = kept_from_r("bulk").query("weighting == 'none' and question == 'coefficient'")
    table = published(
        small, "deseq2", design="~ batch + group", contrast="group[T.c]", test="wald", weights=None
    )
    expected = 2 * stats.norm.sf(np.abs(r["logfoldchanges"] / r["lfc_se"]))
    assert np.isclose(np.log10(table["pvals"]), np.log10(expected), 0.03, 0.01).mean() >= 0.98


@pytest.mark.parametrize(("method", "test"), ENGINES)
def test_awkward_genes(fitted, method, test):
    """One is off outside a group, one is absent from a batch, and one has next to no weight."""
    fitted.X[:, -1] = np.where(fitted.obs["group"] == "a", 50, 0)
    fitted.X[fitted.obs["batch"] == "x", 0] = 0
    fitted.X[:, -2] = np.arange(fitted.n_obs) == 5
    weights = np.ones(fitted.shape)
    weights[:, -2] = np.where(fitted.X[:, -2], 1, 1e-3)
    fitted.layers["own"] = weights
    table = published(
        fitted, method, groupby="group", groups="a", covariates=["batch"], weights="own", test=test
    )
    assert 3 < table["logfoldchanges"].iloc[-1] < 40
    assert table["pvals"].iloc[-1] < (1 if test == "wald" else 1e-10)
    assert table["logfoldchanges"].iloc[0] > 0
    assert table["status"].iloc[0] == "ok"
    assert table["status"].iloc[-2] == "too few effective cells"
    assert table[["pvals", "pvals_adj"]].iloc[-2].isna().all()


@pytest.mark.parametrize("method", ["deseq2", "voom"])
def test_markers_lead_and_the_plot_draws_the_stored_values(fitted, method):
    zw.tl.rank_genes_weighted(fitted, "group", groups="a", method=method)
    table = zw.get.de_table(fitted)
    assert set(table["names"][:N_MARKERS]) == set(fitted.var_names[:N_MARKERS])
    weighted = zw.pl.bcv(fitted, group="a", show=False)
    expected = table["dispersion"] ** (0.25 if method == "voom" else 0.5)
    np.testing.assert_allclose(np.sort(weighted.collections[0].get_offsets()[:, 1]), np.sort(expected))


def test_size_factors(small):
    for method, expected in {
        "poscounts": kept_from_r("poscounts")["poscounts"].to_numpy(),
        "tmm": small.obs["tmm"].to_numpy() * small.X.sum(1),
        "totals": small.X.sum(1),
    }.items():
        zw.pp.size_factors(small, method)
        np.testing.assert_allclose(small.obs["size_factors"], expected / stats.gmean(expected), rtol=1e-6)
    zw.pp.size_factors(small, "poscounts")
    given, estimated = (
        published(small, "deseq2", design="~ group", weights=None, size_factors=factors)
        for factors in ("size_factors", None)
    )
    np.testing.assert_allclose(given["pvals"], estimated["pvals"], rtol=1e-6)


def test_filter_genes(small):
    expected = (small.X >= 10).sum(0) >= 12
    small.X = sparse.csc_matrix(small.X)
    zw.pp.filter_genes(small, min_counts=10, min_cells=12, key_added="kept")
    np.testing.assert_array_equal(small.var["kept"], expected)
    zw.pp.filter_genes(small, min_counts=10, min_cells=12)
    assert 0 < small.n_vars == expected.sum() < len(expected)
    with pytest.raises(ValueError, match="No gene has"):
        zw.pp.filter_genes(small, min_cells=100)


def test_shrinkage_comes_near_the_oracle_and_changes_no_p_value(fitted):
    rng = np.random.default_rng(0)
    true, errors = rng.normal(0, 1, 8000), rng.uniform(0.2, 2, 8000)
    seen = rng.normal(true, errors)
    mean, spread = shrunken(seen, errors, seen / errors)
    assert np.abs(mean - seen / (1 + errors**2)).mean() < 0.05
    assert np.abs(spread - errors / np.sqrt(1 + errors**2)).mean() < 0.05

    plain, shrunk = (
        published(fitted, "deseq2", groupby="group", groups="a", shrink_lfc=on) for on in (False, True)
    )
    kept = shrunk["logfoldchanges"] / plain["logfoldchanges"]
    assert kept[:N_MARKERS].min() > 0.85 > 0.6 > kept[N_MARKERS:].median()
    np.testing.assert_array_equal(plain["pvals"], shrunk["pvals"])


def test_the_prior_variance_is_recovered_on_few_df():
    rng = np.random.default_rng(0)
    residuals = np.log(rng.chisquare(2, 20_000) / 2) + rng.normal(0, np.sqrt(0.8), 20_000)
    assert _prior_variance(residuals, np.nan, 2) == pytest.approx(0.8, abs=0.08)
