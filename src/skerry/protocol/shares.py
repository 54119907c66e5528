"""How much each island counts in a round."""

from collections.abc import Container, Mapping
from statistics import median_low

from skerry.protocol.messages import Offer
from skerry.protocol.state import Id, State

LEADING = 2**40
"""The weight of a leader's update, where each other one has 1."""
LEADS = (
    "merges are too rare for how fast the weights still change, and a mean would be worse than any one "
    "island. All take this island's weights for the first few merges"
)

_FEWEST_TURNS, _MOST_TURNS = 1.3, 3.0
"""For which a run is young: one for each time that an update was three times the size of the weights."""
_HARMLESS = 60
"""Steps. Where those turns take no more, a mean does well. docs/performance.md has the measurements."""
_NUDGE = 0.25
"""An update of up to this share of the weights is fine-tuning, which averages well."""
_NEARLY = 0.8
_TURNS = 4
"""Times the steps by which an island may lag. The uneven end of a run then does not move a median."""
_MOST_ROUNDS = 256


class Shares:
    """An island counts by its work, but for the end of a run.

    There the last island to finish has most of the work, and would pull the model towards its own data with
    no training left to undo that. So all count as they usually do, even those with nothing left to hand in.
    """

    def __init__(self) -> None:
        self._recent: dict[int, dict[Id, int]] = {}
        self._in_tokens: dict[Id, Offer] = {}
        """The latest offer of each island that counts tokens."""

    def work_in(self, state: State, offers: dict[Id, Offer]) -> dict[Id, int]:
        """If only some islands count tokens, a rank of the others counts like their average one."""
        before = {id: offer for id, offer in self._in_tokens.items() if id in state.members}
        known = before | {id: offer for id, offer in offers.items() if offer.rank_steps}
        if bool(known) != bool(self._in_tokens):
            self._recent = {}
        self._in_tokens = known
        tokens, steps = (
            sum(one.weight for one in known.values()),
            sum(one.rank_steps for one in known.values()),
        )
        return {
            id: offer.weight
            if offer.rank_steps or not known
            else min(offer.weight * tokens // steps or 1, 2**62)
            for id, offer in offers.items()
        }

    def weigh(self, state: State, work: dict[Id, int], finishing: list[Id]) -> tuple[dict[Id, int], int]:
        """The weights of the next round's updates, and that of the finishing islands without one."""
        turns = _TURNS * max(1, state.every // (state.schedule.every or state.every or 1))
        first = state.round - min(turns * len(state.norms), _MOST_ROUNDS)
        self._recent = {number: own for number, own in self._recent.items() if first <= number < state.round}
        self._recent[state.round] = work
        if not finishing:
            return work, 0
        weights = {id: self._usual(id) or own for id, own in work.items()}
        return weights, sum(self._usual(id) for id in finishing if id not in work)

    def _usual(self, island: Id) -> int:
        return median_low(work.get(island, 0) for work in self._recent.values())


class Lead:
    """Models that are remade apart, as at the start of a run on a slow link, do not average into a good one.

    A long run gets over that, but a short one ends worse than one island alone. So while the run is young and
    its turns are long, one island trains as if alone, and the others follow it.
    """

    def __init__(self) -> None:
        self._leader: Id | None = None
        self._decided_at, self._remade = 0, 0.0

    def choose(
        self, updates: Mapping[Id, Offer], turn: int, clock: int, first: Id, finishing: Container[Id]
    ) -> Id | None:
        """`turn` is the steps that one takes at the last round's pace. `first` leads, unless it does less."""
        # The fragments of the final model must all be one island's.
        if self._leader in finishing and clock < 1.5 * self._decided_at:
            return self._leader
        leader, self._leader, self._decided_at = self._leader, None, clock
        if len(updates) < 2 or any(offer.exchanged for offer in updates.values()):
            return None
        turn = max(turn, min(offer.steps for offer in updates.values()))
        remade = min(offer.norm / offer.weights if offer.weights else 0.0 for offer in updates.values())
        self._remade = max(self._remade, remade)
        youth = turn * min(max(self._remade / 3, _FEWEST_TURNS), _MOST_TURNS)
        if youth <= _HARMLESS or clock > youth:
            return None
        if leader in updates:
            self._leader = leader
        elif remade > _NUDGE:
            self._leader = max(updates, key=lambda id: updates[id].weight * (1 if id == first else _NEARLY))
        return self._leader
