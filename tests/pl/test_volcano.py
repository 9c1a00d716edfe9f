from itertools import combinations

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from matplotlib.colors import to_hex

import zinbwave as zw
from zinbwave.pl._figure import spread_rare_genes


def dots(ax):
    points = np.vstack([each.get_offsets() for each in ax.collections])
    return points[np.argsort(points[:, 0])]


def test_volcano_and_ma_draw_the_table(tested, table):
    tested.uns["group_colors"] = ["#112233", "#445566", "#778899"]
    genes = table.loc["a"]
    ax = zw.pl.volcano(tested, "a", alpha=0.1, min_log2fc=1, show=False)
    expected = genes.assign(height=-np.log10(genes["pvals"])).sort_values("logfoldchanges")
    np.testing.assert_allclose(dots(ax), expected[["logfoldchanges", "height"]], atol=1e-6)
    higher = genes.query("pvals_adj <= 0.1 and logfoldchanges >= 1")
    assert len(ax.collections[1].get_offsets()) == len(higher) > 0
    assert to_hex(ax.collections[1].get_facecolor()[0]) == "#112233"
    assert ax.texts[0].get_text() == genes["scores"].abs().idxmax()
    assert not any(a.overlaps(b) for a, b in combinations([text.get_window_extent() for text in ax.texts], 2))
    expected = genes.sort_values("log_cpm")[["log_cpm", "logfoldchanges"]]
    np.testing.assert_allclose(dots(zw.pl.ma(tested, "a", genes=0, show=False)), expected)


def test_scanpys_results_take_their_abundance_from_the_counts(adata):
    adata.layers["counts"], adata.X = adata.X, np.log1p(adata.X)
    sc.tl.rank_genes_groups(adata, "batch", method="t-test")
    ax = zw.pl.ma(adata, key="rank_genes_groups", genes="gene3", show=False)
    shares = adata.layers["counts"] / adata.layers["counts"].sum(1, keepdims=True)
    np.testing.assert_allclose(dots(ax)[:, 0], np.sort(np.log2(1e6 * shares.mean(0))))
    assert (ax.get_title(), [text.get_text() for text in ax.texts]) == ("y vs rest", ["gene3"])


def test_extreme_and_missing_values_are_drawn_or_left_out():
    table = pd.DataFrame({"p": [0, 1e-20, 0.5, np.nan], "logFC": [np.inf, -2, 0, 1]}, ["$a$", "b", "c", "d"])
    adata = ad.AnnData(np.ones((2, 4)), var=table[[]])
    ax = zw.pl.volcano(adata, key=table, show=False)
    np.testing.assert_allclose(dots(ax), [[-2, 20], [0, np.log10(2)], [2, 323.7]], rtol=1e-3)
    assert ax.texts[0].get_text() == r"\$a\$"
    with pytest.raises(KeyError, match="'absent'"):
        zw.pl.volcano(adata, key=table, genes=["absent"])


def test_splits_and_contrasts_are_found_by_name(adata):
    shared = {"weights": None, "calibrate": False}
    zw.tl.rank_genes_weighted(adata, "group", groups="a", split_by="batch", **shared)
    expected = zw.get.de_table(adata, split="y")
    for key in ("rank_genes_weighted", zw.get.de_table(adata)):
        ax = zw.pl.volcano(adata, "y: a", key=key, genes=0, show=False)
        np.testing.assert_allclose(dots(ax)[:, 0], np.sort(expected["logfoldchanges"]))
    assert zw.pl.volcano(adata, split="y", show=False).get_title() == "y: a vs rest"
    assert zw.pl.ma(adata, "a", split="x", show=False).get_title() == "x: a vs rest"
    with pytest.raises(ValueError, match="no tested level 'z'"):
        zw.pl.volcano(adata, split="z")
    zw.tl.rank_genes_weighted(adata, design="~ age", **shared)
    assert zw.pl.ma(adata, genes=0, show=False).get_title() == "age"


@pytest.mark.parametrize(("crowded", "scale"), [(True, "function"), (False, "linear")])
def test_rare_genes_are_spread_along_the_abundance_axis(crowded, scale):
    log_cpm = 9.8 + (np.geomspace(1e-4, 5, 200) if crowded else np.linspace(0, 5, 200))
    _, ax = plt.subplots()
    ax.scatter(log_cpm, log_cpm)
    spread_rare_genes(ax, log_cpm)
    left, middle, right = ax.get_xaxis().get_transform().transform(np.percentile(log_cpm, [0, 75, 100]))
    assert ax.get_xscale() == scale
    assert (middle - left) / (right - left) > 0.5
