"""Against R's zinbwave, edgeR, DESeq2 and limma on real data. `pytest -n0 -s` prints the figures."""

import runpy
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, dense, edger, published, reference_data, zinb_weights

import zinbwave as zw
from zinbwave._numerics.pvalues import filtered_adjustment

WITH_R_RESULTS = ["islam", "islam_sim", "bottomly", "cellbench_dropseq", "pbmc_cd4"]


def r_weights(adata):
    log_mu, logit_pi = (
        np.add.outer(adata.obs[f"r_gamma_{link}"].to_numpy(), adata.var[f"r_beta_{link}"].to_numpy())
        for link in ("mu", "pi")
    )
    return zinb_weights(dense(adata.X), log_mu, logit_pi, adata.uns["r"]["zeta"])


def agree(ours, theirs, tolerance):
    own, other = (-np.log10(p.clip(1e-300)) for p in (ours, theirs))
    return ((own - other).abs() <= tolerance * (1 + other)) | (own.isna() & other.isna())


def need_r(*packages):
    probe = ["Rscript", "-e", ";".join(f"library({package})" for package in packages)]
    if not shutil.which("Rscript") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip(f"R with {' and '.join(packages)} is not installed")


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *((name, "r") for name in WITH_R_RESULTS),
        ("islam", "r_fit_intercept"),
        ("pollen_top500", "r_fit_k2_batch"),
        ("pbmc_top1000", "r_fit_k10"),
    ],
)
def test_objective_is_at_least_that_of_r(name, key):
    adata = reference_data(name)
    r = adata.uns[key]
    n_comps = int(r.get("K", 0))
    zw.tl.fit_zinbwave(
        adata,
        design=r["design"],
        epsilon=float(r.get("epsilon", 1e12)),
        n_comps=n_comps,
        latent_genes=None,
        store_weights=False,
    )
    ours = adata.uns["zinbwave"]["latent"] if n_comps else adata.uns["zinbwave"]
    print(f"{name} {key}: {ours['objective']:,.1f} against R's {r['loglik'] - r['penalty']:,.1f}")
    assert ours["objective"] >= r["loglik"] - r["penalty"]
    assert ours["converged"]
    assert (np.diff(ours["trace"]) >= 0).all()


def test_weights_match_those_of_r_where_it_converged():
    adata = reference_data("islam")
    zw.tl.fit_zinbwave(adata, n_comps=0)
    r, counts = adata.uns["r_fit_intercept"], dense(adata.X)
    expected = zinb_weights(counts, r["gamma_mu"].T + r["beta_mu"], r["gamma_pi"].T + r["beta_pi"], r["zeta"])
    difference = np.abs(adata.layers["zinb_weights"] - expected)[counts == 0].mean()
    print(f"mean difference of the weights of zeros: {difference:.5f}")
    assert difference < 0.002


@pytest.mark.parametrize("weighted", [True, False], ids=["weighted", "unweighted"])
@pytest.mark.parametrize("name", WITH_R_RESULTS)
def test_edger_matches_r(name, weighted):
    adata = reference_data(name)
    if weighted:
        adata.layers["r"] = r_weights(adata)
    first, *_, last = adata.obs["group"].cat.categories
    ours = edger(
        adata,
        groups=last,
        reference=first,
        covariates=["batch"] if "batch" in adata.uns["r"]["design"] else [],
        **({"weights": "r", "test": "f"} if weighted else {"weights": None, "test": "lrt"}),
    ).loc[last]
    ours, prefix = ours.loc[adata.var_names], "r_edger_" if weighted else "r_unweighted_edger_"
    shares = {
        "dispersion": ((ours["dispersion"] / adata.var[f"{prefix}tagwise"] - 1).abs() <= 0.02).mean(),
        "log2FC": ((ours["logfoldchanges"] - adata.var[f"{prefix}logFC"]).abs() <= 0.01).mean(),
        "p": agree(ours["pvals"], adata.var[f"{prefix}PValue"], 0.02).mean(),
    }
    print(name, prefix, *(f"{what} {share:.2%}" for what, share in shares.items()))
    assert min(shares.values()) >= 0.99, shares


