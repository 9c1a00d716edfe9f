"""Arguments that name columns of `obs` or `var`, or hold a value for each cell or gene."""

from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from .._runtime.arguments import check_choice, listing


def column(frame: pd.DataFrame, name: str, argument: str, where: str = "obs") -> pd.Series:
    if not isinstance(name, str) or name not in frame:
        raise KeyError(
            f"`{argument}`: `{where}` has no column {name!r}. Columns: {listing(frame.columns, 30)}."
        )
    return frame[name]


def is_continuous(values: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)


def as_labels(values: pd.Series) -> pd.Categorical:
    """Text labels, in the column's own order, without unused ones."""
    labels = pd.Categorical(values).remove_unused_categories()
    texts = [label_text(label) for label in labels.categories]
    if len(set(texts)) < len(texts) or "" in texts:
        raise ValueError(
            f"The labels of {values.name!r} must be distinct and not empty as text: {listing(texts)}."
        )
    return pd.Categorical.from_codes(labels.codes, pd.Index(texts, dtype=object))


def label_text(label: object) -> str:
    if not isinstance(label, float | np.floating):
        return str(label)
    # Integer labels turn into floats as soon as one is missing.
    return str(int(label)) if float(label).is_integer() else str(restore_decimal(float(label)))


def restore_decimal(value: float) -> float:
    """A float32 that was widened, such as 0.10000000149, as the decimal that it stands for."""
    with np.errstate(over="ignore"):
        narrow = np.float32(value)
    return float(str(narrow)) if float(narrow) == value else value


def check_not_boxed_numbers(values: pd.Series) -> None:
    """An object column of numbers may be a measurement or labels, and would get a coefficient for each value."""
    if values.dtype != object or not is_hashable(values) or len(distinct := values.dropna().unique()) <= 2:
        return
    if 2 * sum(isinstance(each, Real) for each in distinct) > len(distinct):
        stored = f"adata.obs[{values.name!r}]"
        raise ValueError(
            f"{values.name!r} holds numbers but has dtype object. For a continuous covariate, run "
            f'`{stored} = pd.to_numeric({stored}, errors="coerce")`; for labels, `{stored} = {stored}.astype("category")`.'
        )


def as_list(given: Any) -> list[Any]:
    """From None, one name or label, or several, of which repeats are dropped."""
    return [] if given is None else [given] if np.isscalar(given) else list(dict.fromkeys(given))


def known_labels(argument: str, given: Any, known: Collection[str]) -> list[str]:
    labels = as_list(map(label_text, as_list(given)))
    for label in labels:
        check_choice(argument, label, known)
    return labels


def check_complete(values: pd.Series, unit: str = "cells") -> None:
    missing = (
        ~np.isfinite(values.to_numpy(float, na_value=np.nan)) if is_continuous(values) else values.isna()
    )
    if missing.any():
        raise ValueError(
            f"{values.name!r} is missing or infinite for {missing.sum():,} {unit}: "
            f"{listing(values.index[missing], 3)}. Fill them in, or remove those {unit}."
        )


def aligned(given: Any, names: pd.Index) -> Any:
    """A Series over these names, in their order; anything else as it is."""
    labelled = isinstance(given, pd.Series) and names.is_unique and set(given.index) == set(names)
    return given.loc[names] if labelled else given


def cell_values(obs: pd.DataFrame, values: Any, argument: str, cells: np.ndarray) -> np.ndarray:
    """Finite numbers for the cells at some positions, from an `obs` column's name or an array."""
    given = column(obs, values, argument) if isinstance(values, str) else aligned(values, obs.index)
    if np.shape(given) != (len(obs),) or not is_continuous(pd.Series(given)):
        raise ValueError(f"`{argument}` must hold a number for each of the {len(obs):,} cells.")
    series = pd.Series(pd.Series(given).array, obs.index, name=argument).iloc[cells]
    check_complete(series)
    return series.to_numpy(float)


def positive_cell_values(obs: pd.DataFrame, values: Any, argument: str, cells: np.ndarray) -> np.ndarray:
    numbers = cell_values(obs, values, argument, cells)
    if (numbers <= 0).any():
        raise ValueError(
            f"`{argument}` must be positive; it is not for {listing(obs.index[cells[numbers <= 0]], 3)}. Pass totals and "
            "not their logarithms, and remove cells whose total over all genes is 0."
        )
    return numbers


def is_hashable(values: pd.Series) -> bool:
    """A column of lists cannot hold labels."""
    return values.dtype != object or all(map(pd.api.types.is_hashable, values))


def is_word(given: Any, word: str) -> bool:
    return isinstance(given, str) and given == word
