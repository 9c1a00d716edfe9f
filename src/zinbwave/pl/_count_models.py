from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter

from .. import get
from .._anndata.call import computing
from .._anndata.read.counts import choose_layer, read_counts
from .._anndata.read.genes import gene_names, inherited_symbols
from .._anndata.store import count_models as store
from .._anndata.store.kinds import COUNT_MODELS
from .._matrix.counts import Counts
from .._models.scrate.cells import Cells, Covariates
from .._models.scrate.expected import expected_cells
from .._models.scrate.families import MODELS
from .._models.scrate.selection import INFLATED
from .._models.scrate.summaries import RATE_UNIT
from .._runtime.arguments import listing
from ._figure import COLORS, finish, panels, plain

MODEL_COLORS = dict(zip(MODELS, (COLORS[5], COLORS[0], COLORS[4], COLORS[1]), strict=True))
RATE_LABEL = "Rate (counts per 10,000)"
DETECTED_LABEL = "Cells with a count (%)"
MAX_BARS = 14


def called_genes(adata: AnnData, margin: float | None, key: str) -> pd.DataFrame:
    table = (
        get.count_models(adata, margin, key=key).assign(position=range(adata.n_vars)).dropna(subset="model")
    )
    if table.empty:
        raise ValueError(f"None of this object's genes was fitted in `uns[{key!r}]`.")
    return table.assign(inflated=table["model"].isin(INFLATED))


def fitted_counts(adata: AnnData, key: str) -> tuple[Counts, np.ndarray, Covariates]:
    """The counts that were fitted, with a mask of their cells and those cells' covariates."""
    fitted, covariates = store.read_cells(adata, key)
    layer = choose_layer(adata, COUNT_MODELS.read(adata, key)["params"].get("layer"))
    totals = store.read_table(adata, key)["total"]
    counts = read_counts(adata, layer, totals.to_numpy() > 0).subset(fitted)
    if (counts.gene_totals != totals).any():
        raise ValueError(store.stale(adata, key, "counts"))
    return counts, fitted, covariates


def shown_names(adata: AnnData, key: str, gene_symbols: str | None) -> pd.Index:
    return gene_names(adata, inherited_symbols(adata, gene_symbols, COUNT_MODELS.read(adata, key)["params"]))


