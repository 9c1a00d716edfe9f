"""Jobs spread over the workers of the active `dask.distributed.Client` or, without one, over threads.

Workers read the counts and their instructions from the scratch folder. Nothing lives only in a
worker's memory, so Dask can repeat the tasks of one that dies.
"""

import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .device import DeviceName
from .scratch import StaysHereError, open_shared, scratch_folder
from .settings import clients_budget, settings
from .threads import in_parallel, in_task, n_threads, one_task

#: A task must unpickle its instructions, and then holds all its results.
JOBS_PER_TASK = 64


def active_client() -> Any:
    """None without one, and within a task."""
    if in_task() or (distributed := sys.modules.get("distributed")) is None:
        return None
    try:
        return distributed.default_client()
    except ValueError:
        return None


def n_workers(shared: bool) -> int:
    """How many jobs `map_jobs` runs at once."""
    client = active_client() if shared else None
    return n_threads() if client is None else max(1, sum(client.nthreads().values()))


def map_jobs[Job, Result](
    work: Callable[[Job], Result],
    jobs: Sequence[Job],
    shared: bool,
    *,
    job_size: float = 0,
    per_task: int = JOBS_PER_TASK,
) -> Iterator[Result]:
    """As `in_parallel`, but on a cluster if there is one, and the data are `shared` with it.

    There, jobs pass through the scheduler and should be small. Dask objects in them arrive computed.
    """
    if shared and active_client() is not None:
        with scratch_folder() as folder:
            if _written(work, path := Path(folder, "work")):
                yield from _on_workers(str(path), jobs, per_task)
                return
    yield from in_parallel(work, jobs, job_size)


def compute_on_workers[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job]
) -> Iterator[Result]:
    """Yield `function(job)` in order, from one task for each job. Dask objects in a job arrive computed.

    `function` passes through the scheduler once, and so needs no shared directory.
    """
    import dask

    shared_function = dask.delayed(function, traverse=False)
    return _gather_results([dask.delayed(_call)(shared_function, job) for job in jobs])


def _call[Job, Result](function: Callable[[Job], Result], job: Job) -> Result:
    with one_task():
        return function(job)


def _gather_results(tasks: list[Any]) -> Iterator[Any]:
    import dask

    client = active_client()
    # A task's tables are no input that the user could have loaded on the workers, as this warning advises.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize}):
        pending = deque(client.compute(tasks, optimize_graph=False))
    try:
        while pending:
            yield client.gather(pending[0], direct=True)
            pending.popleft()
    finally:
        client.cancel(list(pending))


def _written(work: Callable[..., Any], path: Path) -> bool:
    import cloudpickle  # like Dask, needed only with a cluster

    try:
        with path.open("wb") as file:
            cloudpickle.dump(work, file)
    except StaysHereError:
        return False
    return True


def _on_workers(path: str, jobs: Sequence[Any], per_task: int) -> Iterator[Any]:
    import dask

    workers = n_workers(True)
    n_tasks = min(len(jobs), workers * -(-len(jobs) // (workers * per_task)))
    edges = np.linspace(0, len(jobs), n_tasks + 1).astype(int)
    tasks = [
        dask.delayed(_run)(path, list(jobs[start:stop]), settings.max_memory, DeviceName.current())
        for start, stop in pairwise(edges)
    ]
    for results in _gather_results(tasks):
        yield from results


def _run(path: str, jobs: list[Any], budget: int, device: DeviceName) -> list[Any]:
    token = clients_budget.set(min(budget, settings.max_memory))
    try:
        with one_task(), device.chosen():
            # Device arrays in double precision would otherwise be unpickled in single.
            with open_shared(path) as file, jax.enable_x64(True):
                work = pickle.loads(file.readall())
            return list(in_parallel(work, jobs))
    finally:
        clients_budget.reset(token)
