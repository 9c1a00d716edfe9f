"""A file that an earlier run wrote, by data/write_results.py, is opened and used."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import N_MARKERS, ROOT, assert_same, zinb_weights
from public_calls import CALLS, GENES, MARKED, PLOTS, TESTS, WRITERS, drawn
from wave_helpers import predictor, stored

import zinbwave as zw
from zinbwave._anndata.store import kinds
from zinbwave._anndata.store.kinds import FORMAT_VERSION

MARKERS = set(GENES[:N_MARKERS])
#: For each record, the calls that open it.
OPENED_BY = {
    "zinbwave": "pp.residuals tl.project tl.rank_genes_weighted tl.mock_null get.fitted sim.from_fit "
    "metrics.excess_zero_roc pl.bcv pl.convergence pl.excess_zero_roc pl.zero_weights",
    "zinger": "metrics.excess_zero_roc pl.excess_zero_roc pl.zero_weights",
    "rank_genes_weighted": "get.de_table get.for_scanpy tl.gsea metrics.fdp_tpr metrics.roc pl.bcv pl.ma pl.volcano",
    "edger": "pl.fdp_tpr pl.roc",
    "choose_n_comps": "pl.choose_n_comps",
    "mock_null": "metrics.pcer pl.pcer pl.pvalue_histograms",
    "gsea": "get.gsea pl.gsea",
    "count_model": "get.count_models get.weights_verdict pl.count_fit pl.count_models pl.zeros_by_group pl.zeros_by_rate",
    "zero_inflation": "get.inflated_genes get.inflation_summary pl.covariate_effect",
}


@pytest.fixture(scope="module")
def _saved():
    return ad.read_h5ad(ROOT / "tests" / "data" / "results_v1.h5ad")


@pytest.fixture
def saved(_saved):
    return _saved.copy()


def test_it_holds_every_kind_of_record(saved):
    """That the first release had."""
    names = {each.name for each in vars(kinds).values() if isinstance(each, kinds.Kind)}
    assert {record["kind"] for record in saved.uns.values()} == names - {kinds.CLUSTER_CHECK.name}
    assert {record["format_version"] for record in saved.uns.values()} == {1}


def test_the_tests_are_read(saved):
    top = zw.get.de_table(saved, key="calibrated").iloc[0]
    assert top[["group", "names", "status"]].to_list() == [MARKED, "gene5", "ok"]
    np.testing.assert_allclose(
        top[["scores", "logfoldchanges", "pvals", "pvals_asymptotic"]].to_numpy(float),
        [9.837581, 2.431393, 7.755289e-23, 2.691648e-33],
        rtol=1e-6,
    )
    for key in TESTS:
        assert set(sc.get.rank_genes_groups_df(saved, MARKED, key=key)["names"][: N_MARKERS + 3]) >= MARKERS
    assert set(zw.get.de_table(saved, split=7, key="split")["names"][:N_MARKERS]) == MARKERS
    assert zw.get.de_table(saved, "age", key="slope")["pvals_adj"].min() > 0.05
    calls = zw.metrics.fdp_tpr(saved, group=MARKED)
    assert (calls["tp"].to_list(), calls["fp"].to_list()) == ([10, 10, 10], [0, 0, 1])


def test_the_other_results_are_read(saved):
    sets = zw.get.gsea(saved).query("pvals_adj < 0.05")
    assert sets[["group", "gene_set", "es"]].to_numpy().tolist() == [
        [MARKED, "markers/$up$", pytest.approx(1)],
        ["$x$", "markers/$up$", pytest.approx(-1)],
    ]
    assert zw.metrics.pcer(saved).set_index("method")["pcer"].to_dict() == {
        "default": 9 / 120,
        "$t$/test": 7 / 120,
    }
    models = zw.get.count_models(saved)
    assert models["model"].dropna().to_dict() == {
        "gene0": "NB",
        "gene1": "ZINB",
        "gene20": "NB",
        "gene21": "NB",
    }
    assert models.loc["gene1", "elpd_ZINB"] == pytest.approx(-384.3769)
    assert zw.get.inflated_genes(saved)["outcome"].to_dict() == {"gene1": "remains", "gene0": "appears"}
    assert zw.get.inflation_summary(saved, 2)["inflated"]["without", 2] == 1
    verdict = zw.get.weights_verdict(saved)
    assert (verdict.verdict, verdict.n_inflated, verdict.n_cells) == ("cannot tell", 4, 90)


def test_the_parameters_give_the_stored_layers(saved):
    counts, log_mu = saved.X.toarray(), predictor(saved, "mu")
    by_hand = zinb_weights(counts, log_mu, predictor(saved, "pi"), stored(saved, "log_theta").T)
    np.testing.assert_allclose(saved.layers["zinb_weights"], by_hand, atol=1e-5)
    np.testing.assert_allclose(zw.get.fitted(saved, kind="weights"), by_hand, atol=1e-5)
    np.testing.assert_allclose(zw.get.fitted(saved, fit_key="projected"), np.exp(log_mu), rtol=1e-2)
    residuals = zw.pp.residuals(saved, kind="deviance", copy=True).layers["zinb_residuals"]
    np.testing.assert_allclose(residuals, saved.layers["zinb_residuals"], atol=1e-4)


@pytest.mark.parametrize("weights", ["auto", "zinger_weights"])
def test_a_new_test_runs_on_the_stored_fits(saved, weights):
    zw.tl.rank_genes_weighted(
        saved, "cell type", groups=MARKED, method="edger", weights=weights, calibrate=False
    )
    new, old = (
        zw.get.de_table(saved, key=key).set_index("names") for key in ("rank_genes_weighted", "edger")
    )
    assert set(new.index[:N_MARKERS]) == MARKERS
    if weights == "auto":
        pd.testing.assert_frame_equal(
            new.loc[old.index, old.columns], old, rtol=1e-2, atol=1e-3, check_categorical=False
        )


def test_cells_are_projected_into_the_stored_fit(saved):
    new = ad.AnnData(saved.X[::-1], saved.obs[["batch"]][::-1], saved.var[[]])
    zw.tl.project(new, saved)
    np.testing.assert_allclose(new.obsm["X_zinbwave"][::-1], saved.obsm["X_zinbwave"], atol=0.02)
    np.testing.assert_allclose(new.layers["zinb_weights"][::-1], saved.layers["zinb_weights"], atol=0.01)


def test_every_plot_draws_the_stored_values(saved):
    table, models = zw.get.de_table(saved, "$x$"), zw.get.count_models(saved).dropna(subset="model")
    among_the_drawn = {
        "pl.bcv": np.sqrt(table["dispersion"]),
        "pl.choose_n_comps": [58057.737946, 60732.227945],
        "pl.count_fit": [(saved.X[:, 0].toarray() == 0).sum()],
        "pl.count_models": [models.loc["gene1", "rate_P"]],
        "pl.covariate_effect": [0.334499, 0.336091],
        "pl.gsea": [1.690376, -2.032125],
        "pl.ma": table["log_cpm"],
        "pl.pcer": [9 / 120, 7 / 120],
        "pl.volcano": table["logfoldchanges"],
        "pl.zero_fraction": saved.X.sum(1).A1,
        "pl.zeros_by_rate": models["rate_P"],
    }
    for name, plot in PLOTS.items():
        if name.startswith(
            ("pl.check_", "pl.abundance", "pl.de_counts", "pl.lfc_heatmap")
        ):  # of results that the first release lacked
            continue
        values = drawn(plot(saved))
        assert np.isfinite(values).sum() > 5, name
        wanted = np.asarray(among_the_drawn.get(name, []), float)
        assert np.isclose(wanted[:, None], values, rtol=1e-5).any(1).all(), name


@pytest.mark.parametrize("key", OPENED_BY)
def test_a_newer_format_is_refused(saved, key):
    saved.uns[key]["format_version"] = FORMAT_VERSION + 1
    before = saved.copy()
    for name in OPENED_BY[key].split():
        with pytest.raises(ValueError, match=rf"`uns\['{key}'\]` is in format {FORMAT_VERSION + 1}.*Upgrade"):
            CALLS[name](saved)
    assert_same(saved, before)


def test_a_record_of_a_newer_format_can_be_replaced(saved):
    saved.uns["edger"] = {"kind": "weighted test", "format_version": FORMAT_VERSION + 1}
    saved.uns["zinbwave"] = {"kind": "ZINB-WaVE fit", "format_version": FORMAT_VERSION + 1}
    WRITERS["tl.fit_zinbwave"](saved)
    saved.obs["marked"] = np.where(saved.obs["cell type"] == MARKED, MARKED, "other")
    zw.tl.rank_genes_weighted(saved, "marked", groups=MARKED, calibrate=False, key_added="edger")
    assert set(zw.get.de_table(saved, key="edger")["names"][:N_MARKERS]) == MARKERS
