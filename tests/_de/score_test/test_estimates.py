"""The test without a fit: its choice of weights, unequal depth, fold changes, dispersions and AUCs."""

import math

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import METHODS, reference_data, simulate
from scipy import sparse, stats

import zinbwave as zw
from zinbwave._de.excess_zeros import measure_variance_inflation
from zinbwave._matrix.counts import Counts

KEY = "rank_genes_weighted"


def build_adata(counts, **columns):
    obs = pd.DataFrame({"group": np.resize(["a", "b"], len(counts))} | columns)
    return ad.AnnData(sparse.csr_matrix(counts), obs.rename(index=str))


def simulate_umis(rng, n_cells, n_genes, log_mean=-0.5, multiplier=1.0, shape=4):
    means = np.outer(rng.lognormal(0, 0.3, n_cells), rng.lognormal(log_mean, 1.2, n_genes)) * multiplier
    return rng.poisson(rng.gamma(shape, means / shape))


def run_test(adata, groupby="group", **arguments):
    """The table of the first test, in the order of `var_names`."""
    if groupby is not None:
        arguments |= {"groups": "b"}
    zw.tl.rank_genes_weighted(adata, groupby, **{"sample_key": False, "clustered": False} | arguments)
    return zw.get.de_table(adata).astype({"names": str}).set_index("names").reindex(adata.var_names)


def get_weights_share(adata):
    return adata.uns[KEY]["params"]["weights_share"][0]


@pytest.mark.parametrize("method", ["zinb", "edger"])
def test_umi_counts_take_the_unweighted_score_with_or_without_a_fit(method):
    adata = build_adata(simulate_umis(np.random.default_rng(0), 90, 120, 0.5))
    expected = run_test(adata, method=method)
    assert get_weights_share(adata) == 0
    assert set(adata.uns) == {KEY}
    pd.testing.assert_frame_equal(run_test(adata, method=method, weights=None), expected)
    zw.tl.fit_zinbwave(adata, n_comps=0)
    pd.testing.assert_frame_equal(run_test(adata, method=method), expected)


def test_excess_zeros_get_a_fit_that_is_not_stored(fitted):
    adata = simulate()
    table = run_test(adata)
    assert get_weights_share(adata) > 0
    assert set(adata.uns) == {KEY}
    assert "zinb_weights" not in adata.layers
    np.testing.assert_allclose(table["scores"], run_test(fitted)["scores"], atol=0.1)
    assert [ax.get_title()[:8] for ax in zw.pl.bcv(adata, compare=True, show=False)] == [
        "Unweight",
        "Weighted",
    ]


def test_no_weights_selects_the_score_test_unless_an_engine_is_implied(adata):
    for arguments, expected in [({}, "zinb"), ({"calibrate": False}, "edger"), ({"test": "lrt"}, "edger")]:
        run_test(adata, weights=None, **arguments)
        assert adata.uns[KEY]["params"]["method"] == expected


@pytest.mark.parametrize(("dropout", "expected"), [(0, 1), (0.3, 2.6)])
def test_variance_inflation_follows_the_dropout_rate(dropout, expected):
    """With 30% dropouts a count's variance is 2.6 times the NB's, which a likelihood fit exceeds."""
    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(4, 4 / 24, (200, 200)) * (rng.random((200, 200)) > dropout)
    inflation = measure_variance_inflation([(Counts(sparse.csr_array(counts)), np.arange(200))])
    assert inflation > expected if dropout else inflation == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("design", [None, "~ group"])
def test_cell_types_of_different_depths_hold_the_level_when_one_side_is_thinned(design):
    rng = np.random.default_rng(0)
    is_large, is_thinned = rng.random((4000, 1)) < 0.5, np.resize([False, True], (4000, 1))
    profiles = np.where(is_large, 4 * rng.lognormal(0, 1, 300), 1)
    table = run_test(
        build_adata(simulate_umis(rng, 4000, 300, 0.5, profiles / np.where(is_thinned, 5, 1))),
        None if design else "group",
        design=design,
    )
    assert (table["pvals"] < 0.001).sum() <= 2
    assert table["scores"].std() < 1.2


def test_paired_counts_hold_the_level_at_unequal_depth():
    """As ATAC-seq's cut sites, which come two to a fragment."""
    rng = np.random.default_rng(0)
    fragments = simulate_umis(rng, 1000, 2000, -2.5, np.resize([0.4, 1], (1000, 1)), shape=1e6)
    assert (run_test(build_adata(fragments + rng.binomial(fragments, 0.85)))["pvals_adj"] < 0.05).sum() <= 1


@pytest.mark.parametrize("method", METHODS)
def test_fold_changes_of_sparse_genes_are_unbiased_and_covered(method):
    rng, is_changed = np.random.default_rng(0), np.arange(600) < 120
    multiplier = np.where(np.resize([False, True], (600, 1)) & is_changed, 1 / 8, 1)
    adata = build_adata(simulate_umis(rng, 600, 600, -1, multiplier))
    table = run_test(adata, method=method)[is_changed].query("mean_reference > 0.1")
    assert table["logfoldchanges"].mean() == pytest.approx(-3, abs=0.15)
    assert ((table["logfoldchanges"] + 3).abs() < 1.96 * table["lfc_se"]).mean() > 0.9


