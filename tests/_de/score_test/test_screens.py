"""Many groups against a control, cells in several groups, lists of pairs, and covariates of many levels."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import reference_data
from scipy import sparse, stats

import zinbwave as zw

N_GUIDES, CONTROLS = 420, ["g0", "g1", "g2"]
NUMBERS = ["scores", "logfoldchanges", "pvals", "pct_group", "pct_reference"]


@pytest.fixture(scope="module")
def made():
    """Three guides are controls. Guide 10 + j lowers gene j, for ten genes. Batches differ, and so do their guides."""
    rng = np.random.default_rng(0)
    guide = np.r_[
        np.arange(1500) % 3, np.repeat(np.arange(3, N_GUIDES), 20), np.repeat(np.arange(10, 20), 40)
    ]
    batch = (rng.integers(0, 300, len(guide)) * (1 - (guide % 2) * rng.random(len(guide)) / 2)).astype(int)
    log_mean = rng.normal(0, 0.3, (len(guide), 1)) + np.r_[np.full(10, 1.5), rng.normal(-0.5, 1.2, 50)]
    log_mean += np.outer(batch / 300, rng.normal(0, 0.5, 60)) + rng.normal(0, 0.2, (300, 60))[batch]
    log_mean[:, :10] -= 2 * (guide[:, None] == 10 + np.arange(10))
    obs = pd.DataFrame({"guide": np.char.add("g", guide.astype(str)), "batch": batch}, dtype="category")
    adata = ad.AnnData(rng.poisson(rng.gamma(3, np.exp(log_mean) / 3)), obs.rename(index=str))
    adata.obsm["guides"] = sparse.csr_array((np.ones(len(guide), bool), (np.arange(len(guide)), guide)))
    zw.tl.fit_zinbwave(adata, n_comps=0)
    zw.tl.rank_genes_weighted(adata, "guide", reference=CONTROLS, covariates="batch", fdr_over="all")
    return adata


@pytest.fixture
def screen(made):
    return made.copy()


def table(adata, **arguments):
    return (
        zw.get.de_table(adata, **arguments).astype({"group": str}).set_index(["group", "names"]).sort_index()
    )


def test_a_screen_in_hundreds_of_batches_finds_its_targets_alone(screen):
    found, true = table(screen), [(f"g{10 + gene}", str(gene)) for gene in range(10)]
    assert set(true) <= set(hits := found.index[found["pvals_adj"] < 0.05])
    assert len(hits) <= 12
    np.testing.assert_allclose(found.loc[true, "logfoldchanges"].mean(), -2 / np.log(2), atol=0.3)
    null = found["pvals"].drop(true).dropna()
    assert 0.025 < (null < 0.05).mean() < 0.06
    assert (null < 1e-3).mean() < 2e-3
    tested = found.dropna(subset="pvals")
    np.testing.assert_allclose(tested["pvals_adj"], stats.false_discovery_control(tested["pvals"]))


def test_a_large_result_is_compact_and_reads_back_by_group(screen, tmp_path):
    screen.write_h5ad(tmp_path / "screen.h5ad")
    again = ad.read_h5ad(tmp_path / "screen.h5ad")
    stored = again.uns["rank_genes_weighted"]["table"]
    assert stored.memory_usage(index=False).sum() < 70 * len(stored)
    pd.testing.assert_frame_equal(table(again, group="g12"), table(screen).loc[["g12"]])


def test_a_matrix_of_one_guide_for_each_cell_is_the_column(screen):
    expected, names = table(screen), [f"g{index}" for index in range(N_GUIDES)]
    zw.tl.rank_genes_weighted(screen, "guides", group_names=names, reference=CONTROLS, covariates="batch")
    pd.testing.assert_frame_equal(table(screen)[NUMBERS], expected[NUMBERS], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("method", [{}, {"weights": None}, {"weights": None, "calibrate": False}])
def test_overlapping_groups_are_each_tested_against_the_other_cells(fitted, method):
    carried = pd.DataFrame({"first": fitted.obs["group"] == "a", "second": fitted.obs["age"] > 55})
    fitted.obsm["guides"], fitted.obs["second"] = carried, carried["second"]
    zw.tl.rank_genes_weighted(fitted, "guides", **method)
    found = table(fitted).loc["second"]
    assert (zw.get.for_scanpy(fitted, "second").obs["tested"] == "second").equals(carried["second"])
    zw.tl.rank_genes_weighted(fitted, "second", groups=True, **method)
    pd.testing.assert_frame_equal(found[NUMBERS], table(fitted).loc["True"][NUMBERS], rtol=1e-3, atol=1e-4)


def test_a_list_of_pairs_gives_those_rows(screen, tmp_path):
    whole, pairs = table(screen), [("g10", "0"), ("g10", "7"), ("g11", "1"), ("g200", "30")]
    zw.tl.rank_genes_weighted(screen, "guide", pairs=pairs, reference=CONTROLS, covariates="batch")
    screen.write_h5ad(tmp_path / "pairs.h5ad")
    found = table(ad.read_h5ad(tmp_path / "pairs.h5ad"))
    assert found.index.to_list() == pairs
    np.testing.assert_allclose(found["scores"], whole.loc[pairs, "scores"], rtol=0.15, atol=0.3)
    pd.testing.assert_frame_equal(
        found[NUMBERS[3:]], whole.loc[pairs, NUMBERS[3:]], rtol=1e-5, check_dtype=False
    )


@pytest.mark.parametrize("arguments", [{}, {"reference": "b", "method": "edger"}])
def test_a_list_without_counts_gets_its_status(adata, arguments):
    adata.X[:, 5] = 0
    zw.tl.rank_genes_weighted(adata, "group", pairs=[("a", "gene5")], weights=None, **arguments)
    assert zw.get.de_table(adata)["status"].to_list() == ["no counts"]


def test_renamed_controls_are_still_checked(screen):
    screen.obs["guide"] = screen.obs["guide"].cat.rename_categories({"g0": "first"})
    zw.tl.check_calibration(screen)
    assert set(table(screen, key="check_calibration").index.levels[0]) == {"first", "g1", "g2"}


def test_the_calibration_check_tests_controls_against_each_other(screen):
    screen.obs["target"] = screen.obs["guide"].astype(str).replace(dict.fromkeys(CONTROLS, "control"))
    zw.tl.rank_genes_weighted(screen, "target", groups="g10", reference="control", covariates="batch")
    with pytest.raises(ValueError, match="guides' column in `guide_key`"):
        zw.tl.check_calibration(screen)
    zw.tl.check_calibration(screen, "guide")
    found, controls = table(screen, key="check_calibration"), screen[screen.obs["target"] == "control"].copy()
    zw.tl.rank_genes_weighted(controls, "guide", covariates="batch")
    pd.testing.assert_frame_equal(found[NUMBERS], table(controls)[NUMBERS], rtol=1e-4)


def test_a_guide_in_one_cell_does_not_stop_a_screen(screen):
    screen.obs["guide"] = screen.obs["guide"].cat.add_categories("lone")
    screen.obs.loc["0", "guide"] = "lone"
    with pytest.warns(UserWarning, match="skipped in 'lone'"):
        zw.tl.rank_genes_weighted(screen, "guide", reference=CONTROLS)
    assert set(table(screen, group="lone")["status"]) == {"too few samples"}


def test_tails_against_a_control_are_those_of_permuted_labels():
    """At equal depths, the chance that 15 of the two sides' cells hold so many counts is that of a direct draw."""
    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(0.3, 0.6, (1000, 200))
    counts[:15] += rng.poisson(0.6, (15, 200))
    counts[500:] *= 20
    counts[:, 0] += 1
    obs = pd.DataFrame({"group": np.repeat(list("abc"), [15, 485, 500]), "depth": 1.0}).rename(index=str)
    adata = ad.AnnData(counts, obs)
    zw.tl.fit_zinbwave(adata, n_comps=0, zero_inflation=False)
    exact, found = [], []
    draws = rng.permuted(np.tile(np.arange(500), (20_000, 1)), axis=1)[:, :15]
    for gene in range(1, 13):
        zw.tl.rank_genes_weighted(
            adata, "group", pairs=[("a", str(gene))], reference="b", size_factors="depth"
        )
        sums, seen = counts[draws, gene].sum(1), counts[:15, gene].sum()
        exact.append(2 * ((sums > seen).mean() + (sums == seen).mean() / 2))
        found.append(zw.get.de_table(adata)["pvals"].item())
    small = (np.array(exact) > 5e-4) & (np.array(exact) < 0.1)
    assert small.sum() >= 6
    assert np.abs(np.log(np.array(found)[small] / np.array(exact)[small])).max() < np.log(2.3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groupby": "counted"}, "matrix of 0 and 1"),
        ({"groupby": "guides", "group_names": ["a"]}, "its own name"),
        ({"groupby": "guides", "reference": "each"}, "may share cells"),
        ({"pairs": [("g10", "0", "more")]}, r"list of \(group, gene\)"),
        ({"pairs": [("g9999", "0")]}, "has no group 'g9999'"),
        ({"fdr_over": "gene"}, "`fdr_over` must be"),
        ({"covariates": "cell"}, "at most 2,000"),
    ],
)
def test_bad_screens_are_refused(screen, arguments, message):
    screen.obsm["counted"], screen.obs["cell"] = screen.X[:, :5], screen.obs_names
    with pytest.raises(ValueError, match=message):
        zw.tl.rank_genes_weighted(screen, **{"groupby": "guide"} | arguments)


