"""Objects as people hold them: from Seurat, CELLxGENE or CITE-seq, normalised, lazy, or a small panel."""

import re

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import METHODS, N_MARKERS, edger, simulate
from scipy import sparse

import zinbwave as zw

N_CELLS = 200
TREATED = np.arange(N_CELLS) < N_CELLS // 2


def noise(n_genes, level, seed=0):
    rng = np.random.default_rng(seed)
    mean = np.exp(rng.normal(0, 0.3, (N_CELLS, 1)) + rng.normal(level, 0.8, n_genes))
    return rng.poisson(rng.gamma(2, mean / 2))


def made(counts):
    obs = pd.DataFrame({"arm": pd.Categorical(np.where(TREATED, "b", "a"))}, map(str, range(N_CELLS)))
    return ad.AnnData(sparse.csr_matrix(counts), obs)


def of_treated(adata, **arguments):
    zw.tl.rank_genes_weighted(adata, "arm", groups="b", **{"sample_key": False} | arguments)
    return zw.get.de_table(adata).set_index("names")


def scaled_to(counts, total):
    return np.rint(total * counts / counts.sum(1, keepdims=True))


def downsampled(counts, total):
    rng = np.random.default_rng(0)
    return np.array([rng.multivariate_hypergeometric(cell, min(total, cell.sum())) for cell in counts])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (lambda: scaled_to(noise(1000, 0), 1e6), "per million"),
        (lambda: scaled_to(noise(1000, 8), 1e6), "per million"),
        (lambda: scaled_to(noise(3000, -1), 1e6)[:, :500], "normalised and then rounded"),
        (lambda: scaled_to(noise(1000, 0), 1e4), "normalised and then rounded"),
        (lambda: noise(1000, 0) > 0, "0 and 1"),
        (lambda: noise(1000, -4) > 0, "0 and 1"),
    ],
)
def test_whole_numbers_that_are_not_counts_are_refused(values, message):
    adata = made(np.asarray(values(), float))
    adata.layers["alike"], adata.layers["raw"] = adata.X, noise(adata.n_vars, 0)
    with pytest.raises(ValueError, match=f"{message}.*look like counts: 'raw'"):
        zw.pp.size_factors(adata)


