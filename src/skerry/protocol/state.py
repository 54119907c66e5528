"""The run's one history: its entries, the state that they add up to, and who may extend it.

The rules:
1. Entry n+1 is voted on by the members that entry n left behind.
2. A majority decides. Exactly half decides if it includes the coordinator. Where no other member accepts
   connections nobody could succeed the coordinator, so it decides alone.
3. Failing that, a vote from every member decides, a restarted island voting in its predecessor's place.
4. A relay holds no tiles, so it commits a round only once every island does, and only a relay succeeds it.
"""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from skerry.protocol.position import NOWHERE, Position
from skerry.protocol.status import Event, Kind

MAX_ISLANDS = 256
MAX_EVENTS = 200
MAX_DEPARTED = 1024
MAX_COMMANDS = 64
MAX_OUTLIERS = 4096

Count = Annotated[int, Meta(ge=0, le=2**62)]
Amount = Annotated[float, Meta(ge=0, le=2**62)]
Text = Annotated[str, Meta(max_length=2000)]
Id = Count
"""One incarnation: each start of an island draws a new one."""
Key = tuple[Id, Count]
"""Names one proposed entry for ever: its proposer, and that proposer's serial number."""


class Island(Struct, frozen=True, array_like=True):
    id: Id
    name: Text
    index: Count | None = None
    trains: bool = True
    shape: Text = ""
    resumed: Count = 0
    """The step of the checkpoint that it started from."""
    relays: bool = False
    """It coordinates and forwards, and has no weights."""
    saves: bool = False
    precision: Text = ""
    position: Position = NOWHERE
    """Of the state that it came with."""
    deleted: Position = NOWHERE
    """Of a later state that it had saved, and that a person has deleted."""
    max_rate: Amount = 0.0
    """Its SKERRY_MAX_RATE, in bits a second."""

    @property
    def longest(self) -> int:
        return max(self.position.length, self.deleted.length)

    def same_identity(self, other: "Island") -> bool:
        return self.name == other.name or (self.index is not None and self.index == other.index)


class Member(Struct, frozen=True, array_like=True):
    island: Island
    address: Text | None = None
    """Set once somebody has connected to it there."""
    last_round: Count = 0
    since: Count = 0
    """The index of the entry that admitted it, or last had it repaired."""


class Contribution(Struct, frozen=True, array_like=True):
    """One island's part in a round."""

    island: Id
    weight: Count
    positions: tuple[Count, ...] = ()


class Outlier(Struct, frozen=True, array_like=True):
    """An island's update that was far above the usual size, for its next one to be compared with."""

    island: Id
    round: Count
    norm: float
    scale: Annotated[float, Meta(ge=0, le=1)] = 1.0
    """The share of it that the round took. The rest stays with the island."""
    clips: Count = 0
    """How many of its updates of that fragment in a row were clipped."""
    growth: float = 0.0
    """Of a buffer, if the island was reset for that."""


class Schedule(Struct, frozen=True, array_like=True):
    """What the coordinator has fitted to a run that chose no settings."""

    every: Count = 0
    """0 until something has been measured."""
    bits: Annotated[float, Meta(ge=1.5, le=8)] = 8.0
    gradients: bool = False
    """Islands exchange them at every step."""
    rate: Amount = 0.0
    """The bits a second of a site that sends each merged value once."""


UNFITTED = Schedule()


class Round(Struct, frozen=True, array_like=True):
    """Merges one fragment. Round n merges fragment (n - 1) mod F."""

    clock: Count
    work: tuple[Contribution, ...]
    norm: float = 0.0
    """The size of a typical update in it."""
    notes: tuple[tuple[Id, Kind, Text], ...] = ()
    """Events. An island with one of kind "reset" goes back to the shared weights."""
    last: bool = False
    restore: bool = False
    """Its one island loads a saved state, and all others fetch the shared weights anew."""
    unfrozen: tuple[Count, ...] = ()
    """With `restore`: no state is loaded, but these frozen tensors are merged from now on."""
    schedule: Schedule = UNFITTED
    """For the rounds after it."""
    plain: bool = False
    """Its updates take their plain mean: they were made with the same gradients, or over an outage."""
    idle_weight: Count = 0
    """The weight of islands that count as an update of zero."""
    largest: float = 0.0
    outliers: tuple[Outlier, ...] = ()
    loaded: Position = NOWHERE
    """With `restore`: the saved state's."""
    leader: Id | None = None
    """The shared weights follow that island alone, whose model stays as it is."""

    def scales(self) -> dict[int, float]:
        """The share that is merged of each clipped update, by its place in `work`."""
        scales = {outlier.island: outlier.scale for outlier in self.outliers if outlier.clips}
        return {place: scales[work.island] for place, work in enumerate(self.work) if work.island in scales}


class Command(Struct, frozen=True, array_like=True):
    """What a person has asked of the run."""

    ticket: Count
    kind: Literal["save", "stop", "evict", "pull"]
    name: Text = ""
    """Of the island to evict."""
    force: bool = False


