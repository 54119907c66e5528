"""All the streams to one peer: a lane for small messages, and parallel lanes for bulk."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from skerry.link import wire
from skerry.link.streams import Broken, Stream
from skerry.protocol.state import Island


@dataclass
class Meter:
    """Bytes of frames, before TLS and TCP add theirs."""

    sent: int = 0
    received: int = 0


class Session:
    """Delivers every message or closes. Any message may overtake a large one."""

    def __init__(
        self,
        island: Island,
        number: int,
        limit: int,
        meter: Meter,
        deliver: Callable[["Session", wire.Traffic], None],
    ) -> None:
        self.island, self.number = island, number
        self.dialled = False
        self.candidate: str | None = None
        """Where the peer may be listening, judged from where it called."""
        self.heard_at = time.monotonic()
        self.closed = asyncio.Event()
        self.reason = ""
        self._meter, self._deliver, self._assembler = meter, deliver, wire.Assembler(limit)
        self._small: deque[bytes] = deque()
        self._bulk: deque[Iterator[bytes]] = deque()
        self._queued = asyncio.Event()
        self._lanes = self._messages = 0

    def send(self, data: bytes) -> None:
        if len(data) <= wire.SMALL:
            self._small.append(wire.whole(data))
        else:
            self._messages += 1
            self._bulk.append(wire.chunks(data, self._messages, max(1, self._lanes)))
        self._queued.set()

    def close(self, reason: str) -> None:
        self.reason = self.reason or reason
        self.closed.set()

    async def carry(self, stream: Stream, bulk: bool) -> None:
        """Serves one lane until the session closes, as it does when any of its lanes breaks."""
        self._lanes += bulk
        tasks = [
            asyncio.create_task(job)
            for job in (self._read(stream), self._write(stream, bulk), self.closed.wait())
        ]
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                if not task.cancelled():
                    task.result()
        except (Broken, ValueError) as error:
            self.close(str(error))
        finally:
            self.close("the connection was closed")
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await stream.close()

    async def _read(self, stream: Stream) -> None:
        while True:
            frame = await stream.read()
            self.heard_at = time.monotonic()
            self._meter.received += len(frame)
            if (message := self._assembler.add(frame)) is not None and not self.closed.is_set():
                self._deliver(self, message)

    async def _write(self, stream: Stream, bulk: bool) -> None:
        while True:
            frame = None
            if self._small and not bulk:
                frame = self._small.popleft()
            while frame is None and self._bulk and (bulk or not self._lanes):
                if (frame := next(self._bulk[0], None)) is None:
                    self._bulk.popleft()
            if frame is None:
                self._queued.clear()
                await self._queued.wait()
            else:
                self._meter.sent += len(frame)
                await stream.write(frame)
