"""voom's log counts."""

from functools import cache

import numpy as np

PSEUDO_COUNT = 0.5


def log_count(count: np.ndarray) -> np.ndarray:
    return _of_small_counts()[count] if count.dtype == np.uint16 else np.log1p(count / PSEUDO_COUNT)


@cache
def _of_small_counts() -> np.ndarray:
    return log_count(np.arange(2.0**16))
