import anndata as ad
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import zinbwave as zw
from zinbwave._de.abundance import AbundanceDesign, compare_proportions, fit_logistic

SAMPLE_COUNT, TYPE_COUNT = 16, 8
IN_GROUP = np.arange(SAMPLE_COUNT) % 2 == 1


def simulate_counts(rng, log_effects=0.0, totals=1000):
    """Type 0 has 40% of the cells, and the last 1%."""
    odds = np.exp(
        np.linspace(0, -3.5, TYPE_COUNT) + rng.normal(0, 0.2, (SAMPLE_COUNT, TYPE_COUNT)) + log_effects
    )
    return rng.multinomial(totals, odds / odds.sum(1, keepdims=True))


def build_adata(counts, **sample_columns):
    samples, types = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
    columns = {
        "donor": np.arange(SAMPLE_COUNT),
        "arm": np.where(IN_GROUP, "treated", "control"),
    } | sample_columns
    return ad.AnnData(
        obs=pd.DataFrame(columns).iloc[samples].assign(type=types).reset_index(drop=True).rename(str)
    )


def run_abundance(adata, **arguments):
    zw.tl.compare_abundance(adata, "type", **{"groupby": "arm", "sample_key": "donor"} | arguments)
    return zw.get.abundance_table(adata).set_index("names").sort_index()


def build_effect(cell_type, sample_values):
    return np.outer(sample_values, np.arange(TYPE_COUNT) == cell_type)


def test_logistic_fit_matches_statsmodels():
    rng = np.random.default_rng(0)
    counts, weights = simulate_counts(rng)[:, :2], rng.uniform(0.2, 1, (SAMPLE_COUNT, 2))
    columns, blocks = np.column_stack([rng.normal(size=SAMPLE_COUNT), IN_GROUP]), np.arange(SAMPLE_COUNT) // 4
    fit = fit_logistic(counts, np.full(counts.shape, 1000.0), weights, columns, blocks)
    expected = sm.GLM(
        counts[:, 1] / 1000,
        np.hstack([columns, np.eye(4)[blocks]]),
        sm.families.Binomial(),
        var_weights=1000 * weights[:, 1],
    ).fit()
    np.testing.assert_allclose(fit.coefficients[1], expected.params[:2], rtol=1e-5)
    np.testing.assert_allclose(fit.variances[1], expected.bse[:2] ** 2, rtol=1e-3)
    assert fit.deviance[1] == pytest.approx(expected.deviance)


def test_null_level_holds_with_unequal_sample_sizes():
    rng, design = (
        np.random.default_rng(0),
        AbundanceDesign(IN_GROUP, np.zeros((SAMPLE_COUNT, 0)), np.zeros(16, int)),
    )
    totals = np.where(IN_GROUP, 100, 2000)
    log_p = [compare_proportions(simulate_counts(rng, totals=totals), design).log_p for _ in range(60)]
    assert 0.02 < np.mean(np.exp(log_p) < 0.05) < 0.08


def test_depleted_major_type_does_not_move_the_others():
    counts = simulate_counts(np.random.default_rng(0), build_effect(0, IN_GROUP * -np.log(4)))
    table = run_abundance(build_adata(counts))
    assert (
        table.index[table["pvals_adj"] < 0.05].to_list()
        == table.index[~table["is_baseline"]].to_list()
        == ["0"]
    )
    np.testing.assert_allclose(table["logfoldchanges"], [-2] + [0] * 7, atol=0.45)
    np.testing.assert_allclose(table["proportion_group"], counts[IN_GROUP].mean(0) / 1000)
    assert (table["proportion_group"] > 1.2 * table["proportion_reference"]).sum() >= 5
    swapped = run_abundance(build_adata(counts), reference="treated")
    np.testing.assert_allclose(swapped["scores"], -table["scores"], atol=1e-3)


def test_pairing_removes_donor_variation():
    rng, donors = np.random.default_rng(0), np.arange(SAMPLE_COUNT) // 2
    effects = rng.normal(0, 1, (8, TYPE_COUNT))[donors] + build_effect(1, IN_GROUP * 0.7)
    adata = build_adata(
        simulate_counts(rng, effects), donor=donors, sample=np.arange(16), age=donors * 3.7 + 20.5
    )
    paired, unpaired = run_abundance(adata, covariates="age"), run_abundance(adata, sample_key="sample")
    assert paired.loc["1", "pvals_adj"] < 0.01 < 0.05 < unpaired.loc["1", "pvals_adj"]
    assert paired["lfc_se"].mean() < unpaired["lfc_se"].mean() / 2


def test_covariate_explains_a_confounded_change():
    rng, unadjusted, adjusted = np.random.default_rng(0), [], []
    for _ in range(10):
        age = IN_GROUP * 2 + rng.normal(0, 0.7, SAMPLE_COUNT)
        adata = build_adata(simulate_counts(rng, build_effect(2, 0.6 * age), 300), age=age)
        unadjusted.append(run_abundance(adata).loc["2", "scores"])
        adjusted.append(run_abundance(adata, covariates="age").loc["2", "scores"])
    assert abs(np.mean(adjusted)) < 1 < 3 < np.mean(unadjusted)


def test_absent_type_and_named_baseline():
    counts = simulate_counts(np.random.default_rng(0))[:, :3]
    counts[IN_GROUP, 2] = 0
    table = run_abundance(build_adata(counts), baseline_types=0)
    assert np.isnan(table.loc["0", "pvals"])
    assert table.loc["2", "pvals"] < 1e-6 < 0.05 < table.loc["1", "pvals"]
    assert -15 < table.loc["2", "logfoldchanges"] < -5


def test_unreplicated_group_is_skipped_with_a_warning():
    adata = build_adata(simulate_counts(np.random.default_rng(0)), arm=["a"] * 8 + ["b"] * 7 + ["c"])
    with pytest.warns(UserWarning, match="'c' were not tested"):
        assert set(run_abundance(adata)["group"]) == {"b"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"covariates": "batch"}, "confounded with `covariates`"),
        ({"sample_key": "batch"}, "2 or more samples"),
        ({"sample_key": "cell"}, "a row for each cell"),
        ({"sample_key": "arm"}, "must differ"),
        ({"covariates": "phase"}, "'phase' varies within"),
        ({"reference": "absent"}, "`reference`"),
        ({"baseline_types": []}, "`baseline_types`"),
    ],
)
def test_invalid_designs_are_refused(arguments, message):
    adata = build_adata(
        simulate_counts(np.random.default_rng(0), totals=50), batch=np.where(IN_GROUP, "x", "y")
    )
    adata.obs["cell"], adata.obs["phase"] = adata.obs_names, np.resize(["G1", "S"], adata.n_obs)
    with pytest.raises(ValueError, match=message):
        run_abundance(adata, **arguments)
    assert not adata.uns


def test_plot_draws_each_samples_proportion_and_joins_pairs():
    counts = simulate_counts(np.random.default_rng(0))
    run_abundance(adata := build_adata(counts, donor=np.arange(SAMPLE_COUNT) // 2))
    lines, control, treated, _ = zw.pl.abundance(adata, cell_types=3, show=False).collections
    np.testing.assert_allclose(np.sort(treated.get_offsets()[:, 1]), np.sort(counts[IN_GROUP, 3]) / 1000)
    assert len(control.get_offsets()) == 8
    assert {tuple(line[:, 1]) for line in lines.get_segments()} == set(
        map(tuple, counts[:, 3].reshape(8, 2) / 1000)
    )
