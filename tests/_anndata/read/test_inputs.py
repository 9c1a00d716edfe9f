"""Data as people hold it: the same result as from clean input, or an error that says what to do."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import assert_same, dense, edger, simulate, untidy
from scipy import sparse

import zinbwave as zw
from zinbwave._matrix.counts import Counts
from zinbwave._matrix.selection import select


def assert_same_results(adata, fitted, table):
    zw.tl.fit_zinbwave(adata, n_comps=2)
    found = edger(adata)
    pd.testing.assert_frame_equal(found.loc[table.index], table, rtol=1e-8, atol=1e-10)
    aligned = adata.to_memory()[fitted.obs_names, fitted.var_names]
    assert_same(aligned.obsm["X_zinbwave"], fitted.obsm["X_zinbwave"])
    np.testing.assert_allclose(aligned.layers["zinb_weights"], fitted.layers["zinb_weights"], rtol=1e-5)
    return found


@pytest.mark.parametrize(
    "hold",
    [
        pytest.param(lambda x: x.astype(np.float32), id="float32"),
        pytest.param(lambda x: np.asfortranarray(x, np.uint16), id="uint16"),
        sparse.csr_matrix,
        sparse.csc_array,
        untidy,
    ],
)
def test_containers(adata, fitted, table, hold):
    adata.X = hold(adata.X)
    assert_same_results(adata, fitted, table)


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_backed(adata, fitted, table, hold, tmp_path):
    adata.X = hold(adata.X)
    adata.write_h5ad(tmp_path / "data.h5ad")
    assert_same_results(ad.read_h5ad(tmp_path / "data.h5ad", backed="r"), fitted, table)


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_a_reordered_view(adata, fitted, table):
    rng = np.random.default_rng(0)
    assert_same_results(adata[rng.permutation(adata.n_obs), rng.permutation(adata.n_vars)], fitted, table)
    assert_same(adata, simulate())


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_the_canonical_order_separates_cells_of_equal_totals(dtype):
    rng = np.random.default_rng(0)
    counts = rng.multinomial(20, np.full(30, 1 / 30), 200).astype(dtype)
    counts[:, 0] = np.iinfo(dtype).max

    def ordered(matrix):
        return select(np.arange(len(matrix)), Counts(sparse.csr_array(matrix))).counts.matrix.toarray()

    assert_same(ordered(counts), ordered(counts[rng.permutation(200)][:, rng.permutation(30)]))


def test_empty_genes_change_nothing(adata, fitted, table):
    empty = ad.AnnData(np.zeros((adata.n_obs, 50), int), obs=adata.obs)
    padded = ad.concat([empty, adata], axis=1, merge="first")
    rows = assert_same_results(padded, fitted, table).drop(table.index)
    assert len(rows) == 3 * 50
    assert (rows["status"] == "no counts").all()
    assert rows["pvals"].isna().all()
    assert (padded.layers["zinb_weights"][:, :50] == 1).all()


def test_a_gene_seen_in_one_cell(adata):
    adata.X[:, 20] = np.arange(adata.n_obs) == 3
    zw.tl.fit_zinbwave(adata, n_comps=0)
    rows = edger(adata).xs("gene20", level="names")
    assert np.isfinite(rows[["scores", "logfoldchanges"]]).all(axis=None)
    assert (rows["pvals"] > 0.05).all()


def test_nine_genes(adata):
    adata = adata[:, np.r_[0, 20:28]].copy()
    with pytest.raises(ValueError, match=r"n_comps=10.*latent genes \(9\)"):
        zw.tl.fit_zinbwave(adata)
    zw.tl.fit_zinbwave(adata, n_comps=0)
    assert edger(adata, groups="a")["scores"].idxmax() == ("a", "gene0")


def test_own_size_factors_for_an_object_cut_to_its_markers(adata):
    adata.obs["depth"] = adata[:, 10:].X.sum(1)
    cut = adata[:, :16].copy()
    cut = cut[cut.X.sum(1) > 0].copy()
    given = edger(cut, weights=None, groups="a", size_factors="depth")
    assert given.loc["a"].loc[cut.var_names[:10], "logfoldchanges"].median() > 2
    with pytest.raises(ValueError, match="Pass `size_factors`"):
        edger(cut, weights=None, groups="a")
    for factors in (cut.obs["depth"].to_numpy() / 7, cut.obs["depth"][::-1]):
        pd.testing.assert_frame_equal(edger(cut, weights=None, groups="a", size_factors=factors), given)


@pytest.mark.parametrize("transform", [sc.pp.log1p, sc.pp.scale, sc.pp.normalize_total])
def test_transformed_values_are_refused(adata, transform):
    adata.layers["umi"], adata.X = adata.X, adata.X.astype(float)
    transform(adata)
    for call in (zw.tl.fit_zinbwave, zw.pp.round_counts, lambda a: edger(a, weights=None)):
        with pytest.raises(ValueError, match="look like counts: 'umi'"):
            call(adata)


def test_normalised_values_are_recognised_without_equal_totals(adata):
    adata.X = adata.X / np.linspace(0.51, 1.9, adata.n_obs)[:, None]
    with pytest.raises(ValueError, match="looks scaled by size factors"):
        zw.pp.round_counts(adata)


def test_a_test_reads_the_layer_of_its_fit(adata, table):
    adata.layers["umi"], adata.X = adata.X, np.log1p(adata.X)
    zw.tl.fit_zinbwave(adata, layer="umi", n_comps=0)
    pd.testing.assert_frame_equal(edger(adata), table)


def test_estimated_counts_take_one_step(adata):
    whole = adata.X
    adata.layers["counts"] = estimates = whole + (whole > 0) * np.random.default_rng(0).uniform(
        -0.4, 0.4, adata.shape
    )
    with pytest.raises(ValueError, match=r"zw\.pp\.round_counts"):
        zw.tl.fit_zinbwave(adata)
    for _ in range(2):
        zw.pp.round_counts(adata)
        errors = dense(adata.layers["counts"]) - estimates
        assert abs(errors).max() < 1
        assert abs(errors.mean()) < 0.01
        assert_same(adata.layers["counts_unrounded"], estimates)


@pytest.mark.parametrize("hold", [np.asarray, sparse.csc_matrix])
@pytest.mark.parametrize("value", [np.nan, np.inf, -1])
def test_impossible_counts_are_located(adata, value, hold):
    counts = adata.X.astype(float)
    counts[4, 9] = counts[50, 2] = value
    adata.X = hold(counts)
    with pytest.raises(ValueError, match=r"has 2 .*'cell4', gene 'gene9'"):
        zw.tl.fit_zinbwave(adata)


def test_empty_cells_are_named(adata):
    adata.X[[3, 8]] = 0
    with pytest.raises(ValueError, match="2 cells have no counts: 'cell3', 'cell8'"):
        zw.tl.fit_zinbwave(adata)


def test_duplicate_gene_names(fitted):
    fitted.var_names = ["gene1", *fitted.var_names[1:]]
    with pytest.raises(ValueError, match=r"'gene1'.*var_names_make_unique"):
        edger(fitted)


def test_unlabelled_cells_are_left_out_and_counted(fitted, monkeypatch):
    messages = []
    monkeypatch.setattr(sc.logging, "info", messages.append)
    fitted.obs.loc[["cell0", "cell1"], "group"] = np.nan
    pd.testing.assert_frame_equal(edger(fitted), edger(fitted[2:].copy()), check_exact=True)
    assert any("2 cells without a label" in message for message in messages)


def test_groupby_is_inferred_only_when_plain(fitted, table):
    with pytest.raises(ValueError, match="Candidates: 'group', 'batch'"):
        edger(fitted, None)
    fitted.obs["leiden"] = fitted.obs["group"]
    pd.testing.assert_frame_equal(edger(fitted, None), table)
    fitted.obs = fitted.obs[["batch"]]
    zw.tl.fit_zinbwave(fitted, design="~ batch", n_comps=0)
    with pytest.raises(ValueError, match="may be a batch"):
        edger(fitted, None)


@pytest.mark.parametrize(
    ("design", "plain"),
    [
        ("~ orig.ident", "~ batch"),
        ("~ `cell type`", "~ batch"),
        ("~ C(`cell type`)", "~ batch"),
        ("~ 0 + C(center)", "~ batch"),
        ("~ scale(age)", "~ age"),
        ("~ np.log(np.exp(age))", "~ age"),
    ],
)
def test_formulas(adata, design, plain):
    adata.obs["orig.ident"] = adata.obs["cell type"] = adata.obs["batch"]
    adata.obs["center"] = 7 - adata.obs["batch"].cat.codes
    first, second = (zw.tl.fit_zinbwave(adata, design=each, n_comps=0, copy=True) for each in (design, plain))
    np.testing.assert_allclose(first.layers["zinb_weights"], second.layers["zinb_weights"], atol=1e-4)
    pd.testing.assert_frame_equal(edger(first, groups="a"), edger(second, groups="a"), atol=1e-4)


def test_sparse_weights_equal_dense_ones(fitted):
    fitted.layers["dense"] = np.where(fitted.layers["zinb_weights"] < 0.05, 0, fitted.layers["zinb_weights"])
    fitted.layers["sparse"] = sparse.csr_matrix(fitted.layers["dense"])
    pd.testing.assert_frame_equal(edger(fitted, weights="sparse"), edger(fitted, weights="dense"))


@pytest.mark.parametrize("value", [-0.1, 1.5, np.nan])
def test_impossible_weights_are_located(fitted, value):
    fitted.layers["zinb_weights"][4, 9] = value
    with pytest.raises(ValueError, match=r"between 0 and 1.*'cell4', gene 'gene9'"):
        edger(fitted, weights="zinb_weights")


@pytest.fixture
def awkward(tested):
    tested.obs["plate"] = tested.obs["group"].map({"a": "p", "b": "q", "c": "r"})
    tested.obs["lonely"] = ["one", *["many"] * (tested.n_obs - 1)]
    tested.obs["gappy"] = [np.nan, *tested.obs["age"][1:]]
    tested.obs["unknown"] = np.nan
    tested.obs["id"] = tested.obs_names
    return tested


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_comps": -1}, "n_comps"),
        ({"n_comps": 2.5}, "n_comps"),
        ({"epsilon": 0}, "epsilon"),
        ({"design": "~ donor"}, "no column 'donor'"),
        ({"design": "age ~ batch"}, "one-sided formula"),
        ({"design": "~ gappy"}, "'gappy' is missing.*'cell0'"),
        ({"design": "~ id"}, "has a level for each cell"),
        ({"latent_design": "~ donor"}, "no column 'donor'"),
        ({"latent_genes": ["gene1", "nope"]}, "'nope'"),
        ({"layer": "umi"}, "no layer 'umi'"),
        ({"key_added": "a/b"}, "without '/'"),
        ({"device": "abacus"}, "not available"),
    ],
)
def test_a_refused_fit_changes_nothing(awkward, arguments, message):
    before = awkward.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        zw.tl.fit_zinbwave(awkward, **arguments)
    assert_same(awkward, before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"covariates": ["batch", "plate"]}, "'group' is confounded with 'plate',"),
        ({"covariates": "plate", "reference": "b"}, "'group' is confounded with 'plate',"),
        ({"covariates": "gappy"}, "'gappy' is missing.*'cell0'"),
        ({"groupby": "lonely"}, "'one'.* a single cell"),
        ({"groupby": "leiden"}, "no column 'leiden'"),
        ({"groupby": "unknown"}, "labels missing"),
        ({"key_added": "zinbwave"}, "holds a ZINB-WaVE fit"),
        ({"groups": ["z"]}, "no group 'z'"),
        ({"groups": "a", "reference": "a"}, "other than the reference"),
        ({"test": "t"}, "`test`.* must be one of 'f', 'lrt'"),
        ({"weights": "nope"}, "name of a layer"),
        ({"fit_key": "nope"}, "fit_zinbwave"),
        ({"size_factors": np.zeros(90)}, "must be positive"),
        ({"size_factors": np.ones(3)}, "each of the 90 cells"),
        ({"mask_var": np.zeros(120, bool)}, "selects no gene"),
    ],
)
def test_a_refused_test_changes_nothing(awkward, arguments, message):
    before = awkward.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        edger(awkward, **arguments)
    assert_same(awkward, before)


def test_an_interruption_changes_nothing(tested, monkeypatch):
    before, updates = tested.copy(), []

    def interrupt(bar, *_):
        updates.append(bar)
        if len(updates) % 2 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.auto.tqdm.update", interrupt)
    for call in (lambda: zw.tl.fit_zinbwave(tested, n_comps=0), lambda: edger(tested, test="lrt")):
        with pytest.raises(KeyboardInterrupt):
            call()
        assert_same(tested, before)


def test_a_record_that_a_concatenation_has_gutted_stops_only_what_needs_it(fitted):
    del fitted.uns["zinbwave"]["design"]
    assert len(edger(fitted, weights=None, covariates=[]))
    with pytest.raises(ValueError, match="lost its design"):
        edger(fitted, weights=None)
