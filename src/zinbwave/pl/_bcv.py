from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from .._anndata.call import computing
from .._anndata.lazy import loaded
from .._anndata.read.annotations import read_annotations
from .._anndata.read.dataset import read_dataset
from .._anndata.read.de_results import read_tests, rows_with
from .._anndata.read.depths import use_whole_cell_depths
from .._anndata.read.fit import counts_layer
from .._anndata.store import de_results as de_store
from .._anndata.store.kinds import DE_TESTS, WAVE_FIT, check_anndata
from .._de.engines import DEFAULT
from .._de.experiment import Experiment
from .._de.groups import FEW_LEVELS, FEW_MODELS
from .._de.run import dispersion_columns
from .._design.arguments import DesignArguments
from .._design.columns import is_continuous, known_labels, label_text
from .._design.formulas import trusted_formula
from .._design.groups import against_rest
from .._design.plan import Plan
from .._design.terms import Term, as_design, check_size, standardised
from .._models.glm.dispersion import GRID
from .._numerics.design_matrix import Design
from ._figure import COLORS, finish, panels, plain

ZERO_WEIGHT = "weights"
BCV_LABEL, VOOM_LABEL = "Biological coefficient of variation", "Square root of the standard deviation"


def bcv(
    adata: AnnData,
    *,
    key: str = DE_TESTS.key,
    group: Any = None,
    split: Any = None,
    compare: bool = False,
    color: str | None = None,
    design: str | None = None,
    fit_key: str = WAVE_FIT.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot each gene's biological coefficient of variation against its mean count, with the trend.

    The BCV is the square root of the NB dispersion. Excess zeros show as stripes and a high
    trend, which weights should remove (Van den Berge et al. 2018, Figure 2). What the test did
    not store is computed, so this also works straight after the fit. After ``method="voom"``, this
    is voom's own plot: the square root of the standard deviation of log2 counts.

    Parameters
    ----------
    adata
        A fitted or tested object.
    key
        The test's `key_added`.
    group
        Draw the dispersions of this group's test. None is the model with all groups.
    split
        The level to draw, if the test had `split_by`. None is the first.
    compare
        Draw the unweighted dispersions beside the weighted ones.
    color
        ``"weights"`` for the mean weight of each gene's zeros, or a numeric `var` column.
    design
        The formula of the test, or else of the fit, typed again if it holds
        :ref:`more Python than a stored one may <stored-formulas>`.
    fit_key
        The fit to use if there is no test.
    ax
        Axes to draw on; two with `compare`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.fit_zinbwave(adata, n_comps=0)
    >>> [ax.get_title() for ax in zw.pl.bcv(adata, compare=True, color="weights", show=False)]
    ['Unweighted, by cell_type', 'Weighted, by cell_type']
    """
    check_anndata(adata)
    var = loaded(adata.var)
    if color not in (None, ZERO_WEIGHT) and not (color in var and is_continuous(var[color])):
        raise ValueError(f"`color` must be {ZERO_WEIGHT!r} or a numeric column of `var`; got {color!r}.")
    if group is not None and not np.isscalar(group):
        raise ValueError(f"`group` must be one label, or None for all groups; got {group!r}.")
    if DE_TESTS.is_at(adata, key) or key != DE_TESTS.key or group is not None or split is not None:
        tested = read_tests(adata, key)
        table, params = tested.table(), tested.params
        split = table["split"].iloc[0] if split is None and "split" in table else split
        table = rows_with(rows_with(table, "split", split), "group", group)
        one_model = group is not None or params["reference"] != "rest" or params["n_groups"] == 2
        stored = table[table["group"] == table["group"].iloc[0]] if one_model else None
        if (one_model or split is not None) and not de_store.is_current(adata, key):
            raise ValueError(
                f"The cells have changed since the test in `uns[{key!r}]`. Run `zw.tl.rank_genes_weighted` again."
            )
    else:
        stored, params = None, _default_params(adata, fit_key)

    if compare and params.get("sample_key") is not None:
        raise ValueError("A test of samples has no weights to compare. Leave `compare` out.")
    # A calibrated test of counts without excess zeros has used no weights.
    tested_with = params.get("weights") if np.any(params.get("weights_share", 1)) else None
    shown = [None, tested_with or "auto"] if compare else [tested_with]
    # A calibrated test doubts its weights, so its own dispersions are no match for the unweighted ones.
    reused = None if compare and params.get("calibrate") else stored
    tables = [
        reused
        if reused is not None and weights == tested_with
        else _computed(
            adata, _model(params, key, design), params, group, split, weights, color == ZERO_WEIGHT
        )
        for weights in shown
    ]
    if stored is not None:  # `mask_var` may have left genes out
        tables = [genes[genes["names"].isin(stored["names"])] for genes in tables]
    if group is not None:
        subject = f", {label_text(group)} vs {params['reference']}"
    else:
        subject = f", by {params['column']}" if params.get("column") else ""
    subject += "" if split is None else f", in {label_text(split)}"

    # Both panels take the weighted model's colours, to show which genes the weights move.
    shades = tables[-1].set_index("names")["zero_weight"] if color == ZERO_WEIGHT else var.get(color)
    axes = panels(ax, len(shown), sharex=True, sharey=True)
    for panel, weights, genes in zip(axes, shown, tables, strict=True):
        points = _draw(panel, genes, shades, (0, 1) if color == ZERO_WEIGHT else (None, None), params)
        panel.set_title(plain(("Unweighted" if weights is None else "Weighted") + subject))
    if color is not None:
        label = "Mean weight of zeros" if color == ZERO_WEIGHT else plain(color)
        axes[-1].figure.colorbar(points, ax=axes[-1], label=label)
    return finish(axes, ax, show)


def _default_params(adata: AnnData, fit_key: str) -> dict[str, Any]:
    candidates = read_annotations(adata).groupby_candidates()
    return {
        "column": candidates[0] if len(candidates) == 1 else None,
        "method": "zinb",
        "weights": "auto",
        "fit_key": fit_key,
    }


def _model(params: Mapping[str, Any], key: str, design: str | None) -> DesignArguments:
    if design is None and params.get("design") is not None:
        design = trusted_formula(params["design"], key)
    covariates, sample_key, split_by = map(params.get, ("covariates", "sample_key", "split_by"))
    return DesignArguments(
        params["column"], design, covariates, sample_key, split_by, min_cells=params.get("min_cells", 0)
    )


def _computed(
    adata: AnnData,
    model: DesignArguments,
    params: Mapping[str, Any],
    group: Any,
    split: Any,
    weights: str | None,
    weighed: bool,
) -> pd.DataFrame:
    if (size_factors := params.get("size_factors")) == "given":
        raise ValueError(
            "The test's size factors were an array, and are not stored. Pass them as an `obs` column."
        )
    with computing(None):
        layer = counts_layer(adata, params.get("layer"), params["fit_key"])
        plan = Plan.checked(read_annotations(adata, model.covariates, params["fit_key"]), model, DEFAULT)
        labels = plan.labels
        if labels is not None and group is not None and params["reference"] == "rest":
            labels = against_rest(labels, *known_labels("group", group, labels.categories))
        cells = plan.cells_of(
            None if split is None else known_labels("split", split, list(map(str, plan.split_names)))[0]
        )
        dataset = read_dataset(adata, layer, params["fit_key"], weights, size_factors)
        dataset = use_whole_cell_depths(adata, dataset, params["fit_key"])[0]
        experiment, labels, formula, covariates, *_ = plan.maker.units(dataset, cells, labels)
        experiment = experiment.with_model_weights(may_fit=True)
        design = _design(experiment, labels, [*formula, *covariates])
        columns = dispersion_columns(experiment, design, params["method"], weighed)
    return pd.DataFrame({"names": adata.var_names[experiment.genes], **columns})


def _design(experiment: Experiment, labels: pd.Categorical | None, terms: Sequence[Term]) -> Design:
    """With a mean for each group. The groups, or else a covariate, stay codes if they are many."""
    n_units, groups = (
        experiment.counts.n_cells,
        np.zeros(1, int) if labels is None else np.unique(labels.codes),
    )
    design = as_design(standardised(terms), n_units)
    if len(design.block_strata()) <= max(FEW_LEVELS, len(groups)):
        design = design.dense()
    means = Design.intercept(n_units)
    if labels is not None and design.blocks is None and len(groups) > FEW_MODELS + 1:
        means = replace(means, blocks=labels.codes)
    elif labels is not None:
        check_size([], n_units, len(groups), experiment.unit)
        means = Design.of_labels(labels.codes)
    design = means.join(design).independent()
    check_size([], n_units, design.matrix.shape[1], experiment.unit)
    return design


def _draw(
    ax: Axes,
    genes: pd.DataFrame,
    shades: pd.Series | None,
    limits: tuple[Any, Any],
    params: Mapping[str, Any],
) -> Any:
    power, label = (0.25, VOOM_LABEL) if params["method"] == "voom" else (0.5, BCV_LABEL)
    abundance = f"Mean count per {params.get('unit', 'cell')}"
    if "mean_count" not in genes:  # the first release did not store it
        genes, abundance = genes.assign(mean_count=2 ** genes["log_cpm"]), "Counts per million"
    genes = genes.dropna(subset="dispersion").sort_values("mean_count")
    style: dict[str, Any] = {"color": "0.3"}
    if shades is not None:
        values = shades[~shades.index.duplicated()].reindex(genes["names"].astype(str)).to_numpy(float)
        palette = colormaps["viridis"].with_extremes(bad="0.7")
        style = {"c": values, "cmap": palette, "vmin": limits[0], "vmax": limits[1], "plotnonfinite": True}
    size = float(np.clip(20000 / max(len(genes), 1), 2, 14))
    points = ax.scatter(
        genes["mean_count"],
        genes["dispersion"] ** power,
        s=size,
        linewidths=0,
        rasterized=True,
        **style,
    )
    # A gene too rare to estimate is given the trend's low end, wherever its weights put its abundance.
    fitted = genes[(genes["dispersion"] != genes["dispersion_trend"]) | (genes["dispersion"] <= GRID[0])]
    # Each method draws its trend over a measure of abundance of its own.
    smooth = fitted["dispersion_trend"].rolling(len(fitted) // 20 + 1, min_periods=1, center=True).mean()
    (trend,) = ax.plot(fitted["mean_count"], smooth**power, color=COLORS[1], linewidth=1.8, label="Trend")
    ax.set(xlabel=abundance, ylabel=label, xscale="log")
    ax.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x < 1000 else EngFormatter(sep="")(x))
    marker = Line2D([], [], color="0.3", marker="o", markersize=4, linestyle="", label="Gene-wise")
    ax.legend(handles=[marker, trend], loc="upper right", frameon=False)
    return points
