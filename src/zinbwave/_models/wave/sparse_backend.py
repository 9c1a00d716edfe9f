"""Passes on a CPU whose cost follows the non-zeros, for cells that have only intercepts and fall into strata.

Were all its counts zero, a cell's terms would be smooth functions of its two intercepts. For sparse genes these are
evaluated on a Chebyshev grid in each stratum, interpolated, and corrected at the non-zeros.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from ..._matrix.counts import Counts
from ..._matrix.walk import chunks
from ..._numerics.linalg import eliminate, symmetric
from ..._numerics.strata import Strata, indicators
from ..._runtime.settings import check_fits
from ..._runtime.threads import in_parallel
from .backend import MAX_CELL_STEP, Backend, PassResult, compute_level_means
from .derivatives import LINKS, list_terms, reduce_tables
from .model import Ridges, WaveModel
from .passes import Rows, map_row_blocks
from .sparse_kernels import N_CELL_TERMS, N_GENE_TERMS, sum_terms

#: A gene detected in more of the cells costs less when every entry is evaluated.
MAX_SPARSE_DENSITY = 0.25
#: So does every gene, if the mean stratum has fewer cells than this: about twice the grid's nodes.
MIN_GRID_CELLS = 600
#: Along log mu and logit pi, the grid has `MIN_NODES` plus these per unit of its range.
MIN_NODES, NODES_PER_UNIT = 6, (2.0, 1.2)
#: Per Newton step, how far the grid extends beyond the cells' intercepts.
GRID_MARGINS = (0.5, 1.0)
#: Strata other than the levels themselves need this many cells on average.
MIN_STRATUM_SIZE = 16
#: For a gene in a stratum: copies of its sums, and the optimiser's history.
BYTES_PER_PAIR = 500
GRID_ENTRIES_PER_JOB = 2**20


def find_strata(model: WaveModel) -> Strata | None:
    """Cells with equal design rows, or None if the model needs the dense backend."""
    if model.n_comps or any(link.gamma.shape[1] > 1 or (link.gene_design != 1).any() for link in model.links):
        return None
    codes = [] if model.levels is None else [model.levels.codes]
    strata = Strata.of(*codes, *(link.cell_design for link in model.links))
    n_levels = 1 if model.levels is None else len(model.levels.weights)
    return strata if len(strata) <= max(len(model.factors) / MIN_STRATUM_SIZE, n_levels) else None


class _Grid(NamedTuple):
    """Chebyshev nodes over a box of the two intercepts."""

    lower: np.ndarray
    upper: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def from_intercepts(cls, intercepts: np.ndarray, margins: np.ndarray) -> _Grid:
        lower, upper = intercepts.min(0) - margins, intercepts.max(0) + margins
        sizes = np.where(upper > lower, MIN_NODES + np.ceil((upper - lower) * NODES_PER_UNIT), 1)
        return cls(lower, upper, tuple(sizes.astype(int)))

    def list_nodes(self) -> np.ndarray:
        unit = np.stack(np.meshgrid(*map(chebyshev.chebpts1, self.shape), indexing="ij"), -1).reshape(-1, 2)
        return self.lower + (unit + 1) / 2 * (self.upper - self.lower)

    def compute_weights(self, intercepts: np.ndarray) -> list[np.ndarray]:
        """For each axis, the (cells x nodes) values of the Lagrange polynomials."""
        unit = 2 * (intercepts - self.lower) / (self.upper - self.lower).clip(1e-12) - 1
        return [
            chebyshev.chebvander(values, size - 1) @ _invert_vandermonde(size)
            for values, size in zip(unit.T, self.shape, strict=True)
        ]


@cache
def _invert_vandermonde(size: int) -> np.ndarray:
    return np.linalg.inv(chebyshev.chebvander(chebyshev.chebpts1(size), size - 1))


class _Genes(NamedTuple):
    """The genes' arguments of `sum_terms`, dense genes first."""

    predictors: np.ndarray
    theta: np.ndarray
    inflated: bool
    n_dense: int

    def sum_terms(
        self, rows: Rows | None, intercepts: np.ndarray, strata: np.ndarray, masses: np.ndarray | None = None
    ) -> np.ndarray:
        """(cells x 5) sums; or with the cells' `masses`, (10 x strata x genes) sums. `rows=None` is all zeros."""
        n_cells, (n_strata, _, n_genes) = len(intercepts), self.predictors.shape
        rows = rows or (np.zeros(n_cells + 1, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32))
        cells = np.column_stack([intercepts, np.ones(n_cells) if masses is None else masses])
        n_tables = 0 if masses is None else n_strata
        cell_sums = np.zeros((n_cells if masses is None else 0, N_CELL_TERMS))
        dense_sums = np.zeros((n_tables, N_GENE_TERMS, self.n_dense), np.float32)
        sparse_sums = np.zeros((n_tables, n_genes - self.n_dense, N_GENE_TERMS), np.float32)
        sum_terms(rows, cells.astype(np.float32, "C"), strata, *self[:3], cell_sums, dense_sums, sparse_sums)
        if masses is None:
            return cell_sums
        tables = np.concatenate([dense_sums, sparse_sums.mT], 2) if sparse_sums.size else dense_sums
        return tables.swapaxes(0, 1)

    def select_sparse(self, stratum: int) -> _Genes:
        """The sparse genes in one stratum, to be evaluated at every node of the grid."""
        predictors, theta = self.predictors[[stratum], :, self.n_dense :], self.theta[self.n_dense :]
        return _Genes(np.ascontiguousarray(predictors), theta, self.inflated, len(theta))


