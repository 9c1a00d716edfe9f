"""Observation weights, made a few genes at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from .._matrix.counts import Counts
from .._matrix.walk import chunks
from .._numerics.likelihood import MIN_WEIGHT
from .._runtime.scratch import StaysHereError
from .._runtime.settings import check_fits
from .wave.model import WaveModel
from .wave.regression import Predictor, entry_blocks, entry_terms

#: Sorting the pairs of a count and its weight takes several copies of them.
BYTES_PER_WEIGHTED_COUNT = 80


class Weights(ABC):
    """Weights for the entries of `counts`."""

    counts: Counts

    @abstractmethod
    def of_genes(self, genes: np.ndarray) -> np.ndarray:
        """A (genes x cells) array."""

    def of_positive_counts(self) -> np.ndarray | None:
        """In the order of `Counts.transposed.data`; None if they are all 1."""
        counts = self.counts

        def parts() -> Iterator[np.ndarray]:
            for genes in chunks(counts.n_genes, counts.n_cells):
                yield self.of_genes(np.r_[genes])[counts.transposed[genes].nonzero()]

        if all((part == 1).all() for part in parts()):
            return None
        size = BYTES_PER_WEIGHTED_COUNT * counts.matrix.nnz
        check_fits(size, "Tabulating weights below 1 at positive counts", "Test fewer cells at a time.")
        return np.concatenate(list(parts())).astype(np.float64)


class ModelWeights(Weights):
    """The posterior probabilities, under a ZINB model, that counts are not excess zeros."""

    def __init__(self, counts: Counts, predictors: Sequence[Predictor], parameters: np.ndarray) -> None:
        self.counts, self.predictors, self.parameters = counts, predictors, parameters
        self._blocks = entry_blocks(weight_terms, counts.by_gene, predictors, None)

    @classmethod
    def of(cls, counts: Counts, model: WaveModel) -> ModelWeights:
        return cls(counts, model.gene_predictors(), model.gene_parameters())

    def of_genes(self, genes: np.ndarray) -> np.ndarray:
        parameters = self.parameters[genes]
        return self._blocks.entries(
            genes, ([link.of_rows(genes, parameters) for link in self.predictors], parameters[:, -1])
        )

    def of_positive_counts(self) -> None:
        return None


def weight_terms(tiles: Any, of_rows: Any, of_columns: Any) -> list[jax.Array]:
    weight = entry_terms(tiles[0], of_rows, of_columns).weight
    # A gene without counts has no parameters, and no excess zeros.
    return [jnp.where(jnp.isnan(weight), 1.0, jnp.clip(weight, MIN_WEIGHT, 1))]


class GivenWeights(Weights):
    """Weights from a (cells x genes) array, whose rows `cells` and columns `genes` go with `counts`."""

    def __init__(self, counts: Counts, array: Any, cells: np.ndarray, genes: np.ndarray) -> None:
        self.counts, self._array, self._cells, self._genes = counts, array, cells, genes

    def __getstate__(self) -> None:
        raise StaysHereError("A layer of weights is too large to send to each worker.")

    def of_genes(self, genes: np.ndarray) -> np.ndarray:
        part = self._array[:, self._genes[genes]]
        return (part.toarray() if sparse.issparse(part) else np.asarray(part))[self._cells].T


@dataclass(frozen=True)
class MappedWeights(Weights):
    """A function of other weights, applied a gene at a time. It must keep a weight of 1 at 1."""

    counts: Counts
    source: Weights
    function: Callable[[np.ndarray], np.ndarray]

    def of_genes(self, genes: np.ndarray) -> np.ndarray:
        return self.function(self.source.of_genes(genes))

    def of_positive_counts(self) -> np.ndarray | None:
        return None if self.source.of_positive_counts() is None else super().of_positive_counts()


@dataclass(frozen=True)
class SomeWeights(Weights):
    """Other weights at some of their `cells` and `genes`, which go with `counts`."""

    counts: Counts
    source: Weights
    cells: np.ndarray | slice
    genes: np.ndarray  # -1 for a gene that is to be unweighted

    def of_genes(self, genes: np.ndarray) -> np.ndarray:
        chosen = self.genes[genes]
        weights = np.ones((len(genes), self.counts.n_cells), np.float32)
        if (weighted := chosen >= 0).any():
            found = self.source.of_genes(chosen[weighted])[:, self.cells]
            weights = weights.astype(np.result_type(weights, found), copy=False)
            weights[weighted] = found
        return weights

    def of_positive_counts(self) -> np.ndarray | None:
        return None if isinstance(self.source, ModelWeights) else super().of_positive_counts()


def weight_sums(counts: Counts, weights: Weights | None, sets: np.ndarray) -> np.ndarray:
    """Each gene's sums of weights over the columns of (cells x sets) indicators."""
    if weights is None:
        return np.tile(sets.sum(0, dtype=np.float64), (counts.n_genes, 1))
    return counts.map_genes(lambda genes: weights.of_genes(genes) @ sets.astype(np.float64))
