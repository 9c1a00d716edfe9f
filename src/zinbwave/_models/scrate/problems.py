"""The likelihood of many *problems* at once, each a gene with values for its hyperparameters."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from ..._matrix.blocks import pad_rows
from ..._matrix.walk import chunks
from ..._numerics.likelihood import gamma_part, nb_terms, zinb_terms
from ..._runtime.device import compiled, current_device
from .families import POISSON_LOG_THETA, Family, Parameters
from .table import Table, first_of

CPU_BLOCK_ROWS = 2**14
ACCELERATOR_BLOCK_ROWS = 2**17
#: How many rows, over all problems, are worked on together.
CHUNK_ROWS = 2**18


class Problems:
    """Values of the strata are (strata x problems) arrays; those of tiles run over all problems' tiles."""

    def __init__(self, table: Table, family: Family, genes: np.ndarray, given: Parameters) -> None:
        self.table, self.family, self.genes, self.given = table, family, genes, given
        self.tiles = table.tiles_of(genes)
        self.problem = np.repeat(np.arange(len(genes)), table.n_tiles[genes])
        self.slot = table.stratum[self.tiles] * len(genes) + self.problem

    def __len__(self) -> int:
        return len(self.genes)

    def take(self, chosen: np.ndarray) -> Problems:
        return Problems(self.table, self.family, self.genes[chosen], self.given.take(chosen))

    def of_tiles(self, of_strata: np.ndarray) -> list[np.ndarray]:
        """Each tile's value, in blocks. Leading axes are kept."""
        flat = of_strata.reshape(*of_strata.shape[:-2], -1)
        return [flat.take(slots, axis=-1) for slots in self._slots]

    def joined(self, blocks: Sequence[Any]) -> np.ndarray:
        return np.concatenate(blocks, axis=-1)[..., : len(self.tiles)]

    def by_stratum(self, blocks: Sequence[Any]) -> np.ndarray:
        """Add up blocks of (k x tiles) values."""
        return np.array([np.bincount(self.slot, part) for part in self.joined(blocks)]).reshape(
            -1, self.table.cells.n_strata, len(self)
        )

    def derivatives(self, predictor: np.ndarray) -> np.ndarray:
        """The strata's log-likelihoods, less their `free` parts, with their slopes and curvatures."""
        return self.by_stratum(self.run(_derivatives, self.of_tiles(predictor)))

    def run(self, kernel: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
        """Apply a kernel to the rows of each block, and to that block of each argument."""
        function = compiled(kernel, current_device().platform, ("inflated",))
        with jax.enable_x64(True):
            return [
                function(*block, inflated=self.family.inflated)
                for block in zip(self._rows, *arguments, strict=True)
            ]

    def _in_blocks(self, of_tiles: np.ndarray) -> np.ndarray:
        """Blocks have one size, so that a kernel compiles once."""
        n_rows = CPU_BLOCK_ROWS if current_device().platform == "cpu" else ACCELERATOR_BLOCK_ROWS
        size = n_rows // self.table.rows.shape[2]
        return pad_rows(of_tiles, -(-len(of_tiles) // size) * size, np.int64).reshape(-1, size)

    @cached_property
    def _slots(self) -> np.ndarray:
        return self._in_blocks(self.slot)

    @cached_property
    def _rows(self) -> list[Rows]:
        return [
            Rows(
                self.table.rows.take(tiles, axis=0),
                self.given.logit_pi[problems],
                self.given.log_theta[problems],
            )
            for tiles, problems in zip(
                self._in_blocks(self.tiles), self._in_blocks(self.problem), strict=True
            )
        ]

    @cached_property
    def _free_parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The log-likelihood's part that is free of the mean, at each problem's distinct counts.

        With it come how many cells have each count, and where each problem's counts start.
        """
        table, sizes = self.table, self.table.n_distinct[self.genes]
        chosen = table.distinct_of(self.genes)
        count = table.distinct[chosen]
        if self.family.dispersed:
            parts = gamma_part(count, np.ones(1), np.repeat(np.exp(self.given.log_theta), sizes))
        else:
            parts = count * POISSON_LOG_THETA - special.gammaln(count + 1)
        if self.family.inflated:
            parts += np.repeat(special.log_expit(-self.given.logit_pi), sizes)
        return parts, table.frequency[chosen], first_of(sizes)

    def free_totals(self) -> np.ndarray:
        parts, frequency, first = self._free_parts
        return np.add.reduceat(parts * frequency, first)

    def free_of_rows(self) -> np.ndarray:
        """(rows x tiles)."""
        parts, _, first = self._free_parts
        return parts[self.table.code.take(self.tiles, axis=0).T + first[self.problem]]


def runs_of(table: Table, genes: np.ndarray, repeats: int = 1) -> list[np.ndarray]:
    """Split the positions in `genes` into runs that have about `CHUNK_ROWS` rows, once repeated."""
    sizes = table.n_tiles[genes] * table.rows.shape[2] * repeats
    return [np.r_[run] for run in chunks(len(genes), sizes, CHUNK_ROWS)]


class Rows(NamedTuple):
    """A block of tiles, as a kernel gets it. Its results are (rows x tiles), for one cell of each row."""

    table: Any
    logit_pi: Any
    log_theta: Any

    def columns(self) -> jax.Array:
        """The counts, weights and offsets. The barrier makes XLA lay them out for vector arithmetic."""
        return jax.lax.optimization_barrier(self.table.transpose(1, 2, 0))

    def terms(self, predictor: jax.Array, inflated: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The log-likelihood, less its `free` part, with its slope and curvature."""
        count, _, offset = self.columns()
        terms = zinb_terms(count, predictor + offset, self.logit_pi if inflated else None, self.log_theta)
        value = nb_terms(count, 1.0, predictor + offset, self.log_theta).value
        if inflated:
            # log(odds + exp(value)) by the NB's softplus, as XLA's log of doubles is three times slower.
            softplus = -nb_terms(jnp.zeros(()), 1.0, value - self.logit_pi, jnp.zeros(())).value
            value = jnp.where(count == 0, self.logit_pi + softplus, value)
        return value, terms.gradient["mu"], terms.curvature["mu", "mu"]


def _derivatives(rows: Rows, predictor: jax.Array, *, inflated: bool) -> jax.Array:
    weight = rows.columns()[1]
    return jnp.stack(
        [sum(weight * part) for part in jax.lax.optimization_barrier(rows.terms(predictor, inflated))]
    )
