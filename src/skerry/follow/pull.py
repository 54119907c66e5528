"""The shared weights of one round, from a living run or a checkpoint, into a folder for `from_pretrained`.

They are written box by box, and appear at once or not at all.
"""

import contextlib
import itertools
import math
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from msgspec import Struct
from msgspec.structs import replace
from safetensors import SafetensorError, safe_open
from torch import Tensor

from skerry import units
from skerry.checkpoint import contents
from skerry.checkpoint.files import header, open_newest, strides_of
from skerry.checkpoint.store import Location
from skerry.errors import LinkError, SetupError
from skerry.follow.remote import Outrun, RemoteMirror
from skerry.island.mirror import SHARED
from skerry.island.plan import Plan
from skerry.link.client import Donor, Lost, announce_pull
from skerry.link.followers import News, Outline
from skerry.link.run import Run
from skerry.link.specs import Pretrained
from skerry.log import log, printable
from skerry.protocol.rules import Timeouts
from skerry.tensors.averages import IN_STATE
from skerry.tensors.boxes import Box, Grid, dtype_of, memory
from skerry.tensors.layout import Piece

_STEPS = "skerry_steps"


class Export:
    """A context manager, which turns the disk's errors into SetupError and leaves no partial file."""

    def __init__(self, folder: Path, tensors: Mapping[str, Tensor], pretrained: Pretrained) -> None:
        """`tensors` give names, shapes and types."""
        prefix = "adapter_" if pretrained.adapter else ""
        self.file = folder / f"{prefix}model.safetensors"
        self.config = folder / f"{prefix}config.json" if pretrained.config else None
        self.tensors, self._text = tensors, pretrained.config
        self._names = {name: pretrained.adapter.get(name, name) for name in tensors}
        self._partial = folder / f".{self.file.name}.{secrets.token_hex(4)}.partial"
        self._descriptor = -1

    def __enter__(self) -> "Export":
        with self._writing():
            self._refuse_to_replace()
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self._room = 0
            start, self._starts = self._header(steps=2**64)
            self._room, self.size = len(start), len(start) + sum(one.nbytes for one in self.tensors.values())
            if self.size > (free := shutil.disk_usage(self.file.parent).free):
                raise OSError(
                    f"they take {units.show_bytes(self.size)}, and {units.show_bytes(free)} are free"
                )
            self._descriptor = os.open(self._partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)
        self._partial.unlink(missing_ok=True)

    def read(self, name: str, box: Box) -> Tensor:
        values = torch.empty(box.shape, dtype=self.tensors[name].dtype, device="cpu")
        with self._writing():
            for at, run in self._runs(name, box, memory(values)):
                run[:] = os.pread(self._descriptor, len(run), at)
        return values

    def write(self, name: str, box: Box, values: Tensor) -> None:
        with self._writing():
            for at, run in self._runs(name, box, memory(values)):
                self._write_at(at, run)

    def commit(self, steps: int) -> None:
        with self._writing():
            self._write_at(0, memoryview(self._header(steps)[0]))
            os.fsync(self._descriptor)
            if self.config:
                self.config.write_text(self._text, encoding="utf-8")
            self._partial.replace(self.file)

    def _header(self, steps: int) -> tuple[bytes, dict[str, int]]:
        stored = {self._names[name]: tensor for name, tensor in self.tensors.items()}
        return header(stored, {"format": "pt", _STEPS: str(steps)}, self._room)

    def _runs(self, name: str, box: Box, data: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Each stretch of the box's bytes that is in one piece in the file, with its place there."""
        tensor, start = self.tensors[name], self._starts[self._names[name]]
        axis = max((axis for axis, size in enumerate(box.shape) if size < tensor.shape[axis]), default=0)
        length, strides = math.prod(box.shape[axis:]) * tensor.itemsize, strides_of(tuple(tensor.shape))
        leading = (range(at, at + size) for at, size in zip(box.offset[:axis], box.shape, strict=False))
        for number, index in enumerate(itertools.product(*leading)):
            first = sum(at * n for at, n in zip((*index, *box.offset[axis:]), strides, strict=True))
            yield start + first * tensor.itemsize, data[number * length : (number + 1) * length]

    def _write_at(self, at: int, data: memoryview) -> None:
        while data:
            count = os.pwrite(self._descriptor, data, at)
            at, data = at + count, data[count:]

    def _refuse_to_replace(self) -> None:
        """An earlier pull may be replaced, and a model of the user's may not."""
        if self.file.exists():
            with contextlib.suppress(SafetensorError), safe_open(self.file, "pt") as earlier:
                if _STEPS in (earlier.metadata() or {}):
                    return
        for other in (self.file, self.file.with_name(f"{self.file.name}.index.json")):
            if other.exists():
                raise SetupError(
                    f"{other} exists, and `skerry pull` did not write it. Choose another folder."
                )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"The weights cannot be written to {self.file.parent}: {error}.") from error


ATTEMPTS = 3
_RETRY_SECONDS = 0.25
_REPORT_SECONDS = _ANNOUNCE_SECONDS = 10.0


class Pulled(Struct):
    file: str
    config: str | None
    bytes: int
    tensors: int
    steps: int
    round: int | None = None
    run: str | None = None
    checkpoint: str | None = None


