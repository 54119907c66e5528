"""One way to get bulk data from any node: `read(target, key)`. `wire.Key` lists what can be named.

A read is asked again after a broken connection. A node with no connection to the target asks through the
coordinator, and a follower through whichever node it has dialled.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from skerry.link import local, wire
from skerry.link.orders import Rank
from skerry.link.payloads import FRAME, Tiles
from skerry.link.session import UNASKED, WINDOW, Endpoint, Session, frames
from skerry.link.wire import NOTHING, Read, Reply
from skerry.log import log
from skerry.protocol.node import Node
from skerry.protocol.state import Id

QUIET_SECONDS = 120.0
"""How long to wait with no answer at all: for a donor's ranks to reach the end of a step."""
_POLL_SECONDS = 0.2


class Reads:
    def __init__(
        self,
        node: Node,
        endpoint: Endpoint,
        ranks: list[Rank],
        answer: Callable[[wire.Key], Awaitable[bytes | None]],
    ) -> None:
        """`answer` gives what the link itself has under a key."""
        self.moved_at = 0.0
        """When a reply last brought data from a rank."""
        self._node, self._endpoint, self._ranks, self._answer = node, endpoint, ranks, answer
        self._window, self._pending, self._received = asyncio.Semaphore(WINDOW), 0, 0
        self._given_up = asyncio.get_running_loop().create_future()
        self._resumed: Session | None = None

    @property
    def progress(self) -> str:
        return f"{self._received / 1e6:,.1f} MB so far" if self._pending and self._received else ""

    async def read(self, target: Id, key: wire.Key) -> Reply:
        """The target 0 is this island. No data comes if the target has none to give, or stays away."""
        given_up, self._pending = self._given_up, self._pending + 1
        try:
            async with self._window:
                reply = await self._persist(target or self._node.me.id, key, given_up)
        finally:
            self._pending -= 1
        if isinstance(key, wire.OfRank) and reply.data:
            self.moved_at, self._received = time.monotonic(), self._received + len(reply.data)
        return reply

    async def read_for(self, rank: int, read: Read) -> None:
        reply = await self.read(read.target, read.key)
        self._ranks[rank].tell(local.Transfer(Reply(read.ticket, reply.data, reply.round)))

    def give_up(self) -> None:
        """Ends this island's own reads."""
        self._given_up.set_result(None)
        self._given_up, self._received = asyncio.get_running_loop().create_future(), 0

    async def serve(self, session: Session, read: Read) -> Reply:
        """An island's read goes one hop further at most."""
        if read.target in (0, self._node.me.id):
            return await self._here(read.key)
        way = self._endpoint.sessions.get(read.target) if session.island.id else self._way_to(read.target)
        return await way.read(read.target, read.key) if way else NOTHING

    async def share(self, sender: Id, share: Tiles) -> AsyncGenerator[memoryview]:
        """The frames of an island's update, until cancelled. Only the first few are kept here."""

        async def read(start: int) -> Reply:
            while start < UNASKED * FRAME and not share.has(start):
                await share.changed.wait()
            while not share.has(start):
                session = self._endpoint.sessions.get(sender)
                reply = await session.read(sender, wire.Frame(share.id, start)) if session else NOTHING
                if reply.data is not None:
                    return reply
                await asyncio.sleep(_POLL_SECONDS)
            return Reply(0, share.read(start))

        if share.complete:
            for start in range(0, share.size, FRAME):
                yield share.read(start)
            return
        async with contextlib.aclosing(
            frames(read, 0, share.total or math.inf, self._endpoint.window)
        ) as found:
            async for frame in found:
                assert frame is not None
                yield frame

    async def _here(self, key: wire.Key) -> Reply:
        if not isinstance(key, wire.OfRank):
            data = await self._answer(key)
            return NOTHING if data is None else Reply(0, memoryview(data))
        with contextlib.suppress(TimeoutError):
            if key.rank < len(self._ranks):
                return await asyncio.wait_for(self._ranks[key.rank].read(key), QUIET_SECONDS)
        return NOTHING

    async def _persist(self, target: Id, key: wire.Key, given_up: asyncio.Future[None]) -> Reply:
        if target == self._node.me.id:
            return await self._here(key)
        asked_at = seen_at = time.monotonic()
        used, reply, patience = None, None, 2 * self._node.rules.timeouts.silence
        while not given_up.done():
            now = time.monotonic()
            if reply and used and reply.done() and (reply.result().data or not used.closed.is_set()):
                return reply.result()
            if (way := self._way_to(target)) and not way.closed.is_set():
                if way is not used:
                    self._note_resumption(used, way)
                    reply = way.read(target, key)
                used, seen_at = way, now
            if now - seen_at > patience or now - max(asked_at, self.moved_at) > QUIET_SECONDS:
                break
            awaited: list[asyncio.Future[Any]] = (
                [given_up, reply] if reply and not reply.done() else [given_up]
            )
            await asyncio.wait(awaited, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        return NOTHING

    def _way_to(self, target: Id) -> Session | None:
        state, sessions = self._node.state, self._endpoint.sessions
        hubs = (id for id, peer in self._node.peers.items() if not peer.island.trains)
        ways = (target, *([state.coordinator] if state else []))
        return next(filter(None, map(sessions.get, ways)), None) or next(
            filter(None, map(sessions.get, hubs)), None
        )

    def _note_resumption(self, used: Session | None, session: Session) -> None:
        if used and session is not self._resumed:
            self._resumed = session
            log.info(
                "Resuming the transfer from %s, with %s.", session.island.name, self.progress or "nothing yet"
            )
