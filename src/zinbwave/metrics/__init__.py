"""Tables of performance."""

from .._anndata.exports import prepare_exports
from ._curves import excess_zero_roc, fdp_tpr, roc
from ._pcer import pcer

__all__ = ["excess_zero_roc", "fdp_tpr", "pcer", "roc"]
prepare_exports(globals())
