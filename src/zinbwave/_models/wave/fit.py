"""The ZINB-WaVE optimiser. A sweep is one Newton step of the genes, then one pass that steps the cells."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._matrix.counts import Counts
from ..._numerics.log_gammas import gamma_derivatives
from ..._runtime.device import on_accelerator
from ..._runtime.settings import check_fits
from .backend import Backend, compute_level_means
from .balance import rebalance_model, rotate_to_principal_axes
from .dense_backend import DenseBackend, DeviceCounts
from .derivatives import assemble_derivatives
from .gene_step import GeneDerivatives, GeneOptions, compute_gene_step, locate_coefficients
from .model import LOGIT_INTERCEPT_RIDGE, Ridges, WaveModel
from .regression import working_memory
from .sparse_backend import SparseBackend, find_strata

MAX_SWEEPS = 500
#: The relative gain of a sweep at which to stop, without and with factors or many levels (R stops at 1e-4).
#: With those, the tail is a slow drift of the zero model that hardly moves the embedding or the tests.
TOLERANCE, LATENT_TOLERANCE = 1e-6, 2e-5
#: Up to this many entries the tail costs little, and every fit gets the tight tolerance.
SMALL_ENTRIES = 2**17
#: A sweep that lowers the objective is repeated with these multiples of all steps.
STEP_SCALES = (1.0, 0.4, 0.1, 0.02, 0.002)
#: Cells and genes move each other's optima for many sweeps, so the cells' steps are over-relaxed by this factor.
CELL_RELAXATION = 1.4


@dataclass(frozen=True)
class FitSettings:
    """What a fit is asked for, beside its designs."""

    epsilon: float
    genewise: bool = False  # a dispersion for each gene, rather than a common one
    on_sweep: Callable[[], object] = lambda: None
    max_sweeps: int | None = None  # None is `MAX_SWEEPS`
    tolerance: float = 0  # applies if it is looser than the default
    zero_ridge: float = LOGIT_INTERCEPT_RIDGE  # on the genes' intercepts of logit pi


@dataclass(frozen=True)
class WaveFit:
    """A fitted model and how it was reached."""

    model: WaveModel
    epsilon: float
    trace: np.ndarray  # the objective at the start and after each sweep
    penalty: float
    converged: bool

    @property
    def loglik(self) -> float:
        return float(self.trace[-1] + self.penalty)


class Point(NamedTuple):
    """A model, with the genes' derivatives there."""

    model: WaveModel
    genes: GeneDerivatives
    factor_variance: float

    @property
    def gene_logliks(self) -> np.ndarray:
        return self.genes.coefficients.value

    def compute_objective(self, ridges: Ridges) -> float:
        return float(self.gene_logliks.sum()) - self.model.penalty(ridges)


def create_backend(counts: Counts, model: WaveModel) -> Backend:
    if not on_accelerator() and (strata := find_strata(model)) is not None:
        return SparseBackend(counts, strata)
    size = model.gene_parameters().shape[1]
    check_fits(
        working_memory(counts.n_genes, 0, size),
        f"A model with {size} parameters for each gene",
        "Drop covariates or merge their levels, or work on fewer cells or genes.",
    )
    return DenseBackend(DeviceCounts(counts))


def evaluate_model(
    backend: Backend, model: WaveModel, ridges: Ridges, n_steps: int = 0, step_scale: float = 1.0
) -> Point:
    """One pass, in which each cell first takes `n_steps` Newton steps."""
    result = backend.run_pass(model, ridges, n_steps, step_scale)
    value, gradient, curvature = sums = assemble_derivatives(result.gene_sums, locate_coefficients(model))
    gammas = gamma_derivatives(backend.histogram, np.arange(len(value)), model.log_theta).T
    value += gammas[0]
    gradient[:, -1] += gammas[1]
    curvature[:, -1, -1] += gammas[2]
    genes = GeneDerivatives(sums, result.level_sums, compute_level_means(model))
    return Point(model.with_cell_parameters(result.cell_parameters), genes, result.factor_variance)


