"""The markers that a biologist expects, with the right sign, under every method."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import METHODS, reference_data

import zinbwave as zw

KEY = "rank_genes_weighted"


def run(adata, groupby="group", groups="a", **arguments):
    zw.tl.rank_genes_weighted(adata, groupby, groups=groups, sample_key=False, **arguments)
    return zw.get.de_table(adata).set_index("names")


def umi_counts(n_cells, n_first, n_genes=400, seed=0):
    rng = np.random.default_rng(seed)
    mean = np.exp(rng.normal(0, 0.3, (n_cells, 1)) + rng.normal(0, 1, n_genes))
    adata = ad.AnnData(rng.poisson(rng.gamma(2, mean / 2)))
    adata.obs["group"] = np.where(np.arange(n_cells) < n_first, "a", "b")
    return adata


@pytest.fixture(scope="module")
def two_types():
    """Genes 0 to 59 are switched on in type a, so the fit takes their zeros in b for dropouts."""
    adata, rng = umi_counts(400, 120), np.random.default_rng(1)
    on = (np.arange(400) < 120)[:, None]
    adata.X[:, :60] = rng.poisson(rng.gamma(3, 2, (400, 60))) * (
        rng.random((400, 60)) < np.where(on, 0.97, 0.1)
    )
    # In 2.5% of type a, at high counts, and in 89% of the rest. The mean of 61 is the higher in a, by chance.
    adata.X[:, 60:62] = np.where(on, (np.arange(400) < 3)[:, None] * [30, 200], rng.poisson(2.2, (400, 2)))
    adata.obs.loc[["115", "116", "117", "118", "119"], "group"] = "b"
    zw.tl.fit_zinbwave(adata, n_comps=0)
    return adata


@pytest.mark.parametrize("method", METHODS)
def test_switched_genes_lead_though_some_cells_are_mislabelled(two_types, method):
    table = run(two_types, method=method)
    assert set(table.index[:60]) == set(two_types.var_names[:60])
    assert (table["pvals_adj"][:60] < 1e-10).all()
    assert (table["logfoldchanges"][:60] > 1.5).all()
    assert two_types.uns[KEY]["params"]["weights_share"][0] < 0.5
    assert not (run(two_types, method=method, calibrate=False)["pvals_adj"][table.index[:60]] < 1e-10).all()


@pytest.mark.parametrize("options", [*({"method": each} for each in METHODS), {"test": "both"}], ids=str)
def test_a_gene_that_most_cells_lack_is_never_called_raised(two_types, options):
    genes = run(two_types, **options).loc[["60", "61"]]
    assert not ((genes["pvals_adj"] < 0.05) & (genes["logfoldchanges"] > 0)).any()
    assert genes.loc["60", "logfoldchanges"] < 0
    assert genes.loc["61", "pvals_adj"] > 0.05


def test_weights_get_most_of_the_share_where_zeros_are_dropouts():
    rng = np.random.default_rng(0)
    mean = np.exp(rng.normal(4, 0.5, 600) + np.outer(np.arange(80) < 40, np.arange(600) < 60) * 0.6)
    adata = ad.AnnData(rng.negative_binomial(8, 8 / (8 + mean)) * (rng.random(mean.shape) > 0.5))
    adata.obs["group"] = np.repeat(["a", "b"], 40)
    table = run(adata)
    (share,) = adata.uns[KEY]["params"]["weights_share"]
    assert share > 0.8
    assert (table["pvals_adj"][adata.var_names[:60]] < 0.05).mean() > 0.8
    assert table["logfoldchanges"][adata.var_names[:60]].mean() == pytest.approx(0.6 / np.log(2), abs=0.1)


def test_an_erratic_gene_gets_the_same_p_value_beside_true_ones():
    alone = umi_counts(200, 100)
    alone.X[:, 0] = 0
    alone.X[[3, 17, 40, 71, 90, 150], 0] = 80, 45, 120, 30, 60, 2
    beside = alone.copy()
    beside.X[:100, 1:41] *= 4
    first, second = (run(adata).loc["0", "pvals"] for adata in (alone, beside))
    assert first > 0.01
    assert first / 2 < second < first * 2


@pytest.mark.parametrize("method", METHODS)
def test_fold_changes_of_five_cells_centre_near_zero(method):
    table = pd.concat(run(umi_counts(300, 5, seed=seed), method=method) for seed in range(2))
    assert abs(table["logfoldchanges"].median()) < 0.25
    assert table["logfoldchanges"].min() > -6


def test_a_change_of_nearly_all_genes_is_flagged_as_depth():
    adata = umi_counts(60, 30)
    adata.X[:30, 5:] *= 1000
    with pytest.warns(UserWarning, match="taken for sequencing depth.*size_factors"):
        run(adata)
    assert run(adata, size_factors=np.ones(60))["logfoldchanges"].median() == pytest.approx(10, abs=0.5)


def test_blood_cells_get_their_known_markers():
    table = run(reference_data("pbmc3k"), "cell_type", "all")
    of_type = dict(list(table.groupby("group")))
    for group, gene in {
        "B": "CD79A",
        "NK": "GZMB",
        "DC": "FCER1A",
        "CD14+ Mono": "CD14",
        "Platelet": "PF4",
    }.items():
        assert gene in of_type[group].index[: 15 if gene == "CD14" else 10]
    monocytes = of_type["CD14+ Mono"].loc[["LST1", "FCER1G", "SPI1", "CFD", "SERPINA1"]]
    assert ((monocytes["pvals_adj"] < 1e-10) & (monocytes["logfoldchanges"] > 1)).all()
    assert of_type["B"].loc["CD79A", "logfoldchanges"] > 4
    assert "C4orf3" not in of_type["Platelet"].index[:50]


@pytest.mark.parametrize("method", METHODS)
def test_interferon_raises_cxcl10(method):
    adata = reference_data("kang_ifnb")
    table = run(adata[adata.obs["cell_type"] == "CD14 Mono"].copy(), "condition", "stim", method=method)
    assert "CXCL10" in table.index[:20]
