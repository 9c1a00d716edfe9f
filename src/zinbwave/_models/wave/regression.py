"""One ZINB regression for each row of a matrix: a gene across cells, or a cell across genes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import numpy as np

from ..._matrix.blocks import Blocks, Terms
from ..._matrix.sources import SparseSource
from ..._numerics.likelihood import EntryTerms, linear_predictor, zinb_terms
from ..._numerics.newton import Evaluation
from ..._numerics.strata import Strata
from ..._runtime.settings import check_fits
from .derivatives import LINKS, Term, assemble_derivatives, build_basis, get_term, list_terms
from .levels import LevelEffects, Levels
from .sparse_genes import BasesOf, SparseGenes, Summing

ROUNDING = 1e-7  # of a sum in single precision
#: With so many cells and so few non-zeros, sums are interpolated, at a cost that follows the non-zeros.
MIN_SPARSE_CELLS, MAX_SPARSE_DENSITY = 10_000, 0.3


@dataclass(frozen=True)
class Predictor:
    """`parameters[:, index] @ design.T + row_offset @ column_offset.T`, plus any effects of `levels`."""

    design: np.ndarray
    index: np.ndarray
    row_offset: np.ndarray
    column_offset: np.ndarray
    levels: Levels | None = None

    def of_rows(self, rows: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        return np.hstack([parameters[:, self.index], self.row_offset[rows]])

    def of_columns(self) -> np.ndarray:
        return np.hstack([self.design, self.column_offset])

    def of_strata(self, strata: Strata) -> Predictor:
        """For genes: at the mean of each stratum of cells. The cells of one should share their level."""
        levels = None if self.levels is None else self.levels.subset(strata.first, slice(None))
        design, offset = strata.means(self.design), strata.means(self.column_offset)
        return replace(self, design=design, column_offset=offset, levels=levels)

    def of_genes(self, genes: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """The (genes x cells) values themselves, if the rows are genes."""
        values = self.of_rows(genes, parameters) @ self.of_columns().T
        return (
            values if self.levels is None else values + self.levels.effects[genes].take(self.levels.codes, 1)
        )

    def mean_offset(self) -> np.ndarray:
        """Each column's, over the rows that were fitted."""
        return self.column_offset @ np.nanmean(self.row_offset, 0)


