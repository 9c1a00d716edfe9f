"""The block iterator: per-entry terms of a matrix, summed along its rows, a piece at a time.

A matrix is cut into *strips* of columns. A *block* is some rows of one strip, padded to a
fixed shape so that it compiles once. A kernel walks a block in *tiles* that fit the cache.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.cluster import map_jobs, n_workers
from .._runtime.device import compiled, current_device, in_one_loop, on_accelerator
from .._runtime.threads import fetched, n_threads
from .csr import worth_sharing
from .sources import MANY_STRIPS, Source, SparseSource, strips
from .walk import chunks, take_rows

CPU_TILE_ENTRIES = 2**13
CPU_BLOCK_ENTRIES = 2**19
ACCELERATOR_BLOCK_ENTRIES = 2**22
MAX_CPU_BLOCK_ROWS = 2048
MIN_TILE_ROWS = 8
#: A block is padded to its full height, so a thread gets no less than this part of one.
SMALLEST_BLOCK_PART = 4

#: Maps (tiles, row arguments, column arguments) to arrays of the tiles' shape.
Terms = Callable[[Any, Any, Any], Sequence[jax.Array]]


def pad_rows(array: np.ndarray, n_rows: int, dtype: type = np.float64) -> np.ndarray:
    padded: np.ndarray = np.zeros((n_rows, *array.shape[1:]), dtype)
    padded[: len(array)] = array
    return padded


class Blocks:
    """Per-entry `terms` of some matrices of one shape, each multiplied by its basis.

    The terms of a row, times a (columns x k) basis, give k sums; gradients, Hessians and
    group totals all have this form. What belongs to the columns is moved to the device once.
    Tiles are computed in `dtype`; strips are always added up in double precision.
    Tables that a term indexes into are `lookups`: it gets them whole, in place of the column arguments.
    """

    def __init__(
        self,
        terms: Terms,
        sources: Sequence[Source],
        column_arguments: Any,
        bases: Sequence[np.ndarray] | None = None,
        dtype: type = np.float32,
        *,
        lookups: Any = None,
    ) -> None:
        self._terms, self._sources, self._dtype = terms, sources, dtype
        self._strips, width = strips(*sources[0].shape)
        # Made now, as threads and workers would each make their own.
        self._matrices = [source.in_strips for source in sources if isinstance(source, SparseSource)]
        device = current_device()
        if not on_accelerator():
            self._tile_rows = max(MIN_TILE_ROWS, CPU_TILE_ENTRIES // width)
            height = min(CPU_BLOCK_ENTRIES // width, MAX_CPU_BLOCK_ROWS)
            self._shape = (height // self._tile_rows * self._tile_rows, width)
        else:
            self._tile_rows = min(ACCELERATOR_BLOCK_ENTRIES // width, 2**14)
            self._shape = (self._tile_rows, width)

        def of_strip(strip: slice) -> Any:
            cut = jax.tree.map(lambda array: pad_rows(array[strip], width, dtype), (column_arguments, bases))
            return cut if lookups is None else (jax.tree.map(lambda x: np.asarray(x, dtype), lookups), cut[1])

        with jax.enable_x64(True):
            self._columns = [jax.device_put(of_strip(strip), device) for strip in self._strips]

    def sums(self, rows: np.ndarray, row_arguments: Any) -> list[np.ndarray]:
        """For each term, its (rows x k) product with its basis."""
        ends = np.cumsum([basis.shape[1] for basis in self._columns[0][1]])

        def of_part(part: slice) -> np.ndarray:
            totals = np.zeros((len(rows[part]), ends[-1]))
            for batch, _, found in self._run(rows[part], take_rows(row_arguments, part)):
                totals[batch] += found
            return totals

        entries = len(rows) * self._sources[0].shape[1]
        if sum(worth_sharing(matrix, entries) for matrix in self._matrices) == len(self._sources):
            totals = np.concatenate(
                list(map_jobs(of_part, chunks(len(rows), limit=-(-len(rows) // n_workers(True))), True))
            )
        else:
            totals = of_part(slice(None))
        return np.split(totals, ends[:-1], axis=1)

    def entries(self, rows: np.ndarray, row_arguments: Any) -> np.ndarray:
        """The only term itself, as a dense (rows x columns) array. For use without bases."""
        values: np.ndarray = np.empty((len(rows), self._sources[0].shape[1]), self._dtype)
        for batch, strip, part in self._run(rows, row_arguments):
            values[batch, strip] = part[:, : strip.stop - strip.start]
        return values

    def _run(self, rows: np.ndarray, row_arguments: Any) -> Iterator[tuple[slice, slice, np.ndarray]]:
        height, width = self._height_for(len(rows)), self._shape[1]
        kernel = compiled(_walk_tiles, current_device().platform, ("terms", "tile_rows", "dtype"))

        def started(batch: slice, index: int) -> jax.Array:
            chosen = rows[batch]
            return kernel(
                [source.block(chosen, self._strips[index], (height, width)) for source in self._sources],
                jax.tree.map(lambda array: pad_rows(array[batch], height, self._dtype), row_arguments),
                *self._columns[index],
                -(-len(chosen) // self._tile_rows),
                terms=self._terms,
                tile_rows=self._tile_rows,
                dtype=self._dtype,
            )

        jobs = [
            (batch, index) for batch in self._even_batches(len(rows)) for index in range(len(self._strips))
        ]
        for (batch, index), part in zip(jobs, fetched(lambda job: started(*job), jobs), strict=True):
            yield batch, self._strips[index], part[: batch.stop - batch.start]

    def _height_for(self, n_rows: int) -> int:
        """Very long rows come a few at a time. Lower blocks then save more than they cost to compile."""
        heights = [self._tile_rows, 8 * self._tile_rows] if len(self._strips) >= MANY_STRIPS else []
        return min([self._shape[0], *(height for height in heights if height >= n_rows)])

    def _even_batches(self, n_rows: int) -> list[slice]:
        """Of one size and, if there are rows enough, as many for one thread as for another."""
        height, threads = self._shape[0], 1 if on_accelerator() else -(-n_threads() // len(self._strips))
        n_batches = threads * -(-n_rows // (threads * height))
        return chunks(n_rows, limit=max(-(-n_rows // max(n_batches, 1)), height // SMALLEST_BLOCK_PART))


def _walk_tiles(
    blocks: list[jax.Array],
    row_arguments: Any,
    column_arguments: Any,
    bases: list[jax.Array] | None,
    n_tiles: jax.Array,
    *,
    terms: Terms,
    tile_rows: int,
    dtype: type,
) -> jax.Array:
    height, width = blocks[0].shape

    def add_tile(index: jax.Array, result: jax.Array) -> jax.Array:
        def tile_of(array: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(array, index * tile_rows, tile_rows).astype(dtype)

        parts = terms(jax.tree.map(tile_of, blocks), jax.tree.map(tile_of, row_arguments), column_arguments)
        if bases is not None:
            parts = [part @ basis for part, basis in zip(in_one_loop(parts), bases, strict=True)]
        return jax.lax.dynamic_update_slice_in_dim(result, jnp.hstack(parts), index * tile_rows, 0)

    n_results = width if bases is None else sum(basis.shape[1] for basis in bases)
    # The trip count is a run-time value, so a block's padding rows cost nothing.
    return jax.lax.fori_loop(0, n_tiles, add_tile, jnp.zeros((height, n_results), dtype))
