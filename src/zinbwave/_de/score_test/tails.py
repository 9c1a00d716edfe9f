"""Permutation p-values of the statistics that lie far from 0, from histograms of the scores."""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..._matrix import kernels
from ..._numerics.saddlepoint import N_CLASSES, bin_exposures, compute_tails
from ..._runtime.threads import in_parallel
from .block_sums import BlockSummer, BlockSums, ScoreSums
from .hypotheses import Hypotheses
from .statistic import TINY, Regression, Statistic

#: Nearer to 0, the normal distribution serves.
FAR_Z = 1.7
#: In a histogram's units, the least difference between a non-zero's score and the zeros' that counts.
MIN_DISTINCT_SCORE = 0.125
#: Log probabilities this close are equal, as the sides' shares of the variance are estimates.
TIE_TOLERANCE = 0.05


class Pools(NamedTuple):
    """Sets of cells whose scores need a histogram, with an entry for each (set, gene)."""

    sets: np.ndarray
    genes: np.ndarray
    rate: np.ndarray  # that centres the scores
    size: np.ndarray
    detected: np.ndarray
    unit: np.ndarray  # of the histogram: the root of the squared scores for each non-zero
    mean_expected: np.ndarray
    zero_mean: np.ndarray  # of the zeros' scores
    zero_deviation: np.ndarray


class FarTests(NamedTuple):
    """Tests whose tails are needed. The fields are the arguments of `compute_tails`."""

    positions: np.ndarray  # among the results
    z: np.ndarray
    slots: np.ndarray  # indices into `Pools`
    adjustments: np.ndarray
    classes: np.ndarray
    n_cells: np.ndarray
    exposed_squares: np.ndarray


def describe_far_tests(
    hypotheses: Hypotheses,
    statistic: Statistic,
    regression: Regression,
    block_sums: BlockSums,
    set_detected: np.ndarray,
    log_shifts: np.ndarray,
    genes: np.ndarray,
    positions: np.ndarray,
    is_rate_model: bool,
) -> tuple[FarTests, Pools]:
    """Of one job's `genes`. `positions` holds each (comparison, gene)'s index among the results, or -1."""
    tests = np.argwhere((statistic.z > FAR_Z) & (positions >= 0))
    comparisons, columns = far = tests[:, 0], tests[:, 1]
    classes, n_cells = np.zeros((len(tests), N_CLASSES, 3), np.float32), np.empty(len(tests))
    row_starts = np.searchsorted(hypotheses.comparisons.codes, np.arange(len(hypotheses.comparisons) + 1))
    combination = statistic.combination / (np.abs(statistic.combination).max(2, keepdims=True) + TINY)
    exposure = *regression.compute_exposure(combination), statistic.row_variances, hypotheses.row_sizes
    bin_exposures(*exposure, row_starts, np.ascontiguousarray(tests), classes, n_cells)

    sets, columns = hypotheses.pools[comparisons], columns[:, None]
    is_used, is_needed = sets >= 0, np.zeros(set_detected.shape, bool)
    is_needed[np.where(is_used, sets, sets[:, :1]), columns] = True
    slots = np.where(is_used, (np.cumsum(is_needed) - 1).reshape(is_needed.shape)[sets, columns], -1)
    by_set = hypotheses.blocks.by_set
    sums = ScoreSums(*(by_set.sum(values)[is_needed] for values in block_sums.scores))
    rate = sums.observed / sums.expected.clip(TINY) if is_rate_model else np.ones(len(sums.observed))
    pool_sets, pool_columns = np.nonzero(is_needed)
    set_sizes = by_set.sum(hypotheses.blocks.sizes)
    sizes, detected = set_sizes[pool_sets], set_detected[is_needed]
    zero_mean, zero_square = (by_set.sum(values)[is_needed] / sizes for values in block_sums.zero_moments)
    pools = Pools(
        pool_sets,
        genes[pool_columns],
        rate,
        sizes,
        detected,
        np.sqrt(sums.compute_squares(rate) / detected.clip(1)) + 1e-30,
        sums.expected / sizes,
        -rate * zero_mean,
        rate * np.sqrt((zero_square - zero_mean**2).clip(0)),
    )

    adjustments = np.zeros((len(tests), 2, 2))
    adjustments[..., 1] = 1
    if is_used.all():  # move two sets' scores from their own rates to the rate that they share
        shift = np.exp(log_shifts[comparisons] * [0.5, -0.5])
        precision = ScoreSums(*(values[slots] for values in sums)).compute_precision(shift)
        expected = np.vecdot(precision * shift, sums.expected[slots])
        shared_rate = np.vecdot(precision, sums.observed[slots]) / expected.clip(TINY)
        if is_rate_model:
            adjustments[..., 0] = (rate[slots] - shared_rate[:, None] * shift) * pools.mean_expected[slots]
            adjustments[..., 1] = precision
    # Cells in a stratum that holds only one side have no exposure.
    is_complete = np.isclose(hypotheses.n_cells, np.append(set_sizes, 0)[hypotheses.pools].sum(1))
    exposed_squares = np.where(
        is_complete[comparisons], np.inf, hypotheses.comparisons.sum(statistic.row_variances)[far]
    )
    return FarTests(
        positions[far], statistic.z[far], slots, adjustments, classes, n_cells, exposed_squares
    ), pools


