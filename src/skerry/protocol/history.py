"""The log: keeps recent entries for islands and followers, and catches up from whoever is ahead."""

from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from skerry.protocol import arrivals
from skerry.protocol.actions import Adopt, Apply, Fetch, Refused
from skerry.protocol.messages import Entries, GetEntries, Parts
from skerry.protocol.rules import NEEDED_FACTOR
from skerry.protocol.state import Entry, Id, State, advance
from skerry.protocol.view import Peer, View

BATCH_BYTES = 1 << 20
BATCH_ENTRIES = 500
MAX_ENTRIES = 1000
ABSENCE_SECONDS = 60.0
DONOR_GRACE = 3.0
"""Seconds for which a lost donor may come back and go on where it stopped."""
NO_DONOR_SECONDS = 15.0
"""With nobody to fetch from for this long, an island goes on with the weights that it has."""

_RESTORE_LOST = (
    "The island whose saved state the run moved to left before any other had fetched it. "
    "Start all islands again, and load that state."
)


def _size(parts: Parts) -> int:
    return sum(part.size for part in parts)


@dataclass(frozen=True, slots=True)
class KeptRound:
    clock: int
    """The step that all the weights have reached after it."""
    parts: Parts = ()
    total: int = 0
    """Bytes of all outer steps up to this one."""
    hash: int | None = None
    """Of the shared weights after it, once the ranks have said."""


class Log(Protocol):
    """What followers read of it."""

    @property
    def rounds(self) -> Mapping[int, KeptRound]: ...
    @property
    def followers(self) -> Mapping[Id, tuple[int, float]]: ...
    @property
    def first(self) -> int: ...
    def crowded(self, after: int) -> bool: ...


