"""What a fit of the GLM finds."""

from typing import NamedTuple

import numpy as np

from ..._numerics.linalg import SINGULAR, log_determinant


class GlmFit(NamedTuple):
    """The maximum for each gene."""

    coefficients: np.ndarray
    loglik: np.ndarray  # the per-entry part; see `likelihood`
    information: np.ndarray  # expected, X' W X; less what any blocks explain
    converged: np.ndarray
    empty_levels: np.ndarray  # and then any blocks
    whole_determinant: np.ndarray | None = None  # the log determinant with the blocks, if there are any

    @property
    def log_determinant(self) -> np.ndarray:
        if self.whole_determinant is not None:
            return self.whole_determinant
        found = log_determinant(self.information)
        # Elimination can take the rounding errors of several dead directions for information.
        if (several := self.empty_levels.sum(1) > 1).any():
            values = np.linalg.eigvalsh(self.information[several])
            found[several] = np.log(np.where(values > SINGULAR * values[:, -1:].clip(0), values, 1)).sum(1)
        return found