class Change(Struct, frozen=True, array_like=True):
    """Alters who is in the run, and in which role."""

    coordinator: Id
    owners: tuple[Id, ...]
    admit: tuple[Island, ...] = ()
    drop: tuple[tuple[Id, Text], ...] = ()
    addresses: tuple[tuple[Id, Text], ...] = ()
    start: bool = False
    close: bool = False
    repair: tuple[Id, ...] = ()
    """Those that must fetch the shared weights anew."""
    command: Command | None = None


class Entry(Struct, frozen=True, array_like=True):
    index: Count
    key: Key
    parent: Key
    round: Round | None = None
    change: Change | None = None


class State(Struct, frozen=True):
    run: Text
    key: Key
    size: Count
    """Islands to wait for before training starts."""
    members: dict[Id, Member]
    coordinator: Id
    owners: tuple[Id, ...]
    clock: Count
    norms: Annotated[tuple[float, ...], Meta(min_length=1)]
    """For each fragment, the usual size of an update in its last round."""
    index: Count = 0
    round: Count = 0
    owners_since: Key = (0, 0)
    """The entry that chose them."""
    restored_at: Count = 0
    """The last round that replaced the shared weights."""
    resumed: Count = 0
    started: bool = False
    closed: bool = False
    positions: dict[Count, tuple[Count, ...]] = {}
    """How far each island index has read its data, for its next incarnation."""
    departed: tuple[tuple[Id, Count], ...] = ()
    """Each dropped member's last round, from which it can tell on its return whether its offer got in."""
    events: tuple[Event, ...] = ()
    origin: Id = 0
    """The island whose weights the run began with, or last loaded."""
    unfrozen: tuple[Count, ...] = ()
    commands: tuple[tuple[Count, Count], ...] = ()
    """The latest ones' tickets, each with the index of its entry."""
    save_at: Count = 0
    stop_at: Count = 0
    """The entries that last asked for those."""
    evicted: tuple[Text, ...] = ()
    schedule: Schedule = UNFITTED
    largest: float = 0.0
    """The largest norm that any fragment's weights, or its usual update, have had."""
    outliers: tuple[Outlier, ...] = ()
    """Each lasts until its island's next update of that fragment is merged."""
    every: Count = 0
    reached: tuple[Count, ...] = ()
    """For each fragment, the step whose work its shared weights hold."""
    position: Position = NOWHERE

    @property
    def relayed(self) -> bool:
        return self.members[self.coordinator].island.relays

    @property
    def next_fragment(self) -> int:
        return self.round % len(self.norms)

    @property
    def trainers(self) -> list[Id]:
        return [id for id, member in self.members.items() if member.island.trains]

    @property
    def steps_reached(self) -> int:
        """The step that all the shared weights have reached."""
        return min(self.reached, default=0)

    def name(self, id: Id) -> str:
        return self.members[id].island.name if id in self.members else f"#{id:x}"

    def names(self, ids: Iterable[Id]) -> str:
        return listed(map(self.name, ids))

    def last_round(self, id: Id) -> int:
        return self.members[id].last_round if id in self.members else dict(self.departed).get(id, 0)

    def last_scale(self, id: Id) -> float:
        """The share of its update that its last round took."""
        last = (id, self.last_round(id))
        return next((one.scale for one in self.outliers if (one.island, one.round) == last), 1.0)

    def next_outliers(self) -> dict[Id, Outlier]:
        """Those of the fragment that the next round merges."""
        fragments = len(self.norms)
        return {one.island: one for one in self.outliers if (one.round - 1) % fragments == self.next_fragment}

    def mergers(self, entry: Entry) -> tuple[Id, ...]:
        """The owners that must each publish a part for the entry that follows this state."""
        return self.owners if entry.round and entry.round.work and not entry.round.restore else ()

    def decides(self, voters: Iterable[Island]) -> bool:
        voters = list(voters)
        present = {voter.id for voter in voters if voter.id in self.members}
        with_coordinator = self.coordinator in present
        if all(member.address is None for id, member in self.members.items() if id != self.coordinator):
            if with_coordinator:
                return True
        elif 2 * len(present) + with_coordinator > len(self.members):
            return True
        restarts = [voter for voter in voters if voter.id not in present]
        return all(
            id in present or any(restart.same_identity(member.island) for restart in restarts)
            for id, member in self.members.items()
        )


def listed(names: Iterable[str]) -> str:
    known = sorted(names)
    return ", ".join(known[:8]) + (f" and {len(known) - 8} more" if len(known) > 8 else "")


def found(
    founder: Island, origin: Island, size: int, fragments: int, every: int = 0, serial: int = 0
) -> State:
    """`serial` is new each time that this founder begins a run."""
    clock, run = origin.resumed, f"{founder.id + serial:x}"
    return State(
        run=run,
        key=(founder.id, serial),
        position=origin.position.continued(run, max(founder.longest, origin.longest)),
        size=size,
        members={founder.id: Member(founder)},
        coordinator=founder.id,
        owners=(founder.id,),
        clock=clock,
        resumed=clock,
        origin=origin.id,
        norms=(0.0,) * fragments,
        every=every,
        reached=_loaded(clock, every, fragments),
        events=(Event(clock, 0, founder.name, "joined", "started the run"),),
    )