class SparseBackend(Backend):
    """For all models with the same `strata`."""

    def __init__(self, counts: Counts, strata: Strata) -> None:
        check_fits(
            BYTES_PER_PAIR * counts.n_genes * len(strata),
            f"Fitting {counts.n_genes:,} genes in {len(strata):,} batches",
            "Merge levels of the covariates, or work on fewer genes.",
        )
        self.counts, self._strata = counts, strata
        is_sparse = counts.n_detected <= MAX_SPARSE_DENSITY * counts.n_cells
        is_sparse &= counts.n_cells >= MIN_GRID_CELLS * len(strata)
        self._n_dense, self._order = int((~is_sparse).sum()), np.argsort(is_sparse, kind="stable")
        self._columns = np.argsort(self._order).astype(np.int32)

    def run_pass(self, model: WaveModel, ridges: Ridges, n_steps: int, step_scale: float) -> PassResult:
        genes, codes, n_strata = self._tabulate_genes(model), self._strata.codes, len(self._strata)
        offsets, ridge = np.zeros((len(codes), 2)), model.cell_ridge(ridges)
        offsets[:, : len(model.links)] = np.column_stack([link.offset.sum(1) for link in model.links])
        free = np.flatnonzero([link.gamma.shape[1] for link in model.links])
        intercepts, n_steps = offsets.copy(), n_steps if len(free) else 0
        intercepts[:, free] += model.cell_parameters()

        has_grid = self._n_dense < self.counts.n_genes
        grid = _Grid.from_intercepts(intercepts, np.isin([0, 1], free) * GRID_MARGINS * n_steps)
        node_sums = [
            np.vstack(self._sum_grid(genes, grid, index)) for index in range(n_strata) if has_grid and n_steps
        ]

        def process_block(cells: slice, rows: Rows) -> tuple[np.ndarray, ...]:
            present, strata = np.unique(codes[cells], return_inverse=True)
            block_genes, points = (
                genes._replace(predictors=genes.predictors[present]),
                intercepts[cells].copy(),
            )
            members = [np.flatnonzero(strata == index) for index in range(len(present) * has_grid)]
            for _ in range(n_steps):
                sums = block_genes.sum_terms(rows, points, strata)
                if has_grid:
                    first, second = grid.compute_weights(points)
                    for stratum, index in zip(present, members, strict=True):
                        partial_sums = first[index] @ node_sums[stratum].reshape(*grid.shape, -1).mT.reshape(
                            grid.shape[0], -1
                        )
                        sums[index] += np.einsum(
                            "nb,ntb->nt", second[index], partial_sums.reshape(len(index), N_CELL_TERMS, -1)
                        )
                gradient = sums[:, free] - (points - offsets[cells])[:, free] * ridge
                curvature = symmetric(sums[:, 2:], 2)[:, free[:, None], free] + np.diag(ridge)
                step = eliminate(curvature, gradient, MAX_CELL_STEP).solution
                step *= MAX_CELL_STEP / np.abs(step).max(1, keepdims=True).clip(MAX_CELL_STEP)
                points[:, free] += step_scale * step
                if has_grid:
                    points = points.clip(grid.lower, grid.upper)
            masses = np.zeros((len(present), *grid.shape) if has_grid else 0)
            if has_grid:
                first, second = grid.compute_weights(points)
                masses[:] = [first[index].T @ second[index] for index in members]
            return points, present, block_genes.sum_terms(rows, points, strata, np.ones(len(points))), masses

        tables, moved = np.zeros((N_GENE_TERMS, n_strata, self.counts.n_genes)), []
        node_masses = np.zeros((n_strata, *grid.shape))
        for points, present, block_tables, masses in map_row_blocks(
            self.counts, process_block, self._columns, np.float32
        ):
            moved.append(points)
            tables[:, slice(None) if len(present) == n_strata else present] += block_tables
            if has_grid:
                node_masses[present] += masses
        for stratum in range(n_strata * has_grid):
            for part in self._sum_grid(genes, grid, stratum, node_masses[stratum].ravel()):
                tables[:, stratum, self._n_dense :] += part[:, 0]
        tables = tables.take(self._columns, 2) if has_grid else tables
        return PassResult((np.vstack(moved) - offsets)[:, free], *self._reduce_strata(model, tables))

    def _tabulate_genes(self, model: WaveModel) -> _Genes:
        first = self._strata.first
        predictors = np.zeros((len(first), 2, self.counts.n_genes), np.float32)
        for index, link in enumerate(model.links):
            values = link.cell_design[first] @ link.beta.T - (0 if index else model.log_theta)
            if link.levels is not None:
                values += link.levels.effects.T[link.levels.codes[first]]
            predictors[:, index] = values.take(self._order, 1)
        theta = np.exp(model.log_theta[self._order]).astype(np.float32)
        return _Genes(predictors, theta, len(model.links) == 2, self._n_dense)

    @staticmethod
    def _sum_grid(genes: _Genes, grid: _Grid, stratum: int, masses: np.ndarray | None = None) -> list:
        """`_Genes.sum_terms` of all-zero counts of the sparse genes, for consecutive parts of the nodes."""
        sparse_genes, nodes = genes.select_sparse(stratum), grid.list_nodes()

        def sum_part(part: slice) -> np.ndarray:
            strata = np.zeros(part.stop - part.start, np.intp)
            return sparse_genes.sum_terms(None, nodes[part], strata, None if masses is None else masses[part])

        return list(in_parallel(sum_part, chunks(len(nodes), sparse_genes.n_dense, GRID_ENTRIES_PER_JOB)))

    def _reduce_strata(self, model: WaveModel, tables: np.ndarray) -> tuple[dict, dict]:
        first, levels, means = self._strata.first, model.levels, compute_level_means(model)
        by_term = dict(zip(list_terms((*LINKS, "theta")), tables, strict=True))
        by_term = {term: by_term[term] for term in list_terms((*means, "theta"))}
        codes = np.zeros(len(first), int) if levels is None else levels.codes[first]
        designs = {
            name: link.cell_design[first] - means[name][codes]
            for name, link in zip(means, model.links, strict=True)
        }
        gene_sums = reduce_tables(by_term, designs | {"theta": np.ones((len(first), 1))})
        if levels is None:
            return gene_sums, {}
        if not np.array_equal(codes, np.arange(len(levels.weights))):
            members = indicators(codes, len(levels.weights)).T
            by_term = {term: members @ table for term, table in by_term.items()}
        return gene_sums, by_term
