"""How the coordinator fits a run that chose no settings to its links, its processors and its bills.

Shorter rounds learn more, so they are as short as all three allow. Gradients learn more still, but every step
waits for them. They are tried once the rounds show that they might be quick, and kept until an island tires.
docs/performance.md has the measurements behind the constants.
"""

import math
from collections import deque
from collections.abc import Mapping
from statistics import median_low

from skerry.protocol.messages import Costs
from skerry.protocol.state import UNFITTED, Id, Schedule, State

SHORTEST = 8
"""Steps. Shorter rounds learn no more."""
BITS, FINE_BITS, GRADIENT_BITS = 2.1, 3.5, 6.0
FINE_UP_TO = 40
"""Steps. Down to here the link is best spent on shorter rounds, and below on finer ones."""
_FIRST_TURNS = 4
"""A run's first steps change the most, so processors are not spared until it is this many turns long."""
BENEATH_GRADIENTS = Schedule(64, 8.0, gradients=True)
"""There rounds only mend what an island missed, so they are rare, and too fine to disturb anything."""
USUAL_RATE = 100e6
"""The bits a second at which a site aims if it has set no limit."""
ROUNDS_MAY_TAKE, GRADIENTS_MAY_TAKE = 0.04, 0.2
"""Of the time that training takes."""

_HEADERS = 1.08
_LINK_TO_SPARE = 1.25
_LENGTHEN_AT, _SHORTEN_AT = 1.25, 1.5
"""Within these factors of what would fit best, the length stays as it is."""
_REMEMBERED = 8
_FIRST_CALM, _LAST_CALM = 2, 128
"""Rounds in a row that must allow more traffic. That grows whenever such a change has been undone."""
_FIRST_RETRY, _LAST_RETRY = 100, 6400
"""Steps before gradients are tried again."""
_TRIES_MAY_TAKE = 0.005


