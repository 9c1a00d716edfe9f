"""Weights by the name of whatever holds them: a ZINB-WaVE fit, a zingeR fit or a layer."""

from collections.abc import Sequence

from anndata import AnnData

from ..._design.columns import as_list
from ..._design.dataset import WeightsLayer
from ..._matrix.containers import by_columns
from ..._matrix.counts import Counts
from ..._matrix.selection import Selection, select
from ..._models.weights import ModelWeights, Weights
from ..._runtime.arguments import listing
from ..store import fit as fit_store
from ..store import zinger as zinger_store
from ..store.kinds import WAVE_FIT, ZINGER_FIT
from .annotations import layer_names
from .counts import read_counts
from .fit import counts_layer
from .genes import is_gene


def read_weights_layer(adata: AnnData, name: str, counts: Counts) -> WeightsLayer:
    if not isinstance(name, str) or name not in adata.layers:
        raise KeyError(
            f'`weights` must be "auto", None or the name of a layer ({listing(layer_names(adata))}); '
            f"got {name if isinstance(name, str) else type(name).__name__!r}."
        )
    record = zinger_store.record_behind(adata, name)
    layer = WeightsLayer(
        name, by_columns(adata.layers[name]), None if record is None else record["params"]["design"]
    )
    if record is not None and zinger_store.counts_changed(adata, name, counts.mask_genes(is_gene(adata))):
        raise ValueError(layer.stale)
    return layer


def named_weights(
    adata: AnnData, keys: str | Sequence[str], layer: str | None
) -> tuple[Selection, dict[str, Weights]]:
    """The counts, by default those of the first key's fit, and each key's weights for them."""
    if not (names := as_list(keys)):
        raise ValueError("`keys` must name at least one fit or layer of weights.")
    if layer is None and ZINGER_FIT.is_at(adata, names[0]):
        layer = ZINGER_FIT.read(adata, names[0])["params"].get("layer")
    layer = counts_layer(adata, layer, names[0])
    # The first release fitted antibodies along with the genes.
    seen = WAVE_FIT.is_at(adata, names[0]) and fit_store.fitted_features(adata, names[0])
    counts = read_counts(adata, layer, seen)
    selection = select(adata.obs_names, counts)
    return selection, {key: _weights(adata, key, counts, selection) for key in names}


def _weights(adata: AnnData, key: str, counts: Counts, selection: Selection) -> Weights:
    if ZINGER_FIT.is_at(adata, key):
        key = zinger_store.weights_layer(key)
    elif key not in layer_names(adata) or WAVE_FIT.is_at(adata, key):
        model = fit_store.read_model(adata, key, counts)
        return ModelWeights.of(selection.counts, model.subset(selection.cells, selection.genes))
    return read_weights_layer(adata, key, counts).of(selection, adata.obs_names, adata.var_names)
