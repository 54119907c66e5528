"""The link process's main loop: feeds events to the protocol core, and carries out its actions."""

import asyncio
import dataclasses
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Awaitable, Coroutine
from typing import Any

from msgspec.structs import replace

from skerry.errors import LinkError, SetupError
from skerry.link import commands, local, notes, wire
from skerry.link.allowance import Allowance
from skerry.link.announcer import Announcer, overview
from skerry.link.followers import Followers
from skerry.link.gradients import GradientRequest, GradientRouter
from skerry.link.joins import Joins
from skerry.link.mesh import OTHER_RUN, Mesh
from skerry.link.orders import Orders, Rank
from skerry.link.reads import Reads
from skerry.link.router import Router
from skerry.link.session import WINDOW, Delivery, Endpoint, Session
from skerry.link.specs import RunSpec
from skerry.link.wire import Stream
from skerry.log import log
from skerry.protocol import actions
from skerry.protocol.messages import Saved, Vitals
from skerry.protocol.node import Node
from skerry.protocol.rules import NEEDED_FACTOR, Rules
from skerry.protocol.state import Island, State
from skerry.protocol.status import Status

TEND_SECONDS = 0.25
REMINDER_SECONDS = 10.0
FAREWELL_SECONDS = 10.0

_OVERTAKING = (actions.Merge, actions.Apply, actions.Fetch, actions.Adopt, actions.Abandon)
_UNFROZEN = (
    "The other islands have gone on in a new run, which this island cannot join since it has unfrozen "
    "weights. Start it again."
)


