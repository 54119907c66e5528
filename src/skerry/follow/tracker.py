"""The thread that keeps one rank of a follower up with the run, whatever its program is doing."""

import threading
import time
import traceback
from collections import deque

from msgspec import Struct

from skerry.errors import Error, LinkError, SetupError
from skerry.follow.remote import Outrun, RemoteMirror
from skerry.follow.shadow import Shadow
from skerry.link.client import Batch, Donor, Lost
from skerry.link.followers import MAX_ROUNDS
from skerry.link.run import Run
from skerry.log import log, printable
from skerry.protocol.rules import Timeouts

RETRY_SECONDS = 0.25
_REMINDER_SECONDS = 60.0
_WASTED = 3
_TOO_SLOW = (
    "The run has overtaken %d fetches of its weights in a row, so this follower shows nothing new. Its link "
    "may be slower than the rounds' own stream: use a faster one, or raise DiLoCo's `every`."
)
_SPARE_ROUNDS, _SPARE_BYTES = 16, 16 << 20
"""Rounds that a rank leaves unapplied, so that all can show the slowest one's. A byte a value is added."""


class Standing(Struct, frozen=True):
    """The rounds that a rank could show."""

    run: str = ""
    """Empty if there is none."""
    lowest: int = 0
    highest: int = 0
    last: bool = False
    """The highest ended the run."""
    failure: tuple[bool, str] | None = None
    """Whether it is one of set-up, and its message."""


