"""The kinds of record that we keep in `uns`, each stamped with its kind and the version of the format."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ..lazy import loaded

FORMAT_VERSION = 3


class Kind(NamedTuple):
    """One kind of record."""

    name: str
    key: str  # its default
    cure: str  # when it is missing

    def stamped(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return {"kind": self.name, "format_version": FORMAT_VERSION, **record}

    def is_at(self, adata: AnnData, key: str) -> bool:
        return kind_of(adata, key) == self.name

    def read(self, adata: AnnData, key: str) -> Mapping[str, Any]:
        if not self.is_at(adata, key):
            others = [name for name in adata.uns if self.is_at(adata, name)]
            choice = f" Or use one of the keys {others}." if others else ""
            raise KeyError(f"`uns[{key!r}]` holds no {self.name}. {self.cure}{choice}")
        if (version := adata.uns[key]["format_version"]) > FORMAT_VERSION:
            raise ValueError(
                f"`uns[{key!r}]` is in format {version}, and this zinbwave reads up to {FORMAT_VERSION}. Upgrade zinbwave."
            )
        return loaded(adata.uns[key])


WAVE_FIT = Kind(
    "ZINB-WaVE fit",
    "zinbwave",
    "Run `zw.tl.fit_zinbwave(adata)` first, and refit after concatenating objects.",
)
ZINGER_FIT = Kind("zingeR fit", "zinger", "Run `zw.tl.fit_zinger(adata)` first.")
DE_TESTS = Kind("weighted test", "rank_genes_weighted", "Run `zw.tl.rank_genes_weighted` first.")
COUNT_MODELS = Kind(
    "comparison of count models", "count_model", "Run `zw.tl.select_count_model(adata)` first."
)
EXPLANATION = Kind(
    "explanation of zero inflation", "zero_inflation", "Run `zw.tl.explain_zero_inflation` first."
)
RANKS = Kind("comparison of numbers of factors", "choose_n_comps", "Run `zw.tl.choose_n_comps(adata)` first.")
MOCK_NULL = Kind("mock null", "mock_null", "Run `zw.tl.mock_null` first.")
ENRICHMENT = Kind("gene set enrichment", "gsea", "Run `zw.tl.gsea` first.")
CLUSTER_CHECK = Kind("check of clusters", "check_clusters", "Run `zw.tl.check_clusters` first.")
SIMULATION = Kind("simulation", "simulation", "Make the object with `zw.sim`.")


def check_anndata(adata: object) -> None:
    if not isinstance(adata, AnnData):
        hint = " Functions that write in place return None, unless `copy=True`." if adata is None else ""
        raise TypeError(f"Expected an AnnData of cells x genes, got {type(adata).__name__}.{hint}")


def kind_of(adata: AnnData, key: str) -> str | None:
    """None unless the key holds one of our records."""
    check_anndata(adata)
    record = adata.uns.get(key)
    ours = isinstance(record, Mapping) and {"kind", "format_version"} <= record.keys()
    return str(record["kind"]) if ours else None


def belongs(frame: pd.DataFrame | None, record: Mapping[str, Any]) -> bool:
    """Whether all rows of a frame in `obsm` or `varm` were written with this record."""
    return frame is not None and (frame["fit_id"].to_numpy(float, na_value=np.nan) == record["fit_id"]).all()
