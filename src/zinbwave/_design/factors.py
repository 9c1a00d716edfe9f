"""The columns of `obs` or `var` as a formula sees them, and what can be told of a design before it is built."""

import ast
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Term as FormulaTerm
from formulaic.transforms import C

from .._runtime.arguments import listing
from .columns import (
    as_labels,
    check_complete,
    check_not_boxed_numbers,
    column,
    is_continuous,
    label_text,
    restore_decimal,
)
from .formulas import factor_variables, is_computed, parse, syntax, term_variables

MAX_COLUMNS = 200
#: So many distinct rows show that a factor has too many columns.
ENOUGH_ROWS = 1000


class NotEstimableError(ValueError):
    """The cells at hand cannot answer the question, though others might."""


def model_matrix(frame: pd.DataFrame, terms: Sequence[Any], said: str, argument: str, output: str) -> Any:
    """`said` is how the user gave the formula."""
    formula, data, context = Formula(terms), pd.DataFrame(index=pd.RangeIndex(len(frame))), {}
    factors = [factor for term in formula for factor in term.factors]
    for name in sorted(set().union(*map(factor_variables, factors))):
        check_complete(values := column(frame, name, argument))
        using = [each for each in factors if is_computed(each) and name in factor_variables(each)]
        if is_continuous(values):
            # `I(dose == 0.1)` and the level names of `C(dose)` need the decimals of a float32 column.
            is_label_like = using and values.dtype == np.float32 and values.nunique() <= MAX_COLUMNS
            decimals = (
                values.map({each: restore_decimal(float(each)) for each in values.unique()})
                if is_label_like
                else values
            )
            data[name] = decimals.to_numpy(float)
            continue
        labels = _as_written(values, using, said)
        if labels.categories.dtype == object or all(map(is_coded, using)):
            data[name] = labels
        else:  # plain values to compute with, which are still coded by level where they stand alone
            context[name] = C(pd.Series(labels.to_numpy()), levels=list(labels.categories))
    try:
        return formula.get_model_matrix(data, na_action="raise", context=context, output=output)
    except (FormulaicError, ValueError) as error:
        raise ValueError(f"{said} cannot be evaluated: {error}") from error


def is_coded(factor: Any) -> bool:
    """Whether it is `C` of a column."""
    tree = syntax(factor)[0]
    return (
        isinstance(tree, ast.Call)
        and ast.unparse(tree.func) == "C"
        and all(isinstance(each, ast.Name) for each in tree.args[:1])
    )


def _as_written(values: pd.Series, using: Sequence[Any], said: str) -> pd.Categorical:
    """Labels as text, but as the booleans or numbers that they are where a formula treats them so."""
    labels, given = as_labels(values), pd.Categorical(values).remove_unused_categories()
    own, trees = given.categories, list(map(syntax, using))
    comparisons = [
        node
        for tree, quoted in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
        and values.name
        in [quoted.get(side.id, side.id) for side in ast.iter_child_nodes(node) if isinstance(side, ast.Name)]
    ]
    texts = {each for each in _literals(comparisons or [tree for tree, _ in trees]) if isinstance(each, str)}
    kind = pd.api.types.infer_dtype(own)
    if using and kind in ("boolean", "integer", "floating") and texts.isdisjoint(labels.categories):
        return labels.rename_categories(
            own.astype(int) if kind == "floating" and all(own % 1 == 0) else list(own)
        )
    if numbers := [each for each in _literals(comparisons) if not isinstance(each, str)]:
        raise ValueError(
            f"{said} compares {values.name!r} with {numbers[0]!r}, but its labels are text: "
            f"{listing(labels.categories)}. Write {label_text(numbers[0])!r}, with the quotes."
        )
    return labels.as_ordered() if given.ordered else labels


def _literals(trees: Sequence[ast.AST]) -> list[object]:
    return [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]


def kept_terms(formula: str, argument: str, without: Collection[str | None] = ()) -> list[Any]:
    """The terms beside the intercept, but for those that use a column in `without`."""
    return [
        term for term in parse(formula, argument) if term.degree and term_variables(term).isdisjoint(without)
    ]


def formula_widths(
    frame: pd.DataFrame, formula: str, argument: str, without: Collection[str | None] = ()
) -> dict[str, int]:
    """The fewest columns that each term needs."""
    return {
        str(term): prod(_width(frame, factor, formula, argument) for factor in term.factors)
        for term in kept_terms(formula, argument, without)
    }


def _width(frame: pd.DataFrame, factor: Any, formula: str, argument: str) -> int:
    """How many of its columns vary, at least."""
    if not (names := sorted(factor_variables(factor))):
        return int(not is_computed(factor))
    columns = [column(frame, name, argument) for name in names]
    if not is_computed(factor):
        return column_width(columns[0])
    for values in columns:
        check_complete(values)
    distinct = pd.concat(columns, axis=1).drop_duplicates()
    if len(distinct) < 2:
        return 0

    def of_rows(rows: pd.DataFrame) -> int:
        matrix = model_matrix(
            rows, ["1", FormulaTerm([factor])], f"`{argument}={formula!r}`", argument, "sparse"
        )
        return int((matrix.max(0) != matrix.min(0)).sum())

    if len(distinct) > ENOUGH_ROWS:
        with suppress(ValueError):  # those rows may lack a level or a knot that the formula names
            if width := of_rows(distinct[:: len(distinct) // ENOUGH_ROWS]):
                return width
    return of_rows(distinct)


def column_width(values: pd.Series) -> int:
    """Missing numbers count, so that they are reported as missing."""
    return int(values.nunique(dropna=False) > 1) if is_continuous(values) else max(values.nunique() - 1, 0)


def check_width(widths: Mapping[str, int]) -> None:
    if (total := 1 + sum(widths.values())) > MAX_COLUMNS:
        raise NotEstimableError(
            f"The design has {total:,} columns or more; it may have at most {MAX_COLUMNS}. "
            f"Drop or merge levels of: {listing(sorted(widths, key=widths.__getitem__, reverse=True))}."
        )


def check_varies(frame: pd.DataFrame, formula: str, argument: str) -> None:
    """A constant adjusts for nothing, and so cannot be what was meant. A lone batch needs no adjusting."""
    for factor in {factor for term in kept_terms(formula, argument) for factor in term.factors}:
        columns = [column(frame, name, argument) for name in sorted(factor_variables(factor))]
        if columns and not is_computed(factor):
            check_not_boxed_numbers(columns[0])
        lone_label = (
            len(columns) == 1
            and not column_width(columns[0])
            and (is_coded(factor) if is_computed(factor) else not is_continuous(columns[0]))
        )
        if not lone_label and not _width(frame, factor, formula, argument):
            held = "; ".join(f"{values.name!r} holds {listing(values.unique(), 5)}" for values in columns)
            raise ValueError(
                f"In `{argument}={formula!r}`, {factor.expr!r} is constant ({held}). Correct it, or leave it out."
            )


def check_formula(obs: pd.DataFrame, formula: str, argument: str, coded: str | None = None) -> None:
    """All that can be told of a model of every cell before the counts are read. A `coded` factor has no columns."""
    check_width(formula_widths(obs, formula, argument, [coded]))
    check_varies(obs, formula, argument)
