"""Counts from the whole ZINB-WaVE model, and that model's formulas written out."""

import anndata as ad
import numpy as np
import pandas as pd
from helpers import ROOT, zinb_logpmf
from scipy import special, stats

DATA = ROOT / "tests" / "data"


def simulate_wave(
    n_cells=90, n_genes=120, *, n_comps=0, inflated=True, theta_spread=0.0, gc=0.0, zero_batch=0.0, seed=0
):
    """The truth is in `obs`, `var`, `obsm` and `layers`. Each argument scales one kind of effect."""
    rng = np.random.default_rng(seed)
    obs = pd.DataFrame(
        {
            "batch": pd.Categorical(np.array(["x", "y"])[np.arange(n_cells) % 2]),
            "log_depth": rng.normal(0, 0.4, n_cells),
            "dropout": rng.normal(0, 0.7, n_cells),
            "gc_effect": rng.normal(0, gc, n_cells),
        },
        index=[f"cell{i}" for i in range(n_cells)],
    )
    var = pd.DataFrame(
        {
            "gc": rng.normal(0, 1, n_genes),
            "log_rate": rng.normal(2.5, 0.8, n_genes),
            "logit_pi": rng.normal(-1.2, 0.5, n_genes),
            "log_theta": rng.normal(1.2, theta_spread, n_genes),
            "zero_batch": rng.normal(0, zero_batch, n_genes),
        },
        index=[f"gene{j}" for j in range(n_genes)],
    )
    factors = rng.normal(size=(n_cells, n_comps))
    log_mu = np.add.outer(obs["log_depth"].to_numpy(), var["log_rate"].to_numpy())
    log_mu += np.outer(obs["gc_effect"], var["gc"]) + factors @ rng.normal(0, 0.5, (n_comps, n_genes))
    logit_pi = np.add.outer(obs["dropout"].to_numpy(), var["logit_pi"].to_numpy())
    logit_pi += np.outer((obs["batch"] == "y") - 0.5, var["zero_batch"])
    pi, theta = special.expit(logit_pi) * inflated, np.exp(var["log_theta"].to_numpy())
    counts = rng.negative_binomial(theta, theta / (theta + np.exp(log_mu))) * (rng.random(pi.shape) >= pi)
    return ad.AnnData(counts, obs=obs, var=var, obsm={"W": factors}, layers={"mu": np.exp(log_mu), "pi": pi})


def small_case():
    """What data/wave_reference.R reads: `simulate_wave` with every effect, frozen."""
    counts, obs, var = (
        pd.read_csv(DATA / f"wave_{name}.csv.gz", index_col=0) for name in ("counts", "cells", "genes")
    )
    return ad.AnnData(counts.to_numpy(), obs=obs.astype({"batch": "category"}), var=var)


def stored(adata, name, latent=False):
    """A stored array by its name, such as "beta_mu"; without columns if the model has no such part."""
    prefix = "zinbwave_latent" if latent else "zinbwave"
    of_cells = name.split("_")[0] in ("X", "gamma", "offset", "W", "level")
    frame = adata.obsm[f"{prefix}_cells"] if of_cells else adata.varm[f"{prefix}_genes"]
    return frame.filter(regex=rf"^{name}_\d+$").to_numpy(float)


def predictor(adata, link, latent=False):
    x, beta, gamma, v, alpha, offset = (
        stored(adata, f"{name}_{link}", latent) for name in ("X", "beta", "gamma", "V", "alpha", "offset")
    )
    values = x @ beta.T + gamma @ v.T + stored(adata, "W", latent) @ alpha.T + offset.sum(1, keepdims=True)
    for codes in stored(adata, f"level_{link}", latent).T:
        values += stored(adata, f"effect_{link}", latent).T[codes.astype(int)]
    return values


def log_pmf(adata, latent=False):
    log_mu, log_theta = predictor(adata, "mu", latent), stored(adata, "log_theta", latent).T
    if adata.uns["zinbwave"]["zero_inflation"]:
        return zinb_logpmf(adata.X, log_mu, predictor(adata, "pi", latent), log_theta)
    return stats.nbinom.logpmf(adata.X, np.exp(log_theta), special.expit(log_theta - log_mu))


def objective(adata, epsilon, latent=False):
    def squares(name, columns=slice(None)):
        return (stored(adata, name, latent)[:, columns] ** 2).sum()

    rest, first = slice(1, None), slice(1)
    of_genes = squares("beta_mu", rest) + squares("beta_pi", rest) + squares("alpha_mu") + squares("alpha_pi")
    of_cells = squares("gamma_mu", rest) + squares("gamma_pi", rest) + squares("W")
    penalty = epsilon * (of_genes / adata.n_vars + of_cells / adata.n_obs)
    penalty += epsilon * stored(adata, "log_theta", latent).var(ddof=1)
    penalty += 1e-3 * (squares("beta_pi", first) + squares("gamma_pi", first))
    return log_pmf(adata, latent).sum() - penalty / 2


def correlation(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]


def explained(values, by):
    """The least share of a column's variance that a regression on `by` explains."""
    design = np.column_stack([np.ones(len(by)), by])
    return (1 - (values - design @ np.linalg.lstsq(design, values)[0]).var(0) / values.var(0)).min()


def neighbour_accuracy(points, labels, new_points=None, new_labels=None):
    """Of 15 nearest neighbours: by stratified 5-fold cross-validation, or on new points."""
    from sklearn.model_selection import cross_val_score
    from sklearn.neighbors import KNeighborsClassifier

    classifier, labels = KNeighborsClassifier(15), np.asarray(labels, str)
    if new_points is None:
        return cross_val_score(classifier, points, labels, cv=5).mean()
    return classifier.fit(points, labels).score(new_points, np.asarray(new_labels, str))
