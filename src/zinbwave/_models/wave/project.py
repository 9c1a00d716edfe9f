"""Extend a fitted ZINB-WaVE model to further cells or genes, with the other side held.

Here a cell or gene without parameters has NaN in their place.
"""

import numpy as np

from ..._matrix.counts import Counts
from .fit import Optimizer, create_backend, evaluate_model
from .gene_step import GeneOptions
from .model import Ridges, WaveModel
from .start import with_starting_cells, with_starting_genes

#: The relative gain of a sweep at which to stop.
TOLERANCE = 2e-7
PLACEMENT_STEPS = 6


def with_cells_fitted(
    counts: Counts, model: WaveModel, reference: WaveModel, ridges: Ridges
) -> tuple[WaveModel, bool]:
    """Fit every cell to the genes that have parameters, starting from the average cell of `reference`.

    Also returns whether the fit converged.
    """
    genes, average = model.fitted_genes, np.nanmean(reference.cell_parameters(), axis=0)
    counts = counts.subset(genes=genes)
    start = model.with_cell_parameters(np.tile(average, (counts.n_cells, 1))).subset(slice(None), genes)
    backend = create_backend(counts, start)
    point = evaluate_model(backend, with_starting_cells(counts, start), ridges, PLACEMENT_STEPS)
    point, _, converged = Optimizer(backend, ridges, None).maximize_objective(point, TOLERANCE)
    return model.with_cell_parameters(point.model.cell_parameters()), converged


def with_genes_fitted(
    counts: Counts, model: WaveModel, genes: np.ndarray, ridges: Ridges, genewise: bool
) -> tuple[WaveModel, bool]:
    """Fit a mask of genes to the cells that have parameters. Genes without counts there are skipped.

    Also returns whether the fit converged.
    """
    cells = model.fitted_cells
    genes = genes & (counts.subset(cells).gene_totals > 0)
    if not genes.any():
        return model, True
    counts, parameters, effects = counts.subset(cells, genes), model.gene_parameters(), model.effects()
    centre = float(np.nanmean(model.log_theta))
    parameters[genes], effects[genes] = 0, 0
    parameters[genes, -1] = centre
    start = model.with_gene_parameters(parameters).with_effects(effects).subset(cells, genes)
    zero_factors = bool(np.nan_to_num(model.links[-1].alpha).any())
    fitted, converged = fit_genes(
        counts,
        with_starting_genes(counts, start),
        ridges._replace(log_theta_centre=centre),
        GeneOptions(genewise, zero_factors, centre=False),
    )
    parameters[genes], effects[genes] = fitted.gene_parameters(), fitted.effects()
    return model.with_gene_parameters(parameters).with_effects(effects), converged


def fit_genes(
    counts: Counts, start: WaveModel, ridges: Ridges, options: GeneOptions
) -> tuple[WaveModel, bool]:
    """With the cells held. Also returns whether the fit converged."""
    backend = create_backend(counts, start)
    optimizer = Optimizer(backend, ridges, options, cell_relaxation=0)
    point, _, converged = optimizer.maximize_objective(evaluate_model(backend, start, ridges), TOLERANCE)
    return point.model, converged


def compute_loglik(counts: Counts, model: WaveModel) -> float:
    return float(evaluate_model(create_backend(counts, model), model, model.ridges(0.0)).gene_logliks.sum())
