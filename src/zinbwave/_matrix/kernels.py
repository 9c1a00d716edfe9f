"""The loops over the non-zeros of a `Chunk`.

Each kernel takes the chunk's five arrays, then arrays with a row for each of its cells, then tables that all cells share,
and last the table that it adds to. Indices are cast to unsigned integers, which spares numba's test for negative ones.
"""

import numpy as np
from numpy import float32, uint32, uint64
from numpy import ndarray as Array

from .._runtime.kernels import compile_kernel

MAX_COUNT = 2**31 - 1
#: The fields of `add_scores`. The next three are those of weighted zeros; sums by covariate follow the last.
DETECTED, TOTAL, OBSERVED, OBSERVED_SQUARES, CROSS_PRODUCTS = np.arange(5, dtype=uint64)
EXPECTED_GAIN, EXPECTED_SQUARES_GAIN, WEIGHT_GAIN = np.arange(5, 8, dtype=uint64)
#: Normalised expression is binned with two to this power bins for each doubling.
EXPRESSION_BITS = 4
#: The edges of the histogram bins of standardised scores. The first and last bins also take all scores beyond them.
SCORE_EDGES = np.r_[
    -4:-2:1,
    -2:-1:0.5,
    -1:-0.25:0.25,
    -0.25:0.5:0.125,
    0.5:2:0.25,
    2,
    2.5,
    3,
    3.5,
    4,
    5,
    6.5,
    8.5,
    11,
    15,
    21,
    30,
    45,
    64,
]
#: The bin of each multiple of 1/8, from the first edge.
_SCORE_BINS = (np.searchsorted(SCORE_EDGES, np.arange(-4, 64, 0.125), "right") - 1).astype(np.uint8)


@compile_kernel
def add_margins(
    indptr: Array, indices: Array, data: Array, rows: Array, columns: Array, cell_totals: Array, sums: Array
) -> int:
    """Set `cell_totals`, and add each gene's number of non-zeros and its total to the (genes x 2) `sums`.

    Returns the number of entries that are out of order, or are not whole numbers from 1 to `MAX_COUNT`.
    """
    n_irregular = 0
    for cell in range(len(rows)):
        start, stop, total = uint64(indptr[rows[cell]]), uint64(indptr[rows[cell] + 1]), 0.0
        for entry in range(start, stop):
            n_irregular += not (
                (data[entry] >= 1) & (data[entry] <= MAX_COUNT) & (data[entry] == np.floor(data[entry]))
            )
        for entry in range(start + uint64(1), stop):
            n_irregular += indices[entry] <= indices[entry - uint64(1)]
        for entry in range(start, stop):
            index, count = columns[uint32(indices[entry])], np.float64(data[entry])
            if index >= 0:
                total += count
                sums[uint32(index), 0] += 1
                sums[uint32(index), 1] += count
        cell_totals[cell] = total
    return n_irregular


@compile_kernel
def multiply_rows(
    indptr: Array, indices: Array, data: Array, rows: Array, vector: Array, products: Array
) -> None:
    """Set `products` to each cell's dot product with a `vector` over the stored columns."""
    for cell in range(len(rows)):
        total = 0.0
        for entry in range(uint64(indptr[rows[cell]]), uint64(indptr[rows[cell] + 1])):
            total += data[entry] * vector[uint32(indices[entry])]
        products[cell] = total


@compile_kernel
def copy_entries(
    indptr: Array,
    indices: Array,
    data: Array,
    rows: Array,
    columns: Array,
    new_indptr: Array,
    new_indices: Array,
    new_data: Array,
) -> None:
    """Write the selected rows and columns as CSR arrays."""
    size = 0
    for cell in range(len(rows)):
        for entry in range(uint64(indptr[rows[cell]]), uint64(indptr[rows[cell] + 1])):
            gene = columns[uint32(indices[entry])]
            new_indices[size], new_data[size] = gene, data[entry]
            size += gene >= 0
        new_indptr[cell + 1] = size


