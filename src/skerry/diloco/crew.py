"""The island's ranks acting as one. Every rank must make the same calls in the same order."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from skerry.errors import LinkError
from skerry.link import bundle
from skerry.shutdown import settle_at_exit

# Rank 0 never keeps the others waiting for the run, only for its own step or disk.
_TIMEOUT = timedelta(minutes=45)


def place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Crew:
    def __init__(self) -> None:
        settle_at_exit()
        self.rank, self.size = place()
        # A group of its own on the CPU: no GPU has to drain, and the model's collectives are not disturbed.
        self._group: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.size > 1 else None

    def highest(self, *numbers: int) -> list[int]:
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        with self._guard():
            dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
        return values.tolist()

    def agree(self, value: Any, kind: Any) -> Any:
        """Rank 0's value, on every rank."""
        if self.size == 1:
            return value
        data = msgspec.msgpack.encode(value) if self.rank == 0 else b""
        [length] = self.highest(len(data))
        shared = self._padded(data, length)
        self.spread(shared, 0)
        return value if self.rank == 0 else msgspec.msgpack.decode(bundle.memory(shared), type=kind)

    def gather(self, value: Any, kind: Any) -> list[Any]:
        """Every rank's value on rank 0, and nothing on the others."""
        if self.size == 1:
            return [value]
        data = msgspec.msgpack.encode(value)
        with self._guard():
            if self.rank != 0:
                dist.send(torch.tensor([len(data)], device="cpu"), 0, self._group)
                dist.send(self._padded(data, len(data)), 0, self._group)
                return []
            values, length = [value], torch.tensor([0], device="cpu")
            for rank in range(1, self.size):
                dist.recv(length, rank, self._group)
                dist.recv(received := self._padded(b"", int(length)), rank, self._group)
                values.append(msgspec.msgpack.decode(bundle.memory(received), type=kind))
        return values

    def spread(self, tensor: Tensor, source: int, ranks: tuple[int, ...] | None = None) -> None:
        """Overwrites the tensor with the source's, on those ranks or on all. Only they call this."""
        count = self.size if ranks is None else len(ranks)
        if count == 1 or not tensor.numel():
            return
        everyone = count == self.size
        carrier = (tensor if everyone else tensor.cpu()).contiguous()
        raw = carrier.view(-1).view(torch.uint8)
        with self._guard():
            if everyone:
                dist.broadcast(raw, source, self._group if raw.is_cpu else None)
            elif self.rank != source:
                dist.recv(raw, source, self._group)
            else:
                for rank in ranks or ():
                    if rank != source:
                        dist.send(raw, rank, self._group)
        if carrier is not tensor and self.rank != source:
            tensor.copy_(carrier)

    @staticmethod
    def _padded(data: bytes, length: int) -> Tensor:
        return torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise LinkError(
                f"Rank {self.rank} has lost another rank of its island, so the island leaves the run. "
                f"That rank's log holds the cause. Restart the island to rejoin. ({error})"
            ) from error


class SharedBundle:
    """A bundle that rank 0 holds, read by all ranks a tensor at a time."""

    def __init__(self, crew: Crew, reader: bundle.Reader | None) -> None:
        self._crew, self._reader = crew, reader
        listing = (reader.note, reader.tensors) if reader else None
        self.note, self.tensors = crew.agree(
            listing, tuple[bytes, dict[str, tuple[int, str, tuple[int, ...]]]]
        )

    def describe(self, name: str, device: str = "meta") -> Tensor:
        _, dtype, shape = self.tensors[name]
        return torch.empty(shape, dtype=bundle.dtype_of(dtype), device=device)

    def read(self, name: str) -> Tensor:
        tensor = self._reader.read(name) if self._reader else self.describe(name, "cpu")
        self._crew.spread(tensor, 0)
        return tensor
