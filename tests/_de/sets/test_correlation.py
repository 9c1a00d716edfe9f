import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse

import zinbwave as zw
from zinbwave._anndata.read.any_results import read_result
from zinbwave._anndata.read.replicates import read_replicates
from zinbwave._de.sets.correlation import Replicates, measure_inflation

N_SETS, SIZE = 40, 12
SETS = {f"set{index}": [str(index * SIZE + gene) for gene in range(SIZE)] for index in range(N_SETS)}
PLAIN = {"weights": None, "method": "voom", "calibrate": False}


def modules(unit):
    """Each set's genes share a factor that varies between cells or donors. Only set 0 follows the label."""
    rng, cells = np.random.default_rng(0), np.arange(240)
    obs = pd.DataFrame({"donor": (cells // 12).astype(str), "label": np.take(list("abcd"), cells // 12 % 4)})
    obs["half"], obs["time"] = (
        np.take(["x", "y"], cells % 2),
        rng.normal(size=240) + (obs["label"] == "a") * 3,
    )
    factors = rng.normal(0, 0.4, (240, N_SETS))[cells if unit == "cell" else cells // 12]
    factors[:, 0] += 1.5 * (obs["label"] == "a")
    return ad.AnnData(rng.poisson(np.exp(1.5 + np.repeat(factors, SIZE, axis=1))), obs=obs.rename(index=str))


def spread_of_null_sets(adata, **arguments):
    zw.tl.gsea(adata, SETS, **arguments)
    found = zw.get.gsea(adata)
    assert found["gene_set"][0] == "set0"
    return np.sqrt((found.query("gene_set != 'set0'")["nes"] ** 2).mean())


def test_inflation_equals_that_of_a_dense_correlation_matrix():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(rng.normal(size=(50, 1)) * (np.arange(30) < 8)))
    depth, group, members = rng.uniform(1, 2, 50), np.arange(50) < 20, np.arange(30) < 6
    design = np.column_stack([np.arange(50) % 2, 1 - np.arange(50) % 2, np.ones(50), rng.normal(size=50)])
    arrays = map(sparse.csr_array, (design, group[:, None] * 1.0))
    replicates = Replicates(sparse.csr_array(counts), np.arange(50), depth, *arrays)
    found = measure_inflation(replicates, np.arange(30), sparse.csr_array(members[:, None] * 1.0))

    values = np.log1p(counts / depth[:, None] * np.exp(np.log(depth).mean()))
    null, full = (values - each @ np.linalg.lstsq(each, values)[0] for each in (design, np.c_[design, group]))
    covariance = (full.T @ full / 46) / np.outer(*[np.sqrt((null**2).sum(0) / 47)] * 2)
    contrast = members - members.mean()
    assert found.df == 47
    assert found.factors.item() == pytest.approx(contrast @ covariance @ contrast / (contrast @ contrast))
    assert found.factors.item() > 2


@pytest.mark.parametrize(
    ("unit", "arguments"),
    [
        ("cell", {"groupby": "label"}),
        ("cell", {"groupby": "label", "reference": "d", "split_by": "half"}),
        ("cell", {"design": "~ half + time"}),
        ("donor", {"groupby": "label", "sample_key": "donor"}),
        ("donor", {"design": "~ 0 + label", "contrast": "label[a] - label[b]", "sample_key": "donor"}),
    ],
)
def test_correlated_genes_make_no_discoveries(unit, arguments):
    adata = modules(unit)
    zw.tl.rank_genes_weighted(adata, **PLAIN, **arguments)
    assert 0.6 < spread_of_null_sets(adata) < 1.25


def test_a_covariate_takes_its_correlation_away():
    adata = modules("cell")
    adata.X[::2, :SIZE] *= 8
    sizes = []
    for covariates in ([], "half"):
        zw.tl.rank_genes_weighted(adata, "label", groups="a", covariates=covariates, **PLAIN)
        ((_, replicates),) = read_replicates(adata, read_result(adata, "rank_genes_weighted"), ["a"])
        members = sparse.csr_array((np.arange(adata.n_vars) < SIZE)[:, None] * 1.0)
        sizes.append(measure_inflation(replicates, np.arange(adata.n_vars), members).factors.item())
    assert sizes[1] < 0.6 * sizes[0]


def test_other_tools_results_take_the_values_at_hand():
    adata = modules("cell")
    sc.pp.log1p(adata)
    sc.tl.rank_genes_groups(adata, "label", method="t-test")
    table = sc.get.rank_genes_groups_df(adata, None)
    assert 0.6 < spread_of_null_sets(adata, results="rank_genes_groups") < 1.25
    adata.raw, adata.X = adata, adata.X - 1
    assert 0.6 < spread_of_null_sets(adata, results=table) < 1.25
    with pytest.warns(UserWarning, match="correlation of 0.01"):
        assert spread_of_null_sets(ad.AnnData(var=adata.var), results=table) > 1.5


def test_random_sets_are_not_enriched_where_many_genes_change():
    adata, rng = modules("cell"), np.random.default_rng(1)
    table = pd.DataFrame(
        {"p": rng.random(adata.n_vars) ** rng.choice([1, 60], adata.n_vars)}, adata.var_names
    )
    sets = {index: rng.choice(adata.var_names, 20, replace=False) for index in range(1000)}
    zw.tl.gsea(adata, sets, results=table.assign(logFC=rng.choice([1, 1, -1], adata.n_vars)))
    assert 0.03 < (zw.get.gsea(adata)["pvals"] < 0.05).mean() < 0.07


def test_a_subset_of_the_tested_cells_is_warned_of():
    adata = modules("cell")
    zw.tl.rank_genes_weighted(adata, "label", **PLAIN)
    with pytest.warns(UserWarning, match="cells have changed"):
        assert 0.6 < spread_of_null_sets(adata[::2, 6:].copy()) < 1.25
