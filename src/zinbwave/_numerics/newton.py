"""A damped Newton solver for many small, independent maximisations ("rows") at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from .linalg import eliminate

#: Step lengths are changes of a linear predictor, so these hold for any model.
FIRST_RADIUS = 2.0
MAX_RADIUS = 4.0
#: A row that still moves after this many steps has stalled.
STALLED_AFTER = 50
#: Rounding can hide so small a gain of log-likelihood, and no statistic would show it.
NEGLIGIBLE_GAIN = 1e-3


class Evaluation(NamedTuple):
    """Objectives with their derivatives, a row each.

    Derivatives may go on past the parameters being solved for; the solver only carries those.
    """

    value: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray
    resolution: np.ndarray  # values closer than this cannot be told apart


class Proposal(NamedTuple):
    """The next steps of some rows."""

    step: np.ndarray
    length: np.ndarray
    gain: np.ndarray
    undamped: np.ndarray


#: Maps (an evaluation of all rows, positions of some, their trust radii) to their steps.
Proposer = Callable[[Evaluation, np.ndarray, np.ndarray], Proposal]
#: Maps (positions of rows, their parameters) to their evaluation.
Objective = Callable[[np.ndarray, np.ndarray], Evaluation]


@dataclass(frozen=True)
class Stopping:
    """When a row is done.

    A row stops once its next step promises less than `gain`. An undamped step shorter than
    `trusted_step`, whose third-order error is below `gain`, is taken unchecked and ends the
    row too: this saves the pass that would only confirm it. With `trust_flat`, so is any step
    that promises less than `gain`; the caller must then check the result.
    """

    gain: float = 1e-8
    trusted_step: float = 1e-3
    max_steps: int = STALLED_AFTER
    trust_flat: bool = False


class Solution(NamedTuple):
    """Where each row ended."""

    parameters: np.ndarray
    value: np.ndarray
    last: Evaluation  # from before the unchecked step
    converged: np.ndarray
    stalled: np.ndarray  # finished by L-BFGS
    unreached_gain: np.ndarray  # what a row that gave up was still promised; infinite if it met NaN, else 0


def maximize(
    objective: Objective,
    start: np.ndarray,
    scale: np.ndarray,
    stopping: Stopping,
    at_start: Evaluation | None = None,
    propose: Proposer | None = None,
) -> Solution:
    """Maximise each row within its own trust radius, evaluating only the rows still moving.

    `scale` is how far a unit of each parameter can move a linear predictor. Curvatures that are not plain
    matrices need their own way to `propose` steps.
    """
    n_rows, propose = len(start), propose or partial(_propose, scale=scale)
    parameters, rows = start.copy(), np.arange(n_rows)
    best = Evaluation(*(part.copy() for part in at_start or objective(rows, parameters)))
    bonus, radius = np.zeros(n_rows), np.full(n_rows, FIRST_RADIUS)
    converged, stalled = np.zeros(n_rows, bool), np.zeros(n_rows, bool)

    for steps_taken in range(stopping.max_steps + 1):
        step, length, gain, undamped = propose(best, rows, radius[rows])
        needed = stopping.gain + best.resolution[rows]
        trusted = undamped & (length < stopping.trusted_step) & (gain * length < needed)
        trusted |= stopping.trust_flat & (gain < needed)
        parameters[rows[trusted]] += step[trusted]
        bonus[rows[trusted]] = gain[trusted]
        done = trusted | (gain < needed)
        stuck = ~done & ((steps_taken == STALLED_AFTER) | ~np.isfinite(gain))
        converged[rows[done]], stalled[rows[stuck]] = True, True

        moving = ~done & ~stuck
        rows, step, length = rows[moving], step[moving], length[moving]
        if not len(rows) or steps_taken == stopping.max_steps:
            break
        trial = objective(rows, parameters[rows] + step)
        better = trial.value > best.value[rows]
        parameters[rows[better]] += step[better]
        for kept, new in zip(best, trial, strict=True):
            kept[rows[better]] = new[better]
        radius[rows] = np.where(better, np.minimum(2 * radius[rows], MAX_RADIUS), length / 4)

    # Refused steps shrink the radius, and with it the promise, wherever a row is.
    unreached_gain, cramped = (
        np.zeros(n_rows),
        np.flatnonzero(converged & (radius < FIRST_RADIUS) & (bonus == 0)),
    )
    unreached_gain[cramped] = propose(best, cramped, np.full(len(cramped), FIRST_RADIUS)).gain
    rescued = np.flatnonzero(stalled & np.isfinite(best.value))
    if len(rescued):
        from .lbfgs import finish

        parameters[rescued], unreached_gain[rescued] = finish(
            objective, rescued, parameters[rescued], stopping.gain
        )
        for kept, new in zip(best, objective(rescued, parameters[rescued]), strict=True):
            kept[rescued] = new
    unreached_gain[~np.isfinite(best.value + unreached_gain)] = np.inf
    unreached_gain[unreached_gain < max(stopping.gain, NEGLIGIBLE_GAIN) + best.resolution] = 0
    converged = (converged | stalled) & (unreached_gain == 0)
    return Solution(parameters, best.value + bonus, best, converged, stalled, unreached_gain)


def _propose(at: Evaluation, rows: np.ndarray, radius: np.ndarray, scale: np.ndarray) -> Proposal:
    size = len(scale)
    gradient, curvature = at.gradient[rows, :size], at.curvature[rows, :size, :size]
    with np.errstate(invalid="ignore", over="ignore"):
        step, _, undamped = eliminate(curvature, gradient, radius[:, None] / scale)
        length = np.abs(step * scale).max(1, initial=0)
        shortening = radius / np.maximum(length, radius)
        step = step * shortening[:, None]
        gain = np.einsum("rk,rk->r", step, gradient) / 2
    gain[~np.isfinite(curvature.sum((1, 2)))] = np.nan
    return Proposal(step, length * shortening, gain, undamped & (shortening == 1))


def bisect(
    too_low: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray, n_steps: int = 13
) -> np.ndarray:
    """Many monotone searches at once. Without a crossing they end at a bound, where SciPy's `find_root` gives NaN."""
    for _ in range(n_steps):
        rise = too_low(middle := (low + high) / 2)
        low, high = np.where(rise, middle, low), np.where(rise, high, middle)
    return (low + high) / 2
