"""Where the kernels run, and at what precision."""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from .fork import check_not_forked

CPU_OPTIONS: dict[str, Any] = {
    # XLA stops at 256-bit vectors unless told otherwise; this is only a preference.
    "xla_cpu_prefer_vector_width": 512,
    # Each core has its own blocks. Splitting their tiles as well costs more than it saves.
    # The algebraic simplifier would undo `in_one_loop`.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,algsimp",
    # Higher levels take over half as long again to compile, and these kernels run no faster.
    "xla_backend_optimization_level": 1,
    # The default schedule hands a kernel's steps to XLA's own threads, which no setting of ours bounds.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def list_devices(platform: str | None) -> list[Any]:
    _start_backends()
    return jax.devices(platform)


@cache
def _start_backends() -> None:
    """If this starts JAX, it allocates GPU memory on demand, in place of reserving three quarters of it.

    A user's own choice, in any of JAX's variables, holds.
    """
    if any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_MEM_FRACTION")) for name in os.environ):
        return
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    try:
        jax.devices()
    finally:
        os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)


def find_device(device: Any) -> Any:
    """Turn None, a platform's name or a JAX device into a JAX device."""
    if device is None:
        return current_device()
    if isinstance(device, jax.Device):
        return device
    try:
        return list_devices(device)[0]
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device={device!r} is not available; JAX offers {list_devices(None)}. "
            "Leave `device` out, or install the JAX build for your accelerator."
        ) from error


def current_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else list_devices(chosen)[0]


class DeviceName(NamedTuple):
    """A device, as another thread or process can find it."""

    platform: str
    position: int

    @classmethod
    def current(cls) -> DeviceName:
        device = current_device()
        return cls(device.platform, jax.devices(device.platform).index(device))

    def chosen(self) -> Any:
        """A context in which it is the default. A worker that was given fewer devices takes one of its own."""
        devices = jax.devices(find_device(self.platform).platform)
        return jax.default_device(devices[self.position % len(devices)])


def on_accelerator() -> bool:
    return current_device().platform != "cpu"


def device_memory() -> int:
    return (current_device().memory_stats() or {}).get("bytes_limit", 0)


def compiled(function: Callable[..., Any], platform: str, static: tuple[str, ...]) -> Callable[..., Any]:
    check_not_forked()
    return _jitted(function, platform, static)


@cache
def _jitted(function: Callable[..., Any], platform: str, static: tuple[str, ...]) -> Callable[..., Any]:
    options = _select_cpu_options() if platform == "cpu" else {}
    return jax.jit(function, static_argnames=static, compiler_options=options)


@cache
def _select_cpu_options() -> dict[str, Any]:
    """`CPU_OPTIONS`, or none if this XLA rejects any of them. They affect only speed."""
    try:
        with jax.default_device(list_devices("cpu")[0]):
            jax.jit(lambda: None).lower().compile(CPU_OPTIONS)
    except jax.errors.JaxRuntimeError:
        return {}
    return CPU_OPTIONS


def in_one_loop(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """The same arrays, of one shape, computed together.

    On a CPU, XLA compiles a loop for each result and for each costly value that they share, except in a reduction
    of several arrays. So this sums them over an axis of length 1.
    """
    zeros = [np.zeros((), each.dtype) for each in arrays]
    return jax.lax.reduce([each[None] for each in arrays], zeros, partial(jax.tree.map, jax.lax.add), (0,))


def on_device[Job, Result](work: Callable[[Job], Result]) -> Callable[[Job], Result]:
    """`work` on the current device with doubles allowed, in whatever thread: JAX's settings are local to one."""
    device = current_device()
    # GPUs multiply in TF32 unless asked; on a CPU, asking only selects a slower routine.
    precision = "highest" if on_accelerator() else None

    def run(job: Job) -> Result:
        with jax.enable_x64(True), jax.default_device(device), jax.default_matmul_precision(precision):
            return work(job)

    return run
