"""What an island's ranks and its link process say to each other. Each rank has a connection of its own."""

import socket
from typing import Literal

import msgspec
from msgspec import Struct

from skerry.link.payloads import TileData
from skerry.link.run import Run
from skerry.link.specs import RunSpec
from skerry.link.wire import Read, Reply
from skerry.protocol import pairing
from skerry.protocol.messages import Digest, Offer, Saved, Stage
from skerry.protocol.position import NOWHERE, Position
from skerry.protocol.rules import Timeouts
from skerry.protocol.state import UNFITTED, Id, Key, Schedule
from skerry.protocol.status import Metrics, Status

HEADER = 8


class _Local(Struct, frozen=True, tag=True):
    pass


class Start(_Local, frozen=True):
    """A coordinator that does not train has no spec of the run, until an island brings one."""

    run: Run
    timeouts: Timeouts
    run_spec: RunSpec | None = None
    shape: str = ""
    resumed: int = 0
    has_state: bool = False
    saves: bool = False
    folder: str = ""
    """Where the link may keep a note for the island's next start."""
    precision: str = ""
    position: Position = NOWHERE
    deleted: Position = NOWHERE
    """Of a later state that it had saved, and that a person has deleted."""
    relays: bool = False


class Routes(_Local, frozen=True):
    """For each tile: its number of values, the rank that merges it, and the ranks that hold a part."""

    sizes: list[int]
    mergers: list[int]
    holders: list[tuple[int, ...]]


class Encoded(_Local, frozen=True):
    round: int
    piece: TileData


class Offered(_Local, frozen=True):
    """Follows a rank's pieces, with that rank's share of the island's offer."""

    offer: Offer


class Merged(_Local, frozen=True):
    key: Key
    piece: TileData
    fault: tuple[int, str] | None = None
    """The place of an update that could not be read, and why."""


class Progress(_Local, frozen=True):
    steps: int
    step_seconds: float
    busy: float
    stage: Stage
    working: bool = False
    """The ranks are encoding or applying a round, however long that takes."""
    farewell: str = ""
    metrics: Metrics = {}


class Taken(_Local, frozen=True):
    """The rank has carried out that many orders. The ranks' digests add up to the island's."""

    count: int
    digest: Digest | None


class Fetched(_Local, frozen=True):
    serial: int
    whole: bool


class WantState(_Local, frozen=True):
    """The clock has gone back, so the objects in `state` are of a later step. The answer is `FetchState`."""


class Transfer(_Local, frozen=True):
    """In either direction. A rank that asks for the target 0 asks its own island."""

    message: Read | Reply


class Written(_Local, frozen=True):
    """This rank's part of a checkpoint that a command asked for."""

    saved: Saved


class Gradient(_Local, frozen=True):
    pieces: list[TileData]


class Ready(_Local, frozen=True):
    """Follows a rank's gradients. The ranks number their exchanges alike."""

    number: int
    ready: pairing.Ready


class Summed(_Local, frozen=True):
    go: pairing.Go
    batch: int
    pieces: list[TileData]


Request = (
    Start
    | Routes
    | Encoded
    | Offered
    | Merged
    | Progress
    | Taken
    | Fetched
    | WantState
    | Transfer
    | Written
    | Gradient
    | Ready
    | Summed
)


class Facts(Struct, frozen=True, array_like=True):
    """What the outer rule knows of a round. All of it is committed, so every island sees the same."""

    key: Key
    round: int
    clock: int
    contributors: int
    islands: int
    last: bool
    schedule: Schedule = UNFITTED
    idle_weight: int = 0
    plain: bool = False
    led: bool = False


class Merge(_Local, frozen=True):
    """To a tile's merging rank, with islands' work and pieces. Large ones take several messages."""

    facts: Facts
    tile: int
    updates: list[tuple[int, list[memoryview]]]
    scales: dict[int, float] = {}
    """The share to take of the updates in those places, which are clipped. Buffers are taken whole."""
    first: int = 0
    """The place of the first of these updates among the round's."""
    total: int = 0
    """The work of all the round's updates, unless these are all."""
    more: bool = False


