"""The bytes between islands: the greeting that opens a stream, and the frames that follow it.

Every decoder here raises ValueError for anything malformed, and allocates no more than it was sent, or
than MAX_MESSAGE.
"""

import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct

from skerry.errors import Error
from skerry.link.payloads import TileData
from skerry.link.specs import RunSpec
from skerry.protocol.messages import Message
from skerry.protocol.pairing import Go, Ready, Taker
from skerry.protocol.position import NOWHERE, Position
from skerry.protocol.state import Command, Count, Id, Island, Text
from skerry.protocol.status import Status

VERSION = 9
"""Covers the greeting, the messages, the codec's bytes and the arithmetic that applies a step."""
SERVICE, METHOD = "skerry.Link", "Lane"
MAX_FRAME = 16 << 20
MAX_MESSAGE = 96 << 20
"""Of all that is under way from one peer. No message grows with the model: the largest is a tile."""
MAX_CHUNK = 513 << 10
"""A read's reply fits in one."""
SMALL = 8 << 10
"""Messages up to this size travel whole, on the lane that bulk never blocks."""
LONGEST_LINGER = 600.0
"""Seconds that a link may stay for its followers after the run has ended."""

_MAGIC = b"skerry"
_WHOLE, _CHUNK = b"w", b"c"
_CHUNK_HEADER = struct.Struct("!cIII")
_MAX_UNFINISHED = 1024
_SPEC_FRAME = SMALL // 2
"""Each has a greeting's deadline to itself, and none overtakes another."""


class OtherVersion(ValueError):
    def __init__(self, version: int) -> None:
        super().__init__(
            f"This island speaks protocol version {VERSION}, and the run speaks version {version}. "
            "Install the same release of Skerry on every island."
        )


class Broken(Error):
    """A stream ended, or could not be opened. The message says why."""


class Stream(Protocol):
    """Delivers frames in order, or raises Broken."""

    @property
    def peer_host(self) -> str:
        """For an accepted stream: the address that it came from, which may be a NAT's or a proxy's."""

    async def read(self) -> bytes: ...
    async def write(self, frame: bytes) -> None: ...

    async def close(self) -> None:
        """An accepted stream closes when its handler returns."""


class Fate(Struct, frozen=True):
    """What a command has come to on one island."""

    name: Text
    state: Literal["waiting", "saved", "failed", "gone", "no-checkpoints", "evicted"]
    steps: Count | None = None


class Outcome(Struct, frozen=True):
    done: bool
    round: Count = 0
    islands: tuple[Fate, ...] = ()
    waiting: str = ""
    refusal: str = ""


class Hello(Struct, frozen=True):
    purpose: Literal["session", "lane", "probe", "status", "later", "command", "follow", "doctor"]
    """In an answer: "probe" if a session with the caller exists already, and "later" if the run is ending."""
    island: Island | None = None
    session: Count = 0
    run: Text = ""
    spec: Text = ""
    """The digest of the sender's RunSpec. If the two ends' differ, each sends its own after the greeting."""
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    """Where the sender listens."""
    dialled: Text = ""
    """The address at which the caller found the callee."""
    status: Status | None = None
    title: Text | None = None
    """The run's name. None from a coordinator that will take any."""
    command: Command | None = None
    outcome: Outcome | None = None
    position: Position = NOWHERE
    """Of the sender's run."""


class _Key(Struct, frozen=True, array_like=True):
    """Names something that can be read."""


class Frame(_Key, frozen=True, tag=1):
    """Bytes of an update or an outer step that a message has named. Only the last frame is short."""

    payload: Count
    start: Count


class OfRank(_Key, frozen=True, tag=2):
    """Weights, momentum or `state`, or their index. Only that rank understands the question."""

    rank: Count
    question: bytes


class RunState(_Key, frozen=True, tag=3):
    """The state that the node has committed."""


class WhichWeights(_Key, frozen=True, tag=4):
    """The state that its ranks' shared weights are of."""

    joiner: Id


class PutOutState(_Key, frozen=True, tag=5):
    """Has an empty reply once the objects in `state` can be read from the ranks."""


class WhoIsThere(_Key, frozen=True, tag=6):
    """The `Members` of the run."""


class WhatModel(_Key, frozen=True, tag=7):
    """The run's `Outline`."""


class WhatIsNew(_Key, frozen=True, tag=8):
    """Its `News`. The node then keeps the outer steps after that round, within its limit."""

    follower: Id
    after: Count | None
    """None for the round that the island's ranks have reached."""
    wait: bool = False
    """If nothing is new, reply a second later, or as soon as something is."""


class StepTiles(_Key, frozen=True, tag=9):
    """A list of `TileData`, without the tiles that the round left alone."""

    follower: Id
    round: Count
    tiles: list[Count]


class Done(_Key, frozen=True, tag=10):
    """Nothing more need be kept."""

    follower: Id


JoinKey = RunState | WhichWeights | PutOutState
Key = Frame | OfRank | JoinKey | WhoIsThere | WhatModel | WhatIsNew | StepTiles | Done


class Read(Struct, frozen=True, array_like=True, tag=101):
    ticket: Count
    target: Id
    """0 for the node that this is sent to."""
    key: Key


class Reply(Struct, frozen=True, array_like=True, tag=102):
    ticket: Count
    data: memoryview | None = None
    round: Count = 0
    """The last round that these values hold."""


NOTHING = Reply(0)


