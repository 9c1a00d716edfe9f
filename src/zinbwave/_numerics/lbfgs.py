"""L-BFGS for the rows on which Newton's method stalls."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from .._matrix.blocks import pad_rows

MAX_STEPS = 200
MAX_HALVINGS = 20

_optimizer = optax.scale_by_lbfgs()
_directions = jax.jit(jax.vmap(_optimizer.update))


def finish(
    objective: Callable[[np.ndarray, np.ndarray], Any], rows: np.ndarray, start: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Maximise from gradients alone. Returns the parameters, and the gain that each row was last promised.

    optax gives the directions. The line search is here, because the objective streams its
    data and so cannot be traced.
    """
    n_rows, size = start.shape
    height = max(16, 2 ** (n_rows - 1).bit_length())
    parameters, moving, promised = start.copy(), np.ones(n_rows, bool), np.empty(n_rows)
    at = objective(rows, parameters)
    value, gradient = at.value.copy(), at.gradient[:, :size].copy()
    with jax.enable_x64(True):
        state = jax.vmap(_optimizer.init)(pad_rows(parameters, height))
        for _ in range(MAX_STEPS):
            descent, state = _directions(pad_rows(-gradient, height), state, pad_rows(parameters, height))
            step = -np.asarray(descent)[:n_rows]
            # Off a concave region, L-BFGS may point downhill.
            slope = np.vecdot(step, gradient)
            step *= np.sign(slope)[:, None]
            promised[moving] = np.abs(slope[moving]) / 2
            before, searching = value.copy(), np.flatnonzero(moving)
            for _ in range(MAX_HALVINGS):
                trial = objective(rows[searching], parameters[searching] + step[searching])
                better = trial.value > value[searching]
                improved, searching = searching[better], searching[~better]
                parameters[improved] += step[improved]
                value[improved], gradient[improved] = trial.value[better], trial.gradient[better, :size]
                if not len(searching):
                    break
                step /= 2
            moving &= (value > before) & (promised > tolerance)
            if not moving.any():
                break
    return parameters, promised
