"""A forked process has none of the threads of its parent's JAX, and would wait for them for ever."""

import os
import sys

_orphaned = False


def _note_fork() -> None:
    global _orphaned
    # JAX's public ways to ask would start it.
    bridge = sys.modules.get("jax._src.xla_bridge")
    _orphaned = bridge is not None and bool(bridge._backends)


def check_not_forked() -> None:
    if _orphaned:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX cannot run in it. Start your workers with "
            '`multiprocessing.get_context("spawn")`.'
        )


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