def test_fold_changes_of_markers_agree_with_the_reported_means():
    adata = reference_data("pancreas")
    zw.tl.rank_genes_weighted(adata, "cell_type", clustered=False)
    table = zw.get.de_table(adata).query(
        "pct_group > 0.5 and pct_reference > 0.02 and mean_group > 4 * mean_reference"
    )
    assert len(table) > 100
    assert (np.log2(table["mean_group"] / table["mean_reference"]) - table["logfoldchanges"]).abs().max() < 1


@pytest.mark.parametrize("covariates", [[], ["batch"], ["batch", "age"]], ids=str)
def test_groupby_matches_the_same_formula(adata, covariates):
    adata = adata[adata.obs["group"] != "c"].copy()
    columns = ["scores", "logfoldchanges", "lfc_se"]
    expected = run_test(adata, reference="a", covariates=covariates)[columns]
    table = run_test(adata, None, design="~ " + " + ".join([*covariates, "group"]))
    np.testing.assert_allclose(table[columns], expected, atol=1e-4)


def test_adjusted_fold_changes_match_a_poisson_glm():
    rng = np.random.default_rng(0)
    is_b = np.resize([0, 1], 600)
    age, depth = is_b + rng.normal(size=600), rng.lognormal(0, 0.3, 600)
    log_means = np.outer(is_b, rng.normal(0, 0.7, 12)) + np.outer(age, rng.normal(0, 0.3, 12)) - 1
    counts = rng.poisson(depth[:, None] * np.exp(log_means))
    table = run_test(build_adata(counts, age=age, depth=depth), covariates="age", size_factors="depth")
    design = np.column_stack([np.ones(600), age, is_b])
    fits = [sm.GLM(y, design, sm.families.Poisson(), exposure=depth).fit(cov_type="HC0") for y in counts.T]
    changes, errors = np.array([(fit.params[2], fit.bse[2]) for fit in fits]).T / np.log(2)
    assert (np.abs(table["logfoldchanges"] - changes) < errors / 2).all()
    np.testing.assert_allclose(table["lfc_se"], errors, rtol=0.15)


def test_dispersions_recover_those_of_the_simulation():
    rng = np.random.default_rng(0)
    expected = rng.lognormal(-1, 0.7, 300)
    table = run_test(build_adata(simulate_umis(rng, 2000, 300, 1, shape=1 / expected)))
    log_ratios = np.log(table["dispersion"] / expected)
    assert abs(log_ratios.median()) < 0.05
    assert log_ratios.std() < 0.2


@pytest.mark.parametrize("reference", ["rest", "a", "each"])
def test_aucs_match_the_mann_whitney_statistic(reference):
    rng, labels = np.random.default_rng(0), np.resize(list("abc"), 600)
    counts = simulate_umis(
        rng, 600, 80, 0.5, np.where(labels[:, None] == "b", rng.lognormal(0.5, 0.5, 80), 1)
    )
    table = run_test(build_adata(counts, group=labels), reference=reference)
    values = counts / counts.sum(1, keepdims=True)
    for gene, row in enumerate(table.itertuples()):
        is_reference = labels != "b" if reference == "rest" else labels == getattr(row, "weakest", reference)
        statistic = stats.mannwhitneyu(values[labels == "b", gene], values[is_reference, gene]).statistic
        assert row.auc == pytest.approx(statistic / 200 / is_reference.sum(), abs=0.004)


def test_rare_genes_are_not_discoveries_on_a_side_of_a_fifth_of_the_depth():
    source, rng, n_discoveries = reference_data("pbmc3k"), np.random.default_rng(0), 0
    for _ in range(8):
        counts = source.X[rng.choice(source.n_obs, 2000, replace=False)]
        kept = np.repeat(np.resize([1, 0.2], 2000), np.diff(counts.indptr))
        counts.data = rng.binomial(counts.data.astype(int), kept)
        adata = ad.AnnData(counts, pd.DataFrame({"group": np.resize(["a", "b"], 2000)}).rename(index=str))
        n_discoveries += (run_test(adata)["pvals_adj"] < 0.05).sum()
    assert n_discoveries <= 2


def test_genes_that_set_platelets_apart_tie_at_one_labelling_and_rank_by_fold_change():
    adata = reference_data("pbmc3k")
    adata = adata[adata.obs["cell_type"].notna()].copy()
    zw.tl.rank_genes_weighted(adata, "cell_type", groups="Platelet", clustered=False)
    table = zw.get.de_table(adata, n_genes=5)
    assert table["names"].iloc[0] == "PF4"
    assert table["logfoldchanges"].is_monotonic_decreasing
    np.testing.assert_allclose(table["pvals"], 1 / math.comb(adata.n_obs, 14), rtol=1e-3)
