"""A covariate as codes, against the same covariate as columns."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import published

import zinbwave as zw
from zinbwave._design import groups, units


def batches(n_cells, n_levels):
    """The rarer genes have no count in some batches."""
    rng = np.random.default_rng(0)
    obs = pd.DataFrame(
        {"batch": pd.Categorical(np.arange(n_cells) % n_levels), "x": rng.normal(size=n_cells)}
    )
    obs["group"] = np.where(rng.random(n_cells) < np.where(obs["batch"].cat.codes % 2, 0.25, 0.75), "a", "b")
    log_mu = np.linspace(-2.5, 2, 60) + rng.normal(0, 0.7, (n_levels, 60))[obs["batch"].cat.codes]
    log_mu += np.outer(obs["group"] == "a", np.arange(60) == 50) * 1.5
    adata = ad.AnnData(rng.negative_binomial(3, 3 / (3 + np.exp(log_mu))), obs=obs.rename(index=str))
    adata.layers["w"] = np.where(adata.X == 0, rng.uniform(0.3, 1, adata.shape), 1)
    return adata


@pytest.mark.parametrize("method", ["edger", "deseq2", "voom"])
def test_codes_give_the_results_of_columns(method, monkeypatch):
    adata, arguments = batches(260, 13), {"groupby": "group", "groups": "a", "covariates": ["batch", "x"]}
    coded = published(adata, method, weights="w", **arguments)
    monkeypatch.setattr(groups, "FEW_LEVELS", 100)
    columns = ["scores", "logfoldchanges", "lfc_se", "dispersion"]
    wanted = published(adata, method, weights="w", **arguments)[columns]
    assert not coded[columns].equals(wanted)
    pd.testing.assert_frame_equal(coded[columns], wanted, rtol=2e-3, atol=2e-3)


def test_more_levels_than_a_design_has_room_for():
    adata = batches(2400, 400)
    zw.tl.rank_genes_weighted(
        adata, "group", groups="a", covariates="batch", method="deseq2", weights=None, calibrate=False
    )
    top = zw.get.de_table(adata).iloc[0]
    assert (top["names"], top["logfoldchanges"]) == ("50", pytest.approx(1.5 / np.log(2), abs=0.25))


@pytest.mark.parametrize(
    "arguments",
    [
        {"design": "~ batch + x + group", "method": "voom"},
        {
            "design": "~ 0 + group + x",
            "contrast": "group[a] - group[b]",
            "covariates": "batch",
            "calibrate": False,
        },
        {"design": "~ batch + x * group", "contrast": "group", "method": "deseq2"},
    ],
)
def test_a_contrast_beside_codes_is_that_beside_columns(arguments, monkeypatch):
    adata, tables = batches(260, 13), []
    for few in (12, 100):
        monkeypatch.setattr(units, "FEW_LEVELS", few)
        zw.tl.rank_genes_weighted(adata, weights=None, **arguments)
        columns = ["names", "scores", "logfoldchanges", "lfc_se"]
        tables.append(zw.get.de_table(adata)[columns].set_index("names").sort_index())
    assert not tables[0].equals(tables[1])
    pd.testing.assert_frame_equal(*tables, rtol=0.03, atol=0.1)  # x is binned in another basis


def test_a_contrast_in_hundreds_of_batches():
    adata = batches(2400, 400)
    adata.obs["batch_arm"] = adata.obs["group"]
    zw.tl.rank_genes_weighted(adata, design="~ batch + batch_arm", contrast="batch_arm", weights=None)
    found = zw.get.de_table(adata).set_index("names")
    assert found.index[found["pvals_adj"] < 0.01].to_list() == ["50"]
    assert found.loc["50", "logfoldchanges"] == pytest.approx(-1.5 / np.log(2), abs=0.25)
    adata.obs["site"] = adata.obs["batch"].cat.codes % 2 == 0
    with pytest.raises(ValueError, match="effects of 'site', 'batch' cannot be told apart"):
        zw.tl.rank_genes_weighted(adata, design="~ batch + x + site", weights=None)
