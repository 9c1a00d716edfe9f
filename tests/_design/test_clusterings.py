"""Which labels are taken to be made from the counts, and so cross-fitted."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from sklearn.cluster import KMeans

import zinbwave as zw
from zinbwave._anndata.read.annotations import read_annotations
from zinbwave._de.engines import DEFAULT
from zinbwave._design.arguments import DesignArguments
from zinbwave._design.clusterings import choose_clustering

CELL_COUNT = 600
GUIDES = np.resize(["control", "control", "weak", "inert"], CELL_COUNT)

pytestmark = pytest.mark.filterwarnings("ignore:No marker")


@pytest.fixture(scope="module")
def _noise():
    """One population, clustered as usual. The weak guide lowers the first gene alone."""
    rng = np.random.default_rng(0)
    means = np.outer(rng.lognormal(0, 0.3, CELL_COUNT), np.append(8, rng.lognormal(-0.5, 1.2, 599)))
    means[GUIDES == "weak", 0] /= 4
    counts = rng.poisson(means * rng.gamma(4, 0.25, means.shape))
    adata = ad.AnnData(np.log1p(600 * counts / counts.sum(1, keepdims=True)), layers={"counts": counts})
    sc.pp.pca(adata, 20)
    sc.pp.neighbors(adata, transformer="sklearn", method="gauss")
    sc.tl.leiden(adata, resolution=1.0, flavor="igraph", n_iterations=2)
    return adata


@pytest.fixture
def noise(_noise):
    return _noise.copy()


def is_cross_fitted(adata, labels, name="labels", **arguments):
    adata.obs[name] = pd.Categorical(labels)
    asked = DesignArguments(name, **arguments)
    return choose_clustering(read_annotations(adata), asked, DEFAULT, None).column == name


def remove_structure(adata):
    del adata.obsp["connectivities"], adata.obsm["X_pca"]


def count_discoveries(adata, *groupby, **arguments):
    zw.tl.rank_genes_weighted(adata, *groupby, **arguments)
    return int((zw.get.de_table(adata)["pvals_adj"] < 0.05).sum())


def test_graph_reproduces_clusters_without_their_column(noise):
    clusters = noise.obs.pop("leiden").to_numpy()
    del noise.obsm["X_pca"]
    assert is_cross_fitted(noise, clusters)
    noise.obsp["spatial_connectivities"] = noise.obsp.pop("connectivities")
    assert not is_cross_fitted(noise, clusters)


@pytest.mark.parametrize("dimension_count", [2, 10, 20])
def test_embedding_reproduces_k_means(noise, dimension_count):
    del noise.obs["leiden"], noise.obsp["connectivities"]
    assert is_cross_fitted(
        noise, KMeans(4, random_state=0).fit_predict(noise.obsm["X_pca"][:, :dimension_count])
    )


@pytest.mark.parametrize("edit", ["relabelled", "merged", "split", "merged and split", "one cluster split"])
def test_edited_clusters_are_nested_in_the_clustering(noise, edit):
    remove_structure(noise)
    codes, halves = noise.obs["leiden"].cat.codes.to_numpy(int), np.arange(CELL_COUNT) % 2
    labels = {
        "relabelled": np.where(np.arange(CELL_COUNT) % 50, codes, 0),
        "merged": codes % 2,
        "split": 2 * codes + halves,
        "merged and split": np.where(codes == 0, halves, 2 + codes % 2),
        "one cluster split": np.where(codes == 0, halves, np.nan),
    }
    assert is_cross_fitted(noise, labels[edit])


@pytest.mark.parametrize("name", ["leiden_0.5", "seurat_clusters", "RNA_snn_res.0.8", "kmeans"])
def test_clusterings_are_recognised_by_name_without_a_record(noise, name):
    remove_structure(noise)
    assert is_cross_fitted(noise, noise.obs.pop("leiden").to_numpy(), name)


@pytest.mark.parametrize("cell_count", [24, 60, CELL_COUNT])
@pytest.mark.parametrize(
    "labels",
    [GUIDES, np.arange(CELL_COUNT) % 2, np.arange(CELL_COUNT) % 20 == 0],
    ids=["guides", "halves", "rare"],
)
def test_experimental_labels_are_not_cross_fitted(noise, labels, cell_count):
    assert not is_cross_fitted(noise[:cell_count].copy(), labels[:cell_count])


def test_labels_of_whole_samples_are_not_cross_fitted(noise):
    codes = noise.obs["leiden"].cat.codes.to_numpy()
    noise.obs["sample"] = codes
    assert not is_cross_fitted(noise, codes % 2)


def test_condition_within_a_cluster_is_not_cross_fitted(noise):
    noise.obs["arm"] = GUIDES
    labels = noise.obs["leiden"].astype(str) + " " + GUIDES
    assert not is_cross_fitted(noise, labels, groups="0 weak", reference="0 control")
    assert is_cross_fitted(noise, labels, groups="1 control", reference="0 control")


def test_weak_label_keeps_its_gene(noise):
    noise.obs["labels"] = GUIDES
    zw.tl.rank_genes_weighted(noise, "labels", reference="control", weights=None)
    assert zw.get.de_table(noise, "weak").set_index("names").loc["0", "pvals_adj"] < 1e-10


@pytest.mark.parametrize(
    "arguments",
    [
        {"groupby": "leiden", "sample_key": "donor"},
        {"design": "~ leiden", "sample_key": False},
        {"design": "~ leiden", "sample_key": "donor"},
    ],
    ids=str,
)
def test_clusters_of_noise_have_no_markers(noise, arguments):
    noise.obs["donor"] = pd.Categorical(np.arange(CELL_COUNT) % 5)
    arguments = arguments | {"weights": None, "min_cells": 5}
    assert count_discoveries(noise, clustered=False, **arguments) > 5
    assert count_discoveries(noise, **arguments) == 0


def test_other_contrasts_of_a_formula_are_not_cross_fitted(noise):
    noise.obs["labels"] = GUIDES
    contrasts = ["leiden", "labels[T.weak]"]
    zw.tl.rank_genes_weighted(noise, design="~ leiden + labels", contrast=contrasts, weights=None)
    assert zw.get.de_table(noise, pval_cutoff=0.01)[["group", "names"]].to_numpy().tolist() == [
        [contrasts[1], "0"]
    ]


def test_arguments_override_the_decision(noise):
    for arguments in ({"clustered": False}, {"calibrate": False}):
        zw.tl.rank_genes_weighted(noise, "leiden", groups="0", weights=None, method="edger", **arguments)
        assert not noise.uns["rank_genes_weighted"]["params"]["clustered"]
    with pytest.raises(ValueError, match="`clustered=True` requires a calibrated test"):
        zw.tl.rank_genes_weighted(noise, "leiden", clustered=True, calibrate=False)


def test_tiny_group_is_no_reference_for_specific_markers():
    rng, labels = np.random.default_rng(0), np.repeat(["a", "b", "tiny"], [200, 200, 6])
    means = np.outer(np.where(labels == "tiny", 0.2, 1), np.ones(200))
    means[:, 0], means[:, 1] = 0.5 * (labels == "a"), 30 * (labels == "tiny")
    adata = ad.AnnData(rng.poisson(means), pd.DataFrame({"labels": labels}).rename(index=str))
    with pytest.warns(UserWarning, match="'tiny' of 'labels': too few counts to be a reference"):
        zw.tl.rank_genes_weighted(adata, "labels", reference="each", weights=None)
    markers = zw.get.de_table(adata, pval_cutoff=0.01, log2fc_min=1)
    assert markers[["group", "names"]].to_numpy().tolist() == [["a", "0"], ["tiny", "1"]]
