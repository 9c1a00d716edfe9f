"""Pooled references, specific and conserved markers, thresholds, and the table's filters."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import paired_donors

import zinbwave as zw

QUICK = {"weights": None, "calibrate": False}
NUMBERS = ["scores", "logfoldchanges", "pvals", "pct_group", "pct_reference", "mean_group", "mean_reference"]
BOTH = pytest.mark.parametrize("method", [{}, QUICK], ids=["default", "published"])


def table(adata, groupby="group", **arguments):
    zw.tl.rank_genes_weighted(adata, groupby, **arguments)
    return zw.get.de_table(adata).astype({"group": str}).set_index(["group", "names"]).sort_index()


def largest_if_agreed(tables):
    agreed = np.abs(sum(np.sign(each["scores"]) for each in tables)) == len(tables)
    return np.where(agreed, np.max([each["pvals"] for each in tables], axis=0), 1)


@BOTH
def test_a_list_of_references_is_their_cells_pooled(fitted, method):
    fitted.obs["fine"] = fitted.obs["group"].astype(str) + fitted.obs["batch"].astype(str)
    fitted.obs["pooled"] = fitted.obs["fine"].replace({"bx": "both", "cy": "both"})
    expected = table(fitted, "pooled", reference="both", sample_key=False, **method)
    pd.testing.assert_frame_equal(
        table(fitted, "fine", reference=["bx", "cy"], **method)[NUMBERS], expected[NUMBERS], rtol=1e-4
    )
    assert zw.get.for_scanpy(fitted, "ax").obs["tested"].value_counts().to_dict() == {"ax": 15, "bx + cy": 30}


@BOTH
def test_each_takes_the_weakest_comparison(fitted, method):
    found = table(fitted, reference="each", **method)
    for group, others in (("a", "bc"), ("c", "ab")):
        alone = [table(fitted, groups=group, reference=other, **method).loc[group] for other in others]
        np.testing.assert_allclose(found.loc[group, "pvals"], largest_if_agreed(alone), rtol=2e-3)
        weaker = np.where(alone[0]["pvals"] > alone[1]["pvals"], *others)
        assert (found.loc[group, "weakest"] == weaker).all()


def test_a_group_named_each_is_a_label(adata):
    adata.obs["group"] = adata.obs["group"].cat.rename_categories({"b": "each"})
    found = table(adata, reference="each", **QUICK)
    assert set(found.index.get_level_values("group")) == {"a", "c"}
    assert "weakest" not in found


def test_conserved_markers_hold_in_every_level(adata):
    adata.X[(adata.obs["group"] == "a") & (adata.obs["batch"] == "y"), 0] //= 30
    found = table(adata, groups="a", conserved_in="batch", weights=None).loc["a"]
    alone = [
        table(adata[adata.obs["batch"] == each].copy(), groups="a", weights=None).loc["a"] for each in "xy"
    ]
    np.testing.assert_allclose(found["pvals"], largest_if_agreed(alone), rtol=1e-4)
    assert found.loc["gene0", "pvals"] == 1


def test_specific_and_conserved_markers_across_donors():
    adata = paired_donors()
    adata.X[adata.obs["kind"] == "p", 20] += 20
    adata.X[adata.obs["kind"] != "r", 21] += 20
    found = table(
        adata,
        "kind",
        reference="each",
        conserved_in="condition",
        sample_key="donor",
        min_cells=5,
        weights=None,
    )
    assert set(found.query("pvals_adj < 0.05").index) == {("p", "20"), ("r", "21")}
    assert zw.get.pseudobulk(adata).obs["n_cells"].to_list() == [10] * 36


@pytest.mark.parametrize("sizes", [(200, 200), (30, 370)])
def test_a_threshold_holds_its_level_at_the_boundary(sizes):
    rng, first = np.random.default_rng(0), np.arange(400) < sizes[0]
    change = np.repeat([1, -1, 3, -30], [600, 600, 50, 50])
    mean = np.exp(rng.normal(0, 0.8, 1300)) * 2.0 ** np.outer(first, change)
    adata = ad.AnnData(
        rng.poisson(rng.gamma(2, mean / 2)), pd.DataFrame({"group": first, "depth": 1.0}).rename(index=str)
    )
    zw.tl.fit_zinbwave(adata, n_comps=0)
    found = table(adata, groups=True, lfc_threshold=1, size_factors="depth").loc["True"].loc[adata.var_names]
    for side in (1, -1):
        assert 0.015 < (found["pvals"][change == side] < 0.05).mean() < 0.07
    assert (found["pvals"][np.abs(change) > 1] < 0.01).mean() > 0.85


def test_the_table_has_scanpys_filters_and_both_means(adata):
    whole = table(adata, reference="b", **QUICK).loc["a"]
    limits = {"pval_cutoff": 0.2, "log2fc_min": 0.1, "log2fc_max": 2.5}
    theirs = sc.get.rank_genes_groups_df(adata, "a", key="rank_genes_weighted", **limits)
    assert 0 < len(theirs) < 10
    assert zw.get.de_table(adata, "a", **limits)["names"].to_list() == theirs["names"].to_list()
    for column, group in (("mean_group", "a"), ("mean_reference", "b")):
        counts = adata.X[adata.obs["group"] == group]
        np.testing.assert_allclose(
            whole[column][adata.var_names], counts.sum(0) / counts.sum() * adata.X.sum(1).mean()
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reference": []}, "at least one group"),
        ({"reference": ["a", "z"]}, "has no group 'z'"),
        ({"lfc_threshold": -1}, "`lfc_threshold` must be"),
        ({"groupby": None, "design": "~ group", "lfc_threshold": 1}, "needs one fold change"),
        ({"conserved_in": "group"}, "No level of 'group'"),
        ({"clustered": "yes"}, "`clustered` must be"),
    ],
)
def test_bad_questions_are_refused(adata, arguments, message):
    with pytest.raises(ValueError, match=message):
        zw.tl.rank_genes_weighted(adata, **{"groupby": "group"} | QUICK | arguments)
    assert not adata.uns


def test_joint_tests_of_groups_keep_their_order_and_directions(adata):
    adata.X[(adata.obs["group"] == "a") == (adata.obs["batch"] == "x"), 20] *= 20
    adata.obs["is_a"] = adata.obs["group"] == "a"
    zw.tl.fit_zinbwave(adata, n_comps=0)
    assert table(adata, groups="a", conserved_in="batch", test="both").loc[("a", "gene20"), "pvals"] == 1
    found = table(adata, "is_a", test="both", sample_key=False)
    np.testing.assert_array_equal(found.loc["True", "scores"], found.loc["False", "scores"])


def test_the_weakest_rival_follows_a_renaming(adata):
    before = table(adata, reference="each", **QUICK)["weakest"].astype(str)
    adata.rename_categories("group", list("bca"))
    after = zw.get.de_table(adata, "b").set_index("names")["weakest"].astype(str).sort_index()
    assert after.to_list() == before["a"].map({"b": "c", "c": "a"}).to_list()
