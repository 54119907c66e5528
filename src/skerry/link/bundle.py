"""Named tensors in a nameless temporary file, written and read one at a time.

The ranks and the link process pass such files by descriptor, so that even kill -9 leaves none behind.
Layout: the tensors' bytes, a msgpack index, and the index's length in eight bytes.
"""

import math
import mmap
import os
import tempfile
from typing import IO

import msgspec
import torch
from torch import Tensor

from skerry.compress.layout import Size
from skerry.errors import SetupError

_ALIGNMENT = 64
_MAX_INDEX = 256 << 20


class _Index(msgspec.Struct):
    tensors: dict[str, tuple[Size, str, tuple[Size, ...]]]
    note: bytes


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is no tensor type")
    return dtype


def memory(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, writable in place."""
    return tensor.detach().reshape(-1).view(torch.uint8).numpy().data


def from_bytes(data: bytes, dtype: str, shape: tuple[int, ...]) -> Tensor:
    if len(data) != math.prod(shape) * dtype_of(dtype).itemsize:
        raise ValueError(f"{len(data)} bytes are no {dtype} tensor of shape {list(shape)}")
    tensor = torch.empty(shape, dtype=dtype_of(dtype), device="cpu")
    memory(tensor)[:] = data
    return tensor


class Writer:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (handed on by `finish`)
        self._index = _Index({}, b"")

    def add(self, name: str, tensor: Tensor) -> None:
        self._write(bytes(-self._file.tell() % _ALIGNMENT))
        self._index.tensors[name] = (self._file.tell(), dtype_name(tensor.dtype), tuple(tensor.shape))
        self._write(memory(tensor.detach().cpu().contiguous()))

    def finish(self, note: bytes = b"") -> IO[bytes]:
        self._index.note = note
        index = msgspec.msgpack.encode(self._index)
        self._write(index + len(index).to_bytes(8, "little"))
        return self._file

    def _write(self, data: bytes | memoryview) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise SetupError(
                f"A copy of the weights could not be written to {tempfile.gettempdir()}: {error}. "
                "Set TMPDIR to a folder with room for four times the model in fp32."
            ) from error


class Reader:
    """Raises ValueError for a malformed file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(os.pread(file.fileno(), 8, max(0, size - 8)), "little")
        if length > min(size - 8, _MAX_INDEX):
            raise ValueError("the bundle has no index")
        try:
            index = msgspec.msgpack.decode(os.pread(file.fileno(), length, size - 8 - length), type=_Index)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"the bundle's index is malformed: {error}") from error
        for name, (offset, dtype, shape) in index.tensors.items():
            end = offset + math.prod(shape) * dtype_of(dtype).itemsize
            if offset % _ALIGNMENT or end > size or math.prod(n or 1 for n in shape) > 2**48:
                raise ValueError(f"{name} lies outside its bundle")
        self.note, self.tensors = index.note, index.tensors

    def read(self, name: str) -> Tensor:
        offset, dtype, shape = self.tensors[name]
        tensor = torch.empty(shape, dtype=dtype_of(dtype), device="cpu")
        rest = memory(tensor)
        while rest:
            count = os.preadv(self._file.fileno(), [rest[: 1 << 30]], offset)
            rest, offset = rest[count:], offset + count
        return tensor

    def mapped(self) -> dict[str, Tensor]:
        """All the tensors, backed by the file rather than by memory."""
        pages = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        return {
            name: torch.frombuffer(pages, dtype=dtype_of(dtype), count=count, offset=offset).view(shape)
            if (count := math.prod(shape))
            else self.read(name)
            for name, (offset, dtype, shape) in self.tensors.items()
        }
