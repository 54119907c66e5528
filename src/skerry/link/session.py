"""All the traffic with one peer: a lane for small messages, parallel lanes for bulk, and reads."""

import asyncio
import contextlib
import itertools
import math
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from skerry.link import wire
from skerry.link.allowance import Allowance
from skerry.link.payloads import FIRST_ID, FRAME, Spool, Tiles
from skerry.link.wire import NOTHING, Broken, Read, Reply, Stream
from skerry.protocol import messages
from skerry.protocol.state import Count, Id, Island

WINDOW = 48
"""Reads in flight from one peer. At half a megabyte each, they fill a gigabit link 100 ms long twice."""
UNASKED = 8
"""The first frames of a new update or outer step follow its name at once, which spares a round trip."""

_QUEUED = 12
"""So many times fewer large messages may wait for a lane than there are reads in flight."""
_BATCH = 32 << 10
"""Small messages that have piled up share a frame of about this size."""
_MAX_HELD, _MAX_TASKS = 16, 8192

Delivery = messages.Message | wire.Roster | wire.Forward | wire.Gradients
_Name = tuple[Count, Count | None, bytes | bool]
"""What a message says of a payload: its id, its size if known, and its bytes or whether the first follow."""


async def _nothing(_: "Session", __: Read) -> Reply:
    return NOTHING


