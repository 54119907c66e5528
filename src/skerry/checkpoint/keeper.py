"""Saves and restores one island. Every rank makes a Keeper, and calls each method at the same step."""

import atexit
import contextlib
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from torch import Tensor, nn

from skerry import sampler
from skerry.checkpoint import contents, folder, ranks
from skerry.checkpoint.pieces import Part, Reader, Staging
from skerry.checkpoint.settings import Checkpoints
from skerry.diloco.crew import place
from skerry.errors import SetupError
from skerry.log import log

WRITE_SECONDS = 300.0
"""How long to wait for a save under way, and for another rank's part of one."""
APPEAR_SECONDS = 15.0
"""How long a network file system may take to show one host what another wrote."""


class Keeper:
    def __init__(
        self, settings: Checkpoints, model: nn.Module, state: Mapping[str, Any], island: int | None
    ) -> None:
        self.borrowed = False
        """Whether `restore` took another island's checkpoint, whose residuals are not this island's."""
        self._folder = Path(settings.folder).expanduser().absolute()
        self._keep, self._model, self._state, self._island = settings.keep, model, state, island
        self._rank, self._size = place()
        self._lock: BinaryIO | None = None
        self._saves = 0
        self._staging = Staging()
        # A trial capture refuses state that cannot be saved now, rather than hours into the run.
        sizes = contents.expected_sizes(contents.capture(model, state, self._rank), state)
        own, self._session = ranks.together(self._claim)[0]
        self._own: Path = self._folder / own
        self._check_shared()
        self._thread = self._start(lambda: self._staging.reserve(sizes))
        atexit.register(self.close)

    def restore(self) -> tuple[int, dict[str, Tensor]] | None:
        """Loads the newest undamaged checkpoint in place. Returns its steps and, on rank 0, outer state."""
        damaged: dict[Path, str] = {}
        for name in ranks.together(self._list)[0]:
            path = self._folder / name
            try:
                manifest, reader = self._open(path)
            except folder.DamagedError as error:
                damaged[path] = str(error)
                continue
            ranks.together(lambda: self._load(path, manifest, reader))  # noqa: B023 (called at once)
            if self._rank != 0:
                return manifest.steps, {}
            for bad, reason in damaged.items():
                log.warning("The checkpoint %s is damaged, and was passed over: %s.", bad, reason)
                if bad.parent == self._own:
                    folder.set_aside(bad)
            log.info("Resumed from step %d (%s).", manifest.steps, path)
            return manifest.steps, contents.outer(reader)
        if damaged:
            reasons = "".join(f"\n  {path}: {reason}" for path, reason in damaged.items())
            raise SetupError(
                f"Every checkpoint in {self._folder} is damaged:{reasons}\n"
                "Put back a copy, or move the folder away to start afresh or from the other islands' weights."
            )
        return None

    def save(self, steps: int, outer: dict[str, Tensor]) -> None:
        """Copies the state aside and writes it in the background. `outer` must not change meanwhile."""
        self._saves += 1
        self._thread.join(WRITE_SECONDS)
        if self._thread.is_alive():
            log.error("Step %d is not saved: the last save to %s has still not ended.", steps, self._own)
            return
        part = contents.capture(self._model, self._state, self._rank)
        part.detach(self._staging)
        contents.add_outer(part, outer)
        number, positions = self._saves, sampler.positions()
        self._thread = self._start(lambda: self._write(part, number, steps, positions))

    def close(self) -> None:
        """Waits for the save under way, and frees the folder."""
        atexit.unregister(self.close)
        self._thread.join(WRITE_SECONDS)
        self._staging = Staging()
        if self._thread.is_alive():
            log.error("Gave up on a save to %s after %g s. Check that disk.", self._own, WRITE_SECONDS)
        elif self._lock:
            self._lock.close()

    @staticmethod
    def _start(work: Callable[[], None]) -> threading.Thread:
        # A daemon, so that a stuck disk cannot hold the process beyond the deadline in close().
        thread = threading.Thread(target=work, name="skerry-checkpoint", daemon=True)
        thread.start()
        return thread

    def _claim(self) -> tuple[str, str] | None:
        if self._rank != 0:
            return None
        session = secrets.token_hex(4)
        try:
            own, self._lock = folder.claim(self._folder, self._island)
            for leftover in own.glob("partial-*"):
                log.warning("Removing %s, left by a save that was cut short.", leftover)
                shutil.rmtree(leftover, ignore_errors=True)
            if self._size > 1:
                (own / f"partial-{session}-0").mkdir()
        except OSError as error:
            raise SetupError(
                f"Checkpoints cannot be written to {self._folder}: {error}. Choose another folder."
            ) from error
        return own.name, session

    def _partial(self, number: int) -> Path:
        return self._own / f"partial-{self._session}-{number}"

    def _check_shared(self) -> None:
        """Rank 0 has left a mark in the folder, which every other rank must see."""

        def blind_host() -> str | None:
            deadline = time.monotonic() + APPEAR_SECONDS
            while self._rank != 0 and self._partial(0) not in self._own.glob("partial-*"):
                if time.monotonic() > deadline:
                    return f"rank {self._rank} on {socket.gethostname()}"
                time.sleep(0.1)
            return None

        blind = [host for host in ranks.together(blind_host) if host]
        if self._rank == 0:
            shutil.rmtree(self._partial(0), ignore_errors=True)
        if blind:
            raise SetupError(
                f"The checkpoint folder {self._folder} is not shared by this island's hosts: {blind[0]} does "
                "not see what rank 0 wrote there (cause: unshared-folder). Use a folder that every host "
                "mounts, or make each host an island of its own."
            )

    def _list(self) -> list[str]:
        found = folder.candidates(self._folder, self._own) if self._rank == 0 else []
        return [os.fspath(path.relative_to(self._folder)) for path in found]

    def _open(self, path: Path) -> tuple[folder.Manifest, Reader]:
        """The ranks divide the checksums between them, and none loads unless all pass."""
        opened = []

        def check() -> str | None:
            try:
                manifest = folder.read_manifest(path)
                folder.verify(
                    path, dict(sorted(manifest.files.items(), key=_by_kind)[self._rank :: self._size])
                )
                opened.append((manifest, Reader(path, manifest.ranks)))
            except folder.DamagedError as error:
                return str(error)
            return None

        if reasons := [reason for reason in ranks.together(check) if reason]:
            raise folder.DamagedError(reasons[0])
        return opened[0]

    def _load(self, path: Path, manifest: folder.Manifest, reader: Reader) -> None:
        try:
            contents.load(reader, self._model, self._state, self._rank)
        except (SetupError, RuntimeError, ValueError, KeyError) as error:
            reason = str(error) if isinstance(error, SetupError) else f"Loading it raised {error!r}."
            raise SetupError(
                f"The checkpoint {path} does not fit this run. {reason} "
                "Choose another folder, or move this one away to start afresh."
            ) from error
        self.borrowed = path.parent != self._own
        if self.borrowed or self._rank >= manifest.ranks:
            contents.reseed(f"{manifest.steps} {self._own.name} {self._rank}")
        else:
            contents.load_random(reader, self._rank)
        sampler.seek(self._own_positions(manifest) if self.borrowed else manifest.positions)

    def _own_positions(self, borrowed: folder.Manifest) -> list[int]:
        """Another island reads at another pace, so an older position of our own is the better guess."""
        for path in folder.candidates(self._folder, self._own):
            if path.parent == self._own:
                with contextlib.suppress(folder.DamagedError):
                    return folder.read_manifest(path).positions
        return borrowed.positions

    def _write(self, part: Part, number: int, steps: int, positions: list[int]) -> None:
        partial = self._partial(number)
        try:
            if self._rank == 0:
                # A slow rank may have written into the last save after it was given up.
                shutil.rmtree(self._partial(number - 1), ignore_errors=True)
            partial.mkdir(parents=True, exist_ok=True)
            part.write(partial)
            folder.hand_in(partial, self._rank)
            if self._rank != 0:
                return
            files = folder.collect(partial, self._size, WRITE_SECONDS)
            path = folder.commit(partial, folder.Manifest(folder.FORMAT, steps, self._size, positions, files))
        except OSError as error:
            folder.give_up(partial, self._rank)
            log.error(
                "Step %d is not saved in %s: %s. Earlier checkpoints are untouched, and the next save will "
                "try again. The disk needs room for %d checkpoints.",
                *(steps, self._own, error, self._keep + 1),
            )
            return
        log.info("Saved step %d (%s).", steps, path)
        try:
            folder.prune(path, self._keep)
        except OSError as error:
            log.warning("Old checkpoints in %s could not be removed: %s.", self._own, error)


def _by_kind(file: tuple[str, folder.File]) -> str:
    """Puts the large files next to each other, so that each goes to a different rank."""
    return Path(file[0]).suffix
