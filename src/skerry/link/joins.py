"""The link's side of a join: finding a donor for this island's ranks, and being one."""

import asyncio
from collections.abc import Callable

import msgspec

from skerry.link import local, wire
from skerry.link.orders import Orders
from skerry.link.reads import QUIET_SECONDS, Reads
from skerry.log import log
from skerry.protocol.actions import Fetch
from skerry.protocol.node import Node
from skerry.protocol.state import Id, State

RETRY_SECONDS = 0.25


class _Weights(msgspec.Struct):
    """What a donor has. It has no state if the run is about to start from its weights."""

    state: State | None
    frozen_from: Id
    """A coordinator that does not train keeps only the hashes of frozen weights."""


class Joins:
    def __init__(
        self, node: Node, start: local.Start, orders: Orders, reads: Reads, wake: Callable[[], None]
    ) -> None:
        self._node, self._start, self._wake = node, start, wake
        self._orders, self._reads = orders, reads
        self._serial, self._donor = 0, 0
        self._fetched: asyncio.Future[bool] | None = None
        self._needs_state: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._begun = asyncio.Event()

    async def fetch(self, job: Fetch) -> None:
        """Has the ranks fetch a donor's weights. Is cancelled when the core chooses another."""
        self._reads.give_up()
        if job.state_only:
            return await self._fetch_state(job.donor)
        while (weights := await self._offer_of(job.donor)) is None:
            await asyncio.sleep(RETRY_SECONDS)
        state, me = weights.state, self._node.me.id
        self._serial += 1
        self._fetched = asyncio.get_running_loop().create_future()
        rounds = (state.round, state.last_round(me), state.restored_at) if state else (0, 0, 0)
        rest = (job.repair, state.unfrozen if state else (), state.last_scale(me) if state else 1.0)
        self._orders.give(local.Fetch(self._serial, job.donor, weights.frozen_from, *rounds, *rest))
        if await self._fetched:
            self._donor = job.donor
            self._node.fetched(job.donor, state)
        else:
            await asyncio.sleep(4 * RETRY_SECONDS)
            self._node.fetch_failed(job.donor)
        self._wake()

    def fetched(self, news: local.Fetched) -> None:
        if news.serial == self._serial and self._fetched and not self._fetched.done():
            self._fetched.set_result(news.whole)

    async def begin(self, state: State, from_the_start: bool) -> None:
        start, node = self._start, self._node
        # Its own checkpoint serves an island better than another's state, unless it is over a round old.
        every = node.rules.every
        overruled = start.position.foreign(state.position) or start.resumed > state.clock + every
        late = overruled or state.clock > start.resumed + (every if start.resumed else 0)
        self._needs_state.set_result(late)
        donor = await self._find_state_donor(state) if late and start.has_state else None
        positions = state.positions.get(node.me.index, ()) if node.me.index is not None else ()
        resumed = state.resumed if from_the_start else 0 if overruled else start.resumed
        under_way = not from_the_start and state.clock > state.resumed + every
        await self._orders.give(local.Begin(late, resumed, positions, donor, overruled, under_way)).wait()
        self._begun.set()

    async def fetch_state(self) -> None:
        """The island whose state the run went back to is asked first."""
        if (state := self._node.state) and (donor := await self._find_state_donor(state, state.origin)):
            self._orders.give(local.FetchState(donor))

    async def answer(self, key: wire.JoinKey) -> bytes | None:
        """Answers a joiner that asks for the weights, the objects in `state`, or the run's state alone."""
        if isinstance(key, wire.PutOutState):
            return b"" if await self._serve_state() else None
        node, orders = self._node, self._orders
        if isinstance(key, wire.RunState):
            return msgspec.msgpack.encode(node.state) if node.state else None
        if self._node.fetching or not orders.whole or orders.abandoning or (node.state and not orders.state):
            return None
        members = [id for id in orders.state.trainers if id in node.peers] if orders.state else []
        others = [id for id in members if id != key.joiner]
        frozen_from = node.me.id if node.me.trains else next(iter(others), self._donor)
        return msgspec.msgpack.encode(_Weights(orders.state, frozen_from))

    async def _fetch_state(self, donor: Id) -> None:
        while (data := (await self._reads.read(donor, wire.RunState())).data) is None:
            await asyncio.sleep(RETRY_SECONDS)
        self._node.fetched(donor, msgspec.msgpack.decode(data, type=State))
        self._wake()

    async def _offer_of(self, donor: Id) -> _Weights | None:
        """None until the donor's ranks have caught up with this node."""
        if (data := (await self._reads.read(donor, wire.WhichWeights(self._node.me.id))).data) is None:
            return None
        weights, mine = msgspec.msgpack.decode(data, type=_Weights), self._node.state
        return None if mine and (weights.state is None or weights.state.index < mine.index) else weights

    async def _find_state_donor(self, state: State, first: Id = 0) -> Id | None:
        node = self._node
        steps = {id: peer.vitals.steps for id, peer in node.peers.items()}
        for id in sorted(state.trainers, key=lambda id: (id != first, -steps.get(id, -1))):
            if id != node.me.id and (await self._reads.read(id, wire.PutOutState())).data is not None:
                return id
        log.warning("No island could give its `state`, so this island's optimizer goes on from its own.")
        return None

    async def _serve_state(self) -> bool:
        """Whether the ranks have put out their `state`. An island that waits for another's has none."""
        try:
            async with asyncio.timeout(QUIET_SECONDS):
                if not self._start.has_state or (
                    await asyncio.shield(self._needs_state) and not self._begun.is_set()
                ):
                    return False
                return await self._orders.give(local.ServeState()).wait()
        except TimeoutError:
            return False