class History:
    def __init__(self, view: View) -> None:
        self._view = view
        self._kept: deque[tuple[Entry, Parts]] = deque()
        self._bytes = 0
        self.rounds: OrderedDict[int, KeptRound] = OrderedDict()
        """Those among the kept entries that follow from the first, of which no parts are left."""
        self._first_index = 0
        """Of the entries after the first of those."""
        self.followers: dict[Id, tuple[int, float]] = {}
        """For each, the last round that it has, and until when the later ones are kept for it."""
        self._needs: dict[Id, tuple[int, float]] = {}
        """For each peer, the first entry that it will need, and when it was last connected."""
        self._asked: tuple[Peer, int] | None = None
        self._behind_since: float | None = None
        self._donor_at = 0.0
        self._untold: int | None = None
        """An index after which a relay had nothing to give."""
        self.donor: Id | None = None
        self.from_relay = False
        """The donor has the state, and no weights."""
        self.fetching = False
        """This node needs a whole copy of the state, and follows no entry until it has one."""
        self._repair = self._restore = False

    @property
    def first(self) -> int:
        return next(iter(self.rounds))

    def crowded(self, after: int) -> bool:
        """Whether the rounds after that one fill half of the room that there is for them."""
        size = self.rounds[next(reversed(self.rounds))].total - self.rounds.get(after, KeptRound(0)).total
        return after in self.rounds and 2 * size > NEEDED_FACTOR * self._view.rules.history_bytes

    def commit(self, state: State, entry: Entry, parts: Parts) -> None:
        view = self._view
        view.state, events = advance(state, entry)
        view.actions.append(Apply(state, view.state, entry, parts, events))
        self._behind_since = None
        self._kept.append((entry, parts))
        self._bytes += _size(parts)
        if entry.round and entry.round.restore:
            self.rounds, self._first_index = OrderedDict(), entry.index + 1
        if entry.round:
            total = _size(parts) + self.rounds.get(state.round, KeptRound(0)).total
            self.rounds[view.state.round] = KeptRound(view.state.steps_reached, parts, total)
        self._trim()
        self._repair = bool(entry.change and view.me.id in entry.change.repair)
        replaced = bool(entry.round and entry.round.restore and entry.round.work[0].island != view.me.id)
        self._restore = replaced and not (entry.round and entry.round.unfrozen)
        if (self._repair or replaced) and not view.me.relays:
            self.fetching, self._donor_at = True, view.now

    def hashed(self, round: int, hash: int) -> None:
        if round in self.rounds:
            self.rounds[round] = replace(self.rounds[round], hash=hash)

    def _trim(self) -> None:
        view, needs = self._view, self._needs
        for id, peer in view.peers.items():
            if peer is not view.own:
                needs[id] = (max(needs.get(id, (view.applied + 1,))[0], peer.index + 1), view.now)
        for id in [id for id, (_, seen_at) in needs.items() if view.now - seen_at > ABSENCE_SECONDS]:
            del needs[id]
        needed = min([view.applied + 1, *(index for index, _ in needs.values())])
        self.followers = {id: need for id, need in self.followers.items() if view.now < need[1]}
        followed = {round for round, _ in self.followers.values()}
        while len(self._kept) > 1:
            wanted = self._kept[0][0].index >= needed or self.first in followed
            factor = NEEDED_FACTOR if wanted else 1
            if self._bytes <= factor * view.rules.history_bytes and len(self._kept) <= factor * MAX_ENTRIES:
                break
            entry, parts = self._kept.popleft()
            self._bytes -= _size(parts)
            if entry.round and self._first_index <= entry.index and len(self.rounds) > 1:
                del self.rounds[self.first]
                self.rounds[self.first] = replace(self.rounds[self.first], parts=())

    def adopt(self, state: State | None, incomplete: bool = False) -> None:
        view = self._view
        if view.state is None or state is None or view.state.key != state.key:
            self._kept.clear()
            self._bytes = 0
        self.rounds = OrderedDict({state.round: KeptRound(state.steps_reached)} if state else {})
        self._first_index = state.index + 1 if state else 0
        view.state, self._behind_since, self.donor = state, None, None
        self.fetching = self._repair = self._restore = False
        view.actions.append(Adopt(state, incomplete))

    def serve(self, peer: Peer, fetch: GetEntries) -> None:
        batch: list[tuple[Entry, Parts]] = []
        size = 0
        if self._kept and self._kept[0][0].index <= fetch.index:
            for entry, parts in self._kept:
                if entry.index >= fetch.index and size < BATCH_BYTES and len(batch) < BATCH_ENTRIES:
                    batch.append((entry, parts))
                    size += _size(parts)
        self._view.send(peer.island.id, Entries(fetch.index, tuple(batch)))

    def take_entries(self, peer: Peer, reply: Entries, voted: tuple[Entry, Parts] | None) -> None:
        """A relay gives entries without their parts, but this node has those of one that it `voted` for."""
        view = self._view
        if self._asked != (peer, reply.index):
            return
        self._asked = None
        for entry, parts in reply.entries:
            state = view.state
            if state is None or self.fetching or entry.index <= state.index:
                continue
            parts = voted[1] if voted and voted[0].key == entry.key else parts
            if entry.parent != state.key or len(parts) != len(state.mergers(entry)):
                break
            self.commit(state, entry, parts)
        if view.state and view.state.index + 1 == reply.index and not self.fetching:
            if peer.island.relays:
                self._untold = view.state.index
            else:
                self.fetch_from(peer.island.id)

    def fetch_from(self, donor: Id) -> None:
        self.fetching, self.donor, self._donor_at = True, donor, self._view.now
        self.from_relay = self._view.peers[donor].island.relays
        self._view.actions.append(Fetch(donor, self._repair, self.from_relay or self._view.me.relays))

    def ahead(self) -> list[Peer]:
        """Peers that have committed more than this node."""
        state = self._view.state
        if state is None:
            return [peer for peer in self._view.peers.values() if peer.run]
        return [p for p in self._view.peers.values() if p.index > state.index and p.run == state.run]

    def poll(self) -> None:
        view, state = self._view, self._view.state
        if state is None or self.fetching:
            return self._find_donor()
        if self._asked and view.peers.get(self._asked[0].island.id) is self._asked[0]:
            return
        if not (ahead := self.ahead()):
            return
        coordinator = view.peers.get(state.coordinator)
        if self._behind_since is None:
            self._behind_since = view.now
        if view.me.relays:
            return self.fetch_from(max(ahead, key=lambda peer: peer.index).island.id)
        if self._untold == state.index:
            relay, ahead, coordinator = ahead[0], [peer for peer in ahead if not peer.island.relays], None
            if not ahead:  # Whoever had those rounds is gone.
                if view.reached(self._behind_since + NO_DONOR_SECONDS):
                    self.fetch_from(relay.island.id)
                return
        # The coordinator's word of a commit may be on its way, and costs less than the entry's bytes.
        if coordinator in ahead or coordinator is None or view.reached(self._behind_since + 1.0):
            source = coordinator if coordinator in ahead else max(ahead, key=lambda peer: peer.index)
            self._asked = (source, state.index + 1)
            view.send(source.island.id, GetEntries(state.index + 1))

    def outlived(self, state: State) -> bool:
        """A relay has no weights to give to islands that have all been restarted."""
        view = self._view
        others = [peer for peer in view.peers.values() if peer is not view.own]
        if any(peer.run or (peer.island.id == state.origin and not state.round) for peer in others):
            self._donor_at = view.now
        return bool(others) and view.reached(max(self._donor_at, view.born) + NO_DONOR_SECONDS)

    def _find_donor(self) -> None:
        view, state = self._view, self._view.state
        if self.donor in view.peers and not view.peers[self.donor].fetching:
            self._donor_at = view.now
            return
        donors = [
            peer
            for peer in view.peers.values()
            if peer.run and not peer.fetching
            if not peer.island.relays or (state is None and peer.origin == view.me.id)
            if (
                peer.run == state.run and peer.index >= state.index
                if state
                else not arrivals.outdated(view, peer)
            )
        ]
        if donors:
            if self.donor is None or self.donor in view.peers or view.reached(self._donor_at + DONOR_GRACE):
                coordinator = state.coordinator if state else None
                self.fetch_from(max(donors, key=lambda p: (p.island.id == coordinator, p.index)).island.id)
        elif state and self._restore:
            if view.reached(self._donor_at + view.rules.timeouts.start):
                view.actions.append(Refused(_RESTORE_LOST))
        elif state and view.reached(self._donor_at + NO_DONOR_SECONDS):
            self.adopt(state, incomplete=True)
        elif self.fetching and not state and view.reached(self._donor_at + DONOR_GRACE):
            self.adopt(None, incomplete=True)
