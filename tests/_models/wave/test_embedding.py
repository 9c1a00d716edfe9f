"""The default latent fit: what it learns from the counts, how it mixes batches, and its way with many cells."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from scipy.spatial import KDTree
from wave_helpers import explained, objective, simulate_wave, stored

import zinbwave as zw
from zinbwave._matrix.counts import Counts
from zinbwave._models.size_factors import most_variable
from zinbwave._models.wave import axes, embedding


def factor_counts(loading, zero_loading):
    """W is standard normal, and the loadings normal with these standard deviations."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(90, 2))
    mu = np.exp(rng.normal(2.5, 0.5, 120) + factors @ rng.normal(0, loading, (2, 120)))
    pi = special.expit(-1.2 + factors @ rng.normal(0, zero_loading, (2, 120)))
    return ad.AnnData(rng.negative_binomial(5, 5 / (5 + mu)) * (rng.random(mu.shape) > pi))


def like_neighbours(points, labels):
    labels = np.asarray(labels)
    return (labels[KDTree(points).query(points, 11)[1][:, 1:]] == labels[:, None]).mean()


@pytest.mark.parametrize(("loading", "zero_loading"), [(0.2, 0), (0.7, 0), (0.8, 0.8)])
def test_the_prior_that_made_the_counts_is_found(loading, zero_loading):
    adata = factor_counts(loading, zero_loading)
    zw.tl.fit_zinbwave(adata, n_comps=2)
    record = adata.uns["zinbwave"]["latent"]
    assert record["epsilon"] / np.sqrt(90 * 120) == pytest.approx(1 / loading, rel=0.2)
    assert record["zero_factors"] == (zero_loading > 0) == stored(adata, "alpha_pi", latent=True).any()


def test_a_batch_effect_in_one_type_is_taken_out_also_of_new_cells(tmp_path):
    rng, cells = np.random.default_rng(0), np.arange(180)
    obs = pd.DataFrame(
        {"type": cells % 3 == 0, "batch": np.where(cells % 4 < 2, "x", "y")}, cells.astype(str)
    )
    responding = obs["type"] & (obs["batch"] == "y")
    log_mu = 2 + np.outer(obs["type"], rng.normal(0, 1, 120)) + np.outer(responding, rng.normal(0, 0.5, 120))
    both = ad.AnnData(rng.negative_binomial(8, 8 / (8 + np.exp(log_mu))), obs)
    adata, new = both[:90].copy(), both[90:].copy()
    zw.tl.fit_zinbwave(adata, design="~ batch", n_comps=2)
    adata.write_h5ad(tmp_path / "saved.h5ad")
    zw.tl.project(new, ad.read_h5ad(tmp_path / "saved.h5ad"))
    for each in (adata, new):
        points, factors, own = each.obsm["X_zinbwave"], stored(each, "W", latent=True), each.obs["type"]
        batch = each.obs["batch"][own]
        assert like_neighbours(points[own], batch) < 0.6 < 0.75 < like_neighbours(factors[own], batch)
        assert like_neighbours(points, own) == 1


def test_a_fit_to_a_subsample_places_all_cells_and_genes(monkeypatch):
    adata = simulate_wave(n_comps=2)
    adata.X[:, :3] = np.eye(adata.n_obs, 3)  # genes that a subsample will lack
    whole = zw.tl.fit_zinbwave(adata, n_comps=2, copy=True)
    monkeypatch.setattr(embedding, "SUBSAMPLE", 40)
    zw.tl.fit_zinbwave(adata, n_comps=2)
    record = adata.uns["zinbwave"]["latent"]
    assert len(record["trace"]) < len(whole.uns["zinbwave"]["latent"]["trace"])
    assert record["objective"] == pytest.approx(objective(adata, record["epsilon"], latent=True), rel=1e-6)
    assert record["objective"] == pytest.approx(objective(whole, record["epsilon"], latent=True), rel=2e-3)
    assert explained(whole.obsm["X_zinbwave"], adata.obsm["X_zinbwave"]) > 0.99


def test_the_effects_of_many_batches_are_recovered_beside_the_factors():
    rng, batch = np.random.default_rng(0), np.arange(90) % 9
    factors, effects = rng.normal(size=(90, 2)), rng.normal(0, 0.7, (9, 120))
    log_mu = 3 + factors @ rng.normal(0, 0.4, (2, 120)) + effects[batch]
    adata = ad.AnnData(rng.negative_binomial(8, 8 / (8 + np.exp(log_mu))))
    adata.obs["batch"] = pd.Categorical(batch)
    zw.tl.fit_zinbwave(adata, design="~ batch", n_comps=2)
    assert stored(adata, "effect_mu", latent=True).shape == (120, 9)
    assert np.std(np.log(zw.get.fitted(adata, latent=True).to_numpy()) - log_mu) < 0.18
    true, found = (
        each - pd.DataFrame(each).groupby(batch).transform("mean").to_numpy()
        for each in (factors, stored(adata, "W", latent=True))
    )
    assert explained(true, found) > 0.9


def test_types_that_differ_in_their_share_of_zeros_alone_are_told_apart():
    rng, sparser = np.random.default_rng(0), np.arange(90) < 45
    kept = rng.random((90, 120)) > np.where(sparser, 0.4, 0.1)[:, None]
    adata = ad.AnnData(rng.poisson(np.exp(rng.normal(2.5, 0.5, 120)), kept.shape) * kept)
    zw.tl.fit_zinbwave(adata, n_comps=2)
    assert like_neighbours(adata.obsm["X_zinbwave"], sparser) > 0.95


def test_the_axis_of_a_rare_type_beats_a_slightly_longer_one_unless_its_cells_are_noisy():
    rng, rare = np.random.default_rng(0), np.arange(2000) < 30
    scores = rng.normal(size=(2000, 2)) * [1.2, 0.5] + np.outer(rare - rare.mean(), [0, 7])
    assert scores[:, 0].var() > 1.3 * scores[:, 1].var()
    assert abs(axes._select_axes(scores, np.ones(2000), 1)[1, 0]) > 0.95
    assert abs(axes._select_axes(scores, np.where(rare, 25, 1), 1)[0, 0]) > 0.95


def test_the_effects_of_a_gene_design_stay_out_of_the_embedding():
    adata = simulate_wave(n_comps=2, gc=1.0)
    zw.tl.fit_zinbwave(adata, n_comps=2, gene_design="~ gc")
    assert explained(adata.obs[["gc_effect"]].to_numpy(), adata.obsm["X_zinbwave"]) < 0.15


def test_cells_with_half_of_the_genes_are_placed_at_their_own_depth():
    reference = simulate_wave(n_comps=2)
    new = reference[:, 60:].copy()
    zw.tl.fit_zinbwave(reference, n_comps=2, latent_genes=np.arange(120) >= 60)
    zw.tl.project(new, reference)
    assert np.abs(new.obsm["X_zinbwave"] - reference.obsm["X_zinbwave"]).mean() < 0.05


def test_more_factors_than_memory_holds_are_refused(adata, monkeypatch):
    monkeypatch.setattr(zw.settings, "_max_memory", 50_000_000)
    with pytest.raises(ValueError, match=r"with 80 factors would take .* Lower `n_comps`"):
        zw.tl.fit_zinbwave(adata, n_comps=80)


def test_the_markers_of_rare_cells_are_chosen_before_abundant_genes():
    rng = np.random.default_rng(0)
    mu = np.tile(np.geomspace(0.02, 5, 2000), (300, 1))
    mu[:10, :20] = 5
    assert most_variable(Counts(sparse.csr_array(rng.poisson(mu))), 40)[:20].all()
