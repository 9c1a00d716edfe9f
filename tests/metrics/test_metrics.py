import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import N_MARKERS, edger, simulate
from matplotlib.colors import to_rgba
from scipy import sparse, stats
from sklearn.metrics import precision_recall_curve, roc_auc_score, roc_curve

import zinbwave as zw

#: By hand. Five tests, so BH gives 0.005, 0.0333, 0.0333, 0.075 and 0.9.
TRUTH = [True, True, False, True, False, True]
PVALUES = [0.001, 0.02, 0.02, 0.06, 0.9, np.nan]


def genes(truth):
    names = [f"g{index}" for index in range(len(truth))]
    return ad.AnnData(np.ones((2, len(truth))), var=pd.DataFrame({"is_de": truth}, names))


def test_calls_at_nominal_levels_by_hand():
    table = zw.metrics.fdp_tpr(genes(TRUTH), PVALUES, levels=[0.001, 0.01, 0.05, 0.1])
    assert table["tp"].to_list() == [0, 1, 2, 3]
    np.testing.assert_allclose(table["fdp"], [0, 0, 1 / 3, 1 / 4])
    np.testing.assert_allclose(table["tpr"], [0, 1 / 4, 2 / 4, 3 / 4])


def test_curves_by_hand_call_ties_together_and_missing_genes_last():
    curve = zw.metrics.fdp_tpr(genes(TRUTH), PVALUES, levels=None)
    np.testing.assert_allclose(curve["threshold"], [0.001, 0.02, 0.06, 0.9])
    np.testing.assert_allclose(curve["fdp"], [0, 1 / 3, 1 / 4, 2 / 5])
    roc = zw.metrics.roc(genes(TRUTH), PVALUES)
    np.testing.assert_allclose(roc["fpr"], [0, 0, 0.5, 0.5, 1, 1])
    np.testing.assert_allclose(roc["tpr"], [0, 0.25, 0.5, 0.75, 0.75, 1])
    assert roc["auc"].iloc[0] == pytest.approx(4.5 / 8)


@pytest.mark.parametrize("seed", range(5))
def test_curves_equal_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    truth = rng.random(400) < 0.3
    pvalues = (rng.random(400) ** np.where(truth, 4, 1)).round(2)
    precision, recall, _ = precision_recall_curve(truth, -pvalues)
    curve = zw.metrics.fdp_tpr(genes(truth), pvalues, levels=None)
    np.testing.assert_allclose(curve[["fdp", "tpr"]].T, [1 - precision[-2::-1], recall[-2::-1]], atol=1e-12)

    pvalues[rng.random(400) < 0.1] = np.nan
    scores, roc = -np.nan_to_num(pvalues, nan=2), zw.metrics.roc(genes(truth), pvalues)
    np.testing.assert_allclose(roc[["fpr", "tpr"]].T, roc_curve(truth, scores, drop_intermediate=False)[:2])
    assert roc["auc"].iloc[0] == pytest.approx(roc_auc_score(truth, scores))


def test_any_tools_table_is_matched_by_name():
    adata = genes(TRUTH)
    pvalues = pd.Series(PVALUES, adata.var_names)
    tables = {
        "series": pvalues[::-1],
        "edgeR": pvalues.dropna().to_frame("PValue"),
        "limma": pd.DataFrame({"gene": adata.var_names, "P.Value": pd.array(PVALUES, "Float64")}),
        "more genes": pd.concat([pvalues, pd.Series({"other": np.nan})]).to_frame("p_val"),
    }
    found = zw.metrics.fdp_tpr(adata, tables, levels=0.05)
    assert found[["method", "tp", "fp"]].to_numpy().tolist() == [[label, 2, 1] for label in tables]
    filtered = pd.DataFrame({"pvalue": pvalues, "padj": [0.004, 0.03, np.nan, 0.04, 0.9, np.nan]})
    assert zw.metrics.fdp_tpr(adata, filtered, levels=0.05)[["tp", "fp"]].to_numpy().tolist() == [[3, 0]]