class ZinbRegression:
    """Ridge-penalised ZINB log-likelihoods of the rows; with one predictor, NB ones.

    If rows are genes, give the `gammas` of their histogram: log theta is then the last column of the
    parameters, and the values are whole log-likelihoods. If rows are cells, give the genes'
    `column_log_theta`: the values then lack the gamma functions, which do not depend on a cell.
    """

    def __init__(
        self,
        counts: SparseSource,
        predictors: Sequence[Predictor],
        ridge: np.ndarray,
        *,
        gammas: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
        column_log_theta: np.ndarray | None = None,
    ) -> None:
        self.predictors, self.ridge, self._gammas = predictors, ridge, gammas
        self._counts, self._column_log_theta = counts, column_log_theta
        self._n_columns = counts.shape[1]
        self._index = {name: link.index for name, link in zip(LINKS, predictors, strict=False)}
        if gammas is not None:
            self._index["theta"] = np.array([len(ridge)])
            _check_size(counts.shape[0], 0, len(ridge) + 1)
        self._terms = list_terms(tuple(self._index))
        derivatives = _Derivatives(self._terms)

        self._sparse_genes = None
        is_sparse = counts.matrix.nnz <= MAX_SPARSE_DENSITY * np.prod(counts.shape)
        # Pooling runs on the host, so an accelerator that can hold the counts visits them all.
        is_pooled = self._n_columns >= MIN_SPARSE_CELLS and is_sparse and not counts.stays_on_device
        if gammas is not None and is_pooled and all(link.levels is None for link in predictors):
            regressors = [(link.design, link.column_offset) for link in predictors]
            self._sparse_genes = SparseGenes.of(counts.matrix, regressors)
        self._derivative_sums = self._summing(derivatives, derivatives.build_bases, self._sparse_genes)

        self.scale = np.full(len(ridge), 1e-3)
        for link in predictors:
            self.scale[link.index] = np.maximum(self.scale[link.index], np.abs(link.design).max(0))

    def evaluate(self, rows: np.ndarray, parameters: np.ndarray) -> Evaluation:
        sums = self._derivative_sums(rows, self._of_rows(rows, parameters))
        value, gradient, curvature = assemble_derivatives(
            dict(zip(self._terms, sums, strict=True)), self._index
        )
        resolution = ROUNDING * (np.abs(value) + self._n_columns)
        if self._gammas is not None:
            gamma = self._gammas(rows, parameters[:, -1])
            value += gamma[:, 0]
            gradient[:, -1] += gamma[:, 1]
            curvature[:, -1, -1] += gamma[:, 2]
        ridged = np.arange(len(self.ridge))
        value -= parameters[:, ridged] ** 2 @ self.ridge / 2
        gradient[:, ridged] -= parameters[:, ridged] * self.ridge
        curvature[:, ridged, ridged] += self.ridge
        return Evaluation(value, gradient, curvature, resolution)

    def sums(
        self, terms: Terms, rows: np.ndarray, parameters: np.ndarray, bases: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """As `Blocks.sums`, for terms that take what `entry_terms` does, and are quadratic in positive counts."""
        pooled = self._sparse_genes
        if pooled is not None and not pooled.keeps(np.hstack(bases)):
            pooled = None
        summing = self._summing(terms, lambda _, members: [basis[members] for basis in bases], pooled)
        return summing(rows, self._of_rows(rows, parameters))

    def _of_rows(self, rows: np.ndarray, parameters: np.ndarray) -> Any:
        log_theta = None if self._gammas is None else parameters[:, -1]
        return [link.of_rows(rows, parameters) for link in self.predictors], log_theta

    def _summing(self, terms: Terms, bases_of: BasesOf, pooled: SparseGenes | None) -> Summing:
        counts, predictors, log_theta = self._counts, self.predictors, self._column_log_theta

        @cache
        def blocks() -> Blocks:
            bases = bases_of([link.design for link in predictors], slice(None))
            return entry_blocks(terms, counts, predictors, log_theta, bases)

        def exact(rows: np.ndarray, arguments: Any) -> list[np.ndarray]:
            return blocks().sums(rows, arguments)

        return exact if pooled is None else pooled.summing(terms, bases_of, exact)


def working_memory(n_rows: int, n_columns: int, size: int) -> int:
    """About the bytes that it takes to fit rows of `size` parameters, beside the counts.

    The solver holds several copies of each row's curvature, and a fit a history of its parameters.
    Each column has a basis for every pair of parameters, in double and then in single precision.
    """
    return 8 * n_rows * (5 * size**2 + 25 * size) + 20 * n_columns * (size + 1) * (size + 2) // 2


def _check_size(n_rows: int, n_columns: int, size: int) -> None:
    check_fits(
        working_memory(n_rows, n_columns, size),
        f"A model with {size} parameters for each gene",
        "Drop covariates or merge their levels, or work on fewer cells or genes.",
    )


def entry_blocks(
    terms: Terms,
    counts: SparseSource,
    predictors: Sequence[Predictor],
    column_log_theta: np.ndarray | None,
    bases: Sequence[np.ndarray] | None = None,
    dtype: type = np.float32,
) -> Blocks:
    """Of terms that take what `entry_terms` does. Without `column_log_theta`, the rows are genes."""
    coded = {index: link.levels for index, link in enumerate(predictors) if link.levels is not None}
    sources = [counts, *(LevelEffects(levels, column_log_theta is None) for levels in coded.values())]
    columns = [link.of_columns() for link in predictors], column_log_theta
    return Blocks(_WithEffects(terms, tuple(coded)) if coded else terms, sources, columns, bases, dtype)


@dataclass(frozen=True)
class _WithEffects:
    """Hands the tiles of some links' effects to `entry_terms`, among the rows' arguments."""

    terms: Terms
    links: tuple[int, ...]

    def __call__(self, tiles: Any, of_rows: Any, of_columns: Any) -> Sequence[jax.Array]:
        return self.terms(tiles[:1], (*of_rows, *zip(self.links, tiles[1:], strict=True)), of_columns)


def entry_terms(count: jax.Array, of_rows: Any, of_columns: Any) -> EntryTerms:
    """The likelihood of a tile, from (predictor factors, log theta or None) of its rows and its columns."""
    (row_factors, row_log_theta, *effects), (column_factors, column_log_theta) = of_rows, of_columns
    predictors = list(map(linear_predictor, row_factors, column_factors, strict=False))
    for link, effect in effects:
        predictors[link] += effect
    log_mu, *logit_pi = predictors
    log_theta = column_log_theta if row_log_theta is None else row_log_theta[:, None]
    return zinb_terms(count, log_mu, logit_pi[0] if logit_pi else None, log_theta)


@dataclass(frozen=True)
class _Derivatives:
    """Unlike a closure it compares by value, so a worker that unpickles it again does not compile again."""

    terms: tuple[Term, ...]

    def __call__(self, tiles: Any, of_rows: Any, of_columns: Any) -> list[jax.Array]:
        entry = entry_terms(tiles[0], of_rows, of_columns)
        return [get_term(entry, term) for term in self.terms]

    def build_bases(self, designs: list[np.ndarray], _members: Any) -> list[np.ndarray]:
        by_name = dict(zip(LINKS, designs, strict=False)) | {"theta": np.ones((len(designs[0]), 1))}
        _check_size(
            0, len(designs[0]), sum(by_name[term[0]].shape[1] for term in self.terms if len(term) == 1)
        )
        return [build_basis(by_name, term) for term in self.terms]
