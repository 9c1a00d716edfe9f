"""The numbers of cells and samples on each side of a test."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from .._de.comparison import Comparison
from .._de.table import TestName
from .sets import Membership
from .units import Units

SIZE_COLUMNS = ("n_cells_group", "n_cells_reference", "n_samples_group", "n_samples_reference")


def count_group_sides(
    labels: pd.Categorical,
    samples: pd.Categorical | None,
    groups: Iterable[str],
    baseline: str | None,
    min_cells: int,
    is_rest_summed: bool,
) -> dict[str, np.ndarray]:
    """Each group's (2 sides x samples) cell counts. `min_cells` applies to the whole rest if that is one sum."""
    width = 1 if samples is None else len(samples.categories)
    indices = labels.codes.astype(int) * width + (0 if samples is None else samples.codes)
    counts = np.bincount(indices, minlength=len(labels.categories) * width).reshape(-1, width)
    if not is_rest_summed:
        counts = counts * (counts >= min_cells)
    sides = _pair_with_references(
        dict(zip(labels.categories, counts, strict=True)), counts.sum(0), groups, baseline
    )
    return {group: values * (values >= min_cells) for group, values in sides.items()}


def count_set_sides(
    sets: Membership, cells: np.ndarray, groups: Iterable[str], baseline: str | None
) -> dict[str, np.ndarray]:
    """The same for sets that may share cells, within a mask of cells."""
    counts = dict(zip(sets.names, (cells @ sets.matrix)[:, None], strict=True))
    return _pair_with_references(counts, int(cells.sum()), groups, baseline)


def _pair_with_references(
    counts: Mapping[str, np.ndarray], totals: np.ndarray | int, groups: Iterable[str], baseline: str | None
) -> dict[str, np.ndarray]:
    return {
        group: np.array([counts[group], totals - counts[group] if baseline is None else counts[baseline]])
        for group in groups
    }


class SideSizes:
    """Accumulates over the levels of `conserved_in`, in which cells differ but samples may repeat."""

    def __init__(self, has_samples: bool) -> None:
        self._has_samples = has_samples
        self._cell_counts: dict[
            TestName, np.ndarray
        ] = {}  # (2 sides x samples); one column for a test of cells

    def add_counts(self, name: TestName, cell_counts: np.ndarray) -> None:
        self._cell_counts[name] = self._cell_counts.get(name, 0) + cell_counts

    def add_contrast(self, name: TestName, units: Units, comparison: Comparison, sample_count: int) -> None:
        pseudobulk = units.experiment.pseudobulk
        sides = [side[comparison.rows] for side in (comparison.group, comparison.reference)]
        cells_per_row = 1 if pseudobulk is None else pseudobulk.n_cells
        samples = np.zeros(len(comparison.rows), int) if units.samples is None else units.samples
        self.add_counts(
            name, np.array([np.bincount(samples, side * cells_per_row, sample_count) for side in sides])
        )

    def to_frame(self, names: Iterable[TestName]) -> pd.DataFrame:
        counts = [self._cell_counts.get(name, np.zeros((2, 1))) for name in names]
        rows = [(*sides.sum(1), *(sides > 0).sum(1) * self._has_samples) for sides in counts]
        return pd.DataFrame(np.array(rows, np.int64), columns=pd.Index(SIZE_COLUMNS, dtype=object))
