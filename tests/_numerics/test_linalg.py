"""Stacks of small systems, against LAPACK."""

import numpy as np

from zinbwave._numerics import linalg


def test_elimination_against_lapack():
    rng = np.random.default_rng(0)
    roots, vectors = rng.normal(size=(20, 5, 9)), rng.normal(size=(20, 5))
    matrices = roots @ roots.mT
    expected, found = (
        np.linalg.solve(matrices, vectors[..., None])[..., 0],
        linalg.eliminate(matrices, vectors),
    )
    assert found.exact.all()
    np.testing.assert_allclose(found.solution, expected)
    np.testing.assert_allclose(linalg.log_determinant(matrices), np.linalg.slogdet(matrices)[1])
    np.testing.assert_allclose(linalg.inverse_form(matrices, vectors), (expected * vectors).sum(1))


def test_elimination_of_singular_and_indefinite_matrices():
    rng = np.random.default_rng(0)
    roots, vectors = rng.normal(size=(20, 4, 4)), rng.normal(size=(20, 4))
    uphill = linalg.eliminate(roots + roots.mT - 5 * np.eye(4), vectors)
    assert not uphill.exact.any()
    assert ((uphill.solution * vectors).sum(1) > 0).all()

    singular = roots[..., :2] @ roots[..., :2].mT
    reachable = np.einsum("rjk,rk->rj", singular, vectors)
    found = linalg.eliminate(singular, reachable)
    assert ((found.pivots > 0).sum(1) == 2).all()
    np.testing.assert_allclose(np.einsum("rjk,rk->rj", singular, found.solution), reachable, atol=1e-8)
