"""The link process's copy of the shared weights and outer state, and the arithmetic of a round."""

import functools
import math
import tempfile
from typing import IO

import msgspec
import torch
import xxhash
from torch import Tensor

from skerry.compress import codec, outer
from skerry.compress.layout import Box, Pieces, Recipe
from skerry.compress.method import Method
from skerry.link import bundle
from skerry.link.local import UnusableShare
from skerry.protocol.actions import Apply, Merge
from skerry.protocol.state import Entry, Key, State


def checksum(tensor: Tensor) -> bytes:
    return xxhash.xxh3_64_digest(bundle.memory(tensor.contiguous()))


class Replica:
    """Not thread-safe: the link process gives it one job at a time, in the order of the run's history."""

    def __init__(self, recipe: Recipe) -> None:
        self.state: State | None = None
        self.hashes = [b""] * len(recipe.tensors)
        self._recipe, self._fragments = recipe, recipe.fragments()
        self._slots = functools.lru_cache(maxsize=4)(recipe.slots)
        self._shared: dict[int, Tensor] = {}
        self._momentum: dict[int, Tensor] = {}
        self._residual: dict[int, Tensor] = {}
        self._proposed: tuple[Key, dict[int, Tensor]] | None = None

    @property
    def digest(self) -> bytes:
        return xxhash.xxh3_64_digest(b"".join(self.hashes))

    def box_hashes(self, boxes: list[Box]) -> list[bytes]:
        return [
            checksum(self._shared[b.tensor][b.slices]) if b.shape else self.hashes[b.tensor] for b in boxes
        ]

    def rehash(self) -> list[bytes]:
        for index, tensor in self._shared.items():
            self.hashes[index] = checksum(tensor)
        return list(self.hashes)

    @staticmethod
    def state_in(file: IO[bytes]) -> State | None:
        """The state of the run that an exported bundle belongs to."""
        state: State | None = msgspec.msgpack.decode(bundle.Reader(file).note, type=State | None)
        return state

    def load(self, file: IO[bytes]) -> None:
        """Takes what a bundle holds, and closes it. Shared weights that it leaves out stay as they are."""
        reader, state_type = bundle.Reader(file), outer.state_dtype(self._recipe.method)
        self._momentum, self._residual, self._proposed = {}, {}, None
        for index, spec in enumerate(self._recipe.tensors):
            for role, store in (
                ("shared", self._shared),
                ("momentum", self._momentum),
                ("residual", self._residual),
            ):
                if (name := f"{role}/{spec.name}") in reader.tensors:
                    if reader.tensors[name][2] != spec.shape:
                        raise ValueError(
                            f"{name} has the shape {list(reader.tensors[name][2])}, not that of {spec}"
                        )
                    store[index] = reader.read(name).to(
                        bundle.dtype_of(spec.dtype) if role == "shared" else state_type
                    )
        file.close()
        self.rehash()

    def export(self, roles: tuple[str, ...], known: list[bytes] | None = None) -> IO[bytes]:
        """A bundle of those roles, less the weights whose hashes are `known`, or else the frozen ones."""
        writer = bundle.Writer()
        if known is None:
            same = {index for index, spec in enumerate(self._recipe.tensors) if spec.kind == "frozen"}
        else:
            same = {
                index for index, digest in enumerate(self.rehash()) if known[index : index + 1] == [digest]
            }
        stores = {"shared": self._shared, "momentum": self._momentum, "residual": self._residual}
        for role in roles:
            for index, tensor in stores[role].items():
                if role != "shared" or index not in same:
                    writer.add(f"{role}/{self._recipe.tensors[index].name}", tensor)
        return writer.finish(msgspec.msgpack.encode(self.state))

    def norm(self, update: Pieces) -> float:
        """The size of an update. NaN if any of it is unfit to merge."""
        total = 0.0
        for box, data in update:
            spec = self._recipe.tensors[box.tensor]
            if spec.kind == "trainable":
                total = math.hypot(total, codec.norm(data, box.numel(spec)))
                continue
            value = bundle.from_bytes(data, spec.dtype, spec.shape)
            # Masks hold infinities on purpose; only new ones are a fault.
            if (value.isnan() | value.isinf() & self._shared[box.tensor].isfinite()).any():
                return math.nan
        return total

    def split(self, update: Pieces, owners: int) -> list[bytes]:
        slots = self._slots(owners)
        return [
            self._pack([piece for piece in update if slots[piece[0].tensor] == slot])
            for slot in range(owners)
        ]

    def merge(self, job: Merge) -> bytes:
        """The work-weighted mean of the shares, in the entry's order, through the outer rule."""
        round, specs = job.entry.round, self._recipe.tensors
        assert round is not None
        if round.restore:
            return job.shares[0]
        slots = self._slots(len(job.before.owners))
        owned = [index for index in self._fragments[job.before.next_fragment] if slots[index] == job.slot]
        offered: dict[int, list[tuple[int, Box, bytes]]] = {index: [] for index in owned}
        for work, share in zip(round.work, job.shares, strict=True):
            try:
                for box, data in self.unpack(share, owned):
                    offered[box.tensor].append((work.weight, box, data))
            except ValueError as error:
                raise UnusableShare(work.island, f"its update was malformed ({str(error)[:200]})") from error
        total = sum(work.weight for work in round.work)
        method, turn = self._rule(job.before, job.entry)
        steps: Pieces = []
        residuals = {}
        for index, pieces in offered.items():
            if specs[index].kind == "buffer":
                steps += [(Box(index), self._merge_buffer(index, pieces))] if pieces else []
                continue
            mean, square = self._mean(index, pieces, total)
            pieces.clear()  # Beside the largest tensor's mean, these would set the peak of memory.
            momentum = self._momentum_of(index)
            norms = math.sqrt(square), float(self._shared[index].norm())
            step, residual = outer.propose(
                mean, momentum, self._residual.get(index), method, turn, *norms, edge=specs[index].edge
            )
            steps.append((Box(index), step))
            del mean
            if residual is not None:
                residuals[index] = residual
        self._proposed = (job.entry.key, residuals)
        return self._pack(steps)

    def apply(self, job: Apply) -> Pieces:
        """Advances by a committed entry, and returns the steps that it took."""
        proposed, self._proposed, self.state = self._proposed, None, job.after
        if not job.entry.round or not job.parts:
            return []
        if job.entry.round.restore:
            with tempfile.TemporaryFile() as file:
                file.write(job.parts[0])
                file.flush()
                self.load(file)
            return []
        fragment = self._fragments[job.before.next_fragment]
        method, turn = self._rule(job.before, job.entry)
        steps = [step for part in job.parts for step in self.unpack(part, fragment)]
        for box, data in steps:
            index, spec = box.tensor, self._recipe.tensors[box.tensor]
            if spec.kind == "buffer":
                self._shared[index] = bundle.from_bytes(data, spec.dtype, spec.shape)
            else:
                outer.commit(self._shared[index], self._momentum_of(index), data, method, turn)
        for index in fragment:
            self.hashes[index] = checksum(self._shared[index])
            self._residual.pop(index, None)
        if proposed and proposed[0] == job.entry.key:
            self._residual.update(proposed[1])
        return steps

    def unpack(self, wire: bytes, allowed: list[int]) -> Pieces:
        """Raises ValueError unless every piece lies in an allowed tensor, and has the size that it should."""
        try:
            packed = msgspec.msgpack.decode(wire, type=Pieces)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from error
        pieces: Pieces = []
        room = {index: self._recipe.tensors[index].numel for index in allowed}
        for box, data in packed:
            if box.tensor not in room or not box.fits(spec := self._recipe.tensors[box.tensor]):
                raise ValueError(f"{box} is no part of this fragment")
            room[box.tensor] -= box.numel(spec)
            if room[box.tensor] < 0:
                raise ValueError(f"there are more values than {spec} holds")
            if spec.kind == "trainable":
                data = codec.unpack(data, box.numel(spec))
            elif box.shape or len(data) != spec.numel * bundle.dtype_of(spec.dtype).itemsize:
                raise ValueError(f"{len(data)} bytes are not the whole of {spec}")
            pieces.append((box, data))
        return pieces

    def _pack(self, pieces: Pieces) -> bytes:
        specs = self._recipe.tensors
        return msgspec.msgpack.encode(
            [
                (box, codec.pack(data) if specs[box.tensor].kind == "trainable" else data)
                for box, data in pieces
            ]
        )

    def _mean(self, index: int, pieces: list[tuple[int, Box, bytes]], total: int) -> tuple[Tensor, float]:
        """The weighted means of the updates and of their squared norms."""
        spec = self._recipe.tensors[index]
        mean, square = torch.zeros(spec.shape), 0.0
        for weight, box, data in pieces:
            codec.add_into(mean[box.slices], data, weight / total)
            square += weight / total * codec.norm(data, box.numel(spec)) ** 2
        return mean, square

    def _merge_buffer(self, index: int, pieces: list[tuple[int, Box, bytes]]) -> bytes:
        """Statistics take the weighted mean, and counters the value of the island that worked most."""
        spec = self._recipe.tensors[index]
        if not self._shared[index].is_floating_point():
            return max(pieces, key=lambda piece: piece[0])[2]
        total = sum(weight for weight, _, _ in pieces)
        mean = torch.zeros_like(self._shared[index])
        for weight, _, data in pieces:
            mean.add_(bundle.from_bytes(data, spec.dtype, spec.shape), alpha=weight / total)
        return bytes(bundle.memory(mean))

    def _momentum_of(self, index: int) -> Tensor:
        if index not in self._momentum:
            self._momentum[index] = torch.zeros_like(
                self._shared[index], dtype=outer.state_dtype(self._recipe.method)
            )
        return self._momentum[index]

    def _rule(self, before: State, entry: Entry) -> tuple[Method, outer.Turn]:
        """From committed facts alone, so that all islands rebuild the same momentum."""
        assert entry.round is not None
        every, method = self._recipe.among(len(before.trainers))
        return method, outer.Turn(
            islands=len(entry.round.work),
            clock=entry.round.clock,
            every=every,
            last=entry.round.last,
            alone=len(before.trainers) == 1,
        )
