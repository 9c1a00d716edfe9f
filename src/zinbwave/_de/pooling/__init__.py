"""Empirical Bayes pooling of fold changes across cell types (Urbut et al. 2019)."""
