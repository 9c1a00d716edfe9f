"""Bayesian Poisson, NB, ZIP and ZINB regressions of each gene, compared by leave-one-out prediction."""
