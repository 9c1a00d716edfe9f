"""Differential expression on zero-heavy counts, for Scanpy."""

from importlib import import_module
from typing import Any

from ._runtime import fork as _fork  # noqa: F401  # it must see forks that precede any call
from ._runtime.settings import settings

__all__ = ["datasets", "get", "io", "metrics", "pl", "pp", "settings", "sim", "tl"]


def __getattr__(name: str) -> Any:
    """Modules are imported on first use, as JAX and scanpy take seconds."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return __all__
