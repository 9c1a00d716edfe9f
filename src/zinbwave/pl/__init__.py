"""Plots. Each takes `ax` and `show` as scanpy's do, and returns its axes unless it shows them."""

from .._anndata.exports import prepare_exports
from ._bcv import bcv
from ._check_calibration import check_calibration
from ._check_clusters import check_clusters
from ._choose_n_comps import choose_n_comps
from ._convergence import convergence
from ._count_models import count_fit, count_models, zeros_by_rate
from ._curves import excess_zero_roc, fdp_tpr, roc
from ._gsea import gsea
from ._marker_dotplot import marker_dotplot
from ._mock_null import pcer, pvalue_histograms
from ._pseudobulk import pseudobulk
from ._samples import abundance, sample_expression
from ._simulation import simulation
from ._study import de_counts, lfc_heatmap
from ._volcano import ma, volcano
from ._zero_inflation import covariate_effect, zeros_by_group
from ._zeros import zero_fraction, zero_weights

__all__ = [
    "abundance",
    "bcv",
    "check_calibration",
    "check_clusters",
    "choose_n_comps",
    "convergence",
    "count_fit",
    "count_models",
    "covariate_effect",
    "de_counts",
    "excess_zero_roc",
    "fdp_tpr",
    "gsea",
    "lfc_heatmap",
    "ma",
    "marker_dotplot",
    "pcer",
    "pseudobulk",
    "pvalue_histograms",
    "roc",
    "sample_expression",
    "simulation",
    "volcano",
    "zero_fraction",
    "zero_weights",
    "zeros_by_group",
    "zeros_by_rate",
]
prepare_exports(globals())
