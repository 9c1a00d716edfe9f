"""Comparisons of groups, and a contrast, in the one form that the score test takes."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._numerics.design_matrix import Design
from ..._numerics.strata import Strata, indicators
from ..comparison import Comparison
from ..groups import GroupComparisons
from .hypotheses import Blocks, Hypotheses, Memberships


class Problem(NamedTuple):
    """Some comparisons between sets of cells, which share a null design. Arrays have a row for each cell."""

    null: Design
    covariates: Design  # the terms that no hypothesis touches
    varying_covariates: np.ndarray  # the null's columns that vary within a variance level
    members: sparse.csr_array  # (cells x sets) indicators
    build_hypotheses: Callable[[Memberships], Hypotheses]
    pairs: sparse.csr_array | None = None  # (comparisons x genes) to test; None for all
    on_progress: Callable[[], object] = lambda: None

    @classmethod
    def from_groups(cls, comparisons: GroupComparisons) -> Problem:
        null = comparisons.null
        levels = null.block_strata()

        def build_hypotheses(memberships: Memberships) -> Hypotheses:
            return Hypotheses.from_pairs(Blocks(memberships, levels.codes), comparisons.pairs)

        covariates, members = null.within(levels).matrix, comparisons.members.tocsr()
        return cls(
            null,
            comparisons.covariates,
            covariates,
            members,
            build_hypotheses,
            comparisons.genes,
            comparisons.on_progress,
        )

    @classmethod
    def from_contrast(cls, comparison: Comparison, sets: Strata | None = None) -> Problem:
        """`comparison` has a row for each cell. By default, cells with nearly the same tested columns form a set."""
        null = comparison.null
        # The covariates as written are binned as in a test of groups, which then gives the same numbers.
        written = Design.intercept(len(null.matrix)).join(comparison.covariates).independent()
        if written.spans(null.matrix).all() and (written.blocks is None) == (null.blocks is None):
            null = replace(written, levels=null.levels)
        levels = Strata.of(null.levels, null.block_strata().codes)
        if null.blocks is None and null.spans(indicators(levels.codes).toarray()).all():
            null = replace(null, blocks=levels.codes)
        columns = null.within(null.block_strata()).matrix
        # A rotation separates the combinations of the columns that vary within a level from those that do not.
        residuals = columns - levels.means(columns)[levels.codes]
        variances, rotation = np.linalg.eigh(residuals.T @ residuals)
        is_varying = variances > 1e-10 * len(columns)
        constant = replace(null, matrix=columns @ rotation[:, ~is_varying])
        if sets is None:
            sets = Design(comparison.tested, comparison.sides > 0).coarse_strata()

        def build_hypotheses(memberships: Memberships) -> Hypotheses:
            return Hypotheses.from_contrast(comparison, constant, levels, sets, memberships)

        varying = columns @ rotation[:, is_varying]
        return cls(null, comparison.covariates, varying, indicators(sets.codes), build_hypotheses)
