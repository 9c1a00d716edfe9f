"""anndata's accessors in place of the names of columns, layers and masks."""

import numpy as np
import pandas as pd
import pytest
from anndata.acc import A

import zinbwave as zw
from zinbwave._anndata.accessors import accept_accessors


@accept_accessors
def get_arguments(adata, groupby=None, *, covariates=None, layer=None, size_factors=None, reference=None):
    return groupby, covariates, layer, size_factors, reference


@pytest.mark.parametrize(
    ("groupby", "layer", "mask"),
    [(A.obs["group"], A.layers["umi"], A.var["selected"]), ("obs.group", "layers.umi", "var.selected")],
    ids=["objects", "strings"],
)
def test_accessors_give_the_result_of_plain_keys(adata, groupby, layer, mask):
    adata.layers["umi"], adata.X = adata.X, np.log1p(adata.X)
    adata.var["selected"] = np.arange(adata.n_vars) < 40
    zw.tl.rank_genes_weighted(adata, "group", layer="umi", mask_var="selected", weights=None)
    expected = zw.get.de_table(adata)
    zw.tl.rank_genes_weighted(adata, groupby, layer=layer, mask_var=mask, weights=None)
    pd.testing.assert_frame_equal(zw.get.de_table(adata), expected)
    zw.pp.size_factors(adata, layer=layer)
    assert np.corrcoef(adata.obs["size_factors"], adata.layers["umi"].sum(1))[0, 1] == pytest.approx(1)


def test_literal_names_and_labels_are_not_translated(adata):
    adata.obs["obs.group"] = adata.obs["batch"]
    groupby, *_, reference = get_arguments(adata, "obs.group", reference="obs.age")
    assert (groupby, reference) == ("obs.group", "obs.age")


def test_lists_and_vectors_are_translated(adata):
    adata.obsm["W"] = np.arange(180.0).reshape(90, 2)
    _, covariates, layer, factors, _ = get_arguments(
        adata, covariates=[A.obsm["W"], A.obs["age"], "batch"], layer=A.X, size_factors=A.obsm["W"][:, 1]
    )
    assert (covariates, layer) == (["W", "age", "batch"], "X")
    np.testing.assert_array_equal(factors, np.arange(1, 180, 2))


def test_accessor_of_wrong_axis_raises(adata):
    with pytest.raises(TypeError, match=r"`groupby` takes an accessor such as `A.obs"):
        get_arguments(adata, A.var["group"])
