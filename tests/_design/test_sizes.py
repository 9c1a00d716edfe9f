"""The stored numbers of cells and samples on each side."""

import numpy as np
import pytest

import zinbwave as zw


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"groupby": "kind", "sample_key": False}, [[120, 240, 0, 0]] * 3),
        ({"groupby": "kind", "reference": "p", "sample_key": False}, [[120, 120, 0, 0]] * 2),
        ({"groupby": "arm", "groups": "first"}, [[180, 180, 3, 3]]),
        ({"groupby": "arm", "groups": "first", "conserved_in": "condition"}, [[180, 180, 3, 3]]),
        ({"groupby": "condition", "reference": "control", "split_by": "kind"}, [[60, 60, 6, 6]] * 3),
        ({"groupby": "kind", "groups": "q", "sample_key": "donor"}, [[120, 240, 6, 6]]),
        ({"design": "~ arm"}, [[180, 180, 3, 3]]),
        ({"design": "~ noise + arm"}, [[180, 180, 3, 3]]),
        ({"groupby": "guides", "groups": "0"}, [[40, 320, 0, 0]]),
    ],
    ids=str,
)
def test_sizes_match_the_design(donors, arguments, expected):
    donors.obsm["guides"] = np.arange(360)[:, None] % [9, 4] == 0
    zw.tl.rank_genes_weighted(donors, weights=None, **arguments)
    assert donors.uns["rank_genes_weighted"]["sizes"].to_numpy().tolist() == expected


def test_sizes_exclude_samples_under_min_cells(donors):
    adata = donors[(donors.obs["donor"] != 0) | (np.arange(360) < 18)].copy()
    zw.tl.rank_genes_weighted(adata, "arm")
    assert adata.uns["rank_genes_weighted"]["sizes"].to_numpy().tolist() == [
        [120, 180, 2, 3],
        [180, 120, 3, 2],
    ]
