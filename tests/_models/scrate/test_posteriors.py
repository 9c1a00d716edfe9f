"""The count models' parts and posteriors, against brute force, statsmodels and Stan."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from anndata import AnnData
from helpers import REFERENCE_DATA, ROOT, reference_data, zinb_logpmf
from scipy import sparse, special, stats

import zinbwave as zw
from zinbwave._models.scrate.cells import Cells, Covariates
from zinbwave._models.scrate.laplace import Hessian
from zinbwave._models.scrate.sampling import pareto_k
from zinbwave._models.scrate.selection import choose
from zinbwave._models.scrate.table import tabulate

MODELS = ["P", "NB", "ZIP", "ZINB"]
N_CELLS = 60


def random_cells(rng, n_cells, n_levels=(4, 3), n_continuous=0):
    levels = rng.permuted(np.arange(n_cells)[:, None] % np.array(n_levels, int), axis=0)
    depth = rng.lognormal(8, 0.6, n_cells)
    return Cells.of(Covariates(depth, levels, rng.normal(size=(n_cells, n_continuous))))


@pytest.mark.parametrize("seed", range(3))
def test_merged_rows_keep_sums_over_cells(seed):
    rng = np.random.default_rng(seed)
    cells = random_cells(rng, 6000)
    counts = rng.poisson(np.exp(rng.normal(-1, 1, (5, 1)) + cells.offset))
    table = tabulate(sparse.csr_array(counts), cells)
    count, weight, offset = table.rows.swapaxes(0, 1)
    assert weight.min() >= 0
    assert weight.size < counts.size / 5

    def term(count, offset, stratum):
        return zinb_logpmf(count, offset - stratum / 10, -1.0, 0.5)

    of_cells, of_rows = term(counts, cells.offset, cells.stratum), term(count, offset, table.stratum[:, None])
    np.testing.assert_allclose(table.total(of_rows), of_cells.sum(1), rtol=1e-4)
    np.testing.assert_allclose(table.standard_error(of_rows), of_cells.std(1, ddof=1) * 6000**0.5, rtol=1e-3)


@pytest.mark.parametrize(("n_levels", "n_continuous"), [((), 0), ((5,), 0), ((2, 6, 3), 2)])
def test_hessian_is_the_dense_one(n_levels, n_continuous):
    rng = np.random.default_rng(0)
    cells = random_cells(rng, 40, n_levels, n_continuous)
    design = cells.design.toarray()
    curvature = rng.exponential(size=(cells.n_strata, 3))
    precision, right = rng.exponential(size=(2, design.shape[1], 3))
    hessian = Hessian(cells, curvature, precision)
    solution, log_determinant = hessian.solve(right)
    for k in range(3):
        matrix = design.T * curvature[:, k] @ design + np.diag(precision[:, k])
        np.testing.assert_allclose(matrix @ solution[:, k], right[:, k])
        np.testing.assert_allclose(log_determinant[k], np.linalg.slogdet(matrix)[1])
        variance = np.diag(design @ np.linalg.solve(matrix, design.T))
        np.testing.assert_allclose(hessian.predictor_variance()[:, k], variance)


@pytest.mark.parametrize("shape", [-0.3, 0.3, 0.9])
def test_pareto_k_recovers_a_tail(shape):
    weights = stats.genpareto.rvs(shape, size=(30, 10_000), random_state=0)
    assert pareto_k(weights / weights.sum(1, keepdims=True)).mean() == pytest.approx(shape, abs=0.06)


@pytest.mark.parametrize(
    ("elpd", "margin", "expected"),
    [
        ((-9, -1.5, -0.5, 0), 0, "ZINB"),
        ((-9, -1.5, -0.5, 0), 1, "ZIP"),
        ((-9, -1.5, -0.5, 0), 2, "NB"),
        ((-9, -1.5, -0.5, 0), 10, "P"),
        ((-3, 0, -0.1, -0.1), 2, "NB"),
        ((-2, -2, 0, -1), 2, "ZIP"),
    ],
)
def test_margin_rule(elpd, margin, expected):
    columns = {f"elpd_{model}": [value] for model, value in zip(MODELS, elpd, strict=True)}
    columns |= {f"se_{first}_{second}": [1.0] for first in MODELS for second in MODELS}
    assert MODELS[choose(columns, margin)[0]] == expected


@pytest.fixture(scope="module")
def small():
    """A sparse gene, an inflated one, and one with an outlier."""
    rng = np.random.default_rng(1)
    depth = rng.lognormal(8, 0.4, N_CELLS)
    counts = rng.poisson(rng.gamma(3, np.outer(depth, [1.5e-4, 2e-3, 5e-4]) / 3))
    counts[::3, 1], counts[0, 2] = 0, 70
    adata = AnnData(counts, pd.DataFrame({"depth": depth}, index=np.arange(N_CELLS).astype(str)))
    zw.tl.select_count_model(adata, library_size="depth")
    return adata, zw.get.count_models(adata)


def grid_posterior(counts, depth, model):
    """Under the default priors: the cells' log-likelihoods on a grid, its log weights, and its parameters."""
    log_depth = np.log(depth)
    centre = np.log(counts.sum() / depth.sum())
    axes = (
        centre + np.linspace(-1.6, 1.6, 41),
        np.linspace(-3, 12, 46) if "NB" in model else [18.0],
        np.linspace(-9, 2, 34) if "ZI" in model else [-1e4],
    )
    log_rate, log_theta, logit_pi = (axis.ravel() for axis in np.meshgrid(*axes))
    loglik = zinb_logpmf(counts[:, None], log_rate + log_depth[:, None], logit_pi, log_theta)
    variation = np.exp(-log_theta / 2)
    prior = stats.norm.logpdf(log_rate + log_depth.mean(), 0, 5) + np.log(variation) - variation
    parameters = {"rate": np.exp(log_rate) * 1e4, "dispersion": variation**2, "pi": special.expit(logit_pi)}
    return loglik, special.log_softmax(loglik.sum(0) + prior + stats.logistic.logpdf(logit_pi)), parameters


