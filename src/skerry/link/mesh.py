"""Keeps one session with every island that this one can reach, or be reached by."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Coroutine
from typing import Any, Protocol

from skerry.errors import Error, SetupError
from skerry.link import wire
from skerry.link.run import Run, is_loopback, join_address
from skerry.link.session import Endpoint, Session, Tunnel
from skerry.link.specs import RunSpec
from skerry.link.streams import GREETING_SECONDS, Listener, dial
from skerry.link.wire import Broken, Stream
from skerry.log import log
from skerry.protocol.node import Node
from skerry.protocol.state import Id, Island

REDIAL = 0.5
MAX_LANES = 8
VALUES_A_LANE = 500_000
RELAYED_LANES = 4
"""Of an island to the relay, which carry all its tunnels. Each takes a window of the relay's memory."""
RELAY_WINDOW = 2 << 20
_SPEC_SECONDS = 120.0
"""The answer to a list of tensors begins once all of that has crossed the link."""
OTHER_RUN = "another run, or an island with another model, answers"


class LinkProcess(Protocol):
    """What the mesh needs of the process around it."""

    node: Node
    run_spec: RunSpec | None

    def adopt(self, run_spec: RunSpec) -> None: ...
    def wake(self) -> None: ...
    async def visit(self, stream: Stream, hello: wire.Hello) -> None: ...
    def fail(self, error: Error) -> None: ...
    def spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]: ...


