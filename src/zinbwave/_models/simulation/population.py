"""The genes from which simulations are drawn, and how they are learnt from counts."""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..._matrix.counts import Counts
from ..._matrix.walk import chunks, take_rows
from ..._numerics.design_matrix import Design
from ..._numerics.newton import bisect
from ..._numerics.pseudo_cells import even_boxes
from ..glm.data import GlmData
from ..glm.dispersion import Dispersions, estimate_dispersions
from ..glm.moments import MIN_DISPERSION, nb_moments
from .truncated_nb import detection_probability, truncated_moments
from .zero_model import fit_zero_model

#: Cells are pooled on a grid of this many log totals by this many shifts.
N_DEPTHS, N_SHIFTS = 16, 4
N_SAMPLED_GENES = 1000
MIN_KEPT_SHARE = 0.01
#: Of fitting the genes' intercepts, with a step of the cells' shifts between them.
N_TURNS = 5
MAX_SHIFT = 16.0


class Cells(NamedTuple):
    """Expected total counts, shifts of the logit of a zero, and the depths that multiply the genes' rates."""

    total: np.ndarray
    zero_shift: np.ndarray
    depth: np.ndarray


class Population(NamedTuple):
    """Each gene's NB, and its model of all zeros. An intercept of minus infinity means no excess zeros."""

    rate: np.ndarray
    dispersion: np.ndarray
    zero_intercept: np.ndarray
    zero_slope: np.ndarray

    @classmethod
    def of_nb(cls, rate: np.ndarray, dispersion: np.ndarray) -> Population:
        return cls(rate, dispersion, np.full(len(rate), -np.inf), np.zeros(len(rate)))

    def zero_logit(self, cells: Cells) -> np.ndarray:
        return (
            self.zero_intercept + np.outer(np.log(cells.total), self.zero_slope) + cells.zero_shift[:, None]
        )

    def nb_detection(self, cells: Cells) -> np.ndarray:
        return detection_probability(np.outer(cells.depth, self.rate), self.dispersion)

    def excess_probability(self, cells: Cells) -> np.ndarray:
        """(cells x genes): what raises the NB's probability of a zero to the zero model's, if that is higher."""
        by_nb, by_model = self.nb_detection(cells), special.expit(-self.zero_logit(cells))
        return 1 - np.divide(by_model, by_nb, out=np.ones(by_nb.shape), where=by_model < by_nb)

    def cells_with(self, totals: np.ndarray, shifts: np.ndarray) -> Cells:
        """Cells deep enough to have these expected totals after their excess zeros."""
        # Genes sampled in proportion to their rate, so that a plain mean is the share of counts lost.
        mass = np.cumsum(self.rate)
        sample = take_rows(
            self, np.searchsorted(mass, (np.arange(N_SAMPLED_GENES) + 0.5) / N_SAMPLED_GENES * mass[-1])
        )
        cells = Cells(totals, shifts, totals / mass[-1])
        for rows in chunks(len(totals), N_SAMPLED_GENES):
            for _ in range(4):
                kept = 1 - sample.excess_probability(take_rows(cells, rows)).mean(1)
                cells.depth[rows] = totals[rows] / mass[-1] / kept.clip(MIN_KEPT_SHARE)
        return cells

    def mean_counts(self, cells: Cells) -> np.ndarray:
        pooled, sizes = _pooled(cells)
        return (sizes * pooled.depth) @ (1 - self.excess_probability(pooled)) * self.rate / sizes.sum()


def _pooled(cells: Cells) -> tuple[Cells, np.ndarray]:
    """A few typical cells, and how many each stands for."""
    bins = even_boxes(np.column_stack([np.log(cells.total), cells.zero_shift]), [N_DEPTHS, N_SHIFTS])
    total, depth = (np.exp(bins.means(np.log(each))) for each in (cells.total, cells.depth))
    return Cells(total, bins.means(cells.zero_shift), depth), bins.sizes


def nb_dispersions(counts: Counts, design: Design) -> Dispersions:
    """edgeR's, without weights and with the totals as depths."""
    return estimate_dispersions(GlmData(counts, None, np.log(counts.cell_totals), design.strata()), design)


