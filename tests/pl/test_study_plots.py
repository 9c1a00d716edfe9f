import matplotlib.pyplot as plt
import numpy as np
import pytest
import scanpy as sc
from helpers import N_MARKERS, paired_donors

import zinbwave as zw


@pytest.fixture(scope="module")
def study():
    adata = paired_donors()
    adata.var["symbol"] = [f"G{index}" for index in range(adata.n_vars)]
    arguments = {"reference": "control", "sample_key": "donor", "split_by": "kind", "gene_symbols": "symbol"}
    zw.tl.rank_genes_weighted(adata, "condition", **arguments)
    zw.tl.pool_effects(adata)
    return adata


def get_texts(labels):
    return [label.get_text() for label in labels]


def test_counts_match_the_summary(study):
    ax, summary = zw.pl.de_counts(study, show=False), zw.get.de_summary(study)
    assert [bar.get_width() for bar in ax.patches] == [*-summary["n_down"], *summary["n_up"]]
    assert get_texts(ax.get_yticklabels())[0] == "p (6 v 6 samples)"


@pytest.mark.parametrize(("pooled", "column"), [(None, "lfc_posterior"), (False, "logfoldchanges")])
def test_heatmap_draws_requested_genes_in_order(study, pooled, column):
    ax = zw.pl.lfc_heatmap(study, genes=["G50", "G3"], pooled=pooled, show=False)
    expected = zw.get.de_table(study).pivot(index="symbol", columns="split", values=column).loc[["G50", "G3"]]
    np.testing.assert_allclose(ax.images[0].get_array(), expected)
    assert [line.get_ydata()[0] for line in ax.lines] == [1, 1, 1]
    assert get_texts(ax.get_xticklabels()) == list("pqr")


def test_heatmap_selects_the_responding_genes(study):
    labels = get_texts(zw.pl.lfc_heatmap(study, genes=14, show=False).get_yticklabels())
    assert set(labels) >= {f"G{index}" for index in range(10)}
    with pytest.raises(KeyError, match="absent"):
        zw.pl.lfc_heatmap(study, genes="absent")


def test_sample_expression_joins_each_donors_two_sums(study):
    lines = zw.pl.sample_expression(study, "G0", split="p", show=False).collections[0].get_segments()
    sums = sc.get.aggregate(study[study.obs["kind"] == "p"], ["donor", "condition"], "sum").layers["sum"]
    depths = sums[:, 10:].sum(1) * sums.sum() / sums[:, 10:].sum()  # from the genes that do not respond
    expected = np.log2(1 + 1e6 * sums[:, 0] / depths).reshape(6, 2)
    np.testing.assert_allclose(np.sort([line[:, 1] for line in lines], 0), np.sort(expected, 0), atol=0.25)


def test_volcanoes_and_samples_are_faceted_by_split(study):
    axes = zw.pl.volcano(study, genes=0, show=False)
    assert [ax.get_title() for ax in axes] == [f"{split}: treated vs control" for split in "pqr"]
    assert len(zw.pl.ma(study, "treated", split=["r", "p"], genes=0, show=False)) == 2
    axes = zw.pl.pseudobulk(study, split=["p", "q"], show=False)
    assert [ax.get_title() for ax in axes] == ["p", "q"]
    assert sorted(get_texts(axes[0].texts)) == sorted("012345" * 2)
    assert len(zw.pl.pseudobulk(study, "noise", ax=plt.subplots()[1]).collections[0].get_offsets()) == 36


@pytest.mark.parametrize("preset", [sc.Preset.ScanpyV1, sc.Preset.ScanpyV2Preview])
def test_dotplot_draws_top_markers_from_the_counts(tested, preset):
    with sc.settings.override(preset=preset):
        ax = zw.pl.marker_dotplot(tested, "a", n_genes=3, show=False)
    genes = get_texts(ax.get_xticklabels())
    assert set(genes) < set(tested.var_names[:N_MARKERS])
    assert get_texts(ax.get_yticklabels()) == ["a", "rest"]
    is_detected, in_group = tested[:, genes].X > 0, tested.obs["group"] == "a"
    expected = np.concatenate([is_detected[in_group].mean(0), is_detected[~in_group].mean(0)])
    np.testing.assert_allclose(ax.collections[0].get_sizes() / 170, expected)
    assert ax.collections[0].get_array()[:3].tolist() == [1, 1, 1]