def zeros_by_rate(
    adata: AnnData,
    *,
    margin: float | None = None,
    key: str = COUNT_MODELS.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot each gene's share of zeros against its rate, with the inflated genes marked.

    The curve is what Poisson sampling alone gives (Choi et al. 2020, Figure 1b). Their Figure 1a,
    of the cells, is :func:`zero_fraction`.

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.select_count_model` has run.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()[:, :30].copy()
    >>> zw.tl.select_count_model(adata, library_size="total_counts")
    >>> zw.pl.zeros_by_rate(adata, show=False).get_xlabel()
    'Rate (counts per 10,000)'
    """
    depth = store.read_cells(adata, key)[1].depth
    table = called_genes(adata, margin, key)
    (panel,) = axes = panels(ax, 1)
    for inflated, label, color, size in (
        (False, "Not inflated", "0.7", 6),
        (True, "Inflated", COLORS[1], 12),
    ):
        genes = table[table["inflated"] == inflated]
        style: dict[str, Any] = {"s": size, "color": color, "linewidths": 0, "rasterized": True}
        panel.scatter(
            genes["rate_P"], 100 * (1 - genes["detected"]), label=f"{label} ({len(genes):,})", **style
        )
    rates = np.geomspace(table["rate_P"].min(), table["rate_P"].max(), 100)
    zeros = [100 * np.exp(-rate * depth / RATE_UNIT).mean() for rate in rates]
    panel.plot(rates, zeros, "k--", linewidth=1, label="Poisson")
    panel.set(xscale="log", xlabel=RATE_LABEL, ylabel="Cells with a zero (%)")
    panel.xaxis.set_minor_formatter(LogFormatter())  # powers of ten would overlap on a short axis
    panel.legend(frameon=False, markerscale=2)
    return finish(axes, ax, show)


def count_models(
    adata: AnnData,
    *,
    margin: float | None = None,
    key: str = COUNT_MODELS.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Show which genes take which model (Choi et al. 2020, Figure 2).

    The panels are the models' shares by how often a gene is seen; that frequency for inflated and
    other genes; and the frequency and the rate by model.

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.select_count_model` has run.
    ax
        Four axes to draw on.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()[:, :30].copy()
    >>> zw.tl.select_count_model(adata, library_size="total_counts")
    >>> len(zw.pl.count_models(adata, margin=1, show=False))
    4
    """
    table = called_genes(adata, margin, key)
    table["percent"], edges = 100 * table["detected"], np.linspace(0, 100, 21)
    by_model = {name: table[table["model"] == name] for name in MODELS}
    shares, densities, *boxes = axes = panels(ax, 4)

    in_bin, below = np.maximum(np.histogram(table["percent"], edges)[0], 1), np.zeros(len(edges) - 1)
    for name, genes in by_model.items():
        share = 100 * np.histogram(genes["percent"], edges)[0] / in_bin
        shares.bar(
            edges[:-1], share, np.diff(edges), below, align="edge", color=MODEL_COLORS[name], label=name
        )
        below = below + share
    shares.set(xlabel=DETECTED_LABEL, ylabel="Share of genes (%)", xlim=(0, 100), ylim=(0, 100))
    shares.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), columnspacing=1)

    for inflated, genes in table.groupby("inflated"):
        label, color = ("Inflated", COLORS[1]) if inflated else ("Not inflated", "0.4")
        share = 100 * np.histogram(genes["percent"], edges)[0] / len(genes)
        densities.stairs(share, edges, color=color, linewidth=1.5, label=f"{label} ({len(genes):,})")
    densities.set(xlabel=DETECTED_LABEL, ylabel="Share of the class (%)", xlim=(0, 100))
    densities.legend(frameon=False)

    labels = [f"{name}\n({len(genes):,})" for name, genes in by_model.items()]
    for panel, values, label in zip(boxes, ("percent", "rate_P"), (DETECTED_LABEL, RATE_LABEL), strict=True):
        drawn = panel.boxplot(
            [genes[values] for genes in by_model.values()],
            tick_labels=labels,
            patch_artist=True,
            medianprops={"color": "black"},
            flierprops={"markersize": 2, "markeredgecolor": "0.5", "rasterized": True},
        )
        for box, color in zip(drawn["boxes"], MODEL_COLORS.values(), strict=True):
            box.set_facecolor(color)
        panel.set(xlabel="Model (genes)", ylabel=label)
    boxes[1].set_yscale("log")
    return finish(axes, ax, show)


def count_fit(
    adata: AnnData,
    gene: str,
    *,
    gene_symbols: str | None = None,
    key: str = COUNT_MODELS.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot one gene's observed counts against those expected under the four models.

    The scale is the square root, on which sampling noise is about the same for every bar. The
    legend has each model's ELPD less the best one's.

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.select_count_model` has run.
    gene
        One of the genes that were fitted.
    gene_symbols
        A `var` column of names by which `gene` may be named, and to draw. None is the fit's.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> zw.tl.select_count_model(adata, library_size="total_counts", mask_var=["LYZ"])
    >>> len(zw.pl.count_fit(adata, "LYZ", show=False).lines)
    4
    """
    counts, _, covariates = fitted_counts(adata, key)
    names = shown_names(adata, key, gene_symbols)
    if len(found := np.flatnonzero((adata.var_names == gene) | (names == gene))) != 1:
        raise KeyError(
            f"`gene` must name exactly one gene, by `var_names` or `gene_symbols`; {gene!r} names {len(found)}: "
            f"{listing(adata.var_names[found])}."
        )
    result = get.count_models(adata, key=key).iloc[found[0]]
    if pd.isna(result["model"]):
        raise ValueError(f"{gene!r} has no fit in `uns[{key!r}]`: its status is {result['status']!r}.")
    row = counts.transposed[found]
    values = row.toarray()[0]
    ends = np.unique(np.geomspace(1, max(int(values.max()), 3) + 1, MAX_BARS).round().astype(int)) - 1
    if values.max() < MAX_BARS:
        ends = np.arange(ends[-1] + 1)
    with computing(None):
        priors = str(COUNT_MODELS.read(adata, key)["params"]["priors"])
        expected = expected_cells(row, Cells.of(covariates), priors, ends)

    (panel,) = axes = panels(ax, 1)
    places = np.arange(len(ends) + 1)
    panel.bar(
        places,
        np.bincount(np.searchsorted(ends, values), minlength=len(places)),
        color="0.82",
        label="Observed",
    )
    best = max(result[f"elpd_{name}"] for name in MODELS)
    for (name, n_cells), marker in zip(expected.items(), "os^D", strict=True):
        label = f"{name} ({result[f'elpd_{name}'] - best:,.1f})"
        panel.plot(
            places, n_cells.clip(0), marker=marker, markersize=4, color=MODEL_COLORS[name], label=label
        )
    starts = np.append(0, ends[:-1] + 1)
    labels = [
        f"{start}" if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)
    ]
    panel.set_xticks(places, [*labels, f">{ends[-1]}"], rotation=90 if ends[-1] >= MAX_BARS else 0)
    panel.set_yscale("function", functions=(lambda y: np.sqrt(np.abs(y)) * np.sign(y), np.square))
    panel.set(
        xlabel="Count", ylabel="Cells", ylim=(0, None), title=f"{plain(names[found[0]])}: {result['model']}"
    )
    panel.legend(frameon=False, fontsize="small")
    return finish(axes, ax, show)
