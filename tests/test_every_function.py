"""What holds for every public function, however the data are held, ordered, labelled or spoilt."""

import io

import anndata as ad
import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import METHODS, N_MARKERS, assert_same, dense, untidy
from public_calls import (
    CALLS,
    GENES,
    MARKED,
    PLOTS,
    READERS,
    TESTS,
    TYPES,
    WRITERS,
    analyse,
    awkward,
    results,
)
from scipy import sparse

import zinbwave as zw
from zinbwave._matrix import walk
from zinbwave._models.scrate import fit as count_model_fit
from zinbwave._models.wave import weights as weights_layer
from zinbwave._runtime import scratch, threads

pytestmark = pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")


def named(*starts):
    return [name for name in CALLS if name.startswith(starts)]


#: The calls that check the counts against a ZINB-WaVE fit; those that read counts at all; those that set cells' depths.
USE_THE_FIT = [
    *(name for name in named("tl.rank_genes_weighted") if "donors" not in name),
    *named("pp.residuals", "tl.mock_null", "get.fitted", "sim.from_fit", "pl.zero_weights"),
    *named("metrics.excess_zero_roc", "pl.excess_zero_roc"),
]
READ_COUNTS = {
    *USE_THE_FIT,
    *named(
        "pp.",
        "tl.",
        "sim.",
        "pl.bcv",
        "pl.count_fit",
        "pl.simulation",
        "pl.zero_fraction",
        "pl.zeros_by_group",
    ),
} - {"tl.gsea", "tl.pool_effects", "tl.compare_abundance"}
NEED_DEPTHS = named(
    "pp.size_factors", "tl.fit", "tl.choose", "tl.project", "tl.select", "tl.explain", "sim.estimate", "sim.simulate",
    "pl.zero_fraction", "tl.rank_genes_weighted edger of", "tl.rank_genes_weighted deseq2 of", "tl.rank_genes_weighted voom of",
)  # fmt: skip
#: These draw a random number for each entry, in the object's own order.
DRAWN_IN_ORDER = ["sim.add_zeros", "sim.from_fit"]
#: Summed in single precision, in the object's own order of genes.
PROJECTED = ["X_projected", "projected_weights"]
#: These follow from the ZINB likelihood ratio, whose sums in single precision depend on the order of the cells.
LIKELIHOOD_RATIOS = [
    "mock", "get.de_table", "get.for_scanpy", "get.gsea", "metrics.roc",
    "pl.bcv", "pl.check_calibration", "pl.gsea", "pl.ma", "pl.volcano",
]  # fmt: skip
#: An empty gene is one of the template's, and counts among the zeros of a cell.
SHOW_EMPTY_GENES = ["sim.simulate", "pl.simulation"]


@pytest.fixture(scope="module")
def _analysed():
    return analyse(awkward())


@pytest.fixture
def analysed(_analysed):
    return _analysed.copy()


@pytest.fixture(scope="module")
def expected(_analysed):
    return results(_analysed)


def assert_results(found, expected, skipped=(), tolerance=1e-6):
    for name in sorted(expected.keys() - set(skipped)):
        ours, wanted = found[name], expected[name]
        if isinstance(wanted, pd.DataFrame):
            if not wanted.index.equals(ours.index):
                ours = ours.loc[wanted.index]
            pd.testing.assert_frame_equal(
                ours[wanted.columns],
                wanted,
                rtol=tolerance,
                atol=tolerance,
                check_dtype=False,
                check_names=False,
                check_categorical=False,
                check_index_type=False,
                check_column_type=False,
                obj=name,
            )
        elif isinstance(wanted, np.ndarray):
            np.testing.assert_allclose(ours, wanted, tolerance, tolerance, err_msg=name)
        else:
            assert str(ours) == str(wanted), name


def assert_refused(adata, names, message, error=ValueError):
    """Each call raises, and leaves no trace."""
    before = adata.copy()
    for name in sorted(names):
        print(name)  # shown if it fails
        with pytest.raises(error, match=message):
            CALLS[name](adata)
    assert_same(adata, before)


