"""Text from files, folders, datasets and Python's own documentation, read a piece at a time."""

import ast
import codecs
import contextlib
import gzip
import io
import json
import os
import string
import sys
import sysconfig
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

import skerry
from skerry.log import log
from skerry.trainer import hugging_face
from skerry.trainer.config import Data

PIECE = 2**18
MAX_RECORD = 2**26
ASCII = "\n " + string.ascii_letters + string.digits + string.punctuation

Pieces = Iterator[str | None]
"""Parts of documents, with None after the last part of each."""
Report = Callable[[float], None]
"""Hears what share of the source has been read."""

_RECORDS = (".jsonl", ".ndjson")
_PACKED = (".gz", ".zst")


class Source:
    """What `--data` names. None stands for the documentation strings of the standard library."""

    def __init__(self, path: str | None, data: Data, out: Path) -> None:
        self.path, self.data = path, data
        self.name = path or "Python's documentation strings"
        self.dataset = path is not None and (path.startswith("hf:") or _is_saved_dataset(Path(path)))
        self.files = [] if path is None else list_files(path, out, as_text=not self.dataset)

    def state(self) -> list[Any]:
        """Changes when the text does, and needs no reading."""
        return [sys.version] if self.path is None else file_states(self.files)

    def read(self, report: Report) -> Pieces:
        if self.path is None:
            return _docstrings(report)
        if self.dataset:
            return self._texts(hugging_face.rows(self.path, self.data, report), self.name)
        return self._read_files(report)

    def _read_files(self, report: Report) -> Pieces:
        done, total = 0, sum(file.stat().st_size for file in self.files)
        for file in self.files:
            try:
                with file.open("rb") as raw:
                    for count, piece in enumerate(self._read_file(file, raw)):
                        if piece is not None and (count % 64 == 0 or len(piece) > 4096):
                            report((done + raw.tell()) / max(total, 1))
                        yield piece
            except UnicodeError as error:
                raise skerry.SetupError(_not_decoded(file, error)) from None
            except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
                raise skerry.SetupError(f"Cannot read {file}: {error}.") from None
            done += file.stat().st_size

    def _read_file(self, file: Path, raw: IO[bytes]) -> Pieces:
        if file.suffix.lower() == ".parquet":
            yield from self._texts(hugging_face.parquet_rows(file, raw, self.data.field), file)
            return
        text = _decoded(file, raw, self.data.encoding)
        if _holds_records(file) or (file.suffix.lower() == ".json" and len(self.files) == 1):
            yield from self._texts(_json_lines(file, text), file, unit="Line")
            return
        while piece := text.read(PIECE):
            if "\0" in piece:
                raise skerry.SetupError(_not_text(file))
            yield piece
        yield None

    def _texts(self, records: Iterator[tuple[int, Any]], place: str | Path, unit: str = "Row") -> Pieces:
        field = self.data.field
        for number, record in records:
            if not isinstance(record, dict) or field not in record:
                found = ", ".join(map(repr, list(record)[:20])) if isinstance(record, dict) else ""
                raise skerry.SetupError(
                    f"{unit} {number} of {place} has no field {field!r}; it has {found or 'none'}. "
                    "Name the one that holds the text with --set data.field=NAME."
                )
            text = record[field]
            if text is not None and not isinstance(text, str):
                raise skerry.SetupError(
                    f"{unit} {number} of {place} has a {type(text).__name__} in {field!r}, not text. "
                    "Name the field that holds the text with --set data.field=NAME."
                )
            if text:
                # JSON may hold half of a surrogate pair, which no tokenizer takes.
                text = text.encode(errors="replace").decode().replace("\r\n", "\n")
                yield from (text[start : start + PIECE] for start in range(0, len(text), PIECE))
                yield None


def file_states(files: list[Path]) -> list[Any]:
    return [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file in files]


def list_files(name: str, out: Path, *, as_text: bool) -> list[Path]:
    """The file, or those below the folder but not below `out`. A name on a hub has none."""
    path = Path(name.removeprefix("hf:"))
    if path.is_file():
        return [path]
    if not path.is_dir():
        if not as_text:
            return []
        if path.exists():
            raise skerry.SetupError(f"{path} is a pipe or a device. Save its text to a file, and name that.")
        raise skerry.SetupError(
            f"{path} does not exist. Name a file, a folder, or a Hugging Face dataset as hf:OWNER/NAME."
        )
    files = []
    for folder, inner, names in os.walk(path):
        inner[:] = [n for n in inner if not n.startswith(".") and Path(folder, n).resolve() != out.resolve()]
        files += [file for n in names if not n.startswith(".") and (file := Path(folder, n)).is_file()]
    return _with_text(path, sorted(files)) if as_text else sorted(files)


