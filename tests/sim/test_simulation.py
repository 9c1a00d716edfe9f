import pickle

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, dense, reference_data, simulate
from scipy import sparse, special, stats

import zinbwave as zw
from zinbwave._matrix.counts import Counts
from zinbwave._models.simulation.truncated_nb import truncated_moments
from zinbwave._models.simulation.zero_model import fit_zero_model


def known_cells(dropouts, n_cells=400, n_genes=300, level=3):
    """Counts with a dispersion of 0.5, their rates for each count of depth, and the mask of dropouts."""
    rng = np.random.default_rng(0)
    depth, mean = rng.lognormal(0, 0.5, (n_cells, 1)), rng.lognormal(level, 1, n_genes)
    dropped = rng.random((n_cells, n_genes)) < rng.uniform(0.2, 0.6, n_genes) * dropouts
    counts = rng.negative_binomial(2, 2 / (2 + depth * mean)) * ~dropped
    return ad.AnnData(counts), mean * depth.sum() / counts.sum(), dropped


@pytest.fixture(scope="module")
def template():
    return zw.sim.estimate(known_cells(True, level=1.5)[0])


def test_estimates_see_through_excess_zeros():
    adata, rate, dropped = known_cells(True)
    learnt = zw.sim.estimate(adata)
    genes = learnt.genes.loc[adata.var_names]
    assert np.median(np.abs(np.log(genes["rate"] / rate))) < 0.05
    assert genes["dispersion"].median() == pytest.approx(0.5, abs=0.06)
    simulated = zw.sim.simulate(learnt, de_fraction=0)
    excess = dense(simulated.layers["excess_zero"])
    assert (
        np.corrcoef(excess.mean(0), dropped.mean(0)[simulated.var["template_gene"].astype(int)])[0, 1] > 0.9
    )
    assert excess.mean() == pytest.approx(dropped.mean(), abs=0.02)


def test_nb_counts_get_almost_no_excess_zeros():
    simulated = zw.sim.simulate(known_cells(False, level=-1)[0])
    assert simulated.layers["excess_zero"].mean() < 0.005
    assert simulated.var["true_dispersion"].median() == pytest.approx(0.5, abs=0.1)


def test_at_equal_depths_the_moments_are_those_of_the_truncated_nb(monkeypatch):
    monkeypatch.setattr("zinbwave._models.simulation.truncated_nb.N_ROUNDS", 200)
    counts = np.random.default_rng(0).negative_binomial(2, 0.3, (200, 5))
    matrix = sparse.csr_array(np.column_stack([counts, 1000 - counts.sum(1)]))
    rates, dispersions = truncated_moments(Counts(matrix))
    for values, mu, dispersion in zip(counts.T, 1000 * rates, dispersions, strict=False):
        nb = stats.nbinom(1 / dispersion, 1 / (1 + mu * dispersion))
        for power in (1, 2):
            assert nb.moment(power) / nb.sf(0) == pytest.approx((values[values > 0] ** power).mean())


def test_the_zero_model_finds_a_slope_that_varies_with_abundance():
    rng = np.random.default_rng(0)
    log_depth, level = rng.normal(0, 1, (300, 1)), np.linspace(-2, 2, 400)
    slope = -1 - 0.2 * level
    seen = rng.random((300, 400)) > special.expit(-level + slope * log_depth)
    counts = seen * np.ceil(np.exp(2 + log_depth + level)).astype(int)
    totals = np.rint(1e6 * np.exp(log_depth[:, 0])).astype(int)
    matrix = sparse.csr_array(np.column_stack([counts, totals - counts.sum(1)]))
    intercepts, slopes = (each[:-1] for each in fit_zero_model(Counts(matrix)))
    assert np.abs(slopes - slope).mean() < 0.05
    assert np.abs(intercepts + slopes * np.log(1e6) + level).mean() < 0.05


