"""A rank's gradients on their way to the link, their mean at an owner, and that mean on its way back.

Ranks that share a parameter first average their gradients of it. Under DDP that changes nothing, but an
optimizer that reduces gradients itself has not done so yet. All of them then get the same mean.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from typing import Any

import msgspec
import torch
from torch import Tensor

from skerry import accelerator, codec
from skerry.accelerator import HOST
from skerry.island.plan import Plan
from skerry.island.updates import PackedPiece, decode_box
from skerry.link import local
from skerry.link.payloads import TileData
from skerry.protocol.schedule import GRADIENT_BITS
from skerry.tensors import flat as flats
from skerry.tensors.boxes import is_sharded, shards
from skerry.tensors.flat import Flat, Live
from skerry.tensors.layout import Piece
from skerry.tensors.model import Model
from skerry.tensors.ranks import Ranks

_encoded = msgspec.msgpack.Decoder(PackedPiece)


def _bits(plan: Plan) -> float:
    return plan.among(2).bits if plan.method.gradients else GRADIENT_BITS


class Gradients:
    def __init__(self, plan: Plan, model: Model, ranks: Ranks, live: Live) -> None:
        """It serves for as long as the model's tensors stay in `live`, and no more are trained."""
        self.live, self.norm = live, 0.0
        """The norm is of what `encode` last gave."""
        self._tiles, self._ranks, self._bits = plan.tiles, ranks, _bits(plan)
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        for tile in (tile for tile in plan.tiles if tile.spec.kind == "trainable"):
            self._pieces[tile.spec.name] += tile.pieces
        self._parameters = {name: p for name, (p, _) in model.tensors().items() if name in self._pieces}
        self._sparse: dict[str, int] = {}
        self._scale = 1.0
        """By which a GradScaler has multiplied them."""
        lists = flats.by_sharers(
            (piece for own in self._pieces.values() for piece in own),
            live,
            lambda piece: plan.tiles[piece.tile].box.numel <= codec.SMALL,
        )
        self._flats = [Flat(own, live[own[0]].device, torch.float32) for own in lists]
        flats.give_carriers(self._flats)

    def encode(self, scale: float = 1.0) -> Iterator[local.Gradient]:
        """The pieces that this rank holds, but for tensors of which no rank has a gradient."""
        own, self._scale = {name for name, p in self._parameters.items() if p.grad is not None}, scale
        counts = self._ranks.summed([name in own for name in self._pieces])
        given, self.norm = {name for name, count in zip(self._pieces, counts, strict=True) if count}, 0.0
        with self._opened(own) as gradients:
            for flat in self._flats:
                if not any(self._name(piece) in given for piece in flat.pieces):
                    continue
                values, first = flat.gather(gradients), flat.pieces[0]
                self._ranks.average(values if scale == 1 else values.div_(scale), first.ranks)
                if first.holder == self._ranks.rank:
                    code = codec.encode(values, None, self._bits, self._tiles[first.tile].box.numel).to(HOST)
                    norm = math.hypot(self.norm, codec.norm(code))
                    self.norm = norm if math.isfinite(norm) else math.inf
                    yield local.Gradient(list(self._packed(flat, code, given)))

    def replace(self, tiles: Set[int], means: Mapping[int, memoryview]) -> None:
        """`means` has those of the tiles that this rank holds a piece of."""
        names = {self._tiles[tile].spec.name for tile in tiles}
        for name in names & self._parameters.keys():
            if (p := self._parameters[name]).grad is None and p.requires_grad:
                p.grad = torch.zeros_like(p, dtype=getattr(p, "grad_dtype", None) or p.dtype)
        own = {name for name, p in self._parameters.items() if name in names and p.grad is not None}
        with self._opened(own) as gradients:
            for flat in self._flats:
                if not (places := [i for i, piece in enumerate(flat.pieces) if piece.tile in tiles]):
                    continue
                if (first := flat.pieces[0]).holder == self._ranks.rank:
                    self._decode(flat, means)
                self._ranks.spread(flat.carried, first.holder, first.ranks)
                flat.scatter(gradients, (i for i in places if self._name(flat.pieces[i]) in own))

    def _name(self, piece: Piece) -> str:
        return self._tiles[piece.tile].spec.name

    @contextlib.contextmanager
    def _opened(self, names: set[str]) -> Iterator[Live]:
        """Where the pieces lie in the gradients of those tensors. Any other piece reads as zeros."""
        found, dense = dict[Piece, Tensor](), {}
        for name, p in self._parameters.items():
            if name not in names:
                zero = self.live[pieces[0]].new_zeros(()) if (pieces := self._pieces[name]) else None
                found |= {piece: zero.expand(piece.box.shape) for piece in pieces if zero is not None}
                continue
            gradient: Any = p.grad
            if gradient.is_sparse:
                self._sparse[name] = gradient.sparse_dim()
            if name in self._sparse:
                gradient = dense[name] = gradient.to_dense()
            if is_sharded(p) and gradient.placements != (placements := getattr(p, "placements")):  # noqa: B009
                gradient = p.grad = gradient.redistribute(placements=placements)
            parts = shards(gradient, name)
            found |= {
                piece: parts[piece.shard][piece.box.within(piece.shard)] for piece in self._pieces[name]
            }
        yield found
        for name, gradient in dense.items():
            self._parameters[name].grad = gradient.to_sparse(self._sparse[name])

    def _packed(self, flat: Flat, code: codec.Code, names: set[str]) -> Iterator[TileData]:
        for piece, start in zip(flat.pieces, flat.starts, strict=True):
            if (tile := self._tiles[piece.tile]).spec.name in names:
                data = memoryview(codec.pack(code.part(start, piece.box.numel)))
                encoded = PackedPiece(None if piece.box == tile.box else piece.box, 0.0, data)
                yield TileData(piece.tile, memoryview(msgspec.msgpack.encode(encoded)))

    def _decode(self, flat: Flat, means: Mapping[int, memoryview]) -> None:
        values = flat.carried if flat.device == HOST else torch.empty(flat.numel, device=HOST)
        for piece, view in zip(flat.pieces, flat.views(values), strict=True):
            if piece.tile in means:
                box = self._tiles[piece.tile].box
                view.copy_(decode_box(codec.unpack(means[piece.tile], box.numel), box, piece.box))
        if values is not flat.carried:
            flat.carried.copy_(accelerator.upload(values, flat.device))
        if self._scale != 1:
            flat.carried.mul_(self._scale)


