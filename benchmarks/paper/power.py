"""Figures 3 and 4, and what weights cost where there are no excess zeros."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

import zinbwave as zw

from .study import CALIBRATED, DEFAULT, Study, methods, report, style

LEVEL = 0.05
N_GENES = 10_000
UNWEIGHTED = {DEFAULT: "ZINB test without zero inflation", CALIBRATED: "edgeR, calibrated"}


def bulk(study: Study) -> AnnData:
    """The paper's bulk simulation, before zeros are added: 5 samples a group, 5% of genes DE."""
    template = zw.sim.estimate_nb(study.read("bottomly"), covariates=["group", "batch"])
    return zw.sim.simulate(
        template, n_cells=10, n_genes=20_000, de_fraction=0.05, library_sizes=9e6, rng=study.seed
    )


def performance(adata: AnnData, tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """TPR and FDP at the nominal level, and the TPR at a true FDP of that level."""
    table = zw.metrics.fdp_tpr(adata, tables, levels=LEVEL).set_index("method")[["tpr", "fdp"]]
    curves = zw.metrics.fdp_tpr(adata, tables, levels=None)
    return table.assign(tpr_at_true_fdp=curves[curves["fdp"] <= LEVEL].groupby("method")["tpr"].max()).fillna(
        0
    )


def draw(panel: Axes, title: str, adata: AnnData, tables: Mapping[str, pd.DataFrame], **styles: Any) -> None:
    looks = {label: styles.get(label) or style(label) for label in tables}
    zw.pl.fdp_tpr(adata, tables, levels=LEVEL, styles=looks, ax=panel)
    panel.set_title(title)
    report(f"{title}: {adata.n_obs} x {adata.n_vars:,}, at an FDR of {LEVEL}", performance(adata, tables))


def _figure(study: Study, name: str, sets: Mapping[str, AnnData], umi: bool) -> None:
    figure, axes = plt.subplots(1, len(sets), figsize=(2.6 + 4 * len(sets), 4.3), layout="constrained")
    for panel, (title, adata) in zip(axes, sets.items(), strict=True):
        draw(panel, title, adata, study.tests(title, adata, methods(umi)))
        print(
            f"zeros: {1 - adata.X.nnz / adata.n_obs / adata.n_vars:.3f}; excess: {adata.layers['excess_zero'].mean():.3f}"
        )
    for panel in axes[:-1]:
        panel.get_legend().remove()
    study.save(figure, name, dict(zip("abc", axes, strict=False)))


def figure_3(study: Study) -> None:
    pollen = study.read("pollen")
    pollen = pollen[pollen.obs["Coverage_Type"] == "High"]
    pollen = pollen[:, pollen.X.getnnz(0) >= 10]
    sets = {
        "Simulated from Islam": zw.sim.simulate(
            study.read("islam"), n_cells=80, n_genes=N_GENES, rng=study.seed
        ),
        "Simulated from Pollen": zw.sim.simulate(pollen, n_cells=150, n_genes=N_GENES, rng=study.seed),
        "Islam, by the authors' code": study.read("islam_sim"),
    }
    _figure(study, "figure-3", sets, umi=False)


def figure_4(study: Study) -> None:
    sets = {
        "Simulated from 10x PBMCs": zw.sim.simulate(
            study.read("pbmc_cd4"), n_cells=1200, n_genes=N_GENES, rng=study.seed
        ),
        "10x, by the authors' code": study.read("tenx_sim"),
    }
    _figure(study, "figure-4", sets, umi=True)


def cost(study: Study) -> None:
    chosen = methods() | {
        UNWEIGHTED[CALIBRATED]: {"method": "edger", "weights": None},
        UNWEIGHTED[DEFAULT]: {"weights": None},
    }

    def with_losses(table: pd.DataFrame, column: str) -> pd.DataFrame:
        partners = [UNWEIGHTED.get(label, label.removeprefix("Weighted ")) for label in table.index]
        lost = table[column][partners].to_numpy() - table[column]
        return table.assign(lost_to_weights=lost.where(table.index != partners))

    tables = study.tests("bottomly", study.read("bottomly"), chosen, covariates="batch")
    found = pd.DataFrame(
        {"found": {label: (table["pvals_adj"] <= LEVEL).sum() for label, table in tables.items()}}
    )
    report("Discoveries in untouched Bottomly", with_losses(found, "found"))

    cells = zw.sim.estimate_nb(study.read("cellbench_dropseq", 5), covariates="group")
    for title, adata in {
        "NB bulk, 5 v 5": bulk(study),
        "NB UMIs, 50 v 50": zw.sim.simulate(cells, n_cells=100, rng=study.seed),
    }.items():
        report(title, with_losses(performance(adata, study.tests(title, adata, chosen)), "tpr"))
