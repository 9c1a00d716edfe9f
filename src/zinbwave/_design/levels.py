"""The categorical covariate that travels as a code for each cell, and so needs no columns."""

from collections.abc import Collection, Sequence

import pandas as pd

from .arguments import DesignArguments
from .columns import as_list, column, is_continuous
from .factors import NotEstimableError, is_coded, kept_terms
from .formulas import factor_variables, formula_variables, is_computed, parse, term_variables

MAX_LEVELS = 2000


def plain_factors(
    obs: pd.DataFrame,
    formula: str | None = None,
    covariates: str | Sequence[str] | None = None,
    without: Collection[str | None] = (),
    argument: str = "design",
) -> list[str]:
    """The categorical columns that only add an effect for each level, but for those in `without`."""
    plain = [name for name in as_list(covariates) if name in obs and not is_continuous(obs[name])]
    terms = [] if formula is None else kept_terms(formula, argument)
    used = [name for term in terms for name in term_variables(term)]
    for factor in (term.factors[0] for term in terms if term.degree == 1):
        for name in factor_variables(factor):
            values = column(obs, name, argument)
            coded = is_coded(factor) if is_computed(factor) else not is_continuous(values)
            plain += [name] * (coded and used.count(name) == 1)
    return [name for name in dict.fromkeys(plain) if name not in without]


def widest_factor(obs: pd.DataFrame, names: Sequence[str], fewest: int = 2) -> str | None:
    """Of some factors, the one with the most levels, if that has the `fewest`. It may have `MAX_LEVELS`."""
    sizes = {name: obs[name].nunique() for name in names}
    if max(sizes.values(), default=0) < fewest:
        return None
    if sizes[name := max(sizes, key=sizes.__getitem__)] > MAX_LEVELS:
        raise NotEstimableError(
            f"{name!r} has {sizes[name]:,} levels; a covariate may have at most {MAX_LEVELS:,}. "
            "Merge some of them, or leave it out."
        )
    return name


def untested_factors(obs: pd.DataFrame, arguments: DesignArguments) -> list[str]:
    """The plain factors that an intercept for each level can replace."""
    named, formula = plain_factors(obs, covariates=arguments.covariates), arguments.design
    if formula is None:
        return named
    named = [name for name in named if name not in formula_variables(formula)]
    if arguments.groupby is None and all(term.degree for term in parse(formula, "design")):
        return named
    return named + [name for name in plain_factors(obs, formula) if not arguments.may_test(name)]
