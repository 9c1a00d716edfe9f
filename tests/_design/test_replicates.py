"""Which column is taken for the unit of replication."""

import io

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import assert_same

import zinbwave as zw
from zinbwave._anndata.read.annotations import read_annotations
from zinbwave._design.arguments import DesignArguments
from zinbwave._design.replicates import choose_replicates

CELLS = np.arange(480)
DONOR, HALF, THIRD = CELLS // 60, CELLS % 2, CELLS % 3
ARM = DONOR % 2
NUMERIC_COLUMNS = ("age", "number", "n_genes", "pseudotime")


def choose_key(tested, design=None, reference="rest", **columns):
    obs = pd.DataFrame(columns).astype({name: str for name in columns if name not in NUMERIC_COLUMNS})
    asked = DesignArguments(tested, design, reference=reference, min_cells=10)
    return choose_replicates(read_annotations(ad.AnnData(obs=obs.rename(index=str))), asked).sample_key


def count_discoveries(adata, *groupby, **arguments):
    zw.tl.rank_genes_weighted(adata, *groupby, **arguments)
    return int((zw.get.de_table(adata)["pvals_adj"] < 0.05).sum())


@pytest.fixture
def log_stream():
    previous, sc.settings.logfile = sc.settings.logfile, io.StringIO()
    yield sc.settings.logfile
    sc.settings.logfile = previous


@pytest.mark.parametrize(
    "name",
    ["donor_id", "Patient", "SubjectID", "orig.ident", "mouse", "sample", "bio replicate", "participant_id"],
)
def test_nested_column_named_for_samples_is_the_unit(name):
    assert choose_key("arm", arm=ARM, **{name: DONOR}) == name


