"""The link's connections to its ranks, and their orders: one for each entry of the log."""

import asyncio
import contextlib
import itertools
import socket
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Awaitable, Callable

import msgspec

from skerry.link import local
from skerry.link.wire import OfRank, Read, Reply
from skerry.protocol.actions import Adopt, Apply
from skerry.protocol.messages import Digest
from skerry.protocol.node import Node
from skerry.protocol.state import State

WINDOW = 2
"""Messages that may wait for a rank. Bulk for a slower one waits in the link, where it is kept anyway."""

_requests: msgspec.msgpack.Decoder[local.Request] = msgspec.msgpack.Decoder(local.Request)


class Rank:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.heard_at, self.queued = time.monotonic(), 0
        """When it last spoke, and the bytes that wait for it."""
        self._tickets, self._replies = itertools.count(), dict[int, asyncio.Future[Reply]]()
        self._connection, self._loop = connection, asyncio.get_running_loop()
        self._queue: asyncio.Queue[bytearray] = asyncio.Queue()
        self._writer = asyncio.create_task(self._write())

    @property
    def behind(self) -> bool:
        return not self._queue.empty()

    def tell(self, notice: local.Notice) -> None:
        self._queue.put_nowait(data := local.encode(notice))
        self.queued += len(data)

    async def read(self, key: OfRank) -> Reply:
        ticket = next(self._tickets)
        reply = self._replies[ticket] = asyncio.Future[Reply]()
        self.tell(local.Transfer(Read(ticket, 0, key)))
        try:
            return await reply
        finally:
            del self._replies[ticket]

    def replied(self, reply: Reply) -> None:
        if (future := self._replies.get(reply.ticket)) and not future.done():
            future.set_result(reply)

    async def send(self, notice: local.Notice) -> None:
        if self._queue.qsize() >= WINDOW:
            await self.drain()
        self.tell(notice)

    async def drain(self) -> None:
        await self._queue.join()

    async def requests(self) -> AsyncGenerator[local.Request]:
        """Ends when the rank is gone."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                data = await self._read(int.from_bytes(await self._read(local.HEADER)))
                self.heard_at = time.monotonic()
                yield _requests.decode(data)

    async def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := await self._loop.sock_recv_into(self._connection, rest)):
                raise EOFError
            rest = rest[count:]
        return data

    async def _write(self) -> None:
        while True:
            data = await self._queue.get()
            with contextlib.suppress(OSError):  # The reader reports it.
                await self._loop.sock_sendall(self._connection, data)
            self.queued -= len(data)
            del data
            self._queue.task_done()


_Prelude = Callable[[], Awaitable[None]] | None


class Orders:
    def __init__(self, node: Node, ranks: list[Rank]) -> None:
        self.state: State | None = None
        """The state that the ranks have reached."""
        self.whole = False
        """Their shared weights are all of that state, and so can be given to a joiner."""
        self.backlog = 0
        """Bytes of committed steps that they have not taken."""
        self.ended = False
        self.dismissed_at: float | None = None
        self._abandoned: asyncio.Event | None = None
        self._node, self._ranks, self._me = node, ranks, node.me.id
        self._queue: asyncio.Queue[tuple[local.Order, _Prelude, asyncio.Event]] = asyncio.Queue()
        # The ranks begin by saying that they have taken none, with the hash of their own weights.
        self._untaken: deque[tuple[State | None, int, asyncio.Event]] = deque([(None, 0, asyncio.Event())])
        self._answers: dict[int, list[Digest | None]] = defaultdict(list)

    async def run(self) -> None:
        while True:
            order, prelude, taken = await self._queue.get()
            if prelude:
                await prelude()
            for rank in self._ranks:
                rank.tell(order)
            if isinstance(order, local.Abandon) or (isinstance(order, local.Step) and order.unfrozen):
                await taken.wait()  # Later rounds hold tiles that the ranks have no place for yet.
            self._queue.task_done()

    def give(
        self, order: local.Order, state: State | None = None, size: int = 0, prelude: _Prelude = None
    ) -> asyncio.Event:
        """The event is set once every rank has carried the order out."""
        self._untaken.append((state, size, taken := asyncio.Event()))
        self.backlog += size
        self._queue.put_nowait((order, prelude, taken))
        return taken

    async def sent(self) -> None:
        await self._queue.join()

    def apply(self, job: Apply, deliver: Callable[[], Awaitable[None]]) -> None:
        before, after, me = job.before, job.after, self._me
        order: local.Order = local.Changed(me in after.members, after.position, len(after.trainers))
        if round := job.entry.round:
            order = local.Step(
                after.round,
                round.clock,
                len(after.trainers),
                included=any(work.island == me for work in round.work),
                alone=before.trainers == [me] or round.leader == me,
                reset=any((id, kind) == (me, "reset") for id, kind, _ in round.notes),
                away=me not in before.members,
                restore=round.restore,
                unfrozen=round.unfrozen,
                schedule=after.schedule,
                scale=after.last_scale(me),
                position=after.position,
            )
        self.give(order, after, sum(part.size for part in job.parts), deliver)
        if after.save_at == after.index and me in after.members:
            self.give(local.Obey("save", after.index))
        self._conclude(after)

    def adopt(self, job: Adopt) -> None:
        if (state := job.state) is None:
            self.give(local.Adopt("", 0, 0, 1, incomplete=True, member=False))
            return
        facts = (state.run, state.round, state.clock, len(state.trainers))
        member = self._me in state.members
        self.give(
            local.Adopt(*facts, job.incomplete, member, state.unfrozen, state.schedule, state.position), state
        )
        if member and self.state and state.save_at > self.state.index:
            self.give(local.Obey("save", state.save_at))
        self._conclude(state)

    def abandon(self) -> asyncio.Event:
        self.state = None
        self._abandoned = self.give(local.Abandon())
        return self._abandoned

    @property
    def abandoning(self) -> bool:
        """The ranks are still in a run that the node has left."""
        return self._abandoned is not None and not self._abandoned.is_set()

    def taken(self, taken: local.Taken) -> None:
        self._answers[taken.count].append(taken.digest)
        if len(self._answers[taken.count]) < len(self._ranks):
            return
        digests = [digest for digest in self._answers.pop(taken.count) if digest]
        state, size, event = self._untaken.popleft()
        self.state, self.whole = state or self.state, len(digests) == len(self._ranks)
        self.state = None if self.abandoning else self.state
        self.backlog -= size
        event.set()
        if self.state:
            total = sum(digest.value for digest in digests) % 2**64
            damaged = any(digest.damaged for digest in digests)
            averages = sum(digest.averages for digest in digests) % 2**64
            digest = Digest(self.state.round, total, damaged, averages) if self.whole else None
            self._node.applied(self.state.index, digest)

    def _conclude(self, state: State) -> None:
        evicted = self._node.me.name in state.evicted
        if (evicted or state.stop_at) and self.dismissed_at is None:
            self.dismissed_at = time.monotonic()
            self.give(local.Obey("evict" if evicted else "stop", state.stop_at))
        if state.closed and not self.ended:
            self.ended = True
            self.give(local.End(closed=True, alone=state.trainers == [self._me]))
