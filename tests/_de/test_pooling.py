import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import assert_same
from scipy import stats

import zinbwave as zw
from zinbwave._de.pooling.components import ComponentGroup, GroupModel
from zinbwave._de.pooling.estimates import Estimates
from zinbwave._de.pooling.mixture import compute_svalues, pool_estimates, summarize_posterior

GENE_COUNT, SPLIT_COUNT = 1500, 5
TEST_ARGUMENTS = {"reference": "control", "sample_key": "donor", "split_by": "kind"}


def pool_simulated(effects, correlation=0.0, seed=0):
    """Return the separate z and the posterior. The last split's errors are three times the others'."""
    rng, errors = np.random.default_rng(seed), np.tile([0.3] * 4 + [0.9], (GENE_COUNT, 1))
    noise = np.sqrt(1 - correlation) * rng.normal(size=errors.shape)
    z = effects / errors + noise + np.sqrt(correlation) * rng.normal(size=(GENE_COUNT, 1))
    z[rng.random(z.shape) < 0.1] = np.nan
    estimates = Estimates.from_tests(z, z * errors, errors, np.full(z.shape, 20.0))
    return z, pool_estimates(estimates, lambda _: None)


def draw_effects(pattern):
    return np.outer(
        np.random.default_rng(1).normal(0, 1.5, GENE_COUNT) * (np.arange(GENE_COUNT) < 300), pattern
    )


@pytest.mark.parametrize("deviation_variance", [0, 0.4])
def test_component_matches_dense_normal_model_with_missing_split(deviation_variance):
    changes, errors = np.array([1.0, -0.8, 2.0, np.nan]), np.array([0.5, 0.7, 1.1, np.nan])
    estimates = Estimates.from_tests(*np.stack([changes / errors, changes, errors, np.ones(4)])[:, None])
    pattern, offset = np.array([1.0, 0.3, -0.6, 0.8]), 1.5
    group = ComponentGroup(np.full((4, 4), 0.6), deviation_variance, pattern[None], np.array([offset]))

    changes, errors, pattern = changes[:3], errors[:3], pattern[:3]
    prior = np.outer(pattern, pattern) + deviation_variance * np.eye(3)
    marginal = prior + np.outer(errors, errors) * (0.3 + 0.7 * np.eye(3))
    gain = prior @ np.linalg.inv(marginal)
    mean, sd = offset * pattern + gain @ (changes - offset * pattern), np.sqrt(np.diag(prior - gain @ prior))
    summary = summarize_posterior(estimates, [group], np.ones((1, 1)))[:, 0, :3]
    np.testing.assert_allclose(summary, [mean, sd, stats.norm.sf(np.abs(mean) / sd)])
    expected = stats.multivariate_normal(offset * pattern, marginal).logpdf(changes)
    constant = np.log(errors * np.sqrt(2 * np.pi)).sum()
    assert GroupModel(estimates, group).log_likelihoods.item() == pytest.approx(expected + constant)


def test_noisy_split_borrows_strength_from_shared_effects():
    effects = draw_effects(np.ones(SPLIT_COUNT))
    z, posterior = pool_simulated(effects, 0.3)
    is_discovery = posterior.lfsr < 0.05
    assert is_discovery[:, -1].sum() > 3 * (np.abs(z[:, -1]) > 3).sum()
    assert (np.sign(posterior.mean) != np.sign(effects))[is_discovery].mean() < 0.03
    assert np.nanstd((posterior.mean - effects)[:300, -1]) < 0.9 / 2
    np.testing.assert_array_equal(np.isnan(posterior.lfsr), np.isnan(z))


@pytest.mark.parametrize("pattern", [[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, -1, 1, 0, 0]])
def test_specific_effects_are_not_called_in_other_splits(pattern):
    is_discovery = pool_simulated(draw_effects(pattern), 0.3)[1].lfsr < 0.05
    assert is_discovery[:300, 0].sum() > 100
    assert is_discovery[:, np.equal(pattern, 0)].any(1).sum() <= 0.06 * is_discovery[:300, 0].sum()


@pytest.mark.parametrize("correlation", [0, 0.5, 0.9])
def test_correlated_errors_make_no_discoveries(correlation):
    assert np.nanmin(pool_simulated(np.zeros((GENE_COUNT, SPLIT_COUNT)), correlation)[1].lfsr) > 0.05


def test_svalues_are_running_means_with_ties():
    np.testing.assert_allclose(compute_svalues(np.array([0.4, np.nan, 0.1, 0.4])), [0.3, np.nan, 0.1, 0.3])


def test_pooled_columns_are_aligned_saved_and_replaced(donors, tmp_path):
    donors.X[(donors.obs["kind"] == "r").to_numpy(), 0] = 0
    zw.tl.rank_genes_weighted(donors, "condition", **TEST_ARGUMENTS)
    before, view = zw.get.de_table(donors), donors[:]
    zw.tl.pool_effects(view, copy=True)
    assert "lfsr" not in zw.get.de_table(donors)
    zw.tl.pool_effects(donors)
    table = zw.get.de_table(donors)
    assert_same(table[before.columns], before)
    assert table["lfsr"].isna().equals(table["pvals"].isna())
    responses = table[table["names"].astype(int) < 10].dropna(subset="lfsr")
    assert table.index[table["lfsr"] < 0.05].equals(responses.index)
    np.testing.assert_allclose(responses["lfc_posterior"], np.log2(np.e), atol=0.4)
    pd.testing.assert_frame_equal(
        zw.get.effect_sharing(donors), pd.DataFrame(1.0, list("pqr"), list("pqr")), check_names=False
    )
    assert zw.get.de_summary(donors, pooled=True)["n_up"].to_list() == [10, 10, 9]
    assert "pts" in donors.uns["rank_genes_weighted"]
    assert len(sc.get.rank_genes_groups_df(donors, "p | treated", key="rank_genes_weighted")) == 200
    donors.write_h5ad(tmp_path / "pooled.h5ad")
    assert_same(zw.get.de_table(ad.read_h5ad(tmp_path / "pooled.h5ad"))["lfsr"], table["lfsr"])
    zw.tl.rank_genes_weighted(donors, "condition", **TEST_ARGUMENTS)
    with pytest.raises(ValueError, match="pool_effects"):
        zw.get.effect_sharing(donors)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groupby": "condition"}, "`split_by`"),
        ({"groupby": "condition", "split_by": "kind", "shrink_lfc": True}, "`shrink_lfc`"),
        ({"groupby": "condition", "split_by": "constant"}, "2 or more levels"),
        ({"design": "~ kind", "split_by": "condition"}, "1-df"),
    ],
)
def test_unpoolable_results_are_refused(donors, arguments, message):
    donors.obs["constant"] = "all"
    zw.tl.rank_genes_weighted(donors, sample_key="donor", **arguments)
    before = donors.copy()
    with pytest.raises(ValueError, match=message):
        zw.tl.pool_effects(donors)
    assert_same(donors, before)
