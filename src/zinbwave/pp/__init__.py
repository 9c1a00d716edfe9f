"""Preprocessing."""

from .._anndata.exports import prepare_exports
from ._filter_cells import filter_cells
from ._filter_genes import filter_genes
from ._recover_counts import recover_counts
from ._residuals import residuals
from ._round_counts import round_counts
from ._size_factors import size_factors

__all__ = ["filter_cells", "filter_genes", "recover_counts", "residuals", "round_counts", "size_factors"]
prepare_exports(globals())
