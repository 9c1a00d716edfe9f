"""The replicates of tests that are done, with a sparse design that spans about what those adjusted for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .._de.sets.correlation import Replicates
from .._matrix.counts import Counts, summed_counts
from .._numerics.strata import Strata, indicators
from .columns import is_continuous
from .factors import is_coded
from .formulas import factor_variables, is_computed, parse, variables_by_term

#: A group with under this share of its reference's cells, as in a screen, takes the reference's correlations.
SMALL_GROUP = 0.05

type Shared = tuple[np.ndarray, Replicates | None]


class Columns(NamedTuple):
    """A stored design. No formula is run, so a transformed variable is taken as it stands."""

    obs: pd.DataFrame
    obsm: Mapping[str, np.ndarray]
    adjusted_for: Sequence[str]  # names of columns, and terms of formulas
    formula: str | None = None  # if its contrasts were tested

    def matrix(self, cells: np.ndarray) -> sparse.csr_array:
        parts = [sparse.csr_array(np.ones((len(cells), 1)))]
        for name in self.adjusted_for:
            if name in self.obsm:
                parts.append(sparse.csr_array(np.nan_to_num(self.obsm[name][cells])))
            else:
                parts += [self._term({name: False}, cells)] if name in self.obs else self._terms(name, cells)
        return sparse.hstack([*parts, *self._terms(self.formula or "1", cells)], "csr")

    def dividers(self, label: str, samples: np.ndarray, cells: np.ndarray) -> list[np.ndarray]:
        """Codes for each variable that a contrast tests. A slope compares each sample's two halves."""
        terms = variables_by_term(str(self.formula))
        tested = {name for term in terms for name in term if name in label} or terms[-1]
        columns = [self.obs[name].iloc[cells] for name in sorted(tested) if name in self.obs]
        return [
            (each >= each.groupby(samples).transform("mean") - 1e-9 * each.abs()).to_numpy(bool)
            if is_continuous(each)
            else pd.factorize(each)[0]
            for each in columns
        ]

    def _terms(self, formula: str, cells: np.ndarray) -> list[sparse.csr_array]:
        def variables(term: Any) -> dict[str, bool]:
            return {
                name: is_computed(factor) and is_coded(factor)
                for factor in term.factors
                for name in factor_variables(factor)
            }

        try:
            terms = parse(formula, "design")
        except ValueError:  # the name of a column that is gone
            return []
        return [self._term(variables(term), cells) for term in terms]

    def _term(self, coded: Mapping[str, bool], cells: np.ndarray) -> sparse.csr_array:
        """`coded` says of each variable whether the formula makes it categorical."""
        keys, slope = [np.zeros(len(cells))], np.ones(len(cells))
        for name in sorted(coded.keys() & set(self.obs)):
            values = self.obs[name].iloc[cells]
            if coded[name] or not is_continuous(values):
                keys.append(pd.factorize(values)[0])
            else:
                slope = slope * np.nan_to_num((values - values.mean()).to_numpy(float, na_value=np.nan))
        return indicators(Strata.of(*keys).codes).multiply(slope[:, None]).tocsr()


def of_cells(
    values: Counts,
    are_counts: bool,
    columns: Columns,
    places: np.ndarray,
    n_tests: int,
    pairwise: bool,
    by_depth: bool,
) -> Iterator[Shared]:
    """`places` holds each cell's test; `n_tests` in their reference, and else -1. `by_depth` tests adjust for depth."""
    places, tests = np.where(values.cell_totals > 0, places, -1), np.arange(n_tests)
    shared = [(tests, places >= 0)]
    if pairwise:
        sizes = np.bincount(places[places >= 0], minlength=n_tests + 1)
        small = sizes[:-1] < SMALL_GROUP * sizes[-1]
        shared = [(tests[[test]], np.isin(places, [test, n_tests])) for test in tests[~small]]
        shared += [(tests[small], places == n_tests)] * int(small.any())
    for chosen, mask in shared:
        if not len(cells := np.flatnonzero(mask)):
            yield chosen, None
            continue
        design, depth = columns.matrix(cells), values.cell_totals[cells]
        if by_depth:
            powers = np.vander(np.log(depth) - np.log(depth).mean(), 3)[:, :2]
            design = sparse.hstack([design, sparse.csr_array(powers)], "csr")
        groups = indicators(np.append(places[cells], n_tests))[:-1][:, chosen]
        yield chosen, Replicates(values.matrix, cells, depth if are_counts else None, design, groups)


def of_samples(
    counts: Counts,
    columns: Columns,
    places: np.ndarray,
    labels: Sequence[str],
    pairwise: bool,
    samples: np.ndarray,
    min_cells: int,
) -> Iterator[Shared]:
    """The same for sums of cells. With so few rows, the tested difference is part of the design."""
    if not len(cells := np.flatnonzero((places >= 0) & (samples >= 0) & (counts.cell_totals > 0))):
        yield np.arange(len(labels)), None
        return
    places, samples, design = places[cells], samples[cells], columns.matrix(cells)
    parts, totals = None, None
    for test, label in enumerate(labels):
        keys = [places] if columns.formula is None else columns.dividers(label, samples, cells)
        finer = Strata.of(samples, *keys)
        if parts is None or totals is None or not np.array_equal(finer.codes, parts.codes):
            parts, totals = finer, summed_counts(counts, finer.codes, cells)[0]
        used = np.flatnonzero(np.isin(places[parts.first], [test, len(labels)]) | (not pairwise))
        own = places[parts.first[used]] == test
        sums = Strata.of(samples[parts.first[used]], own if columns.formula is None else used)
        merging = indicators(parts.codes)[:, used] @ indicators(sums.codes)
        rows = np.flatnonzero((sizes := merging.sum(0)) >= min_cells)
        if not len(rows):
            yield np.array([test]), None
            continue
        summed, first = summed_counts(totals, sums.codes, used)[0], sums.first[rows]
        terms = [
            (merging.T @ design).multiply(1 / sizes[:, None]).tocsr()[rows],
            sparse.csr_array(own[first, None]),
        ]
        of_sample = Strata.of(samples[parts.first[used[first]]])
        if 2 * np.count_nonzero(of_sample.sizes > 1) >= len(of_sample):
            terms.append(indicators(of_sample.codes))
        matrix, groups = sparse.hstack(terms, "csr", float), sparse.csr_array((len(rows), 1))
        # As in the test, a shallow sum counts less. Its Poisson noise would otherwise hide the genes' correlation.
        depths = summed.cell_totals[rows]
        yield (
            np.array([test]),
            Replicates(summed.matrix, rows, depths, matrix, groups, depths / depths.mean()),
        )
