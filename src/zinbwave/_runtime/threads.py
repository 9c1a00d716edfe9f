"""How many threads a call may keep busy, and jobs run on them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import batched, chain, islice
from typing import Any

import jax
import numpy as np

from .device import on_accelerator, on_device
from .machine import core_quota
from .settings import settings

#: A thread holds a piece of a matrix, and several arrays of its size.
BUDGET_PER_THREAD = 250e6
QUEUED_BLOCKS = 32
_in_task = ContextVar("in_task", default=False)


def granted_cores() -> int:
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    asked = settings.n_jobs or (int(outermost) if outermost.isdecimal() else 0)
    return min(asked or core_quota(), core_quota(), os.process_cpu_count() or 1)


@contextmanager
def one_task() -> Iterator[None]:
    """Marks work that a scheduler runs beside other work, and that must not spread any further."""
    token = _in_task.set(True)
    try:
        yield
    finally:
        _in_task.reset(token)


def in_task() -> bool:
    return _in_task.get()


def affordable_threads(job_size: float = 0) -> int:
    return min(granted_cores(), max(1, int(settings.max_memory / (BUDGET_PER_THREAD + 2 * job_size))))


def n_threads(job_size: float = 0) -> int:
    return 1 if in_task() else affordable_threads(job_size)


def in_parallel[Job, Result](
    work: Callable[[Job], Result], jobs: Iterable[Job], job_size: float = 0
) -> Iterator[Result]:
    """Yield `work(job)` in order, computed on the granted cores.

    `job_size` is the memory of a job that holds more than a few pieces of a matrix.
    """
    run, rest = on_device(work), iter(jobs)
    first = deque(islice(rest, n_threads(job_size)))
    threads, jobs = len(first), chain((first.popleft() for _ in range(len(first))), rest)
    if threads <= 1:
        yield from map(run, jobs)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(one_task()(run), jobs, buffersize=2 * threads)


def fetched[Job](start: Callable[[Job], Any], jobs: Iterable[Job]) -> Iterator[Any]:
    """The results of the kernels that `start` calls, on the host and in order."""
    if not on_accelerator():
        return in_parallel(lambda job: jax.tree.map(np.asarray, start(job)), jobs)

    # One thread keeps an accelerator's queue full, and waits only once for many blocks.
    def work(some: tuple[Job, ...]) -> Any:
        return jax.device_get(list(map(start, some)))

    return chain.from_iterable(map(on_device(work), batched(jobs, QUEUED_BLOCKS, strict=False)))
