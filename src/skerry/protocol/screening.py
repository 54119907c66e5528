"""Decides how much of each update of a round to merge.

An update far above the usual size may be an accident, or an honest change: a rate that rose, or new data.
So it is clipped to the usual size, and the rest stays with its island. A spike dies down there. A size that
the island's next update bears out is merged whole. An island is reset only if its update is not finite,
keeps growing, or dwarfs the weights themselves. Only updates that are merged whole set the usual size.

A buffer cannot be clipped. One that leaps has its island reset, and is believed if it does so again.
"""

import math
import operator
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import median_high, median_low

from skerry.protocol.messages import Digest, Offer, Report
from skerry.protocol.state import Id, Outlier, State

STRANGE, WILD = 10.0, 100.0
"""Times the usual size. A strange update needs a witness against it, since a learning rate may have risen."""
STRANGE_GROWTH, WILD_GROWTH = 1e3, 1e12
"""The same for a buffer. Statistics of raw inputs may honestly start at a million times their first value."""
STEADY = 2.0
"""Times the island's last update. At a steady pace, the next holds the rest of that and as much again."""
MOST_CLIPS = 5
"""In a row. A learning rate that climbs in a straight line from zero needs four."""
OUTSIZE = 5.0
"""Times the weights, in one turn. To turn every weight into its opposite takes 2."""

_NO_JUDGE = (
    "its updates are over 10 times the other island's, and nothing shows which is right. "
    "Both are merged. Compare their learning rates and data"
)
_STEADY = (
    "its updates have stayed at over 10 times the usual size, and are merged as they are. "
    "If that is not meant, check its learning rate and data"
)


@dataclass
class Screened:
    norm: float
    """The usual size to remember."""
    largest: float
    bad: dict[Id, str] = field(default_factory=dict)
    """Their islands are reset."""
    held: dict[Id, str] = field(default_factory=dict)
    """They stay with their islands, until there is another update to compare them with."""
    clipped: dict[Id, str] = field(default_factory=dict)
    doubted: dict[Id, str] = field(default_factory=dict)
    """They are merged, with a warning."""
    outliers: dict[Id, Outlier] = field(default_factory=dict)


def screen(
    offers: dict[Id, Offer],
    past: float,
    every: int,
    partial: bool,
    largest: float = 0.0,
    earlier: Mapping[Id, Outlier] = {},
) -> Screened:
    """`past`, `largest` and `earlier` are what the state remembers for this fragment. `partial` says that an
    island trains, but has no update among these."""
    verdict = Screened(past, largest)
    verdict.bad = {id: "its update was not finite" for id, o in offers.items() if not math.isfinite(o.norm)}
    finite = {id: offer for id, offer in offers.items() if id not in verdict.bad and offer.norm > 0}
    for id, offer in finite.items():
        others = [other for key, other in finite.items() if key != id]
        # More steps honestly make a larger update.
        turns = max(1, offer.steps / every)
        usual = past * turns
        if others:
            usual = max(usual, median_low([o.norm * max(1, offer.steps / max(1, o.steps)) for o in others]))
        ratio, last = offer.norm / usual if usual else 0.0, earlier.get(id)
        strange = ratio > (STRANGE if others else WILD)
        size = f"its update was {ratio:,.0f} times the usual size"
        growth = offer.growth / max(1.0, median_low([other.growth for other in others] or [1.0]))
        # Of two with no history, the smaller may as well be the one at fault.
        tied = len(others) == 1 and not past and (ratio <= WILD or offer.norm <= offer.weights)
        again = last and offer.growth <= STEADY * last.growth
        if growth > (STRANGE_GROWTH if others and not again else WILD_GROWTH):
            verdict.bad[id] = f"one of its buffers grew {offer.growth:.3g} times"
            verdict.outliers[id] = Outlier(id, offer.round, 0.0, growth=offer.growth)
        elif strange and tied:
            verdict.doubted[id] = _NO_JUDGE
        elif strange and offer.norm / turns > OUTSIZE * max(largest, offer.weights):
            verdict.bad[id] = f"{size}, and far larger than the weights"
        elif partial and not others and (not past or ratio > STRANGE or growth > STRANGE_GROWTH):
            verdict.held[id] = "its update waits for another island's to be compared with"
        elif strange and last and offer.norm <= STEADY * last.norm:
            verdict.outliers[id] = Outlier(id, offer.round, offer.norm)
            verdict.doubted |= {id: _STEADY} if others else {}
        elif strange and last and last.clips >= MOST_CLIPS:
            verdict.bad[id] = f"{size}, and keeps growing"
        elif strange:
            verdict.outliers[id] = Outlier(
                id, offer.round, offer.norm, 1 / ratio, last.clips + 1 if last else 1
            )
            verdict.clipped[id] = size
    refused = {*verdict.bad, *verdict.held, *verdict.clipped}
    if len(good := [offer for id, offer in finite.items() if id not in refused]) > partial:
        verdict.norm = median_high([offer.norm / max(1, offer.steps / every) for offer in good])
        verdict.largest = max(largest, verdict.norm, good[0].weights)
    return verdict


