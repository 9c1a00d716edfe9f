import sys

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import REFERENCE_DATA, assert_same, reference_data
from scipy import stats

import zinbwave as zw
from zinbwave._anndata.read.any_results import read_result
from zinbwave._design.gene_sets import read_gene_sets

NAMES = np.array([f"Gene{index}" for index in range(300)])
SETS = {"up/$high$": NAMES[:60:3], "down": NAMES[-45::3], "even": NAMES[5::15], "tiny": NAMES[:3]}
CLEAN = "up, high\tna\tA\tB\tC\nβ cells\t\tD\tE\n"


@pytest.fixture
def ranked():
    """An object, a tool's table for it, and the z behind that, which falls from the first gene to the last."""
    z = np.sort(np.random.default_rng(0).normal(0, 2, len(NAMES)))[::-1]
    table = pd.DataFrame({"pvalue": 2 * stats.norm.sf(np.abs(z)), "log2FoldChange": np.sign(z)}, NAMES)
    counts = np.random.default_rng(1).poisson(5, (40, len(NAMES)))
    return ad.AnnData(counts, var=pd.DataFrame(index=NAMES)), table, z


def enrichment_score(z, members):
    walk = np.cumsum(np.where(members, np.abs(z) / np.abs(z[members]).sum(), -1 / (~members).sum()))
    return walk[np.abs(walk).argmax()]


def test_scores_equal_a_running_sum_and_its_permutations(ranked):
    adata, table, z = ranked
    zw.tl.gsea(adata, SETS, method="preranked", results=table, n_permutations=2000)
    found, rng = zw.get.gsea(adata).set_index("gene_set"), np.random.default_rng(1)
    assert found.index.to_list() == ["up/$high$", "even", "down"]
    for name, row in found.iterrows():
        members = np.isin(NAMES, SETS[name])
        score = enrichment_score(z, members)
        null = np.array([enrichment_score(z, rng.permutation(members)) for _ in range(2000)])
        null = np.abs(null[null * score > 0])
        assert row["es"] == pytest.approx(score, abs=1e-5)
        assert row["nes"] == pytest.approx(score / null.mean(), rel=0.05)
        assert row["pvals"] == pytest.approx((null >= abs(score)).mean(), abs=0.05)
    np.testing.assert_allclose(found["pvals_adj"], stats.false_discovery_control(found["pvals"]))
    assert found.loc["down", "leading_edge"].split(";") == list(SETS["down"][::-1])
    zw.tl.gsea(adata, SETS, results=table)
    columns, ends = ["size", "es", "leading_edge"], ["up/$high$", "down"]
    pd.testing.assert_frame_equal(
        zw.get.gsea(adata).set_index("gene_set").loc[ends, columns], found.loc[ends, columns], atol=1e-5
    )


def test_underflowed_pvalues_rank_first_by_their_statistic(ranked):
    adata, table, z = ranked
    table["stat"] = z
    table.iloc[[0, 1, 2, -1], 0] = 0
    table.iloc[3, 0] = 1e-320
    scores = read_result(adata, table).get_signed_table("")["scores"]
    assert np.isfinite(scores).all()
    assert (np.diff(scores) < 0).all()
    np.testing.assert_allclose(scores[4:-1], z[4:-1])


@pytest.mark.parametrize("method", ["camera", "preranked"])
def test_many_pvalues_of_one_are_no_obstacle(ranked, method):
    adata, table, z = ranked
    table.loc[np.abs(z) < 1.5, "pvalue"] = 1
    zw.tl.gsea(adata, {"top": NAMES[:3]}, method=method, results=table, min_size=3, n_permutations=500)
    assert zw.get.gsea(adata)["es"].item() == pytest.approx(1)


