"""What is known of the cells, beside their counts."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .._runtime.arguments import listing
from .._runtime.messages import log
from .columns import as_labels, as_list, check_not_boxed_numbers, column, is_continuous, is_hashable
from .factors import column_width
from .formulas import formula_variables, trusted_formula

CLUSTERINGS = ("leiden", "louvain")


class Annotations(NamedTuple):
    """`obs`, and the entries of `obsm` that were named as covariates."""

    obs: pd.DataFrame
    obsm: Mapping[str, np.ndarray]
    own_columns: Collection[str]  # those that earlier tests added
    stored_formula: str | None  # of the ZINB-WaVE fit, not yet known to be safe to run; None if it was lost
    fit_key: str
    clusterings: Collection[str] = ()  # the keys under which scanpy has recorded a Leiden or Louvain run
    # Those computed from the counts, as loaders: they may be on disk, and most calls need one at most.
    graphs: Mapping[str, Callable[[], sparse.csr_array]] = {}
    embeddings: Mapping[str, Callable[[], np.ndarray]] = {}

    def fitted_formula(self) -> str:
        if self.stored_formula is None:
            raise ValueError(
                f"`uns[{self.fit_key!r}]` has lost its design; were objects concatenated? Refit with "
                "`zw.tl.fit_zinbwave`, or name the `covariates`."
            )
        return trusted_formula(self.stored_formula, self.fit_key)

    def labels(self, name: str, argument: str) -> pd.Categorical:
        return as_labels(column(self.obs, name, argument))

    def covariate_widths(self, names: Any, cells: np.ndarray | slice = slice(None)) -> dict[str, int]:
        return {
            name: self.obsm[name].shape[1]
            if name in self.obsm
            else column_width(column(self.obs, name, "covariates").iloc[cells])
            for name in as_list(names)
        }

    def check_covariates_vary(self, names: Any, cells: np.ndarray | slice = slice(None)) -> None:
        for name, width in self.covariate_widths(names, cells).items():
            if name in self.obs:
                check_not_boxed_numbers(self.obs[name])
            if not width and name in self.obs and is_continuous(self.obs[name]):
                raise ValueError(
                    f"The covariate {name!r} is constant. Correct it, or leave it out of `covariates`."
                )

    def groupby_candidates(self, taken: Collection[str | None] = ()) -> list[str]:
        free = [name for name in self.obs if name not in taken and name not in self.own_columns]
        return [name for name in CLUSTERINGS if name in free] or [
            name
            for name in free
            if not is_continuous(self.obs[name])
            and is_hashable(self.obs[name])
            and 1 < self.obs[name].nunique() < len(self.obs)
        ]

    def infer_groupby(self, taken: Collection[str | None]) -> str:
        """The only clustering, else the only categorical column, unless it is in the fitted design."""
        candidates = self.groupby_candidates(taken)
        if len(candidates) != 1 or candidates[0] in formula_variables(str(self.stored_formula or "~ 1")):
            reason = " The fit's design holds it, so it may be a batch." if len(candidates) == 1 else ""
            raise ValueError(
                f"Name the column to test with `groupby`. Candidates: {listing(candidates)}.{reason}"
            )
        log(f"testing the groups of `obs[{candidates[0]!r}]`")
        return candidates[0]
