"""Data that break other tools, for the methods and functions whose own files do not have them."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import METHODS, N_MARKERS, published
from public_calls import CALLS, GENES, MARKED, WRITERS, awkward
from scipy import stats

import zinbwave as zw
from zinbwave._models.wave import fit as wave_fit

BULK = METHODS[1:]


@pytest.mark.parametrize("method", BULK)
def test_samples_with_awkward_genes_depths_and_labels(method):
    """Each donor has all three types, one of which is sequenced 5 times deeper."""
    adata, rng = awkward(), np.random.default_rng(0)
    donor = np.arange(90) % 3
    adata.obs["donor"] = pd.Series(np.take(["a/b", "$y$", "rest"], donor), adata.obs_names).mask(
        np.arange(90) == 7
    )
    adata.X[:, 50], adata.X[:, 51] = rng.poisson(50, 90) * (np.arange(90) < 30), np.arange(90) == 4
    adata.X[donor == 1, 1] = 0
    adata.X[30:] = rng.binomial(adata.X[30:], 0.2)
    arguments = {
        "groupby": "cell type",
        "groups": MARKED,
        "reference": "$x$",
        "sample_key": "donor",
        "min_cells": 9,
    }
    table = published(adata, method, **arguments)
    assert table["logfoldchanges"].idxmax() == "gene50"
    assert np.isfinite(table[["scores", "logfoldchanges"]]).all(axis=None)
    assert table.loc["gene50", "pvals_adj"] < 0.05
    if method != "voom":  # whose pseudo-count makes the zeros of shallow samples look higher, as in R
        assert table.loc["gene51", "pvals"] > 0.05
    assert table.loc["gene1", "status"] == "ok"
    assert table.loc["gene1", "logfoldchanges"] > 0.5
    assert (table["pvals_adj"].drop([*GENES[:N_MARKERS], "gene50"]) < 0.05).sum() <= 3
    pd.testing.assert_frame_equal(published(adata[np.arange(90) != 7].copy(), method, **arguments), table)


@pytest.mark.parametrize("method", BULK)
def test_donors_are_not_taken_for_effects(adata, method):
    rng, donor = np.random.default_rng(0), np.arange(90) // 18
    adata.X = rng.poisson(np.exp(rng.normal(2, 1, 120) + rng.normal(0, 0.5, (5, 120))[donor]))
    adata.obs["donor"], adata.obs["arm"] = donor, donor < 2
    assert (
        published(adata, method, groupby="arm", groups=True, sample_key="donor")["pvals_adj"] > 0.05
    ).all()
    with pytest.raises(ValueError, match="a single sample"):
        published(adata[18:54].copy(), method, groupby="arm", sample_key="donor")


@pytest.mark.parametrize("method", METHODS)
def test_a_gene_seen_in_one_cell_and_unlabelled_cells(adata, method):
    adata.X[:, 20] = np.arange(adata.n_obs) == 3
    adata.obs.loc[["cell0", "cell1"], "group"] = np.nan
    zw.tl.fit_zinbwave(adata, n_comps=0)
    table = published(adata, method, groupby="group", groups="a")
    assert np.isfinite(table[["scores", "logfoldchanges"]]).all(axis=None)
    assert not table.loc["gene20", "pvals_adj"] < 0.05
    pd.testing.assert_frame_equal(published(adata[2:].copy(), method, groupby="group", groups="a"), table)


@pytest.mark.parametrize("method", METHODS)
def test_a_lone_cell_and_a_confounded_batch_are_named(fitted, method):
    fitted.obs["plate"], fitted.obs["lonely"] = fitted.obs["group"], np.arange(90) == 0
    with pytest.raises(ValueError, match="'group' is confounded with 'plate'"):
        published(fitted, method, groupby="group", covariates="plate")
    with pytest.raises(ValueError, match=r"'True'.* a single cell"):
        published(fitted, method, groupby="lonely")


@pytest.mark.parametrize("method", ["totals", "tmm", "poscounts"])
def test_size_factors_where_most_cells_share_no_gene(method):
    depth = np.tile([1, 2, 3, 4, 5], 6)
    blocks = np.kron(np.eye(6, dtype=int), np.ones((5, 20), int))
    adata = ad.AnnData(blocks * np.random.default_rng(0).poisson(20 * depth[:, None], (30, 120)))
    zw.pp.size_factors(adata, method)
    ratios = adata.obs["size_factors"] / (depth / stats.gmean(depth))
    assert ratios.between(0.7, 1.4).all()


def test_a_cell_without_latent_counts_is_announced_or_left_out(adata):
    adata.X[7, :116] = 0
    latent = {"latent_genes": np.arange(adata.n_vars) < 116}
    zw.tl.choose_n_comps(adata, [0, 2], **latent)
    others = zw.tl.choose_n_comps(adata[np.arange(90) != 7], [0, 2], copy=True, **latent)
    pd.testing.assert_frame_equal(*(each.uns["choose_n_comps"]["table"] for each in (adata, others)))
    for call in (
        lambda: zw.tl.fit_zinbwave(adata, n_comps=2, **latent),
        lambda: zw.tl.project(adata, adata, key_added="projected"),
        lambda: zw.pp.residuals(adata, latent=True),
    ):
        with pytest.warns(UserWarning, match="no counts in the latent genes.*'cell7'"):
            call()
    assert (adata.obsm["X_projected"][7] == 0).all()
    assert list(np.flatnonzero(np.isnan(adata.layers["zinb_residuals"]).any(1))) == [7]


def test_a_crushing_penalty_chooses_no_factors_and_unfinished_ranks_are_said_once(adata, monkeypatch):
    zw.tl.choose_n_comps(adata, [0, 2], epsilon=1e12, criterion="aic")
    assert adata.uns["choose_n_comps"]["best"] == {"aic": 0, "bic": 0}
    monkeypatch.setattr(wave_fit, "MAX_SWEEPS", 1)
    with pytest.warns(UserWarning, match="did not converge") as caught:
        zw.tl.choose_n_comps(adata, [0, 2], criterion="aic")
    assert len(caught) == 1
    assert not adata.uns["choose_n_comps"]["table"]["converged"].all()


def test_nine_genes_with_their_own_totals():
    adata = awkward()
    adata.obs["total"] = adata.X[:, N_MARKERS:].sum(1)
    adata = adata[:, [0, 1, 20, 21, *range(50, 55)]].copy()
    with pytest.raises(ValueError, match=r"n_comps=10.*latent genes \(9\)"):
        zw.tl.choose_n_comps(adata, [0, 10])
    zw.tl.fit_zinger(adata, size_factors="total")
    arguments = {"groupby": "cell type", "groups": MARKED, "size_factors": "total"}
    for more in ({"weights": "zinger_weights"}, {"sample_key": "donor"}):
        assert set(published(adata, "edger", **arguments, **more)["scores"].nlargest(2).index) == {
            "gene0",
            "gene1",
        }
    assert zw.sim.simulate(adata).shape == (90, 9)
    with pytest.raises(ValueError, match="of the 9 tested genes"):
        WRITERS["tl.gsea"](adata)


def test_own_weights_are_checked_by_whatever_reads_them():
    adata = awkward()
    adata.layers["own"] = np.ones(adata.shape)
    adata.layers["own"][:, 9] = np.nan
    for call in (
        *(
            lambda method=method: published(adata, method, groupby="cell type", weights="own")
            for method in BULK
        ),
        lambda: zw.tl.mock_null(adata, methods={"own": {"weights": "own"}}),
        lambda: zw.metrics.excess_zero_roc(adata, "own"),
        lambda: zw.pl.zero_weights(adata, "own"),
    ):
        with pytest.raises(ValueError, match=r"between 0 and 1.*'gene9'"):
            call()


def test_the_rest_is_all_other_cells_though_a_group_has_that_name(monkeypatch):
    adata, messages = awkward(), []
    monkeypatch.setattr(sc.logging, "info", messages.append)
    table = published(adata, "edger", groupby="cell type", groups=MARKED, weights=None)
    np.testing.assert_allclose(table["pct_reference"], (adata.X[30:] > 0).mean(0))
    assert any("not the group 'rest'" in message for message in messages)


def test_a_named_layer_reaches_the_simulator():
    adata = awkward()
    expected = CALLS["sim.simulate"](adata)
    adata.layers["umi"], adata.X = adata.X, np.log1p(adata.X)
    np.testing.assert_array_equal(zw.sim.simulate(adata, layer="umi").X.toarray(), expected.X.toarray())
