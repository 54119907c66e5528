"""Before an island is a member: who starts the run, and who is turned away."""

from skerry.protocol.actions import Remember
from skerry.protocol.messages import Refuse, Witness
from skerry.protocol.position import Position
from skerry.protocol.state import MAX_ISLANDS, Island, State
from skerry.protocol.view import Peer, View

LINGER = 1.5
"""Seconds for the members of a living run, which keep dialling its address, to find a restarted island 0."""

_EVICTED = "{} was evicted from this run. To let it back in, give it another name with GLOBAL_UNIQUE_ID."


def trainers(view: View) -> list[Island]:
    """The training islands that are here, each only once."""
    present: list[Island] = []
    for peer in view.peers.values():
        here = peer is view.own or peer.run is not None
        if here and peer.island.trains and not any(peer.island.same_identity(other) for other in present):
            present.append(peer.island)
    return present


def first_weights(view: View) -> Island | None:
    """If this node should start the run now: the island whose weights all will start from."""
    size = view.rules.founds
    # Whoever reached another node at the run's address does not hold that address.
    if size is None or any(p.dialled or p.run != "" for p in view.peers.values() if p is not view.own):
        return None
    islands = trainers(view)
    if len(islands) < size or not view.reached(view.born + LINGER):
        return None
    return max(islands, key=lambda i: (i.position.order, i.resumed, i.index is not None, -(i.index or 0)))


def longest(view: View) -> Position:
    """For a node with no run: the history that it, or a newcomer that it knows of, could start one from."""
    own = view.me.position.after(view.abandoned)  # Others of the run that it left must leave too.
    return max([own, *(island.position for island in view.newcomers())], key=lambda one: one.order)


def outdated(view: View, peer: Peer) -> bool:
    """Whether a node with no run must stay out of this peer's, which is about to be abandoned."""
    own, theirs = view.me.position, peer.position
    if view.abandoned and own.related(theirs) and not theirs.supersedes(own):
        return True  # It has forgotten its vote on the entry after its own position.
    return peer.stalled and (own.supersedes(theirs) or longest(view).supersedes(theirs))


def going_back(view: View) -> list[Peer]:
    """The restarted islands, while no other shows life and all have had their last saves deleted."""
    if (state := view.state) is None or view.me.trains:
        return []
    new = [peer for peer in view.peers.values() if peer is not view.own and not peer.run]
    if not new or any(peer.island.deleted.run != state.run for peer in new):
        return []
    # The last messages of an island that has died may be seconds on their way.
    proof = min(peer.since for peer in new) + view.rules.timeouts.silence
    return [] if any(p.run and p.heard_at > proof for p in view.peers.values() if p is not view.own) else new


def reason_to_abandon(view: View, state: State) -> str | None:
    """A stalled run gives way to a longer history of its own experiment."""
    back = [peer for peer in going_back(view) if peer.run == ""]
    if len(back) >= max(1, state.size) and len(back) + 1 == len(view.peers):
        return "every island's newest checkpoints were deleted"
    others = (peer for peer in view.peers.values() if peer.run not in (None, state.run))
    for peer in others:
        known = (peer.position,) if peer.run else (peer.position, peer.island.position)
        if any(one.supersedes(state.position) for one in known) and view.stalled():
            return f"{peer.island.name} knows of a later state of it"
    return None


def refuse_newcomers(view: View) -> None:
    """The evicted, and any whose namesake has been heard from since it came. A restart's has not."""
    members = view.state.members if view.state else {}

    def seniority(peer: Peer) -> tuple[bool, bool, float]:
        return (peer.island.id not in members, peer is not view.own and not peer.run, peer.since)

    for id, peer in view.peers.items():
        # Members of a run that this node does not know yet are not its to judge.
        if id in members or peer is view.own or peer.run is None or (peer.run and not view.state):
            continue
        if peer.dialled and not view.state:
            continue
        if view.state and not peer.run and peer.island.name in view.state.evicted:
            if peer.news("refused", True):
                view.send(id, Refuse(_EVICTED.format(peer.island.name)))
            continue
        for holder in view.peers.values():
            if not peer.island.same_identity(holder.island) or seniority(holder) >= seniority(peer):
                continue
            if (holder is view.own or holder.heard_at > peer.since + 1) and peer.news("refused", True):
                view.send(id, Refuse(_clash(peer.island, holder.island)))


def _clash(newcomer: Island, holder: Island) -> str:
    if newcomer.index is not None and newcomer.index == holder.index:
        return (
            f"Duplicate GLOBAL_RANK: {holder.index} is already taken by the running island {holder.name}. "
            "Give each island its own GLOBAL_RANK, or leave it unset to join as an extra island."
        )
    return (
        f"Duplicate GLOBAL_UNIQUE_ID: a running island is already called {holder.name}. "
        "Give each island its own GLOBAL_UNIQUE_ID, or leave it unset."
    )


# Keeps restarted islands from overruling a round that their predecessors committed.
#
# A restarted island votes in its predecessor's place, but has forgotten that one's votes. An entry that all
# its voters have forgotten may live on in an island that is no member and is cut off, such as a joiner. So
# each island stores whom it has been connected to. Where restarted islands' votes decide, those are heard
# first.


class Witnesses:
    def __init__(self, view: View) -> None:
        self._view = view
        self._parted: dict[str, Witness] = {}
        self._stored: object = None

    def parted(self, island: Island, voted: bool) -> None:
        if state := self._view.state:
            self._parted.pop(island.name, None)
            self._parted[island.name] = Witness(island, state.run, state.index + voted)
            if len(self._parted) > MAX_ISLANDS:
                del self._parted[next(iter(self._parted))]

    def poll(self) -> None:
        view, state = self._view, self._view.state
        if state is None:
            return
        if view.me.id in state.members:
            view.own.witnesses = ()
        version = (state.run, len(view.own.witnesses), *view.peers, *self._parted.values())
        if version != self._stored:
            self._stored = version
            here = [Witness(peer.island, state.run) for peer in view.peers.values() if peer is not view.own]
            known = dict.fromkeys((*view.own.witnesses, *self._parted.values(), *here))
            view.actions.insert(0, Remember(tuple(known)[-4 * MAX_ISLANDS :]))

    def unheard(self, state: State) -> list[str]:
        """The islands that must be heard before anything is proposed."""
        view = self._view
        if state.decides(peer.island for id, peer in view.peers.items() if id in state.members):
            return []
        silent = [peer for peer in view.peers.values() if peer.run is None and peer is not view.own]
        heard = [peer.island for peer in view.peers.values() if peer not in silent] + view.given_up()
        owed = (
            witness.island
            for peer in view.peers.values()
            for witness in peer.witnesses
            if witness.run == state.run and (witness.until is None or witness.until > state.index)
        )
        names = {island.name for island in owed if not any(map(island.same_identity, heard))}
        return sorted(names.union(peer.island.name for peer in silent) - set(state.evicted))
