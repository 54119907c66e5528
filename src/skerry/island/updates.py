"""An update on its way from a rank's device to the link, and an outer step on its way back."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from skerry import accelerator, codec
from skerry.accelerator import Fence
from skerry.codec import Code
from skerry.island.buffers import Audit, Buffer, Held
from skerry.link import local
from skerry.link.payloads import TileData
from skerry.link.specs import UNCOMPRESSED
from skerry.protocol.messages import Offer
from skerry.tensors.boxes import Box, dtype_of, from_bytes, memory
from skerry.tensors.flat import Live
from skerry.tensors.layout import Piece, Tile


class PackedPiece(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A piece of an update on the wire. A buffer goes whole, as its plain bytes."""

    box: Box | None
    """None for the whole tile."""
    weights: float
    """The norm of the shared weights there, which the merging rank may not hold."""
    data: memoryview
    follows: bool = False
    """It is an average of other weights, or follows them in some other way."""
    zeros: memoryview | None = None


class Update:
    def __init__(self, following: Collection[str] = (), zeros: Mapping[Buffer, Tensor] = {}) -> None:
        self._following, self._zeros = following, zeros
        self.codes: dict[Buffer, Code] = {}
        """On the host, like all that follows, once `ready`."""
        self.ready = Fence([])
        self._audits: dict[Buffer, Audit] = {}
        self._statistics: dict[Buffer, Tensor] = {}

    def add(self, buffer: Buffer, local: Tensor, bits: float) -> None:
        """`local` holds the model's values."""
        if buffer.trained:
            code = codec.encode(local, buffer.load(), bits, buffer.tile_size)
            self.codes[buffer] = code if local.is_cpu else code._replace(body=accelerator.download(code.body))
            self._audits[buffer] = buffer.audit()
        else:
            self._statistics[buffer] = accelerator.download(local)

    def requests(self, offer: Offer) -> Iterator[local.Request]:
        """Runs on a side thread: waits for the device, and packs each piece."""
        self.ready.wait()
        norm, weights, growth = 0.0, 0.0, 0.0
        for buffer, codes in self.codes.items():
            for held, size in zip(buffer.held, self._audits[buffer].complete().norms, strict=True):
                code = codes.part(held.start, held.piece.box.numel)
                norm, weights = math.hypot(norm, codec.norm(code)), math.hypot(weights, size)
                marks = self._zeros.get(buffer)
                own = None if marks is None else memoryview(pack_zeros(marks[held.start :][: code.numel]))
                follows = held.tile.spec.name in self._following
                yield _request(offer.round, held, size, codec.pack(code), follows, own)
        while self._statistics:
            buffer, flat = self._statistics.popitem()
            for held, values in zip(buffer.held, buffer.flat.views(flat), strict=True):
                shared = held.read(())[0]
                if not torch.equal(values, shared.to(values.dtype)):  # Only those that have changed are sent.
                    fact = _growth(values := values.to(shared.dtype), shared)
                    norm, growth = norm if math.isfinite(fact) else math.nan, max(growth, fact)
                    yield _request(offer.round, held, fact, memory(values))
        yield local.Offered(replace(offer, norm=norm, weights=weights, growth=growth))


def _request(round: int, held: Held, weights: float, data: bytes | memoryview, *more: Any) -> local.Encoded:
    box = held.piece.box
    encoded = PackedPiece(None if box == held.tile.box else box, weights, memoryview(data), *more)
    return local.Encoded(round, TileData(held.piece.tile, memoryview(msgspec.msgpack.encode(encoded))))


def _growth(values: Tensor, shared: Tensor) -> float:
    if not values.is_floating_point():
        return 0.0
    # Masks hold infinities on purpose; only new ones are a fault.
    new, old = (one.where(shared.isfinite(), 0).abs().max() for one in (values, shared))
    return math.nan if values.isnan().any() else float(new / (old + 1))


def decode_box(step: Code, tile: Box, box: Box) -> Tensor:
    """A tile's step at a box within it. Only the blocks that overlap the box are decoded."""
    code, skip = step.cut(*box.span(tile))
    return codec.decode(code).as_strided(box.shape, tile.strides(), skip)


def write_step(step: Code, marks: Tensor | None = None) -> bytes:
    """Marks for zeros go first, after a byte with which no code begins, and their length."""
    head = b"" if marks is None else b"\0" + len(packed := pack_zeros(marks)).to_bytes(4) + packed
    return head + codec.pack(step)


def _head(data: memoryview) -> int:
    return 5 + int.from_bytes(data[1:5]) if data and not data[0] else 0


def read_zeros(tile: Tile, data: memoryview) -> Tensor | None:
    """Where a tile's weights are to be zero after its step."""
    marked = tile.spec.kind == "trainable" and _head(data)
    return unpack_zeros(data[5:marked], tile.box.shape) if marked else None


