"""Cutting and walking the rows of a matrix."""

import numpy as np
import pytest
from scipy import sparse

from zinbwave._matrix.walk import chunks, join_rows, walk


@pytest.mark.parametrize("limit", [0, 7, 100, 10**9])
def test_chunks_cover_the_rows_once_and_keep_to_their_limit(limit):
    sizes = np.random.default_rng(0).integers(20, size=50)
    for row_size in (sizes, 5):
        cut, each = chunks(50, row_size, limit), np.broadcast_to(row_size, 50)
        assert np.r_[*cut].tolist() == list(range(50))
        assert all(each[part][:-1].sum() <= limit for part in cut)


def test_a_walk_gives_its_results_in_the_order_of_the_rows():
    dense, rows = np.random.default_rng(0).poisson(0.5, (60, 9)), np.arange(60)[::-2]
    found = join_rows(
        walk(lambda part, piece: (rows[part], piece.toarray()), sparse.csr_array(dense), rows, limit=10)
    )
    np.testing.assert_array_equal(found[0], rows)
    np.testing.assert_array_equal(found[1], dense[rows])