def compute_far_quantiles(
    summer: BlockSummer, jobs: list[tuple[FarTests, Pools]]
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return the positions of the batch's far tests, their normal quantiles, and whether both tails count."""
    jobs = [(tests, pools) for tests, pools in jobs if len(tests.z)]
    if not jobs:
        return []
    histograms = _compute_histograms(
        summer, Pools(*map(np.concatenate, zip(*(pools for _, pools in jobs), strict=True)))
    )
    starts = np.cumsum([0, *(len(pools.sets) for _, pools in jobs)])

    def run_job(index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        tests, pools = jobs[index]
        atoms, results = (
            _make_atoms(histograms[starts[index] : starts[index + 1]], pools),
            np.empty((len(tests.z), 3)),
        )
        # Non-zeros that score like zeros do not make an arrangement of the labels more extreme.
        is_distinct = (
            np.abs(atoms[:, 2:, 1] - pools.zero_mean[:, None]) > MIN_DISTINCT_SCORE * pools.unit[:, None]
        )
        n_nonzeros = np.vecdot(np.vecdot(atoms[:, 2:, 0], is_distinct)[tests.slots], tests.slots >= 0)
        compute_tails(tests.z, atoms, *tests[2:], n_nonzeros, results)
        quantiles, min_log_tail, min_opposite_log_tail = results.T
        log_tail = np.maximum(special.log_ndtr(-quantiles.clip(0)), min_log_tail)
        # The other tail counts only if it can hold so small a probability (Blaker 2000).
        return (
            tests.positions,
            -special.ndtri_exp(log_tail).clip(max=0),
            min_opposite_log_tail <= log_tail + TIE_TOLERANCE,
        )

    return list(in_parallel(run_job, range(len(jobs))))


def _compute_histograms(summer: BlockSummer, pools: Pools) -> np.ndarray:
    model, blocks, counts = summer.model, summer.blocks, summer.counts
    cell_arrays, sets = [model.bins.codes, model.scales], pools.sets
    if (sets == blocks.n_sets).all():
        cell_arrays.append(np.zeros((counts.n_cells, 1), np.int32))
        sets = np.zeros_like(sets)
    else:
        counts = counts if blocks.cells is None else counts.take_cells(blocks.cells)
        cell_arrays = [*map(blocks.take_members, cell_arrays), blocks.sets]
    slots = np.full((cell_arrays[2].max() + 1, counts.n_genes), -1, np.int32)
    slots[sets, np.searchsorted(summer.genes, pools.genes)] = np.arange(len(sets))
    standardization = np.column_stack([pools.rate, 1 / pools.unit]).astype(np.float32)
    tables = [summer.gene_folds[summer.genes], summer.terms, slots, standardization]
    shape, visit_keys = (
        (len(kernels.SCORE_EDGES) - 1, len(sets)),
        cell_arrays[2][:, -1] * len(model.bins) + cell_arrays[0],
    )
    return counts.sum_chunks(kernels.add_score_histograms, shape, cell_arrays, tables, np.int32, visit_keys).T


def _make_atoms(histograms: np.ndarray, pools: Pools) -> np.ndarray:
    """(pools x atoms x 2) sizes and scores: two atoms for the zeros, and then one for each pair of bins."""
    centers = (kernels.SCORE_EDGES[1:] + kernels.SCORE_EDGES[:-1]) / 2
    atoms = np.empty((len(histograms), len(centers) // 2 + 2, 2))
    atoms[:, :2, 0] = (pools.size - pools.detected).round()[:, None] / 2
    atoms[:, 0, 1], atoms[:, 1, 1] = (
        pools.zero_mean - pools.zero_deviation,
        pools.zero_mean + pools.zero_deviation,
    )
    lower, upper = histograms[:, ::2], histograms[:, 1::2]
    atoms[:, 2:, 0] = sizes = lower + upper
    atoms[:, 2:, 1] = (lower * centers[::2] + upper * centers[1::2]) / sizes.clip(1) * pools.unit[:, None]
    return atoms
