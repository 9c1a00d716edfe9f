"""Saddlepoint tails, against exact and simulated permutations."""

import numpy as np
import pytest
from scipy import stats

from zinbwave._numerics.saddlepoint import N_CLASSES, bin_exposures, compute_tails


def compute_tail_probabilities(scores, exposure, sums, n_nonzeros=None):
    """The probabilities that `scores @ permuted(exposure)` reaches each of the sums; both are centred."""
    n_cells, n_tests = len(scores), len(sums)
    values, sizes = np.unique(exposure, return_counts=True)
    classes, n_drawn = np.zeros((n_tests, N_CLASSES, 3), np.float32), np.empty(n_tests)
    rows = values[:, None], np.zeros((len(values), 1)), sizes[:, None] * 1.0, sizes * 1.0
    bin_exposures(*rows, np.array([0, len(values)]), np.zeros((n_tests, 2), int), classes, n_drawn)
    atoms = np.column_stack(np.unique(scores, return_counts=True)[::-1])[None]
    z, results = sums / np.linalg.norm(scores) / exposure.std(), np.empty((n_tests, 3))
    slots, adjustments = np.tile([0, -1], (n_tests, 1)), np.tile([0.0, 1.0], (n_tests, 2, 1))
    counts = np.full(n_tests, np.inf), np.full(n_tests, float(n_nonzeros or n_cells))
    compute_tails(z, atoms, slots, adjustments, classes, n_drawn, *counts, results)
    return np.maximum(stats.norm.sf(results[:, 0]), np.exp(results[:, 1]))


def center_values(values):
    return values - np.mean(values)


def test_two_by_two_table_matches_fishers_mid_p():
    cells, hits = np.arange(2000), np.array([10, 15, 25, 40])
    distribution = stats.hypergeom(2000, 100, 80)
    tails = compute_tail_probabilities(
        center_values(cells < 100), center_values(cells < 80), hits - distribution.mean(), 100
    )
    np.testing.assert_allclose(
        np.log(tails), np.log(distribution.sf(hits) + distribution.pmf(hits) / 2), rtol=0.03
    )


@pytest.mark.parametrize("n_counts", [1, 2, 3, 6])
def test_counts_all_in_the_group_get_the_exact_probability(n_counts):
    cells, distribution = np.arange(500), stats.hypergeom(500, n_counts, 20)
    (tail,) = compute_tail_probabilities(
        center_values(cells < n_counts),
        center_values(cells < 20),
        np.array([n_counts - distribution.mean()]),
        n_counts,
    )
    assert tail == pytest.approx(distribution.pmf(n_counts), rel=1e-6)


@pytest.mark.parametrize("kind", ["small group", "balanced", "slope"])
def test_skewed_scores_get_the_tail_of_their_permutations(kind):
    rng, cells = np.random.default_rng(0), np.arange(200)
    scores = center_values(rng.lognormal(0, 1, 200))
    exposure = center_values(
        {"small group": cells < 12, "balanced": cells < 100, "slope": rng.gamma(4, size=200)}[kind]
    )
    drawn = np.concatenate([rng.permuted(np.tile(exposure, (20_000, 1)), axis=1) @ scores for _ in range(10)])
    levels = np.array([0.03, 3e-3, 3e-4])
    sums = np.quantile(drawn, 1 - levels)
    np.testing.assert_allclose(compute_tail_probabilities(scores, exposure, sums), levels, rtol=0.5)
    if kind == "small group":
        assert stats.norm.sf(sums[-1] / drawn.std()) < levels[-1] / 10
