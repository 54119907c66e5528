"""Carries gradients from the ranks to the owners, and their means back, without reading them.

All islands cut the tiles into the same batches. Each batch has an owner, which sums it as soon as all have
sent it, so both directions of a link are busy at once. After any mishap an island just starts again.
What has to wait lies in the sender's spool, so an owner holds little more than one batch of each island.
"""

import asyncio
import functools
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from skerry.link import local, wire
from skerry.link.orders import Rank
from skerry.link.payloads import Spool, Stored, TileData
from skerry.link.router import MERGE_BYTES, owners_of
from skerry.link.session import Session
from skerry.log import log
from skerry.protocol.node import Node
from skerry.protocol.pairing import Go, Pairing, Ready, Taker
from skerry.protocol.rules import BEAT
from skerry.protocol.screening import SAME_BATCHES
from skerry.protocol.state import Id

BATCH = 2**16
"""A batch takes whole tiles until it has this many values."""
QUIET_SECONDS = 120.0
"""An island goes on alone if no mean comes for this long, though the leader has said that one will."""
_UNANSWERED = 96 << 20
"""Bytes that all islands together may have sent an owner, beside one batch each, before their means come."""

GradientRequest = local.Gradient | local.Ready | local.Summed
_Pieces = list[tuple[int, Stored]]
"""Each with its tile."""
_Sum = tuple[Go, int, list[tuple[float, _Pieces]]]
"""A batch, and each island's weight and pieces of it."""


@dataclass
class _Exchange:
    """This island's part in one."""

    number: int
    ready: Ready
    pieces: _Pieces
    ways: dict[Id, Session | None] = field(default_factory=dict)
    """The owners, as they were connected at the last start."""
    go: Go | None = None
    lacking: set[int] = field(default_factory=set)
    """Batches."""
    arrived: set[int] = field(default_factory=set)
    """Tiles."""
    moved_at: float = 0.0
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    senders: list[asyncio.Task[None]] = field(default_factory=list)


@dataclass
class _Held:
    """What an owner has of another island's newest gradients."""

    serial: int
    batches: dict[int, _Pieces] = field(default_factory=dict)
    go: Go | None = None


