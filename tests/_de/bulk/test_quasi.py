"""The quasi-likelihood test and its parts, against edgeR 5, statsmodels and SciPy."""

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
import statsmodels.api as sm
from helpers import kept_from_r, published, reference_data
from scipy import stats

from zinbwave._de.bulk.quasi import TABULATED_LOG_MEANS, _deviance_moments
from zinbwave._models.glm.blocked import BlockedGlm
from zinbwave._numerics.design_matrix import Design
from zinbwave._numerics.variance_prior import robust_variance_prior


@pytest.mark.parametrize("contrast", ["group[T.c]", "group", "age"])
@pytest.mark.parametrize("weighted", [False, True])
def test_against_edger_4(contrast, weighted):
    adata = ad.AnnData(kept_from_r("counts").to_numpy(), obs=kept_from_r("cells").rename(index=str))
    expected = kept_from_r("quasi").query("contrast == @contrast and weighted == @weighted")
    adata.layers["own"] = kept_from_r("weights").to_numpy()
    ours = published(
        adata,
        "edger",
        design=expected["design"].iloc[0],
        contrast=contrast,
        test="ql",
        weights="own" if weighted else None,
    )
    np.testing.assert_allclose(np.log10(ours["pvals"]), np.log10(expected["pvals"]), rtol=0.03, atol=0.02)
    if contrast != "group":
        np.testing.assert_allclose(ours["logfoldchanges"], expected["logfoldchanges"], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(("cell_type", "n_found"), [("CD14 Mono", 767), ("CD4 Memory T", 62), ("B", 45)])
def test_paired_donors_give_the_discoveries_of_edger_4(cell_type, n_found):
    """The numbers are edgepython 0.5's, on the genes that `filterByExpr` keeps."""
    adata = reference_data("kang_ifnb")
    adata = adata[(adata.obs["cell_type"] == cell_type) & adata.obs["donor"].notna()].copy()
    sums = sc.get.aggregate(adata, ["donor", "condition"], "sum").layers["sum"]
    adata = adata[:, (sums / sums.sum(1, keepdims=True) >= 10 / np.median(sums.sum(1))).sum(0) >= 8].copy()
    table = published(adata, "edger", groupby="condition", groups="stim", sample_key="donor", min_cells=0)
    assert (table["pvals_adj"] < 0.05).sum() == pytest.approx(n_found, abs=2)


@pytest.mark.parametrize("dispersion", [0.01, 0.5, 3.0])
def test_the_adjusted_deviance_has_the_moments_of_a_chi_square(dispersion):
    counts = np.arange(20_000)
    for index in (220, 320, 400):
        mean, (factor, df) = np.exp(TABULATED_LOG_MEANS[index]), _deviance_moments(dispersion)[:, index]
        mass = stats.nbinom.pmf(counts, 1 / dispersion, 1 / (1 + dispersion * mean))
        adjusted = factor * sm.families.NegativeBinomial(alpha=dispersion).resid_dev(counts, mean) ** 2
        np.testing.assert_allclose([mass @ adjusted, mass @ (adjusted - df) ** 2], [df, 2 * df], rtol=5e-3)


def test_blocks_give_the_fit_of_their_indicator_columns():
    rng = np.random.default_rng(0)
    blocks, design = np.arange(24) // 3, rng.normal(size=(24, 2))
    counts, depth = rng.negative_binomial(4, 0.2, (24, 3)).astype(float), rng.uniform(1, 2, (24, 1))
    glm = BlockedGlm(Design(design, np.zeros((24, 0), bool)), blocks)
    fit = glm.fit(counts, depth, 0.3)
    working = fit.mean / (1 + 0.3 * fit.mean)
    for gene, own in enumerate(counts.T):
        family = sm.families.NegativeBinomial(alpha=0.3)
        expected = sm.GLM(
            own, np.column_stack([np.eye(8)[blocks], design]), family, exposure=depth[:, 0]
        ).fit()
        np.testing.assert_allclose(fit.coefficients[gene], expected.params[-2:], atol=1e-4)
        np.testing.assert_allclose(glm.standard_errors(working, 2)[gene], expected.bse[-2:], rtol=1e-3)
        np.testing.assert_allclose(
            glm.leverages(working)[:, gene], expected.get_hat_matrix_diag(False), atol=1e-3
        )


def test_the_prior_is_recovered_despite_outliers_and_genes_that_tell_nothing():
    rng = np.random.default_rng(0)
    abundance, df, informative = rng.random(6000), rng.uniform(3, 8, 6000), np.arange(6000) < 4000
    variances = np.where(informative, np.exp(abundance) * rng.f(df, 10), 1.0)
    variances[:20] *= 200
    prior_df, prior = robust_variance_prior(variances, df, abundance, informative)
    assert np.median(prior_df) == pytest.approx(10, rel=0.25)
    assert np.median(prior_df[:20]) < 2
    np.testing.assert_allclose(prior, np.exp(abundance), rtol=0.15)
