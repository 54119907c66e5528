"""Moves a round's tiles between the ranks and the core, without reading them.

Ranks' pieces become one share for each owner. Shares go tile by tile to the ranks that merge them, as they
arrive, and the results become this island's part. A committed step goes to the ranks that its tiles concern.
"""

import asyncio
import contextlib
import functools
import heapq
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator

from msgspec.structs import replace

from skerry.errors import LinkError
from skerry.link import local, wire
from skerry.link.orders import Rank
from skerry.link.payloads import HEADER, Stored, Tiles, record
from skerry.link.reads import Reads
from skerry.link.session import Endpoint
from skerry.protocol import actions
from skerry.protocol.messages import Offer
from skerry.protocol.node import Node
from skerry.protocol.state import Entry, Key, State

MERGE_BYTES = 8 << 20
"""A message to a merging rank takes islands' updates of a tile until it is this large."""
_QUEUED_BYTES = 48 << 20
"""That may wait for all the ranks together."""


def owners_of(sizes: list[int], owners: int) -> list[int]:
    """Which owner merges each tile: balanced over the whole model, and so spread within each fragment.

    The first owner gets the least, since it is usually the coordinator, which has other things to send.
    """
    loads, slots = [(0, slot) for slot in range(owners)], [0] * len(sizes)
    for tile in sorted(range(len(sizes)), key=lambda tile: -sizes[tile]):
        load, slots[tile] = loads[0]
        heapq.heapreplace(loads, (load + sizes[tile], slots[tile]))
    places = {slot: place for place, (_, slot) in enumerate(sorted(loads))}
    return [places[slot] for slot in slots]


class Router:
    def __init__(self, node: Node, ranks: list[Rank], endpoint: Endpoint, reads: Reads) -> None:
        self._node, self._ranks, self._reads = node, ranks, reads
        self._spool, self._wake = endpoint.spool, endpoint.wake
        self.reroute(local.Routes([], [], []))
        self._pieces: dict[int, list[tuple[int, Stored]]] = defaultdict(list)
        """This island's update for each round, by tile."""
        self._offers: dict[int, list[Offer]] = defaultdict(list)
        self._merging: Key | None = None
        self._merged: asyncio.Queue[local.Merged] = asyncio.Queue()
        self._owed: dict[int, tuple[int, float]] = {}
        """For each tile that is being merged: by which rank, and since when."""

    def reroute(self, routes: local.Routes) -> None:
        self._routes, self._slots = routes, functools.lru_cache(4)(functools.partial(owners_of, routes.sizes))

    def forget(self) -> None:
        """The updates of a run that the island has left."""
        self._pieces.clear()
        self._offers.clear()

    def receive(self, request: local.Encoded | local.Offered | local.Merged) -> None:
        match request:
            case local.Encoded():
                self._pieces[request.round].append(
                    (request.piece.tile, self._spool.keep(record(request.piece)))
                )
            case local.Offered(offer):
                self._offers[offer.round].append(offer)
                if len(self._offers[offer.round]) == len(self._ranks):
                    self._node.offer(_total(self._offers.pop(offer.round)))
            case local.Merged():
                self._owed.pop(request.piece.tile, None)
                if request.key == self._merging:
                    self._merged.put_nowait(request)

    def stuck(self, seconds: float) -> bool:
        """Whether a rank has owed a tile for that long without a word, as a stopped process would."""
        now = time.monotonic()
        return any(now - max(since, self._ranks[r].heard_at) > seconds for r, since in self._owed.values())

    def split(self, job: actions.Split) -> None:
        shares, slots = [list[Stored]() for _ in range(job.owners)], self._slots(job.owners)
        for tile, stored in sorted(self._pieces[job.round], key=lambda piece: piece[0]):
            shares[slots[tile]].append(stored)
        self._node.split(job, [Tiles.of(share) for share in shares])

    async def merge(self, job: actions.Merge) -> None:
        """Is cancelled if the proposal is overtaken."""
        assert job.entry.round is not None
        work, part = job.entry.round.work, Tiles()
        self._merging, self._merged = job.entry.key, asyncio.Queue()
        dealing, done = asyncio.create_task(self._deal(job)), 0
        dealing.add_done_callback(lambda _, queue=self._merged: queue.put_nowait(None))  # type: ignore[misc]
        try:
            while not dealing.done() or done < dealing.result():
                if (merged := await self._merged.get()) is None:
                    continue
                if merged.fault:
                    raise _Unusable(*merged.fault)
                done, announced = done + 1, part.has(0)
                part.append(self._spool.keep(record(merged.piece)))
                if part.has(0) and not announced:
                    self._publish(job, part)
            announced = part.has(0)
            part.end()
            if not announced:
                self._publish(job, part)
        except _Unusable as error:
            place, reason = error.args
            why = f"its update was malformed ({reason[:200]})"
            self._node.unusable(job.before.round + 1, work[place].island, why)
        finally:
            dealing.cancel()
            self._wake()

    async def deliver(self, job: actions.Apply) -> None:
        """Sends a committed step's tiles to the ranks that hold a part of them, or their momentum."""
        for round in [round for round in self._pieces if round <= job.after.round]:
            del self._pieces[round]
        facts = _facts(job.before, job.entry) if job.parts else None
        for part in job.parts:
            assert isinstance(part, Tiles) and facts
            try:
                if max(part.places, default=-1) >= len(self._routes.sizes):
                    raise ValueError(f"the model lacks tile {max(part.places)}")
            except ValueError as error:
                raise LinkError(f"An owner sent a malformed step: {error}.") from error
            for piece in part.pieces(part.places):
                for rank in {self._routes.mergers[piece.tile], *self._routes.holders[piece.tile]}:
                    await self._send(rank, local.Stepped(facts, piece))

    def _publish(self, job: actions.Merge, part: Tiles) -> None:
        self._node.merged(job.entry.key, part)
        self._wake()

    async def _send(self, rank: int, notice: local.Notice) -> None:
        while sum(one.queued for one in self._ranks) > _QUEUED_BYTES:
            await max(self._ranks, key=lambda one: one.queued).drain()
        await self._ranks[rank].send(notice)

    async def _deal(self, job: actions.Merge) -> int:
        """Reads each tile from one island after another, for its merging rank. Returns their number."""
        assert job.entry.round is not None
        slots, work = self._slots(len(job.before.owners)), job.entry.round.work
        facts, scales = _facts(job.before, job.entry), job.entry.round.scales()
        last, count, total = -1, 0, sum(one.weight for one in work)
        async with contextlib.AsyncExitStack() as stack:
            readers = []
            for place, (one, share) in enumerate(zip(work, job.shares, strict=True)):
                assert isinstance(share, Tiles)
                frames = contextlib.aclosing(self._reads.share(one.island, share))
                readers.append(_ShareReader(place, await stack.enter_async_context(frames)))
            for reader in readers:
                await reader.advance()
            while heads := [(reader.tile, reader.place) for reader in readers if reader.tile is not None]:
                tile, place = min(heads)
                if not last < tile < len(slots) or slots[tile] != job.slot:
                    raise _Unusable(place, f"tile {tile} is out of place")
                updates, size, last, count = [], 0, tile, count + 1
                for one, reader in zip(work, readers, strict=True):
                    updates.append((one.weight, pieces := await reader.take(tile)))
                    size, more = size + sum(map(len, pieces)), reader is not readers[-1]
                    if size > MERGE_BYTES or not more:
                        first = reader.place + 1 - len(updates)
                        await self._hand_over(local.Merge(facts, tile, updates, scales, first, total, more))
                        updates, size, pieces = [], 0, []
        return count

    async def _hand_over(self, job: local.Merge) -> None:
        rank, sent = self._routes.mergers[job.tile], False
        self._owed[job.tile] = (rank, time.monotonic())
        try:
            await self._send(rank, job)
            sent = True
        finally:
            if job.more or not sent:
                self._owed.pop(job.tile, None)


