"""Every gene's weights and counts, summed at pseudo-cells along the offset. Fits of many designs can share them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..._matrix.counts import Counts
from ..._matrix.walk import DENSE_ENTRIES, SPARSE_ENTRIES, chunks
from ..._numerics.pseudo_cells import PseudoCells
from ..._numerics.strata import Strata, indicators
from ..._runtime.settings import settings
from ..weights import MappedWeights, SomeWeights, Weights
from .zero_weights import zero_weights

#: The share of the budget that two tables of all genes may take.
POOLED_SHARE = 1 / 16
INTERPOLATION_ERROR = 1e-10

type Function = Callable[[np.ndarray], np.ndarray]


class Pool:
    """For any design whose rows are constant within `strata`."""

    def __init__(self, counts: Counts, pseudo: PseudoCells, lowest: float) -> None:
        self._counts, self._pseudo, self._readers = counts, pseudo, dict[object, tuple[object, Function]]()
        self.offset, self.cells = pseudo.points[:, 1] + lowest, pseudo.members
        #: Whether the sums of all genes fit the budget. If not, they are made again whenever they are read.
        self.is_kept = 16 * counts.n_genes * len(pseudo) < POOLED_SHARE * settings.max_memory

    @classmethod
    def of(cls, counts: Counts, offset: np.ndarray, strata: Strata) -> Pool | None:
        """None unless the pseudo-cells are fewer than the cells."""
        width = np.ptp(offset) + 1e-6
        # log(1 + mu / theta) has its nearest singularities at a distance of pi from the real axis.
        n_nodes = max(2, int(np.ceil(-np.log(INTERPOLATION_ERROR) / np.arcsinh(2 * np.pi / width))))
        if len(strata) * n_nodes >= counts.n_cells:
            return None
        points = np.column_stack([strata.codes, offset - offset.min()])
        return cls(counts, PseudoCells.of(points, np.array([0, width]), n_nodes), offset.min())

    def reader(
        self, weights: Weights | None, of_counts: Function | None = None, maps: tuple[Function, ...] = ()
    ) -> Function:
        """From genes to (genes x pseudo-cells) sums: of the weights, times any function of the counts that is 0 at 0."""
        counts, sizes = self._counts, self._pseudo.sizes
        if weights is None and of_counts is None:
            return lambda genes: np.tile(sizes, (len(genes), 1))
        if isinstance(weights, MappedWeights):
            return self.reader(weights.source, of_counts, (weights.function, *maps))
        # Comparisons differ in which genes keep their weights, so each chooses among the same sums.
        if isinstance(weights, SomeWeights) and weights.source.counts is counts:
            plain, weighted = self.reader(None, of_counts), self.reader(weights.source, of_counts, maps)
            chosen = weights.genes
            return lambda genes: np.where(
                chosen[genes, None] < 0, plain(genes), weighted(chosen[genes].clip(0))
            )
        if (key := (id(weights), of_counts, maps)) not in self._readers:
            mapped = weights
            for function in maps:
                mapped = mapped and MappedWeights(counts, mapped, function)
            work, at_once = self._summing(mapped, of_counts)
            if self.is_kept:
                read = partial(np.take, counts.map_genes(work, at_once=at_once), axis=0)
            else:
                read = partial(_in_parts, work, at_once)
            self._readers[key] = weights, read  # the weights are held, lest their id be used again
        return self._readers[key][1]

    def _summing(self, weights: Weights | None, of_counts: Function | None) -> tuple[Function, int]:
        """With the number of genes that it should take at once."""
        counts, pseudo = self._counts, self._pseudo
        at_once = min(
            SPARSE_ENTRIES * counts.n_genes // max(counts.matrix.nnz, 1), DENSE_ENTRIES // len(pseudo)
        )
        if_dense = DENSE_ENTRIES // counts.n_cells

        if of_counts is not None:

            def of_values(genes: np.ndarray) -> np.ndarray:
                piece = counts.transposed[genes].tocsc()
                own = 1.0 if weights is None else weights.of_genes(genes)[piece.tocoo().coords]
                return pseudo.sums(piece, own * of_counts(piece.data.astype(np.float64)))[0]

            return of_values, at_once if weights is None else if_dense
        assert weights is not None
        if (zeros := zero_weights(weights)) is None:
            return lambda genes: pseudo.dense_sums(weights.of_genes(genes)), if_dense
        shared = indicators(zeros.bins.codes).T @ pseudo.matrix()

        def of_weights(genes: np.ndarray) -> np.ndarray:
            piece, of_zeros = counts.transposed[genes].tocsc(), zeros.of_genes(genes).astype(np.float64)
            bins = np.repeat(zeros.bins.codes, np.diff(piece.indptr))
            return of_zeros @ shared + pseudo.sums(piece, 1 - of_zeros[piece.indices, bins])[0]

        return of_weights, min(at_once, DENSE_ENTRIES // len(zeros.bins))


def _in_parts(work: Function, at_once: int, genes: np.ndarray) -> np.ndarray:
    return np.concatenate([work(genes[part]) for part in chunks(len(genes), limit=at_once)])