def from_checkpoint(root: Location, folder: Path) -> Pulled:
    path, manifest, reader = open_newest(root)
    keys, pretrained = contents.tensor_keys(reader), contents.pretrained_in(reader)
    hashed = contents.hashed_in(reader)
    # Rounds merge only the shared weights. The model also holds its own island's unmerged progress.
    keys = {name: SHARED + name if SHARED + name in reader else key for name, key in keys.items()}
    wanted = pretrained.adapter or keys
    keys = {name: key for name, key in keys.items() if name in wanted and key not in hashed}
    if hashed and not pretrained.adapter:
        log.warning("%s leaves out the frozen weights. Load the rest with strict=False.", path)
    with Export(folder, {name: reader.describe(key) for name, key in keys.items()}, pretrained) as export:
        for name, tensor in export.tensors.items():
            for box in Grid(Box.whole(tensor.shape)):
                reader.read([(keys[name], box, values := torch.empty(box.shape, dtype=tensor.dtype))])
                export.write(name, box, values)
        export.commit(manifest.steps)
    return replace(_outcome(export, manifest.steps), checkpoint=str(path))


def from_run(run: Run, folder: Path, timeout: float) -> Pulled:
    """`timeout` is how long the run may be out of reach, once it has answered."""
    with contextlib.closing(Donor(run, Timeouts().silence)) as donor:
        for _ in range(ATTEMPTS):
            try:
                pulled = _Pull(donor, donor.find(), folder, timeout).write_all()
            except Outrun as error:
                log.warning("An attempt failed, since %s.", reason := printable(str(error)))
                continue
            except Lost as error:
                raise LinkError(
                    f"No weights can be had from {run.address}: {printable(str(error))}. Check GLOBAL_ADDR "
                    "and GLOBAL_PORT. If the run is over, use --from with its checkpoint folder."
                ) from None
            donor.leave()
            announce_pull(run, _ANNOUNCE_SECONDS)
            return pulled
    raise LinkError(
        f"Gave up after {ATTEMPTS} attempts, since {reason}. If this link is slower than the run's own, "
        "pull from a machine that is nearer, or use --from with a checkpoint folder."
    )


def _outcome(export: Export, steps: int) -> Pulled:
    config = str(export.config) if export.config else None
    return Pulled(str(export.file), config, export.size, len(export.tensors), steps)


class _Pull:
    """Is the mirror's store, too."""

    def __init__(self, donor: Donor, outline: Outline, folder: Path, timeout: float) -> None:
        plan, pretrained = Plan.of_spec(outline.run_spec), outline.run_spec.pretrained
        plan.unfreeze(outline.unfrozen)
        specs = {spec.name: spec for spec in (*outline.run_spec.tensors, *(tile.spec for tile in plan.tiles))}
        tensors = {
            name: torch.empty(spec.shape, dtype=dtype_of(spec.dtype), device="meta")
            for name, spec in specs.items()
            if (spec.kind != "frozen" or not pretrained.adapter) and not name.startswith(IN_STATE)
        }
        self._donor, self._outline, self._tiles, self._timeout = donor, outline, plan.tiles, timeout
        self._plan, self._export = plan, Export(folder, tensors, pretrained)
        self._fetched, self._reported_at = 0, time.monotonic()

    def read(self, piece: Piece, box: Box) -> Tensor:
        return self._export.read(self._tiles[piece.tile].spec.name, box)

    def write(self, piece: Piece, box: Box, values: Tensor) -> None:
        self._export.write(self._tiles[piece.tile].spec.name, box, values)

    def write_all(self) -> Pulled:
        pieces = [p for tile in self._tiles if tile.spec.name in self._export.tensors for p in tile.pieces]
        mirror = RemoteMirror(self._outline, self._plan, pieces, self)
        mirror.fetched = self._count
        with self._export:
            round, steps = self._complete(mirror)
            self._export.commit(steps)
        return replace(_outcome(self._export, steps), round=round, run=self._outline.run)

    def _complete(self, mirror: RemoteMirror) -> tuple[int, int]:
        """Returns the round, and the step that all its weights have reached."""
        progress, moved_at = None, time.monotonic()
        while True:
            try:
                if progress is not None and self._donor.find().run != self._outline.run:
                    raise LinkError("Another run has taken the place of the one that was being pulled.")
                news = self._await_ranks(mirror, round := mirror.fill(self._donor))
                break
            except Outrun:
                raise
            except Lost as error:
                if progress != (progress := (self._fetched, mirror.round)):
                    moved_at = time.monotonic()
                    log.warning("The pull was cut off, and will go on: %s.", printable(str(error)))
                if time.monotonic() - moved_at > self._timeout:
                    raise LinkError(
                        f"The run has been out of reach for {self._timeout:g} s: {printable(str(error))}. "
                        "If it is over, use --from with its checkpoint folder."
                    ) from None
                time.sleep(_RETRY_SECONDS)
        if round not in news.hashes:
            log.warning("The island gave no hash of round %d, so these weights are unchecked.", round)
        elif news.hashes[round] != mirror.hash():
            raise Outrun("the weights had the wrong hash")
        return round, news.clocks[0]

    def _await_ranks(self, mirror: RemoteMirror, round: int) -> News:
        """Some of the island's ranks have applied that round, so the rest are about to, and give its hash."""
        deadline = time.monotonic() + self._timeout
        while (
            (news := mirror.news(self._donor, round)).applied or 0
        ) < round and time.monotonic() < deadline:
            time.sleep(0.05)
        return news

    def _count(self, size: int) -> None:
        self._fetched += size
        if (now := time.monotonic()) - self._reported_at > _REPORT_SECONDS:
            self._reported_at = now
            log.info("Fetched %s of %s.", *map(units.show_bytes, (self._fetched, self._export.size)))
