"""The public class that follows a run."""

import atexit
import os
from collections.abc import Sequence

from torch import nn

from skerry.errors import LinkError, SetupError
from skerry.follow.shadow import Shadow
from skerry.follow.tracker import Standing, Tracker
from skerry.link import milestones
from skerry.link.proxy import read_proxy
from skerry.link.run import read_run, read_timeouts
from skerry.log import configure, log
from skerry.protocol.rules import Timeouts
from skerry.tensors.model import Model
from skerry.tensors.ranks import Ranks

_VARIABLES = ("GLOBAL_ADDR", "GLOBAL_PORT", "SKERRY_TOKEN", "SKERRY_JOIN")
_FIRST_TRIES = 100
_UNCHECKED = 16
"""Rounds that were shown, and wait for the run's hash."""


class Follower:
    """Keeps a model up with the run that SKERRY_JOIN or GLOBAL_ADDR names, and takes no part in it.

    A thread receives the rounds, and only `update()` touches the model. The run need not have begun.
    Where torch.distributed is initialised, every rank makes the same calls.

    Args:
        model: With the islands' names and shapes, in any precision and sharding that DiLoCo accepts.
        timeouts: `start` is how long the run may be out of reach before `update()` raises LinkError.
    """

    def __init__(self, model: nn.Module | Sequence[nn.Module], *, timeouts: Timeouts | None = None) -> None:
        configure()
        if not isinstance(timeouts := timeouts or read_timeouts(os.environ), Timeouts):
            raise SetupError(f"`timeouts` is a {type(timeouts).__name__}. It must be a Timeouts.")
        if (run := read_run({name: os.environ.get(name, "") for name in _VARIABLES})) is None:
            raise SetupError(
                "A Follower needs a run to follow. Set GLOBAL_ADDR and GLOBAL_PORT, or SKERRY_JOIN."
            )
        read_proxy()  # A malformed one is refused here, and not by the thread.
        wrapped = Model(model)
        ranks = self._ranks = Ranks()
        self._shadow = Shadow(wrapped, ranks)
        self._steps, self._finished, self._closed = 0, False, False
        self._changed: tuple[str, ...] = ()
        self._shown: tuple[str, int] | None = None
        self._unchecked: dict[int, int] = {}
        self._tracker = Tracker(run, timeouts, self._shadow, alone=ranks.size == 1, speaks=ranks.rank == 0)
        atexit.register(self.close)
        milestones.reach(milestones.JOINED)

    @property
    def steps(self) -> int:
        """The step that all the model's weights have reached. Each round renews only some of them."""
        return self._steps

    @property
    def changed(self) -> tuple[str, ...]:
        """The names of the tensors that the last `update()` wrote, in the model's order."""
        return self._changed

    @property
    def finished(self) -> bool:
        """Whether the model holds the run's last weights."""
        return self._finished

    def update(self) -> bool:
        """Writes the newest whole round that has arrived into the model. Returns whether weights changed.

        It waits only for the first weights, and for those only while the run answers.

        Raises:
            SetupError: The token or the model is not the run's.
            LinkError: The run has been out of reach for too long, or ended too soon. The model is intact.
        """
        self._changed = ()
        if self._finished:
            return False
        if self._closed:
            raise LinkError("This Follower has been closed. Build another.")
        with self._tracker.lock:
            standings, round = self._agree()
            changed = round is not None and self._show(standings[0].run, round)
        for setup, message in (one.failure for one in standings if one.failure and not changed):
            raise (SetupError if setup else LinkError)(message)
        if self._shown == (standings[0].run, round) and all(s.last and s.highest == round for s in standings):
            self._finished = not self._tracker.doubted
        if self._finished:
            self.close()
        return changed

    def close(self) -> None:
        """Stops following. The end of the run, or of the program, does so too."""
        atexit.unregister(self.close)
        self._closed = True
        self._tracker.close()

    def _agree(self) -> tuple[list[Standing], int | None]:
        """Ranks end their first fetch at different rounds, and the earlier ones then catch up."""
        for _ in range(_FIRST_TRIES):
            if self._shown is None:
                self._tracker.wait_for_first()
            standings: list[Standing] = self._ranks.gather(self._tracker.standing(), Standing)
            round = self._common_round(standings)
            if round is not None or self._shown or not all(one.run for one in standings):
                break
            self._tracker.lock.wait(0.1)
        return standings, round

    def _common_round(self, standings: list[Standing]) -> int | None:
        run, round = standings[0].run, min(one.highest for one in standings)
        if not run or any(one.run != run or one.lowest > round for one in standings):
            return None
        return None if self._shown and self._shown[0] == run and self._shown[1] > round else round

    def _show(self, run: str, round: int) -> bool:
        tracker, mirror = self._tracker, self._tracker.reach(round)
        if not self._shown or self._shown[0] != run:
            self._unchecked.clear()
        known = {one: tracker.hashes[one] for one in (*self._unchecked, round) if one in tracker.hashes}
        own = (mirror.hash(), sorted(mirror.changed), known)
        found = self._ranks.gather(own, tuple[int, list[int], dict[int, int]])
        self._unchecked[round] = sum(hash for hash, _, _ in found) % 2**64
        expected = {one: hash for _, _, hashes in found for one, hash in hashes.items()}
        if wrong := [one for one, hash in expected.items() if self._unchecked.pop(one) != hash]:
            if self._ranks.rank == 0:
                log.warning("This follower's weights of round %d differ from the run's.", wrong[0])
            self._unchecked.clear()
            tracker.doubt()
            return False
        self._unchecked = dict(list(self._unchecked.items())[-_UNCHECKED:])
        if tiles := sorted({tile for _, changed, _ in found for tile in changed}):
            self._changed = self._shadow.show(tiles)
            mirror.changed.clear()
        self._shown, self._steps = (run, round), tracker.clocks[round]
        return bool(tiles)
