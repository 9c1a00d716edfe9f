"""Passes in JAX that evaluate every entry, for any model, on a CPU or an accelerator.

Counts go to an accelerator once, as CSR blocks of cells. One compiled program takes a block through all its Newton steps
and the genes' sums. Its shapes do not depend on the number of cells, so a sample and the whole share it.
"""

from functools import cached_property
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from ..._matrix.blocks import pad_rows
from ..._matrix.counts import Counts
from ..._matrix.csr import row_range
from ..._matrix.histogram import CountHistogram
from ..._matrix.walk import chunks
from ..._numerics.likelihood import nb_terms, zinb_terms
from ..._numerics.linalg import symmetric
from ..._runtime.device import compiled, current_device, device_memory, in_one_loop, on_accelerator
from ..._runtime.threads import fetched, in_parallel
from .backend import MAX_CELL_STEP, Backend, PassResult, compute_level_means
from .derivatives import Term, build_basis, get_term, list_terms
from .model import Ridges, WaveModel
from .passes import tabulate_counts

CPU_TILE_CELLS, CPU_BLOCK_ENTRIES, ACCELERATOR_BLOCK_ENTRIES = 64, 2**19, 2**24
#: Genes are padded to a multiple of this, so that similar sizes share a program.
WIDTH_UNIT = 128
#: Blocks stay on an accelerator up to this fraction of its memory. The rest are streamed.
RESIDENT_FRACTION = 1 / 4


