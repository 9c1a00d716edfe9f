"""The user's limits on a call's resources, and the refusal of work that would exceed its memory."""

import os
from contextvars import ContextVar
from numbers import Integral
from pathlib import Path
from typing import Literal

from .machine import get_free_address_space, granted_memory

#: The rest is left to the user's own data and to the libraries.
DEFAULT_SHARE = 0.75
LEAST_BUDGET = 10**6
#: On a worker, the budget of the task at hand.
clients_budget = ContextVar("clients_budget", default=0)


class Settings:
    """Limits on the resources of a call. No result depends on them; see :doc:`/guide/large-data`.

    Examples
    --------
    >>> zw.settings.max_memory = "4GB"
    >>> zw.settings.max_memory
    4000000000
    >>> zw.settings.max_memory = None
    """

    __slots__ = ("_max_memory", "_n_jobs", "_scratch_dir")

    def __init__(self) -> None:
        self._max_memory: int | None = None
        self._n_jobs: int | None = None
        self._scratch_dir: Path | None = None

    @property
    def max_memory(self) -> int:
        """The bytes that a call may use, beside your own data and the libraries.

        Set it to a number or to text such as ``"8GB"``. None, the default, is three quarters of
        the memory of the machine, container or batch job, or of the address space that ``ulimit -v`` leaves free.
        """
        if budget := clients_budget.get() or self._max_memory:
            return budget
        return max(int(DEFAULT_SHARE * min(granted_memory(), get_free_address_space())), LEAST_BUDGET)

    @max_memory.setter
    def max_memory(self, value: float | str | None) -> None:
        from dask.utils import parse_bytes  # the statistics run without Dask

        try:
            size = None if value is None else parse_bytes(value)
        except ValueError, TypeError, AttributeError, OverflowError:
            size = 0
        if size is not None and size < LEAST_BUDGET:
            raise ValueError(
                f'`max_memory` must be a size such as "8GB", a number of bytes from {LEAST_BUDGET:,} up, '
                f"or None; got {value!r}."
            )
        self._max_memory = size

    @property
    def n_jobs(self) -> int | None:
        """The most threads that a call may keep busy.

        None, the default, is ``OMP_NUM_THREADS`` if that is set; -1 sets None. A call never takes more
        cores than its affinity and its container's quota grant.
        """
        return self._n_jobs

    @n_jobs.setter
    def n_jobs(self, value: int | None) -> None:
        if value is not None and not (isinstance(value, Integral) and (value > 0 or value == -1)):
            raise ValueError(f"`n_jobs` must be a whole number from 1 up, or None; got {value!r}.")
        self._n_jobs = None if value is None or value == -1 else int(value)

    @property
    def scratch_dir(self) -> Path | None:
        """The folder for temporary copies that exceed the budget. None is the system's.

        Workers on other machines must see it under the same path.
        """
        return self._scratch_dir

    @scratch_dir.setter
    def scratch_dir(self, value: str | os.PathLike[str] | None) -> None:
        folder = None if value is None else Path(value).expanduser().absolute()
        if folder is not None and not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise ValueError(
                f"`scratch_dir` must be an existing folder that you can write to; got {value!r}."
            )
        self._scratch_dir = folder

    @property
    def cache_dir(self) -> Path | None:
        """The directory of JAX's persistent compilation cache, which serves all JAX code in the process.

        The default is ``JAX_COMPILATION_CACHE_DIR``. False or None turns the cache off.
        """
        import jax

        directory = jax.config.jax_compilation_cache_dir
        return Path(directory) if directory else None

    @cache_dir.setter
    def cache_dir(self, value: str | os.PathLike[str] | Literal[False] | None) -> None:
        if not (value is None or value is False or isinstance(value, str | os.PathLike)):
            raise ValueError(f"`cache_dir` must be a directory, False or None; got {value!r}.")
        import jax
        from jax.experimental.compilation_cache import compilation_cache

        jax.config.update(
            "jax_compilation_cache_dir", str(Path(value).expanduser().absolute()) if value else None
        )
        compilation_cache.reset_cache()

    def __repr__(self) -> str:
        memory = size_text(self.max_memory)
        return f"Settings(max_memory={memory!r}, n_jobs={self.n_jobs}, scratch_dir={self.scratch_dir!r})"


settings = Settings()


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def check_fits(size: float, what: str, cure: str) -> None:
    if size > (budget := settings.max_memory):
        raise ValueError(
            f"{what} would take {size_text(size)}, and `zw.settings.max_memory` is {size_text(budget)}. "
            f"{cure} If you have the memory, raise that setting instead."
        )


def check_dense_size(shape: tuple[int, int], what: str, cure: str) -> None:
    check_fits(4 * shape[0] * shape[1], what, cure)