@pytest.mark.parametrize("method", ["camera", "preranked"])
def test_ties_and_order_change_nothing_and_print_nothing(ranked, method, capfd):
    adata, table, _ = ranked
    table["pvalue"] = table["pvalue"].round(1)
    first = zw.tl.gsea(adata, SETS, method=method, results=table, n_permutations=200, copy=True)
    assert "gsea" not in adata.uns
    zw.tl.gsea(adata, dict(reversed(SETS.items())), method=method, results=table[::-1], n_permutations=200)
    assert_same(first.uns, adata.uns)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_methods_and_groups_are_saved_and_drawn(ranked, kind, tmp_path):
    adata, table, _ = ranked
    both = pd.concat(
        [table.assign(group="a/b"), table.assign(group="c", log2FoldChange=-table["log2FoldChange"])]
    )
    partial = both.drop(SETS["down"])
    zw.tl.gsea(adata, SETS, results={"one": both, "two": partial})
    getattr(adata, f"write_{kind}")(path := tmp_path / f"saved.{kind}")
    loaded = getattr(ad, f"read_{kind}")(path)
    assert_same(zw.get.gsea(loaded), zw.get.gsea(adata))
    assert loaded.uns["gsea"]["format_version"] >= 1

    ax = zw.pl.gsea(loaded, gene_sets=["down", "up/$high$"], show=False)
    assert [label.get_text() for label in ax.get_xticklabels()] == [
        "one: a/b",
        "one: c",
        "two: a/b",
        "two: c",
    ]
    assert ax.get_yticklabels()[1].get_text() == r"up/\$high\$"
    signs = np.sign(ax.images[0].get_array().filled(0))
    np.testing.assert_array_equal(signs, [[-1, 1, 0, 0], [1, -1, 1, -1]])
    assert len(ax.lines) == 6


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "My sets\t\t\t\n" + CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n \n\t\t\n"),
        '"up, high"\tna\tA \tB\tC\tA\nβ cells\t\tD\tE\t\t\n',
    ],
)
def test_gmt_files_as_people_save_them(text, tmp_path):
    (path := tmp_path / "sets.gmt").write_bytes(text.encode())
    assert read_gene_sets(path) == {"up, high": {"A", "B", "C"}, "β cells": {"D", "E"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\nset,na,A,B\n", "Line 2 .* tabs"),
        (b"s\t\tA\ns\t\tB\n", "Line 2 .* 's'"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"\r\n", "is empty"),
        (b"s\t\tA\0\n", "Line 1 .* control character"),
    ],
)
def test_unreadable_gmt_files(content, message, tmp_path):
    (path := tmp_path / "sets.gmt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_gene_sets(str(path))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"gene_sets": "absent.gmt"}, FileNotFoundError, "absent.gmt"),
        ({"gene_sets": {"s": "Gene1"}}, TypeError, "list of gene names"),
        ({"gene_sets": {"s": np.strings.upper(NAMES[:20])}}, ValueError, "'GENE0'.*case.*'Gene0'"),
        ({"results": np.full(len(NAMES), 0.5)}, ValueError, "no log2 fold changes"),
        ({"method": "fry"}, ValueError, "'camera', 'preranked'"),
        ({"max_size": 5}, ValueError, "`max_size`"),
    ],
)
def test_bad_input_leaves_no_trace(ranked, arguments, error, message):
    adata, table, _ = ranked
    with pytest.raises(error, match=message):
        zw.tl.gsea(adata, **{"gene_sets": SETS, "results": table} | arguments)
    assert not adata.uns


def test_a_missing_library_is_named(ranked, monkeypatch):
    monkeypatch.setitem(sys.modules, "gseapy", None)
    with pytest.raises(ImportError, match="pip install"):
        zw.tl.gsea(ranked[0], SETS, method="preranked", results=ranked[1])


def test_memory_sets_are_enriched_in_memory_cells():
    adata = reference_data("pbmc_cd4")
    naive = adata.var.rename(columns={"r_edger_PValue": "PValue", "r_edger_logFC": "logFC"})
    assert "Naive" in adata.uns["r"]["tested"]
    zw.tl.gsea(
        adata,
        REFERENCE_DATA / "xcell.gmt",
        method="preranked",
        results=naive.assign(logFC=-naive["logFC"]),
        n_permutations=1000,
    )
    found = zw.get.gsea(adata).query("nes > 0 and pvals_adj < 0.1")["gene_set"]
    assert {"CD4+ Tem", "CD4+ memory T-cells"} <= set(found)


@pytest.mark.parametrize(("direction", "signs"), [("both", [-1, 1]), ("up", [1]), ("down", [-1])])
def test_over_representation_equals_fishers_test_among_adjusted_genes(ranked, direction, signs):
    adata, table, _ = ranked
    table["padj"] = table["pvalue"].where(np.arange(len(table)) % 7 > 0)
    zw.tl.gsea(adata, SETS, method="ora", results=table, direction=direction)
    background = table.dropna()
    is_discovery = (background["padj"] <= 0.05) & background["log2FoldChange"].isin(signs)
    result = zw.get.gsea(adata)
    assert len(result) == 3
    for row in result.itertuples():
        is_member = background.index.isin(SETS[row.gene_set])
        expected = stats.fisher_exact(pd.crosstab(is_member, is_discovery), alternative="greater").pvalue
        assert row.pvals == pytest.approx(expected)
        assert row.es == pytest.approx(is_discovery[is_member].mean() / is_discovery.mean())
        assert set(row.leading_edge.split(";")) - {""} == set(background.index[is_member & is_discovery])


def test_network_tables_are_split_by_the_sign_of_their_weights():
    network = pd.DataFrame({"source": list("aaab"), "target": list("wxyz"), "weight": [1, -0.5, 0, 2]})
    assert read_gene_sets(network) == {"a": {"w"}, "a (negative)": {"x"}, "b": {"z"}}
    assert read_gene_sets(network.drop(columns="weight")) == {"a": set("wxy"), "b": {"z"}}
    with pytest.raises(ValueError, match="'source'"):
        read_gene_sets(network.drop(columns="source"))


def test_interferon_response_is_found_in_three_donors():
    adata = reference_data("kang_ifnb")
    adata = adata[adata.obs["cell_type"].isin(["CD8 T", "T activated"])].copy()
    zw.tl.rank_genes_weighted(adata, "condition", reference="ctrl", split_by="cell_type", sample_key="donor")
    zw.tl.gsea(adata, REFERENCE_DATA / "hallmark.gmt")
    for split in ("CD8 T", "T activated"):
        table = zw.get.gsea(adata, "stim", split=split).set_index("gene_set")
        assert table.loc["HALLMARK_INTERFERON_ALPHA_RESPONSE", "pvals_adj"] < 0.05
