"""The ranks' part in the run. Rank 0 hears the link process, and all ranks act at the same step."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO

from torch import Tensor

from skerry import sampler
from skerry.compress.layout import Pieces, Recipe
from skerry.compress.outer import closing_bits
from skerry.diloco.companions import Companions
from skerry.diloco.crew import Crew, SharedBundle
from skerry.diloco.pace import Pace
from skerry.diloco.stop import StopSignal
from skerry.diloco.weights import Weights
from skerry.errors import LinkError, SetupError
from skerry.link import bundle, local
from skerry.link.handle import Handle
from skerry.log import log, printable
from skerry.protocol.messages import Offer, Stage

NAP = 0.05
"""Seconds that rank 0 listens for orders at a time, so that the others never wait long for it."""
LEAVE_SECONDS = 20.0
PROGRESS_SECONDS = 0.25


@dataclass
class _Offered:
    round: int
    at: int
    steps: int
    weight: int
    sent: Pieces


@dataclass(frozen=True)
class Parts:
    crew: Crew
    weights: Weights
    companions: Companions
    pace: Pace
    stop: StopSignal
    link: Handle | None
    """On rank 0 only."""


class Rounds:
    def __init__(self, parts: Parts, recipe: Recipe, steps: int) -> None:
        self.steps, self.run, self.clock = steps, "", 0
        self.begun: local.Begin | None = None
        self.end: local.End | None = None
        self.stopping = False
        self._parts, self._recipe, self._fragments = parts, recipe, recipe.fragments()
        self._crew, self._weights, self._link, self._pace = parts.crew, parts.weights, parts.link, parts.pace
        self._every, self._method = recipe.every, recipe.method
        self._round = self._called = self._taken = 0
        self._unmerged = [(0, 0)] * len(self._fragments)
        """For each fragment, the steps and the weight that no round has taken yet."""
        self._offered: _Offered | None = None
        self._stage: Stage = "training"
        self._damaged = self._repairing = False
        self._model_of: int | None = None
        self._exported: list[IO[bytes] | None] = []
        self._told: tuple[object, float] = (None, 0.0)

    def begin(self) -> None:
        while not self.begun:  # The link process holds the deadline.
            self._listen(NAP)

    def step(self, weight: int) -> None:
        if self.end:
            raise LinkError("The run has ended, so there is nothing left to merge steps into.")
        self.steps += 1
        self._unmerged = [(steps + 1, total + weight) for steps, total in self._unmerged]
        self._listen()
        while not (self.end or self.stopping):
            due = self.steps >= self.clock + self._interval()
            if not self._offered and (due or self._called == self._round + 1):
                self._offer()
            if not self._offered or not self._held(self.steps - self._offered.at):
                break

    def finish(self) -> None:
        """Hands in all work, and follows the run until every island has. Returns early if told to stop."""
        while not (self.end or self.stopping):
            self._hand_in("finishing", "finished")
            self._wait("In finish()")

    def leave(self) -> None:
        deadline = time.monotonic() + LEAVE_SECONDS
        while not self.end and not self._crew.highest(time.monotonic() > deadline)[0]:
            self._hand_in("leaving", "left")
            self._listen(NAP)
        if self._link and self._has_work():
            log.warning("Leaving with work that the run did not take within %g s.", LEAVE_SECONDS)

    def close(self) -> None:
        self._stage = "left"
        self._tell_progress()

    def export(self) -> dict[str, Tensor]:
        """The shared weights and outer state on rank 0, as of the model's present state."""
        if self.end:
            return {}
        self._send(local.WantExport())
        self._until(lambda: bool(self._exported), "Saving")
        file = self._exported.pop() if self._exported else None
        return bundle.Reader(file).mapped() if file else {}

    def restore(self, steps: int, saved: Mapping[str, Tensor], with_model: bool) -> None:
        """Moves the whole run to a saved state, unless it is further on already.

        `with_model` says that the model holds the weights that it had then, unmerged progress included.
        """
        self._model_of = steps if with_model else None
        file = self._weights.pack(saved, frozen=False) if steps > self.clock else None
        self.steps = max(steps, self.clock)
        if steps <= self.clock:
            self._damaged = True
            self._listen()
            self._until(lambda: not self._repairing, "Restoring")
        while steps > self.clock and not self.end:
            if not self._offered:
                self._offered = _Offered(self._round + 1, steps, 0, 0, [])
                self._send(local.Update(Offer(self._round + 1, steps, 0, 1, 0.0, restore=True), []), file)
            self._wait("Restoring")
        self._model_of = None

    def _interval(self, ahead: int = 0) -> int:
        """Steps before the next round. A turn through all the fragments takes `every`."""
        every, count = self._every, len(self._fragments)
        fragment = (self._round + ahead) % count
        return every * (fragment + 1) // count - every * fragment // count

    def _held(self, ahead: int) -> bool:
        """Waits a little for the round in flight, if it should. Returns whether it did."""
        lockstep, began = not self._recipe.method.overlap, time.monotonic()
        if not lockstep and ahead < self._interval(1):
            return False
        long, brief = self._crew.agree(
            (lockstep or self._pace.too_far(ahead), self._pace.holds_briefly()), tuple[bool, bool]
        )
        if long:
            self._wait("At the end of a round" if lockstep else f"After {ahead} steps on its own")
        elif brief:
            self._listen(NAP)
        self._pace.waited(time.monotonic() - began, brief)
        return bool(long or brief)

    def _has_work(self) -> bool:
        # By steps, since the ranks may count different tokens.
        return any(steps for steps, _ in self._unmerged)

    def _hand_in(self, doing: Stage, done: Stage) -> None:
        self._stage = doing if self._offered or self._has_work() else done
        self._tell_progress()
        if self._stage == doing and not self._offered:
            self._offer()

    def _offer(self) -> None:
        fragment = self._round % len(self._fragments)
        steps, weight = self._unmerged[fragment]
        weight = max(1, weight) if steps else 0
        bits = self._method.bits if self._stage == "training" else closing_bits(self._method)
        sent = self._weights.update(self._fragments[fragment], bits) if steps else []
        pieces = [piece for own in self._crew.gather(sent, Pieces) for piece in own]
        self._offered = _Offered(self._round + 1, self.steps, steps, weight, sent)
        self._pace.offered()
        offer = Offer(self._round + 1, self.steps, steps, weight, 0.0, tuple(sampler.positions()))
        self._send(local.Update(offer, pieces))

    def _until(self, condition: Callable[[], bool], doing: str) -> None:
        while not (condition() or self.end):
            self._wait(doing)

    def _wait(self, doing: str) -> None:
        stalled = None
        try:
            if self._link:
                self._pace.watch(self._link.status, doing)
        except LinkError as error:
            stalled = local.Failure(str(error))
        self._listen(NAP, stalled)

    def _listen(self, wait: float = 0.0, failure: local.Failure | None = None) -> None:
        received = self._link.orders(wait) if self._link else []
        received += [(failure, None)] if failure else []
        count, stop, damaged = self._crew.highest(len(received), self._parts.stop.received, self._damaged)
        self.stopping, self._damaged = bool(stop), False
        if damaged and not self._repairing:
            self._repairing = True
            self._send(local.WantRebase())
        if count:
            orders = self._crew.agree([order for order, _ in received], list[local.Order])
            for place, order in enumerate(orders):
                if not self.end:
                    self._obey(order, received[place][1] if received else None)
        self._taken += count
        self._tell_progress()

    def _obey(self, order: local.Order, file: IO[bytes] | None) -> None:
        match order:
            case local.Step():
                self._apply(order)
            case local.Rebase():
                self._rebase(order, file)
            case local.Begin():
                if order.has_state:
                    self.steps = self._parts.companions.take(file)
                if order.positions and order.positions >= tuple(sampler.positions()):
                    sampler.seek(list(order.positions))
                self.begun = order
                self._catch_up(0)
            case local.Call():
                self._called = max(self._called, order.round)
            case local.Lend():
                self._send(local.Lent(), self._parts.companions.lend(self.steps))
            case local.Exported():
                self._exported.append(file)
            case local.End():
                if order.closed and not order.alone:
                    self._weights.reset()
                self.end, self.begun = order, self.begun or local.Begin(True, 0, (), False)
                self._catch_up(self._recipe.every)
            case local.Failure():
                text = "\n".join(map(printable, order.message.splitlines()))
                raise (SetupError if order.setup else LinkError)(text)

    def _apply(self, step: local.Step) -> None:
        offered = self._offered
        if offered and self._link and self._stage == "training":
            self._pace.committed(self.steps - offered.at, self._interval(1), self._every)
        self._weights.advance(step.steps, offered.sent if offered and step.included else [], step.alone)
        if not self._weights.intact(step.hashes):
            log.warning(
                "Rank %d's shared weights have the wrong hash, and are being repaired.", self._crew.rank
            )
            self._damaged = True
        self._reach(step, step.included)
        if step.reset:
            self._weights.reset()
            self._parts.companions.forget()
            self._unmerged = [(0, 0)] * len(self._fragments)

    def _rebase(self, order: local.Rebase, file: IO[bytes] | None) -> None:
        offered = self._offered
        included = offered is not None and offered.round == order.last_round
        if offered and included:
            self._weights.count_as_merged(offered.sent)
        elif offered and order.keep < 1:
            offered.sent = []  # Should it be merged after all, the model no longer holds it.
        if order.has_weights:
            keep = None if order.clock == self._model_of else order.keep
            self._weights.adopt(SharedBundle(self._crew, bundle.Reader(file) if file else None), keep)
        if order.reset:
            self._parts.companions.forget()
        self.run, self._repairing = order.run, self._repairing and order.keep > 0
        self._reach(order, included)
        self._unmerged = [(round(n * order.keep), round(w * order.keep)) for n, w in self._unmerged]

    def _reach(self, order: local.Step | local.Rebase, included: bool) -> None:
        if (offered := self._offered) and offered.round <= order.round:
            self._offered = None
            if included:
                steps, weight = self._unmerged[fragment := (offered.round - 1) % len(self._fragments)]
                self._unmerged[fragment] = (max(0, steps - offered.steps), max(0, weight - offered.weight))
        self._round, self.clock = order.round, order.clock
        before, (self._every, self._method) = self._every, self._recipe.among(order.islands)
        if self._link and self._every != before:
            log.info("With %d islands, each weight is merged every %d steps.", order.islands, self._every)
        if self.begun:
            # Less than a round behind is jitter, which should cost no island its steps.
            self._catch_up(self._recipe.every)

    def _catch_up(self, slack: int) -> None:
        if self.clock - self.steps > slack:
            self._parts.companions.skip(self.clock - self.steps)
            self.steps = self.clock

    def _tell_progress(self) -> None:
        news, now = (self._stage, self._taken), time.monotonic()
        if self._link and (news != self._told[0] or now - self._told[1] > PROGRESS_SECONDS):
            self._told = (news, now)
            pace = self._pace
            self._link.send(
                local.Progress(self.steps, pace.step_seconds, pace.busy, self._stage, self._taken)
            )

    def _send(self, request: local.Request, file: IO[bytes] | None = None) -> None:
        if self._link:
            self._link.send(request, file)
