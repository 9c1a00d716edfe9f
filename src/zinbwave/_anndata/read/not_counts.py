"""The marks of values that are not raw counts, and where the counts may be found instead."""

from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from ..._design.columns import is_continuous
from ..._matrix.containers import in_memory, is_by_column, sparse_pieces
from ..._matrix.counts import Counts
from ..._runtime.arguments import listing
from .annotations import layer_names, read_column

LARGEST_LOG_VALUE = 25
SAMPLED_CELLS = 200
#: Of the sampled cells; two of them, then, so that one coincidence refuses nothing.
MIN_LOGGED_FRACTION = 0.006
#: Counts never lack a 2 where this many pairs of a cell's molecules should share a gene.
EXPECTED_PAIRS = 30
#: Where Seurat and scanpy keep the cells' totals.
TOTALS = ("nCount_RNA", "nUMI", "total_counts", "n_counts", "total_counts_all_genes")


def are_whole(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())


def transformation(matrix: sparse.csr_array) -> str | None:
    """What was done to fractional values, if they bear its marks. A concatenation may bear them in some cells only."""
    is_fractional = matrix.data != np.rint(matrix.data)
    cells = np.flatnonzero(np.diff(np.cumulative_sum(is_fractional, include_initial=True)[matrix.indptr]))
    if not len(cells):
        return None
    extent = "" if len(cells) == np.count_nonzero(np.diff(matrix.indptr)) else " in some cells"
    fractional = matrix if not extent else matrix[cells]
    sample, totals = fractional[:: fractional.shape[0] // SAMPLED_CELLS + 1].astype(float), fractional.sum(1)
    if (logged_fraction := _find_logged_cells(sample).mean()) > MIN_LOGGED_FRACTION:
        return "log-transformed" + (extent if logged_fraction > 0.5 else " in some cells")
    if len(cells) > 1 and np.ptp(totals[totals > 0]) < 1e-3 * totals.max():
        return "normalised to equal totals" + extent
    if _is_scaled_by_cell(sample):
        # An ambient correction may scale each cell's counts too, but never up.
        return "scaled by size factors" + extent if _find_minima(sample)[0].max() > 1 else None
    is_small = fractional.data.max() < LARGEST_LOG_VALUE and is_fractional.sum() > 0.95 * fractional.nnz
    return "log-transformed" + extent if is_small else None


def _find_logged_cells(sample: sparse.csr_array) -> np.ndarray:
    """A mask of the cells whose values, with log1p undone in base e, 2 or 10, are whole multiples of their smallest."""
    is_logged, sizes = np.zeros(sample.shape[0], bool), np.diff(sample.indptr)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    for base in (np.e, 2, 10):
        linear = sample.copy()
        linear.data = np.expm1(sample.data.clip(max=LARGEST_LOG_VALUE) * np.log(base))
        multiples = linear.data / np.repeat(*_find_minima(linear))
        is_whole = (np.abs(multiples - np.rint(multiples)) < 1e-2) & (multiples < 1e3)
        # One value can be a multiple by chance.
        distinct = np.unique(np.column_stack([owners, np.rint(multiples)])[is_whole], axis=0)[:, 0].astype(
            int
        )
        is_logged |= (np.bincount(owners, is_whole, len(sizes)) > 0.9 * sizes) & (
            np.bincount(distinct, minlength=len(sizes)) > 3
        )
    return is_logged


def _is_scaled_by_cell(sample: sparse.csr_array) -> bool:
    """Whether most values are fractional, yet whole multiples of the smallest in their cell."""
    smallest, sizes = _find_minima(sample)
    multiples = sample.data / np.repeat(smallest, sizes)
    is_multiple = (np.abs(multiples - np.rint(multiples)) < 1e-3) & (sample.data != np.rint(sample.data))
    return bool(is_multiple.sum() - len(smallest) > sample.nnz / 2)  # the smallest itself is no evidence


def _find_minima(sample: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The least value of each cell that has any, and how many it has."""
    sizes = np.diff(sample.indptr)
    return np.minimum.reduceat(sample.data, sample.indptr[:-1][sizes > 0]).astype(float), sizes[sizes > 0]


def whole_transformation(counts: Counts) -> str | None:
    """The same of whole numbers. Equal totals alone are no mark, as counts may have been downsampled."""
    totals = counts.cell_totals
    if not len(totals := totals[totals > 0]):
        return None
    if totals.sum() == counts.n_detected.sum():
        seen = counts.gene_totals
        sharing = seen @ (seen - 1) / seen.sum() ** 2
        return "cut to 0 and 1" if sharing * (totals @ (totals - 1)) / 2 > EXPECTED_PAIRS else None
    # Sampling spreads totals at least as widely as the Poisson does, and downsampling leaves none above its aim.
    if len(totals) >= 10 and totals.max() > 1e6 and np.median(np.abs(totals - 1e6)) < 0.4 * np.sqrt(1e6):
        return "like counts per million, rounded"
    cells = np.flatnonzero(counts.cell_totals)[:: len(totals) // SAMPLED_CELLS + 1]
    return "normalised and then rounded" if _is_rounded_by_cell(counts.take_cells(cells).matrix) else None


def _is_rounded_by_cell(sample: sparse.csr_array) -> bool:
    """Whether most cells have what were their counts of 1 piled on a larger value, which is each cell's own."""
    smallest, sizes = _find_minima(sample)
    above, starts = sample.data - np.repeat(smallest, sizes), np.cumsum(sizes) - sizes
    piled = np.add.reduceat(above == 0, starts, dtype=int)
    between = np.add.reduceat((above > 0) & (above < np.repeat(smallest, sizes) - 1), starts, dtype=int)
    marked = (smallest > 1) & (piled >= 10) & (between == 0)
    return bool(marked.mean() > 0.5 and len(np.unique(smallest[marked])) > 1)


def unlogged(logged: sparse.csr_array, totals: np.ndarray, target_sum: float) -> sparse.csr_array | None:
    """The counts behind log1p of counts that were scaled to `target_sum`; None if they do not result."""
    if not (logged.nnz and logged.data.min() > 0 and logged.data.max() < LARGEST_LOG_VALUE):
        return None
    scales = np.repeat(target_sum / totals, np.diff(logged.indptr))
    counts = np.rint(np.expm1(logged.data, dtype=float) / scales)
    # Files may hold the logarithms to three decimals. Too small a `target_sum` gives multiples of the counts.
    if (
        not (np.abs(np.log1p(counts * scales) - logged.data) < 6e-4).all()
        or np.gcd.reduce(counts.astype(np.int64)) != 1
    ):
        return None
    return sparse.csr_array((counts.astype(np.int32), logged.indices, logged.indptr), logged.shape)


def check_layer_complete(adata: AnnData, layer: str | None, cell_totals: np.ndarray) -> None:
    """An outer `concat` fills a sparse layer with zeros in the cells of an object that lacked it."""
    if (
        layer not in layer_names(adata)
        or adata.X is None
        or not len(empty := np.flatnonzero(cell_totals == 0))
    ):
        return
    values = sparse.csr_array(in_memory(adata.X[empty[:SAMPLED_CELLS]]))
    if (
        values.nnz
        and values.data.min() >= 0
        and not sparse.csr_array(in_memory(adata.layers[layer][empty[:SAMPLED_CELLS]])).count_nonzero()
    ):
        raise ValueError(
            f"`layers[{layer!r}]` is all zero in {len(empty):,} cells that have values in `X`: "
            f"{listing(adata.obs_names[empty], 3)}. {describe_missing_layer(adata, layer)}"
        )


def describe_missing_layer(adata: AnnData, layer: str | None) -> str:
    alternative = ' Or, as `X` looks like counts, pass `layer="X"`.' if _are_all_counts(adata.X) else ""
    return (
        f"If objects were concatenated, one lacked that layer: put each object's raw counts in `layers[{layer!r}]`, "
        f"and concatenate again.{alternative}"
    )


def _are_all_counts(stored: Any) -> bool:
    """Of every chunk, since the objects of a concatenation may differ."""
    return _look_like_counts(stored) and all(
        are_whole(chunk.data) for chunk in sparse_pieces(stored, is_by_column(stored))
    )


def where_counts_are(adata: AnnData) -> str:
    raw, to_raw = adata.raw, "`adata = adata.raw.to_adata()`"
    in_raw = raw is not None and _look_like_counts(raw.X)
    from_raw = None if raw is None else _describe_recovery(adata, raw.X, "`.raw`", f"{to_raw} and then ")
    if raw is not None and raw.n_vars > adata.n_vars:  # depths need all the genes
        if in_raw:
            return f"`.raw` looks like counts, and has all {raw.n_vars:,} genes; go on with {to_raw}."
        if from_raw:
            return from_raw
    if found := [name for name in layer_names(adata) if _are_all_counts(adata.layers[name])]:
        return f"These layers look like counts: {listing(found)}. Name one with `layer=`."
    if _are_all_counts(adata.X):
        return '`X` looks like counts; name it with `layer="X"`.'
    if in_raw:
        return '`.raw` looks like counts; use it with `adata.layers["counts"] = adata.raw[:, adata.var_names].X`.'
    in_the_way = '`del adata.layers["counts"]` and then ' * ("counts" in adata.layers)
    return (
        from_raw
        or _describe_recovery(adata, adata.X, "`X`", in_the_way)
        or 'No layer looks like counts; keep them with `adata.layers["counts"] = adata.X.copy()` before normalising. '
        "`zw.pp.recover_counts` gets them back from log-normalised values and the cells' totals."
    )


def _read_first_chunk(stored: Any) -> sparse.csr_array | None:
    """The first cells or the first genes, as cells x genes."""
    if stored is None or 0 in stored.shape:
        return None
    chunk = next(sparse_pieces(stored, by_column := is_by_column(stored)))
    return chunk.T.tocsr() if by_column else chunk


def _look_like_counts(stored: Any) -> bool:
    if (chunk := _read_first_chunk(stored)) is None or not (
        are_whole(chunk.data) and 1 < chunk.data.max(initial=0) < np.inf
    ):
        return False
    return chunk.data.min() > 0 and whole_transformation(Counts(chunk)) is None


def _describe_recovery(adata: AnnData, stored: Any, location: str, first: str) -> str | None:
    """How to get the counts back, if the values are log-normalised by one of the usual columns."""
    if (chunk := _read_first_chunk(stored)) is None:
        return None
    for name in TOTALS:
        if name not in adata.obs or not is_continuous(column := read_column(adata.obs, name, "adata")):
            continue
        if not (totals := column.to_numpy(float, na_value=np.nan)).min() > 0:
            continue
        for target_sum in (1e4, 1e5, 1e6, float(np.median(totals))):
            if unlogged(chunk, totals[: chunk.shape[0]], target_sum) is not None:
                return (
                    f"{location} is log-normalised by `obs[{name!r}]`, which expm1 undoes; get the counts back with "
                    f"{first}`zw.pp.recover_counts(adata, {name!r}, target_sum={target_sum:.10g})`."
                )
    return None
