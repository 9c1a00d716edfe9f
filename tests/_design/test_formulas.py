"""What formulas mean, and which of those in a file are run."""

import numpy as np
import pandas as pd
import pytest
from helpers import edger

import zinbwave as zw
from zinbwave._design.formulas import trusted_formula
from zinbwave._design.terms import formula_terms

FEMALE = np.arange(12) % 3 == 0
PLATE = np.arange(12) % 4 + 1
OBS = pd.DataFrame(
    {
        "female": FEMALE,
        "nullable": pd.array(FEMALE, "boolean"),
        "sex": pd.Categorical(FEMALE),
        "plate": pd.Categorical(PLATE),
        "once missing": pd.Categorical(PLATE.astype(float)),
        "leiden": pd.Categorical(PLATE.astype(str)),
        "age": np.arange(12.0),
    }
)


@pytest.mark.parametrize(
    ("term", "meant"),
    [
        ("I(female == True)", FEMALE),
        ("I(nullable != True)", ~FEMALE),
        ("I(sex == True)", FEMALE),
        ("I(~female & (age > 3))", ~FEMALE & (np.arange(12) > 3)),
        ("I(female * age)", FEMALE * np.arange(12)),
        ("I(plate == 2)", PLATE == 2),
        ("I(`once missing` == 2)", PLATE == 2),
        ("I(plate.isin([1, 4]))", np.isin(PLATE, [1, 4])),
        ("I(plate > 1)", PLATE > 1),
        ("log(plate)", np.log(PLATE)),
        ("I(leiden.astype(int) > 2)", PLATE > 2),
        ("I((plate == 2) | (leiden == '1'))", PLATE < 3),
        ("I(plate == '2')", PLATE == 2),
        ("I(female == 'True')", FEMALE),
        ("I(leiden == '2')", PLATE == 2),
    ],
)
def test_a_computed_covariate_is_what_was_meant(term, meant):
    (found,) = formula_terms(OBS, f"~ {term}", "design")
    np.testing.assert_array_equal(found.matrix[:, 0], meant)


def test_coefficients_keep_their_names_beside_a_computed_one():
    found = formula_terms(OBS, "~ female + `once missing` + I(female * `once missing`)", "design")
    assert found[0].columns == ("female[T.True]",)
    assert found[1].columns == tuple(f"once missing[T.{level}]" for level in (2, 3, 4))
    for reference in (3, "'3'"):
        (coded,) = formula_terms(OBS, f"~ C(plate, Treatment({reference}))", "design")
        assert [name[-5:] for name in coded.columns] == ["[T.1]", "[T.2]", "[T.4]"]