class GradientRouter:
    def __init__(
        self,
        node: Node,
        sessions: dict[Id, Session],
        spool: Spool,
        ranks: list[Rank],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self.exact = False
        """The run waits for every island's gradients."""
        self._node, self._sessions, self._ranks, self._spawn = node, sessions, ranks, spawn
        self._pairing, self._started = Pairing(), False
        self._spool, self._summing = spool, asyncio.Semaphore(2 * len(ranks))
        self._sums = [asyncio.Queue[_Sum]() for _ in ranks]
        self._pieces: _Pieces = []
        self._parts: list[local.Ready] = []
        self._own: _Exchange | None = None
        self._serial = 0
        self._out: dict[Id, Session | None] | None = None
        """While this island takes no part: the owners that know it."""
        self._held: dict[Id, _Held] = {}
        self._warned = False
        self.reroute(local.Routes([], [], []))

    def reroute(self, routes: local.Routes) -> None:
        self._holders, self._values, self._batch_of, sizes = routes.holders, sum(routes.sizes), [], [0]
        for size in routes.sizes:
            sizes += [0] * (size > 0 and sizes[-1] >= BATCH)
            sizes[-1] += size
            self._batch_of.append(len(sizes) - 1)
        self._slots = functools.lru_cache(4)(functools.partial(owners_of, sizes))

    async def run(self) -> None:
        await asyncio.gather(*map(self._feed, self._ranks, self._sums))

    async def _feed(self, rank: Rank, sums: asyncio.Queue[_Sum]) -> None:
        """Has the rank sum batches, as fast as the means can leave, and a few islands' at a time."""
        while True:
            go, batch, parts = await sums.get()
            await self._summing.acquire()
            for taker in go.takers:
                if session := self._sessions.get(taker.island):
                    await session.room()
            total, some, size = sum(weight for weight, _ in parts), [], 0
            while parts:
                weight, pieces = parts.pop(0)
                some.append((weight / total, _read(pieces)))
                size += _size(pieces)
                if size > MERGE_BYTES or not parts:
                    await rank.send(local.Sum(go, batch, some, more=bool(parts)))
                    some, size = [], 0
            del pieces

    def waiting(self) -> str | None:
        if not (self._own and (state := self._node.state)):
            return None
        others = [id for id in state.trainers if id != self._node.me.id]
        # Only the leader knows for sure. Those that wait like this island show life all the time.
        idle = [id for id in others if (peer := self._node.peers.get(id)) and peer.vitals.idle > BEAT]
        return f"the gradients of {state.names(self._pairing.missing or idle or others)}"

    def request(self, request: GradientRequest) -> None:
        """From a rank."""
        match request:
            case local.Gradient():
                self._pieces += self._keep(request.pieces)
            case local.Ready():
                self._parts.append(request)
                if len(self._parts) == len(self._ranks):
                    self._begin()
            case local.Summed():
                self._summing.release()
                self._spread(wire.Mean(request.go.takers, request.batch, request.pieces))

    def receive(self, sender: Id, message: wire.Gradients) -> None:
        match message:
            case Ready():
                if self._hold(sender, message.serial):
                    self._pairing.hear(sender, message)
                    self._lead()
            case wire.Gradient():
                self._take(sender, message.serial, message.batch, self._keep(message.pieces))
            case Go():
                self._obey(message)
            case wire.Mean():
                self._deliver(message)

    def tend(self) -> None:
        """After any change of members or connections, and every so often."""
        state, own = self._node.state, self._own
        if state and state.started and not self._started:
            self._started = True
            self._pairing.expect(state.trainers if self.exact else ())
        if not (own or self._held or self._out is not None):
            return
        ways = self._ways()
        if own and own.go:
            lost = any(self._sessions.get(id) is not session for id, session in own.ways.items())
            if lost or time.monotonic() - own.moved_at > QUIET_SECONDS:
                self._end(complete=False)
        elif own and (list(ways.items()) != list(own.ways.items()) or own.ready.layout != self._layout(ways)):
            self._start(own)
        if self._out is not None and self._out != ways:
            self._withdraw()
        for id in [id for id in self._held if id != self._node.me.id and id not in self._sessions]:
            self._sum_without(self._held.pop(id))
        self._lead()

    def _ways(self) -> dict[Id, Session | None]:
        """The owners within reach, with the leader first."""
        state, me = self._node.state, self._node.me.id
        if state is None or me not in state.members:
            return {}
        owners = sorted(state.owners, key=lambda id: id != state.coordinator)
        return {id: self._sessions.get(id) for id in owners if id == me or id in self._sessions}

    def _layout(self, ways: dict[Id, Session | None]) -> int:
        return hash((*ways, self._values))

    def _send(self, to: Id, message: wire.Gradients) -> None:
        if to == self._node.me.id:
            self.receive(to, message)
        elif session := self._sessions.get(to):
            session.send(message)

    def _spread(self, mean: wire.Mean) -> None:
        """All the takers' sessions send the same bytes."""
        data = wire.encode(mean)
        for session in filter(None, (self._sessions.get(taker.island) for taker in mean.takers)):
            session.send_encoded(data)
        self._deliver(mean)

    def _keep(self, pieces: list[TileData]) -> _Pieces:
        return [(piece.tile, self._spool.keep(piece.data)) for piece in pieces]

    # This island's own exchange.

    def _begin(self) -> None:
        (first, *_), parts, pieces = self._parts, self._parts, self._pieces
        self._parts, self._pieces = [], []
        self._end(complete=False)
        if first.ready.out:
            return self._withdraw()
        ready = replace(
            first.ready,
            ranks=len(parts),
            tokens=sum(part.ready.tokens for part in parts),
            norm=math.hypot(*(part.ready.norm for part in parts)) if pieces else math.nan,
            step_seconds=max(part.ready.step_seconds for part in parts),
        )
        self._out, self._own = None, _Exchange(first.number, ready, pieces)
        self._start(self._own)

    def _withdraw(self) -> None:
        self._serial, self._out = self._serial + 1, self._ways()
        for owner in self._out:
            self._send(owner, Ready(self._serial, out=True))

    def _start(self, own: _Exchange) -> None:
        for sender in own.senders:
            sender.cancel()
        self._serial, own.ways = self._serial + 1, self._ways()
        if not own.ways:
            return self._end(complete=False)
        own.ready = replace(own.ready, serial=self._serial, layout=self._layout(own.ways))
        slots, batches = self._slots(len(own.ways)), defaultdict(list)
        for piece in own.pieces:
            batches[self._batch_of[piece[0]]].append(piece)
        own.lacking, own.senders = set(range(len(slots))), []
        for place, owner in enumerate(own.ways if math.isfinite(own.ready.norm) else ()):
            theirs = {batch: batches[batch] for batch, at in enumerate(slots) if at == place}
            own.senders.append(self._spawn(self._stream(own, owner, theirs)))
        for owner in own.ways:
            self._send(owner, own.ready)

    async def _stream(self, own: _Exchange, owner: Id, batches: dict[int, _Pieces]) -> None:
        state, sent = self._node.state, deque[tuple[int, int]]()
        room = _UNANSWERED // max(1, len(state.trainers) - 1 if state else 1)
        for batch, pieces in batches.items():
            if owner == self._node.me.id:
                self._take(owner, own.ready.serial, batch, pieces)
            elif session := self._sessions.get(owner):
                while room < 0:
                    if sent[0][0] in own.lacking:
                        own.answered.clear()
                        await own.answered.wait()
                    else:
                        room += sent.popleft()[1]
                await session.room()
                session.send(wire.Gradient(own.ready.serial, batch, _read(pieces)))
                sent.append((batch, size := _size(pieces)))
                room -= size

    def _among(self, takers: tuple[Taker, ...]) -> _Exchange | None:
        """This island's exchange, if it is one of theirs."""
        own, me = self._own, self._node.me.id
        return own if own and (me, own.ready.serial) in ((one.island, one.serial) for one in takers) else None

    def _deliver(self, mean: wire.Mean) -> None:
        if not (own := self._among(mean.takers)) or mean.batch not in own.lacking:
            return
        by_rank = defaultdict(list)
        for piece in (piece for piece in mean.pieces if piece.tile < len(self._holders)):
            own.arrived.add(piece.tile)
            for rank in self._holders[piece.tile]:
                by_rank[rank].append(piece)
        for rank, pieces in by_rank.items():
            self._ranks[rank].tell(local.Mean(own.number, pieces))
        own.lacking.remove(mean.batch)
        own.answered.set()
        own.moved_at = time.monotonic()
        if own.go and not own.lacking:
            self._end(complete=True)

    def _end(self, complete: bool) -> None:
        if (own := self._own) is None:
            return
        self._own = None
        for sender in own.senders:
            sender.cancel()
        # A script that has overflowed must see that, as it would alone. NaN stands for no gradients at all.
        usable = complete and own.ready.norm != math.inf
        outcome = local.Averaged(own.number, own.go.step if own.go else 0, sorted(own.arrived) * usable)
        for rank in self._ranks:
            rank.tell(outcome)

    # An owner's part.

    def _lead(self) -> None:
        node, state, pairing, ways = self._node, self._node.state, self._pairing, self._ways()
        if state is None or next(iter(ways), None) != node.me.id:
            pairing.missing = set()
            return
        present = [id for id in state.trainers if id in node.peers]
        exact = node.rules.timeouts.idle if self.exact else None
        for go in list(pairing.decide(present, self._layout(ways), time.monotonic(), exact)):
            for id in {*ways, *(taker.island for taker in go.takers)}:
                self._send(id, go)
        if exact and pairing.given_up:
            late = state.names(pairing.given_up)
            log.warning("No gradients came from %s in %g s (Timeouts.idle). Going on without.", late, exact)
        pairing.given_up = set()
        if pairing.twins and not self._warned:
            self._warned, (first, second) = True, sorted(map(state.name, pairing.twins))
            log.warning("%s: %s.", second, SAME_BATCHES.format(first))

    def _obey(self, go: Go) -> None:
        self._pairing.settle(go)
        if self._node.state and self._node.me.id in self._node.state.owners:
            known = [held for taker in go.takers if (held := self._hold(taker.island, taker.serial))]
            for held in known:
                held.go = go
            for held in known:
                self._sum_without(held)
        if own := self._among(go.takers):
            own.go, own.moved_at = go, time.monotonic()
            if not (go.merges and own.lacking):
                self._end(complete=go.merges)

    def _hold(self, island: Id, serial: int) -> _Held | None:
        """None if that island has moved on."""
        old = self._held.get(island)
        if old is None or old.serial < serial:
            self._held[island] = _Held(serial)
            if old:
                self._sum_without(old)
        return held if (held := self._held[island]).serial == serial else None

    def _take(self, island: Id, serial: int, batch: int, pieces: _Pieces) -> None:
        if held := self._hold(island, serial):
            held.batches[batch] = pieces
            self._sum(held, batch)

    def _sum_without(self, gone: _Held) -> None:
        """Sums all that no longer waits for anything."""
        for taker in gone.go.takers if gone.go else ():
            if (held := self._held.get(taker.island)) and held.go is gone.go:
                for batch in list(held.batches):
                    self._sum(held, batch)

    def _sum(self, trigger: _Held, batch: int) -> None:
        if (go := trigger.go) is None:
            return
        found = ((taker.weight, self._held.get(taker.island)) for taker in go.takers if go.merges)
        givers = [(weight, held) for weight, held in found if weight and held and held.go is go]
        if not any(held is trigger for _, held in givers):
            del trigger.batches[batch]
        elif all(batch in held.batches for _, held in givers):
            parts = [(weight, held.batches.pop(batch)) for weight, held in givers]
            self._sums[batch % len(self._sums)].put_nowait((go, batch, parts))


def _size(pieces: _Pieces) -> int:
    return sum(stored.size for _, stored in pieces)


def _read(pieces: _Pieces) -> list[TileData]:
    return [TileData(tile, stored.read(0, stored.size)) for tile, stored in pieces]
