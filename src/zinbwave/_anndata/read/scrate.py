"""What the count models read from an AnnData."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._design.columns import as_labels, check_not_boxed_numbers, column, is_continuous, positive_cell_values
from ..._design.decisions import announce_model
from ..._design.factors import MAX_COLUMNS, check_width
from ..._design.terms import as_design, covariate_terms, standardised
from ..._matrix.counts import Counts
from ..._matrix.walk import product
from ..._models.scrate.cells import Covariates
from ..._runtime.arguments import check_number, listing
from ..._runtime.messages import log
from .annotations import read_annotations
from .counts import read_counts
from .depths import find_whole_cell_depths
from .genes import gene_mask, is_gene

MIN_CELLS = 5
MAX_LEVELS = 2000


class Sample(NamedTuple):
    """The counts of the labelled cells, whose positions in the AnnData are `cells`."""

    counts: Counts
    cells: np.ndarray
    covariates: Covariates
    factor_names: list[str]
    chosen: np.ndarray  # a mask of the genes asked for


def check_margin(margin: Any) -> None:
    check_number("margin", margin, lambda value: value >= 0, "a number of standard errors, 0 or more")


def chosen_margin(margin: Any, params: Mapping[str, Any]) -> float:
    """None is the fit's."""
    check_margin(margin := params["margin"] if margin is None else margin)
    return margin


def read_sample(
    adata: AnnData,
    names: list[str],
    library_size: Any,
    mask_var: Any,
    gene_symbols: str | None,
    layer: str | None,
    least_share: float = 0,
) -> Sample:
    """Genes seen in under `least_share` of the cells are not chosen."""
    annotations = read_annotations(adata, names)
    columns = {
        name: column(annotations.obs, name, "covariates") for name in names if name not in annotations.obsm
    }
    categorical = {name: values for name, values in columns.items() if not is_continuous(values)}
    labelled = np.ones(adata.n_obs, bool)
    for name, values in categorical.items():
        check_not_boxed_numbers(values)
        labelled &= values.notna().to_numpy()
        if missing := values.isna().sum():
            log(f"leaving out {missing:,} cells without a label in {name!r}")
    cells = np.flatnonzero(labelled)
    if len(cells) < MIN_CELLS:
        raise ValueError(
            f"Comparing count models takes at least {MIN_CELLS} cells with all their covariates; there are {len(cells)}."
        )
    genes = is_gene(adata)
    chosen = genes if mask_var is None else gene_mask(adata, mask_var, "mask_var", gene_symbols)
    numeric = [name for name in names if name not in categorical]
    check_width(annotations.covariate_widths(numeric, labelled))
    annotations.check_covariates_vary(numeric, labelled)

    factors = {name: _level_numbers(values.iloc[cells]) for name, values in categorical.items()}
    factors = {name: codes for name, codes in factors.items() if codes.any()}
    terms = standardised(covariate_terms(annotations, numeric, cells))
    continuous = as_design(terms, len(cells)).matrix
    sizes = sorted(int(codes.max()) + 1 for codes in factors.values())
    if continuous.shape[1] + sum(sizes[:-1]) >= min(MAX_COLUMNS, len(cells) - 1):
        raise ValueError(
            f"`covariates` have too many columns for {len(cells):,} cells: beside the largest factor they may have "
            f"{min(MAX_COLUMNS, len(cells) - 1) - 1}. Drop or merge levels of: {listing(names)}."
        )
    if names:
        log(f"random intercepts for {listing(factors)}; slopes for {listing(term.name for term in terms)}")

    counts = read_counts(adata, layer, chosen).subset(labelled)
    n_seen = counts.detected(np.ones(len(cells)))
    chosen = chosen & (n_seen / len(cells) >= least_share)
    if not n_seen[chosen].any():
        often = f"{least_share:.0%}" if least_share else "any"
        raise ValueError(
            f"None of the genes to fit is seen in {often} of the cells. Choose others with `mask_var`."
        )
    if library_size is None:
        totals = np.full(adata.n_obs, np.nan)
        totals[cells] = counts.cell_totals
        if (stored := find_whole_cell_depths(adata, lambda: totals, "library_size")) is not None:
            announce_model(None, stored.description)
            library_size = stored.totals
    if library_size is not None:
        depth = positive_cell_values(annotations.obs, library_size, "library_size", cells)
    elif (empty := (depth := product(counts.matrix, genes.astype(float))) == 0).any():
        raise ValueError(
            f"{empty.sum():,} cells have no counts: {listing(adata.obs_names[cells[empty]])}. Remove them with "
            "`zw.pp.filter_cells(adata)`; or, if "
            "the object was cut to a few genes, name a column of the cells' full totals in `library_size`."
        )
    levels = np.array(list(factors.values()), np.int64).reshape(-1, len(cells)).T
    return Sample(counts, cells, Covariates(depth, levels, continuous), list(factors), chosen)


def _level_numbers(values: pd.Series) -> np.ndarray:
    labels = as_labels(values)
    if len(labels.categories) > min(MAX_LEVELS, len(values) - 2):
        raise ValueError(
            f"{values.name!r} has {len(labels.categories):,} levels for {len(values):,} cells, too many for a "
            "covariate. Merge levels, or make it numeric if it is a measurement."
        )
    return labels.codes
