"""Updates as bytes.

An encoded piece is an 8-byte header (its number of values times 256, plus their width in bits), and then
either raw fp32 values or the scales and codes that reference.py describes. All of it is little-endian.
`pack` shrinks a piece for the wire. Malformed bytes raise ValueError.
"""

import math
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

import numpy
import torch
import zstandard
from torch import Tensor

from skerry.compress import reference
from skerry.compress.method import UNCOMPRESSED
from skerry.compress.reference import BLOCK

try:
    kernel: ModuleType | None = import_module("skerry.compress._kernel")
except ImportError:  # Installed without a C compiler.
    kernel = None

_HEADER = 8
_SMALL = 4096
"""Pieces of up to this many values get 8 bits: they cost little, and have no bulk to hide errors in."""
_STORED, _ZSTD = b"\0", b"\1"


def encode(local: Tensor, base: Tensor | None, bits: float) -> bytes:
    """The update `local - base`, compressed on `local`'s device. `base` is contiguous fp32 on the CPU."""
    local = local.detach().reshape(-1)
    numel = len(local)
    if base is not None and base.numel() != numel:
        raise ValueError(f"local has {numel} values, but base has {base.numel()}")
    width, spacing = _precision(bits, numel)
    header = _header(numel, width)
    if not numel:
        return header
    if kernel and width != UNCOMPRESSED and _is_plain(local) and (base is None or _is_plain(base)):
        return b"".join([header, *_quantise(local, base, width, spacing)])
    parts, size = [], part_size(local)
    for start in range(0, numel, size):
        values = local[start : start + size].float().contiguous()
        if base is not None:
            # Rounding base first keeps what a bf16 weight cannot hold out of the update.
            values = values - base.view(-1)[start : start + size].to(local.device, local.dtype)
        parts.append(_quantise(values.float(), None, width, spacing))
    return b"".join([header, *(scales for scales, _ in parts), *(codes for _, codes in parts)])


def part_size(tensor: Tensor) -> int:
    """How many values to work on at a time, so that copies fit a CPU's cache, or take little of a GPU."""
    return 2**18 if tensor.is_cpu else 2**20


def decode(data: bytes, numel: int, device: torch.device | str = "cpu") -> Tensor:
    """The flat fp32 values, bit-identical on every machine."""
    width, body = _open(data, numel)
    if not numel:
        return torch.empty(0, dtype=torch.float32, device=device)
    if width == UNCOMPRESSED:
        return _tensor(body, torch.float32, device)
    if kernel and torch.device(device).type == "cpu":
        values = numpy.empty(numel, numpy.float32)  # Unlike torch, it asks for huge pages, which fill faster.
        kernel.dequantise(body, width, values, False, 1.0)
        return torch.from_numpy(values)
    split = _scales_size(numel)
    scales, codes = _tensor(body[:split], torch.bfloat16, device), _tensor(body[split:], torch.uint8, device)
    return reference.dequantise(scales, codes, width)[:numel]


def add_into(target: Tensor, data: bytes, scale: float = 1.0) -> None:
    """`target += scale * decode(data)`, in place."""
    target = target.detach()
    width, body = _open(data, target.numel())
    if kernel and width != UNCOMPRESSED and _is_plain(target):
        kernel.dequantise(body, width, _memory(target), True, scale)
    elif target.numel() > (size := part_size(target)) and target.is_contiguous():
        pieces = _parts(body, width, target.numel(), size)
        for part, piece in zip(target.view(-1).split(size), pieces, strict=True):
            add_into(part, piece, scale)
    else:
        # Two roundings, as in the kernel: add_(alpha=) fuses them on some machines only.
        target.add_(decode(data, target.numel(), target.device).mul_(scale).view(target.shape))


def norm(data: bytes, numel: int) -> float:
    """The Euclidean norm of the values. It is not finite if any of them is not."""
    width, body = _open(data, numel)
    if kernel and width != UNCOMPRESSED:
        return float(kernel.norm(body, width, numel))
    return float(torch.linalg.vector_norm(decode(data, numel), dtype=torch.float64))


