"""One island, as its supervisor sees it through all its restarts."""

import math
import selectors
import time

from skerry.link.milestones import FINISHED
from skerry.tools.launch.children import Child
from skerry.tools.launch.transcript import Speaker, Transcript

_HEALTHY = 600.0
"""Seconds in the run after which an island's earlier failures no longer count."""
_KILLING = 5.0


class LaunchedIsland:
    def __init__(self, number: int, selector: selectors.BaseSelector, said: set[str]) -> None:
        self.number, self.children = number, list[Child]()
        self.transcript = Transcript(said)
        self.has_joined = False
        """In this life or an earlier one."""
        self.failure: Speaker | None = None
        """What ended it, until it is back in the run."""
        self.restarts = 0
        """In a row."""
        self.restart_at = math.inf
        self.down = False
        """Whether this life's end has been dealt with."""
        self._selector, self._said = selector, said
        self._joined_at: float | None = None
        self._orders: list[tuple[float, str]] | None = None

    @property
    def ended(self) -> bool:
        return all(child.itself.status is not None for child in self.children)

    @property
    def finished(self) -> bool:
        return any(child.milestone == FINISHED for child in self.children)

    @property
    def holds_run(self) -> bool:
        """Whether it has the run's weights, or in its first life is about to, and goes on training."""
        return not (self.failure or self.transcript.failures or self.finished or self.ended)

    @property
    def seconds_in_run(self) -> float:
        return 0.0 if self._joined_at is None else time.monotonic() - self._joined_at

    def add(self, child: Child) -> Child:
        child.start(self._selector, self.transcript)
        self.children.append(child)
        return child

    def stop(self, signal: str, *, after: float = 0.0, grace: float) -> None:
        """Never waits. An island that is being stopped already keeps its deadlines."""
        self.restart_at = math.inf
        if self._orders is None:
            at = time.monotonic() + after
            self._orders = [(at, signal), (at + grace, "KILL"), (at + grace + _KILLING, "")]

    def kill(self) -> None:
        self._orders = None
        self.stop("KILL", grace=0)

    def tend(self) -> None:
        """Does what is due."""
        now = time.monotonic()
        if self._joined_at is None and not self.down and any(child.milestone for child in self.children):
            self._joined_at, self.has_joined, self.failure = now, True, None
        if not self.down and self.seconds_in_run > _HEALTHY:
            self.restarts = 0
        while self._orders and self._orders[0][0] <= now:
            self.transcript.stopping, signal = True, self._orders.pop(0)[1]
            for child in self.children:
                child.tell(signal.encode()) if signal else child.process.kill()
        if self.restart_at <= now:
            self.transcript, self.restart_at, self.down = Transcript(self._said), math.inf, False
            self._joined_at = self._orders = None
            for child in self.children:
                child.restart(self.transcript)
