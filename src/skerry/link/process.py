"""Joins the link process's main loop to the socket pair, and ends the process at the right time."""

import asyncio
import contextlib
import logging
import os
import queue
import socket
import sys
import threading
import time
import traceback
from typing import IO, NoReturn

from skerry.errors import Error, SetupError
from skerry.link import local
from skerry.link.driver import Driver
from skerry.log import log


class _Outbox(logging.Handler):
    """Sends orders and log lines to rank 0 from a thread, so that a busy rank never blocks the loop."""

    def __init__(self, pipe: local.Pipe[local.Request]) -> None:
        super().__init__()
        self._pipe = pipe
        self._queue: queue.SimpleQueue[tuple[local.Notice, IO[bytes] | None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._send, daemon=True)
        self._thread.start()

    def tell(self, notice: local.Notice, file: IO[bytes] | None = None) -> None:
        if not isinstance(notice, local.News) or self._queue.empty():
            self._queue.put((notice, file))

    def emit(self, record: logging.LogRecord) -> None:
        self.tell(local.Note(record.levelno, record.getMessage()))

    def drain(self) -> None:
        self._queue.put(None)
        self._thread.join(10)

    def _send(self) -> None:
        with contextlib.suppress(OSError):
            while item := self._queue.get():
                self._pipe.send(*item)
                del item  # It may hold a large file open.


def _watch(parent: int) -> None:
    # The end of the socket is not enough: processes that rank 0 forked may hold it open.
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _relay(pipe: local.Pipe[local.Request], driver: Driver, loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.suppress(EOFError):
        while True:
            loop.call_soon_threadsafe(driver.request, *pipe.receive())
    os._exit(1)


async def _serve(pipe: local.Pipe[local.Request], outbox: _Outbox) -> NoReturn:
    status = 1
    try:
        start, weights = pipe.receive()
        assert isinstance(start, local.Start)
        driver = Driver(start, outbox.tell)
        threading.Thread(target=_relay, args=(pipe, driver, asyncio.get_running_loop()), daemon=True).start()
        await driver.run(weights)
        status = 0
    except EOFError:
        pass
    except Error as error:
        outbox.tell(local.Failure(str(error), setup=isinstance(error, SetupError)))
    except Exception:  # noqa: BLE001 (the ranks raise it)
        outbox.tell(local.Failure(f"This island's link process failed:\n{traceback.format_exc()}"))
    outbox.drain()
    # Peers need nothing more, and gRPC's orderly shutdown can wait for ever on a silent one.
    os._exit(status)


def main() -> NoReturn:
    descriptor, parent = map(int, sys.argv[1:])
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    pipe: local.Pipe[local.Request] = local.Pipe(socket.socket(fileno=descriptor), local.Request)
    outbox = _Outbox(pipe)
    log.addHandler(outbox)
    log.setLevel(logging.DEBUG)
    asyncio.run(_serve(pipe, outbox))
