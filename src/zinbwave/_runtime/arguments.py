"""Checks of plain arguments, and the wording that errors share."""

from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np


def check_whole(argument: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{argument}` must be a whole number, {least} or more; got {value!r}.")


def check_number(argument: str, value: Any, allowed: Callable[[float], bool], what: str) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not (np.isfinite(float(value)) and allowed(float(value)))
    ):
        raise ValueError(f"`{argument}` must be {what}; got {value!r}.")


def check_share(argument: str, value: Any) -> None:
    check_number(argument, value, lambda share: 0 <= share <= 1, "a number from 0 to 1")


def numbers_above(argument: str, values: Any, bound: float) -> np.ndarray:
    """One finite number or a list of them, as a vector."""
    given = np.atleast_1d(values)
    if (
        given.dtype.kind not in "iuf"
        or given.ndim > 1
        or not given.size
        or not (np.isfinite(given) & (given > bound)).all()
    ):
        raise ValueError(
            f"`{argument}` must be a finite number above {bound:g}, or a list of them; got {listing(given, 5)}."
        )
    return given.astype(np.float64)


def listing(values: Iterable[object], most: int = 10) -> str:
    shown = [repr(str(value)) for value in values]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more if shown else "none"


def check_choice(argument: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"`{argument}` must be one of {listing(allowed, 30)}; got {value!r}.")
