"""Selecting count models, explaining zero inflation, the verdict, and their plots."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, reference_data
from scipy import sparse

import zinbwave as zw

N_CELLS, N_GENES = 150, 16
INFLATED = ["ZIP", "ZINB"]
MARKERS, DROPOUTS = ["gene0", "gene1"], ["gene2", "gene3"]
TYPES = ["CD4+/CD25 T", "$x$", "rest"]


def nb_counts(n_cells, n_genes, log_mean, pi=0.0, seed=0):
    rng = np.random.default_rng(seed)
    depth = rng.lognormal(8, 0.3, n_cells)
    mean, shape = (
        np.outer(depth / 3000, rng.lognormal(log_mean, 0.7, n_genes)),
        rng.lognormal(1.2, 0.5, n_genes),
    )
    counts = rng.poisson(rng.gamma(shape, mean / shape)) * (rng.random(mean.shape) >= pi)
    obs = pd.DataFrame({"depth": depth}, index=[f"cell{i}" for i in range(n_cells)])
    return ad.AnnData(counts, obs, pd.DataFrame(index=[f"gene{j}" for j in range(n_genes)]))


@pytest.fixture
def mixture():
    return _mixture()


def _mixture():
    """Two genes are off in one type, two have dropouts, and the last has no counts."""
    adata = nb_counts(N_CELLS, N_GENES, 2.5)
    adata.obs["cell/type"] = pd.Categorical(np.take(TYPES, np.arange(N_CELLS) % 3))
    adata.X[::3, :2] = adata.X[::4, 2:4] = adata.X[:, -1] = 0
    return adata


@pytest.fixture(scope="module")
def _explained():
    adata = _mixture()
    zw.tl.explain_zero_inflation(adata, "cell/type", library_size="depth")
    zw.tl.select_count_model(adata, library_size="depth")
    return adata


@pytest.fixture
def explained(_explained):
    return _explained.copy()


def results(adata, **arguments):
    return zw.get.count_models(
        zw.tl.select_count_model(adata, copy=True, **{"library_size": "depth"} | arguments)
    )


def test_calls_and_margins(explained):
    table = zw.get.count_models(explained)
    assert list(table.index[table["model"].isin(INFLATED)]) == MARKERS + DROPOUTS
    assert table["model"].equals(explained.var["count_model"])
    assert table["status"].iloc[-1] == "no counts"
    assert pd.isna(table["model"].iloc[-1])
    assert (table.loc[DROPOUTS, "pi_low_ZINB"] < 0.25).all()
    assert (table.loc[DROPOUTS, "pi_high_ZINB"] > 0.25).all()
    assert set(zw.get.count_models(explained, margin=100)["model"].dropna()) == {"P"}
    best = table[[f"elpd_{model}" for model in ("P", "NB", *INFLATED)]].dropna().idxmax(axis=1)
    assert list(best.str[5:]) == list(zw.get.count_models(explained, 0)["model"].dropna())


def test_covariates_explain_markers_but_not_dropouts(explained):
    genes = zw.get.inflated_genes(explained)
    assert genes["outcome"].to_dict() == dict.fromkeys(MARKERS, "explained") | dict.fromkeys(
        DROPOUTS, "remains"
    )
    assert explained.var["zero_inflation"][genes.index].equals(genes["outcome"])
    summary = zw.get.inflation_summary(explained, 2)
    assert summary["inflated"].to_dict() == {("without", 2): 4, ("with", 2): 2, ("shuffled", 2): 4}
    spread = zw.get.count_models(explained, key="zero_inflation_with")["sd_cell/type_NB"]
    assert spread[MARKERS].min() > 2 * spread.drop(MARKERS).max()


def test_two_factors_explain_what_neither_does_alone(mixture):
    mixture.obs["sex"] = np.arange(N_CELLS) % 4 == 0  # the cells in which the dropouts fell
    mixture.X[::3, 2] = 0
    calls = [
        results(mixture, covariates=names, mask_var=["gene2"])["model"]["gene2"] in INFLATED
        for names in ("sex", "cell/type", ["sex", "cell/type"])
    ]
    assert calls == [True, True, False]


def test_nb_genes_are_seldom_called_inflated_and_need_no_weights():
    adata = zw.tl.select_count_model(nb_counts(N_CELLS, 400, 0), library_size="depth", copy=True)
    table = zw.get.count_models(adata, margin=1)
    assert table["model"].isin(INFLATED).mean() < 0.05
    assert table["pi_ZINB"].median() > 0.05  # an estimate of pi is no evidence of inflation
    assert zw.get.weights_verdict(adata).verdict == "weights are not needed"


def test_verdict_on_dropouts():
    adata = zw.tl.select_count_model(nb_counts(N_CELLS, 110, 2, pi=0.3), library_size="depth", copy=True)
    verdict = zw.get.weights_verdict(adata)
    assert verdict.weights_help
    assert verdict.excess_share == pytest.approx(0.3 * verdict.inflated_share, abs=0.03)
    assert f"{verdict.n_inflated} of 110 genes" in str(verdict)
    assert zw.get.weights_verdict(adata[:, :20]).verdict == "cannot tell"


def test_form_order_and_other_genes_change_nothing(mixture, explained):
    cells, genes = np.random.default_rng(0).permutation(N_CELLS), [5, 2, 0]
    other = mixture[cells, genes].copy()
    other.X = sparse.csc_matrix(other.X, dtype=np.float32)
    zw.tl.explain_zero_inflation(other, "cell/type", library_size="depth")
    for run in ("without", "with", "shuffled"):
        ours, theirs = (zw.get.count_models(each, key=f"zero_inflation_{run}") for each in (other, explained))
        pd.testing.assert_frame_equal(ours, theirs.iloc[genes], rtol=1e-5, atol=1e-6)


def test_a_mask_keeps_the_totals_of_all_genes(mixture):
    masked = results(mixture, mask_var=["gene2"], library_size=None)
    alone = results(mixture[:, "gene2"], library_size=mixture.X.sum(1))
    assert masked["status"]["gene3"] == "not selected"
    pd.testing.assert_frame_equal(masked.loc[["gene2"]], alone, check_dtype=False)


def test_unlabelled_cells_are_left_out_and_units_do_not_matter(mixture):
    mixture = mixture[:, :2].copy()
    mixture.obs["age"] = np.cos(np.arange(N_CELLS))
    labelled = mixture[10:].copy()
    labelled.obs["age"], labelled.obs["depth"] = 7 + 1000 * labelled.obs["age"], labelled.obs["depth"] / 3000
    mixture.obs.loc[mixture.obs_names[:10], "cell/type"] = np.nan
    first, second = (
        results(each, covariates=["cell/type", "age"]).filter(like="elpd") for each in (mixture, labelled)
    )
    pd.testing.assert_frame_equal(first, second, atol=1e-4)


@pytest.mark.parametrize("priors", ["default", "scrate"])
def test_extreme_genes_get_finite_results(mixture, priors):
    mixture = mixture[:, :6].copy()
    mixture.X[:] = 0
    mixture.X[0, 0], mixture.X[1, 1], mixture.X[:, 2], mixture.X[::2, 3] = 1, 10**6, 1, 10**9
    mixture.X[::3, 4], mixture.X[:3, 5] = 50, [1, 5000, 1]
    table = results(mixture, covariates="cell/type", priors=priors)
    assert np.isfinite(table.filter(regex="^(elpd|se|aic|rate)")).all(axis=None)
    assert (table.filter(like="elpd") < 0).all(axis=None)
    assert list(table["status"][:2]) == ["seen in under 3 cells"] * 2
    assert table["model"].iloc[3] in INFLATED
    assert table["model"].iloc[4] not in INFLATED


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"margin": -1}, "`margin` must be"),
        ({"priors": "flat"}, "`priors` must be one of"),
        ({"covariates": "tissue"}, "no column 'tissue'"),
        ({"covariates": "barcode"}, "150 levels for 150 cells"),
        ({"covariates": "gappy"}, "missing or infinite for 1 cells"),
        ({"covariates": "unknown"}, "at least 5 cells"),
        ({"library_size": np.zeros(N_CELLS)}, "must be positive"),
        ({"mask_var": ["gene15"]}, "None of the genes"),
        ({"layer": "few"}, "`library_size`"),
        ({"layer": "logged"}, "log-transformed"),
        ({"key_added": "zero_inflation"}, "Choose another `key_added`"),
    ],
)
def test_bad_input_is_refused(explained, arguments, message):
    explained.obs["barcode"], explained.obs["gappy"] = (
        explained.obs_names,
        np.append(np.nan, np.ones(N_CELLS - 1)),
    )
    explained.obs["unknown"] = pd.Categorical([None] * N_CELLS)
    explained.layers["few"], explained.layers["logged"] = (
        explained.X * (np.arange(N_GENES) == 0),
        np.log1p(explained.X),
    )
    if arguments.get("layer") == "few":  # beside a fuller X, it would be taken for a failed concatenation
        explained.X = explained.layers["few"]
    before = explained.copy()
    with pytest.raises((ValueError, KeyError), match=message):
        zw.tl.select_count_model(explained, **arguments)
    assert_same(explained, before)


@pytest.mark.parametrize("form", ["h5ad", "zarr"])
def test_results_survive_saving(explained, form, tmp_path):
    del explained.obs["cell/type"]  # anndata cannot save this name, but our results must hold it
    getattr(explained, f"write_{form}")(tmp_path / f"saved.{form}")
    loaded = getattr(ad, f"read_{form}")(tmp_path / f"saved.{form}")
    for key in ("count_model", "zero_inflation_with"):
        assert_same(
            *(zw.get.count_models(each, key=key).reset_index(drop=True) for each in (loaded, explained))
        )
        assert str(zw.get.weights_verdict(loaded, key=key)) == str(zw.get.weights_verdict(explained, key=key))
    assert list(zw.get.inflated_genes(loaded).index) == list(zw.get.inflated_genes(explained).index)


def test_results_follow_genes_and_notice_other_cells(explained):
    assert_same(zw.get.count_models(explained[::-1, [3, 1]]), zw.get.count_models(explained).iloc[[3, 1]])
    with pytest.warns(UserWarning, match="150 cells that were fitted"):
        zw.get.count_models(explained[:50])
    with pytest.raises(ValueError, match="cells have changed"):
        zw.pl.count_fit(explained[:50], "gene0")
    explained.X[1, 0] += 1
    with pytest.raises(ValueError, match="counts have changed"):
        zw.pl.count_fit(explained, "gene0")


def test_count_fit_shows_the_missing_zeros(explained):
    panel = zw.pl.count_fit(explained, "gene2", show=False)
    observed = np.array([bar.get_height() for bar in panel.patches])
    poisson, _, _, zinb = (line.get_ydata() for line in panel.lines)
    assert observed[0] == (explained.X[:, 2] == 0).sum()
    np.testing.assert_allclose([observed.sum(), poisson.sum(), zinb.sum()], N_CELLS)
    assert poisson[0] < observed[0] / 4
    assert zinb[0] == pytest.approx(observed[0], abs=2)


def test_figures_hold_the_results(explained):
    assert [len(dots.get_offsets()) for dots in zw.pl.zeros_by_rate(explained, show=False).collections] == [
        11,
        4,
    ]
    assert (
        zw.pl.count_models(explained, show=False)[1].get_legend().get_texts()[1].get_text() == "Inflated (4)"
    )

    panel = zw.pl.zeros_by_group(explained, "cell/type", show=False)
    panel.figure.canvas.draw()
    rows, columns = (
        [label.get_text() for label in labels]
        for labels in (panel.get_yticklabels(), panel.get_xticklabels())
    )
    shown = pd.DataFrame(panel.images[0].get_array(), rows, columns)
    assert shown.loc[TYPES[0], "gene0"] == pytest.approx(100 * (explained.X[:, 0] > 0).mean())

    before, after = zw.pl.covariate_effect(explained, show=False)[0].collections[1].get_offsets().T
    assert (before > 0.25).all()
    assert (after < 0.1).all()
    assert len(after) == len(MARKERS)


def test_sex_explains_xist():
    adata = reference_data("campbell")
    zw.tl.explain_zero_inflation(adata, "sex", mask_var=["Xist"])
    assert adata.var["zero_inflation"]["Xist"] == "explained"
