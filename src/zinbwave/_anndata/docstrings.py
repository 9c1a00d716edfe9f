"""The parameters that public functions share are described once, here."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

SHARED = {
    "layer": 'Where the counts are. None is ``layers["counts"]`` if it exists, else `X`.',
    "fit_key": "The fit's `key_added`.",
    "key_added": "The key in `uns` to write.",
    "margin": "In standard errors. None is the fit's margin.",
    "device": 'A JAX device, or a platform such as ``"cpu"`` or ``"gpu"``. None is JAX\'s default.',
    "copy": "Return a changed copy, and leave `adata` as it is.",
    "ax": "Axes to draw on.",
    "show": "Whether to show the figure, rather than return its axes.",
    "adata": "Cells x genes, with raw counts in `layer`.",
    "key": "The fit's `key_added`.",
}


def describe_shared(module: Mapping[str, Any]) -> None:
    """Complete the "Parameters" of each exported function, in the order of its signature."""
    for function in filter(inspect.isfunction, map(module.get, module["__all__"])):
        if section := re.search(r"Parameters\n-+\n((?:.+\n)*)", text := function.__doc__ or ""):
            names = list(inspect.signature(function).parameters)
            entries = dict(re.findall(r"^(\w.*)\n((?: .*\n)+)", section[1], re.MULTILINE))
            described = {name for title in entries for name in title.split(", ")}
            entries |= {name: f"    {SHARED[name]}\n" for name in names if name in SHARED.keys() - described}
            titles = sorted(entries, key=lambda title: names.index(title.split(", ")[-1]))
            body = "".join(f"{title}\n{entries[title]}" for title in titles)
            function.__doc__ = text[: section.start(1)] + body + text[section.end(1) :]
