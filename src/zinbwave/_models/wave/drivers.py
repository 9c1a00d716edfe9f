"""Ways to a ZINB-WaVE fit: from nothing, around given factors, and down a list of ranks."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..._matrix.counts import Counts
from .fit import FitSettings, WaveFit, create_backend, fit_wave
from .model import WaveModel
from .restart import refit_from_nb
from .sampling import extend_model, sample_cells
from .start import initialize_model, initialize_uninflated_model

#: The warm-up's sample has the largest of these sizes, if that is under half of the cells.
SAMPLE_SIZE, CELLS_PER_LEVEL, SAMPLE_FRACTION = 5000, 200, 0.05
#: The warm-up's ridge on the genes' intercepts of logit pi. It keeps them off the plateaus at pi = 0 and pi = 1
#: until the cells have settled, which leads to better optima.
WARM_UP_ZERO_RIDGE, WARM_UP_TOLERANCE = 1.0, 1e-4
#: Factors overfit a sample and then misplace the other cells, so their warm-up is short and more penalised.
LATENT_SAMPLE_SWEEPS, LATENT_SAMPLE_PENALTY = 12, 4
#: After a sample: the Newton steps that place all cells, and the relative gain of a sweep at which to stop.
PLACEMENT_STEPS, SAMPLED_TOLERANCE = 2, 5e-5


def fit_from_scratch(
    counts: Counts, blank: WaveModel, n_comps: int, settings: FitSettings, rng: np.random.Generator
) -> WaveFit:
    """A warm-up, on a sample if there are many cells, and then sweeps over all cells."""
    n_levels = 0 if blank.levels is None else len(blank.levels.weights)
    size = max(SAMPLE_SIZE, CELLS_PER_LEVEL * n_levels, int(SAMPLE_FRACTION * counts.n_cells))
    sample, cells, genes = sample_cells(counts, size, n_comps, rng)
    start = initialize_model(sample, blank.subset(cells, genes), n_comps, rng)
    backend = create_backend(sample, start)
    warm_up = replace(settings, tolerance=WARM_UP_TOLERANCE, zero_ridge=WARM_UP_ZERO_RIDGE)
    if cells.all():
        fit = fit_wave(backend, fit_wave(backend, start, warm_up).model, settings)
        return refit_from_nb(backend, start, fit, settings)
    if n_comps:
        epsilon = LATENT_SAMPLE_PENALTY * settings.epsilon
        warm_up = replace(warm_up, epsilon=epsilon, max_sweeps=LATENT_SAMPLE_SWEEPS)
    fitted = refit_from_nb(backend, start, fit_wave(backend, start, warm_up), warm_up).model
    start = extend_model(counts, initialize_uninflated_model(counts, blank), fitted, cells, genes)
    settings = replace(settings, tolerance=SAMPLED_TOLERANCE)
    return fit_wave(create_backend(counts, start), start, settings, PLACEMENT_STEPS)


def fit_with_fixed_factors(
    counts: Counts, blank: WaveModel, factors: np.ndarray, settings: FitSettings, rng: np.random.Generator
) -> WaveFit:
    """Fit all but W."""
    fit = fit_from_scratch(counts, blank.with_factors(factors).factors_as_covariates(), 0, settings, rng)
    model = fit.model.covariates_as_factors(factors.shape[1])
    penalty = model.penalty(model.ridges(settings.epsilon))
    return replace(fit, model=model, trace=fit.trace + fit.penalty - penalty, penalty=penalty)


def fit_ranks(
    counts: Counts, blank: WaveModel, ranks: Iterable[int], settings: FitSettings, rng: np.random.Generator
) -> Iterator[WaveFit]:
    """From the largest rank down, each starting from the leading factors of the one before."""
    largest, *others = sorted(ranks, reverse=True)
    yield (fit := fit_from_scratch(counts, blank, largest, settings, rng))
    for n_comps in others:
        start = fit.model.with_first_factors(n_comps)
        yield (fit := fit_wave(create_backend(counts, start), start, settings))


def compute_information_criteria(fit: WaveFit, genewise: bool) -> dict[str, float]:
    """AIC and BIC as R zinbwave counts them: every parameter in full, and cells as the sample."""
    model = fit.model
    n_parameters = model.cell_parameters().size + model.gene_parameters()[:, :-1].size
    n_parameters += sum(link.levels.effects[:, 1:].size for link in model.links if link.levels is not None)
    n_parameters += len(model.log_theta) if genewise else 1
    return {
        "n_parameters": n_parameters,
        "aic": 2 * n_parameters - 2 * fit.loglik,
        "bic": np.log(len(model.factors)) * n_parameters - 2 * fit.loglik,
    }
