"""Cross-tabulations of two labellings of the cells."""

from typing import NamedTuple

import numpy as np
import pandas as pd


def encode_column(values: pd.Series) -> np.ndarray:
    """Integer codes, which may skip numbers; -1 for missing values."""
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    return values.cat.codes.to_numpy(np.int64) if is_categorical else pd.factorize(values)[0]


class Crosstab(NamedTuple):
    """The non-empty (level, group) pairs, and the cell count of each."""

    levels: np.ndarray
    groups: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_codes(cls, levels: np.ndarray, groups: np.ndarray) -> Crosstab:
        """Cells with a negative code are excluded."""
        width = max(int(groups.max(initial=0)) + 1, 1)
        pairs, counts = np.unique(
            (levels * width + groups)[(levels >= 0) & (groups >= 0)], return_counts=True
        )
        return cls(*np.divmod(pairs, width), counts)

    def select(self, mask: np.ndarray) -> Crosstab:
        return Crosstab(*(values[mask] for values in self))

    @property
    def level_count(self) -> int:
        return len(np.unique(self.levels))

    @property
    def group_count(self) -> int:
        return len(np.unique(self.groups))

    @property
    def level_totals(self) -> np.ndarray:
        """For each pair, the cell count of its level."""
        return np.bincount(self.levels, self.counts)[self.levels]

    @property
    def group_totals(self) -> np.ndarray:
        """For each pair, the cell count of its group."""
        return np.bincount(self.groups, self.counts)[self.groups]

    @property
    def is_exclusive(self) -> np.ndarray:
        """For each pair, whether its level has no other group."""
        return self.counts == self.level_totals

    def average_by_group(self, values: np.ndarray) -> float:
        """The mean of a value of each pair over a group's cells, with equal weight for each group."""
        return float(values @ (self.counts / self.group_totals)) / max(self.group_count, 1)
