"""A call of every public function on one small data set with awkward labels, and what each call gives."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from helpers import METHODS, N_MARKERS, dense, simulate

import zinbwave as zw
from zinbwave._anndata.lazy import loaded

TYPES = ["CD4+/CD25 T", "rest", "$x$"]
MARKED = TYPES[0]
GENES = [f"gene{index}" for index in range(120)]
FEW = {"mask_var": ["gene0", "gene1", "gene20", "gene21"]}
SETS = {"markers/$up$": GENES[:N_MARKERS], "others": GENES[50:70]}
MOCKED = {"default": {"calibrate": False}, "$t$/test": {"method": "t-test"}}


def awkward():
    """`simulate()`, with numbered batches and donors. Each donor has 10 cells of one type."""
    adata = simulate()
    adata.obs["cell type"] = adata.obs.pop("group").cat.rename_categories(TYPES).cat.add_categories("unused")
    adata.obs["batch"] = adata.obs["batch"].cat.rename_categories([7, 3])
    adata.obs["donor"] = np.arange(adata.n_obs) // 10
    adata.obs["half"] = np.where(np.arange(adata.n_obs) % 10 < 5, "first/$a$", "second")
    adata.var["is_de"] = np.arange(adata.n_vars) < N_MARKERS
    adata.layers["excess_zero"] = (adata.X == 0) & (np.random.default_rng(0).random(adata.shape) < 0.5)
    return adata


def _test(key, **arguments):
    return lambda a, **more: zw.tl.rank_genes_weighted(a, "cell type", key_added=key, **arguments | more)


def _projected(adata, **more):
    return zw.tl.project(adata, adata, key_added="projected", **more)


#: Calls that write to the object, each after those that it needs. A name starts with its function's.
WRITERS = {
    "pp.round_counts": lambda a, **more: zw.pp.round_counts(a, key_added="rounded", **more),
    "pp.filter_genes": lambda a, **more: zw.pp.filter_genes(a, min_counts=9, min_cells=20, key_added="kept", **more),
    "pp.filter_cells": lambda a, **more: zw.pp.filter_cells(a, min_counts=1000, key_added="deep", **more),
    "pp.size_factors": lambda a, **more: zw.pp.size_factors(a, "tmm", **more),
    "tl.fit_zinbwave": lambda a, **more: zw.tl.fit_zinbwave(a, design="~ batch", n_comps=2, **more),
    "pp.residuals": zw.pp.residuals,
    "tl.project": _projected,
    "tl.choose_n_comps": lambda a, **more: zw.tl.choose_n_comps(a, [0, 2], design="~ batch", **more),
    "tl.fit_zinger": zw.tl.fit_zinger,
    "tl.rank_genes_weighted": _test("rank_genes_weighted", groups=[MARKED, "$x$"], calibrate=False),
    **{f"tl.rank_genes_weighted {name}": _test(name, method=name, groups=MARKED, calibrate=False) for name in METHODS[1:]},
    **{
        f"tl.rank_genes_weighted {name} of donors": _test(f"{name}_donors", method=name, groups=MARKED, sample_key="donor")
        for name in METHODS[1:]
    },
    "tl.rank_genes_weighted edger of donors, by half": _test(
        "halves", method="edger", groups=MARKED, sample_key="donor", split_by="half", min_cells=5
    ),
    "tl.pool_effects": lambda a, **more: zw.tl.pool_effects(a, key="halves", **more),
    "tl.compare_abundance": lambda a, **more: zw.tl.compare_abundance(a, "half", groupby="cell type", sample_key="donor", **more),
    "tl.check_clusters": lambda a, **more: zw.tl.check_clusters(a, "cell type", **more),
    "tl.check_calibration": lambda a, **more: zw.tl.check_calibration(a, controls=MARKED, **more),
    "tl.mock_null": lambda a, **more: zw.tl.mock_null(a, methods=MOCKED, n_draws=1, batch_key="batch", **more),
    "tl.gsea": lambda a, **more: zw.tl.gsea(a, SETS, **more),
    "tl.select_count_model": lambda a, **more: zw.tl.select_count_model(a, **FEW | more),
    "tl.explain_zero_inflation": lambda a, **more: zw.tl.explain_zero_inflation(a, "cell type", **FEW | more),
}  # fmt: skip
TESTS = ["rank_genes_weighted", *METHODS[1:], *(f"{name}_donors" for name in METHODS[1:])]
FITS = ["zinbwave", "zinger"]

#: Calls that only read it.
READERS = {
    "get.abundance_table": lambda a: zw.get.abundance_table(a).set_index(["group", "names"]),
    "get.de_summary": lambda a: zw.get.de_summary(a, key="halves", pooled=True),
    "get.effect_sharing": lambda a: zw.get.effect_sharing(a, key="halves"),
    "get.check_clusters": zw.get.check_clusters,
    "get.count_models": zw.get.count_models,
    "get.de_table": lambda a: pd.concat({key: zw.get.de_table(a, key=key).set_index(["group", "names"]) for key in TESTS}),
    "get.for_scanpy": lambda a: sc.get.rank_genes_groups_df(zw.get.for_scanpy(a, MARKED), None).set_index("names"),
    "get.fitted": lambda a: zw.get.fitted(a, kind="imputed", latent=True),
    "get.gsea": zw.get.gsea,
    "get.inflated_genes": zw.get.inflated_genes,
    "get.inflation_summary": zw.get.inflation_summary,
    "get.pseudobulk": lambda a: zw.get.pseudobulk(a, key="edger_donors").to_df(),
    "get.weights_verdict": zw.get.weights_verdict,
    "metrics.excess_zero_roc": lambda a: zw.metrics.excess_zero_roc(a, FITS).groupby("method")[["auc"]].first(),
    "metrics.fdp_tpr": lambda a: zw.metrics.fdp_tpr(a, TESTS, group=MARKED),
    "metrics.pcer": zw.metrics.pcer,
    "metrics.roc": lambda a: zw.metrics.roc(a, TESTS, group=MARKED),
    "sim.add_zeros": zw.sim.add_zeros,
    "sim.estimate": lambda a: zw.sim.estimate(a).genes,
    "sim.estimate_nb": lambda a: zw.sim.estimate_nb(a, covariates="cell type").genes,
    "sim.from_fit": zw.sim.from_fit,
    "sim.simulate": zw.sim.simulate,
}  # fmt: skip

PLOTS = {
    "pl.abundance": lambda a: zw.pl.abundance(a, cell_types="second", show=False),
    "pl.de_counts": lambda a: zw.pl.de_counts(a, key="halves", show=False),
    "pl.lfc_heatmap": lambda a: zw.pl.lfc_heatmap(a, genes=GENES[:3], key="halves", show=False),
    "pl.marker_dotplot": lambda a: zw.pl.marker_dotplot(a, show=False),
    "pl.sample_expression": lambda a: zw.pl.sample_expression(a, "gene0", key="edger_donors", show=False),
    "pl.bcv": lambda a: zw.pl.bcv(a, group="$x$", compare=True, color="weights", show=False),
    "pl.check_calibration": lambda a: zw.pl.check_calibration(a, show=False),
    "pl.check_clusters": lambda a: zw.pl.check_clusters(a, show=False),
    "pl.choose_n_comps": lambda a: zw.pl.choose_n_comps(a, show=False),
    "pl.convergence": lambda a: zw.pl.convergence(a, show=False),
    "pl.count_fit": lambda a: zw.pl.count_fit(a, "gene0", show=False),
    "pl.count_models": lambda a: zw.pl.count_models(a, show=False),
    "pl.covariate_effect": lambda a: zw.pl.covariate_effect(a, show=False),
    "pl.excess_zero_roc": lambda a: zw.pl.excess_zero_roc(a, FITS, show=False),
    "pl.fdp_tpr": lambda a: zw.pl.fdp_tpr(a, {"$x$": "edger"}, show=False),
    "pl.gsea": lambda a: zw.pl.gsea(a, show=False),
    "pl.ma": lambda a: zw.pl.ma(a, "$x$", genes=0, show=False),
    "pl.pcer": lambda a: zw.pl.pcer(a, show=False),
    "pl.pseudobulk": lambda a: zw.pl.pseudobulk(a, key="edger_donors", show=False),
    "pl.pvalue_histograms": lambda a: zw.pl.pvalue_histograms(a, show=False),
    "pl.roc": lambda a: zw.pl.roc(a, {"$x$": "edger"}, show=False),
    "pl.simulation": lambda a: zw.pl.simulation(a, a, show=False),
    "pl.volcano": lambda a: zw.pl.volcano(a, "$x$", genes=0, show=False),
    "pl.zero_fraction": lambda a: zw.pl.zero_fraction(a, "cell type", show=False),
    "pl.zero_weights": lambda a: zw.pl.zero_weights(a, FITS, show=False),
    "pl.zeros_by_group": lambda a: zw.pl.zeros_by_group(a, "cell type", margin=0, show=False),
    "pl.zeros_by_rate": lambda a: zw.pl.zeros_by_rate(a, show=False),
}
CALLS = WRITERS | READERS | PLOTS


def analyse(adata):
    for write in WRITERS.values():
        write(adata)
    return adata


def drawn(axes):
    """The coordinates of all that the axes hold, sorted."""
    values = []
    for ax in np.ravel(axes):
        values += [line.get_xydata() for line in ax.lines] + [dots.get_offsets() for dots in ax.collections]
        values += [image.get_array() for image in ax.images]
        values += [patch.get_patch_transform().transform(patch.get_path().vertices) for patch in ax.patches]
    plt.close(ax.figure)
    return np.sort(np.concatenate([np.ma.filled(each, np.nan).ravel() for each in values]))


def results(adata):
    """All that an analysed object holds or gives, by name. Tables of cells or genes are labelled."""

    def table(values, columns=None):
        return pd.DataFrame(dense(loaded(values)), adata.obs_names, columns)

    mock = loaded(adata.uns["mock_null"])
    found = {
        name: table(adata.layers[name], adata.var_names)
        for name in ("rounded", "zinb_weights", "zinb_residuals", "projected_weights", "zinger_weights")
    }
    found |= {name: table(adata.obsm[name]) for name in ("X_zinbwave", "X_projected")}
    found |= {
        "obs": loaded(adata.obs)[["size_factors"]],
        "var": loaded(adata.var)[["kept", "count_model", "zero_inflation"]],
        "ranks": loaded(adata.uns["choose_n_comps"]["table"]),
        "mock": pd.DataFrame(mock["pvals"][:, 0].T, mock["names"]),
    }
    for name, read in READERS.items():
        value = read(adata)
        found[name] = value.to_df() if hasattr(value, "to_df") else value
    return found | {name: drawn(plot(adata)) for name, plot in PLOTS.items()}
