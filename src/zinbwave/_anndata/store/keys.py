"""Keep one of our results from overwriting another."""

from anndata import AnnData

from . import fit, zinger
from .kinds import COUNT_MODELS, WAVE_FIT, ZINGER_FIT, kind_of


def check_free(adata: AnnData, key: str, kind: str) -> None:
    """A result may replace only one of its own kind and key."""
    if (held := kind_of(adata, key)) not in (None, kind):
        raise ValueError(f"`uns[{key!r}]` holds a {held}. Choose another `key_added`.")
    for other in adata.uns:
        if other != key and (shared := _places(key, kind) & _places(other, kind_of(adata, other))):
            raise ValueError(
                f"`key_added={key!r}` would overwrite `{min(shared)}`, which belongs to `uns[{other!r}]`. "
                "Choose another `key_added`."
            )


def _places(key: str, kind: str | None) -> set[str]:
    """Those that a result of another key could have too."""
    cells = f"obsm['{key}_cells']"
    return {
        WAVE_FIT.name: {cells, f"obsm['{key}_latent_cells']", f"layers['{fit.weights_layer(key)}']"},
        ZINGER_FIT.name: {cells, f"layers['{zinger.weights_layer(key)}']"},
        COUNT_MODELS.name: {cells},
    }.get(kind or "", set())
