from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import PercentFormatter

from .. import get
from .._anndata.read.de_results import read_tests, reference_labels
from .._anndata.read.genes import check_unique_genes, is_gene
from .._anndata.store.abundance import ABUNDANCE
from .._anndata.store.kinds import DE_TESTS
from .._design.columns import as_labels, as_list, known_labels
from .._runtime.arguments import listing
from ._figure import COLORS, create_facets, finish, get_category_colors, label_columns, plain
from ._gene_tables import get_gene_labels, resolve_genes
from ._pseudobulk import check_sample_column, compute_depths, find_split_rows

#: In units of the distance between splits or groups.
GROUPS_WIDTH, JITTER_WIDTH = 0.8, 0.3


def sample_expression(
    adata: AnnData,
    genes: str | Sequence[str],
    *,
    group: Any = None,
    split: Any = None,
    groupby: str | None = None,
    paired_by: str | None = None,
    gene_symbols: str | None = None,
    key: str = DE_TESTS.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot genes' values in each summed sample of a test across donors, with a panel for each gene.

    The value is log2(1 + counts per million), at depths that TMM corrects within each split. Lines join paired
    samples, and bars mark the means.

    Parameters
    ----------
    adata
        An object that was tested with samples as the unit.
    genes
        One gene or several.
    group
        The groups to draw beside the reference. None is all.
    split, gene_symbols, key
        As in :func:`zinbwave.get.de_table`.
    groupby
        The `obs` column of the groups. None is the tested column; a test of a formula may need it.
    paired_by
        The `obs` column whose samples are joined. None is the test's `sample_key`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> adata.obs["donor"] = ["a", "b", "c", "d"] * 175
    >>> adata.obs["arm"] = adata.obs["donor"].isin(["a", "b"])
    >>> zw.tl.rank_genes_weighted(adata, "arm")
    >>> zw.pl.sample_expression(adata, "LYZ", show=False).get_title()
    'LYZ'
    """
    params = read_tests(adata, key).params
    check_unique_genes(adata)
    names = resolve_genes(adata, genes, gene_symbols, key)
    if (groupby := groupby or params["column"] or params.get("summed_by")) is None:
        raise ValueError(
            f"`uns[{key!r}]` tested a formula. Name the column of the groups to draw in `groupby`."
        )
    sums, paired_by = get.pseudobulk(adata, split=split, key=key), paired_by or params["sample_key"]
    obs = sums.obs
    for argument, column in (("groupby", groupby), ("paired_by", paired_by)):
        check_sample_column(adata, obs, column, argument)
    groups = _select_groups(as_labels(obs[groupby]), group, [params["reference"], *reference_labels(params)])
    rows_by_split, gene_sums = find_split_rows(obs, params["split_by"]), sums.X[:, is_gene(sums)]
    depths, split_codes = np.empty(len(obs)), np.empty(len(obs), int)
    for code, rows in enumerate(rows_by_split.values()):
        depths[rows], split_codes[rows] = compute_depths(gene_sums[rows])[0], code
    values = np.log2(1 + 1e6 * sums.X[:, sums.var_names.get_indexer(names)] / depths[:, None])

    has_splits, colors = params["split_by"] is not None, _choose_group_colors(adata, groupby, groups)
    width = max(2.4, 1 + 0.28 * len(rows_by_split) * len(groups.categories))
    axes = create_facets(ax, len(names), (width, 3.2))
    if ax is None and len(axes) == 1:
        figure: Any = axes[0].figure
        figure.set_size_inches(width + 1, 3.6)
    for panel, title, gene_values in zip(
        axes, get_gene_labels(adata, names, gene_symbols, key), values.T, strict=True
    ):
        _draw_samples(
            panel, gene_values, groups, as_labels(obs[paired_by]), colors, split_codes if has_splits else None
        )
        if has_splits:
            label_columns(panel, list(rows_by_split))
        panel.set(title=plain(title), ylabel="log2(1 + CPM)")
    if has_splits and ax is None:
        axes[0].figure.legend(
            *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False
        )
    elif has_splits:
        axes[0].legend(frameon=False, fontsize="small")
    return finish(axes, ax, show)


def abundance(
    adata: AnnData,
    group: Any = None,
    *,
    cell_types: Any = None,
    key: str = ABUNDANCE.key,
    ax: Any = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot each sample's proportions, with a panel for each cell type.

    Lines join paired samples, and bars mark the means. A title gives the type's ``pvals_adj``; of several groups,
    the smallest.

    Parameters
    ----------
    adata
        An object on which :func:`zinbwave.tl.compare_abundance` has run.
    group
        The groups to draw beside the reference. None is all.
    cell_types
        The types to draw, in order. None is all.
    key
        The `key_added` of `tl.compare_abundance`.

    Examples
    --------
    >>> adata = zw.datasets.pbmc700()
    >>> adata.obs["donor"] = ["a", "b", "c", "d"] * 175
    >>> adata.obs["arm"] = adata.obs["donor"].isin(["a", "b"])
    >>> zw.tl.compare_abundance(adata, "cell_type", groupby="arm", sample_key="donor")
    >>> len(zw.pl.abundance(adata, show=False))
    10
    """
    adjusted_pvalues = get.abundance_table(adata, group, key=key).groupby("names")["pvals_adj"].min()
    record = ABUNDANCE.read(adata, key)
    params, counts, all_types = record["params"], record["counts"], list(record["cell_types"])
    names = all_types if cell_types is None else known_labels("cell_types", cell_types, all_types)
    if not names or adjusted_pvalues.empty:
        raise ValueError(
            f"`cell_types` and `group` must not be empty. The cell types are {listing(all_types, 30)}."
        )
    groups = _select_groups(record["samples"]["group"].array, group, list(params["references"]))
    colors = _choose_group_colors(adata, params["groupby"], groups)
    proportions = counts / counts.sum(1, keepdims=True)

    axes = create_facets(ax, len(names), (1.2 + 0.5 * len(groups.categories), 2.4))
    for panel, name in zip(axes, names, strict=True):
        _draw_samples(
            panel, proportions[:, all_types.index(name)], groups, record["samples"]["sample"].array, colors
        )
        result = "not tested" if np.isnan(adjusted_pvalues[name]) else f"FDR {adjusted_pvalues[name]:.2g}"
        panel.set_title(f"{plain(name)}\n{result}", size="medium")
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.set_ylim(bottom=-0.04 * panel.get_ylim()[1])
        if (spec := panel.get_subplotspec()) is None or spec.is_first_col():
            panel.set_ylabel("Cells of the sample")
    return finish(axes, ax, show)


def _select_groups(groups: pd.Categorical, requested: Any, references: list[str]) -> pd.Categorical:
    """Put the references first. The samples of groups that were not requested lose their label."""
    labels = list(groups.categories)
    selected = labels if requested is None else known_labels("group", requested, labels)
    return groups.set_categories(as_list([*(label for label in references if label in labels), *selected]))


def _choose_group_colors(adata: AnnData, groupby: str, groups: pd.Categorical) -> dict[str, Any]:
    palette = get_category_colors(adata, groupby)
    return {
        label: palette.get(label, COLORS[code % len(COLORS)]) for code, label in enumerate(groups.categories)
    }


def _draw_samples(
    panel: Axes,
    values: np.ndarray,
    groups: pd.Categorical,
    pairs: pd.Categorical,
    colors: Mapping[str, Any],
    split_codes: np.ndarray | None = None,
) -> None:
    """With `split_codes`, the groups lie side by side at each split. Samples of one pair share their jitter."""
    group_count = len(groups.categories)
    spacing = 1 if split_codes is None else GROUPS_WIDTH / group_count
    centers = groups.codes * spacing + (
        0 if split_codes is None else split_codes - (GROUPS_WIDTH - spacing) / 2
    )
    jitter = spacing * JITTER_WIDTH * np.random.default_rng(0).uniform(-0.5, 0.5, len(pairs.categories) + 1)
    pairs = pairs.reorder_categories(sorted(pairs.categories, key=str))  # whatever the order of the cells
    points = pd.DataFrame(
        {"x": centers + jitter[pairs.codes], "y": values, "center": centers, "group": groups}
    )
    points = points.assign(pair=pairs, split=0 if split_codes is None else split_codes).dropna(subset="group")
    points = points.sort_values("x")
    coordinates = points[["x", "y"]].to_numpy()
    lines = [
        coordinates[rows]
        for rows in points.groupby(["split", "pair"]).indices.values()
        if len(set(points["center"].to_numpy()[rows])) > 1
    ]
    panel.add_collection(LineCollection(lines, colors="0.7", linewidths=0.6, zorder=1))
    for label, rows in points.groupby("group"):
        panel.scatter(
            rows["x"], rows["y"], 18, color=colors[label], linewidths=0, label=plain(label), zorder=2
        )
    means = points.groupby("center")["y"].mean()
    panel.hlines(
        means,
        means.index - 0.3 * spacing,
        means.index + 0.3 * spacing,
        color="black",
        linewidth=1.2,
        zorder=3,
    )
    if split_codes is None:
        label_columns(panel, list(groups.categories))
        panel.set_xlim(-0.5, group_count - 0.5)
