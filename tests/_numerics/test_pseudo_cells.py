"""Pseudo-cells, against plain sums over the cells."""

import numpy as np
from scipy import sparse

from zinbwave._numerics.pseudo_cells import PseudoCells


def test_quartics_are_interpolated_within_each_stratum():
    rng = np.random.default_rng(0)
    points = np.column_stack([rng.normal(size=(4000, 2)), rng.integers(3, size=4000)])
    pseudo = PseudoCells.where_smooth(points, np.array([1.0, 2.0, 100.0]))

    def quartic(at):
        return (at[:, 0] ** 4 * (1 + at[:, 1] ** 4) * np.exp(at[:, 2]))[:, None]

    assert len(pseudo.points) < len(points) / 2
    np.testing.assert_allclose(pseudo.interpolate(quartic(pseudo.points)), quartic(points), atol=1e-7)
    assert PseudoCells.where_smooth(rng.normal(size=(4000, 3)), np.ones(3)) is None


def test_sums_of_a_smooth_function_and_exact_zeros_in_a_small_stratum():
    rng = np.random.default_rng(0)
    stratum, x = np.repeat([0, 1, 2], [300, 4, 3]), rng.random(307)
    values = rng.poisson(1.0, (5, 307)) * (stratum != 1)
    pseudo = PseudoCells.of(np.column_stack([stratum, x]), np.array([0, 1.0]), 10)
    matrix = sparse.csc_array(values)
    for sums in (*pseudo.sums(matrix, matrix.data), pseudo.dense_sums(values)):
        np.testing.assert_allclose(
            sums @ np.exp(pseudo.points.sum(1)), values @ np.exp(stratum + x), rtol=1e-10
        )
        assert (sums[:, stratum[pseudo.members] == 1] == 0).all()
