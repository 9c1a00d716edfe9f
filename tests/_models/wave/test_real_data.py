"""The embedding and the further options on real data. `pytest -n0 -s` prints the figures."""

import numpy as np
import pytest
from helpers import reference_data
from scipy.spatial import distance
from wave_helpers import neighbour_accuracy

import zinbwave as zw


def test_genewise_objective_is_at_least_that_of_r():
    adata = reference_data("pollen_top500")
    r = adata.uns["r_fit_k0_genewise"]
    zw.tl.fit_zinbwave(adata, design=r["design"], epsilon=float(r["epsilon"]), dispersion="gene", n_comps=0)
    ours = adata.uns["zinbwave"]["objective"]
    print(f"gene-wise: {ours:,.1f} against R's {r['loglik'] - r['penalty']:,.1f}")
    assert ours >= r["loglik"] - r["penalty"]


def test_microbiome_objective_is_at_least_that_of_r():
    adata = reference_data("mouse_gut")
    zw.tl.fit_zinbwave(adata, n_comps=0)
    assert adata.uns["zinbwave"]["objective"] >= adata.uns["r"]["loglik"] - adata.uns["r"]["penalty"]


def test_coverages_mix_and_conditions_stay_apart():
    adata = reference_data("pollen_top500")
    zw.tl.fit_zinbwave(adata, design="~ batch", n_comps=2, weights_from="latent")

    def like_neighbours(points, column):
        codes = adata.obs[column].cat.codes.to_numpy()
        nearest = distance.squareform(distance.pdist(points)).argsort(1)[:, 1:16]
        return (codes[nearest] == codes[:, None]).mean()

    ours, r = adata.obsm["X_zinbwave"], adata.uns["r_fit_k2_batch"]["W"]
    for column in ("batch", "group"):
        print(
            f"neighbours of the same {column}: {like_neighbours(ours, column):.3f}; R {like_neighbours(r, column):.3f}"
        )
    assert like_neighbours(ours, "batch") < 0.55  # a half is perfect mixing
    assert (
        like_neighbours(ours, "group") > 2 * (adata.obs["group"].value_counts(normalize=True) ** 2).sum()
    )  # twice chance


def test_cell_types_separate_better_than_in_r_and_projected_cells_as_fitted_ones():
    adata = reference_data("pbmc_top1000")
    labels = adata.obs["group"]
    zw.tl.fit_zinbwave(adata)
    peers = [neighbour_accuracy(adata.uns[key]["W"], labels) for key in ("r_fit_k10", "r_fit_newwave")]
    ours = neighbour_accuracy(adata.obsm["X_zinbwave"], labels)
    print(f"accuracy {ours:.4f}; R zinbwave {peers[0]:.4f}, NewWave {peers[1]:.4f}")
    assert ours >= max(peers)

    held_out = np.arange(adata.n_obs) % 2 == 1
    embedding, reference, new = adata.obsm["X_zinbwave"], adata[~held_out].copy(), adata[held_out].copy()
    fitted = neighbour_accuracy(
        embedding[~held_out], labels[~held_out], embedding[held_out], labels[held_out]
    )
    zw.tl.fit_zinbwave(reference)
    zw.tl.project(new, reference)
    projected = neighbour_accuracy(
        reference.obsm["X_zinbwave"], labels[~held_out], new.obsm["X_zinbwave"], labels[held_out]
    )
    print(f"held-out half: {projected:.4f} projected, {fitted:.4f} fitted")
    assert projected == pytest.approx(fitted, abs=0.02)