def read_step(tile: Tile, data: memoryview) -> Code | Tensor:
    """A tile's outer step, or a buffer's new values."""
    if tile.spec.kind == "trainable":
        return codec.unpack(data[_head(data) :], tile.box.numel)
    return from_bytes(data, dtype_of(tile.spec.dtype), tile.box.shape)


class OuterStep:
    """What a rank has of one round's outer step. A side thread lays it out on the host, buffer by buffer."""

    def __init__(self, tiles: list[Tile], held: Callable[[Piece], Held | None]) -> None:
        self._tiles, self._held = tiles, held
        self._codes: dict[Buffer, Code] = {}
        self._values: dict[Held, Tensor] = {}
        self._zeros: dict[Held, Tensor] = {}
        self.packed: list[TileData] = []
        """For a rank that is rounds behind: a packed step takes a quarter of the room."""

    def stage(self, index: int, data: memoryview) -> None:
        tile = self._tiles[index]
        step, marks = read_step(tile, data), read_zeros(tile, data)
        for held in filter(None, map(self._held, tile.pieces)):
            buffer, box = held.buffer, held.piece.box
            if isinstance(step, Tensor):
                self._values[held] = step
                continue
            if marks is not None:
                self._zeros[held] = marks[box.within(tile.box)]
            if buffer not in self._codes:
                self._codes[buffer] = codec.blank(buffer.step_width, buffer.flat.numel, buffer.device)
            if (code := self._codes[buffer]).width == UNCOMPRESSED:
                target = code.body.view(torch.float32)[held.start : held.start + box.numel]
                target.view(box.shape).copy_(decode_box(step, tile.box, box))
            else:
                codec.overwrite(code, held.start, step.cut(*box.span(tile.box))[0], box.numel)

    def apply(self, buffer: Buffer, shared: Tensor) -> None:
        """To a buffer's values, on their device."""
        while self.packed:
            piece = self.packed.pop()
            self.stage(piece.tile, piece.data)
        if code := self._codes.pop(buffer, None):
            codec.add_into(shared, code.to(buffer.device))
        if self._zeros and buffer.trained:
            flat = torch.zeros(buffer.flat.numel, dtype=torch.bool, device=accelerator.HOST)
            for held, marks in zip(buffer.held, buffer.flat.views(flat), strict=True):
                if held in self._zeros:
                    marks.copy_(self._zeros[held])
            shared.masked_fill_(flat.to(buffer.device), 0)
        for held in (buffer.held[place] for place in self.assigned(buffer)):
            held.values.copy_(self._values[held])

    def assigned(self, buffer: Buffer) -> list[int]:
        """The places in the buffer of the statistics and counters that get new values."""
        return (
            []
            if buffer.trained
            else [place for place, held in enumerate(buffer.held) if held in self._values]
        )


# Keeps the last merge from filling in weights that are exactly zero on every island, as pruned ones are.
#
# An island that has such weights marks them in the updates of `finish()`, and hands those in only together
# with the others. Where all have made a mark, the outer step sets the shared weights to zero.

_CHANCE = 1e-3
"""Up to this share of a tensor's weights may be zero by accident, above all in bf16."""


class Zeros:
    def __init__(self) -> None:
        self.likely = False
        """Some weights have been seen to be zero."""
        self.marks: dict[Buffer, Tensor] = {}
        """On the host, for the model as the user's last step left it."""

    def note(self, buffer: Buffer, live: Live) -> None:
        """Before a round writes to the model, since the step in which it does may prove to be the last."""
        if self.likely and buffer not in self.marks:
            self.marks[buffer] = accelerator.download(buffer.flat.gather(live) == 0)

    def found(self, buffers: Iterable[Buffer], live: Live) -> bool:
        """Whether the model has zeros that the shared weights lack."""
        news = ((buffer, self._of(buffer, live) & (buffer.load() != 0)) for buffer in buffers)
        views = (view for buffer, new in news if new.any() for view in buffer.flat.views(new.cpu()))
        return any(view.count_nonzero() > _CHANCE * view.numel() for view in views)

    def settle(self, buffers: Iterable[Buffer], live: Live) -> None:
        """From now on, those buffers have marks and no others."""
        self.likely, self.marks = False, {buffer: self._of(buffer, live).cpu() for buffer in buffers}

    def _of(self, buffer: Buffer, live: Live) -> Tensor:
        zeros = buffer.flat.gather(live) == 0
        return zeros | self.marks[buffer].to(zeros.device) if buffer in self.marks else zeros


def pack_zeros(marks: Tensor) -> bytes:
    """The codec keeps zeros apart from all else, at about a bit a value."""
    return codec.pack(codec.encode(marks.float(), None, 1.5))


def unpack_zeros(data: memoryview, shape: tuple[int, ...]) -> Tensor:
    return codec.decode(codec.unpack(data, torch.Size(shape).numel())).view(shape) != 0
