"""Likelihoods, solvers, smoothers, tail probabilities and pseudo-cells."""
