"""The tail of a sum of scores times resampled exposures, by a saddlepoint approximation.

Each cell keeps its score x, and draws an exposure from one distribution, given that the exposures add up to zero. With a
distribution of two values, that is a permutation of two groups' labels. If k is the exposure's cumulant generating
function, then K(t, s) = sum(k(t x + s)) is that of the sum and of the exposures' total. The tail beyond z has the normal
quantile w + log(u / w) / w, where w^2 = -2 min(K - t z) and u = t sqrt(det K'' / n) at that minimum (Skovgaard 1987).
"""

from math import exp, lgamma, log, log1p, sqrt

import numpy as np
from numpy import ndarray as Array

from .._runtime.kernels import compile_kernel

#: Where exposures are cut into classes, in standard deviations. The class between the two zeros holds exact zeros.
EXPOSURE_EDGES = np.array([-4.0, -2.0, -1.0, 0.0, 0.0, 1.0, 2.0, 4.0])
N_CLASSES, ZERO_CLASS = len(EXPOSURE_EDGES) + 1, 4
MAX_STEPS = 60
#: Newton's method takes its last step, unchecked, once that promises less than this of the log probability.
GAIN_TOLERANCE = 1e-3
#: At the edge of the sum's range, u / w has no limit.
MIN_CORRECTION = 0.3


@compile_kernel
def bin_exposures(
    means: Array,
    variances: Array,
    masses: Array,
    sizes: Array,
    row_starts: Array,
    tests: Array,
    classes: Array,
    n_cells: Array,
) -> None:
    """Summarise the exposures of each (comparison, gene) in `tests`, from (rows x genes) arrays.

    `classes` gets each class's sums of mass times the powers 0, 1 and 2 of the centred exposure. `n_cells` gets the
    number of cells that must draw from them: a side of shallow cells holds little mass, but must be drawn in full.
    """
    for test in range(len(tests)):
        start, stop, gene = row_starts[tests[test, 0]], row_starts[tests[test, 0] + 1], tests[test, 1]
        total = first = second = 0.0
        for row in range(start, stop):
            total += masses[row, gene]
            first += masses[row, gene] * means[row, gene]
            second += masses[row, gene] * (means[row, gene] ** 2 + variances[row, gene])
        center = first / total
        unit = sqrt(max(second / total - center**2, 1e-300))
        high_mass = high_size = size = 0.0
        for row in range(start, stop):
            value, mass, index = (means[row, gene] - center) / unit, masses[row, gene] / total, 0
            for edge in EXPOSURE_EDGES:
                index += value > edge
            classes[test, index, 0] += mass
            classes[test, index, 1] += mass * value
            classes[test, index, 2] += mass * (value**2 + variances[row, gene] / unit**2)
            high_mass, high_size = high_mass + mass * (value > 0), high_size + sizes[row] * (value > 0)
            size += sizes[row]
        n_cells[test] = max(high_size / max(high_mass, 1e-9), (size - high_size) / max(1 - high_mass, 1e-9))


@compile_kernel
def compute_tails(
    z: Array,
    atoms: Array,
    slots: Array,
    adjustments: Array,
    classes: Array,
    n_cells: Array,
    exposed_squares: Array,
    n_nonzeros: Array,
    results: Array,
) -> None:
    """Set `results` to the normal quantile of the tail beyond each positive `z`, and the least log probability of each tail.

    A test's scores are the (size, score) `atoms` of its `slots`; a slot of -1 is skipped. With
    `offset, factor` from `adjustments`, an atom scores `factor * (score + offset)`. Its exposure is drawn from
    the `classes` of `bin_exposures`, or is 0 for the fraction of the squared scores beyond `exposed_squares`.
    """
    scores, exposures = np.empty((2 * atoms.shape[1] + 1, 2)), np.empty((N_CLASSES, 4))
    for test in range(len(z)):
        n_scores, size, total, squares = 0, 0.0, 0.0, 0.0
        for side in range(2):
            slot, offset, factor = slots[test, side], adjustments[test, side, 0], adjustments[test, side, 1]
            for atom in range(atoms.shape[1] if slot >= 0 else 0):
                count = atoms[slot, atom, 0]
                if count > 0:
                    score = factor * (atoms[slot, atom, 1] + offset)
                    scores[n_scores, 0], scores[n_scores, 1] = count, score
                    n_scores += 1
                    size, total, squares = size + count, total + count * score, squares + count * score**2
        squares = max(squares - total**2 / size, 1e-200)
        exposed = min(max(exposed_squares[test] / squares, 1e-6), 1.0)
        n_drawn, score_skew = max(n_cells[test] / exposed, size), 0.0
        for atom in range(n_scores):
            scores[atom, 1] = (scores[atom, 1] - total / size) / sqrt(squares)
            score_skew += scores[atom, 0] * scores[atom, 1] ** 3
        if n_drawn > size + 1e-6:
            scores[n_scores, 0], scores[n_scores, 1] = n_drawn - size, 0.0
            n_scores += 1

        n_exposures, exposure_skew = 0, 0.0
        for index in range(N_CLASSES):
            mass = 1 - exposed if index == ZERO_CLASS else exposed * classes[test, index, 0]
            if mass > 0:
                divisor = max(classes[test, index, 0], 1e-30)
                mean = classes[test, index, 1] / divisor
                variance = max(classes[test, index, 2] / divisor - mean**2, 0.0) / exposed
                mean /= sqrt(exposed)
                exposures[n_exposures, 0], exposures[n_exposures, 1] = log(mass), mean
                exposures[n_exposures, 2], exposures[n_exposures, 3] = variance, max(mass * n_drawn, 1.0)
                n_exposures += 1
                exposure_skew += mass * mean * (mean**2 + 3 * variance)

        results[test, 1] = _compute_extreme_log_probability(exposures, n_exposures - 1, -1, n_nonzeros[test])
        results[test, 2] = _compute_extreme_log_probability(exposures, 0, n_exposures, n_nonzeros[test])
        max_root, skew = sqrt(-2 * results[test, 1]) + 2, max(score_skew * exposure_skew, 1e-9)
        results[test, 0] = _solve_saddlepoint(
            z[test], scores, n_scores, exposures, n_exposures, n_drawn, skew, max_root
        )


