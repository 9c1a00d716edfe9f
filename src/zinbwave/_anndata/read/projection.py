"""New cells, described in the terms of a stored ZINB-WaVE model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from anndata import AnnData

from ..._design.embedding import mixed
from ..._design.projection import level_codes, recoded
from ..._design.terms import formula_terms
from ..._design.wave import gene_terms, read_offset
from ..._matrix.counts import Counts
from ..._matrix.walk import product
from ..._models.wave.axes import Axes
from ..._models.wave.model import Link, WaveModel
from ..lazy import loaded
from ..store.fit import IndexedFit, fitted_totals, read_axes
from .genes import check_unique_genes


def projected_model(
    adata: AnnData,
    reference: AnnData,
    stored: WaveModel,
    record: Mapping[str, Any],
    offsets: Mapping[str, Any],
    further_genes: np.ndarray,
) -> WaveModel:
    """The stored genes' parameters in `adata`'s order, NaN where there are none, with its cells' designs.

    Genes in the mask `further_genes` get their covariates too, so that they can be fitted.
    """
    check_unique_genes(adata)
    check_unique_genes(reference, "reference")
    of_genes = partial(_matched, adata, reference)
    gene_design, cells, genes = (
        of_genes(stored.links[0].gene_design),
        stored.fitted_cells,
        stored.fitted_genes,
    )
    if (new := further_genes & np.isnan(gene_design.sum(1))).any():
        gene_design[new] = recoded(
            loaded(adata.var)[new],
            loaded(reference.var)[genes],
            stored.links[0].gene_design[genes],
            record["gene_design"],
            "gene_design",
            gene_terms,
        )
    links = []
    for link, prefix in zip(stored.links, ("", "zero_"), strict=False):
        factor, levels = record.get(f"{prefix}factor"), link.levels
        design = recoded(
            loaded(adata.obs),
            loaded(reference.obs)[cells],
            link.cell_design[cells],
            record[f"{prefix}design"],
            f"{prefix}design",
            partial(formula_terms, argument="design", without=[factor]),
        )
        if levels is not None:
            codes = level_codes(
                loaded(adata.obs), loaded(reference.obs)[cells], levels.codes[cells], str(factor)
            )
            levels = replace(levels, codes=codes, effects=of_genes(levels.effects))
        offset = _offset(adata, link, record, offsets, f"{prefix}offset")
        links.append(Link.blank(design, gene_design, offset, levels))
    model = WaveModel.blank(links).with_factors(np.zeros((adata.n_obs, stored.n_comps)))
    return model.with_gene_parameters(of_genes(stored.gene_parameters()))


def projected_points(
    adata: AnnData, reference: AnnData, key: str, counts: Counts, placed: IndexedFit
) -> IndexedFit:
    """The latent model of new cells, with their positions in the reference's default embedding."""
    record = placed.description["embedding"]
    axes = Axes(*(_matched(adata, reference, part)[placed.genes] for part in read_axes(reference, key)))
    # Depths are compared over the genes that both objects have.
    totals = np.nan_to_num(_matched(adata, reference, fitted_totals(reference, key)[:, None])[:, 0])
    depth = product(counts.matrix, (totals > 0).astype(float)) / (record["median_share"] * totals.sum())
    cells, genes = (
        np.isin(np.arange(size), own)
        for size, own in zip(adata.shape, (placed.cells, placed.genes), strict=True)
    )
    points = axes.positions(counts.subset(cells, genes), depth[cells], placed.fit.model)
    return placed._replace(axes=axes, points=mixed(loaded(adata.obs)[cells], points, record))


def _matched(adata: AnnData, reference: AnnData, values: np.ndarray) -> np.ndarray:
    """Rows of the reference's genes in `adata`'s order, NaN where it has none."""
    positions = reference.var_names.get_indexer(adata.var_names)
    return np.where(positions[:, None] >= 0, values[positions], np.nan)


def _offset(
    adata: AnnData, link: Link, record: Mapping[str, Any], offsets: Mapping[str, Any], argument: str
) -> np.ndarray:
    given = record.get(argument) if offsets[argument] is None else offsets[argument]
    if given is None and link.offset.size:
        raise ValueError(
            f"The reference was fitted with an array as `{argument}`. Pass the new cells' values."
        )
    if given is not None and not link.offset.size:
        raise ValueError(f"The reference was fitted without `{argument}`, so leave it out here too.")
    return read_offset(loaded(adata.obs), given, argument, np.arange(adata.n_obs))