class Summer:
    """On an owner's side thread. An island with no gradient of a tile counts as zero, as under DDP."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._means = plan, dict[int, Tensor]()

    def add(self, job: local.Sum) -> local.Summed | None:
        """Returns nothing while more are to come."""
        for share, piece in ((share, piece) for share, pieces in job.parts for piece in pieces):
            # What cannot be read is left out. The rounds name an island that sends such things.
            with contextlib.suppress(ValueError, IndexError, msgspec.DecodeError):
                self._add(piece, share)
        if job.more:
            return None
        means, self._means = self._means, {}
        codes = ((tile, codec.encode(mean, None, _bits(self._plan))) for tile, mean in means.items())
        pieces = [TileData(tile, memoryview(codec.pack(code))) for tile, code in codes]
        return local.Summed(job.go, job.batch, pieces)

    def _add(self, piece: TileData, share: float) -> None:
        whole, encoded = self._plan.tiles[piece.tile].box, _encoded.decode(piece.data)
        if (box := encoded.box or whole).overlap(whole) == box:
            code = codec.unpack(encoded.data, box.numel)
            if piece.tile not in self._means:
                self._means[piece.tile] = torch.zeros(whole.shape, dtype=torch.float32, device=HOST)
            codec.add_into(self._means[piece.tile][box.within(whole)], code, share)