def test_the_recorded_truth_is_true(template):
    adata = zw.sim.simulate(template, n_cells=(6000, 4000), de_fraction=0.3, rng=1)
    counts, kept, var = dense(adata.X), ~dense(adata.layers["excess_zero"]), adata.var
    assert not counts[~kept].any()
    assert var["is_de"].sum() == 90
    assert var["true_log2fc"][var["is_de"]].abs().min() > 1

    in_b = (adata.obs["group"] == "B").to_numpy()[:, None]
    mu = np.outer(adata.obs["true_depth"], var["true_rate"]) * 2 ** (
        (in_b - 0.5) * var["true_log2fc"].to_numpy()
    )
    residuals = kept * (counts - mu) / np.sqrt(mu + var["true_dispersion"].to_numpy() * mu**2)
    for side in (in_b, ~in_b):
        z = (residuals * side).sum(0) / np.sqrt((kept * side).sum(0))
        assert stats.kstest(z, "norm").pvalue > 0.001
        assert np.abs(z).max() < 4.5
    assert (residuals**2).sum() / kept.sum() == pytest.approx(1, abs=0.02)

    a, b = counts[~in_b[:, 0]], counts[in_b[:, 0]]
    assert np.abs(np.log2(b.mean(0) / a.mean(0)) - var["true_log2fc"]).max() < 0.3
    assert b.sum(1).mean() == pytest.approx(a.sum(1).mean(), rel=0.03)
    assert np.abs(kept[in_b[:, 0]].mean(0) - kept[~in_b[:, 0]].mean(0)).max() < 0.04


def test_weak_genes_keep_their_fold_changes():
    adata = zw.sim.simulate(
        known_cells(False, n_genes=1000, level=-3)[0],
        n_cells=2000,
        de_fraction=0.9,
        fold_change=4,
        up_fraction=1,
    )
    weak = dense(adata.X)[
        :, adata.var["is_de"] & (adata.var["true_rate"] * adata.obs["true_depth"].mean() < 0.02)
    ]
    assert weak.shape[1] > 50
    assert weak[1000:].sum() / weak[:1000].sum() == pytest.approx(4, rel=0.15)


def test_given_sizes_and_directions(template):
    sizes = np.repeat([500, 5000], 200)
    totals = zw.sim.simulate(template, library_sizes=sizes, de_fraction=0).X.sum(1).A1
    np.testing.assert_allclose(totals.reshape(2, -1).mean(1), [500, 5000], rtol=0.03)
    adata = zw.sim.simulate(
        template, n_cells=5, n_genes=2000, de_fraction=0.5, fold_change=[2, 8], up_fraction=0.8
    )
    assert set(adata.var["true_log2fc"]) == {-3, -1, 0, 1, 3}
    assert (adata.var["true_log2fc"] > 0).sum() == pytest.approx(800, abs=50)
    assert adata.obs["group"].to_list() == list("AAABB")


def test_seeds_and_forms_of_the_template(adata):
    expected = zw.sim.simulate(adata, n_cells=20, n_genes=50)
    assert sparse.issparse(expected.X)
    assert (expected.X != zw.sim.simulate(adata, n_cells=20, n_genes=50, rng=1).X).nnz
    logged = ad.AnnData(
        np.log1p(adata.X), var=adata.var, layers={"counts": sparse.csc_matrix(adata.X, dtype="f4")}
    )
    for same in (adata[::-1, ::-1], logged, pickle.loads(pickle.dumps(zw.sim.estimate(adata)))):
        assert_same(zw.sim.simulate(same, n_cells=20, n_genes=50), expected)


def test_empty_genes_stay_empty_and_change_no_other(adata):
    padded = ad.concat([adata, ad.AnnData(np.zeros(adata.shape, int), adata.obs)], axis=1)
    assert_same(zw.sim.estimate(padded).genes[adata.n_vars :], zw.sim.estimate(adata).genes)
    simulated = zw.sim.simulate(padded, de_fraction=0.5)
    np.testing.assert_array_equal(simulated.X.getnnz(0) > 0, simulated.var["is_de"])
    with pytest.raises(ValueError, match="only 120 have counts"):
        zw.sim.simulate(padded, de_fraction=0.6)


@pytest.mark.parametrize(
    "counts",
    [[[1, 0], [0, 1]], np.full((5, 3), 7), [[1, 2, 0], [3, 10**9, 1], [0, 1, 0]], np.eye(9, dtype=int) + 1],
)
def test_degenerate_templates(counts):
    adata = zw.sim.simulate(ad.AnnData(np.array(counts)), n_cells=200, de_fraction=0, library_sizes=50)
    assert adata.X.sum(1).mean() == pytest.approx(50, rel=0.3)