def test_our_keys_and_scanpys():
    adata = simulate()
    adata.var["is_de"] = np.arange(adata.n_vars) < N_MARKERS
    ours = edger(adata, weights=None).loc["a"]["pvals"][adata.var_names]
    adata.X = np.log1p(adata.X)
    sc.tl.rank_genes_groups(adata, "group", method="t-test")
    in_a = (adata.obs["group"] == "a").to_numpy()
    theirs = stats.ttest_ind(adata.X[in_a], adata.X[~in_a], equal_var=False).pvalue
    keys = ["rank_genes_weighted", "rank_genes_groups"]
    areas = zw.metrics.roc(adata, keys, group="a").groupby("method")["auc"].first()[keys]
    np.testing.assert_allclose(areas, [roc_auc_score(adata.var["is_de"], -each) for each in (ours, theirs)])
    with pytest.raises(ValueError, match=r"several groups: 'a', 'b', 'c'\. Name one"):
        zw.metrics.roc(adata, "rank_genes_groups")

    adata.obs["a or not"] = pd.Categorical(np.where(in_a, "a", "not/a"))
    sc.tl.rank_genes_groups(adata, "a or not", method="t-test")
    assert zw.metrics.roc(adata, "rank_genes_groups")["auc"].iloc[0] == pytest.approx(areas.iloc[1])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"results": "absent"}, KeyError, "holds no test"),
        ({"results": {}}, ValueError, "at least one method"),
        ({"results": [0.1, 0.2]}, TypeError, "each of the 6 genes"),
        ({"results": [0.1] * 5 + [3]}, ValueError, "from 0 to 1.*'g5'"),
        ({"results": pd.DataFrame({"score": [1]}, ["g0"])}, ValueError, "no p-values.*'score'"),
        ({"results": pd.DataFrame({"p": ["0,1"]}, ["g0"])}, ValueError, "'g0' has '0,1'"),
        ({"results": pd.DataFrame({"p": [0.1]})}, ValueError, "No gene of"),
        ({"results": pd.Series([0.1, 0.2], ["g0", "g0"])}, ValueError, "several rows for 'g0'"),
        ({"results": PVALUES, "truth": "absent"}, KeyError, "no column 'absent'"),
        ({"results": PVALUES, "levels": 5}, ValueError, "`levels`"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        zw.metrics.fdp_tpr(genes(TRUTH), **arguments)


def test_excess_zero_roc_equals_scikit_learns(fitted):
    rng, zeros = np.random.default_rng(0), fitted.X == 0
    truth = zeros & (rng.random(zeros.shape) > fitted.layers["zinb_weights"])
    fitted.layers["excess_zero"], fitted.layers["noise"] = sparse.csc_matrix(truth), rng.random(zeros.shape)
    areas = zw.metrics.excess_zero_roc(fitted, ["zinbwave", "noise"]).groupby("method")["auc"].first()
    for key, layer in (("zinbwave", "zinb_weights"), ("noise", "noise")):
        assert areas[key] == pytest.approx(
            roc_auc_score(truth[zeros], -fitted.layers[layer][zeros]), abs=1e-4
        )
    assert (
        zw.pl.excess_zero_roc(fitted, show=False).lines[0].get_label()
        == f"zinbwave (AUC {areas['zinbwave']:.2f})"
    )
    fitted.layers["excess_zero"] = ~zeros
    with pytest.raises(ValueError, match="must mark only zeros"):
        zw.metrics.excess_zero_roc(fitted)


def test_circles_are_filled_where_the_fdr_holds():
    results = {"_$a$": PVALUES, "silent": [np.nan] * 6}
    ax = zw.pl.fdp_tpr(
        genes(TRUTH), results, levels=[0.05, 0.01], styles={"_$a$": {"color": "red"}}, show=False
    )
    circles = ax.collections[0]
    np.testing.assert_allclose(circles.get_offsets(), [[0, 1 / 4], [1 / 3, 1 / 2]])
    np.testing.assert_array_equal(circles.get_facecolors(), [to_rgba("red"), to_rgba("white")])
    assert [text.get_text() for text in ax.get_legend().texts[:2]] == [r"_\$a\$", "silent"]


def test_a_long_roc_is_thinned_without_changing_its_area():
    rng = np.random.default_rng(0)
    truth = rng.random(30_000) < 0.1
    pvalues = np.where(rng.random(30_000) < 0.3, 1, rng.random(30_000) ** np.where(truth, 5, 1))
    x, y = zw.pl.roc(genes(truth), pvalues, show=False).lines[0].get_data()
    assert len(x) < 5000
    assert np.trapezoid(y, x) == pytest.approx(roc_auc_score(truth, -pvalues), abs=1e-4)
