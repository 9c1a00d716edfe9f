"""Figures 1 and 2: excess zeros inflate dispersions, and weights restore them."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import zinbwave as zw
from zinbwave._anndata.read.annotations import read_annotations
from zinbwave._anndata.read.dataset import read_dataset
from zinbwave._de.engines import ENGINES, glm_data
from zinbwave._design.arguments import DesignArguments
from zinbwave._design.plan import Plan
from zinbwave._design.terms import as_design
from zinbwave._models.glm.data import GlmData
from zinbwave._models.glm.dispersion import (
    MIN_TOTAL_COUNT,
    Dispersions,
    _adjusted_profiles,
    _peak,
    estimate_dispersions,
    unshrunk_dispersions,
)
from zinbwave._numerics.design_matrix import Design

from . import power
from .study import Study, methods, report, run_test

UNWEIGHTED = {"method": "edger", "calibrate": False, "weights": None}
WEIGHTED = {"method": "edger", "calibrate": False}
KNOWN = {"method": "edger", "calibrate": False, "weights": "known"}
ZERO_FRACTION = 0.05


def _model_inputs(adata: AnnData, covariates: list[str], weights: str | None) -> tuple[GlmData, Design]:
    """No public result holds the common dispersion or the unshrunk ones, so those come from the model."""
    plan = Plan(read_annotations(adata, covariates), DesignArguments(None, covariates=covariates))
    units = plan.maker.units(read_dataset(adata, None, "zinbwave", weights, None), plan.cells_of(None), None)
    design = Design.intercept(adata.n_obs).join(as_design(units.covariates, adata.n_obs))
    return glm_data(
        units.experiment.with_model_weights(may_fit=False), ENGINES["edger"], design.strata()
    ), design


def _bcv(panel: Axes, title: str, adata: AnnData, arguments: dict[str, object]) -> None:
    table = run_test(adata, arguments)
    zw.pl.bcv(adata, ax=panel)
    panel.set_title(title)
    print(f"{title}: median BCV {table['dispersion'].median() ** 0.5:.3f}")


def _unshrunk_bcv(panel: Axes, title: str, adata: AnnData) -> None:
    """On so few cells edgeR's prior puts every gene on the trend, so the paper switched it off."""
    data, design = _model_inputs(adata, [], None)
    found, used = estimate_dispersions(data, design), data.counts.gene_totals >= MIN_TOTAL_COUNT
    own = unshrunk_dispersions(data, design)[0][used]
    order = np.argsort(found.log_cpm)
    panel.scatter(found.log_cpm[used], own**0.5, 2, "0.3", linewidths=0, label="Gene-wise")
    panel.plot(
        found.log_cpm[order], found.trended[order] ** 0.5, color="#D55E00", linewidth=1.8, label="Trend"
    )
    panel.set(
        title=title, xlabel="Average log2 counts per million", ylabel="Biological coefficient of variation"
    )
    panel.legend(frameon=False, markerscale=3)


def figure_1(study: Study) -> None:
    figure, axes = plt.subplot_mosaic("abc;def", figsize=(14, 7.6), layout="constrained")
    for letter, name in zip("ab", ("islam", "pollen"), strict=True):
        real = study.read(name)
        real = real[
            real.obs["group"] == "stemCell" if name == "islam" else real.obs["Coverage_Type"] == "High"
        ]
        ten = real[np.random.default_rng(study.seed).choice(real.n_obs, 10, replace=False)].copy()
        _unshrunk_bcv(axes[letter], f"{name.capitalize()}, 10 cells, unshrunk", ten)

    clean = power.bulk(study)
    zeroed = zw.sim.add_zeros(clean, ZERO_FRACTION, rng=study.seed)
    zeroed.layers["known"] = 1.0 - zeroed.layers["excess_zero"].toarray()
    _bcv(axes["c"], "Simulated bulk", clean, UNWEIGHTED)
    _bcv(axes["d"], "With 5% zeros", zeroed, UNWEIGHTED)
    _bcv(axes["e"], "Those zeros given no weight", zeroed, KNOWN)
    for letter in "ce":
        axes[letter].set_ylim(axes["d"].get_ylim())
    known = "edgeR, zeros known"
    tables = study.tests("bulk with zeros", zeroed, {known: KNOWN} | methods())
    power.draw(axes["f"], "Tests of d", zeroed, tables, **{known: {"color": "0.5", "linestyle": ":"}})
    study.save(figure, "figure-1", axes)


