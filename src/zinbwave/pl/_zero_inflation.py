from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from scipy.cluster import hierarchy

from .._anndata.read.annotations import read_column
from .._anndata.read.scrate import chosen_margin
from .._anndata.store import count_models as store
from .._anndata.store.kinds import COUNT_MODELS, EXPLANATION
from .._design.columns import as_labels
from .._models.scrate.selection import OUTCOMES
from .._runtime.arguments import listing
from ._count_models import called_genes, fitted_counts, shown_names
from ._figure import COLORS, finish, panels, plain

MAX_GROUPS = 60
MAX_NAMED_GENES = 60
OUTCOME_STYLES = dict(
    zip(
        OUTCOMES,
        (("0.75", "o", 5), (COLORS[0], "o", 16), (COLORS[2], "s", 18), (COLORS[1], "^", 24)),
        strict=True,
    )
)


def zeros_by_group(
    adata: AnnData,
    groupby: str,
    *,
    margin: float | None = None,
    gene_symbols: str | None = None,
    key: str = COUNT_MODELS.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Draw a heat map of the groups in which the inflated genes' zeros fall (Choi et al. 2020, Figure 3).

    The colour is a group's share of zeros less that of all cells. Dropouts would fall evenly, and
    leave the map blank. Genes and groups are ordered by hierarchical clustering.

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.select_count_model` has run, usually without covariates.
    groupby
        An `obs` column, such as the cell type.
    gene_symbols
        A `var` column of names to draw. None is the fit's.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()[:, :30].copy()
    >>> zw.tl.select_count_model(adata, library_size="total_counts")
    >>> zw.pl.zeros_by_group(adata, "cell_type", margin=0, show=False).get_ylabel()
    'cell_type'
    """
    counts, fitted, _ = fitted_counts(adata, key)
    labels = as_labels(read_column(adata.obs, groupby, "groupby")[fitted])
    if not 1 <= len(labels.categories) <= MAX_GROUPS:
        raise ValueError(
            f"`groupby` must have 1 to {MAX_GROUPS} groups; {groupby!r} has {listing(labels.categories, 3)}."
        )
    table = called_genes(adata, margin, key)
    if not len(genes := table.loc[table["inflated"], "position"].to_numpy()):
        raise ValueError(
            "No gene is zero-inflated at this `margin`, so there is nothing to draw. Try a smaller one."
        )
    members = labels.codes[:, None] == np.arange(len(labels.categories))
    seen = counts.detected(members)[genes]
    excess = 100 * (seen.sum(1, keepdims=True) / members.sum() - seen / members.sum(0))
    gene_order, group_order = _clustered(excess), _clustered(excess.T)

    (panel,) = axes = panels(ax, 1)
    figure: Any = panel.figure
    named = len(genes) <= MAX_NAMED_GENES
    if ax is None:
        figure.set_size_inches(4 + (0.16 * len(genes) if named else 5), max(3, 1.5 + 0.22 * len(group_order)))
    limit = max(np.abs(excess).max(), 1)
    image = panel.imshow(
        excess[gene_order][:, group_order].T,
        "RdBu_r",
        aspect="auto",
        interpolation="none",
        vmin=-limit,
        vmax=limit,
    )
    names = shown_names(adata, key, gene_symbols)[genes[gene_order]] if named else []
    panel.set_xticks(range(len(names)), map(plain, names), rotation=90, fontsize="small")
    panel.set_yticks(range(len(group_order)), map(plain, labels.categories[group_order]))
    panel.set(xlabel=f"Zero-inflated genes ({len(genes):,})", ylabel=plain(groupby))
    panel.grid(False)
    figure.colorbar(image, ax=panel, label="Zeros above average (% of cells)")
    return finish(axes, ax, show)


def _clustered(rows: np.ndarray) -> np.ndarray:
    return (
        hierarchy.leaves_list(hierarchy.linkage(rows, "average")) if len(rows) > 2 else np.arange(len(rows))
    )


def covariate_effect(
    adata: AnnData,
    *,
    margin: float | None = None,
    key: str = EXPLANATION.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot the ZINB's pi and the NB's dispersion with the covariates against without (Choi et al. 2020, Figure 4).

    Genes whose inflation the covariates explain fall far below the diagonal.

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.explain_zero_inflation` has run.
    key
        Its `key_added`.
    ax
        Two axes to draw on.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()[:, :30].copy()
    >>> zw.tl.explain_zero_inflation(adata, "cell_type", library_size="total_counts")
    >>> zw.pl.covariate_effect(adata, show=False)[0].get_ylabel()
    'With cell_type'
    """
    params, tables = store.read_explanation(adata, key)
    outcomes = store.outcome_labels(tables, chosen_margin(margin, params))
    names = plain(", ".join(params["covariates"]))
    axes = panels(ax, 2)
    for panel, name, title, scale in zip(
        axes,
        ("pi_ZINB", "dispersion_NB"),
        ("Zero inflation, pi (ZINB)", "Dispersion (NB)"),
        ("linear", "log"),
        strict=True,
    ):
        before, after = (tables[run][name].to_numpy() for run in ("without", "with"))
        for outcome, (color, marker, size) in OUTCOME_STYLES.items():
            own = outcomes == outcome
            label = f"{outcome.capitalize()} ({own.sum():,})"
            panel.scatter(
                before[own],
                after[own],
                size,
                color,
                marker=marker,
                linewidths=0,
                label=label,
                rasterized=True,
            )
        ends = pd.Series(np.append(before, after)).agg(["min", "max"])
        panel.plot(ends, ends, "k--", linewidth=1)
        panel.set(title=title, xlabel=f"Without {names}", ylabel=f"With {names}", xscale=scale, yscale=scale)
    axes[0].legend(frameon=False, loc="upper left", fontsize="small")
    return finish(axes, ax, show)
