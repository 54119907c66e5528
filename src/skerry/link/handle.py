"""Rank 0's end of the link process."""

import atexit
import contextlib
import os
import queue
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO

from skerry.errors import LinkError
from skerry.link import local
from skerry.log import log, printable
from skerry.protocol.status import Status

COPY_SECONDS = 900.0

Received = tuple[local.Order, IO[bytes] | None]


class Handle:
    def __init__(self) -> None:
        self.status: Status | None = None
        self._owner = os.getpid()
        self._orders: queue.SimpleQueue[Received] = queue.SimpleQueue()
        self._copies: queue.SimpleQueue[IO[bytes] | None] = queue.SimpleQueue()
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "skerry.link", str(theirs.fileno()), str(self._owner)],
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._pipe: local.Pipe[local.Notice] = local.Pipe(ours, local.Notice)
        self._reader = threading.Thread(target=self._read, name="skerry-link", daemon=True)
        self._reader.start()
        atexit.register(self.close)

    def send(self, request: local.Request, file: IO[bytes] | None = None) -> None:
        # If the process has died, the reader says so in an order.
        with contextlib.suppress(OSError):
            self._pipe.send(request, file)

    def orders(self, wait: float = 0.0) -> list[Received]:
        """All that have arrived, waiting that long for the first."""
        received = []
        with contextlib.suppress(queue.Empty):
            received.append(self._orders.get(wait > 0, wait))
            while True:
                received.append(self._orders.get_nowait())
        return received

    def copy(self) -> IO[bytes]:
        """A bundle of the shared weights and outer state. The other ranks need not take part."""
        self.send(local.WantExport(aside=True))
        with contextlib.suppress(queue.Empty):
            if file := self._copies.get(timeout=COPY_SECONDS):
                return file
        raise LinkError(f"This island's link process died, or gave no outer state within {COPY_SECONDS:g} s.")

    def close(self, grace: float = 0.0) -> None:
        if os.getpid() != self._owner:
            return
        atexit.unregister(self.close)
        self._reader.join(grace)
        self._process.kill()
        self._process.wait()
        self._reader.join(5)
        self._pipe.connection.close()

    def _read(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                self._route(*self._pipe.receive())
        reason = f"This island's link process ended with status {self._process.wait()}."
        if self._process.returncode == -9:
            reason += " If nobody killed it, the host ran out of memory: it needs 8 bytes a parameter."
        self._orders.put((local.Failure(reason), None))
        self._copies.put(None)

    def _route(self, notice: local.Notice, file: IO[bytes] | None) -> None:
        if isinstance(notice, local.News):
            self.status = notice.status
        elif isinstance(notice, local.Note):
            log.log(notice.level, "%s", printable(notice.text))
        elif isinstance(notice, local.Copy):
            self._copies.put(file)
        else:
            self._orders.put((notice, file))


def _environment() -> dict[str, str]:
    env = {"GRPC_VERBOSITY": "NONE", "GRPC_DNS_RESOLVER": "native", **os.environ}
    env.setdefault("OMP_NUM_THREADS", str(max(1, min(8, (os.cpu_count() or 1) // 4))))
    # With an arena for each of gRPC's threads, freed blocks would pile up over a long run.
    env.setdefault("MALLOC_ARENA_MAX", "2")
    env.setdefault("MALLOC_MMAP_THRESHOLD_", "1500000")  # Freed tensors go back to the system.
    # It must import the very packages that this process does, but not the modules beside the user's script.
    home, path = str(Path(__file__).parents[2]), [str(entry) for entry in sys.path[1:] if entry]
    env["PYTHONPATH"] = os.pathsep.join(path if home in path else [home, *path])
    return env | {"CUDA_VISIBLE_DEVICES": "", "GRPC_ENABLE_FORK_SUPPORT": "0"}
