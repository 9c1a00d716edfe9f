import matplotlib.pyplot as plt
import numpy as np
import pytest
import statsmodels.api as sm

import zinbwave as zw


def test_the_histogram_holds_the_weights_of_zeros(fitted):
    zw.tl.fit_zinger(fitted)
    fitted.layers["own"] = np.where(fitted.X == 0, 0.51, 1.0)
    layers = [fitted.layers.pop("zinb_weights"), fitted.layers["zinger_weights"], fitted.layers["own"]]
    ax = zw.pl.zero_weights(fitted, ["zinbwave", "zinger", "own"], show=False)
    for outline, weights in zip(ax.patches[1::2], layers, strict=True):
        shares, edges, _ = outline.get_data()
        np.testing.assert_allclose(
            shares, 2.5 * np.histogram(weights[fitted.X == 0], edges, density=True)[0], atol=0.1
        )
    with pytest.raises(KeyError, match="holds no ZINB-WaVE fit"):
        zw.pl.zero_weights(fitted, "other")


def test_each_batch_gets_its_logistic_curve(adata):
    adata.obs["batch"] = adata.obs["batch"].cat.rename_categories({"y": "$y$"})
    adata.obs.loc["cell0", "batch"] = None
    ax = zw.pl.zero_fraction(adata, "batch", ax=plt.subplots()[1])
    ax.figure.canvas.draw()
    assert [len(points.get_offsets()) for points in ax.collections] == [1, 44, 45]
    for line, cells in zip(ax.lines, (slice(2, None, 2), slice(1, None, 2), slice(None)), strict=True):
        counts = adata.X[cells]
        glm = sm.GLM(
            (counts == 0).mean(1), sm.add_constant(np.log(counts.sum(1))), sm.families.Binomial()
        ).fit()
        np.testing.assert_allclose(
            line.get_ydata(), glm.predict(sm.add_constant(np.log(line.get_xdata()))), atol=1e-4
        )
    with pytest.raises(ValueError, match="at most 24 batches"):
        zw.pl.zero_fraction(adata, "age")


def test_convergence_draws_both_models_gains(fitted):
    record = fitted.uns["zinbwave"]
    for line, trace in zip(
        zw.pl.convergence(fitted, show=False).lines, (record["trace"], record["latent"]["trace"]), strict=True
    ):
        assert np.nansum(line.get_ydata() * -trace[1:]) == pytest.approx(trace[-1] - trace[0])


def test_the_criteria_are_drawn_with_their_minima(adata):
    with pytest.raises(KeyError, match=r"Run `zw\.tl\.choose_n_comps"):
        zw.pl.choose_n_comps(adata)
    zw.tl.choose_n_comps(adata, [0, 2])
    ax, record = zw.pl.choose_n_comps(adata, show=False), adata.uns["choose_n_comps"]
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), record["table"][["n_comps", "held_out"]])
    assert ax.collections[0].get_offsets()[0, 0] == record["n_comps"]
    zw.tl.choose_n_comps(adata, [0, 2], criterion="aic")
    ax, table = zw.pl.choose_n_comps(adata, show=False), adata.uns["choose_n_comps"]["table"]
    for name, line, ring in zip(("aic", "bic"), ax.lines, ax.collections, strict=True):
        np.testing.assert_array_equal(line.get_xydata(), table[["n_comps", name]])
        assert ring.get_offsets()[0, 1] == table[name].min()
