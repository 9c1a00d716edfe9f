"""Tail probabilities and adjustments, against SciPy and statsmodels."""

import numpy as np
from scipy import stats

from zinbwave._numerics.pvalues import (
    benjamini_hochberg,
    chi2_log_sf,
    f_log_sf,
    filtered_adjustment,
    signed_z,
)


def test_tail_probabilities():
    statistic = np.geomspace(1e-6, 500, 40)
    for df in (1, 3):
        np.testing.assert_allclose(chi2_log_sf(statistic, df), stats.chi2.logsf(statistic, df), atol=1e-9)
        for residual in (0.5, 7.3, 900.0):
            expected = stats.f.logsf(statistic, df, residual)
            np.testing.assert_allclose(f_log_sf(statistic, df, np.full(40, residual)), expected, atol=1e-7)
    assert np.isnan(f_log_sf(np.ones(2), 1, np.array([0.0, -1.0]))).all()


def test_scores_stay_finite_and_ordered_where_p_underflows():
    statistic = np.array([4.0, 1e3, 2e3, 1e5])
    for log_p in (chi2_log_sf(statistic, 1), f_log_sf(statistic, 1, np.full(4, np.inf))):
        np.testing.assert_allclose(signed_z(log_p, -np.ones(4)), -np.sqrt(statistic), rtol=1e-5)


def test_adjustment_leaves_out_missing_p_values():
    p = np.random.default_rng(0).beta(0.3, 1, 200).round(2)
    p[::7] = np.nan
    adjusted, known = benjamini_hochberg(p), ~np.isnan(p)
    np.testing.assert_allclose(adjusted[known], stats.false_discovery_control(p[known]))
    assert np.isnan(adjusted[~known]).all()


def test_filtering_drops_the_genes_that_cannot_be_found():
    rng, abundance = np.random.default_rng(0), np.arange(4000.0)
    pvalues = 2 * stats.norm.sf(np.abs(rng.normal(3 * ((abundance > 2000) & (abundance % 5 == 0)))))
    adjusted = filtered_adjustment(pvalues, abundance, 0.05)
    kept = ~np.isnan(adjusted)
    assert 1400 < kept.argmax() == (~kept).sum() < 2300
    np.testing.assert_allclose(adjusted[kept], stats.false_discovery_control(pvalues[kept]))
    assert (adjusted < 0.05).sum() > (stats.false_discovery_control(pvalues) < 0.05).sum()
    assert not np.isnan(filtered_adjustment(rng.random(4000), abundance, 0.05)).any()
