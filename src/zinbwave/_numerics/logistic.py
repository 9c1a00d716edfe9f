"""Logistic regression of binomial totals. statsmodels' fails on the negative totals that pseudo-cells can have."""

import numpy as np
from scipy import special

from .newton import Evaluation, Stopping, maximize


def fit_logistic(
    design: np.ndarray, successes: np.ndarray, trials: np.ndarray, start: np.ndarray | None = None
) -> np.ndarray:
    """The coefficients. Totals may be fractional, and the design may be singular."""

    def objective(_: np.ndarray, coefficients: np.ndarray) -> Evaluation:
        logit = design @ coefficients[0]
        share = special.expit(logit)
        value = successes @ logit + trials @ special.log_expit(-logit)
        curvature = design.T * (trials * share * (1 - share)) @ design
        parts = value, (successes - trials * share) @ design, curvature, 1e-13 * abs(value)
        return Evaluation(*(np.asarray(part)[None] for part in parts))

    start = np.zeros(design.shape[1]) if start is None else start
    return maximize(objective, start[None], np.abs(design).max(0).clip(1e-3), Stopping()).parameters[0]
