"""Tools: fit models and test genes. Results are written to the AnnData."""

from .._anndata.exports import prepare_exports
from ._check_calibration import check_calibration
from ._check_clusters import check_clusters
from ._choose_n_comps import choose_n_comps
from ._compare_abundance import compare_abundance
from ._fit_zinbwave import fit_zinbwave
from ._fit_zinger import fit_zinger
from ._gsea import gsea
from ._mock_null import mock_null
from ._pool_effects import pool_effects
from ._project import project
from ._rank_genes_weighted import rank_genes_weighted
from ._select_count_model import explain_zero_inflation, select_count_model

__all__ = [
    "check_calibration",
    "check_clusters",
    "choose_n_comps",
    "compare_abundance",
    "explain_zero_inflation",
    "fit_zinbwave",
    "fit_zinger",
    "gsea",
    "mock_null",
    "pool_effects",
    "project",
    "rank_genes_weighted",
    "select_count_model",
]
prepare_exports(globals())
