"""Objects that would give wrong results if they were taken at face value."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import zinbwave as zw

CELL_COUNT = 400
IS_TREATED = np.arange(CELL_COUNT) % 2 == 1


def simulate_counts(gene_count, log_mean=-0.5, multiplier=1.0):
    rng = np.random.default_rng(0)
    means = np.outer(rng.lognormal(0, 0.3, CELL_COUNT), rng.lognormal(log_mean, 1.2, gene_count)) * multiplier
    return rng.poisson(means * rng.gamma(4, 0.25, means.shape))


def build_adata(counts, **columns):
    obs = pd.DataFrame({"arm": np.where(IS_TREATED, "b", "a"), **columns}).rename(index=str)
    return ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32), obs)


def run_test(adata, **arguments):
    zw.tl.rank_genes_weighted(adata, "arm", reference="a", weights=None, **arguments)
    return zw.get.de_table(adata).set_index("names").loc[adata.var_names]


def log_normalise(counts, base=np.e):
    return np.log1p(1e4 * counts / counts.sum(1, keepdims=True)) / np.log(base)


@pytest.fixture
def raised():
    """The first three genes are raised 8, 6 and 2 times."""
    counts = simulate_counts(600)
    depths = counts.sum(1, keepdims=True) / counts.sum(1).mean()
    counts[:, :3] = np.random.default_rng(1).poisson(depths * np.where(IS_TREATED[:, None], [48, 36, 12], 6))
    return build_adata(counts)


@pytest.mark.parametrize("source", ["fit", "total_counts", "nCount_RNA"])
def test_gene_subset_uses_whole_cell_depths(raised, source):
    if source == "fit":
        zw.tl.fit_zinbwave(raised, n_comps=0)
    else:
        raised.obs[source] = raised.X.sum(1).A1
    table = run_test(raised[:, :3].copy())
    np.testing.assert_allclose(table["logfoldchanges"], np.log2([8, 6, 2]), atol=0.3)


def test_gene_subset_keeps_all_zero_cells():
    counts = simulate_counts(600)
    depths = counts.sum(1, keepdims=True) / counts.sum(1).mean()
    counts[:, :2] = np.random.default_rng(1).poisson(
        depths * np.where(IS_TREATED[:, None], [0.5, 0.5], [4, 0.5])
    )
    table = run_test(build_adata(counts[:, :2], total_counts=counts.sum(1)))
    assert (counts[:, :2].sum(1) == 0).sum() > 50
    np.testing.assert_allclose(table["logfoldchanges"], [-3, 0], atol=0.45)


def test_count_models_of_gene_subset_use_whole_cell_depths(raised):
    raised.obs["total_counts"] = raised.X.sum(1).A1
    zw.tl.select_count_model(subset := raised[:, :3].copy(), mask_var=["2"])
    expected = 1e4 * raised.X[:, 2].sum() / raised.X.sum()
    assert zw.get.count_models(subset).loc["2", "rate_P"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("evidence", ["raw", "normalised totals"])
def test_gene_subset_without_usable_totals_raises(raised, evidence):
    if evidence == "raw":
        raised.raw = raised
    else:
        raised.obs["total_counts"] = 1e4
    with pytest.raises(ValueError, match=r"cut to 3 genes.*`size_factors`"):
        run_test(subset := raised[:, :3].copy())
    assert run_test(subset, size_factors=raised.X.sum(1).A1)["logfoldchanges"].min() > 0.7


def test_totals_with_antibodies_do_not_replace_depths_of_many_genes(raised):
    expected = run_test(raised)
    raised.obs["total_counts"] = raised.X.sum(1).A1 * np.where(IS_TREATED, 9, 2)
    pd.testing.assert_frame_equal(run_test(raised), expected)


@pytest.mark.parametrize("column", ["feature_type", "modality"])
def test_peaks_do_not_count_towards_depth(column):
    adata = build_adata(
        simulate_counts(600, multiplier=np.where(np.outer(IS_TREATED, np.arange(600) >= 150), 0.4, 1))
    )
    adata.var[column] = np.repeat(["Gene Expression", "Peaks"], [150, 450])
    table = run_test(adata)
    assert (table["pvals_adj"] < 0.05).sum() <= 1
    assert set(table["status"][150:]) == {"not a gene"}


def test_biotypes_mark_no_modality(raised):
    expected = run_test(raised)
    raised.var["feature_type"] = np.resize(["protein_coding", "lncRNA", "misc_RNA"], 600)
    pd.testing.assert_frame_equal(run_test(raised), expected)


@pytest.mark.parametrize("jitter", [0, 0.2])
def test_rounding_preserves_ambient_correction(jitter):
    counts = simulate_counts(500)
    removed = np.where(IS_TREATED, 0.3, 0.02)[:, None] * np.random.default_rng(1).uniform(
        1 - jitter, 1 + jitter, counts.shape
    )
    adata = build_adata(counts * (1 - removed))
    repeated = zw.pp.round_counts(adata, copy=True)
    zw.pp.round_counts(adata)
    assert (adata.layers["counts"] != repeated.layers["counts"]).nnz == 0
    assert adata.layers["counts"][IS_TREATED].sum() == pytest.approx(
        0.7 * counts[IS_TREATED].sum(), rel=0.005
    )
    assert (run_test(adata)["pvals_adj"] < 0.05).sum() <= 1


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (log_normalise, "log-transformed"),
        (lambda counts: log_normalise(counts, 2), "log-transformed"),
        (lambda counts: log_normalise(counts).round(2), "log-transformed"),
        (np.log1p, "log-transformed"),
        (lambda counts: 1e4 * counts / counts.sum(1, keepdims=True), "normalised to equal totals"),
    ],
)
@pytest.mark.parametrize("transformed_count", [20, 200])
def test_partly_transformed_matrix_is_rejected(transform, message, transformed_count):
    values = simulate_counts(300).astype(float)
    values[-transformed_count:] = transform(values[-transformed_count:])
    for function in (zw.pp.round_counts, run_test):
        with pytest.raises(ValueError, match=f"{message} in some cells"):
            function(build_adata(values))


def test_logged_cells_among_estimated_counts_are_rejected():
    counts = simulate_counts(300)
    values = counts * np.random.default_rng(1).uniform(0.7, 1, counts.shape)
    values[-100:] = log_normalise(counts[-100:])
    with pytest.raises(ValueError, match="log-transformed in some cells"):
        zw.pp.round_counts(adata := build_adata(values))
    zw.pp.round_counts(adata, force=True)
    assert abs(adata.layers["counts"] - adata.X).max() < 1


@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csr_matrix.toarray], ids=["zeros", "NaN"])
@pytest.mark.parametrize("is_logged", [False, True])
def test_layer_missing_from_one_batch_raises_with_working_remedy(raised, container, is_logged):
    expected, batches = run_test(raised), [raised[:200].copy(), raised[200:].copy()]
    batches[0].layers["counts"] = container(batches[0].X)
    if is_logged:
        batches[0].X = batches[0].X.log1p()
    with pytest.raises(ValueError, match=r"one lacked that layer") as error:
        run_test(merged := ad.concat(batches, join="outer"))
    assert ('`layer="X"`' in str(error.value)) != is_logged
    if not is_logged:
        pd.testing.assert_frame_equal(run_test(merged, layer="X"), expected)


def test_filter_cells_removes_cells_with_antibodies_only(raised):
    counts = raised.X.toarray()
    counts[:5, :-10] = 0
    adata = build_adata(np.ones_like(counts))
    adata.layers["counts"], adata.var["feature_types"] = (
        counts,
        np.repeat(["Gene Expression", "Antibody Capture"], [590, 10]),
    )
    with pytest.raises(ValueError, match="5 cells have no counts"):
        run_test(adata)
    zw.pp.filter_cells(adata)
    assert adata.obs_names.equals(raised.obs_names[5:])
    assert (run_test(adata)["pvals_adj"][:3] < 0.01).all()


def test_float32_labels_keep_their_decimals(raised):
    raised.obs["dose"] = np.where(IS_TREATED, 0.3, 0.1).astype(np.float32)
    for arguments, expected in [
        ({"groupby": "dose", "reference": 0.1}, "0.3"),
        ({"design": "~ I(dose > 0.1)"}, "I(dose > 0.1)"),
    ]:
        zw.tl.rank_genes_weighted(raised, weights=None, sample_key=False, **arguments)
        top = zw.get.de_table(raised).head(3)
        assert (set(top["group"]), set(top["names"])) == ({expected}, {"0", "1", "2"})


def test_numbers_in_object_column_raise_with_working_remedy(raised):
    raised.obs["age"] = (np.arange(CELL_COUNT) // 7 % 30 + 20.5).astype(object)
    for call in (
        lambda: run_test(raised, covariates="age"),
        lambda: run_test(raised, design="~ age"),
        lambda: zw.tl.fit_zinbwave(raised, design="~ age"),
        lambda: zw.tl.select_count_model(raised, covariates="age"),
    ):
        with pytest.raises(ValueError, match="'age' holds numbers but has dtype object") as error:
            call()
    exec(str(error.value).split("`")[1], {"adata": raised, "pd": pd})
    assert run_test(raised, covariates="age")["pvals_adj"].iloc[0] < 0.01
