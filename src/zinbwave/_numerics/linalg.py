"""Elimination on stacks of small symmetric matrices, vectorised across the stack."""

from typing import NamedTuple

import numpy as np

#: A pivot this small, against its diagonal entry, marks a direction without information.
SINGULAR = 1e-11


class Elimination(NamedTuple):
    """The solution of a stack of systems, and what was met on the way."""

    solution: np.ndarray
    pivots: np.ndarray  # 0 in directions that were dropped
    exact: np.ndarray  # no pivot had to be changed


def eliminate(matrices: np.ndarray, vectors: np.ndarray, limits: np.ndarray | float = np.inf) -> Elimination:
    """Solve `matrices @ x = vectors` by an LDL' factorisation that cannot fail.

    Singular directions are dropped. A pivot is made positive, and raised until its own part
    of the solution is within `limits`. For a Hessian and a gradient, x is then an ascent step
    that is Newton's own wherever that is short, and that a flat direction cannot blow up.
    """
    size = vectors.shape[1]
    # With the stack as the last axis, every operation below runs over contiguous memory.
    work, right = matrices.transpose(1, 2, 0).copy(), vectors.T.copy()
    bounds = np.broadcast_to(limits, vectors.shape).T
    floors = SINGULAR * np.abs(np.einsum("kkr->kr", work))
    pivots, exact = np.zeros_like(right), np.ones(len(vectors), bool)
    for k in range(size):
        found = work[k, k]
        least = np.abs(right[k]) / bounds[k]
        informative = np.maximum(np.abs(found), least) > floors[k]
        pivots[k] = np.where(informative, np.maximum(np.abs(found), least), 0.0)
        exact &= ~informative | (pivots[k] == found)
        inverse = np.divide(1.0, pivots[k], out=np.zeros_like(found), where=informative)
        multipliers = work[k, k + 1 :] * inverse
        for below, multiplier in enumerate(multipliers, k + 1):
            work[below, below:] -= multiplier * work[k, below:]
        right[k + 1 :] -= multipliers * right[k]
        right[k] *= inverse
        work[k, k + 1 :] = multipliers
    for k in range(size - 2, -1, -1):
        right[k] -= (work[k, k + 1 :] * right[k + 1 :]).sum(0)
    return Elimination(right.T, pivots.T, exact)


def weighted_solution(design: np.ndarray, weights: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Solve `X' W X b = vectors` for each row of (rows x columns) weights, where X is (columns x k)."""
    gram = symmetric(weights @ pair_basis(design), design.shape[1])
    return eliminate(gram, np.broadcast_to(vectors, gram.shape[:2])).solution


def log_determinant(matrices: np.ndarray) -> np.ndarray:
    """Over the directions that hold information."""
    pivots = eliminate(matrices, np.zeros(matrices.shape[:2])).pivots
    return np.log(np.where(pivots > 0, pivots, 1.0)).sum(1)


def inverse_form(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """v' M^-1 v for each matrix: the variance of a contrast, or twice a Newton step's gain."""
    vectors = np.broadcast_to(vectors, matrices.shape[:2])
    return (eliminate(matrices, vectors).solution * vectors).sum(1)


def contrast_covariance(information: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """C M^-1 C' for each matrix. It is huge where the contrast has no information."""
    identity = np.eye(contrast.shape[-1])
    return contrast @ np.linalg.solve(information * (1 + SINGULAR * identity) + 1e-30 * identity, contrast.mT)


def standard_errors(covariance: np.ndarray) -> np.ndarray:
    return np.sqrt(np.abs(np.einsum("rkk->rk", covariance)))


def pair_basis(left: np.ndarray, right: np.ndarray | None = None) -> np.ndarray:
    """The basis that turns per-entry curvatures into Hessians: all products of two designs' columns.

    With one design, only the upper triangle; `symmetric` unfolds the sums.
    """
    if right is not None:
        return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)
    first, second = np.triu_indices(left.shape[1])
    return left[:, first] * left[:, second]


def symmetric(triangles: np.ndarray, size: int) -> np.ndarray:
    position = np.zeros((size, size), int)
    first, second = np.triu_indices(size)
    position[first, second] = position[second, first] = np.arange(len(first))
    return triangles[..., position]
