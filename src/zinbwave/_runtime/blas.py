"""Our own threads use every core, and those of BLAS would only spin beside them."""

import threading
from contextlib import ExitStack

from threadpoolctl import threadpool_limits


class _SerialBlas:
    """BLAS has one setting for the whole process, so only the last of overlapping calls may restore it."""

    def __init__(self) -> None:
        self._lock, self._n_calls, self._limits = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_calls:
                self._limits.enter_context(threadpool_limits(1, "blas"))
            self._n_calls += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._n_calls -= 1
            if not self._n_calls:
                self._limits.close()


serial_blas = _SerialBlas()
