"""`anndata.experimental.read_lazy` leaves tables and arrays on disk, also within `uns`."""

from collections.abc import Mapping
from typing import Any

from anndata.experimental.backed import Dataset2D


def is_lazy_table(value: object) -> bool:
    return isinstance(value, Dataset2D)


def loaded(value: Any) -> Any:
    """A table, an array or a record of them, in memory."""
    if is_lazy_table(value):
        return value.to_memory()
    if isinstance(value, Mapping):
        return {name: loaded(each) for name, each in value.items()}
    return value.compute() if hasattr(value, "compute") else value