class _Unusable(Exception):
    """The place of an update in the round's work, and what is wrong with it."""


class _ShareReader:
    """Goes through a share, whose tiles are in rising order."""

    def __init__(self, place: int, frames: AsyncIterator[memoryview]) -> None:
        self.place = place
        self.tile: int | None = None
        """The next, or None after the last."""
        self._frames, self._left, self._size = frames, memoryview(b""), 0

    async def advance(self) -> None:
        self.tile, self._left = None, self._left or await anext(self._frames, self._left)
        if self._left:
            self.tile, self._size = HEADER.unpack(await self._read(HEADER.size))

    async def take(self, tile: int) -> list[memoryview]:
        pieces, room = [], wire.MAX_MESSAGE
        while self.tile == tile:
            if (room := room - self._size - HEADER.size) < 0:
                raise _Unusable(self.place, f"tile {tile} is too large")
            pieces.append(await self._read(self._size))
            await self.advance()
        return pieces

    async def _read(self, size: int) -> memoryview:
        found = []
        while size > len(self._left):
            found.append(self._left)
            size -= len(self._left)
            if (frame := await anext(self._frames, None)) is None:
                raise _Unusable(self.place, "it ends within a tile")
            self._left = frame
        last, self._left = self._left[:size], self._left[size:]
        return memoryview(b"".join([*found, last])) if found else last


def _total(offers: list[Offer]) -> Offer:
    """The island's offer, from each rank's."""
    return replace(
        offers[0],
        weight=max(1, sum(offer.weight for offer in offers)) if offers[0].steps else 0,
        norm=math.hypot(*(offer.norm for offer in offers)),
        weights=math.hypot(*(offer.weights for offer in offers)),
        growth=max(offer.growth for offer in offers),
        costs=max((offer.costs for offer in offers), key=lambda costs: costs.step),
    )


def _facts(before: State, entry: Entry) -> local.Facts:
    assert entry.round is not None
    round = entry.round
    islands = (len(round.work), len(before.trainers))
    return local.Facts(
        entry.key,
        before.round + 1,
        round.clock,
        *islands,
        round.last,
        before.schedule,
        round.idle_weight,
        round.plain,
        round.leader is not None,
    )
