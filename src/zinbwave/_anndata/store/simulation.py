"""Simulated counts and their truth, as a new AnnData."""

from typing import Any

import pandas as pd
from anndata import AnnData
from scipy import sparse

from ..lazy import loaded
from .kinds import SIMULATION

EXCESS_LAYER = "excess_zero"
TRUTH_COLUMNS = ["is_de", "true_log2fc", "true_rate", "true_dispersion", "true_depth"]


def simulated(
    counts: Any, excess: Any, obs: pd.DataFrame, var: pd.DataFrame, params: dict[str, Any]
) -> AnnData:
    return AnnData(
        sparse.csr_matrix(counts, dtype="int32"),
        obs=loaded(obs).copy(),
        var=loaded(var).copy(),
        layers={EXCESS_LAYER: sparse.csr_matrix(excess, dtype=bool)},
        uns={SIMULATION.key: SIMULATION.stamped({"params": params})},
    )
