"""Which islands' gradients make one mean. One owner, the leader, decides that for every step.

Nothing here is voted on. An island that is left out steps on its own gradient, and a round mends that.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from statistics import median_low

from msgspec import Struct

from skerry.protocol.planner import PATIENCE
from skerry.protocol.screening import STRANGE
from skerry.protocol.state import Amount, Count, Id

_ALIKE, _ALIKE_STEPS = 1e-6, 3
"""Gradients whose norms agree so closely, so many times in a row, are of the same batches."""


class Ready(Struct, frozen=True, array_like=True, tag=130):
    """To every owner: this island's gradients follow, and any earlier ones are void."""

    serial: Count
    out: bool = False
    """None follow, and nobody should wait for any."""
    layout: int = 0
    """Stands for the owners and the tiles, which must be the same for all."""
    at: tuple[Count, Count] = (0, 0)
    """Its step, and which exchange of that step this is."""
    ranks: Count = 0
    tokens: Amount = 0.0
    """In a mean step, if its script counts them."""
    norm: float = 0.0
    step_seconds: Amount = 0.0


class Taker(Struct, frozen=True, array_like=True):
    """An island that takes part in an exchange."""

    island: Id
    serial: Count
    weight: Amount
    """With 0 it only receives."""


class Go(Struct, frozen=True, array_like=True, tag=131):
    """To the owners and to those islands."""

    step: Count
    takers: tuple[Taker, ...]

    @property
    def merges(self) -> bool:
        return len(self.takers) > 1 and any(taker.weight for taker in self.takers)


def patience(step_seconds: float) -> float:
    """How long an exchange that is only worth its while waits for an island."""
    return PATIENCE + 2 * step_seconds


class Pairing:
    """Every owner keeps one, so that any can take the lead."""

    def __init__(self) -> None:
        self.missing: set[Id] = set()
        """Whom the next mean waits for."""
        self.given_up: set[Id] = set()
        """Whom one went ahead without. Whoever reports that may clear this."""
        self.twins: tuple[Id, Id] | None = None
        """Two islands that draw the same batches."""
        self._ready: dict[Id, Ready] = {}
        self._awaited: set[Id] = set()
        self._since: float | None = None
        self._alike, self._suspects = 0, set[Id]()

    def expect(self, islands: Iterable[Id]) -> None:
        """Any other is waited for only once it has taken part."""
        self._awaited.update(islands)

    def hear(self, island: Id, ready: Ready) -> None:
        if ready.out:
            self._awaited.discard(island)
            self._ready.pop(island, None)
        else:
            self._awaited.add(island)
            self._ready[island] = ready

    def settle(self, go: Go) -> None:
        self._since = None
        for taker in go.takers:
            if (ready := self._ready.get(taker.island)) and ready.serial <= taker.serial:
                del self._ready[taker.island]

    def decide(self, present: Collection[Id], layout: int, now: float, exact: float | None) -> Iterator[Go]:
        """Each must be settled. `exact` is how long to wait, in a run that wants every gradient."""
        ready = {id: one for id, one in self._ready.items() if id in present and one.layout == layout}
        self.missing = self._awaited.intersection(present) - ready.keys() if ready else set()
        if not ready:
            self._since = None
            return
        furthest = max(one.at for one in ready.values())
        # An island that is a little behind catches up on its own. One that is far behind skips steps.
        lagging = {
            id: one
            for id, one in ready.items()
            if one.at < furthest
            and (furthest[0] - one.at[0]) * one.step_seconds <= patience(one.step_seconds)
        }
        yield from (Go(one.at[0], (Taker(id, one.serial, 0),)) for id, one in lagging.items())
        if lagging:
            return
        self._since = now if self._since is None else self._since
        limit = exact or patience(max(one.step_seconds for one in ready.values()))
        if self.missing and now < self._since + limit:
            return
        self._awaited -= self.missing
        self.given_up, self.missing = self.given_up | self.missing, set()
        yield Go(furthest[0], self._takers(dict(sorted(ready.items())), screened=not exact))

    def _takers(self, ready: dict[Id, Ready], screened: bool) -> tuple[Taker, ...]:
        norms = sorted((one.norm, id) for id, one in ready.items() if 0 < one.norm < math.inf)
        limit = STRANGE * median_low(norm for norm, _ in norms) if screened and norms else math.inf
        counts = {id for id, one in ready.items() if one.norm < math.inf and one.norm <= limit}
        in_tokens = all(one.tokens for one in ready.values())
        self._note_twins(norms)
        return tuple(
            Taker(id, one.serial, (one.tokens if in_tokens else one.ranks) * (id in counts))
            for id, one in ready.items()
        )

    def _note_twins(self, norms: list[tuple[float, Id]]) -> None:
        pairs = itertools.pairwise(norms)
        twins = next(((a, b) for (low, a), (high, b) in pairs if high - low < _ALIKE * high), None)
        self._alike = self._alike + 1 if twins and set(twins) == self._suspects else int(bool(twins))
        self._suspects = set(twins or ())
        if self._alike >= _ALIKE_STEPS:
            self.twins = twins