@pytest.mark.parametrize(
    "counts",
    [
        lambda: downsampled(noise(1000, 0), 500),
        lambda: downsampled(noise(1000, 8), 10**6),
        lambda: downsampled(noise(1000, 8), 10**6)[:, 1:],
        lambda: downsampled(noise(1000, 0), 5),
        lambda: downsampled(noise(1000, 0), 1),
        lambda: noise(1000, 7) * (np.arange(1000) % 2),
        lambda: noise(1000, 0) * np.where(TREATED, 1000, 1)[:, None],
    ],
)
def test_downsampled_shallow_and_deep_counts_pass(counts):
    adata = made(counts := counts())
    zw.pp.size_factors(adata)
    np.testing.assert_allclose(
        adata.obs["size_factors"] / adata.obs["size_factors"].iloc[0], counts.sum(1) / counts[0].sum()
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_few_changes_in_a_panel_leave_the_other_genes_alone(method):
    adata = made(noise(20, 3) * np.where(TREATED[:, None] & (np.arange(20) < 4), 10, 1))
    zw.tl.fit_zinbwave(adata, n_comps=0)
    table = of_treated(adata, method=method)
    assert set(table.index[table["pvals_adj"] < 0.01]) == set("0123")
    assert table["logfoldchanges"][list("0123")].mean() == pytest.approx(np.log2(10), abs=0.25)


@pytest.mark.parametrize(
    "arguments", [{"method": "edger"}, {"method": "deseq2"}, {"sample_key": "donor"}], ids=str
)
def test_published_size_factors_that_a_panel_misleads_are_refused(arguments):
    adata = made(noise(12, 3) * np.where(TREATED[:, None] & (np.arange(12) < 4), 10, 1))
    adata.obs["donor"], steady = pd.Categorical(np.arange(N_CELLS) // 20), adata.X[:, 4:].sum(1).A1
    with pytest.raises(ValueError, match="too few to estimate depths from"):
        of_treated(adata, weights=None, calibrate=False, **arguments)
    table = of_treated(adata, weights=None, calibrate=False, size_factors=steady, **arguments)
    assert set(table.index[table["pvals_adj"] < 0.01]) == set("0123")


@pytest.fixture(scope="module")
def _cite():
    cite = made(np.c_[noise(200, 0.5), noise(20, 6, 1) * np.where(TREATED, 5, 1)[:, None]])
    cite.var["feature_types"] = np.repeat(["Gene Expression", "Antibody Capture"], [200, 20])
    cite.obs["donor"] = pd.Categorical(np.arange(N_CELLS) // 20)
    return zw.tl.fit_zinbwave(cite, n_comps=0, copy=True), zw.tl.fit_zinbwave(
        cite[:, :200], n_comps=0, copy=True
    )


@pytest.fixture
def cite(_cite):
    return _cite[0].copy()


@pytest.fixture
def genes(_cite):
    return _cite[1].copy()


def test_antibodies_change_no_result_of_the_genes(cite, genes):
    for adata in (cite, genes):
        zw.pp.size_factors(adata)
        zw.tl.select_count_model(adata, mask_var=["0", "1"])
    pd.testing.assert_series_equal(cite.obs["size_factors"], genes.obs["size_factors"])
    np.testing.assert_allclose(*(zw.get.count_models(each)["elpd_NB"][:2] for each in (cite, genes)))
    table = of_treated(cite)
    pd.testing.assert_frame_equal(table.loc[genes.var_names], of_treated(genes).loc[genes.var_names])
    assert set(table["status"][cite.var_names[200:]]) == {"not a gene"}
    assert table["pvals"][cite.var_names[200:]].isna().all()


@pytest.mark.parametrize(
    "arguments",
    [
        *({"method": name} for name in METHODS),
        {"calibrate": False},
        {"sample_key": "donor"},
        {"weights": None, "calibrate": False},
    ],
    ids=str,
)
def test_antibodies_that_are_asked_for_are_tested_against_the_genes_depth(cite, arguments):
    table = of_treated(cite, mask_var=np.ones(220, bool), **arguments)
    assert table["logfoldchanges"][cite.var_names[200:]].mean() == pytest.approx(np.log2(5), abs=0.2)
    assert (table["pvals_adj"][cite.var_names[200:]] < 0.01).all()
    assert abs(table["logfoldchanges"][cite.var_names[:200]].median()) < 0.1


def test_antibodies_are_kept_and_can_be_modelled(cite, genes):
    assert zw.pp.filter_genes(cite, copy=True).var_names[-1] == "219"
    assert zw.sim.add_zeros(cite).X[:, 219].nnz
    assert zw.get.fitted(cite, "219", kind="mean")["219"].mean() == pytest.approx(
        cite.X[:, 219].mean(), rel=0.2
    )
    zw.tl.select_count_model(cite, mask_var=["219"])
    rate = 1e4 * cite.X[:, 219].sum() / genes.X.sum()
    assert zw.get.count_models(cite).loc["219", "rate_P"] == pytest.approx(rate, rel=0.01)
    assert zw.pl.count_fit(cite, "219", show=False).get_title().startswith("219: ")


def test_a_fit_that_took_antibodies_for_depth_opens_but_is_not_tested_with(cite):
    types = cite.var.pop("feature_types")
    zw.tl.fit_zinbwave(cite, n_comps=0)
    cite.var["feature_types"] = types
    np.testing.assert_allclose(zw.get.fitted(cite, kind="weights"), cite.layers["zinb_weights"], atol=1e-5)
    with pytest.raises(ValueError, match=r"not genes\. Refit"):
        of_treated(cite, calibrate=False)


@pytest.mark.parametrize("logged", [None, 1e4, 1e6])
@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_the_advice_for_an_object_from_seurat_leads_to_the_right_result(adata, logged, hold):
    expected, totals = edger(adata.copy(), weights=None), adata.X.sum(1)
    normalised = np.log1p(adata.X / totals[:, None] * (logged or 1e4)).astype(np.float32)
    scaled = (normalised - normalised.mean(0))[:, :30]
    converted = ad.AnnData(scaled, adata.obs.assign(nCount_RNA=totals), adata.var[:30])
    converted.layers["variable"] = adata.X[:, :30]
    converted.raw = ad.AnnData(hold(normalised if logged else adata.X), adata.obs, adata.var)
    with pytest.raises(ValueError, match="Raw counts are needed") as refusal:
        edger(converted, weights=None)
    names = {"adata": converted, "zw": zw}
    for step in re.findall(r"`((?:adata =|zw\.).*?)`", str(refusal.value)):
        exec(step, names)
    pd.testing.assert_frame_equal(edger(names["adata"], weights=None), expected)


def test_counts_are_not_recovered_with_other_totals():
    adata = zw.datasets.pbmc700()
    with pytest.raises(ValueError, match="exists already"):
        zw.pp.recover_counts(adata, "total_counts")
    totals = adata.layers.pop("counts").sum(1).A1
    with pytest.raises(ValueError, match="gives no counts"):
        zw.pp.recover_counts(adata, totals)
    for totals, target_sum in ((adata.obs["total_counts"] * 1.004, 1e4), ("total_counts", 1e3)):
        with pytest.raises(ValueError, match="gives no counts"):
            zw.pp.recover_counts(adata, totals, target_sum=target_sum)


def test_x_can_be_named_beside_a_layer_of_counts(adata, table):
    adata.layers["counts"] = np.log1p(adata.X)
    with pytest.raises(ValueError, match='name it with `layer="X"`'):
        zw.tl.fit_zinbwave(adata)
    zw.tl.fit_zinbwave(adata, n_comps=0, layer="X")
    pd.testing.assert_frame_equal(edger(adata), table)


@pytest.fixture(scope="module")
def census():
    """The first two genes share a symbol, and the third has none."""
    adata = simulate()
    adata.var_names = [f"ENSG{index:04}" for index in range(120)]
    adata.var["feature_name"] = pd.Categorical(
        ["TWIN", "TWIN", None, *(f"S{index}" for index in range(3, 120))]
    )
    zw.tl.fit_zinbwave(
        adata, n_comps=2, latent_genes=[f"S{index}" for index in range(3, 60)], gene_symbols="feature_name"
    )
    edger(adata, groups="a", gene_symbols="feature_name")
    return adata


SYMBOLS = ["TWIN", "TWIN", "ENSG0002", *(f"S{index}" for index in range(3, N_MARKERS))]


def test_symbols_name_genes_in_tables_masks_and_plots(census):
    top = zw.get.de_table(census).head(N_MARKERS).sort_values("names")
    assert (top["names"].to_list(), top["feature_name"].to_list()) == (
        list(census.var_names[:N_MARKERS]),
        SYMBOLS,
    )
    assert census.uns["zinbwave"]["latent"]["n_genes"] == 57
    for plot in (zw.pl.volcano, zw.pl.ma):
        assert sorted(text.get_text() for text in plot(census, show=False).texts) == sorted(SYMBOLS)
        named = plot(census, genes=["S50", "ENSG0051"], show=False).texts
        assert {text.get_text() for text in named} == {"S50", "S51"}
    masked = edger(census.copy(), groups="a", mask_var=["TWIN", "S7"], gene_symbols="feature_name")
    assert list(masked.loc["a"].index) == ["ENSG0000", "ENSG0001", "ENSG0007"]
    values = zw.get.fitted(census, ["S9", "TWIN"], gene_symbols="feature_name")
    assert list(values) == ["S9", "TWIN", "TWIN"]
    np.testing.assert_array_equal(values, zw.get.fitted(census, ["ENSG0009", "ENSG0000", "ENSG0001"]))
    axes = sc.pl.rank_genes_groups(census, key="rank_genes_weighted", gene_symbols="feature_name", show=False)
    assert "S5" in [text.get_text() for text in axes[0].texts]
    with pytest.raises(KeyError, match="name it in `gene_symbols`"):
        zw.get.fitted(census, "S9")


def test_symbols_match_gene_sets_truths_and_other_tools_tables(census):
    found = zw.get.gsea(zw.tl.gsea(census, {"markers": SYMBOLS}, n_permutations=100, copy=True)).iloc[0]
    assert (found["size"], sorted(found["leading_edge"].split(";"))) == (N_MARKERS, sorted(SYMBOLS))
    theirs = pd.DataFrame({"pvalue": [1e-9, 1e-9, 0.9]}, ["S3", "S4", "S5"])
    results = {"ours": "rank_genes_weighted", "theirs": theirs}
    calls = zw.metrics.fdp_tpr(census, results, truth=SYMBOLS, gene_symbols="feature_name", levels=0.01)
    assert calls["tp"].to_list() == [N_MARKERS, 2]


def test_symbols_name_genes_in_the_count_models(census):
    adata = zw.tl.select_count_model(census, mask_var=["TWIN", "S20"], gene_symbols="feature_name", copy=True)
    assert zw.get.count_models(adata).dropna(subset="model")["feature_name"].to_list() == [
        "TWIN",
        "TWIN",
        "S20",
    ]
    assert zw.pl.count_fit(adata, "ENSG0020", show=False).get_title().startswith("S20: ")
    drawn = zw.pl.zeros_by_group(adata, "group", margin=0, show=False).get_xticklabels()
    assert "TWIN" in [text.get_text() for text in drawn]
    with pytest.raises(KeyError, match="'TWIN' names 2: 'ENSG0000', 'ENSG0001'"):
        zw.pl.count_fit(adata, "TWIN")
