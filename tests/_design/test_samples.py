"""Tests whose unit is the sample."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, published, reference_data
from scipy import sparse

import zinbwave as zw
from zinbwave._matrix.counts import Counts
from zinbwave._models.glm.data import GlmData
from zinbwave._models.glm.dispersion import residual_deviances
from zinbwave._numerics.design_matrix import Design

COMPARED = ["logfoldchanges", "pvals", "dispersion"]


def summed(adata, keys):
    sums = (
        pd.DataFrame(adata.X.astype(int), adata.obs_names)
        .groupby([adata.obs[key] for key in keys], observed=True)
        .sum()
    )
    return ad.AnnData(sums.to_numpy(), obs=sums.index.to_frame(index=False).astype(str).rename(index=str))


def test_donors_are_not_taken_for_effects(donors):
    cells = published(donors, "edger", groupby="arm", groups="first", weights=None)
    zw.tl.rank_genes_weighted(donors, "arm", groups="first", sample_key="donor")
    assert (cells["pvals_adj"] < 0.05).sum() > 50
    assert not (zw.get.de_table(donors)["pvals_adj"] < 0.05).any()
    params = donors.uns["rank_genes_weighted"]["params"]
    assert [params[name] for name in ("unit", "method", "test", "calibrate")] == [
        "sample",
        "edger",
        "ql",
        False,
    ]


@pytest.mark.parametrize(("method", "test"), [("edger", "ql"), ("deseq2", "lrt"), ("voom", "t")])
@pytest.mark.parametrize(
    "arguments",
    [
        {"groupby": "condition", "groups": "treated", "sample_key": "sample", "covariates": ["donor"]},
        {"groupby": "condition", "groups": "treated", "sample_key": "donor"},
        {"groupby": "condition", "groups": "treated", "sample_key": "donor", "design": "~ C(donor) + arm"},
        {"design": "~ donor + condition", "sample_key": "sample"},
        {"design": "~ donor + condition", "sample_key": "donor"},
    ],
    ids=["covariate", "within donors", "redundant", "formula", "formula of donors"],
)
def test_a_paired_test_is_the_bulk_test_of_the_sums(donors, arguments, method, test):
    bulk = summed(donors, ["donor", "condition"])
    expected = published(bulk, method, design="~ donor + condition", weights=None, test=test)
    found = published(donors, method, **arguments)
    pd.testing.assert_frame_equal(found[COMPARED], expected[COMPARED], rtol=2e-3, atol=1e-4)
    assert (found["pvals_adj"][:10] < 0.05).all()
    np.testing.assert_allclose(found["pct_group"], (donors.X[180:] > 0).mean(0))


def test_the_rest_is_summed_once_in_each_sample(donors):
    donors.obs["is_q"] = donors.obs["kind"] == "q"
    expected = published(
        summed(donors, ["donor", "is_q"]), "edger", design="~ donor + is_q", weights=None, test="ql"
    )
    found = published(donors, "edger", groupby="kind", groups="q", sample_key="donor")
    pd.testing.assert_frame_equal(found[COMPARED], expected[COMPARED], rtol=2e-3, atol=1e-4)
    assert zw.pl.bcv(donors, show=False).get_title() == "Unweighted, by kind"


def test_only_the_fitted_terms_that_describe_samples_are_inherited(donors):
    zw.tl.fit_zinbwave(donors, n_comps=0, design="~ noise + sample + arm")
    zw.tl.rank_genes_weighted(donors, "condition", sample_key="sample")
    assert list(donors.uns["rank_genes_weighted"]["params"]["adjusted_for"]) == ["arm"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"groupby": "arm", "covariates": "noise", "method": "voom"},
            "'noise' varies within.*sample_key=False",
        ),
        ({"design": "~ kind + arm", "sample_key": "donor", "method": "deseq2"}, "'kind' varies within"),
        ({"groupby": "condition", "sample_key": "condition"}, "a single sample.*sample_key=False"),
        ({"groupby": "condition", "sample_key": "condition", "covariates": "noise"}, "a single sample"),
        ({"groupby": "arm", "sample_key": "donor", "covariates": "donor"}, "'donor'"),
        ({"groupby": "arm", "test": "zero"}, "only the mean.*sample_key=False"),
        ({"groupby": "arm", "weights": "own"}, "only the mean.*sample_key=False"),
        ({"groupby": "arm", "sample_key": "donor", "min_cells": 61}, "Lower `min_cells`"),
        ({"groupby": "arm", "min_cells": -1}, "`min_cells` must be"),
    ],
)
def test_errors(donors, arguments, message):
    before = donors.copy()
    with pytest.raises(ValueError, match=message):
        zw.tl.rank_genes_weighted(donors, **arguments)
    assert_same(donors, before)


@pytest.mark.parametrize("groups", ["all", "first"])
def test_stray_cells_do_not_make_a_test_paired(donors, groups):
    donors.obs.loc[["0", "3"], "arm"] = ["second", "third"]
    with pytest.raises(ValueError, match="'0', '3' hold cells of several"):
        zw.tl.rank_genes_weighted(
            donors, "arm", groups=groups, sample_key="donor", min_cells=1, method="voom"
        )
    zw.tl.rank_genes_weighted(donors, "arm", groups="first", sample_key="donor")
    assert not len(donors.uns["rank_genes_weighted"]["params"]["adjusted_for"])


def test_zeros_that_two_terms_explain_together_carry_no_df():
    """Four pairs and a lone control. The first gene has counts in both conditions, yet none to compare."""
    donor, treated = np.arange(9) // 2, np.arange(9) % 2
    design = Design.of_labels(treated).join(Design.of_labels(donor)).independent()
    by_gene = [[0, 3, 0, 2, 0, 0, 0, 0, 4], [1, 3, 2, 2, 0, 0, 0, 0, 4], [1, 3, 2, 2, 5, 1, 0, 2, 4]]
    data = GlmData(Counts(sparse.csr_array(np.transpose(by_gene))), None, np.zeros(9), design.strata())
    deviance, df = residual_deviances(data, design, np.full(3, 0.1))
    assert df.tolist() == [0, 1, 3]
    assert deviance[0] < 1e-4


def test_interferon_genes_lead():
    adata = reference_data("kang_ifnb")
    adata = adata[adata.obs["cell_type"].isin(["CD14 Mono", "Eryth"])].copy()
    with pytest.warns(UserWarning, match="skipped in 'Eryth'"):
        zw.tl.rank_genes_weighted(
            adata,
            "condition",
            reference="ctrl",
            sample_key="sample",
            covariates="donor",
            split_by="cell_type",
        )
    top = zw.get.de_table(adata, split="CD14 Mono").head(20)
    assert top["names"].str.match("IFI|CXCL1|CMPK2|DHX58|DDX58|NT5C3A|PLSCR1|RTP4|HERC5|MT2A").sum() >= 10


def test_small_samples_are_left_out(donors):
    few = donors[(donors.obs["donor"] != 0) | (np.arange(360) < 18)].copy()
    found = published(few, "edger", groupby="arm", groups="first", sample_key="donor")
    expected = published(
        few[few.obs["donor"] != 0].copy(), "edger", groupby="arm", groups="first", sample_key="donor"
    )
    pd.testing.assert_frame_equal(found, expected)


def test_rows_that_are_sums_already_are_all_kept(donors):
    arguments = {"groupby": "condition", "groups": "treated", "sample_key": "donor"}
    found = published(summed(donors, ["donor", "condition"]), "edger", **arguments)
    pd.testing.assert_frame_equal(
        found[COMPARED], published(donors, "edger", **arguments)[COMPARED], rtol=1e-6
    )


def test_a_type_that_too_few_donors_have_gets_a_status(donors, tmp_path):
    adata = donors[(donors.obs["kind"] != "p") | (donors.obs["donor"] == 0)].copy()
    with pytest.warns(UserWarning, match="skipped in 'p'"):
        zw.tl.rank_genes_weighted(adata, "condition", groups="treated", split_by="kind")
    adata.write_h5ad(tmp_path / "saved.h5ad")
    adata = ad.read_h5ad(tmp_path / "saved.h5ad")
    untested = zw.get.de_table(adata, split="p")
    assert set(untested["status"]) == {"too few samples"}
    assert untested["pvals"].isna().all()
    assert set(zw.get.de_table(adata, split="q").head(10)["names"]) == set(adata.var_names[:10])
    assert zw.pl.bcv(adata, show=False).get_title().endswith("in q")
    assert set(zw.get.pseudobulk(adata).obs["kind"]) == {"q", "r"}
    with pytest.warns(UserWarning, match="skipped in 'p'"):
        zw.tl.rank_genes_weighted(adata, "kind", sample_key="donor")
    assert zw.get.de_table(adata).groupby("group")["pvals"].count().to_list() == [0, 200, 200]


@pytest.mark.parametrize(
    "arguments",
    [{"groupby": "condition", "groups": "1"},
     {"groupby": "condition", "groups": "1", "sample_key": "sample", "covariates": "donor"},
     {"design": "~ donor + condition", "sample_key": "sample"}],
    ids=["found", "covariate", "formula"],
)  # fmt: skip
def test_hundreds_of_paired_donors(arguments):
    rng, cells = np.random.default_rng(0), np.arange(400 * 20)
    obs = pd.DataFrame(
        {"donor": cells // 20, "condition": cells % 2, "sample": cells // 20 * 2 + cells % 2}
    ).astype(str)
    log_mu = rng.normal(0, 1, (400, 60))[cells // 20] + 0.1 * np.outer(cells % 2, np.arange(60) < 5)
    adata = ad.AnnData(rng.poisson(np.exp(log_mu)), obs=obs.rename(index=str).assign(depth=1.0))
    zw.tl.rank_genes_weighted(adata, size_factors="depth", **arguments)
    found = zw.get.de_table(adata).query("pvals_adj < 0.01")
    assert set(found["names"]) == set("01234")
    assert found["logfoldchanges"].mean() == pytest.approx(0.1 / np.log(2), abs=0.03)


def test_pseudobulk_holds_the_sums_and_what_describes_them(donors):
    zw.tl.rank_genes_weighted(donors, "condition")
    found, expected = zw.get.pseudobulk(donors), summed(donors, ["condition", "donor"])
    np.testing.assert_array_equal(found.X, expected.X)
    assert list(found.obs) == ["donor", "condition", "sample", "arm", "noise", "n_cells"]
    assert found.obs.loc["2 | treated", ["arm", "n_cells"]].to_list() == ["first", 30]
    assert found.obs.loc["2 | treated", "noise"] == pytest.approx(donors.obs["noise"][182::6].mean())
    donors.obs["condition"] = donors.obs["kind"]
    with pytest.raises(ValueError, match="have changed"):
        zw.get.pseudobulk(donors)
    zw.tl.rank_genes_weighted(donors, "kind", weights=None, sample_key=False)
    with pytest.raises(ValueError, match="test of cells"):
        zw.get.pseudobulk(donors)


def test_an_odd_donor_stands_out_in_the_plot(donors):
    donors.X = donors.X * np.where(np.outer(donors.obs["donor"] == 4, np.arange(200) % 3 == 0), 10, 1)
    zw.tl.rank_genes_weighted(donors, "arm")
    for color in (None, "noise"):
        places = {text.get_text(): text.xy[0] for text in zw.pl.pseudobulk(donors, color, show=False).texts}
        assert max(places, key=lambda name: abs(places[name])) == "4"
    with pytest.raises(ValueError, match="'kind' varies within"):
        zw.pl.pseudobulk(donors, "kind")


def discoveries(adata, *groupby, **arguments):
    zw.tl.rank_genes_weighted(adata, *groupby, **arguments)
    table = zw.get.de_table(adata)
    assert table["pvals"].notna().all()
    return set(table.query("pvals_adj < 0.05")["names"].astype(int))


@pytest.mark.parametrize(
    "arguments", [{"groupby": "arm"}, {"design": "~ arm"}, {"design": "~ noise + arm"}], ids=str
)
def test_a_stray_cell_changes_neither_the_unit_nor_the_answer(donors, arguments):
    del donors.obs["sample"]
    donors.obs["sample_tags"] = [["a"]] * donors.n_obs
    donors.obs.loc["0", "arm"] = "second"
    assert not discoveries(donors, **arguments)
    assert zw.get.pseudobulk(donors).n_obs == 6
    donors.obs["donor"] = np.arange(360) // 60
    with pytest.raises(ValueError, match="have changed"):
        zw.get.pseudobulk(donors)


@pytest.mark.parametrize("reference", ["healthy", "control"])
def test_paired_patients_beside_healthy_donors(donors, reference):
    adata = donors[(donors.obs["donor"].astype(int) > 1) | (donors.obs["condition"] == "control")].copy()
    adata.obs.loc[adata.obs["donor"].astype(int) < 2, "condition"] = "healthy"
    found = discoveries(adata, "condition", groups="treated", reference=reference)
    assert len(found - set(range(10))) <= 1
    assert zw.get.de_table(adata).query("names.astype('int') < 10")["logfoldchanges"].mean() == pytest.approx(
        1.44, abs=0.4
    )


def test_a_covariate_of_the_donors_counts_beside_one_of_the_cells(donors):
    donors.obs["site"] = donors.obs["donor"].astype(int).isin([0, 1, 3])
    donors.obs["stage"] = np.where(donors.obs["arm"] == "first", "healthy", donors.obs["condition"])
    donors.X = donors.X * np.where(np.outer(donors.obs["site"], np.arange(200) >= 180), 50, 1)
    zw.tl.rank_genes_weighted(
        donors, "stage", groups="control", reference="healthy", covariates=["site", "noise"]
    )
    assert abs(zw.get.de_table(donors).query("names.astype('int') >= 180")["logfoldchanges"].mean()) < 0.4


def test_a_lone_gene_is_not_found_by_rounding(donors):
    assert not discoveries(donors[donors.X[:, 72] > 0, 72].copy(), "condition", covariates="noise")


def test_antibodies_do_not_inform_the_genes(donors):
    zw.tl.rank_genes_weighted(donors, "condition", groups="treated")
    rng = np.random.default_rng(0)
    proteins = rng.poisson(rng.lognormal(4, 1, (12, 150))[pd.factorize(donors.obs["sample"])[0]])
    both = ad.AnnData(np.hstack([donors.X, proteins]), obs=donors.obs)
    both.var["feature_types"] = np.repeat(["Gene Expression", "Antibody Capture"], [200, 150])
    zw.tl.rank_genes_weighted(both, "condition", groups="treated", mask_var=np.ones(350, bool))
    expected, found = (
        zw.get.de_table(each).set_index("names").loc[donors.var_names, "scores"] for each in (donors, both)
    )
    np.testing.assert_allclose(found, expected, rtol=0.02, atol=0.02)


def test_sums_at_numbered_times_are_all_kept(donors):
    sums = summed(donors, ["donor", "condition"])
    sums.obs["day"] = 7.0 * (sums.obs["condition"] == "treated")
    assert discoveries(sums, design="~ day", sample_key="donor") >= set(range(10))
