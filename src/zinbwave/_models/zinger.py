"""zingeR's weights, by EM.

A count is an excess zero with a probability pi that is logistic in its cell's log depth, and
otherwise NB, with a GLM and a dispersion for each gene. Within a stratum of the designs, both
parts depend on a cell through its depth alone. So the zeros are pooled into pseudo-cells once
(see `glm/data.py`), and no step of the EM visits the cells again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from .._matrix.counts import Counts
from .._matrix.walk import chunks
from .._numerics.design_matrix import Design
from .._numerics.likelihood import MIN_WEIGHT
from .._numerics.logistic import fit_logistic
from .glm.data import Columns, GeneChunk, GlmData
from .glm.dispersion import unshrunk_dispersions
from .glm.fit import Glm
from .weights import Weights

MAX_ROUNDS = 100
#: EM steps between two estimates of the dispersions, which cost more.
STEPS_PER_ROUND = 10
#: The change in a round of each gene's sum of weights, added up and taken per zero.
TOLERANCE = 2e-4
START_WEIGHT = 0.5
#: A leap spans at most so many rounds, and moves no parameter further than this.
MAX_LEAP, MAX_MOVE = 100, 1.0
#: An M step need only improve; the next one carries on from it.
STEP_PRECISION = 0.1


@dataclass(frozen=True)
class ZingerModel:
    """Both parts. The zero part's coefficients are the intercept, log depth, then `zero_covariates`."""

    design: Design
    zero_covariates: np.ndarray
    log_depth: np.ndarray
    coefficients: np.ndarray
    empty_levels: np.ndarray
    dispersion: np.ndarray
    zero_coefficients: np.ndarray

    def zero_design(self, cells: np.ndarray, log_depth: np.ndarray) -> np.ndarray:
        centred = log_depth - self.log_depth.mean()
        return np.column_stack([np.ones(len(cells)), centred, self.zero_covariates[cells]])

    @property
    def pi(self) -> np.ndarray:
        design = self.zero_design(np.arange(len(self.log_depth)), self.log_depth)
        return special.expit(design @ self.zero_coefficients)

    def zero_weights(self, genes: np.ndarray, cells: np.ndarray, log_depth: np.ndarray) -> np.ndarray:
        """The (genes x cells) probabilities that a zero there came from the NB."""
        rows, dispersion = self.design.take(cells), self.dispersion[genes, None]
        mu = np.exp(self.coefficients[genes] @ rows.matrix.T + log_depth)
        mu[self.empty_levels[genes].astype(np.float32) @ rows.levels.T > 0] = 0
        logit_pi = self.zero_design(cells, log_depth) @ self.zero_coefficients
        return special.expit(-logit_pi - np.log1p(mu * dispersion) / dispersion)


class ZingerFit(NamedTuple):
    """A fitted model and how it was reached."""

    model: ZingerModel
    trace: np.ndarray  # the mean weight of all zeros after each round
    converged: bool


def fit_zinger(
    counts: Counts,
    design: Design,
    zero_covariates: np.ndarray,
    log_depth: np.ndarray,
    on_round: Callable[[], object] = lambda: None,
) -> ZingerFit:
    data = _Completed(counts, design, zero_covariates, log_depth)
    n_positive = counts.n_detected
    n_zeros = max(counts.n_cells * counts.n_genes - int(n_positive.sum()), 1)
    dispersion, coefficients = unshrunk_dispersions(data, design)
    empty_levels = np.zeros((counts.n_genes, design.levels.shape[1]), bool)
    model = ZingerModel(
        design,
        zero_covariates,
        log_depth,
        coefficients,
        empty_levels,
        dispersion,
        np.zeros(2 + zero_covariates.shape[1]),
    )
    trace: list[float] = []

    def run_round(model: ZingerModel) -> tuple[ZingerModel, np.ndarray]:
        if trace:  # the first round has its dispersions
            data.model = model
            data.model = model = replace(model, dispersion=unshrunk_dispersions(data, design)[0])
        for _ in range(STEPS_PER_ROUND):
            model, weight_sums = _maximised(data, model)
            data.model = model
        trace.append((weight_sums - n_positive).sum() / n_zeros)
        on_round()
        return model, weight_sums

    earlier, longest, leapt = None, float(MAX_LEAP), False
    while True:
        # The first round only lets the genes settle after a leap. Their settling can hide the drift of the second.
        before, start = run_round(model)
        model, end = run_round(before)
        drift = end - start
        quiet = bool(np.abs(drift).sum() <= TOLERANCE * n_zeros)
        if (quiet and not leapt) or len(trace) >= MAX_ROUNDS:
            return ZingerFit(model, np.array(trace), quiet)
        leapt = earlier is not None and not quiet
        if earlier is not None and leapt:
            way, slowing = end - earlier[0], earlier[1] - drift
            if drift @ earlier[1] < 0:  # the last leap went too far
                longest /= 4
            model = _carried_on(before, model, min(_rounds_left(way, slowing), longest))
        earlier = end, drift


