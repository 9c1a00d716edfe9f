"""The weighted negative binomial GLM, and its dispersions."""
