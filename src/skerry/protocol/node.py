"""One island's protocol core: events and time in, actions out.

Events only record facts. `poll` then works out from the facts what is due, so no order of events is special.
Nothing else changes a node: what it shows of itself can only be read.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from skerry.protocol import arrivals
from skerry.protocol import messages as m
from skerry.protocol.actions import Abandon, Action, Called, Refused, Split
from skerry.protocol.arrivals import Witnesses
from skerry.protocol.history import History, Log
from skerry.protocol.planner import Planner
from skerry.protocol.position import NOWHERE, Position
from skerry.protocol.rules import BEAT, Rules
from skerry.protocol.state import Command, Id, Island, Key, State, found
from skerry.protocol.view import Peer, View
from skerry.protocol.voting import Proposer, Transfers, Voter

METRICS_A_BEAT = 8
"""How many peers, on average."""

_NOT_RELAYED = "The run at this address began without a relay. Stop its islands first, or leave out --relay."


@dataclass(frozen=True)
class Condition:
    """How the island's ranks are doing."""

    stage: m.Stage = "training"
    farewell: str = "it was told to stop, and handed in its work"
    vitals: m.Vitals = field(default_factory=m.Vitals)
    metrics: dict[str, float] = field(default_factory=dict)
    overfull: bool = False
    """They have so many rounds still to take that this node follows no more."""


class Heard(Protocol):
    """What a connected node, or this one, last said of itself."""

    @property
    def island(self) -> Island: ...
    @property
    def vitals(self) -> m.Vitals: ...
    @property
    def metrics(self) -> dict[str, float]: ...
    @property
    def saved(self) -> m.Saved | None: ...


