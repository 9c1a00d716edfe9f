"""The margin rule of Choi et al. (2020), and what is concluded from its calls."""

from typing import Any

import numpy as np

from .families import MODELS

INFLATED = ("ZIP", "ZINB")
#: By whether a gene is inflated without the covariates (1) and with them (2).
OUTCOMES = ("not inflated", "explained", "appears", "remains")
#: The paper keeps the genes seen in this share of the cells.
COMMON_SHARE = 0.1


def choose(columns: Any, margin: float) -> np.ndarray:
    """For each gene, the simplest model within `margin` standard errors of the best; -1 without a fit."""
    elpd = np.array([columns[f"elpd_{name}"] for name in MODELS])
    errors = np.zeros((len(MODELS), *elpd.shape))
    for first, second in zip(*np.triu_indices(len(MODELS), 1), strict=True):
        errors[second, first] = columns[f"se_{MODELS[first]}_{MODELS[second]}"]
    best, genes = elpd.argmax(0), np.arange(elpd.shape[1])
    close = elpd[best, genes] - elpd < margin * errors[best, :, genes].T
    close[best, genes] = True
    return np.where(np.isfinite(elpd).all(0), close.argmax(0), -1)


def is_inflated(chosen: np.ndarray) -> np.ndarray:
    return chosen >= MODELS.index(INFLATED[0])


def outcomes(without: Any, given: Any, margin: float) -> np.ndarray:
    """Positions in `OUTCOMES`, from the columns of two comparisons; -1 without both fits."""
    before, after = choose(without, margin), choose(given, margin)
    return np.where((before < 0) | (after < 0), -1, is_inflated(before) + 2 * is_inflated(after))