def _rounds_left(way: np.ndarray, slowing: np.ndarray) -> float:
    """EM crawls where zeros say little of their source. By the secant method, it has so many rounds' drift to go."""
    return float(way @ way / max(way @ slowing, way @ way / MAX_LEAP) - 1)


def _carried_on(before: ZingerModel, after: ZingerModel, n_rounds: float) -> ZingerModel:
    def further(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return end + np.clip(n_rounds * (end - start), -MAX_MOVE, MAX_MOVE)

    return replace(
        after,
        coefficients=further(before.coefficients, after.coefficients),
        dispersion=np.exp(further(np.log(before.dispersion), np.log(after.dispersion))),
        zero_coefficients=further(before.zero_coefficients, after.zero_coefficients),
    )


def zinger_weights(counts: Counts, model: ZingerModel) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of genes, each with its (genes x cells) weights."""
    for chunk in chunks(counts.n_genes, counts.n_cells):
        genes = np.r_[chunk]
        weights = model.zero_weights(genes, np.arange(counts.n_cells), model.log_depth)
        yield genes, np.where(_Zeros(counts).of_genes(genes), weights.clip(MIN_WEIGHT), 1)


def _maximised(data: _Completed, model: ZingerModel) -> tuple[ZingerModel, np.ndarray]:
    """The M step at the model's dispersions, and each gene's sum of the weights that it used."""
    coefficients, empty_levels = model.coefficients.copy(), model.empty_levels.copy()
    weight_sums, excess = np.zeros(len(coefficients)), np.zeros(1)
    read = data.sized_reader()
    for rows in chunks(len(coefficients), limit=data.batch_size(model.design)):
        batch, sizes = read(genes := np.r_[rows])
        glm = Glm(batch, model.design)
        coefficients[genes] = glm.fit(
            model.dispersion[genes], coefficients[genes], STEP_PRECISION
        ).coefficients
        empty_levels[genes], weight_sums[genes] = glm.empty_levels, batch.weights.sum(1)
        excess = excess + (sizes - batch.weights).sum(0)
    zero_coefficients = fit_logistic(
        model.zero_design(batch.cells, batch.offset),
        excess,
        sizes * len(coefficients),
        model.zero_coefficients,
    )
    return replace(
        model, coefficients=coefficients, empty_levels=empty_levels, zero_coefficients=zero_coefficients
    ), weight_sums


class _Zeros(Weights):
    """As weights, these make pooling count the zeros."""

    def __init__(self, counts: Counts) -> None:
        self.counts = counts

    def of_genes(self, genes: np.ndarray) -> np.ndarray:
        return self.counts.transposed[genes].toarray() == 0


class _Completed(GlmData):
    """The E step: the counts, with the weights that the latest model gives their zeros."""

    def __init__(
        self, counts: Counts, design: Design, zero_covariates: np.ndarray, log_depth: np.ndarray
    ) -> None:
        self._both = Design(np.hstack([design.matrix, zero_covariates]), design.levels)
        super().__init__(counts, None, log_depth, self._both.strata())
        self._zeros = GlmData(counts, _Zeros(counts), log_depth, self.strata, self.pool)
        self.model: ZingerModel | None = None

    def reader(self, design: Design) -> Callable[[np.ndarray], GeneChunk]:
        read = self.sized_reader()
        return lambda genes: read(genes)[0]

    def sized_reader(self) -> Callable[[np.ndarray], tuple[GeneChunk, np.ndarray]]:
        """Gives a batch, with the number of cells that each of its columns stands for."""
        read_all, read_zeros = super().reader(self._both), Columns(self._zeros, self._both).reader()

        def read(genes: np.ndarray) -> tuple[GeneChunk, np.ndarray]:
            batch = read_all(genes)
            kept = (
                START_WEIGHT
                if self.model is None
                else self.model.zero_weights(genes, batch.cells, batch.offset)
            )
            return replace(batch, weights=batch.weights - read_zeros(genes) * (1 - kept)), batch.weights[0]

        return read
