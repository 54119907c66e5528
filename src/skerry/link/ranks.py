"""The link process's dealings with its own island's ranks."""

import asyncio
import os
import secrets
import time
from typing import IO, TYPE_CHECKING

from msgspec.structs import replace

from skerry.compress.layout import Pieces, Recipe
from skerry.link import local, wire
from skerry.link.feed import Feed, Tell
from skerry.log import log
from skerry.protocol.actions import Split
from skerry.protocol.messages import Offer
from skerry.protocol.state import Id, State

if TYPE_CHECKING:
    from skerry.link.driver import Driver

LEND_SECONDS = 120.0
"""How long a joiner waits for a donor's ranks to reach the end of a step."""


class Ranks:
    def __init__(self, driver: "Driver", start: local.Start, recipe: Recipe, tell: Tell) -> None:
        self.feed = Feed(driver.node.view.me.id, start, recipe, driver.worker, tell)
        self.feed.on_first_rebase = lambda state: driver.spawn(self._begin(state))
        self.progress = local.Progress(start.resumed, 0.0, 1.0, "training", 0)
        self.heard_at: float | None = None
        """When the ranks last showed life. None until they have the run's weights."""
        self._driver, self._start, self._every = driver, start, recipe.every
        self._update: tuple[int, Pieces, IO[bytes] | None] | None = None
        self._borrows: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._begun = False
        self._loan: asyncio.Future[IO[bytes] | None] | None = None

    def request(self, request: local.Request, file: IO[bytes] | None) -> None:
        node = self._driver.node
        match request:
            case local.Update():
                self._update = (request.offer.round, request.pieces, file)
                self._driver.worker.run(
                    lambda replica: replace(request.offer, norm=replica.norm(request.pieces)), self._offer
                )
            case local.Progress():
                self.progress, node.stage = request, request.stage
                self.heard_at = self.heard_at and time.monotonic()
                self.feed.taken(request.taken)
            case local.WantExport():
                self.feed.export(request.aside)
            case local.WantRebase():
                self.feed.distrust()
            case local.Lent():
                if self._loan and not self._loan.done():
                    self._loan.set_result(file)
        self._driver.stir()

    def split(self, job: Split) -> None:
        if self._update is None or self._update[0] != job.round:
            return
        _, pieces, file = self._update

        def done(shares: list[bytes]) -> None:
            self._driver.node.split(job, shares)
            self._driver.stir()

        self._driver.worker.run(
            lambda replica: [_contents(file)] if file else replica.split(pieces, job.owners), done
        )

    async def lend(self) -> IO[bytes] | None:
        """This island's `state`, unless it is itself waiting for another's."""
        try:
            async with asyncio.timeout(LEND_SECONDS):
                if not self._start.has_state or (await asyncio.shield(self._borrows) and not self._begun):
                    return None
                if self._loan is None or self._loan.done():
                    self._loan = asyncio.get_running_loop().create_future()
                    self.feed.order(local.Lend())
                return await asyncio.shield(self._loan)
        except TimeoutError:
            return None

    def _offer(self, offer: Offer) -> None:
        self._driver.node.offer(offer)
        self._driver.stir()

    async def _begin(self, state: State) -> None:
        start, index = self._start, self._driver.node.view.me.index
        # Its own checkpoint serves an island better than another's state, unless it is over a round old.
        late = state.clock > start.resumed + (self._every if start.resumed else 0)
        self._borrows.set_result(late)
        self.heard_at = time.monotonic()
        file = await borrow(self._driver) if late and start.has_state else None
        if late and start.has_state and file is None:
            log.warning("No island could lend its `state`, so this island's optimizer goes on from its own.")
        positions = state.positions.get(index, ()) if index is not None else ()
        resumed = state.resumed if self.feed.from_the_start else start.resumed
        self._begun = True
        self.feed.order(local.Begin(late, resumed, positions, file is not None), file)


async def borrow(driver: "Driver", asker: Id | None = None) -> IO[bytes] | None:
    """Another island's `state`. A coordinator without ranks fetches it for an `asker` that sees no other."""
    view = driver.node.view
    peers = [peer for id, peer in view.peers.items() if id not in (view.me.id, asker)]
    for peer in sorted(peers, key=lambda peer: (not peer.island.trains, -peer.vitals.steps)):
        if peer.island.trains or asker is None:
            ask = wire.Ask(secrets.randbits(62), "state", [])
            if file := await driver.parcels.fetch(peer.island.id, ask, 2 * view.rules.timeouts.silence):
                return file
    return None


def _contents(file: IO[bytes]) -> bytes:
    file.seek(0, os.SEEK_SET)
    return file.read()
