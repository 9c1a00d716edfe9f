"""Which cells form the samples of a test, and how those are paired."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .._de.comparison import Comparison
from .._de.experiment import Experiment
from .._models.glm.blocked import BlockedGlm
from .._numerics.design_matrix import Design
from .._numerics.strata import Strata
from .._runtime.arguments import listing
from .annotations import Annotations
from .arguments import DesignArguments
from .columns import as_list, check_complete, is_continuous
from .crosstab import Crosstab
from .factors import NotEstimableError, kept_terms
from .formulas import term_variables
from .levels import untested_factors
from .terms import Term

CELLS_INSTEAD = "`sample_key=False` tests cells instead, and its result describes these samples only."


class Sampling:
    """The samples of all labelled cells. Where a sample holds several groups, each is summed apart, and they are paired.

    With `absorbing`, the test can fit an intercept for each level of one factor, which then needs no columns.
    """

    def __init__(
        self,
        annotations: Annotations,
        arguments: DesignArguments,
        key: str,
        keys: Sequence[pd.Categorical | None],
        labelled: np.ndarray,
        absorbing: bool,
    ) -> None:
        """`keys` are the cells' splits and groups."""
        self.key, self.names, self._obs = key, annotations.labels(key, "sample_key"), annotations.obs
        self._splits, groups = (np.zeros(len(labelled), int) if each is None else each.codes for each in keys)
        terms = [] if arguments.design is None else kept_terms(arguments.design, "design")
        variables = {
            *as_list(arguments.covariates),
            *(name for term in terms for name in term_variables(term)),
        }
        samples = Strata.of(self._splits[labelled], self.names.codes[labelled]).codes
        varying = [
            name
            for name in variables
            if name not in self._obs or not _is_constant(self.codes(name)[labelled], samples)
        ]
        #: A formula's one factor that varies within samples, if that alone is tested. It divides them as groups do.
        self.divider = None
        if (
            arguments.groupby is None
            and len(varying) == 1
            and _is_lone_factor(self._obs, arguments, terms, varying[0])
        ):
            self.divider, groups = varying[0], self.codes(varying[0])
        self._groups = groups
        repeated = [
            self.codes(name)
            for name in varying
            if name in self._obs and 2 * self._obs[name].nunique() <= len(groups)
        ]
        #: Rows that are summed already are samples, and not cells.
        self.summed = Strata.of(samples, *(each[labelled] for each in (groups, *repeated))).sizes.max() == 1
        self.min_cells = 0 if self.summed else arguments.min_cells

        kept = self.large(labelled)
        if not kept.any():
            raise ValueError(
                f"No sample of {key!r} has {self.min_cells} cells in a group. Lower `min_cells`. {CELLS_INSTEAD}"
            )
        #: The split, sample and group of each sum with under `min_cells` cells.
        self.dropped = list[str]()
        if not kept[labelled].all():
            small = np.flatnonzero(labelled & ~kept)
            first = small[Strata.of(self._splits[small], self.names.codes[small], groups[small]).first]
            texts = zip(
                *(each[first] for each in (keys[0], self.names, keys[1]) if each is not None), strict=True
            )
            self.dropped = list(map(", ".join, texts))
        samples = Strata.of(self._splits[kept], self.names.codes[kept]).codes
        is_divided = not _is_constant(groups[kept], samples)
        self.paired = is_divided and self._mostly_pairs(kept, samples, absorbing)
        #: Whether some samples hold several groups, and others only one. Their cells are then not summed.
        self.partly_paired = is_divided and not self.paired

        #: The groups that have one sample in the whole study, beside a group that has several.
        self.unreplicated = list[str]()
        if keys[1] is not None and not is_divided:
            table = Crosstab.from_codes(self.names.codes[kept].astype(int), groups[kept].astype(int))
            if (sample_counts := np.bincount(table.groups)).max() > 1:
                self.unreplicated = list(keys[1].categories[np.flatnonzero(sample_counts == 1)])

        #: The factor whose levels get an intercept each, and the columns that this makes needless.
        self.block, self.absorbed = None, list[str]()
        if absorbing:
            plain = untested_factors(self._obs, arguments)
            sums = Strata.of(samples, groups[kept]).codes
            if self.paired or key in plain:
                self.block = key
                self.absorbed = [
                    name
                    for name in plain
                    if name == key or (self.paired and _is_constant(self.codes(name)[kept], samples))
                ]
            elif (
                plain
                and not self.partly_paired
                and all(
                    name in self._obs and _is_constant(self.codes(name)[kept], sums) for name in variables
                )
            ):
                self.block = max(plain, key=lambda name: self._obs[name].nunique())
                self.absorbed = [self.block]
            for name in self.absorbed:
                check_complete(self._obs[name][kept])

    def codes(self, name: str) -> np.ndarray:
        return pd.factorize(self._obs[name])[0]

    def sums(self, cells: np.ndarray, labels: pd.Categorical | None = None) -> Strata:
        """Of a mask of cells. `labels` may merge the groups."""
        return Strata.of(
            self._splits[cells],
            self.names.codes[cells],
            (self._groups if labels is None else labels.codes)[cells],
        )

    def large(self, cells: np.ndarray, labels: pd.Categorical | None = None) -> np.ndarray:
        """Those of a mask of cells whose sums have `min_cells`."""
        sums, kept = self.sums(cells, labels), cells.copy()
        kept[cells] = sums.sizes[sums.codes] >= self.min_cells
        return kept

    def _mostly_pairs(self, cells: np.ndarray, samples: np.ndarray, general: bool) -> bool:
        """Whether an intercept for each sample leaves every group, and most samples, something to compare."""
        groups, names = self._groups[cells], self.names[cells]
        divided = names[np.bincount(samples[Strata.of(samples, groups).first])[samples] > 1].unique()
        alone = set(groups[~names.isin(divided)])
        most = 2 * len(divided) >= len(names.unique()) or len(alone) < 2
        if (paired := most and alone <= set(groups[names.isin(divided)])) or general:
            return paired
        raise ValueError(
            f"Many samples of {self.key!r} belong to one group, but {listing(divided, 3)} hold cells of several. Leave out "
            "`method`, `test` and `calibrate`; or correct those cells' labels; or give each group in a sample its own name."
        )


