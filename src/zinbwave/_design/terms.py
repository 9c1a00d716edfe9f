"""Formulas and lists of covariates, as blocks of design columns."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from .._numerics.design_matrix import Design
from .._numerics.strata import Strata
from .._runtime.arguments import listing
from .._runtime.messages import warn
from .annotations import Annotations
from .columns import as_labels, as_list, check_complete, column, is_continuous
from .factors import MAX_COLUMNS, NotEstimableError, check_width, kept_terms, model_matrix
from .formulas import is_computed, parse, term_variables

FEW_CODES = 20


@dataclass(frozen=True)
class Term:
    """The columns of one term of a design. An intercept has no factors."""

    name: str
    factors: frozenset[str]
    variables: frozenset[str]  # the data columns behind the factors
    columns: tuple[str, ...]
    matrix: np.ndarray
    categorical: bool
    codes: np.ndarray | None = None  # of a factor's levels, from 0, in place of its columns

    def expanded(self) -> Term:
        """With columns in place of codes."""
        if self.codes is None:
            return self
        check_width({self.name: int(self.codes.max())})
        matrix = Design.of_labels(self.codes).matrix[:, 1:]
        columns = tuple(f"{self.name}[{index}]" for index in range(matrix.shape[1]))
        return replace(self, columns=columns, matrix=matrix, codes=None)


def formula_terms(
    frame: pd.DataFrame, formula: str, argument: str, without: Collection[str | None] = ()
) -> list[Term]:
    """The terms beside the intercept, which is always implied, in treatment coding.

    Terms that use a column in `without` are left out.
    """
    kept = kept_terms(formula, argument, without)
    return _evaluated(frame, ["1", *kept], formula, argument)[1:] if kept else []


def written_terms(
    frame: pd.DataFrame, formula: str, argument: str, without: Collection[str | None] = ()
) -> list[Term]:
    """The same, coded as the formula has them: with an intercept only if it does."""
    kept = [term for term in parse(formula, argument) if term_variables(term).isdisjoint(without)]
    return _evaluated(frame, kept, formula, argument)


def _evaluated(frame: pd.DataFrame, kept: list[Any], formula: str, argument: str) -> list[Term]:
    matrix = model_matrix(frame, kept, f"`{argument}={formula!r}`", argument, "pandas")
    spec, values = matrix.model_spec, matrix.to_numpy(float)
    if not np.isfinite(values).all():
        raise ValueError(f"`{argument}={formula!r}` gives infinite values. Check its transformations.")
    return [
        Term(
            str(term),
            frozenset(map(str, term.factors) if term.degree else ()),
            term_variables(term),
            tuple(matrix.columns[indices]),
            values[:, indices],
            all(factor in spec.factor_contrasts for factor in term.factors)
            or (all(map(is_computed, term.factors)) and bool(np.isin(values[:, indices], (0, 1)).all())),
        )
        for term, indices in spec.term_indices.items()
    ]


def covariate_terms(
    annotations: Annotations, names: str | Sequence[str] | None, cells: np.ndarray
) -> list[Term]:
    """Columns of `obs` and entries of `obsm`, for the cells at some positions."""
    terms, obs = [], annotations.obs
    for name in as_list(names):
        if name in annotations.obsm:
            matrix = annotations.obsm[name][cells]
            check_complete(pd.Series(matrix.sum(1), obs.index[cells], name=name))
            categorical = False
        else:
            check_complete(values := column(obs, name, "covariates").iloc[cells])
            categorical = not is_continuous(values)
            if not categorical and 2 < values.nunique() <= FEW_CODES and (values % 1 == 0).all():
                warn(
                    f"{name!r} holds a few whole numbers, and gets one slope. If they are labels, such as donors, run "
                    f'`adata.obs[{name!r}] = adata.obs[{name!r}].astype("category")`.'
                )
            matrix = (
                Design.of_labels(as_labels(values).codes).matrix[:, 1:]
                if categorical
                else values.to_numpy(float)[:, None]
            )
        columns = tuple(f"{name}[{index}]" for index in range(matrix.shape[1]))
        terms.append(Term(name, frozenset([name]), frozenset([name]), columns, matrix, categorical))
    return terms


def coded_term(obs: pd.DataFrame, name: str) -> Term:
    """A categorical column, without any columns of a design."""
    check_complete(obs[name])
    own, codes = frozenset([name]), as_labels(obs[name]).codes.astype(int)
    return Term(name, own, own, (), np.zeros((len(obs), 0)), True, codes)


def with_codes(terms: Sequence[Term]) -> list[Term]:
    """Unless a term has codes already, the widest that is one factor and in no interaction gets them."""
    alone = [
        term
        for term in terms
        if term.categorical
        and len(term.factors) == 1
        and not any(term.factors < each.factors for each in terms)
    ]
    if not alone or any(term.codes is not None for term in terms):
        return list(terms)
    widest = max(alone, key=lambda term: term.matrix.shape[1])
    coded = replace(widest, columns=(), matrix=widest.matrix[:, :0], codes=Strata.of(widest.matrix).codes)
    return [coded if term is widest else term for term in terms]


def standardised(terms: Sequence[Term]) -> list[Term]:
    """Make each term's columns uncorrelated, of unit variance, and orthogonal to its marginal terms.

    A ridge on such columns depends neither on units nor on which level comes first.
    """
    done: list[Term] = []
    for term in terms:
        if term.codes is not None:
            done.append(term)
            continue
        marginal = [each.matrix for each in done if each.factors < term.factors]
        centred = term.matrix - term.matrix.mean(0)
        spread = centred.std(0)
        scaled = centred / np.where(spread > 1e-12 * np.abs(term.matrix).max(0, initial=0), spread, np.inf)
        known = np.hstack([np.ones((len(scaled), 1)), *marginal])
        left, sizes, _ = np.linalg.svd(
            scaled - known @ np.linalg.lstsq(known, scaled)[0], full_matrices=False
        )
        white = _canonical_basis(left[:, sizes > 1e-7 * np.sqrt(len(left))]) * np.sqrt(len(left))
        # Cells with equal values must keep exactly equal rows.
        equal = Strata.of(term.matrix, known)
        columns = tuple(f"{term.name}[{index}]" for index in range(white.shape[1]))
        done.append(replace(term, matrix=white[equal.first[equal.codes]], columns=columns))
    return done


def _canonical_basis(orthonormal: np.ndarray) -> np.ndarray:
    """The orthonormal basis of the same span that lies nearest to some fixed vectors.

    The penalty is the same in any basis, but the solver's path is not, nor the local optimum it ends in.
    """
    fixed = np.random.default_rng(0).normal(size=orthonormal.shape)
    left, _, right = np.linalg.svd(orthonormal.T @ fixed)
    return orthonormal @ left @ right


def as_design(terms: Sequence[Term], n_rows: int) -> Design:
    """The terms side by side, without an intercept."""
    design = Design.empty(n_rows)
    for term in terms:
        levels = Design.empty(n_rows).levels
        if term.categorical and term.codes is None:
            nested = np.hstack([each.matrix for each in terms if each.factors <= term.factors])
            levels = Design.of_labels(Strata.of(nested).codes).levels
        design = design.join(Design(term.matrix, levels, term.codes))
    return design


def check_size(terms: Sequence[Term], n_rows: int, others: int = 1, unit: str = "cell") -> None:
    n_columns = others + sum(term.matrix.shape[1] for term in terms)
    if terms and n_rows <= n_columns <= MAX_COLUMNS:  # covariates may repeat each other
        n_columns = others + np.linalg.matrix_rank(np.hstack([term.matrix for term in terms]))
    if n_columns >= n_rows or n_columns > MAX_COLUMNS:
        raise NotEstimableError(
            f"The design has {n_columns:,} columns for {n_rows:,} {unit}s; it needs fewer columns than {unit}s, and at most "
            f"{MAX_COLUMNS}. Drop or merge levels of the groups or of: {listing(term.name for term in terms)}."
        )