def pack(data: bytes) -> bytes:
    """Shrinks an encoded piece without loss. Most codes are near zero, which Huffman coding exploits."""
    numel = int.from_bytes(data[1:_HEADER], "little")
    width, body = _open(data, numel)
    if width != UNCOMPRESSED:
        # Matches in noise cost more than they save, so look for long runs only.
        settings = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, write_content_size=True
        )
        stream = zstandard.ZstdCompressor(compression_params=settings).compressobj(len(data))
        # Scales and codes follow different distributions, so each gets its own Huffman table.
        split = _scales_size(numel)
        parts = [stream.compress(data[: _HEADER + split]), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
        parts += [stream.compress(body[split:]), stream.flush()]
        if sum(map(len, parts)) < len(data):
            return b"".join([_ZSTD, *parts])
    return _STORED + data


def unpack(wire: bytes, numel: int) -> bytes:
    """Undoes `pack`, and never allocates more than `numel` values can take."""
    kind, rest = wire[:1], memoryview(wire)[1:]
    if kind == _STORED:
        data = bytes(rest)
    elif kind == _ZSTD:
        try:
            size = zstandard.frame_content_size(rest)
            if not _HEADER <= size <= _HEADER + _body_size(numel, 8):
                raise ValueError(f"a packed piece of {numel} values cannot unpack to {size} bytes")
            data = zstandard.ZstdDecompressor().decompress(rest, allow_extra_data=False)
        except zstandard.ZstdError as error:
            raise ValueError(f"a packed piece is damaged: {error}") from error
    else:
        raise ValueError(f"a packed piece starts with the unknown kind {kind!r}")
    _open(data, numel)
    return data


def _precision(bits: float, numel: int) -> tuple[int, float]:
    """The width of a code, and the spacing of levels at which Gaussian values carry `bits` of entropy."""
    if bits == UNCOMPRESSED:
        return UNCOMPRESSED, 0.0
    if numel <= _SMALL:
        bits = 8
    return 4 if bits <= 3 else 8, math.sqrt(2 * math.pi * math.e / (4**bits - math.pi * math.e / 6))


def _quantise(values: Tensor, base: Tensor | None, width: int, spacing: float) -> tuple[memoryview, ...]:
    """The scales and codes of flat fp32 values. Only the kernel takes a base."""
    if width == UNCOMPRESSED:
        return memoryview(b""), _memory(values.cpu())
    if kernel and values.is_cpu:
        body, split = numpy.empty(_body_size(len(values), width), numpy.uint8), _scales_size(len(values))
        kernel.quantise(_memory(values), b"" if base is None else _memory(base), width, spacing, body)
        return body.data[:split], body.data[split:]
    scales, codes = reference.quantise(values, width, spacing)
    return _memory(scales.view(torch.uint8).cpu()), _memory(codes.cpu())


def _open(data: bytes, numel: int) -> tuple[int, memoryview]:
    """The width and body of a piece that is checked to hold `numel` values."""
    if len(data) < _HEADER:
        raise ValueError(f"a piece of {len(data)} bytes is shorter than its header")
    width, stated = data[0], int.from_bytes(data[1:_HEADER], "little")
    if width not in (4, 8, UNCOMPRESSED):
        raise ValueError(f"a piece has the unknown width {width}")
    if stated != numel:
        raise ValueError(f"a piece holds {stated} values, but {numel} were expected")
    if len(data) != _HEADER + _body_size(numel, width):
        raise ValueError(f"{len(data)} bytes cannot be a piece of {numel} values of {width} bits")
    return width, memoryview(data)[_HEADER:]


def _parts(body: memoryview, width: int, numel: int, size: int) -> Iterator[bytes]:
    """The piece as pieces of `size` values."""
    split = 0 if width == UNCOMPRESSED else _scales_size(numel)
    scales, codes = body[:split], body[split:]
    for start in range(0, numel, size):
        end = start + size
        yield b"".join(
            [
                _header(min(end, numel) - start, width),
                scales[_scales_size(start) : _scales_size(end)],
                codes[start * width // 8 : end * width // 8],
            ]
        )


def _header(numel: int, width: int) -> bytes:
    return (numel << 8 | width).to_bytes(_HEADER, "little")


def _scales_size(numel: int) -> int:
    return 2 * -(-numel // BLOCK)


def _body_size(numel: int, width: int) -> int:
    if width == UNCOMPRESSED:
        return 4 * numel
    return _scales_size(numel) + -(-numel // BLOCK) * BLOCK * width // 8


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()


def _memory(tensor: Tensor) -> memoryview:
    return tensor.detach().view(-1).numpy().data


def _tensor(memory: memoryview, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    return torch.frombuffer(bytearray(memory), dtype=dtype).to(device)
