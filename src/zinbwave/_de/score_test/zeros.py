"""The score for a change in the probability of an excess zero, under a null model with a mean for each side.

With d = 1 for a non-zero, p = P(d = 1) and u the score of the mean, a cell scores d - p - kappa * u. On each side,
kappa = cov(d, u) / var(u) takes out what that side's own mean explains.
"""

import numpy as np

from ..._models.glm.dispersion import Dispersions, pooled_log_cpm
from ..._models.weights import ModelWeights
from ..._numerics.design_matrix import Design
from ..._numerics.strata import Strata
from ..comparison import Comparison
from ..experiment import Experiment
from .hypotheses import Segments
from .null_model import ScoreTerms, ZeroWeightModel, round_to_single

#: Bins are so many times finer than those for weights, as p is evaluated at their centres.
BIN_REFINEMENT = 4
MIN_ZERO_PROBABILITY = 1e-4


class ZeroScoreModel:
    """A `ScoreModel` for one comparison, which has a row for each cell."""

    has_zero_terms, is_rate_model = True, False

    def __init__(self, experiment: Experiment, comparison: Comparison, covariates: np.ndarray) -> None:
        self.counts = counts = experiment.counts
        gene_models = experiment.gene_models(comparison.design, comparison.covariates)
        fit = gene_models.fit_all(gene_models.start())
        weights = ModelWeights(counts, gene_models.predictors, fit.parameters)
        sides = Design(comparison.tested, comparison.sides > 0).coarse_strata().codes
        patterns = comparison.null.coarse_strata()
        self.bins = Strata.of(
            sides, patterns.codes, *ZeroWeightModel.compute_bin_keys(weights, BIN_REFINEMENT)
        )
        self.scales, self.converged = np.ones(counts.n_cells), fit.converged
        self.covariates = patterns.means(covariates)[patterns.codes[self.bins.first]]
        dispersion = np.exp(-fit.parameters[:, -1])
        self.dispersions = Dispersions(
            np.exp(-gene_models.prior.mean), dispersion, 2.0, pooled_log_cpm(counts)
        )
        self._sides, self._model = Segments(sides[self.bins.first]), ZeroWeightModel(weights, self.bins)

    def load_genes(self, genes: np.ndarray) -> None:
        """All genes are fitted already."""

    def compute_terms(self, genes: np.ndarray, with_detection: bool = False) -> ScoreTerms:
        mu, nb_zero, present, zero_weight = self._model.evaluate(genes)
        slope, sides, sizes = (
            1 / (1 + self.dispersions.genewise[genes] * mu),
            self._sides,
            self.bins.sizes[:, None],
        )
        expected, detection = slope * mu, present * (1 - nb_zero)
        covariance = present * nb_zero * expected
        mean_variance = present * expected * (1 - nb_zero * expected * (1 - zero_weight)).clip(0)
        kappa = sides.expand(sides.sum(sizes * covariance) / sides.sum(sizes * mean_variance).clip(1e-300))
        zero_probability = (1 - detection).clip(MIN_ZERO_PROBABILITY)
        variance = (zero_probability * detection - 2 * kappa * covariance + kappa**2 * mean_variance).clip(0)
        return ScoreTerms(
            -kappa * slope,
            -zero_probability - kappa * expected,
            round_to_single(1 - zero_probability - kappa * zero_weight * expected),
            zero_weight,
            variance,
            variance,
            np.zeros(variance.shape),
            detection if with_detection else None,
        )
