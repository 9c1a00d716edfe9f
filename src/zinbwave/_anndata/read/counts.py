"""Find the counts in an AnnData and validate them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from anndata import AnnData
from scipy import sparse

from ..._matrix.assembly import stack_matrices, transpose
from ..._matrix.chunks import ChunkedMatrix, is_resident
from ..._matrix.containers import canonical, is_by_column, raw_pieces, sparse_pieces
from ..._matrix.counts import Counts
from ..._matrix.kernels import MAX_COUNT
from ..._runtime.arguments import listing
from ..._runtime.messages import log
from ..._runtime.settings import check_fits
from ..._runtime.threads import in_parallel
from ..store.kinds import check_anndata
from .annotations import layer_names
from .genes import find_feature_type_column, is_gene
from .not_counts import (
    are_whole,
    check_layer_complete,
    describe_missing_layer,
    transformation,
    where_counts_are,
    whole_transformation,
)


def choose_layer(adata: AnnData, layer: str | None) -> str | None:
    """The layer to read. None is `X`, and so is "X" unless a layer has that name."""
    check_anndata(adata)
    if layer is None:
        return "counts" if "counts" in adata.layers else None
    if layer != "X" and layer not in adata.layers:
        raise KeyError(f"There is no layer {layer!r}. Layers: {listing(layer_names(adata))}.")
    return layer


def place(layer: str | None) -> str:
    return "`X`" if layer in (None, "X") else f"`layers[{layer!r}]`"


def read_values(adata: AnnData, layer: str | None) -> sparse.csr_array:
    """A canonical sparse copy of finite, non-negative values, in memory."""
    by_column, pieces = _checked_pieces(adata, layer)
    kept, size = [], 0
    for piece in pieces:
        size += piece.data.nbytes + piece.indices.nbytes
        check_fits(2 * size, f"Copying even part of {place(layer)}", "Work on fewer cells at a time.")
        kept.append(piece)
    matrix = sparse.vstack(kept, "csr")
    return matrix.T.tocsr() if by_column else matrix


def read_counts(adata: AnnData, layer: str | None, also: np.ndarray | bool = False) -> Counts:
    """All cells and genes, in the AnnData's order. Other features are left empty, unless in the mask `also`."""
    counts, genes = _open_counts(adata, layer), is_gene(adata)
    gene_counts = counts.mask_genes(genes)
    check_layer_complete(adata, layer, gene_counts.cell_totals)
    if kind := whole_transformation(gene_counts):
        raise ValueError(f"{place(layer)} looks {kind}, and raw counts are needed. {where_counts_are(adata)}")
    log(f"reading counts from {place(layer)}")
    if (left_out := ~(genes | also)).any():
        column = find_feature_type_column(adata)
        log(f"leaving out {left_out.sum():,} features that are not genes, by `var[{column!r}]`")
    return counts.mask_genes(~left_out) if (also & ~genes).any() else gene_counts


def _open_counts(adata: AnnData, layer: str | None) -> Counts:
    """Validated counts of all features. Canonical CSR, and row-major input that is not in memory, is not copied."""
    stored = _stored(adata, layer)
    by_column, is_in_memory = is_by_column(stored), sparse.issparse(stored) or isinstance(stored, np.ndarray)
    if not by_column and (is_resident(stored) or not is_in_memory):
        counts = Counts(ChunkedMatrix.from_matrix(stored), adata.n_vars)
        if not counts.margins.n_irregular:
            return counts
    if by_column or is_in_memory:
        matrix = stack_matrices(
            in_parallel(canonical, raw_pieces(stored, by_column)), adata.n_obs * adata.n_vars
        )
        chunked = ChunkedMatrix.from_matrix(transpose(matrix) if by_column else matrix)
    else:
        chunked = replace(counts.chunked, is_canonical=False)
    if (counts := Counts(chunked, adata.n_vars)).margins.n_irregular:
        _refuse(adata, layer)
    return counts


def _stored(adata: AnnData, layer: str | None) -> Any:
    stored = adata.layers[layer] if layer in layer_names(adata) else adata.X
    if stored is None or 0 in adata.shape:
        raise ValueError(f"{place(layer)} is empty. {where_counts_are(adata)}")
    return stored


def _checked_pieces(adata: AnnData, layer: str | None) -> tuple[bool, Iterator[sparse.csr_array]]:
    """Whether the pieces' rows are genes, and the pieces."""
    stored = _stored(adata, layer)
    by_column = is_by_column(stored)

    def checked() -> Iterator[sparse.csr_array]:
        n_bad, firsts, start = 0, [], 0
        for piece in sparse_pieces(stored, by_column):
            if not 0 <= piece.data.min(initial=0) <= piece.data.max(initial=0) < np.inf:
                entries = piece.tocoo()
                bad = ~((entries.data >= 0) & np.isfinite(entries.data))
                cells, genes = (entries.row[bad] + start, entries.col[bad])[:: -1 if by_column else 1]
                n_bad, first = n_bad + len(cells), cells.argmin()
                firsts.append((cells[first], genes[first], entries.data[bad][first]))
            if not n_bad:
                yield piece
            start += piece.shape[0]
        if n_bad:
            cell, gene, value = min(firsts)
            is_missing = np.isnan(value) and layer in layer_names(adata)
            remedy = describe_missing_layer(adata, str(layer)) if is_missing else where_counts_are(adata)
            raise ValueError(
                f"{place(layer)} has {n_bad:,} negative, NaN or infinite values, the first ({value:g}) "
                f"in cell {adata.obs_names[cell]!r}, gene {adata.var_names[gene]!r}. Raw counts are needed, "
                f"not scaled or missing values. {remedy}"
            )

    return by_column, checked()


def _refuse(adata: AnnData, layer: str | None) -> NoReturn:
    by_column, pieces = _checked_pieces(adata, layer)
    piece = next(
        each for each in pieces if not are_whole(each.data) or float(each.data.max(initial=0)) > MAX_COUNT
    )
    if are_whole(piece.data):
        raise ValueError(
            f"{place(layer)} has a count of {int(piece.data.max()):,}; the limit is {MAX_COUNT:,}. Are these raw counts?"
        )
    refuse_transformed(adata, layer, piece.T.tocsr() if by_column else piece)
    argument = "" if layer is None else f", layer={layer!r}"
    raise ValueError(
        f"{place(layer)} has fractional values. If they are estimated counts (salmon, kallisto, RSEM, ambient "
        f"correction), run `zw.pp.round_counts(adata{argument})` first. If they are normalised, raw counts are "
        f"needed. {where_counts_are(adata)}"
    )


def refuse_transformed(adata: AnnData, layer: str | None, matrix: sparse.csr_array) -> None:
    """Raise if fractional values bear the marks of normalisation."""
    if kind := transformation(matrix):
        raise ValueError(
            f"{place(layer)} looks {kind}, and raw counts are needed. {where_counts_are(adata)} If these are "
            "estimated counts after all, run `zw.pp.round_counts(adata, force=True)`."
        )
