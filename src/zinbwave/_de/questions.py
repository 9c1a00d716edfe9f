"""What is asked of a comparison beyond any change at all: a large one, or one that several comparisons share."""

import numpy as np
from scipy import special

from .._numerics.pvalues import signed_z

type Columns = dict[str, np.ndarray]


def log_p_beyond(z: np.ndarray, change: np.ndarray, error: np.ndarray, threshold: float) -> np.ndarray:
    """For the null that the absolute log fold change is at most the threshold, as in TREAT (McCarthy and Smyth 2009).

    The z of a fold change against another value is known at two of them: near the estimate from its error, and at 0
    from the test. Between those, the log of its ratio to the Wald z is taken as linear. So the calibration carries over,
    and a gene that one side lacks is not held back by its wide error.
    """
    size, error, z = np.abs(change).clip(1e-12), error.clip(1e-12), np.abs(z)
    near = (size - threshold) / error * (z * error / size) ** (1 - threshold / size).clip(0)
    tails = special.log_ndtr(-near), special.log_ndtr(-z * (1 + threshold / size))
    return np.logaddexp(*np.nan_to_num(tails)).clip(np.log(2) + special.log_ndtr(-z), 0)


def beyond_threshold(columns: Columns, threshold: float) -> Columns:
    change = columns["logfoldchanges"]
    log_p = log_p_beyond(columns["scores"], change, columns["lfc_se"], threshold)
    return {
        "pvals": np.where(np.isnan(columns["pvals"]), np.nan, np.exp(log_p)),
        "scores": signed_z(log_p, change),
    }


def weakest(first: Columns, second: Columns) -> Columns:
    """Each gene's row from the comparison that says less. "opposed" marks the genes that do not move one way in all.

    Its p-value is then that of an intersection-union test (Berger and Hsu 1996).
    """
    weaker = np.abs(second["scores"]) < np.abs(first["scores"])
    opposed = first.get("opposed", False) | (first["logfoldchanges"] * second["logfoldchanges"] <= 0)
    return {name: np.where(weaker, values, first[name]) for name, values in second.items()} | {
        "opposed": opposed
    }


def cap(columns: Columns, other: Columns) -> None:
    """Let no gene's evidence exceed that in another test."""
    weaker = other["pvals"] > columns["pvals"]
    columns["pvals"][weaker] = other["pvals"][weaker]
    columns["scores"][weaker] = np.copysign(other["scores"], columns["scores"])[weaker]