def longest(islands: int) -> int:
    """Only a site's firm limit makes rounds longer than this. More islands drift apart sooner."""
    return max(20, 320 // max(islands, 2))


def starting(islands: int) -> Schedule:
    """The first rounds come soon, since they measure the link."""
    return Schedule(SHORTEST if islands > 1 else longest(islands), BITS)


def interval(every: int, fragments: int, round: int) -> int:
    """Steps from that round to the next. A turn through all the fragments takes `every`."""
    fragment = round % fragments
    return every * (fragment + 1) // fragments - every * fragment // fragments


def copies_sent(state: State, id: Id) -> float:
    """How many times that member sends a value's worth, for each value that is merged."""
    holders = [other for other, member in state.members.items() if not member.island.relays]
    if id not in holders:
        return sum(copies_sent(state, other) for other in holders)
    owned = (id in state.owners) / max(1, len(state.owners))
    return state.members[id].island.trains * (1 - owned) + owned * (len(holders) - 1)


class Fitter:
    def __init__(self) -> None:
        self._costs: dict[Id, Costs] = {}
        self._proposed: tuple[int, float] | None = None
        self._trips: deque[float] = deque(maxlen=_REMEMBERED)
        """Seconds from a round's proposal to its commit, which the slowest link decides."""
        self._steps: deque[float] = deque(maxlen=_REMEMBERED)
        self._retry_at, self._retry_after = 0, _FIRST_RETRY
        self._tried: tuple[float, int] | None = None
        """The time and the step at which gradients were last turned on."""
        self._calm, self._calm_needed, self._shortened_at = 0, _FIRST_CALM, -1

    def watch(self, state: State, now: float) -> None:
        if self._proposed and state.round >= self._proposed[0]:
            self._trips.append(now - self._proposed[1])
            self._proposed = None

    def fit(self, state: State, offered: Mapping[Id, Costs], now: float) -> Schedule:
        """For the rounds after the one that is about to be proposed, from the costs in its offers."""
        known = self._costs | {id: costs for id, costs in offered.items() if costs.step}
        self._costs = {id: costs for id, costs in known.items() if id in state.members}
        old, islands = state.schedule if state.schedule.every else starting(2), len(state.trainers)
        if islands < 2 or not self._costs:
            return state.schedule if islands > 1 else UNFITTED
        if offered and not old.gradients:
            self._proposed = (state.round + 1, now)
        self._steps.append(min(costs.step for costs in self._costs.values()))
        if self._exchanges(state, old, now):
            self._tried = self._tried if old.gradients else (now, state.clock)
            new = BENEATH_GRADIENTS
            return Schedule(new.every, new.bits, True, self._gradient_rate())
        old = starting(islands) if old.gradients else old
        every, bits = self._rounds(state, old)
        if not self._may_change(state.round, old.every / old.bits, every / bits):
            every, bits = old.every, old.bits
        if bits != old.bits:
            self._trips = deque((trip * bits / old.bits for trip in self._trips), _REMEMBERED)
        return Schedule(every, bits, False, self._rate(bits, every))

    def _rounds(self, state: State, old: Schedule) -> tuple[int, float]:
        step, fragments, limit = median_low(self._steps), len(state.norms), longest(len(state.trainers))
        work = fragments * max(one.round / one.step for one in self._costs.values()) / ROUNDS_MAY_TAKE
        work = min(work, state.clock / _FIRST_TURNS)
        trips = fragments * median_low(self._trips or [0.0]) * _LINK_TO_SPARE / step
        usual = self._allowed(state, USUAL_RATE)

        def needed(bits: float) -> tuple[float, float]:
            """The steps that sending takes at the rate aimed at, and by the link."""
            return self._rate(bits, 1) / usual, trips * bits / old.bits

        room = min(limit, max(FINE_UP_TO, work)) / (1 if old.bits == FINE_BITS else _SHORTEN_AT)
        bits = FINE_BITS if max(needed(FINE_BITS)) <= room else BITS
        billed, link = needed(bits)
        # A measurement that is far off must not put off the next one for long.
        aimed = min(limit, max(billed, min(2 * old.every, max(link, work))))
        firm = self._rate(bits, 1) / self._allowed(state, math.inf)
        best = max(SHORTEST, aimed, firm)
        keeps = max(firm, min(limit, billed)) <= old.every
        if keeps and old.every / _SHORTEN_AT <= best <= old.every * _LENGTHEN_AT:
            return old.every, bits
        return math.ceil(max(best, 1.05 * firm, min(limit, 1.05 * billed))), bits

    def _may_change(self, round: int, old: float, new: float) -> bool:
        """From and to that many steps for each bit of a value."""
        self._calm = self._calm + 1 if new < old else 0
        if new > old and self._shortened_at >= 0:
            undone = round < self._shortened_at + 2 * _LAST_CALM
            self._calm_needed = min(8 * self._calm_needed, _LAST_CALM) if undone else _FIRST_CALM
            self._shortened_at = -1
        if self._calm >= self._calm_needed:
            self._calm, self._shortened_at = 0, round
        return new >= old or self._shortened_at == round

    def _exchanges(self, state: State, old: Schedule, now: float) -> bool:
        costs, allowed = self._costs.values(), self._allowed(state, USUAL_RATE)
        willing = all(one.exchanges for one in costs)
        if old.gradients:
            if willing and self._gradient_rate() <= allowed * _LENGTHEN_AT:
                return True
            if state.clock > self._retry_at + self._retry_after:  # They have paid for a good while.
                self._retry_after = _FIRST_RETRY
            began, clock = self._tried or (now, state.clock)
            wasted = (now - began) / median_low(self._steps) - (1 + GRADIENTS_MAY_TAKE) * (
                state.clock - clock
            )
            self._retry_at = state.clock + max(
                self._retry_after, min(round(wasted / _TRIES_MAY_TAKE), _LAST_RETRY)
            )
            self._retry_after = min(4 * self._retry_after, _LAST_RETRY)
            return False
        step = min(one.step for one in costs)
        return (
            willing
            and len(costs) == len(state.trainers)
            and state.clock >= self._retry_at
            and self._gradient_rate() <= allowed
            and median_low(self._trips or [math.inf]) < GRADIENTS_MAY_TAKE * step
            and max(one.step for one in costs) < (1 + GRADIENTS_MAY_TAKE) * step
        )

    def _gradient_rate(self) -> float:
        bits = GRADIENT_BITS * max(one.exchanges for one in self._costs.values())
        return self._rate(bits, 1) + self._rate(BENEATH_GRADIENTS.bits, BENEATH_GRADIENTS.every)

    def _rate(self, bits: float, every: int) -> float:
        """Bits a second, for one copy of the model in that many steps."""
        size = max(one.values * bits + 8 * one.other_bytes for one in self._costs.values())
        return _HEADERS * size / (every * median_low(self._steps))

    @staticmethod
    def _allowed(state: State, usual: float) -> float:
        """The highest such rate at which every site keeps to its limit, or to `usual` if it has none."""
        sites = (
            (member.island.max_rate or usual, copies_sent(state, id)) for id, member in state.members.items()
        )
        return min((limit / copies for limit, copies in sites if copies), default=math.inf)