class Node:
    def __init__(self, me: Island, rules: Rules, now: float, remembered: tuple[m.Witness, ...] = ()) -> None:
        self._view = View(me, rules, now)
        self._view.own.witnesses = remembered
        self._condition = Condition()
        self._serial = 0
        self._arrive(now)

    def _arrive(self, now: float) -> None:
        self._transfers = Transfers(self._view)
        self._history = History(self._view)
        self._voter = Voter(self._view, self._transfers)
        self._proposer = Proposer(self._view, self._voter, self._serial)
        self._planner = Planner(self._view)
        self._witnesses = Witnesses(self._view)
        self._report = m.Report(0)
        self._digest: m.Digest | None = None
        self._seen: State | None = None
        self._first_weights: Island | None = None
        self._next_beat = now

    @property
    def me(self) -> Island:
        return self._view.me

    @property
    def rules(self) -> Rules:
        return self._view.rules

    @property
    def condition(self) -> Condition:
        return self._condition

    @property
    def state(self) -> State | None:
        return self._view.state

    @property
    def log(self) -> Log:
        return self._history

    @property
    def peers(self) -> Mapping[Id, Heard]:
        return self._view.peers

    @property
    def addresses(self) -> Mapping[Id, str]:
        return self._view.addresses

    @property
    def fetching(self) -> bool:
        return self._history.fetching

    @property
    def wake(self) -> float:
        """When to poll again at the latest."""
        return self._view.wake

    def understood(self) -> bool:
        """Whether the run's connected nodes have every entry that this one has."""
        state, peers = self.state, self._view.peers.values()
        return not state or all(peer.index >= state.index for peer in peers if peer.run == state.run)

    def listening(self, now: float) -> None:
        """Others could not have found this node any sooner."""
        self._view.born = now

    def configure(self, rules: Rules) -> None:
        self._view.rules = rules

    def tell(self, condition: Condition) -> None:
        self._condition = condition
        self._view.own.vitals, self._view.own.metrics = condition.vitals, condition.metrics

    def saved(self, saved: m.Saved) -> None:
        self._view.own.saved = saved

    def command(self, command: Command) -> None:
        """It stands until `withdraw`, when its client hangs up."""
        self._view.commands.append(command)

    def withdraw(self, command: Command) -> None:
        self._view.commands.remove(command)

    def follow(self, follower: Id, after: int, until: float) -> None:
        """Keeps the rounds after that one for a follower, until that time."""
        self._history.followers[follower] = (after, until)

    def unfollow(self, follower: Id) -> None:
        self._history.followers.pop(follower, None)

    def connected(self, island: Island, dialled: bool, now: float) -> None:
        self._view.peers.pop(island.id, None)
        self._view.peers[island.id] = Peer(island, now, dialled)

    def disconnected(self, id: Id) -> None:
        if peer := self._view.peers.pop(id, None):
            self._witnesses.parted(peer.island, self._voter.accepted is not None)
        if self.state is None or id not in self.state.members:
            self._view.addresses.pop(id, None)

    def reachable(self, id: Id, address: str) -> None:
        """Somebody has connected to that node, which may be this one, at that address."""
        self._view.addresses.setdefault(id, address)

    def met(self, name: str, position: Position) -> None:
        """An island of another run has greeted this one."""
        state = self.state
        if state and position.supersedes(state.position) and self._may_abandon() and self._view.stalled():
            self._abandon(state, f"{name} is in a run that has gone on from it")

    def offer(self, offer: m.Offer) -> None:
        if self.state and offer.round == self.state.round + 1 and self._transfers.offer is None:
            self._transfers.offer = offer

    def split(self, request: Split, shares: list[m.Payload]) -> None:
        self._transfers.split(request, shares)

    def merged(self, key: Key, part: m.Payload) -> None:
        self._transfers.merged(key, part)

    def unusable(self, round: int, island: Id, reason: str) -> None:
        if self.state:
            self._view.send(self.state.coordinator, m.Unusable(round, island, reason))

    def applied(self, index: int, digest: m.Digest | None) -> None:
        """The ranks have taken that entry. They have no hash while some tiles are of later rounds."""
        self._view.applied, self._digest = index, digest
        if digest and not digest.damaged:
            self._history.hashed(digest.round, (digest.value - digest.averages) % 2**64)

    def fetched(self, donor: Id, state: State | None) -> None:
        """A donor's weights have arrived, with its state if it has one."""
        history, mine, source = self._history, self.state, self._first_weights
        if donor != history.donor:
            return
        if state and (mine is None or (state.run == mine.run and state.index >= mine.index)):
            history.adopt(state, incomplete=history.from_relay and state.round != (mine.round if mine else 0))
            self._settle()
        elif mine is None and source and source.id == donor and not history.ahead():
            self._found(source)
        else:
            history.donor = None

    def fetch_failed(self, donor: Id) -> None:
        """The fetch from that donor failed."""
        if donor == self._history.donor:
            self._history.donor = None

    def receive(self, sender: Id, message: m.Message, now: float) -> None:
        view, state = self._view, self.state
        view.now = now
        if (peer := view.peers.get(sender)) is None:
            return
        peer.heard_at = now
        match message:
            case m.Beat():
                peer.run, peer.vitals = peer.run or message.run, message.vitals
                peer.fetching, peer.origin = message.fetching, message.origin
                peer.witnesses, peer.saved = message.witnesses, message.saved or peer.saved
                peer.metrics = message.metrics or peer.metrics
                if message.run == peer.run:
                    peer.position, peer.stalled = message.position, message.stalled
                if message.run and message.index >= peer.index:
                    peer.index, peer.key = message.index, message.key
            case m.Report():
                if peer.report is None or peer.report.serial < message.serial:
                    peer.report = message
                    self._planner.hashes.note(sender, message)
            case m.Call():
                view.actions.append(Called(message.round))
            case m.Share():
                self._transfers.share(peer, message)
            case m.Part():
                if peer.part is None or peer.part.serial < message.serial:
                    peer.part = message
            case m.Unusable():
                self._planner.unusable(message)
            case m.Prepare() | m.Propose():
                if peer.request is None or peer.request.ballot[2] < message.ballot[2]:
                    peer.request = message
            case m.Promise() | m.Accept() | m.Outbid():
                self._proposer.vote(peer, message)
            case m.Commit():
                if message.index >= peer.index:
                    peer.index, peer.key = message.index, message.key
                self._commit(state, message.key)
            case m.GetEntries():
                self._history.serve(peer, message)
            case m.Entries():
                self._history.take_entries(peer, message, self._voter.accepted and self._voter.accepted[1:])
                self._settle()
            case m.Refuse():
                view.actions.append(Refused(message.reason))

    def poll(self, now: float) -> list[Action]:
        """Everything that is due. Poll again after any event, and at `wake` at the latest."""
        view = self._view
        view.now, view.wake = now, float("inf")
        while True:
            before = self.state
            self._advance()
            if not view.to_self and self.state is before:
                break
            while view.to_self:
                self.receive(view.me.id, view.to_self.popleft(), now)
        self._beat()
        self._witnesses.poll()
        actions, view.actions = view.actions, []
        return actions

    def absent(self) -> list[str]:
        """The islands for lack of which no round can commit."""
        view, state = self._view, self.state
        if state is None or state.closed:
            return []
        if state.coordinator in view.peers and (
            state.coordinator != view.me.id or state.decides(peer.island for peer in view.voters(state))
        ):
            return []
        names = [state.name(id) for id in state.members if id not in view.peers]
        return list(dict.fromkeys([*names, *self._witnesses.unheard(state)]))

    def waiting(self) -> str | None:
        """Whom this node waits for, and why."""
        view, state = self._view, self.state
        if self._history.fetching:
            donor = view.peers.get(self._history.donor or 0)
            return f"the shared weights from {donor.island.name if donor else 'an island that has them'}"
        if state is None or not state.started:
            size = state.size if state else view.rules.founds
            here = (
                [state.name(id) for id in state.trainers]
                if state
                else [i.name for i in arrivals.trainers(view)]
            )
            if size is None or (state is None and any(peer.dialled for peer in view.peers.values())):
                return "the other islands to arrive"
            return f"{size} islands (GLOBAL_WORLD_SIZE); here so far: {', '.join(here) or 'none'}"
        if state.closed:
            return None
        if self._condition.overfull:
            return f"{view.me.name} to take a step, and so the rounds that have piled up for it"
        coordinator = state.name(state.coordinator)
        if absent := self.absent():
            if state.coordinator not in view.peers:
                cause = (
                    f"the coordinator, {coordinator}, is out of reach, and no reachable island has a majority"
                )
            else:
                cause = "the islands within reach are no majority"
            return f"{', '.join(absent)} to come back, or be restarted or evicted: {cause}"
        if view.me.id not in state.members:
            return f"the coordinator, {coordinator}, to admit this island"
        if self._proposer.entry and (awaited := self._proposer.awaited(state)):
            return f"{', '.join(map(state.name, awaited))} to receive round {state.round + 1}"
        if state.coordinator == view.me.id:
            return self._planner.waiting
        if self._condition.stage in ("finishing", "finished"):
            return "the other islands to call finish()"
        return (
            f"the coordinator, {coordinator}, to commit round {state.round + 1}"
            if self._transfers.offer
            else None
        )

    def _advance(self) -> None:
        view, proposer = self._view, self._proposer
        arrivals.refuse_newcomers(view)
        if not self._condition.overfull:
            self._history.poll()
        if (state := self.state) is None:
            return self._start_run()
        if self._may_abandon():
            if reason := arrivals.reason_to_abandon(view, state):
                return self._abandon(state, reason)
            if view.me.relays and self._history.outlived(state):
                return self._abandon(state, "every island has been restarted")
        if view.me.relays and not state.relayed:
            return view.actions.append(Refused(_NOT_RELAYED))
        self._send_report(state)
        if self._history.fetching or self._condition.overfull or state.closed:
            return
        self._transfers.poll(state)
        behind = bool(self._history.ahead())
        self._voter.poll(state, behind)
        behind = behind or bool(self._witnesses.unheard(state))
        proposer.seek_floor(state, behind)
        # This node's own report may still be on its way to itself.
        if proposer.free and not behind and not view.to_self:
            quorate = view.decides(state, (peer.island for peer in view.voters(state)))
            if quorate and (plan := self._planner.next(state, proposer.entry)):
                proposer.propose(state, plan)
        proposer.canvass(state)
        if (entry := proposer.entry) and proposer.carried(state) and self._commit(state, entry.key):
            for id in view.peers:
                if id != view.me.id:
                    view.send(id, m.Commit(entry.index, entry.key))

    def _may_abandon(self) -> bool:
        return not (self.fetching or self._condition.overfull or self._history.ahead() or self._view.commands)

    def _abandon(self, state: State, reason: str) -> None:
        """To the others this is a restart, from a checkpoint of that state."""
        view = self._view
        view.me = replace(view.me, resumed=state.clock, position=state.position, deleted=NOWHERE)
        view.own = Peer(view.me, view.now, vitals=view.own.vitals, metrics=view.own.metrics)
        view.state, view.peers, view.abandoned = None, {view.me.id: view.own}, True
        view.born, view.applied = view.now, 0
        view.to_self.clear()
        view.actions.append(Abandon(state, reason))
        self._serial += 2**40  # No key of the next run may be one of the last.
        self._arrive(view.now)

    def _commit(self, state: State | None, key: Key) -> bool:
        accepted = self._voter.accepted
        if state is None or accepted is None or accepted[1].key != key or self._history.fetching:
            return False
        self._history.commit(state, accepted[1], accepted[2])
        self._settle()
        return True

    def _settle(self) -> None:
        """Forgets what concerned an index that is now decided."""
        state, seen = self.state, self._seen
        if state and (seen is None or state.key != seen.key):
            self._seen = state
            self._voter.reset()
            self._proposer.reset()
            self._transfers.committed(state)

    def _start_run(self) -> None:
        history = self._history
        if history.donor in self._view.peers or (source := arrivals.first_weights(self._view)) is None:
            return
        if source.id == self._view.me.id or self._view.me.relays:
            self._found(source)
        else:
            self._first_weights = source
            history.fetch_from(source.id)

    def _found(self, source: Island) -> None:
        view = self._view
        rules = view.rules
        state = found(view.me, source, rules.founds or 1, rules.fragments, rules.every, self._serial)
        self._history.adopt(state)
        self._settle()

    def _send_report(self, state: State) -> None:
        view, fetching = self._view, self._history.fetching or self._condition.overfull
        if self._history.fetching:
            self._digest = None
        level = (peer for peer in view.peers.values() if peer.index == state.index and peer.run == state.run)
        report = m.Report(
            self._report.serial,
            self._condition.stage,
            self._transfers.offer,
            tuple(id for id in state.members if id not in view.peers),
            state.index,
            self._digest,
            wants_to_join=view.me.id not in state.members
            and not fetching
            and self._condition.stage != "left",
            fetching=fetching,
            forked_at=state.index if any(peer.key != state.key for peer in level) else None,
            farewell=self._condition.farewell if self._condition.stage == "left" else "",
            commands=view.pending(state),
        )
        if report != self._report:
            self._report = replace(report, serial=report.serial + 1)
        # With the coordinator gone, any peer may be about to succeed it.
        for id in [state.coordinator] if state.coordinator in view.peers else view.peers:
            if view.peers[id].news("report", self._report.serial):
                view.send(id, self._report)

    def _beat(self) -> None:
        view, state = self._view, self.state
        if view.now >= self._next_beat:
            self._next_beat = view.now + BEAT
        view.reached(self._next_beat)
        run, index, key = (state.run, state.index, state.key) if state else ("", 0, (0, 0))
        own, origin = view.own, state.origin if state and not state.round else 0
        # Islands that may be going back get no weights, until all are here and it shows.
        fetching = self.fetching or bool(arrivals.going_back(view))
        position = state.position if state else arrivals.longest(view)
        facts = (own.vitals, fetching, origin, own.witnesses, own.saved, None, position, view.stalled())
        beat = m.Beat(run, index, key, *facts)
        version = (
            self._next_beat,
            beat.run,
            beat.fetching,
            beat.saved,
            beat.stalled and beat.position,
            None if state else beat.position,
            self._condition.stage,
            state and (state.coordinator, state.closed, state.restored_at),
        )
        # The more peers, the less often each hears the metrics, so that their traffic does not grow.
        turn = (self._next_beat // (BEAT * math.ceil(len(view.peers) / METRICS_A_BEAT)), *version[1:])
        for id, peer in view.peers.items():
            if peer is not view.own and peer.news("beat", version):
                due = own.metrics and peer.news("metrics", turn)
                view.send(id, replace(beat, metrics=own.metrics) if due else beat)
