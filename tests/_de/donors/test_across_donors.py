"""Tests across donors hold their level on unfiltered genes, and for terms that vary within donors."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import METHODS, reference_data

import zinbwave as zw

N_GENES = 1200
CHANGED = np.arange(N_GENES) < 40


def table_of(adata, *groupby, **arguments):
    zw.tl.rank_genes_weighted(adata, *groupby, sample_key="donor", **arguments)
    return zw.get.de_table(adata).set_index("names").loc[adata.var_names]


def simulated(effect, sizes=(30, 40, 60, 60, 80, 100, 120, 200)):
    """Most genes are rare. Each has its own level, slope and effect of the kind in each donor."""
    rng, donor = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    obs = pd.DataFrame(
        {"donor": donor.astype(str), "arm": np.take(["a", "b"], donor % 2), "time": rng.random(len(donor))}
    )
    obs["kind"] = rng.random(len(donor)) < 0.4
    log_mu = np.where(CHANGED, 1, rng.normal(-2.5, 2.2, N_GENES)) + rng.normal(0, 0.3, (len(donor), 1))
    for column, spread in ((1, 0.25), (obs["time"] - 0.5, 0.5), (obs["kind"] - 0.5, 0.2)):
        log_mu += rng.normal(0, spread, (len(sizes), N_GENES))[donor] * np.reshape(column, (-1, 1))
    log_mu += np.outer(effect(obs), CHANGED * (-1) ** np.arange(N_GENES))
    return ad.AnnData(rng.poisson(rng.gamma(3, np.exp(log_mu) / 3)), obs=obs.rename(index=str))


def assert_level_and_power(table, log_change, least_found=32):
    null, found = table["pvals"][~CHANGED].dropna(), table["pvals_adj"] < 0.05
    assert (null < 0.05).mean() < 0.065
    assert found[CHANGED].sum() >= least_found
    assert found[~CHANGED].sum() <= 5
    if log_change:
        assert table["logfoldchanges"][CHANGED].abs().median() == pytest.approx(
            log_change / np.log(2), rel=0.15
        )


@pytest.mark.parametrize("method", METHODS)
def test_arms_with_unfiltered_genes(method):
    adata = simulated(lambda obs: 1.2 * (obs["arm"] == "b"))
    if method == "zinb":
        zw.tl.fit_zinbwave(adata, n_comps=0)
    table = table_of(adata, "arm", groups="b", method=method)
    assert_level_and_power(table, 1.2)
    rare = (totals := adata.X.sum(0)) < 16
    assert set(table["status"][rare & (totals > 0)]) == {"filtered"}


@pytest.mark.parametrize(
    ("design", "effect", "log_change"),
    [
        ("~ kind + time", lambda obs: 1.5 * obs["time"], 1.5),
        ("~ kind + bs(time, df=3)", lambda obs: 1.5 * np.sin(np.pi * obs["time"]), None),
        ("~ time + kind * arm", lambda obs: 1.5 * (obs["kind"] & (obs["arm"] == "b")), 1.5),
        ("~ kind + time * arm", lambda obs: 3 * (obs["time"] - 0.5) * (obs["arm"] == "b"), 3),
        ("~ kind + time + arm", lambda obs: 1.3 * (obs["arm"] == "b"), 1.3),
    ],
)
def test_terms_that_vary_within_donors(design, effect, log_change):
    assert_level_and_power(table_of(simulated(effect), design=design), log_change)


def test_cells_would_take_the_donors_own_slopes_for_a_shared_one():
    adata = simulated(lambda obs: 0 * obs["time"])
    adata = adata[:, adata.X.mean(0) > 1].copy()
    zw.tl.rank_genes_weighted(adata, design="~ time", weights=None, sample_key=False)
    assert (zw.get.de_table(adata)["pvals"] < 0.05).mean() > 0.25
    assert (table_of(adata, design="~ time")["pvals"] < 0.05).mean() < 0.09


@pytest.mark.parametrize(
    "arguments", [{"groupby": "arm", "groups": "1"}, {"design": "~ time"}], ids=["arms", "slope"]
)
def test_weights_keep_their_power_across_donors(arguments):
    rng, donor = np.random.default_rng(0), np.arange(96) // 12
    obs = pd.DataFrame({"donor": donor, "arm": (donor % 2).astype(str), "time": rng.random(96)}).rename(
        index=str
    )
    effect = 0.7 * (donor % 2) if "groupby" in arguments else obs["time"]
    log_mu = rng.normal(4, 1, N_GENES) + rng.normal(0, 0.1, (8, N_GENES))[donor] + np.outer(effect, CHANGED)
    adata = ad.AnnData(
        rng.poisson(rng.gamma(8, np.exp(log_mu) / 8)) * (rng.random(log_mu.shape) > 0.5), obs=obs
    )
    zw.tl.fit_zinbwave(adata, n_comps=0)
    assert (table_of(adata, **arguments)["pvals_adj"] < 0.05).sum() < 10
    assert_level_and_power(table_of(adata, method="zinb", **arguments), None, 25)


@pytest.mark.parametrize("method", METHODS[1:])
def test_real_donors_in_two_arms(method):
    adata = reference_data("kang_ifnb")
    adata = adata[(adata.obs["cell_type"] == "CD14 Mono") & adata.obs["donor"].notna()]
    controls = adata[adata.obs["condition"] == "ctrl"].copy()
    controls.obs["arm"] = controls.obs["donor"].cat.codes % 2 == 1
    table = table_of(controls, "arm", groups=True, method=method)
    assert not (table["pvals_adj"] < 0.05).any()
    assert (table["pvals"].dropna() < 0.05).mean() < 0.06
    raised = table_of(adata.copy(), "condition", groups="stim", method=method).loc[
        ["ISG15", "CXCL10", "IFIT1", "MX1"]
    ]
    assert ((raised["pvals_adj"] < 1e-3) & (raised["logfoldchanges"] > 3)).all()
