"""Keeps a rank that has done its work from aborting as it ends.

Gloo's worker threads need the GIL to drop a finished collective's tensors, and destroy_process_group() does
not wait for them while a model or mesh still holds the group. If one gets the GIL once the interpreter is
shutting down, the process dies with "terminate called without an active exception".
"""

import atexit
import contextlib
import functools
import time
from pathlib import Path

_PAUSE = 0.05
_PATIENCE = 5.0


@functools.cache
def settle_at_exit() -> None:
    """Call before using any process group, also one that the program made itself."""
    atexit.register(_settle)


def _settle() -> None:
    deadline = time.monotonic() + _PATIENCE
    time.sleep(_PAUSE)
    while _a_worker_waits_for_a_core() and time.monotonic() < deadline:
        time.sleep(_PAUSE)


def _a_worker_waits_for_a_core() -> bool:
    """Only Linux tells. Elsewhere one pause must do."""
    with contextlib.suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # The thread has ended.
                if b"(pt_gloo_runloop) R" in (thread / "stat").read_bytes():
                    return True
    return False
