"""Which clusters are neighbours, and which to merge."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import distance


def neighbours(centres: np.ndarray, n_neighbours: int) -> list[tuple[int, int]]:
    """Each cluster with its nearest others, the closest pairs first."""
    gaps = distance.cdist(centres, centres) + np.diag(np.full(len(centres), np.inf))
    nearest = np.argsort(gaps, axis=1, kind="stable")[:, : min(n_neighbours, len(centres) - 1)]
    pairs = {(min(own, other), max(own, other)) for own, row in enumerate(nearest.tolist()) for other in row}
    return sorted(pairs, key=lambda pair: (gaps[pair], pair))


def merged_labels(
    names: Sequence[str], alike: Sequence[tuple[str, str]], distinct: Sequence[tuple[str, str]]
) -> dict[str, str]:
    """Joins the pairs that are `alike`, in their order, unless that would join a `distinct` pair too."""
    parts = {name: {name} for name in names}
    for first, second in alike:
        joined = parts[first] | parts[second]
        if not any(joined.issuperset(pair) for pair in distinct):
            parts |= dict.fromkeys(joined, joined)
    return {name: " + ".join(each for each in names if each in parts[name]) for name in names}
