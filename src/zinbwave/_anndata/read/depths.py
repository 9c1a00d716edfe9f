"""Whole-cell depths for an object that was cut to a few genes, whose own totals would follow the tested changes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from anndata import AnnData

from ..._de.diagnostics import PANEL_GENES
from ..._design.columns import is_continuous
from ..._design.dataset import Dataset
from ..lazy import loaded
from ..store.kinds import WAVE_FIT, belongs
from .annotations import read_column
from .genes import is_gene
from .not_counts import TOTALS

#: Among more genes most are unchanged, and give safer depths than a total that may be stale or include antibodies.
MAX_SUBSET_GENES = 500
#: The median cell of a subset has at most this fraction of its counts left. Filtering rare genes leaves more.
MAX_SUBSET_FRACTION = 0.8


class StoredDepths(NamedTuple):
    """Totals from before the cut."""

    description: str
    column: str | None  # in `obs`
    totals: np.ndarray


def use_whole_cell_depths(
    adata: AnnData, dataset: Dataset, fit_key: str
) -> tuple[Dataset, StoredDepths | None]:
    """The dataset with stored totals as its size factors, if it has none and was cut; and those totals."""
    if dataset.size_factors is not None:
        return dataset, None
    depths = find_whole_cell_depths(adata, lambda: dataset.counts.cell_totals, "size_factors", fit_key)
    return dataset if depths is None else replace(dataset, size_factors=depths.totals), depths


def find_whole_cell_depths(
    adata: AnnData, get_cell_totals: Callable[[], np.ndarray], argument: str, fit_key: str = WAVE_FIT.key
) -> StoredDepths | None:
    """None unless the object was cut. If it was, and holds no usable totals, the error asks for `argument`."""
    if (gene_count := (genes := is_gene(adata)).sum()) > MAX_SUBSET_GENES:
        return None
    evidence = None
    for depths in _iterate_stored_depths(adata, fit_key, bool(genes.all())):
        totals, remaining = depths.totals, get_cell_totals()
        if (
            not (remaining < MAX_SUBSET_FRACTION * totals).sum()
            > (remaining >= MAX_SUBSET_FRACTION * totals).sum()
        ):
            continue
        # Totals that were computed after normalisation are all equal.
        if np.isfinite(totals).all() and totals.min() > 0 and totals.std() > 1e-3 * totals.mean():
            return depths
        evidence = f"{depths.description} has missing, zero or normalised totals"
    raw_gene_count = 0 if adata.raw is None else adata.raw.n_vars
    if evidence is None and gene_count < PANEL_GENES and raw_gene_count > 2 * adata.n_vars:
        evidence = f"`.raw` has {raw_gene_count:,}"
    if evidence is not None:
        raise ValueError(
            f"The object was cut to {gene_count:,} genes, too few to estimate depths from, and {evidence}. Pass the cells' "
            f"totals over all genes as `{argument}`; or use the whole object, and select genes with `mask_var`."
        )
    return None


def _iterate_stored_depths(adata: AnnData, fit_key: str, has_only_genes: bool) -> Iterator[StoredDepths]:
    """The fit's first, since they are known to count genes alone."""
    if (
        WAVE_FIT.is_at(adata, fit_key)
        and (record := WAVE_FIT.read(adata, fit_key))["shape"][1] > adata.n_vars
    ):
        cells = loaded(adata.obsm.get(f"{fit_key}_cells"))
        if belongs(cells, record):
            yield StoredDepths(
                f"the totals stored by `uns[{fit_key!r}]`", None, cells["total"].to_numpy(float)
            )
    for name in adata.obs.columns if has_only_genes else []:
        if name in TOTALS and is_continuous(values := read_column(adata.obs, name, "size_factors")):
            yield StoredDepths(f"`obs[{name!r}]`", name, values.to_numpy(float, na_value=np.nan))