class Optimizer(NamedTuple):
    """Sweeps under one penalty. Without `gene_options` the genes are held, and with a `cell_relaxation` of 0 the cells."""

    backend: Backend
    ridges: Ridges
    gene_options: GeneOptions | None
    cell_relaxation: float = 1.0
    on_sweep: Callable[[], object] = lambda: None

    def run_sweep(self, point: Point) -> tuple[Point, float]:
        """Steps are not checked one by one. If together they lower the objective, they are shortened.

        Returns the next point; and 0, or by how much even the shortest steps lowered the objective.
        """
        self.on_sweep()
        model, objective = point.model, point.compute_objective(self.ridges)
        steps = self.gene_options and compute_gene_step(model, point.genes, self.ridges, self.gene_options)
        for scale in STEP_SCALES:
            candidate = self._apply_steps(model, *steps, scale) if steps else model
            cell_scale = scale * self.cell_relaxation
            trial = evaluate_model(self.backend, candidate, self.ridges, int(cell_scale > 0), cell_scale)
            if (loss := objective - trial.compute_objective(self.ridges)) <= 0:
                return trial, 0.0
        return point, loss

    def maximize_objective(
        self, point: Point, tolerance: float, max_sweeps: int | None = None
    ) -> tuple[Point, list[float], bool]:
        """Also returns the objectives, and whether a sweep's relative gain fell below `tolerance`."""
        trace = [point.compute_objective(self.ridges)]
        for _ in range(max_sweeps or MAX_SWEEPS):
            point, loss = self.run_sweep(point)
            trace.append(point.compute_objective(self.ridges))
            threshold = tolerance * abs(trace[-1])
            if loss != 0:  # at an optimum, only by rounding
                return point, trace, bool(loss <= max(threshold, TOLERANCE * abs(trace[-1])))
            # A shortened step gains little too, so two sweeps are averaged.
            if len(trace) > 2 and trace[-1] - trace[-3] <= 2 * threshold:
                return point, trace, True
        return point, trace, False

    def balance_model(self, model: WaveModel) -> WaveModel:
        if self.gene_options is None or self.gene_options.zero_factors or len(model.links) == 1:
            return rebalance_model(model, self.ridges)
        # Balancing logit pi would move a part of the cells' intercepts into its loadings.
        ridges = self.ridges._replace(beta=self.ridges.beta[:1], gamma=self.ridges.gamma[:1])
        mean = rebalance_model(replace(model, links=model.links[:1]), ridges)
        return replace(mean, links=(*mean.links, *model.links[1:]))

    def _apply_steps(
        self, model: WaveModel, step: np.ndarray, effects: np.ndarray, scale: float
    ) -> WaveModel:
        model = model.with_gene_parameters(model.gene_parameters() + scale * step)
        model = model.with_effects(model.effects() + scale * effects)
        return self.balance_model(model) if self.cell_relaxation else model


def fit_wave(backend: Backend, start: WaveModel, settings: FitSettings, placement_steps: int = 0) -> WaveFit:
    """Maximise the penalised likelihood.

    No cell or gene of the counts may be empty. The cells first take `placement_steps` Newton steps.
    """
    ridges = start.ridges(settings.epsilon, zero_ridge=settings.zero_ridge)
    is_latent = start.n_comps > 0 or start.levels is not None
    is_large = backend.counts.n_cells * backend.counts.n_genes > SMALL_ENTRIES
    tolerance = max(settings.tolerance, LATENT_TOLERANCE if is_latent and is_large else TOLERANCE)
    optimizer = Optimizer(backend, ridges, GeneOptions(settings.genewise), CELL_RELAXATION, settings.on_sweep)
    point = evaluate_model(backend, start, ridges, placement_steps)
    point, trace, converged = optimizer.maximize_objective(point, tolerance, settings.max_sweeps)
    model = rotate_to_principal_axes(point.model) if start.n_comps else point.model
    penalty = model.penalty(ridges)
    trace[-1] = max(trace[-1], float(point.gene_logliks.sum()) - penalty)
    return WaveFit(model, settings.epsilon, np.array(trace), penalty, converged)
