"""Tests of cell-type proportions, with the numbers of cells that they rest on."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

from ..._design.abundance import SampleCounts
from .de_results import as_text
from .kinds import Kind

ABUNDANCE = Kind("test of abundance", "compare_abundance", "Run `zw.tl.compare_abundance` first.")


def write_abundance(
    adata: AnnData, key: str, table: pd.DataFrame, samples: SampleCounts, params: Mapping[str, Any]
) -> None:
    """Labels are stored as values, since a column's name cannot hold a slash."""
    adata.uns[key] = ABUNDANCE.stamped(
        {
            "params": dict(params),
            "table": table.assign(group=as_text(table["group"]), names=as_text(table["names"])),
            "samples": pd.DataFrame({"sample": samples.samples, "group": samples.groups}),
            "cell_types": samples.cell_types.to_numpy(object),
            "counts": samples.counts,
        }
    )
