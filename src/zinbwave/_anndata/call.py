"""What every public function does before and around its work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import jax
import numpy as np
from anndata import AnnData

from .._runtime.blas import serial_blas
from .._runtime.device import find_device
from .._runtime.fork import check_not_forked
from .._runtime.settings import check_fits
from .lazy import is_lazy_table
from .store.keys import check_free
from .store.kinds import Kind


@contextmanager
def computing(device: Any) -> Iterator[None]:
    check_not_forked()
    with jax.default_device(find_device(device)), serial_blas:
        yield


def check_output(adata: AnnData, key: str, copy: bool, kind: Kind | None = None) -> None:
    """Before the work, that its result can be written. `kind` is that of its record in `uns`, if it has one."""
    if not isinstance(key, str) or not key or "/" in key:
        raise ValueError(f"`key_added` must be a name without '/', or it could not be saved; got {key!r}.")
    if adata.isbacked and adata.is_view and not copy:
        raise ValueError(
            "Nothing can be written to a subset of a backed object. Load it with `adata = adata.to_memory()`, "
            "or pass `copy=True`."
        )
    if kind is not None:
        check_free(adata, key, kind.name)


def check_filter_output(adata: AnnData, key: str | None, copy: bool) -> None:
    """Of a filter, which removes rows or columns unless `key` names a column for its mask."""
    if key is not None:
        check_output(adata, key, copy)
    elif adata.isbacked and not copy:
        raise ValueError(
            "Nothing can be removed from a backed object. Write a mask with `key_added`, or pass `copy=True`."
        )


def apply_filter(
    adata: AnnData, axis: Literal["obs", "var"], mask: np.ndarray, key: str | None, copy: bool
) -> AnnData | None:
    adata = writable(adata, copy)
    if key is None:
        getattr(adata, f"_inplace_subset_{axis}")(mask)  # as scanpy does; anndata has no public way
    else:
        getattr(adata, axis)[key] = mask
    return adata if copy else None


def writable(adata: AnnData, copy: bool) -> AnnData:
    """The object to write results to."""
    if not copy:
        return adata
    if not (adata.isbacked or is_lazy_table(adata.obs)):
        return adata.copy()
    size = sum(layer.nbytes for name, layer in adata.layers.items() if name and hasattr(layer, "compute"))
    check_fits(size, "Loading the lazy layers of a backed object's copy", "Leave `copy` out.")
    return adata.to_memory(copy=True)
