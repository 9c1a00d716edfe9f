"""The solver, on problems with known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from zinbwave._numerics import lbfgs
from zinbwave._numerics.newton import Evaluation, Stopping, maximize


def objective_of(function, curvature_factor=1.0):
    """Row r maximises `function(x - r)`; its curvature is reported times `curvature_factor[r]`."""
    derivatives = jax.jit(lambda x: (function(x), jax.grad(function)(x), -jax.hessian(function)(x)))

    def objective(rows, parameters):
        with jax.enable_x64(True):
            parts = [jax.device_get(derivatives(x)) for x in parameters - rows[:, None]]
        value, gradient, curvature = map(np.array, zip(*parts, strict=True))
        factors = np.broadcast_to(curvature_factor, 3)[rows, None, None]
        return Evaluation(value, gradient, curvature * factors, np.zeros(len(rows)))

    return objective


def rosenbrock(x):
    return -((1 - x[0]) ** 2) - 100 * (x[1] - x[0] ** 2) ** 2


@pytest.mark.parametrize(
    ("function", "peak"),
    [
        (rosenbrock, [1, 1]),
        (lambda x: (jnp.array([5.0, 2000.0]) * x - jnp.exp(x)).sum(), np.log([5, 2000])),
        (lambda x: -jnp.log1p((x - 6.3) ** 2).sum(), [6.3, 6.3]),
        (lambda x: -jnp.sqrt(1 + (x - 9.3) ** 2).sum(), [9.3, 9.3]),
        (lambda x: (x - jnp.maximum(x - 5, 0) ** 2).sum(), [5.5, 5.5]),
    ],
    ids=[
        "curved valley",
        "poisson",
        "convex at the start",
        "full steps diverge",
        "no curvature at the start",
    ],
)
def test_newton_finds_known_maxima(function, peak):
    objective = objective_of(function)
    found = maximize(objective, np.full((3, 2), -1.0), np.ones(2), Stopping(1e-12, 1e-6))
    assert found.converged.all()
    assert not found.stalled.any()
    np.testing.assert_allclose(found.parameters, np.arange(3)[:, None] + peak, atol=1e-5)
    np.testing.assert_allclose(found.value, objective(np.arange(3), found.parameters).value, atol=1e-9)


def test_stalled_rows_are_finished_by_optax(monkeypatch):
    states, directions = [], lbfgs._directions

    def watched(gradient, state, parameters):
        states.append(state)
        return directions(gradient, state, parameters)

    monkeypatch.setattr(lbfgs, "_directions", watched)
    # Newton crawls where the curvature is overstated, and has no step where it is NaN.
    objective = objective_of(rosenbrock, np.array([1, 1e3, np.nan]))
    found = maximize(objective, np.full((3, 2), -1.0), np.ones(2), Stopping(1e-12, 1e-6))
    assert found.stalled.tolist() == [False, True, True]
    assert isinstance(states[0], optax.ScaleByLBFGSState)
    assert found.converged.all()
    np.testing.assert_allclose(found.parameters, np.arange(3)[:, None] + np.ones(2), atol=1e-3)


def test_an_unbounded_row_is_not_called_converged():
    found = maximize(objective_of(lambda x: (x**2).sum()), np.ones((1, 2)), np.ones(2), Stopping(max_steps=5))
    assert not found.converged.any()


@pytest.mark.parametrize("curvature_factor", [1, np.nan], ids=["Newton", "L-BFGS"])
@pytest.mark.parametrize("beyond", [np.nan, -1e9], ids=["NaN", "cliff"])
def test_a_row_that_is_stopped_on_a_slope_is_not_called_converged(beyond, curvature_factor):
    def function(x):
        return jnp.where(x[0] < 1, -((x - 5) ** 2).sum(), beyond)

    found = maximize(objective_of(function, curvature_factor), np.zeros((1, 2)), np.ones(2), Stopping())
    assert found.parameters[0, 0] < 1
    assert not found.converged.any()
    assert found.unreached_gain[0] > 1


def test_a_row_without_a_value_is_not_called_converged():
    objective = objective_of(lambda x: -(x**2).sum() + jnp.nan)
    assert not maximize(objective, np.zeros((1, 2)), np.ones(2), Stopping()).converged.any()