@pytest.mark.parametrize("gene", [0, 1])
def test_posteriors_match_a_grid(small, gene):
    adata, table = small
    ours, left_out = table.iloc[gene], {}
    for model in MODELS:
        loglik, log_weights, parameters = grid_posterior(
            adata.X[:, gene], adata.obs["depth"].to_numpy(), model
        )
        left_out[model] = -special.logsumexp(log_weights - loglik, axis=1)
        p_loo = special.logsumexp(log_weights + loglik, axis=1).sum() - left_out[model].sum()
        assert ours[f"elpd_{model}"] == pytest.approx(left_out[model].sum(), abs=0.06)
        assert ours[f"p_loo_{model}"] == pytest.approx(p_loo, abs=0.06)
        for name, values in parameters.items():
            if f"{name}_{model}" in ours:
                assert ours[f"{name}_{model}"] == pytest.approx(np.exp(log_weights) @ values, rel=0.03)
    for model in MODELS[:3]:
        error = (left_out[model] - left_out["ZINB"]).std(ddof=1) * N_CELLS**0.5
        assert ours[f"se_{model}_ZINB"] == pytest.approx(error, rel=0.05, abs=0.02)


def test_intervals_match_closed_forms(small):
    adata, table = small
    gamma = stats.gamma(adata.X[:, 0].sum(), scale=1e4 / adata.obs["depth"].sum())
    np.testing.assert_allclose(table[["rate_low_P", "rate_high_P"]].iloc[0], gamma.interval(0.95), rtol=0.01)

    # Where the count component has next to no zeros, pi is a binomial's share.
    counts = np.random.default_rng(0).poisson(50, (N_CELLS, 1)) * (np.arange(N_CELLS) >= 20)[:, None]
    gene = zw.get.count_models(
        zw.tl.select_count_model(AnnData(counts), library_size=np.ones(N_CELLS), copy=True)
    )
    np.testing.assert_allclose(
        gene[["pi_low_ZIP", "pi_high_ZIP"]].iloc[0], stats.beta(21, 41).interval(0.95), atol=0.02
    )


def test_an_outlier_is_really_left_out(small):
    adata, table = small
    assert table["n_refits"].iloc[2] > 0
    assert table["status"].iloc[2] == "ok"
    for model in MODELS:
        loglik, log_weights, _ = grid_posterior(adata.X[:, 2], adata.obs["depth"].to_numpy(), model)
        exact = -special.logsumexp(log_weights - loglik, axis=1).sum()
        assert table[f"elpd_{model}"].iloc[2] == pytest.approx(exact, abs=0.3)


def test_information_criteria_match_statsmodels():
    rng = np.random.default_rng(0)
    obs = pd.DataFrame({"group": np.take(list("abc"), np.arange(200) % 3), "age": rng.normal(50, 9, 200)})
    depth, design = (
        rng.lognormal(0, 0.3, 200),
        np.column_stack([pd.get_dummies(obs["group"]), obs["age"] - 50]),
    )
    counts = rng.poisson(rng.gamma(3, depth * np.exp(design @ [1, 2, 1.5, 0.03]) / 3)) * (
        rng.random(200) > 0.25
    )
    adata = AnnData(counts[:, None], obs.rename(index=str))
    zw.tl.select_count_model(adata, covariates=["group", "age"], library_size=depth)
    ours = zw.get.count_models(adata).iloc[0]
    peers = sm.Poisson, sm.NegativeBinomial, sm.ZeroInflatedPoisson, sm.ZeroInflatedNegativeBinomialP
    for model, peer in zip(MODELS, peers, strict=True):
        fit = peer(counts, design, exposure=depth).fit(method="bfgs", maxiter=500, disp=0)
        assert ours[f"aic_{model}"] == pytest.approx(2 * len(fit.params) - 2 * fit.llf, abs=0.05)
        assert ours[f"bic_{model}"] == pytest.approx(np.log(200) * len(fit.params) - 2 * fit.llf, abs=0.05)


def test_random_intercepts_match_stan():
    """The reference is made by `benchmarks/count_models.py`. Two of the cell types have a single cell."""
    stan = pd.read_csv(ROOT / "tests" / "data" / "count_models_stan.csv").pivot(index="gene", columns="model")
    adata = zw.datasets.pbmc700()[:120, stan.index].copy()
    zw.tl.select_count_model(adata, covariates="cell_type", library_size="total_counts", priors="scrate")
    ours = zw.get.count_models(adata)
    for model in MODELS:
        gap = (ours[f"elpd_{model}"] - stan["elpd", model]).abs()
        assert gap.median() < 0.3
        assert gap.max() < 10  # where Stan's own weights fail, it is a few units too kind


def test_heart_matches_the_authors_stan_results():
    adata = reference_data("heart_dc")[:, ::10].copy()
    stan = pd.read_csv(REFERENCE_DATA / "heart_dc_scrate.csv.gz", index_col=0).loc[adata.var_names]
    zw.tl.select_count_model(adata, library_size="total_counts_all_genes", priors="scrate")
    ours = zw.get.count_models(adata)
    for model in MODELS:
        gap = (ours[f"elpd_{model}"] - stan[f"{model}_elpd_loo"]).abs()
        assert gap.median() < 0.05
        assert gap.quantile(0.95) < 0.25
