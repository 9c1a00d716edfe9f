"""What the plots share."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes

from .._anndata.lazy import loaded
from .._anndata.read.annotations import read_column
from .._design.columns import label_text

#: Okabe and Ito's colour-blind-safe palette.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
JOINT_COLOR = "#6A51A3"
#: A grid has at most this many columns, until it would be taller than wide.
FACET_COLUMNS = 4


def panels(ax: Any, count: int, **shared: Any) -> list[Axes]:
    """The user's axes, or those of a new figure."""
    if ax is None:
        _, made = plt.subplots(
            1, count, figsize=(0.6 + 4.2 * count, 3.9), squeeze=False, layout="constrained", **shared
        )
        return list(made[0])
    given = list(np.ravel(ax))
    if len(given) != count:
        raise ValueError(f"This plot has {count} panels, so `ax` must hold {count} axes; got {len(given)}.")
    return given


def create_facets(ax: Any, count: int, panel_size: tuple[float, float] = (3.4, 3.2)) -> list[Axes]:
    """Return the user's axes, or a new grid of panels of `panel_size` inches."""
    if ax is not None or count == 1:
        return panels(ax, count)
    row_count = math.ceil(count / max(FACET_COLUMNS, math.ceil(math.sqrt(count))))
    column_count = math.ceil(count / row_count)
    size = panel_size[0] * column_count, panel_size[1] * row_count
    figure = plt.figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(row_count, column_count)
    return [figure.add_subplot(grid[index]) for index in range(count)]


def resize_for_matrix(
    panel: Axes, matrix: pd.DataFrame, entry_size: tuple[float, float] = (0.45, 0.3), legend_width: float = 2
) -> None:
    """Give the figure `entry_size` inches for each entry, and space for the labels."""
    figure: Any = panel.figure
    row_margin, column_margin = (0.085 * max(map(len, labels)) for labels in matrix.axes)
    figure.set_size_inches(
        legend_width + row_margin + max(entry_size[0] * matrix.shape[1], 1.35),
        1 + 0.7 * column_margin + max(entry_size[1] * len(matrix), 2.4),
    )


def label_columns(panel: Axes, labels: Sequence[Any]) -> None:
    panel.set_xticks(range(len(labels)), map(plain, labels), rotation=45, ha="right", rotation_mode="anchor")


def draw_heatmap(
    panel: Axes, values: pd.DataFrame, is_starred: np.ndarray, limits: tuple[float, float], label: str
) -> None:
    """Missing values are grey. The colours diverge if the lower limit is negative."""
    colors = colormaps["RdBu_r" if limits[0] < 0 else "Purples"].with_extremes(bad="0.7")
    image = panel.imshow(values, colors, vmin=limits[0], vmax=limits[1], aspect="auto")
    for row, column in np.argwhere(is_starred):
        color = "white" if abs(values.iloc[row, column]) > 0.6 * limits[1] else "black"
        panel.plot(column, row, marker="*", color=color, markersize=7, markeredgewidth=0)
    label_columns(panel, list(values.columns))
    panel.set_yticks(range(len(values)), map(plain, values.index))
    panel.grid(False)
    panel.figure.colorbar(image, ax=panel, label=label, shrink=min(1, 12 / len(values)))


def get_category_colors(adata: AnnData, column: str | None) -> dict[str, Any]:
    """Return the colours that scanpy gave the labels of an `obs` column, if it has."""
    if column is None or column not in adata.obs:
        return {}
    labels = pd.Categorical(read_column(adata.obs, column, "groupby")).categories
    colors = loaded(adata.uns.get(f"{column}_colors", []))
    return dict(zip(map(label_text, labels), colors, strict=False)) if len(colors) >= len(labels) else {}


def plain(text: object) -> str:
    """Keep matplotlib from reading a label as mathematics."""
    return str(text).replace("$", r"\$")


def spread_rare_genes(ax: Axes, log_cpm: Any) -> None:
    """Stretch the low end of the abundance axis, if most genes crowd there.

    On shallow counts, edgeR's prior count puts every rare gene just above one floor.
    """
    values = np.asarray(log_cpm, float)
    if not (values := values[np.isfinite(values)]).size:
        return
    floor, median, top = np.percentile(values, [0, 50, 100])
    if median - floor >= 0.05 * (top - floor):
        return
    width = max(median - floor, 0.01)
    ax.set_xscale(
        "function",
        functions=(lambda x: np.arcsinh((x - floor) / width), lambda x: floor + width * np.sinh(x)),
    )
    evenly = floor + width * np.sinh(np.linspace(0, np.arcsinh((top - floor) / width), 6))
    ticks = np.unique([round(tick, 2 if tick - floor < 0.3 else 1) for tick in evenly])
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.set_xlabel(f"{ax.get_xlabel()} (stretched)")


def finish(axes: list[Axes], ax: Any, show: bool | None) -> Axes | list[Axes] | None:
    if show is None:
        import scanpy as sc  # slow to import, and needed only here

        show = sc.settings.autoshow and ax is None
    if show:
        plt.show()
        return None
    return axes[0] if len(axes) == 1 else axes
