"""From a formula's terms and `contrast` to comparisons."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NoReturn

import numpy as np
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints
from scipy import linalg

from .._de.comparison import Comparison
from .._numerics.design_matrix import Design
from .._numerics.strata import Strata
from .._runtime.arguments import listing
from .._runtime.messages import log
from .factors import NotEstimableError
from .terms import Term, as_design, check_size, standardised

#: How a vector or matrix is labelled in the results.
UNNAMED = "contrast"


def named_contrasts(contrast: Any, terms: Sequence[Term]) -> dict[str, Any]:
    """Each contrast by its label. None is the formula's last term."""
    if contrast is None:
        log(f"testing the design's last term, {terms[-1].name}")
        return {terms[-1].name: terms[-1].name}
    if isinstance(contrast, Mapping):
        named = {str(label): each for label, each in contrast.items()}
    elif isinstance(contrast, str):
        named = {contrast: contrast}
    elif isinstance(contrast, list | tuple) and not all(isinstance(each, Real) for each in contrast):
        named = {
            each if isinstance(each, str) else f"{UNNAMED} {index}": each
            for index, each in enumerate(contrast, 1)
        }
    else:
        named = {UNNAMED: contrast}
    if not named or "" in named:
        raise ValueError(
            "`contrast` must hold at least one contrast, and each needs a name that is not empty."
        )
    return named


