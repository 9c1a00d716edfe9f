"""The default fit with factors, whose penalty and zero model are chosen from the counts.

The ridges on W and alpha are normal priors. Only the product of their variances matters, and it is
estimated by EM with Laplace posteriors (empirical Bayes). The zero model gets factors only if
they predict held-out entries better.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._matrix.counts import Counts
from ..._runtime.settings import check_fits
from . import fit as wave_fit
from .backend import Backend
from .balance import rotate_to_principal_axes
from .dense_backend import DenseBackend, DeviceCounts
from .fit import FitSettings, Optimizer, Point, WaveFit, evaluate_model
from .gene_step import GeneOptions, locate_coefficients
from .held_out import Split, compare_scores
from .model import Ridges, WaveModel
from .regression import working_memory
from .sampling import extend_model, sample_cells
from .start import initialize_uninflated_model, with_principal_components

#: Past twice as many cells, the fit is made on so many, and all cells then get a fixed number of sweeps.
SUBSAMPLE, PLACEMENT_STEPS, FINAL_SWEEPS = 5000, 4, 1
#: The first ridge, as the geometric mean of those on W and alpha; and the sweeps in which it is learnt.
FIRST_RIDGE, PRIOR_SWEEPS = 3.0, 6
#: Factors in the zero model are tried for so many sweeps, and kept if they gain so many standard errors.
TRIAL_SWEEPS, MIN_Z_SCORE = 3, 3.0
#: The relative gain of a sweep at which to stop. What follows is a drift of the zero model, which predicts
#: held-out entries no better; a small fit goes further, as that costs nothing.
TOLERANCE, SMALL_TOLERANCE = 3e-4, 1e-5


class Prior(NamedTuple):
    """What is chosen from the counts."""

    ridge: float
    zero_factors: bool

    def epsilon(self, model: WaveModel) -> float:
        return self.ridge * float(np.sqrt(len(model.factors) * len(model.log_theta)))

    def ridges(self, model: WaveModel) -> Ridges:
        return model.ridges(self.epsilon(model))

    def create_optimizer(self, backend: Backend, model: WaveModel, settings: FitSettings) -> Optimizer:
        options = GeneOptions(settings.genewise, self.zero_factors)
        return Optimizer(backend, self.ridges(model), options, on_sweep=settings.on_sweep)


class EmbeddingFit(NamedTuple):
    """A fit, and what it adds to one under a given penalty."""

    fit: WaveFit
    zero_factors: bool


def fit_embedding(
    counts: Counts, blank: WaveModel, n_comps: int, settings: FitSettings, rng: np.random.Generator
) -> EmbeddingFit:
    """`settings.epsilon` is not read."""
    start = initialize_embedding(counts, blank, n_comps)
    sample, cells, genes = sample_cells(counts, SUBSAMPLE, n_comps, rng)
    model = with_principal_components(sample, start.subset(cells, genes), n_comps, rng)
    model, prior = estimate_prior(Split.from_counts(sample, rng), model, settings)
    backend, ridges = DenseBackend(DeviceCounts(sample), em_curvature=True), prior.ridges(model)
    point, trace, converged = fit_under_prior(
        backend, evaluate_model(backend, model, ridges, 1), prior, settings
    )
    if cells.all():
        # Cells end at their optimum, where `project` would put them.
        model = prior.create_optimizer(backend, model, settings).balance_model(point.model)
        candidates = point, evaluate_model(backend, model, ridges, PLACEMENT_STEPS)
        point = max(candidates, key=lambda candidate: candidate.compute_objective(ridges))
    else:
        backend = DenseBackend(DeviceCounts(counts), em_curvature=True)
        point = evaluate_model(backend, extend_model(counts, start, point.model, cells, genes), ridges, 1)
        point, trace, _ = fit_under_prior(backend, point, prior, replace(settings, max_sweeps=FINAL_SWEEPS))
        ridges = prior.ridges(point.model)
    model = rotate_to_principal_axes(point.model)
    trace[-1] = point._replace(model=model).compute_objective(ridges)
    fit = WaveFit(model, prior.epsilon(model), np.array(trace), model.penalty(ridges), converged)
    return EmbeddingFit(fit, prior.zero_factors)


def initialize_embedding(counts: Counts, blank: WaveModel, n_comps: int) -> WaveModel:
    """Without the factors yet, once it is known that they fit in memory."""
    size = n_comps + max(link.cell_design.shape[1] for link in blank.links)
    # Beside the genes' systems: copies of the cells' parameters, and the masks of hidden entries.
    masks = 7 * min(counts.n_cells, 2 * SUBSAMPLE) * counts.n_genes
    check_fits(
        2 * working_memory(counts.n_genes, 0, size) + 80 * counts.n_cells * size + masks,
        f"Embedding {counts.n_cells:,} cells by {counts.n_genes:,} genes with {n_comps} factors",
        "Lower `n_comps`, or choose fewer `latent_genes`.",
    )
    return initialize_uninflated_model(counts, blank)


def estimate_prior(split: Split, start: WaveModel, settings: FitSettings) -> tuple[WaveModel, Prior]:
    """From a model on whose factors no gene loads yet. Also returns the fit so far."""

    def run_sweep(point: Point, prior: Prior) -> Point:
        return prior.create_optimizer(split.training, start, settings).run_sweep(point)[0]

    prior = Prior(FIRST_RIDGE, False)
    point = run_sweep(evaluate_model(split.training, start, prior.ridges(start)), prior)
    for _ in range(PRIOR_SWEEPS):
        point = run_sweep(point, prior)
        prior = prior._replace(ridge=_estimate_ridge(point, prior))
    if len(start.links) == 1:
        return point.model, prior
    full_point, full_prior = point, prior._replace(zero_factors=True)
    for _ in range(TRIAL_SWEEPS):
        point, full_point = run_sweep(point, prior), run_sweep(full_point, full_prior)
    gain, error = compare_scores(split.score_model(full_point.model), split.score_model(point.model))
    if gain > MIN_Z_SCORE * error:
        point, prior = full_point, full_prior
    return point.model, prior._replace(ridge=_estimate_ridge(point, prior))


def fit_under_prior(
    backend: Backend, point: Point, prior: Prior, settings: FitSettings
) -> tuple[Point, list[float], bool]:
    """As `Optimizer.maximize_objective`."""
    is_small = backend.counts.n_cells * backend.counts.n_genes <= wave_fit.SMALL_ENTRIES
    point, trace, converged = prior.create_optimizer(backend, point.model, settings).maximize_objective(
        point, SMALL_TOLERANCE if is_small else TOLERANCE, settings.max_sweeps
    )
    return (
        point,
        trace,
        converged or (len(trace) > 2 and trace[-1] - trace[-3] <= 2 * TOLERANCE * abs(trace[-1])),
    )


def _estimate_ridge(point: Point, prior: Prior) -> float:
    """One step of EM for the variances of W and alpha."""
    model, ridges, squares = point.model, prior.ridges(point.model), []
    links = model.links[: 1 + prior.zero_factors]
    for link, beta_ridge, index in zip(links, ridges.beta, locate_coefficients(model).values(), strict=False):
        ridge = np.append(beta_ridge + 1e-6, [ridges.alpha] * model.n_comps)
        covariance = np.linalg.inv(
            point.genes.coefficients.curvature[:, index[:, None], index] + np.diag(ridge)
        )
        squares.append(link.alpha**2 + np.einsum("rkk->rk", covariance)[:, -model.n_comps :].clip(0))
    return float((np.mean(squares) * (np.mean(model.factors**2) + point.factor_variance)) ** -0.5)
