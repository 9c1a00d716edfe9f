"""Smoothers, against statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm

from zinbwave._numerics.smoothing import lowess


def test_lowess_against_statsmodels_and_on_ties():
    rng = np.random.default_rng(0)
    x = np.sort(rng.exponential(size=900))
    y = np.sin(x) + rng.standard_t(3, 900) / 5
    expected = sm.nonparametric.lowess(y, x, 0.5, delta=0.01 * np.ptp(x))[:, 1]
    np.testing.assert_allclose(np.interp(x, *lowess(x, y, 0.5)), expected, atol=1e-6)
    x[:600], y[:600] = 0, rng.normal(4, 0.1, 600)
    assert lowess(x, y, 0.5)[1][0] == pytest.approx(4, abs=0.02)
