"""Simulate counts like your own, with the truth recorded."""

from .._anndata.exports import prepare_exports
from ._estimate import Estimate, estimate, estimate_nb
from ._redraw import add_zeros, from_fit
from ._simulate import simulate

__all__ = ["Estimate", "add_zeros", "estimate", "estimate_nb", "from_fit", "simulate"]
prepare_exports(globals())
