"""ZINB-WaVE (Risso et al. 2018): its parameters, its fit, and what is made from them."""
