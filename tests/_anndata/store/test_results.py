"""What is stored: read by scanpy, saved, sliced and plotted."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import assert_same, edger, simulate

import zinbwave as zw

KEY = "rank_genes_weighted"
LABELS = {
    "integers": [10, 2, 1],
    "integers with gaps": [2, np.nan, 1],
    "strings with gaps": ["t", None, "s"],
    "booleans": [True, False, False],
    "strings": ["CD4+/CD25 T", "rest", "$x$"],
    "unused categories": pd.Categorical(["z", "a", "m"], ["z", "unused", "m", "a"]),
}


def reloaded(adata, folder, kind="h5ad"):
    getattr(adata, f"write_{kind}")(folder / f"data.{kind}")
    return getattr(ad, f"read_{kind}")(folder / f"data.{kind}")


def test_scanpy_reads_the_table(tested):
    for group in ("a", "c", None):
        theirs, ours = sc.get.rank_genes_groups_df(tested, group, key=KEY), zw.get.de_table(tested, group)
        assert theirs["names"].to_list() == ours["names"].to_list()
        for name in ("scores", "logfoldchanges", "pvals", "pvals_adj"):
            np.testing.assert_allclose(theirs[name], ours[name], rtol=1e-6)
    assert zw.get.de_table(tested, "b")["scores"].is_monotonic_decreasing


@pytest.mark.parametrize("name", [name for name in dir(sc.pl) if name.startswith("rank_genes_groups")])
def test_scanpy_plots(adata, name):
    adata.X[:, -1] = 0
    adata.layers["counts"], adata.X = adata.X, np.log1p(adata.X)
    edger(adata, weights=None)
    adata.obsm["X_pca"] = adata.X[:, :5]  # for the dendrogram
    groups = "a" if name == "rank_genes_groups_violin" else None  # it draws every group on one axes
    getattr(sc.pl, name)(adata, groups=groups, key=KEY, n_genes=2, show=False)
    drawn = {text.get_text() for number in plt.get_fignums() for text in plt.figure(number).findobj(plt.Text)}
    assert zw.get.de_table(adata, "a")["names"][0] in drawn


def test_scanpy_plots_fold_changes(tested):
    plot = sc.pl.rank_genes_groups_dotplot(
        tested,
        key=KEY,
        var_names=["gene0"],
        values_to_plot="logfoldchanges",
        dendrogram=False,
        return_fig=True,
    )
    expected = zw.get.de_table(tested).query("names == 'gene0'")["logfoldchanges"]
    np.testing.assert_allclose(plot.dot_color_df["gene0"], expected, rtol=1e-6)


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_round_trip(adata, kind, tmp_path):
    adata.X[:, -1] = 0
    zw.tl.fit_zinbwave(adata, design="~ batch", n_comps=2)
    table = edger(adata, covariates=["batch"])
    edger(adata, covariates=[], weights=None, key_added="plain")
    loaded = reloaded(adata, tmp_path, kind)
    for key in (KEY, "plain"):
        pd.testing.assert_frame_equal(
            zw.get.de_table(loaded, key=key), zw.get.de_table(adata, key=key), check_categorical=False
        )
        saved, original = (sc.get.rank_genes_groups_df(each, "a", key=key) for each in (loaded, adata))
        assert_same(saved, original.drop(columns=["pct_nz_group", "pct_nz_reference"]))
        assert_same(*(points(zw.pl.bcv(each, key=key, show=False)) for each in (loaded, adata)))
    pd.testing.assert_frame_equal(edger(loaded, covariates=["batch"]), table, check_exact=True)


@pytest.mark.parametrize("labels", LABELS)
def test_labels_work_save_and_plot_as_typed(fitted, table, labels, tmp_path):
    fitted.obs["cell type"] = pd.Series(LABELS[labels]).repeat(30).array
    first = str(LABELS[labels][0])
    found = edger(fitted, "cell type")
    if "gaps" not in labels:
        np.testing.assert_allclose(found.loc[first, "scores"], table.loc["a", "scores"], atol=1e-4)
    unfitted = ad.AnnData(
        fitted.X, fitted.obs, fitted.var, {KEY: fitted.uns[KEY]}
    )  # zarr is slow with many columns
    for kind in ("zarr", "h5ad"):
        loaded = reloaded(unfitted, tmp_path, kind)
        assert (
            sc.get.rank_genes_groups_df(loaded, first, key=KEY)["names"][0]
            == found.loc[first, "scores"].idxmax()
        )
    assert len(zw.get.de_table(loaded, LABELS[labels][0])) == fitted.n_vars
    axes = sc.pl.rank_genes_groups_dotplot(loaded, key=KEY, n_genes=1, dendrogram=False, show=False)
    assert first in [label.get_text() for label in axes["mainplot_ax"].get_yticklabels()]
    zw.pl.bcv(loaded, group=LABELS[labels][0], show=False).figure.canvas.draw()


def test_the_column_added_for_scanpy_is_neither_a_candidate_nor_left_stale(fitted):
    labels = fitted.obs["group"]
    fitted.obs = pd.DataFrame({"treated": labels == "a"})
    pd.testing.assert_frame_equal(edger(fitted, None), edger(fitted, None))
    assert f"{KEY}_groups" in fitted.obs
    fitted.obs["group"] = labels
    edger(fitted)
    assert f"{KEY}_groups" not in fitted.obs


def test_parameters_follow_slicing(fitted):
    rng = np.random.default_rng(0)
    part = fitted[rng.permutation(fitted.n_obs)[:70], rng.permutation(fitted.n_vars)[:100]].copy()
    pd.testing.assert_frame_equal(edger(part), edger(part, weights="zinb_weights"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("merge", [None, "first"])
def test_concatenated_fits_ask_for_a_refit(fitted, merge):
    other = zw.tl.fit_zinbwave(simulate(seed=1), n_comps=0, copy=True)
    joined = ad.concat([fitted, other], merge=merge, uns_merge=merge, index_unique="-")
    with pytest.raises((KeyError, ValueError), match=r"(?i)refit"):
        edger(joined)


def test_changed_counts_ask_for_a_refit(fitted):
    fitted.X = fitted.X[::-1].copy()
    with pytest.raises(ValueError, match="Refit"):
        edger(fitted)


def test_de_table_is_a_copy_and_checks_its_arguments(tested):
    before = tested.copy()
    table = zw.get.de_table(tested)
    table.loc[:, "scores"] = 0.0
    assert_same(tested, before)
    assert set(zw.get.de_table(tested, ["a", "c"])["group"]) == {"a", "c"}
    with pytest.raises(ValueError, match="'a', 'b', 'c'"):
        zw.get.de_table(tested, "z")
    with pytest.raises(KeyError, match=KEY):
        zw.get.de_table(tested, key="other")


def points(ax):
    return np.asarray(ax.collections[0].get_offsets())


def expected_points(rows, adata):
    means = pd.Series(adata.X.mean(0), adata.var_names)[rows.index.get_level_values("names")]
    return np.column_stack([means, np.sqrt(rows["dispersion"])])


def by_height(points):
    return points[points[:, 1].argsort()]


def test_bcv_draws_one_test_or_the_model_of_all_groups(tested, table):
    ax = zw.pl.bcv(tested, group="b", show=False)
    np.testing.assert_allclose(by_height(points(ax)), by_height(expected_points(table.loc["b"], tested)))
    assert (ax.get_xlabel(), ax.get_xscale()) == ("Mean count per cell", "log")
    before = tested.copy()
    unweighted, weighted = zw.pl.bcv(tested, compare=True, show=False)
    assert_same(tested, before)
    for ax, weights in ((weighted, "auto"), (unweighted, None)):
        rows = edger(tested, groups="a", reference="b", weights=weights)
        np.testing.assert_allclose(by_height(points(ax)), by_height(expected_points(rows, tested)), rtol=1e-5)
    # The counts were simulated with a BCV of 0.58 and excess zeros.
    assert np.median(points(weighted)[:, 1]) < 0.7 < 1 < np.median(points(unweighted)[:, 1])


def test_bcv_straight_after_the_fit_coloured_by_weights(fitted):
    _, ax = plt.subplots()
    assert zw.pl.bcv(fitted, color="weights", ax=ax) is ax
    of_zeros = np.ma.array(fitted.layers["zinb_weights"], mask=fitted.X > 0).mean(0)
    np.testing.assert_allclose(np.sort(ax.collections[0].get_array()), np.sort(of_zeros), atol=1e-5)
    assert ax.get_legend().legend_handles[0].get_color() == "0.3"


def test_rare_genes_do_not_bend_the_trend(adata):
    adata.X[:, 100:] = 4 * np.eye(adata.n_obs, 20, dtype=int)
    adata.layers["own"] = np.where(
        adata.X > 0, 1, np.geomspace(1, 0.01, adata.n_vars) * np.ones((adata.n_obs, 1))
    )
    edger(adata, weights="own", reference="a")
    ax = zw.pl.bcv(adata, show=False)
    assert (len(points(ax)), len(ax.lines[0].get_xdata())) == (120, 100)


def test_bcv_compares_the_same_genes(fitted):
    edger(fitted, reference="a", mask_var=np.arange(fitted.n_vars) < 30)
    assert [len(points(ax)) for ax in zw.pl.bcv(fitted, compare=True, show=False)] == [30, 30]


def test_bcv_errors(tested):
    with pytest.raises(ValueError, match="`color`"):
        zw.pl.bcv(tested, color="nope")
    with pytest.raises(ValueError, match="one label"):
        zw.pl.bcv(tested, group=["a", "b"])
    with pytest.raises(ValueError, match="2 axes"):
        zw.pl.bcv(tested, compare=True, ax=plt.gca())
