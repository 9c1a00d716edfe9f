"""New rows of `obs` or `var`, in the coding of a design that was fitted before."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from .._runtime.arguments import listing
from .columns import as_labels, check_complete, column, is_continuous, label_text
from .formulas import formula_variables
from .terms import Term
from .wave import with_intercept


def recoded(
    new: pd.DataFrame,
    old: pd.DataFrame,
    coded: np.ndarray,
    formula: str,
    argument: str,
    terms_of: Callable[[pd.DataFrame, str], list[Term]],
) -> np.ndarray:
    """The design rows of `new`, in the coding that gave `coded` for `old`.

    Any coding of a formula is a linear map of any other, so it can be recovered and need not be stored.
    """
    names = sorted(formula_variables(formula))
    where = "var" if argument == "gene_design" else "obs"
    both = pd.DataFrame(
        {name: _joined(*(column(frame, name, argument, where) for frame in (old, new))) for name in names},
        old.index.append(new.index),
    )
    raw, _ = with_intercept(terms_of(both, formula), len(both))
    raw[:, 1:] -= raw[: len(old), 1:].mean(0)
    of_old, of_new = np.split(raw / np.abs(raw).max(0).clip(1e-300), [len(old)])
    inverse = np.linalg.pinv(of_old, rtol=1e-10)
    if (unseen := np.abs(of_new @ (inverse @ of_old) - of_new).max(1) > 1e-6).any():
        raise ValueError(
            f"The fit's `{argument}={formula!r}` has no effects for {unseen.sum():,} rows of `{where}`, whose "
            f"values of {listing(names)} the reference never had: {listing(new.index[unseen], 3)}. Give them "
            "one of the reference's levels, or fit both objects together."
        )
    mapping = inverse @ coded
    if (np.abs(of_old @ mapping - coded) > 1e-6 * np.abs(coded).max(0)).any():
        raise ValueError(
            f"The fit's `{argument}={formula!r}` cannot be carried over: {listing(names)} changed in the "
            "reference, or a transformation depends on the data (give a spline fixed knots and bounds). Refit it."
        )
    return of_new @ mapping


def level_codes(new: pd.DataFrame, old: pd.DataFrame, codes: np.ndarray, name: str) -> np.ndarray:
    """Those of the rows of `new`, for a factor that has `codes` in `old`. Labels are matched as text."""
    check_complete(column(new, name, "design"))
    known = pd.Series(codes, np.asarray(as_labels(column(old, name, "design")))).groupby(level=0)
    if (known.nunique() > 1).any():
        raise ValueError(
            f"The fit's design cannot be carried over: {name!r} changed in the reference. Refit it."
        )
    found = known.first().reindex(np.asarray(as_labels(new[name]))).to_numpy(float)
    if (unseen := np.isnan(found)).any():
        raise ValueError(
            f"The fit has no effects for {unseen.sum():,} rows of `obs`, whose values of {name!r} the reference never "
            f"had: {listing(new.index[unseen], 3)}. Give them one of the reference's levels, or fit both objects together."
        )
    return found.astype(int)


def _joined(old: pd.Series, new: pd.Series) -> Any:
    """Labels if the reference's are, matched as text. They keep its type, which a formula may compute with."""
    if is_continuous(old) or old.dtype == new.dtype == bool:
        return pd.concat([old, new]).array
    own = {label_text(label): label for each in (new, old) for label in each.dropna().unique()}
    labels = union_categoricals([as_labels(old), as_labels(new)])
    return labels.rename_categories([own[text] for text in labels.categories])