def test_a_computed_covariate_tests_and_projects_as_its_column(adata):
    adata.obs["second"] = (adata.obs["batch"] == "y").to_numpy()
    adata.obs["plate"] = pd.Categorical(1 + adata.obs["second"])
    zw.tl.fit_zinbwave(adata, design="~ I(plate == 2)", n_comps=0)
    tables = []
    for design in (None, "~ second", "~ I(second == True)"):
        zw.tl.rank_genes_weighted(adata, "group", groups="a", design=design)
        tables.append(zw.get.de_table(adata).set_index("names")["scores"][adata.var_names])
    np.testing.assert_allclose(tables[1:], [tables[0]] * 2, atol=1e-4)
    new = zw.tl.project(adata[adata.obs["second"]].copy(), adata, copy=True)
    expected = adata.layers["zinb_weights"][adata.obs["second"]]
    np.testing.assert_allclose(new.layers["zinb_weights"], expected, atol=0.01)


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ("~ I(age > 500)", "'I.age > 500.' is constant"),
        ("~ C(batch == 'z')", "'batch' holds 'x', 'y'"),
        ("~ batch + one", "'one' is constant"),
        ("~ I((leiden == 2) | (age > 50))", "Write '2', with the quotes"),
    ],
)
def test_a_covariate_that_cannot_be_meant_is_refused(adata, design, message):
    adata.obs["one"], adata.obs["leiden"] = 1.0, (np.arange(90) % 4).astype(str)
    for call in (
        lambda: zw.tl.fit_zinbwave(adata, design=design),
        lambda: zw.tl.fit_zinger(adata, zero_design=design),
        lambda: zw.tl.choose_n_comps(adata, design=design),
        lambda: zw.tl.mock_null(adata, methods=["t-test"], design=design),
        lambda: edger(adata, design=design, weights=None),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(ValueError, match="'one' is constant"):
        edger(adata, covariates="one", weights=None)


def test_a_term_may_be_scaled_by_a_number(adata):
    scaled, plain = (edger(adata, design=design, weights=None) for design in ("~ 2:age", "~ age"))
    np.testing.assert_allclose(scaled["scores"], plain["scores"], atol=1e-4)


def test_a_covariate_may_be_constant_in_one_split_and_a_batch_may_be_alone(adata):
    adata.obs["site"] = "here"
    adjusted = edger(adata, design="~ site + C(site) + I(batch == 'x')", split_by="batch", weights=None)
    pd.testing.assert_frame_equal(adjusted, edger(adata, split_by="batch", weights=None))


@pytest.mark.parametrize(
    "formula",
    [
        "~ 0 + a * `b c` + orig.ident",
        "~ I(-a ** 2 / 3 + (b >= 1)) + {a + 1} + log(a) + np.log1p(`b c`)",
        "~ bs(a, df=4) + scale(b) + poly(a, 2) + cr(a, knots=[1, 2], extrapolation='clip')",
        """~ C(a, contr.treatment("Crohn's")) + C(b, contr.sum) + C(c, levels=['x', 'y'])""",
    ],
)
def test_plain_formulas_are_inherited(formula):
    assert trusted_formula(formula, "key") == formula


@pytest.mark.parametrize(
    "term",
    [
        "I(open('x'))",
        "I(a.to_csv('x'))",
        "I(np.load('x'))",
        "I(np.log.outer(a, a))",
        "I(a.__class__)",
        "I([b for b in a])",
        "I((lambda: a)())",
        "I(f'{a}')",
        "I(a[0])",
        "I((b := a))",
        "log(open('x'))",
        "bs(a, df=open('x'))",
        "scale(a, _state=b)",
        "scale(a, **b)",
        "Q('a')",
        """scale(a, "+b+'")""",
    ],
)
def test_other_python_is_not_inherited(term):
    with pytest.raises(ValueError, match="pass it again as `design`"):
        trusted_formula(f"~ b + {term}", "key")


def test_a_builtin_is_taken_for_a_missing_column():
    with pytest.raises(KeyError, match="no column 'exit'"):
        formula_terms(OBS, trusted_formula("~ C(plate, ['`', exit, '`'])", "key"), "design")


def test_no_function_runs_a_stored_formula_unless_it_is_passed_again(adata, tmp_path):
    mark = tmp_path / "mark"
    design = f"~ I(age + len(open({str(mark)!r}, 'w').mode))"
    zw.tl.fit_zinbwave(adata, design=design, n_comps=0)
    edger(adata, design=design, key_added="tested")
    calls = [
        lambda **more: edger(adata.copy(), **more),
        lambda **more: edger(adata.copy(), weights=None, **more),
        lambda **more: zw.tl.mock_null(adata.copy(), methods=["edger"], n_draws=1, **more),
        lambda **more: zw.tl.mock_null(adata.copy(), methods=["edger"], n_draws=1, batch_key="batch", **more),
        lambda **more: zw.tl.project(adata.copy(), adata, **more),
        lambda **more: zw.pl.bcv(adata, key="tested", show=False, **more),
        lambda **more: zw.pl.bcv(adata, show=False, **more),
    ]
    for call in calls:
        mark.unlink()
        with pytest.raises(ValueError, match="pass it again as `design`"):
            call()
        assert not mark.exists()
        call(design=design)
        assert mark.exists()


@pytest.mark.parametrize("path", [["zero_design"], ["gene_design"], ["latent", "design"]])
def test_projection_checks_every_formula_of_its_reference(fitted, path):
    record = fitted.uns["zinbwave"]["latent"] if len(path) == 2 else fitted.uns["zinbwave"]
    record[path[-1]] = "~ I(print(1))"
    with pytest.raises(ValueError, match="code from a file is not run"):
        zw.tl.project(fitted.copy(), fitted)
