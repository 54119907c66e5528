"""What a link does for a `Follower` or `skerry pull`. They read the log like an island, and never vote."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

import msgspec
import xxhash
from msgspec import Struct

from skerry.link import wire
from skerry.link.orders import Orders
from skerry.link.payloads import Tiles
from skerry.link.session import Endpoint, Session
from skerry.link.specs import RunSpec
from skerry.protocol.node import Node
from skerry.protocol.rules import BEAT
from skerry.protocol.state import Count, Id, Island, State, Text

MAX_ROUNDS = 256
"""That one reply tells of."""
KEPT_SECONDS = 900.0
"""How long rounds are kept for a follower that has fallen silent."""

_WAIT_SECONDS, _ACTIVE_SECONDS = 1.0, 4.0
_LINGER, _LINGER_SHARE = 5.0, 0.01
"""An ended run waits for followers that are still reading: so many seconds, and this share of its length."""
_EARLIER_HASHES = 4
"""A round's hash is known only once the ranks have applied it, when a follower may have moved on."""
_CHUNK = 64 << 10
"""Small, so that a follower on a slow link can tell it from a dead one."""


class Members(Struct, frozen=True, array_like=True):
    with_weights: tuple[Id, ...]
    addresses: tuple[Text, ...]
    """Of those that accept connections."""


class Outline(Struct, frozen=True, array_like=True):
    """Holds until the run loads other weights, or unfreezes some."""

    run: Text
    restored_at: Count
    run_spec: RunSpec
    unfrozen: tuple[Count, ...]


class News(Struct, frozen=True, array_like=True):
    run: Text
    restored_at: Count
    round: Count
    """The last that has committed."""
    closed: bool
    first: Count
    """The outer steps of all later rounds are kept."""
    applied: Count | None
    """The round that the island's shared weights have reached. None while it has none to give."""
    crowded: bool
    """The steps that are kept for this follower fill half the room."""
    members: int
    """Changes when they do."""
    clocks: list[Count]
    """The step that all weights have reached, after the round that was asked about and each later one."""
    hashes: dict[Count, int]
    """Of the shared weights, after some rounds near that one."""


class Followers:
    def __init__(
        self, node: Node, orders: Orders, endpoint: Endpoint, run_spec: Callable[[], RunSpec | None]
    ) -> None:
        self._node, self._orders, self._endpoint, self._run_spec = node, orders, endpoint, run_spec
        self._sessions: set[Session] = set()
        self._changed = asyncio.Event()
        self._asked_at: dict[Id, float] = {}
        self._born, self._linger_until = time.monotonic(), math.inf

    async def serve(self, stream: wire.Stream) -> None:
        await stream.write(wire.greeting(wire.Hello("follow")))
        self._sessions.add(session := Session(Island(0, "a follower"), 0, self._endpoint, _CHUNK))
        carrying = asyncio.create_task(session.carry(stream, bulk=False))
        try:
            while not carrying.done() and time.monotonic() - session.heard_at < KEPT_SECONDS:
                session.send(wire.NOTHING)  # It shows life, while another island keeps the follower waiting.
                await asyncio.wait([carrying], timeout=BEAT)
        finally:
            session.close("it has gone")
            self._sessions.remove(session)

    def lingers(self) -> bool:
        """To be asked once the run has ended: whether the process should stay for a follower."""
        now = time.monotonic()
        limit = min(wire.LONGEST_LINGER, _LINGER + _LINGER_SHARE * (now - self._born))
        self._linger_until = min(self._linger_until, now + limit)
        moments = [*self._asked_at.values(), *(max(one.heard_at, one.moved_at) for one in self._sessions)]
        return now < min(self._linger_until, max(moments, default=-math.inf) + _ACTIVE_SECONDS)

    def wake(self) -> None:
        """The run has moved, or the ranks have applied another round."""
        self._changed.set()
        self._changed.clear()

    async def answer(self, key: wire.Key) -> bytes | None:
        if isinstance(key, wire.WhatIsNew) and key.wait:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._something_after(key.after), _WAIT_SECONDS)
        # A relay keeps no steps, but knows whom to ask.
        state = self._node.state if isinstance(key, wire.WhoIsThere) or not self._node.me.relays else None
        reply = self._reply(key, state) if state else None
        return None if reply is None else msgspec.msgpack.encode(reply)

    def _reply(self, key: wire.Key, state: State) -> object:
        history = self._node.log
        match key:
            case wire.WhoIsThere():
                return self._members(state)
            case wire.WhatModel():
                run_spec = self._run_spec()
                return run_spec and Outline(state.run, state.restored_at, run_spec, state.unfrozen)
            case wire.WhatIsNew():
                return self._news(key, state)
            case wire.StepTiles() if history.first < key.round <= state.round:
                if key.follower in history.followers:
                    self._keep(key.follower, history.followers[key.follower][0])
                parts = (part for part in history.rounds[key.round].parts if isinstance(part, Tiles))
                return [piece for part in parts for piece in part.pieces(dict.fromkeys(key.tiles))]
            case wire.Done():
                self._node.unfollow(key.follower)
                self._asked_at.pop(key.follower, None)
                return True
        return None

    def _keep(self, follower: Id, after: int) -> None:
        self._node.follow(follower, after, (now := time.monotonic()) + KEPT_SECONDS)
        followers = self._node.log.followers
        self._asked_at = {id: at for id, at in self._asked_at.items() if id in followers} | {follower: now}

    def _members(self, state: State) -> Members:
        """This node comes first, since its replies cross no other link."""
        members = [id for id, member in state.members.items() if not member.island.relays]
        members.sort(key=lambda id: id != self._node.me.id)
        return Members(tuple(members), tuple(m.address for m in state.members.values() if m.address))

    def _news(self, key: wire.WhatIsNew, state: State) -> News:
        history, applied, rounds = self._node.log, self._applied(), range(0)
        kept, after = history.rounds, applied if key.after is None else key.after
        if after is not None:
            self._keep(key.follower, after)
            if after in kept:
                rounds = range(after, min(state.round + 1, after + MAX_ROUNDS))
        near = (round for round in range(rounds.start - _EARLIER_HASHES, rounds.stop) if round in kept)
        return News(
            state.run,
            state.restored_at,
            state.round,
            state.closed,
            history.first,
            applied,
            history.crowded(rounds.start),
            xxhash.xxh32_intdigest(msgspec.msgpack.encode(self._members(state))),
            [kept[round].clock for round in rounds],
            {round: value for round in near if (value := kept[round].hash) is not None},
        )

    def _applied(self) -> int | None:
        state, whole = self._orders.state, self._orders.whole and not self._node.fetching
        return state.round if state and whole and state.round in self._node.log.rounds else None

    async def _something_after(self, round: int | None) -> None:
        while (state := self._node.state) and state.round == round:
            if state.closed and self._applied() == round:
                return
            await self._changed.wait()