class Stepped(_Local, frozen=True):
    """A tile of a committed outer step. `Step` follows the last."""

    facts: Facts
    piece: TileData


class Step(_Local, frozen=True):
    """A round has committed."""

    round: int
    clock: int
    islands: int
    """How many train in the run."""
    included: bool
    alone: bool
    """The shared weights follow this island's model, which stays as it is."""
    reset: bool
    away: bool
    """This island was no member."""
    restore: bool
    unfrozen: tuple[int, ...] = ()
    schedule: Schedule = UNFITTED
    scale: float = 1.0
    """If it is included: the share of its update that the round took."""
    position: Position = NOWHERE


class Changed(_Local, frozen=True):
    member: bool
    position: Position
    islands: int


class Abandon(_Local, frozen=True):
    """The island has left its run. The next one's rounds count from 0."""


class Fetch(_Local, frozen=True):
    """Fetch the shared weights that differ from the donor's. Nothing is applied until `Adopt`."""

    serial: int
    donor: Id
    frozen_from: Id
    round: int
    last_round: int
    """The last round that held this island's work."""
    restored_at: int
    repair: bool
    unfrozen: tuple[int, ...] = ()
    scale: float = 1.0
    """The share of its update that `last_round` took."""


class Adopt(_Local, frozen=True):
    run: str
    round: int
    clock: int
    islands: int
    incomplete: bool
    member: bool
    unfrozen: tuple[int, ...] = ()
    schedule: Schedule = UNFITTED
    position: Position = NOWHERE


class Build(_Local, frozen=True):
    run_spec: RunSpec


class Begin(_Local, frozen=True):
    """Training may start."""

    late: bool
    resumed: int
    positions: tuple[int, ...]
    donor: Id | None = None
    """An island whose `state` is ready to be fetched."""
    overruled: bool = False
    """The island's checkpoint is of another experiment, or of steps that the run does not have."""
    under_way: bool = False
    """The run had been training for a while when this island came."""


class FetchState(_Local, frozen=True):
    donor: Id


class Call(_Local, frozen=True):
    round: int


class ServeState(_Local, frozen=True):
    """A joiner needs the objects in `state`."""


class Obey(_Local, frozen=True):
    """A person's command, which that entry holds."""

    kind: Literal["save", "stop", "evict"]
    index: int


class End(_Local, frozen=True):
    closed: bool
    """The run is over, rather than left."""
    alone: bool = False


Order = Step | Changed | Abandon | Fetch | Adopt | Build | Begin | FetchState | Call | ServeState | Obey | End
"""All ranks get the same orders, and carry each out at the same step."""


class Failure(_Local, frozen=True):
    message: str
    setup: bool = False


class Note(_Local, frozen=True):
    level: int
    text: str


class News(_Local, frozen=True):
    status: Status


class Sum(_Local, frozen=True):
    """To any rank of an owner: one batch of gradients, with each island's share of the mean."""

    go: pairing.Go
    batch: int
    parts: list[tuple[float, list[TileData]]]
    more: bool = False
    """Other islands' parts follow."""


class Mean(_Local, frozen=True):
    """Tiles of the islands' mean gradient. `Averaged` follows the last."""

    number: int
    pieces: list[TileData]


class Averaged(_Local, frozen=True):
    number: int
    step: int
    """The one that the islands are taking."""
    tiles: list[int]
    """Those that have a mean. With none, the island keeps its own gradients."""


Notice = Order | Merge | Stepped | Sum | Mean | Averaged | Transfer | Failure | Note | News

_encoder = msgspec.msgpack.Encoder()


def encode(message: _Local) -> bytearray:
    data = bytearray(HEADER)
    _encoder.encode_into(message, data, HEADER)
    data[:HEADER] = (len(data) - HEADER).to_bytes(HEADER)
    return data


def read(connection: socket.socket, size: int) -> bytearray:
    """Raises EOFError once the other side is gone."""
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return data
