"""What each public module does to its functions on import."""

import inspect
from typing import Any

from .accessors import accept_accessors
from .docstrings import describe_shared


def prepare_exports(module: dict[str, Any]) -> None:
    """Complete the docstring of each function in `__all__`, and let it take accessors. `module` is its `globals()`."""
    describe_shared(module)
    for name in module["__all__"]:
        if inspect.isfunction(module[name]):
            module[name] = accept_accessors(module[name])