def figure_2(study: Study) -> None:
    figure, axes = plt.subplot_mosaic("abc;def", figsize=(13, 7.6), layout="constrained")
    clean, islam = power.bulk(study), study.read("islam")
    zeroed = zw.sim.add_zeros(clean, ZERO_FRACTION, rng=study.seed)
    simulated = zw.sim.simulate(islam, n_cells=80, n_genes=power.N_GENES, rng=study.seed)
    for (left, middle, right), name, adata, known in (
        ("abc", "Bulk", zeroed, zeroed),
        ("def", "Islam", islam, simulated),
    ):
        run_test(adata, WEIGHTED)
        zw.pl.bcv(adata, compare=True, color="weights", ax=[axes[left], axes[right]])
        axes[right].set_ylim(axes[left].get_ylim())
        axes[left].set_title(f"{name}, unweighted")
        axes[right].set_title(f"{name}, weighted")
        print(
            f"{name}: median BCV, unweighted and weighted:",
            *(
                f"{np.median(axes[letter].collections[0].get_offsets()[:, 1].data):.3f}"
                for letter in (left, right)
            ),
        )
        if known is not adata:
            zw.tl.fit_zinbwave(known, n_comps=0)
        zw.pl.excess_zero_roc(known, ax=axes[middle])
        axes[middle].set_title(f"Simulated from {'Bottomly' if known is zeroed else name}")
        print(f"{name}: AUC for excess zeros {zw.metrics.excess_zero_roc(known)['auc'].iloc[0]:.3f}")

    run_test(clean, UNWEIGHTED)
    (trend,) = zw.pl.bcv(clean, ax=Figure().subplots()).lines
    original = axes["c"].plot(*trend.get_data(), "k--", linewidth=1.2, label="Trend before zeros")
    axes["c"].legend(
        handles=[*axes["c"].get_legend().legend_handles, *original], frameon=False, loc="upper right"
    )
    zeroed.layers["destroyed"] = zeroed.layers["excess_zero"].multiply(clean.X > 0)
    auc = zw.metrics.excess_zero_roc(zeroed, truth="destroyed")["auc"].iloc[0]
    print(f"Bulk: AUC for the zeros that replaced a positive count {auc:.3f}")
    study.save(figure, "figure-2", axes)


def _common_and_rest(adata: AnnData, weights: str | None) -> tuple[float, Dispersions]:
    data, design = _model_inputs(adata, ["batch", "group"], weights)
    profiles = _adjusted_profiles(data, design, data.counts.gene_totals >= MIN_TOTAL_COUNT)[0]
    return float(_peak(profiles.sum(0, keepdims=True))[0]), estimate_dispersions(data, design)


def restored(study: Study) -> None:
    real = study.read("bottomly")
    common, before = _common_and_rest(real, None)
    upper = before.log_cpm >= np.quantile(before.log_cpm, 0.4)
    rows = {}
    for seed in range(study.seed, study.seed + 3):
        zeroed = zw.sim.add_zeros(real, ZERO_FRACTION, rng=seed)
        zw.tl.fit_zinbwave(zeroed, n_comps=0)
        for label, weights in (("unweighted", None), ("weighted", "auto")):
            new_common, after = _common_and_rest(zeroed, weights)
            order = np.argsort(after.log_cpm)
            trend = np.interp(before.log_cpm[upper], after.log_cpm[order], after.trended[order])
            ratios = pd.Series(trend / before.trended[upper]).agg(["min", "median", "max"])
            rows[label, seed] = {"common": new_common / common, **ratios.add_prefix("trend ")}
    report(
        f"Bottomly with 5% zeros, over untouched (common {common:.4f}; trend at the upper 60% of genes)",
        pd.DataFrame(rows).T.sort_index(),
    )
