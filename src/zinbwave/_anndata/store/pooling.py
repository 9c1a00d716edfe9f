"""Pooled effects, which are further columns in the table of the test that they were computed from."""

from collections.abc import Mapping
from copy import copy

import numpy as np
import pandas as pd
from anndata import AnnData

from ..lazy import loaded

POOLED_COLUMNS = ("lfc_posterior", "lfc_posterior_sd", "lfsr", "svalue")


def write_pooled_effects(adata: AnnData, key: str, columns: Mapping[str, np.ndarray]) -> None:
    """Replace the record by a copy of its own class, since views of the object share it."""
    record = copy(adata.uns[key])
    record["table"] = loaded(record["table"]).assign(**columns)
    adata.uns[key] = record


def check_pooled(table: pd.DataFrame, key: str) -> None:
    if "lfsr" not in table:
        raise ValueError(f"`uns[{key!r}]` has no pooled effects. Run `zw.tl.pool_effects` first.")
