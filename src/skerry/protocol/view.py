"""What the parts of one node share: who it is, whom it can hear, and the state that it has reached."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from skerry.protocol.actions import Action, Send
from skerry.protocol.messages import Message, Part, Prepare, Propose, Report, Saved, Vitals, Witness
from skerry.protocol.position import NOWHERE, Position
from skerry.protocol.rules import Rules
from skerry.protocol.state import Command, Id, Island, Key, State


@dataclass(slots=True, eq=False)
class Peer:
    """One connection. A new connection starts blank, so whatever it should know is sent again."""

    island: Island
    since: float
    dialled: bool = False
    """This node opened the connection."""
    heard_at: float = -1.0
    run: str | None = None
    index: int = 0
    key: Key | None = None
    """Of the last entry that it has committed."""
    position: Position = NOWHERE
    stalled: bool = False
    fetching: bool = False
    origin: Id = 0
    witnesses: tuple[Witness, ...] = ()
    saved: Saved | None = None
    vitals: Vitals = field(default_factory=Vitals)
    metrics: dict[str, float] = field(default_factory=dict)
    report: Report | None = None
    request: Prepare | Propose | None = None
    """Its newest one that awaits this node's vote."""
    part: Part | None = None
    told: dict[str, object] = field(default_factory=dict)

    def news(self, topic: str, version: object) -> bool:
        """True once for each version of a topic."""
        if self.told.get(topic) == version:
            return False
        self.told[topic] = version
        return True


class View:
    def __init__(self, me: Island, rules: Rules, now: float) -> None:
        self.me, self.rules = me, rules
        self.now = self.born = now
        self.state: State | None = None
        self.abandoned = False
        """`me` came with the state of a run that this node has left."""
        self.own = Peer(me, now)
        # A node is its own peer, so that it votes, owns and reports like any other.
        self.peers: dict[Id, Peer] = {me.id: self.own}
        self.addresses: dict[Id, str] = {}
        self.applied = 0
        """The last entry that the ranks have taken. Joiners start from there."""
        self.commands: list[Command] = []
        """Those that were given to this node, until their clients hang up."""
        self.actions: list[Action] = []
        self.to_self: deque[Message] = deque()
        self.wake = float("inf")

    def send(self, to: Id, message: Message) -> None:
        if to == self.me.id:
            self.to_self.append(message)
        elif to in self.peers:
            self.actions.append(Send(to, message))

    def reached(self, moment: float) -> bool:
        """Whether that time has come. If not, the node asks to be polled then."""
        if self.now < moment:
            self.wake = min(self.wake, moment)
        return self.now >= moment

    def stalled(self) -> bool:
        """Whether this node's run cannot go on without restarted islands' votes."""
        if (state := self.state) is None or state.closed:
            return False
        here = {id: p for id, p in self.peers.items() if id in state.members and p.run in (None, state.run)}
        if state.coordinator != self.me.id and (coordinator := here.get(state.coordinator)):
            return coordinator.stalled
        return not state.decides(peer.island for peer in here.values())

    def newcomers(self) -> list[Island]:
        """The training islands that are known to have no run, this one among them."""
        without = (p for p in self.peers.values() if (self.state is None if p is self.own else p.run == ""))
        return [peer.island for peer in without if peer.island.trains]

    def pending(self, state: State) -> tuple[Command, ...]:
        return tuple(command for command in self.commands if command.ticket not in dict(state.commands))

    def given_up(self) -> list[Island]:
        """Stand-ins for absent islands that a person is evicting, and so vouches to be gone."""
        here = {peer.island.name for peer in self.peers.values()}
        names = {command.name for command in self.commands if command.kind == "evict"}
        return [Island(0, name) for name in sorted(names - here)]

    def decides(self, state: State, voters: Iterable[Island]) -> bool:
        return state.decides([*voters, *self.given_up()] if self.commands else voters)

    def voters(self, state: State) -> list[Peer]:
        """The connected members, and the restarted islands whose predecessors are not connected."""
        absent = [member.island for id, member in state.members.items() if id not in self.peers]
        return [
            peer
            for id, peer in self.peers.items()
            if id in state.members or any(peer.island.same_identity(island) for island in absent)
        ]