class Mesh:
    def __init__(self, link: LinkProcess, endpoint: Endpoint, run: Run, may_listen: bool) -> None:
        """`may_listen` is for island 0 or a standalone coordinator, which may hold the run's address."""
        self.sessions = endpoint.sessions
        self.obstacle: str | None = "not tried yet"
        """Why the run's address cannot be reached."""
        self._link, self._endpoint, self._run, self._may_listen = link, endpoint, run, may_listen
        self._node = link.node
        self._listener = Listener(run.token, self._accept, *[RELAY_WINDOW] * self._me.relays)
        self._port = 0
        self._at_address: Id | None = None
        self._dialling: set[Id] = set()
        self._roster: list[Id] = []
        self._tunnels: dict[tuple[Id, int], Tunnel] = {}
        self._adopted_title: str | None = None
        self._turned_away: set[Id] = set()

    async def start(self) -> None:
        run = self._run
        interface = run.host if is_loopback(run.host) else "::"
        port = self._listener.bind(interface, run.port) if self._may_listen else None
        if self._may_listen and port is None:
            # A standalone coordinator may rightly be there, and a twin will explain itself.
            await self._expect_skerry()
        if (port := port or self._listener.bind(interface, run.listen_port or 0)) is None:
            raise SetupError(f"SKERRY_PORT={run.listen_port} is in use or not allowed here. Choose another.")
        self._port = port
        await self._listener.start()
        self._link.spawn(self._call_address())

    def tend(self) -> None:
        """Drops silent peers, and calls members that should be connected."""
        state, now = self._node.state, time.monotonic()
        for session in list(self.sessions.values()):
            if now - session.heard_at > self._node.rules.timeouts.silence:
                session.close("it fell silent")
            elif state and state.coordinator == self._me.id and session.candidate and not self._me.relays:
                self._link.spawn(self._probe(session, session.candidate))
                session.candidate = None
        for id, member in state.members.items() if state and not state.closed else ():
            if not member.address or id in (self._me.id, self._at_address, *self.sessions, *self._dialling):
                continue
            # A call to a restarted island's old address would replace the session with it.
            if not any(member.island.same_identity(session.island) for session in self.sessions.values()):
                self._dialling.add(id)
                self._link.spawn(self._call_member(id, member.address))
        self._tunnels = {key: tunnel for key, tunnel in self._tunnels.items() if tunnel.open}
        for id in self._roster if self._at_address in self.sessions else ():
            if id > self._me.id and id not in self.sessions and id not in self._dialling:
                self._dialling.add(id)
                self._link.spawn(self._call_through_relay(id))

    def hear_relay(self, relay: Session, message: wire.Roster | wire.Forward) -> None:
        if isinstance(message, wire.Roster):
            gone, self._roster = set(self._roster) - set(message.islands), message.islands
            for tunnel in (tunnel for tunnel in self._tunnels.values() if tunnel.peer in gone):
                tunnel.take(None)
            return self.tend()
        key, frame = (message.peer, message.tunnel), message.frame
        if (known := self._tunnels.get(key)) and known.relay is relay:
            known.take(frame)
        elif frame and wire.is_greeting(frame) and message.peer < self._me.id:
            (tunnel := self._tunnels.setdefault(key, Tunnel(relay, *key))).take(frame)
            self._link.spawn(self._accept_through_relay(tunnel))
        elif frame:
            relay.send(wire.Forward(*key, None))

    def hang_up(self) -> None:
        while self.sessions:
            self.sessions.popitem()[1].close("this island has left its run")

    @property
    def _me(self) -> Island:
        return self._node.me

    @property
    def _title(self) -> str | None:
        if self._me.trains or self._run.title:
            return self._run.title
        return self._adopted_title if self._link.run_spec else None

    def _hello(self, purpose: Any, **fields: Any) -> wire.Hello:
        state, run_spec = self._node.state, self._link.run_spec if purpose == "session" else None
        fields |= {
            "run": state.run if state else "",
            "spec": run_spec.digest if run_spec else "",
            "title": self._title,
        }
        fields |= {"position": state.position} if state else {}
        return wire.Hello(purpose, self._me, port=self._port, **fields)

    async def _expect_skerry(self) -> None:
        try:
            await (await dial(self._run.address, self._run.token, self._hello("probe")))[0].close()
        except Error as error:
            raise SetupError(
                f"GLOBAL_PORT={self._run.port} is in use or not allowed on this host (cause: port-in-use), "
                "and no island of this run answers there. Stop what holds it, or choose another port for all."
            ) from error

    async def _call_address(self) -> None:
        """Members never stop calling the run's address, so that they find a restarted island 0."""
        while self._at_address != self._me.id:
            if self._at_address not in self.sessions:
                try:
                    self._at_address, self.obstacle = await self._open(self._run.address), None
                except Error as error:
                    self.obstacle = str(error)
                    if isinstance(error, SetupError) and self._node.state is None and not self.sessions:
                        return self._link.fail(error)
            await asyncio.sleep(REDIAL)

    async def _call_member(self, id: Id, address: str) -> None:
        host, _, port = address.rpartition(":")
        if is_loopback(host.strip("[]")) and port.isdecimal():
            address = join_address(self._run.host, int(port))  # It is on the host where the run began.
        # When each can call the other, the smaller id goes first.
        if self._me.id > id and self._me.id in self._node.addresses:
            await asyncio.sleep(2 * REDIAL)
        if id not in self.sessions:
            with contextlib.suppress(Error):
                await self._open(address)
            await asyncio.sleep(REDIAL)
        self._dialling.discard(id)

    async def _call_through_relay(self, id: Id) -> None:
        with contextlib.suppress(Error):
            await self._open(id)
        await asyncio.sleep(REDIAL)
        self._dialling.discard(id)

    async def _accept_through_relay(self, tunnel: Tunnel) -> None:
        with contextlib.suppress(Error, TimeoutError, ValueError):
            await self._accept(tunnel, wire.read_greeting(await tunnel.read()))
        await tunnel.close()

    async def _dial(self, where: str | Id, hello: wire.Hello) -> tuple[Stream, wire.Hello]:
        """At an address, or through the relay."""
        if isinstance(where, str):
            return await dial(where, self._run.token, hello)
        if (relay := self.sessions.get(self._at_address or 0)) is None:
            raise Broken("the relay has gone")
        tunnel = self._tunnels[where, hello.session] = Tunnel(relay, where, hello.session)
        tunnel.send(wire.greeting(hello))
        try:
            return tunnel, wire.read_greeting(await asyncio.wait_for(tunnel.read(), GREETING_SECONDS))
        except (TimeoutError, ValueError) as error:
            await tunnel.close()
            raise Broken("no greeting came through the relay") from error

    async def _probe(self, session: Session, address: str) -> None:
        """Finds out whether a peer accepts connections, and so can own tensors and take over."""
        for _ in range(2):
            if session.island.id in self._node.addresses or session.closed.is_set():
                return
            with contextlib.suppress(Error):
                stream, answer = await dial(address, self._run.token, self._hello("probe", dialled=address))
                await stream.close()
                if answer.island == session.island:
                    self._node.reachable(session.island.id, address)
                    self._link.wake()
            await asyncio.sleep(REDIAL)

    async def _open(self, where: str | Id) -> Id:
        address = where if isinstance(where, str) else ""
        hello = self._hello("session", session=secrets.randbits(62), dialled=address)
        own = self._link.run_spec
        stream, answer = await self._dial(where, hello)
        try:
            if answer.island is None or answer.purpose == "later":
                raise Broken("an earlier run is still ending there")
            if answer.purpose == "session":
                theirs = await _swap_specs(stream, own, hello, answer, caller=True)
                if not self._agree(hello, answer, theirs, caller=True):
                    raise Broken(OTHER_RUN)
        except Error:
            await stream.close()
            raise
        if answer.purpose == "session" and self._wanted(answer.island.id, dialled=True):
            session = self._register(answer, hello.session, stream, dialled=True)
            self._link.spawn(self._carry(session, stream))
            if address:
                self._node.reachable(answer.island.id, address)
                values = self._link.run_spec.numel if self._link.run_spec else 0
                most = RELAYED_LANES if answer.island.relays else MAX_LANES
                for _ in range(max(1, min(most, values // VALUES_A_LANE))):
                    self._link.spawn(self._add_lane(session, address))
        else:
            await stream.close()
        return answer.island.id

    async def _add_lane(self, session: Session, address: str) -> None:
        with contextlib.suppress(Error):  # The session works with the lanes that it has.
            stream, answer = await self._dial(address, self._hello("lane", session=session.number))
            await (session.carry(stream, bulk=True) if answer.purpose == "lane" else stream.close())

    async def _accept(self, stream: Stream, hello: wire.Hello) -> None:
        state, island = self._node.state, hello.island
        if hello.purpose in ("status", "command", "follow"):
            return await self._link.visit(stream, hello)
        if island is None or (state and state.closed and hello.run != state.run):
            return await stream.write(wire.greeting(wire.Hello("later")))
        if hello.purpose == "lane" and (old := self.sessions.get(island.id)) and old.number == hello.session:
            await stream.write(wire.greeting(self._hello("lane")))
            return await old.carry(stream, bulk=True)
        if hello.dialled and island.id != self._me.id:
            self._node.reachable(self._me.id, hello.dialled)
        if (
            hello.purpose != "session"
            or island.id == self._me.id
            or not self._wanted(island.id, dialled=False)
        ):
            return await stream.write(wire.greeting(self._hello("probe")))
        answer, own = self._hello("session"), self._link.run_spec
        await asyncio.wait_for(stream.write(wire.greeting(answer)), GREETING_SECONDS)
        theirs = await _swap_specs(stream, own, answer, hello, caller=False)
        try:
            agreed = self._agree(answer, hello, theirs, caller=False)
        except SetupError as error:
            return self._link.fail(error)
        if agreed and self._wanted(island.id, dialled=False):
            session = self._register(hello, hello.session, stream, dialled=False)
            if hello.port and hello.dialled:
                session.candidate = join_address(stream.peer_host, hello.port)
            await self._carry(session, stream)

    def _agree(self, mine: wire.Hello, theirs: wire.Hello, spec: RunSpec | None, caller: bool) -> bool:
        """Whether the two belong together. If not, a newcomer gives way to a run, or else the caller."""
        if mine.island != self._me:  # It has left its run meanwhile.
            return False
        if mine.run and theirs.run and mine.run != theirs.run:
            if theirs.island and (None in (self._title, theirs.title) or self._title == theirs.title):
                self._node.met(theirs.island.name, theirs.position)
                self._link.wake()
            return False
        if None not in (self._title, theirs.title) and self._title != theirs.title:
            names = [
                f"is called {title!r}" if title else "has no name" for title in (self._title, theirs.title)
            ]
            text = "Its run {}, and the one at this address {}. Set the same SKERRY_RUN, or use another port."
            if caller and not mine.run:
                raise SetupError(f"This island was turned away. {text.format(*names)}")
            return self._turn_away(theirs, text.format(*names[::-1])) if not caller else False
        if self._link.run_spec is None and spec:
            self._adopted_title = theirs.title
            self._link.adopt(spec)
        if not self._link.run_spec or not spec or spec is self._link.run_spec:
            return True
        if (difference := self._link.run_spec.difference(spec)) is None:
            return True
        if not mine.run and (theirs.run or caller):
            raise SetupError(difference)
        return self._turn_away(theirs, spec.difference(self._link.run_spec))

    def _turn_away(self, theirs: wire.Hello, reason: str | None) -> bool:
        if theirs.island and theirs.island.id not in self._turned_away:
            self._turned_away.add(theirs.island.id)
            log.warning("Turned away %s. %s", theirs.island.name, reason)
        return False

    def _wanted(self, peer: Id, dialled: bool) -> bool:
        """Of two sessions with one peer both ends keep the same: the smaller id's call, or else the newer."""
        old = self.sessions.get(peer)
        return old is None or old.dialled == dialled or dialled == (self._me.id < peer)

    def _register(self, hello: wire.Hello, number: int, stream: Stream, dialled: bool) -> Session:
        assert hello.island is not None
        if old := self.sessions.get(hello.island.id):
            old.close("it called again")
        session = self.sessions[hello.island.id] = Session(hello.island, number, self._endpoint)
        session.dialled, session.tunnel = dialled, stream if isinstance(stream, Tunnel) else None
        # Whoever is in a tunnel has dialled a relay, and so must not start a run of its own.
        self._node.connected(hello.island, dialled or bool(session.tunnel), time.monotonic())
        self._link.wake()
        return session

    async def _carry(self, session: Session, stream: Stream) -> None:
        self._link.spawn(self._forget(session))
        await session.carry(stream, bulk=False)

    async def _forget(self, session: Session) -> None:
        await session.closed.wait()
        log.debug("Lost the connection to %s: %s.", session.island.name, session.reason)
        for tunnel in (tunnel for tunnel in self._tunnels.values() if tunnel.relay is session):
            tunnel.take(None)
        if self.sessions.get(session.island.id) is session:
            del self.sessions[session.island.id]
            self._node.disconnected(session.island.id)
            self._link.wake()


async def _swap_specs(
    stream: Stream, own: RunSpec | None, mine: wire.Hello, theirs: wire.Hello, caller: bool
) -> RunSpec | None:
    """The other end's spec, if it has one. It travels only to be adopted, or to name a difference."""
    if mine.spec == theirs.spec or (mine.run and theirs.run and mine.run != theirs.run):
        return own

    async def send() -> None:
        for frame in wire.spec_frames(own) if own else ():
            await asyncio.wait_for(stream.write(frame), GREETING_SECONDS)

    reader, spec = wire.SpecReader(), None
    try:
        # The callee goes last. Its stream may close before the caller has read it, but loses no frame.
        if caller:
            await send()
        while theirs.spec and spec is None:
            spec = reader.add(await asyncio.wait_for(stream.read(), _SPEC_SECONDS))
        if not caller:
            await send()
    except (TimeoutError, ValueError) as error:
        raise Broken(f"its list of the model's tensors did not arrive ({error!r})") from error
    return spec
