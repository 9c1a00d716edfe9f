"""Comparisons of count models in an AnnData, alone or as the three that explain zero inflation."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._models.scrate.cells import Covariates
from ..._models.scrate.families import MODELS
from ..._models.scrate.selection import OUTCOMES, choose, outcomes
from ..._runtime.messages import warn
from ..lazy import loaded
from .kinds import COUNT_MODELS, EXPLANATION, belongs

RUNS = ("without", "with", "shuffled")


def run_key(key: str, run: str) -> str:
    return f"{key}_{run}"


def calls(table: pd.DataFrame, margin: float) -> pd.Categorical:
    return pd.Categorical.from_codes(choose(table, margin), list(MODELS))


def outcome_labels(tables: Mapping[str, pd.DataFrame], margin: float) -> pd.Categorical:
    return pd.Categorical.from_codes(outcomes(tables["without"], tables["with"], margin), list(OUTCOMES))


def write_comparison(
    adata: AnnData,
    key: str,
    table: pd.DataFrame,
    cells: np.ndarray,
    covariates: Covariates,
    factor_names: list[str],
    params: dict[str, Any],
) -> None:
    """`table` has a row for every gene; `cells` are the positions of those fitted."""
    fit_id = zlib.crc32(table["elpd_P"].to_numpy().tobytes())
    columns = {"depth": covariates.depth}
    for label, matrix in (("level", covariates.levels), ("value", covariates.continuous)):
        columns |= {f"{label}_{index}": values for index, values in enumerate(matrix.T)}
    frame = pd.DataFrame(columns, index=cells, dtype=float).reindex(range(adata.n_obs))
    adata.obsm[f"{key}_cells"] = frame.assign(fit_id=fit_id).set_axis(adata.obs_names)
    adata.varm[key] = table.assign(fit_id=fit_id).set_axis(adata.var_names)
    adata.var[key] = calls(table, params["margin"])
    # The factors' names are kept as values, since they may hold '/'.
    record = {"params": params, "fit_id": fit_id, "n_cells": len(cells), "factors": list(factor_names)}
    adata.uns[key] = COUNT_MODELS.stamped(record)


def read_table(adata: AnnData, key: str) -> pd.DataFrame:
    """A row for every gene. After cells were dropped or added, it comes with a warning."""
    record, table = COUNT_MODELS.read(adata, key), loaded(adata.varm.get(key))
    if not belongs(table, record):
        raise ValueError(stale(adata, key, "genes"))
    if not _same_cells(adata, key):
        warn(
            f"These results describe the {record['n_cells']:,} cells that were fitted. {stale(adata, key, 'cells')}"
        )
    table = table.drop(columns="fit_id").set_axis(adata.var_names).astype({"status": str})
    names = {
        f"sd{index}_{model}": f"sd_{name}_{model}"
        for index, name in enumerate(record["factors"])
        for model in MODELS
    }
    return table.rename(columns=names)


def read_cells(adata: AnnData, key: str) -> tuple[np.ndarray, Covariates]:
    """A mask of the cells that were fitted, and their covariates as fitted."""
    if not _same_cells(adata, key):
        raise ValueError(stale(adata, key, "cells"))
    frame = loaded(adata.obsm[f"{key}_cells"])
    fitted = frame["depth"].notna().to_numpy()
    levels, values = (frame[fitted].filter(like=label).to_numpy(float) for label in ("level_", "value_"))
    return fitted, Covariates(frame["depth"].to_numpy()[fitted], levels.astype(np.int64), values)


def _same_cells(adata: AnnData, key: str) -> bool:
    record, frame = COUNT_MODELS.read(adata, key), loaded(adata.obsm.get(f"{key}_cells"))
    return belongs(frame, record) and frame["depth"].count() == record["n_cells"]


def stale(adata: AnnData, key: str, what: str) -> str:
    """The message for a comparison that no longer fits the object. It names the call that made it."""
    stem, _, run = key.rpartition("_")
    explained = run in RUNS and EXPLANATION.is_at(adata, stem)
    name, function = (stem, "explain_zero_inflation") if explained else (key, "select_count_model")
    return f"The {what} have changed since `uns[{name!r}]` was fitted. Run `zw.tl.{function}` again."


def write_explanation(adata: AnnData, key: str, labels: pd.Categorical, params: dict[str, Any]) -> None:
    adata.var[key] = labels
    adata.uns[key] = EXPLANATION.stamped({"params": params})


def read_explanation(adata: AnnData, key: str) -> tuple[Mapping[str, Any], dict[str, pd.DataFrame]]:
    """Its arguments, and the table of each run."""
    params = EXPLANATION.read(adata, key)["params"]
    return params, {run: read_table(adata, run_key(key, run)) for run in RUNS}


def verdict_key(adata: AnnData, key: str | None) -> str:
    """Of the comparison that has the covariates. None is a lone comparison's default, else an explanation's."""
    if key is None:
        only_explained = EXPLANATION.is_at(adata, EXPLANATION.key) and COUNT_MODELS.key not in adata.uns
        key = EXPLANATION.key if only_explained else COUNT_MODELS.key
    if not EXPLANATION.is_at(adata, key):
        return key
    EXPLANATION.read(adata, key)
    return run_key(key, "with")
