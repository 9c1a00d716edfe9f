"""The four models, their priors, and the coordinates in which their posteriors are explored.

With dispersion phi, a ZINB count of mean m has variance m + m^2 (exp(a + b) - 1), where
a = log(1 + phi) and b = -log(1 - pi). Data pin down a + b long before they can split it, so the
coordinates are log(a + b) and log(b / a), in which that ridge is straight. The log standard
deviations of the factors' intercepts follow. Together these are a model's *hyperparameters*.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._numerics.likelihood import LOG_THETA_RANGE
from .cells import Cells

#: Simplest first.
MODELS = ("P", "NB", "ZIP", "ZINB")
PRIORS = ("default", "scrate")
SLOPE_SD = 2.5
#: An NB of this shape is a Poisson to double precision.
POISSON_LOG_THETA = 50.0
_FLAT_SD = 100.0
_LOG_PART_RANGE = (-40.0, 3.4)  # of a and b
_LOG_SD_RANGE = (-12.0, 4.0)


class Parameters(NamedTuple):
    """What is given while the coefficients are integrated out. The last axis runs over problems."""

    log_theta: np.ndarray
    logit_pi: np.ndarray
    precision: np.ndarray  # of each coefficient's normal prior
    prior_mean: np.ndarray

    def take(self, problems: np.ndarray) -> Parameters:
        return Parameters(*(part.take(problems, axis=-1) for part in self))


@dataclass(frozen=True)
class Family:
    """One of `MODELS`, under one of `PRIORS`; or under None, with flat priors and fixed effects only."""

    name: str
    priors: str | None
    cells: Cells

    @property
    def dispersed(self) -> bool:
        return self.name.endswith("NB")

    @property
    def inflated(self) -> bool:
        return self.name.startswith("ZI")

    @property
    def n_shape(self) -> int:
        """How many hyperparameters shape the count distribution."""
        return self.dispersed + self.inflated

    @property
    def size(self) -> int:
        return self.n_shape + (self.cells.n_factors if self.priors else 0)

    def _parts(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """log a and log b; one that the model lacks is meaningless."""
        if self.n_shape < 2:
            only = points[:, 0] if self.n_shape else np.zeros(len(points))
            return only, only
        log_a = points[:, 0] - np.logaddexp(0, points[:, 1])
        return log_a, log_a + points[:, 1]

    def parameters(self, points: np.ndarray) -> Parameters:
        """From (problems x size) hyperparameters."""
        log_phi, logit_pi = (np.log(np.expm1(_bounded_exp(part))) for part in self._parts(points))
        log_theta = np.minimum(-log_phi, LOG_THETA_RANGE[1])
        owner = self.cells.owner
        sd = np.full((len(owner), len(points)), SLOPE_SD if self.priors else _FLAT_SD)
        mean = np.zeros_like(sd)
        if self.priors:
            # R's intercept is the log rate per count; ours is the log mean of a typical cell.
            sd[0], mean[0] = (10.0, self.cells.log_unit) if self.priors == "scrate" else (5.0, 0.0)
            sd[owner >= 0] = self.factor_sds(points).T[owner[owner >= 0]]
        if not self.dispersed:
            log_theta = np.full(len(points), POISSON_LOG_THETA)
        return Parameters(log_theta, logit_pi, sd**-2.0, mean)

    def factor_sds(self, points: np.ndarray) -> np.ndarray:
        return np.exp(points[:, self.n_shape :].clip(*_LOG_SD_RANGE))

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        """The density of the hyperparameters in their coordinates, up to a constant."""
        total = np.zeros(len(points))
        if self.priors is None:
            return total
        log_a, log_b = self._parts(points)
        a, b = (np.exp(part.clip(-200, 6)) for part in (log_a, log_b))
        log_theta = -np.log(np.expm1(a))
        as_r = self.priors == "scrate"
        if self.dispersed:
            shape_prior = _R_SHAPE_PRIORS[self.name] if as_r else _default_shape_prior
            total += shape_prior(log_theta) + np.log(a / -np.expm1(-a))
        if self.inflated:
            total += log_b - b  # pi is uniform
        log_sds = points[:, self.n_shape :]
        if as_r and self.name == "NB":
            log_sds = log_sds - log_theta[:, None]  # rstanarm scales them by the shape
        return total + (_half_t if as_r and self.inflated else _exponential)(log_sds).sum(1)


def _bounded_exp(log_part: np.ndarray) -> np.ndarray:
    return np.exp(log_part.clip(*_LOG_PART_RANGE))


# Each prior is the density of the logarithm of its variable.


def _exponential(log_x: np.ndarray) -> np.ndarray:
    return log_x - np.exp(np.minimum(log_x, 200))


def _half_t(log_x: np.ndarray) -> np.ndarray:
    """With 3 degrees of freedom and a scale of 2.5."""
    return log_x - 2 * np.logaddexp(0, 2 * log_x - np.log(3 * 2.5**2))


def _default_shape_prior(log_theta: np.ndarray) -> np.ndarray:
    """Exponential on the biological coefficient of variation, which shrinks towards the Poisson."""
    return _exponential(-log_theta / 2)


_R_SHAPE_PRIORS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "NB": _exponential,
    "ZINB": lambda log_theta: 0.01 * (log_theta - np.exp(log_theta)),
}
