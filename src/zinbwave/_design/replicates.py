"""Choose the unit of replication from how the columns of `obs` are nested in, or crossed with, the tested groups."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._runtime.arguments import listing
from .annotations import Annotations
from .arguments import DesignArguments
from .column_names import is_donor_name, is_identity_name, is_sample_name
from .columns import as_list, column, is_continuous, is_hashable
from .crosstab import Crosstab, encode_column
from .formulas import formula_variables
from .groups import FEW_GROUPS, encode_compared_groups

#: The fraction of each group's cells that a nested column holds in levels of that group. The others are mislabelled.
MIN_PURITY = 0.95
#: With fewer cells in the average level, a column holds ids of single cells; a numeric one, measurements.
MIN_LEVEL_SIZE, MIN_NUMERIC_LEVEL_SIZE = 3, 10


class Relation(Enum):
    """How the levels of a column meet the tested groups."""

    NESTED = auto()  # each lies within one group, and some group has several
    CROSSED = auto()  # two or more have cells on both sides
    ALIASED = auto()  # each group is one level
    OTHER = auto()


class Candidate(NamedTuple):
    """A column that may hold the replicates."""

    name: str
    relation: Relation
    codes: np.ndarray
    level_count: int

    @property
    def sort_key(self) -> tuple[bool, int, bool]:
        """Complete columns come first, then the coarsest."""
        return bool((self.codes < 0).mean() > 0.1), self.level_count, not is_donor_name(self.name)

    def contains(self, other: Candidate) -> bool:
        """Whether each level of `other` lies within one of these levels."""
        return bool(Crosstab.from_codes(other.codes, self.codes).is_exclusive.all())


class ReplicateChoice(NamedTuple):
    """The unit of replication. The last two fields explain a choice of cells."""

    sample_key: str | None = None
    crossed: tuple[str, ...] = ()  # columns that `sample_key` could pair by
    unreplicated: str | None = None  # a column of samples, of which each group has one


def choose_replicates(annotations: Annotations, arguments: DesignArguments) -> ReplicateChoice:
    """Raise if a column that is not named for samples has their structure, and so makes the unit ambiguous."""
    tested = arguments.list_tested_columns()
    # A contrast given as numbers may involve any column, and the donors are then there to be adjusted for.
    tested = [name for name in tested if not is_sample_name(name)] or tested
    choices = [_choose_for_column(annotations, arguments, name) for name in tested]
    return max(choices, key=lambda choice: tuple(map(bool, choice)), default=ReplicateChoice())


def _choose_for_column(annotations: Annotations, arguments: DesignArguments, tested: str) -> ReplicateChoice:
    sides = _Sides(annotations, arguments, tested)
    is_condition = not _is_identity(annotations, tested)
    excluded = {tested, arguments.split_by, arguments.conserved_in, *annotations.own_columns}
    modelled = {*as_list(arguments.covariates), *formula_variables(arguments.design or "~ 1")}
    named, unnamed = list[Candidate](), list[Candidate]()
    for name, values in annotations.obs.items():
        if name in excluded or _is_identity(annotations, name):
            continue
        if is_sample_name(name):
            named += sides.classify(values, is_named=True)
        elif is_condition and not is_sample_name(tested) and name not in modelled:
            unnamed += sides.classify(values, is_named=False)

    def select(candidates: list[Candidate], relation: Relation) -> list[Candidate]:
        return sorted(
            (candidate for candidate in candidates if candidate.relation is relation),
            key=lambda candidate: candidate.sort_key,
        )

    unit = next(iter(select(named, Relation.NESTED)), None)
    crossed = sorted(select(named, Relation.CROSSED), key=lambda candidate: not is_donor_name(candidate.name))
    if unit is None:
        unit = crossed[0] if crossed and is_condition and sides.has_few_groups else None
    elif not is_donor_name(unit.name):
        # A donor holds whole samples; a technical replicate or a pool cuts across them.
        unit = next(
            (
                candidate
                for candidate in crossed
                if is_donor_name(candidate.name) and candidate.contains(unit)
            ),
            unit,
        )

    ambiguous = [
        candidate.name
        for candidate in select(unnamed, Relation.NESTED)
        if _may_supersede(annotations.obs, candidate, unit)
    ]
    if ambiguous:
        samples = "" if unit is None else f"`sample_key={unit.name!r}` if its levels are independent, or "
        raise ValueError(
            f"The unit of replication is ambiguous: each level of {listing(ambiguous)} lies within one group of "
            f"{tested!r}, as donors or samples do, and cells of one sample are not independent replicates. "
            f"Pass `sample_key={ambiguous[0]!r}` to test across its levels, or {samples}`sample_key=False` to test cells."
        )
    if unit is not None:
        return ReplicateChoice(unit.name)
    others = [candidate for candidate in select(unnamed, Relation.CROSSED) if candidate.level_count > 2]
    aliased = next((candidate.name for candidate in select(named, Relation.ALIASED)), None)
    return ReplicateChoice(None, tuple(candidate.name for candidate in crossed or others), aliased)


def _is_identity(annotations: Annotations, name: object) -> bool:
    return name in annotations.clusterings or is_identity_name(name)


def _may_supersede(obs: pd.DataFrame, nested: Candidate, unit: Candidate | None) -> bool:
    """Whether a nested column could hold replicates whose variation a test across `unit` would miss."""
    if unit is None:
        return True
    if unit.relation is Relation.CROSSED:
        return not unit.contains(nested)
    # Samples may come several to a donor. A number that some share, such as an age, is no donor.
    is_coarser = nested.level_count < unit.level_count and nested.contains(unit)
    return is_coarser and not is_donor_name(unit.name) and not is_continuous(obs[nested.name])


class _Sides:
    """The compared groups of one tested column. A continuous column has a group for each value."""

    def __init__(self, annotations: Annotations, arguments: DesignArguments, tested: str) -> None:
        values = column(annotations.obs, tested, "design" if arguments.groupby is None else "groupby")
        self._min_cells, self._is_slope = (
            arguments.min_cells,
            arguments.groupby is None and is_continuous(values),
        )
        if self._is_slope:
            self._codes, self._tested, self._reference = encode_column(values), np.zeros(0, int), None
        else:
            labels = annotations.labels(tested, "groupby")
            self._codes, self._tested, self._reference = encode_compared_groups(
                tested, labels, arguments.groups, arguments.reference
            )
        self.has_few_groups = self._is_slope or values.nunique() <= FEW_GROUPS

    def classify(self, values: pd.Series, is_named: bool) -> list[Candidate]:
        """The column as a candidate; nothing if it cannot hold labels of samples."""
        is_numeric = is_continuous(values)
        if not is_hashable(values) or pd.api.types.is_bool_dtype(values):
            return []
        if is_numeric and not is_named and (values.iloc[:100] % 1 > 0).any():
            return []
        table = Crosstab.from_codes(codes := encode_column(values), self._codes)
        min_size = 2 if is_named else MIN_NUMERIC_LEVEL_SIZE if is_numeric else MIN_LEVEL_SIZE
        if not 0 < min_size * table.level_count <= table.counts.sum():
            return []
        return [Candidate(str(values.name), self._find_relation(table, is_named), codes, table.level_count)]

    def _find_relation(self, table: Crosstab, is_named: bool) -> Relation:
        is_pure = table.average_by_group(2 * table.counts > table.level_totals) >= MIN_PURITY
        # Stray cells make no sample. But if most samples are small, `min_cells` must refuse them, and not hide them.
        is_large = table.counts >= self._min_cells
        if 2 * table.counts[is_large].sum() > table.counts.sum():
            table = table.select(is_large)
        elif is_pure:
            table = table.select(2 * table.counts > table.level_totals)
        exclusive, shared = table.select(table.is_exclusive), table.select(~table.is_exclusive)
        # A few donors may be on both sides. But a rare cell type has no donors to itself.
        is_mostly_exclusive = is_named and 2 * exclusive.level_count > table.level_count
        if self._is_slope:
            if (is_pure or is_mostly_exclusive) and exclusive.level_count > 2 and exclusive.group_count > 1:
                return Relation.NESTED
            return Relation.CROSSED if shared.level_count > 1 else Relation.OTHER
        if is_pure and not shared.level_count and table.level_count == table.group_count > 1:
            return Relation.ALIASED
        is_replicated = exclusive.level_count > exclusive.group_count
        if is_replicated and (is_pure or is_mostly_exclusive):
            smaller, larger = np.sort(self._count_levels(exclusive), axis=0)
            if ((smaller >= (1 if is_pure else 2)) & (larger >= 2)).any():
                return Relation.NESTED
        is_crossed = shared.level_count and (self._count_levels(table).min(0) >= 2).any()
        return Relation.CROSSED if is_crossed else Relation.OTHER

    def _count_levels(self, table: Crosstab) -> np.ndarray:
        """(2 x tested groups): the levels with cells in each group, and in its reference."""
        width = self._codes.max() + 1
        in_group = np.bincount(table.groups, minlength=width)
        if self._reference is None:
            in_reference = table.level_count - np.bincount(table.groups[table.is_exclusive], minlength=width)
        else:
            in_reference = np.full(width, in_group[self._reference])
        return np.array([in_group, in_reference])[:, self._tested]
