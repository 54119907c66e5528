"""The island's copy of the shared weights, divided among its ranks, and what rounds do to the model.

An update is the model minus this copy. When its round commits, the model gains the step and loses what was
sent. All else stays in the model and leaves with the next update: what quantisation dropped, progress made
while the round was in flight, and the whole update if the round went ahead without it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import EllipsisType
from typing import IO

import torch
import xxhash
from torch import Tensor, nn

from skerry.compress import codec
from skerry.compress.layout import Box, Pieces, Spec
from skerry.diloco import model as models
from skerry.diloco.crew import Crew, SharedBundle
from skerry.errors import SetupError
from skerry.link import bundle
from skerry.link.replica import checksum


@dataclass(frozen=True)
class _Piece:
    """The block of a tensor that this rank has."""

    box: Box
    place: int
    """Among all the island's boxes."""
    ranks: tuple[int, ...]
    """All that have the same block."""
    holder: int
    """The one of them that keeps its shared weights."""


class Weights:
    def __init__(self, model: nn.Module, crew: Crew) -> None:
        self._model, self._crew = model, crew
        found = list(models.tensors(model).values())
        self.specs = tuple(spec for _, spec in found)
        if not any(spec.kind == "trainable" for spec in self.specs):
            raise SetupError(
                "The model has no parameter that requires a gradient, so there is nothing to merge."
            )
        own = [models.box(tensor, index) for index, (tensor, _) in enumerate(found)]
        by_rank = crew.agree(crew.gather(own, list[Box]), list[list[Box]])
        if crew.highest(crew.agree(self.specs, tuple[Spec, ...]) != self.specs)[0]:
            raise SetupError(
                "The ranks of this island built different models. Each must build the whole model."
            )
        self.boxes: list[Box] = []
        self._pieces: dict[int, _Piece] = {}
        self._shared: dict[int, Tensor] = {}
        loads = [0] * crew.size
        for index, spec in enumerate(self.specs):
            groups: dict[Box, list[int]] = {}
            for rank, boxes in enumerate(by_rank):
                groups.setdefault(boxes[index], []).append(rank)
            for box, ranks in groups.items():
                if not box.numel(spec):
                    continue
                holder = min(ranks, key=loads.__getitem__) if spec.kind == "trainable" else ranks[0]
                loads[holder] += box.numel(spec) * (spec.kind == "trainable")
                if crew.rank in ranks:
                    self._pieces[index] = _Piece(box, len(self.boxes), tuple(ranks), holder)
                self.boxes.append(box)

    def pack(self, saved: Mapping[str, Tensor], frozen: bool = True) -> IO[bytes] | None:
        """A bundle on rank 0: the `saved` outer state, with the model's own weights for any that it lacks."""
        writer = bundle.Writer() if self._crew.rank == 0 else None
        names = set(self._crew.agree(list(saved), list[str]))
        for tensor, spec in self._live():
            key = f"shared/{spec.name}"
            if spec.kind == "frozen" and not frozen:
                continue
            value = saved.get(key) if key in names else models.whole(tensor)
            if writer and value is not None:
                writer.add(key, value.to(bundle.dtype_of(spec.dtype)))
                for role in ("momentum", "residual"):
                    if (name := f"{role}/{spec.name}") in names:
                        writer.add(name, saved[name])
        return writer.finish() if writer else None

    def adopt(self, source: SharedBundle, keep: float | None) -> None:
        """Takes new shared weights, and moves the model to them plus `keep` of its progress, unless None."""
        for index, (tensor, spec) in enumerate(self._live()):
            if (name := f"shared/{spec.name}") not in source.tensors:
                continue
            values = source.read(name)
            if (piece := self._pieces.get(index)) is None:
                continue
            local, new = models.local(tensor), values[piece.box.slices]
            if piece.holder == self._crew.rank:
                if keep and spec.kind == "trainable":
                    _move(local, self._shared[index], new, keep)
                elif keep is not None:
                    local.copy_(new)
                if spec.kind != "frozen":
                    self._shared[index] = (
                        new.clone(memory_format=torch.contiguous_format) if piece.box.shape else values
                    )
            self._crew.spread(local, piece.holder, piece.ranks)

    def update(self, fragment: list[int], bits: float) -> Pieces:
        """This rank's share of the island's update."""
        pieces: Pieces = []
        for index, local, piece in self._each(fragment):
            if piece.holder != self._crew.rank:
                continue
            shared = self._shared[index]
            if self.specs[index].kind == "trainable":
                pieces.append((piece.box, codec.encode(local, shared, bits)))
            elif not torch.equal(local.cpu(), shared.to(local.dtype)):
                pieces.append((piece.box, bytes(bundle.memory(local.to("cpu", shared.dtype).contiguous()))))
        return pieces

    def advance(self, steps: Pieces, sent: Pieces, alone: bool) -> None:
        """Applies a round. A lone island's model is left as it is, and the shared weights follow it."""
        own, step_of = {box.tensor: data for box, data in sent}, {box.tensor: data for box, data in steps}
        for index, local, piece in self._each(sorted(step_of)):
            spec, step = self.specs[index], step_of[index]
            if piece.holder == self._crew.rank and spec.kind == "buffer":
                self._shared[index] = bundle.from_bytes(step, spec.dtype, spec.shape)
                if not alone:
                    local.copy_(self._shared[index])
            elif piece.holder == self._crew.rank:
                self._step(index, None if alone else local, step, own.get(index))
            if not alone:
                self._crew.spread(local, piece.holder, piece.ranks)

    def count_as_merged(self, sent: Pieces) -> None:
        """Ahead of `adopt`: the new shared weights hold this update, so it is no longer progress."""
        for box, data in sent:
            if self.specs[box.tensor].kind == "trainable":
                codec.add_into(self._shared[box.tensor], data)

    def intact(self, hashes: Mapping[int, bytes]) -> bool:
        places = ((self._pieces[index].place, shared) for index, shared in self._shared.items())
        return all(checksum(shared) == hashes[place] for place, shared in places if place in hashes)

    def fingerprint(self) -> str:
        """Of this rank's part of the model."""
        return xxhash.xxh3_64_hexdigest(b"".join(checksum(models.local(t).cpu()) for t, _ in self._live()))

    def reset(self) -> None:
        """Sets the model to the shared weights."""
        for index, local, piece in self._each(
            [i for i, spec in enumerate(self.specs) if spec.kind != "frozen"]
        ):
            if piece.holder == self._crew.rank:
                local.copy_(self._shared[index])
            self._crew.spread(local, piece.holder, piece.ranks)

    def _step(self, index: int, local: Tensor | None, step: bytes, sent: bytes | None) -> None:
        spec, box, shared = self.specs[index], self._pieces[index].box, self._shared[index]
        narrow = local is not None and local.itemsize < 4
        before = shared.clone() if narrow else shared
        block = codec.decode(step, spec.numel).view(spec.shape)[box.slices] if box.shape else None
        for target in [shared] if local is None or narrow else [shared, local]:
            if block is None:
                codec.add_into(target, step)
                continue
            for rows in _rows(target):
                target[rows] += block[rows].to(target.device)
        if local is not None and narrow:
            _move(local, before, shared, 1.0, sent)
        elif local is not None and sent:
            codec.add_into(local, sent, -1.0)

    def _live(self) -> list[tuple[Tensor, Spec]]:
        """Looked up afresh each time, since modules may replace their buffers."""
        found = list(models.tensors(self._model).values())
        if (now := tuple(spec for _, spec in found)) != self.specs:
            changed = min(set(now) ^ set(self.specs), key=str, default="the order of its tensors")
            raise SetupError(
                f"The model changed after DiLoCo was built: {changed}. To freeze, unfreeze or resize, call "
                "finish() on every island and build a new DiLoCo."
            )
        return found

    def _each(self, indices: list[int]) -> Iterator[tuple[int, Tensor, _Piece]]:
        live = self._live()
        return ((i, models.local(live[i][0]), self._pieces[i]) for i in indices if i in self._pieces)


def _move(local: Tensor, old: Tensor, new: Tensor, keep: float, sent: bytes | None = None) -> None:
    """Carries the model's progress from old shared weights to new ones.

    A bf16 model is measured against the shared weights as it could hold them. Otherwise rounding would count
    as progress, and undo every step that is smaller than its precision.
    """
    merged = codec.decode(sent, local.numel()).view(local.shape) if sent else None
    for rows in _rows(local):
        progress = local[rows].float() - old[rows].to(local.device, local.dtype)
        if merged is not None:
            progress -= merged[rows].to(local.device)
        local[rows] = progress.mul_(keep).add_(new[rows].to(local.device, local.dtype))
        del progress


def _rows(tensor: Tensor) -> list[slice | EllipsisType]:
    """Indices that cover the tensor in parts, so that a GPU never holds a copy of the whole."""
    if tensor.numel() <= (size := codec.part_size(tensor)):
        return [...]
    count = max(1, size * len(tensor) // tensor.numel())
    return [slice(start, start + count) for start in range(0, len(tensor), count)]
