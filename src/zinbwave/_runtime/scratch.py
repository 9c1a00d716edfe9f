"""One-dimensional arrays in temporary files."""

import io
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .settings import settings, size_text

#: The share of the budget for one copy of a matrix. A call holds three, and needs room to work.
MATRIX_SHARE = 1 / 8


class StaysHereError(TypeError):
    """Raised on pickling what is not meant to be sent to another process."""


def matrix_budget() -> float:
    """A copy of a matrix that takes more bytes belongs on disk."""
    return MATRIX_SHARE * settings.max_memory


def check_space(size: float) -> None:
    folder = settings.scratch_dir or tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"A temporary copy of the data needs {size_text(size)} more in {str(folder)!r}, which has "
            f"{size_text(free)} free. Set `zw.settings.scratch_dir` to a folder on a larger disk."
        )


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """For files that others open by name, which Windows forbids of a `NamedTemporaryFile`."""
    return tempfile.TemporaryDirectory(
        prefix="zinbwave-", dir=settings.scratch_dir, ignore_cleanup_errors=True
    )


def open_shared(path: str) -> io.FileIO:
    if not Path(path).exists():
        raise FileNotFoundError(
            f"A worker cannot see {path!r}. Set `zw.settings.scratch_dir` to a folder that all workers share."
        )
    return io.FileIO(path)


class ScratchArray:
    """Read and written in runs. Unlike the pages of a mapped file, these do not stay in the process.

    A `shared` array is pickled as its path, for other processes to use while this one holds it.
    """

    def __init__(self, dtype: Any, shared: bool = False, path: str | None = None) -> None:
        self.dtype, self.shared, self._borrowed = np.dtype(dtype), shared, path is not None
        self._file: Any
        with ExitStack() as held:
            if path is not None:
                self._file = held.enter_context(open_shared(path))
            elif shared:
                folder = held.enter_context(scratch_folder())
                self._file = held.enter_context(io.FileIO(os.path.join(folder, "array"), "w+"))
            else:  # without a name, not even a killed process leaves it behind
                self._file = held.enter_context(tempfile.TemporaryFile(buffering=0, dir=settings.scratch_dir))
            weakref.finalize(self, held.pop_all().close)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.shared:
            raise StaysHereError("This temporary file has no name, and so cannot be sent to another process.")
        return ScratchArray, (self.dtype, True, self._file.name)

    def with_room(self, size: int) -> ScratchArray:
        self._file.truncate(max(size, 1) * self.dtype.itemsize)  # an empty file cannot be mapped
        return self

    def read(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The runs, one after another."""
        values = np.empty(int(sizes.sum()), self.dtype)
        self._transfer(self._file, self._file.readinto, values, starts, sizes)
        return values

    def write(self, values: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> None:
        values = np.ascontiguousarray(values, self.dtype).ravel()
        if not self._borrowed:
            self._transfer(self._file, self._file.write, values, starts, sizes)
            return
        # Opened for reading too, NFS would write back whole pages, over those of other workers.
        with io.FileIO(os.open(self._file.name, os.O_WRONLY | getattr(os, "O_BINARY", 0)), "w") as file:
            self._transfer(file, file.write, values, starts, sizes)

    def mapped(self) -> np.ndarray:
        with self._lock:
            return np.memmap(self._file, self.dtype, "r").view(np.ndarray)

    def _transfer(
        self,
        file: Any,
        move: Callable[[memoryview], int],
        values: np.ndarray,
        starts: np.ndarray,
        sizes: np.ndarray,
    ) -> None:
        if not len(values):
            return
        starts, sizes = (part.astype(np.int64) * self.dtype.itemsize for part in (starts, sizes))
        apart = np.flatnonzero(np.append(True, starts[1:] != (starts + sizes)[:-1]))
        ends = np.cumsum(np.add.reduceat(sizes, apart))
        buffer, done, seek = values.view(np.uint8).data, 0, file.seek
        with self._lock:
            for start, end in zip(starts[apart].tolist(), ends.tolist(), strict=True):
                seek(start)
                while done < end:
                    if not (moved := move(buffer[done:end])):
                        raise OSError("A temporary copy of the data was cut short.")
                    done += moved
