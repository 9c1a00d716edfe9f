"""One Newton step of every gene's coefficients, level effects and dispersion, from the sums of a pass.

A gene's log theta is a centre that all genes share plus, if dispersions are gene-wise, its own
deviation. The best centre is the mean, so a ridge on the deviations is the penalty on their variance.
"""

from typing import NamedTuple

import numpy as np

from ..._numerics.likelihood import LOG_THETA_RANGE
from ..._numerics.linalg import eliminate
from .derivatives import LINKS, Derivatives, Term, assemble_derivatives, reduce_tables
from .model import Ridges, WaveModel

#: The largest change of a predictor by one coefficient, by one level, and of the centre of log theta.
MAX_STEP, MAX_LEVEL_STEP, MAX_CENTRE_STEP = 2.0, 1.5, 1.0
#: The ridge of the level effects in a link that has none.
ABSENT_RIDGE = 1e20


class GeneOptions(NamedTuple):
    """Which of a gene's parameters are fitted."""

    genewise: bool
    zero_factors: bool = True  # alpha of logit pi
    centre: bool = True  # the mean of log theta


class GeneDerivatives(NamedTuple):
    """Of the log-likelihood, without the penalty."""

    coefficients: Derivatives  # in `gene_parameters`, with regressors centred within levels
    level_sums: dict[Term, np.ndarray]
    level_means: dict[str, np.ndarray]


def locate_coefficients(model: WaveModel) -> dict[str, np.ndarray]:
    """Each predictor's columns of `gene_parameters`."""
    sizes = [link.beta.shape[1] + model.n_comps for link in model.links]
    indices = np.split(np.arange(sum(sizes) + 1), np.cumsum(sizes))
    return dict(zip((*LINKS[: len(sizes)], "theta"), indices, strict=True))


def compute_gene_step(
    model: WaveModel, derivatives: GeneDerivatives, ridges: Ridges, options: GeneOptions
) -> tuple[np.ndarray, np.ndarray]:
    """The steps of `gene_parameters` and of `effects`."""
    indices, parameters = locate_coefficients(model), model.gene_parameters()
    _, gradient, curvature = derivatives.coefficients
    levels = None if model.levels is None else _LevelSystem(model, derivatives.level_sums, ridges)
    if levels is not None:
        designs = derivatives.level_means | {"theta": np.ones((len(derivatives.level_means["mu"]), 1))}
        reduced = assemble_derivatives(reduce_tables(levels.reduced, designs), indices)
        gradient, curvature = gradient + reduced.gradient, curvature + reduced.curvature

    is_free = np.append(np.ones(parameters.shape[1] - 1, bool), options.genewise)
    if not options.zero_factors and "pi" in indices:
        is_free[indices["pi"][model.links[1].beta.shape[1] :]] = False
    free, centre = np.flatnonzero(is_free), model.get_log_theta_centre(ridges)
    ridge = np.append(model.gene_ridge(ridges), ridges.log_theta)[free]
    regressors = [part for link in model.links for part in (link.cell_design, model.factors)]
    ranges = np.concatenate([*(np.maximum(x.max(0), -x.min(0)) for x in regressors), [1]])[free].clip(1e-3)
    parameters[:, -1] -= centre
    system = curvature[:, free[:, None], free] + np.diag(ridge)

    def solve(vectors: np.ndarray) -> np.ndarray:
        solution = eliminate(system, vectors, MAX_STEP / ranges).solution
        return solution * MAX_STEP / np.abs(solution * ranges).max(1, keepdims=True, initial=MAX_STEP)

    step, coupling = np.zeros_like(parameters), curvature[:, free, -1]
    step[:, free] = solve(gradient[:, free] - parameters[:, free] * ridge)
    if options.centre:
        # Dispersion and inflation explain the same zeros, so the genes' coefficients follow the centre.
        response = -solve(coupling)
        slope = gradient[:, -1].sum() - (coupling * step[:, free]).sum()
        profile_curvature = curvature[:, -1, -1].sum() + (coupling * response).sum()
        centre_step = np.clip(slope / max(abs(profile_curvature), 1e-12), -MAX_CENTRE_STEP, MAX_CENTRE_STEP)
        centre_step = np.clip(centre + centre_step, *LOG_THETA_RANGE) - centre
        step[:, free] += centre_step * response
        step[:, -1] += centre_step
    step[:, -1] = np.clip(model.log_theta + step[:, -1], *LOG_THETA_RANGE) - model.log_theta

    if levels is not None:
        shifts = [means @ step[:, indices[name]].T for name, means in derivatives.level_means.items()]
        return step, levels.compute_step(shifts, step[:, -1])
    return step, np.zeros((len(step), 0))


