"""Compilation of loops with numba."""

from collections.abc import Callable

import numba

#: These allow vectorised sums, and keep the IEEE meaning of NaN and infinity.
FAST_MATH_FLAGS = {"reassoc", "contract", "arcp", "nsz"}


def compile_kernel[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile on the first call, and cache the result on disk. The kernel releases the GIL, so threads can share it."""
    return numba.njit(nogil=True, cache=True, fastmath=FAST_MATH_FLAGS, error_model="numpy")(function)
