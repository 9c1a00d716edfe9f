"""Learn genes and cells from real counts, and draw new ones (Van den Berge et al. 2018)."""
