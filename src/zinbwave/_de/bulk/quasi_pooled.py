"""The quasi-likelihood test of many cells, with its fits made at pseudo-cells."""

from collections.abc import Callable

import numpy as np

from ..._models.glm.data import GlmData
from ..._models.glm.dispersion import average_log_cpm
from ..._models.glm.fit import FOLD_CHANGE_PRIOR_COUNT, fit_genes, glm_of
from ..._models.glm.result import GlmFit
from ..._numerics.design_matrix import Design
from ..._numerics.likelihood import gamma_part
from ..._numerics.linalg import contrast_covariance, standard_errors
from ..comparison import Comparison
from .quasi import CPM_DISPERSION, QuasiLikelihood


class PooledQuasiLikelihood(QuasiLikelihood):
    """Only the adjustment of deviances, which is not linear in counts or weights, still visits every entry."""

    def __init__(self, data: GlmData, design: Design) -> None:
        self._design, self._kept = design.reduced()
        super().__init__(data, design, design.blocks)

    def _fit(self, design: Design, dispersion: float, prior_count: float = 0.0) -> GlmFit:
        return fit_genes(self._data, design, np.full(self._data.counts.n_genes, dispersion), prior_count)

    def _log_cpm(self) -> np.ndarray:
        return average_log_cpm(self._data, CPM_DISPERSION)

    def _adjusted_loglik(self, dispersion: float, genes: np.ndarray) -> np.ndarray:
        design, thetas = self._design, np.full(len(genes), 1 / dispersion)
        fit = self._data.map(design, lambda batch: glm_of(batch, design).fit(dispersion), genes)
        return fit.loglik + self._data.histogram.total(gamma_part, genes, thetas) - fit.log_determinant / 2

    def _fitter(self, dispersion: float) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
        design, fit = self._design, self._fit(self._design, dispersion)

        def of_genes(
            genes: np.ndarray, _: object, depth: np.ndarray, __: object
        ) -> tuple[np.ndarray, np.ndarray]:
            rates = np.exp(design.predicted(fit.coefficients[genes]).clip(max=300))
            return np.ascontiguousarray(
                (rates * ~design.vanished(fit.empty_levels[genes])).T
            ) * depth, fit.converged[genes]

        return of_genes

    def _against_null(self, comparison: Comparison) -> tuple[np.ndarray, ...]:
        full, null = (
            self._fit(each, self._dispersion) for each in (self._design, comparison.null.reduced()[0])
        )
        finite = self._fit(self._design, self._dispersion, FOLD_CHANGE_PRIOR_COUNT)
        contrast = comparison.contrast[:, self._kept]
        change = finite.coefficients[:, : contrast.shape[1]] @ contrast.T
        error = standard_errors(contrast_covariance(finite.information, contrast))
        return 2 * (full.loglik - null.loglik), null.converged, change, error