class ContrastComparer:
    """Makes the comparisons within one formula, which share its design.

    Contrasts are written for `overall`, the formula on all cells, of which `formula` may hold only some.
    """

    def __init__(
        self, overall: Sequence[Term], formula: Sequence[Term], covariates: Sequence[Term], unit: str
    ) -> None:
        self._overall, self._terms = overall, [*formula, *covariates]
        self._names = [name for term in overall for name in term.columns]
        self._matrix = np.hstack([term.matrix for term in self._terms])
        self._owners = np.repeat(np.arange(len(self._terms)), [len(term.columns) for term in self._terms])
        n_rows = len(self._matrix)
        check_size(self._terms, n_rows, 0, unit)
        norms = np.linalg.norm(self._matrix, axis=0).clip(1e-300)
        if (lost := _relations(self._matrix / norms)).size:
            self._refuse(lost)
        proper = [term for term in self._terms if term.factors]
        self._design = replace(as_design(proper, n_rows), matrix=_with_intercept(self._matrix))
        if self._design.matrix.shape != self._matrix.shape:
            raise ValueError("`design` needs an intercept, or a categorical term that stands in for one.")
        self._coding = np.linalg.lstsq(self._matrix / norms, self._design.matrix)[0] / norms[:, None]
        if self._design.blocks is not None:
            blocks = self._design.block_strata()
            check_size(self._terms, n_rows - len(blocks) + 1, 0, unit)
            varying = self._design.matrix[:, 1:]
            within = varying - blocks.means(varying)[blocks.codes]
            if (lost := _relations(within / np.sqrt(n_rows))).size:
                self._refuse(self._coding[:, 1:] @ lost * self._matrix.std(0)[:, None], coded=True)

    def compare(self, contrast: Any) -> Comparison:
        rows = self._rows(contrast)
        involved = [self._terms[index] for index in np.unique(self._owners[rows.any(0)])]
        design, n_rows = self._design, len(self._matrix)
        if not np.allclose(rows @ self._coding[:, 0], 0, atol=1e-7):
            raise ValueError(
                f"`contrast={contrast!r}` tests a level of expression, not a difference. Subtract another coefficient."
            )
        named = frozenset().union(*(term.factors for term in involved))
        # Terms that share no interaction with the contrast have no say in which cells it compares.
        factors = _interacting(self._terms, named)
        own = np.isin(
            self._owners, [index for index, term in enumerate(self._terms) if term.factors <= factors]
        )
        others = standardised([term for term in self._terms if not term.factors & named])
        tested = _by_rows(
            self._matrix[:, own], lambda distinct, sizes: _reading(distinct, sizes, rows[:, own])
        )
        null = replace(
            design,
            matrix=_with_intercept(
                _by_rows(self._matrix, lambda distinct, _: distinct @ linalg.null_space(rows))
            ),
        )
        null = replace(null, levels=null.levels[:, null.spans(null.levels)])

        sets = np.ones((n_rows, 1))
        if all(term.categorical for term in self._terms if term.factors and term.factors <= factors):
            sets = Design.of_labels(Strata.of(self._matrix[:, own]).codes).matrix
        group = reference = np.ones(n_rows, bool)
        if tested.shape[1] > 1:
            columns = _with_intercept(tested)[:, 1:] / 2
        else:
            group, reference = (side * tested[:, 0] > 1e-9 * np.abs(tested).max() for side in (1, -1))
            sets = sets[:, sets.T @ (group | reference) > 0]
            columns = tested / (2 * tested.std())
            if sets.shape[1] == 2 and null.spans(sets.sum(1, keepdims=True))[0]:
                sets = np.column_stack([group, reference]).astype(np.float64)
                columns = sets @ np.array([[0.5], [-0.5]])
                null = replace(null, levels=np.column_stack([null.levels, group | reference]))
        ours = np.linalg.lstsq(np.hstack([null.matrix, columns]), design.matrix)[0][-columns.shape[1] :]
        unit = float((rows @ self._coding)[0] @ ours[0] / (ours[0] @ ours[0])) if len(ours) == 1 else 1.0
        return Comparison(
            design,
            null,
            ours,
            columns,
            as_design(others, n_rows),
            self._coding,
            group,
            reference,
            sets,
            np.arange(n_rows),
            unit=unit,
        )

    def involves_only(self, contrast: Any, name: str) -> bool:
        """Whether the contrast compares levels of one column, in that column's own term at least."""
        terms = [self._terms[index] for index in np.unique(self._owners[self._rows(contrast).any(0)])]
        variables = [term.variables for term in terms if term.factors]
        return {name} in variables and all(name in each for each in variables)

    def _rows(self, contrast: Any) -> np.ndarray:
        """Independent rows over all columns."""
        if isinstance(contrast, str) and contrast not in self._names:
            for term in self._terms:
                if term.factors and contrast in (term.name, term.name.strip("`")):
                    return self._of_whole_term(term)
        try:
            written = (
                self._parsed(contrast)
                if isinstance(contrast, str)
                else np.atleast_2d(np.asarray(contrast, float))
            )
        except TypeError:
            written = np.zeros((0, 0))
        if written.shape[1:] != (len(self._names),) or not np.isfinite(written).all() or not written.any():
            raise ValueError(
                f"`contrast={contrast!r}` must give a number, not all 0, to each coefficient: {listing(self._names, 60)}."
            )
        written = Design(written.T, np.zeros((len(self._names), 0), bool)).independent().matrix.T
        parts = np.split(written, np.cumsum([len(term.columns) for term in self._overall])[:-1], axis=1)
        named = [term.factors for term, part in zip(self._overall, parts, strict=True) if part.any()]
        factors, rows = (
            _interacting(self._overall, frozenset().union(*named)),
            np.zeros((len(written), len(self._owners))),
        )
        for index, (term, own, part) in enumerate(zip(self._overall, self._terms, parts, strict=False)):
            if term.columns == own.columns:
                rows[:, self._owners == index] = part
            elif term.factors & factors:
                raise NotEstimableError(
                    f"{term.name!r} lacks a level here, so the contrast would mean something else."
                )
        return rows

    def _parsed(self, text: str) -> np.ndarray:
        # Coefficients' names may hold any text, so the parser sees only their numbers.
        names = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        numbered = re.sub(
            rf"`?(?<![\w.])({names})(?![\w.\[])`?", lambda found: f"c{self._names.index(found[1])}_", text
        )
        try:
            parsed = LinearConstraints.from_spec(
                numbered, [f"c{index}_" for index in range(len(self._names))]
            )
        except (FormulaicError, KeyError, RuntimeError, SyntaxError, ValueError) as error:
            raise ValueError(
                f"`contrast={text!r}` is neither a term of the design ({listing(t.name for t in self._terms if t.factors)}) "
                f"nor a sum of multiples of its coefficients: {listing(self._names, 60)}."
            ) from error
        if parsed.constraint_values.any():
            raise ValueError(
                f"`contrast={text!r}` holds a constant; a contrast can only be tested against 0."
            )
        return np.asarray(parsed.constraint_matrix, float)

    def _of_whole_term(self, term: Term) -> np.ndarray:
        """Rows that leave an intercept, and the terms that do not hold this one."""
        holding = np.isin(
            self._owners, [index for index, each in enumerate(self._terms) if term.factors <= each.factors]
        )
        rows = np.eye(len(holding))[holding]
        if not np.allclose(
            level := rows @ self._coding[:, 0], 0, atol=1e-7
        ):  # the term stands in for the intercept
            rows = rows[1:] - np.outer(level[1:] / level[0], rows[0])
        if not len(rows):
            raise NotEstimableError(f"{term.name!r} has a single level, so there is nothing to compare.")
        return rows

    def _refuse(self, relations: np.ndarray, coded: bool = False) -> NoReturn:
        """Name the terms whose columns are in some relations; those may be with the `coded` factor."""
        owners = np.unique(self._owners[(np.abs(relations) > 1e-6).any(1)])
        culprits = [
            term
            for index, term in enumerate(self._terms)
            if index in owners or (coded and term.codes is not None)
        ]
        raise NotEstimableError(
            f"The design cannot be estimated: the effects of {listing(term.name for term in culprits if term.factors)} "
            "cannot be told apart. They are confounded, constant, or lack a combination of levels. Drop or merge one; if one "
            "holds donors or samples, pass it as `sample_key` instead."
        )


def _relations(columns: np.ndarray) -> np.ndarray:
    """The combinations that vanish, of columns whose norms are at most 1."""
    _, sizes, directions = np.linalg.svd(np.linalg.qr(columns, "r"))
    return directions[np.count_nonzero(sizes > 1e-9) :].T


def _interacting(terms: Sequence[Term], factors: frozenset[str]) -> frozenset[str]:
    return factors.union(*(term.factors for term in terms if term.factors & factors))


def _by_rows(matrix: np.ndarray, function: Any) -> np.ndarray:
    """Apply a function of the distinct rows and their frequencies, so that equal rows stay exactly equal."""
    equal = Strata.of(matrix)
    return function(matrix[equal.first], equal.sizes)[equal.codes]


def _reading(distinct: np.ndarray, sizes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The weight of each distinct row in the least-squares estimates of the contrasts."""
    root = np.sqrt(sizes)[:, None]
    return (rows @ np.linalg.pinv(distinct * root)).T / root


def _with_intercept(matrix: np.ndarray) -> np.ndarray:
    """Ones, and standardised columns for the rest of the span."""
    (white,) = standardised([Term("", frozenset([""]), frozenset(), (), matrix, False)])
    return np.column_stack([np.ones(len(matrix)), white.matrix])
