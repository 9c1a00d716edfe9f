from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from scipy import linalg, sparse

from .. import get
from .._anndata.read.annotations import read_column
from .._anndata.read.genes import is_gene
from .._anndata.store.kinds import DE_TESTS
from .._de.donors.run import informative_genes
from .._design.columns import as_labels, as_list, is_continuous, label_text
from .._matrix.counts import Counts
from .._models.glm.dispersion import CPM_PRIOR_COUNT
from .._models.size_factors import SIZE_FACTORS
from .._runtime.arguments import listing
from ._figure import COLORS, create_facets, finish, plain
from ._point_labels import PointLabels, label_points

N_VARIABLE_GENES = 500
MAX_NAMED, MAX_LEVELS = 40, 28
MARKERS, MAX_DOT_AREA = "os^D", 260


def pseudobulk(
    adata: AnnData,
    color: str | None = None,
    *,
    split: Any = None,
    facet: bool = True,
    key: str = DE_TESTS.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot the samples of a test on their first two principal components, so that an odd one shows.

    The components are those of the log counts per million of the 500 most variable of the abundant genes.
    A dot's area follows its number of cells. Up to 40 samples in a panel are named.

    Parameters
    ----------
    adata
        An object that was tested with samples as the unit.
    color
        A column of `obs`; a numeric one is averaged over each sample's cells. None is the tested column.
    split
        One or more levels of the test's `split_by`. None takes all that were tested.
    facet
        Give each split its own panel and components. False, or a single `ax`, draws all splits together.
    key
        The test's `key_added`.

    Returns
    -------
    The axes, unless they are shown.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> adata.obs["donor"] = ["a", "b", "c", "d"] * 175
    >>> adata.obs["arm"] = adata.obs["donor"].isin(["a", "b"])
    >>> zw.tl.rank_genes_weighted(adata, "arm")
    >>> ax = zw.pl.pseudobulk(adata, show=False)
    """
    sums, params = get.pseudobulk(adata, split=split, key=key), DE_TESTS.read(adata, key)["params"]
    obs, color = sums.obs, params["column"] if color is None else color
    if color is not None:
        check_sample_column(adata, obs, color, "color")
    rows_by_title = {", ".join(map(label_text, as_list(split))): np.arange(len(obs))}
    if facet and params["split_by"] is not None and not isinstance(ax, Axes):
        rows_by_title = find_split_rows(obs, params["split_by"])
    areas = MAX_DOT_AREA * (obs["n_cells"] / obs["n_cells"].max()).to_numpy().clip(0.03)
    areas *= min(1, (MAX_NAMED / max(map(len, rows_by_title.values()))) ** 0.5)
    values = pd.Series(np.nan, obs.index, object) if color is None else obs[color]
    norm = Normalize(values.min(), values.max()) if is_continuous(values) else None
    labels, names = as_labels(values), as_labels(obs[params["sample_key"]])

    axes, point_labels = create_facets(ax, len(rows_by_title)), []
    figure: Any = axes[0].figure
    style: dict[str, Any] = {"alpha": 0.8, "edgecolors": "white", "linewidths": 0.5}
    for panel, (title, rows) in zip(axes, rows_by_title.items(), strict=True):
        points, fractions = _compute_components(sums.X[rows][:, is_gene(sums)])
        if norm is not None:
            numbers = values.to_numpy(float, na_value=np.nan)[rows]
            panel.scatter(points[:, 0], points[:, 1], areas[rows], numbers, norm=norm, **style)
        else:
            for code in range(-1, len(labels.categories)):
                mask = labels.codes[rows] == code
                panel.scatter(
                    points[mask, 0], points[mask, 1], areas[rows][mask], **_get_level_style(code), **style
                )
        panel.margins(0.15)
        panel.set(
            xlabel=f"PC 1 ({fractions[0]:.0%})", ylabel=f"PC 2 ({fractions[1]:.0%})", title=plain(title)
        )
        named_count = len(rows) if len(rows) <= MAX_NAMED else 0
        point_labels.append(PointLabels(points[:named_count], list(names[rows][:named_count])))

    handles = []
    if norm is not None:
        figure.colorbar(axes[0].collections[-1], ax=axes, label=plain(color))
    elif len(labels.categories) <= MAX_LEVELS:
        handles = [
            Line2D([], [], linestyle="", label=plain(label), **_get_level_style(code))
            for code, label in enumerate(labels.categories)
        ]
    handles += [
        Line2D(
            [],
            [],
            color="0.7",
            marker="o",
            markersize=areas[row] ** 0.5,
            linestyle="",
            label=f"{obs['n_cells'].iloc[row]:,} cells",
        )
        for row in dict.fromkeys([areas.argmin(), areas.argmax()])
    ]
    legend_style: dict[str, Any] = {"handles": handles, "ncols": 4, "frameon": False, "fontsize": "small"}
    if ax is None and len(axes) > 1:
        figure.legend(loc="outside lower center", **legend_style)
    else:
        axes[0].legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), **legend_style)
    label_points(axes, point_labels, font_size="x-small")
    return finish(axes, ax, show)


def check_sample_column(adata: AnnData, sample_obs: pd.DataFrame, name: str, argument: str) -> None:
    if name not in sample_obs:
        read_column(adata.obs, name, argument)
        raise ValueError(
            f"`{argument}`: {name!r} varies within the samples. Choose one of {listing(sample_obs.columns, 30)}."
        )


def find_split_rows(sample_obs: pd.DataFrame, split_by: str | None) -> dict[str, np.ndarray]:
    if split_by is None:
        return {"": np.arange(len(sample_obs))}
    splits = as_labels(sample_obs[split_by])
    return {split: np.flatnonzero(splits == split) for split in splits.categories}


def compute_depths(sums: np.ndarray) -> tuple[np.ndarray, Counts]:
    """Return the samples' total counts as TMM corrects them, and the sums of the genes that it rests on."""
    counts = Counts(sparse.csr_array(sums))
    counts = counts.subset(genes=informative_genes(counts))
    factors = SIZE_FACTORS["tmm"](counts)
    return factors * sums.sum() / factors.sum(), counts


def _get_level_style(code: int) -> dict[str, Any]:
    """Code -1 is a missing label."""
    if code < 0:
        return {"color": "0.5"}
    return {"color": COLORS[code % 7], "marker": MARKERS[code // 7 % len(MARKERS)]}


def _compute_components(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (samples x 2) coordinates, and the components' fractions of the variance."""
    depths, counts = compute_depths(sums)
    logs = np.log2(counts.matrix.toarray() / depths[:, None] + CPM_PRIOR_COUNT / depths.mean())
    variable = logs[:, np.argsort(-logs.var(0), kind="stable")[:N_VARIABLE_GENES]]
    left, scales, right = linalg.svd(
        np.pad(variable - variable.mean(0), ((0, 0), (0, 1))), full_matrices=False
    )
    signs = np.sign(right[np.arange(2), np.abs(right[:2]).argmax(1)])
    return left[:, :2] * scales[:2] * signs, scales**2 / max(scales @ scales, 1e-300)