@compile_kernel
def _compute_extreme_log_probability(exposures: Array, start: int, stop: int, n_nonzeros: float) -> float:
    """The exact log probability that the non-zeros fill the exposure's classes in order, from class `start`."""
    log_probability = size = n_drawn = 0.0
    for index in range(start, stop, 1 if stop > start else -1):
        class_size = exposures[index, 3]
        count = min(n_nonzeros - n_drawn, class_size)
        if count > 0:
            log_probability += lgamma(class_size + 1) - lgamma(class_size - count + 1)
        size, n_drawn = size + class_size, n_drawn + count
    return min(log_probability - lgamma(size + 1) + lgamma(size - n_drawn + 1), 0.0)


@compile_kernel
def _solve_saddlepoint(
    z: float,
    scores: Array,
    n_scores: int,
    exposures: Array,
    n_exposures: int,
    n_cells: float,
    skew: float,
    max_root: float,
) -> float:
    """Minimise K(t, s) - t z by damped Newton steps. The search ends early once w exceeds `max_root`."""
    t = s = value = 0.0
    # The first step would be exact for a Poisson distribution of this skew.
    step_t, step_s, max_step, damping = z, 0.0, log1p(z * skew) / skew, 1.0
    gain, determinant = z * z / 2, n_cells
    for _ in range(MAX_STEPS):
        length = damping * max_step / max(abs(step_t), max_step)
        trial_t, trial_s = t + length * step_t, s + length * step_s
        trial, by_t, by_s, by_tt, by_ts, by_ss = -trial_t * z, -z, 0.0, 0.0, 0.0, 0.0
        for atom in range(n_scores):
            count, score = scores[atom, 0], scores[atom, 1]
            tilt, top, total, first, second = trial_t * score + trial_s, 0.0, 0.0, 0.0, 0.0
            for index in range(
                n_exposures
            ):  # a running log-sum-exp, which takes one exp less than it has terms
                mean = exposures[index, 1] + tilt * exposures[index, 2]
                exponent = exposures[index, 0] + (mean + exposures[index, 1]) * tilt / 2
                weight = exp(-abs(exponent - top)) if index else 0.0
                if not index or exponent > top:
                    total, first, second = total * weight, first * weight, second * weight
                    top, weight = exponent, 1.0
                total, first = total + weight, first + weight * mean
                second += weight * (mean * mean + exposures[index, 2])
            first, second = first / total, second / total
            variance = max(second - first * first, 0.0)
            trial += count * (top + log(total))
            by_t, by_s = by_t + count * score * first, by_s + count * first
            by_tt, by_ts = by_tt + count * score * score * variance, by_ts + count * score * variance
            by_ss += count * variance
        if not trial < value:
            damping /= 4
            continue
        t, s, value, max_step, damping = trial_t, trial_s, trial, 2 * trial_t, min(4 * damping, 1.0)
        determinant = max(by_tt * by_ss - by_ts**2, 1e-12 * by_tt * by_ss + 1e-200)
        step_t, step_s = (
            (by_ts * by_s - by_ss * by_t) / determinant,
            (by_ts * by_t - by_tt * by_s) / determinant,
        )
        gain = -(step_t * by_t + step_s * by_s) / 2
        if gain <= GAIN_TOLERANCE or -2 * value > max_root**2:
            break
    if gain <= GAIN_TOLERANCE:
        t, value = t + step_t, value - gain
    root = sqrt(max(-2 * value, 1e-12))
    return root + log(max(t * sqrt(determinant / n_cells) / root, MIN_CORRECTION)) / root