class Driver:
    def __init__(self, start: local.Start, ranks: list[Rank]) -> None:
        run, trains = start.run, start.run_spec is not None
        name = run.name or (f"island-{run.index}" if trains else "relay" if start.relays else "coordinator")
        if trains and run.name is None and run.index is None:
            name = f"{socket.gethostname()[:64]}-{secrets.token_hex(3)}"
        traits = (start.shape, start.resumed, start.relays, start.saves, start.precision)
        me = Island(
            secrets.randbits(56) + 1,
            name,
            run.index,
            trains,
            *traits,
            position=start.position,
            deleted=start.deleted,
            max_rate=run.max_rate,
        )
        may_listen = not trains or run.index == 0
        rules = Rules(founds=run.size if may_listen else None, timeouts=start.timeouts)
        self.node = Node(me, rules, time.monotonic(), notes.load(start.folder))
        self.run_spec: RunSpec | None = None
        endpoint = self._endpoint = Endpoint(self._deliver, self.wake, allowance=Allowance(run.max_rate))
        self._start, self._ranks = start, ranks
        self._mesh = Mesh(self, endpoint, run, may_listen)
        self._orders = Orders(self.node, ranks)
        self._reads = Reads(self.node, endpoint, ranks, self._answer)
        self._router = Router(self.node, ranks, endpoint, self._reads)
        self._joins = Joins(self.node, start, self._orders, self._reads, self.wake)
        self._gradients = GradientRouter(self.node, endpoint.sessions, endpoint.spool, ranks, self.spawn)
        self._announcer = Announcer(self.node)
        self._followers = Followers(self.node, self._orders, endpoint, lambda: self.run_spec)
        endpoint.serve = self._reads.serve
        self._written: dict[int, list[Saved]] = defaultdict(list)
        self._progress = local.Progress(start.resumed, 0.0, 1.0, "training")
        self._heard_at: float | None = None
        """When the ranks last showed life. None until the island is a member."""
        self._woken = asyncio.Event()
        self._failure: BaseException | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._job: asyncio.Task[None] | None = None
        """The merge or the fetch that is under way."""
        self._hopeful_at = time.monotonic()
        self._remind_at = self._hopeful_at + 5
        self._ending_since: float | None = None
        self._clients = 0
        """Of commands that are being served."""

    async def run(self) -> None:
        """Returns when the run is over or this island has left it. Raises what ended it otherwise."""
        tend_at, loop = 0.0, asyncio.get_running_loop()
        loop.set_exception_handler(self._unhandled)
        if self._start.run_spec:
            self.adopt(self._start.run_spec)
        for job in (self._orders.run(), self._gradients.run(), *map(self._listen, range(len(self._ranks)))):
            self.spawn(job)
        await self._mesh.start()
        self.node.listening(time.monotonic())
        while self._failure is None and not self._over():
            self._woken.clear()
            if (now := time.monotonic()) >= tend_at:
                tend_at = now + TEND_SECONDS
                self._tend(now)
            for action in self.node.poll(now):
                self._perform(action)
            self._gradients.tend()
            alarm = loop.call_at(min(tend_at, self.node.wake), self.wake)
            await self._woken.wait()
            alarm.cancel()
        if self._failure:
            raise self._failure
        for rank in self._ranks[:1]:
            rank.tell(local.News(self.status()))
        await asyncio.wait_for(self._orders.sent(), FAREWELL_SECONDS)

    def wake(self) -> None:
        self._woken.set()

    def fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.wake()

    def spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.fail(error)

        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    def adopt(self, run_spec: RunSpec) -> None:
        node, self.run_spec = self.node, run_spec
        rules = dataclasses.replace(
            node.rules,
            fragments=run_spec.fragments,
            every=run_spec.every,
            adapts=run_spec.adapts,
            may_lead=run_spec.adapts and not run_spec.mostly_frozen(),
            lockstep=not run_spec.method.get("overlap"),
        )
        node.configure(rules)
        self._gradients.exact = bool(run_spec.method.get("gradients"))
        if not node.me.relays:
            self._make_room(run_spec.numel)
        if not (node.me.trains or node.me.relays):
            self._orders.give(local.Build(run_spec))

    async def visit(self, stream: Stream, hello: wire.Hello) -> None:
        """Serves a caller that is no island."""
        if hello.command:
            self._clients += 1
            try:
                await commands.serve(self.node, self.wake, stream, hello.command)
            finally:
                self._clients -= 1
                self.wake()
        elif hello.purpose == "follow":
            await self._followers.serve(stream)
        else:
            await stream.write(wire.greeting(wire.Hello("status", status=self.status())))

    def status(self) -> Status:
        waiting, run = self._gradients.waiting() or self.node.waiting(), self._start.run
        if self.node.state is None and not self._mesh.sessions and self.node.rules.founds is None:
            waiting = f"island 0 at {run.address} (GLOBAL_ADDR, GLOBAL_PORT): {self._mesh.obstacle}"
        elif self.node.absent() and self._mesh.obstacle == OTHER_RUN:
            waiting = f"{waiting}. At {run.address}, {OTHER_RUN}: restart this island to join that one"
        elif self._reads.progress:
            waiting = f"{waiting or 'the objects in `state`'} ({self._reads.progress})"
        return overview(self.node, waiting)

    def _make_room(self, values: int) -> None:
        usual = min(values // 2, self._endpoint.spool.room() // (2 * NEEDED_FACTOR))
        self.node.configure(dataclasses.replace(self.node.rules, history_bytes=(2 << 20) + usual))
        self._endpoint.limit = wire.MAX_MESSAGE + 8 * values

    def _deliver(self, session: Session, message: Delivery) -> Awaitable[None] | None:
        if not session.island.id:
            raise ValueError("a follower may only read")
        if isinstance(message, wire.Roster | wire.Forward):
            self._mesh.hear_relay(session, message)
        elif isinstance(message, wire.Gradients):
            self._gradients.receive(session.island.id, message)
        else:
            self.node.receive(session.island.id, message, time.monotonic())
            self.wake()
        return None

    async def _answer(self, key: wire.Key) -> bytes | None:
        return await (
            self._joins.answer(key) if isinstance(key, wire.JoinKey) else self._followers.answer(key)
        )

    async def _listen(self, rank: int) -> None:
        async for request in self._ranks[rank].requests():
            match request:
                case local.Routes():
                    self._router.reroute(request)
                    self._gradients.reroute(request)
                    self._make_room(sum(request.sizes))
                case local.Encoded() | local.Offered() | local.Merged():
                    self._router.receive(request)
                case local.Gradient() | local.Ready() | local.Summed():
                    self._gradients.request(request)
                case local.Progress():
                    self._note_progress(request)
                case local.Written(saved):
                    self._written[saved.index].append(saved)
                    if len(parts := self._written[saved.index]) == len(self._ranks):
                        self.node.saved(min(parts, key=lambda part: part.written))
                case local.Taken():
                    self._orders.taken(request)
                    self._followers.wake()
                case local.Fetched():
                    self._joins.fetched(request)
                case local.WantState():
                    self.spawn(self._joins.fetch_state())
                case local.Transfer(wire.Read() as read):
                    self.spawn(self._reads.read_for(rank, read))
                case local.Transfer(wire.Reply() as reply):
                    self._ranks[rank].replied(reply)
            if not isinstance(request, local.Encoded | local.Merged | local.Transfer | GradientRequest):
                self.wake()
        if not (self._orders.ended or self.node.condition.stage == "left"):
            raise LinkError(
                f"Rank {rank} of this island is gone, so the island leaves the run. That rank's log holds "
                "the cause. Restart the island to rejoin."
            )

    def _note_progress(self, progress: local.Progress) -> None:
        if (old := self.node.condition).stage != "left":
            farewell, metrics = progress.farewell or old.farewell, progress.metrics or old.metrics
            self._progress = progress
            self.node.tell(dataclasses.replace(old, stage=progress.stage, farewell=farewell, metrics=metrics))
        self._heard_at = self._heard_at and time.monotonic()

    def _unhandled(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if (
            "handle" in context
            and (error := context.get("exception"))
            and "grpc" not in repr(context["handle"])
        ):
            self.fail(error)

    def _tend(self, now: float) -> None:
        node, endpoint, progress, state = self.node, self._endpoint, self._progress, self.node.state
        trains, rules = node.me.trains, node.rules
        idle = 0.0 if progress.working else now - (self._heard_at or now)
        traffic = (endpoint.sent, endpoint.received)
        vitals = Vitals(progress.steps, progress.step_seconds, idle, progress.busy, *traffic)
        if not trains and state is None and not self._mesh.sessions:
            self.run_spec = None  # Whoever brought it has gone, so the next island may bring another.
        piled_up = self._orders.backlog > (wire.MAX_MESSAGE + endpoint.limit) // 2
        overfull = piled_up or self._router.stuck(2 * rules.timeouts.silence)
        node.tell(dataclasses.replace(node.condition, vitals=vitals, overfull=overfull))
        self._mesh.tend()
        status = self.status()
        if self._ranks and not self._ranks[0].behind:
            self._ranks[0].tell(local.News(status))
        if state and state.started and (self._heard_at or not trains):
            self._announcer.watch(now, stepped=bool(progress.step_seconds) or not trains)
            overdue = now - (self._orders.dismissed_at or now) > rules.timeouts.stop
            if overdue and node.me.name in state.evicted and node.condition.stage != "left":
                farewell = "it was evicted, and did not hand in its work in time"
                node.tell(dataclasses.replace(node.condition, stage="left", farewell=farewell))
        if self._heard_at if trains else state and state.started and self._mesh.sessions:
            self._hopeful_at = self._remind_at = now
        else:
            self._wait_to_start(now, status.waiting or "an island to connect")

    def _wait_to_start(self, now: float, waiting: str) -> None:
        limit = self._start.timeouts.start
        waited = now - max(self._hopeful_at, self._reads.moved_at)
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
        node, state, now = self.node, self.node.state, time.monotonic()
        if state is None or not (state.closed or self.node.condition.stage == "left"):
            return self.node.condition.stage == "left"
        if state.closed and node.me.trains and self.node.condition.stage != "left":
            return False  # The ranks may be far behind, and say when they are done.
        self._ending_since = self._ending_since or now
        waited = now - self._ending_since
        # A command's client, here or at another island, must hear how it ended.
        if self._clients or (state.stop_at and waited < 2 * TEND_SECONDS):
            return False
        if state.closed and self._followers.lingers():
            return False
        if not state.closed and node.me.id in state.members and waited < 3:
            return False
        return node.understood() or waited > FAREWELL_SECONDS

    def _perform(self, action: actions.Action) -> None:
        if self._job and isinstance(action, _OVERTAKING):
            self._job.cancel()
        match action:
            case actions.Send():
                if session := self._mesh.sessions.get(action.to):
                    session.send(action.message)
            case actions.Split():
                self._router.split(action)
                self.wake()
            case actions.Called():
                self._orders.give(local.Call(action.round))
            case actions.Merge():
                self._job = self.spawn(self._merge(action))
            case actions.Apply():
                self._orders.apply(action, lambda: self._router.deliver(action))
                self._announcer.committed(action)
                self._begin(action.after, bool(action.entry.change and action.entry.change.start))
            case actions.Fetch():
                self._job = self.spawn(self._joins.fetch(action))
            case actions.Adopt():
                self._reads.give_up()
                self._orders.adopt(action)
                if action.state:
                    self._begin(action.state, from_the_start=False)
            case actions.Abandon():
                self._abandon(action)
            case actions.Remember() if self._start.folder:
                notes.store(self._start.folder, action.witnesses)
            case actions.Refused():
                self.fail(SetupError(action.reason))
        if isinstance(action, actions.Apply | actions.Adopt | actions.Abandon):
            self._followers.wake()

    def _abandon(self, job: actions.Abandon) -> None:
        async def forget(taken: asyncio.Event) -> None:
            await taken.wait()
            self._router.forget()

        me = self.node.me
        outcome = "this island joins the others anew" if me.trains else f"the {me.name} begins a new run"
        log.warning("The run is given up at step %d, since %s. So %s.", job.state.clock, job.reason, outcome)
        self._mesh.hang_up()
        self._reads.give_up()
        if not me.trains:
            self.run_spec = None
        elif job.state.unfrozen:
            self.fail(LinkError(_UNFROZEN))
        if self._ranks:
            self.spawn(forget(self._orders.abandon()))

    async def _merge(self, job: actions.Merge) -> None:
        await self._orders.sent()  # The momentum must hold all earlier rounds.
        await self._router.merge(job)

    def _begin(self, state: State, from_the_start: bool) -> None:
        me = self.node.me
        if me.trains and self._heard_at is None and state.started and me.id in state.members:
            self._heard_at = time.monotonic()
            self.spawn(self._joins.begin(state, from_the_start))


_HELD = 2 * WINDOW
"""Large messages that may wait here, for all islands together. Past that, slow readers slow the senders."""


class Relay(Driver):
    """`skerry coordinator --relay`: a link with no ranks, which coordinates and forwards."""

    def __init__(self, start: local.Start) -> None:
        super().__init__(start, [])
        self._listed: list[Session] = []

    def _deliver(self, session: Session, message: Delivery) -> Awaitable[None] | None:
        if not isinstance(message, wire.Forward):
            return super()._deliver(session, message)
        sessions = self._endpoint.sessions
        if (target := sessions.get(message.peer)) is None:
            session.send(replace(message, frame=None))
            return None
        target.send(replace(message, peer=session.island.id), message.background)
        if len(message.frame or b"") > wire.SMALL and sum(one.backlog for one in sessions.values()) > _HELD:
            return asyncio.ensure_future(
                target.until(lambda one: one.backlog <= _HELD // len(sessions or [0]))
            )
        return None

    def _tend(self, now: float) -> None:
        super()._tend(now)
        if (sessions := list(self._endpoint.sessions.values())) != self._listed:
            self._listed = sessions
            for session in sessions:
                session.send(wire.Roster(list(self._endpoint.sessions)))

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.Apply():
                self._announcer.committed(action)
                self.node.applied(action.after.index, None)
            case actions.Adopt():
                self.node.applied(action.state.index if action.state else 0, None)
            case _:
                super()._perform(action)
