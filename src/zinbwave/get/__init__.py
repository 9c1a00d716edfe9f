"""Read results out of an AnnData."""

from .._anndata.exports import prepare_exports
from ._check_clusters import check_clusters
from ._count_models import count_models, inflated_genes, inflation_summary, weights_verdict
from ._de_table import de_table, for_scanpy
from ._fitted import fitted
from ._gsea import gsea
from ._pseudobulk import pseudobulk
from ._study import abundance_table, de_summary, effect_sharing

__all__ = [
    "abundance_table",
    "check_clusters",
    "count_models",
    "de_summary",
    "de_table",
    "effect_sharing",
    "fitted",
    "for_scanpy",
    "gsea",
    "inflated_genes",
    "inflation_summary",
    "pseudobulk",
    "weights_verdict",
]
prepare_exports(globals())
