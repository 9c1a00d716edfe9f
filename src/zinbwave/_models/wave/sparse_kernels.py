"""ZINB terms over CSR rows, in single precision.

Entries are copied to a buffer whose rows lie at constant offsets. LLVM can then rule out aliasing, and
vectorises the loops over it, including the polynomial `exp` and `log`.
"""

import numba
import numpy as np
from numpy import float32, int32

from ..._runtime.kernels import FAST_MATH_FLAGS, compile_kernel

TILE = 256
#: Offsets of the buffer's rows: inputs, intermediate values, and the terms in the order of `list_terms`.
COUNT, LOGIT, LOGIT_PI, THETA = (row * TILE for row in range(4))
FRACTION, COMPLEMENT, LOG1P_ODDS, LOG_ZERO, NB_ZERO, ODDS, LOG_ARGUMENT, TERMS = (
    row * TILE for row in range(4, 12)
)
N_GENE_TERMS, N_CELL_TERMS = 10, 5
ZERO, ONE, TWO, LOG_2 = float32(0), float32(1), float32(2), float32(np.log(2))
MAX_LOGIT, MIN_EXPONENT = float32(40), float32(-60)

_inline = numba.njit(fastmath=FAST_MATH_FLAGS, error_model="numpy", forceinline=True)


@_inline
def _exp(x: float32) -> float32:
    x = max(x, MIN_EXPONENT)
    exponent = np.floor(x * float32(1 / LOG_2) + float32(0.5))
    r = x - exponent * LOG_2
    tail = float32(1 / 24) + r * (float32(1 / 120) + r * (float32(1 / 720) + r * float32(1 / 5040)))
    series = ONE + r * (ONE + r * (float32(1 / 2) + r * (float32(1 / 6) + r * tail)))
    return series * int32((int32(exponent) + 127) << 23).view(float32)


@_inline
def _log_ratio(z: float32) -> float32:
    """log((1 + z) / (1 - z)) for |z| <= 1/3."""
    s = z * z
    tail = float32(2 / 7) + s * (float32(2 / 9) + s * (float32(2 / 11) + s * float32(2 / 13)))
    return z * (TWO + s * (float32(2 / 3) + s * (float32(2 / 5) + s * tail)))


@_inline
def _log(x: float32) -> float32:
    bits = float32(x).view(int32)
    exponent = int32(
        int32(bits - 0x3F3504F3) >> 23
    )  # so that the mantissa is within a factor of sqrt(2) of 1
    mantissa = int32(bits - (exponent << 23)).view(float32)
    return float32(exponent) * LOG_2 + _log_ratio((mantissa - ONE) / (mantissa + ONE))


@compile_kernel
def _fill_intermediates(buffer: np.ndarray, size: int) -> None:
    """In several short loops: one long chain of dependent operations would leave the vector units idle."""
    size = min(size, TILE)
    for i in range(size):
        buffer[FRACTION + i] = _exp(-abs(buffer[LOGIT + i]))
        buffer[ODDS + i] = _exp(min(max(buffer[LOGIT_PI + i], -MAX_LOGIT), MAX_LOGIT))
    for i in range(size):
        logit, smaller_odds = buffer[LOGIT + i], buffer[FRACTION + i]
        larger = ONE / (ONE + smaller_odds)
        buffer[FRACTION + i] = larger * (ONE if logit > ZERO else smaller_odds)
        buffer[COMPLEMENT + i] = larger * (smaller_odds if logit > ZERO else ONE)
        buffer[LOG1P_ODDS + i] = _log_ratio(smaller_odds / (TWO + smaller_odds))
        buffer[LOG_ZERO + i] = -buffer[THETA + i] * (max(logit, ZERO) + buffer[LOG1P_ODDS + i])
    for i in range(size):
        buffer[NB_ZERO + i] = _exp(buffer[LOG_ZERO + i])


@_inline
def _compute_terms(buffer: np.ndarray, i: int, baseline: float32, inflated: bool) -> tuple[float32, ...]:
    """Those of `zinb_terms`, after a number whose log completes the value.

    With `baseline` 0 in place of 1, the terms of a zero count are subtracted.
    """
    count, theta, log_zero = buffer[COUNT + i], buffer[THETA + i], buffer[LOG_ZERO + i]
    fraction, complement, nb_zero = buffer[FRACTION + i], buffer[COMPLEMENT + i], buffer[NB_ZERO + i]
    odds = buffer[ODDS + i] * (ONE if inflated else ZERO)
    # How often the entry counts as a certain NB draw, and as a zero from the mixture: 1, 0 or -1 times.
    n_certain = (ONE if count > ZERO else ZERO) if inflated else baseline
    n_mixed = baseline - n_certain
    mixture = odds + nb_zero if n_mixed != ZERO else ONE
    reciprocal = ONE / (mixture * (ONE + odds))
    not_pi, per_mixture = mixture * reciprocal, (ONE + odds) * reciprocal
    weight, excess, pi = nb_zero * per_mixture, n_mixed * odds * per_mixture, baseline * odds * not_pi
    n_nb, missing = n_certain + n_mixed * weight, weight * excess

    zero_in_mu = -theta * fraction
    zero_in_theta = log_zero - zero_in_mu
    score = count * complement + n_nb * zero_in_mu
    curvature = (count + n_nb * theta) * fraction * complement
    return (
        mixture * not_pi if baseline > ZERO else per_mixture,
        count * (min(buffer[LOGIT + i], ZERO) - buffer[LOG1P_ODDS + i]) + n_certain * log_zero,
        score,
        excess - pi,
        n_nb * log_zero - score,
        curvature - missing * zero_in_mu * zero_in_mu,
        missing * zero_in_mu,
        -score * fraction - missing * zero_in_mu * zero_in_theta,
        pi * not_pi - missing,
        missing * zero_in_theta,
        curvature - n_nb * (zero_in_theta - zero_in_mu) - missing * zero_in_theta * zero_in_theta,
    )


