"""A fit's weights as a layer: dense if that is small, and otherwise computed on demand."""

from typing import Any

import numpy as np

from ..._matrix.counts import Counts
from ..._matrix.sources import MAX_STRIP_WIDTH
from ..._runtime.settings import settings
from ..._runtime.threads import one_task
from ..weights import weight_terms
from .model import WaveModel

#: Every copy or subset of an AnnData copies a dense layer, and only extends the graph of a lazy one.
MAX_DENSE_BYTES = 4 * 10**8
MAX_BUDGET_FRACTION = 1 / 4
CHUNK_CELLS = 4096


def weights_layer(counts: Counts, model: WaveModel) -> Any:
    """(cells x genes) in single precision, as a NumPy or a Dask array."""
    if 4 * counts.n_cells * counts.n_genes <= min(MAX_DENSE_BYTES, MAX_BUDGET_FRACTION * settings.max_memory):
        return weight_matrix(counts, model)
    import dask.array  # slow to import

    return dask.array.from_array(
        _LazyWeights(counts, model),
        (CHUNK_CELLS, MAX_STRIP_WIDTH),
        name=False,
        fancy=False,
        meta=np.empty((0, 0), np.float32),
    )


class _LazyWeights:
    """It keeps the fit's own copy of the counts, and so is proof against later changes to the AnnData."""

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, counts: Counts, model: WaveModel) -> None:
        self._matrix, self._model, self.shape = counts.matrix, model, counts.matrix.shape

    def __getitem__(self, key: tuple[slice | int, slice | int]) -> np.ndarray:
        cells, genes = (np.arange(size)[part] for size, part in zip(self.shape, key, strict=True))
        weights = np.empty((cells.size, genes.size), self.dtype)
        if weights.size:
            counts = Counts(self._matrix[cells.ravel()][:, genes.ravel()])
            with one_task():
                weights = weight_matrix(counts, self._model.subset(cells.ravel(), genes.ravel()))
        return weights.reshape(cells.shape + genes.shape)


def weight_matrix(counts: Counts, model: WaveModel) -> np.ndarray:
    """A model's weights as one (cells x genes) array, in single precision."""
    return model.entries(counts, weight_terms)