# What the coordinator can tell from offers about faults in the islands' scripts.

ALIKE = 0.98
"""The cosine of two samples above which their batches were the same. Rounding alone stays above it."""
DRIFT = 1.2

SAME_BATCHES = (
    "it trains on the same batches as {}, and so adds nothing. Every island has a rank 0: draw data with "
    "world.sampler, or put world.island in the seed"
)


class Symptoms:
    def __init__(self) -> None:
        self._samples: dict[Id, tuple[float, ...]] = {}
        self._rates: dict[Id, deque[Offer]] = {}

    def find(self, state: State, offers: dict[Id, Offer]) -> Iterator[tuple[Id, str]]:
        self._samples = {id: sample for id, sample in self._samples.items() if id in state.members}
        self._rates = {id: rates for id, rates in self._rates.items() if id in state.members}
        for id, offer in offers.items():
            if offer.sample:
                self._samples[id] = offer.sample
            # Over a turn and a little more, an island that lags on a common schedule covers the same steps.
            rates = self._rates.setdefault(id, deque(maxlen=len(state.norms) + 2))
            if offer.rate and offer.round not in (one.round for one in rates):
                rates.append(offer)
        if any(offer.sample for offer in offers.values()):
            yield from self._same_batches(state)
        yield from self._drifted(state)

    def _same_batches(self, state: State) -> Iterator[tuple[Id, str]]:
        ordered = sorted(self._samples, key=state.name)
        for place, id in enumerate(ordered):
            for other in ordered[:place]:
                if math.fsum(map(operator.mul, self._samples[id], self._samples[other])) > ALIKE:
                    yield id, SAME_BATCHES.format(state.name(other))
                    break

    def _drifted(self, state: State) -> Iterator[tuple[Id, str]]:
        full = {id: offers for id, offers in self._rates.items() if len(offers) == offers.maxlen}
        if not full:
            return
        highest = max(full, key=lambda id: min(offer.rate for offer in full[id]))
        theirs, least = full[highest], min(offer.rate for offer in full[highest])
        for id, own in full.items():
            overlap = own[0].clock <= theirs[-1].clock and theirs[0].clock <= own[-1].clock
            if overlap and DRIFT * max(offer.rate for offer in own) < least:
                yield (
                    id,
                    f"its learning rate is lower than {state.name(highest)}'s at the same steps. Unless that "
                    "is meant, schedule by diloco.steps, not by an island's own epochs or loss, as "
                    "ReduceLROnPlateau does",
                )


# The coordinator's comparison of the members' hashes, which decides whose shared weights are repaired.

KEPT_ROUNDS = 64


class Hashes:
    def __init__(self) -> None:
        self._rounds: dict[int, dict[Id, tuple[int, Digest]]] = {}
        """Each island's hash after a round, with the index that it had reached when it said so."""
        self._disputed: set[int] = set()

    def note(self, id: Id, report: Report) -> None:
        if (digest := report.digest) is None:
            return
        votes = self._rounds.setdefault(digest.round, {})
        if any(other.value != digest.value for _, other in votes.values()):
            self._disputed.add(digest.round)
        votes[id] = (report.index, digest)
        if len(self._rounds) > KEPT_ROUNDS:
            self._disputed.discard(oldest := min(self._rounds))
            del self._rounds[oldest]

    def wrong(self, state: State, awaited: list[Id]) -> tuple[Id, ...]:
        """The members that hold other weights than most do. `awaited` are those that will have their say."""
        for round in sorted(self._disputed):
            # What an island said before it was admitted or repaired is about weights that it no longer has.
            votes = {
                id: digest
                for id, (index, digest) in self._rounds[round].items()
                if id in state.members and index >= state.members[id].since
            }
            sides: dict[int, list[Id]] = {}
            for id, digest in votes.items():
                sides.setdefault(digest.value, []).append(id)
            if len(sides) < 2:
                continue
            sound = {value: sum(not votes[id].damaged for id in side) for value, side in sides.items()}
            best = max(sides, key=lambda value: (sound[value], state.coordinator in sides[value], value))
            if 2 * sound[best] > len(state.members) or all(id in votes for id in awaited):
                return tuple(sorted(id for id in votes if id not in sides[best]))
        return ()