class DeviceCounts:
    """Blocks of cells on the device. An entry of the mask `hidden` is stored as -1 - count."""

    def __init__(self, counts: Counts, hidden: np.ndarray | None = None) -> None:
        self.counts, self.hidden, self._device = counts, hidden, current_device()
        self._matrix, self._is_remote = counts.matrix, on_accelerator()
        if hidden is not None:
            values = counts.matrix.astype(np.float32).toarray()
            self._matrix = sparse.csr_array(np.where(hidden, -1 - values, values))
        self.width = -(-counts.n_genes // WIDTH_UNIT) * WIDTH_UNIT
        size = ACCELERATOR_BLOCK_ENTRIES if self._is_remote else CPU_BLOCK_ENTRIES
        self.height = max(size // self.width // CPU_TILE_CELLS, 1) * CPU_TILE_CELLS
        self.tile = self.height if self._is_remote else CPU_TILE_CELLS
        self.blocks = chunks(counts.n_cells, limit=self.height)
        indptr = self._matrix.indptr
        largest = max(indptr[cells.stop] - indptr[cells.start] for cells in self.blocks)
        self._capacity = 2 ** int(largest).bit_length()
        n_resident = int(RESIDENT_FRACTION * device_memory() / (8 * self._capacity)) * self._is_remote
        self._resident = list(in_parallel(self._upload_block, self.blocks[:n_resident]))

    def _read_block(self, cells: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        block = row_range(self._matrix, cells)
        return np.pad(block.indptr, (0, self.height - block.shape[0]), "edge"), block.indices, block.data

    def _upload_block(self, cells: slice) -> tuple[jax.Array, ...]:
        indptr, indices, data = self._read_block(cells)
        padded = pad_rows(indices, self._capacity, np.int32), pad_rows(data, self._capacity, np.float32)
        return self.upload((indptr.astype(np.int32), *padded))

    def get_block(self, cells: slice) -> jax.Array | np.ndarray:
        """(height x width), padded with zeros."""
        if not self._is_remote:  # SciPy scatters several times as fast as XLA does on a CPU
            indptr, indices, data = self._read_block(cells)
            return sparse.csr_array(
                (data.astype(np.float32), indices, indptr), (self.height, self.width)
            ).toarray()
        index = cells.start // self.height
        arrays = self._resident[index] if index < len(self._resident) else self._upload_block(cells)
        return compiled(_densify_block, self._device.platform, ("width",))(*arrays, width=self.width)

    def upload(self, arrays: Any) -> Any:
        return jax.device_put(arrays, self._device)

    def pad_genes(self, values: np.ndarray) -> np.ndarray:
        return pad_rows(values, self.width, np.float32)

    def pad_cells(self, arrays: Any, cells: slice) -> Any:
        """The rows of each array that belong to a block."""
        return jax.tree.map(
            lambda x: pad_rows(x[cells], self.height, np.int32 if x.dtype.kind == "i" else np.float32), arrays
        )


def _densify_block(indptr: jax.Array, indices: jax.Array, data: jax.Array, *, width: int) -> jax.Array:
    height = len(indptr) - 1
    rows = jnp.cumsum(jnp.zeros(len(data), np.int32).at[indptr[1:]].add(1), dtype=np.int32)
    # Padding falls in row `height`, and is dropped.
    dense = jnp.zeros(height * width, np.float32).at[rows * width + indices].add(data, mode="drop")
    return dense.reshape(height, width)


class _LinkArrays(NamedTuple):
    """A cell's predictor is `parameters @ design.T + covariates @ effects.T + level_effects[level]`."""

    design: Any
    effects: Any
    level_effects: Any  # None without levels
    level_means: Any


class DenseBackend(Backend):
    """With `em_curvature`, curvatures are those of EM: positive, and without cross terms between predictors.

    Of counts with hidden entries, it evaluates those if `use_hidden`, and otherwise the rest.
    """

    def __init__(self, data: DeviceCounts, em_curvature: bool = False, use_hidden: bool = False) -> None:
        self.counts, self.data = data.counts, data
        self._em_curvature, self._use_hidden = em_curvature, use_hidden

    @cached_property
    def histogram(self) -> CountHistogram:
        if self.data.hidden is None:
            return tabulate_counts(self.counts)
        matrix = self.counts.matrix.multiply(self.data.hidden == self._use_hidden).tocsr()
        matrix.eliminate_zeros()
        return tabulate_counts(Counts(matrix))

    def run_pass(self, model: WaveModel, ridges: Ridges, n_steps: int, step_scale: float) -> PassResult:
        data, parameters, n_genes = self.data, model.cell_parameters(), self.counts.n_genes
        links = {}
        for (name, means), predictor in zip(
            compute_level_means(model).items(), model.cell_predictors(), strict=True
        ):
            design = np.zeros((n_genes, parameters.shape[1]))
            design[:, predictor.index] = predictor.design
            effects = None if predictor.levels is None else data.pad_genes(predictor.levels.effects).T
            covariate_effects = data.pad_genes(predictor.column_offset)
            links[name] = _LinkArrays(
                data.pad_genes(design), covariate_effects, effects, means.astype(np.float32)
            )
        controls = np.int32(n_genes), np.int32(n_steps), np.float32(step_scale), np.bool_(self._use_hidden)
        ridge = model.cell_ridge(ridges).astype(np.float32)
        shared = data.upload((links, data.pad_genes(model.log_theta), ridge, *controls))
        covariates = {
            name: (link.cell_design, link.offset) for name, link in zip(links, model.links, strict=True)
        }
        codes = np.zeros(len(parameters), int) if model.levels is None else model.levels.codes
        kernel = compiled(_process_block, current_device().platform, ("tile", "n_comps", "em_curvature"))
        static = {"tile": data.tile, "n_comps": model.n_comps, "em_curvature": self._em_curvature}

        def start_block(cells: slice) -> Any:
            arrays = (
                data.pad_cells((parameters, covariates, codes), cells),
                np.int32(cells.stop - cells.start),
            )
            return kernel(data.get_block(cells), *data.upload(arrays), *shared, **static)

        moved, variance, totals = np.empty_like(parameters), 0.0, None
        for cells, (block_parameters, variances, sums) in zip(
            data.blocks, fetched(start_block, data.blocks), strict=True
        ):
            moved[cells] = block_parameters[: cells.stop - cells.start]
            variance += float(variances[: cells.stop - cells.start].sum())
            totals = jax.tree.map(np.float64, sums) if totals is None else jax.tree.map(np.add, totals, sums)
        gene_sums, level_sums = jax.tree.map(lambda table: table[:, :n_genes], totals)
        return PassResult(
            moved if n_steps else parameters,
            jax.tree.map(np.transpose, gene_sums),
            level_sums,
            variance / max(model.factors.size, 1),
        )


def _process_block(
    counts: jax.Array,
    cell_arrays: Any,
    n_cells: jax.Array,
    links: dict[str, _LinkArrays],
    log_theta: jax.Array,
    ridge: jax.Array,
    n_genes: jax.Array,
    n_steps: jax.Array,
    step_scale: jax.Array,
    use_hidden: jax.Array,
    *,
    tile: int,
    n_comps: int,
    em_curvature: bool,
) -> Any:
    size, width = len(ridge), counts.shape[1]
    gene_terms = list_terms((*links, "theta"), not em_curvature)
    cell_terms = list_terms(tuple(links), not em_curvature)[1:]
    has_levels = any(link.level_effects is not None for link in links.values())
    gene_designs = {name: link.design for name, link in links.items()}
    cell_bases = {term: _build_cell_basis(gene_designs, term) for term in cell_terms}

    def process_tile(index: jax.Array) -> Any:
        stored, (start, covariates, codes) = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, index * tile, tile), (counts, cell_arrays)
        )
        is_cell = index * tile + jnp.arange(tile, dtype=np.int32) < n_cells
        count = jnp.where(use_hidden, -1 - stored, stored)
        count = jnp.where(is_cell[:, None] & (jnp.arange(width, dtype=np.int32) < n_genes), count, -1)
        predictors = [
            jnp.hstack([start, *covariates[name]]) @ jnp.hstack([link.design, link.effects]).T
            + (0 if link.level_effects is None else link.level_effects[codes])
            for name, link in links.items()
        ]

        def take_step(_: jax.Array, state: Any) -> Any:
            parameters, predictors, _ = state
            entries = _compute_entries(count, predictors, log_theta, cell_terms, em_curvature)
            gradient, triangles = (
                sum(entries[term] @ cell_bases[term] for term in cell_terms if len(term) == order)
                for order in (1, 2)
            )
            limits = (
                np.inf
                if em_curvature
                else MAX_CELL_STEP / jnp.abs(jnp.vstack([*gene_designs.values()])).max(0)
            )
            step, variances = _solve_systems(
                symmetric(cast(Any, triangles), size) + jnp.diag(ridge), gradient - parameters * ridge, limits
            )
            changes = [step @ design.T for design in gene_designs.values()]
            length = jnp.abs(jnp.hstack(changes)).max(1, keepdims=True)
            scale = step_scale * MAX_CELL_STEP / jnp.maximum(length, MAX_CELL_STEP)
            return (
                parameters + scale * step,
                [old + scale * change for old, change in zip(predictors, changes, strict=True)],
                variances[:, size - n_comps :].sum(1),
            )

        state = start, predictors, jnp.zeros(tile, np.float32)
        parameters, predictors, variances = jax.lax.fori_loop(0, n_steps, take_step, state) if size else state
        entries = _compute_entries(count, predictors, log_theta, gene_terms, em_curvature)
        designs = {
            name: jnp.hstack([covariates[name][0], parameters[:, size - n_comps :]]) - link.level_means[codes]
            for name, link in links.items()
        } | {"theta": jnp.ones((tile, 1), np.float32)}
        sums = {term: build_basis(designs, term).T @ values for term, values in entries.items()}
        by_level = {term: values for term, values in entries.items() if has_levels and {*term} - {"theta"}}
        return (parameters, variances), sums, by_level, codes

    def add_tile(index: Any, state: Any) -> Any:
        outputs, sums, by_level, codes = process_tile(index)
        *all_outputs, (gene_sums, level_sums) = state
        return *(
            jax.lax.dynamic_update_slice_in_dim(whole, part, index * tile, 0)
            for whole, part in zip(all_outputs, outputs, strict=True)
        ), (
            jax.tree.map(jnp.add, gene_sums, sums),
            jax.tree.map(lambda table, values: table.at[codes].add(values), level_sums, by_level),
        )

    n_levels = len(links["mu"].level_means)
    shapes = {name: np.zeros((1, link.level_means.shape[1])) for name, link in links.items()}
    shapes["theta"] = np.zeros((1, 1))
    zeros = (
        {term: jnp.zeros((build_basis(shapes, term).shape[1], width), np.float32) for term in gene_terms},
        {
            term: jnp.zeros((n_levels, width), np.float32)
            for term in gene_terms
            if has_levels and {*term} - {"theta"}
        },
    )
    state = cell_arrays[0], jnp.zeros(len(counts), np.float32), zeros
    return (
        add_tile(0, state)
        if tile == len(counts)
        else jax.lax.fori_loop(0, -(-n_cells // tile), add_tile, state)
    )


def _build_cell_basis(designs: dict[str, Any], term: Term) -> jax.Array:
    """Links share a cell's parameters, so every curvature's basis is the upper triangle of one matrix."""
    if len({*term}) == 1:
        return build_basis(designs, term)
    first, second = designs[term[0]], designs[term[1]]
    rows, columns = np.triu_indices(first.shape[1])
    return first[:, rows] * second[:, columns] + second[:, rows] * first[:, columns]


def _compute_entries(
    count: jax.Array,
    predictors: list[jax.Array],
    log_theta: jax.Array,
    terms: tuple[Term, ...],
    em_curvature: bool,
) -> dict[Term, jax.Array]:
    """An entry with a negative count has zeros."""
    log_mu, *logit_pi = predictors
    entry = zinb_terms(count, log_mu, logit_pi[0] if logit_pi else None, log_theta)
    if em_curvature:
        entry.curvature["mu", "mu"] = (
            entry.weight * nb_terms(count, 1.0, log_mu, log_theta).curvature["mu", "mu"]
        )
        if logit_pi:
            entry.curvature["pi", "pi"] = jnp.abs(
                entry.curvature["pi", "pi"] + entry.weight * (1 - entry.weight)
            )
    values = in_one_loop([jnp.where(count < 0, 0, get_term(entry, term)) for term in terms])
    return dict(zip(terms, values, strict=True))


def _solve_systems(matrices: jax.Array, vectors: jax.Array, limits: Any) -> tuple[jax.Array, jax.Array]:
    """Solutions, and the inverses' diagonals, by the sweep operator with the pivot rule of `eliminate`."""
    size = vectors.shape[1]
    # The floor serves a cell without entries, and the rounding of a nearly singular matrix.
    floors = 1e-5 * jnp.abs(jnp.diagonal(matrices, axis1=1, axis2=2)) + 1e-6
    limits = jnp.broadcast_to(jnp.asarray(limits, np.float32), size)

    def sweep_pivot(k: jax.Array, work: jax.Array) -> jax.Array:
        is_pivot, row = jnp.arange(size + 1) == k, work[:, k]
        pivot = jnp.maximum(jnp.maximum(jnp.abs(row[:, k]), jnp.abs(row[:, -1]) / limits[k]), floors[:, k])
        scaled = jnp.where(is_pivot, -1, row) / pivot[:, None]
        column, scaled_column = row[:, :size, None], scaled[:, :size, None]
        others = jnp.where(is_pivot, scaled_column, work - column * scaled[:, None])
        return jnp.where(is_pivot[:size, None], scaled[:, None], others)

    swept = jax.lax.fori_loop(0, size, sweep_pivot, jnp.concatenate([matrices, vectors[..., None]], 2))
    return swept[..., -1], -jnp.diagonal(swept, axis1=1, axis2=2)
