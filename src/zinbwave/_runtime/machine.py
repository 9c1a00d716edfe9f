"""What the machine, container or batch job grants. Read here, so that the statistics need only JAX and SciPy."""

import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path


@cache
def granted_memory(system: Path = Path("/")) -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.virtual_memory().total
    limits = [int(limit) for limit, *_ in _limits(system, "memory", "memory.max", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def get_free_address_space() -> int:
    """The bytes that `ulimit -v` and `ulimit -d` leave. They count all that is mapped, such as the libraries' reserves."""
    if sys.platform != "linux":  # elsewhere these limits are absent or not enforced
        return sys.maxsize
    import resource

    free = sys.maxsize
    for kind, statm_field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            mapped_pages = int(Path("/proc/self/statm").read_text().split()[statm_field])
            free = min(free, limit - mapped_pages * resource.getpagesize())
    return free


@cache
def core_quota(system: Path = Path("/")) -> int:
    quotas = _limits(system, "cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([sys.maxsize, *(math.ceil(int(quota) / int(period)) for quota, period in quotas)])


def _limits(system: Path, controller: str, version_2: str, *version_1: str) -> Iterator[list[str]]:
    """The numbers in these files of each control group that holds this process and sets a limit."""
    for line in _text_of(system / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own, names = Path(group.lstrip("/")), version_1 if controllers else [version_2]
            for folder in (
                system / "sys/fs/cgroup" / (controllers and controller) / each for each in (own, *own.parents)
            ):
                words = [word for name in names for word in _text_of(folder / name).split()]
                if words and words[0].isdigit():
                    yield words


def _text_of(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