@pytest.mark.parametrize("name", WITH_R_RESULTS[:4])
def test_deseq2_voom_and_filtering_match_r(name):
    adata = reference_data(name)
    adata.layers["r"], r = r_weights(adata), adata.var
    shared = {"design": adata.uns["r"]["design"], "weights": "r", "independent_filtering": True}
    last = f"group[T.{adata.obs['group'].cat.categories[-1]}]"
    wald = published(adata, "deseq2", contrast=last, test="wald", **shared)
    lrt = published(adata, "deseq2", contrast="group", **shared)
    voom, f_test = (published(adata, method, contrast=last, **shared) for method in ("voom", "edger"))
    # R's LRT and voom give a p-value even where the weights leave no residual df.
    tested = lrt["status"] != "too few effective cells"
    given_r = filtered_adjustment(
        r["r_deseq2_wald_pvalue"].to_numpy(), r["r_deseq2_wald_baseMean"].to_numpy(), 0.05
    )
    np.testing.assert_allclose(given_r, r["r_deseq2_wald_padj"], rtol=1e-6)
    shares = {
        "dispersion": ((wald["dispersion"] / r["r_deseq2_dispersion"] - 1).abs() <= 0.05).mean(),
        "log2FC": ((wald["logfoldchanges"] - r["r_deseq2_wald_log2FoldChange"]).abs() <= 0.02).mean(),
        "Wald": agree(wald["pvals"], r["r_deseq2_wald_pvalue"], 0.05).mean(),
        "LRT": agree(lrt["pvals"], r["r_deseq2_lrt_pvalue"], 0.05)[tested].mean(),
        "voom": agree(voom["pvals"], r["r_voom_P.Value"], 0.02)[tested].mean(),
        "filtered LRT": agree(lrt["pvals_adj"], r["r_deseq2_lrt_padj"], 0.05).mean(),
        "filtered edgeR": agree(f_test["pvals_adj"], r["r_edger_padjFilter"], 0.02).mean(),
    }
    filtered_wald = agree(wald["pvals_adj"], r["r_deseq2_wald_padj"], 0.05).mean()
    print(
        name, *(f"{what} {share:.2%}" for what, share in shares.items()), f"filtered Wald {filtered_wald:.2%}"
    )
    print(f"  without residual df: {(~tested).mean():.2%}")
    assert min(shares.values()) >= 0.95, shares
    assert shares["voom"] >= 0.99


def test_the_documented_way_to_r(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adata = runpy.run_path(str(ROOT / "tutorials" / "to_r.py"))["adata"]
    np.testing.assert_array_equal(np.fromfile("weights.f32", "<f4"), adata.layers["zinb_weights"].ravel())
    need_r("edgeR", "DESeq2")
    subprocess.run(["Rscript", ROOT / "tutorials" / "in_r.R"], check=True)
    for method, column in (("edger", "PValue"), ("deseq2", "pvalue")):
        ours = published(adata, method, design="~ cell_type", test="lrt")
        assert agree(ours["pvals"], pd.read_csv(f"{method}.csv", index_col=0)[column], 0.05).mean() > 0.95


def test_power_on_the_simulation_of_the_paper():
    adata = reference_data("islam_sim")
    zw.tl.fit_zinbwave(adata, n_comps=0)
    called = edger(adata, groups="B").loc["B"].loc[adata.var_names, "pvals_adj"] <= 0.05
    true = adata.var["is_de"].astype(bool)
    tpr, fdp = called[true].mean(), 1 - true[called].mean()
    print(f"TPR {tpr:.3f}, FDP {fdp:.3f}")
    assert tpr >= 0.49
    assert fdp <= 0.06
