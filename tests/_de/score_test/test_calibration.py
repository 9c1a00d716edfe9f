"""Calibrated p-values hold their level, and keep real effects."""

import numpy as np
import pytest
from anndata import AnnData
from helpers import METHODS, N_CELLS, N_GENES, assert_same, null_data, reference_data

import zinbwave as zw


def run(adata, design="~ 1", **arguments):
    if design != "~ 1" or arguments.get("calibrate") is False:
        zw.tl.fit_zinbwave(adata, n_comps=0, design=design)
    zw.tl.rank_genes_weighted(adata, "label", groups="a", **arguments)
    return zw.get.de_table(adata).set_index("names").loc[adata.var_names]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "twist", ["plain", "unequal", "batch", "age", "depth", "label in fit", "composition"]
)
def test_null_genes_hold_the_level(twist, method):
    covariates = [twist] if twist in ("batch", "age") else None
    table = run(
        null_data(twist),
        "~ label" if twist == "label in fit" else "~ 1",
        method=method,
        covariates=covariates,
    )
    null = table.iloc[N_GENES * 3 // 10 :] if twist == "composition" else table
    # Four standard errors of a share of 0.05 among a thousand genes.
    assert (null["pvals"] < 0.05).mean() == pytest.approx(0.05, abs=0.025)
    assert (null["pvals"] < 0.001).sum() <= 6
    assert abs(null["logfoldchanges"].median()) < 0.1
    if twist == "composition":
        assert (table["pvals_adj"].iloc[: N_GENES * 3 // 10] < 0.05).mean() > 0.7


@pytest.mark.parametrize("method", METHODS)
def test_nine_genes_are_enough(method):
    adata = null_data("plain", 9)
    adata.X[:45, 0] *= 20
    pvalues = run(adata, method=method, size_factors=np.ones(N_CELLS))["pvals"]
    assert pvalues.iloc[0] < 1e-5
    assert pvalues.iloc[1:].min() > 0.002


def test_real_null_cells_hold_the_level():
    source = reference_data("usoskin")
    adata = source[np.random.default_rng(0).choice(source.n_obs, N_CELLS, replace=False)].copy()
    adata = adata[:, adata.X.getnnz(axis=0) >= 8].copy()
    adata.obs["label"] = np.repeat(["a", "b"], 45)
    calibrated, published = ((run(adata, calibrate=each)["pvals"] < 0.05).mean() for each in (True, False))
    assert 0.035 < calibrated < 0.065 < published


@pytest.mark.parametrize("test", ["zero", "both"])
@pytest.mark.parametrize("twist", ["unequal", "batch", "depth"])
def test_tests_of_zeros_hold_the_level(twist, test):
    pvalues = run(null_data(twist), test=test, covariates=[twist] if twist == "batch" else None)["pvals"]
    assert (pvalues < 0.05).mean() == pytest.approx(0.05, abs=0.025)
    assert (pvalues < 0.001).sum() <= 6


@pytest.mark.parametrize("log_mean", [0, 3, 6, 12])
def test_without_excess_zeros_a_change_of_mean_is_no_change_of_zeros(log_mean):
    rng, first = np.random.default_rng(0), np.arange(N_CELLS) < 45
    mean = np.exp(rng.normal(log_mean, 1, N_GENES) + rng.normal(0, 0.5, (N_CELLS, 1)))
    mean[first, :150] *= 2
    adata = AnnData(rng.negative_binomial(4, 4 / (4 + mean)))
    adata.obs["label"] = np.where(first, "a", "b")
    table = run(adata, test="zero")
    assert table["pvals_adj"].min() > 0.05
    assert (table["pvals"][adata.X.all(0)] > 0.05).all()


def test_zero_test_ignores_a_fourfold_change_of_a_low_mean():
    rng, first = np.random.default_rng(0), np.arange(2000) < 1000
    mean = np.exp(rng.normal(0.3, 1, 90) + np.outer(first - 0.5, np.arange(90) % 3 - 1) * np.log(4))
    adata = AnnData(rng.negative_binomial(3, 3 / (3 + mean)))
    adata.obs["label"] = np.where(first, "a", "b")
    assert (run(adata, test="zero")["pvals_adj"] < 0.05).sum() <= 1


def test_real_null_cells_show_no_change_of_zeros():
    adata = reference_data("heart_dc")
    adata.obs["label"] = np.random.default_rng(0).choice(["a", "b"], adata.n_obs)
    assert run(adata, test="zero")["pvals_adj"].min() > 0.05


def test_a_small_group_that_varies_more_is_not_taken_for_changed():
    rng, small = np.random.default_rng(0), np.arange(300)[:, None] < 50
    shape, mean = np.where(small, 1, 3), np.exp(rng.normal(2, 1, N_GENES))
    adata = AnnData(rng.poisson(rng.gamma(shape, mean / shape)))
    adata.obs["label"] = np.where(small[:, 0], "a", "b")
    assert (run(adata)["pvals"] < 0.05).mean() < 0.075


def test_five_bulk_samples_a_side_are_enough_and_three_are_flagged():
    rng, first = np.random.default_rng(0), np.arange(10) < 5
    mean = np.exp(rng.normal(5, 1, N_GENES) + np.outer(first, np.arange(N_GENES) < 75) * np.log(4))
    adata = AnnData(rng.negative_binomial(25, 25 / (25 + mean)))
    adata.obs["label"] = np.where(first, "a", "b")
    table = run(adata)
    assert (table["pvals_adj"][:75] < 0.05).mean() > 0.7
    assert (table["pvals_adj"][75:] < 0.05).sum() <= 3
    with pytest.warns(UserWarning, match="6 cells allow too few label permutations"):
        run(adata[2:8].copy())
    adata.obs["label"] = list("aaabbbcccc")
    with pytest.warns(UserWarning, match="6 cells allow too few label permutations"):
        run(adata, reference="b")


def test_swapping_sides_flips_signs(fitted):
    def table(group, reference):
        zw.tl.rank_genes_weighted(fitted, "group", groups=group, reference=reference)
        return zw.get.de_table(fitted).set_index("names").sort_index()

    first, swapped = table("a", "b"), table("b", "a")
    np.testing.assert_allclose(swapped["scores"], -first["scores"], atol=0.01)
    np.testing.assert_allclose(swapped["logfoldchanges"], -first["logfoldchanges"], atol=1e-3)
    assert_same(table("a", "b"), first)


def test_a_group_gets_the_same_result_alone_or_among_others(fitted):
    def table(groups):
        zw.tl.rank_genes_weighted(fitted, "group", groups=groups, covariates=["batch", "age"])
        return zw.get.de_table(fitted, "c")[["scores", "logfoldchanges", "pvals"]].to_numpy()

    alone = table("c")
    np.testing.assert_allclose(table("all"), alone, rtol=1e-8)