@pytest.mark.parametrize(
    "arguments",
    [
        {"n_cells": 1},
        {"n_cells": (5, 0)},
        {"n_genes": 2.5},
        {"de_fraction": 10},
        {"fold_change": 0.5},
        {"up_fraction": None},
        {"library_sizes": [100, np.nan]},
        {"library_sizes": [100, 200], "n_cells": 3},
    ],
)
def test_bad_arguments_are_named(template, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        zw.sim.simulate(template, **arguments)


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_simulations_are_saved(template, kind, tmp_path):
    adata = zw.sim.add_zeros(zw.sim.simulate(template, n_cells=10))
    getattr(adata, f"write_{kind}")(path := tmp_path / f"saved.{kind}")
    loaded = getattr(ad, f"read_{kind}")(path)
    assert_same(loaded.layers["excess_zero"], adata.layers["excess_zero"])
    assert_same(loaded.var["true_log2fc"].to_numpy(), adata.var["true_log2fc"].to_numpy())
    assert loaded.uns["simulation"]["format_version"] >= 1


def test_nb_estimates_leave_out_the_covariates():
    group, rng = np.repeat([0, 1], 15), np.random.default_rng(0)
    mu = 200 * 2.0 ** np.outer(group, rng.normal(0, 1, 300))
    adata = ad.AnnData(
        rng.negative_binomial(10, 10 / (10 + mu)), pd.DataFrame({"strain": group == 1}).rename(str)
    )
    learnt = zw.sim.estimate_nb(adata, covariates="strain")
    assert learnt.genes["dispersion"].median() == pytest.approx(0.1, rel=0.1)
    assert zw.sim.estimate_nb(adata).genes["dispersion"].median() > 0.13
    assert not zw.sim.simulate(learnt).layers["excess_zero"].nnz


def test_added_zeros_are_random_and_recorded(template):
    before = zw.sim.simulate(template)
    after = zw.sim.add_zeros(before, 0.2)
    old, new = (dense(each.layers["excess_zero"]) for each in (before, after))
    np.testing.assert_array_equal(dense(after.X), dense(before.X) * ~new)
    assert new[old].all()
    assert new[~old].mean() == pytest.approx(0.2, abs=0.01)
    assert after.X.data.all()
    assert_same(after.var, before.var)


@pytest.mark.parametrize("latent", [False, True])
def test_draws_from_a_fit_have_its_moments(fitted, latent):
    mu, pi = (zw.get.fitted(fitted, kind=kind, latent=latent).to_numpy() for kind in ("mu", "pi"))
    theta = np.exp(
        fitted.varm["zinbwave_latent_genes" if latent else "zinbwave_genes"]["log_theta_0"].to_numpy()
    )
    fitted.var["is_de"] = True
    drawn = zw.sim.from_fit(fitted, latent=latent)
    assert "is_de" not in drawn.var
    excess = dense(drawn.layers["excess_zero"])
    residuals = ((dense(drawn.X) - mu) / np.sqrt(mu + mu**2 / theta))[~excess]
    assert (residuals.mean(), residuals.std()) == pytest.approx((0, 1), abs=0.04)
    assert stats.linregress(pi.ravel(), excess.ravel()).slope == pytest.approx(1, abs=0.15)


def test_the_plot_shows_both_objects():
    real = simulate()
    simulated = zw.sim.simulate(real, n_cells=40)
    axes = zw.pl.simulation(simulated, real, show=False)
    for dots, each in zip(axes[-1].collections, (real, simulated), strict=True):
        np.testing.assert_allclose(np.sort(dots.get_offsets()[:, 1]), np.sort((dense(each.X) == 0).mean(1)))


@pytest.mark.parametrize("name", ["islam", "usoskin", "pbmc_cd4"])
def test_simulations_resemble_real_data(name):
    def summary(adata):
        counts = dense(adata.X).astype(np.float32)
        totals, seen = counts.sum(1), counts > 0
        shares = counts[:, seen.sum(0) >= 5] / totals[:, None]
        return totals, 1 - seen.mean(1), shares.mean(0), shares.std(0) / shares.mean(0)

    adata = reference_data(name)
    real, simulated = summary(adata), summary(zw.sim.simulate(adata, de_fraction=0))
    assert simulated[1].mean() == pytest.approx(real[1].mean(), abs=0.01)
    assert (
        max(stats.ks_2samp(*pair, method="asymp").statistic for pair in zip(real, simulated, strict=True))
        < 0.12
    )
    slopes = [stats.linregress(np.log(each[0]), each[1]).slope for each in (real, simulated)]
    assert slopes[1] == pytest.approx(slopes[0], rel=0.1)
