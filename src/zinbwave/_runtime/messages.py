"""Logs and progress bars, which follow scanpy's verbosity."""

import os
import sys
import warnings
from pathlib import Path
from typing import Any

with warnings.catch_warnings():
    # A notebook without ipywidgets gets the text bar, which serves as well.
    warnings.filterwarnings("ignore", "IProgress not found")
    from tqdm.auto import tqdm


def log(message: str) -> None:
    # Until scanpy is imported its verbosity is the default, which hides these; importing it takes seconds.
    if scanpy := sys.modules.get("scanpy"):
        scanpy.logging.info(message)


def announce(message: str) -> None:
    """Print a line at scanpy's default verbosity, without the prefix of a warning."""
    if not _is_silent():
        scanpy = sys.modules.get("scanpy")
        print(message, file=sys.stderr if scanpy is None else scanpy.settings.logfile, flush=True)


def _is_silent() -> bool:
    scanpy = sys.modules.get("scanpy")
    return scanpy is not None and scanpy.settings.verbosity.name == "error"


def progress(description: str, unit: str, total: int | None = None) -> Any:
    """A bar that appears once the work has taken a few seconds."""
    layout = (
        "{desc}: {n} {unit} [{elapsed}]"
        if total is None
        else "{l_bar}{bar}| {n}/{total} {unit} [{elapsed}<{remaining}]"
    )
    # Callers tick with `update(0)` within a long step. That must move the clock, and not count as a quick step.
    pace = {"miniters": 0, "mininterval": 1, "smoothing": 0}
    return tqdm(
        desc=description,
        unit=unit,
        total=total,
        bar_format=layout,
        delay=3,
        leave=False,
        disable=_is_silent(),
        **pace,
    )


def warn(message: str) -> None:
    """At the user's own line, however deep it arises."""
    warnings.warn(message, skip_file_prefixes=(f"{Path(__file__).parents[1]}{os.sep}",))
