"""From per-entry derivatives in the predictors to gradients and curvatures in a row's coefficients.

A *term* is a tuple of predictor names: `()` is the log-likelihood, `("mu",)` its gradient in log mu, and
`("mu", "pi")` minus its second derivative in log mu and logit pi.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from ..._numerics.likelihood import EntryTerms
from ..._numerics.linalg import pair_basis, symmetric

LINKS = ("mu", "pi")

type Term = tuple[str, ...]


class Derivatives(NamedTuple):
    """Log-likelihoods with their derivatives, a row each."""

    value: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray


def list_terms(names: Sequence[str], cross_terms: bool = True) -> tuple[Term, ...]:
    pairs = (pair for pair in combinations_with_replacement(names, 2) if cross_terms or pair[0] == pair[1])
    return (), *((name,) for name in names), *pairs


def get_term(entry: EntryTerms, term: Term) -> Any:
    return entry.curvature[term[0], term[1]] if term[1:] else entry.gradient[term[0]] if term else entry.value


def build_basis(designs: Mapping[str, Any], term: Term) -> Any:
    """The matrix by which a term's entries are multiplied, for NumPy or JAX designs."""
    if not term:
        return np.ones((len(designs["mu"]), 1), designs["mu"].dtype)
    if len(term) == 1:
        return designs[term[0]]
    return pair_basis(designs[term[0]], None if term[0] == term[1] else designs[term[1]])


def assemble_derivatives(sums: Mapping[Term, np.ndarray], indices: Mapping[str, np.ndarray]) -> Derivatives:
    """`sums` are the terms times their bases. `indices` locate each predictor's coefficients, and may overlap."""
    n_rows, size = len(sums[()]), max(index.max(initial=-1) for index in indices.values()) + 1
    gradient, curvature = np.zeros((n_rows, size)), np.zeros((n_rows, size, size))
    for term, values in sums.items():
        if len(term) == 1:
            gradient[:, indices[term[0]]] += values
        elif term:
            rows, columns = indices[term[0]], indices[term[1]]
            if term[0] == term[1]:
                curvature[:, rows[:, None], rows] += symmetric(values, len(rows))
            else:
                block = values.reshape(n_rows, len(rows), len(columns))
                curvature[:, rows[:, None], columns] += block
                curvature[:, columns[:, None], rows] += block.mT
    return Derivatives(sums[()][:, 0].astype(float), gradient, curvature)


def reduce_tables(tables: Mapping[Term, np.ndarray], designs: Mapping[str, np.ndarray]) -> dict[Term, Any]:
    """Multiply (rows of `designs` x genes) tables by their bases, for `assemble_derivatives`."""
    return {term: (build_basis(designs, term).T @ table).T for term, table in tables.items()}