@dataclass
class Endpoint:
    """What all the sessions of a process share."""

    deliver: Callable[["Session", Delivery], Awaitable[None] | None] = lambda *_: None
    """No more is read from a lane for bulk until what this returns is done."""
    wake: Callable[[], None] = lambda: None
    """Called when a payload has become complete."""
    serve: Callable[["Session", Read], Awaitable[Reply]] = _nothing
    allowance: Allowance = field(default_factory=Allowance)
    limit: int = 0
    """Of a payload's bytes."""
    sent: int = 0
    received: int = 0
    """Bytes of frames, before TLS and TCP add theirs."""
    sessions: dict[Id, "Session"] = field(default_factory=dict)
    """With islands."""
    readers: "weakref.WeakSet[Session]" = field(default_factory=weakref.WeakSet)
    """The sessions that have read weights or old rounds."""
    spool: Spool = field(default_factory=Spool)
    payloads: MutableMapping[int, Tiles] = field(default_factory=weakref.WeakValueDictionary)

    @property
    def window(self) -> int:
        """For each island, so that all together take the memory of one."""
        return max(2, WINDOW // max(1, sum(not one.island.relays for one in self.sessions.values())))


class Session:
    """Delivers every message or closes. Any message may overtake a large one.

    A message names its payloads, and the receiver reads them. Shares and parts are delivered at once, so that
    work on their first tiles can begin. Other messages wait for their payloads.
    """

    def __init__(self, island: Island, number: int, endpoint: Endpoint, chunk: int = wire.MAX_CHUNK) -> None:
        self.island, self.number, self.dialled = island, number, False
        self.candidate: str | None = None
        """Where the peer may be listening, judged from where it called."""
        self.heard_at = self.moved_at = time.monotonic()
        """When a frame last came, and when bulk last went."""
        self.closed, self.reason = asyncio.Event(), ""
        self._endpoint, self._chunk, self._assembler = endpoint, chunk, wire.Assembler(self._find)
        self.tunnel: Tunnel | None = None
        self._small: deque[bytes] = deque()
        self._bulk: deque[Iterator[bytes]] = deque()
        self._background: deque[Iterator[bytes]] = deque()
        self._queued, self._room = asyncio.Event(), asyncio.Event()
        self._frame_turn, self._reply_turn = asyncio.Lock(), asyncio.Lock()
        self._lanes = self._serving = 0
        self._numbers = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Reply]] = {}
        self._early: dict[int, Reply] = {}
        """Frames that have overtaken their payload's name."""
        self._named: list[tuple[Tiles, dict[int, asyncio.Future[Reply]]]] = []
        """By the message that is being decoded, each with the frames that follow unasked."""
        self._filling: weakref.WeakSet[Tiles] = weakref.WeakSet()
        self._held: list[tuple[messages.Message, list[Tiles]]] = []
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def backlog(self) -> int:
        """Large messages that wait for a lane."""
        return len(self._bulk) + len(self._background)

    def send(self, message: wire.Traffic, background: bool = False) -> None:
        """What is sent in the background gives way to rounds."""
        room = UNASKED * FRAME

        def name(payload: Tiles) -> _Name:
            nonlocal room
            self._endpoint.payloads[payload.id] = payload
            if payload.complete and payload.size <= FRAME and (room := room - payload.size) >= 0:
                return payload.id, payload.size, bytes(payload.read(0))
            new = (
                isinstance(message, messages.Share | messages.Part) and self.island.id not in payload.named_to
            )
            payload.named_to.add(self.island.id)
            for start in _unasked(payload.total) if new else ():
                self._start(self._send_frame(payload.id + start, wire.Frame(payload.id, start)))
            return payload.id, payload.total, new

        self.send_encoded(wire.encode(message, name), background)

    def send_encoded(self, data: bytes, background: bool = False) -> None:
        if self.tunnel:
            return self.tunnel.send(wire.whole(data), background)
        if len(data) <= wire.SMALL:
            self._small.append(data)
        else:
            chunks = wire.chunks(data, next(self._numbers), max(1, self._lanes), self._chunk)
            (self._background if background else self._bulk).append(chunks)
        self._queued.set()

    def read(self, target: Id, key: wire.Key) -> asyncio.Future[Reply]:
        """Asks the peer, or through it the target. The reply has no data if the session closes first."""
        self.send(Read(ticket := next(self._numbers), target, key))
        return self._expect(ticket)

    async def until(self, condition: Callable[["Session"], bool]) -> None:
        """Waits for the queues to shrink so far. Through a relay, those are of the session with the relay."""
        carrier = self.tunnel.relay if self.tunnel else self
        while not (condition(carrier) or carrier.closed.is_set()):
            carrier._room.clear()
            await carrier._room.wait()

    async def room(self) -> None:
        """Waits until more bulk would not pile up."""
        await self.until(lambda carrier: len(carrier._bulk) < max(1, self._endpoint.window // _QUEUED))

    def close(self, reason: str) -> None:
        self.reason = self.reason or reason
        self.closed.set()
        self._room.set()
        for task in self._tasks:
            task.cancel()
        for reply in self._replies.values():
            _settle(reply, NOTHING)

    async def carry(self, stream: Stream, bulk: bool) -> None:
        """Serves one lane until the session closes, as it does when any of its lanes breaks."""
        self._lanes += bulk
        jobs = (self._listen(stream, bulk), self._write(stream, bulk), self.closed.wait())
        tasks = [asyncio.create_task(job) for job in jobs]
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

    async def _listen(self, stream: Stream, bulk: bool) -> None:
        while True:
            frame = await stream.read()
            self.heard_at = time.monotonic()
            if not self.tunnel:
                self._endpoint.received += len(frame)
                self._endpoint.allowance.acknowledge(len(frame))
            for pause in map(self._receive, self._assembler.add(frame)):
                if pause and bulk:
                    await pause
            del frame

    async def _write(self, stream: Stream, bulk: bool) -> None:
        endpoint = self._endpoint
        while True:
            frame = None
            if self._small and not bulk:
                sizes = itertools.accumulate(map(len, self._small))
                count = sum(1 for _ in itertools.takewhile(lambda size: size <= _BATCH, sizes))
                frame = wire.whole(*(self._small.popleft() for _ in range(count)))
            elif (bulk or not self._lanes) and self.backlog:
                if owed := endpoint.allowance.owed():
                    await asyncio.sleep(min(owed, 0.1))
                    continue
                self.moved_at = time.monotonic()
                while frame is None and (queue := self._bulk or self._background):
                    if (frame := next(queue[0], None)) is None:
                        queue.popleft()
                        self._room.set()
            if frame is None:
                self._queued.clear()
                await self._queued.wait()
            else:
                endpoint.sent += len(frame)
                endpoint.allowance.spend(len(frame))
                await stream.write(frame)

    def _receive(self, message: wire.Traffic) -> Awaitable[None] | None:
        missing, self._named = {tiles: sent for tiles, sent in self._named if not tiles.complete}, []
        if self.closed.is_set():
            return None
        # An owner reads the rest of a share as it merges, and keeps none of that.
        stop = UNASKED * FRAME if isinstance(message, messages.Share) else math.inf
        for payload, sent in missing.items():
            if payload not in self._filling:
                self._filling.add(payload)
                task = self._start(self._fill(payload.id, sent, stop))
                weakref.finalize(payload, _cancel, task)
        match message:
            case Read(key=wire.Frame() as frame):
                self._start(self._send_frame(message.ticket, frame))
            case Read():
                self._start(self._reply(message))
            case Reply() if message.ticket in self._replies:
                _settle(self._replies.pop(message.ticket), message)
            case Reply():
                self._early |= {message.ticket: message} if message.ticket >= FIRST_ID else {}
            case messages.Promise() | messages.Propose() | messages.Entries() if missing:
                self._held.append((message, list(missing)))
            case _:
                return self._endpoint.deliver(self, message)
        if (
            len(self._held) > _MAX_HELD
            or len(self._early) > _MAX_HELD * UNASKED
            or len(self._tasks) > _MAX_TASKS
        ):
            raise ValueError("too many messages wait for their payloads or answers")
        return None

    def _start(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(error, ValueError):
                raise error
            self.close(str(error))

    # Reading.

    def _expect(self, ticket: int) -> asyncio.Future[Reply]:
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        if ticket in self._early or self.closed.is_set():
            reply.set_result(self._early.pop(ticket, NOTHING))
        else:
            self._replies[ticket] = reply
        return reply

    def _find(self, _: type, name: Any) -> Tiles:
        id, total, first = msgspec.convert(name, _Name)
        payloads = self._endpoint.payloads
        payload = payloads.get(id) or payloads.setdefault(id, Tiles(id))
        if isinstance(first, bytes) and not payload.complete:
            self._extend(payload, 0, memoryview(first), last=True)
        payload.total = payload.total or total
        sent = {at: self._expect(id + at) for at in _unasked(total)} if first is True else {}
        self._named.append((payload, sent))
        return payload

    async def _fill(self, id: int, sent: dict[int, asyncio.Future[Reply]], stop: float) -> None:
        """Holds no reference while it waits, so that it is cancelled when the core drops the payload."""
        payloads = self._endpoint.payloads
        start, total = (payloads[id].size * (not sent), payloads[id].total) if id in payloads else (0, 0)

        def read(at: int) -> asyncio.Future[Reply]:
            return sent.pop(at, None) or self.read(self.island.id, wire.Frame(id, at))

        stop = min(stop, math.inf if total is None else total + 1)
        async with contextlib.aclosing(frames(read, start, stop, self._endpoint.window)) as found:
            async for data in found:
                if data is None or id not in payloads:
                    return self._give_up(id)
                self._extend(payloads[id], start, data, last=len(data) < FRAME)
                start += FRAME
        self._deliver_held()

    def _extend(self, payload: Tiles, start: int, data: memoryview, last: bool) -> None:
        """Two peers may be giving the same bytes."""
        if payload.complete or not start <= payload.size <= start + len(data):
            return
        if start + len(data) > self._endpoint.limit:
            raise ValueError(f"a payload is past the limit of {self._endpoint.limit} bytes")
        if new := data[payload.size - start :]:
            payload.append(self._endpoint.spool.keep(new))
        if last:
            payload.end()
            self._endpoint.wake()

    def _deliver_held(self) -> None:
        for held in [held for held in self._held if all(one.complete for one in held[1])]:
            self._held.remove(held)
            self._endpoint.deliver(self, held[0])

    def _give_up(self, id: int) -> None:
        """The peer no longer has that payload."""
        self._filling = weakref.WeakSet(one for one in self._filling if one.id != id)
        self._deliver_held()
        for held in [held for held in self._held if any(one.id == id for one in held[1])]:
            self._held.remove(held)
            if isinstance(held[0], messages.Entries):
                self._endpoint.deliver(self, messages.Entries(held[0].index, ()))

    # Being read.

    async def _send_frame(self, ticket: int, frame: wire.Frame) -> None:
        payloads = self._endpoint.payloads
        while (payload := payloads.get(frame.payload)) and not payload.has(frame.start):
            changed, payload = payload.changed, None  # The core may drop it meanwhile.
            await changed.wait()
        async with self._frame_turn:
            await self.room()
            self.send(Reply(ticket, payload.read(frame.start) if payload else None))

    async def _reply(self, read: Read) -> None:
        """Readers divide one window, so a slow one holds up only itself, and many take no more room."""
        readers = self._endpoint.readers

        def has_room(carrier: Session) -> bool:
            busy = sum(bool(one._serving or one._background) for one in readers)
            return self._serving + len(carrier._background) < max(2, WINDOW // max(1, busy))

        async with self._reply_turn:
            readers.add(self)
            await self.until(has_room)
            self._serving += 1
        try:
            reply = await self._endpoint.serve(self, read)
            self.send(Reply(read.ticket, reply.data, reply.round), background=True)
        finally:
            self._serving -= 1
            (self.tunnel.relay if self.tunnel else self)._room.set()


async def frames(
    read: Callable[[int], Awaitable[Reply]], start: int, stop: float, window: int
) -> AsyncGenerator[memoryview | None]:
    """A payload's frames in order, with that many reads in flight. None, at last, if one has no answer."""
    asked: deque[asyncio.Future[Reply]] = deque()
    try:
        while True:
            while start < stop and len(asked) < window:
                asked.append(asyncio.ensure_future(read(start)))
                start += FRAME
            if not asked:
                return
            yield (data := (await asked.popleft()).data)
            if data is None or len(data) < FRAME:
                return
    finally:
        for reply in asked:
            reply.cancel()


def _unasked(total: int | None) -> range:
    return range(0, UNASKED * FRAME if total is None else min(UNASKED * FRAME, total + 1), FRAME)


def _cancel(task: asyncio.Task[None]) -> None:
    """From any thread, as the garbage collector may be in one."""
    if not (task.done() or task.get_loop().is_closed()):
        task.get_loop().call_soon_threadsafe(task.cancel)


def _settle(future: asyncio.Future[Reply], reply: Reply) -> None:
    if not future.done():
        future.set_result(reply)


class Tunnel:
    """A stream between two islands that both dial out. Its frames ride on their sessions with the relay."""

    peer_host = ""

    def __init__(self, relay: Session, peer: Id, number: int) -> None:
        self.relay, self.peer, self.number, self.open = relay, peer, number, True
        self._frames: deque[memoryview] = deque()
        self._greeted, self._arrived = False, asyncio.Event()

    def send(self, frame: bytes | None, background: bool = False) -> None:
        data = None if frame is None else memoryview(frame)
        self.relay.send(wire.Forward(self.peer, self.number, data, background), background)

    def take(self, frame: memoryview | None) -> None:
        """None ends it. Bulk may overtake the greeting."""
        if frame is None:
            self.open = False
        elif not self._greeted and wire.is_greeting(frame):
            self._greeted = True
            self._frames.appendleft(frame)
        else:
            self._frames.append(frame)
        self._arrived.set()

    async def read(self) -> bytes:
        while not (self._greeted and self._frames):
            if not self.open:
                raise Broken("the way through the relay was closed")
            self._arrived.clear()
            await self._arrived.wait()
        return bytes(self._frames.popleft())

    async def write(self, frame: bytes) -> None:
        self.send(frame)

    async def close(self) -> None:
        if self.open:
            self.take(None)
            self.send(None)
