"""When an island whose round is late should wait for it, and what it tells the user of its progress."""

import contextlib
import math
import reprlib
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from skerry.accelerator import HOST, has_streams
from skerry.errors import LinkError, SetupError
from skerry.log import log
from skerry.protocol.rules import Timeouts
from skerry.protocol.status import LONGEST_NAME, MOST_METRICS, Status
from skerry.tensors.boxes import is_sharded

Value = float | torch.Tensor


class Logged:
    """Keeps the newest value of each name. A tensor's value counts once its device has got that far."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._newest: dict[str, Value] = {}
        self._copying: deque[tuple[list[torch.Event], dict[str, Value]]] = deque()

    def add(self, given: Mapping[str, Any]) -> None:
        values = {_name(name): _value(name, value) for name, value in given.items()}
        if len(names := self._names | values.keys()) > MOST_METRICS:
            raise SetupError(
                f"log() takes {MOST_METRICS} different names, and {min(names - self._names)!r} is past that. "
                "Use the same names at each step, and give the rest to your tracker."
            )
        self._names = names
        devices = {value.device for value in given.values() if isinstance(value, torch.Tensor)}
        streams = map(torch.accelerator.current_stream, filter(has_streams, devices))
        self._copying.append(([stream.record_event() for stream in streams], values))
        self._collect()

    def newest(self) -> dict[str, float]:
        """Waits only for a device without streams, and there once for all that was logged meanwhile."""
        self._collect()
        numbers = {name: float(value) for name, value in self._newest.items()}
        self._newest = dict(numbers)
        return numbers

    def _collect(self) -> None:
        while self._copying and all(event.query() for event in self._copying[0][0]):
            self._newest |= self._copying.popleft()[1]


def _name(name: str) -> str:
    name = name.encode(errors="backslashreplace").decode()
    if not 0 < len(name) <= LONGEST_NAME:
        raise SetupError(f"log() takes names of 1 to {LONGEST_NAME} characters, not {reprlib.repr(name)}.")
    return name


def _value(name: str, value: Any) -> Value:
    if is_sharded(value):
        if not all(placement.is_replicate() for placement in value.placements):
            raise SetupError(
                f"log() got {name!r} as a DTensor, of which this rank holds only a part. "
                "Pass its full_tensor(), which every rank must call."
            )
        value = value.to_local()
    if isinstance(value, torch.Tensor):
        if value.numel() == 1 and not value.is_complex():
            plain = value.detach()
            return plain.to(HOST, non_blocking=True) if has_streams(plain.device) else plain.clone()
        found = f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    else:
        with contextlib.suppress(TypeError, OverflowError):
            return math.fsum([value])  # Unlike float(), it takes no text.
        found = reprlib.repr(value)
    raise SetupError(f"log() got {name!r} as {found}. Pass a real number, or a tensor that holds one.")


BRIEF = 0.2
"""Rounds of fewer seconds than this are quicker than any link, and so worth a short wait."""
CREDIT, CREDIT_RATE = 5.0, 0.01
"""All such waits together get this many seconds, and this share of the run's time."""
LONGEST, LONGEST_AT_FIRST = 1.0, 3.0
REMINDER_SECONDS = 10.0


class Pace:
    """Only rank 0's answers count."""

    def __init__(self, timeouts: Timeouts, every: int) -> None:
        self.step_seconds = 0.0
        self.logged = Logged()
        self._timeouts, self._every = timeouts, every
        self._began = self._left_at = self._entered_at = self._offered_at = math.inf
        self._inside = self._waited = self._spent = self._exchanging = 0.0
        self._late_at: float | None = None
        self._rounds = self._late_rounds = 0
        self._progress: object = None
        self._progress_at = self._remind_at = self._asked_at = -math.inf
        self._said: set[str] = set()

    @property
    def busy(self) -> float:
        elapsed = self._left_at - self._began
        return 1 - self._inside / elapsed if 0 < elapsed < math.inf else 1.0

    def enter(self) -> None:
        now = self._entered_at = time.monotonic()
        if self._left_at < now:
            took = now - self._left_at - self._exchanging
            self.step_seconds += (took - self.step_seconds) * (0.1 if self.step_seconds else 1)
        self._inside += self._exchanging * (self._began < now)
        self._began, self._exchanging = min(self._began, now), 0.0

    def exchanged(self, seconds: float) -> None:
        self._exchanging += seconds

    def leave(self) -> None:
        self._left_at = time.monotonic()
        self._inside += self._left_at - self._entered_at
        if self._waited > max(20.0, (self._left_at - self._began) / 2):
            self._say_once(
                "This island has spent most of its time waiting for the others. Raise `every`, or use the "
                "default method, which compresses and sends behind training. (cause: slow-link)"
            )

    def offered(self) -> None:
        self._offered_at, self._late_at = time.monotonic(), None

    def committed(self, steps_taken: int, steps_meant: int, every: int) -> None:
        self._rounds += 1
        self._late_rounds = self._late_rounds + 1 if steps_taken > 1.2 * steps_meant + 1 else 0
        if self._late_rounds == 3:
            self._say_once(
                f"Exchanges take longer than the steps between them, so rounds now last about "
                f"{every * steps_taken // steps_meant} steps instead of {every}. Training "
                "does not wait. If the loss suffers, lower Method.bits or use a faster link.",
                "lengthened",
            )

    def holds_briefly(self) -> bool:
        now = time.monotonic()
        if self._late_at is None:
            self._late_at = now
        longest = LONGEST if self._rounds else LONGEST_AT_FIRST
        credit = CREDIT + CREDIT_RATE * (now - self._began) - self._spent
        return self._late_at - self._offered_at < BRIEF and now - self._late_at < min(longest, credit)

    def too_far(self, steps_ahead: int) -> bool:
        limits = self._timeouts
        return (
            steps_ahead >= limits.alone_rounds * self._every
            and time.monotonic() - self._offered_at >= limits.alone
        )

    def waited(self, seconds: float, brief: bool) -> None:
        self._waited += seconds
        self._spent += seconds * brief

    def watch(self, status: Status | None, doing: str) -> None:
        """Called throughout a long wait. Says whom it is for, and ends it once the run has stalled."""
        now, limit = time.monotonic(), self._timeouts.stalled
        progress = status and (status.round, status.steps)
        if now - self._asked_at > 5:
            self._progress_at, self._remind_at = now, now + 3
        if progress != self._progress:
            self._progress_at = now
        self._asked_at, self._progress = now, progress
        whom = (status and status.waiting) or "the other islands"
        if now - self._progress_at > limit:
            raise LinkError(
                f"The run has made no progress for {limit:g} s (Timeouts.stalled). {doing}, this island "
                f"waited for {whom}. Restart what is missing, or every island from its checkpoint."
            )
        if now > self._remind_at:
            self._remind_at = now + REMINDER_SECONDS * (1 if now - self._progress_at < 60 else 6)
            left = limit - (now - self._progress_at)
            log.info("%s, waiting for %s. Giving up after %.0f s more without progress.", doing, whom, left)

    def _say_once(self, text: str, topic: str = "waiting") -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning("%s", text)