def test_every_public_function_has_a_call():
    modules = ("pp", "tl", "get", "metrics", "sim", "pl")
    public = {f"{module}.{name}" for module in modules for name in getattr(zw, module).__all__}
    assert {name.split()[0] for name in CALLS} == public - {"sim.Estimate", "pp.recover_counts"}


def test_the_analysis_finds_the_planted_markers(expected):
    table = expected["get.de_table"]
    for key in TESTS:
        assert set(table.loc[key].loc[MARKED].index[: N_MARKERS + 3]) >= set(GENES[:N_MARKERS]), key
    assert expected["get.gsea"].iloc[0][["group", "gene_set"]].to_list() == [MARKED, "markers/$up$"]


def test_order_empty_genes_dtype_and_a_view_change_nothing(expected):
    rng, plain = np.random.default_rng(0), awkward()
    empty = ad.AnnData(
        np.zeros((90, 120), int), plain.obs[[]], layers={"excess_zero": np.zeros((90, 120), bool)}
    )
    empty.var["is_de"] = False
    padded = ad.concat([empty, plain], axis=1, merge="first")
    padded.X = untidy(padded.X).astype(np.float32)
    before = padded.copy()
    adata = analyse(padded[rng.permutation(90), rng.permutation(240)])
    assert_same(padded, before)
    # The curves count empty genes as true negatives.
    found, skipped = results(adata), [*DRAWN_IN_ORDER, *SHOW_EMPTY_GENES, "metrics.roc", "pl.roc"]
    assert_results(found, expected, [*skipped, *PROJECTED, *LIKELIHOOD_RATIOS], 1e-5)
    tables = expected["get.de_table"]
    assert_results(found, {"get.de_table": tables.drop(TESTS[0])}, tolerance=1e-5)
    assert_results(found, {"get.de_table": tables[["statistic", "logfoldchanges", "lfc_se"]]}, tolerance=2e-3)
    # A root magnifies the rounding of a statistic near 0.
    assert_results(found, {name: expected[name] for name in LIKELIHOOD_RATIOS}, skipped, 3e-2)
    assert_results(found, {name: expected[name] for name in PROJECTED}, tolerance=1e-3)

    assert (found["get.de_table"].drop(GENES, level="names")["status"] == "no counts").all()
    assert (found["get.count_models"].drop(GENES)["status"] == "no counts").all()
    for name, value in {
        "zinb_weights": 1,
        "projected_weights": 1,
        "zinger_weights": 1,
        "zinb_residuals": 0,
    }.items():
        assert (found[name].drop(columns=GENES) == value).all(axis=None), name


def test_a_backed_file_changes_nothing(expected, tmp_path):
    adata = awkward()
    adata.X = sparse.csc_matrix(adata.X, dtype=np.uint16)
    adata.write_h5ad(tmp_path / "data.h5ad")
    assert_results(results(analyse(ad.read_h5ad(tmp_path / "data.h5ad", backed="r"))), expected)


def test_a_lazily_read_file_and_scanpys_coming_defaults_change_nothing(analysed, expected, tmp_path):
    awkward().write_zarr(tmp_path / "counts.zarr")
    analysed.write_h5ad(tmp_path / "analysed.h5ad")
    with sc.settings.override(preset=sc.Preset.ScanpyV2Preview):
        assert_results(results(analyse(ad.experimental.read_lazy(tmp_path / "counts.zarr"))), expected)
        assert zw.datasets.pbmc700().n_obs == 700
    lazy = ad.experimental.read_lazy(tmp_path / "analysed.h5ad")
    zw.tl.rank_genes_weighted(lazy, "donor", calibrate=False, copy=True).write_h5ad(tmp_path / "copy.h5ad")
    assert_results(results(lazy), expected)


