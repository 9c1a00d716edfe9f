"""What the count models know of the cells: their depths and covariates."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._numerics.design_matrix import Design
from ..._numerics.linalg import pair_basis
from ..._numerics.strata import Strata, indicators


class Covariates(NamedTuple):
    """A row for each cell."""

    depth: np.ndarray
    levels: np.ndarray  # a column of level numbers, from 0, for each factor
    continuous: np.ndarray  # standardised

    def depth_only(self) -> Covariates:
        return Covariates(self.depth, self.levels[:, :0], self.continuous[:, :0])

    def shuffled(self, names: np.ndarray, rng: np.random.Generator) -> Covariates:
        """Deal whole rows out anew; depths stay. `names` break ties, so that the cells' order is immaterial."""
        order = np.lexsort((names, self.depth))
        source = np.empty_like(order)
        source[order] = rng.permutation(order)
        return Covariates(self.depth, self.levels[source], self.continuous[source])


@dataclass(frozen=True)
class Cells:
    """Depths, and a design with a row for each *stratum* of cells that share their covariates.

    The coefficients are those of the `dense` columns, then one for each level of the factor with
    most levels. The latter have a diagonal Hessian, so that many levels cost little.
    """

    depth: np.ndarray
    stratum: np.ndarray
    dense: np.ndarray  # the intercept, the continuous covariates and the other factors' indicators
    levels: sparse.csr_array  # (strata x levels) indicators
    owner: np.ndarray  # for each coefficient, its factor; -1 if it is a fixed effect

    @classmethod
    def of(cls, covariates: Covariates) -> Cells:
        factors, continuous = covariates.levels.T, covariates.continuous
        strata = Strata.of(continuous, *factors)
        stratum, first = strata.codes, strata.first
        columns = [np.column_stack([np.ones(len(first)), continuous[first]])]
        owner = [-1] * columns[0].shape[1]
        levels = sparse.csr_array((len(first), 0))
        by_size = sorted(range(len(factors)), key=lambda index: factors[index].max())
        for index in by_size:
            codes = factors[index][first]
            owner += [index] * (int(codes.max()) + 1)
            if index == by_size[-1]:
                levels = indicators(codes)
            else:
                columns.append(Design.of_labels(codes).matrix)
        return cls(covariates.depth, stratum, np.hstack(columns), levels, np.array(owner))

    @property
    def n_strata(self) -> int:
        return len(self.dense)

    @property
    def n_factors(self) -> int:
        return int(self.owner.max()) + 1

    @cached_property
    def log_unit(self) -> float:
        """The log depth of a typical cell, to which offsets are relative."""
        return float(np.log(self.depth).mean())

    @cached_property
    def offset(self) -> np.ndarray:
        return np.log(self.depth) - self.log_unit

    @cached_property
    def depth_shares(self) -> np.ndarray:
        """Each stratum's share of all counts."""
        return np.bincount(self.stratum, self.depth) / self.depth.sum()

    @cached_property
    def design(self) -> sparse.csr_array:
        return sparse.hstack([sparse.csr_array(self.dense), self.levels], "csr")

    @cached_property
    def transposed(self) -> sparse.csr_array:
        return self.design.T.tocsr()

    @cached_property
    def dense_pairs(self) -> np.ndarray:
        return pair_basis(self.dense)

    @cached_property
    def dense_by_level(self) -> sparse.csr_array:
        """Sums a value of the strata, times each dense column, within each level: (columns * levels x strata)."""
        return sparse.vstack([self.levels.T.multiply(column) for column in self.dense.T], "csr")

    @cached_property
    def rank(self) -> int:
        return int(np.linalg.matrix_rank((self.transposed @ self.design).toarray(), hermitian=True))
