"""The schedule of a rank: when it offers an update, and how it carries out the link's orders.

At each step the ranks agree on how many orders all of them have, so each is carried out at the same step.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from skerry import sampler
from skerry.errors import LinkError, SetupError
from skerry.island.checks import Checks, Sample
from skerry.island.connection import Connection
from skerry.island.costs import Meter
from skerry.island.exchange import Exchange
from skerry.island.joining import Joining, Loaded, PendingOffer, StepCount
from skerry.island.mirror import Unavailable
from skerry.island.pace import Pace
from skerry.island.replica import Replica
from skerry.island.state import TrainingState
from skerry.island.stop import StopSignal
from skerry.island.updates import Update
from skerry.link import local
from skerry.log import log, printable
from skerry.outer.rule import closing_bits
from skerry.protocol.messages import Costs, Offer, Stage
from skerry.protocol.position import NOWHERE, Position
from skerry.protocol.schedule import interval, longest
from skerry.protocol.state import UNFITTED, Schedule
from skerry.tensors.model import Model
from skerry.tensors.ranks import Ranks

NAP = 0.05
"""Seconds that a rank listens for orders at a time, so that the others never wait long for it."""
LONG_WAIT, LONG_FINISH = 60.0, 5.0
"""Seconds of waiting in step(), and in finish(), after which the island saves."""
PROGRESS_SECONDS = 0.25
FIRST_STEPS = 2
"""After these, frozen weights are looked at once a round."""

_NEVER_STEPPED = (
    "The model was trained, but diloco.step() was never called, so nothing was merged on the way. What it "
    "learnt is merged now, at once, which is worse. Call diloco.step() after each optimizer step."
)


@dataclass(frozen=True)
class IslandParts:
    """What one rank has of its island."""

    model: Model
    ranks: Ranks
    link: Connection
    replica: Replica
    state: TrainingState
    pace: Pace
    stop: StopSignal
    save: Callable[[int], None]
    """Takes the entry whose command asks for it, or 0."""


class Rounds:
    def __init__(self, island: IslandParts, steps: int) -> None:
        ranks, link, replica = island.ranks, island.link, island.replica
        fragments = replica.plan.run_spec.fragments
        self.work = StepCount(steps, fragments, replica.shared, island.state)
        self.joining = Joining(ranks, link, replica, island.state, self.work)
        self.end: local.End | None = None
        self.dismissal: local.Obey | None = None
        """A command to stop, or this island's eviction."""
        self.stopping = self._signalled = False
        self.failed = False
        """All ranks have raised the link's failure at the same step, with the model intact."""
        self._island, self._ranks, self._link, self._replica = island, ranks, link, replica
        self._pace, self._plan, self._fragments = island.pace, replica.plan, fragments
        self._islands, self._schedule, self._settings = 1, UNFITTED, self._plan.among(1)
        self._exchange = Exchange(island.model, ranks, link, replica, island.pace)
        self._meter = Meter(self._plan, link)
        self._stage: Stage = "training"
        self._called = 0
        self._sample = Sample(self._plan.tiles, replica.shared, ranks)
        self._checked, self._stepped, self._resumed = False, False, bool(steps)
        self._save_for: int | None = None
        self._save_at = math.inf
        self._checks, self._taken, self._marked = Checks(self._plan, replica.shared, link), 0, False
        self._noticed = 0
        self._unfrozen: set[int] = set()
        """Tensors that this island has begun to train, and the run does not merge yet."""
        self._told: tuple[object, float] = (None, 0.0)
        link.while_waiting = self._while_fetching

    @property
    def halted(self) -> bool:
        """The whole run is to stop, and nothing hurries this island."""
        return bool(self.dismissal and self.dismissal.kind == "stop" and not self._signalled)

    def begin(self) -> None:
        while not (self.end or (self.joining.begun and self._replica.whole)):  # The link holds the deadline.
            self._listen(NAP)
        self._checks.start()
        self._sample.before_training()

    def average_gradients(self, scale: Callable[[], float]) -> None:
        def listen() -> bool:
            self._wait("In average_gradients()", 0.0)
            return not (self.end or self._signalled)

        self._exchange.average(self.work.steps, self._among_others(), scale, listen)

    def step(self, tokens: int | None) -> None:
        if self.end:
            raise LinkError("The run has ended, so there is nothing left to merge steps into.")
        self.work.steps += 1
        self._stepped, self._save_at = True, time.monotonic() + LONG_WAIT
        if exchanged := self._exchange.stepped(tokens, self._among_others()):
            self.work.exchanged = [count + 1 for count in self.work.exchanged]
            self._sample.give_up()
        self._sample.after_training()
        self._checks.stepped()
        self._replica.shared.zeros.marks.clear()
        if (taken := self._taken + 1) <= FIRST_STEPS:
            self._taken = taken
            self._replica.shared.live()
            self._checks.look_at_frozen()
        self._island.state.stepped(self.work.steps)
        self.work.skip_to((self._exchange.step + 1) * exchanged)
        self.work.in_tokens |= tokens is not None
        self.work.count(1, 1 if tokens is None else tokens)
        self._listen()
        while not (self.end or self.stopping):
            if not self._replica.whole:
                self._wait("Fetching the shared weights")
                continue
            called = self._unfrozen or self._exchange.tired or self._called == self._replica.round + 1
            if called or self.work.steps >= self.work.clock + self._interval():
                self._offer()
            if not self.work.offered or not self._held(self.work.steps - self.work.offered.at):
                break
        self._sample.before_training()

    def finish(self) -> None:
        """Hands in all work, and follows the run until every island has. Returns early if told to stop."""
        self._exchange.withdraw()
        if not self._stepped:
            self._salvage()
        if not (self.halted or self.end) and self._replica.whole:
            with self._working():
                self._checks.changed |= self._replica.changed_frozen()
                self._marked = self._replica.shared.mark_zeros()
            self._notice(self._island.model.unfrozen(), self._checks.changed)
            self.work.count(self._marked, 0)
        self.stopping, self._save_at = False, time.monotonic() + LONG_FINISH
        while not (self.end or (self.stopping and not self.halted)):
            self._hand_in("finishing", "finished")
            self._wait("In finish()")

    def leave(self, seconds: float) -> None:
        """Hands in all work within the time left, unless no round commits for a sixth of `seconds`."""
        self._exchange.withdraw()
        deadline = min(self._island.stop.deadline - seconds / 10, time.monotonic() + seconds)
        round, moved_at, self._save_at = self._replica.round, time.monotonic(), math.inf
        while not self.end:
            if round != self._replica.round:
                round, moved_at = self._replica.round, time.monotonic()
            late = time.monotonic() > min(deadline, moved_at + seconds / 6)
            if self._ranks.highest(late)[0] or not (self.work.offered or self.work.pending):
                break
            self._hand_in("leaving", "leaving")
            self._listen(NAP)
        if self._ranks.rank == 0 and self.work.pending:
            log.warning("Leaving with work that the run did not take in time (Timeouts.stop).")

    def close(self, farewell: str = "") -> None:
        """Any rank may be the first to end, so each tells the link."""
        pace = self._pace
        self._link.send(
            local.Progress(self.work.steps, pace.step_seconds, pace.busy, "left", farewell=farewell)
        )

    def restore(self, loaded: Loaded) -> bool:
        """Moves the whole run to the saved state, if that is its due. Returns whether it is there."""
        work, joining = self.work, self.joining
        loaded.goes_back, self._resumed, joining.loaded = self._stepped, True, loaded
        if joining.is_due(loaded):
            work.steps = max(loaded.steps, work.steps)
        while (joining.is_due(loaded) or not self._replica.whole) and not self.end:
            if not work.offered and self._replica.whole:
                self._ask_to_restore(loaded.steps, loaded=loaded.position)
            self._wait("Restoring")
        joining.loaded = None
        return joining.settle(loaded)

    def _salvage(self) -> None:
        """Counts as work what the model has gained without a single step."""
        if not self._ranks.highest(self._replica.shared.have_moved())[0]:
            return
        if self._ranks.rank == 0 and not self._resumed:
            log.warning(_NEVER_STEPPED)
        self._stepped, before = True, self._replica.round
        self._listen()
        if self._replica.whole and (turns := (self._replica.round - before) / self._fragments):
            self.work.keep(1 / (1 + turns))  # The others have learnt most of it too.
        self.work.count(self._settings.every, self._settings.every)

    def _among_others(self) -> bool:
        return self._islands > 1 and self.joining.member and self._replica.whole and not self.end

    def _interval(self, ahead: int = 0, every: int = 0) -> int:
        return interval(every or self._settings.every, self._fragments, self._replica.round + ahead)

    def _longest(self) -> int:
        """Fitted rounds that take longer than meant are no trouble, up to this many steps a turn."""
        return max(self._settings.every, longest(self._islands) * self._plan.run_spec.adapts)

    def _held(self, ahead: int) -> bool:
        """Waits a little for the round in flight, if it should. Returns whether it did."""
        lockstep, began = not self._settings.overlap, time.monotonic()
        if not lockstep and ahead < self._interval(1, self._longest()):
            return False
        wishes = (lockstep or self._pace.too_far(ahead), self._pace.holds_briefly())
        long, brief = self._ranks.highest(*(wish and self._ranks.rank == 0 for wish in wishes))
        if long:
            self._wait("At the end of a round" if lockstep else f"After {ahead} steps on its own")
        elif brief:
            self._listen(NAP)
        self._pace.waited(time.monotonic() - began, bool(brief))
        return bool(long or brief)

    def _hand_in(self, doing: Stage, done: Stage) -> None:
        self._stage = doing if self.work.offered or self.work.pending or self._unfrozen else done
        self._tell_progress()
        if self._stage == doing:
            self._offer()

    def _offer(self) -> None:
        if self.work.offered or not (self.joining.member and self._replica.whole):
            return
        round, shared = self._replica.round + 1, self._replica.shared
        if self._unfrozen:
            return self._ask_to_restore(self.work.steps, tuple(sorted(self._unfrozen)))
        steps, work = self.work.for_round(round)
        bits = self._settings.bits if self._stage == "training" else closing_bits(self._settings)
        with self._working():
            if steps and not self._checked:
                self._checked = True
                shared.check_copies()
                if shared.masters:
                    shared.masters.trained()
            marked = self._marked and self._stage == "finishing"
            fragment = (round - 1) % self._fragments
            update = shared.encode(fragment, bits, marked) if steps else Update()
            facts = (round, self.work.steps, steps, work, 0.0, tuple(sampler.positions()))
            rate, rank_steps = self._island.state.rate, steps * self._ranks.size * self.work.in_tokens
            offer = Offer(*facts, rate=rate, sample=self._sample.result, rank_steps=rank_steps)
            exchanged, self.work.exchanged[fragment] = 2 * self.work.exchanged[fragment] > steps, 0
            offer = replace(offer, marked=marked, exchanged=exchanged, costs=self._costs())
            self._link.send(lambda: update.requests(offer))
            self._checks.look_at_frozen()
        self.work.offered = PendingOffer(round, self.work.steps, steps, work, update, bool(offer.sample))
        self._pace.offered()

    def _costs(self) -> Costs:
        if self._ranks.rank or not self._plan.run_spec.adapts:
            return Costs()
        return self._meter.costs(self._pace.step_seconds, self._exchange.offered(), self._schedule.gradients)

    def _ask_to_restore(self, steps: int, unfrozen: tuple[int, ...] = (), loaded: Position = NOWHERE) -> None:
        self.work.offered = PendingOffer(round := self._replica.round + 1, steps)
        self._link.send(
            local.Offered(Offer(round, steps, 0, 0, 0.0, restore=True, unfrozen=unfrozen, loaded=loaded))
        )
        self._pace.offered()

    def _wait(self, doing: str, nap: float = NAP) -> None:
        try:
            if self._ranks.rank == 0:
                self._pace.watch(self._link.status, doing)
        except LinkError as error:
            self._link.failure = local.Failure(str(error))
        self._listen(nap)

    def _while_fetching(self) -> None:
        if self._island.stop.received and not self._replica.whole:
            raise Unavailable("This island was told to stop.")
        if self.joining.run and self._ranks.rank == 0:
            self._pace.watch(self._link.status, "Fetching from another island")

    def _listen(self, wait: float = 0.0) -> None:
        link = self._link
        link.wait(wait)
        unfrozen, changed = self._island.model.unfrozen(), self._checks.changed
        facts = (-len(link.orders), self._island.stop.received, link.failure is not None)
        lacking, stop, failed, thawed, tired = self._ranks.highest(
            *facts, len(unfrozen) + len(changed) != self._noticed, time.monotonic() > self._save_at
        )
        if thawed:
            self._notice(unfrozen, changed)
        if tired:
            self._save_for, self._save_at = self._save_for or 0, math.inf
        for _ in range(-lacking):
            order = link.orders.popleft()
            if not self.end:
                self._obey(order)
            link.send(self._replica.report())
            self._save_if_due()
        self._signalled, self.stopping = bool(stop), bool(stop or self.dismissal)
        self._save_if_due()
        if failed and not self.end:
            failure = next(filter(None, self._ranks.gather(link.failure, local.Failure | None)))
            text = "\n".join(map(printable, failure.message.splitlines()))
            self.failed = True
            raise (SetupError if failure.setup else LinkError)(text)
        self._replica.server.withdraw("state", unless_used=True)
        for answer in self._replica.server.deferred():
            link.send(local.Transfer(answer))
        self._tell_progress()

    def _notice(self, unfrozen: list[str], changed: frozenset[str]) -> None:
        self._noticed, frozen = len(unfrozen) + len(changed), self._plan.frozen()
        trained, moved = (
            frozen.intersection(
                name for theirs in self._ranks.gather(list(own), list[str]) for name in theirs
            )
            for own in (unfrozen, changed)
        )
        names = trained | self._checks.mergeable(moved - trained, warn=self._ranks.rank == 0)
        self._unfrozen = {i for i, spec in enumerate(self._plan.run_spec.tensors) if spec.name in names}

    def _save_if_due(self) -> None:
        if self._save_for is not None and self.joining.begun and self._replica.whole and not self.end:
            index, self._save_for = self._save_for, None
            self._island.save(index)

    def _obey(self, order: local.Order) -> None:
        match order:
            case local.Step():
                with self._working():
                    self._apply(order)
            case local.Changed():
                self.joining.position = order.position
                self.joining.belong(order.member)
                self._settle(order.islands, self._schedule)
            case local.Abandon() if self.dismissal:
                self.end = local.End(closed=False)
            case local.Abandon():
                self.joining.abandon()
                self._called = 0
            case local.FetchState():
                self.joining.fetch_state(order.donor)
            case local.Fetch():
                self.joining.fetch(order)
            case local.Adopt():
                self.joining.adopt(order)
                self._reach(order, included=False)
                self._checks.start()
            case local.Begin():
                self.joining.begin(order)
            case local.Call():
                self._called = max(self._called, order.round)
            case local.ServeState():
                if part := self._island.state.to_serve(self.work.steps):
                    self._replica.server.serve("state", part)
                else:
                    self._replica.server.withdraw("state")
            case local.Obey("save"):
                self._save_for = order.index
            case local.Obey():
                self.dismissal = order
            case local.End():
                if order.closed and not order.alone:
                    self._replica.shared.rebase(0.0)
                    if self._replica.shared.masters:
                        self._replica.shared.masters.finished()
                self.end, self.joining.begun = order, self.joining.begun or local.Begin(True, 0, ())
                self.work.catch_up(self._plan.run_spec.every)

    def _apply(self, step: local.Step) -> None:
        offered = self.work.offered
        if offered and step.included and self._ranks.rank == 0 and self._stage == "training":
            every = self._longest()
            self._pace.committed(self.work.steps - offered.at, self._interval(1, every), every)
        if self.joining.loaded:  # The model holds the saved weights, which this round is not for.
            step = replace(step, alone=True)
        with self._checks.merging(step.round):
            self._replica.advance(step, offered.update.codes if offered and step.included else {})
        self.joining.follow(step)
        if offered and offered.has_sample and step.included:
            self._sample.result = ()
        self._reach(step, step.included and step.scale == 1)  # A clipped update's work is offered again.
        if step.reset:
            self.work.keep(0.0)
            self._island.state.forget()

    def _reach(self, order: local.Step | local.Adopt, included: bool) -> None:
        if self.work.offered and self.work.offered.round <= order.round:
            self.work.settle(included)
        if order.unfrozen:
            self._unfrozen, self._checked = self._unfrozen - set(order.unfrozen), False
            self._meter.take_stock()
        self.work.clock = order.clock
        self._settle(order.islands, order.schedule)
        self._exchange.follow(order.schedule.gradients, bool(order.unfrozen))
        if self.joining.begun:
            # Less than a round behind is jitter, which should cost no island its steps.
            self.work.catch_up(self._plan.run_spec.every)

    def _settle(self, islands: int, schedule: Schedule) -> None:
        self._islands, self._schedule = islands, schedule
        self._settings = self._plan.among(islands, schedule)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Tells the coordinator that this island has not paused, so that it is waited for."""
        self._tell_progress(working=True)
        began = time.monotonic()
        yield
        self._meter.inside += time.monotonic() - began
        self._tell_progress()

    def _tell_progress(self, working: bool = False) -> None:
        news, now, pace = (self._stage, working), time.monotonic(), self._pace
        if self._ranks.rank == 0 and (news != self._told[0] or now - self._told[1] > PROGRESS_SECONDS):
            self._told = (news, now)
            facts = (self.work.steps, pace.step_seconds, pace.busy, self._stage, working)
            self._link.send(local.Progress(*facts, metrics=pace.logged.newest()))
