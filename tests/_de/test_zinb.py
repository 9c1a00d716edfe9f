"""`method="zinb"`: the two scores, and the likelihood ratio test in each gene's own model."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import N_MARKERS, reference_data, simulate, zinb_logpmf
from scipy import optimize, sparse, stats

import zinbwave as zw
from zinbwave._matrix.histogram import CountHistogram
from zinbwave._numerics.likelihood import gamma_part_derivatives
from zinbwave._numerics.log_gammas import gamma_derivatives


def run(adata, groupby="group", group="a", **arguments):
    if "zinbwave" not in adata.uns:
        zw.tl.fit_zinbwave(adata, n_comps=0)
    zw.tl.rank_genes_weighted(adata, groupby, groups=group, **arguments)
    return zw.get.de_table(adata).set_index("names")


def two_groups(counts, n_first):
    labels = np.where(np.arange(len(counts)) < n_first, "a", "b")
    return ad.AnnData(counts, obs=pd.DataFrame({"group": labels}, index=map(str, range(len(counts)))))


def test_the_default_is_calibrated_zinb_and_finds_the_markers(fitted):
    table = run(fitted)
    params = fitted.uns["rank_genes_weighted"]["params"]
    assert (params["method"], params["test"], params["calibrate"]) == ("zinb", "mean", True)
    assert set(table.index[:N_MARKERS]) == set(fitted.var_names[:N_MARKERS])
    assert table["logfoldchanges"][:N_MARKERS].mean() == pytest.approx(np.log2(6), abs=0.2)
    np.testing.assert_allclose(table["pvals_asymptotic"], stats.chi2.sf(table["statistic"], 1), rtol=1e-6)


def test_the_fit_is_the_maximum_that_scipy_finds(fitted):
    cells = fitted.obsm["zinbwave_cells"]
    log_depth = (cells["gamma_mu_0"] - cells["gamma_mu_0"].mean()).to_numpy()
    fitted.obs["depth"] = np.exp(log_depth)
    cells["gamma_pi_0"] = 0.0  # the test shrinks these; constant ones stay as they are
    table = run(fitted, calibrate=False, size_factors="depth")
    side = (fitted.obs["group"] == "a").to_numpy() - 0.5

    for gene in fitted.var_names[N_MARKERS : N_MARKERS + 8]:
        count, log_theta = fitted[:, gene].X.ravel(), -np.log(table.loc[gene, "dispersion"])

        def deviance(values, free, count=count, log_theta=log_theta):
            log_mu = values[0] + log_depth + free * values[2] * side
            return (
                -2 * zinb_logpmf(count, log_mu, values[1] + cells["gamma_pi_0"].to_numpy(), log_theta).sum()
            )

        null, full = (optimize.minimize(deviance, [2, -1, 0], args=(free,)) for free in (0, 1))
        assert table.loc[gene, "logfoldchanges"] == pytest.approx(full.x[2] / np.log(2), abs=0.01)
        # Our null has a dispersion of its own, which can only take a little off the ratio.
        assert table.loc[gene, "statistic"] == pytest.approx(null.fun - full.fun, rel=0.05, abs=0.02)


def test_without_inflation_it_is_the_nb_test():
    rng = np.random.default_rng(0)
    mu = np.exp(rng.normal(2, 0.7, 120) + np.outer(np.arange(90) < 45, rng.normal(0, 0.15, 120)))
    adata = two_groups(rng.negative_binomial(4, 4 / (4 + mu)), 45)
    shared = {"calibrate": False, "size_factors": np.ones(90)}
    ours = run(adata, **shared)
    nb = run(adata, weights=None, test="lrt", **shared).loc[ours.index]
    assert np.median(np.abs(ours["scores"] - nb["scores"])) < 0.05
    assert np.median(np.abs(ours["logfoldchanges"] - nb["logfoldchanges"])) < 0.005


@pytest.mark.parametrize("reference", ["rest", "b"])
def test_an_on_off_gene_is_the_top_marker(adata, reference):
    adata.X[:, 50] = np.where(adata.obs["group"] == "c", np.random.default_rng(0).poisson(50, 90), 0)
    top = run(adata, group="c", reference=reference).iloc[0]
    assert top.name == "gene50"
    assert 6 < top["logfoldchanges"] < 20
    assert np.isfinite(top["lfc_se"])


def test_an_on_off_gene_is_found_where_nothing_else_is_inflated():
    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(3, 0.25, (90, 120))
    counts[:, 0] = rng.poisson(50, 90) * (np.arange(90) < 30)
    assert run(two_groups(counts, 30)).loc["0", "pvals"] < 1e-12


def test_a_gene_that_one_cell_carries_is_no_discovery(adata):
    adata.X[:, 50] = np.random.default_rng(0).poisson(1, 90)
    adata.X[3, 50] = 300
    assert run(adata, calibrate=False).loc["gene50", "pvals"] < 1e-4
    assert run(adata).loc["gene50", "pvals"] > 0.05


def test_a_gene_absent_from_one_batch_is_tested(adata):
    adata.X[(adata.obs["batch"] == "x").to_numpy(), 0] = 0
    gene = run(adata, covariates=["batch"]).loc["gene0"]
    assert gene["pvals"] < 1e-3
    assert gene["logfoldchanges"] == pytest.approx(np.log2(6), abs=0.7)


def test_six_zeros_are_weak_evidence():
    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(2, 0.4, (4102, 30))
    counts[:, 0] = rng.poisson(20, 4102) * (rng.random(4102) > 0.46) * (np.arange(4102) >= 6)
    assert 0.001 < run(two_groups(counts, 6)).loc["0", "pvals"] < 0.05


@pytest.mark.parametrize("calibrate", [True, False])
def test_zero_and_both_find_genes_detected_in_more_cells(adata, calibrate):
    rng = np.random.default_rng(1)
    on = rng.random((90, 5)) < np.where(adata.obs["group"] == "a", 0.95, 0.3)[:, None]
    adata.X[:, 50:55] = on * rng.negative_binomial(3, 3 / 43, (90, 5))
    detected, raised = adata.var_names[50:55], adata.var_names[:N_MARKERS]
    mean, zero, both = (run(adata, test=test, calibrate=calibrate) for test in ("mean", "zero", "both"))
    # Only the default doubts that the zeros are dropouts, and so sees the overall mean rise.
    assert (mean.loc[detected, "pvals"] < 0.01).any() == calibrate
    assert set(zero.index[:5]) == set(detected)
    assert np.median(zero.loc[raised, "pvals"]) > 0.1
    assert (both.loc[[*detected, *raised], "pvals_adj"] < 0.05).all()
    assert both.loc[detected, "logfoldchanges"].mean() == pytest.approx(np.log2(0.95 / 0.3), abs=0.5)
    np.testing.assert_allclose(both["pvals_asymptotic"], stats.chi2.sf(both["statistic"], 2), rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"zero_inflation": False},
        {"dispersion": "gene"},
        {"zero_design": "~ 0"},
        {"weights_from": "latent", "n_comps": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("method", ["zinb", "edger"])
def test_every_kind_of_fit_can_be_tested(adata, options, method):
    zw.tl.fit_zinbwave(adata, **{"n_comps": 0, **options})
    assert set(run(adata, method=method).index[:N_MARKERS]) == set(adata.var_names[:N_MARKERS])


def test_errors_name_the_remedy(adata, fitted):
    with pytest.raises(KeyError, match="fit_zinbwave"):
        zw.tl.rank_genes_weighted(adata, "group", calibrate=False)
    with pytest.raises(ValueError, match="fits its own weights"):
        zw.tl.rank_genes_weighted(fitted, "group", method="zinb", weights=None, calibrate=False)
    with pytest.raises(ValueError, match="'mean', 'zero', 'both'"):
        zw.tl.rank_genes_weighted(fitted, "group", test="lrt")
    zw.tl.fit_zinbwave(adata, n_comps=0, zero_inflation=False)
    with pytest.raises(ValueError, match="zero_inflation"):
        zw.tl.rank_genes_weighted(adata, "group", test="zero")


def test_interpolated_gamma_terms_are_the_exact_ones():
    rng = np.random.default_rng(0)
    histogram = CountHistogram.of(sparse.csr_array(rng.negative_binomial(1, 0.002, (40, 30))))
    genes, log_theta = np.arange(40), rng.uniform(-6, 8, 40)
    exact = histogram.total(gamma_part_derivatives, genes, np.exp(log_theta))
    np.testing.assert_allclose(gamma_derivatives(histogram, genes, log_theta), exact, rtol=1e-4, atol=1e-3)


def test_order_and_empty_genes_change_nothing(fitted):
    rng = np.random.default_rng(0)
    plain = simulate()
    padded = ad.concat([plain, ad.AnnData(np.zeros((90, 1), int), obs=plain.obs[[]])], axis=1, merge="first")
    shuffled = padded[rng.permutation(90), rng.permutation(121)].copy()
    expected = run(fitted)
    pd.testing.assert_frame_equal(run(shuffled).loc[expected.index], expected, rtol=1e-4)


def test_xist_is_the_top_female_gene():
    assert run(reference_data("campbell"), "sex", "F").index[0] == "Xist"


def test_power_on_the_papers_simulation():
    adata = reference_data("islam_sim")
    zw.tl.rank_genes_weighted(adata, "group", groups="B")
    found = zw.get.de_table(adata).set_index("names")["pvals_adj"][adata.var_names] < 0.05
    true = adata.var["is_de"].astype(bool)
    assert found[true].mean() >= 0.45
    assert 1 - true[found].mean() <= 0.06


def test_the_bcv_trend_is_a_curve_over_abundance(fitted):
    run(fitted)
    table = zw.get.de_table(fitted).set_index("names")
    assert list(table["log_cpm"][fitted.var_names]) == pytest.approx(
        np.log2(1e6 * fitted.X.sum(0) / fitted.X.sum())
    )
    trend = zw.pl.bcv(fitted, group="a", show=False).lines[0].get_ydata()
    assert np.abs(np.diff(trend)).sum() < 3 * np.ptp(trend)