@compile_kernel
def _add_cell_terms(
    buffer: np.ndarray, size: int, baseline: float32, inflated: bool, out: np.ndarray
) -> None:
    _fill_intermediates(buffer, size)
    mu = pi = mu_mu = mu_pi = pi_pi = ZERO
    for i in range(min(size, TILE)):
        terms = _compute_terms(buffer, i, baseline, inflated)
        mu, pi = mu + terms[2], pi + terms[3]
        mu_mu, mu_pi, pi_pi = mu_mu + terms[5], mu_pi + terms[6], pi_pi + terms[8]
    out[0], out[1] = out[0] + mu, out[1] + pi
    out[2], out[3], out[4] = out[2] + mu_mu, out[3] + mu_pi, out[4] + pi_pi


@compile_kernel
def _store_gene_terms(buffer: np.ndarray, size: int, baseline: float32, inflated: bool) -> None:
    _fill_intermediates(buffer, size)
    for i in range(min(size, TILE)):
        (
            buffer[LOG_ARGUMENT + i],
            buffer[TERMS + i],
            buffer[TERMS + TILE + i],
            buffer[TERMS + 2 * TILE + i],
            buffer[TERMS + 3 * TILE + i],
            buffer[TERMS + 4 * TILE + i],
            buffer[TERMS + 5 * TILE + i],
            buffer[TERMS + 6 * TILE + i],
            buffer[TERMS + 7 * TILE + i],
            buffer[TERMS + 8 * TILE + i],
            buffer[TERMS + 9 * TILE + i],
        ) = _compute_terms(buffer, i, baseline, inflated)
    for i in range(min(size, TILE)):
        buffer[TERMS + i] += _log(buffer[LOG_ARGUMENT + i])


@compile_kernel
def sum_terms(
    rows: tuple[np.ndarray, np.ndarray, np.ndarray],
    cells: np.ndarray,
    strata: np.ndarray,
    genes: np.ndarray,
    theta: np.ndarray,
    inflated: bool,
    cell_sums: np.ndarray,
    dense_sums: np.ndarray,
    sparse_sums: np.ndarray,
) -> None:
    """Add to (cells x 5) `cell_sums` or, if that is empty, to the genes' sums.

    `rows` is CSR's (indptr, indices, data). `cells` is (cells x 3): the intercepts of log mu and logit pi, and a
    multiplier of the dense sums. `genes` is (strata x 2 x genes): log(mu / theta) and logit pi at zero intercepts.
    The leading genes are evaluated in every cell, into (strata x 10 x genes) `dense_sums`. The others are evaluated
    at non-zeros only, minus the terms of a zero, into (strata x genes x 10) `sparse_sums`.
    """
    indptr, indices, data = rows
    n_dense, by_cell = dense_sums.shape[2], len(cell_sums) > 0
    buffer = np.zeros(TERMS + N_GENE_TERMS * TILE, float32)
    dense_counts = np.zeros(n_dense + 1, float32)
    sparse_counts, sparse_genes = np.empty(len(theta) + 1, float32), np.empty(len(theta) + 1, np.uint32)
    for cell in range(len(cells)):
        log_depth, logit_dropout, mass = cells[cell, 0], cells[cell, 1], cells[cell, 2]
        stratum = strata[cell]
        logit, logit_pi = genes[stratum, 0], genes[stratum, 1]
        dense_counts.fill(0)
        n_sparse = 0
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):  # branch-free partition
            gene = np.uint32(indices[entry])
            dense_counts[np.uint32(min(gene, n_dense))] = sparse_counts[np.uint64(n_sparse)] = data[entry]
            sparse_genes[np.uint64(n_sparse)] = gene
            n_sparse += gene >= n_dense

        for start in range(0, n_dense, TILE):
            size = min(TILE, n_dense - start)
            for i in range(size):
                column = np.uint64(start + i)
                buffer[COUNT + i], buffer[THETA + i] = dense_counts[column], theta[column]
                buffer[LOGIT + i] = logit[column] + log_depth
                buffer[LOGIT_PI + i] = logit_pi[column] + logit_dropout
            if by_cell:
                _add_cell_terms(buffer, size, ONE, inflated, cell_sums[cell])
                continue
            _store_gene_terms(buffer, size, ONE, inflated)
            for term in range(N_GENE_TERMS):
                for i in range(size):
                    dense_sums[stratum, term, np.uint64(start + i)] += mass * buffer[TERMS + term * TILE + i]

        for start in range(0, n_sparse, TILE):
            size = min(TILE, n_sparse - start)
            for i in range(size):
                gene = sparse_genes[np.uint64(start + i)]
                buffer[COUNT + i], buffer[THETA + i] = sparse_counts[np.uint64(start + i)], theta[gene]
                buffer[LOGIT + i] = logit[gene] + log_depth
                buffer[LOGIT_PI + i] = logit_pi[gene] + logit_dropout
            if by_cell:
                _add_cell_terms(buffer, size, ZERO, inflated, cell_sums[cell])
                continue
            _store_gene_terms(buffer, size, ZERO, inflated)
            table = sparse_sums[stratum]
            for i in range(size):
                row = np.uint64(sparse_genes[np.uint64(start + i)] - n_dense)
                for term in range(N_GENE_TERMS):
                    table[row, term] += buffer[TERMS + term * TILE + i]
