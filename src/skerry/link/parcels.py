"""Large files from one island to another, in the background, resuming after a broken connection."""

import asyncio
import os
import secrets
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import IO

from skerry.link import wire
from skerry.link.session import Session
from skerry.log import log
from skerry.protocol.state import Id

KEPT_SECONDS = 300.0
"""How long a donor keeps a parcel that nobody reads."""
WINDOW = 8


@dataclass
class _Parcel:
    made: asyncio.Future[IO[bytes] | None]
    edition: int = field(default_factory=lambda: secrets.randbits(62))
    used_at: float = field(default_factory=time.monotonic)


class Parcels:
    def __init__(
        self, sessions: dict[Id, Session], make: Callable[[Id, wire.Ask], Awaitable[IO[bytes] | None]]
    ) -> None:
        self.moved_at = 0.0
        """When a block last arrived."""
        self.progress = ""
        self._sessions, self._make = sessions, make
        self._offered: dict[tuple[Id, str], tuple[int, _Parcel]] = {}
        self._inboxes: dict[int, asyncio.Queue[wire.Ready | wire.Block]] = {}

    def receive(self, session: Session, message: wire.ParcelMessage) -> None:
        if isinstance(message, wire.Ask):
            self._offer(session, message)
        elif isinstance(message, wire.Read):
            self._serve(session, message)
        elif inbox := self._inboxes.get(message.ticket):
            inbox.put_nowait(message)

    def tend(self) -> None:
        now = time.monotonic()
        self._offered = {
            key: held for key, held in self._offered.items() if now - held[1].used_at < KEPT_SECONDS
        }

    async def fetch(self, donor: Id, ask: wire.Ask, absence: float = float("inf")) -> IO[bytes] | None:
        """The parcel, or None if the donor has none or stays away for `absence` seconds."""
        file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller's)
        inbox = self._inboxes[ask.ticket] = asyncio.Queue()
        session, ready, seen_at = None, None, time.monotonic()
        missing: set[int] = set()
        unasked: list[int] = []
        block = 0
        try:
            while ready is None or missing:
                if (current := self._sessions.get(donor)) is not None:
                    seen_at = time.monotonic()
                    if current is not session:
                        session = current
                        session.send(wire.encode(ask))
                elif time.monotonic() - seen_at > absence:
                    return None
                try:
                    message = await asyncio.wait_for(inbox.get(), 0.2)
                except TimeoutError:
                    continue
                if isinstance(message, wire.Ready):
                    block = max(32 << 10, min(4 << 20, message.size // 128))
                    if message != ready:
                        ready, missing = message, set(range(0, message.size, block))
                        file.truncate(0)
                    else:
                        log.info("Resuming the transfer of the %s at %s.", ask.kind, self.progress)
                    unasked, credit = sorted(missing, reverse=True), WINDOW
                elif (
                    ready
                    and message.offset in missing
                    and len(message.data) == min(block, ready.size - message.offset)
                ):
                    os.pwrite(file.fileno(), message.data, message.offset)
                    missing.discard(message.offset)
                    self.moved_at, credit = time.monotonic(), 1
                    self.progress = (
                        f"{max(0, 1 - len(missing) * block / ready.size):.0%} of {ready.size / 1e6:,.1f} MB"
                    )
                else:
                    continue
                for _ in range(min(credit, len(unasked))):
                    self._send(donor, wire.Read(ask.ticket, unasked.pop(), block))
            return file if ready.size else None
        finally:
            self._send(donor, wire.Read(ask.ticket, 0, 0))
            self.progress = ""
            del self._inboxes[ask.ticket]

    def _send(self, to: Id, message: wire.ParcelMessage) -> None:
        if session := self._sessions.get(to):
            session.send(wire.encode(message))

    def _offer(self, session: Session, ask: wire.Ask) -> None:
        key = (session.island.id, ask.kind)
        ticket, parcel = self._offered.get(key, (None, None))
        if parcel is None or ticket != ask.ticket:
            parcel = _Parcel(asyncio.ensure_future(self._make(session.island.id, ask)))
            self._offered[key] = (ask.ticket, parcel)

        def announce(made: asyncio.Future[IO[bytes] | None]) -> None:
            if not made.cancelled():
                file, parcel.used_at = made.result(), time.monotonic()
                size = os.fstat(file.fileno()).st_size if file else 0
                session.send(wire.encode(wire.Ready(ask.ticket, parcel.edition, size)))

        parcel.made.add_done_callback(announce)

    def _serve(self, session: Session, read: wire.Read) -> None:
        for key, (ticket, parcel) in list(self._offered.items()):
            if key[0] == session.island.id and ticket == read.ticket:
                if not read.size:
                    del self._offered[key]
                elif parcel.made.done() and (file := parcel.made.result()):
                    parcel.used_at = time.monotonic()
                    data = os.pread(file.fileno(), read.size, read.offset)
                    session.send(wire.encode(wire.Block(ticket, read.offset, data)))
