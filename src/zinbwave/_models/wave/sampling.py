"""A sample of the cells, and the way back from its fit to all cells."""

import numpy as np
from scipy import sparse

from ..._matrix.counts import Counts
from .model import WaveModel
from .passes import Rows, map_row_blocks


def sample_cells(
    counts: Counts, size: int, n_comps: int, rng: np.random.Generator
) -> tuple[Counts, np.ndarray, np.ndarray]:
    """A copy of `size` cells and their non-empty genes, with both masks; or all, if that saves little or leaves too few."""
    if counts.n_cells > 2 * size:
        cells = rng.permutation(counts.n_cells) < size
        sample = counts.subset(cells)
        sample = Counts(sample.matrix)
        genes = sample.gene_totals > 0
        if n_comps < min(int(genes.sum()), size):
            return sample.subset(genes=genes), cells, genes
    return counts, np.ones(counts.n_cells, bool), np.ones(counts.n_genes, bool)


def extend_model(
    counts: Counts, start: WaveModel, fitted: WaveModel, cells: np.ndarray, genes: np.ndarray
) -> WaveModel:
    """A start for all of `counts`, from the model `fitted` to the masks `cells` and `genes`.

    Other genes keep their parameters in `start`. Each cell's are predicted by a regression within the sample.
    """
    model = start.with_factors(np.zeros((counts.n_cells, fitted.n_comps)))
    parameters, effects = model.gene_parameters(), model.effects()
    parameters[:, -1] = fitted.log_theta.mean()
    parameters[genes], effects[genes] = fitted.gene_parameters(), fitted.effects()
    model = model.with_gene_parameters(parameters).with_effects(effects)

    features = [np.ones(counts.n_cells), np.log(counts.cell_totals), *(link.offset for link in model.links)]
    if fitted.n_comps:
        features += [model.links[0].cell_design, _project_log_counts(counts, model.links[0].alpha)]
    regressors, targets = np.column_stack(features), fitted.cell_parameters()
    predictions = regressors @ np.linalg.lstsq(regressors[cells], targets)[0]
    return model.with_cell_parameters(predictions.clip(targets.min(0), targets.max(0)))


def _project_log_counts(counts: Counts, loadings: np.ndarray) -> np.ndarray:
    n_genes, scales = counts.n_genes, (np.median(counts.cell_totals) / counts.cell_totals).astype(np.float32)

    def project_block(cells: slice, rows: Rows) -> np.ndarray:
        indptr, indices, data = rows
        logs = np.log1p(data * np.repeat(scales[cells], np.diff(indptr)))
        return sparse.csr_array((logs, indices, indptr), (len(indptr) - 1, n_genes)) @ loadings.astype(
            np.float32
        )

    return np.vstack(list(map_row_blocks(counts, project_block, np.arange(n_genes), np.float32)))
