"""What the optimiser needs from the counts: one pass over the cells, which steps them and sums the genes' terms."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._matrix.counts import Counts
from ..._matrix.histogram import CountHistogram
from .derivatives import LINKS, Term
from .model import Ridges, WaveModel
from .passes import tabulate_counts

#: The largest change of a predictor in one Newton step of a cell.
MAX_CELL_STEP = 2.0


class PassResult(NamedTuple):
    """The sums are taken at the new `cell_parameters`, and exclude the penalty and the gamma functions."""

    cell_parameters: np.ndarray
    gene_sums: dict[Term, np.ndarray]  # (genes x basis columns), of designs centred within levels
    level_sums: dict[Term, np.ndarray]  # (levels x genes); empty without levels
    factor_variance: float = 0.0  # a factor's posterior variance, averaged over cells and factors


class Backend(ABC):
    """Holds the counts for all passes of a fit."""

    counts: Counts

    @cached_property
    def histogram(self) -> CountHistogram:
        return tabulate_counts(self.counts)

    @abstractmethod
    def run_pass(self, model: WaveModel, ridges: Ridges, n_steps: int, step_scale: float) -> PassResult:
        """Move each cell by `n_steps` Newton steps, each multiplied by `step_scale`."""


def compute_level_means(model: WaveModel) -> dict[str, np.ndarray]:
    """For each predictor, the (levels x coefficients) means of the genes' regressors. Zeros without levels.

    Regressors centred by these are nearly orthogonal to the levels, so no pass sums their cross terms.
    """
    designs = {
        name: (link.cell_design, model.factors) for name, link in zip(LINKS, model.links, strict=False)
    }
    if (levels := model.levels) is None:
        return {name: np.zeros((1, sum(part.shape[1] for part in parts))) for name, parts in designs.items()}
    return {name: levels.means(np.hstack(parts)) for name, parts in designs.items()}
