"""Watches a job's islands. It starts a dead one again while the run lives, and otherwise ends them all."""

import contextlib
import math
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Self

import msgspec

from skerry.errors import SetupError
from skerry.log import log
from skerry.tools.launch.children import Child, relay
from skerry.tools.launch.island import LaunchedIsland
from skerry.tools.launch.transcript import describe, first_failure

RESTARTS = 3

_GRACE = {"failure": 10.0, "INT": 10.0, "TERM": 60.0}
"""Seconds between asking the ranks to stop and killing them. SIGTERM leaves time for a checkpoint."""
_SETTLE = 1.0
"""Seconds for the rank that caused a failure to exit with its own status."""
_BACK_OFF = (1, 3, 9, 27, 60)
_EARLY = 30.0
"""Where the other islands cannot be seen, an error this soon after joining is taken to be theirs too."""


class Policy(msgspec.Struct, frozen=True):
    job: str = ""
    """The name of its record."""
    restarts: int = RESTARTS
    must_join: bool = False
    """An island that ends without having been in a run is a failure."""
    apart: bool = False
    """The job's other islands have supervisors of their own."""


class Supervisor:
    """A context manager, for the main thread. No child outlives it."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._islands: dict[int, LaunchedIsland] = {}
        self._selector = selectors.DefaultSelector()
        self._said: set[str] = set()
        self._signals: list[int] = []
        self._evictions: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        # nohup asks for SIGHUP to be ignored, and means it.
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        self._handlers = {n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM, *hangup)}
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.close()
        for eviction in self._evictions:
            eviction.kill()
        deadline = time.monotonic() + 6
        for process in [*(child.process for child in self._children), *self._evictions]:
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
        self._selector.close()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def start(self, island: int, child: Child) -> Child:
        return self._islands.setdefault(island, LaunchedIsland(island, self._selector, self._said)).add(child)

    def wait_for(self, condition: Callable[[], object], timeout: float) -> bool:
        """Relays output until the condition holds. False after a failure, a signal or the deadline."""
        deadline = time.monotonic() + timeout
        while not (self.troubled or condition() or time.monotonic() > deadline):
            relay(self._selector, self._children)
        return bool(condition()) and not self.troubled

    @property
    def troubled(self) -> bool:
        return bool(self._signals) or any(i.failure or i.transcript.failures for i in self._islands.values())

    def finish(self) -> int:
        """Waits for every island, and returns the job's exit status."""
        islands, remind_at = self._islands.values(), time.monotonic() + 30
        while not self._signals:
            self._relay()
            self._decide()
            if all(island.down and island.restart_at == math.inf for island in islands):
                return self._outcome()
            if time.monotonic() > remind_at:
                remind_at += 30
                for reason in {child.awaits for child in self._children if child.awaits and not child.ranks}:
                    log.info(f"Waiting for {reason}.")
        name = "INT" if self._signals[0] == signal.SIGINT else "TERM"
        for island in islands:
            # Every rank's KeyboardInterrupt would say the same thing.
            island.transcript.quiet |= name == "INT"
            island.stop(name, grace=_GRACE[name])
        while not all(island.ended for island in islands):
            if self._signals[1:]:  # A further signal cuts the wait short.
                del self._signals[1:]
                for island in islands:
                    island.kill()
            self._relay()
        return 128 + self._signals[0]

    def _note(self, number: int, _: FrameType | None) -> None:
        self._signals.append(number)

    @property
    def _children(self) -> list[Child]:
        return [child for island in self._islands.values() for child in island.children]

    def _relay(self) -> None:
        relay(self._selector, self._children)
        for island in self._islands.values():
            island.tend()

    def _decide(self) -> None:
        islands = self._islands.values()
        # With no island left that holds the weights, a restarted one would begin again without a word.
        lives = any(i.has_joined for i in islands) and (
            self._policy.apart or any(i.holds_run for i in islands)
        )
        abandoned = self.troubled and not lives
        for island in islands:
            if island.transcript.failures or (abandoned and not island.finished):
                island.transcript.quiet = True
                if abandoned or not island.down:
                    island.stop("TERM", after=_SETTLE, grace=_GRACE["failure"])
            if island.ended and not island.down:
                island.down = True
                if island.transcript.failures:
                    island.failure = first_failure(island.transcript.failures)
                    if lives and not island.finished:
                        self._replace(island)

    def _replace(self, island: LaunchedIsland) -> None:
        assert island.failure
        print(describe(island.failure, quote=not island.failure.killed), file=sys.stderr, flush=True)
        own_error = not (island.failure.killed or island.failure.echoes)
        shared = self._policy.apart and own_error and 0 < island.seconds_in_run < _EARLY
        if island.restarts < self._policy.restarts and not shared:
            seconds = _BACK_OFF[min(island.restarts, len(_BACK_OFF) - 1)]
            island.restarts, island.restart_at = island.restarts + 1, time.monotonic() + seconds
            count = f"restart {island.restarts} of {self._policy.restarts}"
            log.warning(f"Island {island.number} starts again in {seconds} s ({count}). The others go on.")
            return
        log.warning(f"Island {island.number} will not be started again. The others go on without it.")
        if not self._policy.job:
            return
        # They would wait for it if they are no majority.
        evict = ["-P", "-m", "skerry", "evict", f"island-{island.number}", "--job", self._policy.job]
        null = subprocess.DEVNULL
        self._evictions.append(
            subprocess.Popen([sys.executable, *evict], stdin=null, stdout=null, stderr=null)
        )
        if self._policy.apart:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._evictions[-1].wait(60)

    def _outcome(self) -> int:
        islands = self._islands.values()
        lost = {island.number: island.failure for island in islands if island.failure}
        # Scripts leave the saving of results to island 0, and an error of the script's own wants mending.
        spared = [n for n, failure in lost.items() if n and failure.killed and not self._islands[n].finished]
        if any(island.finished and not island.failure for island in islands):
            for number in spared:
                log.warning(f"The run finished without island {number}.")
                del lost[number]
            if lost:
                log.error(f"The run finished, but island {min(lost)} did not. Its own results are missing.")
        if lost:
            first = first_failure(lost.values())
            print(describe(first), file=sys.stderr, flush=True)
            return first.exit_status
        if self._policy.must_join and not any(island.has_joined for island in islands):
            raise SetupError(_never_met(len(islands)))
        return 0


def _never_met(islands: int) -> str:
    fact = f"The {islands} islands never met" if islands > 1 else "This island never met the others"
    how = "Skerry attaches itself to scripts that train with Hugging Face's Trainer, Lightning or accelerate"
    unless = ", unless SKERRY_ATTACH=0" * ("SKERRY_ATTACH" in os.environ)
    return (
        f"{fact}: the script made no DiLoCo, so whatever it trained was not merged.\n{how}{unless}. "
        "In any other loop, add skerry.init() and diloco = skerry.DiLoCo(model) before it, diloco.step() "
        "after each optimizer step, and diloco.finish() at its end."
    )