class Tracker:
    """Hold `lock` to call anything but `close`, and to read the shadow."""

    def __init__(self, run: Run, timeouts: Timeouts, shadow: Shadow, alone: bool, speaks: bool) -> None:
        self.lock = threading.Condition()
        self.clocks: dict[int, int] = {}
        self.hashes: dict[int, int] = {}
        """The run's own, after recent rounds."""
        self._address, self._patience, self._shadow = run.address, timeouts.start, shadow
        self._donor, self._speaks = Donor(run, timeouts.silence), speaks
        self._mirror: RemoteMirror | None = None
        self._ahead: deque[Batch] = deque()
        self._spare_rounds, self._spare_bytes = 0 if alone else _SPARE_ROUNDS, 0
        self._whole = self._closed = self._last = self.doubted = False
        self._failure: Error | None = None
        self._trouble: str | None = None
        self._lost_at: float | None = None
        """Since when nothing has arrived."""
        self._reminded_at = 0.0
        self._wasted = 0
        """Fetches in a row that the run has overtaken."""
        self._thread = threading.Thread(target=self._guarded, name="skerry-follower", daemon=True)
        self._thread.start()

    def wait_for_first(self) -> None:
        """Until there are weights, or the run turns out to be out of reach or too fast."""
        self.lock.wait_for(lambda: self._whole or self._trouble or self._failure or self._wasted >= _WASTED)

    def standing(self) -> Standing:
        failure, mirror, lost_at = self._failure, self._mirror, self._lost_at
        if self._trouble and lost_at and (waited := time.monotonic() - lost_at) > self._patience:
            failure = failure or LinkError(
                f"No run has answered at {self._address} for {waited:.0f} s: {self._trouble}. It may have "
                "ended, or not begun. Check GLOBAL_ADDR and GLOBAL_PORT, or raise SKERRY_START_TIMEOUT."
            )
        told = (isinstance(failure, SetupError), str(failure)) if failure else None
        if not mirror or mirror.round is None or not self._whole or self.doubted:
            return Standing(failure=told)
        return Standing(mirror.outline.run, mirror.round, mirror.round + len(self._ahead), self._last, told)

    def reach(self, round: int) -> RemoteMirror:
        assert self._mirror is not None
        while self._ahead and self._ahead[0].round <= round:
            self._mirror.take(self._ahead.popleft())
        return self._mirror

    def doubt(self) -> None:
        """Has all the weights fetched again."""
        self.doubted = True
        self._shadow.distrust()
        if self._last:
            self._failure = LinkError("The run has ended, and this follower's weights have the wrong hash.")

    def close(self) -> None:
        self._donor.stop()
        self._thread.join(30)  # A thread that is still inside torch when Python ends would abort the process.

    def _guarded(self) -> None:
        failure: Error | None = None
        try:
            self._run()
        except Error as error:
            failure = error
        except Exception:  # noqa: BLE001 (update() raises it)
            failure = LinkError(f"This follower's thread failed:\n{traceback.format_exc()}")
        self._donor.close()
        with self.lock:
            self._failure = self._failure or failure
            self.lock.notify_all()

    def _run(self) -> None:
        while not self._donor.stopped.is_set():
            try:
                self._connect()
                self._follow()
                return self._donor.leave()
            except Outrun as error:
                self._say("Fetching the weights anew, since %s.", error)
                with self.lock:
                    self._wasted = 0 if self._whole else self._wasted + 1
                    self._mirror, self._whole = None, False
                    self.lock.notify_all()
                if self._wasted == _WASTED:
                    log.warning(_TOO_SLOW, _WASTED)
            except Lost as error:
                self._note(printable(str(error)))
                self._donor.stopped.wait(RETRY_SECONDS)

    def _connect(self) -> None:
        try:
            outline = self._donor.find()
        except Lost as error:
            if not self._closed or self._donor.stopped.is_set():
                raise
            raise LinkError(
                "The run ended before its last rounds had reached this follower. For the final weights, use "
                "`skerry pull --from` on an island's checkpoints."
            ) from error
        with self.lock:
            self._trouble = None
            if self._mirror and self._mirror.outline.run == outline.run:
                return
            self._whole = self._closed = self.doubted = False
            self._ahead.clear()
            self.clocks, self.hashes = {}, {}
            plan, pieces = self._shadow.lay_out(outline)
            self._mirror = RemoteMirror(outline, plan, pieces, self._shadow, self._shadow.provide)
            self._mirror.fetched = self._arrived
            merged = (piece.box.numel for piece in pieces if plan.tiles[piece.tile].fragment is not None)
            self._spare_bytes = _SPARE_BYTES + sum(merged)

    def _follow(self) -> None:
        mirror, donor = self._mirror, self._donor
        assert mirror is not None
        if not self._whole:
            mirror.fill(donor)
        while True:
            with self.lock:
                assert mirror.round is not None
                head = mirror.round + len(self._ahead)
            news = mirror.news(donor, head, wait=self._whole)
            with self.lock:
                if self.doubted:
                    raise Outrun("they had the wrong hash")
                self.clocks = _recent(self.clocks | dict(enumerate(news.clocks, head)))
                self.hashes = _recent(self.hashes | news.hashes)
                self._whole, self._closed, self._lost_at = True, news.closed, None
                self._last = news.closed and head == news.round and news.applied in (None, head)
                self.lock.notify_all()
                if self._last:
                    return
                wanted = list(mirror.wanted(head, head + len(news.clocks) - 1))
            pieces = []
            for batch in donor.steps(wanted):
                pieces += batch.pieces
                if batch.last:
                    self._add(Batch(batch.round, pieces, last=True))
                    pieces = []

    def _add(self, step: Batch) -> None:
        with self.lock:
            self._ahead.append(step)
            while len(self._ahead) > self._spare_rounds or (
                len(self._ahead) > 1
                and sum(len(piece.data) for one in self._ahead for piece in one.pieces) > self._spare_bytes
            ):
                self.reach(self._ahead[0].round)

    def _arrived(self, _: int) -> None:
        self._lost_at = None

    def _note(self, trouble: str) -> None:
        with self.lock:
            now, first = time.monotonic(), self._lost_at is None
            self._trouble, self._lost_at = trouble, self._lost_at or now
            self.lock.notify_all()
        if (first or now - self._reminded_at > _REMINDER_SECONDS) and not self._donor.stopped.is_set():
            self._reminded_at = now
            self._say("The follower is waiting for the run at %s: %s.", self._address, trouble)

    def _say(self, text: str, *values: object) -> None:
        if self._speaks:
            log.info(text, *values)


def _recent(by_round: dict[int, int]) -> dict[int, int]:
    return dict(sorted(by_round.items())[-2 * MAX_ROUNDS :])
