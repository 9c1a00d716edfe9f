"""Labels that were made from the counts: `clustered`, and the check of clusters."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import reference_data
from scipy.cluster.vq import kmeans2

import zinbwave as zw
from zinbwave._de.separation import ClusterEffects, compute_separation_pvalues
from zinbwave._design.neighbours import merged_labels

UNWEIGHTED = {"weights": None, "method": "edger"}


def simulate_population(n_cells, n_genes, seed=0):
    rng = np.random.default_rng(seed)
    mean = np.exp(rng.normal(0, 0.3, (n_cells, 1)) + rng.normal(0, 0.8, n_genes))
    return rng.poisson(rng.gamma(2, mean / 2))


def run_k_means(counts, n_clusters):
    values = np.log1p(counts / counts.sum(1, keepdims=True) * counts.sum(1).mean())
    left, sizes, _ = np.linalg.svd(values - values.mean(0), full_matrices=False)
    return kmeans2((left * sizes)[:, :10], n_clusters, minit="++", rng=0)[1]


def as_clustered(counts, labels, key="clusters"):
    adata = ad.AnnData(counts)
    adata.obs[key], adata.uns[key] = pd.Categorical(labels.astype(str)), {"params": {"resolution": 1.0}}
    return adata


def compute_table(adata, groupby="clusters", **arguments):
    zw.tl.rank_genes_weighted(adata, groupby, **arguments)
    return zw.get.de_table(adata).set_index(["group", "names"]).sort_index()


@pytest.fixture(scope="module")
def mixture():
    """A population cut in three; a real type; a rare one; and one that the last gene alone defines."""
    counts, rng = simulate_population(900, 300), np.random.default_rng(1)
    labels = np.repeat(["", "real", "rare", "lone"], [600, 200, 8, 92]).astype(object)
    counts[labels == "real", :20] += rng.poisson(4, (200, 20))
    counts[labels == "rare", 20:26] += rng.poisson(30, (8, 6))
    counts[:, -1] = (labels == "lone") * (1 + rng.poisson(8, 900))
    labels[:600] = run_k_means(counts[:600], 3).astype(str)
    adata = as_clustered(counts, labels)
    zw.tl.fit_zinbwave(adata, n_comps=0)
    return adata


@pytest.mark.parametrize(("n_cells", "n_genes"), [(150, 1000), (1500, 300)])
def test_clusters_of_one_population_have_no_markers(n_cells, n_genes):
    adata = as_clustered(counts := simulate_population(n_cells, n_genes), run_k_means(counts, 4))
    zw.tl.fit_zinbwave(adata, n_comps=0)
    naive = compute_table(adata, clustered=False)
    with pytest.warns(UserWarning, match="No marker of .* is confirmed"):
        result = compute_table(adata)
    assert (naive["pvals"] < 0.05).mean() > 0.065
    assert not (result["pvals_adj"] < 0.05).any()
    assert (result["pvals"] < 0.05).mean() < 0.065
    described = ["logfoldchanges", "pct_group", "pct_reference", "mean_group"]
    pd.testing.assert_frame_equal(result[described], naive[described], rtol=1e-4)


def test_real_clusters_keep_their_markers_or_say_why_not(mixture):
    with pytest.warns(UserWarning, match=r"No marker of 'lone' .* in '299'"):
        result = compute_table(mixture, groups=["real", "rare", "lone"], reference=["0", "1", "2"])
    for group, genes in (("real", range(20)), ("rare", range(20, 26))):
        assert set(result.loc[group, "scores"].nlargest(len(genes)).index) == set(map(str, genes))
        assert (result.loc[group].loc[list(map(str, genes)), "pvals_adj"] < 1e-6).all()
    assert result.loc[("lone", "299"), "status"] == "not confirmed by other genes"


@pytest.mark.parametrize("method", ["edger", "voom"])
def test_other_methods_allow_for_clustering(mixture, method):
    with pytest.warns(UserWarning, match="No marker of '1'"):
        result = compute_table(mixture, groups=["1", "real"], reference="0", method=method, weights=None)
    assert not (result.loc["1", "pvals_adj"] < 0.05).any()
    assert (result.loc["real"].loc[list(map(str, range(20))), "pvals_adj"] < 1e-6).all()


def test_clusters_that_follow_depth_have_no_markers():
    rng = np.random.default_rng(0)
    depth = rng.normal(0, 0.4, (1500, 1))
    counts = rng.poisson(np.exp(depth * rng.normal(1, 0.25, 300) + rng.normal(0.5, 0.5, 300)))
    with pytest.warns(UserWarning, match="No marker"):
        result = compute_table(as_clustered(counts, (depth[:, 0] > 0) * 1), **UNWEIGHTED)
    assert not (result["pvals_adj"] < 0.05).any()


def test_the_check_finds_where_cells_were_over_clustered(mixture):
    checked = zw.tl.check_clusters(mixture, "clusters", n_neighbors=5, copy=True)
    result = zw.get.check_clusters(checked)
    real = result[["group", "neighbor"]].isin(["real", "rare"]).any(axis=1)
    assert len(result) == 15
    assert result["distinct"].equals(real)
    assert set(checked.obs["check_clusters_merged"]) == {"0 + 1 + 2 + lone", "rare", "real"}
    assert set(result.query("group == '0' and neighbor == 'rare'")["lower"].item().split(", ")) < set(
        map(str, range(20, 26))
    )


def test_clusters_made_after_a_correction_do_not_get_the_batch_as_markers():
    counts, rng = simulate_population(1500, 300), np.random.default_rng(1)
    labels = run_k_means(counts, 4)
    counts[::2] = rng.binomial(counts[::2], rng.uniform(0.3, 1, 300))
    with pytest.warns(UserWarning, match="No marker"):
        result = compute_table(as_clustered(counts, labels), **UNWEIGHTED)
    assert not (result["pvals_adj"] < 0.05).any()


def test_subclusters_of_a_real_type_do_not_get_a_hidden_batch_as_markers():
    counts, rng = simulate_population(1500, 300), np.random.default_rng(1)
    labels = np.append(run_k_means(counts[:1000, :200], 3), np.full(500, 3))
    counts[1000:, :20] += rng.poisson(3, (500, 20))
    batch = rng.random(1500) < 0.5
    counts[batch, 200:] = rng.binomial(counts[batch, 200:], rng.uniform(0.1, 1, 100))
    pvalues = compute_table(as_clustered(counts, labels))["pvals"].unstack().loc[["0", "1", "2"]]
    assert (pvalues[list(map(str, range(20)))] < 0.01).to_numpy().mean() > 0.9
    assert (pvalues[list(map(str, range(200, 300)))] < 0.05).to_numpy().mean() < 0.1


def test_real_clusters_with_disjoint_depths_keep_their_markers():
    counts, rng = simulate_population(400, 300), np.random.default_rng(1)
    counts[:20] = rng.binomial(counts[:20], 0.1)
    counts[:20, :8] += rng.poisson(3, (20, 8))
    assert counts[:20].sum(1).max() < counts[20:].sum(1).min()
    result = compute_table(as_clustered(counts, (np.arange(400) < 20) * 1))
    assert (result.loc["1"].loc[list(map(str, range(8))), "pvals_adj"] < 1e-4).all()


def test_a_small_distance_among_very_many_cells_is_no_separation():
    def compute_pvalue(side_size):
        means = np.array([[9.3 * np.sqrt(4 / side_size)], [0]])  # 9.3 standard errors apart
        effects = ClusterEffects(means, means, np.eye(1), 0.0, np.eye(2) / side_size)
        return compute_separation_pvalues([[effects]], np.array([[1.0, -1.0]])).item()

    assert compute_pvalue(200) < 1e-10
    assert compute_pvalue(5000) == 1


def test_a_cluster_between_two_distinct_ones_does_not_join_them():
    assert merged_labels("abc", [("b", "c"), ("a", "b")], [("a", "c")]) == {
        "a": "a",
        "b": "b + c",
        "c": "b + c",
    }


def test_blood_cell_types_keep_their_markers():
    adata = reference_data("pbmc3k")
    adata = adata[:, np.ravel(adata.X.sum(0)) > 400].copy()
    zw.tl.fit_zinbwave(adata, n_comps=0)
    naive, result = (compute_table(adata, "cell_type", clustered=clustered) for clustered in (False, True))
    assert (result["pvals_adj"] < 0.05).sum() > 0.95 * (naive["pvals_adj"] < 0.05).sum()
    clear = (naive["pct_group"] - naive["pct_reference"] > 0.4) & (naive["logfoldchanges"] > 2)
    assert (result["pvals_adj"][clear] < 0.05).mean() > 0.95