def test_too_many_groups_are_refused():
    adata = ad.AnnData(
        np.ones((40_002, 2)), pd.DataFrame({"guide": np.arange(40_002) // 2}).rename(index=str)
    )
    with pytest.raises(ValueError, match="at most 20,000"):
        zw.tl.rank_genes_weighted(adata, "guide", weights=None)


def test_a_real_screen_finds_its_knock_downs():
    adata = reference_data("papalexi")
    zw.tl.fit_zinbwave(adata, n_comps=0)
    arguments = {"covariates": ["bio_rep", "p_mito"], "size_factors": "total_counts_all_genes"}
    zw.tl.rank_genes_weighted(adata, "target", reference="non-targeting", **arguments)
    found = table(adata)
    own = found.loc[
        [(gene, gene) for gene in ("IFNGR1", "IFNGR2", "JAK2", "STAT1") if gene in adata.var_names]
    ]
    assert len(own)
    assert (own["scores"] < -5).all()
    zw.tl.check_calibration(adata, "guide")
    assert (table(adata, key="check_calibration")["pvals"] < 0.01).mean() < 0.02


@pytest.mark.parametrize(
    "method", [{"method": "edger"}, {"method": "voom", "calibrate": False}, {"test": "both"}]
)
def test_other_tests_take_hundreds_of_guides_whatever_they_are_called(screen, method):
    zw.tl.rank_genes_weighted(screen, "guide", groups=["g10", "g42"], reference=CONTROLS, **method)
    found = table(screen)
    assert found["pvals"].idxmin() == ("g10", "0")
    assert found.loc[("g10", "0"), "logfoldchanges"] < -1.5
    cells = screen[screen.obs["guide"] == "g42"]
    np.testing.assert_allclose(found.loc["g42", "pct_group"][cells.var_names], (cells.X > 0).mean(0))
    screen.obs["guide"] = screen.obs["guide"].astype(str).str[::-1]
    zw.tl.rank_genes_weighted(screen, "guide", groups="01g", reference=["0g", "1g", "2g"], **method)
    pd.testing.assert_frame_equal(table(screen).loc["01g"][NUMBERS], found.loc["g10"][NUMBERS], rtol=1e-4)


def test_across_replicates_each_of_hundreds_of_guides_is_tested_as_if_alone(screen):
    screen.obs["sample"] = pd.Categorical(np.arange(screen.n_obs) % 3)
    arguments = {"reference": CONTROLS, "sample_key": "sample", "method": "edger", "min_cells": 3}
    zw.tl.rank_genes_weighted(screen, "guide", groups=["g10", "g42"], **arguments)
    alone = screen[screen.obs["guide"].isin(["g10", *CONTROLS])].copy()
    zw.tl.rank_genes_weighted(alone, "guide", **arguments)
    assert table(alone)["pvals"].idxmin() == ("g10", "0")
    uncapped = ["logfoldchanges", "lfc_se", "pvals_asymptotic", "pct_group", "pct_reference"]
    pd.testing.assert_frame_equal(table(screen).loc[["g10"]][uncapped], table(alone)[uncapped])


def test_small_groups_that_miss_a_rare_cell_type_have_no_discovery_across_replicates():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(rng.normal(0, 1, 80)), (4000, 80))
    counts[:, 0] = rng.poisson(0.1 + 500 * (rng.random(4000) < 0.01))
    obs = pd.DataFrame({"guide": np.minimum(np.arange(4000) // 48, 4), "sample": np.arange(4000) % 4})
    adata = ad.AnnData(counts, obs.astype("category").rename(index=str))
    zw.tl.rank_genes_weighted(adata, "guide", reference=4, sample_key="sample", calibrate=False)
    assert (table(adata).xs("0", level="names")["pvals"] < 1e-3).any()
    zw.tl.rank_genes_weighted(adata, "guide", reference=4, sample_key="sample")
    assert (table(adata)["pvals_adj"].dropna() > 0.05).all()


def test_cells_that_cap_a_test_of_samples_are_adjusted_too():
    """A covariate hides the change from any test that leaves it out."""
    rng = np.random.default_rng(0)
    obs = pd.DataFrame({"donor": rng.integers(6, size=2400), "guide": rng.integers(3, size=2400)})
    obs["cycling"] = rng.random(2400) < np.where(obs["guide"] == 1, 0.8, 0.2)
    log_mean = np.tile(rng.normal(1, 0.5, 60), (2400, 1))
    log_mean[:, 0] += np.log(2) * (obs["guide"] == 1) - 1.16 * obs["cycling"]
    adata = ad.AnnData(rng.poisson(np.exp(log_mean)), obs.astype("category").rename(index=str))
    zw.tl.rank_genes_weighted(adata, "guide", groups=1, reference=0, sample_key="donor", covariates="cycling")
    assert table(adata).loc[("1", "0"), "pvals"] < 1e-6