def nb_population(counts: Counts, design: Design) -> Population:
    return Population.of_nb(nb_moments(counts)[0], nb_dispersions(counts, design).genewise)


def zinb_population(counts: Counts) -> tuple[Population, np.ndarray]:
    """Genes and cells' shifts such that each gene, and nearly each cell, expects as many zeros as it has."""
    intercept, slope = fit_zero_model(counts)
    plain = Population.of_nb(*nb_moments(counts))
    truncated = Population(*truncated_moments(counts), intercept, slope)
    cells = Cells(counts.cell_totals, np.zeros(counts.n_cells), counts.cell_totals)
    n_detected = counts.n_detected
    pooled, sizes = _pooled(cells)

    # Positive counts say little of a weak gene's mean, and the noise would pass for excess zeros.
    chance = plain.nb_detection(pooled)
    explained = np.abs(sizes @ chance - n_detected) <= np.sqrt(sizes @ (chance * (1 - chance)))
    inflated = ~explained & (sizes @ truncated.nb_detection(pooled) > n_detected)
    # One huge count can drive the truncated mean towards 0, far below what the gene's total allows.
    rate = np.where(inflated, truncated.rate, np.maximum(plain.rate, truncated.rate * ~explained))
    genes = Population(rate, truncated.dispersion.copy(), np.full(counts.n_genes, -np.inf), slope)
    loosest = Population.of_nb(rate, np.maximum(plain.dispersion, truncated.dispersion))
    genes.dispersion[~inflated] = _tightened(
        take_rows(loosest, ~inflated), pooled, sizes, n_detected[~inflated]
    )

    for turn in range(N_TURNS):
        if turn:
            cells = cells._replace(zero_shift=_closer_shifts(genes, cells, np.diff(counts.matrix.indptr)))
        genes.zero_intercept[inflated] = _own_intercepts(
            take_rows(truncated, inflated), *_pooled(cells), n_detected[inflated]
        )
    return genes, cells.zero_shift


def _closer_shifts(genes: Population, cells: Cells, n_detected: np.ndarray) -> np.ndarray:
    """A Newton step towards each cell's number of zeros, as if all genes followed the shift.

    Only those with excess zeros do, so the shifts stay small in data that has few.
    """
    n_genes = len(genes.rate)
    sample = take_rows(genes, ((np.arange(N_SAMPLED_GENES) + 0.5) / N_SAMPLED_GENES * n_genes).astype(int))
    shifts = cells.zero_shift.copy()
    for rows in chunks(len(shifts), N_SAMPLED_GENES):
        chance = sample.nb_detection(take_rows(cells, rows)) * (
            1 - sample.excess_probability(take_rows(cells, rows))
        )
        variance = (chance * (1 - chance)).mean(1) + 1 / n_genes
        shifts[rows] += np.clip((chance.mean(1) - n_detected[rows] / n_genes) / variance, -1, 1)
    return shifts


def _tightened(genes: Population, cells: Cells, sizes: np.ndarray, n_detected: np.ndarray) -> np.ndarray:
    """Dispersions, lowered where they imply more zeros than there are: zeros can be added, but not removed."""
    # A gene without zeros may expect one, or it would become a Poisson.
    mu, target = np.outer(cells.depth, genes.rate), np.minimum(n_detected, sizes.sum() - 1)
    bounds = np.full(len(target), np.log(MIN_DISPERSION)), np.log(genes.dispersion)
    return np.exp(bisect(lambda at: sizes @ detection_probability(mu, np.exp(at)) > target, *bounds))


def _own_intercepts(genes: Population, cells: Cells, sizes: np.ndarray, n_detected: np.ndarray) -> np.ndarray:
    by_nb = genes.nb_detection(cells)
    odds = np.exp(genes.zero_logit(cells))
    reach = np.full(len(n_detected), MAX_SHIFT)
    return genes.zero_intercept + bisect(
        lambda at: sizes @ np.minimum(by_nb, 1 / (1 + odds * np.exp(at))) > n_detected, -reach, reach
    )