@compile_kernel
def add_moments(
    indptr: Array,
    indices: Array,
    data: Array,
    rows: Array,
    columns: Array,
    codes: Array,
    scales: Array,
    sums: Array,
) -> None:
    """Add 1 and each non-zero count to (codes x genes x fields) `sums`.

    Two more fields, if present, take its square and its product with the cell's scale.
    """
    has_squares = sums.shape[2] > 2
    for cell in range(len(rows)):
        code_sums, scale = sums[codes[cell]], scales[cell]
        for entry in range(uint64(indptr[rows[cell]]), uint64(indptr[rows[cell] + 1])):
            index = columns[uint32(indices[entry])]
            if index >= 0:
                gene, count = uint32(index), np.float64(data[entry])
                code_sums[gene, 0] += 1
                code_sums[gene, 1] += count
                if has_squares:
                    code_sums[gene, 2] += count * count
                    code_sums[gene, 3] += count * scale


@compile_kernel
def add_scores(
    indptr: Array,
    indices: Array,
    data: Array,
    rows: Array,
    columns: Array,
    bins: Array,
    scales: Array,
    blocks: Array,
    covariates: Array,
    folds: Array,
    terms: Array,
    sums: Array,
) -> None:
    """Add the non-zeros' terms of a score to (blocks x genes x fields) `sums`.

    A non-zero's score is `observed - expected`, where `observed = terms[bin, gene, 0] * count` and
    `expected = terms[bin, gene, 1] * scale`. If zeros are weighted, `terms[bin, gene, 2:]` hold a zero's expected
    term and its weight, and the "gain" fields correct sums in which every cell was taken for a zero.
    A cell's block is `blocks[cell, folds[gene]]`.
    """
    is_weighted, has_folds, n_covariates = (
        terms.shape[2] > 2,
        blocks.shape[1] > 1,
        uint64(covariates.shape[1]),
    )
    # Flat indices, and a loop of its own for the fields that few tests need, save a third of the time.
    n_genes, n_fields, n_terms = uint64(sums.shape[1]), uint64(sums.shape[2]), uint64(terms.shape[2])
    flat, one = sums.reshape(-1), uint64(1)
    for cell in range(len(rows)):
        bin_terms, scale, first_block = (
            terms[bins[cell]].reshape(-1),
            scales[cell],
            uint64(blocks[cell, 0]) * n_genes,
        )
        first, last = uint64(indptr[rows[cell]]), uint64(indptr[rows[cell] + 1])
        for entry in range(first, last):
            index = columns[uint32(indices[entry])]
            if index >= 0:
                gene, count = uint64(index), np.float64(data[entry])
                start = (
                    (uint64(blocks[cell, folds[gene]]) * n_genes if has_folds else first_block) + gene
                ) * n_fields
                observed = bin_terms[gene * n_terms] * count
                flat[start + DETECTED] += 1
                flat[start + TOTAL] += count
                flat[start + OBSERVED] += observed
                flat[start + OBSERVED_SQUARES] += observed * observed
                flat[start + CROSS_PRODUCTS] += observed * bin_terms[gene * n_terms + one] * scale
        for entry in range(first, last if is_weighted or n_covariates else first):
            index = columns[uint32(indices[entry])]
            if index >= 0:
                gene = uint64(index)
                start = (uint64(blocks[cell, folds[gene]]) * n_genes + gene) * n_fields
                gain = terms[bins[cell], gene, 0] * np.float64(data[entry])
                if is_weighted:
                    expected, if_zero = terms[bins[cell], gene, 1] * scale, terms[bins[cell], gene, 2] * scale
                    flat[start + EXPECTED_GAIN] += expected - if_zero
                    flat[start + EXPECTED_SQUARES_GAIN] += expected * expected - if_zero * if_zero
                    flat[start + WEIGHT_GAIN] += 1 - terms[bins[cell], gene, 3]
                    gain -= expected - if_zero
                for column in range(n_covariates):
                    flat[start + n_fields - n_covariates + column] += gain * covariates[cell, column]


