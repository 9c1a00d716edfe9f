"""Mix the batches of a design in an embedding, by shifts that are kept as a record of arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from .._models.wave.alignment import Alignment, learn_alignment
from .._runtime.arguments import listing
from .._runtime.messages import warn
from .columns import as_labels
from .levels import plain_factors


def learn_mixing(
    obs: pd.DataFrame, design: str, points: np.ndarray, rng: np.random.Generator
) -> dict[str, Any]:
    """Empty if the design has no batches."""
    # Levels are numbered as they are met, which does not depend on their names.
    levels = [(name, level) for name in plain_factors(obs, design) for level in as_labels(obs[name]).unique()]
    if not levels:
        return {}
    record = dict(zip(("columns", "levels"), np.array(levels, object).T, strict=True))
    return record | learn_alignment(points, _codes(obs, record), rng)._asdict()


def mixed(obs: pd.DataFrame, points: np.ndarray, record: Mapping[str, Any]) -> np.ndarray:
    if "levels" not in record:
        return points
    return Alignment(*(record[name] for name in Alignment._fields)).moved(points, _codes(obs, record))


def _codes(obs: pd.DataFrame, record: Mapping[str, Any]) -> list[np.ndarray]:
    """For each column, the places of the cells' levels among those of all columns, or -1."""
    columns, levels, codes = np.asarray(record["columns"]), np.asarray(record["levels"]), []
    for name in dict.fromkeys(columns):
        own = np.flatnonzero(columns == name)
        codes.append(np.append(own, -1)[pd.Index(levels[own]).get_indexer(as_labels(obs[name]))])
        if (unknown := codes[-1] < 0).any():
            warn(
                f"The embedding has no shifts for {listing(pd.unique(obs[name][unknown]))} of {name!r}, so those cells "
                "mix less well. If the reference's levels were renamed, refit it."
            )
    return codes