LAYOUTS = {
    "ids of single cells": ("arm", {"arm": ARM, "sample_id": CELLS, "barcode": CELLS // 2}, None),
    "nested identities": ("arm", {"arm": ARM, "leiden_1": DONOR, "sample_cluster": DONOR, "guide": DONOR}, None),
    "nested measurement": ("arm", {"arm": ARM, "n_genes": CELLS // 4}, None),
    "renamed groups": ("arm", {"arm": DONOR % 3, "copy": DONOR % 3}, None),
    "crossed batch": ("arm", {"arm": ARM, "batch": THIRD}, None),
    "one sample in each of three groups": ("arm", {"arm": THIRD, "sample": THIRD}, None),
    "one against two": ("arm", {"arm": ARM, "donor": np.minimum(DONOR, 2) * ARM}, "donor"),
    "coarsest": ("arm", {"arm": ARM, "sample": CELLS // 30, "donor": DONOR}, "donor"),
    "donors in nested batches": ("arm", {"arm": ARM, "batch": DONOR % 4, "donor": DONOR}, "donor"),
    "technical replicates": ("arm", {"arm": ARM, "replicate": HALF, "donor": DONOR}, "donor"),
    "samples under min_cells": ("arm", {"arm": ARM, "donor": CELLS // 6}, "donor"),
    "paired": ("group", {"group": HALF, "donor": DONOR}, "donor"),
    "paired disease states": ("disease_state", {"disease_state": HALF, "donor": DONOR}, "donor"),
    "numbered within arms": ("genotype", {"genotype": DONOR // 4, "mouse": DONOR % 4}, "mouse"),
    "paired samples": ("side", {"side": HALF, "donor": DONOR, "sample": DONOR * 2 + HALF}, "donor"),
    "paired libraries": ("side", {"side": HALF, "donor": DONOR, "library": DONOR * 2 + HALF}, "donor"),
    "over 20 groups": ("drug", {"drug": CELLS % 24, "donor": CELLS // 240}, None),
    "cell types": ("cell_type", {"cell_type": THIRD, "donor": DONOR}, None),
    "cell types with subtypes": ("cell_type", {"cell_type": THIRD, "fine": CELLS % 6}, None),
    "cell types of samples": ("cell_type", {"cell_type": THIRD, "donor": DONOR, "sample": DONOR * 2 + HALF}, None),
    "rare cell type": ("cell_type", {"cell_type": HALF * (DONOR < 3), "donor": DONOR}, None),
    "sorted cell types": ("cell_type", {"cell_type": ARM, "sample": DONOR}, "sample"),
    "tested donors": ("donor", {"donor": DONOR, "lane": CELLS // 30}, None),
    "tested samples": ("sample", {"donor": DONOR, "sample": DONOR * 2 + HALF}, None),
}  # fmt: skip


@pytest.mark.parametrize(("tested", "columns", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_unit_follows_the_layout(tested, columns, expected):
    assert choose_key(tested, **columns) == expected


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("pid", {"arm": ARM, "pid": DONOR}),
        ("number", {"arm": ARM, "number": DONOR}),
        ("hash.ID", {"arm": np.where(CELLS % 100, ARM, 1 - ARM), "hash.ID": DONOR}),
        ("batch", {"arm": DONOR > 0, "batch": DONOR}),
        ("pid", {"arm": ARM, "pid": DONOR, "replicate": HALF}),
        ("pid", {"arm": ARM, "pid": DONOR, "sample": CELLS // 30}),
        ("pid", {"arm": ARM, "pid": CELLS // 6}),
    ],
)
def test_nested_column_of_unknown_name_raises(name, columns):
    with pytest.raises(ValueError, match=f"`sample_key='{name}'`.*`sample_key=False`"):
        choose_key("arm", **columns)


def test_only_compared_groups_count():
    arms = np.where(DONOR < 6, DONOR // 3, 2)
    assert choose_key("arm", reference="2", arm=arms, donor=DONOR) == "donor"
    assert choose_key("arm", reference=["0", "1"], arm=arms, donor=DONOR) == "donor"


@pytest.mark.parametrize(
    ("design", "expected"),
    [
        ("~ age", "donor"),
        ("~ cell_type * arm", "donor"),
        ("~ pseudotime", "donor"),
        ("~ arm + cell_type", None),
    ],
)
def test_unit_of_formulas(design, expected):
    columns = {"donor": DONOR, "arm": ARM, "cell_type": THIRD, "age": DONOR * 3.5, "pseudotime": CELLS / 7}
    assert choose_key(None, design, **columns) == expected


def test_remedies_of_ambiguous_unit_work(donors):
    donors.obs = donors.obs[["arm"]].assign(pid=donors.obs["donor"])
    before = donors.copy()
    with pytest.raises(ValueError, match="ambiguous"):
        zw.tl.rank_genes_weighted(donors, "arm")
    assert_same(donors, before)
    assert count_discoveries(donors, "arm", sample_key="pid") == 0
    assert count_discoveries(donors, "arm", sample_key=False, weights=None) > 50


def test_single_donor_takes_the_variance_of_the_other_side(donors):
    donors.obs["status"] = np.where(donors.obs["donor"] == 0, "case", "control")
    donors.X = donors.X * np.where(np.outer(donors.obs["donor"] == 0, np.arange(200) == 199), 100, 1)
    zw.tl.rank_genes_weighted(donors, "status", reference="control")
    assert zw.get.de_table(donors, pval_cutoff=0.05)["names"].to_list() == ["199"]
    assert donors.uns["rank_genes_weighted"]["sizes"].to_numpy().tolist() == [[60, 300, 1, 5]]


def test_one_sample_against_one_warns(donors):
    adata = donors[donors.obs["donor"] == 0].copy()
    with pytest.warns(UserWarning, match=r"one sample of `obs\['sample'\]`.*these samples only"):
        zw.tl.rank_genes_weighted(adata, "condition", weights=None)
    assert adata.uns["rank_genes_weighted"]["params"]["unit"] == "cell"


@pytest.mark.parametrize(
    "design", ["~ condition + (1 | donor)", "~ (1|donor) + condition", "condition + (1 | `donor`)"]
)
def test_random_intercept_is_the_sample_key(donors, design):
    zw.tl.rank_genes_weighted(donors, design="~ condition", sample_key="donor", calibrate=False)
    expected = zw.get.de_table(donors)
    zw.tl.rank_genes_weighted(donors, design=design, calibrate=False)
    pd.testing.assert_frame_equal(zw.get.de_table(donors), expected)


@pytest.mark.parametrize(
    "term",
    ["(condition | donor)", "(1 | donor) + (1 | kind)", "(1 | donor/sample)", "(1 + log(noise) || donor)"],
)
def test_other_random_effects_raise(donors, term):
    with pytest.raises(ValueError, match=r"one supported random effect is a single `\(1 \| column\)`"):
        zw.tl.rank_genes_weighted(donors, design=f"~ condition + {term}")


def test_random_intercept_conflicts_raise(donors):
    with pytest.raises(ValueError, match="means `sample_key='donor'`"):
        zw.tl.rank_genes_weighted(donors, "arm", design="~ (1 | donor)", sample_key=False)
    with pytest.raises(ValueError, match="one supported random effect"):
        zw.tl.fit_zinbwave(donors, design="~ (1 | donor)")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"groupby": "arm"}, ["6 levels of `obs['donor']`, unpaired", "cross-fitting: off"]),
        ({"groupby": "condition", "clustered": False}, ["`obs['donor']`, paired"]),
        ({"groupby": "cell_type"}, ["cells (if 'donor'", "cross-fitting: off"]),
        ({"groupby": "arm", "calibrate": False}, ["cells (only `sample_key`"]),
        ({"groupby": "arm", "sample_key": "donor", "clustered": False}, []),
        (
            {"groupby": "arm", "sample_key": "sample", "clustered": False},
            ["1 with under `min_cells=10` cells ('tiny, "],
        ),
    ],
)
def test_open_decisions_are_printed(donors, log_stream, arguments, expected):
    donors.obs["cell_type"] = donors.obs["kind"]
    donors.obs.loc["0", "sample"] = "tiny"
    zw.tl.rank_genes_weighted(donors, weights=None, **arguments)
    for line, text in zip(log_stream.getvalue().splitlines(), expected, strict=True):
        assert text in line


def test_nothing_is_printed_at_verbosity_zero(donors, log_stream, monkeypatch):
    monkeypatch.setattr(sc.settings, "verbosity", 0)
    zw.tl.rank_genes_weighted(donors, "arm")
    assert not log_stream.getvalue()