def _loaded(clock: int, every: int, fragments: int) -> tuple[int, ...]:
    """A saved state does not say how old its fragments are, but all have had a turn in its last steps."""
    return (max(0, clock - every),) * fragments


def advance(state: State, entry: Entry) -> tuple[State, list[Event]]:
    """The state after a committed entry, and what it means for people."""
    events: list[Event] = []
    if entry.round:
        state = _after_round(state, entry.round, events)
    elif entry.change:
        state = _after_change(state, entry.change, entry, events)
        if entry.change.command:
            state = _after_command(state, entry.change.command, entry.index, events)
    recent = (*state.events, *events)[-MAX_EVENTS:] if events else state.events
    return replace(state, index=entry.index, key=entry.key, events=recent), events


def _after_round(state: State, round: Round, events: list[Event]) -> State:
    number, fragment = state.round + 1, state.next_fragment
    members, positions = dict(state.members), dict(state.positions)
    for work in round.work:
        if member := members.get(work.island):
            members[work.island] = replace(member, last_round=number)
            if member.island.index is not None and work.positions:
                positions[member.island.index] = work.positions
    events += [Event(round.clock, number, state.name(id), kind, why) for id, kind, why in round.notes]
    earlier = state.next_outliers()
    over = {earlier.get(work.island) for work in round.work}
    over |= {earlier.get(id) for id, kind, _ in round.notes if kind == "reset"}
    outliers = (*(one for one in state.outliers if one not in over), *round.outliers)[-MAX_OUTLIERS:]
    state = replace(state, largest=round.largest, outliers=outliers)
    position = state.position.after(max(1, round.clock - state.clock))
    if round.restore and not round.unfrozen:
        loaded = round.loaded if round.loaded.run else replace(state.position, length=round.loaded.length)
        position = loaded.continued(state.run, state.position.length)
    state = replace(state, position=position)
    state = replace(state, round=number, clock=round.clock, members=members, positions=positions)
    if round.restore and not round.unfrozen:
        state = replace(state, origin=round.work[0].island)
        state = replace(state, reached=_loaded(round.clock, state.every, len(state.norms)))
    if round.restore:
        unfrozen = tuple(sorted({*state.unfrozen, *round.unfrozen}))
        return replace(state, restored_at=number, norms=(0.0,) * len(state.norms), unfrozen=unfrozen)
    merged = len(round.work) > len(round.scales())
    return replace(
        state,
        reached=tuple(
            round.clock if merged and i == fragment else old for i, old in enumerate(state.reached)
        ),
        norms=tuple(round.norm if i == fragment else norm for i, norm in enumerate(state.norms)),
        schedule=round.schedule,
    )


def _after_change(state: State, change: Change, entry: Entry, events: list[Event]) -> State:
    members, when = dict(state.members), (state.clock, state.round)
    departed = dict(state.departed)
    for id in change.repair:
        events.append(Event(*when, state.name(id), "repaired", "its shared weights had the wrong hash"))
        if id in members:
            members[id] = replace(members[id], since=entry.index)
    for id, why in change.drop:
        departed[id] = state.last_round(id)
        members.pop(id, None)
        events.append(Event(*when, state.name(id), "left", why))
    for island in change.admit:
        members[island.id] = Member(island, last_round=departed.pop(island.id, 0), since=entry.index)
        events.append(Event(*when, island.name, "joined", island.shape))
    for id, address in change.addresses:
        if id in members:
            members[id] = replace(members[id], address=address)
    position = state.position.past(max((island.longest for island in change.admit), default=0))
    after = replace(
        state,
        position=replace(position, closed=change.close),
        members=members,
        departed=tuple(departed.items())[-MAX_DEPARTED:],
        coordinator=change.coordinator,
        owners=change.owners,
        owners_since=state.owners_since if change.owners == state.owners else entry.key,
        started=state.started or change.start,
        closed=change.close,
    )
    if after.coordinator != state.coordinator:
        why = f"took over from {state.name(state.coordinator)}"
        events.append(Event(*when, after.name(after.coordinator), "coordinator", why))
    return after


def _after_command(state: State, command: Command, index: int, events: list[Event]) -> State:
    state = replace(state, commands=(*state.commands, (command.ticket, index))[-MAX_COMMANDS:])
    when = (state.clock, state.round)
    match command.kind:
        case "save":
            events.append(Event(*when, "the run", "saved", "`skerry save` asked for checkpoints"))
            return replace(state, save_at=index)
        case "stop":
            events.append(Event(*when, "the run", "stopped", "`skerry stop` asked all to merge and save"))
            return replace(state, stop_at=state.stop_at or index)
        case "evict":
            events.append(Event(*when, command.name, "evicted", "`skerry evict` asked it to leave"))
            return replace(state, evicted=(*state.evicted, command.name)[-MAX_DEPARTED:])
        case "pull":
            events.append(Event(*when, "the run", "pulled", "`skerry pull` copied the shared weights"))
            return state