class _LevelSystem:
    """No cell is in two levels, so each level of each gene has its own 2 x 2 system, which is eliminated first.

    All arrays are (levels x genes). A level's *shift* is the change of its predictor by the coefficients' step.
    """

    def __init__(self, model: WaveModel, sums: dict[Term, np.ndarray], ridges: Ridges) -> None:
        self._levels = [link.levels for link in model.links]
        (mu_ridge, mu_effects), (pi_ridge, pi_effects) = (
            (ABSENT_RIDGE, 0)
            if levels is None
            else (ridges.effects * levels.weights[:, None], levels.effects.T)
            for levels in [*self._levels, None][:2]
        )
        mu_mu, mu_pi, pi_pi, mu_theta, pi_theta = (
            sums.get(term, 0)
            for term in (("mu", "mu"), ("mu", "pi"), ("pi", "pi"), ("mu", "theta"), ("pi", "theta"))
        )
        mu_slope, pi_slope = sums["mu",] - mu_ridge * mu_effects, sums.get(("pi",), 0) - pi_ridge * pi_effects
        # The pivot rule of `eliminate`.
        mu_pivot = np.maximum(np.abs(mu_mu + mu_ridge), np.abs(mu_slope) / MAX_LEVEL_STEP)
        ratio = mu_pi / mu_pivot
        schur = pi_pi + pi_ridge - ratio * mu_pi
        pi_pivot = np.maximum(np.abs(schur), np.abs(pi_slope - ratio * mu_slope) / MAX_LEVEL_STEP)
        mu_mu, pi_pi = mu_mu + (mu_pivot - (mu_mu + mu_ridge)), pi_pi + (pi_pivot - schur)

        def solve(mu: np.ndarray | float, pi: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
            pi_solution = (pi - ratio * mu) / pi_pivot
            return mu / mu_pivot - ratio * pi_solution, pi_solution

        self._step, self._per_theta = solve(mu_slope, pi_slope), solve(mu_theta, pi_theta)
        self._per_shift = per_mu, per_pi = solve(mu_ridge, 0), solve(0, pi_ridge)
        reduced = {
            (): np.zeros_like(mu_pivot),
            ("mu",): mu_ridge * (mu_effects + self._step[0]),
            ("pi",): pi_ridge * (pi_effects + self._step[1]),
            ("theta",): -mu_theta * self._step[0] - pi_theta * self._step[1],
            ("mu", "mu"): mu_mu * per_mu[0] + mu_pi * per_mu[1],
            ("mu", "pi"): mu_mu * per_pi[0] + mu_pi * per_pi[1],
            ("pi", "pi"): mu_pi * per_pi[0] + pi_pi * per_pi[1],
            ("mu", "theta"): mu_ridge * self._per_theta[0],
            ("pi", "theta"): pi_ridge * self._per_theta[1],
            ("theta", "theta"): -mu_theta * self._per_theta[0] - pi_theta * self._per_theta[1],
        }
        self.reduced = {term: x for term, x in reduced.items() if len(model.links) == 2 or "pi" not in term}

    def compute_step(self, shifts: list[np.ndarray], theta_step: np.ndarray) -> np.ndarray:
        """That of `effects`."""
        totals = [
            self._step[link]
            - self._per_theta[link] * theta_step
            + sum(per_shift[link] * shift for per_shift, shift in zip(self._per_shift, shifts, strict=False))
            for link in range(len(shifts))
        ]
        scale = MAX_LEVEL_STEP / np.abs(totals).max(0, initial=MAX_LEVEL_STEP)
        steps = zip(totals, shifts, self._levels, strict=True)
        return np.vstack([total * scale - shift for total, shift, levels in steps if levels is not None]).T
