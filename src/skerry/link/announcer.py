"""What the link tells the user as the run goes, and when asked for its status."""

import logging

from skerry.log import log
from skerry.protocol.actions import Apply
from skerry.protocol.messages import Vitals
from skerry.protocol.node import Node
from skerry.protocol.schedule import copies_sent
from skerry.protocol.state import UNFITTED, Island, State
from skerry.protocol.status import IslandStatus, Status
from skerry.units import show_rate

STALL_SECONDS, REMINDER_SECONDS = 3.0, 300.0
FIRST_STEP_SECONDS = 600.0
SETTLED_AT = 8
"""By this round, the schedule rests on measurements of everything."""

_EVENTS = {
    "joined": (logging.INFO, "{0.island} joined ({0.reason})."),
    "left": (logging.WARNING, "{0.island} left: {0.reason}."),
    "reset": (
        logging.WARNING,
        "{0.island} was left out of round {0.round}, and reset to the shared weights: {0.reason}.",
    ),
    "clipped": (logging.INFO, "{0.island} keeps most of its update for a later round: {0.reason}."),
    "coordinator": (logging.INFO, "{0.island} is now the coordinator: it {0.reason}."),
    "repaired": (logging.WARNING, "{0.island} is being repaired from the other islands: {0.reason}."),
    "left-out": (logging.WARNING, "{0.island} is being left out of the rounds: {0.reason}."),
    "warning": (logging.WARNING, "{0.island}: {0.reason}."),
    "unfroze": (logging.INFO, "{0.island} unfroze weights: {0.reason}."),
    "loaded": (logging.INFO, "{0.island} loaded a saved state: {0.reason}."),
    "evicted": (logging.WARNING, "{0.island} is evicted: {0.reason}."),
}


class Announcer:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._said: set[str] = set()
        self._stalled_at: float | None = None
        self._reminders = 0
        self._told = UNFITTED

    def committed(self, job: Apply) -> None:
        for event in job.events:
            level, text = _EVENTS.get(event.kind, (logging.INFO, "{0.reason}."))
            log.log(level, "%s", text.format(event))
        if job.entry.change:
            self._compare_precisions(job.after)
        elif job.after.round >= SETTLED_AT or job.after.schedule.gradients:
            self._tell_schedule(job.after)

    def watch(self, now: float, stepped: bool) -> None:
        """For a member of a run that has started."""
        if not stepped and self._node.condition.vitals.idle > FIRST_STEP_SECONDS:
            self._say_once(
                "first step",
                logging.WARNING,
                f"diloco.step() has not been called in {FIRST_STEP_SECONDS:g} s. If this island is training, "
                "nothing is being merged: call it after each optimizer step.",
            )
        if not self._node.absent():
            if self._reminders:
                log.info("Enough islands are within reach again.")
            self._stalled_at, self._reminders = None, 0
            return
        self._stalled_at = self._stalled_at or now
        if now - self._stalled_at > STALL_SECONDS + self._reminders * REMINDER_SECONDS:
            self._reminders += 1
            log.warning("No round can commit, so nothing is merged. Waiting for %s.", self._node.waiting())

    def _tell_schedule(self, state: State) -> None:
        """Once, and again only after a change that would show on a bill."""
        new, old, me = state.schedule, self._told, self._node.me
        alike = new.gradients == old.gradients and new.every / 2 < old.every < 2 * new.every
        if alike or not new.rate or me.id not in state.members:
            return
        self._told, rate = new, new.rate * copies_sent(state, me.id)
        how = f"Each weight is merged every {new.every} steps"
        log.info(
            "%s. This site sends about %s, or %.3g GB an hour. %s",
            "Islands exchange gradients at every step" if new.gradients else how,
            show_rate(rate),
            rate * 3600 / 8e9,
            f"Its limit is {show_rate(me.max_rate)}." if me.max_rate else "SKERRY_MAX_RATE sets a limit.",
        )

    def _compare_precisions(self, state: State) -> None:
        kinds = {state.members[id].island.precision: state.name(id) for id in state.trainers}
        if len(kinds) > 1:
            self._say_once(
                "precision",
                logging.WARNING,
                f"{' and '.join(f'{name} trains in {kind}' for kind, name in kinds.items())}. That works: "
                "the shared weights are float32 everywhere. But each model holds them rounded to its own "
                "precision, so the final weights will differ by that rounding.",
            )

    def _say_once(self, topic: str, level: int, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.log(level, "%s", text)


def overview(node: Node, waiting: str | None) -> Status:
    state = node.state

    def describe(island: Island) -> IslandStatus:
        peer = node.peers.get(island.id)
        vitals = peer.vitals if peer else Vitals()
        return IslandStatus(
            name=island.name,
            index=island.index,
            shape=island.shape,
            coordinator=state is not None and state.coordinator == island.id,
            owner=state is not None and island.id in state.owners,
            steps=vitals.steps,
            step_seconds=vitals.step_seconds,
            busy=vitals.busy,
            sent_bytes=vitals.sent_bytes,
            received_bytes=vitals.received_bytes,
            last_round=state.last_round(island.id) if state else 0,
            metrics=peer.metrics if peer else {},
        )

    me = describe(node.me)
    if state is None:
        return Status(
            me, islands=tuple(describe(peer.island) for peer in node.peers.values()), waiting=waiting
        )
    islands = tuple(describe(member.island) for member in state.members.values())
    steps = max(state.clock, *(island.steps for island in islands))
    return Status(me, state.run, state.round, steps, islands, state.events, waiting)