@compile_kernel
def add_score_histograms(
    indptr: Array,
    indices: Array,
    data: Array,
    rows: Array,
    columns: Array,
    bins: Array,
    scales: Array,
    pools: Array,
    folds: Array,
    terms: Array,
    slots: Array,
    standardization: Array,
    histograms: Array,
) -> None:
    """Count the non-zeros in (bins x slots) `histograms` of their standardised scores.

    A cell adds to `slots[pools[cell, folds[gene]], gene]`, unless that is -1. With `rate, inverse_unit` from the
    slot's row of `standardization`, the standardised score is `(observed - rate * expected) * inverse_unit`.
    """
    has_folds, n_slots, flat = pools.shape[1] > 1, uint64(len(standardization)), histograms.reshape(-1)
    # Short loops over a row keep more loads in flight than one long loop, and take half its time.
    row_slots, row_steps = np.empty(len(columns), np.int32), np.empty(len(columns), float32)
    for cell in range(len(rows)):
        bin_terms, scale, first_pool = terms[bins[cell]], float32(scales[cell]), pools[cell, 0]
        start = uint64(indptr[rows[cell]])
        size = uint64(indptr[rows[cell] + 1]) - start
        for entry in range(size):
            index = columns[uint32(indices[start + entry])]
            gene = uint32(max(index, 0))
            slot = slots[uint32(pools[cell, folds[gene]] if has_folds else first_pool), gene]
            rate, inverse_unit = (
                standardization[uint32(max(slot, 0)), 0],
                standardization[uint32(max(slot, 0)), 1],
            )
            score = bin_terms[gene, 0] * float32(data[start + entry]) - rate * bin_terms[gene, 1] * scale
            row_slots[entry], row_steps[entry] = slot if index >= 0 else -1, score * inverse_unit
        for entry in range(size):
            step = float32(8) * (row_steps[entry] - float32(SCORE_EDGES[0]))
            row_steps[entry] = min(step, float32(len(_SCORE_BINS) - 1)) if step > 0 else 0
        for entry in range(size):
            if row_slots[entry] >= 0:
                score_bin = uint64(_SCORE_BINS[uint32(np.int32(row_steps[entry]))])
                flat[score_bin * n_slots + uint64(row_slots[entry])] += 1


@compile_kernel
def add_expression_histograms(
    indptr: Array, indices: Array, data: Array, rows: Array, columns: Array, factors: Array, histograms: Array
) -> None:
    """Count the non-zeros in (bins x genes) `histograms`. See `_find_expression_bin`."""
    for cell in range(len(rows)):
        for entry in range(uint64(indptr[rows[cell]]), uint64(indptr[rows[cell] + 1])):
            index = columns[uint32(indices[entry])]
            if index >= 0:
                histograms[
                    _find_expression_bin(data[entry], factors[cell], len(histograms)), uint32(index)
                ] += 1


@compile_kernel
def add_ranks(
    indptr: Array,
    indices: Array,
    data: Array,
    rows: Array,
    columns: Array,
    codes: Array,
    factors: Array,
    ranks: Array,
    sums: Array,
) -> None:
    """Add each non-zero's entry of the (bins x genes) `ranks` to (codes x genes) `sums`."""
    for cell in range(len(rows)):
        code_sums = sums[codes[cell]]
        for entry in range(uint64(indptr[rows[cell]]), uint64(indptr[rows[cell] + 1])):
            index = columns[uint32(indices[entry])]
            if index >= 0:
                gene = uint32(index)
                code_sums[gene] += ranks[_find_expression_bin(data[entry], factors[cell], len(ranks)), gene]


@compile_kernel
def _find_expression_bin(count: float, factor: float, n_bins: int) -> uint64:
    """The bin of `count * factor`, which is at least 1: its exponent, and the leading bits of its mantissa."""
    bits = float32(float32(count) * factor).view(uint32) - uint32(127 << 23)
    return min(uint64(bits >> uint32(23 - EXPRESSION_BITS)), uint64(n_bins - 1))
