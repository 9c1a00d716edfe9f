"""Results survive files of every kind, and agree with scanpy's view of them."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import zarr
from helpers import N_MARKERS, ROOT, edger, simulate

import zinbwave as zw
from zinbwave._anndata.store import de_results as de_store
from zinbwave._anndata.store.kinds import DE_TESTS
from zinbwave._de.table import DeTable

KEY = "rank_genes_weighted"
FORMATS = ["h5ad", 2, 3]
QUICK = {"method": "voom", "weights": None, "calibrate": False}
MARKERS = {f"gene{index}" for index in range(N_MARKERS)}

pytestmark = pytest.mark.filterwarnings("ignore:The method rename_categories is deprecated")


def reloaded(adata, kind, folder):
    if kind == "h5ad":
        adata.write_h5ad(folder / "saved.h5ad")
        return ad.read_h5ad(folder / "saved.h5ad")
    with zarr.config.set(default_zarr_format=kind):
        adata.write_zarr(folder / "saved.zarr")
    assert zarr.open(folder / "saved.zarr").metadata.zarr_format == kind
    return ad.read_zarr(folder / "saved.zarr")


def assert_same_table(first, second):
    pd.testing.assert_frame_equal(*(zw.get.de_table(each) for each in (first, second)), check_exact=True)


def assert_agrees_with_scanpy(adata, key=KEY):
    theirs = sc.get.rank_genes_groups_df(adata, None, key=key).dropna(subset="names")
    theirs = theirs.rename(columns={"pct_nz_group": "pct_group", "pct_nz_reference": "pct_reference"})
    ours = zw.get.de_table(adata, key=key)[list(theirs)]
    assert len(ours)
    for name in theirs:
        np.testing.assert_array_equal(ours[name].to_numpy(), theirs[name].to_numpy(), name)


@pytest.fixture
def wide(adata, monkeypatch):
    monkeypatch.setattr(de_store, "HEADER_BYTES", 400)
    zw.tl.rank_genes_weighted(adata, "group", split_by="batch", **QUICK)
    assert "names" not in adata.uns[KEY]
    return adata


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "asked",
    [
        {"groupby": "group"},
        {"groupby": "group", "split_by": "batch"},
        {"design": "~ group * batch", "contrast": ["group:batch", "batch"]},
    ],
    ids=["groups", "splits", "contrasts"],
)
def test_any_label_is_saved_and_drawn(adata, asked, kind, tmp_path):
    adata.obs["group"] = adata.obs["group"].cat.rename_categories(["chr1:5/6", "细胞", "a: b"])
    adata.obs["batch"] = adata.obs["batch"].cat.rename_categories(["1:10", "x/y"])
    zw.tl.rank_genes_weighted(adata, **asked, **QUICK)
    assert_same_table(again := reloaded(adata, kind, tmp_path), adata)
    table = zw.get.de_table(again)
    assert set(table["group"]) == set(asked.get("contrast", adata.obs["group"]))
    axes = sc.pl.rank_genes_groups(again, key=KEY, n_genes=3, show=False)
    assert [text.get_text() for text in axes[0].texts] == table["names"][:3].to_list()
    assert len(axes) == len(table) // adata.n_vars


@pytest.fixture(scope="module")
def one_test():
    adata = simulate(n_genes=12)
    zw.tl.rank_genes_weighted(adata, "group", groups="a", **QUICK)
    numbers = zw.get.de_table(adata).head(2).select_dtypes("number")
    return adata, {name: values.to_numpy() for name, values in numbers.items()} | {
        "gene": np.arange(2),
        "status": np.zeros(2, int),
    }


def write_copies(adata, table, groups, **params):
    record = adata.uns[KEY]
    tables = [DeTable(None, group, dict(table), 1.0) for group in groups]
    sizes = record["sizes"].iloc[[0] * len(groups)].reset_index(drop=True)
    de_store.write_tests(adata, KEY, tables, record["params"] | {"column": None} | params, {}, sizes)


@pytest.mark.parametrize(
    ("n_tests", "length", "kind"),
    [
        (406, 100, "h5ad"),
        (250, 200, "h5ad"),
        (1100, 4, "h5ad"),
        *((20_000, 30, each) for each in FORMATS),
    ],
)
def test_results_of_any_width_are_saved(one_test, n_tests, length, kind, tmp_path):
    adata, table = one_test[0].copy(), one_test[1]
    write_copies(adata, table, [f"{index:0{length}}" for index in range(n_tests)], groupby=None)
    assert ("names" in adata.uns[KEY]) == (n_tests < 1100)
    assert_same_table(again := reloaded(adata, kind, tmp_path), adata)
    assert zw.get.de_table(again)["group"].nunique() == n_tests


def test_a_wide_result_hands_scanpy_the_chosen_tests(wide):
    sc.pp.pca(wide)
    some = zw.get.for_scanpy(wide, ["a", "b"], split="y")
    expected = np.where(wide.obs["group"] == "c", "rest", "y | " + wide.obs["group"].astype(str))
    assert some.obs["tested"].to_list() == expected[wide.obs["batch"] == "y"].tolist()
    theirs = sc.get.rank_genes_groups_df(some, "y | a")
    pd.testing.assert_frame_equal(
        theirs, zw.get.de_table(wide, "a", split="y")[list(theirs)], check_dtype=False
    )
    for name in (name for name in dir(sc.pl) if name.startswith("rank_genes_groups")):
        getattr(sc.pl, name)(some, n_genes=2, show=False)
        plt.close("all")
    with pytest.raises(ValueError, match="Choose some with `group`"):
        zw.get.for_scanpy(wide)


def test_the_chosen_tests_keep_their_reference_and_a_backed_file(adata, tmp_path):
    zw.tl.rank_genes_weighted(adata, "group", reference="c", **QUICK)
    adata.write_h5ad(tmp_path / "saved.h5ad")
    some = zw.get.for_scanpy(ad.read_h5ad(tmp_path / "saved.h5ad", backed="r"), "a")
    assert some.obs["tested"].to_list() == ["a"] * 30 + ["c"] * 30
    np.testing.assert_array_equal(some.X, adata[some.obs_names].X)


def test_the_chosen_tests_keep_their_cells_after_a_new_clustering(tested):
    expected = np.where(tested.obs["group"] == "a", "a", "rest").tolist()
    tested.obs["group"] = tested.obs["group"].map({"a": "b", "b": "b", "c": "a"})
    assert zw.get.for_scanpy(tested, "a").obs["tested"].to_list() == expected
    del tested.obsm[f"{KEY}_labels"]
    with pytest.raises(ValueError, match="no longer holds the labels"):
        zw.get.for_scanpy(tested, "a")


def test_the_widest_arrays_can_still_be_saved_after_a_renaming(one_test, tmp_path):
    adata, table = one_test[0].copy(), one_test[1]
    n_tests = max(size for size in range(1, 1200) if de_store.fit_in_arrays(list(map(str, range(size)))))
    write_copies(adata, table, list(map(str, range(n_tests))))
    adata.obs["group"] = pd.Categorical(["0"] * adata.n_obs, list(map(str, range(n_tests))))
    adata.rename_categories("group", names := [f"{index:0100}" for index in range(n_tests)])
    assert list(zw.get.de_table(reloaded(adata, "h5ad", tmp_path))["group"].unique()) == names


def test_a_wide_result_follows_a_renaming(wide):
    expected = zw.get.de_table(wide, "a", split="x")["scores"]
    wide.obs["group"] = wide.obs["group"].cat.rename_categories(["b", "a", "T"])
    wide.obs["batch"] = wide.obs["batch"].map({"x": "first", "y": "second"})
    pd.testing.assert_series_equal(zw.get.de_table(wide[::2], "b", split="first")["scores"], expected)


@pytest.mark.parametrize("names", [["T", "B", "NK"], ["b", "a", "c"]])
@pytest.mark.parametrize("kind", [None, "h5ad"])
def test_renamed_groups_keep_their_markers(fitted, names, kind, tmp_path):
    edger(fitted)
    tested = reloaded(fitted, kind, tmp_path) if kind else fitted.copy()
    part = fitted[:60].copy()
    tested.rename_categories("group", names)
    assert list(zw.get.de_table(part)["group"].unique()) == list("abc")
    assert set(zw.get.de_table(fitted, "a")["names"][:N_MARKERS]) == MARKERS
    assert_agrees_with_scanpy(tested)
    assert set(zw.get.de_table(tested, names[0])["names"][:N_MARKERS]) == MARKERS
    assert {text.get_text() for text in zw.pl.volcano(tested, names[0], show=False).texts} == MARKERS


def test_a_renaming_that_scanpy_misses_never_mislabels_a_test(adata):
    edger(adata, groups="a", reference="b", weights=None)
    adata.rename_categories("group", ["T", "B", "NK"])
    assert_agrees_with_scanpy(adata)
    assert set(zw.get.for_scanpy(adata).obs["group"]) == {"T", "B"}
    for names in (["b", "a", "c"], ["a", "c", "b"]):
        adata.rename_categories("group", names)
        with pytest.raises(ValueError, match="now names other cells"):
            zw.get.de_table(adata)
    adata.obs["group"] = np.resize(["a", "b"], adata.n_obs)  # a new clustering leaves the old result as it is
    assert_agrees_with_scanpy(adata)


def test_the_table_follows_scanpys_filter(tested):
    sc.pp.log1p(tested)
    sc.tl.filter_rank_genes_groups(
        tested, key=KEY, key_added="kept", min_fold_change=0.5, max_out_group_fraction=1.1
    )
    assert_agrees_with_scanpy(tested, "kept")
    kept = zw.get.de_table(tested, "a", key="kept")
    assert 0 < len(kept) < 30
    pd.testing.assert_frame_equal(kept, zw.get.de_table(tested, "a").merge(kept[["names"]]))
    dots = zw.pl.volcano(tested, "a", key="kept", show=False).collections
    assert sum(len(each.get_offsets()) for each in dots) == len(kept)


def list_filtered_genes(adata):
    sc.tl.filter_rank_genes_groups(adata, key=KEY, key_added="filtered")
    return zw.get.de_table(adata, key="filtered")[["group", "names"]].to_numpy().tolist()


@pytest.mark.parametrize("state", ["scaled", "scaled and renamed", "logged and reloaded", "raw and reloaded"])
def test_scanpy_filter_uses_stored_fold_changes_and_fractions(state, tmp_path):
    adata = zw.datasets.pbmc700()
    adata = adata[adata.obs["cell_type"].isin(["CD19+ B", "Dendritic", "CD4+/CD25 T Reg"])].copy()
    if state.startswith("raw"):
        adata.raw = adata.copy()
    if not state.startswith("logged"):
        adata.X = sc.pp.scale(adata.X.toarray())
    zw.tl.rank_genes_weighted(adata, "cell_type", weights=None)
    if state.endswith("renamed"):
        adata.rename_categories("cell_type", adata.obs["cell_type"].cat.categories[::-1])
    if state.endswith("reloaded"):
        adata = reloaded(adata, "h5ad", tmp_path)
    expected = zw.get.de_table(adata).query("logfoldchanges > 1 and pct_group > 0.25 and pct_reference < 0.5")
    assert len(expected) > 50
    assert list_filtered_genes(adata) == expected[["group", "names"]].to_numpy().tolist()


@pytest.mark.parametrize("kind", [None, "h5ad"])
def test_scanpy_arrays_omit_untested_splits(donors, kind, tmp_path):
    adata = donors[(donors.obs["kind"] != "q") | (donors.obs["donor"] == 0)].copy()
    with pytest.warns(UserWarning, match="skipped in 'q'"):
        zw.tl.rank_genes_weighted(adata, "condition", reference="control", split_by="kind")
    adata = reloaded(adata, kind, tmp_path) if kind else adata
    assert adata.uns[KEY]["names"].dtype.names == ("p | treated", "r | treated")
    untested = zw.get.de_table(adata, split="q")
    assert untested["names"].to_list() == adata.var_names.to_list()
    assert untested["pvals"].isna().all()
    theirs = sc.get.rank_genes_groups_df(adata, "r | treated", key=KEY)
    np.testing.assert_array_equal(theirs["pvals"], zw.get.de_table(adata, split="r")["pvals"])
    plot = sc.pl.rank_genes_groups_dotplot(adata, key=KEY, n_genes=2, dendrogram=False, return_fig=True)
    assert list(plot.var_groups.labels) == ["p | treated", "r | treated"]


def test_new_gene_names_leave_the_result_as_scanpy_sees_it(tested):
    tested.var["is_de"] = tested.var_names.isin(MARKERS)
    tested.var_names = tested.var_names.str.replace("gene1", "GENE1")
    assert_agrees_with_scanpy(tested)
    assert {text.get_text() for text in zw.pl.volcano(tested, "a", show=False).texts} == MARKERS
    with pytest.raises(ValueError, match="renamed since"):
        zw.metrics.fdp_tpr(tested, group="a")


def test_every_table_of_version_1_opens_whole(tmp_path):
    saved = ad.read_h5ad(ROOT / "tests" / "data" / "results_v1.h5ad")
    keys = [key for key in saved.uns if DE_TESTS.is_at(saved, key)]
    assert {"split", "slope", "calibrated"} < set(keys)
    for key in keys:
        stored = saved.uns[key]["table"].filter(de_store.PUBLIC_COLUMNS).astype({"names": str, "status": str})
        pd.testing.assert_frame_equal(
            zw.get.de_table(saved, key=key),
            stored,
            check_exact=True,
            check_dtype=False,
            check_categorical=False,
        )
    assert zw.get.for_scanpy(saved, split=7, key="split").n_obs == 45


def test_every_table_of_version_2_opens_whole():
    saved = ad.read_h5ad(ROOT / "tests" / "data" / "results_v2.h5ad")
    for key, expected in saved.uns["expected"].items():
        assert saved.uns[key]["format_version"] == 2
        pd.testing.assert_frame_equal(
            zw.get.de_table(saved, key=key)[list(expected)].astype(object), expected.astype(object)
        )
    assert zw.get.pseudobulk(saved, key="split").n_obs == 24


@pytest.mark.parametrize("change", ["thinned", "one gene", "one cell", "none"])
def test_changed_counts_are_noticed_in_an_object_cut_on_both_axes(fitted, change):
    zw.tl.fit_zinger(fitted)
    part = fitted[::-2, 20:80].copy()
    place = {"thinned": np.s_[:], "one gene": np.s_[:, 5], "one cell": np.s_[7], "none": np.s_[:0]}[change]
    part.X[place] = (part.X[place] + 1) // 2
    for weights in ("auto", "zinger_weights"):
        if change == "none":
            assert edger(part, weights=weights)["pvals"].notna().all()
        else:
            with pytest.raises(ValueError, match="Refit"):
                edger(part, weights=weights)
