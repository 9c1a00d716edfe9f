import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

import zinbwave as zw
from zinbwave._anndata.read.any_results import read_result

TEST_ARGUMENTS = {"reference": "control", "sample_key": "donor", "split_by": "kind"}


def test_first_rows_follow_the_bound_among_discoveries(tested):
    table = zw.get.de_table(tested)
    table["bound"] = table["logfoldchanges"] - 3 * np.sign(table["logfoldchanges"]) * table["lfc_se"]
    ranked = zw.get.de_table(tested, sort_by="lfc_bound")
    for group, rows in table.groupby("group"):
        discoveries = rows.query("pvals_adj <= 0.05").sort_values("bound", ascending=False)
        parts = discoveries.query("scores > 0"), rows.drop(discoveries.index), discoveries.query("scores < 0")
        expected = pd.concat(parts)
        assert ranked["names"][ranked["group"] == group].to_list() == expected["names"].to_list()
        np.testing.assert_allclose(ranked["lfc_bound"][ranked["group"] == group], expected["bound"])
    assert ranked["names"].to_list() != table["names"].to_list()
    assert (
        zw.get.de_table(tested, n_genes=2)["names"].to_list()
        == table.groupby("group").head(2)["names"].to_list()
    )
    with pytest.raises(ValueError, match="`n_genes`"):
        zw.get.de_table(tested, n_genes=0)


def test_auc_sorting_requires_a_test_of_cells(donors):
    zw.tl.rank_genes_weighted(donors, "condition", **TEST_ARGUMENTS)
    with pytest.raises(ValueError, match="has no AUC"):
        zw.get.de_table(donors, sort_by="auc")


def test_summary_counts_cells_samples_and_discoveries(donors):
    donors = donors[(donors.obs["kind"] != "r") | (donors.obs["donor"] == 0)].copy()
    with pytest.warns(UserWarning, match="skipped"):
        zw.tl.rank_genes_weighted(donors, "condition", **TEST_ARGUMENTS)
    summary, table = (
        zw.get.de_summary(donors).set_index("split"),
        zw.get.de_table(donors, split="q", pval_cutoff=0.05),
    )
    assert summary.loc["q", "group":"n_tested"].to_list() == ["treated", "sample", 60, 60, 6, 6, 200]
    assert summary.loc["q", ["n_up", "n_down"]].to_list() == [
        (table["scores"] > 0).sum(),
        (table["scores"] < 0).sum(),
    ]
    assert summary["status"].to_list() == ["ok", "ok", "too few samples"]
    assert zw.get.de_summary(donors, split="q")["split"].to_list() == ["q"]
    assert zw.get.for_scanpy(donors).uns["rank_genes_groups"]["names"].dtype.names == (
        "p | treated",
        "q | treated",
    )
    assert "too few samples" in [text.get_text() for text in zw.pl.de_counts(donors, show=False).texts]


def test_results_of_format_1_have_a_summary_and_plots():
    adata = ad.read_h5ad(ROOT / "tests" / "data" / "results_v1.h5ad")
    keys = [
        key
        for key, record in adata.uns.items()
        if "names" in record and "kind" in record and "table" in record
    ]
    assert keys
    for key in keys:
        summary = zw.get.de_summary(adata, key=key)
        assert summary["n_cells_group"].isna().all()
        assert summary["n_significant"].sum() == len(zw.get.de_table(adata, key=key, pval_cutoff=0.05))
        assert zw.pl.de_counts(adata, key=key, show=False).patches


@pytest.mark.parametrize("method", ["edger", "deseq2", "voom"])
def test_joint_effect_size_ignores_a_level_without_counts(method):
    rng, levels = np.random.default_rng(0), np.repeat(list("abcd"), [100, 100, 100, 2])
    counts = rng.poisson(np.full((302, 100), 5))
    counts[:, 0] = rng.poisson(np.where(levels == "a", 2, 0.5)) * (levels != "d")
    counts[:, 1] = rng.poisson(20, 302) * (levels != "c")
    adata = ad.AnnData(counts, pd.DataFrame({"level": levels}).rename(str))
    zw.tl.rank_genes_weighted(
        adata, design="~ level", method=method, weights=None, calibrate=False, sample_key=False
    )
    effects = zw.get.de_table(adata).set_index("names")["logfoldchanges"]
    assert 0.7 < effects["0"] < (3 if method == "deseq2" else 2.2)  # DESeq2's errors leave out its ridge
    assert effects["1"] > 3
    assert zw.get.de_summary(adata)[["n_up", "n_down"]].isna().all(axis=None)
    for plot in (zw.pl.volcano, zw.pl.ma, zw.pl.de_counts):
        legend = " ".join(text.get_text() for text in plot(adata, show=False).get_legend().texts)
        assert "Differs" in legend
        assert "Higher" not in legend
    assert zw.pl.lfc_heatmap(adata, genes=2, show=False).images[0].get_clim()[0] == 0


def test_tables_of_illico_pdex_and_pertpy_are_read():
    adata = ad.AnnData(var=pd.DataFrame(index=["g1", "g2"]))
    pvalues, changes = [0.01, 0.5, 0.2, 0.001], np.array([2.0, -1.0, 0.5, -3.0])
    groups, genes = ["a", "a", "b", "b"], ["g1", "g2"] * 2
    columns = [
        {"pert": groups, "feature": genes, "statistic": 7.0, "z_score": changes, "fold_change": 2**changes},
        {"target": groups, "feature": genes, "log2_fold_change": changes, "fdr": [0.02, 0.5, 0.2, 0.002]},
        {"target": groups, "feature": genes, "fold_change": changes},
        {"contrast": groups, "variable": genes, "log_fc": changes},
        {"comparison": groups, "variable": genes, "log_fc": changes},
    ]
    frames = [pd.DataFrame({"p_value": pvalues} | values) for values in columns]
    reference_rows = frames[0][:2].assign(pert="control", statistic=-1.0)
    frames[0] = pd.concat([frames[0], reference_rows]).set_index(["pert", "feature"])
    assert list(read_result(adata, frames[0]).tables) == ["a", "b"]
    for frame in frames:
        table = read_result(adata, frame).get_signed_table("b")
        np.testing.assert_allclose(
            table.loc[["g1", "g2"], ["logfoldchanges", "pvals_adj"]], [[0.5, 0.2], [-3, 0.002]]
        )
    assert list(read_result(adata, frames[3][:2].assign(contrast=None)).tables) == [""]


def test_first_rows_by_auc(adata):
    zw.tl.rank_genes_weighted(adata, "group", weights=None, sample_key=False)
    expected = zw.get.de_table(adata).groupby("group")["auc"].nlargest(3)
    np.testing.assert_array_equal(zw.get.de_table(adata, sort_by="auc", n_genes=3)["auc"], expected)