def _with_text(folder: Path, files: list[Path]) -> list[Path]:
    """Beside records, other files (a README, a licence) describe the data and are not part of it."""
    chosen = [file for file in files if _holds_records(file) or file.suffix.lower() == ".parquet"]
    chosen = chosen or [file for file in files if not _looks_binary(file)]
    if not chosen:
        raise skerry.SetupError(f"The folder {folder} holds no text, JSON Lines or Parquet files.")
    if skipped := sorted(set(files) - set(chosen)):
        log.info(
            f"Leaving out {len(skipped)} of the {len(files)} files in {folder}, such as {skipped[0].name!r}."
        )
    return chosen


def _is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or (
        (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    )


def _holds_records(file: Path) -> bool:
    name = file.name.lower()
    if name.endswith(_PACKED):
        return name.rpartition(".")[0].endswith((*_RECORDS, ".json"))
    return name.endswith(_RECORDS)


def _marked_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if head.startswith(codecs.BOM_UTF8) else None


def _looks_binary(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as raw:  # Reading it will name the error.
        head = raw.read(8192)
        return b"\0" in head and not _marked_encoding(head) and file.suffix.lower() not in _PACKED
    return False


class _Zstandard(io.RawIOBase):
    """The library's own reader takes a file that was cut short for a complete one."""

    def __init__(self, raw: IO[bytes]) -> None:
        self._raw, self._ready = raw, memoryview(b"")
        self._frame: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            between = self._frame is None or self._frame.eof
            packed = (self._frame and self._frame.unused_data) or self._raw.read(4096)
            if not packed and between:
                return 0
            if not packed:
                raise EOFError("it ends in the middle of its compressed data")
            if between:
                self._frame = zstandard.ZstdDecompressor().decompressobj()
            self._ready = memoryview(self._frame.decompress(packed))
        part, self._ready = self._ready[: len(buffer)], self._ready[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)


def _decoded(file: Path, raw: IO[bytes], encoding: str) -> IO[str]:
    stream: Any = raw
    if file.suffix.lower() == ".gz":
        stream = gzip.GzipFile(fileobj=raw)
    elif file.suffix.lower() == ".zst":
        stream = io.BufferedReader(_Zstandard(raw))
    try:
        return io.TextIOWrapper(stream, _marked_encoding(stream.peek(4)) or encoding)
    except LookupError:
        raise skerry.SetupError(f"data.encoding cannot be {encoding!r}. Use one such as cp1252.") from None


def _not_text(file: Path) -> str:
    return (
        f"{file} is binary, not text: it holds zero bytes. Give plain text, JSON Lines, Parquet, "
        "or nanoGPT's train.bin. For UTF-16 with no byte order mark, add --set data.encoding=utf-16-le."
    )


def _not_decoded(file: Path, error: UnicodeError) -> str:
    if _looks_binary(file):
        return _not_text(file)
    near = ""
    if isinstance(error, UnicodeDecodeError):
        near = f" ({error.encoding} fails at {error.object[max(error.start - 20, 0) : error.end]!r})"
    return (
        f"{file} is binary, or text in another encoding{near}. "
        "Save it as UTF-8, or name its encoding, as in --set data.encoding=cp1252."
    )


def _json_lines(file: Path, text: IO[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD), ""), 1):
        if len(line) == MAX_RECORD:
            raise skerry.SetupError(f"Line {number} of {file} is over {MAX_RECORD:,} characters. Split it.")
        # Files that were joined with cat keep a byte order mark each.
        if line := line.lstrip("\ufeff").strip():
            try:
                yield number, json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise skerry.SetupError(
                    f"Line {number} of {file} is not JSON ({getattr(error, 'msg', 'too large')}). "
                    'JSON Lines has one object on each line, such as {"text": "..."}.'
                ) from None


def _docstrings(report: Report) -> Pieces:
    """Parsed, not imported: importing `antigravity` opens a browser."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = ("asyncio", "collections", "email", "http", "importlib", "logging", "unittest", "urllib")
    files = sorted(root.glob("*.py")) + [f for name in packages for f in sorted((root / name).glob("*.py"))]
    seen: set[str] = set()
    for count, file in enumerate(files):
        report(count / len(files))
        try:
            with warnings.catch_warnings(action="ignore"):
                nodes: list[Any] = [ast.parse(file.read_bytes())]
        except (OSError, SyntaxError, ValueError):
            continue
        for node in nodes:
            text = ast.get_docstring(node)
            if text and text not in seen and set(text) <= set(ASCII):
                seen.add(text)
                yield from (text, None)
            nodes += [inner for inner in node.body if isinstance(inner, ast.ClassDef | ast.FunctionDef)]
