"""Simulated counts, reference data and independent formulas that the tests share."""

from collections.abc import Mapping
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special, stats

import zinbwave as zw

ROOT = Path(__file__).parents[1]
REFERENCE_DATA = ROOT.parent / "shared" / "data"
N_MARKERS = 10
N_CELLS, N_GENES = 90, 1500
METHODS = ["zinb", "edger", "deseq2", "voom"]


def reference_data(name):
    path = REFERENCE_DATA / f"{name}.h5ad"
    if not path.exists():
        pytest.skip(f"the reference data set {name} is not in ../shared/data")
    return ad.read_h5ad(path)


def simulate(n_cells=90, n_genes=120, seed=0):
    """ZINB counts of groups a, b and c in two batches. The first genes are 6 times higher in a."""
    rng = np.random.default_rng(seed)
    obs = pd.DataFrame(
        {
            "group": pd.Categorical(np.array(list("abc"))[np.arange(n_cells) * 3 // n_cells]),
            "batch": pd.Categorical(np.array(["x", "y"])[np.arange(n_cells) % 2]),
            "age": rng.normal(50, 10, n_cells),
        },
        index=[f"cell{i}" for i in range(n_cells)],
    )
    log_mu = rng.normal(2, 1, n_genes) + rng.normal(0, 0.3, (n_cells, 1))
    log_mu += np.outer(obs["batch"] == "y", rng.normal(0, 0.4, n_genes))
    log_mu += np.outer(obs["group"] == "a", np.arange(n_genes) < N_MARKERS) * np.log(6)
    excess = rng.random(log_mu.shape) < rng.uniform(0.05, 0.4, n_genes)
    counts = np.where(excess, 0, rng.negative_binomial(3, 3 / (3 + np.exp(log_mu))))
    return ad.AnnData(counts, obs=obs, var=pd.DataFrame(index=[f"gene{j}" for j in range(n_genes)]))


def null_data(twist, n_genes=N_GENES):
    """Log-normal rates, which no model here fits, with dropouts and no effect of the label."""
    rng = np.random.default_rng(7)
    first = np.arange(N_CELLS) < (15 if twist == "unequal" else 45)
    obs = pd.DataFrame({"label": np.where(first, "a", "b")}, index=map(str, range(N_CELLS)))
    obs["batch"] = np.where(rng.random(N_CELLS) < np.where(first, 0.8, 0.2), "x", "y")
    obs["age"] = first + rng.normal(size=N_CELLS)
    log_rate = rng.normal(1.5, 1, n_genes) + rng.normal(0, 0.3, (N_CELLS, 1))
    log_rate += rng.normal(size=log_rate.shape) * rng.uniform(0.3, 1.3, n_genes)
    if twist in ("batch", "age"):
        log_rate += np.outer(
            obs["batch"] == "x" if twist == "batch" else obs["age"] / 2, rng.normal(0, 0.7, n_genes)
        )
    if twist == "depth":
        log_rate[first] -= np.log(5)
    if twist == "composition":
        log_rate[first, : n_genes * 3 // 10] += 1.2
    return ad.AnnData(rng.poisson(np.exp(log_rate)) * (rng.random(log_rate.shape) > 0.3), obs=obs)


def kept_from_r(name):
    return pd.read_csv(ROOT / "tests" / "data" / f"edger_{name}.csv.gz")


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def untidy(counts):
    """CSR with unsorted indices, every entry split in two, and explicit zeros."""
    n_cells, n_genes = counts.shape
    values = np.hstack([counts // 2, counts - counts // 2])[:, ::-1]
    indices = np.tile(np.arange(n_genes)[::-1], 2 * n_cells)
    return sparse.csr_matrix((values.ravel(), indices, np.arange(n_cells + 1) * 2 * n_genes), counts.shape)


def edger(adata, groupby="group", **arguments):
    """Run the published edgeR test, and return its table in the order of group and gene name."""
    zw.tl.rank_genes_weighted(adata, groupby, method="edger", calibrate=False, **arguments)
    table = zw.get.de_table(adata, key=arguments.get("key_added", "rank_genes_weighted"))
    return table.astype({"group": str}).set_index(["group", "names"]).sort_index()


def published(adata, method, **arguments):
    """Run one uncalibrated test, and return its table in the order of the genes."""
    zw.tl.rank_genes_weighted(adata, method=method, calibrate=False, **arguments)
    return zw.get.de_table(adata).set_index("names").loc[adata.var_names]


def zinb_logpmf(count, log_mu, logit_pi, log_theta):
    nb = stats.nbinom.logpmf(count, np.exp(log_theta), special.expit(log_theta - log_mu))
    return np.where(count == 0, np.logaddexp(nb, logit_pi), nb) + special.log_expit(-logit_pi)


def zinb_weights(count, log_mu, logit_pi, log_theta):
    theta = np.exp(log_theta)
    of_zero = special.expit(-logit_pi - theta * np.log1p(np.exp(log_mu) / theta))
    return np.where(count == 0, of_zero.clip(1e-15), 1.0)


def assert_same(first, second):
    """Deep equality of what an AnnData can hold."""
    if isinstance(first, ad.AnnData):
        for slot in ("X", "obs", "var", "uns", "obsm", "varm", "layers"):
            assert_same(getattr(first, slot), getattr(second, slot))
    elif isinstance(first, pd.DataFrame):
        pd.testing.assert_frame_equal(first, second, check_exact=True)
    elif sparse.issparse(first):
        assert_same(first.toarray(), second.toarray())
    elif isinstance(first, Mapping):
        assert set(first) == set(second)
        for key in first:
            assert_same(first[key], second[key])
    elif isinstance(first, np.ndarray) and first.dtype.names:
        assert_same(pd.DataFrame(first), pd.DataFrame(second))
    else:
        np.testing.assert_array_equal(first, second)


def paired_donors():
    """Six donors, who differ in every gene, each under two conditions. Only the first ten genes respond."""
    rng = np.random.default_rng(0)
    donor, treated = np.arange(360) % 6, np.arange(360) >= 180
    obs = pd.DataFrame({"donor": donor, "condition": np.where(treated, "treated", "control")}).rename(
        index=str
    )
    obs["sample"], obs["arm"] = donor.astype(str) + obs["condition"], np.where(donor < 3, "first", "second")
    obs["kind"], obs["noise"] = np.take(list("pqr"), np.arange(360) // 6 % 3), rng.random(360)
    log_mu = (
        rng.normal(1, 1, 200) + rng.normal(0, 0.5, (6, 200))[donor] + np.outer(treated, np.arange(200) < 10)
    )
    adata = ad.AnnData(rng.poisson(np.exp(log_mu)).astype(np.uint8), obs=obs)
    adata.obs["donor"] = adata.obs["donor"].astype("category")
    return adata