class Roster(Struct, frozen=True, array_like=True, tag=120):
    """The islands that a relay can forward to."""

    islands: list[Id]


class Forward(Struct, frozen=True, array_like=True, tag=121):
    """A frame of a tunnel through the relay, or with none its end."""

    peer: Id
    """To the relay, whom it is for. From the relay, whom it is from."""
    tunnel: Count
    frame: memoryview | None
    background: bool = False


class Gradient(Struct, frozen=True, array_like=True, tag=132):
    """One batch of an island's gradients, for its owner. Tiles that have no gradient are left out."""

    serial: Count
    batch: Count
    pieces: list[TileData]


class Mean(Struct, frozen=True, array_like=True, tag=133):
    """The answer to a `Gradient`."""

    takers: tuple[Taker, ...]
    batch: Count
    pieces: list[TileData]


Gradients = Ready | Go | Gradient | Mean
Traffic = Message | Read | Reply | Roster | Forward | Gradients

_Decoded = TypeVar("_Decoded")
_hello = msgspec.msgpack.Decoder(Hello)
_run_spec = msgspec.msgpack.Decoder(RunSpec)


def _decode(decoder: msgspec.msgpack.Decoder[_Decoded], data: bytes | memoryview) -> _Decoded:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, RecursionError, Error) as error:
        raise ValueError(f"malformed message: {error}") from error


def greeting(hello: Hello) -> bytes:
    """The first eight bytes keep this form in every version, so that a mismatch can always be named."""
    return _MAGIC + VERSION.to_bytes(2) + msgspec.msgpack.encode(hello)


def is_greeting(frame: bytes | memoryview) -> bool:
    return len(frame) >= 8 and frame[: len(_MAGIC)] == _MAGIC


def read_greeting(frame: bytes) -> Hello:
    if not is_greeting(frame):
        raise ValueError("not a Skerry greeting")
    if (version := int.from_bytes(frame[6:8])) != VERSION:
        raise OtherVersion(version)
    return _decode(_hello, memoryview(frame)[8:])


def spec_frames(run_spec: RunSpec) -> list[bytes]:
    data = zlib.compress(msgspec.msgpack.encode(run_spec), 1)
    return [data[at : at + _SPEC_FRAME] for at in range(0, len(data), _SPEC_FRAME)]


class SpecReader:
    def __init__(self) -> None:
        self._unpacker, self._data = zlib.decompressobj(), bytearray()

    def add(self, frame: bytes) -> RunSpec | None:
        """The spec, after its last frame."""
        try:
            self._data += self._unpacker.decompress(frame, MAX_MESSAGE + 1 - len(self._data))
        except zlib.error as error:
            raise ValueError(f"malformed message: {error}") from error
        if len(self._data) > MAX_MESSAGE:
            raise ValueError(f"a list of tensors past the limit of {MAX_MESSAGE} bytes")
        return _decode(_run_spec, memoryview(self._data)) if self._unpacker.eof else None


def encode(message: Traffic, name: Callable[[Any], Any] | None = None) -> bytes:
    """`name` gives what stands for a payload."""
    return msgspec.msgpack.encode(message, enc_hook=name)


def whole(*messages: bytes) -> bytes:
    return b"".join([_WHOLE, *(part for data in messages for part in (len(data).to_bytes(4), data))])


def chunks(data: bytes, number: int, lanes: int, largest: int = MAX_CHUNK) -> Iterator[bytes]:
    size = min(largest, max(2 * SMALL, -(-len(data) // lanes)))
    count, rest = -(-len(data) // size), memoryview(data)
    for index in range(count):
        yield (
            _CHUNK_HEADER.pack(_CHUNK, number % 2**32, index, count) + rest[index * size : (index + 1) * size]
        )


class Assembler:
    """Puts one peer's messages together from frames that arrive on several lanes."""

    def __init__(self, find: Callable[[type, Any], Any] | None = None, limit: int = MAX_MESSAGE) -> None:
        """`find` gives the payload that a name stands for."""
        self._traffic: msgspec.msgpack.Decoder[Traffic] = msgspec.msgpack.Decoder(Traffic, dec_hook=find)
        self._limit, self._held = limit, 0
        self._unfinished: dict[tuple[int, int], dict[int, memoryview]] = {}

    def add(self, frame: bytes) -> Iterator[Traffic]:
        """The messages that the frame completes."""
        if frame[:1] == _WHOLE:
            rest = memoryview(frame)[1:]
            while rest:
                end = 4 + int.from_bytes(rest[:4])
                yield _decode(self._traffic, rest[4:end])
                rest = rest[end:]
            return
        if frame[:1] != _CHUNK or len(frame) <= _CHUNK_HEADER.size:
            raise ValueError("a frame of no known kind")
        _, number, index, count = _CHUNK_HEADER.unpack_from(frame)
        pieces = self._unfinished.setdefault((number, count), {})
        if index >= count or index in pieces:
            raise ValueError("a chunk out of place")
        pieces[index] = memoryview(frame)[_CHUNK_HEADER.size :]
        self._held += len(pieces[index])
        if self._held > self._limit or len(self._unfinished) > _MAX_UNFINISHED:
            raise ValueError(f"messages past the limit of {self._limit} bytes")
        if len(pieces) == count:
            data = pieces[0] if count == 1 else memoryview(b"".join(pieces[index] for index in range(count)))
            del self._unfinished[number, count]
            self._held -= len(data)
            yield _decode(self._traffic, data)
