import anndata as ad
import numpy as np
import pytest
from helpers import assert_same
from scipy import stats

import zinbwave as zw
from zinbwave.tl._mock_null import _random_groups

METHODS = {
    "default": {},
    "edgeR / $published$": {"method": "edger", "calibrate": False},
    "rank": {"method": "wilcoxon"},
}


@pytest.fixture(scope="module")
def mocked(_fitted):
    return zw.tl.mock_null(_fitted, methods=METHODS, n_draws=3, batch_key="batch", copy=True)


def test_only_the_record_is_added_and_it_survives_saving(mocked, fitted, tmp_path):
    mocked.copy().write_h5ad(tmp_path / "mock.h5ad")
    assert_same(zw.metrics.pcer(ad.read_h5ad(tmp_path / "mock.h5ad")), zw.metrics.pcer(mocked))
    rest = mocked.copy()
    del rest.uns["mock_null"]
    assert_same(rest, fitted)


def test_random_groups_hide_real_markers(mocked):
    table = zw.metrics.pcer(mocked)
    assert list(table["method"].unique()) == list(METHODS)
    assert table.loc[table["method"] == "default", "pcer"].mean() == pytest.approx(0.05, abs=0.04)
    assert table.loc[table["method"] == "default", "n_discoveries"].sum() <= 1


def test_pcer_counts_the_stored_p_values(mocked):
    row, pvalues = zw.metrics.pcer(mocked, alpha=0.7).iloc[4], mocked.uns["mock_null"]["pvals"][1, 1]
    assert (row["n_tested"], row["pcer"]) == (120, (pvalues <= 0.7).mean())
    assert row["n_discoveries"] == (stats.false_discovery_control(pvalues) <= 0.7).sum()


def test_groups_draw_on_batches_in_proportion():
    batches = np.repeat([0, 1, 2], [100, 200, 300])
    cells, first = _random_groups(np.arange(600), batches, (30, 60), np.random.default_rng(0))
    assert len(set(cells)) == 90
    assert list(np.bincount(batches[cells[first]])) == [5, 10, 15]
    assert list(np.bincount(batches[cells[~first]])) == [10, 20, 30]


def test_plots_show_the_table(mocked):
    ax = zw.pl.pcer(mocked, show=False)
    drawn = np.concatenate([points.get_offsets()[:, 0] for points in ax.collections])
    np.testing.assert_allclose(drawn, zw.metrics.pcer(mocked)["pcer"])
    axes = zw.pl.pvalue_histograms(mocked, bins=4, show=False)
    expected = np.histogram(mocked.uns["mock_null"]["pvals"][2], 4, (0, 1), density=True)[0]
    np.testing.assert_allclose([bar.get_height() for bar in axes[2].patches], expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": ["mast"]}, "must be one of"),
        ({"methods": {"x": {"groupby": "group"}}}, "keys among"),
        ({"sizes": (60, 60)}, "within the 90 cells"),
        ({"n_draws": 0}, "n_draws"),
        ({"min_cells": 1000}, "Lower `min_cells`"),
        ({"key_added": "zinbwave"}, "another `key_added`"),
    ],
)
def test_bad_arguments_change_nothing(fitted, arguments, message):
    before = fitted.copy()
    with pytest.raises(ValueError, match=message):
        zw.tl.mock_null(fitted, **arguments)
    assert_same(fitted, before)
