"""Translate anndata's accessors, such as `A.obs["x"]` and `"obs.x"`, to the plain keys that all other code takes."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from anndata import AnnData
from anndata.acc import AdRef, LayerAcc, MetaAcc, MultiAcc, RefAcc

from .lazy import loaded

#: The slots that each parameter of a public function may name.
PARAMETER_SLOTS = {
    **dict.fromkeys(("groupby", "covariates", "pseudotime", "lineage_weights"), ("obs", "obsm")),
    **dict.fromkeys(
        ("sample_key", "split_by", "conserved_in", "batch_key", "guide_key", "color", "size_factors", "totals",
         "library_size", "offset", "zero_offset", "cell_type_key", "paired_by"),
        ("obs",),
    ),
    **dict.fromkeys(("mask_var", "gene_symbols", "latent_genes", "genes"), ("var",)),
    **dict.fromkeys(("layer", "weights", "keys"), ("layers",)),
    "truth": ("var", "layers"),
}  # fmt: skip
#: These also take an array, and so any vector along their axis.
VECTOR_PARAMETERS = frozenset(
    ("size_factors", "totals", "library_size", "offset", "zero_offset", "mask_var", "latent_genes")
)


def accept_accessors[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Wrap a public function whose first parameter is an AnnData."""
    names = list(inspect.signature(function).parameters)

    @wraps(function)
    def call_with_keys(*args: Any, **kwargs: Any) -> R:
        adata = args[0] if args else kwargs.get(names[0])
        if isinstance(adata, AnnData):
            args = (*(_to_key(adata, *item) for item in zip(names, args, strict=False)), *args[len(names) :])
            kwargs = {name: _to_key(adata, name, value) for name, value in kwargs.items()}
        return function(*args, **kwargs)

    return call_with_keys if PARAMETER_SLOTS.keys() & names else function


def _to_key(adata: AnnData, parameter: str, value: Any) -> Any:
    if (slots := PARAMETER_SLOTS.get(parameter)) is None:
        return value
    match value:
        case list() | tuple() if parameter in ("covariates", "keys"):
            return [_to_key(adata, parameter, item) for item in value]
        case str() if not any(value in getattr(adata, slot) for slot in slots):
            slot, _, key = value.partition(".")
            return key if slot in slots and key in getattr(adata, slot) else value
        case AdRef(acc=MetaAcc(dim=slot, scope=None), idx=str(key)) if slot in slots:
            return key
        case MultiAcc(dim="obs", k=key, scope=None) if "obsm" in slots:
            return key
        case LayerAcc(k=key, scope=None) if "layers" in slots:
            return "X" if key is None else key
        case AdRef() if parameter in VECTOR_PARAMETERS and set(value.dims) == set(slots):
            return np.asarray(loaded(adata[value]))
        case AdRef() | RefAcc():
            examples = " or ".join(f'`A.{slot}["name"]`' for slot in slots)
            raise TypeError(f"`{parameter}` takes an accessor such as {examples}; got `{value!r}`.")
    return value
