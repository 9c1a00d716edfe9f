"""Join a weighted and a plain test of each gene, believing the weights as far as the data bear them out."""

from dataclasses import replace

import numpy as np
from scipy import special

from .._numerics.pvalues import discovered
from .comparison import GeneTests, Outcome

#: The weights' share starts from so many discoveries of each score alone, and stays within the bounds.
PRIOR_DISCOVERIES, SHARE_BOUNDS = 5, (0.05, 0.95)
#: The level of a discovery, and the log p-value that a gene must pass to speak for itself.
FDR, LOG_CHANCE = 0.05, np.log(0.01)


def combine_tests(
    weighted: Outcome, plain: Outcome, contradicted: np.ndarray, head_start: int = PRIOR_DISCOVERIES
) -> Outcome:
    """Where the plain test has `contradicted` them, they add nothing."""
    log_p = np.where(contradicted, np.maximum(weighted.log_p, plain.log_p), weighted.log_p)
    found = discovered(log_p, FDR), discovered(plain.log_p, FDR)
    alone = (
        np.array([each.sum() for each in found])
        - (found[0] & found[1]).sum()
        + [head_start, PRIOR_DISCOVERIES]
    )
    share = float(np.clip(alone[0] / alone.sum(), *SHARE_BOUNDS))
    # A gene overrules the share only with more evidence than chance gives, lest noise pick its fold change.
    weighted_genes = special.logit(share) > np.minimum(log_p, LOG_CHANCE) - np.minimum(
        plain.log_p, LOG_CHANCE
    )
    weighted_genes &= ~(contradicted & (plain.log_p < np.log(FDR))) & ~np.isnan(weighted.tests.log_p)
    tests = chosen_tests(weighted_genes, weighted.tests, plain.tests)
    return Outcome(tests, harmonic_mean(log_p, plain.log_p, share), share, weighted_genes=weighted_genes)


def harmonic_mean(first: np.ndarray, second: np.ndarray, share: float) -> np.ndarray:
    """Combine log p-values (Wilson 2019). The tail is that of Cauchy's rule, but a p near 1 cancels no other."""
    return -np.logaddexp(np.log(share) - first, np.log1p(-share) - second)


def chosen_tests(weighted_genes: np.ndarray, weighted: GeneTests, plain: GeneTests) -> GeneTests:
    """The dispersions are all the weighted model's, so that they form one trend."""
    names = "log_fold_change", "standard_error", "statistic", "log_p", "converged", "weight_sums"
    chosen = {
        name: np.where(weighted_genes, getattr(weighted, name).T, getattr(plain, name).T).T for name in names
    }
    return replace(weighted, **chosen)
