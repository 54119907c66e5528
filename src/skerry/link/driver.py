"""The link process's main loop: feeds events to the protocol core, and carries out its actions."""

import asyncio
import dataclasses
import logging
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from typing import IO, TYPE_CHECKING, Any

from skerry.compress.layout import Pieces, Recipe
from skerry.errors import LinkError, SetupError
from skerry.link import local, wire
from skerry.link.mesh import Mesh
from skerry.link.overview import overview
from skerry.link.parcels import Parcels
from skerry.link.ranks import Ranks, borrow
from skerry.link.session import Session
from skerry.link.worker import Worker
from skerry.log import log
from skerry.protocol import actions
from skerry.protocol.messages import Vitals
from skerry.protocol.node import Node
from skerry.protocol.state import Id, Island, State
from skerry.protocol.status import Status
from skerry.protocol.view import Rules

if TYPE_CHECKING:
    from skerry.link.replica import Replica

TEND_SECONDS = 0.25
REMINDER_SECONDS = 10.0
FAREWELL_SECONDS = 10.0


class Driver:
    def __init__(self, start: local.Start, tell: Callable[[local.Notice, IO[bytes] | None], None]) -> None:
        run, trains = start.run, start.recipe is not None
        name = run.name or ("coordinator" if not trains else f"island-{run.index}")
        if trains and run.name is None and run.index is None:
            name = f"{socket.gethostname()[:64]}-{secrets.token_hex(3)}"
        me = Island(secrets.randbits(56) + 1, name, run.index, trains, start.shape, start.resumed)
        front = not trains or run.index == 0
        self.node = Node(
            me, Rules(founds=run.size if front else None, timeouts=start.timeouts), time.monotonic()
        )
        self.recipe: Recipe | None = None
        self.worker = Worker(self.fail)
        self.mesh = Mesh(self, run, front)
        self.parcels = Parcels(self.mesh.sessions, self._make_parcel)
        self.ranks = Ranks(self, start, start.recipe, tell) if start.recipe else None
        self._start, self._tell = start, tell
        self._stirred = asyncio.Event()
        self._failure: BaseException | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._learning: asyncio.Task[None] | None = None
        self._applied: State | None = None
        self._hopeful_at = time.monotonic()
        self._remind_at = self._hopeful_at + 5
        self._ending_since: float | None = None

    async def run(self, weights: IO[bytes] | None) -> None:
        """Returns when the run is over or this island has left it. Raises what ended it otherwise."""
        asyncio.get_running_loop().set_exception_handler(self._unhandled)
        await self.mesh.start()
        self.node.view.born = time.monotonic()
        if self._start.recipe and self.ranks and weights:
            self.adopt(self._start.recipe)
            self.ranks.feed.load(weights)
        tend_at, loop = 0.0, asyncio.get_running_loop()
        while self._failure is None and not self._over():
            self._stirred.clear()
            if (now := time.monotonic()) >= tend_at:
                tend_at = now + TEND_SECONDS
                self._tend(now)
            for action in self.node.poll(now):
                self._perform(action)
            alarm = loop.call_at(min(tend_at, self.node.view.wake), self.stir)
            await self._stirred.wait()
            alarm.cancel()
        if self._failure:
            raise self._failure
        self._tend(time.monotonic())
        self._tell(local.End(closed=False), None)

    def request(self, request: local.Request, file: IO[bytes] | None) -> None:
        if self.ranks:
            self.ranks.request(request, file)

    def stir(self) -> None:
        self._stirred.set()

    def fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.stir()

    def spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.fail(error)

        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    def adopt(self, recipe: Recipe) -> None:
        view, self.recipe = self.node.view, recipe
        view.rules = dataclasses.replace(
            view.rules,
            fragments=len(recipe.fragments()),
            lockstep=not recipe.method.overlap,
            history_bytes=(2 << 20) + recipe.numel // 2,
        )
        self.worker.prepare(recipe)

    def deliver(self, session: Session, message: wire.Traffic) -> None:
        if isinstance(message, wire.ParcelMessage):
            self.parcels.receive(session, message)
        else:
            self.node.receive(session.island.id, message, time.monotonic())
            self.stir()

    def status(self) -> Status:
        waiting, run = self.node.waiting(), self._start.run
        if self.node.state is None and not self.mesh.sessions and self.node.view.rules.founds is None:
            waiting = f"island 0 at {run.address} (GLOBAL_ADDR, GLOBAL_PORT): {self.mesh.obstacle}"
        elif self.parcels.progress:
            waiting = f"{waiting or 'the objects in `state`'} ({self.parcels.progress})"
        return overview(self.node, waiting)

    def _unhandled(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if (
            "handle" in context
            and (error := context.get("exception"))
            and "grpc" not in repr(context["handle"])
        ):
            self.fail(error)

    def _tend(self, now: float) -> None:
        ranks, meter, state = self.ranks, self.mesh.meter, self.node.state
        vitals = Vitals(sent_bytes=meter.sent, received_bytes=meter.received)
        if ranks:
            steps, pace, busy = ranks.progress.steps, ranks.progress.step_seconds, ranks.progress.busy
            vitals = Vitals(steps, pace, now - (ranks.heard_at or now), busy, meter.sent, meter.received)
        elif state is None and not self.mesh.sessions:
            self.recipe = None  # Whoever brought it has gone, so the next island may bring another.
        self.node.view.own.vitals = vitals
        self.mesh.tend()
        self.parcels.tend()
        status = self.status()
        self._tell(local.News(status), None)
        if ranks.heard_at if ranks else state and state.started and self.mesh.sessions:
            self._hopeful_at = self._remind_at = now
        else:
            self._wait_to_start(now, status.waiting or "an island to connect")

    def _wait_to_start(self, now: float, waiting: str) -> None:
        limit = self._start.timeouts.start
        waited = now - max(self._hopeful_at, self.parcels.moved_at)
        if waited > limit:
            self.fail(
                LinkError(
                    f"Gave up after {limit:g} s of waiting for {waiting}. Check that the other islands run, "
                    f"that one has GLOBAL_RANK=0, and that port {self._start.run.port} is open on its host; "
                    "`skerry doctor` tests the way there. To wait longer, set SKERRY_START_TIMEOUT."
                )
            )
        elif now > self._remind_at + 1:
            self._remind_at = now + (REMINDER_SECONDS if waited < 600 else 300)
            log.info(
                "Waiting for %s. Giving up in %.0f s (the deadline is %g s).", waiting, limit - waited, limit
            )

    def _over(self) -> bool:
        """Whether the process may end: its part is done, and its peers know all that it knows."""
        state, view, now = self._applied, self.node.view, time.monotonic()
        if state is None or not (state.closed or self.node.stage == "left"):
            return False
        self._ending_since = self._ending_since or now
        if state.closed and self.ranks and self.node.stage != "left":
            return False  # The ranks may still want an export, and say when they are done.
        waited = now - self._ending_since
        if not state.closed and view.me.id in state.members and waited < 3:
            return False
        informed = all(peer.index >= state.index for peer in view.peers.values() if peer.run == state.run)
        return informed or waited > FAREWELL_SECONDS

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.Send():
                if session := self.mesh.sessions.get(action.to):
                    session.send(wire.encode(action.message))
            case actions.Split():
                if self.ranks:
                    self.ranks.split(action)
            case actions.Called():
                if self.ranks:
                    self.ranks.feed.order(local.Call(action.round))
            case actions.Merge():
                self.worker.run(
                    lambda replica: _merge(replica, action), lambda part: self._merged(action, part)
                )
            case actions.Apply():
                self.worker.run(
                    lambda replica: self._apply(replica, action), lambda r: self._took(action, *r)
                )
            case actions.Learn():
                if self._learning:
                    self._learning.cancel()
                self._learning = self.spawn(self._learn(action.donor))
            case actions.Founded():
                self._install(action.state, None)
            case actions.Refused():
                self.fail(SetupError(action.reason))

    def _merged(self, job: actions.Merge, part: bytes | local.UnusableShare) -> None:
        if isinstance(part, bytes):
            self.node.merged(job.entry.key, part)
        else:
            self.node.unusable(job.before.round + 1, part.island, str(part))
        self.stir()

    def _apply(self, replica: "Replica", job: actions.Apply) -> tuple[Pieces, dict[int, bytes], bytes]:
        steps = replica.apply(job)
        return steps, self.ranks.feed.hashes(replica, job) if self.ranks else {}, replica.digest

    def _took(self, job: actions.Apply, steps: Pieces, hashes: dict[int, bytes], digest: bytes) -> None:
        self._applied = job.after
        self.node.applied(job.entry.index, digest)
        for event in job.events:
            text = {
                "joined": f"{event.island} joined ({event.reason}).",
                "left": f"{event.island} left: {event.reason}.",
                "reset": f"{event.island} was left out of round {event.round}, and reset to the shared "
                f"weights: {event.reason}.",
                "coordinator": f"{event.island} is now the coordinator: it {event.reason}.",
            }[event.kind]
            log.log(logging.WARNING if event.kind in ("left", "reset") else logging.INFO, "%s", text)
        if self.ranks:
            self.ranks.feed.applied(job, steps, hashes)
        self.stir()

    async def _learn(self, donor: Id) -> None:
        known = await self.worker.run(lambda replica: replica.rehash())
        while (
            file := await self.parcels.fetch(donor, wire.Ask(secrets.randbits(62), "weights", known))
        ) is None:
            await asyncio.sleep(1)
        state = await self.worker.run(lambda replica: replica.state_in(file))
        if self.node.learnt(donor, state):
            self._install(state, file)
        self.stir()

    def _install(self, state: State | None, file: IO[bytes] | None) -> None:
        def install(replica: "Replica") -> bytes:
            replica.state = state
            if file:
                replica.load(file)
            return replica.digest

        def installed(digest: bytes) -> None:
            if state:
                self._applied = state
                self.node.applied(state.index, digest)
                if self.ranks:
                    self.ranks.feed.replaced(state)
            self.stir()

        self.worker.run(install, installed)

    async def _make_parcel(self, asker: Id, ask: wire.Ask) -> IO[bytes] | None:
        if ask.kind == "state":
            return await (self.ranks.lend() if self.ranks else borrow(self, asker))

        def export(replica: "Replica") -> tuple[IO[bytes], State | None, bytes]:
            return replica.export(("shared", "momentum"), ask.known), replica.state, replica.digest

        def rehashed(result: tuple[IO[bytes], State | None, bytes]) -> None:
            if result[1]:
                self.node.applied(result[1].index, result[2])

        return (await self.worker.run(export, rehashed))[0] if self.recipe else None


def _merge(replica: "Replica", job: actions.Merge) -> bytes | local.UnusableShare:
    try:
        return replica.merge(job)
    except local.UnusableShare as error:
        return error