def _is_constant(values: np.ndarray, within: np.ndarray) -> bool:
    return len(Strata.of(within, values)) == within.max() + 1


def _is_lone_factor(obs: pd.DataFrame, arguments: DesignArguments, terms: Sequence[Any], name: str) -> bool:
    using = [term for term in terms if name in term_variables(term)]
    tested = {each for term in terms for each in term_variables(term) if arguments.may_test(each)}
    return tested == {name} and all(term.degree == 1 for term in using) and not is_continuous(obs[name])


def varying_samples(term: Term, sums: Strata, names: pd.Categorical) -> np.ndarray:
    """Those in whose sums a term of the cells is not constant."""
    differs = ~np.isclose(term.matrix, term.matrix[sums.first][sums.codes], 1e-9, 1e-12).all(1)
    return np.asarray(names[differs].unique())


def describes_samples(term: Term, sums: Strata, names: pd.Categorical) -> bool:
    """Without telling every sample apart."""
    apart = term.categorical and len(Strata.of(term.matrix[sums.first])) >= len(names.unique())
    return not apart and not len(varying_samples(term, sums, names))


def pairing(key: str, names: pd.Categorical) -> Term:
    names, factors = names.remove_unused_categories(), frozenset([key])
    return Term(
        key, factors, factors, tuple(names.categories[1:]), Design.of_labels(names.codes).matrix[:, 1:], True
    )


def check_samples(experiment: Experiment, comparison: Comparison, block: str | None) -> None:
    """What only the samples, and not the columns of a design, can tell."""
    if (samples := experiment.sample_of_cells) is not None:
        sizes = [
            len(np.unique(samples[side[comparison.rows]]))
            for side in (comparison.group, comparison.reference)
        ]
        if min(sizes) < 2:
            raise NotEstimableError(
                f"One side has a single sample, and a test needs two on each side. {CELLS_INSTEAD}"
            )
    elif experiment.pseudobulk is not None and (blocks := experiment.pseudobulk.blocks) is not None:
        full, null = (
            BlockedGlm(each.take(comparison.rows), blocks) for each in (comparison.design, comparison.null)
        )
        if null.residual_df - full.residual_df < comparison.df or full.residual_df < 1:
            raise NotEstimableError(
                f"Too few levels of {block!r} have samples on both sides, so the test is confounded with it. If samples "
                "were dropped, lower `min_cells`. If its levels are the replicates, pass it as `sample_key` only, and not "
                "in `design` or `covariates`."
            )
