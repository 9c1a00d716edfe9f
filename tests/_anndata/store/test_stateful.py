"""Fit, test, slice, rename, change, save and load in any order: each answer is right, or asks for a rerun."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import zarr
from helpers import edger, simulate

import zinbwave as zw
from zinbwave._anndata.store import de_results as de_store

KEY = "rank_genes_weighted"
N_STEPS = 40

pytestmark = pytest.mark.filterwarnings("ignore:The method rename_categories is deprecated")


class Notebook:
    """An object, and what must be true of it. `kind` and `id` are never renamed."""

    def __init__(self, seed, folder, monkeypatch):
        self.rng, self.folder, self.monkeypatch = np.random.default_rng(seed), folder, monkeypatch
        self.adata = simulate(n_cells=96, n_genes=96, seed=seed)
        self.adata.obs["kind"], self.adata.var["id"] = self.adata.obs["group"], self.adata.var_names
        self.counts = self.weights = self.table = None
        self.fit()

    def by_id(self, values):
        return pd.DataFrame(np.array(values), self.adata.obs_names, self.adata.var["id"].to_numpy(str))

    def kinds(self):
        return dict(zip(self.adata.obs["group"], self.adata.obs["kind"], strict=True))

    def fit(self):
        zw.tl.fit_zinbwave(self.adata, n_comps=0)
        self.counts, self.weights = self.by_id(self.adata.X), self.by_id(self.adata.layers["zinb_weights"])

    def test(self):
        now, labels = self.by_id(self.adata.X), list(self.adata.obs["group"].cat.categories)
        asked = [{}, {"groups": labels[0]}, {"reference": labels[1]}][self.rng.integers(3)]
        self.monkeypatch.setattr(de_store, "HEADER_BYTES", self.rng.choice([0, 65_000]))
        if not now.equals(self.counts.loc[now.index, now.columns]):
            with pytest.raises(ValueError, match="Refit"):
                edger(self.adata, **asked)
            return self.fit()
        weights = self.weights.loc[now.index, now.columns].to_numpy()
        fresh = ad.AnnData(
            self.adata.X, self.adata.obs[["group"]], self.adata.var[[]], layers={"own": weights}
        )
        expected = edger(fresh, weights="own", **asked)
        np.testing.assert_allclose(edger(self.adata, **asked)["scores"], expected["scores"], atol=0.01)
        self.table, self.tested_kinds = zw.get.de_table(self.adata), self.kinds()

    def slice(self):
        n_cells, n_genes = (max(size - self.rng.choice([0, 5]), 66) for size in self.adata.shape)
        self.adata = self.adata[
            self.rng.permutation(self.adata.n_obs)[:n_cells],
            self.rng.permutation(self.adata.n_vars)[:n_genes],
        ].copy()

    def rename_groups(self):
        names = list(map(str, self.rng.permutation(["a", "b", "c", "T/NK", "B"])[:3]))
        if self.rng.random() < 0.7:
            self.adata.rename_categories("group", names)
        else:
            self.adata.obs["group"] = self.adata.obs["group"].cat.rename_categories(names)

    def rename_genes(self):
        self.adata.var_names = self.adata.var_names.str.swapcase()

    def change_counts(self):
        if self.rng.random() < 0.4:
            self.adata.X = self.rng.binomial(self.adata.X, 0.9)

    def save(self):
        if (kind := int(self.rng.integers(1, 4))) == 1:
            self.adata.write_h5ad(self.folder / "saved.h5ad")
            self.adata = ad.read_h5ad(self.folder / "saved.h5ad")
        else:
            with zarr.config.set(default_zarr_format=kind):
                self.adata.write_zarr(self.folder / "saved.zarr")
            self.adata = ad.read_zarr(self.folder / "saved.zarr")

    def read(self):
        """Whether it gave the table."""
        kinds, record = self.kinds(), self.adata.uns[KEY]
        tested = [self.tested_kinds[label] for label in self.table["group"].unique()]
        in_scanpy = dict(zip(record["names"].dtype.names, tested, strict=True)) if "names" in record else {}
        if in_scanpy and (reference := record["params"]["reference"]) != "rest":
            in_scanpy[reference] = self.tested_kinds[reference]
        try:
            table = zw.get.de_table(self.adata)
        except ValueError:
            assert any(kinds.get(label, kind) != kind for label, kind in in_scanpy.items())
            return False
        pd.testing.assert_frame_equal(table.drop(columns="group"), self.table.drop(columns="group"))
        assert [(in_scanpy | kinds)[label] for label in table["group"].unique()] == tested
        if in_scanpy:
            theirs = sc.get.rank_genes_groups_df(self.adata, None, key=KEY)
            assert table["names"].to_list() == theirs["names"].to_list()
        return True


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_steps(seed, tmp_path, monkeypatch):
    notebook, n_read = Notebook(seed, tmp_path, monkeypatch), 0
    steps = [
        "fit",
        "test",
        "test",
        "slice",
        "slice",
        "rename_groups",
        "rename_genes",
        "change_counts",
        "save",
    ]
    for step in ["test", *notebook.rng.choice(steps, N_STEPS)]:
        print(step)  # shown if it fails
        getattr(notebook, step)()
        n_read += notebook.read()
    assert n_read > N_STEPS / 3
