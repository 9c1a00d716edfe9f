"""Whether a data set has enough zero inflation for weights to help.

The thresholds come from the `weights` simulations of `benchmarks/count_model_simulations.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .selection import COMMON_SHARE, choose, is_inflated

MARGIN = 1
#: NB genes are called inflated up to about this often.
CHANCE_SHARE = 0.05
#: The share of all counts that must be excess zeros of inflated genes.
MIN_EXCESS_SHARE = 0.04
MIN_GENES, MIN_CELLS = 100, 50
HELP, NOT_NEEDED, UNCLEAR = "weights help", "weights are not needed", "cannot tell"


@dataclass(frozen=True, repr=False)
class Verdict:
    """Advice for a data set, with the numbers behind it."""

    n_cells: int
    covariates: tuple[str, ...]
    n_genes: int  # those seen in enough cells to tell
    n_inflated: int
    excess_share: float

    @classmethod
    def of(cls, columns: Any, n_cells: int, covariates: Sequence[str]) -> Verdict:
        chosen = choose(columns, MARGIN)
        common = (chosen >= 0) & (np.asarray(columns["detected"]) >= COMMON_SHARE)
        pi = np.asarray(columns["pi_ZINB"])[common & is_inflated(chosen)]
        n_genes = int(common.sum())
        return cls(n_cells, tuple(map(str, covariates)), n_genes, len(pi), float(pi.sum()) / max(n_genes, 1))

    @property
    def inflated_share(self) -> float:
        return self.n_inflated / max(self.n_genes, 1)

    @property
    def inflation_remains(self) -> bool:
        return self.inflated_share > CHANCE_SHARE

    @property
    def verdict(self) -> str:
        if self.n_genes < MIN_GENES:
            return UNCLEAR
        if self.inflation_remains and self.excess_share >= MIN_EXCESS_SHARE:
            return HELP
        return NOT_NEEDED if self.n_cells >= MIN_CELLS else UNCLEAR

    @property
    def weights_help(self) -> bool:
        return self.verdict == HELP

    def __repr__(self) -> str:
        sentences = [
            f"Verdict: {self.verdict}.",
            f"Given {' and '.join(['depth', *self.covariates])}, {self.n_inflated:,} of {self.n_genes:,} genes seen in "
            f"{COMMON_SHARE:.0%} of the {self.n_cells:,} cells are zero-inflated at {MARGIN} SE: {self.inflated_share:.1%}, "
            f"which is {'above' if self.inflation_remains else 'within'} the {CHANCE_SHARE:.0%} that chance can give.",
            f"Their excess zeros are {self.excess_share:.1%} of all those genes' entries; weights add power from "
            f"about {MIN_EXCESS_SHARE:.0%}.",
        ]
        if self.verdict == UNCLEAR:
            sentences.append(f"Advice takes at least {MIN_GENES} such genes and {MIN_CELLS} cells.")
        elif self.inflation_remains and not self.covariates:
            sentences.append("Markers look inflated too, so give the cell types or groups as `covariates`.")
        return " ".join(sentences)