def test_dask_arrays_threads_and_small_blocks_on_disk_change_nothing(expected, monkeypatch):
    monkeypatch.setattr(walk, "DENSE_ENTRIES", 6000)
    monkeypatch.setattr(threads, "granted_cores", lambda: 2)
    monkeypatch.setattr(walk, "SPARSE_ENTRIES", 3000)
    monkeypatch.setattr(scratch, "MATRIX_SHARE", 10_000 / zw.settings.max_memory)
    monkeypatch.setattr(count_model_fit, "MAX_BATCH_GENES", 3)
    monkeypatch.setattr(weights_layer, "MAX_DENSE_BYTES", 0)
    adata = awkward()
    adata.X = da.from_array(adata.X, (40, 120)).map_blocks(
        sparse.csr_matrix, meta=sparse.csr_matrix((0, 0), dtype=int)
    )
    adata.layers["excess_zero"] = da.from_array(adata.layers["excess_zero"], (40, 50))
    assert_results(results(analyse(adata)), expected, tolerance=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_calibration_ignores_order_and_swapping_groups_flips_only_signs(analysed, method):
    def table(adata, group, reference):
        adata = zw.tl.rank_genes_weighted(
            adata, "cell type", method=method, groups=group, reference=reference, copy=True
        )
        return zw.get.de_table(adata).set_index("names").loc[GENES].drop(columns="group")

    rng = np.random.default_rng(1)
    first = table(analysed, MARKED, "$x$")
    assert_swapped(table(analysed[rng.permutation(90), rng.permutation(120)], "$x$", MARKED), first)


@pytest.mark.parametrize("method", METHODS[1:])
def test_swapping_groups_of_samples_flips_only_signs(analysed, method):
    def table(group, reference):
        zw.tl.rank_genes_weighted(
            analysed, "cell type", method=method, groups=group, reference=reference, sample_key="donor"
        )
        return zw.get.de_table(analysed).set_index("names").loc[GENES].drop(columns="group")

    assert_swapped(table("$x$", MARKED), table(MARKED, "$x$"))


def assert_swapped(swapped, first):
    sides = "group", "reference"
    swapped = swapped.rename(
        columns={f"{name}_{a}": f"{name}_{b}" for name in ("pct", "mean") for a, b in (sides, sides[::-1])}
    )
    swapped[["scores", "logfoldchanges"]] *= -1
    swapped = swapped.assign(auc=1 - swapped["auc"]) if "auc" in swapped else swapped
    assert (first["logfoldchanges"][:N_MARKERS] > 1).all()
    # The solver's error is even on the scale of the chi-square, and a root would magnify it near 0.
    swapped, first = (each.assign(scores=each["scores"] * each["scores"].abs()) for each in (swapped, first))
    pd.testing.assert_frame_equal(swapped[first.columns], first, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_saving_changes_nothing(analysed, expected, kind, tmp_path):
    getattr(analysed, f"write_{kind}")(path := tmp_path / f"saved.{kind}")
    assert_results(results(getattr(ad, f"read_{kind}")(path)), expected)


def test_results_follow_an_object_that_is_split_and_joined_again(analysed, expected):
    joined = ad.concat([analysed[40:], analysed[:40]], merge="same", uns_merge="first")
    # `concat` sorts the categories, whose order that plot follows.
    assert_results(results(joined[:, ::-1].copy()), expected, [*DRAWN_IN_ORDER, "pl.sample_expression"], 1e-5)


def test_counts_may_move_to_their_layer_after_the_analysis(analysed, expected):
    analysed.layers["counts"], analysed.X = analysed.X, np.log1p(analysed.X)
    assert_results(results(analysed), expected)


def test_plots_show_labels_as_typed(analysed):
    """Text that matplotlib took for mathematics would not be in the picture as text."""
    for name, labels in {
        "pl.bcv": ["Weighted, $x$ vs rest"],
        "pl.fdp_tpr": ["$x$"],
        "pl.roc": ["$x$ (AUC"],
        "pl.gsea": [MARKED, "$x$", "markers/$up$"],
        "pl.ma": ["$x$ vs rest"],
        "pl.volcano": ["$x$ vs rest"],
        "pl.pcer": ["$t$/test"],
        "pl.pvalue_histograms": ["$t$/test"],
        "pl.zero_fraction": [*TYPES, "cell type"],
        "pl.zeros_by_group": [*TYPES, "cell type"],
    }.items():
        with plt.rc_context({"svg.fonttype": "none"}):
            np.ravel(PLOTS[name](analysed))[0].figure.savefig(picture := io.StringIO(), format="svg")
        assert [label for label in labels if f">{label}" not in picture.getvalue()] == [], name
        assert "unused" not in picture.getvalue(), name


def test_readers_and_copies_leave_the_object_alone(analysed, expected):
    adata = awkward()
    zw.tl.fit_zinbwave(adata, design="~ batch", n_comps=2)
    WRITERS["tl.rank_genes_weighted"](adata)
    WRITERS["tl.rank_genes_weighted edger of donors, by half"](adata)
    before = adata.copy()
    for name in set(WRITERS) - set(named("tl.rank_genes_weighted ")):
        assert WRITERS[name](adata, copy=True) is not adata
    results(read := analysed.copy())
    assert_same(adata, before)
    assert_same(read, analysed)


def test_weights_are_above_0_and_are_1_at_positive_counts():
    adata, rng = awkward(), np.random.default_rng(0)
    adata.X[:, 30] = rng.poisson(1e5, 90) * (np.arange(90) != 3)
    adata.X[:, 31], adata.X[:, 32], adata.X[:, 33] = np.arange(90) == 4, 1, 50 * (np.arange(90) < 30)
    for name in ("tl.fit_zinbwave", "tl.project", "tl.fit_zinger", "pp.residuals"):
        WRITERS[name](adata)
    layers = [adata.layers[f"{name}_weights"] for name in ("zinb", "projected", "zinger")]
    for weights in [*layers, zw.get.fitted(adata, kind="weights", latent=True).to_numpy()]:
        assert 0 < weights.min() <= weights[3, 30] < 1e-6
        assert weights.max() == 1 == weights[adata.X > 0].min()
    assert np.isfinite(adata.layers["zinb_residuals"]).all()


@pytest.mark.parametrize("transform", [sc.pp.log1p, sc.pp.scale, sc.pp.normalize_total])
def test_transformed_values_are_refused(analysed, transform):
    analysed.layers["umi"], analysed.X = analysed.X, analysed.X.astype(float)
    transform(analysed)
    assert_refused(analysed, READ_COUNTS, "look like counts: .*'umi'")


def test_estimated_counts_are_sent_to_be_rounded(analysed):
    analysed.X = analysed.X * np.random.default_rng(0).uniform(0.9, 1.1, analysed.shape)
    assert_refused(analysed, READ_COUNTS - {"pp.round_counts"}, r"zw\.pp\.round_counts")


def test_impossible_counts_are_located(analysed):
    analysed.X = analysed.X.astype(float)
    analysed.X[[4, 50, 60], [9, 2, 0]] = np.nan, np.inf, -1
    assert_refused(analysed, READ_COUNTS, r"has 3 .*'cell4', gene 'gene9'")


def test_empty_cells_are_named(analysed):
    analysed.X[[3, 8]] = 0
    assert_refused(analysed, NEED_DEPTHS, "2 cells have no counts.*'cell3', 'cell8'")


def test_what_is_not_an_anndata_is_named():
    for call in CALLS.values():
        with pytest.raises(TypeError, match=r"AnnData.*NoneType"):
            call(None)


def test_repeated_gene_names_are_refused_where_genes_go_by_name(analysed, expected):
    analysed.var_names = [*GENES[:-1], "gene100"]
    by_name = named("tl.rank", "tl.mock", "tl.project", "metrics.fdp", "metrics.roc", "pl.fdp", "pl.roc")
    assert_refused(analysed, by_name, r"'gene100'.*var_names_make_unique")
    for name in ("tl.fit_zinbwave", "pp.residuals", "tl.select_count_model"):
        WRITERS[name](analysed)
    assert_same(analysed.layers["zinb_residuals"], expected["zinb_residuals"].to_numpy())
    for name in ("get.count_models", "get.fitted"):
        assert_same(*(table.to_numpy(str) for table in (READERS[name](analysed), expected[name])))


def test_other_cells_or_counts_ask_for_a_refit(analysed):
    joined = ad.concat(
        [analysed, awkward()], join="outer", merge="first", uns_merge="first", index_unique="-"
    )
    assert_refused(joined, {*USE_THE_FIT, "tl.project"}, "concatenated.*Refit")
    assert_refused(
        joined,
        ["pl.bcv", "pl.count_fit", "pl.zeros_by_group", "pl.zeros_by_rate"],
        "cells have changed.*again",
    )
    analysed.X = analysed.X[::-1].copy()
    assert_refused(analysed, USE_THE_FIT, "counts differ.*Refit")
    with pytest.raises(ValueError, match=r"counts differ.*Refit"):
        zw.pl.bcv(analysed)
    with pytest.raises(ValueError, match=r"counts differ.*fit_zinger"):
        zw.tl.rank_genes_weighted(analysed, "cell type", weights="zinger_weights", sample_key=False)


def test_count_models_of_other_cells_name_the_call_to_repeat(analysed):
    for function, names in {
        "select_count_model": ["get.count_models", "get.weights_verdict", "pl.count_models"],
        "explain_zero_inflation": ["get.inflated_genes", "get.inflation_summary", "pl.covariate_effect"],
    }.items():
        for name in names:
            with pytest.warns(UserWarning, match=f"90 cells.*{function}"):
                CALLS[name](analysed[:60])


def test_an_interruption_changes_nothing(analysed, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.auto.tqdm.update", interrupt)
    assert_refused(analysed, set(named("tl.")) - {"tl.project"}, None, KeyboardInterrupt)


def test_a_subset_of_a_backed_file_is_refused_at_once_unless_copied(analysed, expected, tmp_path):
    analysed.write_h5ad(tmp_path / "data.h5ad")
    backed = ad.read_h5ad(tmp_path / "data.h5ad", backed="r")
    for write in WRITERS.values():
        with pytest.raises(ValueError, match=r"subset of a backed object.*copy=True"):
            write(backed[:, :])
    with pytest.raises(ValueError, match=r"backed object.*`key_added`"):
        zw.pp.filter_genes(backed)
    copied = WRITERS["tl.mock_null"](backed[:, :], copy=True)
    assert_same(zw.metrics.pcer(copied), expected["metrics.pcer"])
    assert_same(
        dense(zw.pp.residuals(backed[:50], copy=True).layers["zinb_residuals"]),
        analysed.layers["zinb_residuals"][:50],
    )


@pytest.mark.parametrize(
    ("function", "key", "place"),
    [
        (zw.tl.fit_zinbwave, "zinb", "zinb_weights"),
        (zw.tl.fit_zinger, "zinb", "zinb_weights"),
        (zw.tl.fit_zinbwave, "zinbwave_latent", "zinbwave_latent_cells"),
        (zw.tl.select_count_model, "zinbwave_latent", "zinbwave_latent_cells"),
    ],
)
def test_no_key_overwrites_a_part_of_another_result(analysed, function, key, place):
    with pytest.raises(ValueError, match=rf"{place}.*belongs to `uns\['zinbwave'\]`"):
        function(analysed, key_added=key)


def test_numbered_batches_stay_labels(analysed):
    """In a projection of one of three batches, and in mock comparisons under `C()`."""
    analysed.obs["plate"] = pd.Categorical(np.arange(90) % 3)
    zw.tl.fit_zinbwave(analysed, design="~ plate", n_comps=0)
    new = analysed[analysed.obs["plate"] == 2].copy()
    zw.tl.project(new, analysed)
    np.testing.assert_allclose(new.layers["zinb_weights"], analysed.layers["zinb_weights"][2::3], atol=0.01)
    new.obs["plate"] = 5
    with pytest.raises(ValueError, match="never had"):
        zw.tl.project(new, analysed)

    labels = WRITERS["tl.mock_null"](analysed, copy=True)
    analysed.obs["plate"] = analysed.obs["plate"].astype(int)
    zw.tl.fit_zinbwave(analysed, design="~ C(plate)", n_comps=0)
    WRITERS["tl.mock_null"](analysed)
    np.testing.assert_allclose(
        analysed.uns["mock_null"]["pvals"], labels.uns["mock_null"]["pvals"], atol=1e-4
    )
