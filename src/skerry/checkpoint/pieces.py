"""One rank's pieces of the island's tensors: copied aside, written, and read back under any sharding."""

import contextlib
import json
import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor

from skerry.checkpoint.folder import DamagedError, index_name, tensors_name
from skerry.diloco.model import local
from skerry.errors import SetupError


def writes(tensor: Tensor, rank: int) -> bool:
    """Whether this rank is the first that holds its piece of a tensor of the whole island."""
    if not isinstance(tensor, DTensor):
        return rank == 0
    place = tensor.device_mesh.get_coordinate()
    return place is not None and not any(
        i and placement.is_replicate() for i, placement in zip(place, tensor.placements, strict=True)
    )


def _chunk(tensor: Tensor) -> ChunkStorageMetadata:
    if isinstance(tensor, DTensor):
        chunk: ChunkStorageMetadata = tensor.__create_chunk_list__()[0]
        return chunk
    return ChunkStorageMetadata(torch.Size([0] * tensor.ndim), tensor.shape)


@dataclass
class Part:
    """What one rank saves."""

    rank: int
    trees: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    places: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """For each piece, the full tensor's shape and the piece's offsets in it."""
    _keys: dict[int, tuple[str, Tensor]] = field(default_factory=dict)
    _used: set[str] = field(default_factory=set)

    def store_common(self, path: str, tensor: Tensor) -> str:
        """Adds a tensor that is either sharded or equal on all ranks."""
        return self._store(path, tensor, writes(tensor, self.rank))

    def store_own(self, path: str, tensor: Tensor) -> str:
        """Adds a tensor that, unless it is sharded, may differ between ranks."""
        if isinstance(tensor, DTensor):
            return self.store_common(path, tensor)
        return self._store(f"{path}@{self.rank}", tensor, True)

    def _store(self, key: str, tensor: Tensor, write: bool) -> str:
        if id(tensor) in self._keys:
            return self._keys[id(tensor)][0]
        if isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements):
            raise SetupError(f"A checkpoint cannot hold {key}, a partial DTensor. Redistribute it first.")
        while key in self._used:
            key += "'"
        self._used.add(key)
        self._keys[id(tensor)] = key, tensor  # Holding the tensor keeps its id from being reused.
        if write:
            self.tensors[key] = local(tensor)
            self.places[key] = {"shape": list(tensor.shape), "offsets": list(_chunk(tensor).offsets)}
        return key

    def detach(self, staging: "Staging") -> None:
        """Swaps the tensors stored so far for copies, so that training may go on."""
        self.tensors = staging.copy(self.tensors)
        self._keys.clear()

    def write(self, path: Path) -> None:
        try:
            save_file(
                {key: t.contiguous() for key, t in self.tensors.items()}, path / tensors_name(self.rank)
            )
        except (SafetensorError, RuntimeError) as error:
            raise OSError(str(error)) from error
        (path / index_name(self.rank)).write_text(json.dumps({"trees": self.trees, "places": self.places}))
        # safetensors ignores the umask. Some mounts have no modes to change.
        with contextlib.suppress(OSError):
            shutil.copymode(path / index_name(self.rank), path / tensors_name(self.rank))


class Staging:
    """Host memory for the copies. It is reused, since faulting pages in costs far more than copying."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def reserve(self, sizes: Iterable[int]) -> None:
        # NumPy asks the kernel for huge pages and, unlike torch, fills them without a pool of threads.
        self._buffers += [torch.from_numpy(np.ones(size, np.uint8)) for size in sizes if size]

    def copy(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The copies stay valid until the next call."""
        spare = defaultdict(list)
        for buffer in self._buffers:
            spare[len(buffer)].append(buffer)
        self._buffers, copies = [], {}
        for key, tensor in tensors.items():
            if not (size := tensor.nbytes):
                copies[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                continue
            buffer = spare[size].pop() if spare[size] else torch.from_numpy(np.empty(size, np.uint8))
            self._buffers.append(buffer)
            copies[key] = buffer.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        return copies


class Reader:
    """A checkpoint's tensors. Its files stay open, so pruning by another island cannot take them away."""

    def __init__(self, path: Path, ranks: int) -> None:
        self.trees: list[dict[str, Any]] = []
        self._shapes: dict[str, torch.Size] = {}
        self._pieces: dict[str, list[tuple[torch.Size, Any]]] = defaultdict(list)
        try:
            for rank in range(ranks):
                index = json.loads((path / index_name(rank)).read_bytes())
                file = safe_open(path / tensors_name(rank), "pt")
                self.trees.append(index["trees"])
                for key, place in index["places"].items():
                    self._shapes[key] = torch.Size(place["shape"])
                    self._pieces[key].append((torch.Size(place["offsets"]), file))
        except (OSError, ValueError, SafetensorError) as error:
            raise DamagedError(f"it cannot be read ({error})") from error

    def describe(self, key: str) -> Tensor:
        """A tensor with no values, of the saved shape and type."""
        dtype = self._pieces[key][0][1].get_tensor(key).dtype
        return torch.empty(self._shapes[key], dtype=dtype, device="meta")

    def fill(self, key: str, target: Tensor) -> Tensor:
        """Writes into `target`, in place, the saved values of the region that this rank holds."""
        pieces = [(offsets, file.get_tensor(key)) for offsets, file in self._pieces[key]]
        chunks = [ChunkStorageMetadata(offsets, piece.shape) for offsets, piece in pieces]
        saved = TensorStorageMetadata(TensorProperties(), self._shapes[key], chunks)
        values, filled = local(target), 0
        for item in create_read_items_for_chunk_list(key, saved, [_chunk(target)]):
            assert item.storage_index.index is not None
            source = _region(pieces[item.storage_index.index][1], item.storage_offsets, item.lengths)
            _region(values, item.dest_offsets, item.lengths).copy_(source)
            filled += source.numel()
        if filled < values.numel():
            raise SetupError(f"It holds only part of {key}. Every rank must pass the same model and state.")
        return target


def _region(tensor: Tensor, offsets: torch.Size, lengths: torch.Size) -> Tensor:
    return tensor[tuple(slice(at, at + length) for at, length in zip(offsets, lengths, strict=True))]
